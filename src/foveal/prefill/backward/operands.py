"""The operands of the backward op: those of the forward op, and then the gradients."""

import re
from typing import Any, NamedTuple

import torch

from foveal.prefill import operands
from foveal.prefill.operands import Operands
from foveal.runtime.library import Tensors

SCHEMA = re.sub(r"\(\w!\)", "", operands.SCHEMA) + (
    ", Tensor grad_out, Tensor? grad_lse, Tensor(a!) grad_q, Tensor(b!) grad_k,"
    " Tensor(c!)? grad_k_rope, Tensor(d!) grad_v, Tensor(e!)? grad_sinks"
)


class Gradients(NamedTuple):
    """Each is like the tensor of its name. The first two are read; the others are contiguous."""

    out: torch.Tensor
    lse: Any
    q: torch.Tensor
    k: torch.Tensor
    k_rope: Any
    v: torch.Tensor
    sinks: Any


DIFFERENTIABLE = Gradients._fields[2:]
TENSORS = (*operands.TENSORS, *(f"grad_{name}" for name in Gradients._fields))


def named(tensors: Tensors, *options: Any) -> tuple[Operands, Gradients]:
    forward = len(operands.TENSORS)
    return operands.named(tensors[:forward], *options), Gradients._make(tensors[forward:])
