"""The portable back end of flash attention: Triton, for NVIDIA, AMD and the interpreter."""

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.scores import Rows, Scoring, finish, scale_rows, tile_scores
from foveal.backends.common.softmax import Softmax, as_weights, finite_shift, softmax_step
from foveal.prefill import ladder
from foveal.prefill.arguments import inputs_of, outputs_of, schedule_of, written_of
from foveal.prefill.dropout import kept_tile
from foveal.prefill.inputs import (
    Inputs,
    Outputs,
    Work,
    finish_rows,
    product_unit,
    put_aside,
    store_out,
    tile_start,
    what_is_aside,
    work_of,
)
from foveal.prefill.ladder import Loop
from foveal.prefill.operands import Operands
from foveal.prefill.planes import Plane, load_plane, load_planes, planes_of, products_of
from foveal.prefill.schedule import Schedule, item_at, order_launches
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


@triton.jit
def _attend_tiles(
    inputs: Inputs,
    work: Work,
    rows: Rows,
    q: tl.tuple,
    k: tl.tuple,
    v: Plane,
    sums: tl.tuple,
    tiles: tl.tuple,
    loop: Loop,
    MASKS: tl.constexpr,
) -> tuple:
    """Return `sums`, which are the softmax and the [row, column] total, after some more tiles.

    `tiles` are the first and their number, and then where they leave a gap and of how many.
    """
    TILE: tl.constexpr = loop.tile
    block, key = work.block, tl.arange(0, TILE)
    state, total = sums
    if tiles[1] > 0:  # a loop that may not run makes ptxas wait for each wgmma in turn
        for nth in range(tiles[1]):
            tile = tiles[0] + nth
            if MASKS:
                tile += tl.where(tile < tiles[2], 0, tiles[3])
            first = tile_start(work, tile, TILE)
            keys = load_planes(k, work.key_start, first + key, work.kv_head)
            values = load_plane(v, work.key_start, first + key, work.kv_head)
            scores = tile_scores(
                products_of(q, keys), inputs.scoring, inputs.queries, work, rows, first,
                key[None, :], TILE, MASKS,
            )  # fmt: skip
            state, probs, decay = softmax_step(
                state, scores, tl.max(scores, 1), 1, rows.late, values.dtype != tl.float32
            )
            if inputs.dropout is not None:
                place = block.request, block.kv_head, rows.token, first - work.keys
                probs = tl.where(kept_tile(inputs.dropout, *place, TILE), probs, 0.0)
            weights = as_weights(probs, values.dtype)
            if loop.starts_anew:
                total = tl.fma(
                    total, decay[:, None], tl.dot(weights, values, input_precision="ieee")
                )
            else:
                total = tl.dot(weights, values, total * decay[:, None])
    return state, total


@triton.jit
def _take_query(inputs: Inputs, work: Work, planes: tl.tuple, ROWS: tl.constexpr) -> tuple:
    """Return q and its Rows. q takes the scale's sign, or else every tile would count as masked."""
    scale = inputs.scoring.softmax_scale * product_unit(inputs, work)
    sign = tl.where(scale == 0, 0.0, tl.where(scale < 0, -1.0, 1.0))
    size = tl.where(scale == 0, 1.0, tl.abs(scale))
    rows = scale_rows(
        Scoring(size, inputs.scoring.softcap, inputs.scoring.slopes, inputs.scoring.is_plain),
        inputs.queries, work, tl.arange(0, ROWS), 1.0, 1.0,
    )  # fmt: skip
    q: tl.tuple = ()
    for nth in tl.static_range(len(planes)):
        plane = load_plane(planes[nth], work.block.token, rows.token, work.block.kv_head)
        q = q + ((plane.to(tl.float32) * sign).to(plane.dtype),)
    return q, rows


@triton.jit
def _attend_lap(
    inputs: Inputs,
    work: Work,
    rows: Rows,
    q: tl.tuple,
    k: tl.tuple,
    v: Plane,
    sums: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    loop: Loop,
) -> tuple:
    """Masked tiles have a loop of their own: a branch between two dots spoils their layouts."""
    TILE: tl.constexpr = loop.tile
    low = tl.minimum(tl.maximum(tl.cdiv(work.keys - rows.stop, TILE), first), stop)
    plain = tl.minimum(tl.maximum((work.keys - rows.start) // TILE, low), stop) - low
    around = first, stop - first - plain, low, plain
    sums = _attend_tiles(inputs, work, rows, q, k, v, sums, around, loop, True)
    return _attend_tiles(inputs, work, rows, q, k, v, sums, (low, plain), loop, False)


@triton.jit
def flash_attention_kernel(
    inputs: Inputs,
    schedule: Schedule,
    outputs: Outputs,
    q_planes: tl.tuple,
    k: tl.tuple,
    v: Plane,
    loop: Loop,
) -> None:
    ROWS: tl.constexpr = schedule.block
    WIDTH: tl.constexpr = v.width
    item = item_at(schedule, tl.program_id(0))
    if item.is_live:
        work = work_of(inputs, item, loop.tile)
        q, rows = _take_query(inputs, work, q_planes, ROWS)
        TYPE: tl.constexpr = q[0].dtype
        state = Softmax(tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS, 1], tl.float32))
        sums, column = (state, tl.zeros([ROWS, WIDTH], tl.float32)), tl.arange(0, WIDTH)
        if loop.lap is None:
            sums = _attend_lap(inputs, work, rows, q, k, v, sums, work.first, work.stop, loop)
        else:
            for first in range(work.first, work.stop, loop.lap):
                before, stop = sums[0], tl.minimum(first + loop.lap, work.stop)
                norm = finish(before, rows, TYPE)[0]
                if first > work.first:
                    at = rows.token + opaque_zero(first), column
                    put_aside(outputs, work.block, at, sums[1], norm)
                    tl.debug_barrier()
                    total = sums[1] - what_is_aside(outputs, work.block, at, norm, 1.0)
                    sums = Softmax(before.peak, tl.zeros_like(before.mass)), total
                sums = _attend_lap(inputs, work, rows, q, k, v, sums, first, stop, loop)
                if first > work.first:
                    at = rows.token + opaque_zero(stop), column
                    decay = tl.exp2((before.peak - finite_shift(sums[0].peak)) * rows.late)
                    total = sums[1] + what_is_aside(outputs, work.block, at, norm, decay)
                    sums = Softmax(sums[0].peak, sums[0].mass + before.mass * decay[:, None]), total
                    tl.debug_barrier()
        state, total = sums
        norm, log2_sum = finish(state, rows, TYPE)
        total *= finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)[:, None]
        store_out(outputs, work.block, rows.token, column, total)


def program(x: Operands, target: Target) -> Program:
    rung = ladder.choose(x, target)
    schedule = schedule_of(x, rung.rows, 2 * target.processors)
    loop = ladder.loop_of(x, target, rung.tile)
    arguments = inputs_of(x, rung.rows), schedule, outputs_of(x), *planes_of(x), loop
    attend = Launch(flash_attention_kernel, schedule.most_items, arguments, rung.options)
    launches = *order_launches(schedule, {}, written_of(x)), attend
    return Program(launches, schedule.scratch_bytes, str(rung))
