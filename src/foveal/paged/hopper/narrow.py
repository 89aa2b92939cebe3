"""Paged attention for blocks of 16 rows, which memory bounds.

Each warp takes one head of the bundle, or part of that head's keys, and keeps a softmax of its own
on mma.sync. So nothing crosses warps until a segment's end. Tensors are [warp x row, column], and
have the warps as a batch axis only around the matmuls.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from foveal._hopper.rows import by_row, row_max
from foveal._hopper.start import prefetch_indices
from foveal._tile.codec import decode_fp8_pairs
from foveal._tile.planes import unzip, zip_planes
from foveal._tile.ptx import release_next_kernel, wait_for_previous_kernel
from foveal._tile.queries import Queries, live_rows
from foveal._tile.softmax import Softmax, as_weights, fused_softmax_step, merge_weights, reciprocal
from foveal.paged.hopper.tiles import Sizes, copy_tile, look_up, make_sink, make_tiles, warm_table
from foveal.paged.inputs import Inputs, describe_rows, finish, load_query, tile_scores, value_type
from foveal.split.hopper import find_own_run
from foveal.split.partials import Results, finish_rows, store_out
from foveal.split.partition import Partition, Segment
from foveal.split.runs import next_segment


@gluon.constexpr_function
def _layout(warps: int, operand: int | None) -> gl.DotOperandLayout | gl.NVMMADistributedLayout:
    """Of operand 0 or 1, or of the accumulator."""
    total = gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    return total if operand is None else gl.DotOperandLayout(operand, total, 2)


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, OPERAND: gl.constexpr = None) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    zeros = gl.zeros([WARPS, ROWS, COLUMNS], gl.float32, _layout(WARPS, OPERAND))
    return zeros.reshape(WARPS * ROWS, COLUMNS)


@gluon.jit
def _batched(x: gl.tensor, OPERAND: gl.constexpr = None) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    x = x.reshape(WARPS, x.shape[0] // WARPS, x.shape[1])
    return gl.convert_layout(x, _layout(WARPS, OPERAND), assert_trivial=True)


@gluon.jit
def _dot(a: gl.tensor, b: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Each warp's `total + a b`."""
    return mma_v2(_batched(a, 0), b, _batched(total)).reshape(total.shape)


@gluon.jit
def _load_planes(
    inputs: Inputs, tile: gl.shared_memory_descriptor, BUNDLE: gl.constexpr, TURN: gl.constexpr
) -> tuple:
    """Each warp's [key, column] planes for `_dot`, or their transposes: one, or two for FP8."""
    WARPS: gl.constexpr = gl.num_warps()
    PARTS: gl.constexpr = WARPS // BUNDLE
    KEYS: gl.constexpr = tile.shape[0] // PARTS
    COLUMNS: gl.constexpr = tile.shape[1] // BUNDLE
    LAYOUT: gl.constexpr = _layout(WARPS, 1)
    if TURN:
        like = gl.zeros([WARPS, COLUMNS, KEYS], gl.int16, LAYOUT).permute(0, 2, 1)
    else:
        like = gl.zeros([WARPS, KEYS, COLUMNS], gl.int16, LAYOUT)
    like = like.reshape(PARTS, BUNDLE, KEYS, COLUMNS).permute(0, 2, 1, 3).reshape(tile.shape)
    x = tile.load(like.type.layout).reshape(PARTS, KEYS, BUNDLE, COLUMNS).permute(0, 2, 1, 3)
    x = x.reshape(WARPS, KEYS, COLUMNS)
    if TURN:
        x = x.permute(0, 2, 1)
    x = gl.convert_layout(x, LAYOUT, assert_trivial=True)
    planes: gl.tuple = (x,)
    if inputs.kv_fp8 is not None:
        planes = decode_fp8_pairs(x, inputs.kv_fp8, True)
    return planes


@gluon.jit
def _in_block(queries: Queries, row: gl.tensor) -> gl.tensor:
    """The rows of the block that the warps' rows are."""
    ROWS: gl.constexpr = queries.block // queries.bundle
    return row % ROWS * queries.bundle + row // ROWS % queries.bundle


