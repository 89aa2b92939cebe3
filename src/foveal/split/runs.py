"""A program's share of the partition.

The tiles of all sweeps form one sequence, dealt out to the teams in equal runs. The part of one
turn that lies in one run is a segment. Only a run's first and last segment can be less than a
whole turn; those leave partial results in scratch, whose size follows the number of programs.

Each further segment costs a run time for its query and its result. So unless all requests are of
equal work, the sequence has a gap between every two, and a run of short requests gets fewer tiles.

In the batch-invariant mode a turn is cut into chunks by its request's own sizes. Each chunk belongs
to the run in which it starts, and has a slot in scratch for itself. Otherwise a segment is one
chunk.

Where the host `deals`, nothing is split: team n of m takes requests n, n + m and so on.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from foveal._tile.locate import ALARM, divide
from foveal.split.partition import (
    TALL,
    Cursor,
    Partition,
    Request,
    Segment,
    Turn,
    block_tiles,
    chunk_slot,
    chunks_of,
    request_at,
    turn_at,
)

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
