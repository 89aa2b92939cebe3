"""A case's tensors, their form as Foveal's arguments, and the results that they should give."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from foveal.bench.accuracy import BOUNDS, Expected, sampled_requests, sampled_tokens
from foveal.bench.cases import normal, window_sides
from foveal.bench.paged.cases import Case
from foveal.cache.batch import Batch
from foveal.cache.indices import Indices
from foveal.formats import FORMATS, Quantized
from foveal.paged import reference
from foveal.paged.operands import Operands
from foveal.paged.options import Options, options_of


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
            "window": window_sides(self.case.window),
            "max_q_len": self.case.most_tokens,
            "batch_invariant": self.case.batch_invariant,
        }

    def new_out(self) -> torch.Tensor:
        return torch.full_like(self.q, torch.nan)


def _cache(case: Case, pages: int, generator: torch.Generator) -> torch.Tensor:
    draw = partial(normal, dtype=case.cache_dtype, generator=generator)
    if case.layout == "NHD":
        return draw((pages, case.page_size, case.kv_heads, case.head_size))
    return draw((pages, case.kv_heads, case.page_size, case.head_size)).transpose(1, 2)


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
        normal(q_shape, FORMATS[case.query].dtypes[0], generator),
        _cache(case, len(order), generator),
        _cache(case, len(order), generator),
        torch.tensor([0.5], device=device) if case.cache == "fp8" else None,
        torch.tensor([2.0], device=device) if case.cache == "fp8" else None,
        index([0, *itertools.accumulate(request.tokens for request in requests)]),
        index([request.keys for request in requests]),
        table,
    )


def _runs(inputs: Inputs) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """A run of causal tokens is a request of its own, without the keys of the later ones."""
    case, requests = inputs.case, inputs.case.requests()
    starts = [0, *itertools.accumulate(request.tokens for request in requests)]
    given: dict[str, Any] = dict.fromkeys(Operands._fields)
    given.update(k=inputs.k, k_scale=inputs.k_scale, v=inputs.v, v_scale=inputs.v_scale)
    given["options"] = Options(*options_of(True, window_sides(case.window), 0.0, None, False))
    for nth in sampled_requests(case.batch, case.keys):
        tokens, keys, _ = requests[nth]
        for run in sampled_tokens(tokens):
            start = starts[nth] + run.start
            kv_lens = inputs.kv_lens.new_tensor([max(keys - tokens + run.stop, 0)])
            batch = Indices(*Batch.paged(kv_lens, inputs.table[nth : nth + 1])._indices)
            x = Operands(**given)._replace(q=inputs.q[start : start + len(run)], batch=batch)
            yield start, *reference.attend(x, case.head_size**-0.5, 0.0)


def expected(inputs: Inputs) -> Expected:
    case = inputs.case
    requests = sampled_requests(case.batch, case.keys)
    return Expected.of(_runs(inputs), len(requests), BOUNDS[case.query])
