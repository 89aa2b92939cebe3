"""A call of flash attention: its outputs' allocation, and its place in autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch

from foveal._runtime.allocation import new_tensor
from foveal._runtime.runners import Tensors
from foveal.prefill.backward import gradients
from foveal.prefill.op import FORWARD
from foveal.prefill.operands import TENSORS


def attend(
    inputs: Tensors,
    out: torch.Tensor | None,
    return_lse: bool,
    scalars: Sequence[float],
    backend: str | None,
    options: tuple[Any, ...],
) -> tuple[torch.Tensor, Any]:
    """`(out, lse or None)`. `inputs` are the op's tensors up to `out`, and q and v are tensors."""
    if torch.is_grad_enabled():
        for x in (*inputs, out):
            if x is not None and getattr(x, "requires_grad", False):  # the op checks its type
                _check_differentiable((*inputs, out))
                found = _Attention.apply(return_lse, scalars, backend, options, *_apart(inputs))
                return found if return_lse else (found, None)
    return _forward(inputs, out, return_lse, scalars, backend, options)


def _forward(
    inputs: Tensors,
    out: torch.Tensor | None,
    return_lse: bool,
    scalars: Sequence[float],
    backend: str | None,
    options: tuple[Any, ...],
) -> tuple[torch.Tensor, Any]:
    q, v, lse = inputs[0], inputs[5], None
    if out is None or return_lse:
        *rows, size = q.shape or (0,)  # the op refuses a q or a v without axes
        if out is None:
            v_size = v.shape[-1] if v.ndim else size
            if q.itemsize == 1:
                out = q.new_empty(*rows, v_size, dtype=torch.bfloat16)
            else:
                out = q.new_empty(*rows, v_size)
        if return_lse:
            lse = new_tensor(q, tuple(rows), torch.float32)
    FORWARD((*inputs, out, lse), scalars, backend, options)
    return out, lse


def _check_differentiable(tensors: Tensors) -> None:
    """Of the op's tensors up to and with `out`, of which one requires a gradient."""
    named = zip(TENSORS, tensors, strict=False)
    names = [name for name, x in named if getattr(x, "requires_grad", False)]
    found = f"{names[0].replace('_scale', '.scale')} has requires_grad=True"
    remedy = "or call under torch.no_grad()"
    if tensors[-1] is not None:
        raise ValueError(
            f"out is given and {found}, but autograd cannot follow a write to out; pass out=None,"
            f" {remedy}"
        )
    if tensors[0].itemsize == 1:
        raise TypeError(
            f"q has dtype {tensors[0].dtype} and {found}, but attention in FP8 has no gradient;"
            f" pass q, k and v in torch.bfloat16, {remedy}"
        )
    if "alibi_slopes" in names:
        raise ValueError(
            "alibi_slopes has requires_grad=True, but the slopes have no gradient; pass"
            f" alibi_slopes.detach(), {remedy}"
        )


def _apart(inputs: Tensors) -> Tensors:
    """torch.compile refuses a Function that is given one tensor twice, as self-attention may."""
    if not torch.compiler.is_compiling():
        return inputs
    return [x.view_as(x) if isinstance(x, torch.Tensor) else x for x in inputs]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        return_lse: bool,
        scalars: Sequence[float],
        backend: str | None,
        options: tuple[Any, ...],
        *inputs: Any,
    ) -> Any:
        out, lse = _forward(inputs, None, True, scalars, backend, options)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.call = scalars, backend, options
        return (out, lse) if return_lse else out

    @staticmethod
    def backward(ctx: Any, grad_out: torch.Tensor, grad_lse: Any = None) -> tuple[Any, ...]:
        # `once_differentiable` would let a penalty on these gradients pass as a constant.
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph is True, but flash attention has no second derivative; pass"
                " create_graph=False"
            )
        found = gradients(ctx.saved_tensors, grad_out, grad_lse, *ctx.call)
        return None, None, None, None, *(found.get(name) for name in TENSORS[:-2])
