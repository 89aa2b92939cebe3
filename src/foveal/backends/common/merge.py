"""The results of split-KV attention: the epilogue, the merge kernel, and fault reporting.

A segment that covers a whole work tile stores its result in the output. Any other stores a partial
result in a slot of scratch: its normalised output in float16, and its LSE in float32. The merge
kernel, which FlashAttention calls combine, weights those by their LSEs. It is a launch of its own,
so no CTA ever waits for another and scratch needs no initial value. It finds the partial results by
running the scheduler again, unless the attention kernel has done that for it.

PDL
    On sm_90 and later the merge may start while attention runs. It reads the lengths and finds its
    work meanwhile, and waits only just before its first load from scratch. A kernel with
    `small_work` leaves it no room for that, and its work takes the longest to find. So there each
    attention CTA calls `leave_merge_work`, which saves about 1.5 us on an H200.

Fault flags
    The attention kernel treats a request with bad lengths as empty, and a bad page as zeros. A CTA
    that meets either sets its fault flag, a byte at the start of scratch. Every CTA of the merge
    reads all flags, which is all that a sound call pays. If one is set, the last CTA to finish goes
    through the batch, reports each fault, and overwrites the rows of those requests with NaN.

Scratch holds, in this order:

    uint8    [HEADER_BYTES]           the fault flags, and a counter of finished merge CTAs
    float16  [slots, block_m, width]  partial outputs
    float32  [slots, block_m, 2]      each row's LSE in log2 units, and its descale
    float32  [n, block_m, width]      flushed accumulators, for the kernels that need them
    int32    [ctas, WORK_WORDS]       from `leave_merge_work`; n is then the number of CTAs
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.codec import encode_fp8, fp16_descale
from foveal.backends.common.faults import Written, is_within, poison_requests, poison_rows, report
from foveal.backends.common.paged_kv import (
    FAULT_FLAG,
    Requests,
    divide,
    entry,
    has_bad_page,
    head_rows,
    head_scale,
)
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait
from foveal.backends.common.scheduler import (
    MAX_CHUNKS,
    MAX_CTAS,
    Cursor,
    Partition,
    Segment,
    WorkRange,
    chunk_slot,
    chunks_of,
    find_work_range,
    is_whole,
    partial_slot,
    portable_scans,
    request_at,
    work_tile_at,
)
from foveal.backends.common.scores import (
    QTile,
    Queries,
    first_key,
    kv_head_of,
    live_rows,
    row_coords,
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

# With FP8 values, a partial output is a weighted mean of codes, which are at most 448. This fixed
# descale keeps it clear of float16's subnormals. Other values have no such bound, so each of their
# rows stores a descale of its own.
PARTIAL_DESCALE = tl.constexpr(2.0**-7)
HEADER_BYTES = tl.constexpr(1024)
WORK_WORDS = tl.constexpr(11)  # the scalars of a _MergeWork
WARPS = tl.constexpr(4)  # of a merge CTA
_VALUES = tl.constexpr(8192)  # what a merge CTA loads at once, which is about its share of scratch
_MAX_BITS = tl.constexpr(MAX_CTAS.value.bit_length() - 1)
_TOO_LONG = tl.constexpr(2)  # the value of a fault flag when the whole batch is refused
_EACH_BYTE = tl.constexpr(0x01010101)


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


class _MergeWork(NamedTuple):
    """One CTA's part in the merge of one Q tile."""

    q_tile: QTile
    # Partial result n is in slot + n * step, except that the first is in slot + skew.
    slot: tl.tensor
    step: tl.tensor
    skew: tl.tensor
    count: tl.tensor  # the number of partial results
    rank: tl.tensor  # this CTA's index among the `merge_ctas`
    merge_ctas: tl.tensor  # the number of CTAs that share this Q tile


class _FaultFlags(NamedTuple):
    """The fault flags, loaded along with the partial results: a later load would delay the exit."""

    iota: tl.tensor  # for `read_fault_flags`
    words: tl.tensor
    are_read: tl.tensor


# The layout of scratch.


def scratch_bytes(results: Results, acc_scratch: int = 0) -> int:
    """Return the size of scratch, with room for `acc_scratch` float32 accumulators of a Q tile."""
    width = results.width.value
    used = results.block_m.value * (results.slots * (2 * width + 8) + acc_scratch * 4 * width)
    return HEADER_BYTES.value + used


