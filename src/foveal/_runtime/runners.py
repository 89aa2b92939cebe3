"""The ways to run a Program: on a GPU, or in Triton's interpreter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from triton.compiler import CompiledKernel

from foveal._runtime import driver
from foveal._runtime.arguments import TensorMap, leaves
from foveal._runtime.backends import UnsupportedError
from foveal._runtime.launch import Launch, Program
from foveal._runtime.target import Target

Tensors = Sequence[Any]  # tensors, or None for an absent one
# Takes the tensors, their addresses, and the scalars.
Runner = Callable[[Tensors, Sequence[int], Sequence[float]], None]


def interpreter_runner(program: Program, device: torch.device) -> Runner:
    from foveal._runtime.interpreter import repair_interpreter

    repair_interpreter()

    def run(tensors: Tensors, addresses: Sequence[int], scalars: Sequence[float]) -> None:
        scratch = torch.empty(program.scratch_bytes, dtype=torch.uint8, device=device)
        with numpy.errstate(all="ignore"):  # kernels rely on log2(0) and the like
            for launch in program.launches:
                launch.kernel[(launch.programs,)](*launch.filled((*tensors, *scalars, scratch)))

    return run


def gpu_runner(
    program: Program, target: Target, device: torch.device, tensor_count: int, scalar_count: int
) -> Runner:
    index, scratch_bytes = device.index, program.scratch_bytes
    launches = [(each, each.compile(target)) for each in program.launches if each.programs]
    launch: Callable[..., None] = partial(_launch_with_triton, launches)
    if all(driver.can_launch(binary) for _, binary in launches):
        with torch.cuda.device(index):
            launch = driver.DriverLauncher(launches, tensor_count, scalar_count, index).launch
    elif any(isinstance(x, TensorMap) for each, _ in launches for _, x in leaves(each.arguments)):
        raise UnsupportedError("a profiler has instrumented a kernel that takes tensor maps")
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


def _launch_with_triton(
    launches: Sequence[tuple[Launch, CompiledKernel]],
    stream: int,
    addresses: Sequence[int],
    scalars: Sequence[float],
    scratch: int,
) -> None:
    operands = (*addresses, *scalars, scratch)
    for launch, binary in launches:
        binary[launch.programs, 1, 1](*launch.filled(operands), stream=stream)
