"""Paged attention for blocks of 16 rows, which memory bounds. The same warps copy and attend."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from foveal.backends.common.merge import Results
from foveal.backends.common.paged import Inputs
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait_and_fence
from foveal.backends.common.scheduler import Partition, Segment, next_segment
from foveal.backends.common.scores import live_rows
from foveal.backends.hopper.paged import warps
from foveal.backends.hopper.paged.tiles import (
    Sizes,
    copy_tile,
    look_up,
    make_sink,
    make_tiles,
    warm_table,
    watch_tile,
)
from foveal.backends.hopper.split_kv import find_own_work_range, prefetch_indices


@gluon.jit
def _request_tile(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    tiles: gl.tuple,
    stage: gl.tensor,
    tile: gl.tensor,
    pages: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    if tile < segment.stop:
        copy_tile(
            inputs, inputs.k, partition.requests, segment, tiles[0], stage, tile, pages, BYTES
        )
        copy_tile(
            inputs, inputs.v, partition.requests, segment, tiles[1], stage, tile, pages, BYTES
        )
        watch_tile(partition.requests, segment, tiles[0], tile, pages, BYTES)
    async_copy.commit_group()


@gluon.jit
def _attend(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
) -> tuple:
    """Return `warps.end` of the segment."""
    # Made here, so that the exchange at the segment's end can have their memory.
    tiles = make_tiles(inputs, partition, STAGES), make_tiles(inputs, partition, STAGES)
    sink = make_sink()
    ahead: gl.tuple = ()
    for nth in gl.static_range(STAGES):
        ahead = ahead + (
            look_up(partition.requests, segment, tiles[0], segment.first + nth, BYTES),
        )
    warm_table(partition, segment, segment.first, sink)
    for nth in gl.static_range(STAGES - 1):
        _request_tile(
            inputs, partition, segment, tiles, nth, segment.first + nth, ahead[nth], BYTES
        )
    pdl_launch_dependents()
    upcoming = ahead[STAGES - 1]
    q, sums = warps.begin(inputs, partition, segment, tiles[0].index(0))
    stage = 0
    for tile in range(segment.first, segment.stop):
        pages = upcoming
        # Ahead of the wait, or ptxas moves it behind the copies, which costs short calls 4 to 8%.
        upcoming = look_up(partition.requests, segment, tiles[0], tile + STAGES, BYTES)
        async_copy.wait_group(STAGES - 2)
        free = gl.where(stage == 0, STAGES, stage) - 1
        warm_table(partition, segment, tile + 1, sink)
        _request_tile(inputs, partition, segment, tiles, free, tile + (STAGES - 1), pages, BYTES)
        first = tile * partition.block_n
        scores = warps.score(inputs, partition, segment, q, tiles[0].index(stage), first)
        sums = warps.gather(partition, q, sums, scores, tiles[1].index(stage))
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    async_copy.wait_group(0)
    return warps.end(q, sums)


@gluon.jit
def paged_narrow_kernel(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    sizes: Sizes,
) -> None:
    PARTS: gl.constexpr = gl.num_warps() // partition.queries.packed_heads
    LAYOUT: gl.constexpr = warps.parts_layout(PARTS, results.block_m, results.width, gl.num_warps())
    prefetch_indices(partition.requests, partition.ctas)
    pdl_wait_and_fence()
    cursor = find_own_work_range(partition, HAS_ROOM=True)
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        if live_rows(partition.queries, segment.q_tile) > 0:
            means, sums = _attend(inputs, partition, segment, sizes.stages, sizes.copy_bytes)
            means = gl.convert_layout(means.reshape(PARTS, results.block_m, results.width), LAYOUT)
            sums = gl.convert_layout(
                sums.reshape(PARTS, results.block_m), gl.SliceLayout(2, LAYOUT)
            )
            warps.write(partition, results, segment, means, sums)
