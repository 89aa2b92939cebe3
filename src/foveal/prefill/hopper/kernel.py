"""Flash attention for blocks of 128 rows: two warps feed two groups of four, which take turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper import lazy, ring
from foveal._hopper.operands import mma_layout, whole_sectors
from foveal._hopper.rows import as_rows, by_row
from foveal._hopper.turns import (
    GROUPS,
    ROWS,
    Scorer,
    Sums,
    Turns,
    finish,
    first_tile,
    last_total,
    later_tiles,
    pass_turn,
    query_at,
    start_products,
    start_values,
)
from foveal._tile.locate import opaque_zero
from foveal._tile.queries import Block
from foveal._tile.softmax import LAP_KEYS, reciprocal
from foveal.prefill.hopper.feed import (
    Feed,
    Maps,
    Sizes,
    fetch_tiles,
    make_feed,
    receive_work,
    take_items,
)
from foveal.prefill.inputs import (
    Inputs,
    Outputs,
    describe_rows,
    finish_rows,
    put_aside,
    store_out,
    tile_start,
    what_is_aside,
)
from foveal.prefill.schedule import Schedule


@gluon.jit
def _places(block: Block, total: gl.tensor, first: gl.tensor) -> tuple:
    """The tokens and the columns of a group's total, from the block's row `first` on."""
    row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout)) + first
    return block.row + row, gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))


@gluon.jit
def _attend_tiles(
    outputs: Outputs, turns: Turns, scorer: Scorer, q: gl.tuple, started: gl.tensor, step: gl.tensor
) -> Sums:
    """A block's, of which the first is that of `step`, and has been `started`."""
    TILE: gl.constexpr = -scorer.stride
    work = scorer.span
    sums = first_tile(turns, scorer, started, tile_start(work, work.first, TILE), step)
    for tile in range(work.first + 1, work.stop, LAP_KEYS // TILE):
        count, before = gl.minimum(LAP_KEYS // TILE, work.stop - tile), sums.softmax
        norm = as_rows(before.peak, sums.total)
        if tile > work.first + 1:
            norm = as_rows(finish(turns, before, scorer.rows)[0], sums.total)
            at = _places(work.block, sums.total, turns.group * ROWS + opaque_zero(tile))
            put_aside(outputs, work.block, at, sums.total, norm)
            mean = (sums.total * norm[:, None]).to(outputs.out.ptr.dtype.element_ty)
            total = sums.total - mean.to(gl.float32) * reciprocal(norm)[:, None]
            sums = Sums(before, sums.weights, total)
        first, last = tile_start(work, tile, TILE), step + tile - work.first - 1
        sums = later_tiles(turns, scorer, q, sums, first, count, last)
        if tile > work.first + 1:
            decay = as_rows(lazy.decay_since(before.peak, sums.softmax), sums.total)
            at = _places(work.block, sums.total, turns.group * ROWS + opaque_zero(count))
            aside = what_is_aside(outputs, work.block, at, norm, decay)
            sums = Sums(sums.softmax, sums.weights, sums.total + aside)
    return sums


@gluon.jit
def _attend(inputs: Inputs, outputs: Outputs, feed: Feed, sizes: Sizes, turns: Turns) -> None:
    TILE: gl.constexpr = feed.k.planes[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, TILE))
    if turns.group == 1:
        pass_turn(turns)
    items, step = 0, 0
    work = receive_work(feed, items)
    while work.block.tokens > 0:
        stage = ring.wait_full(feed.q.ring, items)
        q = query_at(turns, feed.q, stage * GROUPS + turns.group, sizes.holds_query)
        started = start_products(turns, q, step)
        if sizes.holds_query:
            ring.release(feed.q.ring, stage)
        first_row = turns.group * ROWS + opaque_zero(step)
        rows = describe_rows(inputs, work, first_row + gl.arange(0, ROWS, BY_ROW))
        sums = _attend_tiles(
            outputs,
            turns,
            Scorer(inputs.scoring, inputs.queries, work, rows, -TILE),
            q,
            started,
            step,
        )
        if not sizes.holds_query:
            ring.release(feed.q.ring, stage)
        items, step = items + 1, step + work.stop - work.first
        added = start_values(turns, sums, step - 1)
        norm, log2_sum = finish(turns, sums.softmax, rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        upcoming = receive_work(feed, items)
        total = last_total(turns, sums, added, step - 1)
        out = whole_sectors((total * by_row(factor, total)).to(outputs.out.ptr.dtype.element_ty))
        token, column = _places(work.block, out, first_row)
        store_out(outputs, work.block, token, column, out)
        work = upcoming


@gluon.jit
def flash_hopper_kernel(
    inputs: Inputs, schedule: Schedule, outputs: Outputs, maps: Maps, sizes: Sizes
) -> None:
    REGISTERS: gl.constexpr = 232 if maps.v[0].block_shape[3] <= 128 else 240
    feed = make_feed(maps, sizes)
    gl.warp_specialize(
        [
            (_attend, (inputs, outputs, feed, sizes, Turns(feed.k, feed.v, 0, False))),
            (_attend, (inputs, outputs, feed, sizes, Turns(feed.k, feed.v, 1, False))),
            (take_items, (inputs, schedule, maps, feed)),
            (fetch_tiles, (maps, feed)),
        ],
        [4, 1, 1],
        [REGISTERS, 504 - 2 * REGISTERS, 504 - 2 * REGISTERS],
    )