@triton.jit
def partial_out(results: Results, slot: tl.tensor) -> tl.tensor:
    """Return a pointer to a slot's [row, column] partial output."""
    first = results.scratch + HEADER_BYTES // 2
    return first + slot.to(tl.int64) * (results.block_m * results.width)


@triton.jit
def partial_lse(results: Results, slot: tl.tensor) -> tl.tensor:
    """Return a pointer to a slot's [row, 2] LSEs and descales."""
    first = partial_out(results, results.slots).to(tl.pointer_type(tl.float32))
    return first + slot * (2 * results.block_m)


@triton.jit
def acc_scratch_base(results: Results) -> tl.tensor:
    """Return a pointer to the flushed accumulators."""
    return partial_lse(results, results.slots)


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


# Fault flags: the attention kernel sets them, and the merge kernel acts on them.


@triton.jit
def init_fault_flag(partition: Partition, is_too_long: tl.tensor, iota: tl.tensor) -> None:
    """Give this attention CTA's fault flag its first value, since scratch is uninitialised.

    The last CTA also clears the bytes after the flags, as far as `iota` reaches. They hold the
    merge's counter.
    """
    if partition.requests.fault_flags is not None:
        is_own = (iota == 0) | (tl.program_id(0) == partition.ctas - 1)
        first = tl.where(is_too_long & (iota == 0), _TOO_LONG, 0)
        tl.store(partition.requests.fault_flags + tl.program_id(0) + iota, first, is_own)
    tl.debug_barrier()  # also the barrier that `pdl_wait_and_fence` needs


@triton.jit
def start_work_range(partition: Partition) -> Cursor:
    """Begin a portable attention kernel: initialise its fault flag, and return its first cursor."""
    work_range = find_work_range(partition, portable_scans(), tl.program_id(0))
    init_fault_flag(partition, work_range.is_too_long, portable_scans()[0])
    return work_range.cursor


@triton.jit
def flag_segment_pages(partition: Partition, segment: Segment, iota: tl.tensor) -> None:
    """Set the fault flag if a segment has a bad page, for kernels without `flag_bad_pages`."""
    if partition.requests.fault_flags is not None and partition.requests.table is not None:
        first = tl.maximum(segment.first * partition.block_n, segment.low)
        stop = tl.minimum(segment.stop * partition.block_n, segment.keys)
        is_bad = has_bad_page(partition.requests, segment.start, first, stop, iota)
        tl.store(partition.requests.fault_flags + tl.program_id(0) + iota * 0, FAULT_FLAG, is_bad)


@triton.jit
def read_fault_flags(partition: Partition, iota: tl.tensor) -> tl.tensor:
    """Return all fault flags, ORed into int32 words shaped like `iota`. Attention must be done."""
    WORDS: tl.constexpr = (partition.ctas + 3) // 4
    words, found = partition.requests.fault_flags.to(tl.pointer_type(tl.int32)), iota * 0
    for first in tl.static_range(0, WORDS, iota.shape[0]):
        found |= tl.load(words + first + iota, first + iota < WORDS, 0)
    return found


@triton.jit
def _finished(partition: Partition) -> tl.tensor:
    """Return a pointer to the count of merge CTAs that have seen a fault flag and finished."""
    after_flags = partition.requests.fault_flags + (partition.ctas + 3) // 4 * 4
    return after_flags.to(tl.pointer_type(tl.int32))


@triton.jit
def _fault_of(partition: Partition, nth: tl.tensor, iota: tl.tensor) -> tl.tensor:
    """Return a request's Fault, or 0. This also checks every page that its tokens see."""
    request = request_at(partition, nth)
    fault = request.fault
    if partition.requests.table is not None:
        low = first_key(partition.requests, partition.queries, nth)
        low = visible_start(partition.queries, request.keys, request.tokens, nth * 0, low)
        is_bad = has_bad_page(partition.requests, request.start, low, request.keys, iota)
        PAGES: tl.constexpr = (
            faults.BLOCK_TABLE if partition.requests.kv_indptr is None else faults.KV_INDICES
        )
        fault = tl.where((fault == 0) & (tl.max(is_bad.to(tl.int32), 0) > 0), PAGES, fault)
    return fault


