"""The MLA kernel for BLOCK_M 64, which the tensor cores bound.

One persistent CTA runs on each SM, with three roles:

    producer      4 warps        copies each KV tile (producer.py)
    QK consumer   4 warps        S = Q K^T
    PV consumer   4 or 8 warps   O += P V, and each chunk's output

KV tiles flow through the producer's pipelines. The QK consumer reads them first, and the PV
consumer releases them. The output accumulator takes half of an SM's registers, and is rescaled only
when the lazy softmax has moved a running max.

16-bit values go to wgmma from shared memory. Quantised keys and values are decoded in registers,
which makes them the A operand, so their matmuls are transposed. That decides who takes the softmax:

    direct_qk.py      The QK consumer does, and sends probabilities and row scales. This serves
                      16-bit keys, and an FP8 Q over FP8 keys without an LSE.
    transposed_qk.py  The QK consumer has to decode the keys, and sends scores to the PV consumer.

With a 16-bit Q over FP8 keys, a tile takes 1.8 us on an H200, against 1.4 us with an FP8 Q. The PV
consumer is then the limit: it waits for shared memory, whose bandwidth wgmma needs too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal.backends.common.mla import MlaInputs
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import wait_for_wgmmas
from foveal.backends.common.results import Results, finish_rows
from foveal.backends.common.scheduler import Partition, Segment, chunk_at
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import decode_values, mma_layout, value_order, whole_sectors
from foveal.backends.hopper.mla import direct_qk, transposed_qk
from foveal.backends.hopper.mla.direct_qk import BLOCK_M, ProbStages
from foveal.backends.hopper.mla.matmuls import (
    load_value_codes,
)
from foveal.backends.hopper.mla.producer import (
    BLOCK_N,
    KvStages,
    MlaKernelConfig,
    Produced,
    descale_keys,
    is_shut,
    latent_slice,
    make_produced,
    producer,
)
from foveal.backends.hopper.pipeline import make_rows
from foveal.backends.hopper.segments import has_segment, read_segment, release_segment
from foveal.backends.hopper.split_kv import (
    acc_scratch_ptrs,
    check_shared_pages,
    has_no_groups,
    store_q_tile,
)

_PV_KEYS = gl.constexpr(16)  # keys whose values are decoded at a time
_FLUSH_TILES = gl.constexpr(FLUSH_INTERVAL // BLOCK_N)


@gluon.constexpr_function
def _pv_scores(warps: int) -> gl.DistributedLinearLayout:
    """Return the [row, key] layout of an accumulator, but with one row a thread for 8 warps."""
    rows = [[8, 0], [16, 0], [32, 0]]
    own = rows[: warps == 4]
    registers = [[0, 1], *own, [0, 8], [0, 16], [0, 32]]
    lanes = [[0, 2], [0, 4], [2, 0], [4, 0], [1, 0]]  # in this order, loads have no bank conflicts
    return gl.DistributedLinearLayout(registers, lanes, rows[len(own) :], [], [64, 64])


class M64Shared(NamedTuple):
    """The shared memory that joins the three roles."""

    produced: Produced
    probs: ProbStages  # with `scores`, it has one stage and no pipeline
    flush_scale: Any  # [row]: what rescales a flushed accumulator; only the PV consumer uses it
    scores: Any  # a tuple with ScoreStages if `Q K^T` is transposed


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
def _issue_pv_codes(
    FORMAT: gl.constexpr,
    acc_o: gl.tuple,
    kv: KvStages,
    stage: gl.tensor,
    probs: gl.shared_memory_descriptor,
    ahead: gl.tuple,
) -> tuple:
    """Issue `V^T P^T` for quantised values, and return what `warpgroup_mma_wait` must wait for.

    A step takes 16 keys and one half of the columns, and the next is decoded meanwhile. `ahead` has
    the first keys' codes. The two accumulators swap places at each step, so the one that is due
    always comes first.
    """
    MMA: gl.constexpr = acc_o[0].type.layout
    accs = acc_o
    operands: gl.tuple = ()
    for first in gl.static_range(0, BLOCK_N, _PV_KEYS):
        codes = ahead
        some_probs = probs.slice(first, _PV_KEYS, 1).permute((1, 0))
        for half in gl.static_range(2):
            operands = (decode_values(FORMAT, codes, half, MMA),) + operands
            if half == 1 and first + _PV_KEYS < BLOCK_N:
                ahead = load_value_codes(kv, stage, first + _PV_KEYS, _PV_KEYS)
            accs = accs[1], warpgroup_mma(operands[0], some_probs, accs[0], is_async=True)
            if len(operands) > 1:
                wait_for_wgmmas(1)
    return accs[0], accs[1], operands[0]


@gluon.constexpr_function
def _level(probs: gl.dtype) -> int:
    """Return the lazy softmax's LEVEL, for keys that are decoded to the probabilities' type."""
    return lazy_softmax.level_for(probs, probs)


@gluon.jit
def _thread_max(scores: gl.tensor) -> gl.tensor:
    """Return the [row, 4] maxima of each thread's own scores, which takes no shuffle."""
    return gl.max(gl.max(scores.reshape(BLOCK_M, 8, 4, 2), 3), 1)


