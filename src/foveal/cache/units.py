"""A conversion between floats and a format, cut into units that convert on their own.

A unit is a record, a block of 32 values, or one value where 32 does not divide the width. Tensors
of any rank and strides become a list of units, so one kernel serves them without a copy.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from foveal.cache.formats import MX_BLOCK, MXFP4, RECORD, RECORD_WIDTH, Format, block_scales
from foveal.runtime.arguments import Int64, Pointer, View, rows
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors

_ROWS = {RECORD_WIDTH: 4, MX_BLOCK: 64, 1: 512}  # units a program, by their width


@triton.jit
def _unit_rows(x: View, unit: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    rows = x.ptr
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        rows += unit % sizes[axis] * x.stride[axis]
        unit //= sizes[axis]
    return rows + unit * x.stride[0]


@triton.jit
def locate_units(
    operands: tl.tuple, sizes: tl.tuple, count: tl.tensor, ROWS: tl.constexpr, FORMAT: tl.constexpr
) -> tuple:
    """This program's units: pointers to their floats, data and scales, and which of them exist."""
    unit = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    data = _unit_rows(operands[1], unit, sizes)
    if FORMAT == "mxfp4":
        scale = _unit_rows(operands[2], unit, sizes)
    elif operands[2] is None:
        scale = data  # a jit function cannot return None
    else:
        scale = operands[2]
    return _unit_rows(operands[0], unit, sizes), data, scale, unit < count


def _merged_sizes(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The fewest leading axes with which every tensor can be viewed. Each costs a division."""
    sizes: list[int] = []
    outer: list[int] = []
    for axis, size in enumerate(tensors[0].shape[:-1]):
        if size > 1:
            strides = [x.stride(axis) for x in tensors]
            if outer == [stride * size for stride in strides]:
                sizes[-1] *= size
            else:
                sizes.append(size)
            outer = strides
    return sizes or [1]


def byte_rows(slot: int, x: torch.Tensor) -> View:
    """Rows of scales, whose alignment is not worth a binary of its own."""
    return View(Pointer(slot, torch.uint8), tuple(map(Int64, x.stride()[:-1])))


def conversion(kernel: Any, tensors: Tensors, format: Format, *constants: Any) -> Program:
    """Launch `kernel(operands, sizes, count, ROWS, WIDTH, FORMAT, *constants)` on every unit.

    `tensors` are the floats, the data, and the scale or None.
    """
    floats, data = torch.atleast_1d(*tensors[:2])
    if not floats.numel():
        return Program(())
    width = RECORD_WIDTH if format is RECORD else 1 if floats.shape[-1] % MX_BLOCK else MX_BLOCK
    parts = [floats, data]
    if format is MXFP4:
        parts.append(block_scales("x", data, tensors[2], floats.shape[-1]))
    parts = [x.unflatten(-1, (floats.shape[-1] // width, -1)) for x in parts]
    sizes = _merged_sizes(parts)
    parts = [x.view(*sizes, x.shape[-1]) for x in parts]
    scale: View | Pointer | None = Pointer(2, torch.float32) if format.is_fp8 else None
    if format is MXFP4:
        scale = byte_rows(2, parts[2])
    count, block = math.prod(sizes), _ROWS[width]
    arguments = (
        (rows(0, parts[0]), rows(1, parts[1]), scale),
        tuple(map(Int64, sizes)),
        Int64(count),
        *map(tl.constexpr, (block, width, format.name, *constants)),
    )
    launch = Launch(kernel, triton.cdiv(count, block), arguments, {"num_warps": 4})
    return Program((launch,), tiles=f"{block} x {width} values a program")
