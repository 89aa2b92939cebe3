"""Paged attention for blocks of 128 rows: one group of warps feeds two, which have 64 rows each.

A group takes a tile's softmax while the tensor cores take the tile before's values.
Decodes take the way of short.py.

The kernel does not start early, and does not release the merge early. Neither has room beside the
other, and the blocks would land on whichever processors happen to finish first.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal._hopper import ring
from foveal._hopper.api import barrier
from foveal._hopper.operands import as_operand, mma_layout, whole_sectors
from foveal._hopper.rows import by_row, row_max
from foveal._tile.codec import widen_query
from foveal._tile.locate import opaque_zero
from foveal._tile.queries import live_rows
from foveal._tile.scores import Rows, finish, tile_scores
from foveal._tile.softmax import LAP_KEYS, Softmax, as_weights, finite_shift, fused_softmax_step
from foveal.paged.hopper.feed import (
    Feed,
    fill,
    is_short,
    make_feed,
    receive_segment,
    release,
)
from foveal.paged.hopper.short import attend_short
from foveal.paged.hopper.tiles import Sizes
from foveal.paged.inputs import Inputs, describe_rows, load_query
from foveal.split.hopper import banked, store_block
from foveal.split.partials import Results, finish_rows
from foveal.split.partition import Partition, Segment
from foveal.split.runs import chunk_at

MEAN_REGISTERS = 168  # of a thread at the launch; `fill` gets what the others leave
_ROWS = gl.constexpr(64)  # of a group


class _Query(NamedTuple):
    """A group's part of a segment."""

    buffer: Any
    rows: Rows
    lead: Any  # of a tile's step in the rings over its number
    stop: Any  # the segment's