@gluon.jit
def _load_scores(shared: M64Shared, step: gl.tensor) -> gl.tensor:
    at = pipeline.wait(shared.scores[0].full, step) + opaque_zero(step)
    return shared.scores[0].buffer.index(at).permute((1, 0)).load(_pv_scores(gl.num_warps()))


@gluon.jit
def _take_scores(shared: M64Shared, state: gl.tuple, scores: gl.tensor, step: gl.tensor) -> tuple:
    """Take a tile's softmax from transposed scores, and store its probabilities and row scales.

    `state` is the LazySoftmax, and the `_thread_max` so far, which sparse MLA returns.
    """
    stages, kv, zero = shared.scores[0], shared.produced.kv, opaque_zero(step)
    largest, ones = state[1], gl.zeros_like(state[0].row_max) + 1
    if len(kv.slots):
        largest = gl.maximum(largest, _thread_max(scores))
    softmax, packed, row_scale = lazy_softmax.step(
        state[0], scores, ones, ones[:, None], _level(shared.probs.buffer.dtype)
    )
    probs = lazy_softmax.operand(packed, shared.probs.buffer.dtype, None)
    probs = gl.convert_layout(probs, _pv_scores(gl.num_warps()), assert_trivial=True)
    shared.probs.buffer.index(zero).store(
        descale_keys(probs, kv, pipeline.stage_of(kv.pipes[0].full, step), 1)
    )
    shared.probs.row_scales.index(zero).store(row_scale.reshape(BLOCK_M))
    fence_async_shared()
    pipeline.arrive(stages.empty[0], pipeline.stage_of(stages.full, step))
    return softmax, largest


