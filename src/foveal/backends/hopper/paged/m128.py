"""Paged attention for Q tiles of 128 rows: the kernel for prefills and mixed batches.

A CTA has three warpgroups. The producer alone runs the scheduler, and feeds two consumers through
four pipelines in shared memory:

    segments  the scheduler's next segment, as scalars
    q         one stage, with 64 rows for each consumer
    k, v      two or three stages each, always in 16 bits

The consumers run the ping-pong loop of pingpong.py on wgmma, and the tensor cores bound it.

FP8 caches
    The producer copies the codes into two stages of its own. While the next KV tile is in flight,
    it converts them to float16 into the K and V pipelines. That extra pass through shared memory
    makes FP8 prefills slower than 16-bit ones.

The decode path
    On wgmma, a consumer would compute 64 rows for a decode, and a KV tile would take longer than
    memory needs to deliver it. So a segment of up to 16 rows takes the mma.sync loop of m16.py, on
    which each of the eight consumer warps has an eighth of every KV tile. The scheduler knows from
    `Partition.costs` that such tiles are cheaper. A kernel without `costs` has no decode path.

Throughout, `step` counts the KV tiles that have gone through the K and V pipelines.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from foveal.backends.common.codec import widen_query
from foveal.backends.common.merge import Results, acc_scratch_base, finish_rows
from foveal.backends.common.paged import PagedInputs, describe_rows, load_q, mask_padding, mma_type
from foveal.backends.common.paged_kv import Requests, head_rows, opaque_zero
from foveal.backends.common.ptx import named_barrier, pdl_launch_dependents, pdl_wait_and_fence
from foveal.backends.common.scheduler import DECODE_ROWS, Partition, Segment, chunk_at, next_segment
from foveal.backends.common.scores import QTile, Rows, live_rows, row_coords
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import mma_layout, whole_sectors, widen_pairs
from foveal.backends.hopper.lazy_softmax import by_row, row_scale_since
from foveal.backends.hopper.paged import m16
from foveal.backends.hopper.paged.loads import (
    LoadConfig,
    copy_kv_tile,
    flag_tile_pages,
    look_up_pages,
    make_kv_buffer,
    make_prefetch_buffer,
    prefetch_table,
)
from foveal.backends.hopper.pingpong import (
    ROWS,
    WARPGROUPS,
    LoopState,
    PingPong,
    Scorer,
    Tiles,
    finish,
    first_tile,
    issue_first_qk,
    issue_last_pv,
    later_tiles,
    pass_turn,
    query_at,
    take_turn,
    wait_last_pv,
    zero_acc,
)
from foveal.backends.hopper.split_kv import (
    acc_scratch_ptrs,
    find_own_work_range,
    prefetch_indices,
    store_q_tile,
)

_MAX_STAGES = gl.constexpr(3)
# The producer starts the merge, through PDL, at this step at the latest. If it waited for the end
# of its work range, a mixed batch would take 6% longer on an H200.
_PDL_STEP = gl.constexpr(8)
_DECODE_BARRIER = gl.constexpr(8)  # the named barrier at which the consumers join a decode's splits


class PagedStorage(NamedTuple):
    """The shared memory through which the warpgroups communicate."""

    segments: pipeline.Channel  # a segment with no chunks ends the work range
    q: Tiles  # [warpgroup, row, column], all of which is one stage
    k: Tiles  # [stage, key, column]
    v: Tiles
    log2_sums: Any  # [consumer warp, row]: the LSEs of the decode path's splits


@gluon.jit
def _make_kv_tiles(inputs: PagedInputs, STAGES: gl.constexpr, BLOCK_N: gl.constexpr) -> Tiles:
    """Each producer thread commits its own copies, but a converted FP8 tile takes one arrival."""
    PRODUCERS: gl.constexpr = 128 if inputs.kv_fp8 is None else 1
    buffer = pipeline.make_rows(STAGES, BLOCK_N, inputs.width, mma_type(inputs.k.ptr.dtype))
    return Tiles(pipeline.make_pipeline(STAGES, PRODUCERS, WARPGROUPS), (buffer,))


@gluon.jit
def _make_storage(inputs: PagedInputs, partition: Partition, loads: LoadConfig) -> PagedStorage:
    gl.static_assert(loads.num_stages <= _MAX_STAGES)
    q = pipeline.make_rows(WARPGROUPS, ROWS, inputs.width, mma_type(inputs.k.ptr.dtype))
    return PagedStorage(
        pipeline.make_channel(16, WARPGROUPS),
        Tiles(pipeline.make_pipeline(1, 128, WARPGROUPS), (q,)),
        _make_kv_tiles(inputs, loads.num_stages, partition.block_n),
        _make_kv_tiles(inputs, loads.num_stages, partition.block_n),
        gl.allocate_shared_memory(
            gl.float32, [4 * WARPGROUPS, DECODE_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
    )


@gluon.jit
def _send_segment(smem: PagedStorage, nth: gl.tensor, x: Segment) -> None:
    q_tile = x.q_tile.request, x.q_tile.token, x.q_tile.tokens, x.q_tile.kv_head, x.q_tile.row
    span = x.start, x.keys, x.low, x.first, x.stop, x.slot, x.chunk_bits
    pipeline.send(smem.segments, nth, (x.chunks,) + q_tile + span)


@gluon.jit
def _receive_segment(smem: PagedStorage, nth: gl.tensor) -> Segment:
    x = pipeline.receive(smem.segments, nth, 13)
    q_tile = QTile(x[1], x[2], x[3], x[4], x[5])
    return Segment(q_tile, x[6], x[7], x[8], x[9], x[10], x[11], x[0], x[12])


@gluon.jit
def _is_decode(partition: Partition, segment: Segment) -> gl.tensor:
    """Return whether a segment takes the decode path, which does not use the Q pipeline.

    It must have more KV tiles than there are stages. Then neither consumer can finish it, and store
    its splits, while the other still uses that memory for the previous segment.
    """
    found = segment.stop < 0
    if partition.costs is not None:
        rows = live_rows(partition.queries, segment.q_tile)
        found = (rows > 0) & (rows <= DECODE_ROWS) & (segment.stop - segment.first > _MAX_STAGES)
    return found


# The producer.


@gluon.jit
def _produce_q(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    q: Tiles,
    q_step: gl.tensor,
    loads: LoadConfig,
) -> None:
    """Copy a Q tile. Without `copies_q` the consumers load it, and this only keeps them in step."""
    LAYOUT: gl.constexpr = pipeline.copy_layout(ROWS, False, 16)
    column = gl.arange(0, inputs.width, gl.SliceLayout(0, LAYOUT))[None, :]
    stage = pipeline.producer_acquire(q.pipe, q_step)
    if loads.copies_q:
        for nth in range(WARPGROUPS):
            row = pipeline.copy_range(ROWS, False) + (nth * ROWS + opaque_zero(q_step))
            row = gl.convert_layout(row, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
            token, head, live = row_coords(partition.queries, segment.q_tile, row[:, None])
            rows = head_rows(inputs.q, segment.q_tile.token + token, head)
            rows = rows.to(gl.pointer_type(q.slices[0].dtype))
            buffer, pointers = q.slices[0].index(nth), rows + column
            live = mask_padding(inputs, live, column)
            pipeline.async_load(buffer, pointers, live, cache_modifier=".cg")
    pipeline.producer_commit(q.pipe, stage)


@gluon.jit
def _convert_fp8(codes: gl.shared_memory_descriptor, tiles: Tiles, step: gl.tensor) -> None:
    """Convert a tile of FP8 codes that has landed into its stage, and make that stage full."""
    BLOCK_N: gl.constexpr = tiles.slices[0].shape[1]
    KEYS: gl.constexpr = 4096 // tiles.slices[0].shape[2]  # that are in registers at a time
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    source, stage = codes.index(step & 1), pipeline.producer_acquire(tiles.pipe, step)
    for first in gl.static_range(0, BLOCK_N, KEYS):
        pairs = source.slice(first, KEYS).load(LAYOUT)
        tiles.slices[0].index(stage).slice(first, KEYS).store(widen_pairs(pairs))
    fence_async_shared()
    pipeline.arrive(tiles.pipe.full, stage)


@gluon.jit
def _produce_kv(
    inputs: PagedInputs,
    requests: Requests,
    segment: Segment,
    smem: PagedStorage,
    kv: gl.tuple,
    tile: gl.tensor,
    pages: gl.tensor,
    step: gl.tensor,
    is_pending: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """Start copying a KV tile into the buffers `kv`.

    With FP8, also convert the previous step's tile if it `is_pending`.
    """
    caches, tiles = (inputs.k, inputs.v), (smem.k, smem.v)
    for nth in gl.static_range(2):
        stage = step & 1
        if inputs.kv_fp8 is None:
            stage = pipeline.producer_acquire(tiles[nth].pipe, step)
        copy_kv_tile(inputs, caches[nth], requests, segment, kv[nth], stage, tile, pages, BYTES)
        if inputs.kv_fp8 is None:
            pipeline.producer_commit(tiles[nth].pipe, stage)
        else:
            async_copy.commit_group()
            async_copy.wait_group(2)
            if is_pending:
                _convert_fp8(kv[nth], tiles[nth], step - 1)


@gluon.jit
def _drain_fp8(
    inputs: PagedInputs, smem: PagedStorage, kv: gl.tuple, step: gl.tensor, is_pending: gl.tensor
) -> None:
    """Convert the pending FP8 tile when no other follows at once: the consumers wait for it."""
    if inputs.kv_fp8 is not None:
        if is_pending:
            async_copy.wait_group(0)
            _convert_fp8(kv[0], smem.k, step - 1)
            _convert_fp8(kv[1], smem.v, step - 1)


@gluon.jit
def _producer(
    inputs: PagedInputs, partition: Partition, smem: PagedStorage, loads: LoadConfig
) -> None:
    """Walk the work range, and send each segment with its Q tile and its KV tiles.

    The consumers touch no global memory before their first segment, so only this waits for PDL.
    """
    BYTES: gl.constexpr = loads.copy_bytes
    kv = smem.k.slices[0], smem.v.slices[0]  # where the copies land
    if inputs.kv_fp8 is not None:
        kv = make_kv_buffer(inputs, partition, 2), make_kv_buffer(inputs, partition, 2)
    unread = make_prefetch_buffer()
    prefetch_indices(partition.requests, partition.ctas)
    pdl_wait_and_fence()
    cursor = find_own_work_range(partition, HAS_ROOM=False)
    segments, q_step, step, converted = 0, 0, 0, 0  # the last counts FP8 tiles, and lags by one
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        next_pages = look_up_pages(partition.requests, segment, kv[0], segment.first, BYTES)
        _send_segment(smem, segments, segment)
        for tile in range(segment.first, segment.stop):
            prefetch_table(partition, segment, tile, unread)
            pages = next_pages
            next_pages = look_up_pages(partition.requests, segment, kv[0], tile + 1, BYTES)
            is_pending = step > converted
            _produce_kv(
                inputs, partition.requests, segment, smem, kv, tile, pages, step, is_pending, BYTES
            )
            flag_tile_pages(partition.requests, segment, kv[0], tile, pages, BYTES)
            # Q follows the first KV tile, because its one stage is released later than theirs.
            if (tile == segment.first) & ~_is_decode(partition, segment):
                _produce_q(inputs, partition, segment, smem.q, q_step, loads)
                q_step += 1
            if step == _PDL_STEP:
                pdl_launch_dependents()
            step, converted = step + 1, step
        if segment.stop == segment.first or cursor.left <= 0:
            _drain_fp8(inputs, smem, kv, step, step > converted)
            converted = step
        segments += 1
    pipeline.send(smem.segments, segments, (segments * 0,))
    pdl_launch_dependents()
    async_copy.commit_group()
    async_copy.wait_group(0)


# The consumers' decode path.


@gluon.jit
def _merge_decode(
    partition: Partition, results: Results, smem: PagedStorage, segment: Segment
) -> None:
    """Merge the splits that the eight consumer warps have stored, and store the result."""
    SPLITS: gl.constexpr = smem.log2_sums.shape[0]
    LAYOUT: gl.constexpr = m16.splits_layout(SPLITS, DECODE_ROWS, results.width, 4)
    BY_ROW: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    split = gl.arange(0, SPLITS, gl.SliceLayout(1, BY_ROW))[:, None]
    row = gl.arange(0, DECODE_ROWS, gl.SliceLayout(0, BY_ROW))[None, :] + opaque_zero(segment.first)
    column = gl.arange(0, results.width, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))
    rows = (gl.program_id(0) * SPLITS + split) * DECODE_ROWS + row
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
    WARPGROUP: gl.constexpr,
) -> None:
    """Attend to this warpgroup's half of each KV tile, from that of `step` on.

    The warps leave their outputs in the CTA's accumulator scratch, and warpgroup 0 merges them.
    """
    HALF: gl.constexpr = partition.block_n // WARPGROUPS
    k, v = smem.k.slices[0], smem.v.slices[0]
    q, state = m16.begin_segment(inputs, partition, segment, k.index(0).slice(0, HALF))
    for tile in range(segment.first, segment.stop):
        stage = pipeline.consumer_wait(smem.k.pipe, step)
        keys, first = k.index(stage).slice(WARPGROUP * HALF, HALF), tile * partition.block_n
        scores = m16.qk_step(inputs, partition, segment, q, keys, first + WARPGROUP * HALF)
        pipeline.consumer_release(smem.k.pipe, stage)
        values = v.index(pipeline.consumer_wait(smem.v.pipe, step)).slice(WARPGROUP * HALF, HALF)
        state = m16.pv_step(partition, q, state, scores, values)
        pipeline.consumer_release(smem.v.pipe, stage)
        step += 1
    outs, log2_sums = m16.end_segment(q, state)
    row = gl.arange(0, outs.shape[0], log2_sums.type.layout) % DECODE_ROWS
    live = by_row(row < live_rows(partition.queries, segment.q_tile), outs)
    gl.store(acc_scratch_ptrs(results, outs, WARPGROUP, opaque_zero(step)), outs, live)
    smem.log2_sums.slice(4 * WARPGROUP, 4).store(log2_sums.reshape(4, DECODE_ROWS))
    if WARPGROUP == 0:
        named_barrier("sync", _DECODE_BARRIER, 128 * WARPGROUPS)
        _merge_decode(partition, results, smem, segment)
    else:
        named_barrier("arrive", _DECODE_BARRIER, 128 * WARPGROUPS)


# The consumers' main loop.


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
    WARPGROUP: gl.constexpr = pingpong.warpgroup
    chunk = scorer.span
    loop = first_tile(pingpong, scorer, q, qk, chunk.first * BLOCK_N, step)
    for tile in range(chunk.first + 1, chunk.stop, INTERVAL):
        count, flushed_max = gl.minimum(INTERVAL, chunk.stop - tile), loop.softmax.row_max
        if tile > chunk.first + 1:
            pointers = acc_scratch_ptrs(results, loop.acc_o, WARPGROUP, opaque_zero(tile))
            gl.store(pointers, loop.acc_o)
            loop = LoopState(loop.softmax, loop.probs, zero_acc(pingpong))
        loop = later_tiles(
            pingpong, scorer, q, loop, tile * BLOCK_N, count, step + tile - chunk.first - 1
        )
        if tile > chunk.first + 1:
            row_scale = by_row(row_scale_since(flushed_max, loop.softmax), loop.acc_o)
            flushed = gl.load(acc_scratch_ptrs(results, loop.acc_o, WARPGROUP, opaque_zero(count)))
            loop = LoopState(loop.softmax, loop.probs, loop.acc_o + row_scale * flushed)
    return loop


@gluon.jit
def _consume_chunk(
    results: Results,
    smem: PagedStorage,
    pingpong: PingPong,
    scorer: Scorer,
    step: gl.tensor,
    is_last: gl.tensor,
    Q_IN_REGISTERS: gl.constexpr,
) -> None:
    """Compute and store this warpgroup's rows of one chunk, which may have no KV tiles.

    A segment's last chunk releases the Q stage as soon as it no longer reads it.
    """
    chunk = scorer.span
    acc_o, norm = zero_acc(pingpong), gl.zeros_like(scorer.rows.exp_scale)
    log2_sum = norm - float("inf")
    if chunk.stop > chunk.first:
        q = query_at(pingpong, smem.q, pingpong.warpgroup + opaque_zero(step), Q_IN_REGISTERS)
        qk = issue_first_qk(pingpong, q, step)
        if Q_IN_REGISTERS and is_last:
            pipeline.consumer_release(smem.q.pipe, 0)
        loop = _main_loop(results, pingpong, scorer, q, qk, step)
        last = step + chunk.stop - chunk.first - 1
        pv = issue_last_pv(pingpong, loop, last)
        if not Q_IN_REGISTERS and is_last:
            pipeline.consumer_release(smem.q.pipe, 0)
        norm, log2_sum = finish(pingpong, loop.softmax, scorer.rows)
        acc_o = wait_last_pv(pingpong, loop, pv, last)
    first_row = pingpong.warpgroup * ROWS + opaque_zero(chunk.first)
    row = first_row + gl.arange(0, ROWS, norm.type.layout)
    acc_o *= by_row(finish_rows(results, scorer.queries, chunk, row, norm, log2_sum), acc_o)
    store_q_tile(results, scorer.queries, chunk, whole_sectors(acc_o), first_row)


@gluon.jit
def _prepare_q(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    buffer: gl.shared_memory_descriptor,
    first_row: gl.tensor,
    IS_COPIED: gl.constexpr,
) -> Rows:
    """Make `buffer` hold this warpgroup's rows of Q as an operand, and return their Rows.

    If the producer has not copied Q, this loads it. A copied bfloat16 Q over an FP8 cache is
    converted to float16 in place.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, partition.block_n))
    STORED: gl.constexpr = inputs.q.ptr.dtype.element_ty
    row_descale = gl.full([ROWS], 1.0, gl.float32, BY_ROW)
    if not IS_COPIED or buffer.dtype != STORED:
        if segment.stop > segment.first:  # otherwise the buffer already belongs to the next segment
            if IS_COPIED:
                q = buffer.load(LAYOUT).to(STORED, bitcast=True)
                parts, descale = widen_query((q,), None, buffer.dtype)
                q = parts[0].to(buffer.dtype)
            else:
                nth = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None] + first_row
                column = gl.arange(0, inputs.width, gl.SliceLayout(0, LAYOUT))[None, :]
                q, descale = load_q(inputs, partition.queries, segment.q_tile, nth, column)
            buffer.store(q)
            fence_async_shared()
            pipeline.barrier()
            if len(descale.shape):
                row_descale = gl.convert_layout(descale, BY_ROW)
    row = gl.arange(0, ROWS, BY_ROW) + first_row
    return describe_rows(inputs, partition.queries, segment, row, row_descale)


