"""The QK consumer of the MLA kernels whose `Q K^T` is transposed.

`K Q^T` spreads a row's scores over all four warps of the QK consumer, so they must go through
shared memory before the softmax. The PV consumer takes them from there, and the QK consumer is left
with the matmul. Each role's time for a tile is the latency of one instruction stream, and this
makes the two about equal. With the softmax in the QK consumer, an H200 reads FP8 15% slower at 16
rows, and 6% slower at 64.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.mla import MlaInputs, hide_keys, may_hide_keys, score_scale
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import keep_branch
from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.common.scores import row_coords, with_head_descales
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import mma_layout
from foveal.backends.hopper.mla.matmuls import qk_transposed
from foveal.backends.hopper.mla.producer import (
    BLOCK_N,
    MlaKernelConfig,
    Produced,
    is_selected,
    load_q,
    make_shared_q,
)
from foveal.backends.hopper.segments import has_segment, read_segment, release_segment


class ScoreStages(NamedTuple):
    """The scores in shared memory, on their way from the QK to the PV consumer."""

    buffer: Any  # [stage, key, row]
    full: Any  # an mbarrier for each stage
    # A tuple with the "empty" mbarriers. With as many stages as the keys have there are none, since
    # the keys' pipeline then frees both.
    empty: Any


@gluon.jit
def make_score_stages(config: MlaKernelConfig, BLOCK_M: gl.constexpr) -> ScoreStages:
    STAGES: gl.constexpr = config.score_stages
    BY_ROW: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [0, 1])
    buffer = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_N, BLOCK_M], BY_ROW)
    empty: gl.tuple = ()
    if config.num_stages > STAGES:
        empty = (pipeline.make_mbarriers(STAGES, 1),)
    return ScoreStages(buffer, pipeline.make_mbarriers(STAGES, 1), empty)


@gluon.jit
def _mask_dense(
    partition: Partition, segment: Segment, scores: gl.tensor, first: gl.tensor, zero: gl.tensor
) -> gl.tensor:
    """Mask the tile that starts at key `first`.

    Few tiles need that. A branch around it saves 3% at 32 rows on an H200, but costs 1% at 16.
    """
    row = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    if scores.shape[1] == 16 or may_hide_keys(partition, segment, first):
        if scores.shape[1] > 16:
            keep_branch()
            row += zero
        token = row_coords(partition.queries, segment.q_tile, row)[0][None, :]
        key = gl.arange(0, BLOCK_N, gl.SliceLayout(1, scores.type.layout))[:, None]
        scores = hide_keys(scores, partition.queries, segment, token, first, key)
    return scores


@gluon.jit
def qk_consumer(
    inputs: MlaInputs,
    partition: Partition,
    produced: Produced,
    stages: ScoreStages,
    config: MlaKernelConfig,
) -> None:
    """Run the QK consumer, which loads each Q tile and passes on masked scores in log2 units."""
    BLOCK_M: gl.constexpr = partition.queries.block_m
    SCORES: gl.constexpr = mma_layout(4, BLOCK_M)  # [key, row]
    BY_ROW: gl.constexpr = gl.SliceLayout(0, SCORES)
    BY_KEY: gl.constexpr = gl.SliceLayout(1, SCORES)
    RELOADS: gl.constexpr = BLOCK_M == 64  # the rows' scales would take too many registers
    q_smem = make_shared_q(inputs, BLOCK_M, False)
    staging, kv = produced.q_staging, produced.kv
    channel, segments, step = produced.segments, gl.to_tensor(0), 0
    goes_on = has_segment(channel, segments)
    common_scale = score_scale(inputs)
    while goes_on:
        segment = read_segment(partition, channel, segments)
        release_segment(channel, segments)
        q_tile, row = segment.q_tile, gl.arange(0, BLOCK_M, BY_ROW) + opaque_zero(step)
        descale = load_q(
            inputs, partition.queries, q_tile, staging, segments, q_smem, config.q_route, BY_ROW
        )
        descale = with_head_descales(descale, inputs.q_head_scales, partition.queries, q_tile, row)
        scale = descale * common_scale
        if RELOADS:
            q_smem.descales.store(scale)
        for tile in range(segment.first, segment.stop):
            stage = pipeline.consumer_wait(kv.pipes[0], step)
            if len(kv.slots):
                live = is_selected(partition.requests, kv, stage, segment, tile, 0, BLOCK_N, BY_KEY)
            scores = qk_transposed(inputs, kv, step, q_smem)
            scores *= (q_smem.descales.load(BY_ROW) if RELOADS else scale)[None, :]
            if partition.requests.pool is None:
                scores = _mask_dense(partition, segment, scores, tile * BLOCK_N, opaque_zero(step))
            else:
                scores = gl.where(live[:, None], scores, -float("inf"))
            if len(stages.empty):
                pipe = pipeline.Pipeline(stages.full, stages.empty[0])
                stage = pipeline.producer_acquire(pipe, step) + opaque_zero(step)
            stages.buffer.index(stage).store(scores)
            pipeline.arrive(stages.full, stage)
            step += 1
        segments += 1
        goes_on = has_segment(channel, segments)