@gluon.jit
def _pv_tiles(
    FORMAT: gl.constexpr,
    shared: M64Shared,
    state: gl.tuple,
    acc_o: gl.tuple,
    tiles: gl.tensor,
    step: gl.tensor,
    probs_step: gl.tensor,
) -> tuple:
    """Accumulate `tiles` KV tiles. Return `state`, `acc_o` and the product of the row scales."""
    EVERY_WARP: gl.constexpr = gl.BlockedLayout([BLOCK_M // 32], [32], [gl.num_warps()], [0])
    kv, flush_scale = shared.produced.kv, gl.full([BLOCK_M], 1.0, gl.float32, EVERY_WARP)
    if len(shared.scores):
        scores = _load_scores(shared, step)
    for nth in range(step, step + tiles):
        if len(shared.scores):
            state, probs_stage = _take_scores(shared, state, scores, nth), opaque_zero(nth)
        else:
            probs_stage = pipeline.consumer_wait(shared.probs.pipe, nth + (probs_step - step))
        stage = pipeline.stage_of(kv.pipes[0].full, nth)
        row_scale = shared.probs.row_scales.index(probs_stage).load(EVERY_WARP)
        if not FORMAT.is_half:
            codes = load_value_codes(kv, stage, 0, _PV_KEYS)
        if gl.max((row_scale != 1).to(gl.int32), 0) > 0:
            acc_o = _rescale(
                acc_o, shared.probs.row_scales.index(probs_stage), 1 if FORMAT.is_half else 0
            )
            flush_scale *= row_scale
        probs = shared.probs.buffer.index(pipeline.stage_of(shared.probs.buffer, nth))
        if FORMAT.is_half:
            acc_o = _add_pv_16bit(acc_o, kv, stage, probs)
        else:
            pending = _issue_pv_codes(FORMAT, acc_o, kv, stage, probs, codes)
            if len(shared.scores):  # the next are loaded while the last matmuls run
                scores = gl.zeros_like(scores)
                if nth + 1 < step + tiles:
                    scores = _load_scores(shared, nth + 1)
            acc_o = warpgroup_mma_wait(0, deps=[pending[0], pending[1], pending[2]])[:2]
        pipeline.consumer_release(kv.pipes[len(kv.pipes) - 1], stage)
        if not len(shared.scores):
            pipeline.consumer_release(shared.probs.pipe, probs_stage)
    return state, acc_o, flush_scale


@gluon.jit
def _pv_chunk(
    FORMAT: gl.constexpr,
    results: Results,
    shared: M64Shared,
    left: gl.tensor,
    step: gl.tensor,
    probs_step: gl.tensor,
) -> tuple:
    """Return the state of `_take_scores`, if any, and the accumulator over `left` tiles.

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
    state: gl.tuple = ()
    if len(shared.scores):
        like = gl.full([BLOCK_M, BLOCK_N], -float("inf"), gl.float32, _pv_scores(gl.num_warps()))
        state = lazy_softmax.unseen(like), _thread_max(like)
    for done in range(0, left, _FLUSH_TILES):
        tiles = gl.minimum(left - done, _FLUSH_TILES)
        state, acc_o, flush_scale = _pv_tiles(
            FORMAT, shared, state, (zeros, zeros), tiles, step, probs_step
        )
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
    return state, acc_o


@gluon.jit
def _normalize(
    partition: Partition,
    results: Results,
    shared: M64Shared,
    chunk: Segment,
    state: gl.tuple,
    acc_o: gl.tuple,
    AXIS: gl.constexpr,
    probs_step: gl.tensor,
) -> tuple:
    """Multiply a chunk's accumulator by the factors that `finish_rows` gives the softmax's role."""
    if len(shared.scores):
        norm, log2_sum = lazy_softmax.finish(
            state[0], gl.zeros_like(state[0].row_max) + 1, _level(shared.probs.buffer.dtype)
        )
        largest = gl.convert_layout(gl.max(state[1], 1), norm.type.layout, assert_trivial=True)
        zero = opaque_zero(probs_step)
        row = gl.arange(0, BLOCK_M, norm.type.layout) + zero
        factor = finish_rows(results, partition.queries, chunk, row, norm, log2_sum, None, largest)
        shared.probs.row_scales.index(zero).store(factor)
        acc_o = _rescale(acc_o, shared.probs.row_scales.index(zero), AXIS)
    else:
        probs_stage = pipeline.consumer_wait(shared.probs.pipe, probs_step)
        acc_o = _rescale(acc_o, shared.probs.row_scales.index(probs_stage), AXIS)
        pipeline.consumer_release(shared.probs.pipe, probs_stage)
    return acc_o


@gluon.jit
def _pv_consumer(
    inputs: MlaInputs, partition: Partition, results: Results, shared: M64Shared
) -> None:
    """Run the PV consumer: accumulate each chunk, and store it as a final or partial result."""
    FORMAT: gl.constexpr = inputs.cache.format
    channel, segments, step, probs_step = shared.produced.segments, gl.to_tensor(0), 0, 0
    check_shared_pages(partition)
    while has_segment(channel, segments):
        segment = read_segment(partition, channel, segments)
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            tiles = chunk.stop - chunk.first
            state, acc_o = _pv_chunk(FORMAT, results, shared, tiles, step, probs_step)
            chunk = chunk_at(partition, read_segment(partition, channel, segments), nth)
            tiles = gl.maximum(chunk.stop - chunk.first, 0)  # a Q tile without rows has none
            low, high = _normalize(
                partition, results, shared, chunk, state, acc_o, 1 if FORMAT.is_half else 0,
                probs_step + tiles,
            )  # fmt: skip
            step, probs_step = step + tiles, probs_step + tiles + 1
            if FORMAT.is_half:
                out = gl.join(low, high).permute(0, 2, 1).reshape(BLOCK_M, results.width)
                out = whole_sectors(out)
            else:
                out = value_order(low, high)
            store_q_tile(results, partition.queries, chunk, out, opaque_zero(step))
        release_segment(channel, segments)
        segments += 1


@gluon.jit
def _qk_consumer(
    inputs: MlaInputs,
    partition: Partition,
    results: Results,
    shared: M64Shared,
    config: MlaKernelConfig,
) -> None:
    if len(shared.scores):
        transposed_qk.qk_consumer(inputs, partition, shared.produced, shared.scores[0], config)
    else:
        direct_qk.qk_consumer(inputs, partition, results, shared.produced, shared.probs, config)


@gluon.jit
def mla_m64_kernel(
    inputs: MlaInputs, partition: Partition, results: Results, config: MlaKernelConfig
) -> None:
    TYPE: gl.constexpr = inputs.cache.format.matmul_type
    STAGES: gl.constexpr = 1 if config.score_stages else 4 if config.reuses_rope else 2
    BY_ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    if partition.queries.pass_over == "groups":
        if has_no_groups(partition, partition.queries.prefixes):
            return
    if inputs.gate is not None:
        if is_shut(inputs.gate):
            return
    produced = make_produced(inputs, partition.requests, config)
    shared = M64Shared(
        produced,
        ProbStages(
            () if config.score_stages else pipeline.make_pipeline(STAGES, 1, 1),
            produced.kv.rope[0]
            if config.reuses_rope
            else make_rows(STAGES, BLOCK_M, BLOCK_N, TYPE),
            gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], BY_ROW),
        ),
        gl.allocate_shared_memory(gl.float32, [BLOCK_M], BY_ROW),
        (transposed_qk.make_score_stages(config, BLOCK_M),) if config.score_stages else (),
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
