"""The results that a case should give, for sampled rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from foveal.bench import accuracy
from foveal.bench.accuracy import BOUNDS, Expected, evenly_spaced
from foveal.bench.mla.cases import RANK, SOFTMAX_SCALE
from foveal.bench.sparse.cases import ATTEND, LOGITS, PAGE_SIZE, SELECT, TOP_K
from foveal.bench.sparse.inputs import Inputs
from foveal.formats import Quantized
from foveal.indexer.logits.operands import Operands
from foveal.indexer.logits.reference import logits_of
from foveal.ops.quantize import dequantize

_ROWS = 16
# FP8 tensor cores round their sums, so a selection may swap keys whose logits are that close.
_BOUNDS = {LOGITS: 2e-3, TOP_K: 0.0, SELECT: 1e-2}


class Positions(NamedTuple):
    """A selection that names keys by their positions, even where they are paged."""

    indices: torch.Tensor


class Scores(NamedTuple):
    step: str
    rows: torch.Tensor
    logits: torch.Tensor  # float64 [rows, keys], and 0 outside a row's range
    inside: torch.Tensor
    table: torch.Tensor | None  # of these rows


def _attention(x: Inputs, rows: torch.Tensor) -> Expected:
    indices = x.indices[rows].long()
    keys = x.k.flatten(0, -2)[indices.clamp_min(0)]
    if x.case.decode:
        records = Quantized(keys, format="fp8_ds_mla")
        keys = dequantize(records, dtype=torch.float32, backend="reference")
    scores = x.q[rows].double() @ keys.double().mT * SOFTMAX_SCALE
    scores.masked_fill_(indices[:, None] < 0, -math.inf)
    out = scores.softmax(-1) @ keys[..., :RANK].double()
    return Expected(rows, out, scores.logsumexp(-1), len(rows), BOUNDS["bf16"])


def expected(x: Inputs) -> Expected | Scores:
    case, device = x.case, x.ends.device
    rows = torch.tensor(evenly_spaced(case.batch, _ROWS), device=device)
    if case.step == ATTEND:
        return _attention(x, rows)
    ends, table = x.ends[rows], None if x.table is None else x.table[rows]
    if case.step == TOP_K:
        logits = x.logits[rows].double()
    else:
        q = x.q.view(torch.uint8)[rows].view(x.q.dtype)
        some = Operands(q, x.k, x.k_scale, x.weights[rows], None, ends, table, torch.empty(0))
        logits = torch.cat([part for _, part, _ in logits_of(some, case.longest)])
    inside = torch.arange(case.longest, device=device) < ends[:, None]
    return Scores(case.step, rows, logits.where(inside, 0), inside, table)


def _logits_errors(wanted: Scores, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    found = torch.stack([out[wanted.rows, : wanted.logits.shape[1]] for out in outputs])
    return (found.where(wanted.inside, 0) - wanted.logits).norm(dim=-1)


def _positions(wanted: Scores, output: torch.Tensor | Positions) -> torch.Tensor:
    """Of the sampled rows. A slot on another request's page is past every key."""
    if isinstance(output, Positions):
        return output.indices[wanted.rows].long()
    slots = output[wanted.rows].long()
    if wanted.table is None:
        return slots
    pages, order = wanted.table.long().sort()
    at = torch.searchsorted(pages, slots // PAGE_SIZE).clamp_max(pages.shape[1] - 1)
    page = order.gather(1, at).where(pages.gather(1, at) == slots // PAGE_SIZE, pages.shape[1])
    return slots.where(slots < 0, page * PAGE_SIZE + slots % PAGE_SIZE)


def _selection_errors(wanted: Scores, outputs: Sequence[Any]) -> torch.Tensor:
    """By how much a key that was left out beats a chosen one, scaled like a row's L2 error.

    Order and ties are free. A row that repeats a key, lacks one or leaves its range is infinite.
    """
    found = torch.stack([_positions(wanted, output) for output in outputs])
    keys, seen = wanted.logits.shape[1], wanted.inside.sum(1)
    marks = found.new_zeros((*found.shape[:2], keys + 1), dtype=torch.bool)
    marks.scatter_(2, found.where((found >= 0) & (found < keys), keys), True)
    chosen, count = marks[..., :keys] & wanted.inside, seen.clamp_max(found.shape[2])
    is_whole = (chosen.sum(2) == count) & ((found != -1).sum(2) == count)
    best_left = wanted.logits.where(wanted.inside & ~chosen, -math.inf).amax(2)
    gap = (best_left - wanted.logits.where(chosen, math.inf).amin(2)).clamp_min(0)
    return (gap * seen.sqrt()).where(is_whole, math.inf)


def judge(wanted: Expected | Scores, outputs: Sequence[Any]) -> dict[str, Any]:
    if outputs[0] is None:  # a kernel that only moves bytes has no result
        return accuracy.verdict(math.nan, True, 0)
    if isinstance(wanted, Expected):
        return accuracy.judge(wanted, outputs)
    errors = (_logits_errors if wanted.step == LOGITS else _selection_errors)(wanted, outputs)
    sizes = wanted.logits.norm(dim=1).clamp_min(torch.finfo(torch.float32).tiny)
    error = float((errors / sizes).nan_to_num(math.inf, math.inf).max())
    return accuracy.verdict(error, error <= _BOUNDS[wanted.step], len(wanted.rows))
