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
from foveal.backends.common.scores import QTile, Queries, visible_start, visible_stop
from foveal.backends.common.softmax import FLUSH_INTERVAL, reciprocal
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
    ROWS,
    WARPGROUPS,
    LoopState,
    PingPong,
    Scorer,
    finish,
    first_tile,
    issue_first_qk,
    issue_last_pv,
    later_tiles,
    pass_turn,
    query_at,
    serial_tile,
    wait_last_pv,
    zero_acc,
)


@gluon.jit
def _places(q_tile: QTile, total: gl.tensor, first: gl.tensor) -> tuple:
    """The tokens and the columns of a group's total, from the block's row `first` on."""
    row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout)) + first
    return q_tile.row + row, gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))


@gluon.jit
def _store(
    outputs: Outputs, q_tile: QTile, total: gl.tensor, factor: gl.tensor, first: gl.tensor
) -> None:
    out = whole_sectors((total * by_row(factor, total)).to(outputs.out.ptr.dtype.element_ty))
    token, column = _places(q_tile, out, first)
    store_out(outputs, q_tile, token, column, out)


@gluon.jit
def _attend_tiles(
    outputs: Outputs,
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    started: gl.tensor,
    step: gl.tensor,
) -> LoopState:
    """A block's, of which the first is that of `step`, and has been `started`."""
    TILE: gl.constexpr = -scorer.stride
    work = scorer.span
    sums = first_tile(pingpong, scorer, q, started, tile_start(work, work.first, TILE), step)
    for tile in range(work.first + 1, work.stop, FLUSH_INTERVAL // TILE):
        count, before = gl.minimum(FLUSH_INTERVAL // TILE, work.stop - tile), sums.softmax
        norm = as_rows(before.row_max, sums.acc_o)
        if tile > work.first + 1:
            norm = as_rows(finish(pingpong, before, scorer.rows)[0], sums.acc_o)
            at = _places(work.q_tile, sums.acc_o, pingpong.warpgroup * ROWS + opaque_zero(tile))
            put_aside(outputs, work.q_tile, at, sums.acc_o, norm)
            mean = (sums.acc_o * norm[:, None]).to(outputs.out.ptr.dtype.element_ty)
            total = sums.acc_o - mean.to(gl.float32) * reciprocal(norm)[:, None]
            sums = LoopState(before, sums.probs, total)
        first, last = tile_start(work, tile, TILE), step + tile - work.first - 1
        sums = later_tiles(pingpong, scorer, q, sums, first, count, last)
        if tile > work.first + 1:
            decay = as_rows(lazy_softmax.row_scale_since(before.row_max, sums.softmax), sums.acc_o)
            at = _places(work.q_tile, sums.acc_o, pingpong.warpgroup * ROWS + opaque_zero(count))
            aside = what_is_aside(outputs, work.q_tile, at, norm, decay)
            sums = LoopState(sums.softmax, sums.probs, sums.acc_o + aside)
    return sums


@gluon.jit
def _attend_long(
    inputs: Inputs, outputs: Outputs, feed: Feed, sizes: Sizes, pingpong: PingPong
) -> None:
    TILE: gl.constexpr = feed.k.slices[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, TILE))
    if pingpong.warpgroup == 1:
        pass_turn(pingpong)
    items, step = 0, 0
    work = receive_work(feed, items)
    while work.q_tile.tokens > 0:
        stage = pipeline.consumer_wait(feed.q.pipe, items)
        q = query_at(pingpong, feed.q, stage * WARPGROUPS + pingpong.warpgroup, sizes.holds_query)
        started = issue_first_qk(pingpong, q, step)
        if sizes.holds_query:
            pipeline.consumer_release(feed.q.pipe, stage)
        first_row = pingpong.warpgroup * ROWS + opaque_zero(step)
        rows = describe_rows(inputs, work, first_row + gl.arange(0, ROWS, BY_ROW))
        sums = _attend_tiles(
            outputs,
            pingpong,
            Scorer(inputs.scoring, inputs.queries, work, rows, -TILE),
            q,
            started,
            step,
        )
        if not sizes.holds_query:
            pipeline.consumer_release(feed.q.pipe, stage)
        items, step = items + 1, step + work.stop - work.first
        added = issue_last_pv(pingpong, sums, step - 1)
        norm, log2_sum = finish(pingpong, sums.softmax, rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        upcoming = receive_work(feed, items)
        total = wait_last_pv(pingpong, sums, added, step - 1)
        _store(outputs, work.q_tile, total, factor, first_row)
        work = upcoming


@gluon.jit
def _seen_by_group(queries: Queries, work: Work, GROUP: gl.constexpr) -> tuple:
    """The range of keys that some row of a group sees. If there is none, no tile meets it."""
    tokens, row = work.q_tile.tokens, work.q_tile.row + GROUP * ROWS
    start = visible_start(queries, work.keys, tokens, gl.maximum(row, 0), work.low)
    stop = visible_stop(queries, work.keys, tokens, row + ROWS - 1)
    return gl.where((row + ROWS > 0) & (stop > start), start, work.keys), stop


@gluon.jit
def _attend_short(inputs: Inputs, outputs: Outputs, feed: Feed, pingpong: PingPong) -> None:
    """For blocks that see few keys, which would run each part of the long loop about once.

    With half the code, it misses the instruction cache less. A group passes over the tiles that
    the mask hides from all its rows.
    """
    TILE: gl.constexpr = feed.k.slices[0].shape[-2]
    PRODUCTS: gl.constexpr = mma_layout(4, TILE)
    items, step = 0, 0
    work = receive_work(feed, items)
    while work.q_tile.tokens > 0:
        stage = pipeline.consumer_wait(feed.q.pipe, items)
        q = query_at(pingpong, feed.q, stage * WARPGROUPS + pingpong.warpgroup, False)
        first_row = pingpong.warpgroup * ROWS + opaque_zero(step)
        row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCTS))
        rows = describe_rows(inputs, work, row)
        start, stop = _seen_by_group(inputs.queries, work, pingpong.warpgroup)
        sums = lazy_softmax.unseen(gl.zeros([ROWS, TILE], gl.float32, PRODUCTS)), zero_acc(pingpong)
        has_begun = False
        for tile in range(work.first, work.stop):
            stages = (
                pipeline.consumer_wait(feed.k.pipe, step),
                pipeline.consumer_wait(feed.v.pipe, step),
            )
            first = tile_start(work, tile, TILE)
            if (first < stop) & (first + TILE > start):
                sums = serial_tile(
                    pingpong, Scorer(inputs.scoring, inputs.queries, work, rows, -TILE), q, sums,
                    first, stages, has_begun,
                )  # fmt: skip
                has_begun = True
            pipeline.consumer_release(feed.k.pipe, stages[0])
            pipeline.consumer_release(feed.v.pipe, stages[1])
            step += 1
        pipeline.consumer_release(feed.q.pipe, stage)
        norm, log2_sum = finish(pingpong, sums[0], rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        _store(outputs, work.q_tile, sums[1], factor, first_row)
        items += 1
        work = receive_work(feed, items)


@gluon.jit
def _attend(inputs: Inputs, outputs: Outputs, feed: Feed, sizes: Sizes, pingpong: PingPong) -> None:
    if sizes.is_short:
        _attend_short(inputs, outputs, feed, pingpong)
    else:
        _attend_long(inputs, outputs, feed, sizes, pingpong)


@gluon.jit
def flash_hopper_kernel(
    inputs: Inputs, schedule: Schedule, outputs: Outputs, maps: Maps, sizes: Sizes
) -> None:
    feed = make_feed(maps, sizes)
    gl.warp_specialize(
        [
            (_attend, (inputs, outputs, feed, sizes, PingPong(feed.k, feed.v, 0, False))),
            (_attend, (inputs, outputs, feed, sizes, PingPong(feed.k, feed.v, 1, False))),
            (take_items, (inputs, schedule, maps, feed)),
            (fetch_tiles, (maps, feed)),
        ],
        [4, 1, 1],
        [sizes.registers, sizes.feed_registers, sizes.feed_registers],
    )
