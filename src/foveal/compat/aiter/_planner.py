"""AITER's planner calls.

Foveal's kernels partition the work themselves at every launch, so there is nothing to plan. These
calls refuse what `mla_decode_fwd` could not then compute; their other arguments are hints.
"""

import torch

from foveal.compat._errors import ONE_RANK, unsupported

_DENSE = "pass the chosen keys as a page list with pages of one token"

Buffer = tuple[int | tuple[int, ...], torch.dtype]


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
    if is_sparse:
        raise unsupported("is_sparse", is_sparse, _DENSE)
    index = torch.int32
    return (2, torch.uint64), (1, index), ((1, 8), index), (1, index), ((1, 2), index), (1, index)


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
    mla_version: object = None,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Launch nothing, and leave the buffers as they are: `mla_decode_fwd` never reads them."""
    if topk >= 0:
        raise unsupported("topk", topk, _DENSE)
    if is_cp_round_robin:
        raise unsupported("is_cp_round_robin", is_cp_round_robin, ONE_RANK)
    if mla_version is not None:
        raise unsupported("mla_version", mla_version, "leave it out, for the default cache layout")
