"""Flash attention in PyTorch: the specification. It reads the index tensors on the host."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from foveal.prefill.checks import check_contents
from foveal.prefill.dropout import kept
from foveal.prefill.operands import Operands, named
from foveal.runtime.library import Tensors

_MOST_SCORES = 2**24  # at a time, so that a long prefill fits in memory


def real_rows(x: Operands, name: str, request: int, index: Any) -> torch.Tensor:
    """A request's [token, head, size] in float64."""
    data, scale = getattr(x, name)[index].double(), getattr(x, f"{name}_scale")
    if name == "k" and x.k_rope is not None:
        data = torch.cat([data, x.k_rope[index].double()[:, None].expand(*data.shape[:2], -1)], -1)
    if scale is None:
        return data
    kv_heads = x.k.shape[-2]
    scale = (scale if scale.numel() > 1 else scale.reshape(())).expand(x.requests, kv_heads)
    return data * scale[request].double().repeat_interleave(data.shape[1] // kv_heads)[:, None]


def _scores(
    x: Operands, request: int, products: torch.Tensor, ahead: torch.Tensor, softcap: float
) -> torch.Tensor:
    """[token, head, key], for keys that lie so far `ahead` of the tokens' own."""
    scores = softcap * torch.tanh(products / softcap) if x.options.has_softcap else products
    if x.alibi_slopes is not None:
        slopes = x.alibi_slopes.expand(x.requests, -1)[request]
        scores = scores - slopes.double()[:, None] * ahead.abs()
    return scores.masked_fill((ahead < -x.window[0]) | (ahead > x.window[1]), -torch.inf)


def weights_of(
    x: Operands, request: int, indices: tuple[Any, Any], scalars: Sequence[float]
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor | None]]:
    """For some of a request's tokens at a time: which they are, their [token, head, key] weights
    before dropout, their LSE, and which weights are kept. `indices` is one of `x.spans()`.
    """
    softmax_scale, softcap, rate = scalars
    q, k = real_rows(x, "q", request, indices[0]), real_rows(x, "k", request, indices[1])
    tokens, heads, _ = q.shape
    sinks = q.new_full([heads], -torch.inf) if x.sinks is None else x.sinks.double()
    key = torch.arange(-len(k), 0, device=q.device)
    step = max(_MOST_SCORES // (heads * max(len(k), 1)), 1)
    for first in range(0, tokens, step):
        rows = slice(first, first + step)
        token = torch.arange(tokens, device=q.device)[rows]
        grouped = q[rows].unflatten(1, (k.shape[1], -1))
        products = torch.einsum("thgd,khd->thgk", grouped, k).flatten(1, 2) * softmax_scale
        scores = _scores(x, request, products, key - (token - tokens)[:, None, None], softcap)
        logits = torch.cat([scores, sinks[:, None].expand(len(token), -1, 1)], -1)
        largest = logits.detach().amax(-1, keepdim=True)
        logits = logits.masked_fill(largest.isinf(), 0.0)  # which keeps NaN out of the gradients
        weights = logits.softmax(-1)[..., :-1].masked_fill(largest.isinf(), 0.0)
        lse = torch.where(largest.isinf(), largest, logits.logsumexp(-1, keepdim=True))[..., 0]
        is_kept = None if x.seed is None else kept(x.seed, rate, request, heads, token, key)
        yield rows, weights, lse, is_kept


def attend(x: Operands, scalars: Sequence[float]) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp in float64. Autograd can differentiate both."""
    out = x.q.new_zeros((*x.q.shape[:-1], x.v.shape[-1]), dtype=torch.float64)
    lse = out.new_full(out.shape[:-1], -torch.inf)
    for request, indices in enumerate(x.spans()):
        values = real_rows(x, "v", request, indices[1])
        for rows, weights, sums, is_kept in weights_of(x, request, indices, scalars):
            if is_kept is not None:
                weights = weights * is_kept / (1 - scalars[2])
            grouped = weights.unflatten(1, (values.shape[1], x.group))
            out[indices[0]][rows] = torch.einsum("thgk,khd->thgd", grouped, values).flatten(1, 2)
            lse[indices[0]][rows] = sums
    return out, lse


def attention(tensors: Tensors, scalars: Sequence[float], *options: Any) -> None:
    check_contents(tensors, *options)  # what kernels trust must not pass here by luck
    x = named(tensors, *options)
    out, lse = attend(x, scalars)
    x.out.copy_(out)
    if x.lse is not None:
        x.lse.copy_(lse.masked_fill(lse.isneginf(), float(x.options.empty_lse)))
