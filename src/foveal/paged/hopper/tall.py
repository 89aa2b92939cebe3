"""Paged attention for blocks of 128 rows: three groups of warps, joined by rings in shared memory.

    fetch    copies each tile of keys and of values, and widens FP8 to float16
    attend   two groups, each with 64 of the rows: S = Q K^T, the softmax step, O += P V

A group takes a tile's softmax while the tensor cores take the tile before's values. If a block has
at most 64 rows, as a decode's has, the second group only frees the stages, and memory bounds it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal._hopper import ring
from foveal._hopper.api import barrier
from foveal._hopper.copies import make_rows
from foveal._hopper.fp8 import widen_pairs
from foveal._hopper.operands import as_operand, mma_layout, whole_sectors
from foveal._hopper.start import Mailbox, make_mailbox, prefetch_indices, receive, send
from foveal._tile.locate import head_rows, opaque_zero
from foveal._tile.ptx import named_barrier, prefetch, release_next_kernel, wait_for_previous_kernel
from foveal._tile.queries import Block, Queries, live_rows, place
from foveal._tile.softmax import Softmax, as_weights, finite_shift, softmax_finish, softmax_step
from foveal.paged.hopper.tiles import copy_tile, look_up, make_tiles
from foveal.paged.inputs import Inputs, Rows, describe_rows, load_query, tile_scores, value_type
from foveal.split.hopper import LAP_KEYS, banked, find_own_run, store_block
from foveal.split.partials import Results, finish_rows
from foveal.split.partition import Cursor, Partition, Segment
from foveal.split.runs import chunk_at, next_segment

MEAN_REGISTERS = 168  # of a thread at the launch; `fetch` gets what the others leave
_ROWS = gl.constexpr(64)  # of a group
_TURNS = gl.constexpr(8)  # the first of two named barriers


class Stream(NamedTuple):
    """Keys or values."""

    ring: Any
    tiles: Any  # [stage, key, column], in 16 bits


class Shared(NamedTuple):
    run: Mailbox  # the first Cursor
    k: Stream
    v: Stream


@gluon.jit
def _request_query(inputs: Inputs, queries: Queries, block: Block) -> None:
    """Ask the L2 cache for the block's rows."""
    row = gl.arange(0, queries.block, gl.BlockedLayout([1], [32], [4], [0]))
    token, head, live = place(queries, block, row)
    rows = gl.where(live, head_rows(inputs.q, block.token + token, head), inputs.q.ptr)
    for column in gl.static_range(0, inputs.size, 64):
        prefetch(rows + column)


@gluon.jit
def _widen(codes: gl.shared_memory_descriptor, stream: Stream, step: gl.tensor) -> None:
    """Pass on a tile of FP8 codes that has landed."""
    TILE: gl.constexpr = stream.tiles.shape[1]
    WIDTH: gl.constexpr = stream.tiles.shape[2]
    STEP: gl.constexpr = 4096 // WIDTH
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    source = codes.index(step & 1)
    target = stream.tiles.index(ring.wait_empty(stream.ring, step))
    for first in gl.static_range(0, TILE, STEP):
        pairs = source.slice(first, STEP).load(LAYOUT)
        target.slice(first, STEP).store(widen_pairs(pairs))
    fence_async_shared()
    ring.signal(stream.ring.full, ring.stage_of(stream.ring.full, step))


@gluon.jit
def _fetch(inputs: Inputs, partition: Partition, shared: Shared, BYTES: gl.constexpr) -> None:
    """No other group touches global memory before it has received the run from this one."""
    caches, streams = (inputs.k, inputs.v), (shared.k, shared.v)
    landings = shared.k.tiles, shared.v.tiles
    if inputs.kv_fp8 is not None:
        landings = make_tiles(inputs, 2, partition.tile), make_tiles(inputs, 2, partition.tile)
    prefetch_indices(partition.requests, partition.programs)
    wait_for_previous_kernel()
    release_next_kernel()
    cursor = find_own_run(partition)
    send(shared.run, cursor)
    step = 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        upcoming = look_up(partition.requests, segment, landings[0], segment.first, BYTES)
        _request_query(inputs, partition.queries, segment.block)
        for tile in range(segment.first, segment.stop):
            pages, upcoming = upcoming, look_up(partition.requests, segment, landings[0], tile + 1, BYTES)
            for nth in gl.static_range(2):
                stage = step & 1
                if inputs.kv_fp8 is None:
                    stage = ring.wait_empty(streams[nth].ring, step)
                copy_tile(
                    inputs, caches[nth], partition.requests, segment, landings[nth], stage, tile, pages, BYTES
                )
                if inputs.kv_fp8 is None:
                    ring.publish_copies(streams[nth].ring, stage)
                else:
                    async_copy.commit_group()
                    async_copy.wait_group(2)
                    if step > 0:
                        _widen(landings[nth], streams[nth], step - 1)
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
    if inputs.kv_fp8 is not None:
        if step > 0:
            for nth in gl.static_range(2):
                _widen(landings[nth], streams[nth], step - 1)


