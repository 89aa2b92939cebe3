"""The results of split-KV attention: the layout of scratch, and the attention kernel's epilogue.

A segment that covers a whole work tile stores its result in the output. Any other stores a partial
result in a slot of scratch: its normalised output in float16, and its LSE in float32.

Scratch holds, in this order:

    uint8    [HEADER_BYTES]           the fault flags, and a counter of finished merge CTAs
    float16  [slots, block_m, width]  partial outputs
    float32  [slots, block_m, 2]      each row's LSE in log2 units, and its descale
    float32  [n, block_m, width]      flushed accumulators, for the kernels that need them
    int32    [ctas, WORK_WORDS]       from `leave_merge_work`; n is then the number of CTAs

Over shared prefixes, every row of a group or of its members has a partial result. So the slots are
followed by homes of one row each, and the number `slots + n` means a Q tile from home n on.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.codec import encode_fp8, fp16_descale
from foveal.backends.common.paged_kv import entry, head_rows, head_scale
from foveal.backends.common.scheduler import Segment
from foveal.backends.common.scores import Queries, kv_head_of, live_rows, row_coords
from foveal.backends.common.softmax import LN_2, LOG2_E, merge_two, natural_lse, reciprocal
from foveal.runtime.arguments import ERROR_WORD

# With FP8 values, a partial output is a weighted mean of codes, which are at most 448. This fixed
# descale keeps it clear of float16's subnormals. Other values have no such bound, so each of their
# rows stores a descale of its own.
PARTIAL_DESCALE = tl.constexpr(2.0**-7)
HEADER_BYTES = tl.constexpr(1024)


class Results(NamedTuple):
    """The outputs of a split-KV call, and its scratch."""

    out: Any  # View [tokens, heads, columns]
    lse: Any  # View [tokens, heads], or None
    scale: Any  # View of the values' float32 descales, as `head_scale` takes it, or None
    is_fp8: Any  # constexpr: the values are FP8 codes
    scratch: Any  # float16 pointer
    tokens: Any
    heads: Any
    slots: Any  # the number of partial results that scratch has room for
    block_m: Any  # constexpr: the rows of a slot
    width: Any  # constexpr: the columns of a slot, a power of two
    columns: Any  # constexpr: the head dim of `out`
    empty_lse: Any  # constexpr: the LSE of a row that sees no key
    sinks: Any = None  # View [heads] of attention sinks: logits that take weight and have no value
    out_scale: Any = None  # float32 pointer to the descale of an FP8 `out`
    out_fp8: Any = None  # constexpr: the FP8 flavour of `out`
    lse_omits_sinks: Any = None  # constexpr: True, or None
    max_logits: Any = None  # View [tokens, heads] for each row's largest score, if nothing is split
    errors: Any = ERROR_WORD
    homes: Any = None  # their number
    offset: Any = None  # with homes: the float16s between the header and the partial outputs
    is_rotated: Any = None  # constexpr True: the accumulator is in int4's basis, and no result is


# The layout of scratch.


def scratch_bytes(results: Results, acc_scratch: int = 0) -> int:
    """Return the size of scratch, with room for `acc_scratch` float32 accumulators of a Q tile."""
    width = results.width.value
    used = results.block_m.value * (results.slots * (2 * width + 8) + acc_scratch * 4 * width)
    if results.homes is not None:
        used += 2 * results.offset.value + results.homes * (2 * width + 8)
    return HEADER_BYTES.value + used


@triton.jit
def rows_before(results: Results, slot: tl.tensor) -> tl.tensor:
    """Return the rows before a slot, in a scratch with homes."""
    return slot + tl.minimum(slot, results.slots) * (results.block_m - 1)


@triton.jit
def _end(results: Results) -> tl.tensor:
    """Return the number that follows all slots and homes."""
    end = results.slots
    if results.homes is not None:
        end += results.homes
    return end


@triton.jit
def partial_out(results: Results, slot: tl.tensor) -> tl.tensor:
    """Return a pointer to a slot's [row, column] partial output."""
    first = results.scratch + HEADER_BYTES // 2
    if results.homes is None:
        at = slot.to(tl.int64) * (results.block_m * results.width)
    else:
        at = results.offset + rows_before(results, slot).to(tl.int64) * results.width
    return first + at


