"""The format "int4": its bytes, its error, its calibration, and the calls that write it."""

import pytest
import torch
from support import int4_heads
from support.binaries import TARGETS
from support.cache_binaries import assert_vectorised, build
from support.cache_bytes import (
    BF16,
    FN,
    FP16,
    FP32,
    INF,
    NAN,
    assert_same_bytes,
    junk,
    octets,
    raw,
    scalar,
)
from support.machine import DEVICE
from support.ops import record_of
from support.plain_attention import Recorded, angles, rotate
from support.tensors import floats, index, zeros

import foveal
from foveal import Batch, Quantized
from foveal.ops.append import APPEND_PAIR
from foveal.ops.quantize import DEQUANTIZE, QUANTIZE

each_size = pytest.mark.parametrize("size", [64, 128, 256])


def junk_cache(*shape, calibration=None, device=DEVICE):
    data = junk(*shape[:-1], shape[-1] // 2, device=device)
    return Quantized(data, junk(*shape[:-1], dtype=FP16, device=device), "int4", calibration)


def heads(*shape, dtype=BF16):
    """On the CPU. They differ in size, and have an outlier channel."""
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()
    x[..., 5] *= 9
    return x.to(dtype)


def scale_bits(x):
    return x.scale.view(torch.int16).cpu().tolist()


def errors(found, x):
    return (found.double().cpu() - x.double()).norm(dim=-1) / x.double().norm(dim=-1)


# The stored bytes. Each expectation is worked out from the format's definition.


def test_the_rotation_and_the_order_of_the_nibbles(backend):
    """Column j of the rotated head is the sum of `x[i] * sign(i) * (-1) ** popcount(i & j) / 8`.

    The signs of 1, 19 and 32 are +, - and +. So this head becomes 1, -1, 1, -1 and so on, plus
    -2, 2, 2, -2 with the opposite signs in odd quarters, plus 4 in the first half and -4 after it.
    The quarters start 3, 5, 7, 1 and 7, 1, 3, 5, and the same less 8. The root mean square is the
    root of 21, so a step is 1.535, and 1, 3, 5 and 7 get the levels 1, 3, 7 and 9. The scale is
    84 / 108, which is 100 / 128 in seven bits.
    """
    x = torch.zeros(64, device=DEVICE)
    x[1], x[19], x[32] = 8, 16, 32
    found = foveal.quantize(x, "int4", backend=backend)
    assert raw(found.data).tolist() == [0xC9, 0x74, 0x8B, 0x36, 0x9C, 0x47, 0xB8, 0x63] * 4
    assert scale_bits(found) == 0x3A40
    back = foveal.dequantize(found, dtype=FP32, backend=backend).cpu()
    assert back.nonzero().flatten().tolist() == [1, 19, 32]
    assert back[[1, 19, 32]].tolist() == [6.25, 18.75, 31.25]


@each_size
def test_every_code_in_every_nibble(backend, size):
    data = torch.stack([torch.arange(256).roll(nth * 37) for nth in range(size // 2)], 1)
    scales = torch.tensor([1.0, 2.0**-24, 4096.0, 0.3], dtype=FP16).repeat(64)
    x = Quantized(data.to(DEVICE, torch.uint8), scales.to(DEVICE), "int4")
    found = foveal.dequantize(x, dtype=FP32, backend=backend)
    assert errors(found, int4_heads.values_of(x).cpu()).max() < 1e-7


def test_zeros_infinities_and_nan_spoil_no_other_head(backend):
    x = torch.randn(8, 64)
    x[1], x[3], x[5], x[7, 9] = 0, 0, INF, NAN
    x[3, 0] = -INF  # this counts as -65504, which makes every rotated value -8188
    found = foveal.quantize(x.to(DEVICE), "int4", backend=backend)
    assert raw(found.data)[[1, 3, 7]].tolist() == [[byte] * 32 for byte in (0x88, 0x55, 0x88)]
    assert scale_bits(found)[1::2] == [0, 0x6660, 0x6C00, 0x7E00]  # 0, 1632, 4096 and NaN
    back = foveal.dequantize(found, dtype=FP32, backend=backend).cpu()
    assert not back[1].any() and back[3].tolist() == [-65280] + [0] * 63
    assert back[5].isfinite().all() and back[7].isnan().all()
    alone = foveal.quantize(x[::2].to(DEVICE), "int4", backend=backend)
    assert_same_bytes(Quantized(found.data[::2], found.scale[::2]), alone)


@each_size
def test_bits_of_a_value(size):
    found = foveal.quantize(zeros(3, 16, 2, size), "int4", backend="reference")
    assert 8 * (found.data.nbytes + found.scale.nbytes) / (3 * 16 * 2 * size) == 4 + 16 / size
    assert found.scale.shape == (3, 16, 2) and found.scale.stride() == (32, 1, 16)


# Rounding.


@each_size
def test_the_error_of_any_head_is_about_a_tenth(size):
    x = torch.cat([heads(500, size, dtype=FP32).clamp(-9e3, 9e3), torch.ones(1, size)])
    x = torch.cat([x[x.norm(dim=-1) > 0.01], torch.eye(size)])
    found = foveal.quantize(x, "int4", backend="reference")
    values = int4_heads.values_of(found)
    assert errors(values, x).mean() < 0.11 and errors(values, x).max() < 0.25
    gain = (values * x).sum(-1) / x.double().square().sum(-1)
    assert (gain - 1).abs().max() <= 2**-7, "a score does not shrink"
    exact = int4_heads.levels_of(found.data) * found.scale.double()[:, None]
    assert torch.equal(exact.half().double(), exact)


@each_size
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_kernels_write_and_read_the_bytes_of_the_reference(kernel, size, dtype, is_calibrated):
    x = heads(2, 7, 3, size, dtype=dtype)
    x[0, :4] *= torch.tensor([1e-6, 1e-12, 1e-30, 1e30]).to(dtype).view(4, 1, 1)
    calibration = int4_heads.random_calibration(3, size, "cpu") if is_calibrated else None
    expected = junk_cache(*x.shape, calibration=calibration, device="cpu")
    found = junk_cache(*x.shape, calibration=calibration.to(DEVICE) if is_calibrated else None)
    foveal.quantize(x, "int4", out=expected, backend="reference")
    strided = x.to(DEVICE).transpose(0, 1).contiguous().transpose(0, 1)
    assert foveal.quantize(strided, "int4", out=found, backend=kernel) is found
    assert_same_bytes(found, expected)
    assert_same_bytes(
        foveal.dequantize(found, dtype=dtype, backend=kernel),
        foveal.dequantize(expected, dtype=dtype, backend="reference"),
    )


def test_a_calibration_shields_the_small_channels(backend):
    mean, factor = torch.randn(2, 64) * 30, torch.randn(2, 64).mul(2).exp()
    x, calibration = mean + factor * torch.randn(9, 2, 64), torch.stack([mean, factor])
    out = junk_cache(*x.shape, calibration=calibration.to(DEVICE))
    foveal.quantize(x.to(DEVICE), "int4", out=out, backend=backend)
    found = foveal.dequantize(out, dtype=FP32, backend=backend).cpu()
    assert errors((found - mean) / factor, (x - mean) / factor).max() < 0.2


# append_kv.


@pytest.mark.parametrize(
    ("size", "int4", "pages", "rotates"),
    [(128, "kv", (3, 4), True), (64, "k", (12,), False), (256, "v", (2, 6), False)],
)
def test_append_writes_what_quantize_does_and_nothing_else(backend, size, int4, pages, rotates):
    new, slots = heads(2, 5, 3, size), [7, -1, 0, 11, 4]
    calibration = int4_heads.random_calibration(3, size, DEVICE)

    def cache(name):
        if name in int4:
            return junk_cache(*pages, 3, size, calibration=calibration if name == "k" else None)
        return Quantized(junk(*pages, 3, size, dtype=FN), scalar(0.3))

    caches, expected, options, stored = tuple(map(cache, "kv")), map(cache, "kv"), {}, list(new)
    if rotates:
        (cos, sin), positions = angles(9, 16), [3, 0, 8, 1, 5]
        options = dict(cos=cos.to(DEVICE), sin=sin.to(DEVICE), positions=index(positions))
        stored[0] = rotate(new[0], cos, sin, positions, True)
    foveal.append_kv(caches, tuple(new.to(DEVICE)), index(slots), backend=backend, **options)
    for name, found, wanted, rows in zip("kv", caches, expected, stored, strict=True):
        for slot, row in zip(slots, rows.to(DEVICE), strict=True):
            data = wanted.data.flatten(0, len(pages) - 1)[slot]
            if slot >= 0 and name in int4:
                scale = wanted.scale.flatten(0, len(pages) - 1)[slot]
                out = Quantized(data, scale, "int4", wanted.calibration)
                foveal.quantize(row, "int4", out=out, backend="reference")
            elif slot >= 0:
                data.copy_((row.float() / wanted.scale).clamp(-448, 448).to(FN))
        assert_same_bytes(found, wanted)


def test_append_is_one_op_and_compiles():
    new, slots = tuple(heads(2, 3, 2, 64).to(DEVICE)), index([5, 0, 2])
    eager, compiled = ((junk_cache(2, 4, 2, 64), junk_cache(2, 4, 2, 64)) for _ in range(2))
    with Recorded() as ops:
        foveal.append_kv(eager, new, slots)
    assert ops.names == ["foveal::append_pair"]

    def step(caches):
        foveal.append_kv(caches, new, slots)
        return foveal.dequantize(foveal.quantize(new[0][None], "int4"))

    result = torch.compile(step, fullgraph=True, backend="aot_eager")(compiled)
    assert torch.equal(result, step(eager))
    for found, expected in zip(compiled, eager, strict=True):
        assert_same_bytes(found, expected)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "arch", [pytest.param(x, marks=[pytest.mark.smoke] * (x == "sm_90")) for x in TARGETS]
)
def test_the_kernels_build(arch):
    x = torch.empty(5, 2, 128, dtype=BF16)
    k = junk_cache(5, 2, 128, calibration=torch.ones(2, 2, 128), device="cpu")
    v, slots = junk_cache(5, 2, 128, device="cpu"), torch.arange(5)
    calls = {
        APPEND_PAIR: lambda: foveal.append_kv((k, v), (x, x), slots),
        QUANTIZE: lambda: foveal.quantize(x, "int4"),
        DEQUANTIZE: lambda: foveal.dequantize(k),
    }
    for op, call in calls.items():
        # Triton 3.9 spills two registers of the append with a calibration.
        assert_vectorised(build(op, record_of(call), arch, 8 * (op is APPEND_PAIR)))


# Bad input.

SHAPE = 2, 4, 2, 64


def changed(**fields):
    x = junk_cache(*SHAPE)
    return Quantized(**{"data": x.data, "scale": x.scale, "format": "int4"} | fields)


def fp8(size=64, **fields):
    return Quantized(junk(*SHAPE[:3], size, dtype=FN), scalar(1.0), **fields)


BAD_PAIRS = {
    r"KEYS.data has shape \[2, 4, 2, 48\], but int4 stores heads of 64, 128 or 256": lambda: (
        junk_cache(2, 4, 2, 96), changed()
    ),
    r"KEYS.scale has shape \[2, 4, 2, 1\], expected \[2, 4, 2\]; pass one scale for each": lambda: (
        changed(scale=zeros(2, 4, 2, 1, dtype=FP16)), changed()
    ),
    r"VALUES.scale has shape \[2\], expected \[2, 4, 2\]": lambda: (
        changed(), changed(scale=zeros(2, dtype=FP16))
    ),
    "VALUES.scale has dtype torch.float32, expected torch.float16": lambda: (
        changed(), changed(scale=floats(2, 4, 2))
    ),
    r"KEYS.data has dtype torch.uint8 but no scale; pass .*scale, 'int4'\)": lambda: (
        changed(scale=None), changed()
    ),
    "KEYS.data has dtype torch.bfloat16, expected torch.uint8": lambda: (
        changed(data=zeros(2, 4, 2, 32)), changed()
    ),
    r"KEYS.calibration has shape \[2, 1, 64\], expected \[2, 2, 64\]; pass the means": lambda: (
        changed(calibration=floats(2, 1, 64)), changed()
    ),
    "KEYS.calibration has dtype torch.bfloat16, expected torch.float32": lambda: (
        changed(calibration=zeros(2, 2, 64)), changed()
    ),
    "KEYS.calibration is a tuple, expected a Tensor": lambda: (
        changed(calibration=(floats(2, 64), floats(2, 64))), changed()
    ),
    "VALUES.calibration is given, but only keys have one": lambda: (
        changed(), changed(calibration=floats(2, 2, 64))
    ),
    "KEYS.calibration is given, but KEYS.format is None; leave it out": lambda: (
        fp8(calibration=floats(2, 2, 64)), changed()
    ),
    "KEYS is bf16, and VALUES is int4; store the one that is not int4 in int4 or in FP8": lambda: (
        junk(*SHAPE, dtype=BF16), changed()
    ),
    "KEYS has a head size of 64, and VALUES of 128; with int4, pass the same": lambda: (
        changed(), fp8(128)
    ),
}  # fmt: skip


@pytest.mark.parametrize("message", BAD_PAIRS)
def test_a_bad_pair_raises_before_anything_is_written(message):
    def named(keys, values):
        return message.replace("KEYS", keys).replace("VALUES", values)

    caches, new, out = BAD_PAIRS[message](), zeros(1, 2, 64), zeros(1, 2, 64) + 7
    before = [raw(getattr(x, "data", x)).clone() for x in caches]
    with pytest.raises((TypeError, ValueError), match=named(r"kv\[0\]", r"kv\[1\]")):
        foveal.append_kv(caches, (new, new), index([0]))
    batch = Batch.paged(index([1], torch.int32), index([[0]], torch.int32))
    with pytest.raises((TypeError, ValueError), match=named("k", "v")):
        foveal.paged_attention(new, *caches, batch, out=out)
    assert all(map(torch.equal, before, (raw(x.data) for x in caches))) and (out == 7).all()


def other_calls():
    x, new, slots = changed(), zeros(1, 2, 64), index([0])
    batch = Batch.paged(index([1], torch.int32), index([[0]], torch.int32))
    shared, rows = Quantized(junk(*SHAPE[:3], 32), x.scale, "int4"), zeros(2, 4, 2, 64)
    expanded = changed(scale=zeros(1, dtype=FP16).expand(2, 4, 2))
    return {
        r"x has shape \[3, 80\], but int4 stores heads of 64, 128 or 256": lambda: (
            foveal.quantize(zeros(3, 80), "int4")
        ),
        "scale_rule is 'ceil', which int4 does not have": lambda: (
            foveal.quantize(new, "int4", scale_rule="ceil")
        ),
        r"out.calibration has shape \[2, 64\], expected \[2, 2, 64\]": lambda: (
            foveal.quantize(rows, "int4", out=changed(calibration=floats(2, 64)))
        ),
        r"x.calibration is given, but x has the values \[64\]": lambda: foveal.dequantize(
            Quantized(octets([0] * 32), zeros(dtype=FP16), "int4", floats(2, 64))
        ),
        r"new\[0\] has shape \[1, 2, 32\], expected \[tokens, 2, 64\]": lambda: (
            foveal.append_kv((x, changed()), (new[..., :32], new), slots)
        ),
        r"kv\[1\].scale starts at the address of kv\[0\].scale": lambda: (
            foveal.append_kv((x, shared), (new, new), slots)
        ),
        r"kv\[1\].scale has shape .* so its elements may overlap": lambda: (
            foveal.append_kv((x, expanded), (new, new), slots)
        ),
        r"kv.format is 'int4', which holds no latent keys; pass \(k_cache, v_cache\)": lambda: (
            foveal.append_kv(x, zeros(1, 256), slots)
        ),
        "kv.format is 'int4', which holds only the keys and values of paged_attention": lambda: (
            foveal.mla_decode(zeros(1, 2, 256), x, batch, softmax_scale=1.0)
        ),
        "k.format is 'int4', which holds only the keys and values of paged_attention": lambda: (
            foveal.flash_attention(rows, x, x)
        ),
        "q.format is 'int4', which holds only": lambda: foveal.paged_attention(x, x, x, batch),
        r"k.data has shape \[2, 4, 2, 32\], expected \[pages, page_size, kv_heads, 64\]": lambda: (
            foveal.paged_attention(zeros(1, 2, 128), x, x, batch)
        ),
    }  # fmt: skip


@pytest.mark.parametrize("message", list(other_calls()))
def test_other_bad_calls(message):
    with pytest.raises((TypeError, ValueError), match=message):
        other_calls()[message]()
