"""Flash attention for blocks of 128 rows: two warps feed two groups of four."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.flash import (
    Inputs,
    Outputs,
    Work,
    describe_rows,
    finish_rows,
    put_aside,
    store_out,
    tile_start,
    what_is_aside,
)
from foveal.backends.common.flash_scheduler import Schedule
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.scores import Block, Queries, visible_start, visible_stop
from foveal.backends.common.softmax import LAP_KEYS, reciprocal
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import mma_layout, whole_sectors
from foveal.backends.hopper.flash.producer import (
    Feed,
    Maps,
    Sizes,
    fetch_tiles,
    make_feed,
    receive_work,
    take_items,
)
from foveal.backends.hopper.lazy_softmax import as_rows, by_row
from foveal.backends.hopper.pingpong import (
    GROUPS,
    ROWS,
    Scorer,
    Sums,
    Turns,
    finish,
    first_tile,
    last_total,
    later_tiles,
    lone_tile,
    no_total,
    pass_turn,
    query_at,
    start_products,
    start_values,
)


@gluon.jit
def _places(block: Block, total: gl.tensor, first: gl.tensor) -> tuple:
    """The tokens and the columns of a group's total, from the block's row `first` on."""
    row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout)) + first
    return block.row + row, gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))


@gluon.jit
def _store(
    outputs: Outputs, block: Block, total: gl.tensor, factor: gl.tensor, first: gl.tensor
) -> None:
    out = whole_sectors((total * by_row(factor, total)).to(outputs.out.ptr.dtype.element_ty))
    token, column = _places(block, out, first)
    store_out(outputs, block, token, column, out)


@gluon.jit
def _attend_tiles(
    outputs: Outputs, turns: Turns, scorer: Scorer, q: gl.tuple, started: gl.tensor, step: gl.tensor
) -> Sums:
    """A block's, of which the first is that of `step`, and has been `started`."""
    TILE: gl.constexpr = -scorer.stride
    work = scorer.span
    sums = first_tile(turns, scorer, q, started, tile_start(work, work.first, TILE), step)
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
            decay = as_rows(lazy_softmax.decay_since(before.peak, sums.softmax), sums.total)
            at = _places(work.block, sums.total, turns.group * ROWS + opaque_zero(count))
            aside = what_is_aside(outputs, work.block, at, norm, decay)
            sums = Sums(sums.softmax, sums.weights, sums.total + aside)
    return sums


@gluon.jit
def _attend_long(inputs: Inputs, outputs: Outputs, feed: Feed, sizes: Sizes, turns: Turns) -> None:
    TILE: gl.constexpr = feed.k.planes[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, TILE))
    if turns.group == 1:
        pass_turn(turns)
    items, step = 0, 0
    work = receive_work(feed, items)
    while work.block.tokens > 0:
        stage = pipeline.wait_full(feed.q.ring, items)
        q = query_at(turns, feed.q, stage * GROUPS + turns.group, sizes.holds_query)
        started = start_products(turns, q, step)
        if sizes.holds_query:
            pipeline.release(feed.q.ring, stage)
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
            pipeline.release(feed.q.ring, stage)
        items, step = items + 1, step + work.stop - work.first
        added = start_values(turns, sums, step - 1)
        norm, log2_sum = finish(turns, sums.softmax, rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        upcoming = receive_work(feed, items)
        total = last_total(turns, sums, added, step - 1)
        _store(outputs, work.block, total, factor, first_row)
        work = upcoming


@gluon.jit
def _seen_by_group(queries: Queries, work: Work, GROUP: gl.constexpr) -> tuple:
    """The range of keys that some row of a group sees. If there is none, no tile meets it."""
    tokens, row = work.block.tokens, work.block.row + GROUP * ROWS
    start = visible_start(queries, work.keys, tokens, gl.maximum(row, 0), work.low)
    stop = visible_stop(queries, work.keys, tokens, row + ROWS - 1)
    return gl.where((row + ROWS > 0) & (stop > start), start, work.keys), stop


@gluon.jit
def _attend_short(inputs: Inputs, outputs: Outputs, feed: Feed, turns: Turns) -> None:
    """For blocks that see few keys, which would run each part of the long loop about once.

    With half the code, it misses the instruction cache less. A group passes over the tiles that
    the mask hides from all its rows.
    """
    TILE: gl.constexpr = feed.k.planes[0].shape[-2]
    PRODUCTS: gl.constexpr = mma_layout(4, TILE)
    items, step = 0, 0
    work = receive_work(feed, items)
    while work.block.tokens > 0:
        stage = pipeline.wait_full(feed.q.ring, items)
        q = query_at(turns, feed.q, stage * GROUPS + turns.group, False)
        first_row = turns.group * ROWS + opaque_zero(step)
        row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCTS))
        rows = describe_rows(inputs, work, row)
        start, stop = _seen_by_group(inputs.queries, work, turns.group)
        sums = lazy_softmax.unseen(gl.zeros([ROWS, TILE], gl.float32, PRODUCTS)), no_total(turns)
        has_begun = False
        for tile in range(work.first, work.stop):
            stages = pipeline.wait_full(feed.k.ring, step), pipeline.wait_full(feed.v.ring, step)
            first = tile_start(work, tile, TILE)
            if (first < stop) & (first + TILE > start):
                sums = lone_tile(
                    turns, Scorer(inputs.scoring, inputs.queries, work, rows, -TILE), q, sums,
                    first, stages, has_begun,
                )  # fmt: skip
                has_begun = True
            pipeline.release(feed.k.ring, stages[0])
            pipeline.release(feed.v.ring, stages[1])
            step += 1
        pipeline.release(feed.q.ring, stage)
        norm, log2_sum = finish(turns, sums[0], rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        _store(outputs, work.block, sums[1], factor, first_row)
        items += 1
        work = receive_work(feed, items)


@gluon.jit
def _attend(inputs: Inputs, outputs: Outputs, feed: Feed, sizes: Sizes, turns: Turns) -> None:
    if sizes.is_short:
        _attend_short(inputs, outputs, feed, turns)
    else:
        _attend_long(inputs, outputs, feed, sizes, turns)


@gluon.jit
def flash_hopper_kernel(
    inputs: Inputs, schedule: Schedule, outputs: Outputs, maps: Maps, sizes: Sizes
) -> None:
    feed = make_feed(maps, sizes)
    gl.warp_specialize(
        [
            (_attend, (inputs, outputs, feed, sizes, Turns(feed.k, feed.v, 0, False))),
            (_attend, (inputs, outputs, feed, sizes, Turns(feed.k, feed.v, 1, False))),
            (take_items, (inputs, schedule, maps, feed)),
            (fetch_tiles, (maps, feed)),
        ],
        [4, 1, 1],
        [sizes.registers, sizes.feed_registers, sizes.feed_registers],
    )
