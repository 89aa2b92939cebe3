"""What the two kernels of the backward pass share: their records, and the step for one tile.

A token's weights are `exp2(score - shift)`, and the gradient of a score is its weight times the
weight's gradient less the token's `delta`. Rows and columns are tokens and keys, in either order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.flash import (
    Inputs,
    Work,
    describe_rows,
    request_rows,
    tile_start,
    work_of,
)
from foveal.backends.common.flash_scheduler import Item, Schedule, item_at
from foveal.backends.common.paged_kv import entry
from foveal.backends.common.scores import QTile, Rows, tile_scores
from foveal.backends.common.softmax import LOG2_E, cast_probs, probs_descale, tanh
from foveal.backends.portable.flash.tiles import kept_tile, load_plane, load_planes, products_of
from foveal.runtime.arguments import View


class Factors(NamedTuple):
    """The Planes that are multiplied."""

    q: Any  # one or two
    k: Any  # likewise
    v: Any
    grad_out: Any


class Notes(NamedTuple):
    """Two floats for each head and token, which the first kernel leaves in scratch for the second.

    Each request is padded at its front to whole tiles, so that loads are aligned and need no mask.
    """

    scratch: Any  # pointer
    shift: Any  # the offset of the LSE in log2 units; +inf if the token has no weights
    delta: Any  # that of the output times its gradient, less the gradient of the LSE
    head_stride: Any
    start_stride: Any  # the tokens of each request if the batch is dense, else 1
    tile: Any  # constexpr


class Result(NamedTuple):
    """Where some columns of a gradient go: to its tensor, or as a partial sum to scratch."""

    plane: Any
    offset: Any


@triton.jit
def notes_end(
    notes: Notes, request: tl.tensor, start: tl.tensor, tokens: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Pointer to just after a request's last token, but for the offset of either note."""
    tiles = start * notes.start_stride // notes.tile + request + tl.cdiv(tokens, notes.tile)
    return notes.scratch + head.to(tl.int64) * notes.head_stride + tiles.to(tl.int64) * notes.tile


@triton.jit
def tile_probs(
    products: tl.tensor,
    shift: tl.tensor,
    inputs: Inputs,
    work: Work,
    rows: Rows,
    first: tl.tensor,
) -> tl.tensor:
    """The weights before dropout, for the columns from `first` on."""
    TILE: tl.constexpr = products.shape[1]
    scoring, column = inputs.scoring, tl.arange(0, TILE)[None, :]
    if scoring.softcap is None:  # one fused multiply-add, which a mask's branch would cut in two
        ones = tl.full(rows.product_scale.shape, 1.0, tl.float32)
        scaled = Rows(rows.token, ones, ones, rows.slope, rows.start, rows.stop)
        shifted = products * rows.product_scale[:, None] - shift
        scores = tile_scores(shifted, scoring, inputs.queries, work, scaled, first, column, TILE)
    else:
        scores = tile_scores(products, scoring, inputs.queries, work, rows, first, column, TILE)
        scores -= shift
    # The LSE's rounding error may be many octaves, but no weight is more than 1.
    return tl.exp2(tl.minimum(scores, 0.0, tl.PropagateNan.ALL))


@triton.jit
def product_gradients(
    products: tl.tensor,
    probs: tl.tensor,
    grad_probs: tl.tensor,
    delta: tl.tensor,
    is_kept: tl.tensor,
    inputs: Inputs,
    rows: Rows,
) -> tl.tensor:
    """In units of the softmax scale. `is_kept` is None without dropout."""
    if is_kept is not None:
        grad_probs = tl.where(is_kept, grad_probs * (1.0 / (1.0 - inputs.dropout.rate)), 0.0)
    grads = probs * (grad_probs - delta)
    if inputs.scoring.softcap is not None:
        # the compiler reuses that of the scores
        capped = tanh(products * rows.product_scale[:, None])
        grads *= 1.0 - capped * capped
    return grads


@triton.jit
def _zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def zero_sums(results: tl.tuple, ROWS: tl.constexpr) -> tuple:
    sums: tl.tuple = ()
    for nth in tl.static_range(len(results)):
        sums = sums + (_zeros(ROWS, results[nth].plane.width),)
    return sums


@triton.jit
def add_products(sums: tl.tuple, weights: tl.tensor, planes: tl.tuple) -> tuple:
    weights = weights.to(planes[0].dtype)
    added: tl.tuple = ()
    for nth in tl.static_range(len(planes)):
        added = added + (tl.dot(weights, planes[nth], sums[nth], input_precision="ieee"),)
    return added


@triton.jit
def store_sums(
    results: tl.tuple,
    sums: tl.tuple,
    factor: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
) -> None:
    """Negative rows and the columns that pad a plane are left out."""
    for nth in tl.static_range(len(sums)):
        column, live = tl.arange(0, sums[nth].shape[1])[None, :], row[:, None] >= 0
        if results[nth].plane.size < sums[nth].shape[1]:
            live &= column < results[nth].plane.size
        pointers = request_rows(results[nth].plane.view, start, row[:, None], head)
        pointers += results[nth].offset + results[nth].plane.first + column
        tl.store(pointers, (sums[nth] * factor).to(pointers.dtype.element_ty), live)


