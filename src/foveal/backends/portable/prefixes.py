"""The three kernels of `share_prefixes`. The reference back end states the rules more plainly.

    hash_kernel   hashes all that a request has up to the end of each granule
    match_kernel  compares one request's hashes with all others', to find its group at each level
    list_kernel   numbers the groups, and lists their members

No kernel uses atomics, so the same batch always gives the same words. A hash has 64 bits. If two
should collide, attention reports the difference between the pages.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.paged_kv import entry, key_span, table_entry
from foveal.backends.common.prefixes import (
    GROUP_STEPS,
    GROUPS,
    LEVELS,
    MAX_SHARED_KEYS,
    MAX_TOKENS,
    MEMBER_STEPS,
    PLACES,
    STEP,
    group_words,
    place_words,
    request_words,
)
from foveal.backends.common.split_kv import requests_of
from foveal.ops import prefixes
from foveal.ops.batch import MAX_SLOTS
from foveal.ops.prefixes import SharePrefixes
from foveal.runtime.arguments import pointer, scratch_pointer
from foveal.runtime.launch import Launch, Program
from foveal.runtime.sizes import minimum, specialized
from foveal.runtime.target import Target

_LEAST_KEYS = tl.constexpr(prefixes.LEAST_KEYS)
_LEAST_SAVED_KEYS = tl.constexpr(prefixes.LEAST_SAVED_KEYS)
_PAGES, _OTHERS, _LISTED = tl.constexpr(2048), tl.constexpr(256), tl.constexpr(1024)  # at a time
# The fields of a match, which is a request's group at one level. A leader of -1 means none.
_LEADER, _RANK, _COUNT, _LOW, _HIGH, _GROUP, _FIELDS = map(tl.constexpr, range(7))


class Search(NamedTuple):
    """Scratch holds `_sizes` and the matches in int32, and then int64 hashes [granule, request]."""

    requests: Any  # Requests
    granule_pages: Any  # constexpr
    words: Any
    scratch: Any  # int32 pointer


@triton.jit
def _sizes(search: Search, request: tl.tensor) -> tl.tensor:
    """Return a pointer to the granules that a request may share, and to its number of places."""
    return search.scratch + 2 * request


@triton.jit
def _match(search: Search, FIELD: tl.constexpr, nth: tl.tensor) -> tl.tensor:
    """Return a pointer to a field of match `level * requests + request`."""
    return search.scratch + (search.requests.size * (2 + FIELD * LEVELS) + nth)


@triton.jit
def _hash(search: Search, granule: tl.tensor, request: tl.tensor) -> tl.tensor:
    first = _match(search, _FIELDS, 0).to(tl.pointer_type(tl.int64))
    return first + (granule * search.requests.size + request)


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    """Spread each bit of a uint64 over all others, with the constants of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def hash_kernel(search: Search) -> None:
    GRANULE: tl.constexpr = search.granule_pages * search.requests.page_size
    own = tl.program_id(0)
    start, keys, _ = key_span(search.requests, own)
    places = own * 0 + 1
    if search.requests.q_indptr is not None:
        places = entry(search.requests.q_indptr, own + 1, True)
        places -= entry(search.requests.q_indptr, own, True)
    keys = tl.where((places > 0) & (places <= MAX_TOKENS), tl.maximum(keys - places, 0), 0)
    granules = tl.minimum(keys, MAX_SHARED_KEYS) // GRANULE
    tl.store(_sizes(search, own), granules)
    tl.store(_sizes(search, own) + 1, places)
    total = own.to(tl.uint64) * 0
    for first in range(0, granules * search.granule_pages, _PAGES):
        nth = first + tl.arange(0, _PAGES)
        live = nth < granules * search.granule_pages
        page = tl.load(table_entry(search.requests, start, nth), live, 0).to(tl.uint32)
        terms = _mixed((nth + 1).to(tl.uint64) << 32 | page.to(tl.uint64))
        is_last = live & ((nth + 1) % search.granule_pages == 0)
        sums = (total + tl.cumsum(terms, 0)).to(tl.int64, bitcast=True)
        tl.store(_hash(search, nth // search.granule_pages, own), sums, is_last)
        total += tl.sum(terms, 0)


@triton.jit
def _agree(search: Search, others: tl.tensor, lengths: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return which `others`, of these `lengths`, begin with `count` granules of this CTA's."""
    theirs = tl.load(_hash(search, count - 1, others), lengths >= count)
    return (lengths >= count) & (theirs == tl.load(_hash(search, count - 1, tl.program_id(0))))


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), 0) > 0


@triton.jit
def _find_members(search: Search, least: tl.tensor, most: tl.tensor) -> tuple:
    """Find the requests that agree with this CTA's in `least` granules.

    Returns their number, the first of them, their places before this request's and in all, and the
    granules, up to `most`, in which they all agree.
    """
    own, size = tl.program_id(0), search.requests.size
    members, leader, rank, count = own * 0, own, own * 0, own * 0
    for first in range(0, size, _OTHERS):
        others = first + tl.arange(0, _OTHERS)
        lengths = tl.load(_sizes(search, others), others < size, 0)
        places = tl.load(_sizes(search, others) + 1, others < size, 0)
        is_member = _agree(search, others, lengths, least)
        if _any(is_member):
            places = tl.where(is_member, places, 0)
            members, count = members + tl.sum(is_member.to(tl.int32), 0), count + tl.sum(places, 0)
            rank += tl.sum(tl.where(others < own, places, 0), 0)
            leader = tl.minimum(leader, tl.min(tl.where(is_member, others, own), 0))
            good, probe = least, most  # bisect, but try the whole length first
            while good < most:
                differs = _any(is_member & ~_agree(search, others, lengths, probe))
                good, most = tl.where(differs, good, probe), tl.where(differs, probe - 1, most)
                probe = (good + most + 1) >> 1
    return members, leader, rank, count, most


@triton.jit
def match_kernel(search: Search) -> None:
    """The members of a group have been in the same groups so far, so they all find it alike."""
    GRANULE: tl.constexpr = search.granule_pages * search.requests.page_size
    own, size = tl.program_id(0), search.requests.size
    granules, level, low = tl.load(_sizes(search, own)), own * 0, own * 0
    least = tl.cdiv(low + _LEAST_KEYS, GRANULE)
    while (level < LEVELS) & (least <= granules):
        members, leader, rank, count, most = _find_members(search, least, granules)
        high = most * GRANULE // STEP * STEP
        if (members - 1).to(tl.int64) * (high - low) >= _LEAST_SAVED_KEYS:
            fields = leader, rank, count, low, high
            for field in tl.static_range(len(fields)):
                tl.store(_match(search, field, level * size + own), fields[field])
            level, low = level + 1, high
        shortest = (1 << 2 * tl.maximum(level - 1, 0)) * _LEAST_KEYS
        least = tl.maximum(tl.cdiv(low + shortest, GRANULE), most + 1)
    unused = tl.arange(0, LEVELS)
    tl.store(_match(search, _LEADER, unused * size + own), -1, unused >= level)
    summary = low, tl.load(_sizes(search, own) + 1), level
    for nth in tl.static_range(len(summary)):
        tl.store(request_words(search.words, size, own) + nth, summary[nth])


@triton.jit
def _number_groups(search: Search) -> None:
    """Store the header and each group's words, and give each leader's match its group's index."""
    size, zero = search.requests.size, tl.program_id(0) * 0
    groups, places, top_places, member_steps, group_steps = zero, zero, zero, zero, zero
    for first in range(0, size * LEVELS, _LISTED):
        nth = first + tl.arange(0, _LISTED)
        leader = tl.load(_match(search, _LEADER, nth), nth < size * LEVELS, -1)
        leads = leader == nth % size
        count = tl.load(_match(search, _COUNT, nth), leads, 0)
        low = tl.load(_match(search, _LOW, nth), leader >= 0, 0)
        high = tl.load(_match(search, _HIGH, nth), leader >= 0, 0)
        group = groups + tl.cumsum(leads.to(tl.int32), 0) - 1
        fields = places + tl.cumsum(count, 0) - count, count, leader, low, high
        for field in tl.static_range(len(fields)):
            tl.store(group_words(search.words, group) + field, fields[field], leads)
        tl.store(_match(search, _GROUP, nth), group, leads)
        groups, places = groups + tl.sum(leads.to(tl.int32), 0), places + tl.sum(count, 0)
        top_places += tl.sum(tl.where(nth < size, count, 0), 0)
        member_steps += tl.sum((high - low) // STEP, 0)
        group_steps += tl.sum(tl.where(leads, (high - low) // STEP, 0), 0)
    tl.store(search.words + GROUPS, groups)
    tl.store(search.words + PLACES, top_places)
    tl.store(search.words + MEMBER_STEPS, member_steps)
    tl.store(search.words + GROUP_STEPS, group_steps)


@triton.jit
def list_kernel(search: Search) -> None:
    size = search.requests.size
    _number_groups(search)
    tl.debug_barrier()
    for first in range(0, size * LEVELS, _LISTED):
        nth = first + tl.arange(0, _LISTED)
        level, request = nth // size, nth % size
        leader = tl.load(_match(search, _LEADER, nth), nth < size * LEVELS, -1)
        live = leader >= 0
        group = tl.load(_match(search, _GROUP, level * size + leader), live, 0)
        place = tl.load(group_words(search.words, group), live, 0)
        place += tl.load(_match(search, _RANK, nth), live, 0)
        own = request_words(search.words, size, request) + (3 + 2 * level)
        tl.store(own, group, live)
        tl.store(own + 1, place, live)
        places = tl.load(_sizes(search, request) + 1, live, 0)
        for token in tl.static_range(MAX_TOKENS):
            word = request * MAX_TOKENS + token
            tl.store(place_words(search.words, size, place + token), word, token < places)


def share_prefixes(x: SharePrefixes, target: Target) -> Program:
    page_size, size = specialized(x.page_size), x.batch.size
    batch, pages = x.batch.for_pages(page_size), prefixes.granule_pages(page_size)
    requests = requests_of(batch, (MAX_SLOTS, page_size), 0)._replace(fault_flags=None)
    search = Search(requests, tl.constexpr(pages), pointer(x.words), scratch_pointer(torch.int32))
    launches = (
        Launch(hash_kernel, size, (search,), {"num_warps": 8}),
        Launch(match_kernel, size, (search,), {"num_warps": 4}),
        Launch(list_kernel, 1, (search,), {"num_warps": 8}),
    )
    granules = minimum(requests.room, MAX_SHARED_KEYS.value) // (pages * page_size)
    request_bytes = 4 * (2 + _FIELDS.value * LEVELS.value) + 8 * granules
    return Program(launches, size * request_bytes, lambda: f"granules of {pages} pages")
