"""The backward op of flash attention."""

from typing import Any

from foveal._runtime import checks
from foveal._runtime.backends import UnsupportedError
from foveal._runtime.launch import Program
from foveal._runtime.op import Family, Op
from foveal._runtime.runners import Tensors
from foveal._runtime.target import Target
from foveal.prefill.backward import portable, reference
from foveal.prefill.backward.operands import SCHEMA, named
from foveal.prefill.operands import OPTIONS, SCALARS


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
    if backend == "hopper":
        raise UnsupportedError("it has no backward kernels")
    return portable.program(*named(tensors, *options), target)


class _Backward(Op):
    def serving(self, requested: str) -> str:
        """Asking for `hopper` chooses the forward kernel, and must not rule out training."""
        return "portable" if requested == "hopper" else requested


BACKWARD = _Backward(
    "flash_attention_backward",
    SCHEMA,
    SCALARS,
    Family(_check, reference.gradients, _program),
    OPTIONS,
    public_name="flash_attention (backward)",
)
