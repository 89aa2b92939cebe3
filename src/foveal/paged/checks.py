"""The checks of paged attention's tensors."""

from typing import Any

import torch

from foveal.cache import modifiers, query
from foveal.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    HALF_DTYPES,
    check_head_size,
    check_pair,
    data_name,
)
from foveal.paged.operands import Operands, named, unpack
from foveal.runtime import checks
from foveal.runtime.library import Tensors


def check(tensors: Tensors, *options: Any) -> None:
    x = named(tensors, *options)
    q, batch = x.q, x.batch
    query.check_query_type(q, _fp8_scale(x, "q"))
    checks.check_shape("q", q, ["tokens", "heads", "size"], remedy="flatten the batch axes")
    check_head_size("q", q.shape[2])
    query.check_query_sizes(q)
    format = check_pair((x.k, _fp8_scale(x, "k")), (x.v, _fp8_scale(x, "v")), q.device)
    name = data_name("k", x.k_scale, None)
    if q.itemsize == 2 and not format.is_fp8 and q.dtype != x.k.dtype:
        raise TypeError(
            f"q has dtype {q.dtype}, but the cache is {format.name}; pass q.to({x.k.dtype})"
        )
    leading = ["keys"] if batch.is_ragged else ["pages", "page_size"]
    checks.check_shape(
        name, x.k, [*leading, "kv_heads", q.shape[2]],
        remedy="pass heads of q's size, viewed that way, or use the kind of Batch that fits them",
    )  # fmt: skip
    query.check_pages(name, x.k, q, batch)
    if batch.is_unpaged and len(x.k) < batch.size:
        raise ValueError(
            f"{name} has room for {len(x.k)} requests, and there are {batch.size}; give each a row"
        )
    _check_scales(x)
    _check_modifiers(x)
    _check_out(x)
    query.check_lse(x.lse, q)


def _fp8_scale(x: Operands, name: str) -> torch.Tensor | None:
    """The scale, as the native call's checks should see it. Drop-ins have forms of their own."""
    data, scale = getattr(x, name), getattr(x, f"{name}_scale")
    is_half = getattr(data, "dtype", None) in HALF_DTYPES
    if not isinstance(scale, torch.Tensor) or not (is_half or name == "q" or scale.ndim == 2):
        return scale
    checks.check_tensor(f"{name}.scale", scale, [torch.float32], x.q.device)
    return None if is_half else scale.new_empty(1)


def _check_scales(x: Operands) -> None:
    kv_heads = x.k.shape[-2]
    for name in "qkv":
        if (scale := getattr(x, f"{name}_scale")) is not None and scale.numel() != 1:
            shapes = [1], [kv_heads], [x.batch.size, kv_heads]
            remedy = "pass one scale, one for each KV head, or one for each request and KV head"
            checks.check_shape(f"{name}.scale", scale, *shapes, remedy=remedy)


def _check_modifiers(x: Operands) -> None:
    device = x.q.device
    modifiers.check_slopes_and_sinks(x.alibi_slopes, x.sinks, x.q, x.batch.size)
    if x.tree_mask is not None:
        query.check_tree_mask(x.tree_mask, x.q, x.batch, x.options.causal)
    if x.bias is not None:
        checks.check_tensor("bias", x.bias, FLOAT_DTYPES[::-1], device)
        size = x.bias.shape[-1] if x.bias.ndim else "tokens"
        checks.check_shape("bias", x.bias, [size, size], remedy="pass one square matrix")
    if x.first_keys is not None:
        checks.check_tensor("first_keys", x.first_keys, [torch.int32], device)
        checks.check_shape(
            "first_keys", x.first_keys, [x.batch.size], remedy="give one for each request"
        )


def _check_out(x: Operands) -> None:
    name, dtypes = "out", HALF_DTYPES
    if x.out_scale is not None:
        checks.check_scale("out.scale", x.out_scale, x.q.device)
        name, dtypes = "out.data", FP8_DTYPES
    elif getattr(x.out, "dtype", None) in FP8_DTYPES:
        raise TypeError(
            f"out has dtype {x.out.dtype} but no scale; pass foveal.Quantized(out, scale)"
        )
    half = [part.dtype for part in (x.q, x.k) if part.itemsize == 2 and x.out_scale is None]
    checks.check_out(name, x.out, x.q.shape, half[:1] or dtypes, x.q.device)


def check_contents(tensors: Tensors, *options: Any) -> None:
    x = unpack(tensors, *options)
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, x.k.shape
    batch, (left, right) = x.batch.on_host(x.options.added), x.window
    firsts = [0] * batch.size if x.first_keys is None else x.first_keys.tolist()
    if min(firsts, default=0) < 0:
        raise ValueError(f"first_keys has the entry {min(firsts)}; pass positions from 0 up")

    def first_key(request: int, count: int, keys: int) -> int:
        return max(keys - count - left, firsts[request]) if count else keys + page_size

    sizes = batch.check_contents(tokens, pages, page_size, first_key)
    seen = ((count, min(keys, left + right + 1)) for count, keys in sizes)
    query.check_requests(seen, heads, kv_heads, x.tree_mask)
