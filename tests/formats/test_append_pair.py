"""`append_kv` of keys and values writes the right bytes to their slots, and nothing else."""

import pytest
import torch
from support.cache_bytes import (
    BF16,
    FN,
    FNUZ,
    FP16,
    FP32,
    JUNK,
    assert_same_bytes,
    junk,
    raw,
    tensors_of,
)
from support.graphs import capture
from support.machine import DEVICE
from support.plain_attention import angles, rotate
from support.tensors import index, ones
from support.wild import assert_reported

import foveal
from foveal.runtime import launch

SLOTS, POSITIONS = [7, -1, 0, 11, 5, -(2**40), 3], [8, 99, 0, 3, 3, -5, 1]  # of 12, and of 9
SCALES = torch.tensor([[0.3, 1.7, 0.05], [0.011, 0.7, 2.3]])


def wrapped(datas, scales=SCALES):
    if datas[0].itemsize == 2:
        return tuple(datas)
    return tuple(map(foveal.Quantized, datas, scales.to(datas[0].device)))


def caches(dtype=BF16, size=128, leading=(4, 3), scales=SCALES):
    return wrapped([junk(*leading, 3, size, dtype=dtype) for _ in "kv"], scales)


def random_new(size=128, dtype=BF16, tokens=7):
    return (torch.randn(2, tokens, 3, size) * 5).to(dtype).unbind()


def moved(tensors):
    return tuple(x.to(DEVICE) for x in tensors)


def assert_holds(kv, new, slots=SLOTS):
    for cache, values in zip(kv, new, strict=True):
        data, *scale = tensors_of(cache)
        if scale:
            limit = torch.finfo(data.dtype).max
            values = (values.float() / scale[0].cpu().reshape(-1, 1)).clamp(-limit, limit)
        expected = raw(junk(*data.shape, dtype=data.dtype)).flatten(0, -3)
        for token, slot in enumerate(slots):
            if slot >= 0:
                expected[slot] = raw(values[token].to(data.dtype))
        assert torch.equal(raw(data).flatten(0, -3), expected)


def rotation(tables, positions=POSITIONS):
    cos, sin = torch.cat(tables, 1).to(DEVICE).chunk(2, 1)
    return {"cos": cos, "sin": sin, "positions": index(positions)}


@pytest.mark.parametrize(
    ("dtype", "source", "size"),
    [(BF16, BF16, 128), (BF16, BF16, 80), (FP16, FP32, 8), (FN, BF16, 256), (FNUZ, FP16, 72)],
)
@pytest.mark.parametrize("leading", [(4, 3), (12,)])
def test_bytes(backend, dtype, source, size, leading):
    kv, new = caches(dtype, size, leading), random_new(size, source)
    assert foveal.append_kv(kv, moved(new), index(SLOTS), backend=backend) is None
    assert_holds(kv, new)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(BF16, (192, 128)), (FN, (40, 256)), (BF16, (512, 512)), (FN, (512, 512))]
)
def test_unequal_and_wide_heads(backend, dtype, sizes):
    kv = wrapped([junk(4, 3, 3, size, dtype=dtype) for size in sizes])
    new = [random_new(size)[0] for size in sizes]
    foveal.append_kv(kv, moved(new), index(SLOTS), backend=backend)
    assert_holds(kv, new)


def test_one_scale_for_keys_and_strided_ones_for_values(backend):
    (k, v), new = caches(FN, 256), random_new(256)
    spread = torch.stack([v.scale, k.scale], 1)
    kv = [foveal.Quantized(k.data, k.scale[1]), foveal.Quantized(v.data, spread[:, 0], "fp8")]
    foveal.append_kv(kv, list(moved(new)), index(SLOTS), backend=backend)
    assert_holds(kv, new)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("dtype", "size", "pairs"), [(BF16, 128, 64), (BF16, 96, 20), (BF16, 72, 1), (FN, 64, 3)]
)
def test_rotation(backend, interleaved, dtype, size, pairs):
    kv, (k, v), tables = caches(dtype, size), random_new(size), angles(9, pairs)
    k[0, 0, -1] = torch.inf if 2 * pairs < size else 1  # must not meet a zero from the tables
    new, options = moved((k, v)), rotation(tables) | {"interleaved": interleaved}
    foveal.append_kv(kv, new, index(SLOTS), **options, backend=backend)
    assert_holds(kv, (rotate(k, *tables, [p % 9 for p in POSITIONS], interleaved), v))
    assert torch.equal(new[0].cpu(), k)


