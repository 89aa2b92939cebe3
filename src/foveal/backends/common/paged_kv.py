"""Where a request's keys are."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import is_range, is_within
from foveal.runtime.arguments import Divisor, View

MAX_KEYS = tl.constexpr(2**30)  # of a request: positions are 32-bit, with room for tiles past it
ALARM = tl.constexpr(1)


class Requests(NamedTuple):
    """A Batch as kernels see it: Views of its index tensors, or None.

    Ragged keys have `kv_indptr` alone and count as pages of one token, in order. A block table has
    `kv_lens` and a two-dimensional `table`; a page list has `kv_indptr` and a flat one. With
    `kv_lens` alone, page i is all of request i's cache.

    With a `pool`, the table is two-dimensional and has a slot for each key, which counts as a page
    of one token. A row is as long as the table, or as any `kv_lens` says if that is less.
    """

    q_indptr: Any
    kv_indptr: Any
    kv_lens: Any
    table: Any
    last_page_lens: Any
    size: Any  # how many requests there are
    entries: Any  # the length of the table's last axis
    page_size: Any  # a constexpr
    pages: Any = None  # of the cache; None with a pool
    room: Any = None  # the most that one of the `kv_lens` may be
    tokens: Any = None  # of q
    alarms: Any = None  # pointer to a byte for each CTA, as split/audit.py describes; or None
    added: Any = None  # keys that each request has beyond its `kv_lens`
    pool: Any = None  # the cache's slots; an entry outside range(pool) selects nothing
    pool_page: Any = None  # Divisor: the slots of a page, or None if all are evenly spaced
    sharing: Any = None  # Divisor: so many neighbouring requests have one of the `kv_lens`


@triton.jit
def divide(x: tl.tensor, by: Divisor) -> tuple:
    """The quotient and the remainder of an int32 that is not negative."""
    if by.factor is None:
        quotient = x.to(tl.uint32) // by.value
    else:
        product = x.to(tl.uint32).to(tl.uint64) * by.factor.to(tl.uint32).to(tl.uint64)
        quotient = product >> by.shift.to(tl.uint64)
    return quotient.to(tl.int32), x - quotient.to(tl.int32) * by.value


@triton.jit
def opaque_zero(count: tl.tensor) -> tl.tensor:
    """A zero that keeps the compiler from hoisting addresses out of a loop and spilling them."""
    return count >> 31


@triton.jit
def entry(x: View, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """x[index], or 0 where not `live`."""
    return tl.load(x.ptr + index.to(tl.int64) * x.stride[0], live, 0)


@triton.jit
def key_span(requests: Requests, request: tl.tensor) -> tuple:
    """Return where a request's pages start, its number of keys, and any Fault of those.

    It has no keys with a fault, or past the batch's end.
    """
    live, fault = request < requests.size, request * 0
    if requests.pool is not None:
        start, length = request, tl.where(live, requests.entries, 0)
        if requests.kv_lens is not None:
            bound = entry(requests.kv_lens, divide(request, requests.sharing)[0], live)
            length = tl.minimum(length, tl.maximum(bound, 0))
    elif requests.kv_lens is not None:
        start = request
        length = entry(requests.kv_lens, request, live)
        fault = tl.where(is_within(length, requests.room), 0, faults.KV_LENS)
        if requests.added is not None:
            length = tl.where(live, length + requests.added, 0)
    else:
        start = entry(requests.kv_indptr, request, live)
        stop = entry(requests.kv_indptr, request + 1, live)
        length, end = stop - start, requests.pages if requests.table is None else requests.entries
        is_sound = is_range(start, stop, end) & (length <= MAX_KEYS // requests.page_size)
        if requests.last_page_lens is not None:
            last = entry(requests.last_page_lens, request, live)
            is_last_sound = (length == 0) | is_within(last, requests.page_size)
            fault = tl.where(is_last_sound, 0, faults.LAST_PAGE_LENS)
            length = tl.where(length > 0, (length - 1) * requests.page_size + last, 0)
        fault = tl.where(is_sound, fault, faults.KV_INDPTR)
    return start, tl.where(fault == 0, length, 0), fault


@triton.jit
def table_entry(requests: Requests, start: tl.tensor, nth: tl.tensor) -> tl.tensor:
    """Pointers to the table's entries for a request's `nth` pages."""
    table, nth = requests.table, nth.to(tl.int64)
    if requests.kv_indptr is None:
        at = start.to(tl.int64) * table.stride[0] + nth * table.stride[1]
    else:
        at = (start + nth) * table.stride[0]
    return table.ptr + at


@triton.jit
def page_of(
    requests: Requests, start: tl.tensor, position: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The pages that hold a request's keys at `position`. The table is read only where `live`."""
    if requests.table is None:
        page = start + position * (requests.kv_lens is None)
    else:
        nth = position.to(tl.uint32) // requests.page_size
        page = tl.load(table_entry(requests, start, nth), live, 0 if requests.pool is None else -1)
    return page


