"""AITER's planner calls.

Foveal's kernels partition the work themselves at every launch, so there is nothing to plan. These
calls refuse what `mla_decode_fwd` could not then compute; their other arguments are hints.
"""

import torch

from foveal.compat._arguments import unsupported
from foveal.compat.aiter._enums import MlaVersion
from foveal.runtime.checks import check_count, check_output

Buffer = tuple[int | tuple[int, ...], torch.dtype]

_INDEX, _MAX_INDEX = torch.int32, 2**31 - 1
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


def get_meta_param(
    num_kv_splits: int | None,
    bs: int,
    total_kv: int,
    nhead: int,
    max_seqlen_q: int,
    dtype: torch.dtype,
    tg_factor: int = 1,
    ignore_total_kv: int = 0,
) -> tuple[int, torch.Tensor]:
    """The splits of each request, which are one unless they are given, and their indptr."""
    splits = 1 if num_kv_splits is None else num_kv_splits
    check_count("num_kv_splits", splits, 1, _MAX_INDEX)
    check_count("bs", bs, 0, _MAX_INDEX // splits)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return splits, torch.arange(0, (bs + 1) * splits, splits, dtype=_INDEX, device=device)
