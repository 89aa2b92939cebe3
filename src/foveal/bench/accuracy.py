"""The check of a timed kernel's results against the float64 reference."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # out, or (out, lse)

BOUNDS = {"bf16": 8e-3, "fp16": 1.5e-3, "fp8": 4e-2}  # by the query
_LSE_BOUND = 1e-3
_SAMPLE_KEYS, _LEAST_SAMPLE, _MOST_SAMPLE = 2**19, 4, 16  # the last two in requests
_RUN = 16  # tokens


class Expected(NamedTuple):
    """Float64 attention on the dequantised inputs, for all of a case's tokens or a sample."""

    tokens: torch.Tensor  # their places in the query
    out: torch.Tensor  # [tokens, heads, size]
    lse: torch.Tensor
    requests: int  # that they come from
    bound: float

    @classmethod
    def of(
        cls,
        runs: Iterable[tuple[int, torch.Tensor, torch.Tensor]],
        requests: int,
        bound: float,
    ) -> "Expected":
        """From runs of tokens: the first one's place, their outputs and their LSEs."""
        starts, outs, lses = zip(*runs, strict=True)
        tokens = [at + nth for at, out in zip(starts, outs, strict=True) for nth in range(len(out))]
        places = torch.tensor(tokens, device=outs[0].device)
        return cls(places, torch.cat(outs), torch.cat(lses), requests, bound)


def evenly_spaced(size: int, most: int) -> list[int]:
    """Up to so many of `range(size)`, with the first and the last."""
    if size <= most:
        return list(range(size))
    return [nth * (size - 1) // (most - 1) for nth in range(most)]


def sampled_requests(batch: int, keys: int) -> list[int]:
    """The first and the last are among them, so a mixed batch gives a chunk and a decode."""
    return evenly_spaced(batch, min(max(_SAMPLE_KEYS // keys, _LEAST_SAMPLE), _MOST_SAMPLE))


def sampled_tokens(tokens: int) -> list[range]:
    """All of a request's, or its first, middle and last few."""
    if tokens <= 3 * _RUN:
        return [range(tokens)]
    return [range(at, at + _RUN) for at in (0, (tokens - _RUN) // 2, tokens - _RUN)]


def verdict(error: float, is_correct: bool, requests: int) -> dict[str, Any]:
    """A row's fields on accuracy."""
    shown = float(f"{error:.3g}") if math.isfinite(error) else None
    return {"error": shown, "correct": is_correct, "checked": requests}


def _worst_error(outs: Iterable[torch.Tensor], expected: torch.Tensor) -> float:
    """The largest relative L2 error of any row; infinite for a NaN."""
    size = expected.norm(dim=-1).clamp_min(torch.finfo(expected.dtype).tiny)
    errors = torch.stack([((out - expected).norm(dim=-1) / size).max() for out in outs])
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _is_close(lse: torch.Tensor, expected: torch.Tensor) -> bool:
    near = (lse - expected).abs() <= _LSE_BOUND * expected.abs().clamp_min(1)
    return bool(torch.where(expected.isinf(), lse == expected, near).all())


def judge(expected: Expected, outputs: Sequence[Output]) -> dict[str, Any]:
    """The verdict on outputs, each of which is from a copy of the inputs."""
    _, heads, size = expected.out.shape
    outs = [(x[0] if isinstance(x, tuple) else x).reshape(-1, heads, size) for x in outputs]
    error = _worst_error((out[expected.tokens] for out in outs), expected.out)
    if len(expected.tokens) < len(outs[0]):
        error = max(error, _worst_error(outs, outs[0].float()))
    lses = (x[1][expected.tokens] for x in outputs if isinstance(x, tuple))
    is_correct = error <= expected.bound and all(_is_close(x, expected.lse) for x in lses)
    return verdict(error, is_correct, expected.requests)
