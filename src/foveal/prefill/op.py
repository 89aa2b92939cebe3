"""The forward op of flash attention, with its gradient."""

from typing import Any

import torch

from foveal.prefill import checks, operands, portable, reference
from foveal.prefill.backward import gradients
from foveal.prefill.flops import register_flops
from foveal.runtime.backends import gluon_guard
from foveal.runtime.launch import Program
from foveal.runtime.library import Arguments, Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target


def _program(tensors: Tensors, backend: str, target: Target, *options: Any) -> Program:
    x = operands.named(tensors, *options)
    if not x.q.numel():
        return Program(())
    if backend == "hopper":
        with gluon_guard():
            from foveal.prefill import hopper
        return hopper.program(x, target)
    return portable.program(x, target)


def _gradient(call: Arguments, grads: Tensors) -> dict[str, Any]:
    *inputs, out, lse = call.tensors
    if inputs[0].itemsize == 1:
        return {}
    if lse is None:  # a transform or a tracer has hidden from the call that it would be needed
        with torch.no_grad():
            room = out.new_empty(out.shape), out.new_empty(out.shape[:-1], dtype=torch.float32)
            lse = FORWARD((*inputs, *room), *call[1:], True)[1]
    grad_out = torch.zeros_like(out) if grads[0] is None else grads[0]
    return gradients((*inputs, out, lse), grad_out, grads[1], *call[1:])


FORWARD: Op = Op(
    "flash_attention",
    operands.SCHEMA,
    operands.SCALARS,
    Family(checks.check, reference.attention, _program, checks.check_contents),
    operands.OPTIONS,
    results=("out", "lse"),
    gradient=_gradient,
    in_place=("q",),  # one program reads a row of q, and does so before it writes that row
)
register_flops()
