"""The check of a timed kernel's results against the float64 reference."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from foveal.bench.cases import RANK, SOFTMAX_SCALE, Case
from foveal.bench.inputs import Inputs
from foveal.mla import operands, reference

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # out, or (out, lse)

_BOUNDS = {"bf16": 8e-3, "fp16": 1.5e-3, "fp8": 4e-2}  # by the query
_LSE_BOUND = 1e-3
_MOST_SCORES = 2**25  # of a case that is checked whole
_SAMPLE = 16  # requests of a larger one


def checked_requests(case: Case) -> list[int]:
    """All of them, or evenly spaced ones from the first to the last."""
    if case.rows * case.keys <= _MOST_SCORES or case.batch <= _SAMPLE:
        return list(range(case.batch))
    return [nth * (case.batch - 1) // (_SAMPLE - 1) for nth in range(_SAMPLE)]


def _expected(inputs: Inputs, request: int) -> tuple[torch.Tensor, torch.Tensor]:
    """One request's float64 attention on the dequantised inputs, and its LSE."""
    case, q, q_scale, kv, kv_scale, indices = inputs
    if indices.kv_lens is None:
        indices = indices._replace(kv_indptr=indices.kv_indptr[request : request + 2])
    else:
        one = slice(request, request + 1)
        indices = indices._replace(kv_lens=indices.kv_lens[one], table=indices.table[one])
    q = q[request * case.tokens :][: case.tokens]
    tensors = q, None, q_scale, kv, None, kv_scale, None, None, None, *indices
    return reference.attend(operands.unpack(tensors, case.cache, True, False, False), SOFTMAX_SCALE)


def _worst_error(outs: Sequence[torch.Tensor], expected: torch.Tensor) -> float:
    """The largest relative L2 error of any row; infinite for a NaN."""
    size = expected.norm(dim=-1).clamp_min(torch.finfo(expected.dtype).tiny)
    errors = torch.stack([((out - expected).norm(dim=-1) / size).max() for out in outs])
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _is_close(lse: torch.Tensor, expected: torch.Tensor) -> bool:
    near = (lse - expected).abs() <= _LSE_BOUND * expected.abs().clamp_min(1)
    return bool(torch.where(expected.isinf(), lse == expected, near).all())


def judge(inputs: Inputs, outputs: Sequence[Output]) -> dict[str, Any]:
    """A row's fields on accuracy. Each output is from a copy of `inputs`."""
    case, requests = inputs.case, checked_requests(inputs.case)
    shape = case.batch, case.tokens, case.heads
    sample = torch.tensor(requests, device=inputs.q.device)
    expected, expected_lse = map(
        torch.stack, zip(*(_expected(inputs, request) for request in requests), strict=True)
    )
    outs = [(x[0] if isinstance(x, tuple) else x).reshape(*shape, RANK) for x in outputs]
    error = _worst_error([out[sample] for out in outs], expected)
    if len(requests) < case.batch:
        error = max(error, _worst_error(outs, outs[0].float()))
    lses = [x[1].view(shape)[sample] for x in outputs] if case.lse else []
    return {
        "error": float(f"{error:.3g}") if math.isfinite(error) else None,
        "correct": error <= _BOUNDS[case.query] and all(_is_close(x, expected_lse) for x in lses),
        "checked": len(requests),
    }
