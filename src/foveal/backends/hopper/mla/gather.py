"""Dequantising DeepSeek-V4's records once, for a prompt whose tokens select the same keys.

The attention kernel decodes a key for every token that selects it. So before many tokens, five
small launches gather the pages that they use into scratch, as bfloat16:

    clear    zeroes a mark for each page
    sample   marks the pages that a few tokens' lists name
    mark     marks those that any list names, and that are not marked yet
    number   gives each marked page its place in scratch
    gather   dequantises those pages, and rewrites the lists to name rows of scratch

Only the device can tell a prompt from many decodes, whose pages would not fit. So two attention
kernels follow, over the records and over scratch, and one of them exits at once. Both take whole
tokens round-robin, which saves the merge.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.merge import pdl_options
from foveal.backends.common.mla import Gate, MlaCache, selected_requests
from foveal.backends.common.paged_kv import Requests, divide, has_key, listed, page_of
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait
from foveal.backends.portable.formats import Pages, load_page_keys, pages_of, store_floats
from foveal.formats import BF16, V4_WIDTH
from foveal.ops.mla import SparseMla, cache_of
from foveal.runtime.arguments import Int64, Pointer, View
from foveal.runtime.launch import Launch
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import minimum
from foveal.runtime.target import Target

# Each of these bounds a part of scratch. A call that is past one reads its records in place.
_MOST_PAGES, _MOST_ENTRIES, _MOST_ROWS = 2**21, 2**23, tl.constexpr(2**17)
# On an H200, 1024 tokens of 64 heads take 204 us, and 238 in place. With 16 heads both take 138.
_LEAST_TOKENS, _LEAST_Q_ROWS = 1024, 2**15
# One token in this many is sampled. Without that step, the next would store every mark thousands of
# times, which takes 60 us on an H200.
_SAMPLED = tl.constexpr(64)
_WIDTH = tl.constexpr(V4_WIDTH)
_ENTRIES_PER_ROW = 16  # gathering a key costs as much as it saves for six entries
_PAGES, _TOKENS, _ENTRIES, _ROWS = map(tl.constexpr, (1024, 8, 128, 8))  # that a CTA takes at once


class Selection(NamedTuple):
    """One cache and the tokens' lists of its slots. From `used` to `lists` it is in scratch."""

    pages: Pages
    page_count: Any
    requests: Requests
    used: Any  # the number of marked pages
    places: Any  # [page]: a mark, and then the page's number among the marked ones
    sources: Any  # [that number]: the page
    lists: Any  # [token, entry]: the rewritten lists
    # constexpr: of a key. Triton 3.6 loses the constexprs of inner tuples unless one follows them.
    width: Any


# Triton 3.6 cannot compare a tuple that holds Traits with None.
_ABSENT = Selection._make(None for _ in Selection._fields)


