"""The kernels of `quantize` and `dequantize`. The Hopper back end runs them too.

Per-tensor FP8 takes two kernels: one finds the amax, and one encodes. Pages with their scales at
the end have a kernel of their own. Every other conversion is cut into units that convert on their
own: a record, an int4 head, 32 values, or one value where 32 does not divide the width. Tensors of
any rank and strides become a list of units, so one kernel serves them all without a copy.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from foveal import formats
from foveal.backends.common.codec import encode_fp8, finite_size, fp8_scale
from foveal.backends.portable.formats import (
    LOADERS,
    PAGE_VALUES,
    Pages,
    load_floats,
    load_head,
    load_page_keys,
    load_record,
    load_values,
    page_and_offset,
    pages_of,
    rows_at,
    scale_rows,
    store_floats,
    store_head,
    store_page_keys,
    store_record,
    store_values,
)
from foveal.formats import Format
from foveal.ops.quantize import Dequantize, Quantize
from foveal.runtime.arguments import Int64, Pointer, View, pointer, rows
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import cdiv, maximum, minimum
from foveal.runtime.target import Target

_BLOCK = tl.constexpr(4096)  # values that a CTA of per-tensor FP8 takes at a time
_MAX_CTAS = tl.constexpr(1024)
_UNIT = 32  # values, unless the format has records or scale groups


@triton.jit
def _load_block(x: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    at = tl.arange(0, _BLOCK)
    if start + _BLOCK <= size:  # Without a mask the load is vectorised, whatever the size.
        block = tl.load(x + start + at)
    else:
        block = tl.load(x + start + at, start + at < size, 0.0)
    return block.to(tl.float32)


@triton.jit
def largest_kernel(x: tl.tensor, size: tl.tensor, amaxes: tl.tensor) -> None:
    """Each CTA writes the largest finite magnitude of its blocks."""
    amax = tl.zeros([_BLOCK], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, _BLOCK), tl.num_programs(0)):
        start = tl.cast(block, tl.int64) * _BLOCK
        amax = tl.maximum(amax, finite_size(_load_block(x, start, size)))
    tl.store(amaxes + tl.program_id(0), tl.max(amax, 0))


@triton.jit
def encode_kernel(
    x: tl.tensor,
    size: tl.tensor,
    amaxes: tl.tensor,
    codes: tl.tensor,
    scale_ptr: tl.tensor,
    FP8: tl.constexpr,
) -> None:
    """Each CTA reduces the amaxes to the tensor's scale, and encodes its blocks."""
    nth, at = tl.arange(0, _MAX_CTAS), tl.arange(0, _BLOCK)
    amax = tl.max(tl.load(amaxes + nth, nth < tl.num_programs(0), 0.0), 0)
    scale = tl.where(amax > 0, fp8_scale(amax, FP8), 1.0)  # as in `formats.fp8.tensor_scale`
    tl.store(scale_ptr, scale, tl.program_id(0) == 0)
    for block in range(tl.program_id(0), tl.cdiv(size, _BLOCK), tl.num_programs(0)):
        start = tl.cast(block, tl.int64) * _BLOCK
        encoded = encode_fp8(tl.div_rn(_load_block(x, start, size), scale), FP8)
        if start + _BLOCK <= size:
            tl.store(codes + start + at, encoded)
        else:
            tl.store(codes + start + at, encoded, start + at < size)


def _per_tensor_program(
    x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, target: Target
) -> Program:
    blocks = maximum(cdiv(x.numel(), _BLOCK.value), 1)
    ctas = minimum(blocks, min(4 * target.num_sms, _MAX_CTAS.value))
    shared = rows(x.flatten()).ptr, Int64(x.numel()), Pointer(SCRATCH, torch.float32)
    fp8 = tl.constexpr(formats.fp8_flavour(data.dtype))
    outputs = rows(data.flatten()).ptr, pointer(scale)
    launches = (
        Launch(largest_kernel, ctas, shared, {"num_warps": 8}),
        Launch(encode_kernel, ctas, (*shared, *outputs, fp8), {"num_warps": 8}),
    )
    return Program(launches, 4 * ctas, lambda: f"{ctas} CTAs")


