"""The Hopper kernel of flash attention's backward pass: persistent and warp-specialised.

    scheduler warp   takes work tiles from a counter, sends each to the others, and loads K and V
    Q producer       one warp, which loads Q, dO, the LSEs and the deltas of each step
    two consumers    warpgroups of 64 keys each, which hold their dK and dV in registers
    two dQ writers   a warp each, which add the terms of alternate steps to dq_sums.py's sums

A work tile is 128 keys, and a step is 64 tokens of one query head that see them. As in
FlashAttention-3, a step has five matmuls, and holds its scores transposed:

    S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q    dQ = dS K

Only the last needs both warpgroups' dS, which they pass through shared memory. Each then computes
half of dQ's columns. While a consumer works on one matmul's result, it has the next in flight.

The steps go from the request's last tokens to its first, with the heads changing fastest. So all KV
tiles pass the Q tiles in one order, and a Q tile and its sum stay in the L2 cache from one to the
next. Under a window, each KV tile has another range of Q tiles. It starts at the one whose number
is a multiple of the range's length and wraps round, so that neighbours still share each step's.

Keys and tokens swap roles in a FlashWork, as in the portable kernel for dK and dV.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal.backends.common.flash import FlashInputs, FlashWork, describe_rows, tile_start
from foveal.backends.common.flash_scheduler import (
    FlashSchedule,
    WorkTileInfo,
    tile_info_at,
    work_counter,
)
from foveal.backends.common.ptx import named_barrier, pinned, run_apart
from foveal.backends.common.scores import Rows
from foveal.backends.common.softmax import cast_probs, probs_descale
from foveal.backends.hopper import pipeline, warp_barriers
from foveal.backends.hopper.dequant import as_operand, mma_layout, whole_sectors
from foveal.backends.hopper.flash_backward import dq_sums
from foveal.backends.hopper.flash_backward.dq_sums import TOKENS, DqSums
from foveal.backends.hopper.pipeline import Channel, Pipeline, make_rows, reinterpret, tma_add
from foveal.backends.portable.flash_backward.kernels import (
    GradientSlice,
    key_work,
    lse_delta_end,
    recompute_probs,
    store_gradient,
)

KEYS, WARPS = gl.constexpr(128), gl.constexpr(8)  # of a work tile, and the consumers' warps
_WRITERS = gl.constexpr(2)
_BARRIER = gl.constexpr(15)  # the named barrier after the stores of dS
_FIELDS = gl.constexpr(8)  # of a WorkTileInfo


class TensorMaps(NamedTuple):
    """The first four are [start, head, token, column]."""

    q: Any
    grad_out: Any
    k: Any
    v: Any
    dq_sums: Any  # [line, column]


class Steps(NamedTuple):
    heads: Any  # the query heads of a work tile: those of its KV head, or an equal part of them
    period: Any  # about how many Q tiles see a KV tile under the window, if the request is long


class KernelConfig(NamedTuple):
    stages: Any  # constexpr: of Q and dO
    producer_registers: Any  # constexpr: for each thread


class Storage(NamedTuple):
    """All of a CTA's shared memory. The buffers are [stage, row, column]."""

    wants_work: Any  # an mbarrier, by which the Q producer asks for the next work tile
    work: Channel  # carries WorkTileInfo
    kv_pipe: Pipeline
    k: Any
    v: Any
    q_pipe: Pipeline
    q: Any
    grad_out: Any
    shift: Any  # [stage, token], as is `delta`
    delta: Any
    grad_scores: Any  # dS, with a stage for even steps and one for odd ones
    # The writers are its producers, and what they supply is a free stage for the consumers to fill.
    dq_pipe: Pipeline
    dq_terms: Any


@gluon.jit
def _make_boxes(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return make_rows(STAGES, source.block_shape[-2], source.block_shape[-1], source.dtype)


@gluon.jit
def _make_storage(maps: TensorMaps, STAGES: gl.constexpr) -> Storage:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    at = warp_barriers.allocate(4)
    return Storage(
        pipeline.make_mbarriers(1, 1),
        pipeline.make_channel(_FIELDS, WARPS + 1 + _WRITERS, at[0]),
        pipeline.make_pipeline(1, 1, WARPS, at[1]),
        _make_boxes(maps.k, 1),
        _make_boxes(maps.v, 1),
        pipeline.make_pipeline(STAGES, 1 + 32, WARPS, at[2]),
        _make_boxes(maps.q, STAGES),
        _make_boxes(maps.grad_out, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, TOKENS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, TOKENS], PLAIN),
        make_rows(2, KEYS, TOKENS, maps.q.dtype),
        pipeline.make_pipeline(_WRITERS, 1, WARPS, at[3]),
        _make_boxes(maps.dq_sums, _WRITERS),
    )


