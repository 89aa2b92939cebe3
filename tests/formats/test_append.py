"""`append_kv` stores the bytes that `quantize` gives, in their slots and nowhere else."""

import pytest
import torch
from support.cache_bytes import (
    BF16,
    DTYPES,
    E8M0,
    FP4,
    FP32,
    JUNK,
    assert_same_bytes,
    columns,
    junk,
    junk_cache,
    raw,
    scalar,
    spread,
    tensors_of,
    wrap,
)
from support.machine import DEVICE, HAS_GPU
from support.tensors import index
from support.wild import assert_reported

import foveal
from foveal.runtime import launch

SLOTS = [7, -1, 0, 11, 5, -(2**40), 3]  # of 12
each_format = pytest.mark.parametrize("format", DTYPES)


def filled(format, leading, keys, slots, rule=None):
    """A cache of junk on the CPU, with `keys` in their slots."""
    cache = junk_cache(format, *leading, width=keys.shape[-1], device="cpu")
    if format in ("fp8", "fp8_fnuz"):
        limit = torch.finfo(DTYPES[format]).max
        parts = [(keys.float() / cache.scale).clamp(-limit, limit).to(DTYPES[format])]
    else:
        parts = tensors_of(foveal.quantize(keys, format, scale_rule=rule, backend="reference"))
    for whole, part in zip(tensors_of(cache), map(raw, parts), strict=False):
        for token, slot in enumerate(slots):
            if slot >= 0:
                whole.view(torch.uint8).view(-1, *part.shape[1:])[slot] = part[token]
    return cache


def rotated(keys, cos, sin, positions, interleaved):
    keys, pair = keys.float().clone(), torch.arange(32)
    first, second = (2 * pair - 64, 2 * pair - 63) if interleaved else (pair - 64, pair - 32)
    for key, position in zip(keys, positions, strict=True):
        a, b, c, s = key[..., first], key[..., second], cos[position].float(), sin[position].float()
        key[..., first], key[..., second] = a * c - b * s, a * s + b * c
    return keys


def tables(dtype=FP32):
    """Each row holds the cosines and then the sines, so neither table is contiguous."""
    angles = torch.rand(9, 32, dtype=torch.float64) * 7
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


def rotation(table, positions):
    cos, sin = table.to(DEVICE).chunk(2, 1)
    return {"cos": cos, "sin": sin, "positions": index(positions)}


@pytest.mark.parametrize(
    ("format", "rule"), [*((x, None) for x in DTYPES), ("mxfp4", "even"), ("fp8_ds_mla", "exact")]
)
def test_every_format(backend, format, rule):
    tokens = 1001 if HAS_GPU else 9
    keys, slots = spread(tokens, 576), (torch.randperm(3 * tokens)[:tokens] - 1).tolist()
    slots[1] = -1
    kv = junk_cache(format, tokens, 3)
    result = foveal.append_kv(kv, keys.to(DEVICE), index(slots), scale_rule=rule, backend=backend)
    assert result is None
    assert_same_bytes(kv, filled(format, (tokens, 3), keys, slots, rule))


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize(
    ("leading", "heads"),
    [((12,), ()), ((12, 1), ()), ((2, 6, 1), ()), ((12, 3), (3,)), ((4, 3, 2), (2,))],
)
def test_shapes(backend, format, leading, heads):
    keys, kv = spread(len(SLOTS), *heads, 576), junk_cache(format, *leading)
    foveal.append_kv(kv, keys.to(DEVICE), index(SLOTS), backend=backend)
    assert_same_bytes(kv, filled(format, leading, keys, SLOTS))


@pytest.mark.parametrize(("format", "width"), [("fp16", 256), ("mxfp4", 320), ("mxfp4", 512)])
def test_widths(backend, format, width):
    keys, kv = spread(3, width, dtype=torch.float16), junk_cache(format, 4, 3, width=width)
    foveal.append_kv(kv, keys.to(DEVICE), index([4, -1, 9], torch.int32), backend=backend)
    assert_same_bytes(kv, filled(format, (4, 3), keys, [4, -1, 9]))


