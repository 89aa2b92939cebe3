"""The main loop of attention for two groups of four warps, with 64 rows each.

The groups take turns at the tensor cores. In its turn a group multiplies one tile's weights by the
values and its queries by the next tile's keys, and in the other's turn it takes that softmax. A
block of rows goes through `start_products`, `first_tile`, `later_tiles`, `start_values` and
`last_total`. Or else each of its tiles goes through `lone_tile`, which takes no turns.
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

from foveal.backends.common.ptx import named_barrier
from foveal.backends.common.scores import (
    LANE,
    Queries,
    Rows,
    Scoring,
    Span,
    tile_scores,
    unmasked_scores,
    visible_start,
    visible_stop,
)
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import mma_layout
from foveal.backends.hopper.pipeline import barrier, reinterpret

GROUPS, ROWS = gl.constexpr(2), gl.constexpr(64)
MEAN_REGISTERS = 168  # of a thread at the launch, with a third group that feeds these
_FIRST_BARRIER = gl.constexpr(14)  # of the last two named ones


class Tiles(NamedTuple):
    ring: Any
    planes: Any  # each [stage, key, column]; a box of the copy engine has two more axes of 1


class Turns(NamedTuple):
    k: Tiles
    v: Tiles  # one plane
    group: Any  # constexpr: this one's number
    fences: Any  # constexpr: threads fill the stages, and not the copy engine


class Scorer(NamedTuple):
    """The arguments of `wide_scores`, and by how much a tile's first key is after the last's."""

    scoring: Any
    queries: Any
    span: Any
    rows: Any
    stride: Any  # constexpr


class Sums(NamedTuple):
    softmax: lazy_softmax.Lazy
    weights: gl.tensor  # of the latest tile
    total: gl.tensor  # [row, column], of the tiles before it


@gluon.jit
def _plane_at(tiles: Tiles, NTH: gl.constexpr, index: gl.tensor) -> gl.shared_memory_descriptor:
    """[key, column]."""
    box = tiles.planes[NTH].index(index)
    if len(box.shape) > 2:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(
            box.layout.swizzle_byte_width, box.layout.element_bitwidth
        )
        plane = reinterpret(box, box.dtype, [box.shape[2], box.shape[3]], LAYOUT)
    else:
        plane = box
    return plane


@gluon.jit
def query_at(turns: Turns, tiles: Tiles, index: gl.tensor, LOADS: gl.constexpr) -> tuple:
    """A group's planes in shared memory, or in registers if it LOADS them."""
    BITS: gl.constexpr = tiles.planes[0].dtype.primitive_bitwidth
    PRODUCTS: gl.constexpr = mma_layout(4, turns.k.planes[0].shape[-2], BITS)
    q: gl.tuple = ()
    for nth in gl.static_range(len(tiles.planes)):
        plane = _plane_at(tiles, nth, index)
        if LOADS:
            q = q + (plane.load(gl.DotOperandLayout(0, PRODUCTS, 32 // BITS)),)
        else:
            q = q + (plane,)
    return q


@gluon.jit
def take_turn(turns: Turns) -> None:
    if turns.fences:
        fence_async_shared()
    named_barrier("sync", _FIRST_BARRIER + turns.group, 128 * GROUPS)


@gluon.jit
def pass_turn(turns: Turns) -> None:
    """Group 1 also calls this once at its start."""
    named_barrier("arrive", _FIRST_BARRIER + 1 - turns.group, 128 * GROUPS)


@gluon.jit
def _products(turns: Turns, q: gl.tuple, stage: gl.tensor) -> gl.tensor:
    TILE: gl.constexpr = turns.k.planes[0].shape[-2]
    LAYOUT: gl.constexpr = mma_layout(4, TILE, q[0].dtype.primitive_bitwidth)
    products = gl.zeros([ROWS, TILE], gl.float32, LAYOUT)
    for nth in gl.static_range(len(q)):
        keys = _plane_at(turns.k, nth, stage).permute((1, 0))
        products = warpgroup_mma(q[nth], keys, products, use_acc=nth > 0, is_async=True)
    return products


@gluon.jit
def _values(turns: Turns, sums: Sums, stage: gl.tensor) -> gl.tensor:
    values = _plane_at(turns.v, 0, stage)
    weights = lazy_softmax.operand(sums.weights, values.dtype, mma_layout(4, values.shape[1]))
    return warpgroup_mma(weights, values, sums.total, is_async=True)


@gluon.jit
def _scores(scorer: Scorer, products: gl.tensor, first: gl.tensor) -> gl.tensor:
    products = gl.convert_layout(products, mma_layout(4, products.shape[1]), assert_trivial=True)
    return wide_scores(products, scorer.scoring, scorer.queries, scorer.span, scorer.rows, first)


@gluon.jit
def _keys_at(turns: Turns, stage: gl.tensor) -> tuple:
    keys: gl.tuple = ()
    for nth in gl.static_range(len(turns.k.planes)):
        keys = keys + (_plane_at(turns.k, nth, stage),)
    return keys


@gluon.jit
def _exact_scores(scorer: Scorer, q: gl.tuple, keys: gl.tuple, first: gl.tensor) -> gl.tensor:
    return _scores(scorer, lazy_softmax.exact_products(q, keys), first)


@gluon.constexpr_function
def _columns(planes: Any) -> int:
    return sum(plane.shape[-1] for plane in planes.types)


@gluon.jit
def _limit(
    turns: Turns, scorer: Scorer, q: gl.tuple, products: gl.tensor, stage: gl.tensor
) -> gl.tensor:
    """`Lazy.limit`, by a block's first tile. Only flash attention has FP8, and pads in front."""
    TILE: gl.constexpr = products.shape[1]
    limit = gl.to_tensor(0.0)
    if q[0].dtype.is_fp8():
        products = gl.convert_layout(products, mma_layout(4, TILE), assert_trivial=True)
        limit = lazy_softmax.sampled_limit(
            q, _keys_at(turns, stage), products, (scorer.rows.early * scorer.rows.late)[:, None],
            TILE - lazy_softmax.SAMPLE, _columns(q.type),
        )  # fmt: skip
    return limit


@gluon.jit
def _step(
    turns: Turns,
    scorer: Scorer,
    q: gl.tuple,
    sums: gl.tuple,
    scores: gl.tensor,
    first: gl.tensor,
    stage: gl.tensor,
) -> tuple:
    """`lazy.step` of `sums`, the softmax and the total. FP8 keys must still be in their stage."""
    LEVEL: gl.constexpr = lazy_softmax.level_for(turns.k.planes[0].dtype, turns.v.planes[0].dtype)
    if q[0].dtype.is_fp8():
        found = lazy_softmax.step(
            sums[0], scores, scorer.rows.late, sums[1], LEVEL,
            _exact_scores, (scorer, q, _keys_at(turns, stage), first),
        )  # fmt: skip
    else:
        found = lazy_softmax.step(sums[0], scores, scorer.rows.late, sums[1], LEVEL)
    return found


@gluon.jit
def no_total(turns: Turns) -> gl.tensor:
    WIDTH: gl.constexpr = turns.v.planes[0].shape[-1]
    return gl.zeros([ROWS, WIDTH], gl.float32, mma_layout(4, WIDTH))


@gluon.jit
def start_products(turns: Turns, q: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Of a block's first tile. The planes of q are in shared memory or in registers."""
    stage = pipeline.wait_full(turns.k.ring, step)
    take_turn(turns)
    started = _products(turns, q, stage)
    pass_turn(turns)
    return started


@gluon.jit
def first_tile(
    turns: Turns, scorer: Scorer, q: gl.tuple, started: gl.tensor, first: gl.tensor, step: gl.tensor
) -> Sums:
    """`first` is the position of its first key."""
    LEVEL: gl.constexpr = lazy_softmax.level_for(turns.k.planes[0].dtype, turns.v.planes[0].dtype)
    products, stage = (
        warpgroup_mma_wait(0, deps=[started]),
        pipeline.stage_of(turns.k.ring.full, step),
    )
    if not q[0].dtype.is_fp8():
        pipeline.release(turns.k.ring, stage)
    limit, scores = _limit(turns, scorer, q, products, stage), _scores(scorer, products, first)
    state = lazy_softmax.begin(scores, scorer.rows.late, limit, LEVEL)
    state, weights = _step(turns, scorer, q, (state, no_total(turns)), scores, first, stage)[:2]
    if q[0].dtype.is_fp8():
        pipeline.release(turns.k.ring, stage)
    return Sums(state, weights, no_total(turns))


@gluon.jit
def _free_turn(turns: Turns, step: gl.tensor, pred: gl.tensor) -> None:
    """A step's values and the next one's keys. The group must have passed a barrier since."""
    values, keys = turns.v.ring.empty, turns.k.ring.empty
    mbarrier.arrive(values.index(pipeline.stage_of(values, step)), pred=pred)
    mbarrier.arrive(keys.index(pipeline.stage_of(keys, step + 1)), pred=pred)


@gluon.jit
def later_tiles(
    turns: Turns,
    scorer: Scorer,
    q: gl.tuple,
    sums: Sums,
    first: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
) -> Sums:
    """One tile or more, of which the first starts at position `first` and follows `step`.

    With three stages, the rings are attended to while the tensor cores work: 3% on an H200.
    """
    AHEAD: gl.constexpr = turns.v.ring.full.shape[0] > 2
    gl.static_assert(AHEAD or not q[0].dtype.is_fp8())  # which `_step` may read again
    if AHEAD:
        values, keys = (
            pipeline.wait_full(turns.v.ring, step),
            pipeline.wait_full(turns.k.ring, step + 1),
        )
    for nth in range(count):
        if not AHEAD:
            values = pipeline.wait_full(turns.v.ring, step)
            keys = pipeline.wait_full(turns.k.ring, step + 1)
        take_turn(turns)
        added, started = _values(turns, sums, values), _products(turns, q, keys)
        pass_turn(turns)
        if AHEAD:
            _free_turn(turns, step - 1, nth > 0)
            values = pipeline.wait_full(turns.v.ring, step + 1)
            keys = pipeline.wait_full(turns.k.ring, step + 2, nth + 1 < count)
        total, products = warpgroup_mma_wait(0, deps=[added, started])
        if not AHEAD:
            barrier()
            _free_turn(turns, step, True)
        at, stage = first + nth * scorer.stride, pipeline.stage_of(turns.k.ring.full, step + 1)
        scores = _scores(scorer, products, at)
        state, weights, total = _step(turns, scorer, q, (sums.softmax, total), scores, at, stage)
        sums, step = Sums(state, weights, total), step + 1
    if AHEAD:
        barrier()
        _free_turn(turns, step - 1, True)
    return sums


@gluon.jit
def finish(turns: Turns, state: lazy_softmax.Lazy, rows: Rows) -> tuple:
    """Return the factor that normalises a total, and the log-sum-exp in log2 units."""
    LEVEL: gl.constexpr = lazy_softmax.level_for(turns.k.planes[0].dtype, turns.v.planes[0].dtype)
    return lazy_softmax.finish(state, rows.late, LEVEL)


@gluon.jit
def start_values(turns: Turns, sums: Sums, step: gl.tensor) -> gl.tensor:
    """Of a block's last tile. It is half a turn, and does not wait for one."""
    stage = pipeline.wait_full(turns.v.ring, step)
    if turns.fences:
        fence_async_shared()
    return _values(turns, sums, stage)


@gluon.jit
def last_total(turns: Turns, sums: Sums, started: gl.tensor, step: gl.tensor) -> gl.tensor:
    total = warpgroup_mma_wait(0, deps=[started, sums.weights])[0]
    pipeline.release(turns.v.ring, pipeline.stage_of(turns.v.ring.full, step))
    return total


@gluon.jit
def lone_tile(
    turns: Turns,
    scorer: Scorer,
    q: gl.tuple,
    sums: gl.tuple,
    first: gl.tensor,
    stages: gl.tuple,
    has_begun: gl.tensor,
) -> tuple:
    """Return `sums`, the softmax and the total, after the tile in these full stages of k and v."""
    LEVEL: gl.constexpr = lazy_softmax.level_for(turns.k.planes[0].dtype, turns.v.planes[0].dtype)
    state, products = sums[0], warpgroup_mma_wait(0, deps=[_products(turns, q, stages[0])])
    limit = state.limit
    if not has_begun:
        limit = _limit(turns, scorer, q, products, stages[0])
    scores = _scores(scorer, products, first)
    if not has_begun:
        state = lazy_softmax.begin(scores, scorer.rows.late, limit, LEVEL)
    state, weights, total = _step(turns, scorer, q, (state, sums[1]), scores, first, stages[0])
    added = _values(turns, Sums(state, weights, total), stages[1])
    return state, warpgroup_mma_wait(0, deps=[added, weights])[0]


# `tile_scores` for four warps' accumulator, with half the instructions in a masked tile.


@gluon.jit
def _bit_of(column: gl.tensor) -> gl.tensor:
    """Columns 0, 1, 8, 9 and so on, which are one thread's, as 0, 1, 2, 3. Others round up."""
    return (column >> 3) * 2 + gl.minimum(column & 7, 2)


@gluon.jit
def _bits_from(column: gl.tensor) -> gl.tensor:
    nth = gl.minimum(gl.maximum(_bit_of(column), 0), 32)
    return (-1 << nth.to(gl.int64)).to(gl.int32)


@gluon.jit
def _masked(
    scores: gl.tensor,
    scoring: Scoring,
    queries: Queries,
    span: Span,
    rows: Rows,
    first: gl.tensor,
    key: gl.tensor,
) -> gl.tensor:
    if (first < rows.start) | (first + key.numel > rows.stop):
        if scoring.is_plain:
            if rows.stop <= 0:  # else it is 1
                scores *= rows.early[:, None]
        token, own = rows.token[:, None], first + (key & LANE)
        start = visible_start(queries, span.keys, span.block.tokens, token, span.low) - own
        stop = visible_stop(queries, span.keys, span.block.tokens, token) - own
        seen = _bits_from(gl.minimum(start, stop)) - _bits_from(stop)
        scores = gl.where(seen & (1 << _bit_of(key & ~LANE)) != 0, scores, -float("inf"))
    return scores


@gluon.jit
def wide_scores(
    products: gl.tensor,
    scoring: Scoring,
    queries: Queries,
    span: Span,
    rows: Rows,
    first: gl.tensor,
) -> gl.tensor:
    """For up to 128 keys from position `first` on."""
    TILE: gl.constexpr = products.shape[1]
    key = gl.arange(0, TILE, gl.SliceLayout(0, products.type.layout))[None, :]
    if queries.tree is None:
        scores = unmasked_scores(products, scoring, span, rows, first, key)
        scores = _masked(scores, scoring, queries, span, rows, first, key)
    else:
        scores = tile_scores(products, scoring, queries, span, rows, first, key, TILE)
    return scores
