"""The group of four warps that walks a run of tall blocks, and feeds the others.

Through rings in shared memory it passes on each segment, its query, and its keys and values. It
widens FP8 to float16 on the way.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from foveal.backends.common.paged import Inputs, value_type, within
from foveal.backends.common.paged_kv import head_rows, opaque_zero
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait_and_fence
from foveal.backends.common.scheduler import DECODE_ROWS, Partition, Segment, next_segment
from foveal.backends.common.scores import QTile, live_rows, row_coords
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import widen_pairs
from foveal.backends.hopper.paged.tiles import (
    Sizes,
    copy_tile,
    look_up,
    make_sink,
    make_tiles,
    warm_table,
    watch_tile,
)
from foveal.backends.hopper.pingpong import ROWS, WARPGROUPS, Tiles
from foveal.backends.hopper.pipeline import (
    Channel,
    async_load,
    copy_layout,
    copy_range,
    make_channel,
    make_rows,
    receive,
    send,
)
from foveal.backends.hopper.split_kv import find_own_work_range, prefetch_indices

_MOST_STAGES = gl.constexpr(3)
# By which the merge is released. At the run's end, a mixed batch takes 6% longer on an H200.
_RELEASE_TILES = gl.constexpr(8)


class Feed(NamedTuple):
    segments: Channel  # one without chunks ends the run
    q: Tiles  # [group, row, column], which are one stage; filled if it `can_copy_query`
    k: Tiles  # [stage, key, column], in 16 bits
    v: Tiles
    sums: Any  # [warp, row], for `attend_short`


@gluon.jit
def _make_tiles(inputs: Inputs, STAGES: gl.constexpr, TILE: gl.constexpr) -> Tiles:
    tiles = make_rows(STAGES, TILE, inputs.width, value_type(inputs.k.ptr.dtype))
    return Tiles(
        pipeline.make_pipeline(STAGES, 128 if inputs.kv_fp8 is None else 1, WARPGROUPS), (tiles,)
    )


@gluon.jit
def make_feed(inputs: Inputs, partition: Partition, sizes: Sizes) -> Feed:
    gl.static_assert(sizes.stages <= _MOST_STAGES)
    q = make_rows(WARPGROUPS, ROWS, inputs.width, value_type(inputs.k.ptr.dtype))
    return Feed(
        make_channel(16, WARPGROUPS),
        Tiles(pipeline.make_pipeline(1, 128, WARPGROUPS), (q,)),
        _make_tiles(inputs, sizes.stages, partition.block_n),
        _make_tiles(inputs, sizes.stages, partition.block_n),
        gl.allocate_shared_memory(
            gl.float32, [4 * WARPGROUPS, DECODE_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
    )


@gluon.jit
def is_short(partition: Partition, segment: Segment) -> gl.tensor:
    """Whether a segment goes to `attend_short`, which loads its own query.

    With more tiles than stages, no reader can finish it before the other has left the one before.
    """
    found = segment.stop < 0
    if partition.costs is not None:
        rows = live_rows(partition.queries, segment.q_tile)
        found = (rows > 0) & (rows <= DECODE_ROWS) & (segment.stop - segment.first > _MOST_STAGES)
    return found


@gluon.jit
def receive_segment(feed: Feed, step: gl.tensor) -> Segment:
    x = receive(feed.segments, step, 13)
    q_tile = QTile(x[1], x[2], x[3], x[4], x[5])
    return Segment(q_tile, x[6], x[7], x[8], x[9], x[10], x[11], x[0], x[12])


@gluon.jit
def _send_segment(feed: Feed, step: gl.tensor, x: Segment) -> None:
    q_tile = x.q_tile.request, x.q_tile.token, x.q_tile.tokens, x.q_tile.kv_head, x.q_tile.row
    span = x.start, x.keys, x.low, x.first, x.stop, x.slot, x.chunk_bits
    send(feed.segments, step, (x.chunks,) + q_tile + span)


@gluon.jit
def _send_query(
    inputs: Inputs, partition: Partition, segment: Segment, q: Tiles, step: gl.tensor, sizes: Sizes
) -> None:
    """If it cannot be copied, the readers load it, and the ring only keeps them in step."""
    column = gl.arange(0, inputs.width, gl.SliceLayout(0, copy_layout(ROWS, False, 16)))[None, :]
    stage = pipeline.producer_acquire(q.pipe, step)
    if sizes.can_copy_query:
        for nth in range(WARPGROUPS):
            row = copy_range(ROWS, False) + (nth * ROWS + opaque_zero(step))
            row = gl.convert_layout(row, gl.SliceLayout(1, column.type.layout), assert_trivial=True)
            token, head, live = row_coords(partition.queries, segment.q_tile, row[:, None])
            rows = head_rows(inputs.q, segment.q_tile.token + token, head)
            rows = rows.to(gl.pointer_type(q.slices[0].dtype))
            async_load(
                q.slices[0].index(nth),
                rows + column,
                within(inputs, live, column),
                cache_modifier=".cg",
            )
    pipeline.producer_commit(q.pipe, stage)


@gluon.jit
def _widen(codes: gl.shared_memory_descriptor, tiles: Tiles, step: gl.tensor) -> None:
    """Pass on a tile of FP8 codes that has landed."""
    TILE: gl.constexpr = tiles.slices[0].shape[1]
    STEP: gl.constexpr = 4096 // tiles.slices[0].shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    source, stage = codes.index(step & 1), pipeline.producer_acquire(tiles.pipe, step)
    for first in gl.static_range(0, TILE, STEP):
        pairs = source.slice(first, STEP).load(LAYOUT)
        tiles.slices[0].index(stage).slice(first, STEP).store(widen_pairs(pairs))
    fence_async_shared()
    pipeline.arrive(tiles.pipe.full, stage)


@gluon.jit
def _send_tile(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    feed: Feed,
    landings: gl.tuple,
    tile: gl.tensor,
    pages: gl.tensor,
    step: gl.tensor,
    is_holding: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """FP8 is passed on a tile later, when it has landed."""
    caches, sent = (inputs.k, inputs.v), (feed.k, feed.v)
    for nth in gl.static_range(2):
        stage = step & 1
        if inputs.kv_fp8 is None:
            stage = pipeline.producer_acquire(sent[nth].pipe, step)
        copy_tile(
            inputs,
            caches[nth],
            partition.requests,
            segment,
            landings[nth],
            stage,
            tile,
            pages,
            BYTES,
        )
        if inputs.kv_fp8 is None:
            pipeline.producer_commit(sent[nth].pipe, stage)
        else:
            async_copy.commit_group()
            async_copy.wait_group(2)
            if is_holding:
                _widen(landings[nth], sent[nth], step - 1)


@gluon.jit
def _flush(
    inputs: Inputs, feed: Feed, landings: gl.tuple, step: gl.tensor, is_holding: gl.tensor
) -> None:
    """Pass on the last tile of FP8 when no other follows at once: the readers wait for it."""
    if inputs.kv_fp8 is not None:
        if is_holding:
            async_copy.wait_group(0)
            _widen(landings[0], feed.k, step - 1)
            _widen(landings[1], feed.v, step - 1)


@gluon.jit
def fill(inputs: Inputs, partition: Partition, feed: Feed, sizes: Sizes) -> None:
    """No other group touches global memory before it has received a segment from this one."""
    BYTES: gl.constexpr = sizes.copy_bytes
    landings = feed.k.slices[0], feed.v.slices[0]
    if inputs.kv_fp8 is not None:
        landings = make_tiles(inputs, partition, 2), make_tiles(inputs, partition, 2)
    sink = make_sink()
    prefetch_indices(partition.requests, partition.ctas)
    pdl_wait_and_fence()
    cursor = find_own_work_range(partition, HAS_ROOM=False)
    segments, queries, step, passed = 0, 0, 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        upcoming = look_up(partition.requests, segment, landings[0], segment.first, BYTES)
        _send_segment(feed, segments, segment)
        for tile in range(segment.first, segment.stop):
            warm_table(partition, segment, tile, sink)
            pages = upcoming
            upcoming = look_up(partition.requests, segment, landings[0], tile + 1, BYTES)
            _send_tile(
                inputs, partition, segment, feed, landings, tile, pages, step, step > passed, BYTES
            )
            watch_tile(partition.requests, segment, landings[0], tile, pages, BYTES)
            # The last query's place is free later than a stage is.
            if (tile == segment.first) & ~is_short(partition, segment):
                _send_query(inputs, partition, segment, feed.q, queries, sizes)
                queries += 1
            if step == _RELEASE_TILES:
                pdl_launch_dependents()
            step, passed = step + 1, step
        if segment.stop == segment.first or cursor.left <= 0:
            _flush(inputs, feed, landings, step, step > passed)
            passed = step
        segments += 1
    send(feed.segments, segments, (segments * 0,))
    pdl_launch_dependents()
    async_copy.commit_group()
    async_copy.wait_group(0)
