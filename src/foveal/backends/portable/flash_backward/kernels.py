"""The kernels of flash attention's backward pass.

`query_gradients_kernel` computes dQ, and then `key_gradients_kernel` computes dK and dV. Both
recompute `P = exp2(S - shift)`, where `shift` is the LSE in log2 units, and `dS = P * (dP -
delta)`. That takes seven matmuls where atomics on dQ would need five. But every element has one
writer, so the result is the same in every run.

The two share the steps for one tile, which come first here. Rows are tokens and columns are keys in
the first kernel, and the other way round in the second.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.flash import (
    FlashInputs,
    FlashWork,
    describe_rows,
    request_rows,
    tile_start,
    work_of,
)
from foveal.backends.common.flash_scheduler import FlashSchedule, WorkTileInfo, tile_info_at
from foveal.backends.common.paged_kv import entry
from foveal.backends.common.scores import QTile, Rows, tile_scores
from foveal.backends.common.softmax import LOG2_E, cast_probs, probs_descale, tanh
from foveal.backends.portable.flash import kept_tile, load_slice, load_slices, products_of
from foveal.runtime.arguments import View


class MatmulOperands(NamedTuple):
    """The HeadSlices that the matmuls read."""

    q: Any  # a tuple of one or two
    k: Any  # a tuple that matches q's
    v: Any
    grad_out: Any


class LseDelta(NamedTuple):
    """The LSE and delta of each row, which the pass over Q tiles leaves for that over keys.

    Each request is padded at its front to whole tiles, so that loads are aligned and need no mask.
    """

    scratch: Any  # pointer
    shift: Any  # the offset of the LSEs, in log2 units; +inf for a token whose P is all zeros
    delta: Any  # the offset of the deltas: rowsum(O * dO), less the gradient of the LSE
    head_stride: Any
    start_stride: Any  # the tokens of each request if the batch is dense, else 1
    block_n: Any  # constexpr: the tokens of a tile in the dK and dV kernel


class GradientSlice(NamedTuple):
    """Where a head-dim slice of a gradient goes: to its tensor, or as a partial sum to scratch."""

    head_slice: Any
    offset: Any  # elements to add to its pointers


@triton.jit
def lse_delta_end(
    lse_delta: LseDelta, request: tl.tensor, start: tl.tensor, tokens: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Return the index just past a request's last token, in either array of LseDelta."""
    tiles = (
        start * lse_delta.start_stride // lse_delta.block_n
        + request
        + tl.cdiv(tokens, lse_delta.block_n)
    )
    return head.to(tl.int64) * lse_delta.head_stride + tiles.to(tl.int64) * lse_delta.block_n


@triton.jit
def recompute_probs(
    products: tl.tensor,
    shift: tl.tensor,
    inputs: FlashInputs,
    work: FlashWork,
    rows: Rows,
    first: tl.tensor,
    column: tl.tensor,
    ceiling: tl.tensor = 0.0,
) -> tl.tensor:
    """Return P before dropout, for the positions `first + column`. It is at most 2**ceiling."""
    BLOCK_N: tl.constexpr = products.shape[1]
    scoring = inputs.scoring
    if scoring.softcap is None:  # one fused multiply-add, which a mask's branch would cut in two
        ones = rows.exp_scale
        scaled = Rows(
            rows.token, ones, ones, rows.slope, rows.start, rows.stop, rows.stops, rows.shifts
        )
        shifted = products * rows.product_scale[:, None] - shift
        scores = tile_scores(shifted, scoring, inputs.queries, work, scaled, first, column, BLOCK_N)
    else:
        scores = tile_scores(products, scoring, inputs.queries, work, rows, first, column, BLOCK_N)
        scores -= shift
    # The LSE's rounding error may be many octaves, but no probability is more than 1.
    return tl.exp2(tl.minimum(scores, ceiling, tl.PropagateNan.ALL))


@triton.jit
def _score_gradients(
    products: tl.tensor,
    probs: tl.tensor,
    grad_probs: tl.tensor,
    delta: tl.tensor,
    is_kept: tl.tensor,
    inputs: FlashInputs,
    rows: Rows,
) -> tl.tensor:
    """Return dS, as yet without the softmax scale. `is_kept` is None without dropout."""
    if is_kept is not None:
        grad_probs = tl.where(is_kept, grad_probs * (1.0 / (1.0 - inputs.dropout.rate)), 0.0)
    grads = probs * (grad_probs - delta)
    if inputs.scoring.softcap is not None:
        # The compiler reuses the tanh of the scores.
        capped = tanh(products * rows.product_scale[:, None])
        grads *= 1.0 - capped * capped
    return grads


