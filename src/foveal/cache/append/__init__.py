"""`append_kv`: new tokens rotated, encoded and written to their slots, in one launch."""

import torch

from foveal._runtime import checks
from foveal._runtime.op import Family, Op
from foveal.cache.append import operands, portable, reference
from foveal.cache.formats import Quantized, parts_of

APPEND = Op(
    "append_kv",
    "Tensor(a!) kv, Tensor(b!)? scale, Tensor(c!)? kv_rope, Tensor new, Tensor? new_rope,"
    " Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions",
    [],
    Family(operands.check, reference.append, portable.program, operands.check_contents),
    ["str? format", "str? scale_rule", "bool interleaved"],
)


def append_kv(
    kv: torch.Tensor | Quantized,
    new: torch.Tensor,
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

    A key is a latent part of 256 or 512 values, with or without a RoPE part of 64. The last axis of
    keys and caches must be contiguous; the others may have any strides.

    Args:
        kv: A bfloat16 or float16 tensor, or a `Quantized`: `[capacity, w]`, `[pages, page_size, w]`
            or `[pages, page_size, 1, w]`. If `new` has a head axis, `[capacity, kv_heads, w]` or
            `[pages, page_size, kv_heads, w]`. An FP8 cache keeps its scale.
        new: bfloat16, float16 or float32, `[tokens, width]` or `[tokens, kv_heads, width]`.
        slots: int32 or int64 `[tokens]`, each `page * page_size + offset`. A token whose slot is
            negative is skipped. Kernels skip one past the cache too; `FOVEAL_CHECK=1` and the
            reference raise for it.
        new_rope: The RoPE part of the new keys, if `new` holds only the latent part.
        kv_rope: The cache's RoPE part, if `kv` holds only the latent part. It is stored like the
            data of `kv`, and shares its scale. Not for "fp8_ds_mla".
        cos, sin: Floating-point `[length, 32]`. With them, the RoPE part is rotated in float32.
        positions: int32 or int64 `[tokens]`, the rows of `cos` and `sin`. One outside them is
            treated like a slot past the cache.
        interleaved: Whether the rotation pairs columns `(2i, 2i + 1)`, or else `(i, i + 32)`.
        scale_rule: As for `quantize`.
        backend: As for `mla_decode`.
    """
    data, scale, format = parts_of("kv", kv)
    # Options are keys of the cache of calls, so their types cannot wait for the op's checks.
    if interleaved is not True:
        checks.check_type("interleaved", interleaved, bool, "pass True or False")
    if scale_rule is not None:
        checks.check_type("scale_rule", scale_rule, str, "pass the name of a rule")
    tensors = data, scale, kv_rope, new, new_rope, slots, cos, sin, positions
    APPEND(tensors, (), backend, (format, scale_rule, interleaved))
