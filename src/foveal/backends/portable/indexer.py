"""The indexer in Triton, and the launches of its ops for every kernel back end.

The logits have two kernels. Where 16 rows or more share their keys, as in prefill, the Q tile
kernel has the rows as its M axis, and makes one `Q K^T` for each head, so that the sum over heads
stays within a thread. Otherwise, as in decode, the row kernel has the keys as its M axis and one
row's heads as its N axis.

The row kernel balances rows of unequal length on the device. Up to 128 rows form a row set, which
has a fixed number of CTAs. Each CTA reads the ranges of the whole set and works out which split of
which row is its own, so long rows get more CTAs.

With a `q_indptr` both kernels run, each on the requests that suit it: see `common/row_owners.py`.

Two small kernels go with those. One fills the columns outside each row's range with -inf. The other
checks the block table after the Q tile kernel.

The top-k kernel finds a chunk's threshold, and ranks the selected scores by a prefix sum.
`select_keys` alternates the logits and the top-k over as many rows as its scratch holds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.backends.common.indexer import (
    MAX_GRID,
    LogitsInputs,
    LogitsOutput,
    RowRanges,
    load_codes,
    load_keys,
    load_weights,
    logits_inputs,
    range_hull,
    range_of,
    ranges_of,
    relu,
    request_of,
    store_logits,
)
from foveal.backends.common.merge import pdl_options
from foveal.backends.common.paged_kv import (
    divide,
    has_bad_page,
    head_rows,
    tile_pages,
)
from foveal.backends.common.ptx import pdl_wait
from foveal.backends.common.row_owners import (
    DECODE,
    FAULTY,
    MIN_Q_TILE_ROWS,
    PREFILL,
    Owners,
    owner_of,
    owners_at,
    owners_launch,
)
from foveal.backends.common.top_k import (
    PARTS,
    Candidates,
    SlotTable,
    TopKLevel,
    find_threshold,
    top_k_of_chunk,
)
from foveal.backends.portable import indexer_blocks
from foveal.ops.batch import MAX_SLOTS
from foveal.ops.indexer import (
    DEFAULT_CHUNK,
    IndexerInputs,
    IndexerLogits,
    SelectKeys,
    TopK,
    TopKLevels,
    owner_bytes,
    top_k_levels,
)
from foveal.runtime import checks
from foveal.runtime.arguments import Divisor, Int64, View, divisor, rows, scratch_pointer, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.sizes import cdiv, maximum, minimum, next_power_of_2, specialized, where
from foveal.runtime.target import Target

BLOCK_M = tl.constexpr(64)
_NO_REQUEST = tl.constexpr(2**30)
_FILL_COLUMNS = tl.constexpr(4096)  # A CTA of the fill takes this many columns.
_CHECKED_PAGES = tl.constexpr(1024)  # This many entries of the table are checked at a time.
ROW_BLOCK_N = 64
# This many CTAs of the row kernel fit an SM of an H200. There 64 rows of 8192 keys take 22.6 us,
# and 26 us if the grid is sized for 8.
_ROW_CTAS_PER_SM = 6
# With many rows, a row has too few CTAs to load the SMs evenly, so long ones get two waves.
# 168 rows of 35,888 keys then take 206 us on an H200, and 221 in one wave.
_LONG_ROW = 16384
SET_ROWS = tl.constexpr(128)  # the most rows in a row set


class RowCtas(NamedTuple):
    """How the row kernel's CTAs share a row set, in splits of about equal length."""

    rows: Any  # in each row set
    ctas: Any  # Divisor: the CTAs of each row set
    splits: Any  # how many the set's KV tiles would make, before each row rounds its own number up


