"""`aiter.ops.triton.attention.unified_attention`."""

from typing import Any

import torch

from foveal._runtime.checks import check_type
from foveal.cache.formats import FP8_DTYPES
from foveal.cache.modifiers import scalars
from foveal.compat._arguments import as_bool, is_int, native_window, unit_scale
from foveal.compat._errors import in_callers_words, unsupported
from foveal.paged import ATTEND
from foveal.paged.options import options_of

__all__ = ["unified_attention"]

_NAMES = {
    **{f"{name}.data": name for name in ("q", "k", "v", "out")},
    **{f"{name}.scale": f"{name}_descale" for name in "qkv"},
    "out.scale": "output_scale",
    "q_indptr": "cu_seqlens_q",
    "kv_lens": "seqused_k",
    "max_q_len": "max_seqlen_q",
    "bias": "qq_bias",
}
_REQUIRED = "q", "k", "out", "cu_seqlens_q", "seqused_k", "block_table"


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

    A descale's element 0 serves the whole tensor, and None is 1.
    """
    if q_scales is not None or shuffled_kv_cache or skip_reduce:
        _refuse(q_scales, shuffled_kv_cache, skip_reduce)
    for nth, x in enumerate((q, k, out, cu_seqlens_q, seqused_k, block_table)):
        if not isinstance(x, torch.Tensor):
            check_type(_REQUIRED[nth], x, torch.Tensor, "pass one on the query's device")
    _check_reach(max_seqlen_k, k, block_table)
    if causal is not True:
        causal = as_bool("causal", causal)
    has_q_scale = q_descale is not None or q.dtype in FP8_DTYPES
    q_scale = _first("q_descale", q_descale, q) if has_q_scale else None
    k_scale, v_scale = _cache_scales(k_descale, v_descale, k)
    if output_scale is not None or out.dtype in FP8_DTYPES:
        output_scale = _output_scale(output_scale, out)
    tensors = (
        q, q_scale, k, k_scale, v, v_scale, alibi_slopes, sinks, None, qq_bias, None, output_scale,
        out, None, cu_seqlens_q, None, seqused_k, block_table, None,
    )  # fmt: skip
    try:
        floats, window = scalars(q, softmax_scale, softcap), native_window(window_size, causal)
        window_or_none = None if window == (-1, -1) else window  # None is quicker to check
        options = options_of(causal, window_or_none, floats[1], max_seqlen_q, False)
        ATTEND(tensors, floats, None, options)
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _NAMES) from None
    return out


def _refuse(q_scales: object, shuffled_kv_cache: object, skip_reduce: object) -> None:
    if q_scales is not None:
        raise unsupported("q_scales", q_scales, "pass a 16-bit q, or FP8 with one q_descale")
    if shuffled_kv_cache:
        remedy = "pass k and v as [pages, page_size, kv_heads, size]"
        raise unsupported("shuffled_kv_cache", shuffled_kv_cache, remedy)
    remedy = "pass False; for states to merge, call foveal.paged_attention with return_lse"
    raise unsupported("skip_reduce", skip_reduce, remedy)


def _check_reach(most: int, k: torch.Tensor, block_table: torch.Tensor) -> None:
    if not is_int(most) or most < 0:
        raise ValueError(f"max_seqlen_k is {most!r}; pass a Python int from 0 up")
    cache, table = k.shape, block_table.shape
    if len(cache) == 4 and len(table) == 2 and table[1] * cache[1] < most:  # else the op refuses
        raise ValueError(
            f"max_seqlen_k is {most}, but block_table has shape {list(table)}, and so room for"
            f" {table[1] * cache[1]} keys in pages of {cache[1]}; pass a wider table"
        )


def _first(name: str, scale: Any, like: torch.Tensor) -> torch.Tensor:
    """Element 0 as a view, or 1 if there is no scale."""
    if scale is None:
        return unit_scale(like)
    check_type(name, scale, torch.Tensor, "pass a float32 tensor, or None")
    if scale.numel() <= 1:  # the op refuses an empty one
        return scale
    if torch.compiler.is_compiling():  # a compiled graph need not keep offsets into storage
        return scale[(0,) * scale.ndim]
    return scale.as_strided((), ())  # half the time of indexing


def _cache_scales(k_descale: Any, v_descale: Any, k: torch.Tensor) -> tuple[Any, Any]:
    if k_descale is None and v_descale is None and k.dtype not in FP8_DTYPES:
        return None, None
    if (k_descale is None) != (v_descale is None):
        name = "k_descale" if k_descale is None else "v_descale"
        raise TypeError(f"{name} is None, but the other is given; pass both descales, or neither")
    return _first("k_descale", k_descale, k), _first("v_descale", v_descale, k)


def _output_scale(scale: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    if out.dtype not in FP8_DTYPES:
        raise TypeError(
            f"output_scale is given, but out has dtype {out.dtype}; pass an FP8 out, or no scale"
        )
    return unit_scale(out) if scale is None else scale
