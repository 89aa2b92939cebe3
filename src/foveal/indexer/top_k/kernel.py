"""An exact top-k in Triton: search for the threshold by counting, with the row in registers.

A row that is longer than a chunk goes through levels. Each chunk leaves its own top k in scratch, in
the order of their columns, and the next level takes those as its row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._tile.locate import divide
from foveal.indexer.ranges import Ranges, range_of

PARTS = tl.constexpr(4)  # of a chunk; a short row loads only one
ALIGNMENT = tl.constexpr(4)  # of a chunk's first column
_GUESSES = tl.constexpr(12)  # after so many, every other step bisects, which bounds their number
_STEP = tl.constexpr(2048)  # results that are translated at a time


class Candidates(NamedTuple):
    """Views [row, candidate] that start so many elements after their pointers."""

    scores: Any
    columns: Any  # None for the logits, whose columns are their places
    offsets: Any


class Pages(NamedTuple):
    table: Any  # View [request, page]
    size: Any  # Divisor
    rows: Any  # Divisor: of each request


class Level(NamedTuple):
    source: Any  # Candidates
    result: Any  # Candidates, or None for the last level
    number: Any
    chunks: Any  # Divisor: the most that a row has
    chunk: Any  # constexpr
    step: Any  # constexpr: the source's rows are padded to a multiple of it


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Float32 as an int64 that grows with it, by 1 for each next float."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _float(ordered: tl.tensor) -> tl.tensor:
    """The one after +inf is NaN, which no score reaches."""
    bits = ordered.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _count_from(parts: tl.tuple, least: tl.tensor) -> tl.tensor:
    """In float32, for which a comparison is one instruction and the sum takes another unit."""
    found = tl.where(parts[0] >= least, 1.0, 0.0)
    for nth in tl.static_range(1, len(parts)):
        found += tl.where(parts[nth] >= least, 1.0, 0.0)
    return tl.sum(found)


@triton.jit
def _tighten(parts: tl.tuple, low: tl.tensor, high: tl.tensor) -> tuple:
    """The least `range(low, high)` of ordered floats that has the same scores as this one."""
    least, most = tl.full(parts[0].shape, float("inf"), tl.float32), -float("inf")
    for nth in tl.static_range(len(parts)):
        least = tl.minimum(least, tl.where(parts[nth] >= _float(low), parts[nth], float("inf")))
        below = parts[nth] <= _float(high - 1)
        most = tl.maximum(most, tl.where(below, parts[nth], -float("inf")))
    return _ordered(tl.min(least)), _ordered(tl.max(most)) + 1


@triton.jit
def _odds(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.log2((count + 0.5) / (size - count + 0.5))


@triton.jit
def _bracket(parts: tl.tuple, size: tl.tensor, k: tl.tensor) -> tuple:
    """Return a low and a high score, and how many reach the high one. NaN marks no score.

    The top k are those, and then the first that reach the low one. The search interpolates the
    odds of the counts by the Pegasus method, which takes about six steps on an indexer's logits.
    """
    low, high = _ordered(size * 0 - float("inf")), _ordered(size * 0 + float("inf")) + 1
    from_low, from_high, goal = size, size * 0, _odds(k, size)
    over, under = _odds(size, size) - goal, _odds(size * 0, size) - goal
    steps, side, stalls = 0, 0, 2
    while (from_low > k) & (high - low > 1):
        if stalls == 2:
            low, high = _tighten(parts, low, high)
            stalls = 0
        else:
            guess = _float(low) + (_float(high - 1) - _float(low)) * (over / (over - under))
            bisects = ((steps >= _GUESSES) & (steps % 2 == 0)) | ~(tl.abs(guess) < float("inf"))
            middle = tl.where(bisects, (low + high) >> 1, _ordered(guess))
            middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
            count = _count_from(parts, _float(middle))
            miss = _odds(count, size) - goal
            stalls = tl.where((count == from_low) | (count == from_high), stalls + 1, 0)
            if count >= k:
                under *= tl.where(side > 0, over / (over + miss), 1.0)
                low, from_low, over, side = middle, count, miss, 1
            else:
                over *= tl.where(side < 0, under / (under + miss), 1.0)
                high, from_high, under, side = middle, count, miss, -1
            steps += 1
    return _float(low), _float(high), from_high.to(tl.int32)


@triton.jit
def _choose(
    scores: tl.tensor,
    span: tl.tuple,
    k: tl.tensor,
    chosen: tl.tensor,
    level: Level,
    COUNT: tl.constexpr,
) -> None:
    """Store the places of the top k of `scores[start:stop]`, in order. A chunk starts at `first`."""
    SIZE: tl.constexpr = level.chunk // PARTS
    first, start, stop = span
    padded = (stop + (level.step - 1)) // level.step * level.step
    parts: tl.tuple = ()
    for nth in tl.static_range(COUNT):
        at = first + nth * SIZE + tl.arange(0, SIZE)
        x = tl.load(scores + at, at < padded, 0.0).to(tl.float32)
        x = tl.where(x == x, x + 0.0, -float("inf"))  # the sum turns -0 into 0
        parts = parts + (tl.where((at >= start) & (at < stop), x, float("nan")),)
    low, high, certain = _bracket(parts, (stop - start).to(tl.float32), k.to(tl.float32))
    passed = tl.zeros([], tl.uint32)
    for nth in tl.static_range(COUNT):
        # Two counts in one word: of scores that reach the high one, and of others above the low.
        marks = tl.where(parts[nth] >= high, 1 << 16, tl.where(parts[nth] >= low, 1, 0))
        marks = marks.to(tl.uint32)
        before = passed + tl.cumsum(marks, 0) - marks
        ties = (before & 0xFFFF).to(tl.int32)
        rank = (before >> 16).to(tl.int32) + tl.minimum(ties, k - certain)
        rank = tl.where((marks > 1) | ((marks == 1) & (ties < k - certain)), rank, -1)
        tl.store(chosen + rank, first + nth * SIZE + tl.arange(0, SIZE), rank >= 0)
        if nth < COUNT - 1:
            passed += tl.sum(marks)


@triton.jit
def _row_of(x: Candidates, row: tl.tensor, NTH: tl.constexpr) -> tl.tensor:
    return x[NTH].ptr + x.offsets[NTH] + row.to(tl.int64) * x[NTH].stride[0]


@triton.jit
def _slots(pages: Pages, row: tl.tensor, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    nth, within = divide(column, pages.size)
    at = divide(row, pages.rows)[0].to(tl.int64) * pages.table.stride[0]
    page = tl.load(pages.table.ptr + at + nth.to(tl.int64) * pages.table.stride[1], live, 0)
    return page * pages.size.value + within


@triton.jit
def top_k_kernel(ranges: Ranges, level: Level, k: tl.tensor, pages: Pages, out: tl.tuple) -> None:
    """The chunk that is all of a row at some level writes `out`, a View of the call's rows."""
    CHUNK: tl.constexpr = level.chunk
    row, nth = divide(tl.program_id(0), level.chunks)
    start, stop = range_of(ranges, row)
    first, is_done = start // ALIGNMENT * ALIGNMENT, start < 0
    if level.source.columns is not None:
        for _ in range(level.number):
            is_done |= stop - first <= CHUNK
            whole = tl.maximum(stop - first - 1, 0) // CHUNK
            first, start, stop = 0, 0, whole * k + tl.minimum(stop - first - whole * CHUNK, k)
    is_last = stop - first <= CHUNK
    first += nth * CHUNK
    if ~is_done & ((first < stop) | (nth == 0)):
        start, stop = tl.maximum(start, first), tl.minimum(stop, first + CHUNK)
        scores = _row_of(level.source, row, 0)
        chosen = out.ptr + (ranges.first + row).to(tl.int64) * out.stride[0]
        if level.result is not None:
            chosen = tl.where(is_last, chosen, _row_of(level.result, row, 1) + nth * k)
        span = tl.multiple_of(first, ALIGNMENT), start, stop
        if stop - first <= CHUNK // PARTS:
            _choose(scores, span, k, chosen, level, 1)
        else:
            _choose(scores, span, k, chosen, level, PARTS)
        tl.debug_barrier()
        for some in range(0, k, _STEP):
            rank = some + tl.arange(0, _STEP)
            live = rank < tl.minimum(stop - start, k)
            column = tl.load(chosen + rank, live, 0)
            if level.result is not None:
                kept = _row_of(level.result, row, 0) + nth * k + rank
                tl.store(kept, tl.load(scores + column, live & ~is_last), live & ~is_last)
            if level.source.columns is not None:
                column = tl.load(_row_of(level.source, row, 1) + column, live, 0)
            if pages is not None:
                slot = _slots(pages, ranges.first + row, column, live & is_last)
                column = tl.where(is_last, slot, column)
            tl.store(chosen + rank, tl.where(live, column, -1), rank < k)
