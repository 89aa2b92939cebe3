"""The tile scheduler of the split-KV kernels: Stream-K over a persistent grid.

The grid has a fixed number of CTAs. Each works out its own share on the device, from the real
lengths, so the host never reads them. A CTA calls `find_work_range` once, and then `next_segment`
until its cursor has nothing left. split_kv.py repeats the arithmetic on the host, for `plan`.

CTA groups
    The CTAs of a group take different Q tiles of one request over the same positions at the same
    time. Q tiles of one KV head then share their keys through the L2 cache, and those of different
    KV heads read neighbouring memory. One pass of a group over a request's KV tiles is a sweep,
    and a request takes as many sweeps as give each of its Q tiles to some CTA. One CTA's Q tile
    with the KV tiles that it sees is a work tile.

Stream-K
    The KV tiles of all sweeps of all requests form one sequence, which is cut into equal work
    ranges, one for each CTA group. The part of a work tile that lies in one range is a segment.
    Only the first and the last segment of a range can be less than a whole work tile. Those leave
    partial results for merge.py, so scratch needs two slots for each CTA whatever the batch.

Request overhead
    Each further segment costs time to load its Q tile and to store its result. The sequence
    therefore has a `request_overhead` between every two requests, and a range of short requests
    gets fewer KV tiles. The kernels use one to three KV tiles. Requests of equal work have no
    overhead, since all their ranges are alike.

Small work tiles
    A prompt has thousands of work tiles, and each has a prologue and an epilogue. So a kernel with
    `small_work` has no request overhead, but counts every work tile as a few KV tiles longer than
    it is. A work tile that costs less to compute than to merge is never cut: the range in which it
    starts computes all of it, and any later range that finds it under way passes over it.

Causal folding
    Under a causal mask, a request's last Q tile sees more keys than its first. With large Q tiles
    a sweep is then folded: a CTA takes the nth Q tile from the end and then the nth from the
    start. All such pairs are equally long, so a place in the sequence still follows by division.
    With `small_work`, a request is not folded if a batch of its like has a CTA for each Q tile.
    Under a sliding window, the Q tiles at a prompt's start count as if their window were full. For
    prompts of one or two windows, the busiest CTA then has 1.2 times the mean.

Q tiles of one token
    An engine's decode step has a q_indptr, but hardly ever two tokens in a request. So if a causal
    batch has no more tokens than requests, each token is a Q tile of its own, and its segments end
    at its last key. The kernel then needs no row's token, just as without a q_indptr.

Batch-invariant chunks
    In the batch-invariant mode, a work tile is cut into chunks whose size depends only on its own
    request. A chunk belongs to the range in which it starts, and has its own slot in scratch, so
    no other request can change its arithmetic. In the default mode a segment is one chunk.

Round-robin
    If the host chooses `round_robin`, nothing is split: CTA group n of m takes requests n, n + m
    and so on. That is a run-time flag, so both ways share a binary.

Shared prefixes
    In the first of the two passes of prefixes.py, the requests are groups, whose number only the
    device knows. In either pass, a shared work tile's first segment stores in its rows' homes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import FAULT_FLAG, divide, key_span
from foveal.backends.common.prefixes import Prefixes, group_at, group_count, place_at, shared_keys
from foveal.backends.common.scores import (
    QTile,
    first_key,
    last_token,
    live_rows,
    q_tiles_per_kv_head,
    row_coords,
    token_span,
    visible_start,
    visible_stop,
)

MAX_CTAS = tl.constexpr(512)  # also the most partial results that the merge takes for one Q tile
PREFILL_ROWS = tl.constexpr(64)  # Q tiles of this many rows a KV head, or more, may be folded
DECODE_ROWS = tl.constexpr(16)  # a request of up to this many rows has the second of the `costs`
SCAN = tl.constexpr(256)  # the requests whose lengths are read at once
ENDLESS = tl.constexpr(2**30)  # `Cursor.left` in round-robin mode, until the last request is done

# The limits on batch-invariant chunks.
MAX_CHUNKS = tl.constexpr(64)  # for one request, over all its Q tiles
LEAST_CHUNK_KEYS = tl.constexpr(256)
SQUARE = tl.constexpr(32)  # a work tile of n chunks has at least SQUARE * n keys in each

# To hold whole requests, a work range may grow by 1 / SPARE_PART, but by at most SPARE_TILES.
SPARE_PART, SPARE_TILES = tl.constexpr(32), tl.constexpr(8)

# KV tiles are counted in int32, so a batch of 2**30 or more is refused. A sum of the high bits of
# the requests' counts detects that without overflowing.
_LOW_BITS, _MOST_HIGH, _SATURATED = tl.constexpr(13), tl.constexpr(2**17), tl.constexpr(3 << 29)


class SmallWork(NamedTuple):
    """How the scheduler treats small work tiles. Both are counted in KV tiles."""

    overhead: Any  # that every work tile has beside its own
    longest_whole: Any  # with that overhead, a work tile of this many is not cut


class Partition(NamedTuple):
    """The scheduler's arguments. The attention kernel and the merge get the same ones."""

    requests: Any  # Requests
    queries: Any  # Queries
    block_n: Any  # constexpr: the keys of a KV tile
    ctas: Any  # constexpr: the size of the attention kernel's grid
    ctas_per_group: Any  # Divisor
    cta_groups: Any  # Divisor
    request_slots: Any  # the scratch slots of each request in the batch-invariant mode, else None
    # Two constexprs: the cost of a KV tile, and its cost for a request of up to DECODE_ROWS. Places
    # and lengths in the sequence are in these units. With None, every KV tile costs 1.
    costs: Any
    has_one_q_tile: Any  # constexpr: each request is one Q tile, which saves arithmetic
    request_overhead: Any  # the cost that the sequence has between two requests
    round_robin: Any = None  # 1 or 0, or None for a kernel that has no round-robin mode
    small_work: Any = None  # SmallWork, for Q tiles that may be folded, in the default mode


