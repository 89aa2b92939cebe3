"""MLA decode for blocks of 64 rows, which the tensor cores bound and not the memory.

    fetch    copies each tile of keys
    score    S = Q K^T and the softmax step; writes each segment's LSE
    gather   O += P V; writes each segment's result

The accumulator takes half of a processor's registers, so `gather` does little else. 16-bit values
go to wgmma from shared memory. Quantised ones are converted in registers, which makes them the A
operand, so there both products are transposed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal.backends.common.merge import Results, finish_rows, value_scale
from foveal.backends.common.mla import Inputs, score_scale
from foveal.backends.common.paged_kv import Requests, opaque_zero
from foveal.backends.common.ptx import keep_branch
from foveal.backends.common.scheduler import Partition, Segment, chunk_at, next_segment
from foveal.backends.common.scores import LANE, mask_scores, row_coords
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import decode_values, mma_layout, value_order, whole_sectors
from foveal.backends.hopper.mla.fetch import (
    TILE,
    Fetched,
    Keys,
    fetch,
    in_key_units,
    is_selected,
    make_fetched,
    piece_of,
    receive_run,
)
from foveal.backends.hopper.mla.ladder import WIDE_ROWS, Sizes
from foveal.backends.hopper.mla.products import (
    fp8_operands,
    fp8_products,
    half_products,
    key_products,
)
from foveal.backends.hopper.mla.query import Query, make_query, take_query
from foveal.backends.hopper.mla.values import load_codes
from foveal.backends.hopper.pipeline import barrier, make_rows
from foveal.backends.hopper.split_kv import acc_scratch_ptrs, store_q_tile

ROWS = gl.constexpr(WIDE_ROWS)
_STEP = gl.constexpr(16)  # keys whose values are converted at a time
_LAP = gl.constexpr(FLUSH_INTERVAL // TILE)
_SCORES = gl.constexpr(mma_layout(4, TILE))  # [row, key]


class Shared(NamedTuple):
    fetched: Fetched
    # From `score` to `gather`: each tile's weights and decay, then the segment's final factor.
    passed: Any  # Pipeline
    weights: Any  # [tile, row, key], for the latest tiles
    factors: Any  # [stage, row]
    decayed: Any  # [row], for `gather` alone


@gluon.jit
def _tile_scores(
    inputs: Inputs, keys: Keys, step: gl.tensor, query: Query, turned: gl.tuple
) -> gl.tensor:
    """Q K^T. If it has to be turned, the result is in `turned` after a barrier instead."""
    if len(turned):
        scores = key_products(inputs, keys, step, query)
        turned[0].index(opaque_zero(step)).store(scores)
    elif inputs.cache.format.is_half:
        scores = half_products(keys, step, query, False)
    else:
        scores = fp8_products(keys, step, query)
    return scores


@gluon.jit
def _missing_keys(requests: Requests, keys: Keys, step: gl.tensor, count: gl.tensor) -> tuple:
    """For each half of a tile, a word with a bit for each key that `is_selected` denies.

    Every warp finds them alone, which takes no barrier.
    """
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    stage, bit = (
        pipeline.stage_of(keys.rings[0].full, step),
        1 << (gl.arange(0, 32, LANES) + opaque_zero(step)),
    )
    words: gl.tuple = ()
    for first in gl.static_range(0, TILE, 32):
        live = is_selected(requests, keys, stage, count, first, 32, LANES)
        words = words + (gl.sum(gl.where(live, 0, bit), 0),)
    return words


@gluon.jit
def _mask_missing(scores: gl.tensor, words: gl.tuple, zero: gl.tensor) -> gl.tensor:
    if (words[0] | words[1]) != 0:
        keep_branch()
        key = gl.arange(0, TILE, gl.SliceLayout(0, _SCORES))[None, :]
        own = gl.where(key < 32, words[0], words[1]) >> ((key & LANE) + zero)
        scores = gl.where(own & (1 << (key & (31 - LANE))) == 0, scores, -float("inf"))
    return scores


@gluon.jit
def _masked(
    partition: Partition,
    chunk: Segment,
    scores: gl.tensor,
    first: gl.tensor,
    missing: gl.tuple,
    zero: gl.tensor,
) -> gl.tensor:
    """A tile's scores, from position `first` on. Sparse MLA has words of `missing` keys."""
    if len(missing):
        scores = _mask_missing(scores, missing, zero)
    elif first + TILE > chunk.keys - chunk.q_tile.tokens:
        keep_branch()
        row = gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES)) + zero
        token = row_coords(partition.queries, chunk.q_tile, row)[0][:, None]
        key = gl.arange(0, TILE, gl.SliceLayout(0, _SCORES))[None, :]
        key = ((key & LANE) + zero) | (key & ~LANE)  # the other bits are constants, and free
        scores = mask_scores(scores, partition.queries, chunk.q_tile, chunk.keys, token, first, key)
    return scores


