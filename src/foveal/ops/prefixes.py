"""`share_prefixes`, and the words in which it describes the groups that it finds.

A group is a set of requests with the same pages for a range of keys, and for all keys before it.
Groups nest: a request's groups have consecutive ranges from its first key on, one at each level.

The words are int32, and hold in this order:

    [HEADER_WORDS]                     GROUPS, PLACES, MEMBER_STEPS and GROUP_STEPS
    [requests, GROUP_WORDS]            each group: its first place, its number of places, its first
                                       request, and the start and the end of its keys
    [requests, REQUEST_WORDS]          each request: its shared keys, its places in a group and its
                                       levels; then for each level, the group and its first place
    [requests x LEVELS x MAX_TOKENS]   each place: request * MAX_TOKENS + token

A group's places list the query tokens of its requests, in order. Without a `q_indptr` the number of
tokens is not known yet, so a request has one place for all of them. Groups are ordered by level.
"""

from typing import Any, NamedTuple

import torch

from foveal.ops.batch import MAX_KEYS, Batch, Indices, check_batch
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.op import Op
from foveal.runtime.record import Written

LEVELS = 4
MAX_TOKENS = 8  # a request with more query tokens joins no group
STEP = 128  # keys; a group's range starts and ends at multiples of this, and so of MLA's KV tiles
MAX_SHARED_KEYS = 2**19
# A group's range has this many keys at the first two levels, and four times as many at each later
# one. Otherwise a few requests that part early would use up the levels.
LEAST_KEYS = 256
LEAST_SAVED_KEYS = 1024  # that a group must spare its requests, together

# The header: the number of groups, the places of those at the first level, and the lengths of their
# ranges in STEPs, summed over all members and over the groups.
GROUPS, PLACES, MEMBER_STEPS, GROUP_STEPS = range(HEADER_WORDS := 4)
GROUP_WORDS, REQUEST_WORDS = 5, 3 + 2 * LEVELS


class SharePrefixes(NamedTuple):
    words: Written
    batch: Indices
    page_size: int


def word_count(requests: int) -> int:
    return HEADER_WORDS + requests * (GROUP_WORDS + REQUEST_WORDS + LEVELS * MAX_TOKENS)


def word_parts(words: Any, requests: int) -> tuple[Any, Any, Any, Any]:
    """Return views of the header, the groups, the requests and the places."""
    sizes = HEADER_WORDS, requests * GROUP_WORDS, requests * REQUEST_WORDS
    header, groups, own, places = words.split([*sizes, len(words) - sum(sizes)])
    return header, groups.view(-1, GROUP_WORDS), own.view(-1, REQUEST_WORDS), places


def granule_pages(page_size: int) -> int:
    """Requests are compared this many pages at a time."""
    return -(-STEP // page_size)


def check_prefixes(x: Any, cache: str, page_size: int) -> None:
    """Check the fields that an attention op's record has from `share_prefixes`."""
    if x.prefixes is not None:
        if x.prefix_page_size != page_size:
            raise ValueError(
                f"batch has prefixes for pages of {x.prefix_page_size} keys, but those of {cache}"
                f" hold {page_size}; pass page_size={page_size} to share_prefixes"
            )
        _check_words("batch", x.prefixes, x.batch)


def _check_words(name: str, words: torch.Tensor, batch: Indices) -> None:
    checks.check_tensor(name, words, [torch.int32], batch.device)
    if words.shape != (word_count(batch.size),):
        made_for = (words.numel() - HEADER_WORDS) // (word_count(1) - HEADER_WORDS)
        raise ValueError(
            f"{name} was made for {made_for} requests, and there are {batch.size}; call"
            " share_prefixes without out"
        )


def _check(x: SharePrefixes) -> None:
    tokens = x.batch.size if x.batch.q_indptr is None else 0
    x.batch.for_pages(x.page_size).check(tokens, x.page_size, x.batch.device)
    _check_words("out", x.words, x.batch)


SHARE_PREFIXES = Op("share_prefixes", "prefixes", SharePrefixes, _check)


def share_prefixes(
    batch: Batch, page_size: int, *, out: Batch | None = None, backend: str | None = None
) -> Batch:
    """Find the requests that begin with the same pages, so that attention reads those pages once.

    Call it once a step, and give the result to `paged_attention` or `mla_decode` in every layer. It
    reads nothing on the host. Requests may grow afterwards. If one's shared pages change, attention
    reports that as it does a bad page.

    Args:
        batch: From `Batch.paged` or `Batch.indexed`.
        page_size: The keys in a page of the cache.
        out: An earlier result for as many requests and this page size. It is overwritten. A CUDA
            graph that has captured attention over it follows, if `batch` has the same memory too.
        backend: As for `mla_decode`.

    Returns:
        A Batch with the same index tensors, which is `out` if that is given.
    """
    check_batch(batch)
    checks.check_count("page_size", page_size, 1, MAX_KEYS)
    indices = batch._indices
    if indices.table is None:
        raise ValueError("batch is ragged, and has no pages; use Batch.paged or Batch.indexed")
    if out is None:
        lengths = indices.kv_indptr if indices.kv_lens is None else indices.kv_lens
        requests = max(indices.size, 0) if lengths.ndim else 0
        words = new_tensor(lengths, (word_count(requests),), torch.int32)
        out = Batch(_indices=indices, _prefixes=words, _page_size=page_size)
    elif getattr(out, "_prefixes", None) is None:
        raise TypeError(
            f"out is a {type(out).__name__} that share_prefixes did not return; pass an earlier"
            " result, or None"
        )
    elif out._page_size != page_size:
        raise ValueError(
            f"out was made for pages of {out._page_size} keys, and page_size is {page_size}; call"
            " share_prefixes without out"
        )
    SHARE_PREFIXES(SharePrefixes(out._prefixes, indices, page_size), backend)
    if out._prefixes.device == indices.device:  # a warm-up's meta tensors must not stay in `out`
        out._indices = indices
    return out