@triton.jit
def convert_keys_kernel(pages: Pages, floats: View, RULE: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Quantise the floats into the pages, or if RULE is None dequantise the pages."""
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    place, live = page_and_offset(pages, slot), slot < pages.capacity
    if RULE is not None:
        keys = load_floats(rows_at(floats, place), live, pages.head_dim)
        store_page_keys(pages, place, keys, live, RULE)
    else:
        keys = load_page_keys(pages, place, live)
        store_floats(rows_at(floats, place), keys, live)


def _convert_pages(
    floats: torch.Tensor, data: torch.Tensor, format: Format, rule: str | None
) -> Program:
    keys, head_dim = data.shape[:2].numel(), floats.shape[-1]
    if not keys:
        return Program(())
    pages = pages_of(format.split("x", data, None, head_dim)[0], format)
    block = PAGE_VALUES // head_dim
    arguments = pages, rows(floats.flatten(2)), rule and tl.constexpr(rule), tl.constexpr(block)
    options = {"num_warps": 4, "enable_fp_fusion": False}
    launch = Launch(convert_keys_kernel, cdiv(keys, block), arguments, options)
    return Program((launch,), tiles=lambda: f"{block} keys a CTA")


@triton.jit
def _unit_rows(x: View, unit: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    rows = x.ptr
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        rows += unit % sizes[axis] * x.stride[axis]
        unit //= sizes[axis]
    return rows + unit * x.stride[0]


@triton.jit
def _locate_units(
    operands: tl.tuple, sizes: tl.tuple, count: tl.tensor, ROWS: tl.constexpr, FORMAT: tl.constexpr
) -> tuple:
    """Return pointers to the floats, data and scales of this CTA's units, and which units exist."""
    unit = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    data = _unit_rows(operands[1], unit, sizes)
    if FORMAT.scales_apart:
        scale = _unit_rows(operands[2], unit, sizes)
    elif operands[2] is None:
        scale = data  # It is not read, but a jit function cannot return None.
    else:
        scale = operands[2]
    return _unit_rows(operands[0], unit, sizes), data, scale, unit < count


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
    x, data, scale, live = _locate_units(operands, sizes, count, ROWS, FORMAT)
    if FORMAT.scales_in_row:
        LATENT: tl.constexpr = FORMAT.record_latent
        rope = load_floats(x + LATENT, live, WIDTH - LATENT)
        store_record(data, load_floats(x, live, LATENT), rope, live, FORMAT, RULE)
    else:
        store_values(data, scale, load_floats(x, live, WIDTH), live, FORMAT, RULE)


@triton.jit
def dequantize_kernel(
    operands: tl.tuple,
    sizes: tl.tuple,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    head_scales: tl.tuple,
) -> None:
    out, data, scale, live = _locate_units(operands, sizes, count, ROWS, FORMAT)
    if head_scales is not None:
        head_dim, heads, stride = head_scales
        unit = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        scale += unit * WIDTH // head_dim % heads * stride
    if FORMAT.scales_in_row:
        latent, rope = load_record(data, live, FORMAT)
        store_floats(out, latent, live)
        store_floats(out + latent.shape[1], rope, live)
    else:
        store_floats(out, load_values(data, scale, live, WIDTH, FORMAT), live)


@triton.jit
def convert_heads_kernel(
    operands: tl.tuple,
    sizes: tl.tuple,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    task: tl.tuple,
) -> None:
    """Quantise floats to int4, or dequantise them. `task` comes from `_convert_heads`."""
    floats, data, scale, live = _locate_units(operands, sizes, count, ROWS, FORMAT)
    kv_head = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]) % task[2]
    if task[0]:
        store_head(data, scale, load_floats(floats, live, WIDTH), live, task[1], kv_head)
    else:
        store_floats(floats, load_head(data, scale, live, task[1], kv_head, WIDTH), live)


