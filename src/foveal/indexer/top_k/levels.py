"""A top-k over rows of any length, for Triton and Gluon kernels alike.

A row that is longer than a chunk goes through levels. Each chunk leaves its own top k in scratch,
in the order of their columns, and the next level takes those as its row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.backends.common.paged_kv import Requests, divide, has_bad_page
from foveal.backends.common.ptx import load_shared_half
from foveal.indexer.ranges import Ranges, range_of
from foveal.runtime.arguments import ERROR_WORD, View

MAX_K = 8192  # half of a large chunk or less, so that each level has less work than the last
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
