"""A case's tensors, their form as Foveal's arguments, and the results that they should give."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from foveal.bench.accuracy import BOUNDS, Expected, evenly_spaced
from foveal.bench.paged.cases import Case
from foveal.cache.batch import Batch
from foveal.cache.formats import FORMATS, Quantized
from foveal.cache.indices import Indices
from foveal.paged import options, reference
from foveal.paged.operands import Operands

_SLICE = 2**27  # values drawn at a time
_SAMPLE_KEYS, _LEAST_SAMPLE, _MOST_SAMPLE = 2**19, 4, 16  # the last two in requests
_RUN = 16  # tokens


class Inputs(NamedTuple):
    case: Case
    q: torch.Tensor
    k: torch.Tensor  # [pages, page size, KV heads, size] in either layout
    v: torch.Tensor
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None
    q_indptr: torch.Tensor
    kv_lens: torch.Tensor
    table: torch.Tensor

    def keywords(self) -> dict[str, Any]:
        return {
            "q": self.q,
            "k": self.k if self.k_scale is None else Quantized(self.k, self.k_scale),
            "v": self.v if self.v_scale is None else Quantized(self.v, self.v_scale),
            "batch": Batch.paged(self.kv_lens, self.table, q_indptr=self.q_indptr),
            "window": self.case.sides,
            "max_q_len": self.case.most_tokens,
            "batch_invariant": self.case.batch_invariant,
        }

    def new_out(self) -> torch.Tensor:
        return torch.full_like(self.q, torch.nan)


def _normal(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """A cache may fill the card, so no second one is made on the way."""
    drawn = torch.empty(shape, dtype=dtype, device=generator.device)
    for part in drawn.view(-1).split(_SLICE):
        if dtype.itemsize == 1:
            part.copy_(torch.empty_like(part, dtype=torch.bfloat16).normal_(generator=generator))
        else:
            part.normal_(generator=generator)
    return drawn


def _cache(case: Case, pages: int, generator: torch.Generator) -> torch.Tensor:
    normal = partial(_normal, dtype=case.cache_dtype, generator=generator)
    if case.layout == "NHD":
        return normal((pages, case.page_size, case.kv_heads, case.head_size))
    return normal((pages, case.kv_heads, case.page_size, case.head_size)).transpose(1, 2)


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Normal random values, drawn on the device, in shuffled pages.

    As in an engine, the pages that a window has left behind are gone, and their entries are 0.
    """
    generator = torch.Generator(device).manual_seed(0)
    index = partial(torch.tensor, dtype=torch.int32, device=device)
    requests, columns = case.requests(), case.pages()
    counts = list(map(len, columns))
    order = torch.randperm(sum(counts), generator=generator, dtype=torch.int32, device=device)
    table = order.new_zeros(case.batch, max(span.stop for span in columns))
    for row, span, pages in zip(table, columns, order.split(counts), strict=True):
        row[span.start : span.stop] = pages
    q_shape = case.total_tokens, case.heads, case.head_size
    return Inputs(
        case,
        _normal(q_shape, FORMATS[case.query].dtypes[0], generator),
        _cache(case, len(order), generator),
        _cache(case, len(order), generator),
        torch.tensor([0.5], device=device) if case.cache == "fp8" else None,
        torch.tensor([2.0], device=device) if case.cache == "fp8" else None,
        index([0, *itertools.accumulate(request.tokens for request in requests)]),
        index([request.keys for request in requests]),
        table,
    )


def checked_requests(case: Case) -> list[int]:
    """The first and the last are among them, so a mixed batch gives a chunk and a decode."""
    most = min(max(_SAMPLE_KEYS // case.keys, _LEAST_SAMPLE), _MOST_SAMPLE)
    return evenly_spaced(case.batch, most)


def _checked_tokens(tokens: int) -> list[range]:
    """All of a request's, or its first, middle and last few."""
    if tokens <= 3 * _RUN:
        return [range(tokens)]
    return [range(at, at + _RUN) for at in (0, (tokens - _RUN) // 2, tokens - _RUN)]


def _runs(inputs: Inputs) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """A run of causal tokens is a request of its own, without the keys of the later ones."""
    case, requests = inputs.case, inputs.case.requests()
    starts = [0, *itertools.accumulate(request.tokens for request in requests)]
    given: dict[str, Any] = dict.fromkeys(Operands._fields)
    given.update(k=inputs.k, k_scale=inputs.k_scale, v=inputs.v, v_scale=inputs.v_scale)
    given["options"] = options.Options(*options.settings(True, case.sides, 0.0, None, False))
    for nth in checked_requests(case):
        tokens, keys, _ = requests[nth]
        for run in _checked_tokens(tokens):
            start = starts[nth] + run.start
            kv_lens = inputs.kv_lens.new_tensor([max(keys - tokens + run.stop, 0)])
            batch = Indices(*Batch.paged(kv_lens, inputs.table[nth : nth + 1])._indices)
            x = Operands(**given)._replace(q=inputs.q[start : start + len(run)], batch=batch)
            yield start, *reference.attend(x, case.head_size**-0.5, 0.0)


def expected(inputs: Inputs) -> Expected:
    case = inputs.case
    return Expected.of(_runs(inputs), len(checked_requests(case)), BOUNDS[case.query])
