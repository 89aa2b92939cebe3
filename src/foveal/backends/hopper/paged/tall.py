"""Paged attention for blocks of 128 rows: one group of warps feeds two, which have 64 rows each.

The main loop is that of flash attention. Decodes take the way of short.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from foveal.backends.common.codec import widen_query
from foveal.backends.common.merge import Results, finish_rows
from foveal.backends.common.paged import Inputs, describe_rows, load_query
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.scheduler import Partition, Segment, chunk_at
from foveal.backends.common.scores import Rows, live_rows
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import mma_layout, whole_sectors
from foveal.backends.hopper.lazy_softmax import by_row
from foveal.backends.hopper.paged.feed import Feed, fill, is_short, make_feed, receive_segment
from foveal.backends.hopper.paged.short import attend_short
from foveal.backends.hopper.paged.tiles import Sizes
from foveal.backends.hopper.pingpong import (
    ROWS,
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
    take_turn,
    wait_last_pv,
    zero_acc,
)
from foveal.backends.hopper.pipeline import barrier
from foveal.backends.hopper.split_kv import acc_scratch_ptrs, store_q_tile


@gluon.jit
def _attend_tiles(
    results: Results,
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    started: gl.tensor,
    step: gl.tensor,
) -> LoopState:
    """For a chunk of one tile or more. The first is that of `step`, and has been `started`."""
    TILE: gl.constexpr = scorer.stride
    chunk = scorer.span
    sums = first_tile(pingpong, scorer, q, started, chunk.first * TILE, step)
    for tile in range(chunk.first + 1, chunk.stop, FLUSH_INTERVAL // TILE):
        count, peak = gl.minimum(FLUSH_INTERVAL // TILE, chunk.stop - tile), sums.softmax.row_max
        if tile > chunk.first + 1:
            gl.store(
                acc_scratch_ptrs(results, sums.acc_o, pingpong.warpgroup, opaque_zero(tile)),
                sums.acc_o,
            )
            sums = LoopState(sums.softmax, sums.probs, zero_acc(pingpong))
        sums = later_tiles(
            pingpong, scorer, q, sums, tile * TILE, count, step + tile - chunk.first - 1
        )
        if tile > chunk.first + 1:
            decay = by_row(lazy_softmax.row_scale_since(peak, sums.softmax), sums.acc_o)
            bank = gl.load(
                acc_scratch_ptrs(results, sums.acc_o, pingpong.warpgroup, opaque_zero(count))
            )
            sums = LoopState(sums.softmax, sums.probs, sums.acc_o + decay * bank)
    return sums


@gluon.jit
def _attend_chunk(
    results: Results,
    feed: Feed,
    pingpong: PingPong,
    scorer: Scorer,
    step: gl.tensor,
    is_last: gl.tensor,
    HOLDS: gl.constexpr,
) -> None:
    chunk, late = scorer.span, scorer.rows.exp_scale
    total, norm = zero_acc(pingpong), gl.zeros_like(late)
    log2_sum = norm - float("inf")
    if chunk.stop > chunk.first:
        q = query_at(pingpong, feed.q, pingpong.warpgroup + opaque_zero(step), HOLDS)
        started = issue_first_qk(pingpong, q, step)
        if HOLDS and is_last:
            pipeline.consumer_release(feed.q.pipe, 0)
        sums = _attend_tiles(results, pingpong, scorer, q, started, step)
        last = step + chunk.stop - chunk.first - 1
        added = issue_last_pv(pingpong, sums, last)
        if not HOLDS and is_last:
            pipeline.consumer_release(feed.q.pipe, 0)
        norm, log2_sum = finish(pingpong, sums.softmax, scorer.rows)
        total = wait_last_pv(pingpong, sums, added, last)
    first_row = pingpong.warpgroup * ROWS + opaque_zero(chunk.first)
    row = first_row + gl.arange(0, ROWS, norm.type.layout)
    total *= by_row(finish_rows(results, scorer.queries, chunk, row, norm, log2_sum), total)
    store_q_tile(results, scorer.queries, chunk, whole_sectors(total), first_row)


@gluon.jit
def _take_query(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    buffer: gl.shared_memory_descriptor,
    first: gl.tensor,
    IS_COPIED: gl.constexpr,
) -> Rows:
    """Make the buffer hold the rows from `first` on as an operand, and describe them."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, partition.block_n))
    STORED: gl.constexpr = inputs.q.ptr.dtype.element_ty
    unit = gl.full([ROWS], 1.0, gl.float32, BY_ROW)
    if not IS_COPIED or buffer.dtype != STORED:
        if segment.stop > segment.first:  # else the buffer is already the next segment's
            if IS_COPIED:
                q = buffer.load(LAYOUT).to(STORED, bitcast=True)
                parts, units = widen_query((q,), None, buffer.dtype)
                q = parts[0].to(buffer.dtype)
            else:
                nth = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None] + first
                column = gl.arange(0, inputs.width, gl.SliceLayout(0, LAYOUT))[None, :]
                q, units = load_query(inputs, partition.queries, segment.q_tile, nth, column)
            buffer.store(q)
            fence_async_shared()
            barrier()
            if len(units.shape):
                unit = gl.convert_layout(units, BY_ROW)
    row = gl.arange(0, ROWS, BY_ROW) + first
    return describe_rows(inputs, partition.queries, segment, row, unit)