def _with_fewest_axes(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """Join leading axes wherever all parts allow it, because each axis costs a division."""
    for axis in reversed(range(parts[0].ndim - 2)):
        outer, inner = parts[0].shape[axis : axis + 2]
        is_even = all(x.stride(axis) == inner * x.stride(axis + 1) for x in parts)
        if is_even or (outer == 1) | (inner == 1):
            parts = [x.flatten(axis, axis + 1) for x in parts]
    return parts


def _convert_units(kernel: Any, tensors: Sequence[Any], format: Format, last: Any) -> Program:
    """Launch `kernel(operands, sizes, count, ROWS, WIDTH, FORMAT, last)` on every unit.

    `tensors` are the floats, the data, and the scale or None.
    """
    floats, data = (x if x.ndim else x.unsqueeze(0) for x in tensors[:2])
    if not floats.numel():
        return Program(())
    traits, columns = format.traits, floats.shape[-1]
    if traits.record_latent:
        width, block = columns, 4
    elif traits.has_int4_codes:
        width, block = columns, 1024 // columns
    elif columns % _UNIT:
        width, block = 1, 512
    else:
        width, block = traits.scale_group or _UNIT, 64
    parts = [floats, data]
    if traits.scales_apart:
        parts.append(format.split("x", data, tensors[2], columns)[1])
    units = columns // width
    parts = _with_fewest_axes([x.unflatten(-1, (units, x.shape[-1] // units)) for x in parts])
    sizes, scale = parts[0].shape[:-1], pointer(tensors[2]) if traits.scale_per_tensor else None
    if traits.scales_apart:
        scale = scale_rows(parts[2])
    count = math.prod(sizes)
    arguments = (
        (rows(parts[0]), rows(parts[1]), scale),
        tuple(map(Int64, sizes)),
        Int64(count),
        tl.constexpr(block), tl.constexpr(width), format.constexpr, last,
    )  # fmt: skip
    options = {"num_warps": 4, **({"enable_fp_fusion": False} if traits.has_int4_codes else {})}
    launch = Launch(kernel, cdiv(count, block), arguments, options)
    return Program((launch,), tiles=lambda: f"{block} x {width} values a CTA")


def _convert_heads(
    tensors: Sequence[Any], format: Format, calibration: Any, encodes: bool
) -> Program:
    kv_heads = tl.constexpr(1) if calibration is None else Int64(calibration.shape[1])
    task = tl.constexpr(encodes), rows(calibration), kv_heads
    return _convert_units(convert_heads_kernel, tensors, format, task)


def quantize(call: Quantize, target: Target) -> Program:
    found, tensors = formats.format_of(call.data, call.format), (call.x, call.data, call.scale)
    if found.is_fp8:
        return _per_tensor_program(*tensors, target)
    found.require_loader("out", LOADERS)
    if found.traits.scales_at_page_end:
        return _convert_pages(call.x, call.data, found, found.scale_rule(call.scale_rule) or "ceil")
    if found.traits.has_int4_codes:
        return _convert_heads(tensors, found, call.calibration, encodes=True)
    return _convert_units(quantize_kernel, tensors, found, tl.constexpr(call.scale_rule))


def dequantize(call: Dequantize, target: Target) -> Program:
    data, scale, out, format, calibration = call
    found, head_scales = formats.format_of(data, format), None
    found.require_loader("x", LOADERS)
    if found.traits.scales_at_page_end:
        return _convert_pages(out, data, found, None)
    if found.traits.has_int4_codes:
        return _convert_heads((out, data, scale), found, calibration, encodes=False)
    if found.traits.scale_per_tensor and scale.numel() != 1:
        head_scales = Int64(data.shape[-1]), Int64(scale.shape[0]), Int64(scale.stride(0))
    return _convert_units(dequantize_kernel, (out, data, scale), found, head_scales)
