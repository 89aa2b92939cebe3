"""MLA decode for blocks of 16 or 32 rows: three groups of warps, joined by rings in shared memory.

    fetch    copies each tile of keys
    score    S^T = K Q^T, scaled and masked
    gather   the softmax step, then O^T += V^T P^T; writes each segment's result

Both products are transposed, so that the rows are wgmma's N axis and need no padding to 64.
Each group's time for a tile is the latency of one instruction stream, so the work is divided to
make those equal. With the softmax in `score`, an H200 reads FP8 15% slower.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from foveal.backends.common.merge import Results, finish_rows, value_scale
from foveal.backends.common.mla import Inputs, score_scale
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.scheduler import Partition, Segment, chunk_at, next_segment
from foveal.backends.common.scores import mask_scores, row_coords
from foveal.backends.common.softmax import Softmax, cast_probs, softmax_finish, softmax_step
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import decode_values, mma_layout, value_order
from foveal.backends.hopper.mla.fetch import (
    TILE,
    Fetched,
    fetch,
    in_key_units,
    is_selected,
    make_fetched,
    receive_run,
)
from foveal.backends.hopper.mla.ladder import Sizes
from foveal.backends.hopper.mla.products import key_products
from foveal.backends.hopper.mla.query import make_query, take_query
from foveal.backends.hopper.mla.values import load_codes, store_turned
from foveal.backends.hopper.pipeline import barrier
from foveal.backends.hopper.split_kv import store_q_tile


class Shared(NamedTuple):
    fetched: Fetched
    # From `score` to `gather`, in step with the keys, whose ring also frees these stages.
    scores: Any  # [stage, key, row]
    scored: Any


@gluon.jit
def _score(inputs: Inputs, partition: Partition, shared: Shared, sizes: Sizes) -> None:
    ROWS: gl.constexpr = partition.queries.block_m
    PRODUCTS: gl.constexpr = mma_layout(4, ROWS)  # [key, row]
    BY_ROW: gl.constexpr = gl.SliceLayout(0, PRODUCTS)
    BY_KEY: gl.constexpr = gl.SliceLayout(1, PRODUCTS)
    query = make_query(inputs, ROWS, False)
    staging, keys = shared.fetched.staging, shared.fetched.keys
    key = gl.arange(0, TILE, BY_KEY)[:, None]
    cursor = receive_run(shared.fetched)
    common_scale = score_scale(inputs)
    segments, step = 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor, False)
        q_tile, row = segment.q_tile, gl.arange(0, ROWS, BY_ROW) + opaque_zero(step)
        unit = take_query(
            inputs, partition.queries, q_tile, staging, segments, query, sizes.query, BY_ROW
        )
        scale = (unit * common_scale)[None, :]
        token = row_coords(partition.queries, q_tile, row)[0][None, :]
        for tile in range(segment.first, segment.stop):
            stage = pipeline.consumer_wait(keys.rings[0], step)
            if len(keys.slots):
                left = segment.keys - tile * TILE
                live = is_selected(partition.requests, keys, stage, left, 0, TILE, BY_KEY)
            scores = key_products(inputs, keys, step, query) * scale
            if partition.requests.pool is None:
                scores = mask_scores(
                    scores, partition.queries, q_tile, segment.keys, token, tile * TILE, key
                )
            else:
                scores = gl.where(live[:, None], scores, -float("inf"))
            shared.scores.index(stage).store(scores)
            pipeline.arrive(shared.scored, stage)
            step += 1
        segments += 1


@gluon.jit
def _weigh(shared: Shared, stage: gl.tensor, state: Softmax, passed: gl.tuple) -> Softmax:
    """The softmax step. It leaves the weights and the decay in `passed`, for after a barrier."""
    scores = shared.scores.index(stage).load(state.row_sum.type.layout)
    state, probs, decay = softmax_step(state, scores, gl.max(scores, 0), 0)
    passed[0].store(in_key_units(cast_probs(probs, passed[0].dtype), shared.fetched.keys, stage, 0))
    passed[1].store(decay)
    fence_async_shared()
    return state


@gluon.jit
def _add(
    total: gl.tensor, decay: gl.tensor, values: gl.tensor, weights: gl.shared_memory_descriptor
) -> gl.tensor:
    """Tensor cores truncate as they accumulate, so each tile's sum starts from zero."""
    return total * decay + warpgroup_mma(values, weights, gl.zeros_like(total), use_acc=False)


