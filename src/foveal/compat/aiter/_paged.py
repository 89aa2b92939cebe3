"""What AITER's calls over a paged KV cache share: their way to `paged_attention`'s op."""

from typing import Any, NamedTuple

import torch

from foveal.compat._arguments import (
    as_bool,
    check_axes,
    native_window,
    refuse,
    unit_scale,
    unsupported,
    with_unit_stride,
)
from foveal.compat.aiter import dtypes
from foveal.formats import FP8_DTYPES
from foveal.ops.attention import scale_and_softcap, window_sides
from foveal.ops.batch import Batch
from foveal.ops.paged import PAGED_ATTENTION, PagedAttention, rounded_max_q_len
from foveal.runtime.checks import check_scale, check_shape, check_type

NAMES = {
    **{f"{name}.data": name for name in ("q", "k", "v", "out")},
    **{f"{name}.scale": f"{name}_descale" for name in "qkv"},
    "out.scale": "output_scale",
    "q_indptr": "cu_seqlens_q",
    "max_q_len": "max_seqlen_q",
}
_CACHE = "pages", "page_size", "kv_heads", "size"


class Scoring(NamedTuple):
    """How a call forms and masks its scores, in AITER's terms."""

    softmax_scale: float | None
    causal: bool
    window_size: Any
    softcap: float
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None = None
    qq_bias: torch.Tensor | None = None


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    batch: Batch,
    scoring: Scoring,
    max_seqlen_q: int | None,
    descales: tuple[Any, Any, Any] = (None, None, None),
    output_scale: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Write `out`, and return the LSE `[tokens, heads]` or None. Errors have the op's names.

    This calls the op itself, because `paged_attention` takes no bias and no scale of a 16-bit
    tensor.
    """
    check_axes("q", q, ("tokens", "heads", "size"))
    check_axes("k", k, _CACHE)
    check_type("out", out, torch.Tensor, "pass the tensor to write")
    q_scale, k_scale, v_scale = descales
    if q_scale is not None or q.dtype in FP8_DTYPES:
        q_scale = _descale("q.scale", q_scale, q, k, batch)
    if k_scale is not None or v_scale is not None or k.dtype in FP8_DTYPES:
        k_scale = _descale("k.scale", k_scale, k, k, batch)
        v_scale = _descale("v.scale", v_scale, k, k, batch)
    out_scale = None
    if out.dtype in FP8_DTYPES:
        out_scale = unit_scale(out) if output_scale is None else output_scale
    elif output_scale is not None:
        check_scale("out.scale", output_scale, q.device)
    causal = as_bool("causal", scoring.causal)
    softmax_scale, softcap = scale_and_softcap(q, scoring.softmax_scale, scoring.softcap)
    window = native_window(scoring.window_size, causal)
    left, right = window if window == (-1, -1) else window_sides(window, causal)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    call = PagedAttention(
        q, with_unit_stride(k), with_unit_stride(v), out, batch._indices, softmax_scale, lse=lse,
        causal=causal, left=left, right=right, max_q_len=rounded_max_q_len(max_seqlen_q),
        softcap=softcap, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, out_scale=out_scale,
        alibi_slopes=scoring.alibi_slopes, sinks=scoring.sinks, bias=scoring.qq_bias,
    )  # fmt: skip
    PAGED_ATTENTION(call)
    if out_scale is None and output_scale is not None:  # AITER saturates a 16-bit out too
        limit = torch.finfo(dtypes.fp8).max
        out.div_(output_scale.reshape(())).clamp_(-limit, limit)
    return lse


def refuse_layouts(q_scales: object, shuffled_kv_cache: object, skip_reduce: object) -> None:
    """The options of AITER's Triton calls that ask for layouts of its own kernels."""
    refuse("q_scales", q_scales, "pass a 16-bit q, or FP8 with a q_descale")
    if shuffled_kv_cache:
        remedy = "pass the cache as [pages, page_size, kv_heads, size]"
        raise unsupported("shuffled_kv_cache", shuffled_kv_cache, remedy)
    if skip_reduce:
        remedy = "pass False; for states to merge, call Foveal's own op with return_lse"
        raise unsupported("skip_reduce", skip_reduce, remedy)


def _descale(name: str, scale: Any, data: torch.Tensor, k: torch.Tensor, batch: Batch) -> Any:
    """The descale of `data` as one element, `[kv_heads]` or `[requests, kv_heads]`. None is 1.

    Engines expand one scale to `[requests, kv_heads]`. Undoing that spares the kernel its loads.
    """
    if scale is None:
        return unit_scale(data)
    check_type(name, scale, torch.Tensor, "pass a float32 tensor, or None")
    if scale.numel() == 1:
        return scale
    if scale.numel() and all(
        n == 1 or not step for n, step in zip(scale.shape, scale.stride(), strict=True)
    ):
        if torch.compiler.is_compiling():  # a compiled graph need not keep offsets into storage
            return scale[(0,) * scale.ndim]
        return scale.as_strided((), ())  # half the time of indexing
    q_indptr, kv_indptr = batch._indices.q_indptr, batch._indices.kv_indptr
    indptr: Any = kv_indptr if q_indptr is None else q_indptr
    requests, heads = indptr.numel() - 1, k.shape[2]
    shapes = [requests, heads], [1, heads], [requests, 1], [heads]
    check_shape(name, scale, *shapes, remedy="pass one scale, or one for each KV head")
    scale = scale.expand(requests, heads)
    has_one_row = requests == 1 or (requests and not scale.stride(0))
    return scale[0] if has_one_row and data is k and k.dtype in FP8_DTYPES else scale
