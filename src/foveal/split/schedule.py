"""The host's side of the partition: its sizes, and its form for kernels."""

from typing import Any, NamedTuple

import triton.language as tl
from triton import cdiv

from foveal._runtime.arguments import Divisor, View, divisor
from foveal._tile.locate import Requests
from foveal._tile.queries import Queries, Tree
from foveal.split import partition
from foveal.split.partition import Partition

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
        blocks = self.blocks(1 if demand.most_tokens > demand.mean_tokens else demand.mean_tokens)
        if blocks == 1:  # no keys are shared, so fewer lanes are better than idle ones
            return max(n for n in range(1, most + 1) if demand.kv_heads % n == 0)
        blocks *= demand.kv_heads
        return cdiv(blocks, cdiv(blocks, most))

    @property
    def teams(self) -> int:
        return self.programs // self.lanes

    def is_filled_by_requests(self, are_alike: bool) -> bool:
        """Whether dealing whole requests keeps the device about as busy as splitting them."""
        rounds = cdiv(self.demand.requests, self.teams)
        idle = rounds * self.teams - self.demand.requests
        return idle * _IDLE_PART <= rounds * self.teams and (are_alike or rounds >= _LEAST_ROUNDS)

    @property
    def request_slots(self) -> int:
        """No request that fits the shapes has more chunks, in the batch-invariant mode."""
        demand = self.demand
        blocks = self.blocks(demand.tokens if demand.is_ragged else demand.mean_tokens)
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
        has_one_block = self.blocks(demand.mean_tokens) == demand.kv_heads == 1
        has_one_block &= self.specialized and not demand.is_ragged
        single = has_one_block and demand.mean_tokens == 1
        kv_heads, lanes = (
            Divisor(tl.constexpr(1)) if n == 1 and self.specialized else divisor(n)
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
