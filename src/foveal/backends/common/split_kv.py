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


class Workload(NamedTuple):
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
    packed_heads: int = 1  # KV heads that count as one, in `group` and `kv_heads`

    def with_packed_heads(self, heads: int) -> "Workload":
        return self._replace(
            group=self.group * heads, kv_heads=self.kv_heads // heads, packed_heads=heads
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
    workload: Workload
    block_m: int  # rows
    block_n: int  # keys
    ctas: int
    # more would save little traffic, and leave more programs without a team
    max_ctas_per_group: int = 8
    costs: tuple[int, int] | None = None  # as in Partition
    specialized: bool = True  # counts of 1 and the window select a binary, to save instructions
    round_robin: bool | None = None  # as in Partition
    request_overhead: int = 0  # as in Partition

    def q_tiles(self, tokens: int) -> int:
        """Of each KV head."""
        return cdiv(tokens * self.workload.group, self.block_m)

    @property
    def q_tile_tokens(self) -> int:
        return cdiv(self.block_m, self.workload.group)

    @property
    def ctas_per_group(self) -> int:
        """As many as a typical request has blocks, or an equal part of them."""
        workload, most = self.workload, max(min(self.max_ctas_per_group, self.ctas // 2), 1)
        # Decodes among chunks must not leave lanes idle.
        tokens = where(workload.most_tokens > workload.mean_tokens, 1, workload.mean_tokens)
        return _group_size(self.q_tiles(tokens), workload.kv_heads, most)

    @property
    def cta_groups(self) -> int:
        return self.ctas // self.ctas_per_group

    def is_filled_by_requests(self, are_alike: bool) -> bool:
        """Whether dealing whole requests keeps the device about as busy as splitting them."""
        rounds = cdiv(self.workload.requests, self.cta_groups)
        idle = rounds * self.cta_groups - self.workload.requests
        is_even = are_alike or rounds >= _LEAST_ROUNDS
        return bool((idle * _IDLE_PART <= rounds * self.cta_groups) & is_even)

    @property
    def request_slots(self) -> int:
        """No request that fits the shapes has more chunks, in the batch-invariant mode."""
        workload = self.workload
        blocks = self.q_tiles(workload.tokens if workload.is_ragged else workload.mean_tokens)
        chunks = _most_chunks(workload.most_keys)
        slots = minimum(blocks * workload.kv_heads * chunks, scheduler.MAX_CHUNKS.value)
        return where(chunks > 1, slots, 0)

    @property
    def slots(self) -> int:
        if self.workload.invariant:
            return self.workload.requests * self.request_slots
        return 0 if self.round_robin else 2 * self.ctas

    def __str__(self) -> str:
        groups = f" in groups of {self.ctas_per_group}" if self.ctas_per_group > 1 else ""
        packed_heads = self.workload.packed_heads
        heads = f" x {packed_heads} KV heads" if packed_heads > 1 else ""
        tiles = f"{self.block_m // packed_heads} rows x {self.block_n} keys{heads}"
        return f"{self.ctas} CTAs{groups}, tiles of {tiles}"

    def for_kernel(
        self, requests: Requests, tree: Tree | None, first_keys: View | None = None
    ) -> Partition:
        workload = self.workload
        has_one_q_tile = (
            self.specialized and not workload.is_ragged and bool(workload.kv_heads == 1)
        )
        has_one_q_tile = has_one_q_tile and bool(self.q_tiles(workload.mean_tokens) == 1)
        single = has_one_q_tile and bool(workload.mean_tokens == 1)
        kv_heads, ctas_per_group = (
            Divisor(tl.constexpr(1)) if self.specialized and n == 1 else divisor(n)
            for n in (workload.kv_heads, self.ctas_per_group)
        )
        cta_groups = divisor(self.cta_groups)
        if ctas_per_group.factor is None:
            cta_groups = Divisor(tl.constexpr(self.ctas))
        right: Any = workload.right
        if self.specialized:
            right = None if single or right is None else tl.constexpr(right)
        queries = Queries(
            tl.constexpr(self.block_m),
            tl.constexpr(single),
            tl.constexpr(1) if single else None if workload.is_ragged else workload.mean_tokens,
            divisor(workload.group),
            kv_heads,
            tl.constexpr(workload.packed_heads),
            self.q_tile_tokens,
            workload.left,
            right,
            first_keys,
            tree,
        )
        constants = tl.constexpr(self.block_n), tl.constexpr(self.ctas)
        slots = self.request_slots if workload.invariant else None
        costs = self.costs and tuple(map(tl.constexpr, self.costs))
        round_robin = None if self.round_robin is None else int(self.round_robin)
        rest = (
            ctas_per_group,
            cta_groups,
            slots,
            costs,
            tl.constexpr(has_one_q_tile),
            self.request_overhead,
            round_robin,
        )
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


class _WorkTile(NamedTuple):
    cta_rank: int
    kv_head: int
    block: int
    at: int  # where it starts, within the request
    length: int


def _keys_seen(schedule: Schedule, extent: Extent, first: int, last: int) -> range:
    """By the tokens from `first` to `last`."""
    workload, (tokens, keys, low) = schedule.workload, extent
    if workload.left is not None:
        low = max(keys - tokens + first - workload.left, low)
    if workload.right is not None:
        keys = min(keys, keys - tokens + last + 1 + workload.right)
    return range(low, keys)


def _rows(schedule: Schedule, extent: Extent, block: int) -> range:
    return range(extent.tokens * schedule.workload.group)[block * schedule.block_m :][
        : schedule.block_m
    ]


def _block_keys(schedule: Schedule, extent: Extent, block: int) -> range:
    rows, group = _rows(schedule, extent, block), schedule.workload.group
    return _keys_seen(schedule, extent, rows[0] // group, rows[-1] // group)


def _tiles(schedule: Schedule, keys: range) -> int:
    """At least one."""
    return cdiv(keys.stop, schedule.block_n) - keys.start // schedule.block_n if keys else 1


def _request(schedule: Schedule, nth: int, extent: Extent) -> _Request:
    workload, tokens = schedule.workload, extent.tokens
    each, blocks = min(tokens, schedule.q_tile_tokens), schedule.q_tiles(tokens)
    head, middle, tail = (
        _tiles(schedule, _keys_seen(schedule, extent, token, token + each - 1)) if tokens else 1
        for token in ((tokens - each) * halves // 2 for halves in range(3))
    )
    tiles, pair = max(head, tail), head + tail
    if workload.left is not None:
        tiles, pair = max(tiles, middle), max(pair, 2 * middle)
    sweeps, folded = (
        max(cdiv(per_head * workload.kv_heads, schedule.ctas_per_group), 1)
        for per_head in (blocks, cdiv(blocks, 2))
    )
    is_folded = folded * pair < sweeps * tiles
    if schedule.block_m < scheduler.PREFILL_ROWS.value * workload.packed_heads:
        is_folded = False
        tiles = _tiles(schedule, _keys_seen(schedule, extent, 0, tokens - 1)) if tokens else 1
    elif workload.invariant:
        is_folded &= 2 * blocks * workload.kv_heads > scheduler.MAX_CHUNKS.value
    if is_folded:
        tiles, sweeps = pair, folded
    cost = (
        schedule.costs[tokens * workload.group <= scheduler.DECODE_ROWS.value]
        if schedule.costs
        else 1
    )
    return _Request(nth, extent, tiles * cost, sweeps, is_folded, cost)


def _work_tiles(schedule: Schedule, request: _Request) -> Iterator[_WorkTile]:
    blocks, length = schedule.q_tiles(request.extent.tokens), request.length
    per_head = cdiv(blocks, 1 + request.is_folded)
    for nth in range(per_head * schedule.workload.kv_heads):
        (sweep, cta_rank), (kv_head, block) = (
            divmod(nth, schedule.ctas_per_group),
            divmod(nth, per_head),
        )
        fold, late = 0, blocks - 1 - block
        if request.is_folded:
            tiles = _tiles(schedule, _block_keys(schedule, request.extent, late))
            fold = min(tiles * request.cost, length - 1)
            yield _WorkTile(cta_rank, kv_head, late, sweep * length, fold)
        if not (fold and block == late):
            yield _WorkTile(cta_rank, kv_head, block, sweep * length + fold, length - fold)


def _share(schedule: Schedule, total: int, are_equal: bool) -> int:
    groups, size = schedule.cta_groups, max(schedule.workload.requests, 1)
    share, whole = cdiv(total, groups), total // size * cdiv(size, groups)
    spare = min(share // scheduler.SPARE_PART.value, scheduler.SPARE_TILES.value)
    is_tall = schedule.block_m >= scheduler.PREFILL_ROWS.value and not schedule.workload.invariant
    return whole if is_tall and are_equal and whole - share <= spare else share


def _chunk(schedule: Schedule, request: _Request) -> int:
    blocks = schedule.q_tiles(request.extent.tokens) * schedule.workload.kv_heads
    size = max(scheduler.LEAST_CHUNK_KEYS.value // schedule.block_n, 1)
    while (count := cdiv(request.length, size)) > 1 and (
        count * scheduler.SQUARE.value > size * schedule.block_n
        or count * blocks > scheduler.MAX_CHUNKS.value
    ):
        size *= 2
    return size


def _cut(
    schedule: Schedule, request: _Request, work: _WorkTile, begin: int, share: int
) -> Iterator[Segment]:
    """`begin` is the turn's place in the sequence of all sweeps."""
    workload, tile, packed = schedule.workload, schedule.block_n, schedule.workload.packed_heads
    size = _chunk(schedule, request) if workload.invariant else share
    cuts = range(0 if workload.invariant else -begin % share, work.length, size)
    rows = _rows(schedule, request.extent, work.block)
    seen = _block_keys(schedule, request.extent, work.block)
    for first, stop in itertools.pairwise(sorted({0, *cuts, work.length})):
        cta = (begin + first) // share * schedule.ctas_per_group + work.cta_rank
        low, high = ((seen.start // tile + at // request.cost) * tile for at in (first, stop))
        high = seen.stop if stop == work.length else min(high, seen.stop)
        keys = range(max(low, seen.start), high) or range(0)
        slot = 2 * cta + (first == 0)
        if workload.invariant:
            slot = (work.block * workload.kv_heads + work.kv_head) * cdiv(work.length, size)
            slot += request.nth * schedule.request_slots + first // size
        result = None if stop - first == work.length else slot
        for kv_head in range(work.kv_head * packed, (work.kv_head + 1) * packed):
            own = range(rows.start // packed, rows.stop // packed)
            yield Segment(cta, request.nth, kv_head, own, keys, result)


def segments(schedule: Schedule, batch: Iterable[Extent]) -> list[Segment]:
    """What `runs.next_segment` finds, in its order. Segments without rows are left out."""
    requests = [_request(schedule, nth, extent) for nth, extent in enumerate(batch)]
    tiles = [x.length * x.sweeps for x in requests]
    are_equal = len(set(tiles)) <= 1
    overhead = 0 if are_equal or sum(tiles) <= schedule.cta_groups else schedule.request_overhead
    starts = list(itertools.accumulate((count + overhead for count in tiles), initial=0))
    share = _share(schedule, starts[-1] - overhead, are_equal)
    if schedule.round_robin:  # each request is placed as if it started its team's run
        share = scheduler.ENDLESS.value
        starts = [x.nth % schedule.cta_groups * share for x in requests]
    found = [
        segment
        for request, begin in zip(requests, starts, strict=False)
        for work in _work_tiles(schedule, request)
        for segment in _cut(schedule, request, work, begin + work.at, share)
    ]
    return sorted(found, key=lambda segment: segment.cta)


# The Program of an op that splits its keys.


def split_program(
    schedule: Schedule,
    launches: tuple[Launch, Launch],
    more: str,
    extents: Callable[[Any], Iterable[Extent]],
    acc_scratch: int = 0,
) -> Program:
    """`launches` are attention, whose third argument is its Results, and the merge.

    `more` adds to the description of the tiles, and `extents` reads a call's requests on the host.
    """
    if not schedule.workload.tokens:
        return Program(())
    # the merge is still compiled, so that no later batch has to wait for that
    if schedule.round_robin:
        launches = launches[0], launches[1]._replace(ctas=0)
    scratch = scratch_bytes(launches[0].arguments[2], acc_scratch)
    return Program(
        launches,
        scratch,
        lambda: f"{schedule}, {more}",
        lambda call: segments(schedule, extents(call)),
    )
