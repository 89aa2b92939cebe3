"""The kernel that merges the partial results of split requests.

It is a launch of its own, so no block ever waits for another and the scratch needs no initial
value. On sm_90 and later it starts early, and finds its work while the attention kernel runs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._runtime.launch import Launch
from foveal._runtime.target import Target
from foveal._tile.locate import Requests, entry, head_rows, key_span, query_row
from foveal._tile.ptx import release_next_kernel, wait_for_previous_kernel
from foveal._tile.softmax import LN_2, merge_weights, reciprocal
from foveal.split.partials import PARTIAL_UNIT, Results, partial_lse, partial_out
from foveal.split.partition import MAX_PROGRAMS, SCAN, find_run, partial_slot, tile_count

WARPS = tl.constexpr(4)
TILE_VALUES = tl.constexpr(8192)  # what a program loads at once: about its share of all the scratch
_MAX_BITS = tl.constexpr(MAX_PROGRAMS.value.bit_length() - 1)


class _Work(NamedTuple):
    """A program's part in the merge of one request."""

    row: tl.tensor
    first: tl.tensor  # the program that had the request's first tile
    count: tl.tensor  # of partial results
    rank: tl.tensor  # among the `team` of programs that merge this request
    team: tl.tensor


@triton.jit
def _merge(results: Results, work: _Work, axes: tl.tuple, EARLY: tl.constexpr) -> None:
    """`axes` are the ranges of a [piece, split, column] tile. A piece is part of one head."""
    PIECES: tl.constexpr = axes[0].shape[0]
    COLUMNS: tl.constexpr = axes[2].shape[2]
    PER_HEAD: tl.constexpr = results.width // COLUMNS
    split = axes[1]
    live, slot = split < work.count, partial_slot(work.first + split, split == 0)
    scale = tl.load(results.scale) * PARTIAL_UNIT
    for first in range(work.rank * PIECES, results.heads * PER_HEAD, work.team * PIECES):
        piece = (first + axes[0]).to(tl.uint32)
        head, part = (piece // PER_HEAD).to(tl.int32), (piece % PER_HEAD).to(tl.int32)
        column = part * COLUMNS + axes[2]
        if EARLY:
            wait_for_previous_kernel()
        lse = tl.load(partial_lse(results, slot, head), live, -float("inf"))
        values = tl.load(partial_out(results, slot, head) + column, live, 0.0)
        weight, peak, mass = merge_weights(lse, 1)
        total = tl.sum(values.to(tl.float32) * weight, 1, keep_dims=True)
        merged = (total * (reciprocal(mass) * scale)).to(results.out.ptr.dtype.element_ty)
        tl.store(head_rows(results.out, work.row, head) + column, merged)
        if results.lse is not None:
            lse_ptr = head_rows(results.lse, work.row, head)
            tl.store(lse_ptr, (peak + tl.log2(mass)) * LN_2, part == 0)


@triton.jit
def _clear_padding(requests: Requests, results: Results, lane: tl.tensor) -> None:
    """Rows that belong to no request see no key."""
    zero = tl.program_id(0) * 0
    begin = entry(requests.q_indptr, zero, True)
    owned = entry(requests.q_indptr, zero + requests.size, True) - begin
    for item in range(tl.program_id(0), (results.tokens - owned) * results.heads, results.programs):
        nth, head = (zero + item) // results.heads, (zero + item) % results.heads
        row = tl.where(nth < begin, nth, nth + owned)
        for column in tl.static_range(0, results.width, lane.shape[0]):
            tl.store(head_rows(results.out, row, head) + column + lane, 0.0)
        if results.lse is not None:
            tl.store(head_rows(results.lse, row, head), -float("inf"))


@triton.jit
def merge_partials(
    requests: Requests,
    results: Results,
    lane: tl.tensor,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A split request is merged by the programs whose runs start within it.

    `AXES(pieces, splits, columns)` makes the ranges that `_merge` takes. If EARLY, the attention
    kernel has waited for its own predecessor before it released this one, so everything but the
    scratch can be used at once.
    """
    if EARLY:
        release_next_kernel()
    program = tl.program_id(0)
    cursor, share = find_run(requests, lane, program, results.programs, TILE)
    if requests.q_indptr is not None:
        _clear_padding(requests, results, lane)
    if cursor.left > 0:
        _, length = key_span(requests, cursor.request)
        begin = program * share - cursor.tile
        first, last = begin // share, (begin + tile_count(length, TILE) - 1) // share
        leader = first + (first * share < begin).to(tl.int32)
        row, count = query_row(requests, cursor.request), last + 1 - first
        work = _Work(row, first, count, program - leader, last + 1 - leader)
        for bits in tl.static_range(_MAX_BITS):
            if 1 << bits < results.programs:
                if (count > 1 << bits) & (count <= 2 << bits) & (row >= 0):
                    _merge(results, work, _tile(AXES, 2 << bits, results.width), EARLY)
    if EARLY:
        wait_for_previous_kernel()  # whoever waits for this kernel must have waited for that one


@triton.jit
def _tile(AXES: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """At least one piece a warp, while that leaves a piece 16 bytes."""
    COLUMNS: tl.constexpr = max(min(TILE_VALUES // (WARPS * SPLITS), WIDTH), 8)
    return AXES(TILE_VALUES // (SPLITS * COLUMNS), SPLITS, COLUMNS)


@triton.jit
def _axes(PIECES: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    piece, split, column = tl.arange(0, PIECES), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    return piece[:, None, None], split[None, :, None], column[None, None, :]


@triton.jit
def merge_partials_kernel(
    requests: Requests, results: Results, TILE: tl.constexpr, EARLY: tl.constexpr
) -> None:
    merge_partials(requests, results, tl.arange(0, SCAN), _axes, TILE, EARLY)


def early_start(target: Target) -> dict[str, Any]:
    """The option that lets a kernel start before its predecessor ends, if the target has one."""
    return {"launch_pdl": True} if target.capability >= 90 else {}


def merge_launch(requests: Requests, results: Results, tile: int, target: Target) -> Launch:
    """The launch that follows a portable attention kernel with `tile` keys a tile."""
    early = early_start(target)
    arguments = requests, results, tl.constexpr(tile), tl.constexpr(bool(early))
    options = {"num_warps": WARPS.value, **early}
    return Launch(merge_partials_kernel, results.programs.value, arguments, options)
