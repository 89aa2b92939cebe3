"""An exact top-k over rows of any length, for Triton and Gluon kernels alike.

A CTA holds a chunk of a row in registers, as a tuple of equally shaped tensors called parts. It
searches for the k-th largest score by counting the scores that reach a guess, so it has no
candidate buffer that could overflow. Scores that tie at the threshold are ranked by their columns.
In the parts, NaN means no score: a NaN logit has become -inf by then.

A row that is longer than a chunk goes through levels, with a launch for each. Every chunk leaves
its own top k in scratch, in the order of their columns, and the next level takes those candidates
as its row. A row is finished at the first level at which it fits one chunk.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.backends.common.indexer import RowRanges, range_of, request_of
from foveal.backends.common.paged_kv import Requests, divide, has_bad_page
from foveal.backends.common.ptx import load_shared_half
from foveal.runtime.arguments import ERROR_WORD, View

_LOWEST, _HIGHEST = tl.constexpr(-0x7F800001), tl.constexpr(0x7F800000)  # `_ordered` of -inf, +inf
_SAMPLE_STEP = tl.constexpr(8)  # The first guess looks at every eighth part.
_FREE_GUESSES = tl.constexpr(12)  # After these, every other step bisects, which bounds the search.


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Map float32 to int32 so that order is kept, and neighbouring floats differ by 1."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _float(ordered: tl.tensor) -> tl.tensor:
    """Invert `_ordered`. The value after +inf is NaN, which no score reaches."""
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def count_at_least(parts: tl.tuple, least: tl.tensor) -> tl.tensor:
    """Count, elementwise, the parts that reach `least`. Float32 does that in fewer instructions."""
    found = tl.where(parts[0] >= least, 1.0, 0.0)
    for nth in tl.static_range(1, len(parts)):
        found += tl.where(parts[nth] >= least, 1.0, 0.0)
    return found.to(tl.int32)


@triton.jit
def _extremes(
    parts: tl.tuple, low: tl.tensor, high: tl.tensor, reduce: tl.constexpr, STEP: tl.constexpr
) -> tuple:
    """Return the smallest and the largest score in `range(low, high)`, of every STEP-th part.

    The bounds and the results are ordered floats. Adding 0.0 keeps the largest from being -0.
    """
    least, most = float("inf"), -float("inf")
    for nth in tl.static_range(0, len(parts), STEP):
        inside = (parts[nth] >= _float(low)) & ~(parts[nth] >= _float(high))
        least = tl.where(inside, tl.minimum(least, parts[nth]), least)
        most = tl.where(inside, tl.maximum(most, parts[nth]), most)
    return reduce(_ordered(least), "min", 0), reduce(_ordered(most + 0.0), "max", 0)


@triton.jit
def _log_odds(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Approximate a multiple of `log(count / (size - count))` by subtracting floats' bits."""
    these, others = count.to(tl.float32) + 0.5, (size - count).to(tl.float32) + 0.5
    return these.to(tl.int32, bitcast=True) - others.to(tl.int32, bitcast=True)


