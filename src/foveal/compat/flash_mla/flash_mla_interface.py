"""`flash_mla.flash_mla_interface`."""

from typing import Any

import torch

from foveal._runtime.checks import check_shape, check_tensor, check_type, finite_float
from foveal.cache.batch import Batch
from foveal.cache.formats import HALF_DTYPES, RANKS, RECORD, RECORD_BYTES, RECORD_WIDTH, ROPE
from foveal.compat._arguments import as_bool
from foveal.compat._errors import in_callers_words, unsupported
from foveal.mla import DECODE
from foveal.mla.checks import Axes
from foveal.mla.sparse import SPARSE

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_NAMES = {"kv": "k_cache", "kv.data": "k_cache", "kv_lens": "cache_seqlens"}
_WIDTHS = {rank + rope: rank for rank in RANKS for rope in (0, ROPE)}  # of values, by that of keys
_SPARSE_NAMES = {"sinks": "attn_sink", "lengths": "topk_length"}
_EXTRAS = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"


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
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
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

    With `indices` `[B, Sq, k]` it is `foveal.sparse_mla`, which takes `topk_length` `[B]` and
    `attn_sink` `[H]`, and has no use for `block_table` and `cache_seqlens`.

    With `is_fp8_kvcache`, the cache holds 656-byte records. A q or indices whose first two axes
    cannot be viewed as one are copied.

    Returns:
        `out` `[B, Sq, H, head_dim_v]`, and the LSE `[B, H, Sq]`, which is a transposed view. A row
        that sees no key is zeros, and its LSE is +inf. The LSE leaves out any sink.
    """
    _refuse_extras(extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    _check_plan(tile_scheduler_metadata, num_splits)
    causal = as_bool("causal", causal)
    invariant = as_bool("enable_batch_invariant", enable_batch_invariant)
    requests, tokens, heads, width = _query_shape(q, head_dim_v)
    _check_cache(k_cache, is_fp8_kvcache, width)
    format, options = RECORD.name if is_fp8_kvcache else None, (invariant, "inf")
    if indices is None:
        keys = _dense_keys(cache_seqlens, block_table, requests, attn_sink, topk_length)
    else:
        keys = _decode_indices(indices, requests, tokens, causal), topk_length, None
        if k_cache.shape[2] != 1:  # the op would offer shapes that this call does not take
            one_head: Axes = ["pages", "page_size", 1, k_cache.shape[3]]
            check_shape("k_cache", k_cache, one_head, remedy="pass one KV head with indices")
    scale = width**-0.5 if softmax_scale is None else finite_float("softmax_scale", softmax_scale)
    if out is None:
        out = q.new_empty(requests, tokens, heads, _WIDTHS[width])
    else:
        out = _checked_out(out, (requests, tokens, heads, head_dim_v))
    lse = q.new_empty(requests * tokens, heads, dtype=torch.float32)
    tensors = q.flatten(0, 1), None, None, k_cache, None, None, attn_sink, out.flatten(0, 1), lse
    try:  # only the op can mark empty rows with +inf, without one more kernel
        if indices is None:
            DECODE((*tensors, *keys), (scale,), None, (format, causal, *options))
        else:
            SPARSE((*tensors, *keys), (scale,), None, (format, *options, True, tokens))
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _NAMES | _SPARSE_NAMES) from None
    return out, lse.view(requests, tokens, heads).transpose(1, 2)


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`foveal.sparse_mla` of q `[Sq, H, D]` over kv `[Sk, 1, D]`, with indices `[Sq, 1, k]`.

    Returns:
        `out` `[Sq, H, d_v]`, and each row's largest scaled score and its LSE, both `[Sq, H]` and
        without any sink. For a row that sees no key they are zeros, -inf and +inf.
    """
    check_tensor("q", q, HALF_DTYPES)
    shapes: list[Axes] = [["tokens", "heads", width] for width in _WIDTHS]
    check_shape("q", q, *shapes, remedy="pass the absorbed query")
    tokens, heads, width = q.shape
    _check_value_width("d_v", d_v, width)
    is_coded = isinstance(kv, torch.Tensor) and kv.itemsize == 1  # a cast would lose its scales
    check_tensor("kv", kv, [q.dtype], remedy="pass it to foveal.sparse_mla instead" * is_coded)
    check_shape("kv", kv, ["keys", 1, width], remedy="pass keys as wide as q, with one KV head")
    check_tensor("indices", indices, [torch.int32])
    check_shape("indices", indices, [tokens, 1, "k"], remedy="give a row for each token")
    scale = finite_float("sm_scale", sm_scale)
    out = q.new_empty(tokens, heads, _WIDTHS[width]) if out is None else out
    max_logits, lse = (q.new_empty(tokens, heads, dtype=torch.float32) for _ in range(2))
    tensors = q, None, None, kv, None, None, attn_sink, out, lse, indices[:, 0], topk_length
    try:
        SPARSE((*tensors, max_logits), (scale,), None, (None, False, "inf", True, 1))
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _SPARSE_NAMES) from None
    return out, max_logits, lse


