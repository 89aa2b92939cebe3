"""What AITER's prefill calls share, beyond what they share with FlashAttention's."""

from typing import Any

import torch

from foveal.cache.batch import Batch
from foveal.compat import _flash
from foveal.compat._arguments import unit_scale, with_unit_stride
from foveal.compat._errors import unsupported
from foveal.formats import FP8_DTYPES, HEAD_STEP, Quantized
from foveal.prefill import flash_attention
from foveal.runtime.checks import check_out

NO_BIAS = "pass None; for a bias that grows with distance, pass alibi_slopes"


def refuse(name: str, value: object, remedy: str) -> None:
    """Only None is supported."""
    if value is not None:
        raise unsupported(name, value, remedy)


def run_into(
    call: _flash.Call, return_lse: bool, empty_lse: str, out: torch.Tensor | None
) -> tuple[torch.Tensor, Any]:
    """`_flash.run`. The result is copied to an `out` that the kernel cannot write itself."""
    if out is None:
        return _flash.run(call, return_lse, empty_lse)
    tensors = call.q, call.k, call.v, call.sink
    is_tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in tensors)
    if not (is_tracked or call.size % HEAD_STEP):
        return _flash.run(call, return_lse, empty_lse, out)
    check_out("out", out, [*call.q.shape[:-1], call.size], [call.q.dtype], call.q.device)
    result, lse = _flash.run(call, return_lse, empty_lse)
    return out.copy_(result), lse


def attend_descaled(
    tensors: tuple[Any, Any, Any],
    descales: tuple[Any, Any, Any],
    batch: Batch | None,
    **options: Any,
) -> Any:
    """`flash_attention` of q, k and v. A descale applies to an FP8 tensor only, and None is 1."""
    q, k, v = (
        Quantized(x, unit_scale(x) if scale is None else scale)
        if getattr(x, "dtype", None) in FP8_DTYPES
        else x
        for x, scale in zip(map(with_unit_stride, tensors), descales, strict=True)
    )
    return flash_attention(q, k, v, batch, **options)
