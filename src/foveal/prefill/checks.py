"""The checks of flash attention's arguments."""

from typing import Any

import torch

from foveal.cache import modifiers, query
from foveal.cache.indices import MAX_KEYS
from foveal.formats import FLOAT_DTYPES, FP8_DTYPES, check_head_size
from foveal.prefill.dropout import LEVELS
from foveal.prefill.operands import Operands, named
from foveal.runtime import checks
from foveal.runtime.library import Tensors

MAX_REQUESTS = 2**19  # times the most heads, plus the blocks of the most rows, fits 32 bits


def dropout_rate(name: str, rate: float) -> float:
    rate = checks.finite_float(name, rate)
    if not 0 <= rate <= 1 - 1 / LEVELS:
        raise ValueError(f"{name} is {rate}; pass a rate from 0 to 1 - 1/{LEVELS}")
    return rate


def check(tensors: Tensors, *options: Any) -> None:
    x = named(tensors, *options)
    _check_dtypes(x)
    _check_batch(x)
    _check_shapes(x)
    for name in ("q", "k", "v"):
        _check_scale(x, name)
    modifiers.check_slopes_and_sinks(x.alibi_slopes, x.sinks, x.q, x.requests)
    if x.seed is not None:
        checks.check_tensor("seed", x.seed, [torch.int64], x.q.device)
        checks.check_shape("seed", x.seed, [1], remedy="pass one number")
    dtypes = FLOAT_DTYPES if x.q.itemsize == 1 else [x.q.dtype]
    checks.check_out("out", x.out, [*x.q.shape[:-1], x.v.shape[-1]], dtypes, x.q.device)
    query.check_lse(x.lse, x.q)


def _check_dtypes(x: Operands) -> None:
    checks.check_tensor("q", x.q, (*FLOAT_DTYPES, *FP8_DTYPES))
    for name in ("q", "k", "v"):
        data, scale = getattr(x, name), getattr(x, f"{name}_scale")
        checks.check_tensor(name, data, [x.q.dtype], x.q.device, "give q, k and v one dtype")
        if data.itemsize == 1 and scale is None:
            raise TypeError(
                f"{name} has dtype {data.dtype} but no scale; pass foveal.Quantized({name}, scale)"
            )
        if data.itemsize > 1 and scale is not None:
            raise TypeError(
                f"{name}.scale is given, but {name}.data has dtype {data.dtype}, which has none;"
                " pass it as a plain tensor"
            )
    if x.k_rope is not None:
        remedy = "pass a plain tensor that is stored like k, and in its scale"
        checks.check_type("k_rope", x.k_rope, torch.Tensor, remedy)
        checks.check_tensor("k_rope", x.k_rope, [x.q.dtype], x.q.device, remedy)


def _check_batch(x: Operands) -> None:
    if not x.is_ragged and x.q_indptr is None:
        remedy = "give it an axis of requests, or pass batch=foveal.Batch.ragged(...)"
        checks.check_shape("q", x.q, ["requests", "tokens", "heads", "size"], remedy=remedy)
    else:
        remedy = "flatten the batch axes, or pass no batch"
        checks.check_shape("q", x.q, ["tokens", "heads", "size"], remedy=remedy)
        remedy = "if each token has its own key and no other, pass q_indptr=kv_indptr"
        checks.check_type("q_indptr", x.q_indptr, torch.Tensor, remedy)
        x.batch.check(len(x.q), 1, x.q.device, MAX_REQUESTS)
    checks.check_limit("q", x.requests, MAX_REQUESTS, "requests")


def _check_shapes(x: Operands) -> None:
    heads, size = x.q.shape[-2:]
    check_head_size("q", size)
    query.check_query_sizes(x.q)
    leading: list[int | str] = [*x.q.shape[:-3], "keys"]
    checks.check_shape("k", x.k, [*leading, "kv_heads", "size"], remedy="view it that way")
    checks.check_limit("k", x.k.shape[-3], MAX_KEYS, "keys")
    query.check_kv_heads("k", x.k.shape[-2], heads)
    remedy = "give it the keys and heads of k"
    checks.check_shape("v", x.v, [*x.k.shape[:-1], "size"], remedy=remedy)
    found, key_size = f"k has a head size of {x.k.shape[-1]}", x.k.shape[-1]
    if x.k_rope is not None:
        remedy = "give each key one row, for all heads"
        checks.check_shape("k_rope", x.k_rope, [*x.k.shape[:-2], "size"], remedy=remedy)
        found += f" and k_rope of {x.k_rope.shape[-1]}"
        key_size += x.k_rope.shape[-1]
    if key_size != size:
        raise ValueError(f"{found}, but q of {size}; pass keys as wide as the queries")
    for name in ("k", "k_rope", "v"):
        if (part := getattr(x, name)) is not None:
            check_head_size(name, part.shape[-1])
            checks.check_unit_stride(name, part)


def _check_scale(x: Operands, name: str) -> None:
    scale, kv_heads = getattr(x, f"{name}_scale"), x.k.shape[-2]
    if scale is None:
        return
    checks.check_tensor(f"{name}.scale", scale, [torch.float32], x.q.device)
    if scale.numel() == 1:
        return
    if name == "k" and x.k_rope is not None:
        remedy = "k_rope shares it, so pass one for all heads"
        checks.check_shape("k.scale", scale, [1], [x.requests, 1], remedy=remedy)
    else:
        shapes = [1], [kv_heads], [x.requests, 1], [x.requests, kv_heads]
        remedy = "pass one, or one for each request, each KV head or both"
        checks.check_shape(f"{name}.scale", scale, *shapes, remedy=remedy)


def check_contents(tensors: Tensors, *options: Any) -> None:
    x = named(tensors, *options)
    if x.is_ragged:
        x.batch.check_contents(len(x.q), len(x.k), 1)
