"""The backward op of flash attention."""

from typing import Any

from foveal.prefill.backward import portable, reference
from foveal.prefill.backward.operands import DIFFERENTIABLE, SCHEMA, named
from foveal.prefill.operands import OPTIONS, SCALARS
from foveal.runtime import checks
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target


def _check(tensors: Tensors, *options: Any) -> None:
    """The forward op has checked its own tensors, and autograd the shapes of their gradients."""
    x, grads = named(tensors, *options)
    checks.check_tensor("grad_out", grads.out, [x.out.dtype], x.q.device)
    if grads.lse is not None:
        checks.check_tensor("grad_lse", grads.lse, [x.lse.dtype], x.q.device)
    for name in ("q", "k", "k_rope", "v", "out"):  # hooks may have stored and restored them
        if (saved := getattr(x, name)) is not None:
            checks.check_unit_stride(f"the saved {name}", saved)


def _program(tensors: Tensors, backend: str, target: Target, *options: Any) -> Program:
    """The same for both kernel back ends."""
    return portable.program(*named(tensors, *options), target)


BACKWARD = Op(
    "flash_attention_backward",
    SCHEMA,
    SCALARS,
    Family(_check, reference.gradients, _program),
    OPTIONS,
    results=[f"grad_{name}" for name in DIFFERENTIABLE],
    public_name="flash_attention (backward)",
)
