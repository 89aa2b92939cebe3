"""The indexer's logits in Triton: for blocks of rows, for single rows, a fill, and an audit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.codec import decode_fp8
from foveal.backends.common.faults import report
from foveal.backends.common.indexer import (
    Inputs,
    Logits,
    Ranges,
    hull,
    load_scales,
    load_weights,
    range_of,
    relu,
    store_logits,
)
from foveal.backends.common.merge import pdl_options
from foveal.backends.common.paged_kv import (
    divide,
    has_bad_page,
    head_rows,
    is_page,
    key_rows,
    tile_pages,
)
from foveal.backends.common.ptx import pdl_wait
from foveal.runtime.arguments import Divisor, divisor
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv, maximum, minimum, next_power_of_2
from foveal.runtime.target import Target

BLOCK = tl.constexpr(64)  # rows
_FILLED = tl.constexpr(4096)  # columns of a program
_AUDITED = tl.constexpr(1024)  # entries of the table that are checked at a time
_ROW_TILE = 64  # keys
# Programs of single rows that fit a processor of an H200. 64 x 8192 takes 22.6 us, and 26 with 8.
_RESIDENT = 6
_CREW_ROWS = tl.constexpr(128)


class Crews(NamedTuple):
    """Programs that share some single rows in parts of about equal length."""

    rows: Any  # of a crew
    ctas: Any  # Divisor: likewise
    spare: Any  # parts that the rows are cut into, before each rounds its own number up


@triton.jit
def _load_codes(inputs: Inputs, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """[row, column] in a type that the tensor cores multiply."""
    SIZE: tl.constexpr = inputs.size
    pointers = rows[:, None] + tl.arange(0, SIZE)[None, :]
    if inputs.products != "decoded":
        TYPE: tl.constexpr = tl.float8e4nv if inputs.fp8 == "e4m3fn" else tl.float8e4b8
        found = tl.load(pointers.to(tl.pointer_type(TYPE)), live[:, None], 0.0)
        if inputs.products == "widened":
            found = found.to(tl.float16)
    else:
        found = decode_fp8(tl.load(pointers, live[:, None], 0), inputs.fp8)
    return found


@triton.jit
def _load_keys(inputs: Inputs, page: tl.tensor, key: tl.tensor, live: tl.tensor) -> tuple:
    if inputs.requests.table is not None:  # an entry between two rows' ranges may be anything
        live &= is_page(inputs.requests, page)
    rows = key_rows(inputs.k, inputs.requests, page, key, key * 0)
    return _load_codes(inputs, rows, live), load_scales(inputs, page, key, live)


@triton.jit
def block_logits_kernel(
    inputs: Inputs,
    ranges: Ranges,
    logits: Logits,
    tiles: Divisor,
    blocks: Divisor,
    TILE: tl.constexpr,
) -> None:
    """A program has BLOCK rows of a request and a tile of keys, and goes through the heads."""
    rest, tile = divide(tl.program_id(0), tiles)
    request, block = divide(rest, blocks)
    request += ranges.first // inputs.tokens
    own = request * inputs.tokens - ranges.first  # the request's first row in the launch
    row = tl.maximum(own, 0) + block * BLOCK + tl.arange(0, BLOCK)
    start, end = range_of(ranges, tl.where(row < own + inputs.tokens, row, -1))
    first, key = tile * TILE, tl.arange(0, TILE)
    sees = (start < end) & (start < first + TILE) & (end > first)
    if tl.max(sees.to(tl.int32)) > 0:
        low, high = hull(ranges, tl.where(sees, start, end), end, 0)
        live = (first + key >= low) & (first + key < high)
        page = tile_pages(inputs.requests, request, high, first, key)
        keys, scales = _load_keys(inputs, page, first + key, live)
        total = tl.zeros([BLOCK, TILE], tl.float32)
        for nth in range(inputs.heads):
            head = tl.cast(nth, tl.int32)
            q = _load_codes(inputs, head_rows(inputs.q, ranges.first + row, head), sees)
            weights = load_weights(inputs, ranges.first + row, head, sees)
            total = tl.fma(relu(tl.dot(q, keys.T)), weights[:, None], total)
        is_whole = tl.min(((start <= first) & (end >= first + TILE)).to(tl.int32)) > 0
        span, total = (start[:, None], end[:, None]), total * scales
        if not logits.is_packed and is_whole:
            store_logits(logits, row[:, None], span, first, key[None, :], total, True)
        else:
            store_logits(logits, row[:, None], span, first, key[None, :], total, False)


@triton.jit
def _is_spoilt(inputs: Inputs, logits: Logits, request: tl.tensor, span: tl.tuple) -> tl.tensor:
    """Whether a row's range of keys meets a bad page, which is then reported."""
    flags = has_bad_page(inputs.requests, request, span[0], span[1], tl.arange(0, _AUDITED))
    found = tl.max(flags.to(tl.int32), 0)
    report(logits.errors, found * faults.BLOCK_TABLE, request)
    return found > 0