@gluon.jit
def _exact_scores(
    partition: Partition,
    chunk: Segment,
    operands: gl.tuple,
    scale: gl.tensor,
    first: gl.tensor,
    missing: gl.tuple,
    zero: gl.tensor,
) -> gl.tensor:
    scores = lazy_softmax.exact_products(operands[0], operands[1]) * scale
    return _masked(partition, chunk, scores, first, missing, zero)


@gluon.jit
def _score_chunk(
    inputs: Inputs,
    partition: Partition,
    shared: Shared,
    chunk: Segment,
    query: Query,
    turned: gl.tuple,
    scale: gl.tensor,
    step: gl.tensor,
    sent: gl.tensor,
) -> tuple:
    """Return `lazy.finish` and the largest scores, and `step` and `sent` after the chunk."""
    # With a third stage of keys, a tile's weights are held back until the next products are done.
    # The tensor cores then take its values while this group is in the softmax: 3 to 13% on an H200.
    HOLDS_BACK: gl.constexpr = not inputs.cache.format.is_half
    LEVEL: gl.constexpr = lazy_softmax.level_for(query.parts[0].dtype, shared.weights.dtype)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    IN_FP8: gl.constexpr = query.parts[0].dtype.is_fp8()
    keys = shared.fetched.keys
    state, slot = lazy_softmax.unseen(gl.zeros([ROWS, TILE], gl.float32, _SCORES)), gl.to_tensor(0)
    peak, ones = state.row_max, gl.full([ROWS], 1.0, gl.float32, BY_ROW)
    for tile in range(chunk.first, chunk.stop):
        pipeline.consumer_wait(keys.rings[0], step)
        missing: gl.tuple = ()
        if len(keys.slots):
            missing = _missing_keys(partition.requests, keys, step, chunk.keys - tile * TILE)
        scores, zero = _tile_scores(inputs, keys, step, query, turned), opaque_zero(step)
        if HOLDS_BACK:
            if tile > chunk.first:
                pipeline.arrive(shared.passed.full, slot)
        if len(turned):
            scores = turned[0].index(zero).permute((1, 0)).load(_SCORES)
        if IN_FP8:
            barrier()  # after a signal, Triton 3.6 would put one into `_exact_scores`
            operands = fp8_operands(keys, step, query)
            if tile == chunk.first:
                TERMS: gl.constexpr = inputs.rank // 2 + inputs.rope
                limit = lazy_softmax.sampled_limit(
                    operands[0], operands[1], scores, scale, 0, TERMS
                )
                if len(missing):  # a sample of no keys shows nothing
                    limit = gl.where(~missing[0] << (32 - lazy_softmax.SAMPLE) == 0, -1.0, limit)
                state = lazy_softmax.LazySoftmax(
                    state.row_max, state.scale, state.bias, state.row_sum, limit
                )
        scores = _masked(partition, chunk, scores * scale, tile * TILE, missing, zero)
        if len(keys.slots):
            peak = gl.maximum(peak, gl.max(scores, 1))  # the state's lags
        if IN_FP8:
            state, packed, decay = lazy_softmax.step(
                state, scores, ones, ones[:, None], LEVEL,
                _exact_scores, (partition, chunk, operands, scale, tile * TILE, missing, zero),
            )  # fmt: skip
        else:
            state, packed, decay = lazy_softmax.step(state, scores, ones, ones[:, None], LEVEL)
        weights = lazy_softmax.operand(packed, shared.weights.dtype, _SCORES)
        weights = in_key_units(weights, keys, pipeline.stage_of(keys.rings[0].full, step), 1)
        slot = pipeline.producer_acquire(shared.passed, sent)
        if not len(turned):  # all warps must be done with a RoPE part before weights replace it
            barrier()
        shared.weights.index(pipeline.stage_of(shared.weights, step) + zero).store(weights)
        shared.factors.index(slot).store(decay.reshape(ROWS))
        fence_async_shared()
        if not HOLDS_BACK:
            pipeline.arrive(shared.passed.full, slot)
        step, sent = step + 1, sent + 1
    if HOLDS_BACK:
        if chunk.stop > chunk.first:
            pipeline.arrive(shared.passed.full, slot)
    norm, log2_sum = lazy_softmax.finish(state, ones, LEVEL)
    return norm, log2_sum, peak, step, sent


