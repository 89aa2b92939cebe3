"""The checks of MLA decode's arguments."""

from typing import Any

import torch
from triton import cdiv

from foveal._runtime import checks
from foveal._runtime.runners import Tensors
from foveal.cache.formats import (
    FP8_DTYPES,
    FP16,
    MXFP4,
    RANKS,
    RECORD,
    RECORD_LATENT,
    RECORD_WIDTH,
    ROPE,
    ROPE_REMEDY,
    Format,
    Quantized,
    block_scales,
    check_stored,
    data_name,
    parts_of,
    rank_of,
)
from foveal.cache.indices import Indices
from foveal.mla.operands import BATCH, paged, unpack

HALF_DTYPES = (torch.bfloat16, torch.float16)
MAX_HEADS = 1024
MAX_ROWS = 2**30  # tokens times heads: rows are counted in 32 bits
MAX_WORK = 2**34  # keys times blocks of 16 rows, over a batch: its tiles are counted in 32 bits


def query_parts(q: torch.Tensor | Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and the scale of a query that is not a plain tensor."""
    data, scale, format = parts_of("q", q)
    if not isinstance(data, torch.Tensor) or scale is None:
        checks.check_type("q.data", data, torch.Tensor, "pass an FP8 tensor")
        raise TypeError("q.scale is a NoneType; pass its scale, or a 16-bit q as a plain tensor")
    if format is not None and (format, data.dtype) not in _QUERY_FORMATS:
        raise TypeError(
            f"q.format is {format!r} and q.data has dtype {data.dtype}; pass a query in FP8, or a"
            " 16-bit one as a plain tensor"
        )
    return data, scale


_QUERY_FORMATS = frozenset(zip(("fp8", "fp8_fnuz"), FP8_DTYPES, strict=True))


def check(tensors: Tensors, format: str | None, causal: bool, *others: bool) -> None:
    q, q_rope, q_scale, kv, kv_rope, kv_scale, tree_mask, out, lse = tensors[:BATCH]
    batch = Indices(*tensors[BATCH:])
    rank, rope = _check_query(q, q_rope, q_scale)
    found = check_stored("kv", kv, kv_scale, format, q.device)
    name = data_name("kv", kv_scale, format)
    wanted = torch.float16 if found is FP16 else torch.bfloat16
    if q_scale is None and not found.is_fp8 and q.dtype != wanted:
        raise TypeError(
            f"q has dtype {q.dtype}, but the cache is {found.name}; pass q.to({wanted})"
        )
    _check_cache(name, kv, kv_rope, found, rank, rope, batch)
    if found is MXFP4:
        block_scales("kv", kv, kv_scale, rank + rope)
    _, page_size, kv_heads, _ = paged(kv, batch).shape
    if not kv_heads or q.shape[1] % kv_heads:
        raise ValueError(
            f"{name} has {kv_heads} KV heads, and q has {q.shape[1]} heads; pass a whole number of"
            " query heads for each KV head"
        )
    if page_size < 1:
        raise ValueError(f"{name} has pages of 0 tokens; pass a cache with a page size from 1 up")
    batch.check(len(q), page_size, q.device)
    if tree_mask is not None:
        _check_tree_mask(tree_mask, q, batch, causal)
    checks.check_output("out", out, HALF_DTYPES if q_scale is not None else [q.dtype], q.device)
    checks.check_shape("out", out, [*q.shape[:2], rank], remedy="allocate it that way")
    checks.check_unit_stride("out", out)
    if lse is not None:
        checks.check_output("lse", lse, [torch.float32], q.device)
        checks.check_shape("lse", lse, out.shape[:2], remedy="allocate it that way")


def _check_query(
    q: torch.Tensor, q_rope: torch.Tensor | None, q_scale: torch.Tensor | None
) -> tuple[int, int]:
    """Returns the widths of the latent and the RoPE part."""
    if q_scale is not None:
        checks.check_tensor("q.data", q, FP8_DTYPES)
        checks.check_scale("q.scale", q_scale, q.device)
    elif getattr(q, "dtype", None) in FP8_DTYPES:
        raise TypeError(f"q has dtype {q.dtype} but no scale; pass foveal.Quantized(q, scale)")
    else:
        checks.check_tensor("q", q, HALF_DTYPES)
    widths = sorted(rank + rope for rank in RANKS for rope in {0, ROPE if q_rope is None else 0})
    if q.ndim != 3 or q.shape[2] not in widths:
        part = "RoPE part last" if q_rope is None else "without its RoPE part, which is in q_rope"
        raise ValueError(
            f"q has shape {list(q.shape)}, expected [tokens, heads, width] with a width in"
            f" {widths}; pass the absorbed query, {part}"
        )
    tokens, heads, width = q.shape
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"q has {heads} heads; pass 1 to {MAX_HEADS} at a time")
    checks.check_limit("q", tokens * heads, MAX_ROWS, "rows (tokens times heads)")
    checks.check_unit_stride("q", q)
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
    batch: Indices,
) -> None:
    if format is RECORD and (rank + rope != RECORD_WIDTH or kv_rope is not None):
        raise ValueError(
            f"kv.format is {RECORD.name!r}, whose records hold {RECORD_LATENT} latent and {ROPE}"
            f" RoPE values, but q has {rank} and {rope}, or kv_rope is given; pass a query that"
            " fits them, and no kv_rope"
        )
    if kv_rope is not None and not rope:
        raise ValueError("kv_rope is given, but q has no RoPE part; pass q_rope too, or neither")
    width = format.stored_width(rank + rope if kv_rope is None else rank)
    leading: list[int | str] = ["keys"] if batch.table is None else ["pages", "page_size"]
    checks.check_shape(
        name, kv, [*leading, width], [*leading, "kv_heads", width],
        remedy="pass keys as wide as q, viewed that way, or use the kind of Batch that fits them",
    )  # fmt: skip
    if kv_rope is not None:
        _check_rope("kv_rope", kv_rope, kv, format.stored_width(ROPE))


def _check_tree_mask(mask: torch.Tensor, q: torch.Tensor, batch: Indices, causal: bool) -> None:
    if not causal:
        raise ValueError("causal is False, but tree_mask decides what is seen; pass only the mask")
    checks.check_tensor("tree_mask", mask, [torch.bool], q.device, "pass True where a key is seen")
    size = mask.shape[-1] if mask.ndim else 0
    if batch.q_indptr is None and batch.size:
        size = len(q) // batch.size
    checks.check_shape(
        "tree_mask", mask, [batch.size, size, size],
        remedy="give each request a row and a column for each token; expand a mask that they share",
    )  # fmt: skip
    if batch.size and len(q) > batch.size * size:
        raise ValueError(
            f"tree_mask has shape {list(mask.shape)}, too small for the {len(q)} tokens of q; pad"
            " the masks to the largest request, and so that they have a row for each token of q"
        )


def check_contents(tensors: Tensors, *options: Any) -> None:
    x = unpack(tensors, *options)
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, x.kv.shape
    work = 0
    for request, (count, keys) in enumerate(x.batch.check_contents(tokens, pages, page_size)):
        if x.tree_mask is not None and count > x.tree_mask.shape[1]:
            raise ValueError(
                f"tree_mask has shape {list(x.tree_mask.shape)}, but request {request} has {count}"
                " tokens; pad the masks to the largest request"
            )
        work += keys * kv_heads * cdiv(count * heads // kv_heads, 16)
    checks.check_limit("batch", work, MAX_WORK, "keys, counted once for each 16 query rows")