@triton.jit
def partial_lse(results: Results, slot: tl.tensor) -> tl.tensor:
    """Return a pointer to a slot's [row, 2] LSEs and descales."""
    first = partial_out(results, _end(results)).to(tl.pointer_type(tl.float32))
    if results.homes is None:
        at = slot * (2 * results.block_m)
    else:
        at = 2 * rows_before(results, slot)
    return first + at


@triton.jit
def acc_scratch_base(results: Results) -> tl.tensor:
    """Return a pointer to the flushed accumulators."""
    return partial_lse(results, _end(results))


# The attention kernel's epilogue.


@triton.jit
def value_scale(
    results: Results, request: tl.tensor = None, kv_head: tl.tensor = None
) -> tl.tensor:
    """Load the values' descale, or return 1 if they have none."""
    scale = 1.0
    if results.scale is not None:
        scale = head_scale(results.scale, request, kv_head)
    return scale


@triton.jit
def add_sinks(results: Results, head: tl.tensor, live: tl.tensor, log2_sum: tl.tensor) -> tuple:
    """Return the share of a row's weight that its sink leaves to the keys, and the LSE to store."""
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
    max_logit: tl.tensor = None,
) -> tl.tensor:
    """Store a segment's LSE, and return the factor by which to multiply its accumulator.

    `norm` and `log2_sum` come from the softmax. `scale` is the `value_scale`, if the caller has
    already loaded it. `max_logit` is in log2 units, and is needed only for `results.max_logits`.
    """
    token, head, live = row_coords(queries, segment.q_tile, row)
    token += segment.q_tile.token
    if results.scale is not None:  # the merge descales partial results, and adds their sinks
        if scale is None:
            scale = value_scale(
                results, segment.q_tile.request, kv_head_of(queries, segment.q_tile, row)
            )
        norm *= tl.where(segment.slot >= 0, 1 / PARTIAL_DESCALE if results.is_fp8 else 1.0, scale)
    if segment.slot >= 0:
        tl.store(partial_lse(results, segment.slot) + 2 * row, log2_sum, live)
    else:
        share, with_sinks = add_sinks(results, head, live, log2_sum)
        norm *= share
        if results.lse is not None:
            lse = natural_lse(with_sinks, results.empty_lse)
            tl.store(head_rows(results.lse, token, head), lse, live)
    if results.max_logits is not None:
        tl.store(head_rows(results.max_logits, token, head), max_logit * LN_2, live)
    return norm


@triton.jit
def store_final(
    results: Results, rows: tl.tensor, column: tl.tensor, values: tl.tensor, live: tl.tensor
) -> None:
    """Store float32 values in the output's type. `rows` are `head_rows` of the output."""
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
    """Store a segment's normalised [row, column] `values`, in its scratch slot or in the output.

    `row` counts within the Q tile. It and `column` broadcast to the values.
    """
    if segment.slot >= 0:
        is_live, partial = row < live_rows(queries, segment.q_tile), values
        if not results.is_fp8:
            descale, quant_scale = fp16_descale(tl.max(tl.abs(values), 1, keep_dims=True))
            tl.store(partial_lse(results, segment.slot) + (2 * row + 1), descale, is_live)
            partial = values * quant_scale
        pointers = partial_out(results, segment.slot) + (row * results.width + column)
        # Without the hint, the stream of keys would evict this from the L2 cache before the merge.
        tl.store(pointers, partial.to(tl.float16), is_live, eviction_policy="evict_last")
    else:
        token, head, live = row_coords(queries, segment.q_tile, row)
        rows = head_rows(results.out, segment.q_tile.token + token, head)
        store_final(results, rows, column, values, live)


# The merge's epilogue.


@triton.jit
def merged_scale(results: Results, request: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """Return the descale that partial outputs still lack."""
    return value_scale(results, request, kv_head) * (PARTIAL_DESCALE if results.is_fp8 else 1.0)


@triton.jit
def store_merged(
    results: Results,
    token: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    has_lse: tl.tensor,
    acc_o: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scale: tl.tensor,
) -> None:
    """Normalise a weighted sum of partial outputs, add the sinks, and store it and its LSE."""
    share, log2_sum = add_sinks(results, head, live, row_max + tl.log2(row_sum))
    merged = acc_o * (reciprocal(row_sum) * (scale * share))
    store_final(results, head_rows(results.out, token, head), column, merged, live)
    if results.lse is not None:
        lse_ptr = head_rows(results.lse, token, head)
        tl.store(lse_ptr, natural_lse(log2_sum, results.empty_lse), has_lse & live)
