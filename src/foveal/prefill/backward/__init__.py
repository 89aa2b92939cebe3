"""The gradients of flash attention: a second op, which autograd calls."""

from collections.abc import Sequence
from typing import Any

import torch

from foveal.prefill.backward.op import BACKWARD
from foveal.prefill.backward.operands import DIFFERENTIABLE
from foveal.prefill.operands import TENSORS
from foveal.runtime.library import Tensors

_SLOTS = tuple(map(TENSORS.index, DIFFERENTIABLE))


def gradients(
    saved: Tensors,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    scalars: Sequence[float],
    backend: str | None,
    options: tuple[Any, ...],
) -> dict[str, torch.Tensor | None]:
    """By the inputs' names. `saved` are the tensors of the forward op, with its LSE."""
    if grad_out.stride(-1) != 1:
        grad_out = grad_out.contiguous()
    inputs = [saved[slot] for slot in _SLOTS]
    room = [None if x is None else x.new_empty(x.shape) for x in inputs]
    found = BACKWARD((*saved, grad_out, grad_lse, *room), scalars, backend, options, True)
    return dict(zip(DIFFERENTIABLE, found, strict=True))
