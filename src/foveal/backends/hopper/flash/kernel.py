"""The Hopper flash attention kernel: persistent and warp-specialised, with Q tiles of 128 rows.

    scheduler warp   takes work tiles from a counter, sends each to the other warps, and loads its Q
    KV producer      one warp, which loads K and V into a pipeline each
    two consumers    warpgroups of 64 rows each: `Q K^T`, the softmax, `P V` and the epilogue

All loads are TMA. The pipelines run on from one work tile to the next, so the next Q and the first
K arrive during the consumers' epilogue. A CTA's first work tile is that of its own index. The
scheduler warp takes another only when the KV producer nears the end of the current one, so that
work goes to whichever CTA is about to become free.

The consumers run one of two loops, chosen at compile time. The long loop is the ping-pong of
pingpong.py, and its lazy softmax is worth 12%. On long prompts the kernel is bound by power: on an
H200 the tensor cores are 85% busy in bfloat16, at 1.64 GHz, and 75% in FP8. The short loop is for Q
tiles that see few keys.

In the KV producer and the consumers, `step` counts the KV tiles that the CTA has been through, and
`work_step` its work tiles. In the scheduler warp and its messages, `step` counts work tiles. KV
tiles are numbered from a request's end, so positions fall as the tile number rises.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from foveal.backends.common.flash import (
    FlashInputs,
    FlashOutputs,
    FlashWork,
    describe_rows,
    finish_rows,
    flush_acc,
    load_flushed,
    store_out,
    tile_start,
    work_of,
)
from foveal.backends.common.flash_scheduler import (
    FlashSchedule,
    range_at,
    tile_info_at,
    tile_info_in,
    work_counter,
)
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import pdl_wait
from foveal.backends.common.scores import QTile, Queries, visible_start, visible_stop
from foveal.backends.common.softmax import FLUSH_INTERVAL, reciprocal
from foveal.backends.hopper import lazy_softmax, pipeline
from foveal.backends.hopper.dequant import mma_layout, whole_sectors
from foveal.backends.hopper.lazy_softmax import as_rows, by_row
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
    serial_tile,
    wait_last_pv,
    zero_acc,
)
from foveal.backends.hopper.pipeline import Channel, make_channel, receive, send, tma_load

_LOOKAHEAD = gl.constexpr(2)  # ask for more work after the loads of KV tile `stop - _LOOKAHEAD`
_SORT_WINDOW = gl.constexpr(128)  # the row ranges that the scheduler warp sorts at a time


class TensorMaps(NamedTuple):
    """A tuple for each operand, with a TensorMap [start, head, token, column] for each slice."""

    q: Any
    k: Any
    v: Any  # has one slice
    has_k_rope: Any  # constexpr: K's last slice has a single head, which all heads read


class KernelConfig(NamedTuple):
    """The constexprs that shape the kernel. The tile sizes are those of the TMA boxes."""

    q_stages: Any
    k_stages: Any
    v_stages: Any
    q_in_registers: Any
    is_short: Any  # the consumers run the short loop
    consumer_registers: Any  # for each thread
    producer_registers: Any


class Pipelines(NamedTuple):
    """All of a CTA's shared memory."""

    wants_work: Any  # an mbarrier, by which the KV producer asks for the next work tile
    work: Channel  # carries FlashWork; one with `q_tile.tokens` of 0 tells its receivers to exit
    q: Tiles  # a stage has a TMA box for each consumer warpgroup
    k: Tiles
    v: Tiles


@gluon.jit
def _make_tiles(maps: gl.tuple, STAGES: gl.constexpr, BOXES: gl.constexpr) -> Tiles:
    """Allocate one operand's pipeline, with BOXES TMA boxes of each slice in a stage."""
    slices: gl.tuple = ()
    for nth in gl.static_range(len(maps)):
        slices = slices + (
            gl.allocate_shared_memory(
                maps[nth].dtype,
                [STAGES * BOXES, 1, 1, maps[nth].block_shape[2], maps[nth].block_shape[3]],
                maps[nth].layout,
            ),
        )
    return Tiles(pipeline.make_pipeline(STAGES, 1, WARPGROUPS), slices)


