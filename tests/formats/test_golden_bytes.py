"""The bytes that users store. Each expectation is worked out from the format's definition."""

import struct

import pytest
import torch
from support.cache_bytes import (
    BF16,
    E8M0,
    FN,
    FNUZ,
    FP4,
    FP16,
    FP32,
    INF,
    NAN,
    assert_values,
    junk,
    junk_cache,
    octets,
    raw,
    scalar,
)
from support.machine import DEVICE

import foveal

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
MAX = torch.finfo(FP32).max
UP, DOWN = 1 + 2.0**-23, 1 - 2.0**-23


def e4m3(byte, dtype=FN):
    if byte in ((0x7F, 0xFF) if dtype == FN else (0x80,)):
        return NAN
    exponent, mantissa, bias = byte >> 3 & 15, byte & 7, 7 if dtype == FN else 8
    size = ((exponent > 0) + mantissa / 8) * 2.0 ** (max(exponent, 1) - bias)
    return -size if byte & 0x80 else size


def padded(values, size):
    return [*values, *[0] * (size - len(values))]


def floats(values, dtype=FP32):
    return torch.tensor(values, dtype=FP32).to(dtype).to(DEVICE)


@pytest.mark.parametrize(
    ("format", "golden"),
    [
        ("bf16", "3f80 3f80 3f82 3f80 3f80 8000 b089 7f80 ff80 7fc0 7fc0 4780 7f80 0001"),
        ("fp16", "3c00 3c04 3c0c 3c00 3c02 8000 8000 7c00 fc00 7e00 7e00 7c00 7c00 0000"),
    ],
)
def test_halves(backend, format, golden):
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11]
    x = floats([1, *ties, -0.0, -1e-9, INF, -INF, NAN, -NAN, 65520, MAX, 2.0**-133])
    result = foveal.quantize(x, format, backend=backend)
    words = struct.unpack("<14H", bytes(raw(result).tolist()))
    assert " ".join(f"{word:04x}" for word in words) == golden


@pytest.mark.parametrize("dtype", [FN, FNUZ])
@pytest.mark.parametrize("scale", [1.0, 0.3, 2.0**-130])
def test_every_e4m3_byte(backend, dtype, scale):
    x = foveal.Quantized(octets(range(256)).view(dtype), scalar(scale))
    expected = [e4m3(byte, dtype) * x.scale.item() for byte in range(256)]
    assert_values(foveal.dequantize(x, dtype=FP32, backend=backend), expected)


@pytest.mark.parametrize(
    ("format", "golden"),
    [
        ("fp8", "30 b8 00 80 80 7e fe 7e 7f 7f 38 3a 00 02"),
        ("fp8_fnuz", "38 c0 00 00 00 7f ff 7f 80 80 40 42 01 03"),
    ],
)
def test_fp8_is_appended_with_the_scale_that_it_has(backend, format, golden):
    ties = [2.125, 2.375, 2.0**-9, 3 * 2.0**-9]
    new = floats([padded([1, -2, 0, -0.0, -1e-9, INF, -INF, 1e6, NAN, -NAN, *ties], 576)], BF16)
    kv = junk_cache(format, 1)
    kv.scale.fill_(2)
    foveal.append_kv(kv, new, torch.tensor([0], device=DEVICE), backend=backend)
    assert raw(kv.data).tolist() == [padded(bytes.fromhex(golden), 576)]
    assert kv.scale.item() == 2


# A block's first values, the rest being 0; then its scale and first bytes for "ceil" and "even".
BLOCKS = [
    (E2M1, "7f 10 32 54 76 98 ba dc fe", None),
    (E2M1[::-1], "7f ef cd ab 89 67 45 23 01", None),
    ([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "7f 07 22 44 66", None),
    ([6, *(UP * x for x in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5))], "7f 17 32 54 76", None),
    ([6, *(DOWN * x for x in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5))], "7f 07 21 43 65", None),
    ([4, 1], "7f 26", None),
    ([6 * UP, 1], "80 15", "7f 27"),
    ([7 * DOWN, 1], "80 15", "7f 27"),
    ([7, 1], "80 16", None),
    ([-3 * 2.0**-20, 2.0**-21], "6a 2f", None),
    ([], "00", None),
    ([-0.0], "00 08", None),
    ([1, -1e-9], "7d 86", None),
    ([-1e-9], "5f 0e", None),
    ([INF, -INF, 3, 1], "7e f7 47", None),
    ([INF], "00 07", None),
    ([1, NAN, -2], "ff", None),
    ([-NAN, INF], "ff", None),
    ([MAX, -(2.0**126)], "fd a6", None),
    ([6 * 2.0**-127, 2.0**-128], "00 17", None),
    ([2.0**-127, 2.0**-149], "00 02", None),
]


