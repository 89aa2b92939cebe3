"""The format "fp8_indexer", in `quantize`, `dequantize` and `append_kv`."""

import math
import struct

import pytest
import torch
from support.cache_bytes import (
    BF16,
    FN,
    FP16,
    FP32,
    INF,
    JUNK,
    NAN,
    assert_values,
    junk,
    raw,
    spread,
)
from support.graphs import capture
from support.machine import DEVICE
from support.memory import gigabytes
from support.tensors import index, zeros
from support.wild import assert_reported

import foveal

FORMAT = "fp8_indexer"
RULES = ["ceil", "exact"]


def pages(data):
    return foveal.Quantized(data, format=FORMAT)


def encoded(keys, rule):
    """Codes and scales of keys on the CPU, with each scale worked out in Python's floats."""
    scales = []
    for key in keys.flatten(0, -2).tolist():
        largest = max([abs(x) for x in key if math.isfinite(x)] + [float(torch.tensor(1e-4))])
        scale = largest / 448
        scales.append(2.0 ** math.ceil(math.log2(scale)) if rule == "ceil" else scale)
    scales = torch.tensor(scales, dtype=FP32).view(*keys.shape[:-1], 1)
    codes = raw((keys.float() / scales).clamp(-448, 448).to(FN)).masked_fill(keys.isnan(), 0x7F)
    return codes, raw(scales)


def page_bytes(keys, rule):
    return torch.cat([part.flatten(1) for part in encoded(keys, rule)], 1)


def assert_bytes(data, expected):
    torch.testing.assert_close(raw(data).flatten(1), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rule", "codes", "scales"),
    [
        (None, ["7e b8 30 80", "78 f4 7e 7f", "00 00 00 00"], "0000803f 0000803c 00008034"),
        ("exact", ["7e b8 30 80", "7e fa 7e 7f", "00 00 00 00"], "0000803f 2549123c adac6f34"),
    ],
)
def test_golden_page(backend, rule, codes, scales):
    x = torch.zeros(1, 3, 32)
    x[0, :2, :4] = torch.tensor([[448, -1, 0.5, -0.0], [4, -3, INF, -NAN]])
    found = foveal.quantize(x.to(DEVICE), FORMAT, scale_rule=rule, backend=backend)
    assert (found.format, found.scale, found.data.shape) == (FORMAT, None, (1, 3, 36))
    expected = b"".join(bytes.fromhex(key) + bytes(28) for key in codes) + bytes.fromhex(scales)
    assert bytes(found.data.flatten().tolist()).hex(" ") == expected.hex(" ")


def test_a_reader_takes_any_scale(backend):
    page = bytes.fromhex("38c07e01807f") + bytes(26) + b"\x44" * 32 + struct.pack("<2f", 3, -0.25)
    data = index(list(page), torch.uint8).view(1, 2, 1, 36)
    found = foveal.dequantize(pages(data), dtype=FP32, backend=backend)
    first = [3, -6, 1344, 3 * 2.0**-9, -0.0, NAN] + [0] * 26
    assert_values(found, [[[first], [[-0.75] * 32]]])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("size", "dtype"), [(32, FP32), (64, FP16), (128, BF16)])
def test_bytes_of_any_input(backend, rule, size, dtype):
    any_bits = torch.randint(256, (2, 7, size * dtype.itemsize), dtype=torch.uint8).view(dtype)
    edges = torch.zeros(1, 7, size)
    edges[0, :, 0] = torch.tensor([448, 448.00003, 447.99997, 1e-4, 1.1e-4, 1e-40, -INF])
    x = torch.cat([spread(7, 7, size, dtype=dtype), any_bits, edges.to(dtype)])
    found = foveal.quantize(x.to(DEVICE), FORMAT, scale_rule=rule, backend=backend)
    assert_bytes(found.data, page_bytes(x, rule))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 64, 1, 128), BF16), ((5, 1, 32), FP32)])
def test_round_trip_between_strided_tensors(backend, rule, shape, dtype):
    count, page_size, *_, size = shape
    x = spread(page_size, count, *shape[2:], dtype=FP32).transpose(0, 1)
    pool = junk(count, page_size * (size + 4) + 12)
    out = pages(pool[:, 4:-8].view(*shape[:-1], size + 4))
    assert foveal.quantize(x.to(DEVICE), FORMAT, out=out, scale_rule=rule, backend=backend) is out
    assert (pool[:, :4] == JUNK).all() and (pool[:, -8:] == JUNK).all()
    assert_bytes(out.data, page_bytes(x, rule))

    wide = junk(*shape[:-1], size + 1, dtype=dtype)
    found = foveal.dequantize(out, dtype=dtype, out=wide[..., 1:], backend=backend).cpu()
    codes, scales = encoded(x, rule)
    exact = codes.view(FN).float() * scales.view(FP32)
    assert torch.equal(found, exact.to(dtype)) and (raw(wide[..., :1]) == JUNK).all()
    assert ((exact - x).abs() <= x.abs() / 16 + scales.view(FP32) * 2.0**-10).all()


