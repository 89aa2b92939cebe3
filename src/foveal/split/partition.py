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

from foveal._tile.locate import divide, key_span
from foveal._tile.queries import (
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