@pytest.mark.parametrize("rule", [None, "ceil", "even"])
def test_mxfp4_encoding(backend, rule):
    x = floats([padded(values, 32) for values, _, _ in BLOCKS])
    result = foveal.quantize(x, "mxfp4", scale_rule=rule, backend=backend)
    assert result.format == "mxfp4" and result.data.dtype == result.scale.dtype == torch.uint8
    found = torch.cat([result.scale, result.data], 1).tolist()
    for block, (values, ceil, even) in zip(found, BLOCKS, strict=True):
        assert block == padded(bytes.fromhex(even if rule == "even" and even else ceil), 17), values


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
def test_every_mxfp4_byte_with_extreme_scales(backend, dtype):
    scales = [0, 1, 100, 126, 127, 128, 142, 252, 253, 254, 255]
    data = octets([list(range(256))] * len(scales)).view(FP4)
    x = foveal.Quantized(data, octets([[byte] * 16 for byte in scales]).view(E8M0))
    values = [E2M1[code] for byte in range(256) for code in (byte & 15, byte >> 4)]
    expected = [[x * (NAN if s == 255 else 2.0 ** (s - 127)) for x in values] for s in scales]
    assert_values(foveal.dequantize(x, dtype=dtype, backend=backend), expected)


# The first values of each group of 128; then the bytes of their codes, and of their scale.
GROUPS = {
    "ceil": [
        ([448, -1, 1.0625, 1.1875, -1e-9], "7e b8 38 3a 80", "00 00 80 3f"),
        ([448 * UP, -1], "76 b0", "00 00 00 40"),
        ([], "", "00 00 80 00"),
        ([NAN, INF, -INF, 7, 1], "7f 7e fe 7e 68", "00 00 80 3c"),
        ([MAX], "78", "00 00 80 7b"),
        ([-1e-9], "f9", "00 00 80 2c"),
        ([2.0**-127], "30", "00 00 80 00"),
        ([-INF], "fe", "00 00 80 00"),
    ],
    "exact": [
        ([448, -1], "7e b8", "00 00 80 3f"),
        ([-1344, 3], "fe 38", "00 00 40 40"),
        ([], "", "00 00 80 00"),
        ([NAN, INF, 1, 0.5], "7f 7e 7e 76", "25 49 12 3b"),
    ],
}
ROPE = [1, -2.5, 1 + 3 * 2.0**-8, -1e-9, -INF, -NAN], "80 3f 20 c0 82 3f 89 b0 80 ff c0 7f"


@pytest.mark.parametrize("rule", [None, "ceil", "exact"])
def test_record_encoding(backend, rule):
    groups, x, expected = GROUPS[rule or "ceil"], [], []
    for start in range(0, len(groups), 4):
        values, codes, scales = zip(*groups[start : start + 4], strict=True)
        x.append([v for group in values for v in padded(group, 128)] + padded(ROPE[0], 64))
        latent = [byte for group in codes for byte in padded(bytes.fromhex(group), 128)]
        expected.append(latent + padded(bytes.fromhex(" ".join([*scales, ROPE[1]])), 16 + 128))
    result = foveal.quantize(floats(x), "fp8_ds_mla", scale_rule=rule, backend=backend)
    assert result.format == "fp8_ds_mla" and result.scale is None
    assert result.data.dtype == torch.uint8 and result.data.tolist() == expected


@pytest.mark.parametrize(("dtype", "offset"), [(torch.uint8, 0), (torch.int8, 0), (FN, 1)])
def test_record_decoding_takes_any_scale(backend, dtype, offset):
    scale_bytes = struct.pack("<4f", 0.3, -1.7, 2.0**-130, 2.0**121)
    scales = struct.unpack("<4f", scale_bytes)
    rope = bytes.fromhex("80 3f 20 c0 01 00 00 80 80 ff c0 7f")
    data = junk(656 + offset)[offset:]
    data.copy_(octets([*range(256), *range(256), *scale_bytes, *padded(rope, 128)]))
    expected = [e4m3(at % 256) * scales[at // 128] for at in range(512)]
    expected += padded([1, -2.5, 2.0**-133, -0.0, -INF, NAN], 64)
    x = foveal.Quantized(data.view(dtype), format="fp8_ds_mla")
    assert_values(foveal.dequantize(x, dtype=FP32, backend=backend), expected)
