"""The merge's part for requests that share a prefix: it joins their groups' results with their own.

Either attention pass leaves a run of partial results for each work tile of such a request. The
segment that starts the work tile stores in the rows' homes (results.py), and any later ones in
their CTAs' slots. The scheduler notes the run's first and last CTA, so the merge need not run it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import divide
from foveal.backends.common.prefixes import (
    Prefixes,
    clamped,
    group_at,
    levels_of,
    member_at,
    own_tokens,
    place_at,
    shared_keys,
    shared_tokens,
)
from foveal.backends.common.ptx import pdl_wait
from foveal.backends.common.results import (
    Results,
    merged_scale,
    partial_lse,
    partial_out,
    rows_before,
    store_merged,
)
from foveal.backends.common.scheduler import Partition, partial_slot
from foveal.backends.common.softmax import finite_shift
from foveal.runtime.arguments import Divisor


class _Sum(NamedTuple):
    """The state of an online softmax over partial results, as [piece, 1, column]."""

    row_max: tl.tensor
    row_sum: tl.tensor
    acc_o: tl.tensor


@triton.jit
def _add_run(
    state: _Sum,
    results: Results,
    runs: tl.tensor,
    ctas_per_group: Divisor,
    home: tl.tensor,
    row: tl.tensor,
    split: tl.tensor,
    column: tl.tensor,
) -> _Sum:
    """Add the partial results of the rows with these homes, which are `row` of their Q tiles."""
    home, last_cta = clamped(home, results.homes - 1), results.slots // 2 - 1
    run = runs + 2 * tl.maximum(home - row, 0)
    first_cta = clamped(tl.load(run), last_cta)
    later = tl.maximum(clamped(tl.load(run + 1), last_cta) - first_cta, 0)
    count = divide(later, ctas_per_group)[0] + 1
    sums, means = partial_lse(results, row * 0), partial_out(results, row * 0)
    for first in range(0, tl.max(tl.max(tl.max(count, 2), 1), 0), split.shape[1]):
        nth, live = first + split, first + split < count
        slot = partial_slot(first_cta + nth * ctas_per_group.value, nth * 0)
        at = tl.where(
            nth == 0, rows_before(results, results.slots + home), slot * results.block_m + row
        )
        lse = tl.load(sums + 2 * at, live, -float("inf"))
        pointers = means + (at.to(tl.int64) * results.width + column)
        values = tl.load(pointers, live, 0.0, eviction_policy="evict_first")
        row_max = tl.maximum(state.row_max, tl.max(lse, 1, keep_dims=True))
        weight = tl.exp2(lse - finite_shift(row_max))
        row_scale = tl.exp2(state.row_max - finite_shift(row_max))
        row_sum = state.row_sum * row_scale + tl.sum(weight, 1, keep_dims=True)
        if not results.is_fp8:
            weight *= tl.load(sums + (2 * at + 1), live, 0.0)
        acc_o = state.acc_o * row_scale + tl.sum(values.to(tl.float32) * weight, 1, keep_dims=True)
        state = _Sum(row_max, row_sum, acc_o)
    return state


@triton.jit
def _merge_token(
    partition: Partition,
    results: Results,
    prefixes: Prefixes,
    request: tl.tensor,
    token: tl.tensor,
    piece: tl.tensor,
    axes: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge these pieces of a request's token. A piece is some columns of one head."""
    COLUMNS: tl.constexpr = axes[2].shape[2]
    PER_ROW: tl.constexpr = results.width // COLUMNS
    PACKED: tl.constexpr = partition.queries.packed_heads
    group, live = partition.queries.group.value // PACKED, piece < results.heads * PER_ROW
    head, part = tl.minimum(piece // PER_ROW, results.heads - 1), piece % PER_ROW
    kv_head, column = head // group, part * COLUMNS + axes[2]
    zeros = (piece * 0).to(tl.float32)
    state = _Sum(zeros - float("inf"), zeros, (column * 0).to(tl.float32))

    # The first pass was done before the second let this kernel start.
    for level in range(levels_of(prefixes, request)):
        nth, place = place_at(prefixes, request, level)
        members = group_at(prefixes, nth)
        row = (place - members.token + token) * group + head % group
        home = members.token * results.heads + kv_head * members.tokens * group + row
        row &= prefixes.first_pass.results.block_m - 1
        state = _add_run(
            state, prefixes.first_pass.results, prefixes.notes + prefixes.first_pass.runs_at,
            prefixes.first_pass.ctas_per_group, home, row, axes[1], column,
        )  # fmt: skip

    first, tokens = own_tokens(prefixes, request)
    row = (token * group + head % group) * PACKED + kv_head % PACKED
    home = place_at(prefixes, request, 0)[1] * results.heads
    home += kv_head // PACKED * tokens * group * PACKED + row
    row = head if partition.queries.single else row % results.block_m
    scale = merged_scale(results, request, kv_head)
    if USE_PDL:
        pdl_wait()
    runs = prefixes.notes + prefixes.runs_at
    state = _add_run(state, results, runs, partition.ctas_per_group, home, row, axes[1], column)
    store_merged(
        results, first + token, head, column, live, part == 0, state.acc_o, state.row_max,
        state.row_sum, scale,
    )  # fmt: skip


@triton.jit
def merge_shared(
    partition: Partition,
    results: Results,
    prefixes: Prefixes,
    AXES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write this CTA's share of the rows of all requests that take part in their groups."""
    COLUMNS: tl.constexpr = min(results.width, 128)
    PIECES: tl.constexpr = prefixes.merge_outputs // COLUMNS
    axes = AXES(PIECES, prefixes.merge_splits, COLUMNS)
    per_token = tl.cdiv(results.heads * results.width, PIECES * COLUMNS)
    for each in range(tl.program_id(0), shared_tokens(prefixes) * per_token, tl.num_programs(0)):
        item = tl.cast(each, tl.int32)
        request, token = member_at(prefixes, item // per_token)
        if (shared_keys(prefixes, request) > 0) & (token < own_tokens(prefixes, request)[1]):
            piece = item % per_token * PIECES + axes[0]
            _merge_token(partition, results, prefixes, request, token, piece, axes, USE_PDL)