@pytest.mark.parametrize("shape", [(0, 4, 32), (3, 0, 1, 64)])
def test_no_keys(backend, shape):
    found = foveal.quantize(torch.empty(shape, device=DEVICE), FORMAT, backend=backend)
    assert foveal.dequantize(found, backend=backend).shape == shape
    foveal.append_kv(found, torch.ones(1, shape[-1], device=DEVICE), index([-1]), backend=backend)


def expected_cache(keys, slots, rule):
    """Four pages of 5 keys."""
    parts = encoded(keys, rule)
    caches = [torch.full((20, part.shape[1]), JUNK, dtype=torch.uint8) for part in parts]
    for cache, part in zip(caches, parts, strict=True):
        for token, slot in enumerate(slots):
            if 0 <= slot < 20:
                cache[slot] = part[token]
    return torch.cat([cache.view(4, -1) for cache in caches], 1)


@pytest.mark.parametrize(
    ("size", "rule", "head", "dtype"),
    [(128, None, (), torch.int64), (32, "exact", (1,), torch.int32)],
)
def test_append_writes_only_its_slots(backend, size, rule, head, dtype):
    slots = [-1] * 14 + [19, -1, 0, 4, 5, -7, 12]
    keys, data = spread(len(slots), 2 * size)[:, size:], junk(4, 5, *head, size + 4)
    new = keys.to(DEVICE).view(-1, *head, size)
    foveal.append_kv(pages(data), new, index(slots, dtype), scale_rule=rule, backend=backend)
    assert_bytes(data, expected_cache(keys, slots, rule or "ceil"))


@pytest.mark.parametrize("interleaved", [True, False])
def test_append_rotates_the_first_columns(backend, interleaved):
    keys, angles, data = spread(3, 128), torch.randn(9, 32), junk(4, 5, 132)
    slots, positions = [7, 18, 2], [8, 0, 3]
    cos, sin, turned = angles.cos(), angles.sin(), keys.float()
    left, right = (slice(0, 64, 2), slice(1, 64, 2)) if interleaved else (slice(32), slice(32, 64))
    a, b, c, s = keys[:, left].float(), keys[:, right].float(), cos[positions], sin[positions]
    turned[:, left], turned[:, right] = a * c - b * s, b * c + a * s
    tables = {"cos": cos.to(DEVICE), "sin": sin.to(DEVICE), "positions": index(positions)}
    given = pages(data), keys.to(DEVICE), index(slots)
    foveal.append_kv(*given, **tables, interleaved=interleaved, backend=backend)
    assert_bytes(data, expected_cache(turned, slots, "ceil"))


def test_slots_past_the_cache(kernel, monkeypatch):
    keys, slots, pool = spread(3, 128), [20, 2**32 + 1, 6], junk(5, 5, 132)
    given = pages(pool[:4]), keys.to(DEVICE), index(slots)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"slots\[0\] is 20"):
        patch.setenv("FOVEAL_CHECK", "1")
        foveal.append_kv(*given, backend=kernel)
    assert (pool == JUNK).all()
    foveal.append_kv(*given, backend=kernel)
    assert_reported("append_kv", {"slots"})
    assert_bytes(pool[:4], expected_cache(keys, slots, "ceil"))
    assert (pool[4] == JUNK).all()


@pytest.mark.gpu
def test_slots_past_32_bits(kernel):
    """The last four pages start past byte 2**32."""
    count, keys, slots = 2**32 // (5 * 132) + 5, spread(3, 128), [19, 0, 7]
    with gigabytes(count * 5 * 132) as memory:
        data = memory.view(count, 5, 132)
        data[-4:] = JUNK
        far = index(slots) + (count - 4) * 5
        foveal.append_kv(pages(data), keys.to(DEVICE), far, backend=kernel)
        found = data[-4:].clone()
    assert_bytes(found, expected_cache(keys, slots, "ceil"))


@pytest.mark.gpu
def test_a_graph_follows_its_slots_and_keys(kernel):
    keys, data, new, slots = spread(3, 128), junk(4, 5, 132), zeros(3, 128), index([-1] * 3)
    graph, _ = capture(lambda: foveal.append_kv(pages(data), new, slots, backend=kernel))
    new.copy_(keys)
    slots.copy_(index([4, -1, 11]))
    graph.replay()
    assert_bytes(data, expected_cache(keys, [4, -1, 11], "ceil"))


