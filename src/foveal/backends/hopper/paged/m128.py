"""Paged attention for Q tiles of 128 or 64 rows: the kernel for prefills and mixed batches.

Two consumer warpgroups have 64 rows each. They run flash attention's loops from pingpong.py: the
ping-pong, or the short loop under a small window. The warps of producers.py send them segments, and
fill their pipelines of Q, K and V.

Q tiles of 64 rows
    Drafts of up to 64 rows are bound by memory, and have only one consumer warpgroup. The other's
    registers are left to a CTA of the merge, which then finds its work while attention runs.

The decode path
    On wgmma, a consumer would compute 64 rows for a decode, and a KV tile would take longer than
    memory needs to deliver it. So a segment of up to 16 rows takes the mma.sync loop of m16.py, on
    which each of the eight consumer warps has an eighth of every KV tile. The scheduler knows from
    `Partition.costs` that such tiles are cheaper. A kernel without `costs` has no decode path.
    Nor has one over int4 keys, whose helper takes as long as one consumer does.

Throughout, `step` counts the KV tiles that have gone through the K and V pipelines.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from foveal.backends.common.paged import (
    PagedInputs,
    convert_q,
    describe_rows,
    load_q,
    most_key_scale,
    rounding_error,
)
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import pinned, run_apart
from foveal.backends.common.results import Results, acc_scratch_base, finish_rows
from foveal.backends.common.scheduler import DECODE_ROWS, Partition, Segment, chunk_at
from foveal.backends.common.scores import Queries, live_rows, row_coords
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import mma_layout, own_rows_layout, whole_sectors
from foveal.backends.hopper.lazy_softmax import by_row, row_scale_since
from foveal.backends.hopper.paged import m16
from foveal.backends.hopper.paged.producers import (
    M128Config,
    PagedStorage,
    as_pairs,
    helper,
    is_decode,
    make_storage,
    q_producer,
    scheduler,
    tma_producer,
)
from foveal.backends.hopper.pingpong import (
    ROWS,
    WARPS,
    LoopState,
    PingPong,
    Scorer,
    Tiles,
    finish,
    first_tile,
    issue_first_qk,
    issue_last_pv,
    join_warpgroup,
    later_tiles,
    pass_turn,
    query_at,
    second_term_of,
    short_loop,
    start_pingpong,
    take_turn,
    wait_last_pv,
    zero_acc,
)
from foveal.backends.hopper.segments import receive_segment
from foveal.backends.hopper.split_kv import (
    acc_scratch_ptrs,
    check_shared_pages,
    find_own_work_range,
    has_no_groups,
    prefetch_indices,
    store_q_tile,
    wait_for_inputs,
)

# The decode path.


@gluon.jit
def _merge_decode(
    partition: Partition, results: Results, smem: PagedStorage, segment: Segment
) -> None:
    """Merge the splits that the eight consumer warps have stored, and store the result."""
    LAYOUT: gl.constexpr = m16.splits_layout(WARPS, DECODE_ROWS, results.width, WARPS)
    BY_ROW: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    split = gl.arange(0, WARPS, gl.SliceLayout(1, BY_ROW))[:, None]
    row = pinned(gl.arange(0, DECODE_ROWS, gl.SliceLayout(0, BY_ROW)))[None, :]
    column = gl.arange(0, results.width, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))
    rows = (gl.program_id(0) * WARPS + split) * DECODE_ROWS + row
    starts = (acc_scratch_base(results) + rows * results.width)[:, :, None]
    pointers = starts + column[None, :][None, :, :]
    outs = gl.load(pointers, (row < live_rows(partition.queries, segment.q_tile))[:, :, None], 0.0)
    m16.merge_and_store(partition, results, segment, outs, smem.log2_sums.load(BY_ROW))


@gluon.jit
def _consume_decode(
    inputs: PagedInputs,
    partition: Partition,
    results: Results,
    smem: PagedStorage,
    segment: Segment,
    step: gl.tensor,
) -> None:
    """Attend to a segment from `step` on. The warps merge through the CTA's accumulator scratch."""
    k, v = as_pairs(smem.k.tiles.slices[0]), smem.v.tiles.slices[0]
    q, state = m16.begin_segment(inputs, partition, segment, k.index(0), v)
    for tile in range(segment.first, segment.stop):
        stage = pipeline.consumer_wait(smem.k.tiles.pipe, step)
        scores = m16.qk_step(inputs, partition, segment, q, k.index(stage), tile * k.shape[1])
        pipeline.consumer_release(smem.k.tiles.pipe, stage)
        stage = pipeline.consumer_wait(smem.v.tiles.pipe, step)
        state = m16.pv_step(inputs, partition, q, state, scores, v.index(stage))
        pipeline.consumer_release(smem.v.tiles.pipe, stage)
        step += 1
    outs, log2_sums = m16.end_segment(q, state)
    row = pinned(gl.arange(0, outs.shape[0], log2_sums.type.layout)) % DECODE_ROWS
    live = by_row(row < live_rows(partition.queries, segment.q_tile), outs)
    run_apart(False)
    pipeline.barrier()  # the other warps may still need that scratch for the previous segment
    gl.store(acc_scratch_ptrs(results, outs, 0, opaque_zero(step)), outs, live)
    smem.log2_sums.store(log2_sums.reshape(WARPS, DECODE_ROWS))
    pipeline.barrier()
    _merge_decode(partition, results, smem, segment)
    pipeline.barrier()
    run_apart(True)


