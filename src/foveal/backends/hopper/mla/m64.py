"""The MLA kernel for BLOCK_M 64, which the tensor cores bound.

One persistent CTA runs on each SM, with three roles:

    producer      4 warps        copies each KV tile (producer.py)
    QK consumer   4 warps        S = Q K^T, the lazy softmax, and each chunk's LSE
    PV consumer   4 or 8 warps   O += P V, and each chunk's output

KV tiles flow through the producer's pipelines. The QK consumer reads them first, and the PV
consumer releases them. A second pipeline, `probs_pipe`, carries each tile's probabilities and row
scales from the QK to the PV consumer, and after a chunk's last tile the factors that normalise it.

The output accumulator takes half of an SM's registers, so the PV consumer does little else, and
rescales it only when the softmax has moved a running max. 16-bit values go to wgmma from shared
memory. Quantised keys and values are decoded in registers, which makes them the A operand, so their
matmuls are transposed. The exception is an FP8 Q over FP8 keys without an LSE, whose `Q K^T` runs
on the FP8 tensor cores.

With a 16-bit Q over FP8 keys the QK consumer is the limit, because it decodes, multiplies and takes
the softmax in one chain: 2.2 us a tile on an H200, against 1.7 us with an FP8 Q. The registers have
no room for a second such warpgroup.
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
from foveal.backends.common.mla import MlaInputs, score_scale
from foveal.backends.common.paged_kv import Requests, opaque_zero
from foveal.backends.common.ptx import keep_branch, wait_for_wgmmas
from foveal.backends.common.scheduler import Partition, Segment, chunk_at
from foveal.backends.common.scores import LANE, mask_scores, row_coords, with_head_descales
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import decode_values, mma_layout, value_order, whole_sectors
from foveal.backends.hopper.mla.matmuls import (
    fp8_operands,
    load_value_codes,
    qk_16bit,
    qk_fp8,
    qk_transposed,
)
from foveal.backends.hopper.mla.producer import (
    BLOCK_N,
    KvStages,
    MlaKernelConfig,
    Produced,
    SharedQ,
    descale_keys,
    is_selected,
    latent_slice,
    load_q,
    make_produced,
    make_shared_q,
    producer,
)
from foveal.backends.hopper.pipeline import barrier, make_rows
from foveal.backends.hopper.segments import has_segment, read_segment, release_segment
from foveal.backends.hopper.split_kv import acc_scratch_ptrs, store_q_tile

BLOCK_M = gl.constexpr(64)
_PV_KEYS = gl.constexpr(16)  # keys whose values are decoded at a time
_FLUSH_TILES = gl.constexpr(FLUSH_INTERVAL // BLOCK_N)
_SCORES = gl.constexpr(mma_layout(4, BLOCK_N))  # [row, key]


class M64Shared(NamedTuple):
    """The shared memory that joins the three roles."""

    produced: Produced
    # This Pipeline goes from the QK to the PV consumer. It has a step for each tile, and one more
    # for each chunk, whose row scales normalise the output.
    probs_pipe: Any
    probs: Any  # [stage, row, key], indexed by the KV step; it may be the KV tiles' RoPE part
    row_scales: Any  # [stage, row]
    flush_scale: Any  # [row]: what rescales a flushed accumulator; only the PV consumer uses it


@gluon.jit
def _qk_tile(
    inputs: MlaInputs, kv: KvStages, step: gl.tensor, q_smem: SharedQ, transposed: gl.tuple
) -> gl.tensor:
    """Return one tile's `Q K^T`, unscaled.

    If the keys must be decoded, the product is `K Q^T`. It is then stored in `transposed`, from
    which the caller reads it after a barrier.
    """
    if len(transposed):
        scores = qk_transposed(inputs, kv, step, q_smem)
        transposed[0].index(opaque_zero(step)).store(scores)
    elif inputs.cache.format.is_half:
        scores = qk_16bit(kv, step, q_smem, False)
    else:
        scores = qk_fp8(kv, step, q_smem)
    return scores


@gluon.jit
def _missing_keys(requests: Requests, kv: KvStages, step: gl.tensor, count: gl.tensor) -> tuple:
    """Return two words with a bit for each entry of a tile that selects no key, in sparse MLA.

    Every warp computes them by itself, which needs no barrier.
    """
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    stage = pipeline.stage_of(kv.pipes[0].full, step)
    bit = 1 << (gl.arange(0, 32, LANES) + opaque_zero(step))
    words: gl.tuple = ()
    for first in gl.static_range(0, BLOCK_N, 32):
        live = is_selected(requests, kv, stage, count, first, 32, LANES)
        words = words + (gl.sum(gl.where(live, 0, bit), 0),)
    return words


@gluon.jit
def _mask_missing(scores: gl.tensor, words: gl.tuple, zero: gl.tensor) -> gl.tensor:
    """Mask the keys that `_missing_keys` found, behind a branch that full tiles skip."""
    if (words[0] | words[1]) != 0:
        keep_branch()
        key = gl.arange(0, BLOCK_N, gl.SliceLayout(0, _SCORES))[None, :]
        own = gl.where(key < 32, words[0], words[1]) >> ((key & LANE) + zero)
        scores = gl.where(own & (1 << (key & (31 - LANE))) == 0, scores, -float("inf"))
    return scores


@gluon.jit
def _mask(
    partition: Partition,
    chunk: Segment,
    scores: gl.tensor,
    first: gl.tensor,
    missing: gl.tuple,
    zero: gl.tensor,
) -> gl.tensor:
    """Mask the scores of the tile that starts at key `first`.

    Sparse MLA passes the words of its `missing` keys. Dense MLA needs a mask only in the tiles that
    reach the keys of the request's new tokens.
    """
    if len(missing):
        scores = _mask_missing(scores, missing, zero)
    elif first + BLOCK_N > chunk.keys - chunk.q_tile.tokens:
        keep_branch()
        row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, _SCORES)) + zero
        token = row_coords(partition.queries, chunk.q_tile, row)[0][:, None]
        key = gl.arange(0, BLOCK_N, gl.SliceLayout(0, _SCORES))[None, :]
        # Only the lane's bits of a key need a register. The others are constants.
        key = ((key & LANE) + zero) | (key & ~LANE)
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
    """Recompute a warp's scaled and masked scores for the lazy softmax's FP8 fallback."""
    scores = lazy_softmax.exact_products(operands[0], operands[1]) * scale
    return _mask(partition, chunk, scores, first, missing, zero)


@gluon.jit
def _qk_chunk(
    inputs: MlaInputs,
    partition: Partition,
    shared: M64Shared,
    chunk: Segment,
    q_smem: SharedQ,
    transposed: gl.tuple,
    scale: gl.tensor,
    step: gl.tensor,
    probs_step: gl.tensor,
) -> tuple:
    """Send the probabilities of a chunk's tiles to the PV consumer.

    Returns the results of `lazy_softmax.finish`, each row's largest score (in sparse MLA only), and
    the steps of the KV pipeline and of `probs_pipe` after the chunk.
    """
    # Quantised keys have a third stage, so a tile's probabilities can be held back until the next
    # `Q K^T` is done. The tensor cores then run its `P V` while this warpgroup is in the softmax,
    # which saves 3 to 13% on an H200.
    HOLDS_BACK: gl.constexpr = not inputs.cache.format.is_half
    LEVEL: gl.constexpr = lazy_softmax.level_for(q_smem.parts[0].dtype, shared.probs.dtype)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    IN_FP8: gl.constexpr = q_smem.parts[0].dtype.is_fp8()
    kv = shared.produced.kv
    state = lazy_softmax.unseen(gl.zeros([BLOCK_M, BLOCK_N], gl.float32, _SCORES))
    probs_stage = gl.to_tensor(0)
    max_logits, ones = state.row_max, gl.full([BLOCK_M], 1.0, gl.float32, BY_ROW)
    for tile in range(chunk.first, chunk.stop):
        pipeline.consumer_wait(kv.pipes[0], step)
        missing: gl.tuple = ()
        if len(kv.slots):
            missing = _missing_keys(partition.requests, kv, step, chunk.keys - tile * BLOCK_N)
        scores, zero = _qk_tile(inputs, kv, step, q_smem, transposed), opaque_zero(step)
        if HOLDS_BACK:
            if tile > chunk.first:
                pipeline.arrive(shared.probs_pipe.full, probs_stage)
        if len(transposed):
            scores = transposed[0].index(zero).permute((1, 0)).load(_SCORES)
        if IN_FP8:
            # Without this barrier after the arrival, Triton 3.6 would put one into `_exact_scores`,
            # which not all warps run.
            barrier()
            operands = fp8_operands(kv, step, q_smem)
            if tile == chunk.first:
                TERMS: gl.constexpr = inputs.rank // 2 + inputs.rope_dim
                limit = lazy_softmax.sampled_limit(
                    operands[0], operands[1], scores, scale, 0, TERMS
                )
                # If no sampled key is selected, the sample shows nothing about the error.
                if len(missing):
                    limit = gl.where(~missing[0] << (32 - lazy_softmax.SAMPLE) == 0, -1.0, limit)
                state = lazy_softmax.LazySoftmax(
                    state.row_max, state.scale, state.bias, state.row_sum, limit
                )
        scores = _mask(partition, chunk, scores * scale, tile * BLOCK_N, missing, zero)
        if len(kv.slots):
            # The lazy softmax's running max lags, so the true max is tracked apart.
            max_logits = gl.maximum(max_logits, gl.max(scores, 1))
        if IN_FP8:
            state, packed, row_scale = lazy_softmax.step(
                state, scores, ones, ones[:, None], LEVEL,
                _exact_scores, (partition, chunk, operands, scale, tile * BLOCK_N, missing, zero),
            )  # fmt: skip
        else:
            state, packed, row_scale = lazy_softmax.step(state, scores, ones, ones[:, None], LEVEL)
        probs = lazy_softmax.operand(packed, shared.probs.dtype, _SCORES)
        probs = descale_keys(probs, kv, pipeline.stage_of(kv.pipes[0].full, step), 1)
        probs_stage = pipeline.producer_acquire(shared.probs_pipe, probs_step)
        # All warps must be done with a RoPE part before probabilities replace it.
        if not len(transposed):
            barrier()
        shared.probs.index(pipeline.stage_of(shared.probs, step) + zero).store(probs)
        shared.row_scales.index(probs_stage).store(row_scale.reshape(BLOCK_M))
        fence_async_shared()
        if not HOLDS_BACK:
            pipeline.arrive(shared.probs_pipe.full, probs_stage)
        step, probs_step = step + 1, probs_step + 1
    if HOLDS_BACK:
        if chunk.stop > chunk.first:
            pipeline.arrive(shared.probs_pipe.full, probs_stage)
    norm, log2_sum = lazy_softmax.finish(state, ones, LEVEL)
    return norm, log2_sum, max_logits, step, probs_step


@gluon.jit
def _qk_consumer(
    inputs: MlaInputs,
    partition: Partition,
    results: Results,
    shared: M64Shared,
    config: MlaKernelConfig,
) -> None:
    """Run the QK consumer: load each Q tile, take its chunks' softmax, and store their LSEs."""
    IS_DIRECT: gl.constexpr = inputs.cache.format.is_half or config.qk_in_fp8
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    q_smem = make_shared_q(inputs, BLOCK_M, config.qk_in_fp8)
    transposed: gl.tuple = ()
    # `K Q^T` spreads a row's scores over all four warps, but the softmax needs them in one.
    if not IS_DIRECT:
        LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [0, 1])
        transposed = (gl.allocate_shared_memory(gl.float32, [1, BLOCK_N, BLOCK_M], LAYOUT),)
    channel, segments, step, probs_step = shared.produced.segments, gl.to_tensor(0), 0, 0
    goes_on = has_segment(channel, segments)
    common_scale, out_scale = score_scale(inputs), value_scale(results)
    while goes_on:
        segment = read_segment(partition, channel, segments)
        descale = load_q(
            inputs, partition.queries, segment.q_tile, (), step, q_smem, config.q_route, BY_ROW
        )
        descale = with_head_descales(
            descale, inputs.q_head_scales, partition.queries, segment.q_tile,
            gl.arange(0, BLOCK_M, BY_ROW),
        )  # fmt: skip
        scale = (descale * common_scale)[:, None]
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            norm, log2_sum, max_logits, step, probs_step = _qk_chunk(
                inputs, partition, shared, chunk, q_smem, transposed, scale, step, probs_step
            )
            chunk = chunk_at(partition, read_segment(partition, channel, segments), nth)
            row = gl.arange(0, BLOCK_M, BY_ROW) + opaque_zero(step)
            factor = finish_rows(
                results, partition.queries, chunk, row, norm, log2_sum, out_scale, max_logits
            )
            probs_stage = pipeline.producer_acquire(shared.probs_pipe, probs_step)
            shared.row_scales.index(probs_stage).store(factor)
            pipeline.arrive(shared.probs_pipe.full, probs_stage)
            probs_step += 1
        release_segment(channel, segments)
        segments += 1
        goes_on = has_segment(channel, segments)