@triton.jit
def find_threshold(parts: tl.tuple, size: tl.tensor, k: tl.tensor, reduce: tl.constexpr) -> tuple:
    """Return a low and a high score that bracket the k-th largest, and how many scores reach each.

    The top k are the scores that reach the high one, and then the first that reach only the low
    one. The search interpolates the counts' log-odds by the Pegasus method, a variant of regula
    falsi, and takes about six steps on indexer logits. After two steps in a row that pass no score,
    it shrinks the bracket to the scores inside.

    `size` is the number of scores. `reduce(x, "add" or "min" or "max", step)` reduces int32 over
    the CTA, where `step` counts the search's steps.
    """
    low, high = size * 0 + _LOWEST, size * 0 + (_HIGHEST + 1)
    from_low, from_high, goal = size, size * 0, _log_odds(k, size)
    over = (_log_odds(size, size) - goal).to(tl.float32)
    under = (_log_odds(size * 0, size) - goal).to(tl.float32)
    # Guesses interpolate between `left` and `right`, whose log-odds miss by `over` and `under`.
    left, right = _extremes(parts, low, high, reduce, _SAMPLE_STEP)
    steps, side, stalls = 0, 0, 0
    while (from_low > k) & (low + 1 < high):
        if stalls == 2:
            left, right = _extremes(parts, low, high, reduce, 1)
            low, high, stalls = left, right + 1, 0
        else:
            guess = _float(left) + (_float(right) - _float(left)) * (over / (over - under))
            bisects = ((steps >= _FREE_GUESSES) & (steps & 1 == 0)) | ~(
                tl.abs(guess) < float("inf")
            )
            middle = tl.where(bisects, (low >> 1) + (high >> 1), _ordered(guess))
            middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
            count = reduce(count_at_least(parts, _float(middle)), "add", steps)
            miss = (_log_odds(count, size) - goal).to(tl.float32)
            stalls = tl.where((count == from_low) | (count == from_high), stalls + 1, 0)
            if count >= k:
                under *= tl.where(side > 0, over / (over + miss), 1.0)
                low, left, from_low, over, side = middle, middle, count, miss, 1
            else:
                over *= tl.where(side < 0, under / (under + miss), 1.0)
                high, right, from_high, under, side = middle, middle, count, miss, -1
            steps += 1
    return _float(low), _float(high), from_low, from_high


PARTS = tl.constexpr(4)  # A chunk has four quarters, and a row that fits the first loads only that.


class Candidates(NamedTuple):
    """The scores and columns that one level reads or writes."""

    scores: Any  # View [row, candidate]
    columns: Any  # likewise, or None for the logits, where a candidate's index is its column
    offsets: Any  # of each view's first element from its pointer


class SlotTable(NamedTuple):
    """The block table through which selected columns become slots of the cache."""

    entries: Any  # View [request, page]
    page_size: Any  # Divisor
    rows: Any  # Divisor: the rows of each request, without a `q_indptr`
    pages: Any  # the number of pages, which bounds a valid entry
    errors: Any = ERROR_WORD


class TopKLevel(NamedTuple):
    """One launch of a top-k, with a CTA for each chunk of each row."""

    source: Any  # Candidates
    result: Any  # Candidates, or None for the last level
    number: Any  # how many levels came before
    chunks: Any  # Divisor: the most chunks that a row has
    chunk: Any  # constexpr: the candidates in a chunk
    step: Any  # constexpr: chunks start at multiples of it, and rows are padded to one
    positions: Any  # constexpr: the results are positions within their requests


@triton.jit
def _row_of(x: Candidates, row: tl.tensor, NTH: tl.constexpr) -> tl.tensor:
    """Return a pointer to a row of the scores if NTH is 0, or of the columns if it is 1."""
    return x[NTH].ptr + x.offsets[NTH] + row.to(tl.int64) * x[NTH].stride[0]


@triton.jit
def _request(ranges: RowRanges, table: SlotTable, row: tl.tensor) -> tl.tensor:
    return request_of(ranges, row, divide(ranges.first + row, table.rows)[0])


