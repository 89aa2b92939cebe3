"""The Hopper back end of MLA decode."""

import torch

from foveal._runtime.arguments import VECTOR_BYTES, is_vectorizable
from foveal._runtime.backends import UnsupportedError
from foveal._runtime.launch import Launch, Program
from foveal._runtime.target import Target
from foveal.mla.hopper.kernel import KEY_STAGES, MEAN_REGISTERS, TILE, mla_decode_kernel
from foveal.mla.operands import Operands, kernel_arguments
from foveal.split.hopper import merge_launch
from foveal.split.partials import scratch_bytes


def program(x: Operands, target: Target) -> Program:
    for name, tensor in (("q", x.q), ("kv.data", x.kv)):
        if tensor.dtype == torch.float8_e4m3fnuz:
            raise UnsupportedError(f"{name} has dtype {tensor.dtype}, which it does not read")
        if not is_vectorizable(tensor):
            raise UnsupportedError(f"{name} has rows that are not aligned to {VECTOR_BYTES} bytes")
    programs = target.processors
    inputs, requests, results = kernel_arguments(x, programs)
    options = {"num_warps": 4, "launch_pdl": True, "maxnreg": MEAN_REGISTERS}
    attend = Launch(mla_decode_kernel, programs, (inputs, requests, results), options)
    tiles = f"{programs} programs, {KEY_STAGES.value} stages of {TILE.value} keys"
    return Program(
        (attend, merge_launch(requests, results, TILE.value)), scratch_bytes(results), tiles
    )
