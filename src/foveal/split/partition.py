"""The split-KV partition, which every program works out on the device from the real lengths.

Programs form teams. A team's programs, its lanes, take different blocks of query rows over the
same keys at the same time, so the L2 cache serves all but one of them. A request takes one sweep
over its tiles of keys for each KV head, or several if it has more blocks than there are lanes.

The tiles of all sweeps form one sequence, dealt out to the teams in equal runs. The part of one
sweep that lies in one run is a segment. Only a run's first and last segment can be less than a
whole sweep; those leave partial results in scratch, so the scratch depends on the number of
programs alone.

In the batch-invariant mode a sweep is cut into chunks by its request's own sizes. Each chunk
belongs to the run in which it starts, and has a slot in scratch for itself. Otherwise a segment is
one chunk.

schedule.py repeats this arithmetic on the host.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._tile.locate import divide, key_span
from foveal._tile.queries import (
    Block,
    blocks_per_kv_head,
    live_rows,
    place,
    token_span,
    visible_keys,
)

SCAN = tl.constexpr(256)  # requests whose lengths are read at once
MAX_PROGRAMS = tl.constexpr(512)  # the most partial results that the merge takes for one block
MAX_CHUNKS = tl.constexpr(64)  # of a request, over all its blocks
LEAST_CHUNK_KEYS = tl.constexpr(256)
SQUARE = tl.constexpr(32)  # a chunk has at least so many keys for each chunk of its sweep
TALL = tl.constexpr(64)  # rows
SPARE_PART, SPARE_TILES = tl.constexpr(32), tl.constexpr(8)  # by which a run may grow, at most


class Partition(NamedTuple):
    requests: Any
    queries: Any
    tile: Any  # constexpr: keys
    programs: Any  # constexpr
    lanes: Any  # Divisor
    teams: Any  # Divisor
    request_slots: Any  # scratch slots of each request in the batch-invariant mode, else None


class Cursor(NamedTuple):
    """A place in a team's run."""

    request: tl.tensor
    tile: tl.tensor  # within the request, through all its sweeps
    left: tl.tensor  # tiles from here to the end of the run; not positive once it is over


class Request(NamedTuple):
    start: tl.tensor  # as key_span gives it
    keys: tl.tensor  # none if it has no token
    token: tl.tensor  # as token_span gives it
    tokens: tl.tensor
    tiles: tl.tensor  # of one sweep
    sweeps: tl.tensor


class Segment(NamedTuple):
    block: Block
    start: tl.tensor  # as key_span gives it
    keys: tl.tensor  # positions from here on are past the request's end
    first: tl.tensor  # its tiles are range(first, stop), which may be empty
    stop: tl.tensor
    slot: tl.tensor  # of its first partial result, or -1 if its one chunk is a whole sweep
    chunks: tl.tensor
    chunk_bits: tl.tensor  # log2 of the tiles in a chunk, in the batch-invariant mode


