"""The allocation of results, which is much of a call's time on the host."""

from collections.abc import Callable

import torch

from foveal.runtime.private import current_device, dispatch_mode_count, empty_on_gpu, is_tracing

_is_compiling = torch.compiler.is_dynamo_compiling  # other compilers have a dispatch mode
_LARGE = 2**24  # elements


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def new_tensor(
    like: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    check: Callable[[torch.Tensor], object] | None = None,
) -> torch.Tensor:
    """`like.new_empty`, without the dispatcher unless a compiler, a mode or a subclass needs it.

    The op's checks come later, so `check(like)` refuses sizes past its limits if it is large.
    """
    if not (_is_compiling() or dispatch_mode_count() or is_tracing()):
        strides: tuple[int, ...]
        # The usual ranks are written out, so that a new shape costs no more than a repeated one.
        if (rank := len(shape)) == 3:
            rows, heads, size = shape
            strides, shape = ((heads or 1) * (size or 1), size or 1, 1), (rows, heads, size)
        elif rank == 4:
            requests, rows, heads, size = shape
            token = (heads or 1) * (size or 1)
            strides = (rows or 1) * token, token, size or 1, 1
            shape = requests, rows, heads, size
        else:
            strides = (shape[1] or 1, 1) if rank == 2 else (1,) if rank == 1 else _strides(shape)
            shape = tuple(shape)
        if check and rank and (shape[0] or 1) * strides[0] >= _LARGE:
            check(like)
        is_plain = like.is_cuda and type(like) is torch.Tensor
        if is_plain and empty_on_gpu and like.get_device() == current_device():
            found: torch.Tensor = empty_on_gpu(shape, strides, dtype)
            return found
    # Separate sizes are parsed in half the time that a `torch.Size` takes.
    return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)
