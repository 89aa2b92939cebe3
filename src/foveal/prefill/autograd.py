"""A call of flash attention: its outputs' allocation, and its place in autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch

from foveal._runtime.runners import Tensors
from foveal.prefill.op import FORWARD


def attend(
    inputs: Tensors,
    out: torch.Tensor | None,
    return_lse: bool,
    scalars: Sequence[float],
    backend: str | None,
    options: tuple[Any, ...],
) -> tuple[torch.Tensor, Any]:
    """`(out, lse or None)`. `inputs` are the op's tensors up to `out`, and q and v are tensors."""
    q, v, lse = inputs[0], inputs[5], None
    rows = q.shape[:-1]
    if out is None:
        dtype = torch.bfloat16 if q.itemsize == 1 else None
        out = q.new_empty(rows + v.shape[-1:], dtype=dtype)
    if return_lse:
        lse = q.new_empty(rows, dtype=torch.float32)
    FORWARD((*inputs, out, lse), scalars, backend, options)
    return out, lse