@triton.jit
def audit_logits_kernel(inputs: Inputs, ranges: Ranges, logits: Logits) -> None:
    """NaN in the rows that have met a bad page. A CTA of the block kernel sees only its own."""
    row = tl.program_id(0)
    span = range_of(ranges, row)
    if _is_spoilt(inputs, logits, (ranges.first + row) // inputs.tokens, span):
        key, nan = tl.arange(0, _AUDITED), tl.full([_AUDITED], float("nan"), tl.float32)
        for first in range(span[0], span[1], _AUDITED):
            store_logits(logits, row, span, first, key, nan, False)


@triton.jit
def _tiles_of(ranges: Ranges, row: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    start, end = range_of(ranges, row)
    return tl.where(start < end, tl.cdiv(end, TILE) - start // TILE, 0).to(tl.uint32)


@triton.jit
def _find_part(ranges: Ranges, crews: Crews, TILE: tl.constexpr) -> tuple:
    """Return this program's row, which part of it it takes, and of how many: none if it is idle."""
    crew, rank = divide(tl.program_id(0), crews.ctas)
    nth = tl.arange(0, _CREW_ROWS)
    tiles = _tiles_of(ranges, tl.where(nth < crews.rows, crew * crews.rows + nth, -1), TILE)
    each = tl.maximum(tl.cdiv(tl.sum(tiles, 0), crews.spare.to(tl.uint32)), 1)
    parts = tl.cdiv(tiles, each).to(tl.int32)
    part = rank - (tl.cumsum(parts, 0) - parts)
    found = (parts.to(tl.int64) << 32) + (part * _CREW_ROWS + nth)  # for one reduction
    found = tl.sum(tl.where((part >= 0) & (part < parts), found, 0), 0)
    low = found.to(tl.int32)
    return crew * crews.rows + low % _CREW_ROWS, low // _CREW_ROWS, (found >> 32).to(tl.int32)


@triton.jit
def row_logits_kernel(
    inputs: Inputs,
    ranges: Ranges,
    logits: Logits,
    crews: Crews,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program has a part of one row's keys, with the heads as columns."""
    if USE_PDL:
        pdl_wait()
    row, part, parts = _find_part(ranges, crews, TILE)
    start, end = range_of(ranges, row)
    each = tl.cdiv(tl.cdiv(end, TILE) - start // TILE, tl.maximum(parts, 1))
    low = start // TILE + part * each
    high = tl.where(parts > 0, tl.minimum(low + each, tl.cdiv(end, TILE)), low)
    if high > low:
        request, head, key = (
            (ranges.first + row) // inputs.tokens,
            tl.arange(0, HEADS),
            tl.arange(0, TILE),
        )
        upcoming = tile_pages(inputs.requests, request, end, low * TILE, key)
        q = _load_codes(inputs, head_rows(inputs.q, ranges.first + row, head), head < inputs.heads)
        weights = load_weights(inputs, ranges.first + row, head, head < inputs.heads)
        if inputs.requests.table is not None:
            is_spoilt = _is_spoilt(inputs, logits, request, (start, end))
            weights = tl.where(is_spoilt, float("nan"), weights)
        for tile in range(low, high):
            # Looked up a tile ahead, or the pipeliner gives the lookup half of its stages.
            page, first = upcoming, tl.cast(tile, tl.int32) * TILE
            upcoming = tile_pages(inputs.requests, request, end, first + TILE, key)
            live = (first + key >= start) & (first + key < end)
            keys, scales = _load_keys(inputs, page, first + key, live)
            total = tl.sum(relu(tl.dot(keys, q.T)) * weights[None, :], 1)
            store_logits(logits, row, (start, end), first, key, total * scales, False)


@triton.jit
def fill_logits_kernel(ranges: Ranges, logits: Logits, chunks: Divisor) -> None:
    """-inf in the columns that are outside their rows' ranges."""
    row, chunk = divide(tl.program_id(0), chunks)
    start, end = range_of(ranges, row)
    first = chunk * _FILLED
    if (start > first) | (end < first + _FILLED):
        column = first + tl.arange(0, _FILLED)
        pointers = logits.out.ptr + row.to(tl.int64) * logits.out.stride[0] + column
        is_outside = (start >= first + _FILLED) | (end <= first) | (start == end)
        if is_outside & (first + _FILLED <= logits.columns):
            tl.store(pointers, -float("inf"))
        else:
            outside = (column < start) | (column >= end)
            tl.store(pointers, -float("inf"), outside & (column < logits.columns))


def fill_launch(ranges: Ranges, logits: Logits) -> Launch:
    chunks = cdiv(logits.columns, _FILLED.value)
    arguments = ranges, logits, divisor(chunks)
    return Launch(fill_logits_kernel, ranges.rows * chunks, arguments, {"num_warps": 4})


def audit_launch(inputs: Inputs, ranges: Ranges, logits: Logits) -> Launch:
    return Launch(audit_logits_kernel, ranges.rows, (inputs, ranges, logits), {"num_warps": 4})


def _stages(target: Target) -> int:
    return 3 if target.platform == "cuda" else 2


def block_launch(inputs: Inputs, ranges: Ranges, logits: Logits, target: Target) -> Launch:
    tile = 128 if target.is_gpu else 64
    last = ranges.first + ranges.rows - 1
    requests = last // inputs.tokens - ranges.first // inputs.tokens + 1
    tiles = cdiv(ranges.columns, tile)
    blocks = cdiv(minimum(inputs.tokens, ranges.rows), BLOCK.value)
    arguments = inputs, ranges, logits, divisor(tiles), divisor(blocks), tl.constexpr(tile)
    warps = 4 if target.capability == 90 or target.platform == "hip" else 8
    options = {"num_warps": warps, "num_stages": _stages(target)}
    return Launch(block_logits_kernel, requests * blocks * tiles, arguments, options)


def row_launch(inputs: Inputs, ranges: Ranges, logits: Logits, target: Target) -> Launch:
    count = cdiv(ranges.rows, _CREW_ROWS.value)
    rows = cdiv(ranges.rows, count)
    spare = maximum(_RESIDENT * target.num_sms // count - rows, rows)
    ctas = minimum(spare + rows, rows * cdiv(ranges.columns, _ROW_TILE))
    pdl = pdl_options(target)
    constants = _ROW_TILE, max(next_power_of_2(inputs.heads.value), 16), bool(pdl)
    crews = Crews(rows, divisor(ctas), spare)
    arguments = inputs, ranges, logits, crews, *map(tl.constexpr, constants)
    options = {"num_warps": 4, "num_stages": _stages(target), **pdl}
    return Launch(row_logits_kernel, count * ctas, arguments, options)
