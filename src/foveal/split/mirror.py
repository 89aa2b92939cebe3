"""The segments that kernels will find, worked out on the host for `plan`.

It repeats the arithmetic of partition.py and runs.py.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from triton import cdiv

from foveal._runtime.plans import Segment
from foveal.split import partition, runs
from foveal.split.schedule import Schedule


class Extent(NamedTuple):
    """Of a request."""

    tokens: int
    keys: int
    first_key: int = 0


class _Request(NamedTuple):
    nth: int
    extent: Extent
    length: int
    sweeps: int
    is_folded: bool
    cost: int


class _Turn(NamedTuple):
    lane: int
    kv_head: int
    block: int
    at: int  # where it starts, within the request
    length: int


def _keys_seen(schedule: Schedule, extent: Extent, first: int, last: int) -> range:
    """By the tokens from `first` to `last`."""
    demand, (tokens, keys, low) = schedule.demand, extent
    if demand.left is not None:
        low = max(keys - tokens + first - demand.left, low)
    if demand.right is not None:
        keys = min(keys, keys - tokens + last + 1 + demand.right)
    return range(low, keys)


def _rows(schedule: Schedule, extent: Extent, block: int) -> range:
    return range(extent.tokens * schedule.demand.group)[block * schedule.block :][: schedule.block]


def _block_keys(schedule: Schedule, extent: Extent, block: int) -> range:
    rows, group = _rows(schedule, extent, block), schedule.demand.group
    return _keys_seen(schedule, extent, rows[0] // group, rows[-1] // group)


def _tiles(schedule: Schedule, keys: range) -> int:
    """At least one."""
    return cdiv(keys.stop, schedule.tile) - keys.start // schedule.tile if keys else 1


def _request(schedule: Schedule, nth: int, extent: Extent) -> _Request:
    demand, tokens = schedule.demand, extent.tokens
    each, blocks = min(tokens, schedule.block_tokens), schedule.blocks(tokens)
    head, middle, tail = (
        _tiles(schedule, _keys_seen(schedule, extent, token, token + each - 1)) if tokens else 1
        for token in ((tokens - each) * halves // 2 for halves in range(3))
    )
    tiles, pair = max(head, tail), head + tail
    if demand.left is not None:
        tiles, pair = max(tiles, middle), max(pair, 2 * middle)
    sweeps, folded = (
        max(cdiv(turns * demand.kv_heads, schedule.lanes), 1) for turns in (blocks, cdiv(blocks, 2))
    )
    is_folded = folded * pair < sweeps * tiles
    if schedule.block < partition.TALL.value * demand.bundle:
        is_folded = False
        tiles = _tiles(schedule, _keys_seen(schedule, extent, 0, tokens - 1)) if tokens else 1
    elif demand.invariant:
        is_folded &= 2 * blocks * demand.kv_heads > partition.MAX_CHUNKS.value
    if is_folded:
        tiles, sweeps = pair, folded
    cost = schedule.costs[tokens * demand.group <= partition.SHORT.value] if schedule.costs else 1
    return _Request(nth, extent, tiles * cost, sweeps, is_folded, cost)


def _turns(schedule: Schedule, request: _Request) -> Iterator[_Turn]:
    blocks, length = schedule.blocks(request.extent.tokens), request.length
    turns = cdiv(blocks, 1 + request.is_folded)
    for nth in range(turns * schedule.demand.kv_heads):
        (sweep, lane), (kv_head, block) = divmod(nth, schedule.lanes), divmod(nth, turns)
        fold, late = 0, blocks - 1 - block
        if request.is_folded:
            tiles = _tiles(schedule, _block_keys(schedule, request.extent, late))
            fold = min(tiles * request.cost, length - 1)
            yield _Turn(lane, kv_head, late, sweep * length, fold)
        if not (fold and block == late):
            yield _Turn(lane, kv_head, block, sweep * length + fold, length - fold)


def _share(schedule: Schedule, total: int, are_equal: bool) -> int:
    teams, size = schedule.teams, max(schedule.demand.requests, 1)
    share, whole = cdiv(total, teams), total // size * cdiv(size, teams)
    spare = min(share // runs.SPARE_PART.value, runs.SPARE_TILES.value)
    is_tall = schedule.block >= partition.TALL.value and not schedule.demand.invariant
    return whole if is_tall and are_equal and whole - share <= spare else share


def _chunk(schedule: Schedule, request: _Request) -> int:
    blocks = schedule.blocks(request.extent.tokens) * schedule.demand.kv_heads
    size = max(partition.LEAST_CHUNK_KEYS.value // schedule.tile, 1)
    while (count := cdiv(request.length, size)) > 1 and (
        count * partition.SQUARE.value > size * schedule.tile
        or count * blocks > partition.MAX_CHUNKS.value
    ):
        size *= 2
    return size


def _cut(
    schedule: Schedule, request: _Request, turn: _Turn, begin: int, share: int
) -> Iterator[Segment]:
    """`begin` is the turn's place in the sequence of all sweeps."""
    demand, tile, bundle = schedule.demand, schedule.tile, schedule.demand.bundle
    size = _chunk(schedule, request) if demand.invariant else share
    cuts = range(0 if demand.invariant else -begin % share, turn.length, size)
    rows = _rows(schedule, request.extent, turn.block)
    seen = _block_keys(schedule, request.extent, turn.block)
    for first, stop in itertools.pairwise(sorted({0, *cuts, turn.length})):
        program = (begin + first) // share * schedule.lanes + turn.lane
        low, high = ((seen.start // tile + at // request.cost) * tile for at in (first, stop))
        high = seen.stop if stop == turn.length else min(high, seen.stop)
        keys = range(max(low, seen.start), high) or range(0)
        slot = 2 * program + (first == 0)
        if demand.invariant:
            slot = (turn.block * demand.kv_heads + turn.kv_head) * cdiv(turn.length, size)
            slot += request.nth * schedule.request_slots + first // size
        result = None if stop - first == turn.length else slot
        for kv_head in range(turn.kv_head * bundle, (turn.kv_head + 1) * bundle):
            own = range(rows.start // bundle, rows.stop // bundle)
            yield Segment(program, request.nth, kv_head, own, keys, result)


def segments(schedule: Schedule, batch: Iterable[Extent]) -> list[Segment]:
    """What `runs.next_segment` finds, in its order. Segments without rows are left out."""
    requests = [_request(schedule, nth, extent) for nth, extent in enumerate(batch)]
    tiles = [x.length * x.sweeps for x in requests]
    are_equal = len(set(tiles)) <= 1
    gap = 0 if are_equal or sum(tiles) <= schedule.teams else schedule.gap
    starts = list(itertools.accumulate((count + gap for count in tiles), initial=0))
    share = _share(schedule, starts[-1] - gap, are_equal)
    if schedule.deals:  # each request is placed as if it started its team's run
        share = runs.ENDLESS.value
        starts = [x.nth % schedule.teams * share for x in requests]
    found = [
        segment
        for request, begin in zip(requests, starts, strict=False)
        for turn in _turns(schedule, request)
        for segment in _cut(schedule, request, turn, begin + turn.at, share)
    ]
    return sorted(found, key=lambda segment: segment.block)
