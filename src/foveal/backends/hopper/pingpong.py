"""The attention main loop for two consumer warpgroups in ping-pong, with 64 rows of a Q tile each.

As in FlashAttention-3, the warpgroups take turns at the tensor cores, ordered by named barriers. In
its turn a warpgroup issues `P V` for one KV tile and `Q K^T` for the next. During the other's turn
it computes that next tile's softmax. It waits for both its matmuls first, so unlike in
FlashAttention-3 its softmax never overlaps its own `P V`. Flash attention and paged attention's
128-row kernel share this loop. For each Q tile, a warpgroup calls:

    issue_first_qk    issues `Q K^T` for the first KV tile
    first_tile        waits for it, and starts the softmax
    later_tiles       runs the steady state; the caller may flush the accumulator between calls
    issue_last_pv     issues `P V` for the last KV tile
    finish            computes the final factor and the LSE while that runs
    wait_last_pv      returns the accumulator

A Q tile with few KV tiles would run each of those about once, and stall on the instruction cache.
`short_loop` is the alternative: it does all of one KV tile at a time, and takes no turns.

Both warpgroups run the same instructions, as one partition of eight warps. With a copy of the code
for each, a short Q tile waits for the instruction cache two thirds of the time. They `run_apart`,
without Triton's barriers. So they only read shared memory, and each warp releases its stages by
itself, through warp_barriers.py. A partition of four warps runs these loops alone, without turns.

Throughout, `step` is a KV tile's step in the K and V pipelines, and `first` is the position of its
first key. The "first" KV tile is the one visited first, which in flash attention has the highest
positions. A head dim that is not a power of two is padded, or held as several slices that are.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal.backends.common.paged_kv import MAX_KEYS, opaque_zero
from foveal.backends.common.ptx import (
    any_in_warpgroup,
    named_barrier,
    pinned,
    run_apart,
    warpgroup_index,
)
from foveal.backends.common.scores import (
    LANE,
    Queries,
    Rows,
    Scoring,
    Span,
    first_own_key,
    tile_scores,
    unmasked_scores,
    visible_start,
    visible_stop,
)
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import mma_layout
from foveal.backends.hopper.pipeline import reinterpret

BLOCK_M, WARPS = gl.constexpr(128), gl.constexpr(8)  # the rows of a Q tile, and the consumer warps
ROWS = gl.constexpr(64)  # of a warpgroup
MEAN_REGISTERS = 168  # for each thread at launch, with a producer warpgroup beside the consumers
OTHER_SHARED_BYTES = 3072  # what a CTA needs beside its stages
SHORT_WINDOW = 256  # the largest `left + right` under which the short loop is the faster one
_FIRST_BARRIER = gl.constexpr(14)  # turns use named barriers 14 and 15; joins and votes, 12 and 13


class Tiles(NamedTuple):
    """The stages of Q, K or V in shared memory, with their pipeline."""

    pipe: Any
    # One [stage, key, column] buffer for each head-dim slice. A TMA box has two more axes of 1.
    slices: Any


class PingPong(NamedTuple):
    """One consumer warpgroup's view of the main loop."""

    k: Tiles
    v: Tiles  # has one slice
    warpgroup: Any  # 0 or 1
    needs_fence: Any  # constexpr: threads and not TMA fill the stages, so wgmma needs a proxy fence
    # constexpr: the most columns of one wgmma in `P V`. Its accumulator must fit in the registers
    # that a thread has at launch, or ptxas refuses it.
    wgmma_columns: Any
    head_dim: Any = None  # constexpr: the columns of Q and K that are not padding, if any may be


class Scorer(NamedTuple):
    """The arguments of `warpgroup_scores` that are the same for all KV tiles of a Q tile."""

    scoring: Any
    queries: Any
    span: Any
    rows: Any
    stride: Any  # constexpr: the change in position from one KV tile to the next; may be negative
    second_term: Any = None  # the result of `second_term_of`, if Q has a term that few tiles need


class LoopState(NamedTuple):
    """What the main loop carries from one KV tile to the next."""

    softmax: lazy_softmax.LazySoftmax
    probs: gl.tensor  # of the latest KV tile, whose `P V` has not been issued
    acc_o: gl.tensor  # [row, column], over the KV tiles before that one