class Cursor(NamedTuple):
    """A place in a CTA group's work range. Both lengths are in the units of `Partition.costs`."""

    request: tl.tensor
    tile: tl.tensor  # the KV tiles before it in the request, counted through all sweeps
    left: tl.tensor  # the KV tiles from here to the range's end; not positive once that is reached


class WorkRange(NamedTuple):
    """A CTA group's part of the sequence. In round-robin mode, `share` and `total` are 0."""

    cursor: Cursor  # at the range's first KV tile
    share: tl.tensor  # the length of a full range, including request overhead
    starts_in_overhead: tl.tensor  # the range begins between two requests
    total: tl.tensor  # the length of the whole sequence
    is_too_long: tl.tensor  # the batch has too many KV tiles, and all ranges are empty


class Request(NamedTuple):
    """One request's sizes, and its extent in the sequence."""

    start: tl.tensor  # from `key_span`
    keys: tl.tensor  # 0 if the request has no token
    token: tl.tensor  # from `token_span`
    tokens: tl.tensor
    length: tl.tensor  # the length of one sweep, in a Cursor's units
    sweeps: tl.tensor
    q_tiles: tl.tensor  # for each KV head
    is_folded: tl.tensor
    cost: tl.tensor  # of one KV tile
    fault: tl.tensor  # the Fault of its index tensors, or 0


class _Extent(NamedTuple):
    """What decides the keys that a request's tokens see."""

    request: tl.tensor
    keys: tl.tensor
    tokens: tl.tensor
    low: tl.tensor  # from `first_key`


class WorkTile(NamedTuple):
    """One Q tile's part of a sweep.

    Its length is an estimate. The segment that ends it also takes any KV tiles beyond that length.
    """

    q_tile: QTile
    at: tl.tensor  # the cursor's offset in it
    length: tl.tensor


