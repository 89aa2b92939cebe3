"""Where a segment's result goes: into the output, or into scratch as a partial result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.codec import encode_fp8, half_unit
from foveal.backends.common.faults import Written, is_within, poison_requests, poison_rows, report
from foveal.backends.common.paged_kv import (
    ALARM,
    Requests,
    divide,
    entry,
    has_bad_page,
    head_rows,
    head_scale,
)
from foveal.backends.common.ptx import release_next_kernel, wait_for_previous_kernel
from foveal.backends.common.scheduler import (
    MAX_CHUNKS,
    MAX_PROGRAMS,
    Cursor,
    Partition,
    Segment,
    chunk_slot,
    chunks_of,
    find_run,
    partial_slot,
    portable_scans,
    request_at,
    turn_at,
)
from foveal.backends.common.scores import (
    Block,
    Queries,
    first_key,
    kv_head_of,
    live_rows,
    place,
    visible_start,
)
from foveal.backends.common.softmax import (
    LN_2,
    LOG2_E,
    merge_two,
    merge_weights,
    natural_lse,
    reciprocal,
)
from foveal.runtime.arguments import ERROR_WORD
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import maximum, minimum
from foveal.runtime.target import Target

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


# How a split-KV call finds bad contents of its index tensors, at little cost if there are none.
#
# The attention kernel takes a request with bad lengths as empty, and a bad page as zeros. The CTA
# that meets either sets its alarm, a byte at the start of scratch. Every CTA of the merge reads all
# alarms. If one is set, the last of them to finish goes through the batch, reports each fault, and
# overwrites the rows of those requests with NaN.


_TOO_LONG = tl.constexpr(2)  # an alarm for the whole batch
_EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _finished(partition: Partition) -> tl.tensor:
    """A pointer to the count of the merge's CTAs that have seen an alarm and are done."""
    return (partition.requests.alarms + (partition.programs + 3) // 4 * 4).to(
        tl.pointer_type(tl.int32)
    )


@triton.jit
def arm(partition: Partition, is_too_long: tl.tensor, few: tl.tensor) -> None:
    """Each attention CTA gives its alarm a first value, since scratch has none.

    The last also clears the bytes after the alarms, as many as the range `few` has.
    """
    if partition.requests.alarms is not None:
        is_own = (few == 0) | (tl.program_id(0) == partition.programs - 1)
        first = tl.where(is_too_long & (few == 0), _TOO_LONG, 0)
        tl.store(partition.requests.alarms + tl.program_id(0) + few, first, is_own)
    tl.debug_barrier()  # also that of `wait_and_publish`


@triton.jit
def start_run(partition: Partition) -> Cursor:
    """That of a portable attention kernel."""
    run = find_run(partition, portable_scans(), tl.program_id(0))
    arm(partition, run.is_too_long, portable_scans()[0])
    return run.cursor


@triton.jit
def watch_segment(partition: Partition, segment: Segment, some: tl.tensor) -> None:
    """Set the alarm if the segment had a bad page. For kernels that do not `watch_pages`."""
    if partition.requests.alarms is not None and partition.requests.table is not None:
        first = tl.maximum(segment.first * partition.tile, segment.low)
        stop = tl.minimum(segment.stop * partition.tile, segment.keys)
        is_bad = has_bad_page(partition.requests, segment.start, first, stop, some)
        tl.store(partition.requests.alarms + tl.program_id(0) + some * 0, ALARM, is_bad)


@triton.jit
def read_alarms(partition: Partition, few: tl.tensor) -> tl.tensor:
    """Words shaped like the range `few` that hold them all. The attention kernel must be done."""
    WORDS: tl.constexpr = (partition.programs + 3) // 4
    words, found = partition.requests.alarms.to(tl.pointer_type(tl.int32)), few * 0
    for first in tl.static_range(0, WORDS, few.shape[0]):
        found |= tl.load(words + first + few, first + few < WORDS, 0)
    return found


