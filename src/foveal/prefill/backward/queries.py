"""The gradient of the queries: a block of tokens passes over its keys, as in the forward kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import entry
from foveal.backends.common.scores import Block
from foveal.backends.common.softmax import LOG2_E
from foveal.prefill.backward.tiles import (
    Factors,
    Notes,
    add_products,
    notes_end,
    product_gradients,
    store_sums,
    tile_probs,
    zero_sums,
)
from foveal.prefill.dropout import kept_tile
from foveal.prefill.inputs import Inputs, Work, describe_rows, request_rows, tile_start, work_of
from foveal.prefill.planes import load_plane, load_planes, products_of
from foveal.prefill.schedule import Schedule, item_at
from foveal.runtime.arguments import View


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
    block, live = work.block, token >= 0
    start, head = block.token, block.kv_head
    out = load_plane(saved.out, start, token, head)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    if saved.grad_lse is not None:
        delta -= tl.load(request_rows(saved.grad_lse, start, token, head), live, 0.0)
    lse = tl.load(request_rows(saved.lse, start, token, head), live, -float("inf"))
    is_idle = (tl.abs(lse) == float("inf")) | ~work.is_request  # its gradients may be NaN
    shift, delta = tl.where(is_idle, float("inf"), lse * LOG2_E), tl.where(is_idle, 0.0, delta)
    noted = notes_end(notes, block.request, start, block.tokens, head) + (token - block.tokens)
    has_room = work.is_request & (
        token >= block.tokens - tl.cdiv(block.tokens, notes.tile) * notes.tile
    )
    tl.store(noted + notes.shift, shift, has_room)
    tl.store(noted + notes.delta, delta, has_room)
    return shift, delta


@triton.jit
def _store_sink_terms(
    terms: SinkTerms,
    sinks: View,
    block: Block,
    token: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
) -> None:
    """A sink is the score of a key whose value is zero."""
    sink = entry(sinks, block.kv_head, True).to(tl.float32) * LOG2_E
    weight = tl.exp2(tl.where(sink < shift, sink - shift, 0.0))  # both may be infinite
    pointers = request_rows(terms.view, block.token, token, block.kv_head) + terms.offset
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
    ROWS: tl.constexpr = schedule.block
    item = item_at(schedule, tl.program_id(0))
    if item.is_live:
        work = work_of(inputs, item, TILE)
        rows = describe_rows(inputs, work, tl.arange(0, ROWS))
        start, head = work.block.token, work.block.kv_head
        q = load_planes(factors.q, start, rows.token, head)
        grad_out = load_plane(factors.grad_out, start, rows.token, head)
        shift, delta = _take_notes(saved, notes, work, rows.token, grad_out)
        if sink_terms is not None:
            _store_sink_terms(sink_terms, inputs.sinks, work.block, rows.token, shift, delta)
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
                    inputs.dropout, work.block.request, head, rows.token, first - work.keys, TILE
                )
            grads = product_gradients(
                products, probs, grad_probs, delta[:, None], is_kept, inputs, rows
            )
            sums = add_products(sums, grads, keys)
        store_sums(results, sums, inputs.scoring.softmax_scale, start, rows.token, head)
