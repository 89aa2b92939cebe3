"""Checks on arguments. Each error names the argument, its value and the remedy.

None of them reads device memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

_FLOAT32_MAX = torch.finfo(torch.float32).max
_INTEGERS = int, torch.SymInt


def check_type(name: str, value: object, expected: type, remedy: str) -> None:
    if not isinstance(value, expected):
        raise TypeError(
            f"{name} is a {type(value).__name__}, expected a {expected.__name__}; {remedy}"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        check_type(name, value, bool, "pass True or False")


def finite_float(name: str, value: float) -> float:
    if type(value) is float and -_FLOAT32_MAX <= value <= _FLOAT32_MAX:  # on every call's path
        return value
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a Python float")
    if not abs(value) <= _FLOAT32_MAX:
        raise ValueError(f"{name} is {value}; pass a number that is finite in float32")
    return float(value)


def is_count(value: object, least: int) -> bool:
    return isinstance(value, _INTEGERS) and not isinstance(value, bool) and bool(value >= least)


def check_count(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is int and least <= value <= most:  # on every call's path
        return
    if not (is_count(value, least) and value <= most):
        raise ValueError(f"{name} is {value!r}; pass a Python int from {least} to {most}")


def _check_dense(name: str, x: torch.Tensor, dtype: torch.dtype) -> None:
    check_type(name, x, torch.Tensor, f"pass a tensor of dtype {dtype}")
    if x.layout != torch.strided:
        raise TypeError(f"{name} has layout {x.layout}; pass a dense tensor")


def _either(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(map(str, dtypes))


def check_tensor(
    name: str,
    x: torch.Tensor,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    remedy: str = "",
) -> None:
    """`x` is a dense input of one of these dtypes, on the device of the call's first operand."""
    _check_dense(name, x, dtypes[0])
    if x.dtype not in dtypes:
        if not remedy and dtypes[0].itemsize > 1:
            remedy = f"pass {name}.to({dtypes[0]})"
        elif not remedy:  # a plain cast to FP8 would have no scale
            is_raw = x.dtype in (torch.uint8, torch.int8)
            remedy = (
                f"pass {name}.view({dtypes[0]})" if is_raw else "convert it with foveal.quantize"
            )
        raise TypeError(f"{name} has dtype {x.dtype}, expected {_either(dtypes)}; {remedy}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}, expected {device}; pass {name}.to('{device}')")


def check_shape(name: str, x: torch.Tensor, *shapes: Sequence[int | str], remedy: str) -> None:
    """`x` has one of these shapes, in which a string stands for any size."""

    def fits(shape: Sequence[int | str]) -> bool:
        sizes = zip(x.shape, shape, strict=True)
        return x.ndim == len(shape) and all(isinstance(n, str) or m == n for m, n in sizes)

    if not any(map(fits, shapes)):
        expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {expected}; {remedy}")


def check_scale(name: str, x: torch.Tensor, device: torch.device, heads: int = 1) -> None:
    """One for the tensor, or one for each of so many heads."""
    check_tensor(name, x, [torch.float32], device)
    if x.numel() != 1 and x.shape != (heads,):
        others = f", or [{heads}]: one for each KV head" * (heads > 1)
        raise ValueError(
            f"{name} has shape {list(x.shape)}; pass one scale for the whole tensor{others}"
        )


def check_limit(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size} {unit}, and the limit is {limit}; split the call")


def check_unit_stride(name: str, x: torch.Tensor) -> None:
    if x.ndim and x.stride(-1) != 1 and x.shape[-1] > 1 and x.numel():
        raise ValueError(
            f"{name} has strides {x.stride()}, but its last axis must be contiguous;"
            " allocate it with that axis innermost"
        )


def check_output(
    name: str, x: torch.Tensor, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """As `check_tensor`, but no converted copy would do, and no two elements may share memory."""
    _check_dense(name, x, dtypes[0])
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; allocate it as {_either(dtypes)}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}; allocate it on {device}")
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True), key=lambda axis: axis[0]):
        if stride <= reach and size > 1 and x.numel():
            raise ValueError(
                f"{name} has shape {list(x.shape)} and strides {x.stride()}, so its elements may"
                " overlap; pass a tensor from torch.empty, or a slice of one"
            )
        reach += stride * (size - 1)


def check_out(
    name: str,
    x: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    """An op's result, which kernels write a row at a time."""
    check_output(name, x, dtypes, device)
    check_shape(name, x, shape, remedy="allocate it that way")
    check_unit_stride(name, x)


def check_host_may_read(names: str, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"FOVEAL_CHECK=1, plans and the reference back end read {names} on the host, which a"
            " CUDA graph capture does not allow; use none of them while capturing"
        )
