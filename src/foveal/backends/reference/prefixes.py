"""`share_prefixes` in PyTorch. The reference's attention ignores the groups, and reads all keys."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from foveal.ops import prefixes
from foveal.ops.batch import MAX_SLOTS
from foveal.ops.prefixes import MAX_TOKENS, STEP, SharePrefixes
from foveal.runtime.sizes import cdiv


class _Request(NamedTuple):
    nth: int
    places: int
    granules: list[tuple[int, ...]]  # the pages that it may share: full ones before its tokens


class _Group(NamedTuple):
    level: int
    members: list[_Request]
    low: int
    high: int


def _requests(x: SharePrefixes) -> Iterator[_Request]:
    batch, size = x.batch.for_pages(x.page_size).on_host(), prefixes.granule_pages(x.page_size)
    tokens = batch.size if batch.q_indptr is None else MAX_SLOTS
    batch.check_contents(tokens, MAX_SLOTS, x.page_size, lambda _, __, keys: keys + x.page_size)
    for nth, (rows, pages, keys) in enumerate(batch.requests(tokens, x.page_size)):
        if 1 <= (places := rows.stop - rows.start) <= MAX_TOKENS:
            count = min(max(keys - places, 0), prefixes.MAX_SHARED_KEYS) // (size * x.page_size)
            granules = pages[: count * size].reshape(count, size).tolist()
            yield _Request(nth, places, list(map(tuple, granules)))


def _groups(
    requests: list[_Request], granule: int, level: int = 0, low: int = 0, least: int = 0
) -> Iterator[_Group]:
    """Yield the groups from key `low` on, whose members agree in `least` granules or more."""
    least = max(cdiv(low + prefixes.LEAST_KEYS * 4 ** max(level - 1, 0), granule), least)
    alike: dict[tuple[tuple[int, ...], ...], list[_Request]] = {}
    for request in requests:
        if len(request.granules) >= least and level < prefixes.LEVELS:
            alike.setdefault(tuple(request.granules[:least]), []).append(request)
    for members in alike.values():
        if len(members) > 1:
            columns = zip(*(x.granules for x in members), strict=False)
            most = len(list(itertools.takewhile(lambda x: len(set(x)) == 1, columns)))
            high = most * granule // STEP * STEP
            if (len(members) - 1) * (high - low) < prefixes.LEAST_SAVED_KEYS:
                yield from _groups(members, granule, level, low, most + 1)
            else:
                yield _Group(level, members, low, high)
                yield from _groups(members, granule, level + 1, high, most + 1)


def share_prefixes(x: SharePrefixes) -> None:
    granule = prefixes.granule_pages(x.page_size) * x.page_size
    found = sorted(_groups(list(_requests(x)), granule), key=lambda y: (y.level, y.members[0].nth))
    words = torch.zeros(x.words.shape, dtype=torch.int32, device="cpu")
    header, groups, own, places = (y.numpy() for y in prefixes.word_parts(words, x.batch.size))
    place = 0
    for nth, (level, members, low, high) in enumerate(found):
        count, steps = sum(y.places for y in members), (high - low) // STEP
        groups[nth] = place, count, members[0].nth, low, high
        header += 1, count * (level == 0), len(members) * steps, steps
        for request, tokens, _ in members:
            own[request, :3] = high, tokens, level + 1
            own[request, 3 + 2 * level :][:2] = nth, place
            places[place:][:tokens] = range(request * MAX_TOKENS, request * MAX_TOKENS + tokens)
            place += tokens
    x.words.copy_(words)
