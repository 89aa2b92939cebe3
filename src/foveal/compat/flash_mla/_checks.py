"""Checks of FlashMLA's arguments under its own names, where an op's error would mislead."""

from typing import Any

import torch

from foveal.compat._arguments import as_bool, unit_scale, unsupported
from foveal.formats import (
    FP8_DTYPES,
    HALF_DTYPES,
    RANKS,
    RECORD,
    RECORD_WIDTH,
    ROPE,
    V4_RECORD,
    V4_WIDTH,
)
from foveal.ops.attention import MAX_HEADS, MAX_ROWS, check_query_sizes
from foveal.ops.batch import Indices
from foveal.runtime.checks import check_scale, check_shape, check_tensor, check_type

WIDTHS = {rank + rope: rank for rank in RANKS for rope in (0, ROPE)}  # key width -> value width
_DENSE_DTYPES = *HALF_DTYPES, *FP8_DTYPES
_RECORDS = {RECORD_WIDTH: RECORD, V4_WIDTH: V4_RECORD}  # by the width of the query
_RECORD_FORMAT = "V32"  # the 656-byte one, as `kv_format` names it
_RECORD_SIZES = "656-byte records for a q that is 576 wide, or 584-byte ones for 512"


def refuse_dense_extras(**extras: object) -> None:
    for name, value in extras.items():
        if value is not None:
            raise ValueError(f"{name} is given, but indices is None; pass both, or neither")


def dense_keys(cache_seqlens: Any, block_table: Any, requests: int, attn_sink: object) -> Indices:
    if attn_sink is not None:
        raise NotImplementedError(
            "attn_sink is given, which Foveal supports only with indices; leave it out, and"
            " multiply the output by sigmoid(lse - attn_sink)"
        )
    if getattr(cache_seqlens, "shape", None) != (requests,):  # the op would regroup the tokens
        check_tensor("cache_seqlens", cache_seqlens, [torch.int32])
        check_shape("cache_seqlens", cache_seqlens, [requests], remedy="give one for each request")
    check_type("block_table", block_table, torch.Tensor, "pass one, or indices")
    return Indices(kv_lens=cache_seqlens, table=block_table)


def decode_indices(name: str, indices: torch.Tensor, requests: int, tokens: int) -> torch.Tensor:
    if not isinstance(indices, torch.Tensor) or indices.shape[:-1] != (requests, tokens):
        check_tensor(name, indices, [torch.int32])
        check_shape(name, indices, [requests, tokens, "k"], remedy="give a row for each token")
    return indices.flatten(0, 1)


def query_shape(q: torch.Tensor, head_dim_v: int, is_dense: bool) -> torch.Size:
    dtypes = _DENSE_DTYPES if is_dense else HALF_DTYPES
    if getattr(q, "dtype", None) not in dtypes:
        check_tensor("q", q, dtypes)
    shape = q.shape
    if len(shape) != 4 or not shape[1] or shape[3] not in WIDTHS:
        raise ValueError(
            f"q has shape {list(shape)}, expected [requests, tokens, heads, width] with a width in"
            f" {list(WIDTHS)}; pass the absorbed query, with at least one token a request"
        )
    check_value_width("head_dim_v", head_dim_v, shape[3])
    check_rows(q, shape[0] * shape[1], shape[2])
    return shape


def check_rows(q: torch.Tensor, tokens: int, heads: int) -> None:
    """Refuse too many heads or rows before results are allocated for them."""
    if heads > MAX_HEADS or tokens * heads > MAX_ROWS:
        check_query_sizes(q)


def check_value_width(name: str, value: int, width: int) -> None:
    if value != WIDTHS[width]:
        remedy = f"pass {WIDTHS[width]}, the latent part of keys that are {width} wide"
        raise unsupported(name, value, remedy)


def cache_format(
    k_cache: torch.Tensor, q: torch.Tensor, is_fp8: bool | None, kv_format: str | None
) -> str | None:
    """The name of the record format, or None for plain keys.

    An FP8 cache holds records unless the query is FP8 too.
    """
    check_type("k_cache", k_cache, torch.Tensor, "pass the paged cache")
    is_fp8 = k_cache.itemsize == 1 if is_fp8 is None else as_bool("is_fp8_kvcache", is_fp8)
    shape, width, has_fp8_query = k_cache.shape, q.shape[3], q.itemsize == 1
    if has_fp8_query and not (is_fp8 and k_cache.dtype == q.dtype):
        raise TypeError(
            f"q has dtype {q.dtype}, but k_cache has {k_cache.dtype} and is_fp8_kvcache is"
            f" {is_fp8}; pass a cache in q's dtype and True, or a 16-bit q"
        )
    if not has_fp8_query and k_cache.dtype not in (RECORD.dtypes if is_fp8 else HALF_DTYPES):
        raise TypeError(
            f"k_cache has dtype {k_cache.dtype}, but is_fp8_kvcache is {is_fp8}; pass False with"
            f" bfloat16 or float16, or True with records"
        )
    has_records = is_fp8 and not has_fp8_query
    records = _RECORDS.get(width) if has_records else None
    if kv_format is not None and not (records is RECORD and kv_format == _RECORD_FORMAT):
        remedy = f"pass None, or {_RECORD_FORMAT!r} with {RECORD.record_bytes}-byte records"
        raise unsupported("kv_format", kv_format, remedy)
    stored = width if records is None else records.record_bytes
    if has_records and (records is None or shape[-1:] != (stored,)):
        raise NotImplementedError(
            f"k_cache has shape {list(shape)} and q is {width} wide, an FP8 layout that Foveal does"
            f" not support; pass {_RECORD_SIZES}, or plain FP8 keys with an FP8 q"
        )
    if len(shape) != 4 or shape[3] != stored:
        expected: list[int | str] = ["pages", "page_size", "kv_heads", stored]
        check_shape(
            "k_cache", k_cache, expected, remedy="pass the keys for this q, viewed that way"
        )
    return None if records is None else records.name


def descale(name: str, scale: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor | None:
    if q.itemsize == 1:
        if isinstance(scale, torch.Tensor) and scale.numel() > 1:  # the op takes one for each head
            check_scale(name, scale, q.device)
        return unit_scale(q) if scale is None else scale
    if scale is not None:
        raise ValueError(f"{name} is given, but q has dtype {q.dtype}; pass it only with an FP8 q")
    return None


def checked_out(out: torch.Tensor, shape: tuple[int, int, int, int]) -> torch.Tensor:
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
