"""The m64 kernel's QK consumer for keys that wgmma reads as they are stored.

Those are 16-bit keys, and FP8 keys that meet an FP8 Q without an LSE. Each warp then has whole rows
of the scores, so this consumer also takes their lazy softmax and stores each chunk's LSE.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
)

from foveal.backends.common.mla import MlaInputs, hide_keys, may_hide_keys, score_scale
from foveal.backends.common.paged_kv import Requests, opaque_zero
from foveal.backends.common.ptx import keep_branch
from foveal.backends.common.results import Results, finish_rows, value_scale
from foveal.backends.common.scheduler import Partition, Segment, chunk_at
from foveal.backends.common.scores import LANE, row_coords, with_head_descales
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import mma_layout
from foveal.backends.hopper.mla.matmuls import (
    fp8_operands,
    qk_16bit,
    qk_fp8,
)
from foveal.backends.hopper.mla.producer import (
    BLOCK_N,
    KvStages,
    MlaKernelConfig,
    Produced,
    SharedQ,
    is_selected,
    load_q,
    make_shared_q,
)
from foveal.backends.hopper.pipeline import barrier
from foveal.backends.hopper.segments import has_segment, read_segment, release_segment

BLOCK_M = gl.constexpr(64)
_SCORES = gl.constexpr(mma_layout(4, BLOCK_N))  # [row, key]


class ProbStages(NamedTuple):
    """The probabilities in shared memory, on their way to `P V`."""

    # This Pipeline goes from the QK to the PV consumer. It has a step for each tile, and one more
    # for each chunk, whose row scales normalise the output.
    pipe: Any
    buffer: Any  # [stage, row, key], indexed by the KV step; it may be the KV tiles' RoPE part
    row_scales: Any  # [stage, row]


@gluon.jit
def _missing_keys(
    requests: Requests, kv: KvStages, step: gl.tensor, chunk: Segment, tile: gl.tensor
) -> tuple:
    """Return two words with a bit for each entry of a tile that selects no key, in sparse MLA.

    Every warp computes them by itself, which needs no barrier.
    """
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    stage = pipeline.stage_of(kv.pipes[0].full, step)
    bit = 1 << (gl.arange(0, 32, LANES) + opaque_zero(step))
    words: gl.tuple = ()
    for first in gl.static_range(0, BLOCK_N, 32):
        live = is_selected(requests, kv, stage, chunk, tile, first, 32, LANES)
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

    Sparse MLA passes the words of its `missing` keys. Dense MLA needs a mask in few tiles.
    """
    if len(missing):
        scores = _mask_missing(scores, missing, zero)
    elif may_hide_keys(partition, chunk, first):
        keep_branch()
        row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, _SCORES)) + zero
        token = row_coords(partition.queries, chunk.q_tile, row)[0][:, None]
        key = gl.arange(0, BLOCK_N, gl.SliceLayout(0, _SCORES))[None, :]
        # Only the lane's bits of a key need a register. The others are constants.
        key = ((key & LANE) + zero) | (key & ~LANE)
        scores = hide_keys(scores, partition.queries, chunk, token, first, key)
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
    kv: KvStages,
    sent: ProbStages,
    chunk: Segment,
    q_smem: SharedQ,
    scale: gl.tensor,
    step: gl.tensor,
    probs_step: gl.tensor,
) -> tuple:
    """Send the probabilities of a chunk's tiles to the PV consumer.

    Returns the results of `lazy_softmax.finish`, each row's largest score (in sparse MLA only), and
    the steps of the KV pipeline and of `sent` after the chunk.
    """
    LEVEL: gl.constexpr = lazy_softmax.level_for(q_smem.parts[0].dtype, sent.buffer.dtype)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    IN_FP8: gl.constexpr = q_smem.parts[0].dtype.is_fp8()
    state = lazy_softmax.unseen(gl.zeros([BLOCK_M, BLOCK_N], gl.float32, _SCORES))
    probs_stage = gl.to_tensor(0)
    max_logits, ones = state.row_max, gl.full([BLOCK_M], 1.0, gl.float32, BY_ROW)
    for tile in range(chunk.first, chunk.stop):
        pipeline.consumer_wait(kv.pipes[0], step)
        missing: gl.tuple = ()
        if len(kv.slots):
            missing = _missing_keys(partition.requests, kv, step, chunk, tile)
        scores = qk_fp8(kv, step, q_smem) if IN_FP8 else qk_16bit(kv, step, q_smem, False)
        zero = opaque_zero(step)
        if IN_FP8:
            # FP8 keys have a third stage, so a tile's probabilities can be held back until the next
            # `Q K^T` is done. The tensor cores then run its `P V` while this warpgroup is in the
            # softmax, which saves 3 to 13% on an H200.
            if tile > chunk.first:
                pipeline.arrive(sent.pipe.full, probs_stage)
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
        probs = lazy_softmax.operand(packed, sent.buffer.dtype, _SCORES)
        probs_stage = pipeline.producer_acquire(sent.pipe, probs_step)
        barrier()  # all warps must be done with a RoPE part before probabilities replace it
        sent.buffer.index(pipeline.stage_of(sent.buffer, step) + zero).store(probs)
        sent.row_scales.index(probs_stage).store(row_scale.reshape(BLOCK_M))
        fence_async_shared()
        if not IN_FP8:
            pipeline.arrive(sent.pipe.full, probs_stage)
        step, probs_step = step + 1, probs_step + 1
    if IN_FP8:
        if chunk.stop > chunk.first:
            pipeline.arrive(sent.pipe.full, probs_stage)
    norm, log2_sum = lazy_softmax.finish(state, ones, LEVEL)
    return norm, log2_sum, max_logits, step, probs_step


@gluon.jit
def qk_consumer(
    inputs: MlaInputs,
    partition: Partition,
    results: Results,
    produced: Produced,
    sent: ProbStages,
    config: MlaKernelConfig,
) -> None:
    """Run the QK consumer: load each Q tile, take its chunks' softmax, and store their LSEs."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    q_smem = make_shared_q(inputs, BLOCK_M, config.qk_in_fp8)
    channel, segments, step, probs_step = produced.segments, gl.to_tensor(0), 0, 0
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
                inputs, partition, produced.kv, sent, chunk, q_smem, scale, step, probs_step
            )
            chunk = chunk_at(partition, read_segment(partition, channel, segments), nth)
            row = gl.arange(0, BLOCK_M, BY_ROW) + opaque_zero(step)
            factor = finish_rows(
                results, partition.queries, chunk, row, norm, log2_sum, out_scale, max_logits
            )
            probs_stage = pipeline.producer_acquire(sent.pipe, probs_step)
            sent.row_scales.index(probs_stage).store(factor)
            pipeline.arrive(sent.pipe.full, probs_stage)
            probs_step += 1
        release_segment(channel, segments)
        segments += 1
        goes_on = has_segment(channel, segments)
