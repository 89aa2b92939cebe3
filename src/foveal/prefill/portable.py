"""The portable back end of flash attention: Triton, for NVIDIA, AMD and the interpreter."""

import triton
import triton.language as tl

from foveal._runtime.launch import Launch, Program
from foveal._runtime.target import Target
from foveal._tile.scores import Rows, finish, tile_scores
from foveal._tile.softmax import Softmax, as_weights, finite_shift, fused_softmax_step
from foveal.prefill import ladder
from foveal.prefill.arguments import inputs_of, outputs_of, schedule_of
from foveal.prefill.dropout import kept_tile
from foveal.prefill.inputs import (
    Inputs,
    Outputs,
    Work,
    describe_rows,
    finish_rows,
    store_out,
    tile_start,
    work_of,
)
from foveal.prefill.operands import Operands
from foveal.prefill.planes import Plane, load_plane, load_planes, planes_of, products_of
from foveal.prefill.schedule import Schedule, item_at, order_launches


@triton.jit
def _attend_tiles(
    inputs: Inputs,
    work: Work,
    rows: Rows,
    q: tl.tuple,
    k: tl.tuple,
    v: Plane,
    state: Softmax,
    tiles: tl.tuple,
    TILE: tl.constexpr,
) -> tuple:
    """Return the state after `range(*tiles)`, and their own [row, column] sum."""
    WIDTH: tl.constexpr = v.width
    block, key = work.block, tl.arange(0, TILE)
    total = tl.zeros([q[0].shape[0], WIDTH], tl.float32)
    for tile in range(tiles[0], tiles[1]):
        first = tile_start(work, tile, TILE)
        keys = load_planes(k, work.key_start, first + key, work.kv_head)
        values = load_plane(v, work.key_start, first + key, work.kv_head)
        products = products_of(q, keys)
        scores = tile_scores(
            products, inputs.scoring, inputs.queries, work, rows, first, key[None, :], TILE
        )
        state, probs, decay = fused_softmax_step(state, scores, tl.max(scores, 1), rows.late)
        if inputs.dropout is not None:
            is_kept = kept_tile(
                inputs.dropout, block.request, block.kv_head, rows.token, first - work.keys, TILE
            )
            probs = tl.where(is_kept, probs, 0.0)
        weights = as_weights(probs, values.dtype)
        total = tl.dot(weights, values, total * decay[:, None], input_precision="ieee")
    return state, total


@triton.jit
def flash_attention_kernel(
    inputs: Inputs,
    schedule: Schedule,
    outputs: Outputs,
    q_planes: tl.tuple,
    k: tl.tuple,
    v: Plane,
    TILE: tl.constexpr,
    LAP: tl.constexpr,
) -> None:
    """A sum starts from zero every LAP tiles, or it would round a long tail of weights away."""
    ROWS: tl.constexpr = schedule.block
    WIDTH: tl.constexpr = v.width
    item = item_at(schedule, tl.program_id(0))
    if item.is_live:
        work = work_of(inputs, item, TILE)
        rows = describe_rows(inputs, work, tl.arange(0, ROWS))
        q = load_planes(q_planes, work.block.token, rows.token, work.block.kv_head)
        state = Softmax(tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS, 1], tl.float32))
        tiles = work.first, tl.minimum(work.first + LAP, work.stop)
        state, total = _attend_tiles(inputs, work, rows, q, k, v, state, tiles, TILE)
        for first in range(work.first + LAP, work.stop, LAP):
            peak, later = state.peak, (first, tl.minimum(first + LAP, work.stop))
            state, added = _attend_tiles(inputs, work, rows, q, k, v, state, later, TILE)
            total = total * tl.exp2((peak - finite_shift(state.peak)) * rows.late)[:, None] + added
        norm, log2_sum = finish(state, rows, q[0].dtype)
        total *= finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)[:, None]
        store_out(outputs, work.block, rows.token[:, None], tl.arange(0, WIDTH)[None, :], total)


def program(x: Operands, target: Target) -> Program:
    rung = ladder.choose(x, target)
    schedule = schedule_of(x, rung.rows, 2 * target.processors)
    constants = map(tl.constexpr, (rung.tile, ladder.lap_keys(x) // rung.tile))
    arguments = inputs_of(x, rung.rows), schedule, outputs_of(x), *planes_of(x), *constants
    attend = Launch(flash_attention_kernel, schedule.most_items, arguments, rung.options)
    return Program((*order_launches(schedule, {}), attend), schedule.scratch_bytes, str(rung))
