"""`quantize` and `dequantize`: conversions between floats and any cache format."""

from typing import Literal, NamedTuple, overload

import torch

from foveal import formats
from foveal.formats import FLOAT_DTYPES, FP8_DTYPES, Format, Quantized
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.op import Op
from foveal.runtime.record import OptionalResult, OptionalTensor, Result


class Quantize(NamedTuple):
    x: torch.Tensor
    data: Result
    scale: OptionalResult
    format: str
    scale_rule: str | None
    calibration: OptionalTensor = None


class Dequantize(NamedTuple):
    data: torch.Tensor
    scale: OptionalTensor
    out: Result
    format: str | None
    calibration: OptionalTensor = None


def _check_per_tensor(x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor) -> None:
    checks.check_tensor("x", x, FLOAT_DTYPES)
    checks.check_output("out.data", data, FP8_DTYPES, x.device)
    checks.check_output("out.scale", scale, [torch.float32], x.device)
    checks.check_shape("out.data", data, x.shape, remedy="give it the shape of x")
    checks.check_scale("out.scale", scale, x.device)
    for name, tensor in (("x", x), ("out.data", data)):
        if not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {tensor.stride()}; pass a contiguous tensor")


def _check_quantize(call: Quantize) -> None:
    x, data, scale, format, _, calibration = call
    if (found := formats.named("format", format)).is_fp8:
        _check_per_tensor(x, data, scale)
        return
    label = "out" if found.is_half else "out.data"
    checks.check_tensor("x", x, FLOAT_DTYPES)
    checks.check_output(label, data, found.dtypes, x.device)
    checks.check_shape(label, data, found.stored_shape(x), remedy=f"that holds x as {format}")
    formats.check_stored("out", data, scale, None if found.is_half else format)
    if found.traits.scales_apart:
        _, scales = found.split("out", data, scale, x.shape[-1])
        checks.check_output("out.scale", scales, found.scale_dtypes, x.device)
    formats.check_calibration("out", calibration, x.shape, x.device)


def _check_dequantize(call: Dequantize) -> None:
    data, scale, out, format, calibration = call
    found = formats.check_stored("x", data, scale, format, has_heads=getattr(data, "ndim", 0) > 2)
    shape = found.values_shape("x", data)
    if found.traits.scales_apart:
        found.split("x", data, scale, shape[-1])
    formats.check_calibration("x", calibration, shape, data.device)
    checks.check_output("out", out, FLOAT_DTYPES, data.device)
    checks.check_shape("out", out, shape, remedy="give it the shape of x's values")
    if out.ndim:
        checks.check_unit_stride("out", out)


QUANTIZE = Op(
    "quantize", "quantize", Quantize, _check_quantize,
    labels={"data": "out.data", "scale": "out.scale", "calibration": "out.calibration"},
)  # fmt: skip
DEQUANTIZE = Op(
    "dequantize", "quantize", Dequantize, _check_dequantize,
    labels={"data": "x.data", "scale": "x.scale", "calibration": "x.calibration"},
)  # fmt: skip


def _check_out(out: torch.Tensor | Quantized, format: Format, device: torch.device) -> None:
    if format.is_half:
        checks.check_type("out", out, torch.Tensor, f"{format.name} is stored as a plain tensor")
        return
    checks.check_type("out", out, Quantized, "pass foveal.Quantized(data, scale, format)")
    data, _, name = formats.parts_of("out", out)
    if name != format.name and not (name is None and format.is_fp8):
        raise ValueError(
            f"out.format is {name!r}; pass foveal.Quantized(data, scale, {format.name!r})"
        )
    if getattr(data, "dtype", None) not in format.dtypes:
        checks.check_output("out.data", data, format.dtypes, device)


@overload
def quantize(
    x: torch.Tensor,
    format: Literal["fp8", "fp8_fnuz", "fp8_ds_mla", "fp8_ds_v4", "fp8_indexer", "int4", "mxfp4"],
    *,
    out: Quantized | None = None,
    scale_rule: str | None = None,
    backend: str | None = None,
) -> Quantized: ...


@overload
def quantize(
    x: torch.Tensor,
    format: str,
    *,
    out: torch.Tensor | Quantized | None = None,
    scale_rule: str | None = None,
    backend: str | None = None,
) -> torch.Tensor | Quantized: ...


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    out: torch.Tensor | Quantized | None = None,
    scale_rule: str | None = None,
    backend: str | None = None,
) -> torch.Tensor | Quantized:
    """Store a tensor in a cache format, with scales that are found on the device.

    Except in "int4", scales come from the largest finite magnitude, and values are rounded to
    nearest, ties to even. docs/reference/quantization.md gives the bytes, and the rules for NaN,
    infinities and zeros.

    Args:
        x: bfloat16, float16 or float32: `[..., 576]` for "fp8_ds_mla", `[..., 32 n]` for "mxfp4",
            `[pages, page_size, size]` or `[pages, page_size, 1, size]` with a size of 32, 64 or 128
            for "fp8_indexer" and of 512 for "fp8_ds_v4", `[..., 64, 128 or 256]` for "int4", and
            otherwise of any shape.
        format: "bf16", "fp16", or one of those of `Quantized`.
        out: Like the result; its data and scale are overwritten. FP8 data must be contiguous.
            Its calibration, if it has one, is applied.
        scale_rule: "ceil" (the default) or "even" for "mxfp4", and "ceil" (the default) or "exact"
            for "fp8_ds_mla" and "fp8_indexer". The other formats have none.
        backend: As for `mla_decode`.

    Returns:
        A tensor for "bf16" and "fp16", and otherwise a `Quantized`.
    """
    checks.check_type("x", x, torch.Tensor, "pass a floating-point tensor")
    found = formats.named("format", format)
    rule, is_fp8 = found.scale_rule(scale_rule), found.is_fp8
    if is_fp8 or (x.ndim and x.stride(-1) != 1):
        x = x.contiguous()
    if out is None:
        (data, scale), calibration = found.allocate(x), None
    else:
        _check_out(out, found, x.device)
        data, scale, _ = formats.parts_of("out", out)
        calibration = getattr(out, "calibration", None)
    call = Quantize(x, data, scale, format, rule, calibration)
    data, scale = QUANTIZE(call, backend, out is None)
    if out is None:
        return data if found.is_half else Quantized(data, scale, format)
    return out


def dequantize(
    x: torch.Tensor | Quantized,
    *,
    dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The values that a cache format holds: each code times its scale in float32, then rounded.

    "int4" is also rotated back, and any calibration is undone.

    Args:
        x: A `Quantized` in any format, or a bfloat16 or float16 tensor. Its last axis must be
            contiguous; the others may have any strides. FP8 `[..., tokens, kv_heads, size]` may
            have a scale for each KV head. Pages of "fp8_indexer" and "fp8_ds_v4" are contiguous.
        dtype: bfloat16, float16 or float32.
        out: `[..., width]`, of `dtype`, with a contiguous last axis.
        backend: As for `mla_decode`.
    """
    data, scale, format = formats.parts_of("x", x)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype is {dtype!r}; pass one of {FLOAT_DTYPES}")
    is_new = out is None
    if out is None:
        found = formats.claimed_format("x", data, scale, format)
        out = new_tensor(data, found.values_shape("x", data), dtype)
    else:
        checks.check_type("out", out, torch.Tensor, f"pass a tensor of dtype {dtype}")
        if out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but dtype is {dtype}; make them agree")
    calibration = getattr(x, "calibration", None)
    return DEQUANTIZE(Dequantize(data, scale, out, format, calibration), backend, is_new)
