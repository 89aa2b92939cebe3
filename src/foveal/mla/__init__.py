"""Multi-head latent attention."""

from functools import partial
from typing import Any, Literal, Required, TypedDict, Unpack, overload

import torch

from foveal.cache.batch import Batch, check_batch
from foveal.cache.query import query_parts
from foveal.formats import Quantized, parts_of
from foveal.mla import checks, operands, reference
from foveal.mla.call import new_results, program
from foveal.runtime.checks import check_flag, finite_float
from foveal.runtime.op import Family, Op

DECODE = Op(
    "mla_decode",
    operands.SCHEMA,
    ["softmax_scale"],
    Family(
        checks.check, reference.decode, partial(program, operands.unpack), checks.check_contents
    ),
    operands.OPTIONS,
    results=("out", "lse"),
)


class _Keywords(TypedDict, total=False):
    softmax_scale: Required[float]
    q_rope: torch.Tensor | None
    kv_rope: torch.Tensor | None
    causal: bool
    tree_mask: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor | None
    backend: str | None


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def mla_decode(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    batch: Batch,
    *,
    softmax_scale: float,
    q_rope: torch.Tensor | None = None,
    kv_rope: torch.Tensor | None = None,
    causal: bool = True,
    tree_mask: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Absorbed MLA for the new tokens of each request, over its cache. It has no gradient.

    A key has a latent part of `rank` (256 or 512) columns, which is also its value, and then a
    RoPE part of 64 columns or none.

    Args:
        q: `[tokens, heads, width]` in bfloat16, float16, or FP8 with its scale. With a cache that
            is not FP8, a 16-bit q is float16 for a float16 cache and else bfloat16.
        kv: The cache, in any format. `[keys, width]` for a ragged batch, else
            `[pages, page_size, width]`; either may have an axis of KV heads before the last.
        batch: Where each request's tokens and keys are.
        softmax_scale: Multiplies the scores. It has no default, because models do not use
            `576 ** -0.5`: DeepSeek's is `192 ** -0.5` times the YaRN factor.
        q_rope, kv_rope: The RoPE part, if it is apart from the latent part. It is stored like that
            part, and shares its scale.
        causal: Whether a token is blind to the keys of its request's later tokens.
        tree_mask: Bool `[requests, n, n]`, where n is the tokens of a request, or with a
            `q_indptr` at least those of the largest. It replaces the causal rule:
            token i sees the key of token j if `tree_mask[request, i, j]`.
        batch_invariant: Give each request the same bits in any batch.
        out: `[tokens, heads, rank]` in q's dtype. For an FP8 q: bfloat16 (the default) or float16.
        return_lse: Also return the natural log-sum-exp of the scores, float32 `[tokens, heads]`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`, or `(out, lse)`. A row that sees no key is zeros, and its LSE is -inf.
    """
    q_scale = lse = None
    if not isinstance(q, torch.Tensor):
        q, q_scale = query_parts(q)
    kv, kv_scale, format = parts_of("kv", kv)
    has_flags = type(causal) is type(batch_invariant) is type(return_lse) is bool
    if not (has_flags and isinstance(batch, Batch)):
        check_batch(batch)
        check_flag("causal", causal)
        check_flag("batch_invariant", batch_invariant)
        check_flag("return_lse", return_lse)
    softmax_scale = finite_float("softmax_scale", softmax_scale)
    if (is_new := out is None) or return_lse:
        out, lse = new_results(q, q_scale, out, return_lse)
    tensors = q, q_rope, q_scale, kv, kv_rope, kv_scale, tree_mask, out, lse, *batch._indices
    options = format, causal, batch_invariant, "-inf"
    found: Any = DECODE(tensors, (softmax_scale,), backend, options, is_new)
    return found if return_lse else found[0]
