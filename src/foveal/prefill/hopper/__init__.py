"""The Hopper back end of flash attention."""

from foveal._runtime.backends import UnsupportedError
from foveal._runtime.launch import Program
from foveal._runtime.target import Target
from foveal.prefill.operands import Operands


def program(x: Operands, target: Target) -> Program:
    raise UnsupportedError("it has no kernel for flash attention")
