"""A case's tensors, and their form as Foveal's arguments."""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import torch

from foveal.bench.cases import QUERIES, RANK, SOFTMAX_SCALE, WIDTH, Case
from foveal.cache.batch import Batch
from foveal.cache.formats import FORMATS, Quantized, parts_of
from foveal.cache.indices import Indices
from foveal.cache.quantize import quantize


class Inputs(NamedTuple):
    """The op's tensors, with `out` left to the implementation."""

    case: Case
    q: torch.Tensor
    q_scale: torch.Tensor | None
    kv: torch.Tensor
    kv_scale: torch.Tensor | None
    indices: Indices

    def copy(self) -> "Inputs":
        def clone(x: torch.Tensor | None) -> Any:
            return None if x is None else x.clone()

        indices = Indices._make(map(clone, self.indices))
        return Inputs._make((self.case, *map(clone, self[1:5]), indices))

    def keywords(self) -> dict[str, Any]:
        """The arguments of `mla_decode`, apart from `out` and `backend`."""
        case, is_half = self.case, FORMATS[self.case.cache].is_half
        return {
            "q": self.q if self.q_scale is None else Quantized(self.q, self.q_scale),
            "kv": self.kv if is_half else Quantized(self.kv, self.kv_scale, case.cache),
            "batch": Batch(_indices=tuple(self.indices)),
            "softmax_scale": SOFTMAX_SCALE,
            "batch_invariant": case.batch_invariant,
            "return_lse": case.lse,
        }

    def new_out(self) -> torch.Tensor:
        dtype = self.q.dtype if self.q_scale is None else torch.bfloat16
        return self.q.new_full((*self.q.shape[:2], RANK), torch.nan, dtype=dtype)


def _stored(keys: torch.Tensor, cache: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    format = FORMATS[cache]
    if format.is_half:
        return keys.to(format.dtypes[0]), None
    if format.is_fp8:
        return keys.to(format.dtypes[0]), torch.tensor([0.5], device=keys.device)
    # The reference encoder would take many times the cache's memory.
    return parts_of("kv", quantize(keys, cache, backend="auto"))[:2]


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Normal random values, drawn on the device, in shuffled pages."""
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
    index = partial(torch.tensor, dtype=torch.int32, device=device)
    lengths, page_size = case.request_lengths(), max(case.page_size, 1)
    pages = [math.ceil(length / page_size) for length in lengths]
    order = torch.randperm(sum(pages), generator=generator, dtype=torch.int32, device=device)
    indptr = index([0, *itertools.accumulate(pages)])
    if case.page_size > 1:
        table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
        batch = Batch.paged(index(lengths), table)
    else:
        batch = Batch.indexed(indptr, order) if case.page_size else Batch.ragged(indptr)
    kv, kv_scale = _stored(normal(sum(pages), page_size, WIDTH), case.cache)
    q, q_scale = normal(case.batch * case.tokens, case.heads, WIDTH), None
    if case.query == "fp8":
        quantized = quantize(q, "fp8", backend="reference")
        q, q_scale = quantized.data, quantized.scale
    return Inputs(case, q.to(QUERIES[case.query]), q_scale, kv, kv_scale, Indices(*batch._indices))