@triton.jit
def _zeros(BLOCK_M: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    return tl.zeros([BLOCK_M, PADDED_DIM], tl.float32)


@triton.jit
def _zero_accs(results: tl.tuple, BLOCK_M: tl.constexpr) -> tuple:
    accs: tl.tuple = ()
    for nth in tl.static_range(len(results)):
        accs = accs + (_zeros(BLOCK_M, results[nth].head_slice.width),)
    return accs


@triton.jit
def _accumulate(accs: tl.tuple, left: tl.tensor, slices: tl.tuple) -> tuple:
    """Add `left @ slice` to the accumulator of each head-dim slice."""
    left = left.to(slices[0].dtype)
    added: tl.tuple = ()
    for nth in tl.static_range(len(slices)):
        added = added + (tl.dot(left, slices[nth], accs[nth], input_precision="ieee"),)
    return added


@triton.jit
def store_gradient(
    result: GradientSlice,
    values: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
) -> None:
    """Store a [row, column] tile, without negative rows and padding columns."""
    live = row[:, None] >= 0
    if result.head_slice.size < values.shape[1]:
        live &= column[None, :] < result.head_slice.size
    pointers = request_rows(result.head_slice.view, start, row[:, None], head)
    pointers += result.offset + result.head_slice.first + column[None, :]
    tl.store(pointers, values.to(pointers.dtype.element_ty), live)


@triton.jit
def _store_accs(
    results: tl.tuple,
    accs: tl.tuple,
    factor: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
) -> None:
    for nth in tl.static_range(len(accs)):
        column = tl.arange(0, accs[nth].shape[1])
        store_gradient(results[nth], accs[nth] * factor, start, row, head, column)


# dQ. A CTA keeps a Q tile and loops over its KV tiles, as in the forward kernel.


class ForwardResults(NamedTuple):
    """What the forward pass returned."""

    out: Any  # HeadSlice
    lse: Any  # View [start, token, head], for `request_rows`
    grad_lse: Any  # View [start, token, head], or None


class SinkTerms(NamedTuple):
    """Scratch for what each token adds to the gradient of its head's sink."""

    view: Any  # for `request_rows`; a head's tokens are contiguous
    offset: Any


@triton.jit
def store_lse_delta(
    saved: ForwardResults,
    lse_delta: LseDelta,
    work: FlashWork,
    token: tl.tensor,
    grad_out: tl.tensor,
) -> tuple:
    """Compute the Q tile's shift and delta, store them for the second kernel, and return them."""
    q_tile, live = work.q_tile, token >= 0
    start, head = q_tile.token, q_tile.kv_head
    out = load_slice(saved.out, start, token, head)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    if saved.grad_lse is not None:
        delta -= tl.load(request_rows(saved.grad_lse, start, token, head), live, 0.0)
    lse = tl.load(request_rows(saved.lse, start, token, head), live, -float("inf"))
    # The incoming gradients of a row that sees no key may be NaN, and must not spread.
    is_idle = (tl.abs(lse) == float("inf")) | ~work.is_request
    shift, delta = tl.where(is_idle, float("inf"), lse * LOG2_E), tl.where(is_idle, 0.0, delta)
    end = lse_delta_end(lse_delta, q_tile.request, start, q_tile.tokens, head)
    pointers = lse_delta.scratch + end + (token - q_tile.tokens)
    has_room = work.is_request & (
        token >= q_tile.tokens - tl.cdiv(q_tile.tokens, lse_delta.block_n) * lse_delta.block_n
    )
    tl.store(pointers + lse_delta.shift, shift, has_room)
    tl.store(pointers + lse_delta.delta, delta, has_room)
    return shift, delta


@triton.jit
def store_sink_terms(
    terms: SinkTerms,
    sinks: View,
    q_tile: QTile,
    token: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
) -> None:
    """Store each token's term of the sink's gradient. A sink is a key whose value is zero."""
    sink = entry(sinks, q_tile.kv_head, True).to(tl.float32) * LOG2_E
    prob = tl.exp2(tl.where(sink < shift, sink - shift, 0.0))  # both may be infinite
    pointers = request_rows(terms.view, q_tile.token, token, q_tile.kv_head) + terms.offset
    tl.store(pointers, -prob * delta, token >= 0)


@triton.jit
def query_gradients_kernel(
    inputs: FlashInputs,
    schedule: FlashSchedule,
    operands: MatmulOperands,
    saved: ForwardResults,
    lse_delta: LseDelta,
    results: tl.tuple,
    sink_terms: SinkTerms,
    BLOCK_N: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = schedule.block_m
    info = tile_info_at(schedule, tl.program_id(0))
    if info.is_live:
        work = work_of(inputs, info, BLOCK_N)
        rows = describe_rows(inputs, work, tl.arange(0, BLOCK_M))
        start, head = work.q_tile.token, work.q_tile.kv_head
        q = load_slices(operands.q, start, rows.token, head)
        grad_out = load_slice(operands.grad_out, start, rows.token, head)
        shift, delta = store_lse_delta(saved, lse_delta, work, rows.token, grad_out)
        if sink_terms is not None:
            store_sink_terms(sink_terms, inputs.sinks, work.q_tile, rows.token, shift, delta)
        accs = _zero_accs(results, BLOCK_M)
        for tile in range(work.first, work.stop):
            first = tile_start(work, tile, BLOCK_N)
            key = first + tl.arange(0, BLOCK_N)
            keys = load_slices(operands.k, work.key_start, key, work.kv_head)
            values = load_slice(operands.v, work.key_start, key, work.kv_head)
            products, grad_probs = products_of(q, keys), products_of((grad_out,), (values,))
            column = tl.arange(0, BLOCK_N)[None, :]
            probs = recompute_probs(products, shift[:, None], inputs, work, rows, first, column)
            is_kept = None
            if inputs.dropout is not None:
                is_kept = kept_tile(
                    inputs.dropout,
                    work.q_tile.request,
                    head,
                    rows.token,
                    first - work.keys,
                    BLOCK_N,
                )
            grads = _score_gradients(
                products, probs, grad_probs, delta[:, None], is_kept, inputs, rows
            )
            accs = _accumulate(accs, grads, keys)
        _store_accs(results, accs, inputs.scoring.softmax_scale, start, rows.token, head)


# dK and dV. A CTA keeps a KV tile and loops over the tiles of tokens that see it.
#
# Seen from a key, the mask is that of a token with the window's sides exchanged, and ALiBi is the
# same. So this kernel uses the forward pass's schedule, inputs and work, with keys and tokens
# swapped: `work.q_tile` is BLOCK_M keys, and `work.keys` counts tokens, BLOCK_N to a tile.


@triton.jit
def key_work(
    inputs: FlashInputs, info: WorkTileInfo, head: tl.tensor, BLOCK_N: tl.constexpr
) -> FlashWork:
    """Return a KV tile's work for one query head.

    Under a causal mask the first keys are seen by the most tokens, so for a longest-first order the
    KV tiles are taken from the request's front.
    """
    nth = tl.cdiv(info.rows, inputs.queries.block_m) - 1 - info.nth
    mirrored = WorkTileInfo(
        info.is_live, info.request, head, nth, info.row_start, info.rows, info.key_start, info.keys
    )
    return work_of(inputs, mirrored, BLOCK_N)


@triton.jit
def _add_head(
    inputs: FlashInputs,
    work: FlashWork,
    operands: MatmulOperands,
    lse_delta: LseDelta,
    keys: tl.tuple,
    values: tl.tensor,
    acc_dk: tl.tuple,
    acc_dv: tl.tuple,
    BLOCK_N: tl.constexpr,
) -> tuple:
    """Add one query head's terms to the accumulators of dK and dV."""
    BLOCK_M: tl.constexpr = values.shape[0]
    q_tile, start, head = work.q_tile, work.key_start, work.q_tile.kv_head
    rows = describe_rows(inputs, work, tl.arange(0, BLOCK_M))
    end = lse_delta.scratch + lse_delta_end(lse_delta, q_tile.request, start, work.keys, head)
    for tile in range(work.first, work.stop):
        first = tile_start(work, tile, BLOCK_N)
        token = first + tl.arange(0, BLOCK_N)
        q = load_slices(operands.q, start, token, head)
        grad_out = load_slice(operands.grad_out, start, token, head)
        pointers = end - (tile + 1) * BLOCK_N
        products, grad_probs = products_of(keys, q), products_of((values,), (grad_out,))
        shift = tl.load(pointers + lse_delta.shift + tl.arange(0, BLOCK_N))
        delta = tl.load(pointers + lse_delta.delta + tl.arange(0, BLOCK_N))
        column = tl.arange(0, BLOCK_N)[None, :]
        probs = recompute_probs(products, shift[None, :], inputs, work, rows, first, column)
        dropped, is_kept = probs, None
        if inputs.dropout is not None:
            behind = q_tile.row - q_tile.tokens
            is_kept = kept_tile(inputs.dropout, q_tile.request, head, token, behind, BLOCK_M).T
            dropped = tl.where(is_kept, probs, 0.0)
        if len(acc_dv) > 0:
            acc_dv = _accumulate(acc_dv, cast_probs(dropped, values.dtype), (grad_out,))
        if len(acc_dk) > 0:
            grads = _score_gradients(
                products, probs, grad_probs, delta[None, :], is_kept, inputs, rows
            )
            acc_dk = _accumulate(acc_dk, grads, q)
    return acc_dk, acc_dv


@triton.jit
def key_gradients_kernel(
    inputs: FlashInputs,
    schedule: FlashSchedule,
    operands: MatmulOperands,
    lse_delta: LseDelta,
    key_results: tl.tuple,
    value_results: tl.tuple,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute dK and dV for one KV tile. Either tuple of results may be empty.

    A KV head's query heads are split evenly among `schedule.group` CTAs, and each such split is one
    head of the schedule.
    """
    BLOCK_M: tl.constexpr = schedule.block_m
    info = tile_info_at(schedule, tl.program_id(0))
    if info.is_live:
        heads = inputs.group // schedule.group
        work = key_work(inputs, info, info.head * heads, BLOCK_N)
        start, key = work.q_tile.token, work.q_tile.row + tl.arange(0, BLOCK_M)
        keys = load_slices(operands.k, start, key, work.kv_head)
        values = load_slice(operands.v, start, key, work.kv_head)
        acc_dk, acc_dv = _zero_accs(key_results, BLOCK_M), _zero_accs(value_results, BLOCK_M)
        for nth in range(heads):
            own = key_work(inputs, info, info.head * heads + nth, BLOCK_N)
            acc_dk, acc_dv = _add_head(
                inputs, own, operands, lse_delta, keys, values, acc_dk, acc_dv, BLOCK_N
            )
        descale = probs_descale(values.dtype)
        if inputs.dropout is not None:
            descale /= 1.0 - inputs.dropout.rate
        _store_accs(key_results, acc_dk, inputs.scoring.softmax_scale, start, key, info.head)
        _store_accs(value_results, acc_dv, descale, start, key, info.head)


# The small kernels that end the backward pass. Unlike atomics, they add in a fixed order.


SUM_ELEMENTS = tl.constexpr(1024)  # that a CTA takes at a time


class Partials(NamedTuple):
    """Contiguous floats `[rows, parts, size]`, whose sum is a gradient `[rows, size]`."""

    scratch: Any  # pointer
    offset: Any
    rows: Any
    parts: Any
    size: Any  # constexpr


@triton.jit
def add_partials_kernel(partials: Partials, gradient: tl.tensor) -> None:
    element = tl.program_id(0).to(tl.int64) * SUM_ELEMENTS + tl.arange(0, SUM_ELEMENTS)
    row, column = element // partials.size, element % partials.size
    pointers = partials.scratch + (partials.offset + row * partials.parts * partials.size + column)
    acc = tl.zeros([SUM_ELEMENTS], tl.float32)
    for part in range(partials.parts):
        acc += tl.load(pointers + part * partials.size, row < partials.rows, 0.0)
    tl.store(gradient + element, acc.to(gradient.dtype.element_ty), row < partials.rows)


@triton.jit
def add_sink_terms_kernel(terms: SinkTerms, tokens: tl.tensor, gradient: tl.tensor) -> None:
    """Sum each head's terms over all tokens, with one CTA for each head."""
    head = tl.program_id(0)
    pointer = terms.view.ptr + terms.offset + head.to(tl.int64) * terms.view.stride[2]
    acc = tl.zeros([SUM_ELEMENTS], tl.float32)
    for first in range(0, tokens, SUM_ELEMENTS):
        token = first + tl.arange(0, SUM_ELEMENTS)
        acc += tl.load(pointer + token, token < tokens, 0.0)
    tl.store(gradient + head, tl.sum(acc).to(gradient.dtype.element_ty))
