"""The order in which blocks of rows are taken.

An item is one block of one head of one request. Items come in sections of neighbouring heads,
whose keys fit the L2 cache together, and within a section the blocks with the most keys come first.
So the last items are short, and all processors end together.

A ragged batch is taken in lots of requests, each from the longest down. Rows of no request count as
two more requests, without keys, so that they are written like any others. For programs that take
one item each, a small kernel first lists the blocks.

That kernel also checks the offsets. It writes NaN to the rows of requests whose offsets are bad, or
whose rows another request claims too, and those requests then have no items.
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
from foveal.runtime.arguments import ERROR_WORD, Pointer
from foveal.runtime.launch import Launch
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import cdiv, minimum

_WORDS = tl.constexpr(8)  # of a slot in the list, and of the header before it
# The header has the count of items taken, that of the list's slots, and `contested_rows`.
_TAKEN, _SLOTS, _CONTESTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_SORTED = tl.constexpr(32)  # requests that are put in order together


class Schedule(NamedTuple):
    block_m: Any  # constexpr: rows
    section: Any  # about how many items of one KV head each make a section
    requests: Any
    heads: Any
    group: Any  # neighbouring heads that read the same keys
    rows: Any  # of each request, or of all if the batch is ragged
    keys: Any  # likewise
    row_indptr: Any  # View, or None if the batch is dense
    key_indptr: Any
    words: Any  # pointer to the header and the list, or None if neither is needed
    has_list: Any  # constexpr
    is_turned: Any = None  # constexpr: True if the rows are keys, and the keys tokens

    @property
    def slots(self) -> int:
        """The most blocks that one head can have."""
        if self.row_indptr is None:
            return self.requests * cdiv(self.rows, self.block_m.value)
        return minimum(self.rows // self.block_m.value + self.requests + 2, self.rows)

    @property
    def most_items(self) -> int:
        return self.slots * self.heads

    @property
    def scratch_bytes(self) -> int:
        """At the start of scratch. It keeps what follows aligned to 128 bytes."""
        listed = self.slots if self.has_list.value else 0
        return 0 if self.words is None else cdiv(4 * _WORDS.value * (1 + listed), 128) * 128


WORDS = Pointer(SCRATCH, torch.int32, aligned=True)


class Item(NamedTuple):
    is_live: tl.tensor  # else it is past the last, and the rest means nothing
    request: tl.tensor  # -1 for rows of no request
    head: tl.tensor
    nth: tl.tensor  # of its request's blocks, in the order in which they are taken
    row_start: tl.tensor  # the request's first row if the batch is ragged, else its number
    rows: tl.tensor
    key_start: tl.tensor  # likewise
    keys: tl.tensor


class Audit(NamedTuple):
    """What the kernel that orders blocks needs to deal with bad offsets."""

    written: Any  # a tuple of Written, which have the schedule's rows
    spoils_all: Any  # constexpr: any fault makes all rows NaN
    errors: Any = ERROR_WORD


@triton.jit
def _spans(schedule: Schedule, request: tl.tensor) -> tuple:
    """Return a request's first and last offset among the rows, and among the keys."""
    live = (request >= 0) & (request < schedule.requests)
    return (
        entry(schedule.row_indptr, request, live), entry(schedule.row_indptr, request + 1, live),
        entry(schedule.key_indptr, request, live), entry(schedule.key_indptr, request + 1, live),
    )  # fmt: skip


@triton.jit
def _fault_of(schedule: Schedule, request: tl.tensor, _: tl.tensor = None) -> tl.tensor:
    start, stop, key_start, key_stop = _spans(schedule, request)
    OF_ROWS: tl.constexpr = faults.KV_INDPTR if schedule.is_turned else faults.Q_INDPTR
    OF_KEYS: tl.constexpr = faults.Q_INDPTR if schedule.is_turned else faults.KV_INDPTR
    fault = tl.where(is_range(key_start, key_stop, schedule.keys), 0, OF_KEYS)
    return tl.where(is_range(start, stop, schedule.rows), fault, OF_ROWS)


