"""`aiter.ops.attention`: MLA's planners and stages, and paged decode."""

import torch

from foveal.compat._arguments import check_axes, in_callers_words
from foveal.compat.aiter import _paged
from foveal.compat.aiter._caches import typed
from foveal.compat.aiter._planner import (
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    get_ps_metadata_info_v1,
    get_ps_metadata_v1,
)
from foveal.compat.aiter._stages import (
    mla_decode_stage1_asm_fwd,
    mla_prefill_ps_asm_fwd,
    mla_reduce_v1,
)
from foveal.ops.batch import Batch
from foveal.runtime.checks import check_count

__all__ = [
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "get_ps_metadata_info_v1",
    "get_ps_metadata_v1",
    "mla_decode_stage1_asm_fwd",
    "mla_prefill_ps_asm_fwd",
    "mla_reduce_v1",
    "paged_attention_ragged",
]

_NAMES = {
    "q": "query",
    **dict.fromkeys(("k", "k.data"), "key_cache"),
    **dict.fromkeys(("v", "v.data"), "value_cache"),
    "k.scale": "k_scale",
    "v.scale": "v_scale",
    "out.data": "out",
    "out.scale": "fp8_out_scale",
    "kv_indices": "kv_page_indices",
    "last_page_lens": "kv_last_page_lens",
    "softmax_scale": "scale",
    "softcap": "logits_soft_cap",
}
_AXES = {
    "NHD": ("pages", "block_size", "kv_heads", "size"),
    "HND": ("pages", "kv_heads", "block_size", "size"),
}


def paged_attention_ragged(
    out: torch.Tensor,
    workspace_buffer: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    scale: float,
    kv_indptr: torch.Tensor,
    kv_page_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    block_size: int,
    max_num_partitions: int,
    alibi_slopes: torch.Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    fp8_out_scale: torch.Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
) -> torch.Tensor:
    """`foveal.paged_attention` of `mtp` tokens a request over a page list. Returns `out`.

    As in AITER, `query` decides how many requests there are, and the scales apply to an FP8 cache
    only. The workspace and the partitions are hints, and are not read.
    """
    if not isinstance(kv_cache_layout, str) or kv_cache_layout not in _AXES:
        raise ValueError(f"kv_cache_layout is {kv_cache_layout!r}; pass one of {tuple(_AXES)}")
    k = _pages("key_cache", key_cache, kv_cache_dtype, kv_cache_layout, block_size)
    v = _pages("value_cache", value_cache, kv_cache_dtype, kv_cache_layout, block_size)
    check_axes("query", query, ("tokens", "heads", "size"))
    check_axes("kv_indptr", kv_indptr, ("requests + 1",))
    check_count("mtp", mtp, 1, 2**31 - 1)
    requests = len(query) // mtp
    if len(query) % mtp or len(kv_indptr) <= requests:
        raise ValueError(
            f"query has {len(query)} tokens, mtp is {mtp} and kv_indptr has {len(kv_indptr)}"
            " offsets; pass mtp tokens and an offset for each request, and one more offset"
        )
    last_page_lens = None
    if block_size > 1:
        check_axes("kv_last_page_lens", kv_last_page_lens, ("requests",))
        last_page_lens = kv_last_page_lens[:requests]
    descales = (None, None, None) if kv_cache_dtype == "auto" else (None, k_scale, v_scale)
    scoring = _paged.Scoring(scale, True, (-1, -1), logits_soft_cap, alibi_slopes)
    with in_callers_words(_NAMES):
        batch = Batch.indexed(kv_indptr[: requests + 1], kv_page_indices, last_page_lens)
        _paged.attend(query, k, v, out, batch, scoring, None, descales, fp8_out_scale)
    return out


def _pages(name: str, cache: torch.Tensor, dtype: str, layout: str, size: int) -> torch.Tensor:
    """A view `[pages, block_size, kv_heads, size]`."""
    pages = typed(name, cache, dtype)
    check_axes(name, pages, _AXES[layout])
    pages = pages.transpose(1, 2) if layout == "HND" else pages
    if pages.shape[1] != size:
        raise ValueError(
            f"block_size is {size!r}, but {name} has shape {list(cache.shape)} in the layout"
            f" {layout}; pass {pages.shape[1]}"
        )
    return pages
