"""The ways to run a Program: on a GPU, or in Triton's interpreter."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy
import torch
import triton
from triton.compiler import CompiledKernel

from foveal.runtime import driver, private
from foveal.runtime.arguments import Int64, TensorMap, leaves
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.record import Call, Schema
from foveal.runtime.sizes import Size
from foveal.runtime.target import Target

# It takes a call, the values of the sizes that it was made with, and the call's operands, in which
# each tensor is its address. The last of those sizes is the bytes of scratch.
Runner = Callable[[Call, Sequence[int], Sequence[Any]], None]


class _TritonLauncher:
    """Launches through Triton, for AMD and the interpreter. It has DriverLauncher's interface."""

    def __init__(self, launches: Sequence[tuple[Launch, Any]], errors: Any) -> None:
        """Each launch comes with its binary, or with its kernel for the interpreter."""
        found = [x for each, _ in launches for _, x in leaves((each.ctas, each.arguments))]
        found = [x.value if isinstance(x, Int64) else x for x in found]
        self.sizes: list[Any] = list({x.name: x for x in found if isinstance(x, Size)}.values())
        self._positions = {x.name: at for at, x in enumerate(self.sizes)}
        self._launches, self._errors = launches, errors

    def launch(
        self, stream: int | None, operands: Sequence[Any], values: Sequence[int], scratch: Any
    ) -> None:
        def value_of(x: Any) -> int:
            return values[self._positions[x.name]] if isinstance(x, Size) else x

        operands = *operands, self._errors, scratch
        on_stream = {} if stream is None else {"stream": stream}
        for each, kernel in self._launches:
            kernel[value_of(each.ctas), 1, 1](*each.filled(operands, value_of), **on_stream)


def interpreter_runner(
    program: Program, schema: Schema, device: torch.device, errors: torch.Tensor
) -> tuple[Runner, list[int]]:
    private.repair_interpreter()
    launcher = _TritonLauncher([(each, each.kernel) for each in program.launches], errors)

    def run(call: Call, values: Sequence[int], addresses: Sequence[Any]) -> None:
        scratch = torch.empty(values[-1], dtype=torch.uint8, device=device)
        flat = schema.flatten(call)
        with numpy.errstate(all="ignore"):  # kernels rely on log2(0) and the like
            launcher.launch(None, [flat[at] for at in schema.operands], values, scratch)

    return run, [*launcher.sizes, program.scratch_bytes]


def gpu_runner(
    program: Program, schema: Schema, device: torch.device, errors: torch.Tensor, target: Target
) -> tuple[Runner, list[int]]:
    index, launcher = device.index, _launcher(program, schema, device.index, errors, target)
    launch, (allocate, free, current_device, current_stream) = launcher.launch, private.cuda_calls()

    def run(call: Call, values: Sequence[int], operands: Sequence[Any]) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                run(call, values, operands)
        elif scratch_bytes := values[-1]:
            # PyTorch's allocator orders reuse by stream and gives each graph a pool of its own.
            stream = current_stream(index)
            scratch = allocate(scratch_bytes, stream)
            try:
                launch(stream, operands, values, scratch)
            finally:
                free(scratch)
        else:
            launch(current_stream(index), operands, values, 0)

    return run, [*launcher.sizes, program.scratch_bytes]


def goes_through_driver(launches: Sequence[tuple[Launch, CompiledKernel]], target: Target) -> bool:
    """If not, Triton launches them. It raises UnsupportedError if neither can."""
    if target.platform == "cuda" and all(driver.can_launch(*pair) for pair in launches):
        return True
    if any(isinstance(x, TensorMap) for each, _ in launches for _, x in leaves(each.arguments)):
        raise UnsupportedError(
            "a kernel that takes tensor maps has been instrumented by a profiler, or has parameters"
            f" that Triton {triton.__version__} lays out in an unknown way"
        )
    return False


def _launcher(
    program: Program, schema: Schema, device: int, errors: torch.Tensor, target: Target
) -> driver.DriverLauncher | _TritonLauncher:
    launches = [(each, each.compile(target)) for each in program.launches if each.ctas]
    if goes_through_driver(launches, target):
        kinds = "".join("Q" if at in schema.tensors else "f" for at in schema.operands)
        return driver.DriverLauncher(launches, kinds, device, errors.data_ptr())
    own = [(each, _own_copy(binary, device)) for each, binary in launches]
    return _TritonLauncher(own, errors.data_ptr())


@cache
def _own_copy(binary: CompiledKernel, device: int) -> CompiledKernel:
    """Triton loads a binary once, on the device that is current at its first launch."""
    return copy.copy(binary)
