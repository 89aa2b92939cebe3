"""The kernel that merges the partial results of split blocks.

It is a launch of its own, so no block ever waits for another and the scratch needs no initial
value. On sm_90 and later it may start early, and find its work while the attention kernel runs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._runtime.launch import Launch
from foveal._runtime.target import Target
from foveal._tile.faults import is_within
from foveal._tile.locate import Requests, divide, entry, head_rows
from foveal._tile.ptx import release_next_kernel, wait_for_previous_kernel
from foveal._tile.queries import Block, kv_head_of, live_rows, place
from foveal._tile.softmax import merge_weights, natural_lse, reciprocal
from foveal.split.audit import audit, read_alarms
from foveal.split.partials import (
    PARTIAL_UNIT,
    Results,
    add_sinks,
    partial_lse,
    partial_out,
    store_final,
    value_scale,
)
from foveal.split.partition import (
    MAX_CHUNKS,
    MAX_PROGRAMS,
    Partition,
    chunk_slot,
    chunks_of,
    request_at,
    turn_at,
)
from foveal.split.runs import find_run, partial_slot, portable_scans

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
    programs, requests = partition.programs.value, max(partition.requests.size, 1)
    if partition.request_slots is None:
        return programs * _helpers(
            results.block.value // partition.queries.bundle.value, results.width.value
        )
    # As many as the device holds at once, but no more than there is work for.
    return requests * max(min(8 * programs // requests, partition.request_slots), 1)


def merge_launch(partition: Partition, results: Results, target: Target) -> Launch:
    """The launch that follows a portable attention kernel."""
    early = early_start(target)
    arguments = partition, results, tl.constexpr(bool(early))
    options = {"num_warps": WARPS.value, **early}
    return Launch(merge_partials_kernel, merge_programs(partition, results), arguments, options)
