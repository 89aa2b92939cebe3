"""The merge kernel of split-KV attention, which FlashAttention calls combine.

It weights the partial results in scratch (see results.py) by their LSEs. It is a launch of its own,
so no CTA ever waits for another and scratch needs no initial value. It finds the partial results by
running the scheduler again, unless the attention kernel has done that for it.

PDL
    On sm_90 and later the merge may start while attention runs. It reads the lengths and finds its
    work meanwhile, and waits only just before its first load from scratch. A kernel with
    `small_work` leaves it no room for that, and its work takes the longest to find. So there each
    attention CTA calls `leave_merge_work`, which saves about 1.5 us on an H200.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.fault_flags import read_fault_flags, report_faults
from foveal.backends.common.faults import is_within
from foveal.backends.common.paged_kv import Requests, divide, entry, head_rows
from foveal.backends.common.prefixes import shared_keys
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait
from foveal.backends.common.results import (
    Results,
    acc_scratch_base,
    merged_scale,
    partial_lse,
    partial_out,
    store_merged,
)
from foveal.backends.common.scheduler import (
    MAX_CHUNKS,
    MAX_CTAS,
    Partition,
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
from foveal.backends.common.scores import QTile, kv_head_of, live_rows, row_coords
from foveal.backends.common.shared_merge import merge_shared
from foveal.backends.common.softmax import merge_weights
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import maximum, minimum
from foveal.runtime.target import Target

WORK_WORDS = tl.constexpr(11)  # the scalars of a _MergeWork
WARPS = tl.constexpr(4)  # of a merge CTA
_VALUES = tl.constexpr(8192)  # what a merge CTA loads at once, which is about its share of scratch
_MAX_BITS = tl.constexpr(MAX_CTAS.value.bit_length() - 1)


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
    if partition.queries.pass_over == "own keys":  # shared_merge.py takes those
        has_no_merge |= shared_keys(partition.queries.prefixes, cursor.request) > 0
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
        scale = merged_scale(results, work.q_tile.request, kv_head)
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
        store_merged(
            results, token, head, column, row < rows, part == 0, acc_o, row_max, row_sum, scale
        )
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
def _merge_range(
    partition: Partition,
    results: Results,
    scans: tl.tuple,
    AXES: tl.constexpr,
    flags: _FaultFlags,
    USE_PDL: tl.constexpr,
) -> _FaultFlags:
    """Do this CTA's part for one attention CTA's work range, in the default mode."""
    if partition.small_work is not None:
        if USE_PDL:
            pdl_wait()
        flags = _FaultFlags(scans[0], read_fault_flags(partition, scans[0]), tl.program_id(0) >= 0)
        work = _load_work(partition, results)
    else:
        work = _find_work(partition, results, scans)
    return _merge_by_count(partition, results, work, AXES, flags, USE_PDL)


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
    if partition.queries.pass_over == "own keys":  # this grid may have further CTAs
        ROWS: tl.constexpr = results.block_m // partition.queries.packed_heads
        if tl.program_id(0) < partition.ctas * _merge_ctas_per_cta(ROWS, results.width):
            flags = _merge_range(partition, results, scans, AXES, flags, USE_PDL)
        merge_shared(partition, results, partition.queries.prefixes, AXES, USE_PDL)
    elif partition.request_slots is None:
        flags = _merge_range(partition, results, scans, AXES, flags, USE_PDL)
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
        count = ctas * _merge_ctas_per_cta(
            results.block_m.value // partition.queries.packed_heads.value, results.width.value
        )
        prefixes = partition.queries.prefixes
        return count if prefixes is None else maximum(prefixes.merge_ctas, count)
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
