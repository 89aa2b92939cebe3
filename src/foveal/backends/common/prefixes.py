"""How kernels read the groups that `share_prefixes` has found. ops/prefixes.py has their words.

A call over such a batch has two attention passes. In the first, each group counts as a request,
whose tokens are those of all its members. In the second, each real request attends to the keys
after its groups. two_passes.py builds the launches, and shared_merge.py joins the results.

The words may be older than the batch's index tensors. So each call decides again which requests
take part, and the first pass checks that they still have their groups' pages. Whatever is read
from the words is clamped before it makes an address.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.faults import is_range
from foveal.backends.common.paged_kv import divide, is_page, key_span, ragged_tokens, table_entry
from foveal.backends.common.ptx import prefetch
from foveal.ops import prefixes as _words

LEVELS, MAX_TOKENS, STEP = map(tl.constexpr, (_words.LEVELS, _words.MAX_TOKENS, _words.STEP))
MAX_SHARED_KEYS = tl.constexpr(_words.MAX_SHARED_KEYS)
GROUPS, PLACES = tl.constexpr(_words.GROUPS), tl.constexpr(_words.PLACES)
MEMBER_STEPS, GROUP_STEPS = tl.constexpr(_words.MEMBER_STEPS), tl.constexpr(_words.GROUP_STEPS)
_HEADER_WORDS, _GROUP_WORDS = tl.constexpr(_words.HEADER_WORDS), tl.constexpr(_words.GROUP_WORDS)
_REQUEST_WORDS = tl.constexpr(_words.REQUEST_WORDS)

# Where the passes leave notes in scratch, in int32 words. See two_passes.py.
VERDICTS_AT, RUNS_AT = tl.constexpr(256), tl.constexpr(768)


class Prefixes(NamedTuple):
    """A batch's groups, as one attention pass and its merge see them."""

    words: Any  # int32 pointer
    requests: Any  # Requests
    place_tokens: Any  # Divisor: the tokens of a place, which is 1 with a q_indptr
    capacity: Any  # the tokens at one level that scratch has room for
    group_cost: Any  # a group's key takes as long as this many keys of the second pass
    least_saved: Any  # the STEPs of keys that the first pass must save, to pay for its launch
    notes: Any  # int32 pointer to scratch
    runs_at: Any  # where this pass's runs start in `notes`
    homes: Any  # as in Results
    offset: Any  # as in Results
    # The others serve the merge. A constexpr must come last, or Triton 3.6 loses those in the
    # records above, in any loop.
    first_pass: Any = None  # FirstPass
    merge_ctas: Any = 0  # the size of its grid, unless the usual merge needs more
    merge_outputs: Any = None  # constexpr: the elements of `out` that a CTA merges at a time
    merge_splits: Any = None  # constexpr: the partial results of those that it loads at once


class FirstPass(NamedTuple):
    """What the merge needs to know of the first pass."""

    results: Any  # Results, with only the layout of scratch
    ctas: Any  # constexpr
    ctas_per_group: Any  # Divisor
    runs_at: Any


class Group(NamedTuple):
    token: tl.tensor  # its first, counted through the tokens of all groups
    tokens: tl.tensor
    start: tl.tensor  # from `key_span`, of its first request
    low: tl.tensor  # its keys are range(low, high)
    high: tl.tensor


