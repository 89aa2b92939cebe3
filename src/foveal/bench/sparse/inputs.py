"""A case's tensors, and their form as Foveal's arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from triton import cdiv

from foveal.bench.cases import normal
from foveal.bench.mla.cases import RANK, SOFTMAX_SCALE, WIDTH
from foveal.bench.sparse.cases import ATTEND, LOGITS, PAGE_SIZE, SELECT, TOP_K, Case
from foveal.formats import INDEXER, Quantized
from foveal.indexer.logits import indexer_logits, new_logits
from foveal.indexer.select import select_keys
from foveal.indexer.top_k import top_k
from foveal.indexer.top_k.reference import as_slots
from foveal.mla.sparse import sparse_mla

_FP8 = torch.float8_e4m3fn
_RECORD_SCALES = 4
_UNWRITTEN = -2  # neither an index nor padding
_OPS: dict[str, Callable[..., Any]] = {
    LOGITS: indexer_logits,
    TOP_K: top_k,
    SELECT: select_keys,
    ATTEND: sparse_mla,
}


def run_step(step: str, **keywords: Any) -> torch.Tensor:
    return _OPS[step](**keywords)


class Inputs(NamedTuple):
    """Tensors that the case's step does not take are None."""

    case: Case
    ends: torch.Tensor
    q: Any = None
    k: Any = None  # a prompt's keys, or pages of records
    k_scale: Any = None
    weights: Any = None
    table: Any = None
    logits: Any = None
    indices: Any = None

    def keywords(self) -> dict[str, Any]:
        case = self.case
        if case.step == TOP_K:
            return {"step": TOP_K, "logits": self.logits, "count": case.selected, "ends": self.ends}
        found = {"step": case.step, "q": self.q}
        if case.step == ATTEND:
            kv = Quantized(self.k, format="fp8_ds_mla") if case.decode else self.k
            return found | {"kv": kv, "indices": self.indices, "softmax_scale": SOFTMAX_SCALE}
        k = Quantized(self.k, self.k_scale, INDEXER.name if case.decode else None)
        found |= {"k": k, "weights": self.weights, "ends": self.ends, "block_table": self.table}
        return found | ({"fill": False} if case.step == LOGITS else {"count": case.selected})

    def new_out(self) -> torch.Tensor:
        case, full = self.case, self.ends.new_full
        if case.step == LOGITS:
            return new_logits(self.ends, case.longest).fill_(torch.nan)
        if case.step == ATTEND:
            return full((case.batch, case.heads, RANK), torch.nan, dtype=torch.bfloat16)
        return full((case.batch, case.selected), _UNWRITTEN)


def _uniform(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)


def _joined_bytes(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def _shuffled_table(case: Case, generator: torch.Generator) -> tuple[torch.Tensor, int]:
    """And the number of pages. Short rows end in a page that is no request's."""
    counts = [cdiv(end, PAGE_SIZE) for end in case.ends()]
    order = torch.randperm(sum(counts), generator=generator, device=generator.device).int()
    table = pad_sequence(list(order.split(counts)), batch_first=True, padding_value=len(order))
    return table, len(order) + (table.numel() > len(order))


def _indexer_inputs(case: Case, ends: torch.Tensor, generator: torch.Generator) -> Inputs:
    q = normal((case.batch, case.heads, case.head_size), _FP8, generator)
    x = Inputs(case, ends, q, weights=normal((case.batch, case.heads), torch.float32, generator))
    if not case.decode:
        k = normal((case.keys, case.head_size), _FP8, generator)
        return x._replace(k=k, k_scale=_uniform((case.keys,), generator) + 0.5)
    table, count = _shuffled_table(case, generator)
    pages = _joined_bytes(
        normal((count, PAGE_SIZE * case.head_size), _FP8, generator),
        _uniform((count, PAGE_SIZE), generator) + 0.5,
    )
    return x._replace(k=pages.view(len(pages), PAGE_SIZE, 1, -1), table=table)


def _attention_inputs(case: Case, ends: torch.Tensor, generator: torch.Generator) -> Inputs:
    """Each token has random keys of those that it sees, in random order.

    A record's scales are powers of two, as FlashMLA writes them: it would round others to bfloat16.
    """
    ranks = _uniform((case.batch, max(case.longest, case.selected)), generator)
    ranks.masked_fill_(torch.arange(ranks.shape[1], device=ends.device) >= ends[:, None], -1)
    best, indices = ranks.topk(case.selected)
    indices.masked_fill_(best < 0, -1)
    if case.decode:
        table, count = _shuffled_table(case, generator)
        indices, slots = as_slots(indices, table, PAGE_SIZE), count * PAGE_SIZE
        k = _joined_bytes(
            normal((slots, RANK), _FP8, generator),
            2 ** (2 * _uniform((slots, _RECORD_SCALES), generator) - 1).round(),
            normal((slots, WIDTH - RANK), torch.bfloat16, generator),
        ).unflatten(0, (-1, PAGE_SIZE))
    else:
        k = normal((case.keys, WIDTH), torch.bfloat16, generator)
    q = normal((case.batch, case.heads, WIDTH), torch.bfloat16, generator)
    return Inputs(case, ends, q, k, indices=indices.int())


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Drawn on the device. A top-k's time depends on its values, so it gets the indexer's."""
    generator = torch.Generator(device).manual_seed(0)
    ends = torch.tensor(case.ends(), dtype=torch.int32, device=device)
    if case.step == ATTEND:
        return _attention_inputs(case, ends, generator)
    if case.step != TOP_K:
        return _indexer_inputs(case, ends, generator)
    x = _indexer_inputs(case._replace(step=LOGITS), ends, generator)
    keywords = x.keywords()
    keywords.update(fill=True, out=x.new_out())
    return Inputs(case, ends, logits=run_step(**keywords))
