"""FP8 with one scale for the whole tensor."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.cache_bytes import BF16, FN, FNUZ, FP16, scalar
from support.machine import DEVICE, HAS_GPU

import foveal

each_format = pytest.mark.parametrize(("format", "dtype"), [("fp8", FN), ("fp8_fnuz", FNUZ)])


def codes(x):
    return x.view(torch.uint8).cpu()


@each_format
@pytest.mark.parametrize("source", [BF16, FP16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(), (7,), (4, 16, 576), (4097,), (5_000_003 if HAS_GPU else 130_001,)]
)
def test_matches_pytorch(backend, format, dtype, source, shape):
    x = (torch.randn(shape) * torch.randn(shape).exp()).to(source)
    result = foveal.quantize(x.to(DEVICE), format, backend=backend)
    scale = x.float().abs().max() / torch.tensor(torch.finfo(dtype).max)
    assert result.scale.shape == (1,) and result.scale.item() == scale.item()
    assert result.data.dtype == dtype and result.format == format
    assert torch.equal(codes(result.data), codes((x.float() / scale).to(dtype)))


@each_format
def test_every_code_and_both_sides_of_every_tie(backend, format, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0).unique()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    result = foveal.quantize(x.to(DEVICE), format, backend=backend)
    assert result.scale.item() == 1
    assert torch.equal(codes(result.data), codes(x.to(dtype)))


@pytest.mark.parametrize(
    ("format", "scale", "golden"),
    [
        ("fp8", 2 / 448, [0x7E, 0xF6, 0x00, 0x80, 0x80, 0x7E, 0xFE, 0x7F, 0x7F, 0x68]),
        ("fp8_fnuz", 2 / 240, [0x7F, 0xF7, 0x00, 0x00, 0x00, 0x7F, 0xFF, 0x80, 0x80, 0x69]),
    ],
)
def test_golden_bytes(backend, format, scale, golden):
    inf, nan = float("inf"), float("nan")
    x = torch.tensor([2, -1, 0, -0.0, -1e-9, inf, -inf, nan, -nan, 0.3], device=DEVICE)
    result = foveal.quantize(x, format, backend=backend)
    assert result.scale.item() == pytest.approx(scale, rel=1e-7)
    assert codes(result.data).tolist() == golden


@pytest.mark.parametrize("size", [0, 100])
def test_zeros_get_a_usable_scale(backend, size):
    result = foveal.quantize(torch.zeros(size, device=DEVICE), "fp8", backend=backend)
    assert result.scale.item() == 1
    assert not codes(result.data).any()


@pytest.mark.parametrize("format", ["fp8", "fp8_ds_mla", "mxfp4"])
def test_a_cache_made_of_zeros_keeps_what_is_appended(backend, format):
    zeros = torch.zeros(2, 16, 576, dtype=torch.bfloat16, device=DEVICE)
    cache, slots = foveal.quantize(zeros, format, backend=backend), torch.tensor([3], device=DEVICE)
    foveal.append_kv(cache, zeros[0, :1] + 1, slots, backend=backend)
    zeros[0, 3] = 1
    assert torch.equal(foveal.dequantize(cache, backend=backend).to(zeros.dtype), zeros)


@given(exponent=st.integers(-100, 120), size=st.integers(1, 9000))
def test_round_trip(backend, exponent, size):
    torch.manual_seed(size)
    x = torch.randn(size, device=DEVICE) * 2.0**exponent
    result = foveal.quantize(x, "fp8", backend=backend)
    error = (result.data.double() * result.scale.double() - x).abs()
    assert (error <= 1.001 * torch.maximum(x.abs() / 16, result.scale * 2.0**-10)).all()


def test_views_and_out(backend):
    x = torch.randn(40, 301, dtype=BF16, device=DEVICE)
    for view in (x.T, x[:, 3:99], x.flatten()[1:]):
        whole = torch.full((view.numel() + 2,), 0x55, dtype=torch.uint8, device=DEVICE)
        out = foveal.Quantized(whole[1:-1].view(FN).view(view.shape), scalar(torch.nan))
        expected = foveal.quantize(view.clone(), "fp8", backend="reference")
        assert foveal.quantize(view, "fp8", out=out, backend=backend) is out
        assert torch.equal(codes(out.data), codes(expected.data)) and out.scale == expected.scale
        assert whole[0] == whole[-1] == 0x55


@pytest.mark.gpu
def test_past_32_bits():
    x = torch.ones(2**31 + 5000, dtype=BF16, device=DEVICE)
    x[-1] = -2
    result = foveal.quantize(x, "fp8")
    assert result.scale.item() == pytest.approx(2 / 448)
    assert codes(result.data[-9000:]).tolist() == [0x76] * 8999 + [0xFE]


def out_of(*shape, dtype=FN, scales=1):
    return foveal.Quantized(
        torch.ones(shape, device=DEVICE).to(dtype), torch.ones(scales, device=DEVICE)
    )


BAD = {
    "x is a list": lambda: {"x": [1.0]},
    "x has dtype torch.int32": lambda: {"x": torch.ones(4, 6, dtype=torch.int32, device=DEVICE)},
    "format is 'int8'": lambda: {"format": "int8"},
    "out.data has dtype torch.float8_e4m3fnuz": lambda: {"out": out_of(4, 6, dtype=FNUZ)},
    r"out.data has shape \[6, 4\]": lambda: {"out": out_of(6, 4)},
    r"out.scale has shape \[4\]": lambda: {"out": out_of(4, 6, scales=4)},
    r"out.data has strides \(1, 4\)": lambda: {
        "out": foveal.Quantized(out_of(6, 4).data.T, scalar(1))
    },
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    call = {
        "x": torch.randn(4, 6, device=DEVICE),
        "format": "fp8",
        "out": out_of(4, 6),
        **BAD[message](),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.quantize(**call)
    assert (call["out"].data.float() == 1).all() and (call["out"].scale == 1).all()
