"""The attention calls of a real run, as cases that the kernel benchmarks can replay.

A case keeps a call's heads, formats, window and page size, and each request's tokens and keys. It
does not keep values, pages that requests share, or options that the benchmarks lack, such as sinks.
"""

import bisect
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from foveal.bench import mla, paged, prefill
from foveal.bench.family import Case, Family, recorded_lengths
from foveal.formats import format_of
from foveal.ops.batch import Indices
from foveal.ops.flash import FLASH_ATTENTION, FlashAttention
from foveal.ops.mla import MLA_DECODE, MlaDecode, cache_of
from foveal.ops.paged import PAGED_ATTENTION, PagedAttention
from foveal.runtime.op import Op

SAMPLE = 24  # calls of each family
_FLOPS_PER_BYTE = 200  # about a Hopper GPU's, to weigh calls against each other


def _requests(batch: Indices, tokens: int, page_size: int) -> list[tuple[int, int]]:
    """Each request's tokens and keys. Requests that only pad the batch are left out."""
    requests = batch.for_pages(page_size).on_host().requests(tokens, page_size)
    found = ((rows.stop - rows.start, keys) for rows, _, keys in requests)
    return [(tokens, keys) for tokens, keys in found if tokens and keys]


def _sizes(requests: list[tuple[int, int]]) -> dict[str, Any]:
    keys = sum(keys for _, keys in requests) // len(requests)
    return {"batch": len(requests), "keys": keys, "lengths": recorded_lengths(requests)}


def _paged(call: PagedAttention) -> Case | None:
    x = call.as_pages()
    (tokens, heads, size), (_, page_size, kv_heads, _) = x.q.shape, x.k.shape
    requests, cache = _requests(x.batch, tokens, page_size), format_of(x.k, None).name
    if not (requests and x.causal and cache in paged.CACHES):
        return None
    return paged.Case(
        **_sizes(requests), heads=heads, kv_heads=kv_heads, head_size=size, page_size=page_size,
        cache=cache, layout="NHD" if x.k.stride(1) >= x.k.stride(2) else "HND", window=x.left + 1,
        fp8_query=x.q.itemsize == 1,
    )  # fmt: skip


def _mla(x: MlaDecode) -> Case | None:
    """The peers take only requests with equal numbers of tokens."""
    cache, (tokens, heads, _) = cache_of(x), x.q.shape
    requests = _requests(x.batch, tokens, page_size := cache.data.shape[1])
    if len({tokens for tokens, _ in requests}) != 1 or cache.rank + cache.rope_dim != mla.WIDTH:
        return None
    query = next(name for name, dtype in mla.QUERIES.items() if dtype == x.q.dtype)
    return mla.Case(
        **_sizes(requests), page_size=page_size, query=query, heads=heads, tokens=requests[0][0],
        cache=cache.format.name, lse=x.lse is not None, q_indptr=x.batch.q_indptr is not None,
    )  # fmt: skip


def _prefill(x: FlashAttention) -> Case | None:
    """The benchmark has only prompts with as many tokens as keys."""
    requests = _requests(x.batch, len(x.q), 1) if x.is_ragged else []
    if not requests or any(tokens != keys for tokens, keys in requests) or x.right > 0:
        return None
    return prefill.Case(
        **_sizes(requests), heads=x.q.shape[1], kv_heads=x.k.shape[1], head_size=x.q.shape[2],
        value_size=x.v.shape[2], rope_size=x.q.shape[2] - x.k.shape[2],
        dtype=format_of(x.q, None).name, causal=x.right == 0, window=x.left + 1,
    )  # fmt: skip


_FAMILIES: list[tuple[Op[Any], Family, Callable[[Any], Case | None]]] = [
    (PAGED_ATTENTION, paged.FAMILY, _paged),
    (MLA_DECODE, mla.FAMILY, _mla),
    (FLASH_ATTENTION, prefill.FAMILY, _prefill),
]


class Recorder:
    """Counts the cases of eager calls. It waits for the device at each."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[Case]] = {}

    def _count(self, family: str, case_of: Callable[[Any], Case | None], call: Any) -> None:
        if case := case_of(call):
            self._counts.setdefault(family, Counter())[case] += 1

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for op, family, case_of in _FAMILIES:
                stack.enter_context(op.observed(partial(self._count, family.name, case_of)))
            yield

    def sample(self) -> list[dict[str, Any]]:
        """Up to SAMPLE cases of each family, spread evenly over the work of its calls."""
        found = []
        for family, counts in self._counts.items():
            cases = list(counts)
            if len(cases) > SAMPLE:
                work = (
                    max(x.least_bytes(), x.flops() / _FLOPS_PER_BYTE) * counts[x] for x in cases
                )
                ends = list(itertools.accumulate(work))
                places = (ends[-1] * (nth + 0.5) / SAMPLE for nth in range(SAMPLE))
                cases = list(dict.fromkeys(cases[bisect.bisect(ends, x)] for x in places))
            found += [{"family": family, **case._asdict()} for case in cases]
        return found