def test_the_indexer_reads_what_quantize_writes(backend):
    cache = foveal.quantize(spread(2, 8, 32).to(DEVICE), FORMAT, backend=backend)
    q, weights = torch.eye(32)[None, :1].to(FN).to(DEVICE), torch.ones(1, 1, device=DEVICE)
    ends, table = index([16], torch.int32), index([[1, 0]], torch.int32)
    logits = foveal.indexer_logits(q, cache, weights, ends, block_table=table, backend=backend)
    keys = foveal.dequantize(cache, dtype=FP32, backend=backend)
    assert torch.equal(logits[0], keys.flip(0)[..., 0].flatten().relu())


def quantize(*shape, dtype=BF16, **options):
    foveal.quantize(zeros(*shape, dtype=dtype), FORMAT, **options)


def append(size=32, **options):
    foveal.append_kv(pages(junk(2, 4, 36)), zeros(1, size), index([0]), **options)


BAD = {
    r"x has shape \[8, 32\], expected \[pages": lambda: quantize(8, 32),
    r"x has shape \[2, 4, 48\].* a width in \[32, 64, 128\]": lambda: quantize(2, 4, 48),
    r"x has shape \[2, 4, 2, 32\]": lambda: quantize(2, 4, 2, 32),
    "x has dtype torch.float64": lambda: quantize(2, 4, 32, dtype=torch.float64),
    "scale_rule is 'even', which fp8_indexer": lambda: quantize(2, 4, 32, scale_rule="even"),
    "out.format is None": lambda: quantize(2, 4, 32, out=foveal.Quantized(junk(2, 4, 36))),
    r"out.data has shape \[1, 8, 36\]": lambda: quantize(2, 4, 32, out=pages(junk(1, 8, 36))),
    "out.data has .* overlap": lambda: quantize(2, 4, 32, out=pages(junk(4, 36).expand(2, 4, 36))),
    r"out has shape \[8, 32\]": lambda: foveal.dequantize(pages(junk(2, 4, 36)), out=zeros(8, 32)),
    r"new has shape \[1, 64\], expected \[tokens, 32\]": lambda: append(64),
    "new_rope is given, but .* the indexer's keys": lambda: append(new_rope=zeros(1, 64)),
    "kv_rope is given": lambda: append(kv_rope=zeros(2, 4, 64)),
    "scale_rule is 'even'": lambda: append(scale_rule="even"),
    "sin is None": lambda: append(cos=zeros(4, 8)),
    "interleaved is False": lambda: append(interleaved=False),
    "a head has 32 columns": lambda: append(
        cos=zeros(4, 32), sin=zeros(4, 32), positions=index([0])
    ),
}
BAD_PAGES = {
    "data is a list": lambda: pages([]),
    "data has dtype torch.bfloat16": lambda: pages(zeros(2, 4, 36)),
    r"data has shape \[8, 36\]": lambda: pages(junk(8, 36)),
    r"data has shape \[2, 4, 32\].* \[36, 68, 132\]": lambda: pages(junk(2, 4, 32)),
    r"data has strides \(160, 40, 1\)": lambda: pages(junk(2, 4, 40)[..., :36]),
    r"data has strides \(145, 36, 1\)": lambda: pages(junk(2, 145)[:, :144].view(2, 4, 36)),
    "data has .* starts at byte 2": lambda: pages(junk(290)[2:].view(2, 4, 36)),
    "scale is given": lambda: foveal.Quantized(junk(2, 4, 36), zeros(2, 4, dtype=FP32), FORMAT),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


@pytest.mark.parametrize("message", BAD_PAGES)
def test_bad_pages(message):
    with pytest.raises((TypeError, ValueError), match=rf"^x\.{message}"):
        foveal.dequantize(BAD_PAGES[message]())
    with pytest.raises((TypeError, ValueError), match=rf"^kv\.{message}"):
        foveal.append_kv(BAD_PAGES[message](), zeros(1, 32), index([0]))


def test_attention_refuses_it():
    cache, q = pages(junk(2, 4, 1, 132)), zeros(1, 1, 128)
    batch = foveal.Batch.paged(index([1], torch.int32), index([[0]], torch.int32))
    for call in (
        lambda: foveal.mla_decode(zeros(1, 16, 576), cache, batch, softmax_scale=1.0),
        lambda: foveal.paged_attention(q, cache, cache, batch),
        lambda: foveal.flash_attention(q[None], cache, cache),
        lambda: foveal.append_kv((cache, cache), (q, q), index([0])),
    ):
        with pytest.raises(ValueError, match="format is 'fp8_indexer', which holds only the index"):
            call()
