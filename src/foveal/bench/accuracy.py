"""The check of a timed kernel's results against attention in float64."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

import foveal

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # out, or (out, lse)

BOUNDS = {"bf16": 8e-3, "fp16": 1.5e-3, "fp8": 4e-2}  # on the relative error, by the query's dtype
_LSE_BOUND = 1e-3
_SAMPLE_KEYS, _LEAST_SAMPLE, _MOST_SAMPLE = 2**19, 4, 16  # keys, requests, requests
_RUN = 16  # consecutive tokens that are checked together
_MOST_SCORES = 2**24  # computed at a time, so that a long prompt fits in memory


class Expected(NamedTuple):
    """Float64 attention on the dequantised inputs, for all of a case's tokens or a sample."""

    tokens: torch.Tensor  # their indices in q
    out: torch.Tensor  # [tokens, heads, head dim]
    lse: torch.Tensor
    requests: int  # how many requests the tokens come from
    bound: float

    @classmethod
    def of(
        cls,
        runs: Iterable[tuple[int, torch.Tensor, torch.Tensor]],
        requests: int,
        bound: float,
    ) -> "Expected":
        """Join runs of tokens, each given as its first token's index, its outputs and its LSEs."""
        starts, outs, lses = zip(*runs, strict=True)
        tokens = [at + nth for at, out in zip(starts, outs, strict=True) for nth in range(len(out))]
        places = torch.tensor(tokens, device=outs[0].device)
        return cls(places, torch.cat(outs), torch.cat(lses), requests, bound)


def cached_keys(cache: torch.Tensor | foveal.Quantized, pages: torch.Tensor) -> torch.Tensor:
    """The dequantised contents of these pages, as float64 `[keys, ...]`."""
    if isinstance(cache, torch.Tensor):
        return cache[pages].flatten(0, 1).double()

    def take(x: torch.Tensor) -> torch.Tensor:  # PyTorch cannot index every 8-bit dtype
        return (x.view(torch.uint8) if x.itemsize == 1 else x)[pages].contiguous().view(x.dtype)

    scale = cache.scale if cache.scale is None or cache.scale.numel() == 1 else take(cache.scale)
    some = foveal.Quantized(take(cache.data), scale, cache.format)
    return foveal.dequantize(some, dtype=torch.float32, backend="reference").flatten(0, 1).double()


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float,
    causal: bool = True,
    window: int = 0,
    ahead: Sequence[int] = (),
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE of one request, from float64 `[tokens or keys, heads, head dim]`.

    The query tokens own the last keys. `window` counts a token's own key, and 0 means no window.
    With `ahead`, each token sees so many later keys, and the keys end with the last token's.
    A row that sees no key has a zero output and an LSE of -inf.
    """
    heads, kv_heads, outs, lses = q.shape[1], k.shape[1], [], []
    key = torch.arange(len(k), device=q.device)
    ahead = ahead or [0] * len(q)
    own_keys = torch.arange(len(k) - len(q), len(k), device=q.device) - sum(ahead[-1:])
    later = own_keys.new_tensor(ahead)
    step = max(_MOST_SCORES // max(heads * len(k), 1), 1)
    for some, own, more in zip(*(x.split(step) for x in (q, own_keys, later)), strict=True):
        scores = torch.einsum("thgd,khd->thgk", some.unflatten(1, (kv_heads, -1)), k)
        behind = (own[:, None] - key)[:, None, None]
        hidden = ((behind < -more[:, None, None, None]) & causal) | (behind >= (window or len(k)))
        scores = (scores * softmax_scale).masked_fill(hidden, -math.inf)
        probs = scores.softmax(-1).masked_fill(hidden, 0)
        outs.append(torch.einsum("thgk,khd->thgd", probs, v).flatten(1, 2))
        lses.append(scores.logsumexp(-1).flatten(1))
    return torch.cat(outs), torch.cat(lses)


def evenly_spaced(size: int, most: int) -> list[int]:
    """At most `most` evenly spaced members of `range(size)`, with the first and the last."""
    if size <= most:
        return list(range(size))
    return [nth * (size - 1) // (most - 1) for nth in range(most)]


def sampled_requests(batch: int, keys: int) -> list[int]:
    """The requests to check. They include both ends: a mixed batch's chunk, and a decode."""
    return evenly_spaced(batch, min(max(_SAMPLE_KEYS // keys, _LEAST_SAMPLE), _MOST_SAMPLE))


def sampled_tokens(tokens: int) -> list[range]:
    """The runs of a request's tokens to check: all, or the first, middle and last few."""
    if tokens <= 3 * _RUN:
        return [range(tokens)]
    return [range(at, at + _RUN) for at in (0, (tokens - _RUN) // 2, tokens - _RUN)]


def verdict(error: float, is_correct: bool, requests: int) -> dict[str, Any]:
    """The fields of a result's row that describe accuracy."""
    shown = float(f"{error:.3g}") if math.isfinite(error) else None
    return {"error": shown, "correct": is_correct, "checked": requests}


def worst_error(outs: Iterable[torch.Tensor], expected: torch.Tensor) -> float:
    """The largest relative L2 error of any row; infinite for a NaN."""
    size = expected.norm(dim=-1).clamp_min(torch.finfo(expected.dtype).tiny)
    errors = torch.stack([((out - expected).norm(dim=-1) / size).max() for out in outs])
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _is_close(lse: torch.Tensor, expected: torch.Tensor) -> bool:
    near = (lse - expected).abs() <= _LSE_BOUND * expected.abs().clamp_min(1)
    return bool(torch.where(expected.isinf(), lse == expected, near).all())


def judge(expected: Expected, outputs: Sequence[Output]) -> dict[str, Any]:
    """Check outputs, each of which comes from one copy of the inputs.

    If only a sample of the tokens has expected values, all rows must also match the first output.
    """
    _, heads, size = expected.out.shape
    outs = [(x[0] if isinstance(x, tuple) else x).reshape(-1, heads, size) for x in outputs]
    error = worst_error((out[expected.tokens] for out in outs), expected.out)
    if len(expected.tokens) < len(outs[0]):
        error = max(error, worst_error(outs, outs[0].float()))
    lses = (x[1][expected.tokens] for x in outputs if isinstance(x, tuple))
    is_correct = error <= expected.bound and all(_is_close(x, expected.lse) for x in lses)
    return verdict(error, is_correct, expected.requests)