@triton.jit
def _blocks(count: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Return the arguments of a `range` over this CTA's blocks of `count` items."""
    return tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK


@triton.jit
def _list_blocks(x: Selection, EVERY: tl.constexpr) -> tuple:
    """Do `_blocks` for the blocks of the lists of one token in EVERY."""
    return _blocks(
        tl.cdiv(x.requests.size, _TOKENS * EVERY) * tl.cdiv(x.requests.entries, _ENTRIES), 1
    )


@triton.jit
def _entries(x: Selection, block: tl.tensor, EVERY: tl.constexpr) -> tuple:
    """Return a block's tokens and entries, the pages and offsets they name, and which are live."""
    across = tl.cdiv(x.requests.entries, _ENTRIES)
    token = (block // across * _TOKENS + tl.arange(0, _TOKENS)[:, None]) * EVERY
    nth = block % across * _ENTRIES + tl.arange(0, _ENTRIES)[None, :]
    is_listed = nth < listed(x.requests, x.requests.kv_lens, x.requests.entries, token)
    slot = page_of(x.requests, token, nth, is_listed)
    live = has_key(x.requests, slot, nth, 0)
    page, offset = divide(tl.where(live, slot, 0), x.pages.page_size)
    return token, nth, page, offset, live


@triton.jit
def _clear(x: Selection) -> None:
    tl.store(x.used, 0, tl.program_id(0) == 0)
    start, stop, step = _blocks(x.page_count, _PAGES)
    for first in range(start, stop, step):
        page = first + tl.arange(0, _PAGES)
        tl.store(x.places + page, 0, page < stop)


@triton.jit
def _mark(x: Selection, EVERY: tl.constexpr) -> None:
    start, stop, step = _list_blocks(x, EVERY)
    for block in range(start, stop, step):
        page, _, live = _entries(x, block, EVERY)[2:]
        tl.store(x.places + page, 1, tl.load(x.places + page, live, 1) == 0)


@triton.jit
def _number(x: Selection) -> None:
    start, stop, step = _blocks(x.page_count, _PAGES)
    for first in range(start, stop, step):
        page = first + tl.arange(0, _PAGES)
        marks = tl.load(x.places + page, page < stop, 0)
        place = tl.atomic_add(x.used, tl.sum(marks), sem="relaxed") + tl.cumsum(marks) - marks
        tl.store(x.places + page, place, marks > 0)
        tl.store(x.sources + place, page, (marks > 0) & (place < _MOST_ROWS))


@triton.jit
def _find_pages(x: Selection, STEP: tl.constexpr) -> None:
    if STEP == "clear":
        _clear(x)
    elif STEP == "number":
        _number(x)
    else:
        _mark(x, _SAMPLED if STEP == "sample" else 1)


@triton.jit
def find_pages_kernel(own: Selection, extra: Selection, STEP: tl.constexpr) -> None:
    """`extra` is a second cache, or _ABSENT."""
    pdl_launch_dependents()
    pdl_wait()
    _find_pages(own, STEP)
    if extra.used is not None:
        _find_pages(extra, STEP)


@triton.jit
def _rewrite_lists(x: Selection, first_row: tl.tensor) -> None:
    start, stop, step = _list_blocks(x, 1)
    for block in range(start, stop, step):
        token, nth, page, offset, live = _entries(x, block, 1)
        row = first_row + tl.load(x.places + page, live, 0) * x.pages.page_size.value + offset
        is_entry = (token < x.requests.size) & (nth < x.requests.entries)
        tl.store(x.lists + (token * x.requests.entries + nth), tl.where(live, row, -1), is_entry)


@triton.jit
def _dequantize_pages(x: Selection, keys: tl.tensor, rows: tl.tensor) -> None:
    start, stop, step = _blocks(rows, _ROWS)
    for first in range(start, stop, step):
        row = first + tl.arange(0, _ROWS)[:, None]
        place, offset = divide(row, x.pages.page_size)
        page = tl.load(x.sources + place, row < stop, 0)
        values = load_page_keys(x.pages, (page.to(tl.int64), offset.to(tl.int64)), row < stop)
        store_floats(keys + row * x.width, values, row < stop)


@triton.jit
def _marked_rows(x: Selection) -> tl.tensor:
    return tl.load(x.used).to(tl.int64) * x.pages.page_size.value


@triton.jit
def gather_keys_kernel(
    own: Selection,
    extra: Selection,
    keys: tl.tensor,
    capacity: tl.tensor,
    is_gathered: tl.tensor,
) -> None:
    """Fill `keys` with each cache's marked pages in turn, if its `capacity` rows hold them."""
    pdl_launch_dependents()
    pdl_wait()
    own_rows = _marked_rows(own)
    rows = own_rows if extra.used is None else own_rows + _marked_rows(extra)
    tl.store(is_gathered, (rows <= capacity).to(tl.int32), tl.program_id(0) == 0)
    if rows <= capacity:
        first = own_rows.to(tl.int32)
        _dequantize_pages(own, keys, first)
        _rewrite_lists(own, first * 0)
        if extra.used is not None:
            _dequantize_pages(extra, keys + first * own.width, rows.to(tl.int32) - first)
            _rewrite_lists(extra, first)


class Gathered(NamedTuple):
    """The launches that gather a call's keys, and where they leave them."""

    launches: list[Launch]
    scratch_bytes: int  # with those that were already taken
    is_gathered: Pointer
    cache: MlaCache
    capacity: int
    lists: list[View]

    def gate(self, runs_on: bool) -> Gate:
        return Gate(self.is_gathered, int(runs_on))

    def requests(self, own: Requests) -> Requests:
        """Return the same requests, with their keys in scratch."""
        extra = own.extra and own.extra._replace(table=self.lists[1], pool=self.capacity)
        return own._replace(table=self.lists[0], pool=self.capacity, pool_page=None, extra=extra)


def is_worthwhile(x: SparseMla) -> bool:
    """Return whether a call has paged records and the tokens of a prompt, and fits the limits.

    The two attention kernels may differ in their last bits, which batch invariance does not allow.
    """
    if x.batch_invariant or not cache_of(x).format.traits.is_paged_record:
        return False
    found: Any = (x.q.shape[0] >= _LEAST_TOKENS) & (x.q.shape[:2].numel() >= _LEAST_Q_ROWS)
    for part in x.by_cache():
        found &= (cache_of(part).data.shape[0] <= _MOST_PAGES) & (
            part.indices.numel() <= _MOST_ENTRIES
        )
    return bool(found)


def gathered(x: SparseMla, used: int, target: Target) -> Gathered:
    """The first `used` bytes of scratch are already taken."""

    def take(words: int, dtype: torch.dtype = torch.int32) -> Pointer:
        nonlocal used
        start = -(-used // 256) * 256
        used = start + 4 * words
        return Pointer(SCRATCH, dtype, True, start)

    selections = []
    for part in x.by_cache():
        part = part._replace(extra_kv=None, extra_lengths=None)
        cache = cache_of(part)
        pages, requests = pages_of(cache.data, cache.format), selected_requests(part, cache)
        areas = map(take, (1, _MOST_PAGES, _MOST_ROWS.value, _MOST_ENTRIES))
        selections.append(Selection._make((pages, cache.data.shape[0], requests, *areas, _WIDTH)))
    is_gathered, keys = take(1), take(0, torch.bfloat16)
    entries = sum(part.indices.numel() for part in x.by_cache())
    capacity = minimum(entries // _ENTRIES_PER_ROW, _MOST_ROWS.value)
    given, options = (*selections, _ABSENT)[:2], {"num_warps": 4, **pdl_options(target)}
    launches = [
        Launch(find_pages_kernel, ctas * target.num_sms, (*given, tl.constexpr(step)), options)
        for step, ctas in (("clear", 1), ("sample", 1), ("mark", 8), ("number", 1))
    ]
    arguments = *given, keys, capacity, is_gathered
    launches.append(Launch(gather_keys_kernel, 8 * target.num_sms, arguments, options))
    rows = View(keys, (Int64(V4_WIDTH, 8), Int64(0, 8), Int64(0, 8)))
    return Gathered(
        launches, used + 2 * V4_WIDTH * capacity, is_gathered,
        MlaCache(rows, None, None, BF16.constexpr, _WIDTH), capacity,
        [View(y.lists, (Int64(y.requests.entries), Int64(1))) for y in selections],
    )  # fmt: skip
