"""The tile scheduler of flash attention: the order in which CTAs take work tiles.

A work tile is one Q tile of one head of one request. The order is longest-first (LPT) with an L2
swizzle. Heads are divided into sections, which run one after another so that a section's K and V
can stay in the L2 cache. A section's size follows from the number of Q tiles, and not from the
cache's. Within a section, the Q tiles that see the most keys under a causal mask come first. So the
last work tiles are short, and all SMs finish together.

A ragged batch runs one request after another. Consecutive requests form a sort window, within which
the one with the most keys comes first. The rows before the first request and after the last count
as two more requests without keys, so that their results are written like any others. A "row range"
is a request or one of those two.

`flash_prepare_kernel` runs first if the batch is ragged or the CTAs are persistent. For persistent
CTAs it zeroes the work counter, and for CTAs that take one work tile each it lists a ragged batch's
Q tiles. It also checks the offsets. If a request's offsets are bad, or another request claims its
rows too, it writes NaN to those rows, and the request then has no work tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import (
    Written,
    contested_rows,
    is_contested,
    is_range,
    poison_requests,
    poison_rows,
)
from foveal.backends.common.paged_kv import entry
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait
from foveal.runtime.arguments import ERROR_WORD, scratch_pointer
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv, minimum

# Scratch holds a header, and then the list, with an entry for each Q tile of one head.
_ENTRY_WORDS = tl.constexpr(8)  # the int32s of an entry, and of the header
# The header holds the work counter, the length of the list, and the two ends of `contested_rows`.
_COUNTER, _LISTED, _CONTESTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_SORT_WINDOW = tl.constexpr(32)  # the requests that the prepare kernel sorts at a time


class FlashSchedule(NamedTuple):
    """All that a CTA needs to turn an index into a work tile."""

    block_m: Any  # constexpr
    l2_swizzle: Any  # about how many work tiles a section has, divided by `group`
    requests: Any
    heads: Any
    group: Any  # the number of neighbouring heads that read the same keys
    rows: Any  # of each request if the batch is dense, or of all requests if it is ragged
    keys: Any  # counted like `rows`
    row_indptr: Any  # View, or None if the batch is dense
    key_indptr: Any
    scratch: Any  # pointer to the header and the list, or None if neither is needed
    has_list: Any  # constexpr
    is_transposed: Any = None  # constexpr: True for dK and dV, where keys and tokens swap roles

    @property
    def max_q_tiles(self) -> int:
        """The most Q tiles that one head can have, whatever the offsets hold."""
        if self.row_indptr is None:
            return self.requests * cdiv(self.rows, self.block_m.value)
        return minimum(self.rows // self.block_m.value + self.requests + 2, self.rows)

    @property
    def max_work_tiles(self) -> int:
        return self.max_q_tiles * self.heads

    @property
    def scratch_bytes(self) -> int:
        """The bytes at the start of scratch, rounded up so that what follows is aligned to 128."""
        listed = self.max_q_tiles if self.has_list.value else 0
        return 0 if self.scratch is None else cdiv(4 * _ENTRY_WORDS.value * (1 + listed), 128) * 128


SCHEDULE_SCRATCH = scratch_pointer(torch.int32)


class WorkTileInfo(NamedTuple):
    """Which Q tile of which head a work tile is, and where its request lies."""

    is_live: tl.tensor  # false past the last work tile, and then the other fields mean nothing
    request: tl.tensor  # -1 for rows of no request
    head: tl.tensor
    nth: tl.tensor  # the Q tile's rank in its request, where 0 is taken first
    row_start: tl.tensor  # the request's first row if the batch is ragged, or its index if dense
    rows: tl.tensor
    key_start: tl.tensor  # the request's first key if the batch is ragged, or its index if dense
    keys: tl.tensor


class FaultHandling(NamedTuple):
    """What the prepare kernel does about bad offsets."""

    written: Any  # the results to fill with NaN: a tuple of Written with the schedule's rows
    poisons_all: Any  # constexpr: any fault makes all rows NaN, and not only its request's
    errors: Any = ERROR_WORD


@triton.jit
def _offsets_of(schedule: FlashSchedule, request: tl.tensor) -> tuple:
    """Return a request's first and last offset among the rows, and among the keys."""
    live = (request >= 0) & (request < schedule.requests)
    return (
        entry(schedule.row_indptr, request, live), entry(schedule.row_indptr, request + 1, live),
        entry(schedule.key_indptr, request, live), entry(schedule.key_indptr, request + 1, live),
    )  # fmt: skip