def _refuse_extras(*extras: object) -> None:
    for name, value in zip(_EXTRAS, extras, strict=True):
        if value is not None:
            remedy = "attend to each cache apart, and join the results with foveal.merge_states"
            raise unsupported(name, value, remedy)


def _dense_keys(
    cache_seqlens: Any, block_table: Any, requests: int, attn_sink: object, topk_length: object
) -> tuple[torch.Tensor | None, ...]:
    """The index tensors of `DECODE`."""
    if attn_sink is not None:
        raise NotImplementedError(
            "attn_sink is given, which Foveal supports only with indices; leave it out, and"
            " multiply the output by sigmoid(lse - attn_sink)"
        )
    if topk_length is not None:
        raise ValueError("topk_length is given, but indices is None; pass both, or neither")
    if getattr(cache_seqlens, "shape", None) != (requests,):  # the op would regroup the tokens
        check_tensor("cache_seqlens", cache_seqlens, [torch.int32])
        check_shape("cache_seqlens", cache_seqlens, [requests], remedy="give one for each request")
    return Batch.paged(cache_seqlens, block_table)._indices


def _decode_indices(
    indices: torch.Tensor, requests: int, tokens: int, causal: bool
) -> torch.Tensor:
    if causal:
        raise ValueError("causal is True, but indices decides what is seen; pass causal=False")
    if not isinstance(indices, torch.Tensor) or indices.shape[:-1] != (requests, tokens):
        check_tensor("indices", indices, [torch.int32])
        check_shape("indices", indices, [requests, tokens, "k"], remedy="give a row for each token")
    return indices.flatten(0, 1)


def _check_plan(metadata: object, num_splits: object) -> None:
    """The plan is not read, but a scale in its place must not be lost."""
    remedy = "pass what get_mla_metadata returned"
    if not isinstance(metadata, torch.Tensor):
        check_type("tile_scheduler_metadata", metadata, FlashMLASchedMeta, remedy)
    if num_splits is not None:
        check_type("num_splits", num_splits, torch.Tensor, remedy)


def _query_shape(q: torch.Tensor, head_dim_v: int) -> torch.Size:
    if getattr(q, "dtype", None) not in HALF_DTYPES:
        check_tensor("q", q, HALF_DTYPES)
    shape = q.shape
    if len(shape) != 4 or not shape[1] or shape[3] not in _WIDTHS:
        raise ValueError(
            f"q has shape {list(shape)}, expected [requests, tokens, heads, width] with a width in"
            f" {list(_WIDTHS)}; pass the absorbed query, with at least one token a request"
        )
    _check_value_width("head_dim_v", head_dim_v, shape[3])
    return shape


def _check_value_width(name: str, value: int, width: int) -> None:
    if value != _WIDTHS[width]:
        remedy = f"pass {_WIDTHS[width]}, the latent part of keys that are {width} wide"
        raise unsupported(name, value, remedy)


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


def _checked_out(out: torch.Tensor, shape: tuple[int, int, int, int]) -> torch.Tensor:
    """vLLM's dense kernel documents `shape`, but takes only `[B, 1, Sq * H, head_dim_v]`."""
    check_type("out", out, torch.Tensor, "pass the tensor to write, or None")
    if out.shape != shape:
        if out.shape == (shape[0], 1, shape[1] * shape[2], shape[3]) and out.is_contiguous():
            return out.view(shape)
        check_shape("out", out, shape, remedy="allocate it that way")
    if min(shape[:2]) > 1 and out.stride(0) != shape[1] * out.stride(1):
        raise ValueError(
            f"out has strides {out.stride()}, so its first two axes cannot be viewed as one; pass a"
            " contiguous tensor"
        )
    return out
