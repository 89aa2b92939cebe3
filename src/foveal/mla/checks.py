"""The checks of MLA decode's arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from foveal.cache.indices import Indices
from foveal.cache.query import (
    check_lse,
    check_pages,
    check_query_sizes,
    check_query_type,
    check_requests,
    check_tree_mask,
)
from foveal.formats import (
    HALF_DTYPES,
    RANKS,
    ROPE,
    ROPE_REMEDY,
    Format,
    attention_format,
    check_stored,
    data_name,
    rank_of,
)
from foveal.mla.operands import BATCH, unpack
from foveal.runtime import checks
from foveal.runtime.library import Tensors

Axes = Sequence[int | str]


def check(tensors: Tensors, format: str | None, causal: bool, *others: object) -> None:
    q, _, _, kv, _, kv_scale, tree_mask, _, _ = tensors[:BATCH]
    batch = Indices(*tensors[BATCH:])
    leading = ["keys"] if batch.table is None else ["pages", "page_size"]
    remedy = "pass keys as wide as q, viewed that way, or use the kind of Batch that fits them"
    check_inputs(tensors, format, [leading, [*leading, "kv_heads"]], remedy)
    check_pages(data_name("kv", kv_scale, format), kv, q, batch)
    if tree_mask is not None:
        check_tree_mask(tree_mask, q, batch, causal)
    check_results(tensors)


def check_inputs(tensors: Tensors, format: str | None, axes: Sequence[Axes], remedy: str) -> None:
    """What dense and sparse MLA have alike. `axes` are those that a cache may have before a key."""
    q, q_rope, q_scale, kv, kv_rope, kv_scale, _, _, _ = tensors[:BATCH]
    rank, rope = _check_query(q, q_rope, q_scale)
    if format is not None:
        attention_format("kv.format", format)
    found = check_stored("kv", kv, kv_scale, format, q.device)
    name = data_name("kv", kv_scale, format)
    wanted = found.traits.matmul
    if q_scale is None and not found.is_fp8 and q.dtype != wanted:
        raise TypeError(
            f"q has dtype {q.dtype}, but the cache is {found.name}; pass q.to({wanted})"
        )
    _check_cache(name, kv, kv_rope, found, rank, rope, axes, remedy)
    if found.traits.has_scale_rows:
        found.split("kv", kv, kv_scale, rank + rope)


def check_results(tensors: Tensors) -> None:
    q, _, q_scale, _, _, _, _, out, lse = tensors[:BATCH]
    dtypes = HALF_DTYPES if q_scale is not None else [q.dtype]
    checks.check_out("out", out, [*q.shape[:2], rank_of(q.shape[2])], dtypes, q.device)
    check_lse(lse, q)


def _check_query(
    q: torch.Tensor, q_rope: torch.Tensor | None, q_scale: torch.Tensor | None
) -> tuple[int, int]:
    """Returns the widths of the latent and the RoPE part."""
    check_query_type(q, q_scale)
    widths = sorted(rank + rope for rank in RANKS for rope in {0, ROPE if q_rope is None else 0})
    if q.ndim != 3 or q.shape[2] not in widths:
        part = "RoPE part last" if q_rope is None else "without its RoPE part, which is in q_rope"
        raise ValueError(
            f"q has shape {list(q.shape)}, expected [tokens, heads, width] with a width in"
            f" {widths}; pass the absorbed query, {part}"
        )
    check_query_sizes(q)
    width = q.shape[2]
    if q_rope is None:
        return rank_of(width), width - rank_of(width)
    _check_rope("q_rope", q_rope, q, ROPE)
    return width, ROPE


def _check_rope(name: str, rope: torch.Tensor, latent: torch.Tensor, width: int) -> None:
    checks.check_tensor(name, rope, [latent.dtype], latent.device, ROPE_REMEDY)
    shape = [*latent.shape[:-1], width]
    checks.check_shape(name, rope, shape, remedy="store it like the latent part")
    checks.check_unit_stride(name, rope)


def _check_cache(
    name: str,
    kv: torch.Tensor,
    kv_rope: torch.Tensor | None,
    format: Format,
    rank: int,
    rope: int,
    axes: Sequence[Axes],
    remedy: str,
) -> None:
    latent = format.traits.record_latent
    if latent and (rank + rope != latent + ROPE or kv_rope is not None):
        raise ValueError(
            f"kv.format is {format.name!r}, whose records hold {latent} latent and {ROPE}"
            f" RoPE values, but q has {rank} and {rope}, or kv_rope is given; pass a query that"
            " fits them, and no kv_rope"
        )
    if kv_rope is not None and not rope:
        raise ValueError("kv_rope is given, but q has no RoPE part; pass q_rope too, or neither")
    width = format.stored_width(rank + rope if kv_rope is None else rank)
    checks.check_shape(name, kv, *([*leading, width] for leading in axes), remedy=remedy)
    if kv_rope is not None:
        _check_rope("kv_rope", kv_rope, kv, format.stored_width(ROPE))


def check_contents(tensors: Tensors, *options: Any) -> None:
    x = unpack(tensors, *options)
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, x.kv.shape
    batch = Indices(*tensors[BATCH:]).for_pages(page_size)
    check_requests(batch.check_contents(tokens, pages, page_size), heads, kv_heads, x.tree_mask)
