"""The allocation of results, which is much of a call's time on the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_is_compiling, _dispatch_modes = torch.compiler.is_compiling, torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_LARGE = 2**24  # elements
try:  # what Inductor's code allocates with, on the current device
    _empty_on_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
except AttributeError:  # the name is private, and only speed depends on it
    _empty_on_gpu = None


@functools.lru_cache(4096)
def _layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(shape), tuple(reversed(strides)), step >= _LARGE


def new_tensor(
    like: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    check: Callable[[torch.Tensor], object] | None = None,
) -> torch.Tensor:
    """`like.new_empty`, without the dispatcher unless a compiler, a mode or a subclass needs it.

    The op's checks come later, so `check(like)` refuses sizes past its limits if it is large.
    """
    if not (_is_compiling() or _dispatch_modes() or _is_tracing()):
        sizes, strides, is_large = _layout(shape)
        if is_large and check:
            check(like)
        is_current = like.is_cuda and like.get_device() == torch._C._cuda_getDevice()
        if is_current and type(like) is torch.Tensor and _empty_on_gpu:
            found: torch.Tensor = _empty_on_gpu(sizes, strides, dtype)
            return found
    # Separate sizes are parsed in half the time that a `torch.Size` takes.
    return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)
