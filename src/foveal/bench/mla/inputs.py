"""A case's tensors, their form as Foveal's arguments, and the results that they should give."""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import torch

from foveal.bench.accuracy import BOUNDS, Expected, evenly_spaced
from foveal.bench.mla.cases import QUERIES, RANK, SOFTMAX_SCALE, WIDTH, Case
from foveal.cache.batch import Batch
from foveal.cache.indices import Indices
from foveal.formats import FORMATS, Quantized, parts_of
from foveal.mla import operands, reference
from foveal.ops.quantize import quantize

_MOST_SCORES = 2**25  # of a case that is checked whole
_SAMPLE = 16  # requests of a larger one


class Inputs(NamedTuple):
    case: Case
    q: torch.Tensor
    q_scale: torch.Tensor | None
    kv: torch.Tensor
    kv_scale: torch.Tensor | None
    indices: Indices

    def keywords(self) -> dict[str, Any]:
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


def checked_requests(case: Case) -> list[int]:
    is_whole = case.rows * case.keys <= _MOST_SCORES
    return evenly_spaced(case.batch, case.batch if is_whole else _SAMPLE)


def _attend(inputs: Inputs, request: int) -> tuple[torch.Tensor, torch.Tensor]:
    case, q, q_scale, kv, kv_scale, indices = inputs
    if indices.kv_lens is None:
        indices = indices._replace(kv_indptr=indices.kv_indptr[request : request + 2])
    else:
        one = slice(request, request + 1)
        indices = indices._replace(kv_lens=indices.kv_lens[one], table=indices.table[one])
    q = q[request * case.tokens :][: case.tokens]
    tensors = q, None, q_scale, kv, None, kv_scale, None, None, None, *indices
    options = case.cache, True, False, "-inf"
    return reference.attend(operands.unpack(tensors, *options), SOFTMAX_SCALE)


def expected(inputs: Inputs) -> Expected:
    case, requests = inputs.case, checked_requests(inputs.case)
    runs = ((request * case.tokens, *_attend(inputs, request)) for request in requests)
    return Expected.of(runs, len(requests), BOUNDS[case.query])
