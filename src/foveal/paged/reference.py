"""Paged attention in PyTorch: the specification. It reads the index tensors on the host."""

from collections.abc import Sequence
from typing import Any

import torch

from foveal.cache.modifiers import softmax_with_sinks
from foveal.formats.fp8 import encode_fp8
from foveal.paged.checks import check_contents
from foveal.paged.operands import Operands, unpack
from foveal.runtime.arguments import pointer_dtype
from foveal.runtime.library import Tensors

_MOST_SCORES = 2**24  # at a time, so that a long prefill fits in memory


def _descaled(
    x: Operands, rows: torch.Tensor, scale: torch.Tensor | None, request: int
) -> torch.Tensor:
    """A request's [token or key, head, size] in float64."""
    if scale is None:
        return rows.double()
    kv_heads = x.k.shape[2]
    scale = (scale if scale.numel() > 1 else scale.reshape(())).expand(x.batch.size, kv_heads)
    by_head = scale[request].double().repeat_interleave(rows.shape[1] // kv_heads)
    return rows.double() * by_head[:, None]


def _rows(cache: torch.Tensor, pages: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    """[key, KV head, size]."""
    page, within = pages.to(position.device)[position // cache.shape[1]], position % cache.shape[1]
    return cache.view(pointer_dtype(cache))[page, within].view(cache.dtype)


def _modified(
    x: Operands, request: int, scores: torch.Tensor, token: torch.Tensor, nth: torch.Tensor
) -> torch.Tensor:
    """[token, head, key] scores with their biases and masks. Key `nth` is that of token `nth`."""
    (left, right), ahead = x.window, (nth - token[:, None])[:, None]
    if x.alibi_slopes is not None:
        slopes = x.alibi_slopes.expand(x.batch.size, -1)[request]
        scores = scores - slopes.double()[:, None] * ahead.abs()
    hidden = (ahead < -left) | (ahead > right)
    if x.tree_mask is not None:
        hidden |= ((nth >= 0) & ~x.tree_mask[request][token[:, None], nth.clamp_min(0)])[:, None]
    if x.bias is not None:
        size = len(x.bias)
        padded = torch.nn.functional.pad(x.bias.double(), (1, 1, 0, 1))
        scores = scores + padded[token[:, None].clamp_max(size), nth.clamp(-1, size) + 1][:, None]
    return scores.masked_fill(hidden, -torch.inf)


def attend(x: Operands, softmax_scale: float, softcap: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp in float64."""
    q = x.q.double()
    out, lse = torch.zeros_like(q), q.new_full(q.shape[:2], -torch.inf)
    heads, (_, page_size, kv_heads, _) = q.shape[1], x.k.shape
    requests = x.batch.on_host(x.options.added).requests(len(q), page_size)
    for request, (rows, pages, length) in enumerate(requests):
        tokens = rows.stop - rows.start
        if not tokens:
            continue
        first = 0 if x.first_keys is None else int(x.first_keys[request])
        first = max(length - tokens - x.window[0], first)
        position = torch.arange(length, device=q.device)[first:]
        own = _descaled(x, q[rows], x.q_scale, request)
        keys = _descaled(x, _rows(x.k, pages, position), x.k_scale, request)
        values = _descaled(x, _rows(x.v, pages, position), x.v_scale, request)
        step = max(_MOST_SCORES // (heads * max(len(position), 1)), 1)
        for token in torch.arange(tokens, device=q.device).split(step):
            grouped = own[token].unflatten(1, (kv_heads, -1))
            scores = torch.einsum("thgd,khd->thgk", grouped, keys).flatten(1, 2) * softmax_scale
            if x.options.has_softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores = _modified(x, request, scores, token, position - (length - tokens))
            weights, sums = softmax_with_sinks(scores, x.sinks)
            weights = weights.unflatten(1, (kv_heads, -1))
            out[rows][token] = torch.einsum("thgk,khd->thgd", weights, values).flatten(1, 2)
            lse[rows][token] = sums
    return out, lse


def attention(tensors: Tensors, scalars: Sequence[float], *options: Any) -> None:
    check_contents(tensors, *options)  # what kernels trust must not pass here by luck
    x = unpack(tensors, *options)
    out, lse = attend(x, *scalars)
    if x.out_scale is None:
        x.out.copy_(out)
    else:
        codes = encode_fp8(out.float() / x.out_scale.reshape(()), x.out.dtype)
        x.out.view(torch.uint8).copy_(codes)
    if x.lse is not None:
        x.lse.copy_(lse.masked_fill(lse.isneginf(), x.empty_lse))
