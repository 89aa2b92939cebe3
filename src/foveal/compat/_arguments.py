"""Other libraries' looser arguments in the form that Foveal's ops take, and errors about them."""

import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy
import torch

from foveal.ops.attention import scale_and_softcap
from foveal.runtime.checks import check_flag, check_shape, check_type
from foveal.runtime.private import base_of, dispatch_mode_count

_LEAST_NUMBERS, _MOST_NUMBERS = 2**16, 2**22
# Constant tensors are never freed, because a captured CUDA graph may still read them.
_constants: dict[tuple[torch.device, Hashable], torch.Tensor] = {}


def native_window(window_size: Any, causal: bool) -> tuple[int, int]:
    """FlashAttention's window: a negative side has no limit, and `causal` overrules the right."""
    if type(window_size) is not tuple:
        if isinstance(window_size, (torch.Tensor, numpy.ndarray)):
            window_size = window_size.tolist()
        if isinstance(window_size, (tuple, list)):
            window_size = tuple(window_size)
    if type(window_size) is tuple and len(window_size) == 2:
        left, right = window_size
        if type(left) is type(right) is int or (is_int(left) and is_int(right)):
            return -1 if left < 0 else left, -1 if right < 0 or causal is True else right
        left, right = as_number(left), as_number(right)
        if is_int(left) and is_int(right):
            return native_window((left, right), causal)
    raise ValueError(
        f"window_size is {window_size!r}; pass (left, right), each an integer, or -1 for no limit"
    )


def as_number(value: Any) -> Any:
    """PyTorch's bindings read a NumPy scalar, or a tensor of one element, as a Python number.

    Anything else is left to the caller's checks, as is a tensor whose gradient would be lost.
    """
    if type(value) is float or value is None:  # the fast path, which every call takes
        return value
    is_scalar = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.requires_grad
    return value.item() if is_scalar or isinstance(value, numpy.generic) else value


def flash_scalars(q: torch.Tensor, softmax_scale: Any, softcap: Any) -> tuple[float, float | None]:
    """The op's softmax scale and softcap. FlashAttention reads a negative softcap as none."""
    if type(softcap) is not float:
        softcap = as_number(softcap)
    if isinstance(softcap, (float, int)) and softcap < 0:
        softcap = 0.0
    if type(softmax_scale) is not float and softmax_scale is not None:
        softmax_scale = as_number(softmax_scale)
    return scale_and_softcap(q, softmax_scale, softcap)


def as_bool(name: str, value: Any) -> bool:
    """Other libraries' flags may also be 0 or 1."""
    if type(value) is bool:
        return value
    if isinstance(number := as_number(value), int) and number in (0, 1):
        return bool(number)
    check_flag(name, value)
    return value


def check_axes(name: str, x: Any, axes: tuple[str, ...]) -> None:
    """Check that `x` is a tensor with one dimension for each of `axes`, quickly if it is."""
    if not isinstance(x, torch.Tensor) or x.ndim != len(axes):
        check_type(name, x, torch.Tensor, f"pass a tensor [{', '.join(axes)}]")
        check_shape(name, x, axes, remedy="view it that way")


def is_int(value: object) -> bool:
    return type(value) is int or isinstance(value, torch.SymInt)


def is_surely(condition: Any) -> bool:
    """Evaluate a check's condition. It counts as False if a tracer cannot decide it."""
    if not torch.compiler.is_compiling() and not isinstance(condition, torch.SymBool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports SymPy: slow

    return guard_or_false(condition)


def as_hint(value: Any) -> int | None:
    """An integer that may guide the choice of tiles, or None for a tensor or a traced symbol."""
    if not torch.compiler.is_compiling():
        return int(value) if isinstance(value, (int, numpy.integer)) else None
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return value if is_int(value) and has_static_value(value) else None


def with_unit_stride(x: Any) -> Any:
    """Copy a tensor whose last axis is strided. Leave anything else to the op's checks."""
    strides = x.stride() if isinstance(x, torch.Tensor) else ()
    return x.contiguous() if strides and strides[-1] != 1 and x.shape[-1] > 1 else x


def overwrite(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """`x.copy_(result)`, even for a leaf of autograd's graph, which other libraries write too."""
    if torch.is_grad_enabled() and x.requires_grad and base_of(x).is_leaf:
        x.detach().copy_(result.detach())
        return result
    return x.copy_(result)


def _constant(
    like: torch.Tensor, name: Hashable, on_host: Callable[[], torch.Tensor]
) -> torch.Tensor | None:
    """A cached constant on the device of `like`, or None if none can be made or kept here."""
    if torch.compiler.is_compiling() or dispatch_mode_count():
        return None
    found = _constants.get((like.device, name))
    if found is None and not (like.is_cuda and torch.cuda.is_current_stream_capturing()):
        with torch.inference_mode(False):  # the copy is waited for, so any stream may read it
            found = _constants.setdefault((like.device, name), on_host().to(like.device))
    return found


def repeated(value: int, count: int, like: torch.Tensor) -> torch.Tensor:
    """`value` as int32 `[count]`: a view into a cached `arange`, which saves a fill kernel."""
    if not torch.compiler.is_compiling() and type(value) is int and value < _MOST_NUMBERS:
        size = max(1 << value.bit_length(), _LEAST_NUMBERS)
        numbers = _constant(like, size, lambda: torch.arange(size, dtype=torch.int32, device="cpu"))
        if numbers is not None:
            return numbers.as_strided((count,), (0,), value)
    # The same stride selects the same binary, which a warm-up needs.
    return like.new_full((1,), value, dtype=torch.int32).as_strided((count,), (0,))


def token_ends(lengths: torch.Tensor, tokens: int) -> torch.Tensor:
    """How many keys each of a request's last `tokens` sees. Only one token needs no kernel."""
    if tokens == 1:
        return lengths

    def steps(device: torch.device | str = "cpu") -> torch.Tensor:
        return torch.arange(1 - tokens, 1, dtype=torch.int32, device=device)

    kept = _constant(lengths, ("steps", tokens), steps)
    return (lengths[:, None] + (steps(lengths.device) if kept is None else kept)).flatten()


def unit_scale(like: torch.Tensor) -> torch.Tensor:
    """A float32 scalar of 1 on the device of `like`."""
    one = _constant(like, None, lambda: torch.ones((), dtype=torch.float32, device="cpu"))
    return like.new_ones((), dtype=torch.float32) if one is None else one


# Errors: for options that Foveal lacks, and in the caller's names for the arguments.


ONE_RANK = "decode each rank's keys as a batch of their own, and combine them with merge_states"
_NATIVE_REMEDY = re.compile(r", or use (the kind of )?Batch\b.*")  # a drop-in's caller makes none


def unsupported(name: str, value: object, remedy: str) -> NotImplementedError:
    found = f"a tensor {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
    return NotImplementedError(f"{name} is {found}, which Foveal does not support; {remedy}")


def refuse(name: str, value: object, remedy: str) -> None:
    """Raise for an argument that Foveal supports only as None."""
    if value is not None:
        raise unsupported(name, value, remedy)


class in_callers_words:
    """Re-raises a TypeError or a ValueError with Foveal's argument names replaced by the caller's.

    It is on every call's path, and a class costs less there than `contextlib.contextmanager`.
    """

    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if kind is not None and issubclass(kind, (TypeError, ValueError)):
            names, message = self._names, _NATIVE_REMEDY.sub("", str(error))
            pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
            message = re.sub(rf"(?<![\w.])({pattern})(?!\w)", lambda x: names[x[0]], message)
            raise kind(message) from None