# Masks for a warpgroup's accumulator. A thread builds one bit mask of its visible columns for each
# row, which takes half the instructions of `tile_scores` in a masked KV tile.


@gluon.jit
def _bit_of(column: gl.tensor) -> gl.tensor:
    """Map a thread's columns 0, 1, 8, 9, ..., counted from its first, to bits 0, 1, 2, 3, ...

    A column of another thread maps to the bit of this thread's next column.
    """
    return (column >> 3) * 2 + gl.minimum(column & 7, 2)


@gluon.jit
def _bits_from(column: gl.tensor) -> gl.tensor:
    """Return a word with the bits of a thread's columns from `column` on."""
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
    """Apply the causal mask and the window, if this KV tile needs them."""
    if (first < rows.start) | (first + key.numel > rows.stop):
        if scoring.is_plain:
            # `product_scale` is 1 unless the scale is not positive, and then `rows.stop` is 0.
            if rows.stop <= 0:
                scores *= rows.product_scale[:, None]
        token, own = pinned(rows.token)[:, None], pinned(first) + (key & LANE)
        start = visible_start(queries, span.keys, span.q_tile.tokens, token, span.low) - own
        if len(rows.stops):
            stop = pinned(rows.stops[0])[:, None] - own
        else:
            stop = visible_stop(queries, span.keys, span.q_tile.tokens, token) - own
        seen = _bits_from(gl.minimum(start, stop)) - _bits_from(stop)
        scores = gl.where(seen & (1 << _bit_of(key & ~LANE)) != 0, scores, -float("inf"))
    return scores


@gluon.jit
def warpgroup_scores(
    products: gl.tensor,
    scoring: Scoring,
    queries: Queries,
    span: Span,
    rows: Rows,
    first: gl.tensor,
) -> gl.tensor:
    """Compute `tile_scores` for a wgmma accumulator of up to 128 keys, from position `first` on."""
    BLOCK_N: gl.constexpr = products.shape[1]
    key = gl.arange(0, BLOCK_N, gl.SliceLayout(0, products.type.layout))[None, :]
    if queries.tree is None:
        scores = unmasked_scores(products, scoring, span, rows, first, key)
        scores = _masked(scores, scoring, queries, span, rows, first, key)
    else:
        scores = tile_scores(products, scoring, queries, span, rows, first, key, BLOCK_N)
    return scores


# Operands and matmuls.


@gluon.jit
def _slice_at(tiles: Tiles, NTH: gl.constexpr, index: gl.tensor) -> gl.shared_memory_descriptor:
    """Return the NTH head-dim slice of a stage, as a [key, column] buffer."""
    box = tiles.slices[NTH].index(index)
    if len(box.shape) > 2:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(
            box.layout.swizzle_byte_width, box.layout.element_bitwidth
        )
        part = reinterpret(box, box.dtype, [box.shape[2], box.shape[3]], LAYOUT)
    else:
        part = box
    return part