@gluon.jit
def _score(
    inputs: Inputs, partition: Partition, results: Results, shared: Shared, sizes: Sizes
) -> None:
    IS_DIRECT: gl.constexpr = inputs.cache.format.is_half or sizes.in_fp8
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    query = make_query(inputs, ROWS, sizes.in_fp8)
    turned: gl.tuple = ()
    if not IS_DIRECT:  # a row's scores come from all four warps, and the softmax wants them in one
        LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [0, 1])
        turned = (gl.allocate_shared_memory(gl.float32, [1, TILE, ROWS], LAYOUT),)
    cursor = receive_run(shared.fetched)
    common_scale, out_scale = score_scale(inputs), value_scale(results)
    step, sent = 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor, False)
        unit = take_query(
            inputs, partition.queries, segment.q_tile, (), step, query, sizes.query, BY_ROW
        )
        scale = (unit * common_scale)[:, None]
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            norm, log2_sum, peak, step, sent = _score_chunk(
                inputs, partition, shared, chunk, query, turned, scale, step, sent
            )
            row = gl.arange(0, ROWS, BY_ROW) + opaque_zero(step)
            factor = finish_rows(
                results, partition.queries, chunk, row, norm, log2_sum, out_scale, peak
            )
            slot = pipeline.producer_acquire(shared.passed, sent)
            shared.factors.index(slot).store(factor)
            pipeline.arrive(shared.passed.full, slot)
            sent += 1


@gluon.jit
def _by_row(
    factors: gl.shared_memory_descriptor, totals: gl.tuple, AXIS: gl.constexpr
) -> gl.tensor:
    """A factor for each row, to broadcast over totals whose columns lie along AXIS."""
    return gl.expand_dims(factors.load(gl.SliceLayout(AXIS, totals[0].type.layout)), AXIS)


@gluon.jit
def _scaled(totals: gl.tuple, factors: gl.shared_memory_descriptor, AXIS: gl.constexpr) -> tuple:
    factor = _by_row(factors, totals, AXIS)
    return totals[0] * factor, totals[1] * factor


@gluon.jit
def _add_half(
    totals: gl.tuple, keys: Keys, stage: gl.tensor, weights: gl.shared_memory_descriptor
) -> tuple:
    """The tile's first piece is freed while the tensor cores take its second."""
    low = warpgroup_mma(weights, piece_of(keys, stage, 0), totals[0], is_async=True)
    high = warpgroup_mma(weights, piece_of(keys, stage, 1), totals[1], is_async=True)
    low = warpgroup_mma_wait(1, deps=[low])
    pipeline.consumer_release(keys.rings[0], stage)
    return low, warpgroup_mma_wait(0, deps=[high])


@gluon.jit
def _add_coded(
    FORMAT: gl.constexpr,
    totals: gl.tuple,
    keys: Keys,
    stage: gl.tensor,
    weights: gl.shared_memory_descriptor,
) -> tuple:
    """While the tensor cores take one half of some values, the next half is converted."""
    MMA: gl.constexpr = totals[0].type.layout
    sums = totals
    operands: gl.tuple = ()
    for first in gl.static_range(0, TILE, _STEP):
        codes = load_codes(keys, stage, first, _STEP)
        some = weights.slice(first, _STEP, 1).permute((1, 0))
        for half in gl.static_range(2):
            operands = (decode_values(FORMAT, codes, half, MMA),) + operands
            sums = sums[1], warpgroup_mma(operands[0], some, sums[0], is_async=True)
            if len(operands) > 1:
                warpgroup_mma_wait(1, deps=[operands[1]])
    done = warpgroup_mma_wait(0, deps=[sums[0], sums[1], operands[0]])
    return done[0], done[1]


