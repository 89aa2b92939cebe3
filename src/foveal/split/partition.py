"""The split-KV partition, which every program works out on the device from the real lengths.

The tiles of all requests form one sequence, dealt out in equal runs. The part of one request that
lies in one run is a segment. Only a run's first and last segment can be less than a whole request;
those leave a partial result in scratch, so the scratch depends on the number of programs alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from foveal._tile.locate import Requests, key_span, query_row

SCAN = tl.constexpr(256)  # requests whose lengths are read at once
MAX_PROGRAMS = tl.constexpr(512)  # the most partial results that the merge takes for one request


class Cursor(NamedTuple):
    """A place in a program's run."""

    request: tl.tensor
    tile: tl.tensor  # within the request
    left: tl.tensor  # tiles from here to the end of the run; not positive once it is over


class Segment(NamedTuple):
    row: tl.tensor  # as query_row gives it
    start: tl.tensor  # as key_span gives it
    first: tl.tensor  # its tiles are range(first, stop), counted within the request
    stop: tl.tensor
    keys: tl.tensor  # positions from here on are past the request's end
    slot: tl.tensor  # of its partial result, or -1 if it is the whole request


@triton.jit
def tile_count(length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """An empty request has one fully masked tile, so that some program writes its zeros."""
    return (tl.maximum(length - 1, 0).to(tl.uint32) // TILE).to(tl.int32) + 1


@triton.jit
def _tile_counts(requests: Requests, request: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    _, length = key_span(requests, request)
    return tl.where(request < requests.size, tile_count(length, TILE), 0)


@triton.jit
def find_run(
    requests: Requests,
    lane: tl.tensor,
    program: tl.tensor,
    PROGRAMS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:
    """Return the start of a program's run, and the tiles in a full run.

    `lane` is range(n), and n lengths are read at a time.
    """
    STEP: tl.constexpr = lane.shape[0]
    tiles = _tile_counts(requests, lane, TILE)
    total = tl.sum(tiles, 0)
    scanned = total
    for others in range(STEP, requests.size, STEP):
        total += tl.sum(_tile_counts(requests, others + lane, TILE), 0)
    share = ((total + PROGRAMS - 1).to(tl.uint32) // PROGRAMS).to(tl.int32)
    tile = program * share
    left = tl.minimum(share, total - tile)

    request = program * 0
    while (tile >= scanned) & (left > 0):
        tile -= scanned
        request += STEP
        tiles = _tile_counts(requests, request + lane, TILE)
        scanned = tl.sum(tiles, 0)
    behind = tl.cumsum(tiles, 0) <= tile
    request += tl.sum(behind.to(tl.int32), 0)
    return Cursor(request, tile - tl.sum(tl.where(behind, tiles, 0), 0), left), share


@triton.jit
def partial_slot(program: tl.tensor, starts_request: tl.tensor) -> tl.tensor:
    """A run continues at most one request and leaves at most one new request unfinished."""
    return 2 * program + starts_request.to(tl.int32)


@triton.jit
def next_segment(requests: Requests, cursor: Cursor, TILE: tl.constexpr) -> tuple:
    """Return the segment at the cursor, and the cursor behind it."""
    request, first, left = cursor
    start, length = key_span(requests, request)
    count = tile_count(length, TILE)
    stop = tl.minimum(count, first + left)
    slot = tl.where(stop - first == count, -1, partial_slot(tl.program_id(0), first == 0))
    segment = Segment(query_row(requests, request), start, first, stop, length, slot)
    return segment, Cursor(request + 1, first * 0, left - (stop - first))
