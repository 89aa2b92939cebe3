"""Two warps feed a block: one takes items and fetches their queries, one their keys and values."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from foveal.backends.common.flash import Inputs, Work, tile_start, work_of
from foveal.backends.common.flash_scheduler import Schedule, item_at, item_in, range_at, taken
from foveal.backends.common.ptx import pdl_wait
from foveal.backends.common.scores import QTile
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.pingpong import WARPGROUPS, Tiles
from foveal.backends.hopper.pipeline import Channel, make_channel, receive, send, tma_load

_NOTICE = gl.constexpr(2)  # tiles from a block's end at which the next item is taken
_SORTED = gl.constexpr(128)


class Maps(NamedTuple):
    """A TensorMap of [start, head, token, column] for each plane."""

    q: Any
    k: Any
    v: Any  # one plane
    shares_last: Any  # constexpr: the last plane of the keys has one head


class Sizes(NamedTuple):
    """Constexprs."""

    q_stages: Any
    k_stages: Any
    v_stages: Any
    holds_query: Any  # in registers
    is_short: Any  # the loop for blocks that see few keys
    registers: Any  # of a thread that attends
    feed_registers: Any


class Feed(NamedTuple):
    wanted: Any  # a signal that the next item should be taken
    work: Channel  # a block without tokens ends the kernel
    q: Tiles  # a stage has a box for each group
    k: Tiles
    v: Tiles


@gluon.jit
def _make_tiles(maps: gl.tuple, STAGES: gl.constexpr, PARTS: gl.constexpr) -> Tiles:
    planes: gl.tuple = ()
    for nth in gl.static_range(len(maps)):
        planes = planes + (
            gl.allocate_shared_memory(
                maps[nth].dtype,
                [STAGES * PARTS, 1, 1, maps[nth].block_shape[2], maps[nth].block_shape[3]],
                maps[nth].layout,
            ),
        )
    return Tiles(pipeline.make_pipeline(STAGES, 1, WARPGROUPS), planes)


@gluon.jit
def make_feed(maps: Maps, sizes: Sizes) -> Feed:
    return Feed(
        pipeline.make_mbarriers(1, 1),
        make_channel(16, WARPGROUPS + 1),
        _make_tiles(maps.q, sizes.q_stages, WARPGROUPS),
        _make_tiles(maps.k, sizes.k_stages, 1),
        _make_tiles(maps.v, sizes.v_stages, 1),
    )


@gluon.jit
def _send_work(feed: Feed, step: gl.tensor, x: Work, is_live: gl.tensor) -> None:
    tokens = gl.where(is_live, x.q_tile.tokens, 0)
    q_tile = x.q_tile.request, x.q_tile.token, tokens, x.q_tile.kv_head, x.q_tile.row
    # A block that sees no key gets a tile from before the first, so that no reader needs a branch.
    first = gl.where(x.stop > x.first, x.first, gl.cdiv(x.keys, feed.v.slices[0].shape[3]))
    stop = gl.where(x.stop > x.first, x.stop, first + 1)
    span = x.keys, x.is_request.to(gl.int32), x.key_start, x.kv_head, first, stop
    send(feed.work, step, q_tile + span)


@gluon.jit
def receive_work(feed: Feed, step: gl.tensor) -> Work:
    x = receive(feed.work, step, 11)
    q_tile = QTile(x[0], x[1], x[2], x[3], x[4])
    return Work(q_tile, x[5], gl.to_tensor(0), x[6] != 0, x[7], x[8], x[9], x[10])


@gluon.constexpr_function
def _bytes_of(kinds: Any) -> int:
    return sum(kind.block_type.nbytes for kind in kinds.types)


@gluon.jit
def _fetch(
    tiles: Tiles, maps: gl.tuple, step: gl.tensor, at: gl.tuple, SHARES_LAST: gl.constexpr = False
) -> None:
    """Fill a stage from `at`: the start, the head and the first token."""
    PARTS: gl.constexpr = tiles.slices[0].shape[0] // tiles.pipe.full.shape[0]
    stage = pipeline.producer_acquire(tiles.pipe, step)
    full = tiles.pipe.full.index(stage)
    mbarrier.expect(full, PARTS * _bytes_of(maps.type))
    for part in gl.static_range(PARTS):
        for nth in gl.static_range(len(maps)):
            head = 0 if SHARES_LAST and nth == len(maps) - 1 else at[1]
            token = at[2] + part * maps[nth].block_shape[2]
            box = tiles.slices[nth].index(stage * PARTS + part)
            tma_load(maps[nth], [at[0], head, token, 0], full, box)


class _Cursor(NamedTuple):
    """A place among a ragged batch's ranges of rows, which are put in order _SORTED at a time."""

    first: gl.tensor  # of those
    keys: gl.tensor  # of each, or -1 once it has been passed
    items: gl.tensor
    nth: gl.tensor  # the current range, whose items are range(start, stop)
    start: gl.tensor
    stop: gl.tensor


