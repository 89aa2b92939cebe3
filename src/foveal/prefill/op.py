"""The forward op of flash attention."""

from typing import Any

from foveal._runtime.launch import Program
from foveal._runtime.op import Family, Op
from foveal._runtime.runners import Tensors
from foveal._runtime.target import Target
from foveal.prefill import checks, operands, portable, reference


def _program(tensors: Tensors, backend: str, target: Target, *options: Any) -> Program:
    x = operands.named(tensors, *options)
    if not x.q.numel():
        return Program(())
    if backend == "hopper":
        from foveal.prefill import hopper

        return hopper.program(x, target)
    return portable.program(x, target)


FORWARD = Op(
    "flash_attention",
    operands.SCHEMA,
    operands.SCALARS,
    Family(checks.check, reference.attention, _program, checks.check_contents),
    operands.OPTIONS,
    in_place=("q",),  # one program reads a row of q, and does so before it writes that row
)
