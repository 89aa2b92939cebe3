"""The allocation of results, which is much of a call's time on the host."""

import functools
from typing import Any

import torch

_is_compiling, _dispatch_modes = torch.compiler.is_compiling, torch._C._len_torch_dispatch_stack
try:  # what Inductor's code allocates with, on the current device
    _empty_on_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
except AttributeError:  # the name is private, and only speed depends on it
    _empty_on_gpu = None


@functools.lru_cache(4096)
def _layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(shape), tuple(reversed(strides))


def new_tensor(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`like.new_empty`, without the dispatcher unless a compiler, a mode or a subclass needs it."""
    if (
        not _is_compiling()
        and type(like) is torch.Tensor
        and like.is_cuda
        and like.get_device() == torch._C._cuda_getDevice()
        and not _dispatch_modes()
        and _empty_on_gpu
    ):
        sizes, strides = _layout(shape)
        found: torch.Tensor = _empty_on_gpu(sizes, strides, dtype)
        return found
    # Separate sizes are parsed in half the time that a `torch.Size` takes.
    return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)
