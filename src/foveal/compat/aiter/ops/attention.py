"""`aiter.ops.attention`: MLA's planners and stages, and paged decode."""

import torch

from foveal.compat._arguments import check_axes, in_callers_words, unsupported
from foveal.compat.aiter import _paged
from foveal.compat.aiter._caches import typed
from foveal.compat.aiter._stages import (
    mla_decode_stage1_asm_fwd,
    mla_prefill_ps_asm_fwd,
    mla_reduce_v1,
)
from foveal.compat.aiter.ops.enum import MlaVersion
from foveal.ops.batch import Batch
from foveal.runtime.checks import check_count, check_output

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


# AITER's planner calls.
#
# Foveal's kernels partition the work themselves at every launch, so there is nothing to plan. These
# calls refuse what `mla_decode_fwd` could not then compute; their other arguments are hints.


Buffer = tuple[int | tuple[int, ...], torch.dtype]

_INDEX = torch.int32
_BUFFERS = (
    (2, torch.uint64),
    (1, _INDEX),
    ((1, 8), _INDEX),
    (1, _INDEX),
    ((1, 2), _INDEX),
    (1, _INDEX),
)


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[Buffer, ...]:
    """The shapes and dtypes of the six plan buffers: AITER's ranks and dtypes, but tiny."""
    return _BUFFERS


def get_mla_metadata_v1(
    seqlens_qo_indptr: torch.Tensor,
    seqlens_kv_indptr: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: torch.Tensor,
    work_info_set: torch.Tensor,
    work_indptr: torch.Tensor,
    reduce_indptr: torch.Tensor,
    reduce_final_map: torch.Tensor,
    reduce_partial_map: torch.Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int | None = MlaVersion.V32.value,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Launch nothing, and leave the buffers as they are: `mla_decode_fwd` never reads them."""
    if topk >= 0:
        raise unsupported("topk", topk, "pass -1, and the chosen keys as pages of one token")
    if mla_version is not None and mla_version != MlaVersion.V32:
        raise unsupported("mla_version", mla_version, "pass MlaVersion.V32, which is the default")


def get_ps_metadata_info_v1(
    batch_size: int, num_head_k: int, max_qlen: int, qlen_granularity: int = 256
) -> tuple[Buffer, ...]:
    """`get_mla_metadata_info_v1` for `mla_prefill_ps_asm_fwd`."""
    return _BUFFERS


def get_ps_metadata_v1(
    seqlens_qo_indptr: torch.Tensor,
    pages_kv_indptr: torch.Tensor,
    context_lens: torch.Tensor,
    gqa_ratio: int,
    num_heads_k: int,
    work_metadata_ptrs: torch.Tensor,
    work_indptr: torch.Tensor,
    work_info: torch.Tensor,
    reduce_indptr: torch.Tensor,
    reduce_final_map: torch.Tensor,
    reduce_partial_map: torch.Tensor,
    qhead_granularity: int = 1,
    qlen_granularity: int = 256,
    kvlen_granularity: int = 16,
    block_size: int = 16,
    is_causal: bool = True,
    need_lse: bool = False,
) -> None:
    """Write the count of partial tiles, by which engines size their scratch: 0, or 1 for an LSE.

    They take a plan without partial tiles to give no LSE.
    """
    for name, x in ("reduce_indptr", reduce_indptr), ("reduce_partial_map", reduce_partial_map):
        check_output(name, x, [_INDEX], getattr(x, "device", torch.device("cpu")))
    reduce_indptr.fill_(1 if need_lse else 0)
    reduce_partial_map.zero_()
