"""Sparse MLA: the kernels of MLA decode, over keys that each token selects."""

from functools import partial
from typing import Any, Literal, Required, TypedDict, Unpack, overload

import torch

from foveal.cache.indices import MAX_SLOTS
from foveal.cache.modifiers import check_slopes_and_sinks
from foveal.cache.query import check_lse, query_parts
from foveal.formats import Quantized, data_name, parts_of
from foveal.mla import reference
from foveal.mla.call import new_results, program
from foveal.mla.checks import Axes, check_inputs, check_results
from foveal.mla.operands import BATCH, SPARSE_OPTIONS, SparseOptions, unpack_sparse
from foveal.runtime import checks
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op

MAX_SELECTED = 2**20  # keys of a token: the tiles of a batch that is split are counted in 32 bits

_CACHE_AXES: list[Axes] = [["slots"], ["pages", "page_size"], ["pages", "page_size", 1]]


def _check(tensors: Tensors, *options: Any) -> None:
    named = SparseOptions(*options)
    format, sharing = named.format, named.sharing
    q, _, _, kv, _, kv_scale, sinks, _, _ = tensors[:BATCH]
    indices, lengths, max_logits = tensors[BATCH:]
    check_inputs(tensors, format, _CACHE_AXES, "pass keys as wide as q, with one KV head")
    name = data_name("kv", kv_scale, format)
    checks.check_limit(name, kv.shape[:-1].numel(), MAX_SLOTS, "slots")
    checks.check_tensor("indices", indices, [torch.int32], q.device)
    checks.check_shape("indices", indices, [len(q), "k"], remedy="give a row for each token")
    checks.check_limit("indices", indices.shape[1], MAX_SELECTED, "entries in a row")
    if sharing < 1 or len(q) % sharing:
        raise ValueError(f"tokens_per_length is {sharing}; pass a divisor of the {len(q)} tokens")
    if lengths is not None:
        checks.check_tensor("lengths", lengths, [torch.int32], q.device)
        remedy = f"give one for each {'token' if sharing == 1 else 'request'}"
        checks.check_shape("lengths", lengths, [len(q) // sharing], remedy=remedy)
    check_slopes_and_sinks(None, sinks, q, len(q))
    check_results(tensors)
    check_lse(max_logits, q)


SPARSE = Op(
    "sparse_mla",
    "Tensor q, Tensor? q_rope, Tensor? q_scale, Tensor kv, Tensor? kv_rope, Tensor? kv_scale,"
    " Tensor? sinks, Tensor(a!) out, Tensor(b!)? lse, Tensor indices, Tensor? lengths,"
    " Tensor(c!)? max_logits",
    ["softmax_scale"],
    Family(_check, reference.sparse, partial(program, unpack_sparse)),
    SPARSE_OPTIONS,
    results=("out", "lse", "max_logits"),
)


class _Keywords(TypedDict, total=False):
    softmax_scale: Required[float]
    lengths: torch.Tensor | None
    q_rope: torch.Tensor | None
    kv_rope: torch.Tensor | None
    sinks: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor | None
    backend: str | None


@overload
def sparse_mla(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    indices: torch.Tensor,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def sparse_mla(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    indices: torch.Tensor,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def sparse_mla(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    indices: torch.Tensor,
    *,
    softmax_scale: float,
    lengths: torch.Tensor | None = None,
    q_rope: torch.Tensor | None = None,
    kv_rope: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Absorbed MLA of each token over the keys that it selects, for prefill and decode alike.

    It has no gradient. The arguments that are not described here are those of `mla_decode`.

    Args:
        q: `[tokens, heads, width]`.
        kv: The cache, in any format: `[slots, width]`, or `[pages, page_size, width]`, which may
            have an axis of one KV head before the last.
        indices: int32 `[tokens, k]`: slots, each `page * page_size + offset`. One that is negative
            or past the cache is ignored, wherever it stands. One that is repeated counts each time.
        lengths: int32 `[tokens]`. A row's entries from its length on are not read. A length below 0
            counts as 0, and one above k as k.
        sinks: `[heads]` logits that take part in the softmax, and so in the LSE, but have no value.
            They are not multiplied by the scale.
        batch_invariant: Give each token the same bits in any batch, by never splitting its keys.

    Returns:
        `out` `[tokens, heads, rank]`, or `(out, lse)`. A row that sees no key is zeros, and its LSE
        is -inf, or its sink.
    """
    q_scale = lse = None
    if not isinstance(q, torch.Tensor):
        q, q_scale = query_parts(q)
    kv, kv_scale, format = parts_of("kv", kv)
    if not type(batch_invariant) is type(return_lse) is bool:
        checks.check_flag("batch_invariant", batch_invariant)
        checks.check_flag("return_lse", return_lse)
    scalars = (checks.finite_float("softmax_scale", softmax_scale),)
    if (is_new := out is None) or return_lse:
        out, lse = new_results(q, q_scale, out, return_lse)
    tensors = q, q_rope, q_scale, kv, kv_rope, kv_scale, sinks, out, lse, indices, lengths, None
    options = format, batch_invariant, "-inf", False, 1
    found: Any = SPARSE(tensors, scalars, backend, options, is_new)
    return found[:2] if return_lse else found[0]