@triton.jit
def is_page(requests: Requests, page: tl.tensor) -> tl.tensor:
    """Whether a table's entry names a page of the cache."""
    return page.to(tl.uint32) < tl.cast(requests.pages, tl.uint32)


@triton.jit
def has_key(
    requests: Requests, page: tl.tensor, position: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Whether a position holds a key, given its `page_of`. Nothing else may be read."""
    if requests.pool is None:
        if requests.table is not None:
            length = tl.where(is_page(requests, page), length, 0)  # a tile often has one page
        found = position < length
    else:
        found = page.to(tl.uint32) < requests.pool.to(tl.uint32)
    return found


@triton.jit
def watch_pages(requests: Requests, page: tl.tensor, is_needed: tl.tensor = True) -> None:
    """Set this CTA's alarm if one of these `page_of` is bad."""
    if requests.alarms is not None and requests.table is not None:
        alarm = requests.alarms + tl.program_id(0) + page * 0
        tl.store(alarm, ALARM, ~is_page(requests, page) & is_needed)


@triton.jit
def has_bad_page(
    requests: Requests, start: tl.tensor, first: tl.tensor, stop: tl.tensor, some: tl.tensor
) -> tl.tensor:
    """Flags like the range `some`, of which one is set if keys `first:stop` have a bad page."""
    found = some < 0
    end = tl.where(first < stop, (stop - 1) // requests.page_size + 1, 0)
    for done in range(first // requests.page_size, end, some.shape[0]):
        live = done + some < end
        found |= live & ~is_page(requests, tl.load(table_entry(requests, start, done + some), live))
    return found


@triton.jit
def tile_pages(
    requests: Requests, start: tl.tensor, length: tl.tensor, first: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """The pages of the tile at `first + key`: one scalar if no tile can cross a page's end."""
    if requests.page_size % key.shape[0] == 0:
        page = page_of(requests, start, first, first < length)
    else:
        page = page_of(requests, start, first + key, first + key < length)
    return page


@triton.jit
def _slot_offsets(cache: View, requests: Requests, slot: tl.tensor) -> tl.tensor:
    """An entry that selects nothing gets the pool's end, so not even a masked address is wild."""
    slot = tl.minimum(slot.to(tl.uint32), requests.pool.to(tl.uint32))
    if requests.pool_page is None:
        at = slot.to(tl.int64) * cache.stride[0]
    else:
        page, offset = divide(slot.to(tl.int32), requests.pool_page)
        at = page.to(tl.uint32).to(tl.int64) * cache.stride[0]
        at += offset.to(tl.uint32).to(tl.int64) * cache.stride[1]
    return at


@triton.jit
def key_rows(
    cache: View, requests: Requests, page: tl.tensor, position: tl.tensor, kv_head: tl.tensor
) -> tl.tensor:
    """Pointers to the keys' first elements. Offsets are 64-bit: caches outgrow 2**32 bytes."""
    if requests.pool is None:
        at = page.to(tl.int64) * cache.stride[0] + kv_head.to(tl.int64) * cache.stride[2]
        if requests.page_size > 1:
            at += (position.to(tl.uint32) % requests.page_size).to(tl.int64) * cache.stride[1]
    else:
        at = _slot_offsets(cache, requests, page)
    return cache.ptr + at


@triton.jit
def head_scale(scale: View, request: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """From a View [request, KV head]. It lacks the first axes if the scale does not vary there."""
    pointer = scale.ptr
    if len(scale.stride) == 2:
        pointer = head_rows(scale, request, kv_head)
    elif len(scale.stride):
        pointer += kv_head.to(tl.int64) * scale.stride[0]
    return tl.load(pointer)


@triton.jit
def head_rows(x: View, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to x[token, head]."""
    return x.ptr + (token.to(tl.int64) * x.stride[0] + head.to(tl.int64) * x.stride[1])