@triton.jit
def request_at(partition: Partition, request: tl.tensor) -> Request:
    """Even an empty request has a tile, so that some program writes its zeros."""
    start, keys = key_span(partition.requests, request)
    token, tokens = token_span(partition.requests, partition.queries, request)
    sweeps = request * 0 + 1
    if not partition.queries.single:
        blocks = blocks_per_kv_head(partition.queries, tokens) + (partition.lanes.value - 1)
        sweeps = tl.maximum(
            divide(blocks, partition.lanes)[0] * partition.queries.kv_heads.value, 1
        )
        keys = tl.where(tokens > 0, keys, 0)
    tiles = (tl.maximum(keys - 1, 0).to(tl.uint32) // partition.tile).to(tl.int32) + 1
    return Request(start, keys, token, tokens, tiles, sweeps)


@triton.jit
def _in_sweep(partition: Partition, cursor: Cursor, request: Request) -> tuple:
    """Return the cursor's sweep, and its tile within that."""
    sweep, tile = cursor.tile * 0, cursor.tile
    if not partition.queries.single:
        if tile >= request.tiles:
            sweep, tile = tile // request.tiles, tile % request.tiles
    return sweep, tile


@triton.jit
def block_at(partition: Partition, cursor: Cursor, request: Request, program: tl.tensor) -> tuple:
    """Return a program's block of rows at the cursor, and the cursor's tile within its sweep."""
    sweep, tile = _in_sweep(partition, cursor, request)
    nth, kv_head = divide(sweep, partition.queries.kv_heads)
    nth = nth * partition.lanes.value + divide(program, partition.lanes)[1]
    row = nth * partition.queries.block
    return Block(cursor.request, request.token, request.tokens, kv_head, row), tile


@triton.jit
def chunks_of(partition: Partition, request: Request) -> tuple:
    """Return log2 of the tiles in a chunk, and the chunks in a sweep.

    Short chunks spread a lone request over the GPU, and long ones spare a large batch traffic to
    scratch. A size near the square root of the length serves both.
    """
    LEAST: tl.constexpr = LEAST_CHUNK_KEYS // partition.tile
    blocks = blocks_per_kv_head(partition.queries, request.tokens)
    blocks = tl.minimum(blocks * partition.queries.kv_heads.value, MAX_CHUNKS)
    bits, count = request.tiles * 0 + _log2(LEAST), (request.tiles - 1) // LEAST + 1
    while (count > 1) & ((count * SQUARE > partition.tile << bits) | (count * blocks > MAX_CHUNKS)):
        bits, count = bits + 1, (count + 1) >> 1
    return bits, count


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def _chunk_end(request: Request, bits: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The first place from tile `stop` on where a chunk ends."""
    return tl.minimum((((stop - 1) >> bits) + 1) << bits, request.tiles)


@triton.jit
def chunk_slot(partition: Partition, block: Block, chunks: tl.tensor) -> tl.tensor:
    """The slot of a block's first chunk. The others follow it."""
    nth = block.row // partition.queries.block * partition.queries.kv_heads.value + block.kv_head
    return block.request * partition.request_slots + nth * chunks


@triton.jit
def partial_slot(program: tl.tensor, starts_sweep: tl.tensor) -> tl.tensor:
    """A run continues at most one sweep and leaves at most one new sweep unfinished."""
    return 2 * program + starts_sweep.to(tl.int32)


@triton.jit
def _advance(partition: Partition, cursor: Cursor, request: Request, tiles: tl.tensor) -> Cursor:
    """The end of one request is the start of the next."""
    is_done = cursor.tile + tiles == request.tiles * request.sweeps
    tile = tl.where(is_done, 0, cursor.tile + tiles)
    return Cursor(cursor.request + is_done.to(tl.int32), tile, cursor.left - tiles)


@triton.jit
def _tile_counts(partition: Partition, nth: tl.tensor) -> tl.tensor:
    request = request_at(partition, nth)
    return tl.where(nth < partition.requests.size, request.tiles * request.sweeps, 0)


@triton.jit
def _share(partition: Partition, total: tl.tensor) -> tl.tensor:
    """The tiles in a full run.

    A tall block's partial results cost as much as several tiles. So if the requests may be of equal
    work, runs grow a little to hold whole ones.
    """
    share = divide(total + (partition.teams.value - 1), partition.teams)[0]
    if partition.queries.block >= TALL and partition.request_slots is None:
        size = tl.maximum(partition.requests.size, 1)
        whole = total // size * divide(size + (partition.teams.value - 1), partition.teams)[0]
        is_near = whole - share <= tl.minimum(share // SPARE_PART, SPARE_TILES)
        share = tl.where((total % size == 0) & is_near, whole, share)
    return share


@triton.jit
def find_run(partition: Partition, scan: tl.tensor, program: tl.tensor) -> tuple:
    """Return the start of a program's run, and the tiles in a full run.

    `scan` is range(n), and n lengths are read at a time.
    """
    STEP: tl.constexpr = scan.shape[0]
    tiles = _tile_counts(partition, scan)
    total = tl.sum(tiles, 0)
    scanned = total
    for others in range(STEP, partition.requests.size, STEP):
        total += tl.sum(_tile_counts(partition, others + scan), 0)
    share = _share(partition, total)
    tile = divide(program, partition.lanes)[0] * share
    left = tl.minimum(share, total - tile)

    request = program * 0
    while (tile >= scanned) & (left > 0):
        tile -= scanned
        request += STEP
        tiles = _tile_counts(partition, request + scan)
        scanned = tl.sum(tiles, 0)
    behind = tl.cumsum(tiles, 0) <= tile
    request += tl.sum(behind.to(tl.int32), 0)
    cursor = Cursor(request, tile - tl.sum(tl.where(behind, tiles, 0), 0), left)
    if partition.request_slots is not None:  # a chunk that is under way is the previous run's
        found = request_at(partition, request)
        tile = _in_sweep(partition, cursor, found)[1]
        stop = _chunk_end(found, chunks_of(partition, found)[0], tile)
        cursor = _advance(partition, cursor, found, tl.maximum(stop - tile, 0))  # none if idle
    return cursor, share


@triton.jit
def _visible_tiles(partition: Partition, block: Block, keys: tl.tensor) -> tl.tensor:
    """No row of the block sees a key in any later tile."""
    token = place(partition.queries, block, keys * 0 + (partition.queries.block - 1))[0]
    keys = tl.maximum(visible_keys(partition.queries, block, keys, token), 0)
    return tl.where(live_rows(partition.queries, block) > 0, tl.cdiv(keys, partition.tile), 0)


@triton.jit
def next_segment(partition: Partition, cursor: Cursor) -> tuple:
    """Return this program's segment at the cursor, and the cursor behind it."""
    request = request_at(partition, cursor.request)
    block, first = block_at(partition, cursor, request, tl.program_id(0))
    if partition.request_slots is None:
        stop = tl.minimum(request.tiles, first + cursor.left)
        slot = tl.where(
            stop - first == request.tiles, -1, partial_slot(tl.program_id(0), first == 0)
        )
        bits, chunks = first * 0, first * 0 + 1
    else:
        bits, in_sweep = chunks_of(partition, request)
        stop = _chunk_end(request, bits, first + cursor.left)
        slot = tl.where(in_sweep == 1, -1, chunk_slot(partition, block, in_sweep) + (first >> bits))
        chunks = ((stop - first - 1) >> bits) + 1
    cursor = _advance(partition, cursor, request, stop - first)
    if not partition.queries.single:
        if (request.tokens > 1) | (live_rows(partition.queries, block) <= 0):
            stop = tl.minimum(stop, _visible_tiles(partition, block, request.keys))
    return Segment(block, request.start, request.keys, first, stop, slot, chunks, bits), cursor


@triton.jit
def chunk_at(partition: Partition, segment: Segment, nth: tl.tensor) -> Segment:
    """The part of a segment that makes one result, for nth in range(segment.chunks)."""
    first, stop, slot = segment.first, segment.stop, segment.slot
    if partition.request_slots is not None:
        first += nth << segment.chunk_bits
        stop, slot = tl.minimum(stop, first + (1 << segment.chunk_bits)), slot + nth
    one, bits = first * 0 + 1, segment.chunk_bits
    return Segment(segment.block, segment.start, segment.keys, first, stop, slot, one, bits)
