"""`quantize`, and its op for the formats that need no scale for the whole tensor."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
import triton
import triton.language as tl

from foveal.cache import formats, layouts, reference
from foveal.cache.formats import (
    FORMATS,
    INDEXER,
    MX_BLOCK,
    MXFP4,
    RECORD,
    RECORD_WIDTH,
    Format,
    Quantized,
)
from foveal.cache.indexer_keys import QUANTIZE_KEYS
from foveal.cache.indexer_keys.operands import stored_shape
from foveal.cache.per_tensor import QUANTIZE
from foveal.cache.units import conversion, locate_units
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.arguments import pointer_dtype
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target

_LATENT = tl.constexpr(formats.RECORD_LATENT)


@triton.jit
def quantize_kernel(
    operands: tl.tuple,
    sizes: tl.tuple,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    x, data, scale, live = locate_units(operands, sizes, count, ROWS, FORMAT)
    if FORMAT == "fp8_ds_mla":
        rope = layouts.load_floats(x + _LATENT, live, WIDTH - _LATENT)
        layouts.store_record(data, layouts.load_floats(x, live, _LATENT), rope, live, RULE)
    else:
        layouts.store_values(data, scale, layouts.load_floats(x, live, WIDTH), live, FORMAT, RULE)


def _program(
    tensors: Tensors, backend: str, target: Target, format: str, rule: str | None
) -> Program:
    """The same for both kernel back ends."""
    return conversion(quantize_kernel, tensors, FORMATS[format], rule)


def _reference(tensors: Tensors, scalars: Sequence[float], format: str, rule: str | None) -> None:
    x, data, scale = tensors
    codes, scales = reference.encode(FORMATS[format], x, None, rule)
    data.view(pointer_dtype(data)).copy_(codes)
    if scales is not None:
        formats.block_scales("out", data, scale, x.shape[-1]).view(torch.uint8).copy_(scales)


def _stored_shape(x: torch.Tensor, format: Format) -> tuple[int, ...]:
    if format.name == INDEXER.name:
        return stored_shape(x)
    if format.name == RECORD.name and (not x.ndim or x.shape[-1] != RECORD_WIDTH):
        raise ValueError(
            f"x has shape {list(x.shape)}, but an fp8_ds_mla record holds {RECORD_WIDTH} values;"
            " pass the latent part and then the RoPE part along the last axis"
        )
    if format.name == MXFP4.name and (not x.ndim or x.shape[-1] % MX_BLOCK):
        raise ValueError(
            f"x has shape {list(x.shape)}, but mxfp4 stores blocks of {MX_BLOCK} values; pad the"
            f" last axis to a multiple of {MX_BLOCK}"
        )
    if format.is_half or format.is_fp8:
        return x.shape
    *leading, width = x.shape
    return *leading, format.stored_width(width)


def _check(tensors: Tensors, format: str, rule: str | None) -> None:
    x, data, scale = tensors
    found = FORMATS[format]
    label = "out" if found.is_half else "out.data"
    checks.check_tensor("x", x, formats.FLOAT_DTYPES)
    checks.check_output(label, data, found.dtypes, x.device)
    checks.check_shape(label, data, _stored_shape(x, found), remedy=f"that holds x as {format}")
    formats.check_stored("out", data, scale, None if found.is_half else format)
    if found is MXFP4:
        scales = formats.block_scales("out", data, scale, x.shape[-1])
        checks.check_output("out.scale", scales, found.scale_dtypes, x.device)


QUANTIZE_BLOCKS = Op(
    "quantize_blocks",
    "Tensor x, Tensor(a!) data, Tensor(b!)? scale",
    [],
    Family(_check, _reference, _program),
    ["str format", "str? scale_rule"],
    results=("data", "scale"),
    public_name="quantize",
    labels={"data": "out.data", "scale": "out.scale"},
)


def _allocate(x: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data and any scales, for a contiguous x if the format is per-tensor FP8."""
    if format.is_fp8:
        return torch.empty_like(x, dtype=format.dtypes[0]), x.new_empty(1, dtype=torch.float32)
    data = new_tensor(x, _stored_shape(x, format), format.dtypes[0])
    if format.name != MXFP4.name:
        return data, None
    return data, x.new_empty(*x.shape[:-1], x.shape[-1] // MX_BLOCK, dtype=format.scale_dtypes[0])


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
    format: Literal["fp8", "fp8_fnuz", "fp8_ds_mla", "fp8_indexer", "mxfp4"],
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

    Scales come from the largest finite magnitude, and values are rounded to nearest, ties to even.
    docs/reference/quantization.md gives the bytes, and the rules for NaN, infinities and zeros.

    Args:
        x: bfloat16, float16 or float32: `[..., 576]` for "fp8_ds_mla", `[..., 32 n]` for "mxfp4",
            `[pages, page_size, size]` or `[pages, page_size, 1, size]` with a size of 32, 64 or 128
            for "fp8_indexer", and otherwise of any shape.
        format: "bf16", "fp16", "fp8", "fp8_fnuz", "fp8_ds_mla", "fp8_indexer" or "mxfp4".
        out: Like the result; its data and scale are overwritten. FP8 data must be contiguous.
        scale_rule: "ceil" (the default) or "even" for "mxfp4", and "ceil" (the default) or "exact"
            for "fp8_ds_mla" and "fp8_indexer". The other formats have none.
        backend: As for `mla_decode`.

    Returns:
        A tensor for "bf16" and "fp16", and otherwise a `Quantized`.
    """
    checks.check_type("x", x, torch.Tensor, "pass a floating-point tensor")
    is_indexer = isinstance(format, str) and format == INDEXER.name
    found = INDEXER if is_indexer else formats.named("format", format)
    rule = formats.scale_rule_of(found, scale_rule)
    is_fp8 = found.is_fp8
    if is_fp8 or (x.ndim and x.stride(-1) != 1):
        x = x.contiguous()
    if out is None:
        data, scale = _allocate(x, found)
    else:
        _check_out(out, found, x.device)
        data, scale, _ = formats.parts_of("out", out)
    tensors, is_new = (x, data, scale), out is None
    if is_fp8:
        data, scale = QUANTIZE(tensors, (), backend, (), is_new)
    elif is_indexer:
        data = QUANTIZE_KEYS(tensors, (), backend, (rule,), is_new)
    else:
        data, scale = QUANTIZE_BLOCKS(tensors, (), backend, (format, rule), is_new)
    if out is None:
        return data if found.is_half else Quantized(data, scale, format)
    return out