@triton.jit
def report_faults(
    partition: Partition, results: Results, flags: tl.tensor, iota: tl.tensor
) -> None:
    """End a merge CTA. If a flag is set, the last CTA reports the faults and writes the NaN rows.

    `flags` come from `read_fault_flags`.
    """
    if tl.max((flags != 0).to(tl.int32), 0) > 0:
        tl.debug_barrier()  # so that the atomic releases the stores of all threads
        if tl.atomic_add(_finished(partition), 1, sem="acq_rel") == tl.num_programs(0) - 1:
            NAN: tl.constexpr = 0x80 if results.out_fp8 == "e4m3fnuz" else 0x7F
            out = Written(results.out, results.heads, results.columns, 0, NAN)
            written = (out,)
            if results.lse is not None:
                written = out, Written(results.lse, results.heads, 1, 0, 0)  # type: ignore[assignment]
            zero = tl.program_id(0) * 0
            if tl.max(flags & (_TOO_LONG * _EACH_BYTE), 0) > 0:
                report(results.errors, zero + faults.BATCH, zero)
                poison_rows(written, zero, results.tokens, iota)
            else:
                poison_requests(
                    partition.requests.q_indptr, partition.requests.size, zero + results.tokens,
                    _fault_of, partition, written, results.errors, iota,
                )  # fmt: skip


# The merge kernel.


