"""What the attention ops share: checks of the query, and of what changes or hides scores."""

from collections.abc import Iterable
from typing import Any

import torch

from foveal.formats import WIDE_HEAD_SIZE, Quantized, check_head_size, head_parts
from foveal.formats.base import FLOAT_DTYPES, HALF_DTYPES
from foveal.formats.fp8 import FP8_DTYPES
from foveal.ops.batch import MAX_KEYS, Indices
from foveal.runtime import checks
from foveal.runtime.checks import check_shape, check_tensor, finite_float, is_count
from foveal.runtime.sizes import cdiv, minimum, where

MAX_HEADS = 1024
MAX_ROWS = 2**30  # tokens times heads: rows are counted in 32 bits
MAX_WORK = 2**34  # keys times 16-row Q tiles, over a batch: KV tiles are counted in 32 bits


def query_parts(q: torch.Tensor | Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and the scale of a query that is not a plain tensor."""
    data, scale = head_parts("q", q)
    if not isinstance(data, torch.Tensor) or scale is None:
        checks.check_type("q.data", data, torch.Tensor, "pass an FP8 tensor")
        raise TypeError("q.scale is a NoneType; pass its scale, or a 16-bit q as a plain tensor")
    return data, scale


def check_query_type(q: torch.Tensor, q_scale: torch.Tensor | None) -> None:
    if q_scale is not None:
        checks.check_tensor("q.data", q, FP8_DTYPES)
        checks.check_tensor("q.scale", q_scale, [torch.float32], q.device)
    elif getattr(q, "dtype", None) in FP8_DTYPES:
        raise TypeError(f"q has dtype {q.dtype} but no scale; pass foveal.Quantized(q, scale)")
    else:
        checks.check_tensor("q", q, HALF_DTYPES)


def is_by_query_head(q_scale: torch.Tensor | None, kv_heads: int) -> bool:
    """Whether a valid scale of q differs among the heads that share a KV head."""
    return q_scale is not None and q_scale.ndim > 0 and q_scale.shape[-1] > kv_heads


def check_query_sizes(q: torch.Tensor) -> None:
    """Check the limits of a query whose last two axes are the heads and the head dim."""
    tokens, heads = q.shape[:-2].numel(), q.shape[-2]
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"q has {heads} heads; pass 1 to {MAX_HEADS} at a time")
    checks.check_limit("q", tokens * heads, MAX_ROWS, "rows (tokens times heads)")
    checks.check_unit_stride("q", q)


def check_heads(q: torch.Tensor) -> None:
    """Check the limits of a query that is not MLA's. The op refuses one with too few axes."""
    if q.ndim > 2:
        if q.shape[-1] != WIDE_HEAD_SIZE:
            check_head_size("q", q.shape[-1])
        check_query_sizes(q)


def check_kv_heads(name: str, kv_heads: int, heads: int) -> None:
    if not kv_heads or heads % kv_heads:
        raise ValueError(
            f"{name} has {kv_heads} KV heads, and q has {heads} heads; pass a whole number of"
            " query heads for each KV head"
        )


def check_pages(name: str, cache: torch.Tensor, q: torch.Tensor, batch: Indices) -> None:
    """Check that the query, the batch and the cache fit. The cache has the batch's axes."""
    _, page_size, kv_heads, _ = batch.as_pages(cache).shape
    check_kv_heads(name, kv_heads, q.shape[1])
    if page_size < 1:
        raise ValueError(f"{name} has pages of 0 tokens; pass a cache with a page size from 1 up")
    batch.check(q.shape[0], page_size, q.device)


def check_lse(lse: torch.Tensor | None, q: torch.Tensor) -> None:
    if lse is not None:
        checks.check_output("lse", lse, [torch.float32], q.device)
        checks.check_shape("lse", lse, q.shape[:-1], remedy="allocate it that way")


def check_tree_mask(mask: torch.Tensor, q: torch.Tensor, batch: Indices, causal: bool) -> None:
    if not causal:
        raise ValueError("causal is False, but tree_mask decides what is seen; pass only the mask")
    checks.check_tensor("tree_mask", mask, [torch.bool], q.device, "pass True where a key is seen")
    size = mask.shape[-1] if mask.ndim else 0
    if batch.q_indptr is None and batch.size:
        size = q.shape[0] // batch.size
    checks.check_shape(
        "tree_mask", mask, [batch.size, size, size],
        remedy="give each request a row and a column for each token; expand a mask that they share",
    )  # fmt: skip
    if batch.size and q.shape[0] > batch.size * size:
        raise ValueError(
            f"tree_mask has shape {list(mask.shape)}, too small for the {q.shape[0]} tokens of q;"
            " pad the masks to the largest request, and so that they have a row for each token of q"
        )


def check_requests(
    sizes: Iterable[tuple[int, int]], heads: int, kv_heads: int, tree_mask: torch.Tensor | None
) -> None:
    """Check the limits on requests. `sizes` has each one's tokens, and the most keys one sees."""
    work = 0
    for request, (count, keys) in enumerate(sizes):
        if tree_mask is not None and count > tree_mask.shape[1]:
            raise ValueError(
                f"tree_mask has shape {list(tree_mask.shape)}, but request {request} has {count}"
                " tokens; pad the masks to the largest request"
            )
        work += keys * kv_heads * cdiv(count * heads // kv_heads, 16)
    checks.check_limit("batch", work, MAX_WORK, "keys, counted once for each 16 query rows")


_LEAST_SOFTCAP, _LARGEST_SOFTCAP = 1e-30, 1e30  # kernels use it and its reciprocal in float32
NO_LIMIT = 2**30


def scale_and_softcap(
    q: torch.Tensor, scale: float | None, softcap: float | None
) -> tuple[float, float | None]:
    """The caller's values as an op takes them. A softcap of 0 becomes None."""
    if scale is None:
        scale = (q.shape[-1] or 1) ** -0.5 if q.ndim else 1.0  # the op refuses those shapes
    else:
        scale = finite_float("softmax_scale", scale)
    if softcap is None:
        return scale, None
    softcap = finite_float("softcap", softcap)
    if softcap and not _LEAST_SOFTCAP <= softcap <= _LARGEST_SOFTCAP:
        raise ValueError(
            f"softcap is {softcap}; pass {_LEAST_SOFTCAP} to {_LARGEST_SOFTCAP}, or 0 for none"
        )
    return scale, softcap or None


def window_sides(window: Any, causal: bool) -> tuple[int, int]:
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not (is_pair and is_count(window[0], -1) and is_count(window[1], -1)):
        raise ValueError(
            f"window is {window!r}; pass (left, right), each a number of keys or -1 for no limit"
        )
    if causal and window[1] > 0:
        raise ValueError(
            f"window is {window!r}, but causal hides the keys to the right; pass causal=False, or"
            f" {(window[0], 0)}"
        )
    return min(window[0], NO_LIMIT), min(window[1], NO_LIMIT)


def bounded_window(left: int, right: int, tokens: int) -> tuple[int, int]:
    """The window with a number that hides no key in place of each -1."""
    return where(left < 0, MAX_KEYS, left), where(right < 0, tokens, minimum(right, tokens))


def check_slopes_and_sinks(
    slopes: torch.Tensor | None, sinks: torch.Tensor | None, q: torch.Tensor, requests: int
) -> None:
    heads, remedy = q.shape[-2], "pass one for each query head"
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, [torch.float32], q.device)
        check_shape("alibi_slopes", slopes, [heads], [requests, heads], remedy=remedy)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOAT_DTYPES[::-1], q.device)
        check_shape("sinks", sinks, [heads], remedy=remedy)
