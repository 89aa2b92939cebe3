"""The gradients of the keys and values: a block of keys passes over the tokens that see it.

Seen from a key, the masks are those of a token with the window's sides exchanged, and ALiBi is the
same. So the schedule, the inputs and the work are those of the forward kernel with keys for rows.
"""

import triton
import triton.language as tl

from foveal.backends.common.softmax import as_weights, weight_unit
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
from foveal.prefill.inputs import Inputs, Work, describe_rows, tile_start, work_of
from foveal.prefill.planes import load_plane, load_planes, products_of
from foveal.prefill.schedule import Item, Schedule, item_at


@triton.jit
def _work_for(inputs: Inputs, item: Item, head: tl.tensor, TILE: tl.constexpr) -> Work:
    """Under a causal mask it is the first keys that most tokens see, so blocks go in that order."""
    nth = tl.cdiv(item.rows, inputs.queries.block) - 1 - item.nth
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
    block, start, head = work.block, work.key_start, work.block.kv_head
    rows = describe_rows(inputs, work, tl.arange(0, ROWS))
    end = notes_end(notes, block.request, start, work.keys, head)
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
            behind = block.row - block.tokens
            is_kept = kept_tile(inputs.dropout, block.request, head, token, behind, ROWS).T
            dropped = tl.where(is_kept, probs, 0.0)
        if len(value_sums) > 0:
            weights = as_weights(dropped, values.dtype)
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
    ROWS: tl.constexpr = schedule.block
    item = item_at(schedule, tl.program_id(0))
    if item.is_live:
        heads = inputs.group // schedule.group
        work = _work_for(inputs, item, item.head * heads, TILE)
        start, key = work.block.token, work.block.row + tl.arange(0, ROWS)
        keys = load_planes(factors.k, start, key, work.kv_head)
        values = load_plane(factors.v, start, key, work.kv_head)
        key_sums, value_sums = zero_sums(key_results, ROWS), zero_sums(value_results, ROWS)
        for nth in range(heads):
            own = _work_for(inputs, item, item.head * heads + nth, TILE)
            key_sums, value_sums = _add_head(
                inputs, own, factors, notes, keys, values, key_sums, value_sums, TILE
            )
        unit = weight_unit(values.dtype)
        if inputs.dropout is not None:
            unit /= 1.0 - inputs.dropout.rate
        store_sums(key_results, key_sums, inputs.scoring.softmax_scale, start, key, item.head)
        store_sums(value_results, value_sums, unit, start, key, item.head)
