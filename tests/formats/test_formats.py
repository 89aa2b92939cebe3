"""`quantize` and `dequantize` in every format: agreement, round trips, views and bad input."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cache_bytes import (
    BF16,
    DTYPES,
    E8M0,
    FN,
    FP4,
    FP16,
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

import foveal
from foveal import formats

ROWS = 1001 if HAS_GPU else 9
RULES = [("fp8_ds_mla", "ceil"), ("fp8_ds_mla", "exact"), ("mxfp4", "ceil"), ("mxfp4", "even")]
few = settings(max_examples=4)


def on_device(format, x):
    return wrap(format, *(raw(t).to(DEVICE).view(t.dtype) for t in tensors_of(x)))


def test_every_format_is_tested():
    assert list(DTYPES) == list(formats.FORMATS)


@pytest.mark.parametrize(
    ("format", "rule", "source"),
    [
        *((format, rule, FP32) for format, rule in RULES),
        ("fp8_ds_mla", None, FP16),
        ("mxfp4", None, BF16),
        ("bf16", None, FP32),
        ("fp16", None, BF16),
    ],
)
def test_encoding_matches_the_cpu(backend, format, rule, source):
    any_bits = torch.randint(256, (ROWS, 576 * source.itemsize), dtype=torch.uint8).view(source)
    tiny = spread(2, 576, dtype=FP32).mul(2.0**-128).to(source)
    x = torch.cat([spread(ROWS, 576, dtype=source), any_bits, tiny])
    expected = foveal.quantize(x, format, scale_rule=rule, backend="reference")
    result = foveal.quantize(x.to(DEVICE), format, scale_rule=rule, backend=backend)
    assert_same_bytes(result, expected)


@pytest.mark.parametrize(
    ("format", "dtype"), list(zip(DTYPES, [FP16, FP32, FP32, FP32, BF16, BF16], strict=True))
)
def test_decoding_of_any_bytes_matches_the_cpu(backend, format, dtype):
    x = junk_cache(format, ROWS, device="cpu")
    for part in tensors_of(x)[: 2 if format == "mxfp4" else 1]:
        part.view(torch.uint8).random_(256)
    result = foveal.dequantize(on_device(format, x), dtype=dtype, backend=backend)
    assert result.shape == (ROWS, 576) and result.dtype == dtype
    assert_same_bytes(result, foveal.dequantize(x, dtype=dtype, backend="reference"))


@pytest.mark.parametrize("format", DTYPES)
def test_reference_decodes_a_view_as_bytes(format):
    data, scale, *_ = *tensors_of(foveal.quantize(spread(2, 576), format)), None
    values = formats.FORMATS[format].decode(data, scale)
    assert values.dtype == torch.float64 and values.shape == (2, 576)
    assert torch.equal(formats.FORMATS[format].decode(raw(data), scale), values)


@pytest.mark.parametrize(("format", "rule"), RULES)
@few
@given(exponent=st.integers(-90, 100), rows=st.integers(1, 5))
def test_round_trip(backend, format, rule, exponent, rows):
    torch.manual_seed(exponent + 100)
    x = spread(rows, 576, dtype=FP32) * 2.0**exponent
    stored = foveal.quantize(x.to(DEVICE), format, scale_rule=rule, backend=backend)
    back = foveal.dequantize(stored, dtype=FP32, backend=backend)
    error, size = (back.cpu().double() - x).abs(), x.abs().double()
    if format == "mxfp4":  # the widest step is twice the scale, and "even" clips by less than that
        scale = 2.0 ** (stored.scale.cpu().double() - 127)
        peak = size.view(rows, -1, 32).amax(-1) / scale
        assert ((peak > 3) & (peak <= 6) if rule == "ceil" else (peak >= 3.5) & (peak < 7)).all()
        assert (error <= torch.maximum(size, scale.repeat_interleave(32, -1)) / 4).all()
    else:
        floor = size[:, :512].view(rows, 4, 128).amax(-1).repeat_interleave(128, -1) / 224 / 1024
        assert (error[:, :512] <= torch.maximum(size[:, :512] / 16, floor)).all()
        assert torch.equal(back[:, 512:].cpu(), x[:, 512:].bfloat16().float())
    if rule == "ceil":  # stored values survive a second trip
        again = foveal.quantize(back, format, backend=backend)
        assert torch.equal(foveal.dequantize(again, dtype=FP32, backend=backend), back)


@pytest.mark.parametrize("format", ["fp16", "fp8_ds_mla", "mxfp4"])
def test_views_and_out(backend, format):
    """Nothing is aligned, no two axes merge, and the scales are a padded matrix."""
    x = spread(3, 2, 608, dtype=FP32)
    expected = foveal.quantize(x.transpose(0, 1)[..., 1:577], format, backend="reference")
    whole, scales = junk(2, 4, columns(format, 576) + 3, dtype=DTYPES[format]), junk(8, 24)
    data = whole[:, :3, 1:-2]
    if format == "mxfp4":
        out = foveal.Quantized(data.view(FP4), scales.view(E8M0), format)
    else:
        out = wrap(format, data)
    view = x.to(DEVICE).transpose(0, 1)[..., 1:577]
    assert foveal.quantize(view, format, out=out, backend=backend) is out
    assert_same_bytes(wrap(format, data), tensors_of(expected)[0])
    if format == "mxfp4":
        assert_same_bytes(scales[:6, :18], expected.scale.flatten(0, 1))

    values = junk(3, 2, 578, dtype=FP32)
    target = values.transpose(0, 1)[..., 1:-1]
    assert foveal.dequantize(out, dtype=FP32, out=target, backend=backend) is target
    assert_same_bytes(target, foveal.dequantize(expected, dtype=FP32, backend="reference"))
    for written in (data, scales[:6, :18], target):
        written.view(torch.uint8).fill_(JUNK)
    assert all((raw(x) == JUNK).all() for x in (whole, scales, values))


def test_a_strided_last_axis_is_quantised(backend):
    x = spread(64, 64, dtype=FP32)
    result = foveal.quantize(x.to(DEVICE).T, "mxfp4", backend=backend)
    assert_same_bytes(result, foveal.quantize(x.T.contiguous(), "mxfp4", backend="reference"))


@pytest.mark.parametrize("shape", [(), (7,), (3, 2, 101)])
def test_halves_take_any_shape(backend, shape):
    x = torch.randn(shape)
    stored = foveal.quantize(x.to(DEVICE), "bf16", backend=backend)
    assert torch.equal(foveal.dequantize(stored, backend=backend).cpu(), x.bfloat16())


@pytest.mark.parametrize("format", DTYPES)
def test_no_rows(backend, format):
    stored = foveal.quantize(torch.empty(2, 0, 576, device=DEVICE), format, backend=backend)
    assert tensors_of(stored)[0].shape == (2, 0, columns(format, 576))
    assert foveal.dequantize(stored, backend=backend).shape == (2, 0, 576)


@pytest.mark.gpu
def test_rows_past_32_bits():
    x = spread(2, 576)
    values = torch.empty(2**31 + 576, dtype=BF16, device=DEVICE).as_strided((2, 576), (2**31, 1))
    expected = foveal.quantize(x, "mxfp4", backend="reference")
    stored = foveal.quantize(values.copy_(x), "mxfp4")
    assert_same_bytes(stored, expected)
    foveal.dequantize(stored, out=values)
    assert_same_bytes(values, foveal.dequantize(expected, backend="reference"))


def test_a_compiled_graph_gets_e8m0_scales_as_bytes():
    dtypes = []

    def record(graph, inputs):
        (call,) = (x for x in graph.graph.nodes if "foveal" in str(x.target))
        dtypes.append(call.args[1].meta["example_value"].dtype)
        return graph

    x = foveal.quantize(spread(2, 576), "mxfp4")
    packed = foveal.Quantized(x.data.view(FP4), x.scale.view(E8M0))
    result = torch.compile(foveal.dequantize, backend=record, fullgraph=True)(packed)
    assert dtypes == [torch.uint8] and torch.equal(result, foveal.dequantize(x))


def mx(data=(4, 288), scale=(4, 18), format="mxfp4"):
    return foveal.Quantized(junk(*data), scale and junk(*scale), format)


BAD_QUANTIZE = {
    r"x has shape \[4, 48\], but mxfp4": lambda: {"x": torch.ones(4, 48, device=DEVICE)},
    r"x has shape \[\], but mxfp4": lambda: {"x": torch.ones((), device=DEVICE), "out": None},
    r"x has shape \[4, 512\], but an fp8_ds_mla": lambda: {
        "x": torch.ones(4, 512, device=DEVICE),
        "format": "fp8_ds_mla",
        "out": None,
    },
    "x has dtype torch.float64": lambda: {"x": torch.ones(4, 576, device=DEVICE).double()},
    "scale_rule is 'exact', which mxfp4 does not have; pass one of": lambda: {
        "scale_rule": "exact"
    },
    "scale_rule is 'ceil', which fp8 does not have; leave it out": lambda: {
        "format": "fp8",
        "scale_rule": "ceil",
    },
    "out is a Quantized, expected a Tensor": lambda: {"format": "bf16"},
    "out is a Tensor, expected a Quantized": lambda: {"out": junk(4, 288)},
    "out has dtype torch.uint8": lambda: {"format": "fp16", "out": junk(4, 576)},
    "out.format is 'mxfp4'": lambda: {"format": "fp8_ds_mla"},
    "out.format is None": lambda: {"out": mx(format=None)},
    r"out.data has shape \[4, 576\]": lambda: {"out": mx(data=(4, 576))},
    r"out.scale has shape \[4, 16\]": lambda: {"out": mx(scale=(4, 16))},
    "out.data has dtype torch.uint8 but no scale": lambda: {"out": mx(scale=None)},
    "out.scale is given": lambda: {
        "format": "fp8_ds_mla",
        "out": mx(data=(4, 656), format="fp8_ds_mla"),
    },
    "out.scale has .* may overlap": lambda: {
        "out": foveal.Quantized(junk(4, 288), junk(1, 18).expand(4, 18), "mxfp4")
    },
}


@pytest.mark.parametrize("message", BAD_QUANTIZE)
def test_bad_quantize(message):
    call = {"x": torch.ones(4, 576, device=DEVICE), "format": "mxfp4", "out": mx()}
    call |= BAD_QUANTIZE[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.quantize(**call)
    assert call["out"] is None or all((raw(x) == JUNK).all() for x in tensors_of(call["out"]))


BAD_DEQUANTIZE = {
    "x is a list": lambda: {"x": [1.0]},
    "x.data is a NoneType": lambda: {"x": foveal.Quantized(None, scalar(1)), "out": None},
    "x has dtype torch.float32": lambda: {"x": scalar(1), "out": None},
    "x has dtype torch.float8_e4m3fn but no scale": lambda: {"x": junk(4, 576, dtype=FN)},
    "x.data has dtype torch.uint8, which names no format": lambda: {"x": mx(format=None)},
    "x.format is 'nvfp4'": lambda: {"x": mx(format="nvfp4"), "out": None},
    r"x.data has shape \[4, 280\], but an mxfp4 block": lambda: {"x": mx(data=(4, 280))},
    r"x.data has shape \[4, 288\], but an fp8_ds_mla": lambda: {
        "x": mx(scale=None, format="fp8_ds_mla")
    },
    r"x.scale has shape \[3, 18\]": lambda: {"x": mx(scale=(3, 18))},
    r"x has strides \(1, 4\)": lambda: {"x": junk(576, 4, dtype=BF16).T},
    "dtype is torch.float64": lambda: {"dtype": torch.float64},
    "out has dtype torch.bfloat16, but dtype is torch.float16": lambda: {"dtype": FP16},
    r"out has shape \[4, 288\]": lambda: {"out": junk(4, 288, dtype=BF16)},
    r"out has strides \(1, 4\)": lambda: {"out": junk(576, 4, dtype=BF16).T},
}


@pytest.mark.parametrize("message", BAD_DEQUANTIZE)
def test_bad_dequantize(message):
    call = {"x": mx(), "out": junk(4, 576, dtype=BF16)} | BAD_DEQUANTIZE[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.dequantize(**call)
    assert call["out"] is None or (raw(call["out"]) == JUNK).all()