# The main loop.


@gluon.jit
def _main_loop(
    results: Results,
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    qk: gl.tensor,
    step: gl.tensor,
) -> LoopState:
    """Run over a chunk's KV tiles. `qk` has been issued for the first, which is that of `step`.

    Tensor cores truncate as they accumulate. So each further FLUSH_INTERVAL keys start from a zero
    accumulator, while the sum so far waits in scratch. It is rescaled and added back after them.
    """
    BLOCK_N: gl.constexpr = scorer.stride
    INTERVAL: gl.constexpr = FLUSH_INTERVAL // BLOCK_N
    chunk = scorer.span
    loop = first_tile(pingpong, scorer, q, qk, chunk.first * BLOCK_N, step)
    for tile in range(chunk.first + 1, chunk.stop, INTERVAL):
        count, flushed_max = gl.minimum(INTERVAL, chunk.stop - tile), loop.softmax.row_max
        if tile > chunk.first + 1:
            pointers = acc_scratch_ptrs(results, loop.acc_o, 0, opaque_zero(tile))
            gl.store(pointers, loop.acc_o)
            loop = LoopState(loop.softmax, loop.probs, zero_acc(pingpong))
        loop = later_tiles(
            pingpong, scorer, q, loop, tile * BLOCK_N, count, step + tile - chunk.first - 1
        )
        if tile > chunk.first + 1:
            row_scale = by_row(row_scale_since(flushed_max, loop.softmax), loop.acc_o)
            flushed = gl.load(acc_scratch_ptrs(results, loop.acc_o, 0, opaque_zero(count)))
            loop = LoopState(loop.softmax, loop.probs, loop.acc_o + row_scale * flushed)
    return loop


@gluon.jit
def _attend_chunk(
    results: Results,
    smem: PagedStorage,
    config: M128Config,
    pingpong: PingPong,
    scorer: Scorer,
    q_stage: gl.tensor,
    step: gl.tensor,
    is_last: gl.tensor,
) -> tuple:
    """Return the accumulator over a chunk's KV tiles, with the results of `finish`.

    A segment's last chunk releases the Q stage as soon as it no longer reads it.
    """
    chunk, count = scorer.span, scorer.span.stop - scorer.span.first
    terms = Tiles(smem.q.pipe, smem.q.slices[: len(pingpong.k.slices)])
    q = query_at(pingpong, terms, pinned(q_stage), config.q_in_registers)
    if config.is_short:
        tokens = (
            row_coords(scorer.queries, chunk.q_tile, pingpong.warpgroup * ROWS)[0],
            row_coords(scorer.queries, chunk.q_tile, pingpong.warpgroup * ROWS + (ROWS - 1))[0],
        )
        first = chunk.first * scorer.stride
        state, acc_o = short_loop(pingpong, scorer, q, tokens, first, count, step)
        pipeline.consumer_release(smem.q.pipe, q_stage)
        norm, log2_sum = finish(pingpong, state, scorer.rows)
    else:
        qk = issue_first_qk(pingpong, q, step)
        if config.q_in_registers and is_last:
            pipeline.consumer_release(smem.q.pipe, q_stage)
        loop = _main_loop(results, pingpong, scorer, q, qk, step)
        if not config.q_in_registers and is_last:
            pipeline.consumer_release(smem.q.pipe, q_stage)
        pv = issue_last_pv(pingpong, loop, step + count - 1)
        norm, log2_sum = finish(pingpong, loop.softmax, scorer.rows)
        acc_o = wait_last_pv(pingpong, pv, step + count - 1)
    return acc_o, norm, log2_sum