@triton.jit
def _fault_of(partition: Partition, nth: tl.tensor, some: tl.tensor) -> tl.tensor:
    request = request_at(partition, nth)
    fault = request.fault
    if partition.requests.table is not None:
        low = first_key(partition.requests, partition.queries, nth)
        low = visible_start(partition.queries, request.keys, request.tokens, nth * 0, low)
        is_bad = has_bad_page(partition.requests, request.start, low, request.keys, some)
        PAGES: tl.constexpr = (
            faults.BLOCK_TABLE if partition.requests.kv_indptr is None else faults.KV_INDICES
        )
        fault = tl.where((fault == 0) & (tl.max(is_bad.to(tl.int32), 0) > 0), PAGES, fault)
    return fault


@triton.jit
def audit(partition: Partition, results: Results, alarms: tl.tensor, some: tl.tensor) -> None:
    """The end of each CTA of the merge. `alarms` are from `read_alarms`, and `some` is a range."""
    if tl.max((alarms != 0).to(tl.int32), 0) > 0:
        tl.debug_barrier()  # the count releases all threads' stores
        if tl.atomic_add(_finished(partition), 1, sem="acq_rel") == tl.num_programs(0) - 1:
            NAN: tl.constexpr = 0x80 if results.out_fp8 == "e4m3fnuz" else 0x7F
            out = Written(results.out, results.heads, results.columns, 0, NAN)
            written = (out,)
            if results.lse is not None:
                written = out, Written(results.lse, results.heads, 1, 0, 0)  # type: ignore[assignment]
            zero = tl.program_id(0) * 0
            if tl.max(alarms & (_TOO_LONG * _EACH_BYTE), 0) > 0:
                report(results.errors, zero + faults.BATCH, zero)
                poison_rows(written, zero, results.tokens, some)
            else:
                poison_requests(
                    partition.requests.q_indptr, partition.requests.size, zero + results.tokens,
                    _fault_of, partition, written, results.errors, some,
                )  # fmt: skip


# The kernel that merges the partial results of split blocks.
#
# It is a launch of its own, so no block ever waits for another and the scratch needs no initial
# value. On sm_90 and later it may start early, and find its work while the attention kernel runs.


WARPS = tl.constexpr(4)
_VALUES = tl.constexpr(8192)  # what a program loads at once: about its share of all the scratch
_MAX_BITS = tl.constexpr(MAX_PROGRAMS.value.bit_length() - 1)


class _Work(NamedTuple):
    """A program's part in the merge of one block of rows."""

    block: Block
    slot: tl.tensor  # partial result n is in slot + n * step,
    step: tl.tensor
    skew: tl.tensor  # and the first so many further on
    count: tl.tensor  # of partial results
    rank: tl.tensor  # among the `crew` of programs that merge this block
    crew: tl.tensor


class _Alarms(NamedTuple):
    """They are read beside the partial results, since a load at the CTA's end would delay that."""

    few: tl.tensor  # a range, for `read_alarms`
    words: tl.tensor
    are_read: tl.tensor