@gluon.jit
def _consume_segment(
    inputs: PagedInputs,
    partition: Partition,
    results: Results,
    smem: PagedStorage,
    segment: Segment,
    step: gl.tensor,
    loads: LoadConfig,
    pingpong: PingPong,
) -> None:
    """Compute a segment's chunks. A warpgroup without rows only passes turns and frees stages."""
    zero = opaque_zero(step)
    if live_rows(partition.queries, segment.q_tile) > pingpong.warpgroup * ROWS:
        buffer = smem.q.slices[0].index(pingpong.warpgroup + zero)
        first_row = pingpong.warpgroup * ROWS + zero
        rows = _prepare_q(inputs, partition, segment, buffer, first_row, loads.copies_q)
        for nth in range(segment.chunks if partition.request_slots is not None else 1):
            chunk = chunk_at(partition, segment, nth)
            _consume_chunk(
                results,
                smem,
                pingpong,
                Scorer(inputs.scoring, partition.queries, chunk, rows, partition.block_n),
                step + chunk.first - segment.first,
                chunk.stop == segment.stop,
                loads.q_in_registers,
            )
    elif segment.stop > segment.first:
        pipeline.consumer_release(smem.q.pipe, 0)
        for each in range(step, step + segment.stop - segment.first):
            take_turn(pingpong)
            pass_turn(pingpong)
            pipeline.consumer_release(smem.k.pipe, pipeline.consumer_wait(smem.k.pipe, each))
            pipeline.consumer_release(smem.v.pipe, pipeline.consumer_wait(smem.v.pipe, each))


