"""Paged attention for blocks of 128 rows: one group of warps feeds two, which have 64 rows each.

A group takes a tile's softmax while the tensor cores take the tile before's values. If a block has
at most 64 rows, as a decode's has, the groups take the same rows and every other tile.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal._hopper import ring
from foveal._hopper.api import barrier
from foveal._hopper.operands import as_operand, mma_layout, whole_sectors
from foveal._hopper.rows import by_row, row_max
from foveal._tile.codec import widen_query
from foveal._tile.locate import opaque_zero
from foveal._tile.ptx import named_barrier
from foveal._tile.queries import live_rows
from foveal._tile.softmax import Softmax, as_weights, finite_shift, fused_softmax_step, merge_two
from foveal.paged.hopper.feed import (
    Feed,
    Stream,
    fill,
    make_feed,
    receive_segment,
    release,
    tile_stride,
)
from foveal.paged.hopper.tiles import Sizes
from foveal.paged.inputs import Inputs, Rows, describe_rows, finish, load_query, tile_scores
from foveal.split.hopper import LAP_KEYS, banked, store_block
from foveal.split.partials import Results, finish_rows
from foveal.split.partition import Partition, Segment
from foveal.split.runs import chunk_at

MEAN_REGISTERS = 168  # of a thread at the launch; `fill` gets what the others leave
_ROWS = gl.constexpr(64)  # of a group
_HANDED = gl.constexpr(8)  # a named barrier


class _Query(NamedTuple):
    """A group's part of a segment."""

    buffer: Any
    rows: Rows
    stride: Any  # between the group's tiles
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
def _release(stream: Stream, step: gl.tensor, stride: gl.tensor) -> None:
    """For both groups, if they take turns."""
    empty = stream.ring.empty.index(ring.stage_of(stream.ring.empty, step))
    barrier()
    if stride == 1:
        mbarrier.arrive(empty)
    else:
        mbarrier.arrive(empty, count=2)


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
    scores = tile_scores(products, inputs, partition.queries, chunk, q.rows, tile * TILE, key, TILE)
    return fused_softmax_step(state, scores, row_max(scores), q.rows.late)


@gluon.jit
def _attend_tiles(
    inputs: Inputs,
    partition: Partition,
    feed: Feed,
    chunk: Segment,
    q: _Query,
    state: Softmax,
    total: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
) -> tuple:
    """Return the state and the total after these tiles, of which there is at least one."""
    TOTAL: gl.constexpr = total.type.layout
    step = first + q.lead
    ring.wait_full(feed.k.ring, step)
    fence_async_shared()
    products = warpgroup_mma_wait(0, deps=[_start_scores(feed, q, step)])
    _release(feed.k, step, q.stride)
    state, probs, decay = _weigh(inputs, partition, chunk, q, state, products, first)
    weights = as_operand(as_weights(probs, feed.v.stages.dtype), TOTAL)
    total *= by_row(decay, total)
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
    if stop + q.stride > q.stop:
        release(feed.q, opaque_zero(step))
    total = warpgroup_mma_wait(0, deps=[total, weights])[0]
    _release(feed.v, step, q.stride)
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
) -> tuple:
    """Return the sum over the group's tiles, and `finish` of its softmax."""
    LAP: gl.constexpr = LAP_KEYS // partition.tile
    SCORES: gl.constexpr = mma_layout(4, partition.tile)
    peak = gl.full([_ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    state = Softmax(peak, gl.zeros([_ROWS, 1], gl.float32, SCORES))
    total = gl.zeros([_ROWS, inputs.width], gl.float32, mma_layout(4, inputs.width))
    begin = chunk.first + NTH * (q.stride - 1)
    for first in range(begin, chunk.stop, LAP):
        stop, peak, zero = gl.minimum(first + LAP, chunk.stop), state.peak, opaque_zero(first)
        total = gl.zeros([_ROWS, inputs.width], gl.float32, mma_layout(4, inputs.width))
        # Groups that take turns overlap each other, and must not hold a stage for two tiles' time.
        for tile in range(first, stop, gl.where(q.stride > 1, q.stride, LAP)):
            end = gl.where(q.stride > 1, tile + 1, stop)
            state, total = _attend_tiles(inputs, partition, feed, chunk, q, state, total, tile, end)
        if first > begin:
            decay = gl.exp2((peak - finite_shift(state.peak)) * q.rows.late)
            total += by_row(decay, total) * gl.load(banked(results, total, NTH, zero))
        if stop < chunk.stop:
            gl.store(banked(results, total, NTH, zero), total)
    norm, log2_sum = finish(state, q.rows, feed.v.stages.dtype)
    return total, norm, log2_sum


@gluon.jit
def _write(
    partition: Partition,
    results: Results,
    feed: Feed,
    chunk: Segment,
    found: gl.tuple,
    stride: gl.tensor,
    NTH: gl.constexpr,
) -> None:
    """If the groups took turns, the second hands its result to the first through its bank."""
    total, norm, log2_sum = found
    zero = opaque_zero(chunk.first)
    row = gl.arange(0, _ROWS, norm.type.layout) + (NTH * _ROWS + zero)
    live = by_row(row - NTH * _ROWS < live_rows(partition.queries, chunk.block), total)
    if partition.request_slots is None and NTH == 1 and stride > 1:
        gl.store(banked(results, total, 1, zero), total * by_row(norm, total), live)
        feed.sums.store(log2_sum)
        named_barrier("arrive", _HANDED, 256)
    else:
        if partition.request_slots is None and NTH == 0 and stride > 1:
            named_barrier("sync", _HANDED, 256)
            own, other, log2_sum = merge_two(log2_sum, feed.sums.load(norm.type.layout))
            handed = gl.load(banked(results, total, 1, zero), live, 0.0)
            total = total * by_row(own * norm, total) + handed * by_row(other, total)
            norm = gl.full(norm.shape, 1.0, gl.float32, norm.type.layout)
        total *= by_row(finish_rows(results, partition.queries, chunk, row, norm, log2_sum), total)
        store_block(results, partition.queries, chunk, whole_sectors(total), NTH * _ROWS + zero)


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
        stop, zero = step + segment.stop - segment.first, opaque_zero(step)
        stride = tile_stride(partition, segment)
        first_row = NTH * _ROWS * (2 - stride)
        if stop > step:
            ring.wait_full(feed.q.ring, queries)
            queries += 1
        if live_rows(partition.queries, segment.block) > first_row:
            buffer = feed.q.stages.index(NTH + zero)
            rows = _take_query(
                inputs, partition, segment, buffer, first_row + zero, sizes.can_copy_query
            )
            q = _Query(buffer, rows, stride, step - segment.first, segment.stop)
            for nth in range(segment.chunks if partition.request_slots is not None else 1):
                chunk = chunk_at(partition, segment, nth)
                found = _attend_chunk(inputs, partition, results, feed, chunk, q, NTH)
                _write(partition, results, feed, chunk, found, stride, NTH)
        elif stop > step:
            release(feed.q, zero)
            for each in range(step, stop):
                ring.release(feed.k.ring, ring.wait_full(feed.k.ring, each))
                ring.release(feed.v.ring, ring.wait_full(feed.v.ring, each))
        segments, step = segments + 1, stop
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