@triton.jit
def range_at(schedule: Schedule, nth: tl.tensor) -> tuple:
    """An Item's request, row start, rows, key start and keys, for a ragged batch's ranges of rows.

    Ranges 1 to `requests` are requests, 0 and the next are of none, and all others are empty.
    """
    request, size = nth - 1, schedule.requests
    is_request = (request >= 0) & (request < size)
    low, high = tl.load(schedule.words + _CONTESTED), tl.load(schedule.words + _CONTESTED + 1)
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
def _list_blocks(schedule: Schedule, first: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """List the blocks of some requests after `listed` others, and return how many there are now."""
    nth = first + tl.arange(0, _SORTED)
    request, start, rows, key_start, keys = range_at(schedule, nth)
    blocks = tl.cdiv(rows, schedule.block_m)
    is_tied = (keys[None, :] == keys[:, None]) & (nth[None, :] < nth[:, None])
    is_before = (keys[None, :] > keys[:, None]) | is_tied
    slot = listed + tl.sum(tl.where(is_before, blocks[None, :], 0), 1)
    fields = slot, request, start, rows, key_start, keys
    word = tl.arange(0, _WORDS)[None, None, :]
    record = tl.zeros([_SORTED, 1, _WORDS], tl.int32)
    for at in tl.static_range(len(fields)):
        record = tl.where(word == at, fields[at][:, None, None], record)
    for some in range(0, tl.max(blocks), 4):
        block = some + tl.arange(0, 4)[None, :, None]
        pointers = schedule.words + (1 + slot[:, None, None] + block).to(tl.int64) * _WORDS + word
        tl.store(pointers, record, block < blocks[:, None, None])
    return listed + tl.sum(blocks)


@triton.jit
def _audit(schedule: Schedule, audit: Audit) -> None:
    some, zero = tl.arange(0, 512), tl.program_id(0) * 0
    found, rows = some * 0, zero + schedule.rows
    for first in range(0, schedule.requests, some.shape[0]):
        found |= _fault_of(schedule, first + some)
    low, high = rows, zero
    if tl.max(found) > 0:
        poison_requests(
            schedule.row_indptr, schedule.requests, rows, _fault_of, schedule,
            audit.written, audit.errors, some,
        )  # fmt: skip
        if audit.spoils_all:
            low, high = zero, rows
            poison_rows(audit.written, low, high, some)
        else:
            low, high = contested_rows(schedule.row_indptr, schedule.requests, rows)
    tl.store(schedule.words + _CONTESTED, low)
    tl.store(schedule.words + _CONTESTED + 1, high)


@triton.jit
def order_blocks_kernel(schedule: Schedule, audit: Audit, USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        pdl_launch_dependents()
        pdl_wait()
    tl.store(schedule.words + _TAKEN, 0)
    if schedule.row_indptr is not None:
        _audit(schedule, audit)
    if schedule.has_list:
        tl.debug_barrier()
        listed = 0
        for first in range(0, schedule.requests + 2, _SORTED):
            listed = _list_blocks(schedule, first, listed)
        tl.store(schedule.words + _SLOTS, listed)


def order_launches(
    schedule: Schedule,
    pdl: dict[str, Any],
    written: tuple[Written, ...],
    is_backward: bool = False,
) -> tuple[Launch, ...]:
    """What must be done before `item_at`, `range_at` and `taken`. `early` is `pdl_options`'s.

    A backward pass's two kernels would disagree on which requests are bad, so there all are.
    """
    if schedule.words is None:
        return ()
    audit = Audit(written, tl.constexpr(is_backward))
    arguments = schedule, None if schedule.row_indptr is None else audit, tl.constexpr(bool(pdl))
    return (Launch(order_blocks_kernel, 1, arguments, {"num_warps": 4, **pdl}),)


@triton.jit
def taken(schedule: Schedule) -> tl.tensor:
    """Pointer to a count that starts at 0, for programs that take items as they become free."""
    return schedule.words + _TAKEN


@triton.jit
def item_in(schedule: Schedule, found: tl.tuple, index: tl.tensor, is_live: tl.tensor) -> Item:
    """An item of one of `range_at`'s ranges, or of all a dense batch."""
    request, row_start, rows, key_start, keys = found
    blocks, lanes = tl.maximum(tl.cdiv(rows, schedule.block_m), 1), schedule.heads
    if schedule.row_indptr is None:
        lanes *= schedule.requests
    each = tl.minimum(tl.maximum(schedule.section // blocks, 1) * schedule.group, lanes)
    # Counted from the end, so that the last section is a whole one.
    left = tl.maximum(blocks * lanes - 1 - index, 0)
    lane = left // (each * blocks) * each
    within, width = left - lane * blocks, tl.minimum(each, lanes - lane)
    nth, head = blocks - 1 - within // width, lane + within % width
    if schedule.row_indptr is None:
        request, head = head // schedule.heads, head % schedule.heads
        row_start, key_start = request, request
    return Item(is_live, request, head, nth, row_start, rows, key_start, keys)


@triton.jit
def item_at(schedule: Schedule, index: tl.tensor) -> Item:
    """For a ragged batch it reads the list."""
    heads = schedule.heads
    if schedule.row_indptr is None:
        is_live = index < schedule.requests * heads * tl.cdiv(schedule.rows, schedule.block_m)
        found: tl.tuple = 0, 0, schedule.rows, 0, schedule.keys
    else:
        is_live = index // heads < tl.load(schedule.words + _SLOTS)
        record = schedule.words + (1 + index // heads).to(tl.int64) * _WORDS
        index -= tl.load(record, is_live, 0) * heads
        found = ()
        for at in tl.static_range(1, 6):
            found = found + (tl.load(record + at, is_live, 0),)
    return item_in(schedule, found, index, is_live)
