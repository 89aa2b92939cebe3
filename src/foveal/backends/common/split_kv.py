"""The host's side of the partition: its sizes, and its form for kernels."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common import scheduler
from foveal.backends.common.merge import scratch_bytes
from foveal.backends.common.paged_kv import Requests
from foveal.backends.common.scheduler import Partition
from foveal.backends.common.scores import Queries, Tree
from foveal.ops.batch import MAX_KEYS, MAX_SLOTS, Indices
from foveal.runtime.arguments import Divisor, Pointer, View, divisor, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH
from foveal.runtime.plans import Segment
from foveal.runtime.sizes import cdiv, maximum, minimum, untraced, where

_IDLE_PART = 32  # of the device's time, which dealing whole requests may leave unused
_LEAST_ROUNDS = 16  # of dealing, over which unequal requests even out


class Demand(NamedTuple):
    """What the shapes of a call say about its work."""

    requests: int
    tokens: int
    is_ragged: bool  # the requests may differ in their tokens
    group: int
    kv_heads: int
    most_keys: int  # of one request
    invariant: bool
    left: int | None = None  # as in Queries
    right: int | None = None
    most_tokens: int = 0  # a guess at those of the largest request
    bundle: int = 1  # KV heads that count as one, in `group` and `kv_heads`

    def bundled(self, heads: int) -> "Demand":
        return self._replace(
            group=self.group * heads, kv_heads=self.kv_heads // heads, bundle=heads
        )

    @property
    def mean_tokens(self) -> int:
        return maximum(cdiv(self.tokens, maximum(self.requests, 1)), 1)

    @property
    def rows(self) -> int:
        """The rows to choose a kernel for. No batch may have a say in a batch-invariant choice."""
        return self.group * (1 if self.invariant else self.mean_tokens)


@untraced
@functools.lru_cache(256)
def _group_size(q_tiles: int, kv_heads: int, most: int) -> int:
    """The CTAs of a group, for requests with so many Q tiles for each KV head."""
    if q_tiles == 1:  # no keys are shared, so fewer CTAs are better than idle ones
        return max(n for n in range(1, most + 1) if kv_heads % n == 0)
    return cdiv(q_tiles * kv_heads, cdiv(q_tiles * kv_heads, most))


def _most_chunks(keys: int) -> int:
    """Of one Q tile in the batch-invariant mode, for any request of up to so many keys."""
    found = 0
    for bits in range(scheduler.MAX_CHUNKS.value.bit_length()):
        size = scheduler.LEAST_CHUNK_KEYS.value << bits
        found = maximum(found, minimum(cdiv(keys, size), size // scheduler.SQUARE.value))
    return found


def requests_of(batch: Indices, cache: torch.Tensor, tokens: int, added: int = 0) -> Requests:
    """A batch as kernels take it. Each request has `added` keys beyond its `kv_lens`."""
    pages, page_size = cache.shape[:2]
    entries = 0 if batch.table is None else minimum(batch.table.shape[-1], MAX_SLOTS)
    # Where a request's one page holds all its keys, no size of that page needs a binary.
    size = tl.constexpr(MAX_KEYS if batch.is_unpaged else page_size)
    limits = minimum(pages, MAX_SLOTS), batch.most_keys(pages, page_size) - added, tokens
    flags = Pointer(SCRATCH, torch.uint8, aligned=True)
    fields = *map(strided, batch), batch.size, entries, size, *limits, flags, added or None
    return Requests(*fields)


class Schedule(NamedTuple):
    demand: Demand
    block: int  # rows
    tile: int  # keys
    programs: int
    most_lanes: int = 8  # more would save little traffic, and leave more programs without a team
    costs: tuple[int, int] | None = None  # as in Partition
    specialized: bool = True  # counts of 1 and the window select a binary, to save instructions
    deals: bool | None = None  # as in Partition
    gap: int = 0  # as in Partition

    def blocks(self, tokens: int) -> int:
        """Of each KV head."""
        return cdiv(tokens * self.demand.group, self.block)

    @property
    def block_tokens(self) -> int:
        return cdiv(self.block, self.demand.group)

    @property
    def lanes(self) -> int:
        """As many as a typical request has blocks, or an equal part of them."""
        demand, most = self.demand, max(min(self.most_lanes, self.programs // 2), 1)
        # Decodes among chunks must not leave lanes idle.
        tokens = where(demand.most_tokens > demand.mean_tokens, 1, demand.mean_tokens)
        return _group_size(self.blocks(tokens), demand.kv_heads, most)

    @property
    def teams(self) -> int:
        return self.programs // self.lanes

    def is_filled_by_requests(self, are_alike: bool) -> bool:
        """Whether dealing whole requests keeps the device about as busy as splitting them."""
        rounds = cdiv(self.demand.requests, self.teams)
        idle = rounds * self.teams - self.demand.requests
        is_even = are_alike or rounds >= _LEAST_ROUNDS
        return bool((idle * _IDLE_PART <= rounds * self.teams) & is_even)

    @property
    def request_slots(self) -> int:
        """No request that fits the shapes has more chunks, in the batch-invariant mode."""
        demand = self.demand
        blocks = self.blocks(demand.tokens if demand.is_ragged else demand.mean_tokens)
        chunks = _most_chunks(demand.most_keys)
        slots = minimum(blocks * demand.kv_heads * chunks, scheduler.MAX_CHUNKS.value)
        return where(chunks > 1, slots, 0)

    @property
    def slots(self) -> int:
        if self.demand.invariant:
            return self.demand.requests * self.request_slots
        return 0 if self.deals else 2 * self.programs

    def __str__(self) -> str:
        teams = f" in teams of {self.lanes}" if self.lanes > 1 else ""
        bundle = self.demand.bundle
        tiles = f"{self.block // bundle} rows x {self.tile} keys" + f" x {bundle} KV heads" * (
            bundle > 1
        )
        return f"{self.programs} programs{teams}, tiles of {tiles}"

    def for_kernel(
        self, requests: Requests, tree: Tree | None, first_keys: View | None = None
    ) -> Partition:
        demand = self.demand
        has_one_block = self.specialized and not demand.is_ragged and bool(demand.kv_heads == 1)
        has_one_block = has_one_block and bool(self.blocks(demand.mean_tokens) == 1)
        single = has_one_block and bool(demand.mean_tokens == 1)
        kv_heads, lanes = (
            Divisor(tl.constexpr(1)) if self.specialized and n == 1 else divisor(n)
            for n in (demand.kv_heads, self.lanes)
        )
        teams = divisor(self.teams)
        if lanes.factor is None:
            teams = Divisor(tl.constexpr(self.programs))
        right: Any = demand.right
        if self.specialized:
            right = None if single or right is None else tl.constexpr(right)
        queries = Queries(
            tl.constexpr(self.block),
            tl.constexpr(single),
            tl.constexpr(1) if single else None if demand.is_ragged else demand.mean_tokens,
            divisor(demand.group),
            kv_heads,
            tl.constexpr(demand.bundle),
            self.block_tokens,
            demand.left,
            right,
            first_keys,
            tree,
        )
        constants = tl.constexpr(self.tile), tl.constexpr(self.programs)
        slots = self.request_slots if demand.invariant else None
        costs = self.costs and tuple(map(tl.constexpr, self.costs))
        deals = None if self.deals is None else int(self.deals)
        rest = lanes, teams, slots, costs, tl.constexpr(has_one_block), self.gap, deals
        return Partition(requests, queries, *constants, *rest)


# The segments that kernels will find, worked out on the host for `plan`.
#
# It repeats the arithmetic of partition.py and runs.py.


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
    if schedule.block < scheduler.TALL.value * demand.bundle:
        is_folded = False
        tiles = _tiles(schedule, _keys_seen(schedule, extent, 0, tokens - 1)) if tokens else 1
    elif demand.invariant:
        is_folded &= 2 * blocks * demand.kv_heads > scheduler.MAX_CHUNKS.value
    if is_folded:
        tiles, sweeps = pair, folded
    cost = schedule.costs[tokens * demand.group <= scheduler.SHORT.value] if schedule.costs else 1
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
    spare = min(share // scheduler.SPARE_PART.value, scheduler.SPARE_TILES.value)
    is_tall = schedule.block >= scheduler.TALL.value and not schedule.demand.invariant
    return whole if is_tall and are_equal and whole - share <= spare else share


def _chunk(schedule: Schedule, request: _Request) -> int:
    blocks = schedule.blocks(request.extent.tokens) * schedule.demand.kv_heads
    size = max(scheduler.LEAST_CHUNK_KEYS.value // schedule.tile, 1)
    while (count := cdiv(request.length, size)) > 1 and (
        count * scheduler.SQUARE.value > size * schedule.tile
        or count * blocks > scheduler.MAX_CHUNKS.value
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
        share = scheduler.ENDLESS.value
        starts = [x.nth % schedule.teams * share for x in requests]
    found = [
        segment
        for request, begin in zip(requests, starts, strict=False)
        for turn in _turns(schedule, request)
        for segment in _cut(schedule, request, turn, begin + turn.at, share)
    ]
    return sorted(found, key=lambda segment: segment.cta)


# The Program of an op that splits its keys.


def split_program(
    schedule: Schedule,
    launches: tuple[Launch, Launch],
    more: str,
    extents: Callable[[Any], Iterable[Extent]],
    banks: int = 0,
) -> Program:
    """`launches` are attention, whose third argument is its Results, and the merge.

    `more` adds to the description of the tiles, and `extents` reads a call's requests on the host.
    """
    if not schedule.demand.tokens:
        return Program(())
    if schedule.deals:  # the merge is still compiled, so that no later batch has to wait for that
        launches = launches[0], launches[1]._replace(programs=0)
    scratch = scratch_bytes(launches[0].arguments[2], banks)
    return Program(
        launches,
        scratch,
        lambda: f"{schedule}, {more}",
        lambda call: segments(schedule, extents(call)),
    )