@triton.jit
def _slots(table: SlotTable, request: tl.tensor, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Translate a request's columns into slots of the cache."""
    nth, within = divide(column, table.page_size)
    at = request.to(tl.int64) * table.entries.stride[0]
    page = tl.load(table.entries.ptr + at + nth.to(tl.int64) * table.entries.stride[1], live, 0)
    return page * table.page_size.value + within


@triton.jit
def _report_bad_pages(
    ranges: RowRanges, table: SlotTable, row: tl.tensor, iota: tl.tensor
) -> tl.tensor:
    """Report a bad page in a row's range, and return whether there is one.

    This also brings into the cache the entries that `_slots` loads.
    """
    request = _request(ranges, table, row)
    start, end = range_of(ranges, row)
    first = divide(start, table.page_size)[0]
    stop = tl.where(start < end, divide(tl.maximum(end - 1, 0), table.page_size)[0] + 1, 0)
    by_page = Requests(None, None, None, table.entries, None, 0, 0, 1, table.pages)
    found = tl.max(has_bad_page(by_page, request, first, stop, iota).to(tl.int32), 0)
    report(table.errors, found * faults.BLOCK_TABLE, request)
    return found > 0


@triton.jit
def _translate(
    ranges: RowRanges,
    level: TopKLevel,
    k: tl.tensor,
    table: SlotTable,
    chunk: tl.tuple,
    selected: tl.tensor,
    iota: tl.tensor,
    staged: tl.tensor,
) -> None:
    """Turn the selected indices into columns, positions or slots, and pad them with -1.

    Unless the row is finished, this also copies their scores for the next level.
    """
    row, nth, start, count, is_last = chunk
    if table is not None and is_last:
        count = tl.where(_report_bad_pages(ranges, table, row, iota), 0, count)
    for first in range(0, k, iota.numel):
        rank = first + iota
        live = rank < count
        if staged is None:
            column = tl.load(selected + rank, live, 0)
        else:
            column = start + load_shared_half(staged + 2 * rank)
        if level.result is not None:
            score = tl.load(_row_of(level.source, row, 0) + column, live & ~is_last)
            tl.store(_row_of(level.result, row, 0) + nth * k + rank, score, live & ~is_last)
        if level.source.columns is not None:
            column = tl.load(_row_of(level.source, row, 1) + column, live, 0)
        if level.positions and table is None:
            column -= tl.where(is_last, range_of(ranges, row)[0], 0)
        elif table is not None and not level.positions:
            slot = _slots(table, _request(ranges, table, row), column, live & is_last)
            column = tl.where(is_last, slot, column)
        tl.store(selected + rank, tl.where(live, column, -1), rank < k)


@triton.jit
def top_k_of_chunk(
    ranges: RowRanges,
    level: TopKLevel,
    k: tl.tensor,
    table: SlotTable,
    out: View,
    iota: tl.tensor,
    select: tl.constexpr,
    staged: tl.tensor = None,
) -> None:
    """Select the top k of this CTA's chunk. A chunk that is a whole row writes to `out`.

    The kernel supplies `iota`, an arange in its layout, and `select(scores, (first, start, stop),
    k, destination, CHUNK, COUNT, step)`. That function stores the indices of the top k of
    `scores[start:stop]` in ascending order, and ends with a barrier. The scores lie within COUNT
    quarters of a chunk from `first`.

    If `staged`, an address in shared memory, is given, it is the destination, and takes the indices
    in 16 bits, counted from `start`. Otherwise they go to global memory, and are translated in
    place.
    """
    CHUNK: tl.constexpr = level.chunk
    row, nth = divide(tl.program_id(0), level.chunks)
    start, stop = range_of(ranges, row)
    first, is_done = start // level.step * level.step, start < 0
    if level.source.columns is not None:
        for _ in range(level.number):  # Work out what the earlier levels have left of the row.
            is_done |= stop - first <= CHUNK
            whole = tl.maximum(stop - first - 1, 0) // CHUNK
            first, start, stop = 0, 0, whole * k + tl.minimum(stop - first - whole * CHUNK, k)
    is_last = stop - first <= CHUNK
    first += nth * CHUNK
    if ~is_done & ((first < stop) | (nth == 0)):
        start, stop = tl.maximum(start, first), tl.minimum(stop, first + CHUNK)
        scores, count = _row_of(level.source, row, 0), tl.minimum(stop - start, k)
        selected = out.ptr + (ranges.first + row).to(tl.int64) * out.stride[0]
        if level.result is not None:
            selected = tl.where(is_last, selected, _row_of(level.result, row, 1) + nth * k)
        destination, chunk = (
            selected if staged is None else staged,
            (row, nth, start, count, is_last),
        )
        if stop - first <= CHUNK // PARTS:
            select(scores, (first, start, stop), k, destination, CHUNK, 1, level.step)
        else:
            select(scores, (first, start, stop), k, destination, CHUNK, PARTS, level.step)
        if (
            staged is None
            and level.source.columns is None
            and table is None
            and not level.positions
        ):
            if is_last:
                for first_rank in range(count, k, iota.numel):
                    tl.store(selected + first_rank + iota, -1, first_rank + iota < k)
            elif level.result is not None:
                _translate(ranges, level, k, table, chunk, selected, iota, staged)
        else:
            _translate(ranges, level, k, table, chunk, selected, iota, staged)
