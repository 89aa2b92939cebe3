"""`aiter.ops.triton.attention.sparse_mla`."""

from typing import Any

import torch

from foveal.compat._arguments import check_axes, in_callers_words, refuse
from foveal.compat.aiter import dtypes
from foveal.compat.aiter._caches import MLA_NAMES, check_widths, scaled
from foveal.compat.aiter._paged import refuse_layouts
from foveal.formats import FLOAT_DTYPES, RECORD, RECORD_BYTES, Quantized
from foveal.ops.batch import Batch
from foveal.ops.mla import mla_decode
from foveal.runtime import checks

__all__ = ["sparse_mla_fwd"]


def sparse_mla_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    softmax_scale: float,
    *,
    kv_scale: torch.Tensor | None = None,
    kv_lora_rank: int = 512,
    qk_rope_head_dim: int = 64,
    kv_splits: int | None = None,
    skip_reduce: bool = False,
    has_invalid: bool = False,
    dot_precision: str = "bf16",
    q_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    attn_sink: torch.Tensor | None = None,
    extra_kv: torch.Tensor | None = None,
    extra_indptr: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_kv_scale: torch.Tensor | None = None,
    inv_rope_positions: torch.Tensor | None = None,
    inv_rope_cos_sin_cache: torch.Tensor | None = None,
    out_mxfp8: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Token i attends to the slots `kv_indices[kv_indptr[i]:kv_indptr[i + 1]]`.

    That is `foveal.mla_decode` with a request for each token, and pages of one key. With
    `has_invalid`, negative slots are padding. `kv_splits` and `dot_precision` are hints.

    Returns:
        `(out, lse or None)`. The LSE is `[tokens, heads]`, and includes the sink.
    """
    refuse_layouts(None, False, skip_reduce)
    for name, x in {
        "extra_kv": extra_kv,
        "extra_indptr": extra_indptr,
        "extra_indices": extra_indices,
        "extra_kv_scale": extra_kv_scale,
        "inv_rope_positions": inv_rope_positions,
        "inv_rope_cos_sin_cache": inv_rope_cos_sin_cache,
        "out_mxfp8": out_mxfp8,
    }.items():
        refuse(name, x, "pass None, as this call has one cache and a 16-bit output")
    check_widths(q, kv_lora_rank, qk_rope_head_dim)
    query, kv = scaled("q", q, "q_scale", q_scale), _slots(kv_buffer, kv_scale)
    for name, x in ("kv_indptr", kv_indptr), ("kv_indices", kv_indices):
        checks.check_tensor(name, x, [torch.int32, torch.int64], q.device)
    checks.check_shape("kv_indptr", kv_indptr, [len(q) + 1], remedy="pass tokens + 1 offsets")
    check_axes("kv_indices", kv_indices, ("slots",))
    if attn_sink is not None:
        checks.check_tensor("attn_sink", attn_sink, FLOAT_DTYPES, q.device)
        checks.check_shape("attn_sink", attn_sink, q.shape[1:2], remedy="give each head one")
    lists = _without_padding(kv_indptr, kv_indices) if has_invalid else (kv_indptr, kv_indices)
    batch = Batch.indexed(*map(_narrow, lists))
    options: dict[str, Any] = {"softmax_scale": softmax_scale, "out": out}
    with in_callers_words(MLA_NAMES):
        if attn_sink is None and not return_lse:
            return mla_decode(query, kv, batch, **options), None
        out, lse = mla_decode(query, kv, batch, **options, return_lse=True)
    if attn_sink is not None:
        out.mul_((lse - attn_sink).sigmoid().nan_to_num()[..., None])  # NaN if both are -inf
        lse = lse.logaddexp(attn_sink.float())
    return out, lse if return_lse else None


def _slots(kv_buffer: torch.Tensor, kv_scale: torch.Tensor | None) -> torch.Tensor | Quantized:
    """The cache as pages of one key."""
    checks.check_type("kv_buffer", kv_buffer, torch.Tensor, "pass the cache")
    shapes = ("slots", "width"), ("pages", "page_size", "width"), ("slots", 1, 1, "width")
    checks.check_shape("kv_buffer", kv_buffer, *shapes, remedy="view it that way")
    keys = kv_buffer.flatten(0, -2)[:, None]
    if keys.itemsize == 1 and keys.shape[2] == RECORD_BYTES:
        refuse("kv_scale", kv_scale, "pass None, as records hold their own scales")
        return Quantized(keys, format=RECORD.name)
    keys = keys.view(dtypes.fp8) if keys.dtype == torch.uint8 else keys
    return scaled("kv_buffer", keys, "kv_scale", kv_scale)


def _without_padding(
    indptr: torch.Tensor, indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The lists, moved up over their negative entries. An offset outside them stays outside."""
    is_kept, count = indices >= 0, len(indices)
    before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
    kept = indices.new_zeros(count + 1).scatter_(0, before[:-1].where(is_kept, count), indices)
    inside = indptr.clamp(0, count)
    return before[inside].where(inside == indptr, indptr), kept[:count]


def _narrow(indices: torch.Tensor) -> torch.Tensor:
    """As int32, without wrapping an entry around into the cache."""
    return indices if indices.dtype == torch.int32 else indices.clamp(-1, 2**31 - 1).int()