@triton.jit
def _fault_of(schedule: FlashSchedule, request: tl.tensor, _: tl.tensor = None) -> tl.tensor:
    """Return the fault in a request's offsets, or 0. `poison_requests` passes the last argument."""
    start, stop, key_start, key_stop = _offsets_of(schedule, request)
    OF_ROWS: tl.constexpr = faults.KV_INDPTR if schedule.is_transposed else faults.Q_INDPTR
    OF_KEYS: tl.constexpr = faults.Q_INDPTR if schedule.is_transposed else faults.KV_INDPTR
    fault = tl.where(is_range(key_start, key_stop, schedule.keys), 0, OF_KEYS)
    return tl.where(is_range(start, stop, schedule.rows), fault, OF_ROWS)


@triton.jit
def range_at(schedule: FlashSchedule, nth: tl.tensor) -> tuple:
    """Return the request, row start, rows, key start and keys of a ragged batch's nth row range.

    Ranges 1 to `requests` are the requests. Range 0 has the rows before them, and range
    `requests + 1` those after them. All other ranges are empty, as are those with bad offsets.
    """
    request, size = nth - 1, schedule.requests
    is_request = (request >= 0) & (request < size)
    low, high = tl.load(schedule.scratch + _CONTESTED), tl.load(schedule.scratch + _CONTESTED + 1)
    start = entry(schedule.row_indptr, request, (request >= 0) & (request <= size) & (size > 0))
    stop = entry(schedule.row_indptr, nth, (nth >= 0) & (nth <= size) & (size > 0))
    stop = tl.where(request == size, schedule.rows, stop)
    key_start = entry(schedule.key_indptr, request, is_request)
    key_stop = entry(schedule.key_indptr, nth, is_request)
    is_sound = is_range(start, stop, schedule.rows) & is_range(key_start, key_stop, schedule.keys)
    start = tl.where(request == size, tl.maximum(start, high), start)
    stop = tl.where(request < 0, tl.minimum(stop, low), stop)
    is_sound &= ~is_contested(start, stop, (low, high))
    rows, keys = tl.where(is_sound, stop - start, 0), tl.where(is_sound, key_stop - key_start, 0)
    return tl.where(is_request, request, -1), start, rows, key_start, keys


