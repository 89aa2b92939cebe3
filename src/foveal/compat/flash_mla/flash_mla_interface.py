"""`flash_mla.flash_mla_interface`."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from foveal.compat._arguments import as_bool, check_axes, in_callers_words
from foveal.compat.flash_mla import _checks
from foveal.compat.flash_mla._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from foveal.formats import V4_RECORD
from foveal.formats.base import HALF_DTYPES
from foveal.ops.mla import MLA_DECODE, SPARSE_MLA, Axes, MlaDecode, SparseMla
from foveal.runtime.allocation import new_tensor
from foveal.runtime.checks import check_count, check_shape, check_tensor, check_type, finite_float

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_sparse_fwd_small_heads",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

_SPARSE_NAMES = {"sinks": "attn_sink", "lengths": "topk_length"}
_NAMES = _SPARSE_NAMES | {
    "kv": "k_cache",
    "kv.data": "k_cache",
    "extra_kv": "extra_k_cache",
    "extra_kv.data": "extra_k_cache",
    "extra_indices": "extra_indices_in_kvcache",
    "extra_lengths": "extra_topk_length",
    "kv_lens": "cache_seqlens",
    "q.scale": "descale_q",
    "kv.scale": "descale_k",
}


@dataclass(eq=False)
class FlashMLASchedMeta:
    """Stands for a plan. The kernels divide the work at every launch, so it fits any call.

    Callers may set and read FlashMLA's fields. Foveal ignores them.
    """

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: torch.Tensor | None = None
    num_splits: torch.Tensor | None = None


def get_mla_metadata(
    *args: Any, **kwargs: Any
) -> tuple[FlashMLASchedMeta, None] | tuple[torch.Tensor, torch.Tensor]:
    """`tile_scheduler_metadata` and `num_splits`, which are never read. Launches nothing.

    The older call, which starts with `cache_seqlens`, is `get_mla_decoding_metadata`.
    """
    cache_seqlens = args[0] if args else kwargs.get("cache_seqlens")
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    return _unread_plan("cache_seqlens", cache_seqlens)


def get_mla_decoding_metadata(
    seqlens_k: torch.Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Two uninitialised tensors, because callers copy them into their CUDA graphs' buffers."""
    return _unread_plan("seqlens_k", seqlens_k)


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | torch.Tensor,
    num_splits: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`foveal.mla_decode` of q `[B, Sq, H, D]` over `k_cache` `[pages, page_size, Hk, D]`.

    With `indices` `[B, Sq, k]` it is `foveal.sparse_mla`, which takes `topk_length` `[B]` and
    `attn_sink` `[H]`, and has no use for `block_table` and `cache_seqlens`. The `extra_*` arguments
    add a second cache of the same layout to its softmax.

    An FP8 cache holds records of 656 bytes, or for a q of 512 with `indices`, of 584. With an FP8 q
    it holds plain keys, which take the descales.
    `use_legacy` chooses between two sets of FlashMLA's kernels, and changes nothing here.
    A q or indices whose first two axes cannot be viewed as one are copied.

    Returns:
        `out` `[B, Sq, H, head_dim_v]`, and the LSE `[B, H, Sq]`, which is a transposed view. A row
        that sees no key is zeros, and its LSE is +inf. The LSE leaves out any sink.
    """
    _check_plan(tile_scheduler_metadata, num_splits)
    causal = as_bool("causal", causal)
    invariant = as_bool("enable_batch_invariant", enable_batch_invariant)
    requests, tokens, heads, width = _checks.query_shape(q, head_dim_v, indices is None)
    format = _checks.cache_format(k_cache, q, is_fp8_kvcache, kv_format)
    q_scale = _checks.descale("descale_q", descale_q, q)
    k_scale = _checks.descale("descale_k", descale_k, q)
    extra_indices = extra_indices_in_kvcache
    if indices is None:
        if format == V4_RECORD.name:
            raise ValueError("indices is None, but k_cache has 584-byte records; pass indices")
        batch = _checks.dense_keys(cache_seqlens, block_table, requests, attn_sink)
        if not topk_length is extra_k_cache is extra_indices is extra_topk_length is None:
            _checks.refuse_dense_extras(
                topk_length=topk_length, extra_k_cache=extra_k_cache,
                extra_indices_in_kvcache=extra_indices, extra_topk_length=extra_topk_length,
            )  # fmt: skip
    else:
        if causal:
            raise ValueError("causal is True, but indices decides what is seen; pass causal=False")
        indices = _checks.decode_indices("indices", indices, requests, tokens)
        if extra_indices is not None:
            extra_indices = _checks.decode_indices(
                _NAMES["extra_indices"], extra_indices, requests, tokens
            )
        if k_cache.shape[2] != 1:  # the op would offer shapes that this call does not take
            one_head: Axes = ["pages", "page_size", 1, k_cache.shape[3]]
            check_shape("k_cache", k_cache, one_head, remedy="pass one KV head with indices")
    scale = width**-0.5 if softmax_scale is None else finite_float("softmax_scale", softmax_scale)
    shape = requests, tokens, heads, _checks.WIDTHS[width]
    if out is None:
        dtype = q.dtype if q_scale is None else torch.bfloat16
        rows = new_tensor(q, (requests * tokens, *shape[2:]), dtype)
    else:
        out = _checks.checked_out(out, shape)
        rows = out.flatten(0, 1)
    lse = new_tensor(q, (requests * tokens, heads), torch.float32)
    q, is_new = q.flatten(0, 1), out is None
    # Only the op can mark empty rows with +inf, without one more kernel.
    with in_callers_words(_NAMES):
        if indices is None:
            dense = MlaDecode(
                q, k_cache, rows, batch, scale, lse, q_scale, k_scale, format,
                batch_invariant=invariant, causal=causal, empty_lse="inf",
            )  # fmt: skip
            rows, lse = MLA_DECODE(dense, None, is_new)
        else:
            sparse = SparseMla(
                q, k_cache, rows, indices, scale, lse, q_scale, k_scale, format,
                batch_invariant=invariant, lengths=topk_length, sinks=attn_sink,
                extra_kv=extra_k_cache, extra_indices=extra_indices,
                extra_lengths=extra_topk_length, empty_lse="inf", lse_omits_sinks=True,
                tokens_per_length=tokens,
            )  # fmt: skip
            rows, lse, _ = SPARSE_MLA(sparse, None, is_new)
    out = rows.view(*shape) if out is None else out  # a tuple takes longer to parse
    return out, lse.as_strided((requests, heads, tokens), (tokens * heads, 1, heads))


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """`foveal.sparse_mla` of q `[Sq, H, D]` over kv `[Sk, 1, D]`, with indices `[Sq, 1, k]`.

    Returns:
        `out` `[Sq, H, d_v]`, and each row's largest scaled score and its LSE, both `[Sq, H]` and
        without any sink. For a row that sees no key they are zeros, -inf and +inf. The last two
        are in base 2 if `return_log2_lse` is True, and None if it is False.
    """
    in_base_2 = return_log2_lse is not None and as_bool("return_log2_lse", return_log2_lse)
    check_tensor("q", q, HALF_DTYPES)
    shapes: list[Axes] = [["tokens", "heads", width] for width in _checks.WIDTHS]
    check_shape("q", q, *shapes, remedy="pass the absorbed query")
    tokens, heads, width = q.shape
    _checks.check_value_width("d_v", d_v, width)
    _checks.check_rows(q, tokens, heads)
    is_coded = isinstance(kv, torch.Tensor) and kv.itemsize == 1  # a cast would lose its scales
    check_tensor("kv", kv, [q.dtype], remedy="pass it to foveal.sparse_mla instead" * is_coded)
    check_shape("kv", kv, ["keys", 1, width], remedy="pass keys as wide as q, with one KV head")
    check_tensor("indices", indices, [torch.int32])
    check_shape("indices", indices, [tokens, 1, "k"], remedy="give a row for each token")
    scale = finite_float("sm_scale", sm_scale)
    if is_new := out is None:
        out = q.new_empty(tokens, heads, _checks.WIDTHS[width])
    max_logits, lse = (q.new_empty(tokens, heads, dtype=torch.float32) for _ in range(2))
    call = SparseMla(
        q, kv, out, indices[:, 0], scale, lse=lse, lengths=topk_length, sinks=attn_sink,
        empty_lse="inf", lse_omits_sinks=True, max_logits=max_logits,
    )  # fmt: skip
    with in_callers_words(_SPARSE_NAMES):
        found = SPARSE_MLA(call, None, is_new)
    result, lse, max_logits = found
    if in_base_2:
        return result, max_logits / math.log(2), lse / math.log(2)
    return (result, max_logits, lse) if return_log2_lse is None else (result, None, None)


def flash_mla_sparse_fwd_small_heads(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    active_heads: int,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """`flash_mla_sparse_fwd` of the first heads of a padded q and sink, without the statistics."""
    check_axes("q", q, ("tokens", "heads", "width"))
    check_count("active_heads", active_heads, 1, q.shape[1])
    if attn_sink is not None:
        check_axes("attn_sink", attn_sink, ("heads",))
        attn_sink = attn_sink[:active_heads]
    return flash_mla_sparse_fwd(
        q[:, :active_heads], kv, indices, sm_scale,
        attn_sink=attn_sink, topk_length=topk_length, return_log2_lse=False,
    )  # fmt: skip


def _unread_plan(name: str, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor(name, lengths, [torch.int32])
    return lengths.new_empty(1, 8), lengths.new_empty(lengths.numel() + 1)


def _check_plan(metadata: object, num_splits: object) -> None:
    """The plan is not read, but a scale in its place must not be lost."""
    remedy = "pass what get_mla_metadata returned"
    if not isinstance(metadata, torch.Tensor):
        check_type("tile_scheduler_metadata", metadata, FlashMLASchedMeta, remedy)
    if num_splits is not None:
        check_type("num_splits", num_splits, torch.Tensor, remedy)