# The gradient of the queries: a block of tokens passes over its keys, as in the forward kernel.


class Saved(NamedTuple):
    """What the forward pass returned."""

    out: Any  # Plane
    lse: Any  # View [start, token, head], as for `request_rows`
    grad_lse: Any  # likewise, or None


class SinkTerms(NamedTuple):
    """Scratch for what each token adds to the gradient of its head's sink."""

    view: Any  # as for `request_rows`; a head's tokens lie together
    offset: Any


@triton.jit
def _take_notes(
    saved: Saved, notes: Notes, work: Work, token: tl.tensor, grad_out: tl.tensor
) -> tuple:
    """Store and return the tokens' shift and delta."""
    q_tile, live = work.q_tile, token >= 0
    start, head = q_tile.token, q_tile.kv_head
    out = load_plane(saved.out, start, token, head)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    if saved.grad_lse is not None:
        delta -= tl.load(request_rows(saved.grad_lse, start, token, head), live, 0.0)
    lse = tl.load(request_rows(saved.lse, start, token, head), live, -float("inf"))
    is_idle = (tl.abs(lse) == float("inf")) | ~work.is_request  # its gradients may be NaN
    shift, delta = tl.where(is_idle, float("inf"), lse * LOG2_E), tl.where(is_idle, 0.0, delta)
    noted = notes_end(notes, q_tile.request, start, q_tile.tokens, head) + (token - q_tile.tokens)
    has_room = work.is_request & (
        token >= q_tile.tokens - tl.cdiv(q_tile.tokens, notes.tile) * notes.tile
    )
    tl.store(noted + notes.shift, shift, has_room)
    tl.store(noted + notes.delta, delta, has_room)
    return shift, delta


@triton.jit
def _store_sink_terms(
    terms: SinkTerms,
    sinks: View,
    q_tile: QTile,
    token: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
) -> None:
    """A sink is the score of a key whose value is zero."""
    sink = entry(sinks, q_tile.kv_head, True).to(tl.float32) * LOG2_E
    weight = tl.exp2(tl.where(sink < shift, sink - shift, 0.0))  # both may be infinite
    pointers = request_rows(terms.view, q_tile.token, token, q_tile.kv_head) + terms.offset
    tl.store(pointers, -weight * delta, token >= 0)