@triton.jit
def _list_q_tiles(schedule: FlashSchedule, first: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """List one sort window's Q tiles after `listed` others, and return the list's new length."""
    nth = first + tl.arange(0, _SORT_WINDOW)
    request, start, rows, key_start, keys = range_at(schedule, nth)
    q_tiles = tl.cdiv(rows, schedule.block_m)
    is_tied = (keys[None, :] == keys[:, None]) & (nth[None, :] < nth[:, None])
    is_before = (keys[None, :] > keys[:, None]) | is_tied
    slot = listed + tl.sum(tl.where(is_before, q_tiles[None, :], 0), 1)
    fields = slot, request, start, rows, key_start, keys
    word = tl.arange(0, _ENTRY_WORDS)[None, None, :]
    record = tl.zeros([_SORT_WINDOW, 1, _ENTRY_WORDS], tl.int32)
    for at in tl.static_range(len(fields)):
        record = tl.where(word == at, fields[at][:, None, None], record)
    for base in range(0, tl.max(q_tiles), 4):
        q_tile = base + tl.arange(0, 4)[None, :, None]
        pointers = (
            schedule.scratch + (1 + slot[:, None, None] + q_tile).to(tl.int64) * _ENTRY_WORDS + word
        )
        tl.store(pointers, record, q_tile < q_tiles[:, None, None])
    return listed + tl.sum(q_tiles)


@triton.jit
def _check_offsets(schedule: FlashSchedule, handling: FaultHandling) -> None:
    """Report and poison the requests with bad offsets, and store the range of contested rows."""
    iota, zero = tl.arange(0, 512), tl.program_id(0) * 0
    found, rows = iota * 0, zero + schedule.rows
    for first in range(0, schedule.requests, iota.shape[0]):
        found |= _fault_of(schedule, first + iota)
    low, high = rows, zero
    if tl.max(found) > 0:
        poison_requests(
            schedule.row_indptr, schedule.requests, rows, _fault_of, schedule,
            handling.written, handling.errors, iota,
        )  # fmt: skip
        if handling.poisons_all:
            low, high = zero, rows
            poison_rows(handling.written, low, high, iota)
        else:
            low, high = contested_rows(schedule.row_indptr, schedule.requests, rows)
    tl.store(schedule.scratch + _CONTESTED, low)
    tl.store(schedule.scratch + _CONTESTED + 1, high)


@triton.jit
def flash_prepare_kernel(
    schedule: FlashSchedule, handling: FaultHandling, USE_PDL: tl.constexpr
) -> None:
    if USE_PDL:
        pdl_launch_dependents()
        pdl_wait()
    tl.store(schedule.scratch + _COUNTER, 0)
    if schedule.row_indptr is not None:
        _check_offsets(schedule, handling)
    if schedule.has_list:
        tl.debug_barrier()
        listed = 0
        for first in range(0, schedule.requests + 2, _SORT_WINDOW):
            listed = _list_q_tiles(schedule, first, listed)
        tl.store(schedule.scratch + _LISTED, listed)


def prepare_launches(
    schedule: FlashSchedule,
    pdl: dict[str, Any],
    written: tuple[Written, ...],
    is_backward: bool = False,
) -> tuple[Launch, ...]:
    """Return the launch, if any, that must precede `tile_info_at`, `range_at` and `work_counter`.

    `pdl` comes from `pdl_options`. In the backward pass a fault poisons all rows, because its two
    kernels would disagree on which requests are bad.
    """
    if schedule.scratch is None:
        return ()
    handling = FaultHandling(written, tl.constexpr(is_backward))
    arguments = schedule, None if schedule.row_indptr is None else handling, tl.constexpr(bool(pdl))
    return (Launch(flash_prepare_kernel, 1, arguments, {"num_warps": 4, **pdl}),)


@triton.jit
def work_counter(schedule: FlashSchedule) -> tl.tensor:
    """Return the pointer to the counter, initially 0, from which persistent CTAs take work."""
    return schedule.scratch + _COUNTER


@triton.jit
def tile_info_in(
    schedule: FlashSchedule, found: tl.tuple, index: tl.tensor, is_live: tl.tensor
) -> WorkTileInfo:
    """Return work tile `index` of a range `found` by `range_at`, or of a whole dense batch."""
    request, row_start, rows, key_start, keys = found
    q_tiles, all_heads = tl.maximum(tl.cdiv(rows, schedule.block_m), 1), schedule.heads
    if schedule.row_indptr is None:
        all_heads *= schedule.requests
    section_heads = tl.minimum(
        tl.maximum(schedule.l2_swizzle // q_tiles, 1) * schedule.group, all_heads
    )
    # Indices are counted back from the last work tile, so a partial section runs first, not last.
    left = tl.maximum(q_tiles * all_heads - 1 - index, 0)
    first_head = left // (section_heads * q_tiles) * section_heads
    within, width = left - first_head * q_tiles, tl.minimum(section_heads, all_heads - first_head)
    nth, head = q_tiles - 1 - within // width, first_head + within % width
    if schedule.row_indptr is None:
        request, head = head // schedule.heads, head % schedule.heads
        row_start, key_start = request, request
    return WorkTileInfo(is_live, request, head, nth, row_start, rows, key_start, keys)


@triton.jit
def tile_info_at(schedule: FlashSchedule, index: tl.tensor) -> WorkTileInfo:
    """Return work tile `index` of the batch. For a ragged batch it is read from the list."""
    heads = schedule.heads
    if schedule.row_indptr is None:
        is_live = index < schedule.requests * heads * tl.cdiv(schedule.rows, schedule.block_m)
        found: tl.tuple = 0, 0, schedule.rows, 0, schedule.keys
    else:
        is_live = index // heads < tl.load(schedule.scratch + _LISTED)
        record = schedule.scratch + (1 + index // heads).to(tl.int64) * _ENTRY_WORDS
        index -= tl.load(record, is_live, 0) * heads
        found = ()
        for at in tl.static_range(1, 6):
            found = found + (tl.load(record + at, is_live, 0),)
    return tile_info_in(schedule, found, index, is_live)
