"""MLA in PyTorch: the specification. Dense decode reads the index tensors on the host."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from foveal.cache.indices import Indices
from foveal.cache.modifiers import softmax_with_sinks
from foveal.mla.checks import check_contents
from foveal.mla.operands import BATCH, Operands, unpack, unpack_sparse
from foveal.mla.selection import Selection
from foveal.runtime.library import Tensors

_MOST_SCORES = 2**24  # at a time, so that a long prefill fits in memory


def _joined(latent: torch.Tensor, rope: torch.Tensor | None) -> torch.Tensor:
    return latent if rope is None else torch.cat([latent, rope], -1)


def _query(x: Operands) -> torch.Tensor:
    q = _joined(x.q.double(), None if x.q_rope is None else x.q_rope.double())
    return q if x.q_scale is None else q * x.q_scale.double().reshape(())


def _keys(x: Operands, pages: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """[..., KV head, width] in float64."""

    def take(part: torch.Tensor) -> torch.Tensor:
        raw = part.view(torch.uint8) if part.itemsize == 1 else part
        return raw[pages, offsets]

    data = _joined(take(x.kv), None if x.kv_rope is None else take(x.kv_rope))
    scale: Any = x.kv_scale
    return x.format.decode(data, take(scale) if x.format.traits.has_scale_rows else scale)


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
    q, batch = _query(x), cast(Indices, x.batch)
    out, lse = q.new_zeros(*q.shape[:2], x.rank), q.new_full(q.shape[:2], -torch.inf)
    heads, (_, page_size, kv_heads, _) = q.shape[1], x.kv.shape
    for request, (rows, pages, length) in enumerate(batch.requests(len(q), page_size)):
        tokens = rows.stop - rows.start
        if not (tokens and length):
            continue
        position = torch.arange(length, device=pages.device)
        keys = _keys(x, pages[position // page_size], position % page_size)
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
    _store(x, slice(None), *attend(x, *scalars))


def _store(x: Operands, rows: slice, out: torch.Tensor, lse: torch.Tensor) -> None:
    x.out[rows] = out
    if x.lse is not None:
        x.lse[rows] = lse.masked_fill(lse.isneginf(), x.empty_lse)


def sparse(tensors: Tensors, scalars: Sequence[float], *options: Any) -> None:
    x, selection = unpack_sparse(tensors, *options), Selection(*tensors[BATCH:])
    (pages, page_size, _, _), lengths = x.kv.shape, selection.row_lengths(x.sharing)
    indices = selection.indices[:, : None if pages * page_size else 0]
    position = torch.arange(indices.shape[1], device=indices.device)
    step = max(_MOST_SCORES // (max(len(position), 1) * max(x.q.shape[1:])), 1)
    for rows in (slice(first, first + step) for first in range(0, len(x.q), step)):
        slots = indices[rows].long()
        hidden = (slots < 0) | (slots >= pages * page_size) | (position >= lengths[rows, None])
        slots = slots.masked_fill(hidden, 0)
        keys = _keys(x, slots // page_size, slots % page_size)[:, :, 0]
        keys = keys.masked_fill(hidden[..., None], 0.0)
        q = _query(x._replace(q=x.q[rows], q_rope=None if x.q_rope is None else x.q_rope[rows]))
        scores = (q @ keys.mT * scalars[0]).masked_fill(hidden[:, None], -torch.inf)
        weights, total = softmax_with_sinks(scores, x.sinks)
        lse = scores.logsumexp(-1)
        _store(x, rows, weights @ keys[..., : x.rank], lse if x.lse_omits_sinks else total)
        if selection.max_logits is not None:
            selection.max_logits[rows] = scores.amax(-1) if len(position) else lse
