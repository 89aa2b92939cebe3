"""A call of flash attention: its results' allocation, and what autograd needs of it."""

from collections.abc import Sequence
from typing import Any

import torch

from foveal.cache.query import check_heads
from foveal.formats import MAX_HEAD_SIZE, check_head_size
from foveal.prefill.op import FORWARD
from foveal.prefill.operands import TENSORS
from foveal.runtime.allocation import new_tensor
from foveal.runtime.library import Tensors


def attend(
    inputs: Tensors,
    out: torch.Tensor | None,
    return_lse: bool,
    scalars: Sequence[float],
    backend: str | None,
    options: tuple[Any, ...],
) -> tuple[torch.Tensor, Any]:
    """`(out, lse or None)`. `inputs` are the op's tensors up to `out`, and q and v are tensors."""
    q, v, lse, with_lse, is_new = inputs[0], inputs[5], None, return_lse, out is None
    if torch.is_grad_enabled():
        for x in (*inputs, out):
            if x is not None and getattr(x, "requires_grad", False):  # the op checks its type
                if q.dtype.itemsize > 1:  # FP8 has no gradient
                    _refuse_out((*inputs, out))
                    with_lse = True
                break
    if is_new or with_lse:
        *rows, size = q.shape or (0,)  # the op refuses a q or a v without axes
        if is_new:
            v_size = v.shape[-1] if v.ndim else size
            if v_size > MAX_HEAD_SIZE >= size:
                check_head_size("v", v_size)
            dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
            out = new_tensor(q, (*rows, v_size), dtype, check_heads)
        if with_lse:
            lse = new_tensor(q, tuple(rows), torch.float32, check_heads)
    found = FORWARD((*inputs, out, lse), scalars, backend, options, is_new)
    return found if return_lse else (found[0], None)


def _refuse_out(tensors: Tensors) -> None:
    """Of the op's tensors up to and with `out`, of which one requires a gradient."""
    if tensors[-1] is not None:
        named = zip(TENSORS, tensors, strict=False)
        names = [name for name, x in named if getattr(x, "requires_grad", False)]
        raise ValueError(
            f"out is given and {names[0]} has requires_grad=True, but autograd cannot follow a"
            " write to out; pass out=None, or call under torch.no_grad()"
        )