@gluon.jit
def _by_row(
    row_scales: gl.shared_memory_descriptor, acc_o: gl.tuple, AXIS: gl.constexpr
) -> gl.tensor:
    """Load a factor for each row, to broadcast over an accumulator with columns along AXIS."""
    return gl.expand_dims(row_scales.load(gl.SliceLayout(AXIS, acc_o[0].type.layout)), AXIS)


@gluon.jit
def _rescale(acc_o: gl.tuple, row_scales: gl.shared_memory_descriptor, AXIS: gl.constexpr) -> tuple:
    factor = _by_row(row_scales, acc_o, AXIS)
    return acc_o[0] * factor, acc_o[1] * factor


@gluon.jit
def _add_pv_16bit(
    acc_o: gl.tuple, kv: KvStages, stage: gl.tensor, probs: gl.shared_memory_descriptor
) -> tuple:
    """Add `P V` for 16-bit values. The first slice is released while the second is multiplied."""
    low = warpgroup_mma(probs, latent_slice(kv, stage, 0), acc_o[0], is_async=True)
    high = warpgroup_mma(probs, latent_slice(kv, stage, 1), acc_o[1], is_async=True)
    low = warpgroup_mma_wait(1, deps=[low])
    pipeline.consumer_release(kv.pipes[0], stage)
    return low, warpgroup_mma_wait(0, deps=[high])


