"""Attention over keys and values that lie together: prefill, and training."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from foveal.cache import modifiers
from foveal.cache.batch import Batch
from foveal.formats import FLOAT_DTYPES, Quantized, head_parts
from foveal.prefill.autograd import attend
from foveal.prefill.checks import dropout_rate
from foveal.prefill.dropout import draw_seed
from foveal.runtime.checks import check_flag, check_type

_BATCH_REMEDY = "make one with foveal.Batch.ragged, or give a paged cache to paged_attention"


class _Keywords(TypedDict, total=False):
    k_rope: torch.Tensor | None
    softmax_scale: float | None
    causal: bool
    window: tuple[int, int] | None
    softcap: float | None
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    dropout: float
    out: torch.Tensor | None
    backend: str | None


@overload
def flash_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch | None = None,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def flash_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch | None = None,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def flash_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch | None = None,
    *,
    k_rope: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    dropout: float = 0.0,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention for the tokens of each request, over its keys. Autograd can differentiate it.

    Token i of n is at position `keys - n + i`. Query head h reads KV head
    `h // (heads // kv_heads)`. Every size is a multiple of 8 up to 256.

    Args:
        q: `[requests, tokens, heads, size]`, or with a batch `[tokens, heads, size]`. In bfloat16,
            float16, float32, or FP8 with one scale, `[kv_heads]` or `[requests, kv_heads or 1]`.
        k, v: `[requests, keys, kv_heads, size]`, or with a batch `[keys, kv_heads, size]`. In q's
            dtype, with any strides but the last. v's size is its own.
        batch: `Batch.ragged(kv_indptr, q_indptr=q_indptr)`, if the requests' lengths differ.
        k_rope: `[requests, keys, size]` or `[keys, size]`: the last columns of every head's keys,
            if k lacks them. A plain tensor in k's dtype, which shares its scale.
        softmax_scale: Multiplies the scores. Defaults to `size ** -0.5`, with q's size.
        causal: Whether a token is blind to the keys after its own position.
        window, softcap, alibi_slopes, sinks: As for `paged_attention`.
        dropout: The share of the weights to drop, by PyTorch's generator for q's device. The
            others are scaled up, and the LSE is that before dropout.
        out: Shaped like q with v's size, and in q's dtype. For FP8: bfloat16 (the default),
            float16 or float32. It may be q itself.
        return_lse: Also return the natural log-sum-exp of the scores, in float32 and shaped like
            q without its last axis.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`, or `(out, lse)`. A row that sees no key is zeros, and its LSE is -inf, or its sink.
    """
    q_scale = k_scale = v_scale = None
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        (q, q_scale), (k, k_scale), (v, v_scale) = _parts("q", q), _parts("k", k), _parts("v", v)
    elif out is None and torch._C._is_any_autocast_enabled():
        q, k, v, k_rope = map(_autocast, (q, k, v, k_rope))
    offsets = (None, None) if batch is None else _offsets(batch)
    softmax_scale, softcap = modifiers.scalars(q, softmax_scale, softcap)
    if type(dropout) is not float or dropout:
        dropout = dropout_rate("dropout", dropout)
    if not type(causal) is type(return_lse) is bool:
        check_flag("causal", causal)
        check_flag("return_lse", return_lse)
    left, right = (-1, -1) if window is None else modifiers.window_sides(window, causal)
    options = left, 0 if causal else right, softcap != 0, "-inf"
    seed = draw_seed(q.device) if dropout else None
    inputs = q, q_scale, k, k_scale, k_rope, v, v_scale, alibi_slopes, sinks, seed, *offsets
    out, lse = attend(inputs, out, return_lse, (softmax_scale, softcap, dropout), backend, options)
    return (out, lse) if return_lse else out


def _autocast(x: Any) -> Any:
    """As autocast does with the arguments of PyTorch's own attention."""
    is_cast = getattr(x, "dtype", None) in FLOAT_DTYPES and x.device.type in ("cpu", "cuda")
    if is_cast and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _offsets(batch: Batch) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if not isinstance(batch, Batch):
        check_type("batch", batch, Batch, _BATCH_REMEDY)
    q_indptr, kv_indptr, _, table, _ = batch._indices
    if table is not None:
        raise ValueError(f"batch has pages; {_BATCH_REMEDY}")
    return q_indptr, kv_indptr


def _parts(name: str, x: torch.Tensor | Quantized) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(x, torch.Tensor):
        return x, None
    data, scale = head_parts(name, x)
    check_type(f"{name}.data", data, torch.Tensor, "pass an FP8 tensor")
    return data, scale