@gluon.jit
def query_at(pingpong: PingPong, tiles: Tiles, index: gl.tensor, LOADS: gl.constexpr) -> tuple:
    """Return the slices of Q: in registers if LOADS is set, or else in shared memory."""
    BITS: gl.constexpr = tiles.slices[0].dtype.primitive_bitwidth
    PRODUCTS: gl.constexpr = mma_layout(gl.num_warps(), pingpong.k.slices[0].shape[-2], BITS)
    q: gl.tuple = ()
    for nth in gl.static_range(len(tiles.slices)):
        part = _slice_at(tiles, nth, index)
        if LOADS:
            q = q + (part.load(gl.DotOperandLayout(0, PRODUCTS, 32 // BITS)),)
        else:
            q = q + (part,)
    return q


@gluon.jit
def _keys_at(pingpong: PingPong, stage: gl.tensor) -> tuple:
    keys: gl.tuple = ()
    for nth in gl.static_range(len(pingpong.k.slices)):
        keys = keys + (_slice_at(pingpong.k, nth, stage),)
    return keys


@gluon.constexpr_function
def _head_dim(slices: Any) -> int:
    return sum(part.shape[-1] for part in slices.types)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, EACH: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tensor:
    """Return an accumulator for wgmmas of EACH columns, with inputs of BITS bits."""
    LAYOUT: gl.constexpr = mma_layout(gl.num_warps(), EACH, BITS)
    return gl.zeros([16 * gl.num_warps(), COLUMNS], gl.float32, LAYOUT)


@gluon.jit
def zero_acc(pingpong: PingPong) -> gl.tensor:
    """Return an output accumulator of zeros."""
    HEAD_DIM_V: gl.constexpr = pingpong.v.slices[0].shape[-1]
    return _zeros(HEAD_DIM_V, min(HEAD_DIM_V, pingpong.wgmma_columns))


@gluon.jit
def _issue_qk(pingpong: PingPong, q: gl.tuple, stage: gl.tensor) -> gl.tensor:
    """Issue `Q K^T` for the keys in a stage, without waiting for it."""
    BLOCK_N: gl.constexpr = pingpong.k.slices[0].shape[-2]
    products = _zeros(BLOCK_N, BLOCK_N, q[0].dtype.primitive_bitwidth)
    if q[0].shape[1] > 256:  # the main loop would hold this Q's 32 descriptors, and spill them
        whole = reinterpret(q[0], q[0].dtype, [1, q[0].shape[0], q[0].shape[1]], q[0].layout)
        q = (whole.index(opaque_zero(pinned(stage))),)
    for nth in gl.static_range(len(q)):
        keys = _slice_at(pingpong.k, nth, stage).permute((1, 0))
        if pingpong.head_dim is not None and keys.shape[0] == 256 and pingpong.head_dim <= 192:
            for part in gl.static_range(3):  # the fourth has only zeros
                some = q[nth].slice(64 * part, 64, 1), keys.slice(64 * part, 64, 0)
                products = warpgroup_mma(
                    some[0], some[1], products, use_acc=part > 0, is_async=True
                )
        else:
            products = warpgroup_mma(q[nth], keys, products, use_acc=nth > 0, is_async=True)
    return products


@gluon.jit
def _issue_pv(pingpong: PingPong, loop: LoopState, stage: gl.tensor) -> gl.tensor:
    """Issue `acc_o += P V` for the values in a stage, without waiting for it."""
    values = _slice_at(pingpong.v, 0, stage)
    LAYOUT: gl.constexpr = loop.acc_o.type.layout
    probs = lazy_softmax.operand(loop.probs, values.dtype, LAYOUT)
    return warpgroup_mma(probs, values, loop.acc_o, is_async=True)


# Over int4 keys, Q has a second term. A warpgroup multiplies it only if a key's scale is large.


@gluon.constexpr_function
def _warp_keys_layout(block_n: int, warps: int) -> gl.BlockedLayout:
    """Return a [warp, key] layout in which each warp has all of a KV tile's keys."""
    return gl.BlockedLayout([1, block_n // 32], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def second_term_of(
    q: Tiles, q_stage: gl.tensor, scales: gl.shared_memory_descriptor, limits: gl.tensor
) -> tuple:
    """Return the stages of Q's second term, `scales`, each warp's least limit, and `q_stage`.

    `scales` has those of the keys in each stage, and `limits` each row's `most_key_scale`.
    """
    BY_WARP: gl.constexpr = gl.SliceLayout(1, _warp_keys_layout(scales.shape[1], gl.num_warps()))
    limit = gl.min(limits.reshape(gl.num_warps(), 16), 1)
    return q.slices[1], scales, gl.convert_layout(limit, BY_WARP, assert_trivial=True), q_stage


@gluon.jit
def _needs_second_term(pingpong: PingPong, scorer: Scorer, stage: gl.tensor) -> gl.tensor:
    found = False
    if scorer.second_term is not None:
        scales, limit = scorer.second_term[1].index(stage), scorer.second_term[2]
        sizes = gl.abs(scales.load(gl.SliceLayout(0, limit.type.layout.parent)).to(gl.float32))
        is_over = (sizes[None, :] > limit[:, None]).to(gl.int32)
        is_over = is_over.reshape(limit.shape[0], 32, sizes.shape[0] // 32)
        in_warp = lazy_softmax.any_in_warp(gl.max(is_over, 2))
        found = any_in_warpgroup(in_warp, _FIRST_BARRIER - 2 + pingpong.warpgroup)
    return found


@gluon.jit
def _with_second_term(
    pingpong: PingPong, scorer: Scorer, products: gl.tensor, stage: gl.tensor, is_needed: gl.tensor
) -> gl.tensor:
    if scorer.second_term is not None:
        if is_needed:
            keys = _slice_at(pingpong.k, 0, stage).permute((1, 0))
            term = scorer.second_term[0].index(opaque_zero(pinned(stage)) + scorer.second_term[3])
            qk = warpgroup_mma(term, keys, products, is_async=True)
            products = warpgroup_mma_wait(0, deps=[qk])
    return products


# The softmax of one KV tile.


@gluon.jit
def _scores(scorer: Scorer, products: gl.tensor, first: gl.tensor) -> gl.tensor:
    products = gl.convert_layout(
        products, mma_layout(gl.num_warps(), products.shape[1]), assert_trivial=True
    )
    return warpgroup_scores(
        products, scorer.scoring, scorer.queries, scorer.span, scorer.rows, first
    )


@gluon.jit
def _exact_scores(scorer: Scorer, q: gl.tuple, keys: gl.tuple, first: gl.tensor) -> gl.tensor:
    """Recompute the scores of an FP8 KV tile in float16."""
    return _scores(scorer, lazy_softmax.exact_products(q, keys), first)


@gluon.jit
def _limit(
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    products: gl.tensor,
    first: gl.tensor,
    stage: gl.tensor,
) -> gl.tensor:
    """Return `LazySoftmax.limit`, judged from a Q tile's first KV tile.

    The limit is unused unless Q and K are FP8. A KV tile may begin with padding, so the sample is
    its last keys. In a page those too may not be the request's, and then the fallback is taken.
    """
    BLOCK_N: gl.constexpr = products.shape[1]
    limit = gl.to_tensor(0.0)
    if q[0].dtype.is_fp8():
        products = gl.convert_layout(
            products, mma_layout(gl.num_warps(), BLOCK_N), assert_trivial=True
        )
        limit = lazy_softmax.sampled_limit(
            q, _keys_at(pingpong, stage), products,
            (scorer.rows.product_scale * scorer.rows.exp_scale)[:, None],
            BLOCK_N - lazy_softmax.SAMPLE, _head_dim(q.type),
        )  # fmt: skip
        if scorer.stride > 0:
            stop, own = first + BLOCK_N, first_own_key(scorer.queries, scorer.span)
            has_junk = (stop > scorer.span.keys) | (stop - lazy_softmax.SAMPLE < own)
            limit = gl.where(has_junk, -1.0, limit)
    return limit


@gluon.jit
def _step(
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    loop: gl.tuple,
    scores: gl.tensor,
    first: gl.tensor,
    stage: gl.tensor,
) -> tuple:
    """Do `lazy_softmax.step` on `loop`, a pair of the softmax state and the accumulator.

    FP8 keys must still be in their stage, because the step may recompute the scores.
    """
    LEVEL: gl.constexpr = lazy_softmax.level_for(
        pingpong.k.slices[0].dtype, pingpong.v.slices[0].dtype
    )
    if q[0].dtype.is_fp8():
        found = lazy_softmax.step(
            loop[0], scores, scorer.rows.exp_scale, loop[1], LEVEL,
            _exact_scores, (scorer, q, _keys_at(pingpong, stage), first),
        )  # fmt: skip
    else:
        found = lazy_softmax.step(loop[0], scores, scorer.rows.exp_scale, loop[1], LEVEL)
    return found


# The main loop.


@gluon.jit
def take_turn(pingpong: PingPong) -> None:
    """Wait until the other warpgroup has issued its matmuls."""
    if pingpong.needs_fence:
        fence_async_shared()
    if gl.num_warps() == WARPS:
        named_barrier("sync", _FIRST_BARRIER + pingpong.warpgroup, 32 * WARPS)


@gluon.jit
def pass_turn(warpgroup: gl.tensor) -> None:
    """Let the other warpgroup issue."""
    if gl.num_warps() == WARPS:
        named_barrier("arrive", _FIRST_BARRIER + 1 - warpgroup, 32 * WARPS)


@gluon.jit
def join_warpgroup(warpgroup: gl.tensor) -> None:
    """Wait for the other warps of this warpgroup."""
    named_barrier("sync", _FIRST_BARRIER - 2 + warpgroup, 128)


@gluon.jit
def start_pingpong(IS_SHORT: gl.constexpr) -> gl.tensor:
    """Return this warpgroup's index, and give warpgroup 0 the first turn."""
    run_apart(True)
    warpgroup = warpgroup_index()
    if not IS_SHORT:
        if warpgroup == 1:
            pass_turn(warpgroup)
    return warpgroup


@gluon.jit
def issue_first_qk(pingpong: PingPong, q: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Take a turn to issue `Q K^T` for a Q tile's first KV tile. `q` comes from `query_at`."""
    stage = pipeline.consumer_wait(pingpong.k.pipe, step)
    take_turn(pingpong)
    qk = _issue_qk(pingpong, q, stage)
    pass_turn(pingpong.warpgroup)
    return qk


@gluon.jit
def first_tile(
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    qk: gl.tensor,
    first: gl.tensor,
    step: gl.tensor,
) -> LoopState:
    """Wait for `qk` from `issue_first_qk`, and compute the first KV tile's softmax."""
    LEVEL: gl.constexpr = lazy_softmax.level_for(
        pingpong.k.slices[0].dtype, pingpong.v.slices[0].dtype
    )
    products = warpgroup_mma_wait(0, deps=[qk])
    stage = pipeline.stage_of(pingpong.k.pipe.full, step)
    products = _with_second_term(
        pingpong, scorer, products, stage, _needs_second_term(pingpong, scorer, stage)
    )
    if not q[0].dtype.is_fp8():
        pipeline.consumer_release(pingpong.k.pipe, stage)
    limit = _limit(pingpong, scorer, q, products, first, stage)
    scores = _scores(scorer, products, first)
    state = lazy_softmax.begin(scores, scorer.rows.exp_scale, limit, LEVEL)
    state, probs = _step(pingpong, scorer, q, (state, zero_acc(pingpong)), scores, first, stage)[:2]
    if q[0].dtype.is_fp8():
        pipeline.consumer_release(pingpong.k.pipe, stage)
    return LoopState(state, probs, zero_acc(pingpong))


@gluon.jit
def later_tiles(
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    loop: LoopState,
    first: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
) -> LoopState:
    """Run the main loop over the `count` KV tiles after that of `step`. `count` is at least 1.

    `first` is the position of the first of them. With three stages or more (AHEAD), a warpgroup
    waits for the next turn's stages while its matmuls run, which is worth 3% on an H200.
    """
    AHEAD: gl.constexpr = pingpong.v.pipe.full.shape[0] > 2
    if AHEAD:
        values = pipeline.consumer_wait(pingpong.v.pipe, step)
        keys = pipeline.consumer_wait(pingpong.k.pipe, step + 1)
    for nth in range(count):
        if not AHEAD:
            values = pipeline.consumer_wait(pingpong.v.pipe, step)
            keys = pipeline.consumer_wait(pingpong.k.pipe, step + 1)
        take_turn(pingpong)
        pv, qk = _issue_pv(pingpong, loop, values), _issue_qk(pingpong, q, keys)
        pass_turn(pingpong.warpgroup)
        if AHEAD:  # the matmuls are running
            values = pipeline.consumer_wait(pingpong.v.pipe, step + 1)
            keys = pipeline.consumer_wait(pingpong.k.pipe, step + 2, nth + 1 < count)
        is_needed = _needs_second_term(
            pingpong, scorer, pipeline.stage_of(pingpong.k.pipe.full, step + 1)
        )
        acc_o, products = warpgroup_mma_wait(0, deps=[pv, qk])
        at, stage = first + nth * scorer.stride, pipeline.stage_of(pingpong.k.pipe.full, step + 1)
        pipeline.consumer_release(pingpong.v.pipe, pipeline.stage_of(pingpong.v.pipe.full, step))
        products = _with_second_term(pingpong, scorer, products, stage, is_needed)
        if not q[0].dtype.is_fp8():
            pipeline.consumer_release(pingpong.k.pipe, stage)
        scores = _scores(scorer, products, at)
        state, probs, acc_o = _step(pingpong, scorer, q, (loop.softmax, acc_o), scores, at, stage)
        if q[0].dtype.is_fp8():  # `_step` may have read the keys again
            pipeline.consumer_release(pingpong.k.pipe, stage)
        loop, step = LoopState(state, probs, acc_o), step + 1
    return loop


@gluon.jit
def issue_last_pv(pingpong: PingPong, loop: LoopState, step: gl.tensor) -> gl.tensor:
    """Issue `P V` for a Q tile's last KV tile. It does not wait for a turn."""
    stage = pipeline.consumer_wait(pingpong.v.pipe, step)
    if pingpong.needs_fence:
        fence_async_shared()
    return _issue_pv(pingpong, loop, stage)


@gluon.jit
def finish(pingpong: PingPong, state: lazy_softmax.LazySoftmax, rows: Rows) -> tuple:
    """Return the factor that normalises the accumulator, and the LSE in log2 units."""
    LEVEL: gl.constexpr = lazy_softmax.level_for(
        pingpong.k.slices[0].dtype, pingpong.v.slices[0].dtype
    )
    return lazy_softmax.finish(state, rows.exp_scale, LEVEL)


@gluon.jit
def wait_last_pv(pingpong: PingPong, pv: gl.tensor, step: gl.tensor) -> gl.tensor:
    """Wait for `pv` from `issue_last_pv`, release its stage, and return the accumulator."""
    acc_o = warpgroup_mma_wait(0, deps=[pv])
    pipeline.consumer_release(pingpong.v.pipe, pipeline.stage_of(pingpong.v.pipe.full, step))
    return acc_o


@gluon.jit
def _serial_tile(
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    loop: gl.tuple,
    first: gl.tensor,
    stages: gl.tuple,
    has_begun: gl.tensor,
) -> tuple:
    """Do `Q K^T`, the softmax and `P V` of one KV tile in sequence, without ping-pong.

    `loop` and the result are pairs of the softmax state and the accumulator. `stages` are the
    tile's K and V stages, which the caller waits for and releases. `has_begun` is false for the
    first tile.
    """
    LEVEL: gl.constexpr = lazy_softmax.level_for(
        pingpong.k.slices[0].dtype, pingpong.v.slices[0].dtype
    )
    state, products = loop[0], warpgroup_mma_wait(0, deps=[_issue_qk(pingpong, q, stages[0])])
    is_needed, limit = _needs_second_term(pingpong, scorer, stages[0]), state.limit
    products = _with_second_term(pingpong, scorer, products, stages[0], is_needed)
    if not has_begun:
        limit = _limit(pingpong, scorer, q, products, first, stages[0])
    scores = _scores(scorer, products, first)
    if not has_begun:
        state = lazy_softmax.begin(scores, scorer.rows.exp_scale, limit, LEVEL)
    state, probs, acc_o = _step(pingpong, scorer, q, (state, loop[1]), scores, first, stages[0])
    pv = _issue_pv(pingpong, LoopState(state, probs, acc_o), stages[1])
    return state, warpgroup_mma_wait(0, deps=[pv])


@gluon.jit
def short_loop(
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    tokens: gl.tuple,
    first: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
) -> tuple:
    """Attend to `count` KV tiles from that of `step` on, and return the softmax and accumulator.

    With a sliding window of 128 keys, instruction cache misses would be 40% of the long loop's
    stalls. This loop has one body and half the code. It skips the KV tiles that the mask hides from
    all the warpgroup's `tokens`, which are its first and its last. It has no accumulator flush.
    """
    BLOCK_N: gl.constexpr = pingpong.k.slices[0].shape[-2]
    keys, size = scorer.span.keys, scorer.span.q_tile.tokens
    start = visible_start(scorer.queries, keys, size, gl.maximum(tokens[0], 0), scorer.span.low)
    stop = visible_stop(scorer.queries, keys, size, tokens[1], scorer.span.q_tile.request)
    start = gl.where((tokens[1] >= 0) & (stop > start), start, MAX_KEYS + BLOCK_N)
    loop, has_begun = (lazy_softmax.unseen(_zeros(BLOCK_N, BLOCK_N)), zero_acc(pingpong)), False
    for nth in range(count):
        stages = (
            pipeline.consumer_wait(pingpong.k.pipe, step + nth),
            pipeline.consumer_wait(pingpong.v.pipe, step + nth),
        )
        at = first + nth * scorer.stride
        if (at < stop) & (at + BLOCK_N > start):
            if pingpong.needs_fence:
                fence_async_shared()
            loop = _serial_tile(pingpong, scorer, q, loop, at, stages, has_begun)
            has_begun = True
        pipeline.consumer_release(pingpong.k.pipe, stages[0])
        pipeline.consumer_release(pingpong.v.pipe, stages[1])
    return loop