@triton.jit
def _merge(
    partition: Partition,
    results: Results,
    work: _Work,
    axes: tl.tuple,
    alarms: _Alarms,
    EARLY: tl.constexpr,
) -> _Alarms:
    """`axes` are the ranges of a [piece, split, column] tile. A piece is part of one row."""
    PIECES: tl.constexpr = axes[0].shape[0]
    COLUMNS: tl.constexpr = axes[2].shape[2]
    PER_ROW: tl.constexpr = results.width // COLUMNS
    split = axes[1]
    slot = tl.where(split == 0, work.skew, split * work.step)
    sums, means = partial_lse(results, work.slot), partial_out(results, work.slot)
    rows = tl.minimum(live_rows(partition.queries, work.block), results.block)
    for first in range(work.rank * PIECES, rows * PER_ROW, work.crew * PIECES):
        piece = (first + axes[0]).to(tl.uint32)
        row, part = (piece // PER_ROW).to(tl.int32), (piece % PER_ROW).to(tl.int32)
        token, head, _ = place(partition.queries, work.block, row)
        token, column = work.block.token + token, part * COLUMNS + axes[2]
        # Rows that were never written would have to come from memory.
        at, live = slot * results.block + tl.minimum(row, rows - 1), split < work.count
        kv_head = kv_head_of(partition.queries, work.block, row)
        scale = value_scale(results, work.block.request, kv_head)
        scale *= PARTIAL_UNIT if results.is_fp8 else 1.0
        if EARLY:
            wait_for_previous_kernel()
        lse = tl.load(sums + 2 * at, live, -float("inf"))
        pointers = means + (at * results.width + column)
        values = tl.load(pointers, live, 0.0, eviction_policy="evict_first")
        if not results.is_fp8:
            unit = tl.load(sums + (2 * at + 1), live, 0.0)
        if partition.requests.alarms is not None:
            alarms = _Alarms(alarms.few, read_alarms(partition, alarms.few), rows > 0)
        weight, peak, mass = merge_weights(lse, 1)
        if not results.is_fp8:
            weight *= unit
        total = tl.sum(values.to(tl.float32) * weight, 1, keep_dims=True)
        share, log2_sum = add_sinks(results, head, row < rows, peak + tl.log2(mass))
        merged = total * (reciprocal(mass) * (scale * share))
        store_final(results, head_rows(results.out, token, head), column, merged, row < rows)
        if results.lse is not None:
            lse_ptr, is_first = head_rows(results.lse, token, head), (part == 0) & (row < rows)
            tl.store(lse_ptr, natural_lse(log2_sum, results.empty_lse), is_first)
    return alarms


@triton.jit
def _merge_by_count(
    partition: Partition,
    results: Results,
    work: _Work,
    AXES: tl.constexpr,
    alarms: _Alarms,
    EARLY: tl.constexpr,
) -> _Alarms:
    """The count alone decides the tile, and so the order of the additions."""
    MOST: tl.constexpr = partition.programs if partition.request_slots is None else MAX_CHUNKS
    for bits in tl.static_range(_MAX_BITS):
        if 1 << bits < MOST:
            if (work.count > 1 << bits) & (work.count <= 2 << bits):
                axes = _tile(AXES, 2 << bits, results)
                alarms = _merge(partition, results, work, axes, alarms, EARLY)
    return alarms


@triton.jit
def _tile(AXES: tl.constexpr, SPLITS: tl.constexpr, results: Results) -> tuple:
    """At least one piece a warp, while that leaves a piece 16 bytes."""
    COLUMNS: tl.constexpr = max(min(_VALUES // (WARPS * SPLITS), results.width), 8)
    PIECES: tl.constexpr = min(_VALUES // SPLITS, results.block * results.width) // COLUMNS
    return AXES(PIECES, SPLITS, COLUMNS)


@triton.constexpr_function
def _helpers(block: int, width: int) -> int:
    """A large block is shared among so many programs for each of the attention kernel's."""
    return max(block * width // _VALUES.value, 1)


@triton.jit
def _clear_padding(requests: Requests, results: Results, scan: tl.tensor) -> None:
    """Tokens that belong to no request see no key. Beside a bad offset, the audit takes them."""
    zero, live = tl.program_id(0) * 0, requests.size > 0
    begin = entry(requests.q_indptr, zero, live)
    end = entry(requests.q_indptr, zero + requests.size, live)
    begin = tl.where(is_within(begin, results.tokens), begin, 0)
    owned = tl.maximum(tl.where(is_within(end, results.tokens), end, results.tokens) - begin, 0)
    for item in range(
        tl.program_id(0), (results.tokens - owned) * results.heads, tl.num_programs(0)
    ):
        nth, head = (zero + item) // results.heads, (zero + item) % results.heads
        token = tl.where(nth < begin, nth, nth + owned)
        for first in tl.static_range(0, results.columns, scan.shape[0]):
            pointers = head_rows(results.out, token, head) + first + scan
            tl.store(pointers, 0, first + scan < results.columns)
        if results.lse is not None:
            tl.store(head_rows(results.lse, token, head), results.empty_lse)


@triton.jit
def _share_of_run(partition: Partition, results: Results, scans: tl.tuple) -> _Work:
    """A split turn is merged by the programs whose runs start within it, each in its own lane."""
    HELPERS: tl.constexpr = _helpers(results.block // partition.queries.bundle, results.width)
    program, lanes = tl.program_id(0) // HELPERS, partition.lanes.value
    cursor, share, is_late, _, _ = find_run(partition, scans, program)
    team, lane = divide(program, partition.lanes)
    request, share = request_at(partition, cursor.request), tl.maximum(share, 1)
    turn = turn_at(partition, cursor, request, program)
    begin = team * share - turn.at
    first, last = begin // share, (begin + turn.length - 1) // share
    leader = first + (first * share < begin).to(tl.int32)
    zero = program * 0
    return _Work(
        turn.block,
        partial_slot(first * lanes + lane, zero),
        partial_slot(zero + lanes, zero),
        partial_slot(zero, zero + 1),
        tl.where((cursor.left > 0) & ~is_late, last + 1 - first, 0),
        (team - leader) * HELPERS + tl.program_id(0) % HELPERS,
        (last + 1 - leader) * HELPERS,
    )


@triton.jit
def merge_partials(
    partition: Partition,
    results: Results,
    scans: tl.tuple,
    AXES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`scans` are for `find_run`, and `AXES(pieces, splits, columns)` makes the ranges of `_merge`.

    If EARLY, the attention kernel has waited for its own predecessor and published before it
    released this one, so everything but the scratch can be used at once.
    """
    if EARLY:
        release_next_kernel()
    if partition.requests.q_indptr is not None:
        _clear_padding(partition.requests, results, scans[1])
    alarms = _Alarms(scans[0], scans[0] * 0, tl.program_id(0) < 0)
    if partition.request_slots is None:
        work = _share_of_run(partition, results, scans)
        alarms = _merge_by_count(partition, results, work, AXES, alarms, EARLY)
    else:  # each request has a crew of its own
        crew = tl.num_programs(0) // tl.maximum(partition.requests.size, 1)
        nth, rank = tl.program_id(0) // crew, tl.program_id(0) % crew
        request = request_at(partition, nth)
        chunks = chunks_of(partition, request)[1]
        blocks = request.blocks * partition.queries.kv_heads.value
        for each in range(tl.where(chunks > 1, blocks, 0)):
            index, kv_head = divide(tl.cast(each, tl.int32), partition.queries.kv_heads)
            block = Block(
                nth, request.token, request.tokens, kv_head, index * partition.queries.block
            )
            slot = chunk_slot(partition, block, chunks)
            work = _Work(block, slot, nth * 0 + 1, nth * 0, chunks, rank, crew)
            alarms = _merge_by_count(partition, results, work, AXES, alarms, EARLY)
    if EARLY:
        wait_for_previous_kernel()  # whoever waits for this kernel must have waited for that one
    if partition.requests.alarms is not None:
        words = alarms.words
        if not alarms.are_read:
            words = read_alarms(partition, scans[0])
        audit(partition, results, words, scans[1])


@triton.jit
def _axes(PIECES: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    piece, split, column = tl.arange(0, PIECES), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    return piece[:, None, None], split[None, :, None], column[None, None, :]


@triton.jit
def merge_partials_kernel(partition: Partition, results: Results, EARLY: tl.constexpr) -> None:
    merge_partials(partition, results, portable_scans(), _axes, EARLY)


def early_start(target: Target) -> dict[str, Any]:
    """The option that lets a kernel start before its predecessor ends, if the target has one."""
    return {"launch_pdl": True} if target.capability >= 90 else {}


def merge_programs(partition: Partition, results: Results) -> int:
    programs, requests = partition.programs.value, maximum(partition.requests.size, 1)
    if partition.request_slots is None:
        return programs * _helpers(
            results.block.value // partition.queries.bundle.value, results.width.value
        )
    # As many as the device holds at once, but no more than there is work for.
    return requests * maximum(minimum(8 * programs // requests, partition.request_slots), 1)


def merge_launch(partition: Partition, results: Results, target: Target) -> Launch:
    """The launch that follows a portable attention kernel."""
    early = early_start(target)
    arguments = partition, results, tl.constexpr(bool(early))
    options = {"num_warps": WARPS.value, **early}
    return Launch(merge_partials_kernel, merge_programs(partition, results), arguments, options)
