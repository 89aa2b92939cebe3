"""Address arithmetic for the KV cache: from a request and a key's position to a pointer.

One record, Requests, describes ragged keys, block tables, page lists and sparse selections. Its
absent fields are None, so a kernel compiles only the lookup that its batch needs. A kernel calls
`key_span` once for each request, then `page_of` or `tile_pages`, `has_key` and `key_rows` for each
KV tile. Lengths and page numbers are checked before use, so no index can cause a wild access.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import is_range, is_within, narrowed
from foveal.ops.batch import MAX_KEYS as _MAX_KEYS
from foveal.runtime.arguments import Divisor, View

# The most keys of one request. Positions are int32, and need room for KV tiles past the last key.
MAX_KEYS = tl.constexpr(_MAX_KEYS)
FAULT_FLAG = tl.constexpr(1)  # what a CTA stores in its fault flag when it meets a bad index


class ExtraList(NamedTuple):
    """A sparse selection from a second cache, whose keys follow those of the first.

    They start at a fixed position, so that a KV tile has keys of only one cache. The first list
    runs backwards from there. A short one then leaves no gap, and only moves the token's first key.
    """

    first: Any  # that position: the first list's width, rounded up to whole KV tiles
    table: Any
    entries: Any  # these are as in Requests
    pool: Any
    pool_page: Any


class Requests(NamedTuple):
    """A batch as kernels see it: a View of each index tensor, or None if the batch lacks it.

    - Ragged keys have only `kv_indptr`, and count as consecutive pages of one token.
    - A block table has `kv_lens` and a two-dimensional `table`.
    - A page list has `kv_indptr` and a flat `table`.
    - With only `kv_lens`, page i is the whole cache of request i.
    - A sparse selection has a `pool`. Each query token is then a request, and its row of the
      two-dimensional `table` names one cache slot for each key, which counts as a page of one
      token. A row is as long as the table, or as `kv_lens` says if that is less.
    """

    q_indptr: Any
    kv_indptr: Any
    kv_lens: Any
    table: Any
    last_page_lens: Any
    size: Any  # the number of requests
    entries: Any  # the length of the table's last axis
    page_size: Any  # constexpr
    pages: Any = None  # the number of pages in the cache; None with a pool
    room: Any = None  # the largest valid value in `kv_lens`
    tokens: Any = None  # the number of tokens in q
    fault_flags: Any = None  # pointer to one byte for each CTA (see fault_flags.py), or None
    added: Any = None  # the number of keys that each request has beyond its `kv_lens`
    pool: Any = None  # the number of slots in the cache; an entry outside them selects nothing
    pool_page: Any = None  # Divisor: the slots in a page, or None if all slots are evenly spaced
    sharing: Any = None  # Divisor: how many consecutive requests share one entry of `kv_lens`
    extra: Any = None  # ExtraList
    extra_lens: Any = None  # its `kv_lens`
    has_window: Any = None  # constexpr True: keys before a segment's `low` count as absent


@triton.jit
def divide(x: tl.tensor, by: Divisor) -> tuple:
    """Return the quotient and the remainder of a non-negative int32.

    A divisor that is known only at run time takes a multiplication and a shift.
    """
    if by.factor is None:
        quotient = x.to(tl.uint32) // by.value
    else:
        product = x.to(tl.uint32).to(tl.uint64) * by.factor.to(tl.uint32).to(tl.uint64)
        quotient = product >> by.shift.to(tl.uint64)
    return quotient.to(tl.int32), x - quotient.to(tl.int32) * by.value


@triton.jit
def opaque_zero(count: tl.tensor) -> tl.tensor:
    """Return 0 for a non-negative `count`, in a way that the compiler cannot see through.

    Adding it to an index keeps the compiler from hoisting addresses out of a loop and spilling
    them.
    """
    return count >> 31


@triton.jit
def entry(x: View, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Load x[index], or 0 where `live` is false. Integers come as int32."""
    return narrowed(tl.load(x.ptr + index.to(tl.int64) * x.stride[0], live, 0))