@pytest.mark.parametrize("offset", [0, 1])
def test_views(backend, offset):
    """Heads lie outside tokens, K and V lie side by side, and the new ones are slices of QKV."""
    whole, qkv = junk(4, 3, 4, 272, dtype=BF16), torch.randn(7, 10, 136).to(DEVICE, BF16)
    kv = whole.transpose(1, 2)[:, :3, :, offset : offset + 256].chunk(2, 3)
    new = qkv[:, 4:, offset : offset + 128].chunk(2, 1)
    slots = index([[max(slot, -1), 1] for slot in SLOTS], torch.int32)[:, 0]
    foveal.append_kv(kv, new, slots, backend=backend)
    assert_holds(kv, new)
    for cache in kv:
        cache.view(torch.uint8).fill_(JUNK)
    assert (raw(whole) == JUNK).all()


@pytest.mark.parametrize("slots", [[], [-1, -1]])
def test_nothing_to_write(backend, slots):
    kv, new = caches(), random_new(tokens=len(slots))
    foveal.append_kv(kv, moved(new), index(slots), backend=backend)
    assert_holds(kv, new, slots)


def test_slots_and_positions_out_of_range_are_loud_and_write_nothing(kernel):
    whole, (k, v), tables = caches(leading=(6, 3)), random_new(tokens=6), angles(9, 64)
    slots, options = index([12, 2, 2**32 + 1, 4, 5, 6]), rotation(tables, [0, 1, 0, 9, -1, 2**32])
    foveal.append_kv([x[:4] for x in whole], moved((k, v)), slots, **options, backend=kernel)
    assert_reported("append_kv", {"slots", "positions"})
    assert_holds(whole, (rotate(k[1:2], *tables, [1], True), v[1:2]), [2])


@pytest.mark.parametrize(
    ("slot", "position", "message"), [(12, 0, r"slots\[1\] is 12"), (1, 9, r"positions\[1\] is 9")]
)
def test_contents_are_checked_on_request(backend, slot, position, message, monkeypatch):
    if backend != "reference":
        monkeypatch.setenv("FOVEAL_CHECK", "1")
    kv, new, options = caches(), random_new(tokens=2), rotation(angles(9, 64), [0, position])
    with pytest.raises(ValueError, match=message):
        foveal.append_kv(kv, moved(new), index([0, slot]), **options, backend=backend)
    assert_holds(kv, new, [])


