"""Where a segment's result goes: into the output, or into scratch as a partial result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._tile.locate import head_rows
from foveal._tile.softmax import LN_2
from foveal.split.partition import Segment

# A partial result is a weighted mean of e4m3 values, at most 448. In this unit it fits float16 and
# stays clear of its subnormals.
PARTIAL_UNIT = tl.constexpr(2.0**-7)


class Results(NamedTuple):
    out: Any  # View [tokens, heads, width]
    lse: Any  # View [tokens, heads], or None
    scale: Any  # pointer to the float32 scale of the values
    scratch: Any  # float16 pointer; see partial_out and partial_lse
    tokens: Any
    heads: Any  # a constexpr, like the next two
    width: Any
    programs: Any


def scratch_bytes(results: Results) -> int:
    """Two slots a program."""
    return 2 * results.programs.value * results.heads.value * (2 * results.width.value + 4)


@triton.jit
def partial_out(results: Results, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to rows of normalised values, in PARTIAL_UNIT and without the values' scale."""
    return results.scratch + (slot * results.heads + head) * results.width


@triton.jit
def partial_lse(results: Results, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to float32 log-sum-exps in log2 units, which follow all the rows."""
    first = results.scratch + 2 * results.programs * results.heads * results.width
    return first.to(tl.pointer_type(tl.float32)) + (slot * results.heads + head)


@triton.jit
def out_factor(segment: Segment, value_scale: tl.tensor) -> tl.tensor:
    """What `store_out` needs a weighted mean of stored values to be multiplied by."""
    return tl.where(segment.slot >= 0, 1 / PARTIAL_UNIT, value_scale)


@triton.jit
def store_out(
    results: Results, segment: Segment, head: tl.tensor, column: tl.tensor, values: tl.tensor
) -> None:
    if segment.slot >= 0:
        rows = partial_out(results, segment.slot, head)
        tl.store(rows[:, None] + column[None, :], values.to(tl.float16))
    elif segment.row >= 0:
        pointers = head_rows(results.out, segment.row, head)[:, None] + column[None, :]
        tl.store(pointers, values.to(pointers.dtype.element_ty))


@triton.jit
def store_lse(results: Results, segment: Segment, head: tl.tensor, log2_sum: tl.tensor) -> None:
    if segment.slot >= 0:
        tl.store(partial_lse(results, segment.slot, head), log2_sum)
    elif results.lse is not None:
        tl.store(head_rows(results.lse, segment.row, head), log2_sum * LN_2, segment.row >= 0)