class Segment(NamedTuple):
    """A Q tile and a range of KV tiles: the part of a work tile that one CTA computes."""

    q_tile: QTile
    start: tl.tensor  # from `key_span`
    keys: tl.tensor  # the request's number of keys, up to the Q tile's if that is a single token
    low: tl.tensor  # no row of the Q tile sees a key before this position
    first: tl.tensor  # the KV tiles are range(first, stop), which may be empty
    stop: tl.tensor
    slot: tl.tensor  # the scratch slot of its first chunk, or -1 if its result is final
    chunks: tl.tensor
    chunk_bits: tl.tensor  # log2 of the KV tiles in a chunk, in the batch-invariant mode


# The length of a request in the sequence.


@triton.jit
def _tiles_seen(partition: Partition, extent: _Extent, span: tl.tuple) -> tuple:
    """Return the range of KV tiles that tokens span[0] to span[1] see, and their first key."""
    low = visible_start(partition.queries, extent.keys, extent.tokens, span[0], extent.low)
    high = visible_stop(partition.queries, extent.keys, extent.tokens, span[1], extent.request)
    first = (low.to(tl.uint32) // partition.block_n).to(tl.int32)
    stop = ((high + (partition.block_n - 1)).to(tl.uint32) // partition.block_n).to(tl.int32)
    return first, tl.where(high > low, stop, first), low


@triton.jit
def _estimate(partition: Partition, extent: _Extent, HALVES: tl.constexpr) -> tl.tensor:
    """Estimate the KV tiles of a request's first, middle or last Q tile: HALVES is 0, 1 or 2."""
    each = tl.minimum(extent.tokens, partition.queries.q_tile_tokens)
    token = (extent.tokens - each) * HALVES >> 1
    first, stop, _ = _tiles_seen(partition, extent, (token, token + each - 1))
    return tl.maximum(stop - first, 1)


@triton.jit
def _lengths(partition: Partition, extent: _Extent) -> tuple:
    """Estimate the most KV tiles that one Q tile sees, and the most that a folded pair sees."""
    head = _estimate(partition, extent, 0)
    tail = _estimate(partition, extent, 2)
    tiles, pair = tl.maximum(head, tail), head + tail
    if partition.queries.left is not None:
        middle = _estimate(partition, extent, 1)
        tiles, pair = tl.maximum(tiles, middle), tl.maximum(pair, 2 * middle)
    return tiles, pair


@triton.jit
def _sweeps(partition: Partition, per_head: tl.tensor) -> tl.tensor:
    """Return the sweeps in which a CTA group covers `per_head` Q tiles or pairs of each KV head."""
    total = per_head * partition.queries.kv_heads.value + (partition.ctas_per_group.value - 1)
    return tl.maximum(divide(total, partition.ctas_per_group)[0], 1)


@triton.jit
def request_at(partition: Partition, request: tl.tensor) -> Request:
    """Read a request's sizes, and fold its sweeps if that makes it shorter.

    Even an empty request has one KV tile, so that some CTA writes its zeros.
    """
    if partition.queries.pass_over != "groups":
        start, keys, key_fault = key_span(partition.requests, request)
        token, tokens, fault = token_span(partition.requests, partition.queries, request)
        fault = tl.where((fault == 0) & (tokens > 0), key_fault, fault)
    else:
        token, tokens, start, _, keys = group_at(partition.queries.prefixes, request)
        fault = request * 0
    sweeps, q_tiles, cost = request * 0 + 1, request * 0 + 1, request * 0 + 1
    is_folded = request < 0
    if partition.requests.q_indptr is not None or not partition.queries.single:
        keys = tl.where(tokens > 0, keys, 0)
    if partition.queries.single:
        if not partition.has_one_q_tile:
            sweeps, q_tiles = tl.maximum(tokens, 1), tokens
        tiles = (tl.maximum(keys - 1, 0).to(tl.uint32) // partition.block_n).to(tl.int32) + 1
        if partition.queries.pass_over == "own keys" or partition.requests.extra is not None:
            low = first_key(partition.requests, partition.queries, request)
            tiles = tl.maximum(tiles - low // partition.block_n, 1)
    else:
        low = first_key(partition.requests, partition.queries, request)
        extent = _Extent(request, keys, tokens, low)
        if not partition.has_one_q_tile:
            q_tiles = q_tiles_per_kv_head(partition.queries, tokens)
            sweeps = _sweeps(partition, q_tiles)
        FOLDS_FROM: tl.constexpr = PREFILL_ROWS * partition.queries.packed_heads
        if partition.has_one_q_tile or partition.queries.block_m < FOLDS_FROM:
            first, stop, _ = _tiles_seen(partition, extent, (0, tokens - 1))
            tiles = tl.maximum(stop - first, 1)
        else:
            tiles, pair = _lengths(partition, extent)
            if partition.small_work is not None:
                tiles += partition.small_work.overhead
                pair += 2 * partition.small_work.overhead
            folded = _sweeps(partition, (q_tiles + 1) >> 1)
            is_folded = folded * pair < sweeps * tiles
            if partition.small_work is not None:  # pairs of a few Q tiles would leave CTAs idle
                most = tl.minimum(sweeps, MAX_CTAS + 1) * partition.requests.size
                is_folded &= most > partition.cta_groups.value
            if partition.request_slots is not None:  # fold only what is never cut into chunks
                is_folded &= 2 * q_tiles * partition.queries.kv_heads.value > MAX_CHUNKS
            tiles, sweeps = tl.where(is_folded, pair, tiles), tl.where(is_folded, folded, sweeps)
    if partition.costs is not None:
        is_prefill = tokens * partition.queries.group.value > DECODE_ROWS
        cost = tl.where(is_prefill, partition.costs[0], partition.costs[1])
    length = tiles * cost
    return Request(start, keys, token, tokens, length, sweeps, q_tiles, is_folded, cost, fault)


@triton.jit
def _request_count(partition: Partition) -> tl.tensor:
    count = partition.requests.size
    if partition.queries.pass_over == "groups":
        count = group_count(partition.queries.prefixes)
    return count


@triton.jit
def _tile_counts(partition: Partition, nth: tl.tensor) -> tl.tensor:
    """Return the lengths of requests `nth` in the sequence, or 0 past the end of the batch."""
    request = request_at(partition, nth)
    tiles = request.length
    if not partition.has_one_q_tile:
        tiles = tl.minimum(tiles.to(tl.int64) * request.sweeps, _SATURATED).to(tl.int32)
    return tl.where(nth < _request_count(partition), tiles, 0)


# Work tiles, and their chunks and scratch slots.


@triton.jit
def kv_tiles_of(partition: Partition, request: Request, q_tile: QTile) -> tuple:
    """Return `_tiles_seen` for a Q tile. A Q tile without rows has no KV tiles."""
    first_token = row_coords(partition.queries, q_tile, q_tile.row * 0)[0]
    span = first_token, last_token(partition.queries, q_tile)
    low = first_key(partition.requests, partition.queries, q_tile.request)
    extent = _Extent(q_tile.request, request.keys, request.tokens, low)
    first, stop, low = _tiles_seen(partition, extent, span)
    return first, tl.where(live_rows(partition.queries, q_tile) > 0, stop, first), low


@triton.jit
def _q_tile(
    partition: Partition, cursor: Cursor, request: Request, kv_head: tl.tensor, nth: tl.tensor
) -> QTile:
    """Return a KV head's `nth` Q tile. A CTA that the last sweep leaves over gets no rows."""
    is_live = kv_head < partition.queries.kv_heads.value
    row = tl.where(is_live, nth, request.q_tiles) * partition.queries.block_m
    return QTile(cursor.request, request.token, request.tokens, tl.where(is_live, kv_head, 0), row)


@triton.jit
def work_tile_at(
    partition: Partition, cursor: Cursor, request: Request, cta: tl.tensor
) -> WorkTile:
    """Return the work tile that a CTA has at the cursor.

    In a folded sweep, the Q tile from the back comes before `fold`, and the one from the front
    after it. The middle one of an odd number is paired with a Q tile without rows.
    """
    kv_head, nth, at, length = cta * 0, cta * 0, cursor.tile, request.length
    if not partition.has_one_q_tile:
        if at >= length:
            kv_head, at = at // length * partition.ctas_per_group.value, at % length
    if not partition.has_one_q_tile and not partition.queries.single:
        kv_head += divide(cta, partition.ctas_per_group)[1]
        rounded_up = request.q_tiles + request.is_folded.to(tl.int32)
        per_head = rounded_up >> request.is_folded.to(tl.int32)  # Q tiles, or pairs of them
        if per_head > 1:
            kv_head, nth = kv_head // per_head, kv_head % per_head
        if request.is_folded:
            back = request.q_tiles - 1 - nth
            from_back = _q_tile(partition, cursor, request, kv_head, back)
            first, stop, _ = kv_tiles_of(partition, request, from_back)
            tiles = tl.maximum(stop - first, 1)
            if partition.small_work is not None:
                tiles += partition.small_work.overhead
            fold = tl.minimum(tiles * request.cost, length - 1)
            nth = tl.where(at < fold, back, tl.where(nth == back, request.q_tiles, nth))
            offset = tl.where(at < fold, at, at - fold)
            at, length = offset, tl.where(at < fold, fold, length - fold)
    if partition.queries.single:  # `kv_head` has counted the sweeps, of which each token has one
        token, tokens = request.token + kv_head, tl.minimum(request.tokens, 1)
        q_tile = QTile(cursor.request, token, tokens, cta * 0, cta * 0)
    else:
        q_tile = _q_tile(partition, cursor, request, kv_head, nth)
    return WorkTile(q_tile, at, length)


@triton.jit
def is_whole(partition: Partition, request: Request, work_tile: WorkTile) -> tl.tensor:
    """Return whether a work tile is too small to be cut, in a Partition with `small_work`."""
    return work_tile.length <= partition.small_work.longest_whole * request.cost


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def chunks_of(partition: Partition, request: Request) -> tuple:
    """Return log2 of the KV tiles in a batch-invariant chunk, and the chunks of each Q tile.

    Short chunks spread a lone request over the GPU, and long ones spare a large batch traffic to
    scratch. A size that grows as the square root of the length serves both.
    """
    LEAST: tl.constexpr = max(LEAST_CHUNK_KEYS // partition.block_n, 1)
    q_tiles = tl.minimum(request.q_tiles * partition.queries.kv_heads.value, MAX_CHUNKS)
    bits, count = request.length * 0 + _log2(LEAST), (request.length - 1) // LEAST + 1
    while (count > 1) & (
        (count * SQUARE > partition.block_n << bits) | (count * q_tiles > MAX_CHUNKS)
    ):
        bits, count = bits + 1, (count + 1) >> 1
    return bits, count


@triton.jit
def _chunk_end(work_tile: WorkTile, bits: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Return the first chunk boundary at or after offset `stop`, or the work tile's end."""
    return tl.minimum((((stop - 1) >> bits) + 1) << bits, work_tile.length)


@triton.jit
def chunk_slot(partition: Partition, q_tile: QTile, chunks: tl.tensor) -> tl.tensor:
    """Return the scratch slot of a Q tile's first chunk. Its other chunks have the next slots."""
    index = q_tile.row // partition.queries.block_m
    nth = index * partition.queries.kv_heads.value + q_tile.kv_head
    return q_tile.request * partition.request_slots + nth * chunks


@triton.jit
def partial_slot(cta: tl.tensor, starts_work_tile: tl.tensor) -> tl.tensor:
    """Return the scratch slot of a CTA's partial result, in the default mode.

    Two slots suffice: a range continues at most one work tile, and leaves at most one new work tile
    unfinished.
    """
    return 2 * cta + starts_work_tile.to(tl.int32)


@triton.jit
def _shared_slot(
    partition: Partition,
    prefixes: Prefixes,
    request: Request,
    work: WorkTile,
    stop: tl.tensor,
    slot: tl.tensor,
) -> tl.tensor:
    """Return the slot of a segment that ends at `stop`, and note its run if a merge needs that."""
    q_tile, token = work.q_tile, request.token
    is_shared = live_rows(partition.queries, q_tile) > 0
    if partition.queries.pass_over == "own keys":
        token = place_at(prefixes, q_tile.request, 0)[1]
        is_shared &= shared_keys(prefixes, q_tile.request) > 0
    tokens = token * partition.queries.kv_heads.value + q_tile.kv_head * request.tokens
    home = (tokens + q_tile.token - request.token) * partition.queries.group.value + q_tile.row
    run = prefixes.notes + prefixes.runs_at + 2 * home
    tl.store(run, tl.program_id(0), is_shared & (work.at == 0))
    tl.store(run + 1, tl.program_id(0), is_shared & (stop == work.length))
    return tl.where(is_shared & (work.at == 0), home + 2 * partition.ctas, slot)


@triton.jit
def _advance(partition: Partition, cursor: Cursor, request: Request, tiles: tl.tensor) -> Cursor:
    """Move the cursor on by `tiles`. From a request's end it goes to the range's next request."""
    is_done = cursor.tile + tiles == request.length * request.sweeps
    tile = tl.where(is_done, 0, cursor.tile + tiles)
    nth, left = cursor.request + is_done.to(tl.int32), cursor.left - tiles
    if partition.round_robin is not None:
        if partition.round_robin > 0:
            nth = cursor.request + tl.where(is_done, partition.cta_groups.value, 0)
            left = tl.where(nth < partition.requests.size, ENDLESS, 0)
    return Cursor(nth, tile, left)


# Finding a CTA's work range.


@triton.jit
def _share(partition: Partition, total: tl.tensor, are_equal: tl.tensor) -> tl.tensor:
    """Return the length of a full work range.

    The partial results of a large Q tile cost as much as several KV tiles. So if all requests have
    equal work, the ranges grow by up to 3% where they then hold whole requests. With
    `small_work` they grow to whole sweeps instead, by up to what a cut costs.
    """
    share = divide(total + (partition.cta_groups.value - 1), partition.cta_groups)[0]
    if partition.small_work is not None:
        if are_equal:
            request = request_at(partition, total * 0)
            whole = tl.cdiv(share, request.length) * request.length
            is_near = whole - share <= partition.small_work.longest_whole * request.cost
            share = tl.where(is_near, whole, share)
    elif partition.queries.block_m >= PREFILL_ROWS and partition.request_slots is None:
        size = tl.maximum(_request_count(partition), 1)
        each = total // size
        whole = each * divide(size + (partition.cta_groups.value - 1), partition.cta_groups)[0]
        is_near = whole - share <= tl.minimum(share // SPARE_PART, SPARE_TILES)
        share = tl.where(are_equal & is_near, whole, share)
    return share


@triton.jit
def _add_requests(
    found: WorkRange, tiles: tl.tensor, ends: tl.tensor, overhead: tl.tensor
) -> WorkRange:
    """Update a work range with some consecutive requests, whose `ends` count from its start.

    Requests that end before the range move its cursor on, and KV tiles within it add to `left`.
    """
    is_behind = ends <= 0
    before = tl.maximum(tiles - tl.maximum(ends, 0), 0)
    within = tl.maximum(tl.minimum(ends, found.share) - tl.maximum(ends - tiles, 0), 0)
    cursor = Cursor(
        found.cursor.request + tl.sum(is_behind.to(tl.int32), 0),
        found.cursor.tile + tl.sum(tl.where(is_behind, 0, before), 0),
        found.cursor.left + tl.sum(within, 0),
    )
    in_overhead = tl.max((is_behind & (ends + overhead > 0)).to(tl.int32), 0) > 0
    in_overhead = found.starts_in_overhead | in_overhead
    return WorkRange(cursor, found.share, in_overhead, found.total, found.is_too_long)


@triton.jit
def _scan_for_range(partition: Partition, scan: tl.tensor, cta: tl.tensor) -> WorkRange:
    """Find a work range in two passes over the lengths: one for the total, and a prefix sum."""
    STEP: tl.constexpr = scan.shape[0]
    size, zero = _request_count(partition), cta * 0
    tiles = _tile_counts(partition, scan)
    scanned, longest = tl.sum(tiles, 0), tl.max(tiles, 0)
    total, high = scanned, zero
    if partition.requests.fault_flags is not None and longest >> _LOW_BITS > 0:
        high = tl.sum(tiles >> _LOW_BITS, 0)
    for others in range(STEP, size, STEP):
        more = _tile_counts(partition, others + scan)
        total, longest = total + tl.sum(more, 0), tl.maximum(longest, tl.max(more, 0))
        if partition.requests.fault_flags is not None and longest >> _LOW_BITS > 0:
            high += tl.sum(more >> _LOW_BITS, 0)
    are_equal = longest.to(tl.int64) * size == total
    is_free = are_equal | (total <= partition.cta_groups.value)
    overhead = tl.where(is_free, 0, partition.request_overhead)
    total += (size - 1) * overhead
    share = _share(partition, total, are_equal)

    # `at` is where the requests at hand start, relative to the start of the work range.
    at = -divide(cta, partition.ctas_per_group)[0] * share
    work_range = WorkRange(Cursor(zero, zero, zero), share, zero < 0, total, high > _MOST_HIGH)
    ends = at + scan * overhead + tl.cumsum(tiles, 0)
    work_range = _add_requests(work_range, tiles, ends, overhead)
    first, at = zero + STEP, at + scanned + STEP * overhead
    while (first < size) & (at < share):
        tiles = _tile_counts(partition, first + scan)
        more_ends = at + scan * overhead + tl.cumsum(tiles, 0)
        work_range = _add_requests(work_range, tiles, more_ends, overhead)
        first, at = first + STEP, at + tl.sum(tiles, 0) + STEP * overhead
    cursor = work_range.cursor
    if partition.request_slots is not None:  # a chunk under way belongs to the previous range
        found = request_at(partition, cursor.request)
        work_tile = work_tile_at(partition, cursor, found, cta)
        stop = _chunk_end(work_tile, chunks_of(partition, found)[0], work_tile.at)
        cursor = _advance(partition, cursor, found, tl.maximum(stop - work_tile.at, 0))
    cursor = Cursor(cursor.request, cursor.tile, tl.where(work_range.is_too_long, 0, cursor.left))
    return WorkRange(cursor, share, work_range.starts_in_overhead, total, work_range.is_too_long)


@triton.jit
def _scan_by_size(partition: Partition, scans: tl.tuple, cta: tl.tensor) -> WorkRange:
    """Use the short scan if the batch fits it, which saves 0.4 us on an H200."""
    if len(scans) == 1 or partition.requests.size <= scans[0].shape[0]:
        work_range = _scan_for_range(partition, scans[0], cta)
    else:
        work_range = _scan_for_range(partition, scans[1], cta)
    return work_range


@triton.jit
def portable_scans() -> tuple:
    """Return Triton's `scans` for `find_work_range`. The first fits a warp and needs no barrier."""
    return tl.arange(0, 32), tl.arange(0, SCAN)


@triton.jit
def find_work_range(partition: Partition, scans: tl.tuple, cta: tl.tensor) -> WorkRange:
    """Return the work range of a CTA's group.

    `scans` holds a short arange and arange(SCAN), or only the one that suits the batch's size. A
    sparse selection without lengths needs no scan, since a range's start follows by division.
    """
    if partition.round_robin is None:
        work_range = _scan_by_size(partition, scans, cta)
    elif partition.round_robin > 0:
        cta_group = divide(cta, partition.ctas_per_group)[0]
        has_work = (cta_group < partition.cta_groups.value) & (cta_group < partition.requests.size)
        zero = cta_group * 0
        at_request = Cursor(cta_group, zero, tl.where(has_work, ENDLESS, 0))
        work_range = WorkRange(at_request, zero, cta_group < 0, zero, cta_group < 0)
    elif partition.requests.kv_lens is None and partition.requests.extra_lens is None:
        # All requests have the same length.
        each = tl.maximum(_tile_counts(partition, cta * 0), 1)
        total = each * partition.requests.size
        share = _share(partition, total, each > 0)
        tile = divide(cta, partition.ctas_per_group)[0] * share
        left = tl.minimum(share, total - tile)
        at_tile = Cursor(tile // each, tile % each, left)
        work_range = WorkRange(at_tile, share, tile < 0, total, tile < 0)
    else:
        work_range = _scan_by_size(partition, scans, cta)
    return work_range


# Walking a work range.


@triton.jit
def enter_request(partition: Partition, cursor: Cursor) -> Request:
    """Return the request at the cursor. One with a fault sets the CTA's fault flag."""
    request = request_at(partition, cursor.request)
    if partition.requests.fault_flags is not None:
        tl.store(partition.requests.fault_flags + tl.program_id(0), FAULT_FLAG, request.fault != 0)
    return request


@triton.jit
def next_segment(partition: Partition, cursor: Cursor) -> tuple:
    """Return this CTA's segment at the cursor, and the cursor after it."""
    return segment_in(partition, cursor, enter_request(partition, cursor))


@triton.jit
def segment_in(partition: Partition, cursor: Cursor, request: Request) -> tuple:
    """Do `next_segment` for a caller that has the request at the cursor."""
    work = work_tile_at(partition, cursor, request, tl.program_id(0))
    first = work.at
    if partition.request_slots is None:
        stop = tl.minimum(work.length, first + cursor.left)
        slot = tl.where(stop - first == work.length, -1, partial_slot(tl.program_id(0), first == 0))
        bits, chunks = first * 0, first * 0 + 1
        if partition.small_work is not None:
            if is_whole(partition, request, work):  # if it is under way, this CTA gets no rows
                nth, token, tokens, kv_head, row = work.q_tile
                row = tl.where(first > 0, request.q_tiles * partition.queries.block_m, row)
                work = WorkTile(QTile(nth, token, tokens, kv_head, row), first, work.length)
                stop, slot = work.length, first * 0 - 1
        if partition.queries.pass_over is not None:
            slot = _shared_slot(partition, partition.queries.prefixes, request, work, stop, slot)
    else:
        bits, count = chunks_of(partition, request)
        stop = _chunk_end(work, bits, first + cursor.left)
        slot = tl.where(count == 1, -1, chunk_slot(partition, work.q_tile, count) + (first >> bits))
        chunks = ((stop - first - 1) >> bits) + 1
    cursor, low = _advance(partition, cursor, request, stop - first), first * 0
    keys = request.keys
    if not partition.queries.single:
        begin, end, low = kv_tiles_of(partition, request, work.q_tile)
        first = tl.minimum(begin + first // request.cost, end)
        stop = tl.where(stop == work.length, end, tl.minimum(begin + stop // request.cost, end))
    elif not partition.has_one_q_tile:
        later = request.token + request.tokens - (work.q_tile.token + work.q_tile.tokens)
        keys = tl.maximum(keys - later, 0)
    if partition.queries.single and (
        partition.queries.pass_over == "own keys" or partition.requests.extra is not None
    ):
        low = first_key(partition.requests, partition.queries, work.q_tile.request)
        first, stop = first + low // partition.block_n, stop + low // partition.block_n
    return Segment(work.q_tile, request.start, keys, low, first, stop, slot, chunks, bits), cursor


@triton.jit
def chunk_at(partition: Partition, segment: Segment, nth: tl.tensor) -> Segment:
    """Return the part of a segment that makes one result, for nth in range(segment.chunks)."""
    first, stop, slot = segment.first, segment.stop, segment.slot
    if partition.request_slots is not None:
        first, slot = first + (nth << segment.chunk_bits), slot + nth
        if nth + 1 < segment.chunks:
            stop = tl.minimum(stop, first + (1 << segment.chunk_bits))
    q_tile, one, bits = segment.q_tile, first * 0 + 1, segment.chunk_bits
    return Segment(q_tile, segment.start, segment.keys, segment.low, first, stop, slot, one, bits)
