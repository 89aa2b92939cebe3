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
from foveal.backends.common.ptx import pdl_wait, pinned
from foveal.backends.common.scores import QTile
from foveal.backends.common.softmax import FLUSH_INTERVAL, reciprocal
from foveal.backends.hopper import lazy_softmax, pipeline, warp_barriers
from foveal.backends.hopper.dequant import mma_layout, whole_sectors
from foveal.backends.hopper.lazy_softmax import as_rows, by_row
from foveal.backends.hopper.pingpong import (
    BLOCK_M,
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
    later_tiles,
    query_at,
    short_loop,
    start_pingpong,
    wait_last_pv,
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
    producer_registers: Any  # for each thread


class Pipelines(NamedTuple):
    """All of a CTA's shared memory."""

    wants_work: Any  # an mbarrier, by which the KV producer asks for the next work tile
    work: Channel  # carries FlashWork; one with `q_tile.tokens` of 0 tells its receivers to exit
    q: Tiles
    k: Tiles
    v: Tiles


@gluon.jit
def _make_tiles(maps: gl.tuple, STAGES: gl.constexpr, at: gl.tensor) -> Tiles:
    """Allocate one operand's pipeline, with a TMA box of each slice in a stage."""
    slices: gl.tuple = ()
    for nth in gl.static_range(len(maps)):
        slices = slices + (
            gl.allocate_shared_memory(
                maps[nth].dtype,
                [STAGES, 1, 1, maps[nth].block_shape[2], maps[nth].block_shape[3]],
                maps[nth].layout,
            ),
        )
    return Tiles(pipeline.make_pipeline(STAGES, 1, WARPS, at), slices)


@gluon.jit
def _make_pipelines(maps: TensorMaps, config: KernelConfig) -> Pipelines:
    at = warp_barriers.allocate(4)
    return Pipelines(
        pipeline.make_mbarriers(1, 1),
        make_channel(16, WARPS + 1, at[0]),
        _make_tiles(maps.q, config.q_stages, at[1]),
        _make_tiles(maps.k, config.k_stages, at[2]),
        _make_tiles(maps.v, config.v_stages, at[3]),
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
    stage = pipeline.producer_acquire(tiles.pipe, step)
    full = tiles.pipe.full.index(stage)
    mbarrier.expect(full, _bytes_of(maps.type))
    for nth in gl.static_range(len(maps)):
        head = 0 if HAS_K_ROPE and nth == len(maps) - 1 else at[1]
        tma_load(maps[nth], [at[0], head, at[2], 0], full, tiles.slices[nth].index(stage))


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
def _acc_coords(q_tile: QTile, acc_o: gl.tensor) -> tuple:
    """Return the tokens and columns of an accumulator."""
    row = pinned(gl.arange(0, BLOCK_M, gl.SliceLayout(1, acc_o.type.layout)))
    return q_tile.row + row, gl.arange(0, acc_o.shape[1], gl.SliceLayout(0, acc_o.type.layout))


@gluon.jit
def _store_acc(outputs: FlashOutputs, q_tile: QTile, acc_o: gl.tensor, factor: gl.tensor) -> None:
    """Scale each row of the accumulator by its `factor`, and store it in `out`."""
    out = whole_sectors((acc_o * by_row(factor, acc_o)).to(outputs.out.ptr.dtype.element_ty))
    token, column = _acc_coords(q_tile, out)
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
            at = _acc_coords(work.q_tile, loop.acc_o)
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
            at = _acc_coords(work.q_tile, loop.acc_o)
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
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(WARPS, BLOCK_N))
    work_step, step = 0, 0
    work = _receive_work(pipes, work_step)
    while work.q_tile.tokens > 0:
        stage = pipeline.consumer_wait(pipes.q.pipe, work_step)
        q = query_at(pingpong, pipes.q, pinned(stage), config.q_in_registers)
        qk = issue_first_qk(pingpong, q, step)
        if config.q_in_registers:
            pipeline.consumer_release(pipes.q.pipe, stage)
        rows = describe_rows(inputs, work, pinned(gl.arange(0, BLOCK_M, BY_ROW)))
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
        acc_o = wait_last_pv(pingpong, pv, step - 1)
        _store_acc(outputs, work.q_tile, acc_o, factor)
        work = upcoming


@gluon.jit
def _short_consumer(
    inputs: FlashInputs, outputs: FlashOutputs, pipes: Pipelines, pingpong: PingPong
) -> None:
    """Consume work tiles that see few keys, without ping-pong or an accumulator flush."""
    BLOCK_N: gl.constexpr = pipes.k.slices[0].shape[-2]
    PRODUCTS: gl.constexpr = mma_layout(WARPS, BLOCK_N)
    work_step, step = 0, 0
    work = _receive_work(pipes, work_step)
    while work.q_tile.tokens > 0:
        stage = pipeline.consumer_wait(pipes.q.pipe, work_step)
        q = query_at(pingpong, pipes.q, stage, False)
        row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, PRODUCTS))
        rows = describe_rows(inputs, work, pinned(row))
        token, count = work.q_tile.row + pingpong.warpgroup * ROWS, work.stop - work.first
        loop = short_loop(
            pingpong, Scorer(inputs.scoring, inputs.queries, work, rows, -BLOCK_N), q,
            (token, token + ROWS - 1), tile_start(work, work.first, BLOCK_N), count, step,
        )  # fmt: skip
        step += count
        pipeline.consumer_release(pipes.q.pipe, stage)
        norm, log2_sum = finish(pingpong, loop[0], rows)
        factor = finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)
        _store_acc(outputs, work.q_tile, loop[1], factor)
        work_step += 1
        work = _receive_work(pipes, work_step)


@gluon.jit
def _consumers(
    inputs: FlashInputs, outputs: FlashOutputs, pipes: Pipelines, config: KernelConfig
) -> None:
    warpgroup = start_pingpong(config.is_short)
    if config.is_short:
        _short_consumer(inputs, outputs, pipes, PingPong(pipes.k, pipes.v, warpgroup, False, 256))
    else:
        _long_consumer(
            inputs, outputs, pipes, config, PingPong(pipes.k, pipes.v, warpgroup, False, 256)
        )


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
    # eight warps and gets the registers that remain.
    gl.warp_specialize(
        [
            (_consumers, (inputs, outputs, pipes, config)),
            (_scheduler_and_q_producer, (inputs, schedule, maps, pipes)),
            (_kv_producer, (maps, pipes)),
        ],
        [1, 1],
        [config.producer_registers, config.producer_registers],
    )