@gluon.jit
def _indices(like: gl.tensor) -> tuple:
    """The rows and the columns of a tensor, to broadcast over it."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return row[:, None], gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]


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
    BUNDLE: gl.constexpr = partition.queries.bundle
    ROWS: gl.constexpr = partition.queries.block // BUNDLE
    KEYS: gl.constexpr = partition.tile * BUNDLE // gl.num_warps()
    TILE: gl.constexpr = partition.tile
    PLANES: gl.constexpr = 1 if inputs.kv_fp8 is None else 2
    TYPE: gl.constexpr = value_type(inputs.k.ptr.dtype)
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
    upcoming = ahead[STAGES - 1]

    row, column = _indices(zip_planes((_zeros(ROWS, inputs.width // PLANES, 0),) * PLANES))
    q, unit = load_query(
        inputs, partition.queries, segment.block, _in_block(partition.queries, row), column
    )
    q = unzip(q, PLANES)
    no_scores = _zeros(ROWS, KEYS)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, no_scores.type.layout)
    if len(unit.shape):
        unit = gl.convert_layout(unit, BY_ROW, assert_trivial=True)
    row = gl.arange(0, no_scores.shape[0], BY_ROW)
    rows = describe_rows(
        inputs, partition.queries, segment, _in_block(partition.queries, row), unit
    )
    key = _indices(no_scores)[1] + row[:, None] // partition.queries.block * KEYS
    state = Softmax(gl.max(no_scores, 1) - float("inf"), gl.sum(no_scores, 1, keep_dims=True))
    no_total = _zeros(ROWS, inputs.width // PLANES)
    totals, stage = (no_total,) * PLANES, 0
    for tile in range(segment.first, segment.stop):
        async_copy.wait_group(STAGES - 2)
        free = gl.where(stage == 0, STAGES, stage) - 1
        warm_table(partition, segment, tile + 1, sink)
        pages, upcoming = (
            upcoming,
            look_up(partition.requests, segment, tiles[0], tile + STAGES, BYTES),
        )
        _request_tile(inputs, partition, segment, tiles, free, tile + (STAGES - 1), pages, BYTES)
        keys, scores = _load_planes(inputs, tiles[0].index(stage), BUNDLE, True), no_scores
        for nth in gl.static_range(PLANES):
            scores = _dot(q[nth], keys[nth], scores)
        scores = tile_scores(
            scores, inputs, partition.queries, segment, rows, tile * TILE, key, TILE
        )
        state, probs, decay = fused_softmax_step(state, scores, row_max(scores), rows.late)
        weights = as_weights(probs, TYPE)
        values = _load_planes(inputs, tiles[1].index(stage), BUNDLE, False)
        added: gl.tuple = ()
        for nth in gl.static_range(PLANES):
            # Tensor cores truncate as they accumulate, so each tile's sum starts from zero.
            total = _dot(weights, values[nth], no_total)
            added = added + (totals[nth] * by_row(decay, total) + total,)
        totals, stage = added, gl.where(stage == STAGES - 1, 0, stage + 1)
    async_copy.wait_group(0)
    norm, log2_sum = finish(state, rows, TYPE)
    total = zip_planes(totals)
    return total * by_row(norm, total), log2_sum


@gluon.jit
def _write(
    partition: Partition, results: Results, segment: Segment, means: gl.tensor, sums: gl.tensor
) -> None:
    """Merge the warps' results. A thread gets all parts of eight neighbouring columns."""
    ROWS: gl.constexpr = results.block
    LANES: gl.constexpr = min(max(32 * gl.num_warps() // ROWS, 4), results.width // 8)
    PARTS: gl.constexpr = gl.num_warps() // partition.queries.bundle
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [PARTS, 1, 8], [1, 32 // LANES, LANES], [1, gl.num_warps(), 1], [2, 1, 0]
    )
    sums = gl.convert_layout(sums.reshape(PARTS, ROWS), gl.SliceLayout(2, LAYOUT))[:, :, None]
    means = gl.convert_layout(means.reshape(PARTS, ROWS, results.width), LAYOUT)
    weight, peak, mass = merge_weights(sums, 0)
    total, peak, mass = gl.sum(means * weight, 0), gl.sum(peak, 0), gl.sum(mass, 0)
    row, column = _indices(total)
    row, log2_sum = _in_block(partition.queries, row), peak + gl.log2(mass)
    factor = finish_rows(results, partition.queries, segment, row, reciprocal(mass), log2_sum)
    store_out(results, partition.queries, segment, row, column, total * factor)


@gluon.jit
def paged_narrow_kernel(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    sizes: Sizes,
) -> None:
    prefetch_indices(partition.requests, partition.programs)
    wait_for_previous_kernel()
    release_next_kernel()
    cursor = find_own_run(partition)
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        if live_rows(partition.queries, segment.block) > 0:
            means, sums = _attend(inputs, partition, segment, sizes.stages, sizes.copy_bytes)
            _write(partition, results, segment, means, sums)