@gluon.jit
def _receive(smem: Storage, work_step: gl.tensor) -> WorkTileInfo:
    """Return the next work tile. Its `head` is the first of its query heads."""
    x = pipeline.receive(smem.work, work_step, _FIELDS)
    return WorkTileInfo(x[0] != 0, x[1], x[2], x[3], x[4], x[5], x[6], x[7])


@gluon.jit
def _first_row(dq: DqSums, work: FlashWork, tile: gl.tensor, head: gl.tensor) -> gl.tensor:
    """Return the index in LseDelta at which a step's tokens start."""
    end = lse_delta_end(dq.lse_delta, work.q_tile.request, work.key_start, work.keys, head)
    return end - (tile + 1) * TOKENS


@gluon.jit
def _first_tile(steps: Steps, work: FlashWork) -> gl.tensor:
    tile = gl.cdiv(work.first, steps.period) * steps.period
    return gl.where(tile < work.stop, tile, work.first)


@gluon.jit
def _next_tile(work: FlashWork, tile: gl.tensor) -> gl.tensor:
    return gl.where(tile + 1 < work.stop, tile + 1, work.first)


# The producers.


@gluon.jit
def _load_pair(
    sources: gl.tuple, buffers: gl.tuple, pipe: Pipeline, stage: gl.tensor, at: gl.tuple
) -> None:
    """Issue the TMA loads of two operands. `at` is the start, the head and the first row."""
    full = pipe.full.index(stage)
    mbarrier.expect(full, sources[0].block_type.nbytes + sources[1].block_type.nbytes)
    for nth in gl.static_range(2):
        box = reinterpret(
            buffers[nth].index(stage), sources[nth].dtype, sources[nth].block_shape,
            sources[nth].layout,
        )  # fmt: skip
        pipeline.tma_load(sources[nth], [at[0], at[1], at[2], 0], full, box)


@gluon.jit
def _scheduler_and_kv_producer(
    inputs: FlashInputs, schedule: FlashSchedule, maps: TensorMaps, smem: Storage, steps: Steps
) -> None:
    """Even a CTA's first work tile comes from the counter, for the reason in dq_sums.py."""
    work_step, is_live = gl.to_tensor(0), True
    while is_live:
        x = tile_info_at(schedule, gl.atomic_add(work_counter(schedule), 1, sem="relaxed"))
        is_live, head = x.is_live, x.head * steps.heads
        sizes = x.row_start, x.rows, x.key_start, x.keys
        pipeline.send(smem.work, work_step, (is_live.to(gl.int32), x.request, head, x.nth) + sizes)
        if is_live:
            work = key_work(inputs, x, head, TOKENS)
            stage = pipeline.producer_acquire(smem.kv_pipe, work_step)
            at = work.q_tile.token, work.kv_head, work.q_tile.row
            _load_pair((maps.k, maps.v), (smem.k, smem.v), smem.kv_pipe, stage, at)
            pipeline.wait(smem.wants_work, work_step)
        work_step += 1