@triton.jit
def query_gradients_kernel(
    inputs: Inputs,
    schedule: Schedule,
    factors: Factors,
    saved: Saved,
    notes: Notes,
    results: tl.tuple,
    sink_terms: SinkTerms,
    TILE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = schedule.block_m
    item = item_at(schedule, tl.program_id(0))
    if item.is_live:
        work = work_of(inputs, item, TILE)
        rows = describe_rows(inputs, work, tl.arange(0, ROWS))
        start, head = work.q_tile.token, work.q_tile.kv_head
        q = load_planes(factors.q, start, rows.token, head)
        grad_out = load_plane(factors.grad_out, start, rows.token, head)
        shift, delta = _take_notes(saved, notes, work, rows.token, grad_out)
        if sink_terms is not None:
            _store_sink_terms(sink_terms, inputs.sinks, work.q_tile, rows.token, shift, delta)
        sums = zero_sums(results, ROWS)
        for tile in range(work.first, work.stop):
            first = tile_start(work, tile, TILE)
            key = first + tl.arange(0, TILE)
            keys = load_planes(factors.k, work.key_start, key, work.kv_head)
            values = load_plane(factors.v, work.key_start, key, work.kv_head)
            products, grad_probs = products_of(q, keys), products_of((grad_out,), (values,))
            probs = tile_probs(products, shift[:, None], inputs, work, rows, first)
            is_kept = None
            if inputs.dropout is not None:
                is_kept = kept_tile(
                    inputs.dropout, work.q_tile.request, head, rows.token, first - work.keys, TILE
                )
            grads = product_gradients(
                products, probs, grad_probs, delta[:, None], is_kept, inputs, rows
            )
            sums = add_products(sums, grads, keys)
        store_sums(results, sums, inputs.scoring.softmax_scale, start, rows.token, head)


# The gradients of the keys and values: a block of keys passes over the tokens that see it.
#
# Seen from a key, the masks are those of a token with the window's sides exchanged, and ALiBi is the
# same. So the schedule, the inputs and the work are those of the forward kernel with keys for rows.


@triton.jit
def _work_for(inputs: Inputs, item: Item, head: tl.tensor, TILE: tl.constexpr) -> Work:
    """Under a causal mask it is the first keys that most tokens see, so blocks go in that order."""
    nth = tl.cdiv(item.rows, inputs.queries.block_m) - 1 - item.nth
    turned = Item(
        item.is_live, item.request, head, nth, item.row_start, item.rows, item.key_start, item.keys
    )
    return work_of(inputs, turned, TILE)


@triton.jit
def _add_head(
    inputs: Inputs,
    work: Work,
    factors: Factors,
    notes: Notes,
    keys: tl.tuple,
    values: tl.tensor,
    key_sums: tl.tuple,
    value_sums: tl.tuple,
    TILE: tl.constexpr,
) -> tuple:
    ROWS: tl.constexpr = values.shape[0]
    q_tile, start, head = work.q_tile, work.key_start, work.q_tile.kv_head
    rows = describe_rows(inputs, work, tl.arange(0, ROWS))
    end = notes_end(notes, q_tile.request, start, work.keys, head)
    for tile in range(work.first, work.stop):
        first = tile_start(work, tile, TILE)
        token = first + tl.arange(0, TILE)
        q = load_planes(factors.q, start, token, head)
        grad_out = load_plane(factors.grad_out, start, token, head)
        noted = end - (tile + 1) * TILE
        products, grad_probs = products_of(keys, q), products_of((values,), (grad_out,))
        shift = tl.load(noted + notes.shift + tl.arange(0, TILE))
        delta = tl.load(noted + notes.delta + tl.arange(0, TILE))
        probs = tile_probs(products, shift[None, :], inputs, work, rows, first)
        dropped, is_kept = probs, None
        if inputs.dropout is not None:
            behind = q_tile.row - q_tile.tokens
            is_kept = kept_tile(inputs.dropout, q_tile.request, head, token, behind, ROWS).T
            dropped = tl.where(is_kept, probs, 0.0)
        if len(value_sums) > 0:
            weights = cast_probs(dropped, values.dtype)
            value_sums = add_products(value_sums, weights, (grad_out,))
        if len(key_sums) > 0:
            grads = product_gradients(
                products, probs, grad_probs, delta[None, :], is_kept, inputs, rows
            )
            key_sums = add_products(key_sums, grads, q)
    return key_sums, value_sums


@triton.jit
def key_gradients_kernel(
    inputs: Inputs,
    schedule: Schedule,
    factors: Factors,
    notes: Notes,
    key_results: tl.tuple,
    value_results: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    """A head of the schedule is one of `schedule.group` equal shares of a KV head's query heads.

    Either tuple of results may be empty.
    """
    ROWS: tl.constexpr = schedule.block_m
    item = item_at(schedule, tl.program_id(0))
    if item.is_live:
        heads = inputs.group // schedule.group
        work = _work_for(inputs, item, item.head * heads, TILE)
        start, key = work.q_tile.token, work.q_tile.row + tl.arange(0, ROWS)
        keys = load_planes(factors.k, start, key, work.kv_head)
        values = load_plane(factors.v, start, key, work.kv_head)
        key_sums, value_sums = zero_sums(key_results, ROWS), zero_sums(value_results, ROWS)
        for nth in range(heads):
            own = _work_for(inputs, item, item.head * heads + nth, TILE)
            key_sums, value_sums = _add_head(
                inputs, own, factors, notes, keys, values, key_sums, value_sums, TILE
            )
        unit = probs_descale(values.dtype)
        if inputs.dropout is not None:
            unit /= 1.0 - inputs.dropout.rate
        store_sums(key_results, key_sums, inputs.scoring.softmax_scale, start, key, item.head)
        store_sums(value_results, value_sums, unit, start, key, item.head)


# The small kernels that end the backward pass. Unlike atomics, they add in a fixed order.


ELEMENTS = tl.constexpr(1024)  # that a program takes at a time


class Partials(NamedTuple):
    """Contiguous floats `[rows, parts, size]`, whose sum is a gradient `[rows, size]`."""

    scratch: Any  # pointer
    offset: Any
    rows: Any
    parts: Any
    size: Any  # constexpr


@triton.jit
def add_partials_kernel(partials: Partials, gradient: tl.tensor) -> None:
    element = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    row, column = element // partials.size, element % partials.size
    pointers = partials.scratch + (partials.offset + row * partials.parts * partials.size + column)
    total = tl.zeros([ELEMENTS], tl.float32)
    for part in range(partials.parts):
        total += tl.load(pointers + part * partials.size, row < partials.rows, 0.0)
    tl.store(gradient + element, total.to(gradient.dtype.element_ty), row < partials.rows)


@triton.jit
def add_sink_terms_kernel(terms: SinkTerms, tokens: tl.tensor, gradient: tl.tensor) -> None:
    """A program for each head."""
    head = tl.program_id(0)
    pointer = terms.view.ptr + terms.offset + head.to(tl.int64) * terms.view.stride[2]
    total = tl.zeros([ELEMENTS], tl.float32)
    for first in range(0, tokens, ELEMENTS):
        token = first + tl.arange(0, ELEMENTS)
        total += tl.load(pointer + token, token < tokens, 0.0)
    tl.store(gradient + head, tl.sum(total).to(gradient.dtype.element_ty))