@gluon.jit
def _sit_out(pingpong: PingPong, count: gl.tensor, step: gl.tensor, IS_SHORT: gl.constexpr) -> None:
    """Pass the turns and free the stages of `count` KV tiles, for a warpgroup without rows."""
    k, v = pingpong.k.pipe, pingpong.v.pipe
    for each in range(step, step + count):
        if not IS_SHORT:
            take_turn(pingpong)
            pass_turn(pingpong.warpgroup)
        pipeline.consumer_release(k, pipeline.consumer_wait(k, each))
        pipeline.consumer_release(v, pipeline.consumer_wait(v, each))


@gluon.jit
def _store_chunk(
    results: Results,
    queries: Queries,
    chunk: Segment,
    acc_o: gl.tensor,
    norm: gl.tensor,
    log2_sum: gl.tensor,
) -> None:
    row = pinned(gl.arange(0, norm.shape[0], norm.type.layout))
    acc_o = m16.in_own_basis(results, acc_o)
    acc_o *= by_row(finish_rows(results, queries, chunk, row, norm, log2_sum), acc_o)
    zero = pinned(gl.to_tensor(0))
    if results.out_scale is None and chunk.slot < 0:  # rounded first, half as much changes lanes
        rounded = acc_o.to(results.out.ptr.dtype.element_ty)
        store_q_tile(results, queries, chunk, whole_sectors(rounded).to(gl.float32), zero)
    else:
        store_q_tile(results, queries, chunk, whole_sectors(acc_o), zero)


@gluon.jit
def _prepare_q(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    buffers: gl.tuple,
    warpgroup: gl.tensor,
    IS_COPIED: gl.constexpr,
) -> tuple:
    """Make `buffers` hold the terms of Q as operands. Return its Rows and its `rounding_error`.

    If the producer has not copied Q, this loads it. A copied bfloat16 Q over an FP8 cache is
    converted to float16 in place, and any Q over int4 keys is rotated there. Either way a warp
    writes only its own rows.
    """
    buffer = buffers[0]
    BLOCK_M: gl.constexpr = buffer.shape[0]
    LAYOUT: gl.constexpr = own_rows_layout(BLOCK_M, inputs.width)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(gl.num_warps(), partition.block_n))
    STORED: gl.constexpr = inputs.q.ptr.dtype.element_ty
    row_descale = gl.full([BLOCK_M], 1.0, gl.float32, BY_ROW)
    error = gl.zeros_like(row_descale)
    shifts: gl.tuple = ()
    if inputs.adds_means:
        shifts = (gl.zeros_like(row_descale),)
    if not IS_COPIED or (STORED.is_bf16() and buffer.dtype.is_fp16()) or inputs.k_parts == 4:
        if segment.stop > segment.first:  # otherwise the buffer already belongs to the next segment
            nth = gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))
            column = gl.arange(0, inputs.width, gl.SliceLayout(0, LAYOUT))[None, :]
            if IS_COPIED:
                q = buffer.load(LAYOUT).to(STORED, bitcast=True)
                found = convert_q(
                    inputs, partition.queries, segment.q_tile, nth[:, None], column, q
                )
            else:
                found = load_q(
                    inputs, partition.queries, segment.q_tile, pinned(nth)[:, None], column
                )
            terms, descale, means = found
            for term in gl.static_range(len(terms)):
                buffers[term].store(terms[term])
            if len(terms) > inputs.q_terms:
                error = gl.convert_layout(rounding_error(terms[0]), BY_ROW, assert_trivial=True)
            if len(means):
                shifts = (gl.convert_layout(means[0], BY_ROW, assert_trivial=True),)
            if len(descale.shape):
                row_descale = gl.convert_layout(descale, BY_ROW, assert_trivial=True)
            fence_async_shared()
            join_warpgroup(warpgroup)
    row = pinned(gl.arange(0, BLOCK_M, BY_ROW))
    return describe_rows(inputs, partition.queries, segment, row, row_descale, shifts), error


