"""The MLA kernel for BLOCK_M 16 and 32, which memory bounds.

One persistent CTA runs on each SM, with three roles:

    producer      4 warps        copies each KV tile (producer.py)
    QK consumer   4 warps        S^T = K Q^T, scaled and masked (transposed_qk.py)
    PV consumer   4 or 8 warps   the online softmax, O^T += V^T P^T, and the epilogue

KV tiles flow through the producer's pipeline. The QK consumer waits for a stage, stores the scores
beside it, and signals that they are there. The PV consumer waits for that signal and releases the
stage, which frees the keys and the scores together.

Both matmuls are transposed, so the rows of Q are wgmma's N axis and need no padding to 64.

Over FP8 on an H200, the copies and the arithmetic are both at their limit. At 256 requests of 8192
keys the copies alone take 292 us, the arithmetic alone 285 us, and both together 293 us.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from foveal.backends.common.mla import MlaInputs
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.results import Results, finish_rows, value_scale
from foveal.backends.common.scheduler import Partition, Segment, chunk_at
from foveal.backends.common.scores import Queries
from foveal.backends.common.softmax import Softmax, cast_probs, softmax_finish, softmax_step
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import decode_values, mma_layout, value_order
from foveal.backends.hopper.mla.matmuls import load_value_codes, rope_warp, value_half
from foveal.backends.hopper.mla.producer import (
    BLOCK_N,
    KvStages,
    MlaKernelConfig,
    Produced,
    descale_keys,
    is_shut,
    make_produced,
    producer,
)
from foveal.backends.hopper.mla.transposed_qk import (
    ScoreStages,
    make_score_stages,
    qk_consumer,
)
from foveal.backends.hopper.pipeline import barrier
from foveal.backends.hopper.segments import has_segment, read_segment, release_segment
from foveal.backends.hopper.split_kv import store_q_tile


@gluon.jit
def _softmax_tile(
    kv: KvStages, stages: ScoreStages, stage: gl.tensor, state: Softmax, softmax_smem: gl.tuple
) -> Softmax:
    """Take one step of the online softmax.

    The probabilities and the accumulator's row scales go to `softmax_smem`, which other warps may
    read after a barrier.
    """
    scores = stages.buffer.index(stage).load(state.row_sum.type.layout)
    state, probs, row_scale = softmax_step(state, scores, gl.max(scores, 0), 0)
    softmax_smem[0].store(descale_keys(cast_probs(probs, softmax_smem[0].dtype), kv, stage, 0))
    softmax_smem[1].store(row_scale)
    fence_async_shared()
    return state


@gluon.jit
def _add_pv(
    acc: gl.tensor, row_scale: gl.tensor, values: gl.tensor, probs: gl.shared_memory_descriptor
) -> gl.tensor:
    """Return the rescaled accumulator plus one tile's `V^T P^T`.

    Tensor cores truncate as they accumulate, which would lose a long tail of small probabilities.
    So each tile's product starts from zero, and is added in float32.
    """
    return acc * row_scale + warpgroup_mma(values, probs, gl.zeros_like(acc), use_acc=False)


@gluon.jit
def _pv_tile(
    FORMAT: gl.constexpr,
    kv: KvStages,
    stages: ScoreStages,
    stage: gl.tensor,
    softmax_smem: gl.tuple,
    state: Softmax,
    acc_o: gl.tuple,
    has_rope: gl.tuple,
) -> tuple:
    """Take one KV tile through the softmax and `V^T P^T`, and release its stage.

    Quantised values are multiplied in two halves of their columns. Their stage is released as soon
    as the codes are in registers, and the release is also the barrier that the softmax needs.
    """
    ACC_O: gl.constexpr = acc_o[0].type.layout
    probs = softmax_smem[0]
    if FORMAT.is_half:
        state = _softmax_tile(kv, stages, stage, state, softmax_smem)
        barrier()
        row_scale = softmax_smem[1].load(gl.SliceLayout(0, ACC_O))[None, :]
        acc_o = (_add_pv(acc_o[0], row_scale, kv.latent.index(stage).permute((1, 0)), probs),)
        pipeline.consumer_release(kv.pipes[0], stage)
    else:
        # While the first half is multiplied, the registers hold the second half decoded at BLOCK_M
        # 16, and its codes at 32. At 32, records leave no room even for those, and reload them.
        DECODES_BOTH: gl.constexpr = probs.shape[1] == 16
        RELOADS: gl.constexpr = FORMAT.scales_in_row and not DECODES_BOTH
        codes = load_value_codes(kv, stage, 0, BLOCK_N)
        low = value_half(FORMAT, kv, stage, codes, has_rope, 0, ACC_O)
        if DECODES_BOTH:
            high = value_half(FORMAT, kv, stage, codes, has_rope, 1, ACC_O)
        state = _softmax_tile(kv, stages, stage, state, softmax_smem)
        if RELOADS:
            barrier()
        else:
            pipeline.consumer_release(kv.pipes[0], stage)
        row_scale = softmax_smem[1].load(gl.SliceLayout(0, ACC_O))[None, :]
        acc_low = _add_pv(acc_o[0], row_scale, low, probs)
        if RELOADS:
            codes = load_value_codes(kv, stage, 0, BLOCK_N)
            pipeline.consumer_release(kv.pipes[0], stage)
        if not DECODES_BOTH:
            high = decode_values(FORMAT, codes, 1, ACC_O)
        acc_o = acc_low, _add_pv(acc_o[1], row_scale, high, probs)
    return state, acc_o


@gluon.jit
def _store_transposed(
    results: Results, queries: Queries, segment: Segment, out: gl.tensor, first: gl.tensor
) -> None:
    """Store an output whose threads hold few neighbouring columns, as a transposed matmul's do.

    It is regrouped for wide stores eight rows at a time, which takes 16 KB of shared memory.
    """
    BLOCK_M: gl.constexpr = out.shape[0]
    if BLOCK_M > 8:
        halves = gl.split(out.reshape(2, BLOCK_M // 2, out.shape[1]).permute(1, 2, 0))
        _store_transposed(results, queries, segment, halves[0], first)
        _store_transposed(results, queries, segment, halves[1], first + BLOCK_M // 2)
    else:
        BY_ROW: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps(), 1], [1, 0])
        store_q_tile(results, queries, segment, gl.convert_layout(out, BY_ROW), first)


@gluon.jit
def _epilogue(
    partition: Partition,
    results: Results,
    chunk: Segment,
    state: Softmax,
    acc_o: gl.tuple,
    softmax_smem: gl.tuple,
    scale: gl.tensor,
    zero: gl.tensor,
) -> None:
    """Normalise a chunk's accumulator, and store it and its LSE, as a final or partial result."""
    norm, log2_sum = softmax_finish(state, 0, softmax_smem[0].dtype)
    row = gl.arange(0, log2_sum.shape[0], log2_sum.type.layout) + zero
    softmax_smem[1].store(
        finish_rows(results, partition.queries, chunk, row, norm, log2_sum, scale, state.row_max)
    )
    factor = softmax_smem[1].load(gl.SliceLayout(0, acc_o[0].type.layout))[None, :]
    if len(acc_o) == 1:
        _store_transposed(
            results, partition.queries, chunk, (acc_o[0] * factor).permute(1, 0), zero
        )
    else:
        out = value_order(acc_o[0] * factor, acc_o[1] * factor)
        store_q_tile(results, partition.queries, chunk, out, zero)


