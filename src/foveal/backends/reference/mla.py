"""Dense and sparse MLA in PyTorch."""

import math

import torch

from foveal.backends.reference.attention import MOST_SCORES, Scoring, attend, softmax, store_lse
from foveal.ops.mla import LatentCache, MlaDecode, SparseMla, cache_of
from foveal.runtime.arguments import pointer_dtype


def _query(x: MlaDecode | SparseMla, rows: slice) -> torch.Tensor:
    """Return some tokens of Q in float64, descaled, and joined with any separate RoPE part."""
    q = torch.cat([part[rows].double() for part in (x.q, x.q_rope) if part is not None], -1)
    return q if x.q_scale is None else q * x.q_scale.double().reshape(-1, 1)


def _keys(cache: LatentCache, pages: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Return the keys at these pages and offsets, as float64 `[..., KV heads, width]`."""

    def take(part: torch.Tensor) -> torch.Tensor:
        return part.view(pointer_dtype(part))[pages, offsets]

    data = torch.cat([take(part) for part in (cache.data, cache.rope) if part is not None], -1)
    has_rows = cache.format.traits.has_scale_rows
    return cache.format.decode(data, take(cache.scale) if has_rows else cache.scale)


def mla_decode(x: MlaDecode) -> None:
    cache, (left, right) = cache_of(x), (math.inf if side is None else side for side in x.window)
    out = x.q.new_zeros(*x.q.shape[:2], cache.rank, dtype=torch.float64)
    lse, page_size = out.new_full(out.shape[:2], -torch.inf), cache.data.shape[1]
    requests = x.batch.for_pages(page_size).requests(len(out), page_size)
    for request, (rows, pages, length) in enumerate(requests):
        if tokens := rows.stop - rows.start:
            first = int(max(length - tokens - left, 0))  # earlier pages may have been freed
            position = torch.arange(first, length, device=pages.device)
            keys = _keys(cache, pages[position // page_size], position % page_size)
            tree_mask = None if x.tree_mask is None else x.tree_mask[request]
            scoring = Scoring(x.softmax_scale, None, (left, right), None, x.sinks, tree_mask)
            out[rows], lse[rows] = attend(_query(x, rows), keys, keys[..., : cache.rank], scoring)
    x.out.copy_(out)
    store_lse(x.lse, lse, x.empty_lse)


def _selected(x: SparseMla, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the keys that some tokens select from `x.kv`, and which entries select nothing."""
    cache, lengths = cache_of(x), x.row_lengths()
    pages, page_size = cache.data.shape[:2]
    slots = x.indices[rows, : None if pages * page_size else 0].long()
    position = torch.arange(slots.shape[1], device=slots.device)
    hidden = (slots < 0) | (slots >= pages * page_size) | (position >= lengths[rows, None])
    slots = slots.masked_fill(hidden, 0)
    keys = _keys(cache, slots // page_size, slots % page_size)[:, :, 0]
    return keys.masked_fill(hidden[..., None], 0.0), hidden


def sparse_mla(x: SparseMla) -> None:
    entries = sum(part.indices.shape[1] for part in x.by_cache())
    step = max(MOST_SCORES // (max(entries, 1) * max(x.q.shape[1:])), 1)
    for rows in (slice(first, first + step) for first in range(0, len(x.q), step)):
        found = (_selected(part, rows) for part in x.by_cache())
        keys, hidden = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        scores = _query(x, rows) @ keys.mT * x.softmax_scale
        scores = scores.masked_fill(hidden[:, None], -torch.inf)
        (probs, with_sinks), lse = softmax(scores, x.sinks), scores.logsumexp(-1)
        x.out[rows] = probs @ keys[..., : x.out.shape[2]]
        if x.lse is not None:
            store_lse(x.lse[rows], lse if x.lse_omits_sinks else with_sinks, x.empty_lse)
        if x.max_logits is not None:
            x.max_logits[rows] = scores.amax(-1) if keys.shape[1] else lse