@gluon.jit
def _consumer(
    inputs: PagedInputs,
    partition: Partition,
    results: Results,
    smem: PagedStorage,
    loads: LoadConfig,
    pingpong: PingPong,
) -> None:
    """Compute the segments that the producer sends. Those without KV tiles come with no Q tile."""
    if pingpong.warpgroup == 1:
        pass_turn(pingpong)
    segments, q_step, step = 0, 0, 0
    segment = _receive_segment(smem, segments)
    while segment.chunks > 0:
        if partition.costs is not None and _is_decode(partition, segment):
            _consume_decode(inputs, partition, results, smem, segment, step, pingpong.warpgroup)
        else:
            if segment.stop > segment.first:
                pipeline.consumer_wait(smem.q.pipe, q_step)
                q_step += 1
            _consume_segment(inputs, partition, results, smem, segment, step, loads, pingpong)
        segments, step = segments + 1, step + segment.stop - segment.first
        segment = _receive_segment(smem, segments)


@gluon.jit
def paged_m128_kernel(
    inputs: PagedInputs, partition: Partition, results: Results, loads: LoadConfig
) -> None:
    smem = _make_storage(inputs, partition, loads)
    k, v = smem.k, smem.v
    gl.warp_specialize(
        [
            (_producer, (inputs, partition, smem, loads)),
            (_consumer, (inputs, partition, results, smem, loads, PingPong(k, v, 0, True))),
            (_consumer, (inputs, partition, results, smem, loads, PingPong(k, v, 1, True))),
        ],
        [4, 4],  # the consumers' warps
        [232, 232],  # and their registers
    )