@triton.jit
def clamped(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Return x if it lies from 0 to `most`, and otherwise `most`."""
    return tl.minimum(x.to(tl.uint32), tl.cast(most, tl.uint32)).to(tl.int32)


@triton.jit
def group_words(words: tl.tensor, nth: tl.tensor) -> tl.tensor:
    return words + (nth * _GROUP_WORDS + _HEADER_WORDS)


@triton.jit
def request_words(words: tl.tensor, size: tl.tensor, nth: tl.tensor) -> tl.tensor:
    return group_words(words, size) + nth * _REQUEST_WORDS


@triton.jit
def place_words(words: tl.tensor, size: tl.tensor, place: tl.tensor) -> tl.tensor:
    return request_words(words, size, size) + place


@triton.jit
def prefetch_words(prefixes: Prefixes, iota: tl.tensor) -> None:
    """Prefetch this CTA's part of the words into the L2 cache, up to the first level's places."""
    size = prefixes.requests.size
    most = size * (_GROUP_WORDS + _REQUEST_WORDS) + prefixes.capacity
    at = (tl.program_id(0) * iota.shape[0] + iota) * 8
    if tl.program_id(0) * iota.shape[0] * 8 <= most:
        prefetch(prefixes.words + tl.minimum(at, most))


@triton.jit
def _own_word(prefixes: Prefixes, request: tl.tensor, nth: tl.tensor) -> tl.tensor:
    size = prefixes.requests.size
    return tl.load(request_words(prefixes.words, size, request) + nth, request < size, 0)


@triton.jit
def shared_tokens(prefixes: Prefixes) -> tl.tensor:
    """Return the tokens of all requests that are in a group, or 0 if sharing does not pay."""
    spent = prefixes.group_cost * tl.load(prefixes.words + GROUP_STEPS)
    pays = tl.load(prefixes.words + MEMBER_STEPS) - spent >= prefixes.least_saved
    tokens = tl.load(prefixes.words + PLACES) * prefixes.place_tokens.value
    return tl.where(pays & is_range(tokens * 0, tokens, prefixes.capacity), tokens, 0)


@triton.jit
def group_count(prefixes: Prefixes) -> tl.tensor:
    count = clamped(tl.load(prefixes.words + GROUPS), prefixes.requests.size)
    return tl.where(shared_tokens(prefixes) > 0, count, 0)


@triton.jit
def group_at(prefixes: Prefixes, nth: tl.tensor) -> Group:
    last, each = prefixes.requests.size - 1, prefixes.place_tokens.value
    at = group_words(prefixes.words, clamped(nth, last))
    token, tokens = tl.load(at) * each, tl.load(at + 1) * each
    tokens = tl.where(is_range(token, token + tokens, prefixes.capacity * LEVELS), tokens, 0)
    start, most = clamped(tl.load(at + 2), last), prefixes.requests.room
    if prefixes.requests.kv_lens is None:
        start, most, _ = key_span(prefixes.requests, start)
    high = clamped(clamped(tl.load(at + 4), MAX_SHARED_KEYS), most)
    return Group(token, tokens, start, clamped(tl.load(at + 3), high), high)


@triton.jit
def own_tokens(prefixes: Prefixes, request: tl.tensor) -> tuple:
    """Return a request's first token and its number of tokens, which is 0 for bad offsets."""
    if prefixes.requests.q_indptr is None:
        first, tokens = request * prefixes.place_tokens.value, prefixes.place_tokens.value
    else:
        first, tokens, _ = ragged_tokens(prefixes.requests, request)
    return first, tokens + request * 0


@triton.jit
def member_at(prefixes: Prefixes, token: tl.tensor) -> tuple:
    """Return the request of a group's token, and the index of the token within that request."""
    size = prefixes.requests.size
    place, within = divide(token, prefixes.place_tokens)
    word = tl.load(
        place_words(prefixes.words, size, clamped(place, size * LEVELS * MAX_TOKENS - 1))
    )
    word = clamped(word, size * MAX_TOKENS - 1)
    return word // MAX_TOKENS, word % MAX_TOKENS + within


@triton.jit
def levels_of(prefixes: Prefixes, request: tl.tensor) -> tl.tensor:
    return clamped(_own_word(prefixes, request, 2), LEVELS)


@triton.jit
def place_at(prefixes: Prefixes, request: tl.tensor, level: tl.tensor) -> tuple:
    """Return the index of a request's group at a level, and its first token among all groups'."""
    place = _own_word(prefixes, request, 4 + 2 * level)
    return _own_word(prefixes, request, 3 + 2 * level), place * prefixes.place_tokens.value


@triton.jit
def shared_keys(prefixes: Prefixes, request: tl.tensor) -> tl.tensor:
    """Return the keys that a request leaves to its groups in this call, or 0 if it takes no part.

    All its tokens must have a place, and must see all those keys.
    """
    keys, tokens = key_span(prefixes.requests, request)[1], own_tokens(prefixes, request)[1]
    shared, first = _own_word(prefixes, request, 0), place_at(prefixes, request, 0)[1]
    has_places = tokens <= _own_word(prefixes, request, 1) * prefixes.place_tokens.value
    has_places &= (tokens > 0) & is_range(first, first + tokens, shared_tokens(prefixes))
    return tl.where(has_places & (shared > 0) & (shared <= keys - tokens), shared, 0)


@triton.jit
def lacks_shared_pages(
    prefixes: Prefixes, request: tl.tensor, iota: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> tl.tensor:
    """Return a mask like `iota`, set somewhere if a request's groups do not read its keys.

    This compares one of `parts` parts of the request's pages.
    """
    PAGE: tl.constexpr = prefixes.requests.page_size
    SIZE: tl.constexpr = iota.shape[0]
    shared, found = shared_keys(prefixes, request), iota < 0
    if shared > 0:
        start, done = key_span(prefixes.requests, request)[0], shared * 0
        for level in range(levels_of(prefixes, request)):
            group = group_at(prefixes, place_at(prefixes, request, level)[0])
            found |= group.low != done
            stop = tl.cdiv(tl.minimum(group.high, shared), PAGE)
            for first in range(group.low // PAGE + part * SIZE, stop, parts * SIZE):
                live = first + iota < stop
                own = tl.load(table_entry(prefixes.requests, start, first + iota), live)
                common = tl.load(table_entry(prefixes.requests, group.start, first + iota), live)
                found |= live & ((own != common) | ~is_page(prefixes.requests, own))
            done = group.high
        found |= done != shared
    return found


@triton.jit
def check_groups(prefixes: Prefixes, iota: tl.tensor) -> None:
    """Check this CTA's share of the requests in the first pass, and leave the merge a verdict."""
    found, parts = iota < 0, tl.maximum(tl.num_programs(0) // prefixes.requests.size, 1)
    for each in range(tl.program_id(0), prefixes.requests.size * parts, tl.num_programs(0)):
        item = tl.cast(each, tl.int32)
        found |= lacks_shared_pages(prefixes, item // parts, iota, item % parts, parts)
    tl.store(prefixes.notes + VERDICTS_AT + tl.program_id(0), tl.max(found.to(tl.int32), 0))


@triton.jit
def read_verdicts(prefixes: Prefixes, iota: tl.tensor) -> tl.tensor:
    """Return the results of `check_groups`, ORed into words shaped like `iota`."""
    found = iota * 0
    for first in tl.static_range(0, prefixes.first_pass.ctas, iota.shape[0]):
        live = first + iota < prefixes.first_pass.ctas
        found |= tl.load(prefixes.notes + VERDICTS_AT + first + iota, live, 0)
    return found
