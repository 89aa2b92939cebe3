"""The host's side of split-KV: the schedule, its mirror for `plan`, and the Program.

A family describes a call's shapes as a Workload, and adds its tile config and grid to make a
Schedule. That gives the size of scratch and the kernels' Partition. It reads no tensor, and also
runs on symbolic sizes. scheduler.py defines the terms, and divides the work on the device.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common import scheduler
from foveal.backends.common.merge import WORK_WORDS
from foveal.backends.common.paged_kv import Requests
from foveal.backends.common.results import scratch_bytes
from foveal.backends.common.scheduler import Partition, SmallWork
from foveal.backends.common.scores import Queries, Tree
from foveal.ops.batch import MAX_KEYS, MAX_SLOTS, Indices
from foveal.runtime.arguments import Divisor, View, divisor, indices, scratch_pointer
from foveal.runtime.launch import Launch, Program
from foveal.runtime.plans import Segment
from foveal.runtime.sizes import cdiv, maximum, minimum, untraced, where

# Round-robin is used if its last wave wastes at most 1 / _IDLE_PART of the SMs' time. Requests that
# may differ in length also need _LEAST_WAVES waves, over which they average out.
_IDLE_PART, _LEAST_WAVES = 32, 16
_MOST_SPANNED_HEADS = 32


class Workload(NamedTuple):
    """What the shapes of a call say about its work."""

    requests: int
    tokens: int  # of all requests together
    is_ragged: bool  # the requests may differ in their number of tokens
    group: int  # the query heads of each KV head
    kv_heads: int
    most_keys: int  # no request can have more
    invariant: bool  # the batch-invariant mode
    left: int | None = None  # the sliding window, as in Queries
    right: int | None = None
    most_tokens: int = 0  # a guess at the tokens of the largest request
    packed_heads: int = 1  # the KV heads that count as one in `group` and `kv_heads`
    prefixes: Any = None  # as in Queries
    pass_over: str | None = None  # likewise

    def of_groups(self, groups: Any) -> "Workload":
        """Return the first pass over shared prefixes, which has no mask."""
        requests, most_keys = self.requests, self.most_keys
        found = Workload(requests, requests, True, self.group, self.kv_heads, most_keys, False)
        return found._replace(prefixes=groups, pass_over="groups")

    def with_packed_heads(self, heads: int) -> "Workload":
        return self._replace(
            group=self.group * heads, kv_heads=self.kv_heads // heads, packed_heads=heads
        )

    @property
    def heads(self) -> int:
        return self.group * self.kv_heads

    @property
    def homes(self) -> dict[str, Any]:
        """The fields that Results has over shared prefixes."""
        x = self.prefixes
        return {} if x is None else {"homes": x.homes, "offset": x.offset}

    @property
    def mean_tokens(self) -> int:
        return maximum(cdiv(self.tokens, maximum(self.requests, 1)), 1)

    @property
    def rows(self) -> int:
        """The rows to choose `block_m` for. A batch-invariant choice must ignore the batch."""
        if self.pass_over == "groups":
            return scheduler.PREFILL_ROWS.value
        return self.group * (1 if self.invariant else self.mean_tokens)


@untraced
@functools.lru_cache(256)
def _ctas_per_group(q_tiles: int, kv_heads: int, most: int) -> int:
    """Return the size of a CTA group, for requests with this many Q tiles for each KV head."""
    if q_tiles == 1:  # the CTAs share no keys, so a smaller group is better than idle CTAs
        return max(n for n in range(1, most + 1) if kv_heads % n == 0)
    sweeps = cdiv(q_tiles * kv_heads, most)
    return cdiv(q_tiles * kv_heads, sweeps)


@untraced
@functools.lru_cache(256)
def _spanned_heads(kv_heads: int, ctas: int) -> int:
    """Return the most KV heads that a CTA group can span, while few CTAs are left in no group."""
    sizes = range(1, min(_MOST_SPANNED_HEADS, ctas) + 1)
    return max(n for n in sizes if kv_heads % n == 0 and ctas % n * _IDLE_PART <= ctas)


def _most_chunks(keys: int) -> int:
    """Return the most batch-invariant chunks of a Q tile, in any request of up to `keys` keys."""
    found = 0
    for bits in range(scheduler.MAX_CHUNKS.value.bit_length()):
        size = scheduler.LEAST_CHUNK_KEYS.value << bits
        found = maximum(found, minimum(cdiv(keys, size), size // scheduler.SQUARE.value))
    return found


def requests_of(batch: Indices, cache: Sequence[int], tokens: int, added: int = 0) -> Requests:
    """Return a batch as kernels take it, for a cache of this shape.

    Each request has `added` keys beyond its `kv_lens`.
    """
    pages, page_size = cache[:2]
    entries = 0 if batch.table is None else minimum(batch.table.shape[-1], MAX_SLOTS)
    # The page size selects a binary. In an unpaged batch, a request's one page holds all its keys,
    # so the largest size serves for any.
    page_keys = tl.constexpr(MAX_KEYS if batch.is_unpaged else page_size)
    limits = minimum(pages, MAX_SLOTS), batch.most_keys(pages, page_size) - added, tokens
    flags = scratch_pointer(torch.uint8)
    fields = *map(indices, batch), batch.size, entries, page_keys, *limits, flags, added or None
    return Requests(*fields)


class Schedule(NamedTuple):
    """A Workload with its tile sizes and its grid."""

    workload: Workload
    block_m: int  # the rows of a Q tile, over all packed heads
    block_n: int  # the keys of a KV tile
    ctas: int
    # Larger groups would save little traffic, and leave more CTAs in no group.
    max_ctas_per_group: int = 8
    costs: tuple[int, int] | None = None  # as in Partition
    specialized: bool = True  # counts of 1 and `right` become constexprs, which saves instructions
    round_robin: bool | None = None  # as in Partition
    request_overhead: int = 0  # as in Partition
    small_work: SmallWork | None = None  # as in Partition
    # Where requests have one Q tile on average, a group may pass its limit to span the KV heads.
    spans_heads: bool = False

    @property
    def is_single(self) -> bool:
        """Whether every Q tile is one token, with all its heads."""
        x = self.workload
        if not self.specialized or x.left is not None:
            return False
        if x.is_ragged and (x.invariant or x.right is None):
            return False
        return bool((x.kv_heads == 1) & (x.mean_tokens == 1) & (x.group <= self.block_m))

    @property
    def q_tile_rows(self) -> int:
        return self.workload.group if self.is_single else self.block_m

    def q_tiles(self, tokens: int) -> int:
        """Return the Q tiles for each KV head of a request with this many tokens."""
        return cdiv(tokens * self.workload.group, self.q_tile_rows)

    @property
    def q_tile_tokens(self) -> int:
        return cdiv(self.q_tile_rows, self.workload.group)

    @property
    def ctas_per_group(self) -> int:
        """A group has a CTA for each Q tile of a typical request, or for an equal part of them."""
        workload, most = self.workload, max(min(self.max_ctas_per_group, self.ctas // 2), 1)
        # In a mixed batch, groups are sized for the decodes, which would otherwise leave CTAs idle.
        tokens = where(workload.most_tokens > workload.mean_tokens, 1, workload.mean_tokens)
        size = _ctas_per_group(self.q_tiles(tokens), workload.kv_heads, most)
        if not self.spans_heads:
            return size
        spanning = maximum(_spanned_heads(workload.kv_heads, self.ctas), size)
        return where(self.q_tiles(workload.mean_tokens) == 1, spanning, size)

    @property
    def cta_groups(self) -> int:
        return self.ctas // self.ctas_per_group

    def is_filled_by_requests(self, are_alike: bool) -> bool:
        """Return whether round-robin keeps the GPU about as busy as split-KV would.

        `are_alike` says that all requests are known to have the same length.
        """
        waves = cdiv(self.workload.requests, self.cta_groups)
        idle = waves * self.cta_groups - self.workload.requests
        is_even = are_alike or waves >= _LEAST_WAVES
        return bool((idle * _IDLE_PART <= waves * self.cta_groups) & is_even)

    @property
    def request_slots(self) -> int:
        """The scratch slots of a request in the batch-invariant mode: the most that it may need."""
        workload = self.workload
        q_tiles = self.q_tiles(workload.tokens if workload.is_ragged else workload.mean_tokens)
        chunks = _most_chunks(workload.most_keys)
        slots = minimum(q_tiles * workload.kv_heads * chunks, scheduler.MAX_CHUNKS.value)
        return where(chunks > 1, slots, 0)

    @property
    def slots(self) -> int:
        """The partial results that scratch must have room for."""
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
        self, requests: Requests, tree: Tree | None, first_keys: View | None = None, **ahead: Any
    ) -> Partition:
        """Return the scheduler's arguments, for the attention kernel and for the merge.

        `ahead` may have the `spans` and the `causal` of Queries.
        """
        workload = self.workload
        if workload.pass_over == "groups":  # it has no mask
            tree, ahead = None, {}
        has_one_q_tile = bool(
            self.specialized
            and not workload.is_ragged
            and workload.kv_heads == 1
            and self.q_tiles(workload.mean_tokens) == 1
        )
        single = self.is_single
        kv_heads, ctas_per_group = (
            Divisor(tl.constexpr(1)) if self.specialized and n == 1 else divisor(n)
            for n in (workload.kv_heads, self.ctas_per_group)
        )
        cta_groups = divisor(self.cta_groups)
        if ctas_per_group.factor is None:  # a constexpr 1
            cta_groups = Divisor(tl.constexpr(self.ctas))
        right: Any = workload.right
        if self.specialized and workload.left is None:
            right = None if single or right is None else tl.constexpr(right)
        tokens = None if workload.is_ragged else workload.mean_tokens
        queries = Queries(
            block_m=tl.constexpr(self.block_m),
            single=tl.constexpr(single),
            tokens=tl.constexpr(1) if single else tokens,
            group=divisor(workload.group),
            kv_heads=kv_heads,
            packed_heads=tl.constexpr(workload.packed_heads),
            q_tile_tokens=self.q_tile_tokens,
            left=workload.left,
            right=right,
            first_keys=first_keys,
            tree=tree,
            prefixes=workload.prefixes,
            pass_over=workload.pass_over and tl.constexpr(workload.pass_over),
            **ahead,
        )
        if workload.pass_over == "groups":  # `check_groups` finds its faults
            requests = requests._replace(fault_flags=None)
        return Partition(
            requests,
            queries,
            block_n=tl.constexpr(self.block_n),
            ctas=tl.constexpr(self.ctas),
            ctas_per_group=ctas_per_group,
            cta_groups=cta_groups,
            request_slots=self.request_slots if workload.invariant else None,
            costs=self.costs and tuple(map(tl.constexpr, self.costs)),
            has_one_q_tile=tl.constexpr(has_one_q_tile),
            request_overhead=self.request_overhead,
            round_robin=None if self.round_robin is None else int(self.round_robin),
            small_work=self.small_work,
        )


# The mirror of scheduler.py, which works out for `plan` the segments that the kernels will find.
# It runs on plain ints, and tests compare it with the device's code.


class Extent(NamedTuple):
    """The real sizes of one request."""

    tokens: int
    keys: int
    first_key: int = 0  # the keys before this one are hidden
    spans: Sequence[Sequence[int]] = ()  # starts and stops
    is_causal: bool = False  # whatever the workload's `right`


class _Request(NamedTuple):
    """As `scheduler.Request`."""

    nth: int
    extent: Extent
    length: int  # of one sweep
    sweeps: int
    is_folded: bool
    cost: int  # of one KV tile


class _WorkTile(NamedTuple):
    cta_rank: int  # the CTA of its group that computes it
    kv_head: int
    q_tile: int  # its index among those of the KV head
    at: int  # where it starts, counted through all sweeps of its request
    length: int


def _keys_seen(schedule: Schedule, extent: Extent, first: int, last: int) -> range:
    """Return the keys that any of the tokens from `first` to `last` sees."""
    workload, (tokens, keys, low, spans, is_causal) = schedule.workload, extent
    if workload.left is not None:
        low = max(keys - tokens + first - workload.left, low)
    position, right = keys - tokens + last, 0 if is_causal else workload.right
    high = keys if right is None else position + 1 + right
    high = max([high, *(stop for start, stop in spans if start <= position < stop)])
    return range(low, min(high, keys))


def _q_tile_rows(schedule: Schedule, extent: Extent, q_tile: int) -> range:
    first = q_tile * schedule.q_tile_rows
    return range(extent.tokens * schedule.workload.group)[first : first + schedule.q_tile_rows]


def _q_tile_keys(schedule: Schedule, extent: Extent, q_tile: int) -> range:
    rows, group = _q_tile_rows(schedule, extent, q_tile), schedule.workload.group
    return _keys_seen(schedule, extent, rows[0] // group, rows[-1] // group)


def _kv_tiles(schedule: Schedule, keys: range) -> int:
    """Return how many KV tiles these keys touch. No keys count as one tile."""
    return cdiv(keys.stop, schedule.block_n) - keys.start // schedule.block_n if keys else 1


def _request_at(schedule: Schedule, nth: int, extent: Extent) -> _Request:
    """Mirror `scheduler.request_at`: size a request's sweeps, and fold them if that is shorter."""
    workload, tokens = schedule.workload, extent.tokens
    each, q_tiles = min(tokens, schedule.q_tile_tokens), schedule.q_tiles(tokens)

    def tiles_seen(token: int, count: int) -> int:
        keys = _keys_seen(schedule, extent, token, token + count - 1)
        return _kv_tiles(schedule, keys) if tokens else 1

    head, middle, tail = (tiles_seen((tokens - each) * halves // 2, each) for halves in range(3))
    tiles, pair = max(head, tail), head + tail
    if workload.left is not None:
        tiles, pair = max(tiles, middle), max(pair, 2 * middle)
    if schedule.small_work:
        tiles, pair = tiles + schedule.small_work.overhead, pair + 2 * schedule.small_work.overhead
    sweeps, folded = (
        max(cdiv(per_head * workload.kv_heads, schedule.ctas_per_group), 1)
        for per_head in (q_tiles, cdiv(q_tiles, 2))
    )
    is_folded = folded * pair < sweeps * tiles
    if schedule.small_work:
        is_folded &= sweeps * workload.requests > schedule.cta_groups
    is_small = schedule.block_m < scheduler.PREFILL_ROWS.value * workload.packed_heads
    if is_small or schedule.is_single:
        is_folded, tiles = False, tiles_seen(0, tokens)
    elif workload.invariant:  # fold only what is never cut into chunks
        is_folded &= 2 * q_tiles * workload.kv_heads > scheduler.MAX_CHUNKS.value
    if is_folded:
        tiles, sweeps = pair, folded
    is_decode = tokens * workload.group <= scheduler.DECODE_ROWS.value
    cost = schedule.costs[is_decode] if schedule.costs else 1
    return _Request(nth, extent, tiles * cost, sweeps, is_folded, cost)


def _work_tiles(schedule: Schedule, request: _Request) -> Iterator[_WorkTile]:
    """Yield all that `scheduler.work_tile_at` finds in a request, except Q tiles without rows."""
    q_tiles, length = schedule.q_tiles(request.extent.tokens), request.length
    per_head = cdiv(q_tiles, 1 + request.is_folded)  # Q tiles, or pairs of them
    for nth in range(per_head * schedule.workload.kv_heads):
        sweep, cta_rank = divmod(nth, schedule.ctas_per_group)
        kv_head, front = divmod(nth, per_head)
        fold, back = 0, q_tiles - 1 - front
        if request.is_folded:
            tiles = _kv_tiles(schedule, _q_tile_keys(schedule, request.extent, back))
            tiles += schedule.small_work.overhead if schedule.small_work else 0
            fold = min(tiles * request.cost, length - 1)
            yield _WorkTile(cta_rank, kv_head, back, sweep * length, fold)
        if not (fold and front == back):
            yield _WorkTile(cta_rank, kv_head, front, sweep * length + fold, length - fold)


def _share(schedule: Schedule, total: int, are_equal: bool, first: _Request) -> int:
    """Return the length of a work range. It may grow a little to hold equal work whole."""
    groups, size = schedule.cta_groups, max(schedule.workload.requests, 1)
    share, whole = cdiv(total, groups), total // size * cdiv(size, groups)
    spare = min(share // scheduler.SPARE_PART.value, scheduler.SPARE_TILES.value)
    if schedule.small_work:
        whole = cdiv(share, first.length) * first.length
        spare = schedule.small_work.longest_whole * first.cost
    may_grow = schedule.block_m >= scheduler.PREFILL_ROWS.value and not schedule.workload.invariant
    return whole if may_grow and are_equal and whole - share <= spare else share


def _chunk_tiles(schedule: Schedule, request: _Request) -> int:
    """Mirror `scheduler.chunks_of`: return the KV tiles in a batch-invariant chunk."""
    q_tiles = schedule.q_tiles(request.extent.tokens) * schedule.workload.kv_heads
    size = max(scheduler.LEAST_CHUNK_KEYS.value // schedule.block_n, 1)
    while (count := cdiv(request.length, size)) > 1 and (
        count * scheduler.SQUARE.value > size * schedule.block_n
        or count * q_tiles > scheduler.MAX_CHUNKS.value
    ):
        size *= 2
    return size


def _cut(
    schedule: Schedule, request: _Request, work: _WorkTile, begin: int, share: int
) -> Iterator[Segment]:
    """Cut a work tile, which starts at `begin` in the sequence, into the parts that make results.

    The cuts are at the ends of work ranges, or between batch-invariant chunks. Each packed head
    gets a Segment of its own.
    """
    workload, block_n = schedule.workload, schedule.block_n
    packed = workload.packed_heads
    size = _chunk_tiles(schedule, request) if workload.invariant else share
    cuts = range(0 if workload.invariant else -begin % share, work.length, size)
    if schedule.small_work and work.length <= schedule.small_work.longest_whole * request.cost:
        cuts = range(0)
    rows = _q_tile_rows(schedule, request.extent, work.q_tile)
    head_rows = range(rows.start // packed, rows.stop // packed)
    seen = _q_tile_keys(schedule, request.extent, work.q_tile)
    for first, stop in itertools.pairwise(sorted({0, *cuts, work.length})):
        cta = (begin + first) // share * schedule.ctas_per_group + work.cta_rank
        low, high = ((seen.start // block_n + at // request.cost) * block_n for at in (first, stop))
        high = seen.stop if stop == work.length else min(high, seen.stop)
        keys = range(max(low, seen.start), high) or range(0)
        slot = 2 * cta + (first == 0)
        if workload.invariant:
            slot = (work.q_tile * workload.kv_heads + work.kv_head) * cdiv(work.length, size)
            slot += request.nth * schedule.request_slots + first // size
        result = None if stop - first == work.length else slot
        for kv_head in range(work.kv_head * packed, (work.kv_head + 1) * packed):
            yield Segment(cta, request.nth, kv_head, head_rows, keys, result)


def segments(schedule: Schedule, batch: Iterable[Extent]) -> list[Segment]:
    """Return what `scheduler.next_segment` finds, in its order, except segments without rows."""
    requests = [_request_at(schedule, nth, extent) for nth, extent in enumerate(batch)]
    if not requests:
        return []
    tiles = [x.length * x.sweeps for x in requests]
    are_equal = len(set(tiles)) <= 1
    overhead = 0 if are_equal or sum(tiles) <= schedule.cta_groups else schedule.request_overhead
    starts = list(itertools.accumulate((count + overhead for count in tiles), initial=0))
    share = _share(schedule, starts[-1] - overhead, are_equal, requests[0])
    if schedule.round_robin:  # each request is placed as if it began its group's work range
        share = scheduler.ENDLESS.value
        starts = [x.nth % schedule.cta_groups * share for x in requests]
    found = [
        segment
        for request, begin in zip(requests, starts, strict=False)
        for work in _work_tiles(schedule, request)
        for segment in _cut(schedule, request, work, begin + work.at, share)
    ]
    return sorted(found, key=lambda segment: segment.cta)


class SplitKernel(NamedTuple):
    """What a back end chooses for a Workload."""

    schedule: Schedule
    attend: Launch  # whose third argument is its Results
    merge: Launch
    details: str  # follows the schedule in a plan's description of the tiles
    acc_scratch: int = 0  # the flushed accumulators that scratch needs room for


def split_program(kernel: SplitKernel, extents: Callable[[Any], Iterable[Extent]]) -> Program:
    """Return the Program of a split-KV op. For a plan, `extents` reads a call's real sizes."""
    schedule, attend, merge, details, acc_scratch = kernel
    if not schedule.workload.tokens:
        return Program(())
    # Round-robin launches no merge. It is still compiled, so that no later batch waits for that.
    if schedule.round_robin:
        merge = merge._replace(ctas=0)
    merge_work = 0
    if schedule.small_work:  # that work follows an accumulator for each CTA
        acc_scratch, merge_work = schedule.ctas, 4 * WORK_WORDS.value * schedule.ctas
    return Program(
        (attend, merge),
        scratch_bytes(attend.arguments[2], acc_scratch) + merge_work,
        lambda: f"{schedule}, {details}",
        lambda call: segments(schedule, extents(call)),
    )
