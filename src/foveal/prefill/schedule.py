"""The order in which blocks of rows are taken.

An item is one block of one head of one request. Items come in sections of neighbouring heads,
whose keys fit the L2 cache together, and within a section the blocks with the most keys come first.
So the last items are short, and all processors end together.

A ragged batch is taken in lots of requests, each from the longest down. Rows of no request count as
two more requests, without keys, so that they are written like any others. For programs that take
one item each, a small kernel first lists the blocks.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal._runtime.arguments import SCRATCH, Pointer
from foveal._runtime.launch import Launch
from foveal._tile.locate import entry
from foveal._tile.ptx import release_next_kernel, wait_for_previous_kernel

_WORDS = tl.constexpr(8)  # of a slot in the list, and of the header before it
_TAKEN, _SLOTS = tl.constexpr(0), tl.constexpr(1)  # the header's
_SORTED = tl.constexpr(32)  # requests that are put in order together


class Schedule(NamedTuple):
    block: Any  # constexpr: rows
    section: Any  # about how many items of one KV head each make a section
    requests: Any
    heads: Any
    group: Any  # neighbouring heads that read the same keys
    rows: Any  # of each request, or of all if the batch is ragged
    keys: Any  # likewise
    row_indptr: Any  # View, or None if the batch is dense
    key_indptr: Any
    words: Any  # pointer to the header and the list, or None if neither is needed

    @property
    def slots(self) -> int:
        """The most blocks that one head can have."""
        if self.row_indptr is None:
            return self.requests * triton.cdiv(self.rows, self.block.value)
        return min(self.rows // self.block.value + self.requests + 2, self.rows)

    @property
    def most_items(self) -> int:
        return self.slots * self.heads

    @property
    def scratch_bytes(self) -> int:
        """At the start of scratch. It keeps what follows aligned to 128 bytes."""
        listed = 0 if self.row_indptr is None else self.slots
        return 0 if self.words is None else triton.cdiv(4 * _WORDS.value * (1 + listed), 128) * 128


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


@triton.jit
def range_at(schedule: Schedule, nth: tl.tensor) -> tuple:
    """An Item's request, row start, rows, key start and keys, for a ragged batch's ranges of rows.

    Ranges 1 to `requests` are requests, 0 and the next are of none, and all others are empty.
    """
    request, size = nth - 1, schedule.requests
    is_request = (request >= 0) & (request < size)
    start = entry(schedule.row_indptr, request, (request >= 0) & (request <= size))
    stop = entry(schedule.row_indptr, nth, (nth >= 0) & (nth <= size))
    rows = tl.where(request == size, schedule.rows, stop) - start
    key_start = entry(schedule.key_indptr, request, is_request)
    keys = entry(schedule.key_indptr, nth, is_request) - key_start
    return tl.where(is_request, request, -1), start, rows, key_start, keys


@triton.jit
def _list_blocks(schedule: Schedule, first: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """List the blocks of some requests after `listed` others, and return how many there are now."""
    nth = first + tl.arange(0, _SORTED)
    request, start, rows, key_start, keys = range_at(schedule, nth)
    blocks = tl.cdiv(rows, schedule.block)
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
def order_blocks_kernel(schedule: Schedule, EARLY: tl.constexpr) -> None:
    if EARLY:
        wait_for_previous_kernel()
        release_next_kernel()
    tl.store(schedule.words + _TAKEN, 0)
    if schedule.row_indptr is not None:
        listed = 0
        for first in range(0, schedule.requests + 2, _SORTED):
            listed = _list_blocks(schedule, first, listed)
        tl.store(schedule.words + _SLOTS, listed)


def order_launches(schedule: Schedule, early: dict[str, Any]) -> tuple[Launch, ...]:
    """What must run before `item_at` and `taken`. `early` is `early_start`'s."""
    if schedule.words is None:
        return ()
    arguments = schedule, tl.constexpr(bool(early))
    return (Launch(order_blocks_kernel, 1, arguments, {"num_warps": 4, **early}),)


@triton.jit
def taken(schedule: Schedule) -> tl.tensor:
    """Pointer to a count that starts at 0, for programs that take items as they become free."""
    return schedule.words + _TAKEN


@triton.jit
def item_in(schedule: Schedule, found: tl.tuple, index: tl.tensor, is_live: tl.tensor) -> Item:
    """An item of one of `range_at`'s ranges, or of all a dense batch."""
    request, row_start, rows, key_start, keys = found
    blocks, lanes = tl.maximum(tl.cdiv(rows, schedule.block), 1), schedule.heads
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
        is_live = index < schedule.requests * heads * tl.cdiv(schedule.rows, schedule.block)
        found: tl.tuple = 0, 0, schedule.rows, 0, schedule.keys
    else:
        is_live = index // heads < tl.load(schedule.words + _SLOTS)
        record = schedule.words + (1 + index // heads).to(tl.int64) * _WORDS
        index -= tl.load(record, is_live, 0) * heads
        found = ()
        for at in tl.static_range(1, 6):
            found = found + (tl.load(record + at, is_live, 0),)
    return item_in(schedule, found, index, is_live)