@gluon.jit
def _q_producer(
    inputs: FlashInputs, dq: DqSums, maps: TensorMaps, smem: Storage, steps: Steps
) -> None:
    token = gl.arange(0, TOKENS, gl.BlockedLayout([TOKENS // 32], [32], [1], [0]))
    work_step, step = 0, 0
    info = _receive(smem, work_step)
    while info.is_live:
        work = key_work(inputs, info, info.head, TOKENS)
        tile = _first_tile(steps, work)
        for _ in range(work.first, work.stop):
            for head in range(info.head, info.head + steps.heads):
                rows = dq.lse_delta.scratch + _first_row(dq, work, tile, head) + token
                stage = pipeline.producer_acquire(smem.q_pipe, step)
                at = work.key_start, head, tile_start(work, tile, TOKENS)
                _load_pair((maps.q, maps.grad_out), (smem.q, smem.grad_out), smem.q_pipe, stage, at)
                pipeline.async_load(smem.shift.index(stage), rows + dq.lse_delta.shift)
                pipeline.async_load(smem.delta.index(stage), rows + dq.lse_delta.delta)
                pipeline.producer_commit(smem.q_pipe, stage)
                step += 1
            tile = _next_tile(work, tile)
        pipeline.arrive(smem.wants_work, 0)
        work_step += 1
        info = _receive(smem, work_step)


@gluon.jit
def _dq_writer(
    inputs: FlashInputs,
    dq: DqSums,
    maps: TensorMaps,
    smem: Storage,
    steps: Steps,
    STAGE: gl.constexpr,
) -> None:
    """Add the terms that come in one stage.

    The semaphore's load, the addition and the release each go to the L2 cache and back. Together
    they can take longer than a step, so one warp would not keep up.
    """
    pipeline.arrive(smem.dq_pipe.full, STAGE)
    work_step, step = 0, 0
    info = _receive(smem, work_step)
    while info.is_live:
        work = key_work(inputs, info, info.head, TOKENS)
        previous = WorkTileInfo(
            info.is_live, info.request, info.head, info.nth - 1, info.row_start, info.rows,
            info.key_start, info.keys,
        )  # fmt: skip
        before = key_work(inputs, previous, info.head, TOKENS)
        tile = _first_tile(steps, work)
        for _ in range(work.first, work.stop):
            turn = gl.where((tile >= before.first) & (tile < before.stop), info.nth, 0)
            for head in range(info.head, info.head + steps.heads):
                if step % _WRITERS == STAGE:
                    row = _first_row(dq, work, tile, head)
                    dq_sums.wait_for_turn(dq_sums.semaphore_at(dq, row), turn)
                    pipeline.producer_acquire(smem.dq_pipe, step + _WRITERS)
                    line = (row * (dq.width // dq_sums.LINE)).to(gl.int32)
                    if turn == 0:
                        pipeline.tma_store(maps.dq_sums, [line, 0], smem.dq_terms.index(STAGE))
                    else:
                        tma_add(maps.dq_sums, [line, 0], smem.dq_terms.index(STAGE))
                    tma.store_wait(0)
                    pipeline.arrive(smem.dq_pipe.full, STAGE)
                    dq_sums.end_turn(dq_sums.semaphore_at(dq, row), info.nth + 1)
                step += 1
            tile = _next_tile(work, tile)
        work_step += 1
        info = _receive(smem, work_step)


# The consumers.


class Gradients(NamedTuple):
    """The accumulators that a consumer carries from step to step."""

    dk: gl.tensor
    dv: gl.tensor
    dq: gl.tensor  # the latest step's term, which has not been stored


@gluon.jit
def _zero_acc(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([KEYS, COLUMNS], gl.float32, mma_layout(WARPS, COLUMNS))


@gluon.jit
def _zero_term(COLUMNS: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, COLUMNS // 2, 16])
    return gl.zeros([TOKENS, COLUMNS], gl.float32, LAYOUT)


@gluon.jit
def _coords(x: gl.tensor) -> tuple:
    """Return the rows and the columns of a tensor, in its layout."""
    row = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))
    return row, gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))


@gluon.jit
def _issue_product(
    a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.tensor:
    """Issue `a b` in the layout of `acc`, without adding to it."""
    return warpgroup_mma(a, b, acc, use_acc=False, is_async=True)


@gluon.jit
def _issue_sum(a: gl.tensor, b: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    """Issue `acc += a b`, with `a` from registers."""
    LAYOUT: gl.constexpr = acc.type.layout
    return warpgroup_mma(as_operand(a, LAYOUT), b, acc, is_async=True)


@gluon.jit
def _store_term(smem: Storage, term: gl.tensor, step: gl.tensor) -> None:
    stage = pipeline.consumer_wait(smem.dq_pipe, step)
    smem.dq_terms.index(stage).store(dq_sums.in_lines(term))
    fence_async_shared()
    pipeline.consumer_release(smem.dq_pipe, stage)


@gluon.jit
def _step(
    inputs: FlashInputs,
    smem: Storage,
    work: FlashWork,
    rows: Rows,
    grads: Gradients,
    first: gl.tensor,
    step: gl.tensor,
    has_term: gl.tensor,
) -> Gradients:
    """Do the five matmuls for the tokens from position `first` on."""
    BY_TOKEN: gl.constexpr = gl.SliceLayout(0, mma_layout(WARPS, TOKENS))
    stage = pipeline.consumer_wait(smem.q_pipe, step)
    k, v, q, grad_out = (
        smem.k.index(0),
        smem.v.index(0),
        smem.q.index(stage),
        smem.grad_out.index(stage),
    )
    qk = _issue_product(k, q.permute((1, 0)), _zero_acc(TOKENS))
    if has_term:
        _store_term(smem, grads.dq, step - 1)
    dp = _issue_product(v, grad_out.permute((1, 0)), _zero_acc(TOKENS))

    shift = smem.shift.index(stage).load(BY_TOKEN)[None, :]
    products = warpgroup_mma_wait(1, deps=[qk])
    # The keys that pad a request's front get no probability, since their dS could overflow.
    ceiling = gl.where(rows.token < 0, -float("inf"), 0.0)[:, None]
    column = gl.arange(0, TOKENS, BY_TOKEN)[None, :]
    probs = recompute_probs(products, shift, inputs, work, rows, first, column, ceiling)
    dv = _issue_sum(cast_probs(probs, q.dtype), grad_out, grads.dv)

    delta = smem.delta.index(stage).load(BY_TOKEN)[None, :]
    grad_scores = (probs * (warpgroup_mma_wait(1, deps=[dp]) - delta)).to(q.dtype)
    shared = smem.grad_scores.index(step & 1)
    shared.store(grad_scores)
    dk = _issue_sum(grad_scores, q, grads.dk)

    fence_async_shared()
    named_barrier("sync", gl.to_tensor(_BARRIER), 32 * WARPS)
    dq = _issue_product(shared.permute((1, 0)), k, _zero_term(k.shape[1]))
    acc_dk, acc_dv = warpgroup_mma_wait(1, deps=[dk, dv])
    pipeline.consumer_release(smem.q_pipe, stage)
    # If the loop carried the accumulator itself, ptxas would wait for `qk` before storing it.
    term = warpgroup_mma_wait(0, deps=[dq]) * inputs.scoring.softmax_scale
    return Gradients(acc_dk, acc_dv, term)


@gluon.jit
def _store_acc(result: GradientSlice, work: FlashWork, head: gl.tensor, acc: gl.tensor) -> None:
    values = whole_sectors(acc.to(result.head_slice.view.ptr.dtype.element_ty))
    row, column = _coords(values)
    store_gradient(result, values, work.q_tile.token, work.q_tile.row + pinned(row), head, column)


@gluon.jit
def _consumers(inputs: FlashInputs, results: gl.tuple, smem: Storage, steps: Steps) -> None:
    run_apart(True)
    work_step, step = 0, 0
    info = _receive(smem, work_step)
    while info.is_live:
        work = key_work(inputs, info, info.head, TOKENS)
        rows = describe_rows(inputs, work, pinned(_coords(_zero_acc(TOKENS))[0]))
        grads = Gradients(
            _zero_acc(smem.k.shape[2]), _zero_acc(smem.v.shape[2]), _zero_term(smem.k.shape[2])
        )
        tile, head = _first_tile(steps, work), 0
        stop = step + (work.stop - work.first) * steps.heads
        stage = pipeline.consumer_wait(smem.kv_pipe, work_step)
        for each in range(step, stop):
            first = tile_start(work, tile, TOKENS)
            grads = _step(inputs, smem, work, rows, grads, first, each, each > step)
            head = gl.where(head + 1 < steps.heads, head + 1, 0)
            tile = gl.where(head == 0, _next_tile(work, tile), tile)
        pipeline.consumer_release(smem.kv_pipe, stage)
        if stop > step:
            _store_term(smem, grads.dq, stop - 1)
        _store_acc(
            results[0], work, info.head // steps.heads, grads.dk * inputs.scoring.softmax_scale
        )
        _store_acc(
            results[1], work, info.head // steps.heads, grads.dv * probs_descale(smem.v.dtype)
        )
        work_step, step = work_step + 1, stop
        info = _receive(smem, work_step)


@gluon.jit
def flash_backward_kernel(
    inputs: FlashInputs,
    schedule: FlashSchedule,
    dq: DqSums,
    steps: Steps,
    results: gl.tuple,
    maps: TensorMaps,
    config: KernelConfig,
) -> None:
    """`results` are those of dK and dV."""
    smem = _make_storage(maps, config.stages)
    FEW: gl.constexpr = config.producer_registers
    gl.warp_specialize(
        [
            (_consumers, (inputs, results, smem, steps)),
            (_scheduler_and_kv_producer, (inputs, schedule, maps, smem, steps)),
            (_q_producer, (inputs, dq, maps, smem, steps)),
            (_dq_writer, (inputs, dq, maps, smem, steps, gl.constexpr(0))),
            (_dq_writer, (inputs, dq, maps, smem, steps, gl.constexpr(1))),
        ],
        [1, 1, 1, 1],
        [FEW, FEW, FEW, FEW],
    )
