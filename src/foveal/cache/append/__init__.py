"""`append_kv`: new tokens rotated, encoded and written to their slots, in one launch."""

from typing import Any

import torch

from foveal.cache import indexer_keys
from foveal.cache.append import operands, portable, reference
from foveal.cache.append.pair import APPEND_PAIR
from foveal.cache.append.pair.operands import CACHES
from foveal.cache.formats import INDEXER, Quantized, head_parts, parts_of, scale_rule_of
from foveal.runtime import checks
from foveal.runtime.op import Family, Op

Cache = torch.Tensor | Quantized
_PAIR = "is a pair of keys and values"

APPEND = Op(
    "append_kv",
    "Tensor(a!) kv, Tensor(b!)? scale, Tensor(c!)? kv_rope, Tensor new, Tensor? new_rope,"
    " Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions",
    [],
    Family(operands.check, reference.append, portable.program, operands.check_contents),
    ["str? format", "str? scale_rule", "bool interleaved"],
    labels={"scale": "kv.scale"},
)


def append_kv(
    kv: Cache | tuple[Cache, Cache],
    new: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor,
    *,
    new_rope: torch.Tensor | None = None,
    kv_rope: torch.Tensor | None = None,
    cos: torch.Tensor | None = None,
    sin: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    interleaved: bool = True,
    scale_rule: str | None = None,
    backend: str | None = None,
) -> None:
    """Write new tokens to their slots of a cache, in the cache's format.

    `kv` and `new` are pairs of keys and values, for `paged_attention`, or else hold latent keys,
    for `mla_decode`. A latent key is a latent part of 256 or 512 values, with or without a RoPE
    part of 64. The last axis of keys and caches must be contiguous; the rest may have any strides.
    A cache in "fp8_indexer" takes the indexer's keys, `[tokens, size]`, which are rotated like `k`.

    Args:
        kv: `(k_cache, v_cache)`, each as `paged_attention` takes it. Or one cache of latent keys, a
            bfloat16 or float16 tensor or a `Quantized`: `[capacity, w]`, `[pages, page_size, w]`
            or `[pages, page_size, 1, w]`. If `new` has a head axis, `[capacity, kv_heads, w]` or
            `[pages, page_size, kv_heads, w]`. An FP8 cache keeps its scale.
        new: bfloat16, float16 or float32. `(k, v)`, each `[tokens, kv_heads, size]`. Or latent
            keys, `[tokens, width]` or `[tokens, kv_heads, width]`.
        slots: int32 or int64 `[tokens]`, each `page * page_size + offset`. A token whose slot is
            negative is skipped. One past the cache is an error: see `check_errors`.
        new_rope: The RoPE part of new latent keys, if `new` holds only the latent part.
        kv_rope: The cache's RoPE part, if `kv` holds only the latent part. It is stored like the
            data of `kv`, and shares its scale. Not for "fp8_ds_mla".
        cos, sin: Floating-point `[length, pairs]`. With them, the first `2 * pairs` columns of `k`,
            or the 32 pairs of a RoPE part, are rotated in float32.
        positions: int32 or int64 `[tokens]`, the rows of `cos` and `sin`. One outside them is
            treated like a slot past the cache.
        interleaved: Whether the rotation pairs columns `(2i, 2i + 1)`, or else `(i, i + pairs)`.
        scale_rule: As for `quantize`. Not for a pair.
        backend: As for `mla_decode`.
    """
    # Options are keys of the cache of calls, so their types cannot wait for the op's checks.
    if interleaved is not True:
        checks.check_flag("interleaved", interleaved)
    if isinstance(kv, (tuple, list)):
        if not (new_rope is None and kv_rope is None and scale_rule is None):
            _refuse(_PAIR, new_rope=new_rope, kv_rope=kv_rope, scale_rule=scale_rule)
        APPEND_PAIR((*_pairs(kv, new), slots, cos, sin, positions), (), backend, (interleaved,))
        return
    data, scale, format = parts_of("kv", kv)
    if scale_rule is not None:
        checks.check_type("scale_rule", scale_rule, str, "pass the name of a rule")
    if format == INDEXER.name:
        _refuse("holds the indexer's keys", new_rope=new_rope, kv_rope=kv_rope)
        options = scale_rule_of(INDEXER, scale_rule), interleaved
        indexer_keys.APPEND((data, scale, new, slots, cos, sin, positions), (), backend, options)
        return
    tensors = data, scale, kv_rope, new, new_rope, slots, cos, sin, positions
    APPEND(tensors, (), backend, (format, scale_rule, interleaved))


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name} is given, but it is for latent keys, and kv {kind}; leave it out"
            )


def _pairs(kv: Any, new: Any) -> tuple[Any, ...]:
    """Each cache and its scale, then the new keys and values."""
    if len(kv) != 2:
        raise ValueError(f"kv has {len(kv)} items; pass (k_cache, v_cache)")
    if not isinstance(new, (tuple, list)):
        raise TypeError(f"new is a {type(new).__name__}, but kv is a pair; pass (k, v)")
    if len(new) != 2:
        raise ValueError(f"new has {len(new)} items; pass (k, v)")
    return *head_parts(CACHES[0], kv[0]), *head_parts(CACHES[1], kv[1]), *new