@pytest.mark.parametrize(
    ("format", "new_apart", "kv_apart"),
    [
        *(
            (format, *apart)
            for format in ("bf16", "fp8", "mxfp4")
            for apart in [(True, False), (False, True), (True, True)]
        ),
        ("fp8_ds_mla", True, False),
    ],
)
def test_rope_apart(backend, format, new_apart, kv_apart):
    keys, kv = spread(len(SLOTS), 576), junk_cache(format, 4, 3)
    new, options, (data, *scale) = keys.to(DEVICE), {}, tensors_of(kv)
    if new_apart:
        new, options["new_rope"] = new[:, :512].contiguous(), new[:, 512:].contiguous()
    if kv_apart:
        data, rope = (junk(4, 3, columns(format, n), dtype=data.dtype) for n in (512, 64))
        options["kv_rope"] = rope
    foveal.append_kv(wrap(format, data, *scale), new, index(SLOTS), **options, backend=backend)
    data = torch.cat([raw(data), raw(rope)], -1) if kv_apart else data
    assert_same_bytes(wrap(format, data, *scale), filled(format, (4, 3), keys, SLOTS))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [("bf16", FP32), ("fp8", BF16), ("fp8_ds_mla", torch.float64), ("mxfp4", torch.float16)],
)
def test_rotation(backend, format, dtype, interleaved):
    positions, table = [8, 99, 0, 3, 3, -5, 1], tables(dtype)  # skipped tokens have no position
    keys, kv = spread(len(SLOTS), 2, 576), junk_cache(format, 4, 3, 2)
    new = keys.to(DEVICE, copy=True)
    options = rotation(table, positions) | {"interleaved": interleaved, "backend": backend}
    foveal.append_kv(kv, new[..., :512], index(SLOTS), new_rope=new[..., 512:], **options)
    expected = rotated(keys, *table.chunk(2, 1), [p % 9 for p in positions], interleaved)
    assert_same_bytes(kv, filled(format, (4, 3, 2), expected, SLOTS))
    assert torch.equal(new.cpu(), keys)


@pytest.mark.parametrize(
    ("interleaved", "turned"), [(True, {0: -2, 1: 1, 32: -4, 33: 3}), (False, {0: -3, 32: 1})]
)
def test_a_quarter_turn(backend, interleaved, turned):
    keys, table = torch.zeros(1, 576, dtype=BF16), torch.zeros(2, 64)
    keys[0, [512, 513, 544, 545]] = torch.tensor([1, 2, 3, 4], dtype=BF16)
    table[1, 1:16] = table[1, 32] = table[1, 48] = 1  # pairs 0 and 16 turn, and 1 to 15 stay
    kv, options = junk_cache("bf16", 1), rotation(table, [1]) | {"interleaved": interleaved}
    foveal.append_kv(kv, keys.to(DEVICE), index([0]), **options, backend=backend)
    expected = {1: 2, 33: 4} | turned
    assert kv[0, 512:].tolist() == [expected.get(column, 0) for column in range(64)]


@pytest.mark.parametrize("format", ["bf16", "fp8_ds_mla", "mxfp4"])
def test_unaligned_views(backend, format):
    """Heads lie outside tokens, pages and rows are padded, and the scales are a padded matrix."""
    source = spread(2, len(SLOTS), 608, dtype=FP32)
    keys, new = (x.transpose(0, 1)[..., 1:577] for x in (source, source.to(DEVICE)))
    whole, scales = junk(4, 2, 4, columns(format, 576) + 3, dtype=DTYPES[format]), junk(32, 24)
    data = whole.transpose(1, 2)[:, :3, :, 1:-2]
    kv = wrap(format, data)
    if format == "mxfp4":
        kv = foveal.Quantized(data.view(FP4), scales.view(E8M0))
    foveal.append_kv(kv, new, index([[slot, 1] for slot in SLOTS])[:, 0], backend=backend)
    written = wrap(format, data, scales[:24, :18].view(4, 3, 2, 18) if format == "mxfp4" else None)
    assert_same_bytes(written, filled(format, (4, 3, 2), keys, SLOTS))
    for part in tensors_of(written):
        part.view(torch.uint8).fill_(JUNK)
    assert (raw(whole) == JUNK).all() and (raw(scales) == JUNK).all()


def test_slots_and_positions_out_of_range_are_loud_and_write_nothing(kernel):
    keys, whole, table = spread(6, 576), junk_cache("bf16", 6, 3), tables()
    slots, options = index([12, 2, 2**32 + 1, 4, 5, 6]), rotation(table, [0, 1, 0, 9, -1, 2**32])
    foveal.append_kv(whole[:4], keys.to(DEVICE), slots, **options, backend=kernel)
    assert_reported("append_kv", {"slots", "positions"})
    expected = rotated(keys[1:2], *table.chunk(2, 1), [1], True)
    assert_same_bytes(whole, filled("bf16", (6, 3), expected, [2]))