@triton.jit
def _q_tile_logits(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    request: tl.tensor,
    row: tl.tensor,
    bounds: tl.tuple,
    first: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute a request's KV tile at key `first`, for rows with these starts and ends."""
    start, end = bounds
    key = tl.arange(0, BLOCK_N)
    sees = (start < end) & (start < first + BLOCK_N) & (end > first)
    if tl.max(sees.to(tl.int32)) > 0:
        low, high = range_hull(ranges, tl.where(sees, start, end), end, 0)
        live = (first + key >= low) & (first + key < high)
        page = tile_pages(inputs.requests, request, high, first, key)
        keys, scales = load_keys(inputs, page, first + key, live)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for nth in range(inputs.heads):
            head = tl.cast(nth, tl.int32)
            q = load_codes(inputs, head_rows(inputs.q, ranges.first + row, head), sees)
            weights = load_weights(inputs, ranges.first + row, head, sees)
            acc = tl.fma(relu(tl.dot(q, keys.T)), weights[:, None], acc)
        is_full = tl.min(((start <= first) & (end >= first + BLOCK_N)).to(tl.int32)) > 0
        span, acc = (start[:, None], end[:, None]), acc * scales
        if not logits.is_packed and is_full:
            store_logits(logits, row[:, None], span, first, key[None, :], acc, True)
        else:
            store_logits(logits, row[:, None], span, first, key[None, :], acc, False)


@triton.jit
def q_tile_logits_kernel(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    kv_tiles: Divisor,
    q_tiles: Divisor,
    BLOCK_N: tl.constexpr,
) -> None:
    """A CTA takes one Q tile of a request and one KV tile, and loops over the heads.

    With a `q_indptr`, Q tiles ignore the requests' borders, and a CTA takes its requests in turn.
    """
    rest, kv_tile = divide(tl.program_id(0), kv_tiles)
    request, q_tile = divide(rest, q_tiles)
    request += ranges.first // inputs.tokens
    own = request * inputs.tokens - ranges.first  # the request's first row in the launch
    row = tl.maximum(own, 0) + q_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    start, end = range_of(ranges, tl.where(row < own + inputs.tokens, row, -1))
    first = kv_tile * BLOCK_N
    if ranges.owners is None:
        _q_tile_logits(inputs, ranges, logits, request, row, (start, end), first, BLOCK_N)
    else:
        owner = tl.where((start < end) & (end > first), request_of(ranges, row, row), _NO_REQUEST)
        request = tl.min(owner)
        # Addresses that are hoisted out of this loop would spill.
        for _ in tl.range(BLOCK_M // MIN_Q_TILE_ROWS + 1, disable_licm=True):
            if request < _NO_REQUEST:
                bounds = start, tl.where(owner == request, end, start)
                _q_tile_logits(inputs, ranges, logits, request, row, bounds, first, BLOCK_N)
                request = tl.min(tl.where(owner > request, owner, _NO_REQUEST))


@triton.jit
def report_bad_pages(
    inputs: LogitsInputs, logits: LogitsOutput, request: tl.tensor, span: tl.tuple, iota: tl.tensor
) -> tl.tensor:
    """Report a bad page in a row's range of keys, and return whether there is one."""
    flags = has_bad_page(inputs.requests, request, span[0], span[1], iota)
    found = tl.max(flags.to(tl.int32), 0)
    report(logits.errors, found * faults.BLOCK_TABLE, request)
    return found > 0


@triton.jit
def check_pages_kernel(inputs: LogitsInputs, ranges: RowRanges, logits: LogitsOutput) -> None:
    """Write NaN over each row whose range meets a bad page, or whose offsets are bad.

    The Q tile kernel cannot do that, because each of its CTAs sees only the pages of one KV tile.
    """
    row = tl.program_id(0)
    span = range_of(ranges, row)
    request, is_faulty, checked = (ranges.first + row) // inputs.tokens, False, span
    if ranges.owners is not None:  # A row of bad offsets has no pages to check.
        request, kind = owner_of(ranges.owners, ranges.first + row, True)
        is_faulty, checked = kind == FAULTY, (span[0], tl.where(kind == FAULTY, 0, span[1]))
    if report_bad_pages(inputs, logits, request, checked, tl.arange(0, _CHECKED_PAGES)) | is_faulty:
        key, nan = tl.arange(0, _CHECKED_PAGES), tl.full([_CHECKED_PAGES], float("nan"), tl.float32)
        for first in range(span[0], span[1], _CHECKED_PAGES):
            store_logits(logits, row, span, first, key, nan, False)


@triton.jit
def _kv_tiles_of(ranges: RowRanges, row: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return how many KV tiles each row's range meets."""
    start, end = range_of(ranges, row)
    return tl.where(start < end, tl.cdiv(end, BLOCK_N) - start // BLOCK_N, 0).to(tl.uint32)


@triton.jit
def find_split(
    ranges: RowRanges, row_ctas: RowCtas, nth: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple:
    """Return this CTA's row, the row's start and end, and its own range of KV tiles, if any.

    `nth` is arange(SET_ROWS).
    """
    row_set, rank = divide(tl.program_id(0), row_ctas.ctas)
    kv_tiles = _kv_tiles_of(
        ranges, tl.where(nth < row_ctas.rows, row_set * row_ctas.rows + nth, -1), BLOCK_N
    )
    tiles_per_split = tl.maximum(tl.cdiv(tl.sum(kv_tiles, 0), row_ctas.splits.to(tl.uint32)), 1)
    splits = tl.cdiv(kv_tiles, tiles_per_split).to(tl.int32)
    split = rank - (tl.cumsum(splits, 0) - splits)
    # The three results are packed, so that one reduction picks them all.
    found = (splits.to(tl.int64) << 32) + (split * SET_ROWS + nth)
    found = tl.sum(tl.where((split >= 0) & (split < splits), found, 0), 0)
    own, count = found.to(tl.int32), (found >> 32).to(tl.int32)
    row = row_set * row_ctas.rows + own % SET_ROWS
    start, end = range_of(ranges, row)
    each = tl.cdiv(tl.cdiv(end, BLOCK_N) - start // BLOCK_N, tl.maximum(count, 1))
    low = start // BLOCK_N + own // SET_ROWS * each
    high = tl.where(count > 0, tl.minimum(low + each, tl.cdiv(end, BLOCK_N)), low)
    return row, start, end, low, high


@triton.jit
def row_logits_kernel(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    row_ctas: RowCtas,
    BLOCK_N: tl.constexpr,
    HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A CTA takes one split of one row's keys, with all its heads.

    It does not start the next kernel early through PDL. The top-k's few CTAs would crowd the SMs
    that finish first, which costs `select_keys` 4 of 35 us for 64 rows of 8192 keys on an H200.
    Nor does it prefetch its ranges and queries: hundreds of CTAs would ask for the same cache
    lines, which takes up to 4 us longer.
    """
    if USE_PDL:
        pdl_wait()
    row, start, end, low, high = find_split(ranges, row_ctas, tl.arange(0, SET_ROWS), BLOCK_N)
    if high > low:
        request = request_of(ranges, row, (ranges.first + row) // inputs.tokens)
        head, key = tl.arange(0, HEADS), tl.arange(0, BLOCK_N)
        next_page = tile_pages(inputs.requests, request, end, low * BLOCK_N, key)
        q = load_codes(inputs, head_rows(inputs.q, ranges.first + row, head), head < inputs.heads)
        weights = load_weights(inputs, ranges.first + row, head, head < inputs.heads)
        if inputs.requests.table is not None:
            iota = tl.arange(0, _CHECKED_PAGES)
            has_fault = report_bad_pages(inputs, logits, request, (start, end), iota)
            weights = tl.where(has_fault, float("nan"), weights)
        for kv_tile in range(low, high):
            # Pages are looked up a tile ahead, or the pipeliner spends half its stages on them.
            page, first = next_page, tl.cast(kv_tile, tl.int32) * BLOCK_N
            next_page = tile_pages(inputs.requests, request, end, first + BLOCK_N, key)
            live = (first + key >= start) & (first + key < end)
            keys, scales = load_keys(inputs, page, first + key, live)
            acc = tl.sum(relu(tl.dot(keys, q.T)) * weights[None, :], 1)
            store_logits(logits, row, (start, end), first, key, acc * scales, False)


@triton.jit
def fill_logits_kernel(ranges: RowRanges, logits: LogitsOutput, chunks: Divisor) -> None:
    """Write -inf in the columns that are outside their rows' ranges."""
    row, chunk = divide(tl.program_id(0), chunks)
    start, end = range_of(ranges, row)
    first = chunk * _FILL_COLUMNS
    if (start > first) | (end < first + _FILL_COLUMNS):
        column = first + tl.arange(0, _FILL_COLUMNS)
        pointers = logits.out.ptr + row.to(tl.int64) * logits.out.stride[0] + column
        is_outside = (start >= first + _FILL_COLUMNS) | (end <= first) | (start == end)
        if is_outside & (first + _FILL_COLUMNS <= logits.columns):
            tl.store(pointers, -float("inf"))
        else:
            outside = (column < start) | (column >= end)
            tl.store(pointers, -float("inf"), outside & (column < logits.columns))


def _fill_launch(ranges: RowRanges, logits: LogitsOutput) -> Launch:
    chunks = cdiv(logits.columns, _FILL_COLUMNS.value)
    arguments = ranges, logits, divisor(chunks)
    return Launch(fill_logits_kernel, ranges.rows * chunks, arguments, {"num_warps": 4})


def _num_stages(target: Target) -> int:
    return 3 if target.platform == "cuda" else 2


def _q_tile_launch(
    x: IndexerInputs, ranges: RowRanges, logits: LogitsOutput, target: Target
) -> Launch:
    inputs, block_n = logits_inputs(x, target), 128 if target.is_gpu else 64
    last = ranges.first + ranges.rows - 1
    requests = last // inputs.tokens - ranges.first // inputs.tokens + 1
    kv_tiles = cdiv(ranges.columns, block_n)
    q_tiles = cdiv(minimum(inputs.tokens, ranges.rows), BLOCK_M.value)
    arguments = inputs, ranges, logits, divisor(kv_tiles), divisor(q_tiles), tl.constexpr(block_n)
    num_warps = 4 if target.capability == 90 or target.platform == "hip" else 8
    options = {"num_warps": num_warps, "num_stages": _num_stages(target)}
    return Launch(q_tile_logits_kernel, requests * q_tiles * kv_tiles, arguments, options)


def row_grid(ranges: RowRanges, target: Target) -> tuple[int, RowCtas]:
    """Return the row kernel's number of CTAs, and how they share the rows."""
    row_sets = cdiv(ranges.rows, SET_ROWS.value)
    rows = cdiv(ranges.rows, row_sets)
    waves = where((row_sets > 1) & (ranges.columns >= _LONG_ROW), 2, 1)
    splits = maximum(waves * _ROW_CTAS_PER_SM * target.num_sms // row_sets - rows, rows)
    ctas = minimum(splits + rows, rows * cdiv(ranges.columns, ROW_BLOCK_N))
    return row_sets * ctas, RowCtas(rows, divisor(ctas), splits)


def _row_launch(
    x: IndexerInputs, ranges: RowRanges, logits: LogitsOutput, target: Target
) -> Launch:
    inputs, pdl = logits_inputs(x, target), pdl_options(target)
    constants = ROW_BLOCK_N, max(next_power_of_2(inputs.heads.value), 16), bool(pdl)
    ctas, row_ctas = row_grid(ranges, target)
    arguments = inputs, ranges, logits, row_ctas, *map(tl.constexpr, constants)
    options = {"num_warps": 4, "num_stages": _num_stages(target), **pdl}
    return Launch(row_logits_kernel, ctas, arguments, options)


# The top-k. `common/top_k.py` explains the levels and the threshold search.


@triton.jit
def _reduce(x: tl.tensor, HOW: tl.constexpr, step: tl.tensor) -> tl.tensor:
    return tl.sum(x) if HOW == "add" else tl.min(x) if HOW == "min" else tl.max(x)


@triton.jit
def _select(
    scores: tl.tensor,
    span: tl.tuple,
    k: tl.tensor,
    selected: tl.tensor,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Store the indices of the chunk's top k, as `top_k_of_chunk` requires of its `select`."""
    SIZE: tl.constexpr = CHUNK // PARTS
    first, start, stop = tl.multiple_of(span[0], STEP), span[1], span[2]
    parts: tl.tuple = ()
    for nth in tl.static_range(COUNT):
        at = first + nth * SIZE + tl.arange(0, SIZE)
        x = tl.load(scores + at, at < tl.cdiv(stop, STEP) * STEP, 0.0).to(tl.float32)
        x = tl.where(x == x, x, -float("inf"))
        parts = parts + (tl.where((at >= start) & (at < stop), x, float("nan")),)
    low, high, _, from_high = find_threshold(parts, stop - start, k, _reduce)
    passed = 0
    for nth in tl.static_range(COUNT):
        # One scan makes two counts: of the scores that reach `high`, and of the ties below them.
        marks = tl.where(parts[nth] >= high, 1 << 16, tl.where(parts[nth] >= low, 1, 0))
        before = passed + tl.cumsum(marks, 0) - marks
        ties = before & 0xFFFF
        rank = (before >> 16) + tl.minimum(ties, k - from_high)
        is_selected = (marks > 1) | ((marks == 1) & (ties < k - from_high))
        tl.store(selected + rank, first + nth * SIZE + tl.arange(0, SIZE), is_selected)
        if nth < COUNT - 1:
            passed += tl.sum(marks)
    tl.debug_barrier()


@triton.jit
def top_k_kernel(
    ranges: RowRanges, level: TopKLevel, k: tl.tensor, table: SlotTable, out: View
) -> None:
    top_k_of_chunk(ranges, level, k, table, out, tl.arange(0, 2048), _select)


# The launches of the ops.


class IndexerKernels(NamedTuple):
    """The kernels that another back end may replace."""

    logits: Callable[[IndexerInputs, RowRanges, LogitsOutput, Target], Launch]  # for Q tiles
    row_logits: Callable[[IndexerInputs, RowRanges, LogitsOutput, Target], Launch]
    top_k: Callable[[int, int, tuple[Any, ...], Target], Launch]  # takes chunk, CTAs and arguments
    max_chunk: int
    load_width: int  # The top-k loads 1 or 4 columns at a time, if the rows are padded to that.


def _top_k_launch(chunk: int, ctas: int, arguments: tuple[Any, ...], target: Target) -> Launch:
    num_warps = max(chunk // 32, 256) // (64 if target.platform == "hip" else 32)
    return Launch(top_k_kernel, ctas, arguments, {"num_warps": num_warps})


KERNELS = IndexerKernels(_q_tile_launch, _row_launch, _top_k_launch, DEFAULT_CHUNK, load_width=4)


def _logits_launches(
    x: IndexerInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    target: Target,
    kernels: IndexerKernels,
) -> list[Launch]:
    """Return the launches that compute the logits of the rows in `ranges`.

    The choice of kernel depends only on the whole call, so no scratch budget changes a logit's
    bits.
    """
    found = []
    if x.tokens >= MIN_Q_TILE_ROWS.value:
        found.append(kernels.logits(x, ranges.only(PREFILL), logits, target))
        checks.check_limit("the call", found[0].ctas, MAX_GRID, "tiles of logits")
    if not found or ranges.owners:
        found.append(kernels.row_logits(x, ranges.only(DECODE), logits, target))
    return found


def _owners(x: IndexerInputs | TopK, count: int, used: int) -> tuple[Owners | None, list[Launch]]:
    """Return where the rows' requests are, after `used` bytes of scratch, and what finds them."""
    if x.q_indptr is None:
        return None, []
    return owners_at(used), [owners_launch(x.q_indptr, count, owners_at(used))]


def _scratch_view(dtype: torch.dtype, width: int) -> View:
    """View scratch as rows of `width` elements, which is a multiple of four."""
    return View(scratch_pointer(dtype), (Int64(width, 4),))


def _columns_of(logits: View) -> Candidates:
    return Candidates(logits, None, (Int64(0, 4),))


def _slot_table(x: IndexerInputs | TopK, count: int, pages: int) -> SlotTable | None:
    if x.block_table is None:
        return None
    each = count // x.block_table.shape[0] if x.q_indptr is None else 1
    return SlotTable(strided(x.block_table), divisor(x.page_size), divisor(each), pages)


def _top_k_launches(
    source: Candidates,
    is_padded: bool,
    ranges: RowRanges,
    levels: TopKLevels,
    results: tuple[SlotTable | None, View],
    positions: bool,
    used: int,
    target: Target,
    kernels: IndexerKernels,
) -> list[Launch]:
    """Return a launch for each level. Their candidates follow the first `used` bytes of scratch.

    `source` starts at the first row of `ranges`. If it `is_padded`, its rows may be read up to a
    multiple of four columns.
    """
    found, step = [], tl.constexpr(kernels.load_width if is_padded else 1)
    for number, width in enumerate(levels.widths):
        result, chunks = None, maximum(cdiv(width, levels.chunk), 1)
        if number + 1 < len(levels.widths):
            size = levels.widths[number + 1]
            views = _scratch_view(torch.float32, size), _scratch_view(torch.int32, size)
            offsets = Int64(used // 4, 4), Int64(used // 4 + ranges.rows * size, 4)
            result, used = Candidates(*views, offsets), used + 8 * ranges.rows * size
        constants = tl.constexpr(levels.chunk), step, tl.constexpr(positions)
        level = TopKLevel(source, result, number, divisor(chunks), *constants)
        ctas, arguments = ranges.rows * chunks, (ranges, level, levels.selected, *results)
        checks.check_limit("the call", ctas, MAX_GRID, "chunks of rows")
        found.append(kernels.top_k(levels.chunk, ctas, arguments, target))
        source = result or source
    return found


def indexer_logits(
    call: IndexerLogits, target: Target, kernels: IndexerKernels = KERNELS
) -> Program:
    x, (count, columns) = call.inputs, call.out.shape
    if not call.out.numel():
        return Program(())
    owners, launches = _owners(x, count, 0)
    ranges = ranges_of(x, call.keys, 0, count, owners)
    logits = LogitsOutput(rows(call.out), columns, tl.constexpr(call.is_packed))
    if call.fill and x.blocks is None:
        launches.append(_fill_launch(ranges.only(DECODE | PREFILL | FAULTY), logits))
    if x.blocks is not None:
        launches.append(indexer_blocks.logits_launch(x, ranges, logits, target))
    elif ranges.columns:
        launches += _logits_launches(x, ranges, logits, target, kernels)
        if owners or (x.block_table is not None and x.tokens >= MIN_Q_TILE_ROWS.value):
            arguments = logits_inputs(x, target), ranges.only(PREFILL | FAULTY), logits
            launches.append(Launch(check_pages_kernel, count, arguments, {"num_warps": 4}))
    names = ", ".join(launch.kernel.__name__ for launch in launches)
    return Program(tuple(launches), owner_bytes(x, count), lambda: names)


def top_blocks(x: TopK, target: Target, kernels: IndexerKernels = KERNELS) -> Program:
    count, columns = x.logits.shape
    if not count:
        return Program(())
    blocks = cdiv(columns, x.block_size)
    ranges, width = ranges_of(x, columns, 0, count, None), cdiv(blocks, 4) * 4
    scores, used = _scratch_view(torch.float32, width), 4 * width * count
    levels, launches = top_k_levels(blocks, x.selected, kernels.max_chunk, target), []
    if columns:
        launches.append(indexer_blocks.scores_launch(rows(x.logits), ranges, scores, x.block_size))
    ranges = ranges._replace(block_size=tl.constexpr(specialized(x.block_size)))
    launches += _top_k_launches(
        _columns_of(scores), True, ranges, levels, (None, rows(x.out)), False, used, target, kernels
    )
    tiles = f"chunks of {levels.chunk} blocks, {len(levels.widths)} levels"
    return Program(tuple(launches), used + count * levels.row_bytes, lambda: tiles)


def top_k(x: TopK, target: Target, kernels: IndexerKernels = KERNELS) -> Program:
    count, columns = x.logits.shape
    if not count:
        return Program(())
    levels = top_k_levels(columns, x.selected, kernels.max_chunk, target)
    table = _slot_table(x, count, MAX_SLOTS // maximum(x.page_size, 1))
    owners, launches = _owners(x, count, used := count * levels.row_bytes)
    launches += _top_k_launches(
        _columns_of(rows(x.logits)), columns % 4 == 0, ranges_of(x, columns, 0, count, owners),
        levels, (table, rows(x.out)), x.positions, 0, target, kernels,
    )  # fmt: skip
    tiles = f"chunks of {levels.chunk} columns, {len(levels.widths)} levels"
    return Program(tuple(launches), used + owner_bytes(x, count), lambda: tiles)


def select_keys(call: SelectKeys, target: Target, kernels: IndexerKernels = KERNELS) -> Program:
    """Launch the logits and the top-k in passes, each over as many rows as the scratch holds."""
    x, total, row_bytes = call.inputs, call.out.shape[0], call.row_bytes(target)
    if not total:
        return Program(())
    rows_per_pass = minimum((call.max_scratch_bytes - owner_bytes(x, total)) // row_bytes, total)
    rows_per_pass -= where(
        (rows_per_pass >= BLOCK_M.value) & (rows_per_pass < total), rows_per_pass % BLOCK_M.value, 0
    )
    view = _scratch_view(torch.float32, call.padded_keys)
    levels = top_k_levels(x.columns, call.selected, kernels.max_chunk, target)
    logits = LogitsOutput(view, x.columns, tl.constexpr(False))
    source, table = _columns_of(view), _slot_table(x, total, x.k.shape[0])
    used, positions = call.logits_bytes * rows_per_pass, call.positions
    if (
        x.blocks is not None
    ):  # Its keys follow the logits, and are already as the caller wants them.
        offsets = Int64(0, 4), Int64(call.padded_keys * rows_per_pass, 4)
        source = Candidates(view, _scratch_view(torch.int32, call.padded_keys), offsets)
        table, positions = None, False
    owners, launches = _owners(x, total, rows_per_pass * row_bytes)
    first = 0
    while first < total:
        ranges = ranges_of(x, x.keys, first, minimum(rows_per_pass, total - first), owners)
        if x.blocks is not None:
            keys = source.columns.ptr, source.offsets[1]
            if x.columns:
                launches.append(
                    indexer_blocks.logits_launch(x, ranges, logits, target, keys, call.positions)
                )
            ranges = RowRanges(None, None, x.columns, ranges.first, ranges.rows)
        elif x.keys:
            launches += _logits_launches(x, ranges, logits, target, kernels)
        launches += _top_k_launches(
            source, True, ranges, levels, (table, rows(call.out)), positions, used, target, kernels
        )
        first += rows_per_pass
    scratch = rows_per_pass * row_bytes + owner_bytes(x, total)
    return Program(tuple(launches), scratch, lambda: f"{rows_per_pass} rows at a time")