@gluon.jit
def _make_pipelines(maps: TensorMaps, config: KernelConfig) -> Pipelines:
    return Pipelines(
        pipeline.make_mbarriers(1, 1),
        make_channel(16, WARPGROUPS + 1),
        _make_tiles(maps.q, config.q_stages, WARPGROUPS),
        _make_tiles(maps.k, config.k_stages, 1),
        _make_tiles(maps.v, config.v_stages, 1),
    )


@gluon.jit
def _send_work(pipes: Pipelines, step: gl.tensor, x: FlashWork, is_live: gl.tensor) -> None:
    """Send a work tile to the KV producer and the consumers, or the end if it is not live."""
    tokens = gl.where(is_live, x.q_tile.tokens, 0)
    q_tile = x.q_tile.request, x.q_tile.token, tokens, x.q_tile.kv_head, x.q_tile.row
    # A Q tile that sees no key gets one KV tile of padding, so that no other warp needs a branch.
    first = gl.where(x.stop > x.first, x.first, gl.cdiv(x.keys, pipes.v.slices[0].shape[3]))
    stop = gl.where(x.stop > x.first, x.stop, first + 1)
    span = x.keys, x.is_request.to(gl.int32), x.key_start, x.kv_head, first, stop
    send(pipes.work, step, q_tile + span)


@gluon.jit
def _receive_work(pipes: Pipelines, step: gl.tensor) -> FlashWork:
    x = receive(pipes.work, step, 11)
    q_tile = QTile(x[0], x[1], x[2], x[3], x[4])
    return FlashWork(q_tile, x[5], gl.to_tensor(0), x[6] != 0, x[7], x[8], x[9], x[10])


# The producers.


@gluon.constexpr_function
def _bytes_of(map_types: Any) -> int:
    return sum(each.block_type.nbytes for each in map_types.types)


@gluon.jit
def _load_stage(
    tiles: Tiles, maps: gl.tuple, step: gl.tensor, at: gl.tuple, HAS_K_ROPE: gl.constexpr = False
) -> None:
    """Acquire a stage, and issue its TMA loads. `at` is the start, the head and the first token."""
    BOXES: gl.constexpr = tiles.slices[0].shape[0] // tiles.pipe.full.shape[0]
    stage = pipeline.producer_acquire(tiles.pipe, step)
    full = tiles.pipe.full.index(stage)
    mbarrier.expect(full, BOXES * _bytes_of(maps.type))
    for which in gl.static_range(BOXES):
        for nth in gl.static_range(len(maps)):
            head = 0 if HAS_K_ROPE and nth == len(maps) - 1 else at[1]
            token = at[2] + which * maps[nth].block_shape[2]
            box = tiles.slices[nth].index(stage * BOXES + which)
            tma_load(maps[nth], [at[0], head, token, 0], full, box)


class _Cursor(NamedTuple):
    """The scheduler warp's position among a ragged batch's row ranges, longest first."""

    first: gl.tensor  # the first range of the sort window
    keys: gl.tensor  # each range's number of keys, or -1 if it has been passed or has no rows
    work_tiles: gl.tensor  # the number of work tiles of each range in the window
    nth: gl.tensor  # the current range, whose work tiles have the indices range(start, stop)
    start: gl.tensor
    stop: gl.tensor


@gluon.jit
def _seek(schedule: FlashSchedule, cursor: _Cursor, index: gl.tensor) -> _Cursor:
    """Advance to the row range that has work tile `index`, if any does.

    Each iteration either loads the next sort window, which it skips whole if `index` lies beyond
    it, or moves to the window's longest remaining range. The warp sorts as it goes, because waiting
    for a list from the prepare kernel would take 8 us longer.
    """
    first, keys, work_tiles, nth, start, stop = cursor
    iota = gl.arange(0, _SORT_WINDOW, keys.type.layout)
    longest = gl.max(keys, 0)
    while (index >= stop) & ((longest >= 0) | (first + _SORT_WINDOW < schedule.requests + 2)):
        if longest < 0:
            first += _SORT_WINDOW
            found = range_at(schedule, first + iota)
            work_tiles = gl.cdiv(found[2], schedule.block_m) * schedule.heads
            after = stop + gl.sum(work_tiles, 0)
            keys = gl.where((work_tiles > 0) & (index < after), found[4], -1)
            stop = gl.where(index < after, stop, after)
        else:
            at = gl.min(gl.where(keys == longest, iota, _SORT_WINDOW), 0)
            nth, start = first + at, stop
            stop += gl.sum(gl.where(iota == at, work_tiles, 0), 0)
            keys = gl.where(iota == at, -1, keys)
        longest = gl.max(keys, 0)
    return _Cursor(first, keys, work_tiles, nth, start, stop)


