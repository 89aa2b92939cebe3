"""The ways to run a Program: on a GPU, or in Triton's interpreter."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy
import torch
import triton
from triton.compiler import CompiledKernel

from foveal.runtime import driver
from foveal.runtime.arguments import TensorMap, leaves
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors
from foveal.runtime.target import Target

# Takes the tensors, their addresses, and the scalars.
Runner = Callable[[Tensors, Sequence[int], Sequence[float]], None]


def interpreter_runner(program: Program, device: torch.device, errors: torch.Tensor) -> Runner:
    from foveal.runtime.interpreter import repair_interpreter

    repair_interpreter()

    def run(tensors: Tensors, addresses: Sequence[int], scalars: Sequence[float]) -> None:
        scratch = torch.empty(program.scratch_bytes, dtype=torch.uint8, device=device)
        operands = *tensors, *scalars, errors, scratch
        with numpy.errstate(all="ignore"):  # kernels rely on log2(0) and the like
            for launch in program.launches:
                launch.kernel[(launch.programs,)](*launch.filled(operands))

    return run


def gpu_runner(
    program: Program,
    target: Target,
    device: torch.device,
    errors: torch.Tensor,
    counts: tuple[int, int],
) -> Runner:
    """`counts` are those of the op's tensors and scalars."""
    index, scratch_bytes = device.index, program.scratch_bytes
    launches = [(each, each.compile(target)) for each in program.launches if each.programs]
    launch: Callable[..., None]
    if target.platform == "cuda" and all(driver.can_launch(*pair) for pair in launches):
        launch = driver.DriverLauncher(launches, *counts, index, errors.data_ptr()).launch
    elif any(isinstance(x, TensorMap) for each, _ in launches for _, x in leaves(each.arguments)):
        raise UnsupportedError(
            "a kernel that takes tensor maps has been instrumented by a profiler, or has parameters"
            f" that Triton {triton.__version__} lays out in an unknown way"
        )
    else:
        own = [(each, _own_copy(binary, index)) for each, binary in launches]
        launch = partial(_launch_with_triton, own, errors.data_ptr())
    # Each is what a public function of torch.cuda calls, after some microseconds of Python.
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def run(tensors: Tensors, addresses: Sequence[int], scalars: Sequence[float]) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                run(tensors, addresses, scalars)
        elif scratch_bytes:
            # PyTorch's allocator orders reuse by stream and gives each graph a pool of its own.
            stream = current_stream(index)
            scratch = allocate(scratch_bytes, stream)
            try:
                launch(stream, addresses, scalars, scratch)
            finally:
                free(scratch)
        else:
            launch(current_stream(index), addresses, scalars, 0)

    return run


@cache
def _own_copy(binary: CompiledKernel, device: int) -> CompiledKernel:
    """Triton loads a binary once, on the device that is current at its first launch."""
    return copy.copy(binary)


def _launch_with_triton(
    launches: Sequence[tuple[Launch, CompiledKernel]],
    errors: int,
    stream: int,
    addresses: Sequence[int],
    scalars: Sequence[float],
    scratch: int,
) -> None:
    operands = *addresses, *scalars, errors, scratch
    for launch, binary in launches:
        binary[launch.programs, 1, 1](*launch.filled(operands), stream=stream)
