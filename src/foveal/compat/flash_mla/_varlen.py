"""FlashMLA's dense prefill, over expanded keys and values."""

import torch

from foveal.compat._arguments import as_bool, check_axes, in_callers_words, unsupported
from foveal.formats import MAX_HEAD_SIZE
from foveal.ops.batch import Batch
from foveal.ops.flash import flash_attention
from foveal.runtime.checks import check_count

_AXES = "tokens", "heads", "size"
_NAMES = {"q_indptr": "cu_seqlens_qo", "kv_indptr": "cu_seqlens_kv", "dropout": "dropout_p"}


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_qo: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`foveal.flash_attention` of q `[T, H, D]`, which needs no bounds on the lengths.

    Without `is_varlen` the requests are equally long, and the offsets give only their number.

    Returns:
        `out` `[T, H, Dv]`, and the LSE `[T, H]`.
    """
    if as_bool("deterministic", deterministic):
        raise unsupported("deterministic", deterministic, "pass False, as FlashMLA also requires")
    for name, x in ("q", q), ("k", k), ("v", v):
        check_axes(name, x, _AXES)
    for name, x in ("cu_seqlens_qo", cu_seqlens_qo), ("cu_seqlens_kv", cu_seqlens_kv):
        check_axes(name, x, ("requests + 1",))
    if not as_bool("is_varlen", is_varlen):
        cu_seqlens_qo = _equal_offsets("q", q, len(cu_seqlens_qo) - 1)
        cu_seqlens_kv = _equal_offsets("k", k, len(cu_seqlens_kv) - 1)
    batch, causal = Batch.ragged(cu_seqlens_kv, q_indptr=cu_seqlens_qo), as_bool("causal", causal)
    with in_callers_words(_NAMES):
        return flash_attention(
            q, k, v, batch,
            softmax_scale=softmax_scale, causal=causal, dropout=dropout_p, return_lse=True,
        )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_qo: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head of `kv` has its key, and then its value."""
    k, v = _split("kv", kv, head_dim_qk)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv,
        dropout_p, softmax_scale, causal, deterministic, is_varlen,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head of `qkv` has its query, its key, and then its value."""
    q, kv = _split("qkv", qkv, head_dim_qk)
    return flash_attn_varlen_kvpacked_func(
        q, kv, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, head_dim_qk,
        dropout_p, softmax_scale, causal, deterministic, is_varlen,
    )  # fmt: skip


def _split(name: str, x: torch.Tensor, head_dim_qk: int) -> tuple[torch.Tensor, torch.Tensor]:
    check_axes(name, x, _AXES)
    check_count("head_dim_qk", head_dim_qk, 1, MAX_HEAD_SIZE)
    return x[..., :head_dim_qk], x[..., head_dim_qk:]


def _equal_offsets(name: str, x: torch.Tensor, requests: int) -> torch.Tensor:
    if requests < 1 or len(x) % requests:
        raise ValueError(
            f"is_varlen is False, but {name} has {len(x)} tokens for {requests} requests; pass True"
        )
    return torch.arange(requests + 1, dtype=torch.int32, device=x.device) * (len(x) // requests)