@gluon.jit
def _pv_consumer(
    inputs: MlaInputs,
    partition: Partition,
    results: Results,
    produced: Produced,
    stages: ScoreStages,
) -> None:
    """Run the PV consumer, of which each warp owns 64 columns of the output."""
    BLOCK_M: gl.constexpr = results.block_m
    FORMAT: gl.constexpr = inputs.cache.format
    TYPE: gl.constexpr = FORMAT.matmul_type
    HALVES: gl.constexpr = 1 if FORMAT.is_half else 2
    SOFTMAX: gl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [1, gl.num_warps()], [0, 1])
    ACC_O: gl.constexpr = mma_layout(gl.num_warps(), BLOCK_M)  # [column, row]
    ROW_MAJOR: gl.constexpr = gl.NVMMASharedLayout(128, 16, transposed=True)
    softmax_smem = (
        gl.allocate_shared_memory(TYPE, [BLOCK_N, BLOCK_M], ROW_MAJOR),
        gl.allocate_shared_memory(gl.float32, [BLOCK_M], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    channel, segments, step = produced.segments, gl.to_tensor(0), 0
    has_rope = rope_warp(FORMAT)
    goes_on = has_segment(channel, segments)
    scale = value_scale(results)
    while goes_on:
        segment = read_segment(partition, channel, segments)
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            acc_o = (gl.zeros([results.width // HALVES, BLOCK_M], gl.float32, ACC_O),) * HALVES
            state = Softmax(
                gl.full([BLOCK_M], -float("inf"), gl.float32, gl.SliceLayout(0, SOFTMAX)),
                gl.zeros([BLOCK_N, BLOCK_M], gl.float32, SOFTMAX),
            )
            for _ in range(chunk.first, chunk.stop):
                stage = pipeline.wait(stages.full, step)
                state, acc_o = _pv_tile(
                    FORMAT, produced.kv, stages, stage, softmax_smem, state, acc_o, has_rope
                )
                step += 1
            chunk = chunk_at(partition, read_segment(partition, channel, segments), nth)
            _epilogue(
                partition, results, chunk, state, acc_o, softmax_smem, scale, opaque_zero(step)
            )
        release_segment(channel, segments)
        segments += 1
        goes_on = has_segment(channel, segments)


@gluon.jit
def mla_m16_kernel(
    inputs: MlaInputs, partition: Partition, results: Results, config: MlaKernelConfig
) -> None:
    if inputs.gate is not None:
        if is_shut(inputs.gate):
            return
    stages = make_score_stages(config, results.block_m)
    produced = make_produced(inputs, partition.requests, config)
    gl.warp_specialize(
        [
            (producer, (inputs, partition, results.tokens, produced, config)),
            (qk_consumer, (inputs, partition, produced, stages, config)),
            (_pv_consumer, (inputs, partition, results, produced, stages)),
        ],
        [4, results.width // 64],
        [config.qk_registers, config.pv_registers],
    )