@gluon.jit
def _attend_segment(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    feed: Feed,
    segment: Segment,
    step: gl.tensor,
    sizes: Sizes,
    pingpong: PingPong,
) -> None:
    """A group that has none of the rows only passes its turns and frees the stages."""
    zero = opaque_zero(step)
    if live_rows(partition.queries, segment.q_tile) > pingpong.warpgroup * ROWS:
        buffer, first = (
            feed.q.slices[0].index(pingpong.warpgroup + zero),
            pingpong.warpgroup * ROWS + zero,
        )
        rows = _take_query(inputs, partition, segment, buffer, first, sizes.can_copy_query)
        for nth in range(segment.chunks if partition.request_slots is not None else 1):
            chunk = chunk_at(partition, segment, nth)
            _attend_chunk(
                results, feed,
                pingpong,
                Scorer(inputs.scoring, partition.queries, chunk, rows, partition.block_n),
                step + chunk.first - segment.first, chunk.stop == segment.stop, sizes.holds_query,
            )  # fmt: skip
    elif segment.stop > segment.first:
        pipeline.consumer_release(feed.q.pipe, 0)
        for each in range(step, step + segment.stop - segment.first):
            take_turn(pingpong)
            pass_turn(pingpong)
            pipeline.consumer_release(feed.k.pipe, pipeline.consumer_wait(feed.k.pipe, each))
            pipeline.consumer_release(feed.v.pipe, pipeline.consumer_wait(feed.v.pipe, each))


@gluon.jit
def _attend(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    feed: Feed,
    sizes: Sizes,
    pingpong: PingPong,
) -> None:
    if pingpong.warpgroup == 1:
        pass_turn(pingpong)
    segments, queries, step = 0, 0, 0
    segment = receive_segment(feed, segments)
    while segment.chunks > 0:
        if partition.costs is not None and is_short(partition, segment):
            attend_short(inputs, partition, results, feed, segment, step, pingpong.warpgroup)
        else:
            if segment.stop > segment.first:
                pipeline.consumer_wait(feed.q.pipe, queries)
                queries += 1
            _attend_segment(inputs, partition, results, feed, segment, step, sizes, pingpong)
        segments, step = segments + 1, step + segment.stop - segment.first
        segment = receive_segment(feed, segments)


@gluon.jit
def paged_tall_kernel(inputs: Inputs, partition: Partition, results: Results, sizes: Sizes) -> None:
    feed = make_feed(inputs, partition, sizes)
    gl.warp_specialize(
        [
            (fill, (inputs, partition, feed, sizes)),
            (_attend, (inputs, partition, results, feed, sizes, PingPong(feed.k, feed.v, 0, True))),
            (_attend, (inputs, partition, results, feed, sizes, PingPong(feed.k, feed.v, 1, True))),
        ],
        [4, 4],
        [232, 232],
    )