@gluon.jit
def _add_pv_codes(
    FORMAT: gl.constexpr,
    acc_o: gl.tuple,
    kv: KvStages,
    stage: gl.tensor,
    probs: gl.shared_memory_descriptor,
) -> tuple:
    """Add `V^T P^T` for quantised values, 16 keys and one half of the columns at a time.

    The next half is decoded while the tensor cores multiply one. The two accumulators swap places
    at each step, so the one that is due always comes first.
    """
    MMA: gl.constexpr = acc_o[0].type.layout
    accs = acc_o
    operands: gl.tuple = ()
    for first in gl.static_range(0, BLOCK_N, _PV_KEYS):
        codes = load_value_codes(kv, stage, first, _PV_KEYS)
        some_probs = probs.slice(first, _PV_KEYS, 1).permute((1, 0))
        for half in gl.static_range(2):
            operands = (decode_values(FORMAT, codes, half, MMA),) + operands
            accs = accs[1], warpgroup_mma(operands[0], some_probs, accs[0], is_async=True)
            if len(operands) > 1:
                wait_for_wgmmas(1)
    done = warpgroup_mma_wait(0, deps=[accs[0], accs[1], operands[0]])
    return done[0], done[1]


@gluon.jit
def _pv_tiles(
    FORMAT: gl.constexpr,
    shared: M64Shared,
    acc_o: gl.tuple,
    tiles: gl.tensor,
    step: gl.tensor,
    probs_step: gl.tensor,
) -> tuple:
    """Accumulate `tiles` KV tiles. Return the accumulator and the product of their row scales."""
    EVERY_WARP: gl.constexpr = gl.BlockedLayout([BLOCK_M // 32], [32], [gl.num_warps()], [0])
    kv, flush_scale = shared.produced.kv, gl.full([BLOCK_M], 1.0, gl.float32, EVERY_WARP)
    for nth in range(step, step + tiles):
        probs_stage = pipeline.consumer_wait(shared.probs_pipe, nth + (probs_step - step))
        stage = pipeline.stage_of(kv.pipes[0].full, nth)
        row_scale = shared.row_scales.index(probs_stage).load(EVERY_WARP)
        if gl.max((row_scale != 1).to(gl.int32), 0) > 0:
            acc_o = _rescale(
                acc_o, shared.row_scales.index(probs_stage), 1 if FORMAT.is_half else 0
            )
            flush_scale *= row_scale
        probs = shared.probs.index(pipeline.stage_of(shared.probs, nth))
        if FORMAT.is_half:
            acc_o = _add_pv_16bit(acc_o, kv, stage, probs)
        else:
            acc_o = _add_pv_codes(FORMAT, acc_o, kv, stage, probs)
        pipeline.consumer_release(kv.pipes[len(kv.pipes) - 1], stage)
        pipeline.consumer_release(shared.probs_pipe, probs_stage)
    return acc_o, flush_scale


@gluon.jit
def _pv_chunk(
    FORMAT: gl.constexpr,
    results: Results,
    shared: M64Shared,
    left: gl.tensor,
    step: gl.tensor,
    probs_step: gl.tensor,
) -> tuple:
    """Return the `[row, column]` output of a chunk of `left` tiles, and both steps after it.

    Tensor cores truncate as they accumulate, which would lose a long tail of small probabilities.
    So the accumulator is flushed to scratch every FLUSH_INTERVAL keys, and starts again from zero.
    """
    AXIS: gl.constexpr = 1 if FORMAT.is_half else 0  # of the columns
    HALF: gl.constexpr = results.width // 2
    if FORMAT.is_half:
        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, HALF // 128], [16, 128, 16])
        zeros = gl.zeros([BLOCK_M, HALF], gl.float32, LAYOUT)
    else:
        zeros = gl.zeros([HALF, BLOCK_M], gl.float32, mma_layout(gl.num_warps(), BLOCK_M))
    acc_o = zeros, zeros
    for done in range(0, left, _FLUSH_TILES):
        tiles = gl.minimum(left - done, _FLUSH_TILES)
        acc_o, flush_scale = _pv_tiles(FORMAT, shared, (zeros, zeros), tiles, step, probs_step)
        step, probs_step = step + tiles, probs_step + tiles
        low = acc_scratch_ptrs(results, zeros, 0, opaque_zero(step))
        high = acc_scratch_ptrs(results, zeros, 1, opaque_zero(step))
        if done > 0:
            shared.flush_scale.store(flush_scale)
            row_scale = _by_row(shared.flush_scale, acc_o, AXIS)
            acc_o = acc_o[0] + row_scale * gl.load(low), acc_o[1] + row_scale * gl.load(high)
        if left - done > _FLUSH_TILES:
            gl.store(low, acc_o[0])
            gl.store(high, acc_o[1])

    probs_stage = pipeline.consumer_wait(shared.probs_pipe, probs_step)
    acc_o = _rescale(acc_o, shared.row_scales.index(probs_stage), AXIS)
    pipeline.consumer_release(shared.probs_pipe, probs_stage)
    if FORMAT.is_half:
        out = gl.join(acc_o[0], acc_o[1]).permute(0, 2, 1).reshape(BLOCK_M, 2 * HALF)
        out = whole_sectors(out)
    else:
        out = value_order(acc_o[0], acc_o[1])
    return out, step, probs_step + 1


@gluon.jit
def _pv_consumer(
    inputs: MlaInputs, partition: Partition, results: Results, shared: M64Shared
) -> None:
    """Run the PV consumer: accumulate each chunk, and store it as a final or partial result."""
    channel, segments, step, probs_step = shared.produced.segments, gl.to_tensor(0), 0, 0
    while has_segment(channel, segments):
        segment = read_segment(partition, channel, segments)
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            out, step, probs_step = _pv_chunk(
                inputs.cache.format, results, shared, chunk.stop - chunk.first, step, probs_step
            )
            store_q_tile(results, partition.queries, chunk, out, opaque_zero(step))
        release_segment(channel, segments)
        segments += 1


@gluon.jit
def mla_m64_kernel(
    inputs: MlaInputs, partition: Partition, results: Results, config: MlaKernelConfig
) -> None:
    TYPE: gl.constexpr = inputs.cache.format.matmul_type
    STAGES: gl.constexpr = 4 if config.reuses_rope else 2  # of `probs_pipe`
    BY_ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    produced = make_produced(inputs, partition.requests, config)
    shared = M64Shared(
        produced,
        pipeline.make_pipeline(STAGES, 1, 1),
        produced.kv.rope[0] if config.reuses_rope else make_rows(STAGES, BLOCK_M, BLOCK_N, TYPE),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], BY_ROW),
        gl.allocate_shared_memory(gl.float32, [BLOCK_M], BY_ROW),
    )
    gl.warp_specialize(
        [
            (producer, (inputs, partition, results.tokens, shared.produced, config)),
            (_qk_consumer, (inputs, partition, results, shared, config)),
            (_pv_consumer, (inputs, partition, results, shared)),
        ],
        [4, results.width // 64],
        [config.qk_registers, config.pv_registers],
    )
