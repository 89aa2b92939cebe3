"""Paged attention in PyTorch."""

import torch

from foveal.backends.reference.attention import Scoring, attend, descaled, store_lse
from foveal.formats import INT4, Heads
from foveal.formats.fp8 import encode_fp8
from foveal.formats.int4 import restored
from foveal.ops.paged import PagedAttention
from foveal.runtime.arguments import pointer_dtype


def _rows(cache: torch.Tensor, pages: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    """Gather `[keys, KV heads, head dim]` at these positions of a request that has these pages."""
    page, within = pages.to(position.device)[position // cache.shape[1]], position % cache.shape[1]
    return cache.view(pointer_dtype(cache))[page, within].view(cache.dtype)


def _values(
    cache: Heads, pages: torch.Tensor, position: torch.Tensor, request: int
) -> torch.Tensor:
    """Those rows in float64."""
    codes = _rows(cache.data, pages, position)
    if cache.format is None:
        return descaled(codes, cache.scale, request)
    scales = _rows(cache.scale, pages, position).unsqueeze(-1)
    return restored(INT4.decode(codes, scales), cache.calibration)


def paged_attention(call: PagedAttention) -> None:
    x = call.as_pages()
    out = x.q.new_zeros(x.out.shape, dtype=torch.float64)
    lse, size = out.new_full(out.shape[:2], -torch.inf), x.batch.size
    requests = x.batch.on_host(x.added).requests(len(out), x.k.shape[1])
    masks = x.masks_on_host()
    for request, (rows, pages, length) in enumerate(requests):
        if not (tokens := rows.stop - rows.start):
            continue
        (first, spans, is_causal), (left, right), past = masks[request], x.window, length - tokens
        first = max(past - left, first)  # earlier pages may have been freed
        position = torch.arange(length, device=out.device)[first:]
        slopes = None if x.alibi_slopes is None else x.alibi_slopes.expand(size, -1)[request]
        tree_mask = None if x.tree_mask is None else x.tree_mask[request]
        scoring = Scoring(
            x.softmax_scale, x.softcap, (left, 0 if is_causal else right), slopes, x.sinks,
            tree_mask, x.bias, [(start - past, stop - past) for start, stop in spans],
        )  # fmt: skip
        k, v = (_values(cache, pages, position, request) for cache in x.caches)
        out[rows], lse[rows] = attend(descaled(x.q[rows], x.q_scale, request), k, v, scoring)
    if x.out_scale is None:
        x.out.copy_(out)
    else:
        codes = encode_fp8(out.float() / x.out_scale.reshape(()), x.out.dtype)
        x.out.view(torch.uint8).copy_(codes)
    store_lse(x.lse, lse, x.empty_lse)
