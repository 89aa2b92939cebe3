"""`flash_mla.flash_mla_interface`."""

from typing import Any

import torch

from foveal._runtime.checks import check_shape, check_tensor, check_type, finite_float
from foveal.cache.batch import Batch
from foveal.cache.formats import HALF_DTYPES, RANKS, RECORD, RECORD_BYTES, RECORD_WIDTH, ROPE
from foveal.compat._errors import in_callers_words, unsupported
from foveal.mla import DECODE

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_NAMES = {"kv": "k_cache", "kv.data": "k_cache", "kv_lens": "cache_seqlens"}
_WIDTHS = {rank + rope: rank for rank in RANKS for rope in (0, ROPE)}  # of values, by that of keys
_DENSE = "only dense decode is served, so leave it out"
_REMEDIES = {  # in the order of the arguments
    "indices": _DENSE,
    "attn_sink": "leave it out, and multiply the output by sigmoid(lse - attn_sink)",
    "extra_k_cache": _DENSE,
    "extra_indices_in_kvcache": _DENSE,
    "topk_length": _DENSE,
    "extra_topk_length": _DENSE,
}


class FlashMLASchedMeta:
    """Stands for a plan. The kernels divide the work at every launch, so it fits any call."""


def get_mla_metadata(
    *args: Any, **kwargs: Any
) -> tuple[FlashMLASchedMeta, None] | tuple[torch.Tensor, torch.Tensor]:
    """`tile_scheduler_metadata` and `num_splits`, which are never read. Launches nothing.

    The older call, which starts with `cache_seqlens`, gets two uninitialised tensors, because its
    callers copy them into the buffers of their CUDA graphs.
    """
    cache_seqlens = args[0] if args else kwargs.get("cache_seqlens")
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    check_tensor("cache_seqlens", cache_seqlens, [torch.int32])
    return cache_seqlens.new_empty(1, 8), cache_seqlens.new_empty(cache_seqlens.numel() + 1)


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | torch.Tensor,
    num_splits: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`foveal.mla_decode` of q `[B, Sq, H, D]` over `k_cache` `[pages, page_size, Hk, D]`.

    With `is_fp8_kvcache`, the cache holds 656-byte records. A q whose first two axes cannot be
    viewed as one is copied.

    Returns:
        `out` `[B, Sq, H, head_dim_v]`, and the LSE `[B, H, Sq]`, which is a transposed view. A row
        that sees no key is zeros, and its LSE is +inf.
    """
    extras = extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length
    for name, value in zip(_REMEDIES, (indices, attn_sink, *extras), strict=True):
        if value is not None:
            raise NotImplementedError(
                f"{name} is given, which Foveal does not support; {_REMEDIES[name]}"
            )
    _check_options(tile_scheduler_metadata, num_splits, causal, enable_batch_invariant)
    requests, tokens, heads, width = _query_shape(q, head_dim_v)
    _check_cache(k_cache, is_fp8_kvcache, width)
    if getattr(cache_seqlens, "shape", None) != (requests,):  # the op would regroup the tokens
        check_tensor("cache_seqlens", cache_seqlens, [torch.int32])
        check_shape("cache_seqlens", cache_seqlens, [requests], remedy="give one for each request")
    batch = Batch.paged(cache_seqlens, block_table)
    scale = width**-0.5 if softmax_scale is None else finite_float("softmax_scale", softmax_scale)
    if out is None:
        out = q.new_empty(requests, tokens, heads, _WIDTHS[width])
    else:
        _check_out(out, (requests, tokens, heads, head_dim_v))
    lse = q.new_empty(requests * tokens, heads, dtype=torch.float32)
    tensors = q.flatten(0, 1), None, None, k_cache, None, None, None, out.flatten(0, 1), lse
    options = RECORD.name if is_fp8_kvcache else None, causal, enable_batch_invariant, True
    try:  # only the op can mark empty rows with +inf, without one more kernel
        DECODE((*tensors, *batch._indices), (scale,), None, options)
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _NAMES) from None
    return out, lse.view(requests, tokens, heads).transpose(1, 2)


def _check_options(metadata: object, num_splits: object, causal: bool, invariant: bool) -> None:
    """The plan is not read, but a scale in its place must not be lost."""
    remedy = "pass what get_mla_metadata returned"
    if not isinstance(metadata, torch.Tensor):
        check_type("tile_scheduler_metadata", metadata, FlashMLASchedMeta, remedy)
    if num_splits is not None:
        check_type("num_splits", num_splits, torch.Tensor, remedy)
    check_type("causal", causal, bool, "pass True or False")
    check_type("enable_batch_invariant", invariant, bool, "pass True or False")


def _query_shape(q: torch.Tensor, head_dim_v: int) -> torch.Size:
    if getattr(q, "dtype", None) not in HALF_DTYPES:
        check_tensor("q", q, HALF_DTYPES)
    shape = q.shape
    if len(shape) != 4 or not shape[1] or shape[3] not in _WIDTHS:
        raise ValueError(
            f"q has shape {list(shape)}, expected [requests, tokens, heads, width] with a width in"
            f" {list(_WIDTHS)}; pass the absorbed query, with at least one token a request"
        )
    if head_dim_v != _WIDTHS[shape[3]]:
        remedy = f"pass {_WIDTHS[shape[3]]}, the latent part of keys that are {shape[3]} wide"
        raise unsupported("head_dim_v", head_dim_v, remedy)
    return shape


def _check_cache(k_cache: torch.Tensor, is_fp8: bool, width: int) -> None:
    check_type("k_cache", k_cache, torch.Tensor, "pass the paged cache")
    if k_cache.dtype not in (RECORD.dtypes if is_fp8 else HALF_DTYPES):
        raise TypeError(
            f"k_cache has dtype {k_cache.dtype}, but is_fp8_kvcache is {is_fp8}; pass False with"
            f" bfloat16 or float16, or True with {RECORD_BYTES}-byte records"
        )
    shape, stored = k_cache.shape, RECORD_BYTES if is_fp8 else width
    if is_fp8 and (shape[-1:] != (stored,) or width != RECORD_WIDTH):
        raise NotImplementedError(
            f"k_cache has shape {list(shape)} and q is {width} wide, an FP8 layout that Foveal does"
            f" not support; pass {RECORD_BYTES}-byte records and a q that is {RECORD_WIDTH} wide"
        )
    if len(shape) != 4 or shape[3] != stored:
        expected: list[int | str] = ["pages", "page_size", "kv_heads", stored]
        check_shape(
            "k_cache", k_cache, expected, remedy="pass the keys for this q, viewed that way"
        )


def _check_out(out: torch.Tensor, shape: tuple[int, int, int, int]) -> None:
    check_type("out", out, torch.Tensor, "pass the tensor to write, or None")
    if out.shape != shape:
        check_shape("out", out, shape, remedy="allocate it that way")
    if min(shape[:2]) > 1 and out.stride(0) != shape[1] * out.stride(1):
        raise ValueError(
            f"out has strides {out.stride()}, so its first two axes cannot be viewed as one; pass a"
            " contiguous tensor"
        )