@gluon.jit
def _gather_lap(
    FORMAT: gl.constexpr,
    shared: Shared,
    totals: gl.tuple,
    tiles: gl.tensor,
    step: gl.tensor,
    taken: gl.tensor,
) -> tuple:
    """Return the totals after so many more tiles, and the product of the decays on the way."""
    EVERY_WARP: gl.constexpr = gl.BlockedLayout([ROWS // 32], [32], [gl.num_warps()], [0])
    keys, decayed = shared.fetched.keys, gl.full([ROWS], 1.0, gl.float32, EVERY_WARP)
    for nth in range(step, step + tiles):
        slot = pipeline.consumer_wait(shared.passed, nth + (taken - step))
        stage = pipeline.stage_of(keys.rings[0].full, nth)
        decay = shared.factors.index(slot).load(EVERY_WARP)
        if gl.max((decay != 1).to(gl.int32), 0) > 0:
            totals = _scaled(totals, shared.factors.index(slot), 1 if FORMAT.is_half else 0)
            decayed *= decay
        weights = shared.weights.index(pipeline.stage_of(shared.weights, nth))
        if FORMAT.is_half:
            totals = _add_half(totals, keys, stage, weights)
        else:
            totals = _add_coded(FORMAT, totals, keys, stage, weights)
        pipeline.consumer_release(keys.rings[len(keys.rings) - 1], stage)
        pipeline.consumer_release(shared.passed, slot)
    return totals, decayed


@gluon.jit
def _gather_chunk(
    FORMAT: gl.constexpr,
    results: Results,
    shared: Shared,
    left: gl.tensor,
    step: gl.tensor,
    taken: gl.tensor,
) -> tuple:
    """Return the [row, column] result of so many tiles, and `step` and `taken` after them."""
    AXIS: gl.constexpr = 1 if FORMAT.is_half else 0  # of the columns
    HALF: gl.constexpr = results.width // 2
    if FORMAT.is_half:
        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, HALF // 128], [16, 128, 16])
        zeros = gl.zeros([ROWS, HALF], gl.float32, LAYOUT)
    else:
        zeros = gl.zeros([HALF, ROWS], gl.float32, mma_layout(gl.num_warps(), ROWS))
    totals = zeros, zeros
    for done in range(0, left, _LAP):
        tiles = gl.minimum(left - done, _LAP)
        totals, decayed = _gather_lap(FORMAT, shared, (zeros, zeros), tiles, step, taken)
        step, taken = step + tiles, taken + tiles
        low = acc_scratch_ptrs(results, zeros, 0, opaque_zero(step))
        high = acc_scratch_ptrs(results, zeros, 1, opaque_zero(step))
        if done > 0:
            shared.decayed.store(decayed)
            decay = _by_row(shared.decayed, totals, AXIS)
            totals = totals[0] + decay * gl.load(low), totals[1] + decay * gl.load(high)
        if left - done > _LAP:
            gl.store(low, totals[0])
            gl.store(high, totals[1])

    slot = pipeline.consumer_wait(shared.passed, taken)
    totals = _scaled(totals, shared.factors.index(slot), AXIS)
    pipeline.consumer_release(shared.passed, slot)
    if FORMAT.is_half:
        total = gl.join(totals[0], totals[1]).permute(0, 2, 1).reshape(ROWS, 2 * HALF)
        total = whole_sectors(total)
    else:
        total = value_order(totals[0], totals[1])
    return total, step, taken + 1


@gluon.jit
def _gather(inputs: Inputs, partition: Partition, results: Results, shared: Shared) -> None:
    cursor = receive_run(shared.fetched)
    step, taken = 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor, False)
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            total, step, taken = _gather_chunk(
                inputs.cache.format, results, shared, chunk.stop - chunk.first, step, taken
            )
            store_q_tile(results, partition.queries, chunk, total, opaque_zero(step))


@gluon.jit
def mla_wide_kernel(inputs: Inputs, partition: Partition, results: Results, sizes: Sizes) -> None:
    TYPE: gl.constexpr = inputs.cache.format.matmul_type
    PASSED: gl.constexpr = 4 if sizes.reuses_rope else 2
    BY_ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    fetched = make_fetched(inputs, partition.requests, sizes)
    shared = Shared(
        fetched,
        pipeline.make_pipeline(PASSED, 1, 1),
        fetched.keys.rope[0] if sizes.reuses_rope else make_rows(PASSED, ROWS, TILE, TYPE),
        gl.allocate_shared_memory(gl.float32, [PASSED, ROWS], BY_ROW),
        gl.allocate_shared_memory(gl.float32, [ROWS], BY_ROW),
    )
    gl.warp_specialize(
        [
            (fetch, (inputs, partition, results.tokens, shared.fetched, sizes)),
            (_score, (inputs, partition, results, shared, sizes)),
            (_gather, (inputs, partition, results, shared)),
        ],
        [4, results.width // 64],
        [sizes.score_registers, sizes.gather_registers],
    )
