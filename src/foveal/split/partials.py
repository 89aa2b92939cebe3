"""Where a segment's result goes: into the output, or into scratch as a partial result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._runtime.arguments import ERROR_WORD
from foveal._tile.codec import encode_fp8, half_unit
from foveal._tile.locate import entry, head_rows, head_scale
from foveal._tile.queries import Queries, kv_head_of, live_rows, place
from foveal._tile.softmax import LN_2, LOG2_E, merge_two, natural_lse
from foveal.split.partition import Segment

# Partial results are float16. With FP8 values one is a weighted mean of codes, at most 448, and in
# this unit it stays clear of the subnormals. Other values have no such bound, so each row has a
# unit of its own.
PARTIAL_UNIT = tl.constexpr(2.0**-7)
HEADER_BYTES = tl.constexpr(1024)  # of scratch, for audit.py


class Results(NamedTuple):
    out: Any  # View [tokens, heads, width]
    lse: Any  # View [tokens, heads], or None
    scale: Any  # View of the values' float32 scales, as `head_scale` takes it, or None
    is_fp8: Any  # constexpr: the values are FP8 codes
    scratch: Any  # float16 pointer; see partial_out and partial_lse
    tokens: Any
    heads: Any
    slots: Any
    block: Any  # constexpr: the rows of a slot
    width: Any  # constexpr: the columns of a slot, a power of two
    columns: Any  # constexpr: those of `out`
    empty_lse: Any  # constexpr: the LSE of a row that sees no key
    sinks: Any = None  # View [heads] of logits that take weight and have no value
    out_scale: Any = None  # float32 pointer, for an FP8 `out`
    out_fp8: Any = None  # constexpr: its flavour
    lse_omits_sinks: Any = None  # constexpr: True, or None
    peaks: Any = None  # View [tokens, heads] for each row's largest score, if nothing is split
    errors: Any = ERROR_WORD


def scratch_bytes(results: Results, banks: int = 0) -> int:
    """A header, the slots, and then `banks` float32 copies of a block's totals at `first_bank`."""
    width = results.width.value
    used = results.block.value * (results.slots * (2 * width + 8) + banks * 4 * width)
    return HEADER_BYTES.value + used


@triton.jit
def partial_out(results: Results, slot: tl.tensor) -> tl.tensor:
    """A pointer to a slot's [row, column] means, in their unit. Slots are contiguous."""
    first = results.scratch + HEADER_BYTES // 2
    return first + slot.to(tl.int64) * (results.block * results.width)


@triton.jit
def partial_lse(results: Results, slot: tl.tensor) -> tl.tensor:
    """Likewise for [row, 2] float32: the log-sum-exp in log2 units, and any unit of the row."""
    first = partial_out(results, results.slots).to(tl.pointer_type(tl.float32))
    return first + slot * (2 * results.block)


@triton.jit
def first_bank(results: Results) -> tl.tensor:
    return partial_lse(results, results.slots)


@triton.jit
def value_scale(
    results: Results, request: tl.tensor = None, kv_head: tl.tensor = None
) -> tl.tensor:
    scale = 1.0
    if results.scale is not None:
        scale = head_scale(results.scale, request, kv_head)
    return scale


@triton.jit
def add_sinks(results: Results, head: tl.tensor, live: tl.tensor, log2_sum: tl.tensor) -> tuple:
    """Return the share of the weight that any sinks leave to the keys, and the sum for the LSE."""
    share = 1.0
    if results.sinks is not None:
        sink = entry(results.sinks, head, live).to(tl.float32) * LOG2_E
        share, with_sinks = merge_two(log2_sum, sink)
        if results.lse_omits_sinks is None:
            log2_sum = with_sinks
    return share, log2_sum


@triton.jit
def finish_rows(
    results: Results,
    queries: Queries,
    segment: Segment,
    row: tl.tensor,
    norm: tl.tensor,
    log2_sum: tl.tensor,
    scale: tl.tensor = None,
    peak: tl.tensor = None,
) -> tl.tensor:
    """Store the LSE, and return the factor that makes a sum of values fit for `store_out`.

    `scale` is the `value_scale`, if that has been loaded. `peak` is in log2 units, for `peaks`.
    """
    token, head, live = place(queries, segment.block, row)
    token += segment.block.token
    if results.scale is not None:  # the merge applies it to partial results, and adds the sinks
        if scale is None:
            scale = value_scale(
                results, segment.block.request, kv_head_of(queries, segment.block, row)
            )
        norm *= tl.where(segment.slot >= 0, 1 / PARTIAL_UNIT if results.is_fp8 else 1.0, scale)
    if segment.slot >= 0:
        tl.store(partial_lse(results, segment.slot) + 2 * row, log2_sum, live)
    else:
        share, with_sinks = add_sinks(results, head, live, log2_sum)
        norm *= share
        if results.lse is not None:
            lse = natural_lse(with_sinks, results.empty_lse)
            tl.store(head_rows(results.lse, token, head), lse, live)
    if results.peaks is not None:
        tl.store(head_rows(results.peaks, token, head), peak * LN_2, live)
    return norm


@triton.jit
def store_final(
    results: Results, rows: tl.tensor, column: tl.tensor, values: tl.tensor, live: tl.tensor
) -> None:
    """Store float32 values in the output's type, given `head_rows` of it."""
    if results.columns < results.width:
        live &= column < results.columns
    if results.out_scale is not None:
        values = encode_fp8(values / tl.load(results.out_scale), results.out_fp8)
    tl.store(rows + column, values.to(rows.dtype.element_ty), live)


@triton.jit
def store_out(
    results: Results,
    queries: Queries,
    segment: Segment,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
) -> None:
    """`values` are [row, column], to which `row`, within the block, and `column` broadcast."""
    if segment.slot >= 0:
        is_live, partial = row < live_rows(queries, segment.block), values
        if not results.is_fp8:
            unit, per_unit = half_unit(tl.max(tl.abs(values), 1, keep_dims=True))
            tl.store(partial_lse(results, segment.slot) + (2 * row + 1), unit, is_live)
            partial = values * per_unit
        pointers = partial_out(results, segment.slot) + (row * results.width + column)
        # Or the keys that stream past would push it out of the L2 cache before the merge.
        tl.store(pointers, partial.to(tl.float16), is_live, eviction_policy="evict_last")
    else:
        token, head, live = place(queries, segment.block, row)
        rows = head_rows(results.out, segment.block.token + token, head)
        store_final(results, rows, column, values, live)
