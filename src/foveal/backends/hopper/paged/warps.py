"""Attention for 16 rows a warp, on mma.sync.

Each warp takes one head of the bundle, or part of that head's keys, and keeps a softmax of its own.
So nothing crosses warps until a segment's end. Tensors are [warp x row, column], and have the warps
as a batch axis only around the matmuls.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from foveal.backends.common.codec import decode_fp8_pairs, interleave_parts, unzip
from foveal.backends.common.merge import Results, finish_rows, store_out
from foveal.backends.common.paged import Inputs, describe_rows, load_query
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.scheduler import DECODE_ROWS, Partition, Segment
from foveal.backends.common.scores import Queries, Rows, finish, tile_scores
from foveal.backends.common.softmax import (
    Softmax,
    cast_probs,
    merge_weights,
    reciprocal,
    softmax_step,
)
from foveal.backends.hopper.lazy_softmax import by_row, reduce_row_max

ROWS = DECODE_ROWS


class Query(NamedTuple):
    planes: Any
    rows: Rows


class Sums(NamedTuple):
    softmax: Softmax
    totals: Any  # one for each plane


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
    tile: gl.shared_memory_descriptor, BUNDLE: gl.constexpr, TURN: gl.constexpr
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
    if tile.dtype == gl.int16:
        planes = decode_fp8_pairs(x, "e4m3fn", True)
    return planes


@gluon.jit
def _in_block(queries: Queries, row: gl.tensor) -> gl.tensor:
    """The rows of the block that the warps' rows are."""
    return row % ROWS * queries.packed_heads + row // ROWS % queries.packed_heads


@gluon.jit
def _indices(like: gl.tensor) -> tuple:
    """The rows and the columns of a tensor, to broadcast over it."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return row[:, None], gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def begin(
    inputs: Inputs, partition: Partition, segment: Segment, keys: gl.shared_memory_descriptor
) -> tuple:
    """Return the Query and the first Sums, for tiles like `keys`."""
    PLANES: gl.constexpr = 2 if keys.dtype == gl.int16 else 1
    no_scores = _zeros(ROWS, keys.shape[0] * partition.queries.packed_heads // gl.num_warps())
    BY_ROW: gl.constexpr = gl.SliceLayout(1, no_scores.type.layout)
    zero = opaque_zero(segment.first)
    row, column = _indices(interleave_parts((_zeros(ROWS, inputs.width // PLANES, 0),) * PLANES))
    row = _in_block(partition.queries, row) + zero
    q, unit = load_query(inputs, partition.queries, segment.q_tile, row, column)
    if len(unit.shape):
        unit = gl.convert_layout(unit, BY_ROW, assert_trivial=True)
    row = _in_block(partition.queries, gl.arange(0, no_scores.shape[0], BY_ROW)) + zero
    rows = describe_rows(inputs, partition.queries, segment, row, unit)
    state = Softmax(gl.max(no_scores, 1) - float("inf"), gl.sum(no_scores, 1, keep_dims=True))
    totals = (_zeros(ROWS, inputs.width // PLANES),) * PLANES
    return Query(unzip(q, PLANES), rows), Sums(state, totals)


@gluon.jit
def score(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    q: Query,
    keys: gl.shared_memory_descriptor,
    first: gl.tensor,
) -> gl.tensor:
    """`tile_scores` of the keys from position `first` on."""
    BUNDLE: gl.constexpr = partition.queries.packed_heads
    COUNT: gl.constexpr = keys.shape[0]
    EACH: gl.constexpr = COUNT * BUNDLE // gl.num_warps()
    planes, products = _load_planes(keys, BUNDLE, True), _zeros(ROWS, EACH)
    for nth in gl.static_range(len(planes)):
        products = _dot(q.planes[nth], planes[nth], products)
    row, key = _indices(products)
    key += row // (ROWS * BUNDLE) * EACH
    return tile_scores(
        products, inputs.scoring, partition.queries, segment, q.rows, first, key, COUNT
    )


@gluon.jit
def gather(
    partition: Partition,
    q: Query,
    sums: Sums,
    scores: gl.tensor,
    values: gl.shared_memory_descriptor,
) -> Sums:
    """Tensor cores truncate as they accumulate, so each tile's sum starts from zero."""
    state, probs, decay = softmax_step(
        sums.softmax, scores, reduce_row_max(scores), 1, q.rows.exp_scale, True
    )
    weights = cast_probs(probs, q.planes[0].dtype)
    planes = _load_planes(values, partition.queries.packed_heads, False)
    totals: gl.tuple = ()
    for nth in gl.static_range(len(planes)):
        added = _dot(weights, planes[nth], gl.zeros_like(sums.totals[nth]))
        totals = totals + (sums.totals[nth] * by_row(decay, added) + added,)
    return Sums(state, totals)


@gluon.jit
def end(q: Query, sums: Sums) -> tuple:
    """Return each warp's normalised result, and its log-sum-exp."""
    norm, log2_sum = finish(sums.softmax, q.rows, q.planes[0].dtype)
    total = interleave_parts(sums.totals)
    return total * by_row(norm, total), log2_sum


@gluon.constexpr_function
def parts_layout(parts: int, rows: int, width: int, warps: int) -> gl.BlockedLayout:
    """[part, row, column]: a thread has all parts of eight neighbouring columns."""
    lanes = min(max(32 * warps // rows, 4), width // 8)
    return gl.BlockedLayout([parts, 1, 8], [1, 32 // lanes, lanes], [1, warps, 1], [2, 1, 0])


@gluon.jit
def write(
    partition: Partition, results: Results, segment: Segment, means: gl.tensor, sums: gl.tensor
) -> None:
    """Merge and store the results of `end` for the parts of the keys, in `parts_layout`."""
    weight, peak, mass = merge_weights(sums[:, :, None], 0)
    total, peak, mass = gl.sum(means * weight, 0), gl.sum(peak, 0), gl.sum(mass, 0)
    row, column = _indices(total)
    row = _in_block(partition.queries, row) + opaque_zero(segment.first)
    log2_sum = peak + gl.log2(mass)
    factor = finish_rows(results, partition.queries, segment, row, reciprocal(mass), log2_sum)
    store_out(results, partition.queries, segment, row, column, total * factor)
