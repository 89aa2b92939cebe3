"""Attention for one request, which the references of all attention ops share."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

MOST_SCORES = 2**24  # at a time, so that a long prefill fits in memory


class Scoring(NamedTuple):
    """How a request's products become scores. Its tokens' own keys come last among its keys."""

    softmax_scale: float
    softcap: float | None = None
    window: tuple[float, float] = math.inf, math.inf  # keys seen to either side of a token's own
    slopes: torch.Tensor | None = None  # [heads]
    sinks: torch.Tensor | None = None  # [heads]
    tree_mask: torch.Tensor | None = None  # [n, n], over the request's own tokens
    bias: torch.Tensor | None = None  # [n, n], added to the scores among its first n tokens
    spans: Sequence[tuple[int, int]] = ()  # of tokens that see each other, counted from the first


def descaled(rows: torch.Tensor, scale: torch.Tensor | None, request: int) -> torch.Tensor:
    """A request's `[tokens, heads, head dim]` in float64. Neighbouring heads share a scale."""
    if scale is None:
        return rows.double()
    scale = scale[request] if scale.ndim == 2 and scale.numel() > 1 else scale.flatten()
    return rows.double() * scale.double().repeat_interleave(rows.shape[1] // len(scale))[:, None]


def softmax(scores: torch.Tensor, sinks: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys' probabilities for `[tokens, heads, keys]` scores, and the LSE with any sinks.

    Dividing by the exponential of the LSE would lose the count of tied keys at huge scores.
    """
    tokens, heads, _ = scores.shape
    sinks = scores.new_full([heads], -torch.inf) if sinks is None else sinks.double()
    logits = torch.cat([scores, sinks[:, None].expand(tokens, -1, 1)], -1)
    row_max = logits.detach().amax(-1, keepdim=True)
    is_empty = row_max.isneginf() | sinks.isposinf()[:, None]
    logits = logits.masked_fill(is_empty, 0.0)  # which keeps NaN out of the gradients
    probs = logits.softmax(-1)[..., :-1].masked_fill(is_empty, 0.0)
    return probs, torch.where(is_empty, row_max, logits.logsumexp(-1, keepdim=True))[..., 0]


def _scores(
    products: torch.Tensor, scoring: Scoring, token: torch.Tensor, key: torch.Tensor
) -> torch.Tensor:
    """Key n is that of token n, so earlier keys are negative."""
    scores, ahead = products * scoring.softmax_scale, (key - token[:, None])[:, None]
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.slopes is not None:
        scores = scores - scoring.slopes.double()[:, None] * ahead.abs()
    hidden = ahead > scoring.window[1]
    for start, stop in scoring.spans:
        hidden &= ~(((start <= token) & (token < stop))[:, None] & (key < stop))[:, None]
    hidden |= ahead < -scoring.window[0]
    if scoring.tree_mask is not None:
        hidden |= ((key >= 0) & ~scoring.tree_mask[token[:, None], key.clamp_min(0)])[:, None]
    if scoring.bias is not None:
        size = len(scoring.bias)
        padded = torch.nn.functional.pad(scoring.bias.double(), (1, 1, 0, 1))
        scores = scores + padded[token[:, None].clamp_max(size), key.clamp(-1, size) + 1][:, None]
    return scores.masked_fill(hidden, -torch.inf)


def probabilities(
    q: torch.Tensor, k: torch.Tensor, scoring: Scoring
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """For some tokens at a time: which they are, their `[tokens, heads, keys]` P, and their LSE."""
    (tokens, heads, _), (keys, kv_heads, _) = q.shape, k.shape
    token, key = torch.arange(tokens, device=q.device), torch.arange(keys, device=q.device)
    step = max(MOST_SCORES // (heads * max(keys, 1)), 1)
    for rows in (slice(first, first + step) for first in range(0, tokens, step)):
        grouped = q[rows].unflatten(1, (kv_heads, -1))
        products = torch.einsum("thgd,khd->thgk", grouped, k).flatten(1, 2)
        scores = _scores(products, scoring, token[rows], key - (keys - tokens))
        yield rows, *softmax(scores, scoring.sinks)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scoring: Scoring,
    dropout: Callable[[slice], torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """O and the LSE of float64 `[tokens or keys, heads, head dim]`. Both are differentiable.

    `dropout` gives the factors of some tokens' probabilities.
    """
    out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2])
    for rows, probs, sums in probabilities(q, k, scoring):
        lse[rows] = sums
        probs = probs if dropout is None else probs * dropout(rows)
        grouped = probs.unflatten(1, (v.shape[1], q.shape[1] // v.shape[1]))
        out[rows] = torch.einsum("thgk,khd->thgd", grouped, v).flatten(1, 2)
    return out, lse


def store_lse(result: torch.Tensor | None, lse: torch.Tensor, empty_lse: str) -> None:
    if result is not None:
        result.copy_(lse.masked_fill(lse.isneginf(), float(empty_lse)))
