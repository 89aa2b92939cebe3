"""The search for a top-k's threshold, by counting scores that are in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.backends.common.indexer import Ranges, range_of
from foveal.backends.common.paged_kv import Requests, divide, has_bad_page
from foveal.backends.common.ptx import load_shared_half
from foveal.runtime.arguments import ERROR_WORD, View

_LOWEST, _HIGHEST = tl.constexpr(-0x7F800001), tl.constexpr(0x7F800000)  # the infinities, ordered
_SAMPLED = tl.constexpr(8)  # one part in so many gives the first guess
_GUESSES = tl.constexpr(12)  # after so many, every other step bisects, which bounds their number


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Float32 as an int32 that grows with it, by 1 for each next float."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _float(ordered: tl.tensor) -> tl.tensor:
    """The one after +inf is NaN, which no score reaches."""
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def count_from(parts: tl.tuple, least: tl.tensor) -> tl.tensor:
    """How many parts reach `least` in each place. Float32 counts in fewer instructions."""
    found = tl.where(parts[0] >= least, 1.0, 0.0)
    for nth in tl.static_range(1, len(parts)):
        found += tl.where(parts[nth] >= least, 1.0, 0.0)
    return found.to(tl.int32)


@triton.jit
def _extremes(
    parts: tl.tuple, low: tl.tensor, high: tl.tensor, reduce: tl.constexpr, STEP: tl.constexpr
) -> tuple:
    """The least and the largest score in `range(low, high)` of ordered floats, in some parts."""
    least, most = float("inf"), -float("inf")
    for nth in tl.static_range(0, len(parts), STEP):
        inside = (parts[nth] >= _float(low)) & ~(parts[nth] >= _float(high))
        least = tl.where(inside, tl.minimum(least, parts[nth]), least)
        most = tl.where(inside, tl.maximum(most, parts[nth]), most)
    return reduce(_ordered(least), "min", 0), reduce(_ordered(most + 0.0), "max", 0)  # never -0


@triton.jit
def _odds(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Their logarithm, roughly, as a float's bits are."""
    these, others = count.to(tl.float32) + 0.5, (size - count).to(tl.float32) + 0.5
    return these.to(tl.int32, bitcast=True) - others.to(tl.int32, bitcast=True)


@triton.jit
def bracket(parts: tl.tuple, size: tl.tensor, k: tl.tensor, reduce: tl.constexpr) -> tuple:
    """Return a low and a high score, and how many reach each. NaN marks no score.

    The top k are those that reach the high one, and then the first that reach the low one. The
    search interpolates the counts' odds by the Pegasus method: about six steps on indexer logits.
    `reduce(x, "add" or "min" or "max", turn)` takes int32, and a turn differs from the one before.
    """
    low, high = size * 0 + _LOWEST, size * 0 + (_HIGHEST + 1)
    from_low, from_high, goal = size, size * 0, _odds(k, size)
    over = (_odds(size, size) - goal).to(tl.float32)
    under = (_odds(size * 0, size) - goal).to(tl.float32)
    left, right = _extremes(parts, low, high, reduce, _SAMPLED)  # between which it interpolates
    steps, side, stalls = 0, 0, 0
    while (from_low > k) & (low + 1 < high):
        if stalls == 2:
            left, right = _extremes(parts, low, high, reduce, 1)
            low, high, stalls = left, right + 1, 0
        else:
            guess = _float(left) + (_float(right) - _float(left)) * (over / (over - under))
            bisects = ((steps >= _GUESSES) & (steps & 1 == 0)) | ~(tl.abs(guess) < float("inf"))
            middle = tl.where(bisects, (low >> 1) + (high >> 1), _ordered(guess))
            middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
            count = reduce(count_from(parts, _float(middle)), "add", steps)
            miss = (_odds(count, size) - goal).to(tl.float32)
            stalls = tl.where((count == from_low) | (count == from_high), stalls + 1, 0)
            if count >= k:
                under *= tl.where(side > 0, over / (over + miss), 1.0)
                low, left, from_low, over, side = middle, middle, count, miss, 1
            else:
                over *= tl.where(side < 0, under / (under + miss), 1.0)
                high, right, from_high, under, side = middle, middle, count, miss, -1
            steps += 1
    return _float(low), _float(high), from_low, from_high


# A top-k over rows of any length, for Triton and Gluon kernels alike.
#
# A row that is longer than a chunk goes through levels. Each chunk leaves its own top k in scratch,
# in the order of their columns, and the next level takes those as its row.

PARTS = tl.constexpr(4)  # of a chunk; a short row loads only one


class Candidates(NamedTuple):
    """Views [row, candidate] that start so many elements after their pointers."""

    scores: Any
    columns: Any  # None for the logits, whose columns are their places
    offsets: Any


class Table(NamedTuple):
    entries: Any  # View [request, page]
    page_size: Any  # Divisor
    rows: Any  # Divisor: of each request
    pages: Any  # a valid entry is less
    errors: Any = ERROR_WORD


class Level(NamedTuple):
    source: Any  # Candidates
    result: Any  # Candidates, or None for the last level
    number: Any
    chunks: Any  # Divisor: the most that a row has
    chunk: Any  # constexpr
    step: Any  # constexpr: chunks start at multiples of it, and rows are padded to one