@triton.constexpr_function
def _merge_ctas_per_cta(block_m: int, width: int) -> int:
    """Return the merge CTAs for each attention CTA, which is more than 1 for large Q tiles."""
    return max(block_m * width // _VALUES.value, 1)


@triton.jit
def _find_work(
    partition: Partition, results: Results, scans: tl.tuple, own: WorkRange | None = None
) -> _MergeWork:
    """Return this CTA's part in the merge, in the default mode.

    A merge CTA takes the work range of one attention CTA. If that range starts within a work tile,
    the tile was split. All CTAs of the same rank whose ranges start within it share its merge.
    An attention CTA passes its `own` range, and gets the part of all the merge CTAs that take it.
    """
    ROWS: tl.constexpr = results.block_m // partition.queries.packed_heads
    PER_CTA: tl.constexpr = _merge_ctas_per_cta(ROWS, results.width) if own is None else 1
    cta, ctas_per_group = tl.program_id(0) // PER_CTA, partition.ctas_per_group.value
    cursor, share, has_no_merge, _, _ = (
        find_work_range(partition, scans, cta) if own is None else own
    )
    cta_group, cta_rank = divide(cta, partition.ctas_per_group)
    request, share = request_at(partition, cursor.request), tl.maximum(share, 1)
    work_tile = work_tile_at(partition, cursor, request, cta)
    if partition.small_work is not None:
        has_no_merge |= is_whole(partition, request, work_tile)
    begin = cta_group * share - work_tile.at
    first, last = begin // share, (begin + work_tile.length - 1) // share
    leader = first + (first * share < begin).to(tl.int32)
    zero = cta * 0
    return _MergeWork(
        work_tile.q_tile,
        partial_slot(first * ctas_per_group + cta_rank, zero),
        partial_slot(zero + ctas_per_group, zero),
        partial_slot(zero, zero + 1),
        tl.where((cursor.left > 0) & ~has_no_merge, last + 1 - first, 0),
        (cta_group - leader) * PER_CTA + tl.program_id(0) % PER_CTA,
        (last + 1 - leader) * PER_CTA,
    )


@triton.jit
def _work_words(partition: Partition, results: Results, cta: tl.tensor) -> tl.tensor:
    first = acc_scratch_base(results) + partition.ctas * results.block_m * results.width
    return first.to(tl.pointer_type(tl.int32)) + cta * WORK_WORDS


@triton.jit
def leave_merge_work(partition: Partition, results: Results, own: WorkRange) -> None:
    """Store in scratch what the merge has to do for this attention CTA's work range."""
    q_tile, slot, step, skew, count, rank, merge_ctas = _find_work(partition, results, (), own)
    request, token, tokens, kv_head, row = q_tile
    words = request, token, tokens, kv_head, row, slot, step, skew, count, rank, merge_ctas
    for nth in tl.static_range(WORK_WORDS):
        tl.store(_work_words(partition, results, tl.program_id(0)) + nth, words[nth])


@triton.jit
def _load_work(partition: Partition, results: Results) -> _MergeWork:
    """Return this CTA's part of what `leave_merge_work` has stored. Attention must be done."""
    ROWS: tl.constexpr = results.block_m // partition.queries.packed_heads
    PER_CTA: tl.constexpr = _merge_ctas_per_cta(ROWS, results.width)
    x: tl.tuple = ()
    for nth in tl.static_range(WORK_WORDS):
        x = x + (tl.load(_work_words(partition, results, tl.program_id(0) // PER_CTA) + nth),)
    q_tile, rank = QTile(x[0], x[1], x[2], x[3], x[4]), x[9] * PER_CTA + tl.program_id(0) % PER_CTA
    return _MergeWork(q_tile, x[5], x[6], x[7], x[8], rank, x[10] * PER_CTA)


@triton.jit
def _tile_axes(AXES: tl.constexpr, SPLITS: tl.constexpr, results: Results) -> tuple:
    """Choose the [piece, split, column] tile that merges up to SPLITS results, and return its axes.

    Each warp gets at least one piece, as long as that leaves a piece 16 bytes.
    """
    COLUMNS: tl.constexpr = max(min(_VALUES // (WARPS * SPLITS), results.width), 8)
    PIECES: tl.constexpr = min(_VALUES // SPLITS, results.block_m * results.width) // COLUMNS
    return AXES(PIECES, SPLITS, COLUMNS)


@triton.jit
def _merge(
    partition: Partition,
    results: Results,
    work: _MergeWork,
    axes: tl.tuple,
    flags: _FaultFlags,
    USE_PDL: tl.constexpr,
) -> _FaultFlags:
    """Merge this CTA's pieces of a Q tile into the output. A piece is some columns of one row.

    `axes` are the aranges of a [piece, split, column] tile.
    """
    PIECES: tl.constexpr = axes[0].shape[0]
    COLUMNS: tl.constexpr = axes[2].shape[2]
    PER_ROW: tl.constexpr = results.width // COLUMNS
    split = axes[1]
    slot = tl.where(split == 0, work.skew, split * work.step)
    sums, means = partial_lse(results, work.slot), partial_out(results, work.slot)
    rows = tl.minimum(live_rows(partition.queries, work.q_tile), results.block_m)
    for first in range(work.rank * PIECES, rows * PER_ROW, work.merge_ctas * PIECES):
        piece = (first + axes[0]).to(tl.uint32)
        row, part = (piece // PER_ROW).to(tl.int32), (piece % PER_ROW).to(tl.int32)
        token, head, _ = row_coords(partition.queries, work.q_tile, row)
        token, column = work.q_tile.token + token, part * COLUMNS + axes[2]
        # Padding rows read the last live row, because rows that were never written miss the L2.
        at, live = slot * results.block_m + tl.minimum(row, rows - 1), split < work.count
        kv_head = kv_head_of(partition.queries, work.q_tile, row)
        scale = value_scale(results, work.q_tile.request, kv_head)
        scale *= PARTIAL_DESCALE if results.is_fp8 else 1.0
        if USE_PDL:
            pdl_wait()
        lse = tl.load(sums + 2 * at, live, -float("inf"))
        pointers = means + (at * results.width + column)
        values = tl.load(pointers, live, 0.0, eviction_policy="evict_first")
        if not results.is_fp8:
            descale = tl.load(sums + (2 * at + 1), live, 0.0)
        if partition.requests.fault_flags is not None:
            flags = _FaultFlags(flags.iota, read_fault_flags(partition, flags.iota), rows > 0)
        weight, row_max, row_sum = merge_weights(lse, 1)
        if not results.is_fp8:
            weight *= descale
        acc_o = tl.sum(values.to(tl.float32) * weight, 1, keep_dims=True)
        share, log2_sum = add_sinks(results, head, row < rows, row_max + tl.log2(row_sum))
        merged = acc_o * (reciprocal(row_sum) * (scale * share))
        store_final(results, head_rows(results.out, token, head), column, merged, row < rows)
        if results.lse is not None:
            lse_ptr, is_first = head_rows(results.lse, token, head), (part == 0) & (row < rows)
            tl.store(lse_ptr, natural_lse(log2_sum, results.empty_lse), is_first)
    return flags


@triton.jit
def _merge_by_count(
    partition: Partition,
    results: Results,
    work: _MergeWork,
    AXES: tl.constexpr,
    flags: _FaultFlags,
    USE_PDL: tl.constexpr,
) -> _FaultFlags:
    """Call `_merge` with the smallest tile that holds `work.count` partial results.

    The count alone decides the tile and so the order of the additions, as batch invariance needs.
    """
    MOST: tl.constexpr = partition.ctas if partition.request_slots is None else MAX_CHUNKS
    for bits in tl.static_range(_MAX_BITS):
        if 1 << bits < MOST:
            if (work.count > 1 << bits) & (work.count <= 2 << bits):
                axes = _tile_axes(AXES, 2 << bits, results)
                flags = _merge(partition, results, work, axes, flags, USE_PDL)
    return flags


@triton.jit
def _clear_padding(requests: Requests, results: Results, scan: tl.tensor) -> None:
    """Give the tokens that belong to no request the result of a row that sees no key.

    The rows beside a bad offset are left to `report_faults`.
    """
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
def merge_partials(
    partition: Partition,
    results: Results,
    scans: tl.tuple,
    AXES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Run the merge. This is the body of both the Triton and the Gluon merge kernel.

    The caller makes the aranges: `scans` are for `find_work_range`, and `AXES(pieces, splits,
    columns)` returns those of `_merge`. With USE_PDL, the attention kernel has called
    `pdl_wait_and_fence` before it let this kernel start, so all but scratch can be used at once.
    """
    if USE_PDL:
        pdl_launch_dependents()
    if partition.requests.q_indptr is not None:
        _clear_padding(partition.requests, results, scans[1])
    flags = _FaultFlags(scans[0], scans[0] * 0, tl.program_id(0) < 0)
    if partition.small_work is not None:
        if USE_PDL:
            pdl_wait()
        flags = _FaultFlags(scans[0], read_fault_flags(partition, scans[0]), tl.program_id(0) >= 0)
        work = _load_work(partition, results)
        flags = _merge_by_count(partition, results, work, AXES, flags, USE_PDL)
    elif partition.request_slots is None:
        work = _find_work(partition, results, scans)
        flags = _merge_by_count(partition, results, work, AXES, flags, USE_PDL)
    else:  # in the batch-invariant mode, each request has its own merge CTAs
        merge_ctas = tl.num_programs(0) // tl.maximum(partition.requests.size, 1)
        nth, rank = tl.program_id(0) // merge_ctas, tl.program_id(0) % merge_ctas
        request = request_at(partition, nth)
        chunks = chunks_of(partition, request)[1]
        q_tiles = request.q_tiles * partition.queries.kv_heads.value
        for each in range(tl.where(chunks > 1, q_tiles, 0)):
            index, kv_head = divide(tl.cast(each, tl.int32), partition.queries.kv_heads)
            row = index * partition.queries.block_m
            q_tile = QTile(nth, request.token, request.tokens, kv_head, row)
            slot = chunk_slot(partition, q_tile, chunks)
            work = _MergeWork(q_tile, slot, nth * 0 + 1, nth * 0, chunks, rank, merge_ctas)
            flags = _merge_by_count(partition, results, work, AXES, flags, USE_PDL)
    if USE_PDL:
        pdl_wait()  # so that a wait for the merge implies a wait for the attention kernel
    if partition.requests.fault_flags is not None:
        words = flags.words
        if not flags.are_read:
            words = read_fault_flags(partition, scans[0])
        report_faults(partition, results, words, scans[1])


@triton.jit
def _axes(PIECES: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    piece, split, column = tl.arange(0, PIECES), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    return piece[:, None, None], split[None, :, None], column[None, None, :]


@triton.jit
def merge_partials_kernel(partition: Partition, results: Results, USE_PDL: tl.constexpr) -> None:
    merge_partials(partition, results, portable_scans(), _axes, USE_PDL)


def pdl_options(target: Target) -> dict[str, Any]:
    """Return the launch option that turns PDL on, or no option if the target lacks PDL."""
    return {"launch_pdl": True} if target.capability >= 90 else {}


def num_merge_ctas(partition: Partition, results: Results) -> int:
    """Return the size of the merge kernel's grid."""
    ctas, requests = partition.ctas.value, maximum(partition.requests.size, 1)
    if partition.request_slots is None:
        return ctas * _merge_ctas_per_cta(
            results.block_m.value // partition.queries.packed_heads.value, results.width.value
        )
    # As many as the device holds at once, but no more than there is work for.
    return requests * maximum(minimum(8 * ctas // requests, partition.request_slots), 1)


def merge_launch(partition: Partition, results: Results, target: Target) -> Launch:
    """Return the launch of the merge that follows a portable attention kernel."""
    pdl = pdl_options(target)
    arguments = partition, results, tl.constexpr(bool(pdl))
    # Fusing a product into the first shuffle of a sum gives each lane other last bits. In a sum
    # across warps, Triton 3.9 has all those lanes store to one address, where any of them may win.
    options = {"num_warps": WARPS.value, "enable_fp_fusion": False, **pdl}
    return Launch(merge_partials_kernel, num_merge_ctas(partition, results), arguments, options)