@gluon.jit
def _start_scores(shared: Shared, q: gl.tensor, step: gl.tensor) -> gl.tensor:
    """The keys must have landed."""
    TILE: gl.constexpr = shared.k.tiles.shape[1]
    keys = shared.k.tiles.index(ring.stage_of(shared.k.ring.full, step)).permute((1, 0))
    zeros = gl.zeros([_ROWS, TILE], gl.float32, mma_layout(4, TILE))
    return warpgroup_mma(q, keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _start_values(
    shared: Shared, weights: gl.tensor, total: gl.tensor, step: gl.tensor
) -> gl.tensor:
    values = shared.v.tiles.index(ring.stage_of(shared.v.ring.full, step))
    return warpgroup_mma(weights, values, total, is_async=True)


@gluon.jit
def _release(stream: Stream, step: gl.tensor) -> None:
    ring.release(stream.ring, ring.stage_of(stream.ring.full, step))


@gluon.jit
def _by_row(x: gl.tensor, total: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _weigh(
    inputs: Inputs,
    partition: Partition,
    chunk: Segment,
    rows: Rows,
    state: Softmax,
    products: gl.tensor,
    tile: gl.tensor,
) -> tuple:
    """`softmax_step` of a tile. The weights stay in float32 until the last ones' registers are free."""
    TILE: gl.constexpr = partition.tile
    key = gl.arange(0, TILE, gl.SliceLayout(0, products.type.layout))[None, :]
    scores = tile_scores(products, inputs, partition.queries, chunk, rows, tile * TILE, key, TILE)
    return softmax_step(state, scores, 1, gl.float32)


@gluon.jit
def _attend_lap(
    inputs: Inputs,
    partition: Partition,
    shared: Shared,
    chunk: Segment,
    q: gl.tensor,
    rows: Rows,
    state: Softmax,
    tiles: gl.tuple,
    step: gl.tensor,
    NTH: gl.constexpr,
) -> tuple:
    """Return the state after range(*tiles), which is not empty, and the sum over just those."""
    total = gl.zeros([_ROWS, inputs.width], gl.float32, mma_layout(4, inputs.width))
    TOTAL: gl.constexpr = total.type.layout
    has_partner = live_rows(partition.queries, chunk.block) > _ROWS
    ring.wait_full(shared.k.ring, step)
    fence_async_shared()
    products = warpgroup_mma_wait(0, deps=[_start_scores(shared, q, step)])
    _release(shared.k, step)
    state, probs, _ = _weigh(inputs, partition, chunk, rows, state, products, tiles[0])
    weights = as_operand(as_weights(probs, q.dtype), TOTAL)
    ring.wait_full(shared.v.ring, step)
    for tile in range(tiles[0] + 1, tiles[1]):
        ring.wait_full(shared.k.ring, step + 1)
        if (inputs.tune & 4) == 0:
            fence_async_shared()
        if inputs.tune & 1:
            if has_partner:
                named_barrier("sync", _TURNS + NTH, 256)
        started = _start_scores(shared, q, step + 1), _start_values(shared, weights, total, step)
        if inputs.tune & 1:
            if has_partner:
                named_barrier("arrive", _TURNS + 1 - NTH, 256)
        products = warpgroup_mma_wait(1, deps=[started[0]])
        _release(shared.k, step + 1)
        state, probs, decay = _weigh(inputs, partition, chunk, rows, state, products, tile)
        # Its loop also keeps ptxas from moving the next wait ahead of the softmax.
        ring.wait_full(shared.v.ring, step + 1)
        total, weights = warpgroup_mma_wait(0, deps=[started[1], weights])
        _release(shared.v, step)
        weights = as_operand(as_weights(probs, q.dtype), TOTAL)
        total, step = total * _by_row(decay, total), step + 1
    fence_async_shared()
    total = warpgroup_mma_wait(0, deps=[_start_values(shared, weights, total, step), weights])[0]
    _release(shared.v, step)
    return state, total


@gluon.jit
def _attend_chunk(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    shared: Shared,
    chunk: Segment,
    q: gl.tensor,
    rows: Rows,
    step: gl.tensor,
    NTH: gl.constexpr,
) -> None:
    """`step` is that of the chunk's first tile."""
    LAP: gl.constexpr = LAP_KEYS // partition.tile
    SCORES: gl.constexpr = mma_layout(4, partition.tile)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    peak = gl.full([_ROWS], -float("inf"), gl.float32, BY_ROW)
    state = Softmax(peak, gl.zeros([_ROWS, 1], gl.float32, SCORES))
    total = gl.zeros([_ROWS, inputs.width], gl.float32, mma_layout(4, inputs.width))
    for first in range(chunk.first, chunk.stop, LAP):
        tiles, peak = (first, gl.minimum(first + LAP, chunk.stop)), state.peak
        state, total = _attend_lap(
            inputs, partition, shared, chunk, q, rows, state, tiles, step + first - chunk.first, NTH
        )
        bank = banked(results, total, NTH, opaque_zero(first))
        if first > chunk.first:
            total += _by_row(gl.exp2(peak - finite_shift(state.peak)), total) * gl.load(bank)
        if tiles[1] < chunk.stop:
            gl.store(bank, total)
    norm, log2_sum = softmax_finish(state, 1, q.dtype)
    row = NTH * _ROWS + opaque_zero(step)
    factor = finish_rows(
        results, partition.queries, chunk, row + gl.arange(0, _ROWS, BY_ROW), norm, log2_sum
    )
    store_block(
        results, partition.queries, chunk, whole_sectors(total * _by_row(factor, total)), row
    )


@gluon.jit
def _take_query(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    buffer: gl.shared_memory_descriptor,
    first: gl.tensor,
) -> Rows:
    """Put the rows from `first` on into the buffer, and describe them."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, partition.tile))
    row = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))[:, None] + first
    column = gl.arange(0, inputs.width, gl.SliceLayout(0, LAYOUT))[None, :]
    q, unit = load_query(inputs, partition.queries, segment.block, row, column)
    buffer.store(q)
    fence_async_shared()
    barrier()
    if len(unit.shape):
        unit = gl.convert_layout(unit, BY_ROW)[:, None]
    row = gl.arange(0, _ROWS, BY_ROW)[:, None] + first
    return describe_rows(inputs, partition.queries, segment, row, unit)


@gluon.jit
def _attend(
    inputs: Inputs, partition: Partition, results: Results, shared: Shared, NTH: gl.constexpr
) -> None:
    buffer = make_rows(1, _ROWS, inputs.width, value_type(inputs.k.ptr.dtype))
    request, at, left = receive(shared.run, 3)
    cursor, step = Cursor(request, at, left), 0
    if (inputs.tune & 1) != 0 and NTH == 1:
        named_barrier("arrive", _TURNS, 256)
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        if live_rows(partition.queries, segment.block) > NTH * _ROWS:
            q = buffer.index(opaque_zero(step))
            rows = _take_query(inputs, partition, segment, q, NTH * _ROWS + opaque_zero(step))
            for nth in range(segment.chunks):
                chunk = chunk_at(partition, segment, nth)
                at = step + chunk.first - segment.first
                if inputs.tune & 2:
                    _attend_chunk(
                        inputs,
                        partition,
                        results,
                        shared,
                        chunk,
                        q.load(gl.DotOperandLayout(0, mma_layout(4, partition.tile), 2)),
                        rows,
                        at,
                        NTH,
                    )
                else:
                    _attend_chunk(inputs, partition, results, shared, chunk, q, rows, at, NTH)
        else:
            for each in range(step, step + segment.stop - segment.first):
                ring.release(shared.k.ring, ring.wait_full(shared.k.ring, each))
                ring.release(shared.v.ring, ring.wait_full(shared.v.ring, each))
        step += segment.stop - segment.first


@gluon.jit
def _make_stream(inputs: Inputs, STAGES: gl.constexpr, TILE: gl.constexpr) -> Stream:
    tiles = make_rows(STAGES, TILE, inputs.width, value_type(inputs.k.ptr.dtype))
    return Stream(ring.make_ring(STAGES, 128 if inputs.kv_fp8 is None else 1, 2), tiles)


@gluon.jit
def paged_tall_kernel(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
) -> None:
    REGISTERS: gl.constexpr = 224
    keys = _make_stream(inputs, STAGES, partition.tile)
    shared = Shared(make_mailbox(), keys, _make_stream(inputs, STAGES, partition.tile))
    gl.warp_specialize(
        [
            (_fetch, (inputs, partition, shared, BYTES)),
            (_attend, (inputs, partition, results, shared, gl.constexpr(0))),
            (_attend, (inputs, partition, results, shared, gl.constexpr(1))),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
