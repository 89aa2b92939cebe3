"""The host's side of the partition: its sizes, and the segments that kernels will find."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import triton.language as tl
from triton import cdiv

from foveal._runtime.arguments import Divisor, divisor
from foveal._runtime.plans import Segment
from foveal._tile.locate import Requests
from foveal._tile.queries import Queries, Tree
from foveal.split import partition
from foveal.split.partition import Partition

_MOST_LANES = 8  # more would save little traffic, and leave more programs without a team


class Demand(NamedTuple):
    """What the shapes of a call say about its work."""

    requests: int
    tokens: int
    is_ragged: bool  # the requests may differ in their tokens
    group: int
    kv_heads: int
    most_keys: int  # of one request
    causal: bool
    invariant: bool

    @property
    def mean_tokens(self) -> int:
        return max(cdiv(self.tokens, max(self.requests, 1)), 1)

    @property
    def rows(self) -> int:
        """The rows to choose a kernel for. No batch may have a say in a batch-invariant choice."""
        return self.group * (1 if self.invariant else self.mean_tokens)


class Schedule(NamedTuple):
    demand: Demand
    block: int  # rows
    tile: int  # keys
    programs: int

    def _blocks(self, tokens: int) -> int:
        return cdiv(tokens * self.demand.group, self.block)

    @property
    def lanes(self) -> int:
        """As many as a mean request has blocks, or an equal part of them."""
        blocks = self._blocks(self.demand.mean_tokens)
        return cdiv(blocks, cdiv(blocks, min(_MOST_LANES, self.programs)))

    @property
    def request_slots(self) -> int:
        """No request that fits the shapes has more chunks, in the batch-invariant mode."""
        demand = self.demand
        blocks = self._blocks(demand.tokens if demand.is_ragged else demand.mean_tokens)
        sizes = (
            partition.LEAST_CHUNK_KEYS.value << bits
            for bits in range(partition.MAX_CHUNKS.value.bit_length())
        )
        chunks = max(
            min(cdiv(demand.most_keys, size), size // partition.SQUARE.value) for size in sizes
        )
        return (
            min(blocks * demand.kv_heads * chunks, partition.MAX_CHUNKS.value) if chunks > 1 else 0
        )

    @property
    def slots(self) -> int:
        if self.demand.invariant:
            return self.demand.requests * self.request_slots
        return 2 * self.programs

    def __str__(self) -> str:
        teams = f" in teams of {self.lanes}" if self.lanes > 1 else ""
        return f"{self.programs} programs{teams}, tiles of {self.block} rows x {self.tile} keys"

    def for_kernel(self, requests: Requests, tree: Tree | None) -> Partition:
        demand = self.demand
        single = demand.mean_tokens == demand.kv_heads == 1 and demand.group <= self.block
        single &= not demand.is_ragged
        # A constant saves a few instructions, but only a 1 is worth a binary of its own.
        kv_heads, lanes = (
            Divisor(tl.constexpr(1)) if n == 1 else divisor(n)
            for n in (demand.kv_heads, self.lanes)
        )
        teams = divisor(self.programs // self.lanes)
        if self.lanes == 1:
            teams = Divisor(tl.constexpr(self.programs))
        tokens = tl.constexpr(1) if single else None if demand.is_ragged else demand.mean_tokens
        block, is_single, causal = map(
            tl.constexpr, (self.block, single, demand.causal and not single)
        )
        queries = Queries(block, is_single, tokens, divisor(demand.group), kv_heads, causal, tree)
        constants = tl.constexpr(self.tile), tl.constexpr(self.programs)
        slots = self.request_slots if demand.invariant else None
        return Partition(requests, queries, *constants, lanes, teams, slots)

    def segments(self, requests: Iterable[tuple[int, int]]) -> list[Segment]:
        """What `partition.next_segment` finds for requests of these (tokens, keys), in its order.

        Segments without rows are left out.
        """
        sweeps = list(self._sweeps(requests))
        share = self._share(sum(sweep.tiles for sweep in sweeps))
        found: list[Segment] = []
        begin = 0
        for sweep in sweeps:
            size = self._chunk(sweep) if self.demand.invariant else share
            cuts = range(0 if self.demand.invariant else -begin % share, sweep.tiles, size)
            for first, stop in itertools.pairwise(sorted({0, *cuts, sweep.tiles})):
                found += self._team_segments(sweep, (begin + first) // share, first, stop)
            begin += sweep.tiles
        return sorted(found, key=lambda segment: segment.block)

    def _share(self, total: int) -> int:
        teams, size = self.programs // self.lanes, max(self.demand.requests, 1)
        share, whole = cdiv(total, teams), total // size * cdiv(size, teams)
        spare = min(share // partition.SPARE_PART.value, partition.SPARE_TILES.value)
        is_tall = self.block >= partition.TALL.value and not self.demand.invariant
        return whole if is_tall and total % size == 0 and whole - share <= spare else share

    def _sweeps(self, requests: Iterable[tuple[int, int]]) -> Iterator["_Sweep"]:
        for request, (tokens, keys) in enumerate(requests):
            if not tokens:
                yield _Sweep(request, 0, 0, 1, 0, 0)
            tiles = max(cdiv(keys, self.tile), 1)
            for block in range(0, self._blocks(tokens), self.lanes):
                for kv_head in range(self.demand.kv_heads):
                    yield _Sweep(request, tokens, keys, tiles, kv_head, block)

    def _chunk(self, sweep: "_Sweep") -> int:
        blocks = self._blocks(sweep.tokens) * self.demand.kv_heads
        size = partition.LEAST_CHUNK_KEYS.value // self.tile
        while (count := cdiv(sweep.tiles, size)) > 1 and (
            count * partition.SQUARE.value > size * self.tile
            or count * blocks > partition.MAX_CHUNKS.value
        ):
            size *= 2
        return size

    def _team_segments(
        self, sweep: "_Sweep", team: int, first: int, stop: int
    ) -> Iterator[Segment]:
        demand = self.demand
        for lane in range(min(self.lanes, self._blocks(sweep.tokens) - sweep.block)):
            program, nth = team * self.lanes + lane, sweep.block + lane
            rows = range(sweep.tokens * demand.group)[nth * self.block :][: self.block]
            hidden = sweep.tokens - 1 - rows[-1] // demand.group if demand.causal else 0
            keys = range(max(sweep.keys - hidden, 0))[first * self.tile : stop * self.tile]
            slot = 2 * program + (first == 0)
            if demand.invariant:
                size = self._chunk(sweep)
                slot = (nth * demand.kv_heads + sweep.kv_head) * cdiv(sweep.tiles, size)
                slot += sweep.request * self.request_slots + first // size
            is_whole = stop - first == sweep.tiles
            yield Segment(
                program, sweep.request, sweep.kv_head, rows, keys, None if is_whole else slot
            )


class _Sweep(NamedTuple):
    request: int
    tokens: int
    keys: int
    tiles: int
    kv_head: int
    block: int  # that of the first lane