@gluon.jit
def _seek(schedule: Schedule, cursor: _Cursor, index: gl.tensor) -> _Cursor:
    """Move on to the range that has this item, if any does. A list would be ready 8 us later."""
    first, keys, items, nth, start, stop = cursor
    lane = gl.arange(0, _SORTED, keys.type.layout)
    most = gl.max(keys, 0)
    while (index >= stop) & ((most >= 0) | (first + _SORTED < schedule.requests + 2)):
        if most < 0:
            first += _SORTED
            found = range_at(schedule, first + lane)
            items = gl.cdiv(found[2], schedule.block_m) * schedule.heads
            after = stop + gl.sum(items, 0)
            keys = gl.where((items > 0) & (index < after), found[4], -1)
            stop = gl.where(index < after, stop, after)
        else:
            at = gl.min(gl.where(keys == most, lane, _SORTED), 0)
            nth, start, stop = first + at, stop, stop + gl.sum(gl.where(lane == at, items, 0), 0)
            keys = gl.where(lane == at, -1, keys)
        most = gl.max(keys, 0)
    return _Cursor(first, keys, items, nth, start, stop)


@gluon.jit
def take_items(inputs: Inputs, schedule: Schedule, maps: Maps, feed: Feed) -> None:
    """No other warp touches global memory before it has received an item from this one."""
    TILE: gl.constexpr = feed.v.slices[0].shape[3]
    none = gl.full([_SORTED], -1, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    index, step, is_live = gl.program_id(0), gl.to_tensor(0), True
    first = (schedule.requests + 1) % _SORTED + 1 - 2 * _SORTED  # the last lot is a full one
    cursor = _Cursor(first, none, none, step, step, step)
    pdl_wait()
    while is_live:
        if schedule.row_indptr is None:
            item = item_at(schedule, index)
        else:
            cursor = _seek(schedule, cursor, index)
            found = range_at(schedule, cursor.nth)
            item = item_in(schedule, found, index - cursor.start, index < cursor.stop)
        work, is_live = work_of(inputs, item, TILE), item.is_live
        _send_work(feed, step, work, is_live)
        if is_live:
            _fetch(feed.q, maps.q, step, (work.q_tile.token, work.q_tile.kv_head, work.q_tile.row))
            pipeline.wait(feed.wanted, step)
            index = gl.num_programs(0) + gl.atomic_add(taken(schedule), 1, sem="relaxed")
        step += 1


@gluon.jit
def fetch_tiles(maps: Maps, feed: Feed) -> None:
    TILE: gl.constexpr = feed.v.slices[0].shape[3]
    items, step = 0, 0
    work = receive_work(feed, items)
    while work.q_tile.tokens > 0:
        for tile in range(work.first, work.stop):
            at = work.key_start, work.kv_head, tile_start(work, tile, TILE)
            _fetch(feed.k, maps.k, step, at, maps.shares_last)
            _fetch(feed.v, maps.v, step, at)
            if tile == gl.maximum(work.stop - _NOTICE, work.first):
                pipeline.arrive(feed.wanted, 0)
            step += 1
        items += 1
        work = receive_work(feed, items)
