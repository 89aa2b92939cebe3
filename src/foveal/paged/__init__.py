"""Attention over a cache of keys and values, for any mix of prefill chunks and decodes."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from foveal.cache import modifiers
from foveal.cache.batch import Batch, check_batch
from foveal.cache.query import check_heads, query_parts
from foveal.formats import Quantized, head_parts
from foveal.paged import checks, operands, portable, reference
from foveal.paged.options import OPTIONS, options_of
from foveal.runtime.allocation import new_tensor
from foveal.runtime.backends import gluon_guard
from foveal.runtime.checks import check_flag
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target


def _program(tensors: Tensors, backend: str, target: Target, *options: Any) -> Program:
    x = operands.unpack(tensors, *options)
    if backend == "hopper":
        with gluon_guard():
            from foveal.paged import hopper
        program = hopper.program(x, target)
    else:
        program = portable.program(x, target)
    return program if len(x.q) else Program(())


ATTEND = Op(
    "paged_attention",
    operands.SCHEMA,
    ["softmax_scale", "softcap"],
    Family(checks.check, reference.attention, _program, checks.check_contents),
    OPTIONS,
    results=("out", "lse"),
)


class _Keywords(TypedDict, total=False):
    softmax_scale: float | None
    causal: bool
    window: tuple[int, int] | None
    softcap: float | None
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    tree_mask: torch.Tensor | None
    max_q_len: int | None
    batch_invariant: bool
    out: torch.Tensor | Quantized | None
    backend: str | None


@overload
def paged_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def paged_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def paged_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    max_q_len: int | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | Quantized | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention for the new tokens of each request, over its cache. It has no gradient.

    A request's keys include those of its tokens, which come last: token i of n is at position
    `keys - n + i`. Query head h reads KV head `h // (heads // kv_heads)`.

    Args:
        q: `[tokens, heads, size]` in bfloat16, float16, or FP8 with its scale. The size is a
            multiple of 8 up to 256.
        k, v: `[pages, page_size, kv_heads, size]`, or `[keys, kv_heads, size]` for a ragged batch,
            with any strides but the last. In q's dtype, or in FP8 with one scale or `[kv_heads]`.
        batch: Where each request's tokens and keys are.
        softmax_scale: Multiplies the scores. Defaults to `size ** -0.5`.
        causal: Whether a token is blind to the keys of its request's later tokens.
        window: `(left, right)`: a token sees so many keys to either side of its own, and -1 is no
            limit. A model's window of W tokens is `(W - 1, 0)`.
        softcap: Replaces a scaled score s by `softcap * tanh(s / softcap)`. None or 0 is off.
        alibi_slopes: Float32 `[heads]` or `[requests, heads]`. A score loses its head's slope times
            the distance between its token and its key.
        sinks: `[heads]` logits that join the softmax and have no value. They count in the LSE.
        tree_mask: Bool `[requests, n, n]`, as for `mla_decode`. It replaces the causal rule.
        max_q_len: The most tokens of any request, if the batch has a `q_indptr`. It only guides the
            choice of tiles, and results are right whatever it is.
        batch_invariant: Give each request the same bits in any batch.
        out: Shaped like q and in its dtype. For an FP8 q: the cache's dtype if that has 16 bits,
            else bfloat16 (the default) or float16. A `Quantized` FP8 one is written in its scale.
        return_lse: Also return the natural log-sum-exp of the scores, float32 `[tokens, heads]`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out` (for FP8, its data), or `(out, lse)`. A row that sees no key is zeros, and its LSE is
        -inf, or its sink. Tokens of no request have no sink.
    """
    q_scale = out_scale = lse = None
    if not isinstance(q, torch.Tensor):
        q, q_scale = query_parts(q)
    (k, k_scale), (v, v_scale) = head_parts("k", k), head_parts("v", v)
    if not isinstance(batch, Batch):
        check_batch(batch)
    scalars = modifiers.scalars(q, softmax_scale, softcap)
    options = options_of(causal, window, scalars[1], max_q_len, batch_invariant)
    is_new = out is None
    if out is not None:
        out, out_scale = head_parts("out", out)
    elif q_scale is None:
        out = new_tensor(q, q.shape, q.dtype, check_heads)
    else:
        is_half = getattr(k, "dtype", None) == torch.float16
        out = new_tensor(q, q.shape, torch.float16 if is_half else torch.bfloat16, check_heads)
    if return_lse is True:
        lse = new_tensor(q, q.shape[:2], torch.float32, check_heads)
    elif return_lse is not False:
        check_flag("return_lse", return_lse)
    inputs = q, q_scale, k, k_scale, v, v_scale, alibi_slopes, sinks, tree_mask, None, None
    tensors = *inputs, out_scale, out, lse, *batch._indices
    found: Any = ATTEND(tensors, scalars, backend, options, is_new)
    return found if return_lse else found[0]
