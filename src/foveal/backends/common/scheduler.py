"""The split-KV partition, which every program works out on the device from the real lengths.

Programs form teams. A team's programs, its lanes, take different blocks of query rows over the
same positions at the same time. Blocks of one KV head then share their keys through the L2 cache,
and those of different heads read neighbouring memory. A request takes as many sweeps over its
tiles of keys as it takes to give each of its blocks a lane.

Under a causal mask a request's last block sees more keys than its first. With tall blocks its
sweeps are then folded: a lane takes block n from the end and then block n from the start, so all
are equally long. Otherwise a sweep has one turn for each lane.

runs.py deals the sweeps out to the teams, and mirror.py repeats both files on the host.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import ALARM, divide, key_span
from foveal.backends.common.scores import (
    Block,
    blocks_per_kv_head,
    first_key,
    last_token,
    live_rows,
    place,
    token_span,
    visible_start,
    visible_stop,
)

MAX_PROGRAMS = tl.constexpr(512)  # the most partial results that the merge takes for one block
TALL = tl.constexpr(64)  # rows of a KV head in a block, from which prefills are expected
SHORT = tl.constexpr(16)  # rows, up to which a request may have a cost of its own
MAX_CHUNKS = tl.constexpr(64)  # of a request, over all its blocks
LEAST_CHUNK_KEYS = tl.constexpr(256)
SQUARE = tl.constexpr(32)  # a chunk has at least so many keys for each chunk of its sweep


class Partition(NamedTuple):
    requests: Any
    queries: Any
    tile: Any  # constexpr: keys
    programs: Any  # constexpr
    lanes: Any  # Divisor
    teams: Any  # Divisor
    request_slots: Any  # scratch slots of each request in the batch-invariant mode, else None
    costs: Any  # constexprs: of a tile, and of one of a SHORT request; or None
    has_one_block: Any  # constexpr: each request is one block, which saves arithmetic
    gap: Any  # between requests, in a Cursor's units; see runs.py
    deals: Any = None  # 1 if the teams take whole requests in turn, else 0; None if they never do


class Cursor(NamedTuple):
    """A place in a team's run. With `costs`, a tile counts as so many here."""

    request: tl.tensor
    tile: tl.tensor  # within the request, through all its sweeps
    left: tl.tensor  # tiles from here to the end of the run; not positive once it is over


class Request(NamedTuple):
    start: tl.tensor  # as key_span gives it
    keys: tl.tensor  # none if it has no token
    token: tl.tensor  # as token_span gives it
    tokens: tl.tensor
    length: tl.tensor  # of one sweep, in a Cursor's units
    sweeps: tl.tensor
    blocks: tl.tensor  # of each KV head
    is_folded: tl.tensor
    cost: tl.tensor  # of a tile
    fault: tl.tensor  # a Fault of its index tensors, or 0


class Turn(NamedTuple):
    """A block's part of a sweep. Its length is an estimate, and its end takes any tiles beyond."""

    block: Block
    at: tl.tensor  # the cursor's place in it
    length: tl.tensor


class Segment(NamedTuple):
    block: Block
    start: tl.tensor  # as key_span gives it
    keys: tl.tensor  # positions from here on are past the request's end
    low: tl.tensor  # no row of the block sees a key before this one
    first: tl.tensor  # its tiles are range(first, stop), which may be empty
    stop: tl.tensor
    slot: tl.tensor  # of its first partial result, or -1 if its one chunk is all of the block's
    chunks: tl.tensor
    chunk_bits: tl.tensor  # log2 of the tiles in a chunk, in the batch-invariant mode


