"""`aiter.ops.triton.attention.mla`: MLA over a block table. `max_seqlen_kv` is a hint."""

from typing import Any

import torch

from foveal.compat._arguments import as_bool, in_callers_words, refuse, unit_scale, unsupported
from foveal.compat.aiter._caches import MLA_NAMES, check_widths, scaled
from foveal.compat.aiter._paged import refuse_layouts
from foveal.formats.base import HALF_DTYPES
from foveal.ops.batch import Batch
from foveal.ops.mla import mla_decode
from foveal.runtime.checks import check_type

__all__ = ["mla_decode_fwd", "mla_prefill_fwd"]

_NAMES = MLA_NAMES | {
    "q.scale": "q_descale",
    "kv.scale": "kv_descale",
    "q_indptr": "cu_seqlens_q",
    "kv_lens": "seqused_k",
    "block_table": "block_tables",
}


def mla_decode_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    max_seqlen_kv: int,
    block_tables: torch.Tensor,
    softmax_scale: float,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    causal: bool,
    q_descale: torch.Tensor | None,
    kv_descale: torch.Tensor | None,
    q_scales: torch.Tensor | None = None,
    out_scale: torch.Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> torch.Tensor:
    """`foveal.mla_decode`, written into `out`, which is returned. A descale of None is 1."""
    refuse_layouts(q_scales, shuffled_kv_cache, skip_reduce)
    refuse("out_scale", out_scale, "pass None, and a 16-bit out")
    check_widths(q, kv_lora_rank, qk_rope_head_dim)
    check_type("out", out, torch.Tensor, "pass the tensor to write")
    query = _descaled("q", q, "q_descale", q_descale)
    kv = _descaled("kv_buffer", kv_buffer, "kv_descale", kv_descale)
    causal = as_bool("causal", causal)
    with in_callers_words(_NAMES):
        batch = Batch.paged(seqused_k, block_tables, q_indptr=cu_seqlens_q)
        mla_decode(query, kv, batch, softmax_scale=softmax_scale, causal=causal, out=out)
    return out


def mla_prefill_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    max_seqlen_kv: int,
    block_tables: torch.Tensor,
    softmax_scale: float,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    causal: bool,
    q_descale: torch.Tensor | None,
    kv_descale: torch.Tensor | None,
    out_scale: torch.Tensor | None = None,
    shuffled_kv_cache: bool = False,
) -> torch.Tensor:
    """`mla_decode_fwd`, which serves any number of tokens."""
    return mla_decode_fwd(
        q, kv_buffer, out, cu_seqlens_q, seqused_k, max_seqlen_kv, block_tables, softmax_scale,
        kv_lora_rank, qk_rope_head_dim, causal, q_descale, kv_descale, None, out_scale,
        shuffled_kv_cache,
    )  # fmt: skip


def _descaled(name: str, x: torch.Tensor, scale_name: str, scale: torch.Tensor | None) -> Any:
    check_type(name, x, torch.Tensor, "pass one in 16 bits or FP8")
    if x.dtype not in HALF_DTYPES:
        return scaled(name, x, scale_name, unit_scale(x) if scale is None else scale)
    if scale is not None:
        raise unsupported(scale_name, scale, f"pass None, as {name} has dtype {x.dtype}")
    return x