@gluon.jit
def _consume_segment(
    inputs: PagedInputs,
    partition: Partition,
    results: Results,
    smem: PagedStorage,
    config: M128Config,
    pingpong: PingPong,
    segment: Segment,
    q_stage: gl.tensor,
    step: gl.tensor,
) -> None:
    """Compute and store a segment's chunks, which may have no KV tiles."""
    buffers: gl.tuple = ()
    for nth in gl.static_range(len(smem.q.slices)):
        buffers = buffers + (smem.q.slices[nth].index(pinned(q_stage)),)
    rows, error = _prepare_q(
        inputs, partition, segment, buffers, pingpong.warpgroup, config.copies_q
    )
    term = None  # Q's second, if only some KV tiles need it
    if len(smem.k.scales):
        limits = most_key_scale(inputs.scoring, rows, error)
        term = second_term_of(smem.q, q_stage, smem.k.scales[0], limits)
    has_rows = live_rows(partition.queries, segment.q_tile) > pingpong.warpgroup * ROWS
    if ~has_rows & (segment.stop > segment.first):
        pipeline.consumer_release(smem.q.pipe, q_stage)
        _sit_out(pingpong, segment.stop - segment.first, step, config.is_short)
    for nth in range(segment.chunks if partition.request_slots is not None else 1):
        chunk = chunk_at(partition, segment, nth)
        acc_o, norm = zero_acc(pingpong), gl.zeros_like(rows.exp_scale)
        log2_sum = norm - float("inf")
        if has_rows & (chunk.stop > chunk.first):
            acc_o, norm, log2_sum = _attend_chunk(
                results, smem, config, pingpong,
                Scorer(inputs.scoring, partition.queries, chunk, rows, partition.block_n, term),
                q_stage, step + chunk.first - segment.first, chunk.stop == segment.stop,
            )  # fmt: skip
        _store_chunk(results, partition.queries, chunk, acc_o, norm, log2_sum)


@gluon.jit
def _consumers(
    inputs: PagedInputs,
    partition: Partition,
    results: Results,
    smem: PagedStorage,
    config: M128Config,
    NEEDS_FENCE: gl.constexpr,
) -> None:
    """Compute the segments that the scheduler sends. Those without KV tiles have no Q tile."""
    COLUMNS: gl.constexpr = 128 if config.helper_registers > 0 else 256
    HEAD_DIM: gl.constexpr = inputs.head_dim
    keys = Tiles(smem.k.tiles.pipe, smem.k.tiles.slices * inputs.q_terms)  # each term meets all K
    check_shared_pages(partition)
    warpgroup = start_pingpong(config.is_short)
    received, q_step, step = 0, 0, 0
    segment = receive_segment(smem.segments, received)
    while segment.chunks > 0:
        if (
            partition.costs is not None
            and inputs.k_parts < 4
            and is_decode(inputs, partition, segment)
        ):
            _consume_decode(inputs, partition, results, smem, segment, step)
        else:
            has_q = segment.stop > segment.first
            q_stage = pipeline.consumer_wait(smem.q.pipe, q_step, has_q)
            q_step += has_q.to(gl.int32)
            _consume_segment(
                inputs, partition, results, smem, config,
                PingPong(keys, smem.v.tiles, warpgroup, NEEDS_FENCE, COLUMNS, HEAD_DIM),
                segment, q_stage, step,
            )  # fmt: skip
        received, step = received + 1, step + segment.stop - segment.first
        segment = receive_segment(smem.segments, received)


@gluon.jit
def paged_m128_kernel(
    inputs: PagedInputs, partition: Partition, results: Results, config: M128Config, maps: gl.tuple
) -> None:
    """`maps` has the tensor maps of K and V, or nothing if the helper copies them."""
    if partition.queries.pass_over != "groups":
        prefetch_indices(partition.requests, partition.ctas)
    elif has_no_groups(partition, partition.queries.prefixes):
        return
    smem = make_storage(inputs, partition, config, maps)
    if partition.queries.pass_over != "groups":
        wait_for_inputs(partition, FENCES=False)
    work_range = find_own_work_range(partition, HAS_ROOM=False)
    NEEDS_FENCE: gl.constexpr = len(maps) == 0 and len(smem.k.codes) == 0
    FEW: gl.constexpr = config.producer_registers
    # The lists of warps and registers leave out the first partition, which runs on the launch's
    # warps and gets the registers that remain.
    if config.helper_registers > 0:
        gl.warp_specialize(
            [
                (_consumers, (inputs, partition, results, smem, config, NEEDS_FENCE)),
                (helper, (inputs, partition, smem, config)),
                (scheduler, (partition, results, smem, work_range)),
                (q_producer, (inputs, partition, smem, config)),
                (tma_producer, (inputs, partition, smem, maps, gl.constexpr(0))),
                (tma_producer, (inputs, partition, smem, maps, gl.constexpr(1))),
            ],
            [4, 1, 1, 1, 1],
            [config.helper_registers, FEW, FEW, FEW, FEW],
        )
    else:
        gl.warp_specialize(
            [
                (_consumers, (inputs, partition, results, smem, config, NEEDS_FENCE)),
                (scheduler, (partition, results, smem, work_range)),
                (q_producer, (inputs, partition, smem, config)),
                (tma_producer, (inputs, partition, smem, maps, gl.constexpr(0))),
                (tma_producer, (inputs, partition, smem, maps, gl.constexpr(1))),
            ],
            [1, 1, 1, 1],
            [FEW, FEW, FEW, FEW],
        )