BAD = {
    "kv has 3 items": lambda: {"kv": (*caches(), None)},
    "new is a Tensor, but kv is a pair": lambda: {"new": ones(2, 7, 3, 128)},
    "new has 1 items": lambda: {"new": [ones(7, 3, 128)]},
    "new is a tuple": lambda: {"kv": junk(4, 3, 576, dtype=BF16)},
    "new_rope is given, but it is for latent keys": lambda: {"new_rope": ones(7, 3, 64)},
    "kv_rope is given": lambda: {"kv_rope": ones(4, 3, 3, 64)},
    "scale_rule is given": lambda: {"scale_rule": "ceil"},
    r"kv\[1\] is a NoneType": lambda: {"kv": (caches()[0], None)},
    r"kv\[1\] has dtype torch.float16": lambda: {"kv": (caches()[0], caches(FP16)[1])},
    r"new\[1\] has shape .*, expected \[7, 3, 64\]": lambda: {
        "kv": (caches()[0], caches(size=64)[1])
    },
    r"kv\[0\] has dtype .*e4m3fn but no scale": lambda: {"kv": [x.data for x in caches(FN)]},
    r"kv\[0\].scale has shape \[2\]": lambda: {"kv": caches(FN, scales=SCALES[:, :2])},
    r"kv\[0\].format is 'mxfp4'": lambda: {
        "kv": [foveal.Quantized(junk(12, 3, 64), junk(12, 3, 4), "mxfp4")] * 2
    },
    r"kv\[0\] has shape \[3, 128\]": lambda: {"kv": caches(leading=())},
    r"kv\[0\] has a head size of 12": lambda: {"kv": caches(size=12)},
    r"kv\[0\] has a head size of 264": lambda: {"kv": caches(size=264)},
    r"kv\[1\] has .* may overlap": lambda: {
        "kv": (caches()[0], caches()[1][:1].expand(4, 3, 3, 128))
    },
    r"new\[0\] has shape \[7, 2, 128\]": lambda: {"new": [ones(7, 2, 128)] * 2},
    r"new\[1\] has shape \[6, 3, 128\]": lambda: {"new": (ones(7, 3, 128), ones(6, 3, 128))},
    r"new\[1\] is a NoneType": lambda: {"new": (ones(7, 3, 128), None)},
    r"new\[0\] has strides": lambda: {"new": [ones(7, 128, 3).mT] * 2},
    r"slots has shape \[8\]": lambda: {"slots": index([*SLOTS, 1])},
    r"cos has shape \[9, 65\], but a head has 128": lambda: rotation(angles(9, 65)),
    "positions is None": lambda: rotation(angles(9, 8)) | {"positions": None},
    "interleaved is False, but nothing is rotated": lambda: {"interleaved": False},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    call = {"kv": caches(), "new": moved(random_new()), "slots": index(SLOTS)} | BAD[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.append_kv(**call)
    assert (raw(tensors_of(call["kv"][0])[0]) == JUNK).all()


def test_torch_compile_into_two_views_of_one_cache():
    def step(whole, k, v, slots, options):
        foveal.append_kv((whole[0], whole[1]), (k, v), slots, **options)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    whole, (k, v), tables = junk(2, 4, 3, 3, 128, dtype=BF16), random_new(), angles(9, 64)
    compiled(whole, *moved((k.clone(), v.clone())), index(SLOTS), rotation(tables))
    assert_holds(whole, (rotate(k, *tables, [p % 9 for p in POSITIONS], True), v))


@pytest.mark.parametrize(("dtype", "size"), [(FN, 128), (FNUZ, 24)])
def test_dequantize_with_a_scale_for_each_head(backend, dtype, size):
    data, scale = torch.randn(4, 3, 5, size).to(dtype).transpose(1, 2), SCALES.T.contiguous()
    cache = foveal.Quantized(data.to(DEVICE), scale.to(DEVICE)[:, 1])
    found = foveal.dequantize(cache, dtype=FP32, backend=backend)
    assert_same_bytes(found, data.float() * scale[:, 1:])


@pytest.mark.gpu
def test_slots_past_32_bits(kernel):
    pages, new = 2**32 // (16 * 3 * 512) + 2, random_new(256, tokens=2)
    whole = torch.empty(pages, 16, 3, 512, dtype=torch.uint8, device=DEVICE)
    whole[-1] = JUNK
    kv, slots = wrapped(whole.view(FN).chunk(2, 3)), index([15, 1]) + (pages - 1) * 16
    foveal.append_kv(kv, moved(new), slots, backend=kernel)
    assert_holds(wrapped(whole[-1].view(FN).chunk(2, 2)), new, [15, 1])


@pytest.mark.gpu
def test_more_tokens_than_a_grid_axis(kernel):
    kv, new = caches(leading=(22_000, 3)), moved(random_new(tokens=3))
    many = [x.repeat(22_000, 1, 1) for x in new]
    foveal.append_kv(kv, many, index(range(66_000)), backend=kernel)
    assert all((cache == x).all() for cache, x in zip(kv, new, strict=True))


@pytest.mark.gpu
def test_a_graph_follows_its_slots_and_scales(kernel):
    kv, new, slots = caches(FN, 256, scales=2 * SCALES), moved(random_new(256)), index([-1] * 7)
    graph, _ = capture(lambda: foveal.append_kv(kv, new, slots, backend=kernel))
    slots.copy_(index(SLOTS))
    for cache, scale in zip(kv, SCALES, strict=True):
        cache.scale.copy_(scale)
    graph.replay()
    assert_holds(kv, [x.cpu() for x in new])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sizes_never_compile_and_calls_never_wait(kernel):
    compiled = set()
    for tokens, leading, size in [(1, (1, 1), 128), (16, (2, 16), 96), (17, (40,), 72)]:
        kv, new = caches(BF16, size, leading), moved(random_new(size, tokens=tokens))
        slots = index(range(tokens))
        torch.cuda.set_sync_debug_mode("error")
        try:
            foveal.append_kv(kv, new, slots, backend=kernel)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        compiled.add(launch._outcome.cache_info().misses)
    assert len(compiled) == 1