@gluon.jit
def _gather_tile(
    FORMAT: gl.constexpr,
    shared: Shared,
    stage: gl.tensor,
    passed: gl.tuple,
    state: Softmax,
    totals: gl.tuple,
) -> tuple:
    TOTALS: gl.constexpr = totals[0].type.layout
    weights, keys = passed[0], shared.fetched.keys
    if FORMAT.is_half:
        state = _weigh(shared, stage, state, passed)
        barrier()
        decay = passed[1].load(gl.SliceLayout(0, TOTALS))[None, :]
        totals = (_add(totals[0], decay, keys.latent.index(stage).permute((1, 0)), weights),)
        pipeline.consumer_release(keys.rings[0], stage)
    else:
        # What the registers hold of the second half meanwhile: its values, its codes, or nothing.
        HAS_ROOM: gl.constexpr = weights.shape[1] == 16
        RELOADS: gl.constexpr = FORMAT.scales_in_row and not HAS_ROOM
        codes = load_codes(keys, stage, 0, TILE)
        low = decode_values(FORMAT, codes, 0, TOTALS)
        if HAS_ROOM:
            high = decode_values(FORMAT, codes, 1, TOTALS)
        state = _weigh(shared, stage, state, passed)
        if RELOADS:
            barrier()
        else:
            pipeline.consumer_release(keys.rings[0], stage)
        decay = passed[1].load(gl.SliceLayout(0, TOTALS))[None, :]
        low_total = _add(totals[0], decay, low, weights)
        if RELOADS:
            codes = load_codes(keys, stage, 0, TILE)
            pipeline.consumer_release(keys.rings[0], stage)
        if not HAS_ROOM:
            high = decode_values(FORMAT, codes, 1, TOTALS)
        totals = low_total, _add(totals[1], decay, high, weights)
    return state, totals


@gluon.jit
def _write(
    partition: Partition,
    results: Results,
    chunk: Segment,
    state: Softmax,
    totals: gl.tuple,
    passed: gl.tuple,
    scale: gl.tensor,
    zero: gl.tensor,
) -> None:
    norm, log2_sum = softmax_finish(state, 0, passed[0].dtype)
    row = gl.arange(0, log2_sum.shape[0], log2_sum.type.layout) + zero
    passed[1].store(
        finish_rows(results, partition.queries, chunk, row, norm, log2_sum, scale, state.row_max)
    )
    factor = passed[1].load(gl.SliceLayout(0, totals[0].type.layout))[None, :]
    if len(totals) == 1:
        store_turned(results, partition.queries, chunk, (totals[0] * factor).permute(1, 0), zero)
    else:
        total = value_order(totals[0] * factor, totals[1] * factor)
        store_q_tile(results, partition.queries, chunk, total, zero)


@gluon.jit
def _gather(inputs: Inputs, partition: Partition, results: Results, shared: Shared) -> None:
    ROWS: gl.constexpr = results.block_m
    FORMAT: gl.constexpr = inputs.cache.format
    TYPE: gl.constexpr = FORMAT.matmul_type
    PARTS: gl.constexpr = 1 if FORMAT.is_half else 2
    SOFTMAX: gl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [1, gl.num_warps()], [0, 1])
    TOTALS: gl.constexpr = mma_layout(gl.num_warps(), ROWS)  # [column, row]
    ROW_MAJOR: gl.constexpr = gl.NVMMASharedLayout(128, 16, transposed=True)
    passed = (
        gl.allocate_shared_memory(TYPE, [TILE, ROWS], ROW_MAJOR),
        gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    cursor = receive_run(shared.fetched)
    scale = value_scale(results)
    step = 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor, False)
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            totals = (gl.zeros([results.width // PARTS, ROWS], gl.float32, TOTALS),) * PARTS
            state = Softmax(
                gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(0, SOFTMAX)),
                gl.zeros([TILE, ROWS], gl.float32, SOFTMAX),
            )
            for _ in range(chunk.first, chunk.stop):
                stage = pipeline.wait(shared.scored, step)
                state, totals = _gather_tile(FORMAT, shared, stage, passed, state, totals)
                step += 1
            _write(partition, results, chunk, state, totals, passed, scale, opaque_zero(step))


@gluon.jit
def mla_narrow_kernel(inputs: Inputs, partition: Partition, results: Results, sizes: Sizes) -> None:
    BY_ROW: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [0, 1])
    scores = gl.allocate_shared_memory(gl.float32, [sizes.stages, TILE, results.block_m], BY_ROW)
    fetched = make_fetched(inputs, partition.requests, sizes)
    shared = Shared(fetched, scores, pipeline.make_mbarriers(sizes.stages, 1))
    gl.warp_specialize(
        [
            (fetch, (inputs, partition, results.tokens, shared.fetched, sizes)),
            (_score, (inputs, partition, shared, sizes)),
            (_gather, (inputs, partition, results, shared)),
        ],
        [4, results.width // 64],
        [sizes.score_registers, sizes.gather_registers],
    )