@gluon.jit
def _scheduler_and_q_producer(
    inputs: FlashInputs, schedule: FlashSchedule, maps: TensorMaps, pipes: Pipelines
) -> None:
    """Take work tiles, send them to the other warps, and load their Q tiles.

    Only this warp waits for the previous kernel under PDL. That is enough, because no other warp
    touches global memory before it has received a work tile.
    """
    BLOCK_N: gl.constexpr = pipes.v.slices[0].shape[3]
    none = gl.full([_SORT_WINDOW], -1, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    index, step, is_live = gl.program_id(0), gl.to_tensor(0), True
    # Start one window early, because `_seek` first advances. The windows are aligned so that the
    # last one ends with the last of the `requests + 2` row ranges, and only the first is partial.
    first = (schedule.requests + 1) % _SORT_WINDOW + 1 - 2 * _SORT_WINDOW
    cursor = _Cursor(first, none, none, step, step, step)
    pdl_wait()
    while is_live:
        if schedule.row_indptr is None:
            info = tile_info_at(schedule, index)
        else:
            cursor = _seek(schedule, cursor, index)
            found = range_at(schedule, cursor.nth)
            info = tile_info_in(schedule, found, index - cursor.start, index < cursor.stop)
        work, is_live = work_of(inputs, info, BLOCK_N), info.is_live
        _send_work(pipes, step, work, is_live)
        if is_live:
            at = work.q_tile.token, work.q_tile.kv_head, work.q_tile.row
            _load_stage(pipes.q, maps.q, step, at)
            pipeline.wait(pipes.wants_work, step)
            index = gl.num_programs(0) + gl.atomic_add(work_counter(schedule), 1, sem="relaxed")
        step += 1


@gluon.jit
def _kv_producer(maps: TensorMaps, pipes: Pipelines) -> None:
    """Load the K and V of each work tile, and ask for the next one shortly before its end."""
    BLOCK_N: gl.constexpr = pipes.v.slices[0].shape[3]
    work_step, step = 0, 0
    work = _receive_work(pipes, work_step)
    while work.q_tile.tokens > 0:
        for tile in range(work.first, work.stop):
            at = work.key_start, work.kv_head, tile_start(work, tile, BLOCK_N)
            _load_stage(pipes.k, maps.k, step, at, maps.has_k_rope)
            _load_stage(pipes.v, maps.v, step, at)
            if tile == gl.maximum(work.stop - _LOOKAHEAD, work.first):
                pipeline.arrive(pipes.wants_work, 0)
            step += 1
        work_step += 1
        work = _receive_work(pipes, work_step)


# The consumers.


@gluon.jit
def _acc_coords(q_tile: QTile, acc_o: gl.tensor, first: gl.tensor) -> tuple:
    """Return the tokens and columns of an accumulator that starts at the Q tile's row `first`."""
    row = gl.arange(0, acc_o.shape[0], gl.SliceLayout(1, acc_o.type.layout)) + first
    return q_tile.row + row, gl.arange(0, acc_o.shape[1], gl.SliceLayout(0, acc_o.type.layout))


@gluon.jit
def _store_acc(
    outputs: FlashOutputs, q_tile: QTile, acc_o: gl.tensor, factor: gl.tensor, first: gl.tensor
) -> None:
    """Scale each row of the accumulator by its `factor`, and store it in `out`."""
    out = whole_sectors((acc_o * by_row(factor, acc_o)).to(outputs.out.ptr.dtype.element_ty))
    token, column = _acc_coords(q_tile, out, first)
    store_out(outputs, q_tile, token, column, out)


@gluon.jit
def _attend_tiles(
    outputs: FlashOutputs,
    pingpong: PingPong,
    scorer: Scorer,
    q: gl.tuple,
    qk: gl.tensor,
    step: gl.tensor,
) -> LoopState:
    """Run the ping-pong over a work tile's KV tiles, and leave the last `P V` to the caller.

    `qk` has been issued for the first KV tile, which is that of `step`. Tensor cores truncate as
    they accumulate, so the later KV tiles run in intervals of FLUSH_INTERVAL keys. Each interval
    but the first begins by storing the normalised accumulator in `out`, and keeps only what the
    rounding to `out`'s dtype has lost. At the interval's end the stored part is rescaled and added
    back. The running max and the running sum are not flushed.
    """
    BLOCK_N: gl.constexpr = -scorer.stride
    work = scorer.span
    loop = first_tile(pingpong, scorer, q, qk, tile_start(work, work.first, BLOCK_N), step)
    for tile in range(work.first + 1, work.stop, FLUSH_INTERVAL // BLOCK_N):
        count, before = gl.minimum(FLUSH_INTERVAL // BLOCK_N, work.stop - tile), loop.softmax
        norm = as_rows(before.row_max, loop.acc_o)  # a placeholder, which only gives `norm` a type
        if tile > work.first + 1:
            norm = as_rows(finish(pingpong, before, scorer.rows)[0], loop.acc_o)
            at = _acc_coords(work.q_tile, loop.acc_o, pingpong.warpgroup * ROWS + opaque_zero(tile))
            flush_acc(outputs, work.q_tile, at, loop.acc_o, norm)
            rounded = (loop.acc_o * norm[:, None]).to(outputs.out.ptr.dtype.element_ty)
            acc_o = loop.acc_o - rounded.to(gl.float32) * reciprocal(norm)[:, None]
            loop = LoopState(before, loop.probs, acc_o)
        # `first` is the position of KV tile `tile`, and `last` the step of the one before it.
        first, last = tile_start(work, tile, BLOCK_N), step + tile - work.first - 1
        loop = later_tiles(pingpong, scorer, q, loop, first, count, last)
        if tile > work.first + 1:
            row_scale = as_rows(
                lazy_softmax.row_scale_since(before.row_max, loop.softmax), loop.acc_o
            )
            at = _acc_coords(
                work.q_tile, loop.acc_o, pingpong.warpgroup * ROWS + opaque_zero(count)
            )
            flushed = load_flushed(outputs, work.q_tile, at, norm, row_scale)
            loop = LoopState(loop.softmax, loop.probs, loop.acc_o + flushed)
    return loop


@gluon.jit
def _long_consumer(
    inputs: FlashInputs,
    outputs: FlashOutputs,
    pipes: Pipelines,
    config: KernelConfig,
    pingpong: PingPong,
) -> None:
    """Consume work tiles in ping-pong with the other warpgroup."""
    BLOCK_N: gl.constexpr = pipes.k.slices[0].shape[-2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(4, BLOCK_N))
    if pingpong.warpgroup == 1:
        pass_turn(pingpong)
    work_step, step = 0, 0
    work = _receive_work(pipes, work_step)
    while work.q_tile.tokens > 0:
        stage = pipeline.consumer_wait(pipes.q.pipe, work_step)
        box = stage * WARPGROUPS + pingpong.warpgroup
        q = query_at(pingpong, pipes.q, box, config.q_in_registers)
        qk = issue_first_qk(pingpong, q, step)
        if config.q_in_registers:
            pipeline.consumer_release(pipes.q.pipe, stage)
        first_row = pingpong.warpgroup * ROWS + opaque_zero(step)
        rows = describe_rows(inputs, work, first_row + gl.arange(0, ROWS, BY_ROW))
        loop = _attend_tiles(
            outputs, pingpong, Scorer(inputs.scoring, inputs.queries, work, rows, -BLOCK_N),
            q, qk, step,
        )  # fmt: skip
        if not config.q_in_registers:
            pipeline.consumer_release(pipes.q.pipe, stage)
        work_step, step = work_step + 1, step + work.stop - work.first
        pv = issue_last_pv(pingpong, loop, step - 1)
        norm, log2_sum = finish(pingpong, loop.softmax, rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        upcoming = _receive_work(pipes, work_step)
        acc_o = wait_last_pv(pingpong, loop, pv, step - 1)
        _store_acc(outputs, work.q_tile, acc_o, factor, first_row)
        work = upcoming


@gluon.jit
def _visible_keys(queries: Queries, work: FlashWork, WARPGROUP: gl.constexpr) -> tuple:
    """Return the range of positions that a warpgroup's rows see.

    If they see none, the range starts at the request's end, so that it overlaps no KV tile.
    """
    tokens, row = work.q_tile.tokens, work.q_tile.row + WARPGROUP * ROWS
    start = visible_start(queries, work.keys, tokens, gl.maximum(row, 0), work.low)
    stop = visible_stop(queries, work.keys, tokens, row + ROWS - 1)
    return gl.where((row + ROWS > 0) & (stop > start), start, work.keys), stop


@gluon.jit
def _short_consumer(
    inputs: FlashInputs, outputs: FlashOutputs, pipes: Pipelines, pingpong: PingPong
) -> None:
    """Consume work tiles that see few keys, without ping-pong or an accumulator flush.

    The long loop has separate code for the first `Q K^T`, the steady state and the last `P V`, and
    such a work tile would run each part about once. With a sliding window of 128 keys, instruction
    cache misses would be 40% of the stalls. This loop has one body and half the code, and a
    warpgroup skips the KV tiles that the mask hides from all its rows.
    """
    BLOCK_N: gl.constexpr = pipes.k.slices[0].shape[-2]
    PRODUCTS: gl.constexpr = mma_layout(4, BLOCK_N)
    work_step, step = 0, 0
    work = _receive_work(pipes, work_step)
    while work.q_tile.tokens > 0:
        stage = pipeline.consumer_wait(pipes.q.pipe, work_step)
        q = query_at(pingpong, pipes.q, stage * WARPGROUPS + pingpong.warpgroup, False)
        first_row = pingpong.warpgroup * ROWS + opaque_zero(step)
        row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCTS))
        rows = describe_rows(inputs, work, row)
        start, stop = _visible_keys(inputs.queries, work, pingpong.warpgroup)
        loop = (
            lazy_softmax.unseen(gl.zeros([ROWS, BLOCK_N], gl.float32, PRODUCTS)),
            zero_acc(pingpong),
        )
        has_begun = False
        for tile in range(work.first, work.stop):
            stages = (
                pipeline.consumer_wait(pipes.k.pipe, step),
                pipeline.consumer_wait(pipes.v.pipe, step),
            )
            first = tile_start(work, tile, BLOCK_N)
            if (first < stop) & (first + BLOCK_N > start):
                loop = serial_tile(
                    pingpong, Scorer(inputs.scoring, inputs.queries, work, rows, -BLOCK_N), q, loop,
                    first, stages, has_begun,
                )  # fmt: skip
                has_begun = True
            pipeline.consumer_release(pipes.k.pipe, stages[0])
            pipeline.consumer_release(pipes.v.pipe, stages[1])
            step += 1
        pipeline.consumer_release(pipes.q.pipe, stage)
        norm, log2_sum = finish(pingpong, loop[0], rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        _store_acc(outputs, work.q_tile, loop[1], factor, first_row)
        work_step += 1
        work = _receive_work(pipes, work_step)


@gluon.jit
def _consumer(
    inputs: FlashInputs,
    outputs: FlashOutputs,
    pipes: Pipelines,
    config: KernelConfig,
    pingpong: PingPong,
) -> None:
    if config.is_short:
        _short_consumer(inputs, outputs, pipes, pingpong)
    else:
        _long_consumer(inputs, outputs, pipes, config, pingpong)


@gluon.jit
def flash_hopper_kernel(
    inputs: FlashInputs,
    schedule: FlashSchedule,
    outputs: FlashOutputs,
    maps: TensorMaps,
    config: KernelConfig,
) -> None:
    pipes = _make_pipelines(maps, config)
    # The lists of warps and registers leave out the first partition, which runs on the launch's
    # four warps and gets the registers that remain.
    gl.warp_specialize(
        [
            (_consumer, (inputs, outputs, pipes, config, PingPong(pipes.k, pipes.v, 0, False))),
            (_consumer, (inputs, outputs, pipes, config, PingPong(pipes.k, pipes.v, 1, False))),
            (_scheduler_and_q_producer, (inputs, schedule, maps, pipes)),
            (_kv_producer, (maps, pipes)),
        ],
        [4, 1, 1],
        [config.consumer_registers, config.producer_registers, config.producer_registers],
    )