@triton.jit
def head_rows(x: View, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return pointers to x[token, head]."""
    return x.ptr + (token.to(tl.int64) * x.stride[0] + head.to(tl.int64) * x.stride[1])


@triton.jit
def head_scale(scale: View, request: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """Load a descale from a View [request, KV head], which lacks leading axes that do not vary."""
    pointer = scale.ptr
    if len(scale.stride) == 2:
        pointer = head_rows(scale, request, kv_head)
    elif len(scale.stride):
        pointer += kv_head.to(tl.int64) * scale.stride[0]
    return tl.load(pointer)


@triton.jit
def listed(requests: Requests, lens: View, entries: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Return how many of its `entries` a token of a sparse selection reads. `lens` may be None."""
    live = request < requests.size
    length = tl.where(live, entries, 0)
    if lens is not None:
        bound = entry(lens, divide(request, requests.sharing)[0], live)
        length = tl.minimum(length, tl.maximum(bound, 0))
    return length


@triton.jit
def key_span(requests: Requests, request: tl.tensor) -> tuple:
    """Return a request's `start`, its number of keys, and the Fault of either, or 0.

    `start` locates the request's pages for `page_of`: it is a row of the table or an offset from
    `kv_indptr`. A request with a fault, or past the end of the batch, has no keys.
    """
    live, fault = request < requests.size, request * 0
    if requests.extra is not None:
        length = listed(requests, requests.extra_lens, requests.extra.entries, request)
        start, length = request, requests.extra.first + length
    elif requests.pool is not None:
        start, length = request, listed(requests, requests.kv_lens, requests.entries, request)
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
def ragged_tokens(requests: Requests, request: tl.tensor) -> tuple:
    """Return a request's first token and its tokens, or zeros, and whether `q_indptr` is sound."""
    first = entry(requests.q_indptr, request, request < requests.size)
    stop = entry(requests.q_indptr, request + 1, request < requests.size)
    is_sound = is_range(first, stop, requests.tokens)
    return tl.where(is_sound, first, 0), tl.where(is_sound, stop - first, 0), is_sound


@triton.jit
def table_entry(requests: Requests, start: tl.tensor, nth: tl.tensor) -> tl.tensor:
    """Return pointers to the table entries of a request's `nth` pages."""
    table, nth = requests.table, nth.to(tl.int64)
    if requests.extra is not None:
        extra, nth = requests.extra.table, nth - requests.extra.first
        own = table.ptr + (start.to(tl.int64) * table.stride[0] + ~nth * table.stride[1])
        other = extra.ptr + (start.to(tl.int64) * extra.stride[0] + nth * extra.stride[1])
        found = tl.where(nth < 0, own, other)
    elif requests.kv_indptr is None:
        found = table.ptr + (start.to(tl.int64) * table.stride[0] + nth * table.stride[1])
    else:
        found = table.ptr + (start + nth) * table.stride[0]
    return found


@triton.jit
def is_listed(
    requests: Requests, position: tl.tensor, length: tl.tensor, low: tl.tensor
) -> tl.tensor:
    """Return whether the table has an entry for a position. `low` is the request's first key."""
    found = position < length
    if requests.extra is not None or requests.has_window is not None:
        found &= position >= low
    return found


@triton.jit
def page_of(
    requests: Requests, start: tl.tensor, position: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Return the pages of a request's keys at `position`. The table is read only where `live`."""
    if requests.table is None:
        page = start + position * (requests.kv_lens is None)
    else:
        nth = position.to(tl.uint32) // requests.page_size
        page = tl.load(table_entry(requests, start, nth), live, 0 if requests.pool is None else -1)
    return page


@triton.jit
def tile_pages(
    requests: Requests,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    key: tl.tensor,
    low: tl.tensor = 0,
) -> tl.tensor:
    """Return the pages of the KV tile whose keys are at `first + key`.

    The result is one scalar if the page size is a multiple of the tile, which then lies in one
    page.
    """
    if requests.page_size % key.shape[0] == 0:
        page = page_of(requests, start, first, first < length)
    else:
        page = page_of(requests, start, first + key, is_listed(requests, first + key, length, low))
    return page


@triton.jit
def is_page(requests: Requests, page: tl.tensor) -> tl.tensor:
    """Return whether a table entry names a page of the cache."""
    return page.to(tl.uint32) < tl.cast(requests.pages, tl.uint32)


@triton.jit
def _pool_at(requests: Requests, position: tl.tensor) -> tl.tensor:
    """Return the slots of the cache from which a position of a sparse selection chooses."""
    pool = requests.pool
    if requests.extra is not None:
        pool = tl.where(position < requests.extra.first, pool, requests.extra.pool)
    return pool.to(tl.uint32)


@triton.jit
def has_key(
    requests: Requests, page: tl.tensor, position: tl.tensor, length: tl.tensor, low: tl.tensor = 0
) -> tl.tensor:
    """Return whether a position holds a key, given its `page_of`.

    A kernel must read the cache only where this is true.
    """
    if requests.pool is None:
        if requests.table is not None:
            length = tl.where(is_page(requests, page), length, 0)  # `page` is often a scalar
        found = is_listed(requests, position, length, low)
    else:
        found = page.to(tl.uint32) < _pool_at(requests, position)
    return found


@triton.jit
def slot_place(requests: Requests, slot: tl.tensor, position: tl.tensor) -> tuple:
    """Return the page and the offset of a sparse selection's slots, and the size of that page.

    An entry that selects nothing maps to the pool's end, so not even a masked address is wild.
    """
    slot = tl.minimum(slot.to(tl.uint32), _pool_at(requests, position)).to(tl.int32)
    if requests.pool_page is None:
        page, offset, size = slot, slot * 0, 1
    elif requests.extra is None:
        page, offset = divide(slot, requests.pool_page)
        size = requests.pool_page.value
    else:
        is_own = position < requests.extra.first
        own, other = requests.pool_page, requests.extra.pool_page
        size = tl.where(is_own, own.value, other.value)
        factor = tl.where(is_own, own.factor.to(tl.uint32), other.factor.to(tl.uint32))
        page, offset = divide(slot, Divisor(size, factor, tl.where(is_own, own.shift, other.shift)))
    return page.to(tl.uint32).to(tl.int64), offset.to(tl.uint32).to(tl.int64), size


@triton.jit
def key_rows(
    cache: View,
    requests: Requests,
    page: tl.tensor,
    position: tl.tensor,
    kv_head: tl.tensor,
    extra: View | None = None,
) -> tl.tensor:
    """Return pointers to the keys' first elements. Offsets are 64-bit, since caches exceed 4 GB.

    `extra` is the cache of an ExtraList.
    """
    first = cache.ptr
    if requests.pool is None:
        at = page.to(tl.int64) * cache.stride[0] + kv_head.to(tl.int64) * cache.stride[2]
        if requests.page_size > 1:
            at += (position.to(tl.uint32) % requests.page_size).to(tl.int64) * cache.stride[1]
    else:
        page, offset, _ = slot_place(requests, page, position)
        page_step, row_step = cache.stride[0], cache.stride[1]
        if extra is not None:
            is_own = position < requests.extra.first
            first = tl.where(is_own, first, extra.ptr)
            page_step = tl.where(is_own, page_step, extra.stride[0])
            row_step = tl.where(is_own, row_step, extra.stride[1])
        at = page * page_step + offset * row_step
    return first + at


@triton.jit
def flag_bad_pages(requests: Requests, page: tl.tensor, is_needed: tl.tensor = True) -> None:
    """Set this CTA's fault flag if one of these results of `page_of` is needed and not a page."""
    if requests.fault_flags is not None and requests.table is not None:
        flag = requests.fault_flags + tl.program_id(0) + page * 0
        tl.store(flag, FAULT_FLAG, ~is_page(requests, page) & is_needed)


@triton.jit
def has_bad_page(
    requests: Requests, start: tl.tensor, first: tl.tensor, stop: tl.tensor, iota: tl.tensor
) -> tl.tensor:
    """Return a mask like `iota`, in which something is set if keys `first:stop` have a bad page."""
    found = iota < 0
    end = tl.where(first < stop, (stop - 1) // requests.page_size + 1, 0)
    for done in range(first // requests.page_size, end, iota.shape[0]):
        live = done + iota < end
        found |= live & ~is_page(requests, tl.load(table_entry(requests, start, done + iota), live))
    return found
