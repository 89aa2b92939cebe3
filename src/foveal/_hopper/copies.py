"""Copies of gathered rows into shared memory by a group of four warps, with cp.async."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper.api import async_load


@gluon.jit
def make_rows(
    STAGES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, TYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """[stage, row, column], swizzled as wgmma and ldmatrix want it."""
    BITS: gl.constexpr = TYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(COLUMNS * BITS // 8, 128), BITS)
    return gl.allocate_shared_memory(TYPE, [STAGES, ROWS, COLUMNS], LAYOUT)


@gluon.constexpr_function
def is_short(buffer: Any) -> bool:
    """Whether the rows of a buffer of this type are less than a cache line."""
    return buffer.shape[-1] * buffer.element_ty.primitive_bitwidth < 1024


@gluon.constexpr_function
def copy_layout(rows: int, short: bool, bits: int) -> gl.BlockedLayout:
    """[row, column]. A warp has the same rows, short or not, so a row's parts go out together."""
    each, lanes = (1, [8, 4]) if short else (min(rows // 16, 2), [4, 8])
    return gl.BlockedLayout([each, 128 // bits], lanes, [4, 1], [1, 0])


@gluon.jit
def copy_range(ROWS: gl.constexpr, SHORT: gl.constexpr) -> gl.tensor:
    """range(ROWS), laid out for `copy_rows`."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, copy_layout(ROWS, SHORT, 32)))


@gluon.jit
def copy_rows(destination: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor) -> None:
    """Rows that are not live become zeros: a stale NaN would survive a weight of zero."""
    LAYOUT: gl.constexpr = copy_layout(
        destination.shape[0], is_short(destination.type), destination.dtype.primitive_bitwidth
    )
    column = gl.arange(0, destination.shape[1], gl.SliceLayout(0, LAYOUT))
    rows = rows.to(gl.pointer_type(destination.dtype))
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    live = gl.convert_layout(live, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    async_load(destination, rows[:, None] + column[None, :], live[:, None], cache_modifier=".cg")
