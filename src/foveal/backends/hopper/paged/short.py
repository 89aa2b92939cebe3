"""A decode among tall blocks: all eight reading warps take its rows, and an eighth of each tile.

On wgmma, a group would work on 64 rows for it, and a tile would take longer than memory needs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.merge import Results, acc_scratch_base
from foveal.backends.common.paged import Inputs
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import named_barrier
from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.common.scores import live_rows
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.lazy_softmax import by_row
from foveal.backends.hopper.paged import warps
from foveal.backends.hopper.paged.feed import Feed
from foveal.backends.hopper.pingpong import WARPGROUPS
from foveal.backends.hopper.split_kv import acc_scratch_ptrs

_HANDED = gl.constexpr(8)  # a named barrier


@gluon.jit
def _write(partition: Partition, results: Results, feed: Feed, segment: Segment) -> None:
    """Merge what all the warps have left in the banks."""
    PARTS: gl.constexpr = feed.sums.shape[0]
    LAYOUT: gl.constexpr = warps.parts_layout(PARTS, warps.ROWS, results.width, 4)
    BY_ROW: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    part = gl.arange(0, PARTS, gl.SliceLayout(1, BY_ROW))[:, None]
    row = gl.arange(0, warps.ROWS, gl.SliceLayout(0, BY_ROW))[None, :] + opaque_zero(segment.first)
    column = gl.arange(0, results.width, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))
    rows = (gl.program_id(0) * PARTS + part) * warps.ROWS + row
    pointers = (acc_scratch_base(results) + rows * results.width)[:, :, None] + column[None, :][
        None, :, :
    ]
    means = gl.load(pointers, (row < live_rows(partition.queries, segment.q_tile))[:, :, None], 0.0)
    warps.write(partition, results, segment, means, feed.sums.load(BY_ROW))


@gluon.jit
def attend_short(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    feed: Feed,
    segment: Segment,
    step: gl.tensor,
    NTH: gl.constexpr,
) -> None:
    """`step` is that of the segment's first tile, and NTH the group of warps."""
    KEYS: gl.constexpr = partition.block_n // WARPGROUPS
    q, sums = warps.begin(inputs, partition, segment, feed.k.slices[0].index(0).slice(0, KEYS))
    for tile in range(segment.first, segment.stop):
        stage = pipeline.consumer_wait(feed.k.pipe, step)
        keys, first = (
            feed.k.slices[0].index(stage).slice(NTH * KEYS, KEYS),
            tile * partition.block_n,
        )
        scores = warps.score(inputs, partition, segment, q, keys, first + NTH * KEYS)
        pipeline.consumer_release(feed.k.pipe, stage)
        values = (
            feed.v.slices[0]
            .index(pipeline.consumer_wait(feed.v.pipe, step))
            .slice(NTH * KEYS, KEYS)
        )
        sums = warps.gather(partition, q, sums, scores, values)
        pipeline.consumer_release(feed.v.pipe, stage)
        step += 1
    means, log2_sums = warps.end(q, sums)
    row = gl.arange(0, means.shape[0], log2_sums.type.layout) % warps.ROWS
    live = by_row(row < live_rows(partition.queries, segment.q_tile), means)
    gl.store(acc_scratch_ptrs(results, means, NTH, opaque_zero(step)), means, live)
    feed.sums.slice(4 * NTH, 4).store(log2_sums.reshape(4, warps.ROWS))
    if NTH == 0:
        named_barrier("sync", _HANDED, 128 * WARPGROUPS)
        _write(partition, results, feed, segment)
    else:
        named_barrier("arrive", _HANDED, 128 * WARPGROUPS)