@gluon.jit
def _start_scores(feed: Feed, q: _Query, step: gl.tensor) -> gl.tensor:
    """The keys must have landed."""
    TILE: gl.constexpr = feed.k.stages.shape[1]
    keys = feed.k.stages.index(ring.stage_of(feed.k.ring.full, step)).permute((1, 0))
    zeros = gl.zeros([_ROWS, TILE], gl.float32, mma_layout(4, TILE))
    return warpgroup_mma(q.buffer, keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _start_values(feed: Feed, weights: gl.tensor, total: gl.tensor, step: gl.tensor) -> gl.tensor:
    values = feed.v.stages.index(ring.stage_of(feed.v.ring.full, step))
    return warpgroup_mma(weights, values, total, is_async=True)


@gluon.jit
def _weigh(
    inputs: Inputs,
    partition: Partition,
    chunk: Segment,
    q: _Query,
    state: Softmax,
    products: gl.tensor,
    tile: gl.tensor,
) -> tuple:
    TILE: gl.constexpr = partition.tile
    key = gl.arange(0, TILE, gl.SliceLayout(0, products.type.layout))[None, :]
    scores = tile_scores(
        products, inputs.scoring, partition.queries, chunk, q.rows, tile * TILE, key, TILE
    )
    return fused_softmax_step(state, scores, row_max(scores), q.rows.late)


@gluon.jit
def _attend_tiles(
    inputs: Inputs,
    partition: Partition,
    feed: Feed,
    chunk: Segment,
    q: _Query,
    state: Softmax,
    first: gl.tensor,
    stop: gl.tensor,
) -> tuple:
    """Return the state after these tiles, of which there is at least one, and their own sum."""
    TOTAL: gl.constexpr = mma_layout(4, inputs.width)
    step = first + q.lead
    ring.wait_full(feed.k.ring, step)
    fence_async_shared()
    products = warpgroup_mma_wait(0, deps=[_start_scores(feed, q, step)])
    release(feed.k, step)
    state, probs, _ = _weigh(inputs, partition, chunk, q, state, products, first)
    weights = as_operand(as_weights(probs, feed.v.stages.dtype), TOTAL)
    total = gl.zeros([_ROWS, inputs.width], gl.float32, TOTAL)
    ring.wait_full(feed.v.ring, step)
    for tile in range(first + 1, stop):
        ring.wait_full(feed.k.ring, step + 1)
        fence_async_shared()
        started = _start_scores(feed, q, step + 1), _start_values(feed, weights, total, step)
        products = warpgroup_mma_wait(1, deps=[started[0]])
        release(feed.k, step + 1)
        state, probs, decay = _weigh(inputs, partition, chunk, q, state, products, tile)
        # This loop also keeps ptxas from moving the next wait ahead of the softmax.
        ring.wait_full(feed.v.ring, step + 1)
        total, weights = warpgroup_mma_wait(0, deps=[started[1], weights])
        release(feed.v, step)
        weights = as_operand(as_weights(probs, feed.v.stages.dtype), TOTAL)
        total, step = total * by_row(decay, total), step + 1
    fence_async_shared()
    total = _start_values(feed, weights, total, step)
    if stop == q.stop:
        release(feed.q, opaque_zero(step))
    total = warpgroup_mma_wait(0, deps=[total, weights])[0]
    release(feed.v, step)
    return state, total


@gluon.jit
def _attend_chunk(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    feed: Feed,
    chunk: Segment,
    q: _Query,
    NTH: gl.constexpr,
) -> None:
    LAP: gl.constexpr = LAP_KEYS // partition.tile
    SCORES: gl.constexpr = mma_layout(4, partition.tile)
    peak = gl.full([_ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    state = Softmax(peak, gl.zeros([_ROWS, 1], gl.float32, SCORES))
    total = gl.zeros([_ROWS, inputs.width], gl.float32, mma_layout(4, inputs.width))
    for first in range(chunk.first, chunk.stop, LAP):
        stop, peak, zero = gl.minimum(first + LAP, chunk.stop), state.peak, opaque_zero(first)
        state, total = _attend_tiles(inputs, partition, feed, chunk, q, state, first, stop)
        if first > chunk.first:
            decay = gl.exp2((peak - finite_shift(state.peak)) * q.rows.late)
            total += by_row(decay, total) * gl.load(banked(results, total, NTH, zero))
        if stop < chunk.stop:
            gl.store(banked(results, total, NTH, zero), total)
    norm, log2_sum = finish(state, q.rows, feed.v.stages.dtype)
    first_row = NTH * _ROWS + opaque_zero(chunk.first)
    row = first_row + gl.arange(0, _ROWS, norm.type.layout)
    total *= by_row(finish_rows(results, partition.queries, chunk, row, norm, log2_sum), total)
    store_block(results, partition.queries, chunk, whole_sectors(total), first_row)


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
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, partition.tile))
    STORED: gl.constexpr = inputs.q.ptr.dtype.element_ty
    unit = gl.full([_ROWS], 1.0, gl.float32, BY_ROW)
    if not IS_COPIED or buffer.dtype != STORED:
        if segment.stop > segment.first:  # else the buffer is already the next segment's
            if IS_COPIED:
                q = buffer.load(LAYOUT).to(STORED, bitcast=True)
                parts, units = widen_query((q,), None, buffer.dtype)
                q = parts[0].to(buffer.dtype)
            else:
                nth = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))[:, None] + first
                column = gl.arange(0, inputs.width, gl.SliceLayout(0, LAYOUT))[None, :]
                q, units = load_query(inputs, partition.queries, segment.block, nth, column)
            buffer.store(q)
            fence_async_shared()
            barrier()
            if len(units.shape):
                unit = gl.convert_layout(units, BY_ROW)
    row = gl.arange(0, _ROWS, BY_ROW) + first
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
    NTH: gl.constexpr,
) -> None:
    """A group that has none of the rows only frees the stages."""
    zero = opaque_zero(step)
    if live_rows(partition.queries, segment.block) > NTH * _ROWS:
        buffer, first = feed.q.stages.index(NTH + zero), NTH * _ROWS + zero
        rows = _take_query(inputs, partition, segment, buffer, first, sizes.can_copy_query)
        q = _Query(buffer, rows, step - segment.first, segment.stop)
        for nth in range(segment.chunks if partition.request_slots is not None else 1):
            chunk = chunk_at(partition, segment, nth)
            _attend_chunk(inputs, partition, results, feed, chunk, q, NTH)
    elif segment.stop > segment.first:
        release(feed.q, zero)
        for each in range(step, step + segment.stop - segment.first):
            ring.release(feed.k.ring, ring.wait_full(feed.k.ring, each))
            ring.release(feed.v.ring, ring.wait_full(feed.v.ring, each))


@gluon.jit
def _attend(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    feed: Feed,
    sizes: Sizes,
    NTH: gl.constexpr,
) -> None:
    segments, queries, step = 0, 0, 0
    segment = receive_segment(feed, segments)
    while segment.chunks > 0:
        if partition.costs is not None and is_short(partition, segment):
            attend_short(inputs, partition, results, feed, segment, step, NTH)
        else:
            if segment.stop > segment.first:
                ring.wait_full(feed.q.ring, queries)
                queries += 1
            _attend_segment(inputs, partition, results, feed, segment, step, sizes, NTH)
        segments, step = segments + 1, step + segment.stop - segment.first
        segment = receive_segment(feed, segments)


@gluon.jit
def paged_tall_kernel(inputs: Inputs, partition: Partition, results: Results, sizes: Sizes) -> None:
    REGISTERS: gl.constexpr = 216 if inputs.width <= 128 else 232
    feed = make_feed(inputs, partition, sizes)
    gl.warp_specialize(
        [
            (fill, (inputs, partition, feed, sizes)),
            (_attend, (inputs, partition, results, feed, sizes, gl.constexpr(0))),
            (_attend, (inputs, partition, results, feed, sizes, gl.constexpr(1))),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
