"""`aiter.ops.triton.attention.unified_attention`."""

import torch

from foveal.compat._arguments import in_callers_words
from foveal.compat.aiter import _paged
from foveal.ops.batch import Batch
from foveal.runtime.checks import check_type

__all__ = ["unified_attention"]

_NAMES = _paged.NAMES | {"kv_lens": "seqused_k", "bias": "qq_bias"}


def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    q_scales: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> torch.Tensor:
    """`foveal.paged_attention` over a block table, written into `out`, which is returned.

    A descale has one element, or broadcasts to `[requests, kv_heads]`. None is 1. `max_seqlen_k` is
    a hint, and is not read.
    """
    _paged.refuse_layouts(q_scales, shuffled_kv_cache, skip_reduce)
    check_type("cu_seqlens_q", cu_seqlens_q, torch.Tensor, "pass one on the query's device")
    scoring = _paged.Scoring(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, qq_bias
    )
    descales = q_descale, k_descale, v_descale
    with in_callers_words(_NAMES):
        batch = Batch.paged(seqused_k, block_table, q_indptr=cu_seqlens_q)
        _paged.attend(q, k, v, out, batch, scoring, max_seqlen_q, descales, output_scale)
    return out
