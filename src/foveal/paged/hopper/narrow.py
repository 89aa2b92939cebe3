"""Paged attention for blocks of 16 or 32 rows, which memory bounds.

Each of four warps takes a quarter of every tile's keys and keeps a softmax of its own, on mma.sync,
so nothing crosses warps until a segment's end. Tensors are [warp x row, column], and have the warps
as a batch axis only around the matmuls.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from foveal._hopper.start import prefetch_indices
from foveal._tile.codec import decode_fp8_pairs
from foveal._tile.planes import unzip, zip_planes
from foveal._tile.ptx import release_next_kernel, wait_for_previous_kernel
from foveal._tile.queries import live_rows
from foveal._tile.softmax import Softmax, merge_weights, reciprocal, softmax_finish, softmax_step
from foveal.paged.hopper.tiles import copy_tile, look_up, make_tiles
from foveal.paged.inputs import Inputs, describe_rows, load_query, tile_scores, value_type
from foveal.split.hopper import find_own_run
from foveal.split.partials import Results, finish_rows, store_out
from foveal.split.partition import Partition, Segment
from foveal.split.runs import next_segment

_WARPS = gl.constexpr(4)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [_WARPS.value, 1, 1], [1, 16, 8]))
_A, _B = (gl.constexpr(gl.DotOperandLayout(nth, _MMA.value, 2)) for nth in range(2))


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """[warp x row, column], where a warp's part is laid out as in LAYOUT."""
    return gl.zeros([_WARPS, ROWS, COLUMNS], gl.float32, LAYOUT).reshape(_WARPS * ROWS, COLUMNS)


