"""Multi-head latent attention."""

from typing import Literal, overload

import torch

from foveal._runtime.checks import check_type, finite_float
from foveal._runtime.launch import Program
from foveal._runtime.op import Family, Op
from foveal._runtime.runners import Tensors
from foveal._runtime.target import Target
from foveal.cache.batch import Batch
from foveal.cache.formats import Quantized
from foveal.mla import operands, portable, reference

_HEADS, _RANK = operands.HEADS.value, operands.RANK.value


def _program(tensors: Tensors, backend: str, target: Target) -> Program:
    x = operands.unpack(tensors)
    if backend == "hopper":
        from foveal.mla import hopper

        program = hopper.program(x, target)
    else:
        program = portable.program(x, target)
    return program if len(x.q) else Program(())


DECODE = Op(
    "mla_decode",
    operands.SCHEMA,
    ["softmax_scale"],
    Family(operands.check, reference.decode, _program, operands.check_contents),
)


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: Quantized,
    batch: Batch,
    *,
    softmax_scale: float,
    out: torch.Tensor | None = None,
    return_lse: Literal[False] = False,
    backend: str | None = None,
) -> torch.Tensor: ...


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: Quantized,
    batch: Batch,
    *,
    softmax_scale: float,
    out: torch.Tensor | None = None,
    return_lse: Literal[True],
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]: ...


def mla_decode(
    q: torch.Tensor | Quantized,
    kv: Quantized,
    batch: Batch,
    *,
    softmax_scale: float,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Absorbed MLA for one new token of each request, over an FP8 cache. It has no gradient.

    Args:
        q: `[tokens, 16, 576]`, the 512 latent columns and then the 64 RoPE columns. bfloat16,
            float16, or FP8 with its scale.
        kv: The cache. `[keys, 576]` for a ragged batch, else `[pages, page_size, 576]`; either may
            have an axis of one KV head before the last. A key's first 512 columns are its value.
        batch: Where each request's keys are.
        softmax_scale: Multiplies the scores. It has no default, because models do not use
            `576 ** -0.5`: DeepSeek's is `192 ** -0.5` times the YaRN factor.
        out: `[tokens, 16, 512]` in q's dtype. For an FP8 q it is bfloat16 (the default) or float16.
        return_lse: Also return the float32 `[tokens, 16]` natural log-sum-exp of the scaled scores.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`, or `(out, lse)`. A row that sees no key is zeros, and its LSE is -inf.
    """
    q_scale = None
    if isinstance(q, Quantized):
        q_scale, q = q.scale, q.data
        if q_scale is None:
            raise TypeError(
                "q.scale is a NoneType; pass its scale, or a 16-bit q as a plain tensor"
            )
    if not (isinstance(q, torch.Tensor) and isinstance(kv, Quantized) and isinstance(batch, Batch)):
        check_type("q", q, torch.Tensor, "pass a tensor, or foveal.Quantized(data, scale)")
        check_type("kv", kv, Quantized, "pass foveal.Quantized(cache, scale)")
        check_type("batch", batch, Batch, "make one with foveal.Batch.paged, .indexed or .ragged")
    softmax_scale = finite_float("softmax_scale", softmax_scale)
    lse = None
    if out is None or return_lse:
        tokens = q.shape[0] if q.ndim else 0
        if out is None and q_scale is None:
            out = q.new_empty(tokens, _HEADS, _RANK)
        elif out is None:
            out = q.new_empty(tokens, _HEADS, _RANK, dtype=torch.bfloat16)
        if return_lse:
            lse = q.new_empty(tokens, _HEADS, dtype=torch.float32)
    DECODE((q, q_scale, kv.data, kv.scale, out, lse, *batch._indices), (softmax_scale,), backend)
    return out if lse is None else (out, lse)