@triton.jit
def _row_of(x: Candidates, row: tl.tensor, NTH: tl.constexpr) -> tl.tensor:
    return x[NTH].ptr + x.offsets[NTH] + row.to(tl.int64) * x[NTH].stride[0]


@triton.jit
def _slots(table: Table, row: tl.tensor, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    nth, within = divide(column, table.page_size)
    at = divide(row, table.rows)[0].to(tl.int64) * table.entries.stride[0]
    page = tl.load(table.entries.ptr + at + nth.to(tl.int64) * table.entries.stride[1], live, 0)
    return page * table.page_size.value + within


@triton.jit
def _is_spoilt(ranges: Ranges, table: Table, row: tl.tensor, some: tl.tensor) -> tl.tensor:
    """Whether a row's range meets a bad page, which is then reported. It warms `_slots`' loads."""
    request = divide(ranges.first + row, table.rows)[0]
    start, end = range_of(ranges, row)
    first = divide(start, table.page_size)[0]
    stop = tl.where(start < end, divide(tl.maximum(end - 1, 0), table.page_size)[0] + 1, 0)
    by_page = Requests(None, None, None, table.entries, None, 0, 0, 1, table.pages)
    found = tl.max(has_bad_page(by_page, request, first, stop, some).to(tl.int32), 0)
    report(table.errors, found * faults.BLOCK_TABLE, request)
    return found > 0


@triton.jit
def _translate(
    ranges: Ranges,
    level: Level,
    k: tl.tensor,
    table: Table,
    chunk: tl.tuple,
    chosen: tl.tensor,
    some: tl.tensor,
    staged: tl.tensor,
) -> None:
    """Turn the chosen places into columns or slots, pad them, and keep any next level's scores."""
    row, nth, start, count, is_last = chunk
    if table is not None and is_last:
        count = tl.where(_is_spoilt(ranges, table, row, some), 0, count)
    for first in range(0, k, some.numel):
        rank = first + some
        live = rank < count
        if staged is None:
            column = tl.load(chosen + rank, live, 0)
        else:
            column = start + load_shared_half(staged + 2 * rank)
        if level.result is not None:
            score = tl.load(_row_of(level.source, row, 0) + column, live & ~is_last)
            tl.store(_row_of(level.result, row, 0) + nth * k + rank, score, live & ~is_last)
        if level.source.columns is not None:
            column = tl.load(_row_of(level.source, row, 1) + column, live, 0)
        if table is not None:
            slot = _slots(table, ranges.first + row, column, live & is_last)
            column = tl.where(is_last, slot, column)
        tl.store(chosen + rank, tl.where(live, column, -1), rank < k)


@triton.jit
def take_chunk(
    ranges: Ranges,
    level: Level,
    k: tl.tensor,
    table: Table,
    out: View,
    some: tl.tensor,
    choose: tl.constexpr,
    staged: tl.tensor = None,
) -> None:
    """This program's. The chunk that is all of a row at some level writes that row of `out`.

    `some` is a range. `choose(scores, (first, start, stop), k, places, CHUNK, COUNT, step)` stores
    the places of the top k of `scores[start:stop]` in order, which lie in COUNT parts from `first`.
    It ends with a barrier. Any `staged` is an address in shared memory, which then takes them in 16
    bits and counted from `start`.
    """
    CHUNK: tl.constexpr = level.chunk
    row, nth = divide(tl.program_id(0), level.chunks)
    start, stop = range_of(ranges, row)
    first, is_done = start // level.step * level.step, start < 0
    if level.source.columns is not None:
        for _ in range(level.number):
            is_done |= stop - first <= CHUNK
            whole = tl.maximum(stop - first - 1, 0) // CHUNK
            first, start, stop = 0, 0, whole * k + tl.minimum(stop - first - whole * CHUNK, k)
    is_last = stop - first <= CHUNK
    first += nth * CHUNK
    if ~is_done & ((first < stop) | (nth == 0)):
        start, stop = tl.maximum(start, first), tl.minimum(stop, first + CHUNK)
        scores, count = _row_of(level.source, row, 0), tl.minimum(stop - start, k)
        chosen = out.ptr + (ranges.first + row).to(tl.int64) * out.stride[0]
        if level.result is not None:
            chosen = tl.where(is_last, chosen, _row_of(level.result, row, 1) + nth * k)
        places, chunk = chosen if staged is None else staged, (row, nth, start, count, is_last)
        if stop - first <= CHUNK // PARTS:
            choose(scores, (first, start, stop), k, places, CHUNK, 1, level.step)
        else:
            choose(scores, (first, start, stop), k, places, CHUNK, PARTS, level.step)
        if staged is None and level.source.columns is None and table is None:
            if is_last:
                for first_rank in range(count, k, some.numel):
                    tl.store(chosen + first_rank + some, -1, first_rank + some < k)
            elif level.result is not None:
                _translate(ranges, level, k, table, chunk, chosen, some, staged)
        else:
            _translate(ranges, level, k, table, chunk, chosen, some, staged)