@gluon.jit
def _batched(x: gl.tensor, LAYOUT: gl.constexpr, TURN: gl.constexpr = False) -> gl.tensor:
    x = x.reshape(_WARPS, x.shape[0] // _WARPS, x.shape[1])
    if TURN:
        x = x.permute(0, 2, 1)
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _dot(a: gl.tensor, b: gl.tensor, total: gl.tensor, TURN: gl.constexpr) -> gl.tensor:
    """Each warp's `total + a b`, or with the transpose of b."""
    product = mma_v2(_batched(a, _A), _batched(b, _B, TURN), _batched(total, _MMA))
    return product.reshape(total.shape)


@gluon.jit
def _load_planes(inputs: Inputs, tile: gl.shared_memory_descriptor, TURN: gl.constexpr) -> tuple:
    """[key, column] planes for `_dot`: one, or two for FP8."""
    KEYS: gl.constexpr = tile.shape[0] // _WARPS
    COLUMNS: gl.constexpr = tile.shape[1]
    if TURN:
        like = gl.zeros([_WARPS, COLUMNS, KEYS], gl.int16, _B).permute(0, 2, 1)
    else:
        like = gl.zeros([_WARPS, KEYS, COLUMNS], gl.int16, _B)
    planes: gl.tuple = (tile.load(like.reshape(tile.shape).type.layout),)
    if inputs.kv_fp8 is not None:
        planes = decode_fp8_pairs(planes[0], inputs.kv_fp8, True)
    return planes


@gluon.jit
def _indices(like: gl.tensor) -> tuple:
    """The rows and the columns of a tensor, to broadcast over it."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return row[:, None], gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value for each row, to broadcast over `like`."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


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
        copy_tile(inputs, inputs.k, partition.requests, segment, tiles[0], stage, tile, pages, BYTES)
        copy_tile(inputs, inputs.v, partition.requests, segment, tiles[1], stage, tile, pages, BYTES)
    async_copy.commit_group()


@gluon.jit
def _attend(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
) -> tuple:
    """Return each warp's normalised result, and its log-sum-exp."""
    ROWS: gl.constexpr = partition.queries.block
    TILE: gl.constexpr = partition.tile
    PLANES: gl.constexpr = 1 if inputs.kv_fp8 is None else 2
    TYPE: gl.constexpr = value_type(inputs.k.ptr.dtype)
    # Made here, so that the exchange at the segment's end can have their memory.
    tiles = make_tiles(inputs, STAGES, TILE), make_tiles(inputs, STAGES, TILE)
    ahead: gl.tuple = ()
    for nth in gl.static_range(STAGES):
        ahead = ahead + (
            look_up(partition.requests, segment, tiles[0], segment.first + nth, BYTES),
        )
    for nth in gl.static_range(STAGES - 1):
        _request_tile(
            inputs, partition, segment, tiles, nth, segment.first + nth, ahead[nth], BYTES
        )
    pages = ahead[STAGES - 1]

    row, column = _indices(zip_planes((_zeros(ROWS, inputs.width // PLANES, _A),) * PLANES))
    q, unit = load_query(inputs, partition.queries, segment.block, row % ROWS, column)
    q = unzip(q, PLANES)
    no_scores = _zeros(ROWS, TILE // _WARPS, _MMA)
    if len(unit.shape):
        unit = _by_row(unit, no_scores)
    row, key = _indices(no_scores)
    rows = describe_rows(inputs, partition.queries, segment, row % ROWS, unit)
    key += row // ROWS * (TILE // _WARPS)
    state = Softmax(gl.max(no_scores, 1) - float("inf"), gl.sum(no_scores, 1, keep_dims=True))
    no_total = _zeros(ROWS, inputs.width // PLANES, _MMA)
    totals, stage = (no_total,) * PLANES, 0
    for tile in range(segment.first, segment.stop):
        async_copy.wait_group(STAGES - 2)
        free = gl.where(stage == 0, STAGES, stage) - 1
        _request_tile(inputs, partition, segment, tiles, free, tile + (STAGES - 1), pages, BYTES)
        pages = look_up(partition.requests, segment, tiles[0], tile + STAGES, BYTES)
        keys, scores = _load_planes(inputs, tiles[0].index(stage), True), no_scores
        for nth in gl.static_range(PLANES):
            scores = _dot(q[nth], keys[nth], scores, True)
        scores = tile_scores(
            scores, inputs, partition.queries, segment, rows, tile * TILE, key, TILE
        )
        state, weights, decay = softmax_step(state, scores, 1, TYPE)
        values = _load_planes(inputs, tiles[1].index(stage), False)
        added: gl.tuple = ()
        for nth in gl.static_range(PLANES):
            # Tensor cores truncate as they accumulate, so each tile's sum starts from zero.
            total = _dot(weights, values[nth], no_total, False)
            added = added + (totals[nth] * _by_row(decay, total) + total,)
        totals, stage = added, gl.where(stage == STAGES - 1, 0, stage + 1)
    async_copy.wait_group(0)
    norm, log2_sum = softmax_finish(state, 1, TYPE)
    total = zip_planes(totals)
    return total * _by_row(norm, total), log2_sum


@gluon.jit
def _write(
    partition: Partition, results: Results, segment: Segment, means: gl.tensor, sums: gl.tensor
) -> None:
    """Merge the warps' results. A thread gets all four of eight neighbouring columns."""
    ROWS: gl.constexpr = results.block
    LANES: gl.constexpr = results.width // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [_WARPS, 1, 8], [1, 32 // LANES, LANES], [1, _WARPS, 1], [2, 1, 0]
    )
    sums = gl.convert_layout(sums.reshape(_WARPS, ROWS), gl.SliceLayout(2, LAYOUT))[:, :, None]
    means = gl.convert_layout(means.reshape(_WARPS, ROWS, results.width), LAYOUT)
    weight, peak, mass = merge_weights(sums, 0)
    total, peak, mass = gl.sum(means * weight, 0), gl.sum(peak, 0), gl.sum(mass, 0)
    row, column = _indices(total)
    queries, log2_sum = partition.queries, peak + gl.log2(mass)
    factor = finish_rows(results, queries, segment, row, reciprocal(mass), log2_sum)
    store_out(results, queries, segment, row, column, total * factor)


@gluon.jit
def paged_narrow_kernel(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
) -> None:
    prefetch_indices(partition.requests, partition.programs)
    wait_for_previous_kernel()
    release_next_kernel()
    cursor = find_own_run(partition)
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        if live_rows(partition.queries, segment.block) > 0:
            means, sums = _attend(inputs, partition, segment, STAGES, BYTES)
            _write(partition, results, segment, means, sums)