@triton.jit
def _tiles_seen(
    partition: Partition, keys: tl.tensor, tokens: tl.tensor, low: tl.tensor, span: tl.tuple
) -> tuple:
    """Return the range of tiles that tokens span[0] to span[1] see, and their first key."""
    low = visible_start(partition.queries, keys, tokens, span[0], low)
    high = visible_stop(partition.queries, keys, tokens, span[1])
    first = (low.to(tl.uint32) // partition.tile).to(tl.int32)
    stop = ((high + (partition.tile - 1)).to(tl.uint32) // partition.tile).to(tl.int32)
    return first, tl.where(high > low, stop, first), low


@triton.jit
def _estimate(
    partition: Partition, keys: tl.tensor, tokens: tl.tensor, low: tl.tensor, HALVES: tl.constexpr
) -> tl.tensor:
    """The tiles of a block that lies so many HALVES of the way through its request."""
    each = tl.minimum(tokens, partition.queries.block_tokens)
    token = (tokens - each) * HALVES >> 1
    first, stop, _ = _tiles_seen(partition, keys, tokens, low, (token, token + each - 1))
    return tl.maximum(stop - first, 1)


@triton.jit
def _lengths(partition: Partition, keys: tl.tensor, tokens: tl.tensor, low: tl.tensor) -> tuple:
    """Return about the most tiles of a block, and of the two blocks of a folded sweep."""
    head = _estimate(partition, keys, tokens, low, 0)
    tail = _estimate(partition, keys, tokens, low, 2)
    tiles, pair = tl.maximum(head, tail), head + tail
    if partition.queries.left is not None:
        middle = _estimate(partition, keys, tokens, low, 1)
        tiles, pair = tl.maximum(tiles, middle), tl.maximum(pair, 2 * middle)
    return tiles, pair


@triton.jit
def _sweeps(partition: Partition, turns: tl.tensor) -> tl.tensor:
    """For so many turns of each KV head."""
    total = turns * partition.queries.kv_heads.value + (partition.lanes.value - 1)
    return tl.maximum(divide(total, partition.lanes)[0], 1)


@triton.jit
def request_at(partition: Partition, request: tl.tensor) -> Request:
    """Even an empty request has a tile, so that some program writes its zeros."""
    start, keys, key_fault = key_span(partition.requests, request)
    token, tokens, fault = token_span(partition.requests, partition.queries, request)
    fault = tl.where((fault == 0) & (tokens > 0), key_fault, fault)
    sweeps, blocks, cost, is_folded = request * 0 + 1, request * 0 + 1, request * 0 + 1, request < 0
    if partition.queries.single:
        tiles = (tl.maximum(keys - 1, 0).to(tl.uint32) // partition.tile).to(tl.int32) + 1
    else:
        keys = tl.where(tokens > 0, keys, 0)
        low = first_key(partition.requests, partition.queries, request)
        if not partition.has_one_block:
            blocks = blocks_per_kv_head(partition.queries, tokens)
            sweeps = _sweeps(partition, blocks)
        if partition.has_one_block or partition.queries.block < TALL * partition.queries.bundle:
            first, stop, _ = _tiles_seen(partition, keys, tokens, low, (0, tokens - 1))
            tiles = tl.maximum(stop - first, 1)
        else:
            tiles, pair = _lengths(partition, keys, tokens, low)
            folded = _sweeps(partition, (blocks + 1) >> 1)
            is_folded = folded * pair < sweeps * tiles
            if partition.request_slots is not None:  # only a request that is never cut
                is_folded &= 2 * blocks * partition.queries.kv_heads.value > MAX_CHUNKS
            tiles, sweeps = tl.where(is_folded, pair, tiles), tl.where(is_folded, folded, sweeps)
    if partition.costs is not None:
        is_tall = tokens * partition.queries.group.value > SHORT
        cost = tl.where(is_tall, partition.costs[0], partition.costs[1])
    return Request(start, keys, token, tokens, tiles * cost, sweeps, blocks, is_folded, cost, fault)


@triton.jit
def block_tiles(partition: Partition, request: Request, block: Block) -> tuple:
    """`_tiles_seen` of a block. One that has no rows has no tiles."""
    span = place(partition.queries, block, block.row * 0)[0], last_token(partition.queries, block)
    low = first_key(partition.requests, partition.queries, block.request)
    first, stop, low = _tiles_seen(partition, request.keys, request.tokens, low, span)
    return first, tl.where(live_rows(partition.queries, block) > 0, stop, first), low


@triton.jit
def _block(
    partition: Partition, cursor: Cursor, request: Request, kv_head: tl.tensor, nth: tl.tensor
) -> Block:
    """A lane that is left over gets a block without rows."""
    is_live = kv_head < partition.queries.kv_heads.value
    row = tl.where(is_live, nth, request.blocks) * partition.queries.block
    return Block(cursor.request, request.token, request.tokens, tl.where(is_live, kv_head, 0), row)


@triton.jit
def turn_at(partition: Partition, cursor: Cursor, request: Request, program: tl.tensor) -> Turn:
    """The turn that a program has at the cursor."""
    kv_head, nth, at, length = program * 0, program * 0, cursor.tile, request.length
    if not partition.has_one_block:
        if at >= length:
            kv_head, at = at // length * partition.lanes.value, at % length
        kv_head += divide(program, partition.lanes)[1]
        turns = (request.blocks + request.is_folded.to(tl.int32)) >> request.is_folded.to(tl.int32)
        if turns > 1:
            kv_head, nth = kv_head // turns, kv_head % turns
        if request.is_folded:
            late = request.blocks - 1 - nth
            block = _block(partition, cursor, request, kv_head, late)
            first, stop, _ = block_tiles(partition, request, block)
            fold = tl.minimum(tl.maximum(stop - first, 1) * request.cost, length - 1)
            nth = tl.where(at < fold, late, tl.where(nth == late, request.blocks, nth))
            at, length = (
                tl.where(at < fold, at, at - fold),
                tl.where(at < fold, fold, length - fold),
            )
    return Turn(_block(partition, cursor, request, kv_head, nth), at, length)


@triton.jit
def chunks_of(partition: Partition, request: Request) -> tuple:
    """Return log2 of the tiles in a chunk, and the chunks of a block.

    Short chunks spread a lone request over the GPU, and long ones spare a large batch traffic to
    scratch. A size near the square root of the length serves both.
    """
    LEAST: tl.constexpr = max(LEAST_CHUNK_KEYS // partition.tile, 1)
    blocks = tl.minimum(request.blocks * partition.queries.kv_heads.value, MAX_CHUNKS)
    bits, count = request.length * 0 + _log2(LEAST), (request.length - 1) // LEAST + 1
    while (count > 1) & ((count * SQUARE > partition.tile << bits) | (count * blocks > MAX_CHUNKS)):
        bits, count = bits + 1, (count + 1) >> 1
    return bits, count


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def chunk_slot(partition: Partition, block: Block, chunks: tl.tensor) -> tl.tensor:
    """The slot of a block's first chunk. The others follow it."""
    nth = block.row // partition.queries.block * partition.queries.kv_heads.value + block.kv_head
    return block.request * partition.request_slots + nth * chunks


# A program's share of the partition.
#
# The tiles of all sweeps form one sequence, dealt out to the teams in equal runs. The part of one
# turn that lies in one run is a segment. Only a run's first and last segment can be less than a
# whole turn; those leave partial results in scratch, whose size follows the number of programs.
#
# Each further segment costs a run time for its query and its result. So unless all requests are of
# equal work, the sequence has a gap between every two, and a run of short requests gets fewer tiles.
#
# In the batch-invariant mode a turn is cut into chunks by its request's own sizes. Each chunk belongs
# to the run in which it starts, and has a slot in scratch for itself. Otherwise a segment is one
# chunk.
#
# Where the host `deals`, nothing is split: team n of m takes requests n, n + m and so on.


SCAN = tl.constexpr(256)  # requests whose lengths are read at once
SPARE_PART, SPARE_TILES = tl.constexpr(32), tl.constexpr(8)  # by which a run may grow, at most
# Tiles are counted in 32 bits. A batch is refused from 2**30, by a sum of its requests' high bits.
_LOW_BITS, _MOST_HIGH, _SATURATED = tl.constexpr(13), tl.constexpr(2**17), tl.constexpr(3 << 29)
ENDLESS = tl.constexpr(2**30)  # the tiles left in a run of dealt requests, until its last is done


class Run(NamedTuple):
    """Where requests are dealt, its `share` and `total` are 0."""

    cursor: Cursor  # at its first tile
    share: tl.tensor  # the length of a full run, with its gaps
    is_late: tl.tensor  # it starts in a gap
    total: tl.tensor  # the length of all runs together
    is_too_long: tl.tensor  # the batch, whose runs are then all empty


@triton.jit
def _chunk_end(turn: Turn, bits: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The first place from tile `stop` on where a chunk ends."""
    return tl.minimum((((stop - 1) >> bits) + 1) << bits, turn.length)


@triton.jit
def partial_slot(program: tl.tensor, starts_turn: tl.tensor) -> tl.tensor:
    """A run continues at most one turn and leaves at most one new turn unfinished."""
    return 2 * program + starts_turn.to(tl.int32)


@triton.jit
def _advance(partition: Partition, cursor: Cursor, request: Request, tiles: tl.tensor) -> Cursor:
    """The end of one request is the start of the run's next."""
    is_done = cursor.tile + tiles == request.length * request.sweeps
    tile = tl.where(is_done, 0, cursor.tile + tiles)
    nth, left = cursor.request + is_done.to(tl.int32), cursor.left - tiles
    if partition.deals is not None:
        if partition.deals > 0:
            nth = cursor.request + tl.where(is_done, partition.teams.value, 0)
            left = tl.where(nth < partition.requests.size, ENDLESS, 0)
    return Cursor(nth, tile, left)


@triton.jit
def _tile_counts(partition: Partition, nth: tl.tensor) -> tl.tensor:
    request = request_at(partition, nth)
    tiles = request.length
    if not partition.has_one_block:
        tiles = tl.minimum(tiles.to(tl.int64) * request.sweeps, _SATURATED).to(tl.int32)
    return tl.where(nth < partition.requests.size, tiles, 0)


@triton.jit
def _share(partition: Partition, total: tl.tensor, are_equal: tl.tensor) -> tl.tensor:
    """The length of a full run.

    A tall block's partial results cost as much as several tiles. So if the requests are of equal
    work, runs grow a little to hold whole ones.
    """
    share = divide(total + (partition.teams.value - 1), partition.teams)[0]
    if partition.queries.block >= TALL and partition.request_slots is None:
        size = tl.maximum(partition.requests.size, 1)
        whole = total // size * divide(size + (partition.teams.value - 1), partition.teams)[0]
        is_near = whole - share <= tl.minimum(share // SPARE_PART, SPARE_TILES)
        share = tl.where(are_equal & is_near, whole, share)
    return share


@triton.jit
def portable_scans() -> tuple:
    """For `find_run`. The first fits a warp, so that its sums take no barrier."""
    return tl.arange(0, 32), tl.arange(0, SCAN)


@triton.jit
def find_run(partition: Partition, scans: tl.tuple, program: tl.tensor) -> Run:
    """`scans` are a short range and range(SCAN), or only the one that suits the batch's size."""
    if partition.deals is None:
        run = _scan_by_size(partition, scans, program)
    elif partition.deals > 0:
        team = divide(program, partition.lanes)[0]
        has_work = (team < partition.teams.value) & (team < partition.requests.size)
        zero = team * 0
        run = Run(
            Cursor(team, zero, tl.where(has_work, ENDLESS, 0)), zero, team < 0, zero, team < 0
        )
    elif partition.requests.kv_lens is None:  # all requests are alike
        each = tl.maximum(_tile_counts(partition, program * 0), 1)
        total = each * partition.requests.size
        share = _share(partition, total, each > 0)
        tile = divide(program, partition.lanes)[0] * share
        left = tl.minimum(share, total - tile)
        run = Run(Cursor(tile // each, tile % each, left), share, tile < 0, total, tile < 0)
    else:
        run = _scan_by_size(partition, scans, program)
    return run


@triton.jit
def _scan_by_size(partition: Partition, scans: tl.tuple, program: tl.tensor) -> Run:
    """The short scan saves 0.4 us on an H200."""
    if len(scans) == 1 or partition.requests.size <= scans[0].shape[0]:
        run = _scan_for_run(partition, scans[0], program)
    else:
        run = _scan_for_run(partition, scans[1], program)
    return run


@triton.jit
def _meet(run: Run, tiles: tl.tensor, ends: tl.tensor, gap: tl.tensor) -> Run:
    """Add to a run what it finds in some requests, whose `ends` count from its start."""
    is_behind = ends <= 0
    before = tl.maximum(tiles - tl.maximum(ends, 0), 0)
    within = tl.maximum(tl.minimum(ends, run.share) - tl.maximum(ends - tiles, 0), 0)
    cursor = Cursor(
        run.cursor.request + tl.sum(is_behind.to(tl.int32), 0),
        run.cursor.tile + tl.sum(tl.where(is_behind, 0, before), 0),
        run.cursor.left + tl.sum(within, 0),
    )
    is_late = tl.max((is_behind & (ends + gap > 0)).to(tl.int32), 0) > 0
    return Run(cursor, run.share, run.is_late | is_late, run.total, run.is_too_long)


@triton.jit
def _scan_for_run(partition: Partition, scan: tl.tensor, program: tl.tensor) -> Run:
    STEP: tl.constexpr = scan.shape[0]
    size, zero = partition.requests.size, program * 0
    tiles = _tile_counts(partition, scan)
    scanned, most = tl.sum(tiles, 0), tl.max(tiles, 0)
    total, high = scanned, zero
    if partition.requests.alarms is not None and most >> _LOW_BITS > 0:
        high = tl.sum(tiles >> _LOW_BITS, 0)
    for others in range(STEP, size, STEP):
        more = _tile_counts(partition, others + scan)
        total, most = total + tl.sum(more, 0), tl.maximum(most, tl.max(more, 0))
        if partition.requests.alarms is not None and most >> _LOW_BITS > 0:
            high += tl.sum(more >> _LOW_BITS, 0)
    are_equal = most.to(tl.int64) * size == total
    gap = tl.where(are_equal | (total <= partition.teams.value), 0, partition.gap)
    total += (size - 1) * gap
    share = _share(partition, total, are_equal)

    at = -divide(program, partition.lanes)[0] * share  # of the requests at hand, from the run
    run = Run(Cursor(zero, zero, zero), share, zero < 0, total, high > _MOST_HIGH)
    run = _meet(run, tiles, at + scan * gap + tl.cumsum(tiles, 0), gap)
    first, at = zero + STEP, at + scanned + STEP * gap
    while (first < size) & (at < share):
        tiles = _tile_counts(partition, first + scan)
        run = _meet(run, tiles, at + scan * gap + tl.cumsum(tiles, 0), gap)
        first, at = first + STEP, at + tl.sum(tiles, 0) + STEP * gap
    cursor = run.cursor
    if partition.request_slots is not None:  # a chunk that is under way is the previous run's
        found = request_at(partition, cursor.request)
        turn = turn_at(partition, cursor, found, program)
        stop = _chunk_end(turn, chunks_of(partition, found)[0], turn.at)
        cursor = _advance(partition, cursor, found, tl.maximum(stop - turn.at, 0))
    cursor = Cursor(cursor.request, cursor.tile, tl.where(run.is_too_long, 0, cursor.left))
    return Run(cursor, share, run.is_late, total, run.is_too_long)


@triton.jit
def next_segment(partition: Partition, cursor: Cursor, WATCHES: tl.constexpr = True) -> tuple:
    """Return this program's segment at the cursor, and the cursor behind it.

    One warpgroup of a CTA WATCHES: it sets the alarm for a request with a fault.
    """
    request = request_at(partition, cursor.request)
    if WATCHES and partition.requests.alarms is not None:
        tl.store(partition.requests.alarms + tl.program_id(0), ALARM, request.fault != 0)
    turn = turn_at(partition, cursor, request, tl.program_id(0))
    first = turn.at
    if partition.request_slots is None:
        stop = tl.minimum(turn.length, first + cursor.left)
        slot = tl.where(stop - first == turn.length, -1, partial_slot(tl.program_id(0), first == 0))
        bits, chunks = first * 0, first * 0 + 1
    else:
        bits, count = chunks_of(partition, request)
        stop = _chunk_end(turn, bits, first + cursor.left)
        slot = tl.where(count == 1, -1, chunk_slot(partition, turn.block, count) + (first >> bits))
        chunks = ((stop - first - 1) >> bits) + 1
    cursor, low = _advance(partition, cursor, request, stop - first), first * 0
    if not partition.queries.single:
        begin, end, low = block_tiles(partition, request, turn.block)
        first = tl.minimum(begin + first // request.cost, end)
        stop = tl.where(stop == turn.length, end, tl.minimum(begin + stop // request.cost, end))
    segment = Segment(turn.block, request.start, request.keys, low, first, stop, slot, chunks, bits)
    return segment, cursor


@triton.jit
def chunk_at(partition: Partition, segment: Segment, nth: tl.tensor) -> Segment:
    """The part of a segment that makes one result, for nth in range(segment.chunks)."""
    first, stop, slot = segment.first, segment.stop, segment.slot
    if partition.request_slots is not None:
        first, slot = first + (nth << segment.chunk_bits), slot + nth
        if nth + 1 < segment.chunks:
            stop = tl.minimum(stop, first + (1 << segment.chunk_bits))
    block, one, bits = segment.block, first * 0 + 1, segment.chunk_bits
    return Segment(block, segment.start, segment.keys, segment.low, first, stop, slot, one, bits)