@pytest.mark.parametrize(
    ("slot", "position", "message"),
    [
        (12, 0, r"slots\[1\] is 12, but the cache holds 12 tokens"),
        (1, 9, r"positions\[1\] is 9, but cos has 9 rows"),
        (1, -1, r"positions\[1\] is -1"),
    ],
)
def test_contents_are_checked_on_request(backend, slot, position, message, monkeypatch):
    if backend != "reference":
        monkeypatch.setenv("FOVEAL_CHECK", "1")
    kv, options = junk_cache("bf16", 4, 3), rotation(tables(), [0, position])
    with pytest.raises(ValueError, match=message):
        foveal.append_kv(
            kv, spread(2, 576).to(DEVICE), index([0, slot]), **options, backend=backend
        )
    assert (raw(kv) == JUNK).all()


@each_format
@pytest.mark.parametrize("slots", [[], [-1, -1]])
def test_nothing_to_write(backend, format, slots):
    kv, new = junk_cache(format, 4, 3), spread(len(slots), 576).to(DEVICE)
    foveal.append_kv(kv, new, index(slots), backend=backend)
    assert_same_bytes(kv, junk_cache(format, 4, 3))


def test_torch_compile_with_a_rotation_into_two_views_of_one_cache():
    def step(kv, new, slots, options):
        foveal.append_kv(kv[..., :512], new, slots, kv_rope=kv[..., 512:], **options)

    keys, kv, table = spread(2, 576), junk_cache("bf16", 4, 3), tables()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    compiled(kv, keys.to(DEVICE), index([7, 2]), rotation(table, [3, 8]) | {"interleaved": False})
    expected = rotated(keys, *table.chunk(2, 1), [3, 8], False)
    assert_same_bytes(kv, filled("bf16", (4, 3), expected, [7, 2]))


@pytest.mark.gpu
def test_slots_past_32_bits(kernel):
    pages, keys = 2**32 // (64 * 576) + 2, spread(2, 576)
    data = torch.empty(pages, 64, 576, dtype=torch.uint8, device=DEVICE)
    data[-1] = JUNK
    kv = foveal.Quantized(data.view(DTYPES["fp8"]), scalar(0.3))
    foveal.append_kv(kv, keys.to(DEVICE), index([63, 1]) + (pages - 1) * 64, backend=kernel)
    assert_same_bytes(data[-1], filled("fp8", (64,), keys, [63, 1]).data)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8_ds_mla", "mxfp4"])
def test_more_tokens_than_a_grid_axis(kernel, format):
    """Every page gets the same three keys."""
    keys, kv = spread(3, 576), junk_cache(format, 22_000, 3)
    foveal.append_kv(kv, keys.to(DEVICE).repeat(22_000, 1), index(range(66_000)), backend=kernel)
    page = filled(format, (1, 3), keys, range(3))
    for found, expected in zip(tensors_of(kv), tensors_of(page), strict=True):
        assert (raw(found) == raw(expected)).all()


@pytest.mark.gpu
def test_a_graph_follows_its_slots_and_scale(kernel):
    keys, kv, slots = spread(3, 576), junk_cache("fp8", 4, 3), index([-1] * 3)
    new, graph = keys.to(DEVICE), torch.cuda.CUDAGraph()
    kv.scale.fill_(1.7)
    foveal.append_kv(kv, new, slots, backend=kernel)
    with torch.cuda.graph(graph):
        foveal.append_kv(kv, new, slots, backend=kernel)
    slots.copy_(index([4, -1, 11]))
    kv.scale.fill_(0.3)
    graph.replay()
    assert_same_bytes(kv, filled("fp8", (4, 3), keys, [4, -1, 11]))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sizes_never_compile_and_calls_never_wait(kernel):
    compiled = set()
    for tokens, pages, page_size in [(1, 1, 1), (16, 2, 16), (17, 9, 3), (33, 1, 544)]:
        kv, new = junk_cache("mxfp4", pages, page_size), spread(tokens, 576).to(DEVICE)
        slots = index(range(tokens))
        torch.cuda.set_sync_debug_mode("error")
        try:
            foveal.append_kv(kv, new, slots, backend=kernel)
            foveal.quantize(foveal.dequantize(kv, backend=kernel), "mxfp4", backend=kernel)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        compiled.add(launch._outcome.cache_info().misses)
    assert len(compiled) == 1
