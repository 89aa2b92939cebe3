"""MLA decode in PyTorch: the specification. It reads the index tensors on the host."""

from collections.abc import Sequence
from typing import Any

import torch

from foveal._runtime.runners import Tensors
from foveal.cache import reference as codes
from foveal.cache.formats import MXFP4
from foveal.mla.checks import check_contents
from foveal.mla.operands import Operands, unpack

_MOST_SCORES = 2**24  # at a time, so that a long prefill fits in memory


def _joined(latent: torch.Tensor, rope: torch.Tensor | None) -> torch.Tensor:
    return latent if rope is None else torch.cat([latent, rope], -1)


def _keys(x: Operands, pages: torch.Tensor, length: int) -> torch.Tensor:
    """[key, KV head, width] in float64."""

    def take(part: torch.Tensor) -> torch.Tensor:
        raw = part.view(torch.uint8) if part.itemsize == 1 else part
        return raw[pages].flatten(0, 1)[:length]

    data = _joined(take(x.kv), None if x.kv_rope is None else take(x.kv_rope))
    scale = take(x.kv_scale) if x.format is MXFP4 and x.kv_scale is not None else x.kv_scale
    return codes.decode(x.format, data, scale)


def _visible(
    x: Operands, request: int, token: torch.Tensor, tokens: int, keys: int
) -> torch.Tensor:
    """[token, key]. The request's own tokens have its last keys."""
    nth = torch.arange(keys, device=token.device) - (keys - tokens)
    if x.tree_mask is not None:
        return (nth < 0) | x.tree_mask[request][token[:, None], nth.clamp_min(0)]
    return nth <= (token if x.causal else torch.full_like(token, tokens))[:, None]


def attend(x: Operands, softmax_scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp in float64."""
    q = _joined(x.q.double(), None if x.q_rope is None else x.q_rope.double())
    if x.q_scale is not None:
        q *= x.q_scale.double().reshape(())
    out, lse = q.new_zeros(*q.shape[:2], x.rank), q.new_full(q.shape[:2], -torch.inf)
    heads, (_, page_size, kv_heads, _) = q.shape[1], x.kv.shape
    for request, (rows, pages, length) in enumerate(x.batch.requests(len(q), page_size)):
        tokens = rows.stop - rows.start
        if not (tokens and length):
            continue
        keys = _keys(x, pages, length)
        step = max(_MOST_SCORES // (heads * length), 1)
        for token in torch.arange(tokens, device=q.device).split(step):
            grouped = q[rows][token].unflatten(1, (kv_heads, -1))
            scores = torch.einsum("thgd,khd->thgk", grouped, keys) * softmax_scale
            visible = _visible(x, request, token, tokens, length)[:, None, None]
            scores = scores.masked_fill(~visible, -torch.inf)
            weights = scores.softmax(-1).masked_fill(~visible, 0.0)
            values = torch.einsum("thgk,khd->thgd", weights, keys[..., : x.rank])
            out[rows][token] = values.flatten(1, 2)
            lse[rows][token] = scores.logsumexp(-1).flatten(1)
    return out, lse


def decode(tensors: Tensors, scalars: Sequence[float], *options: Any) -> None:
    check_contents(tensors, *options)  # what kernels trust must not pass here by luck
    x = unpack(tensors, *options)
    out, lse = attend(x, *scalars)
    x.out.copy_(out)
    if x.lse is not None:
        x.lse.copy_(lse.masked_fill(lse.isneginf(), x.empty_lse))
