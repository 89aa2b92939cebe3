"""Every private name of PyTorch, Triton and Python that Foveal uses. Look here after an upgrade."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton.language as tl
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from triton._C.libtriton import ir
from triton.runtime import jit

__all__ = [
    "SingleLevelFunction",
    "TorchDispatchMode",
    "enable_single_level_autograd_function",
    "is_fake",
]

dispatch_mode_count = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
is_tracing = torch._C._is_tracing
is_autocast_on = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor  # `is_grads_batched` makes these
increment_version = torch._C._increment_version  # it passes over tensors of inference mode
assert_async = torch._assert_async
_guards: Any = torch._C._dynamo.guards
# Inductor's code allocates with this, on the current device. Only speed depends on it.
empty_on_gpu = getattr(_guards, "_empty_strided_cuda", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)  # builds for CPUs have none


def cuda_calls() -> list[Any]:
    """Allocate, free, the current device and its stream, without torch.cuda's microseconds."""
    allocator = "cudaCachingAllocator_raw_alloc", "cudaCachingAllocator_raw_delete"
    return [
        getattr(torch._C, f"_cuda_{x}") for x in (*allocator, "getDevice", "getCurrentRawStream")
    ]


def is_intercepting() -> bool:
    """Whether a dispatch mode or forward-mode autograd is active."""
    return dispatch_mode_count() > 0 or forward_ad._current_level >= 0


def has_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def innermost_dispatch_mode() -> object:
    return _python_dispatch._get_current_dispatch_mode()


def excluded_dispatch_keys() -> int:
    """They tell the states of inference mode, autocast and the like apart."""
    return torch._C._dispatch_tls_local_exclude_set().raw_repr()


def tensor_guards(tensors: Sequence[Any], sizes: Any, strides: Any) -> Callable[..., bool]:
    """torch.compile's test that other tensors are like these, where a size of None may be any.

    It refuses a tensor that is passed twice. Only speed depends on it.
    """
    try:
        guards = _guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
    except (AttributeError, TypeError):
        return lambda *_: False
    return guards.check


def redispatch_below_autograd(func: Any, keyset: Any, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return func.redispatch(keyset & torch._C._after_autograd_keyset, *args)


@contextmanager
def all_gradients_enabled() -> Iterator[None]:
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def base_of(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def make_ordinary_view(x: torch.Tensor) -> None:
    """Autograd refuses to follow a write to a view that was made by `split` or under `no_grad`."""
    torch._C._autograd._set_creation_meta(x, torch._C._autograd.CreationMeta.DEFAULT)


def schema_of(func: Any) -> Any:
    return func._schema


def environment_reader(name: str) -> Callable[[], bytes | str | None]:
    """`os.environ.get` raises and catches a KeyError for an unset name, which costs 1 us a call."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


def gluon_source_type() -> Any:
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


@tl.core.builtin
def tma_add(tensor_map: Any, at: Any, source: Any, _semantic: Any = None) -> None:
    """Gluon's `tma.async_atomic_add`, for Triton 3.6, whose compiler has it but not its API."""
    coordinates = _semantic._convert_to_ir_values(at, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, tensor_map.handle, coordinates, source.handle)


_patching = threading.Lock()


def _add_callee(finder: Any, callee: Any) -> None:
    finder.hasher.update(f"{callee.cache_key}{getattr(callee, 'noinline', False)}".encode())


def settle_key(kernel: Any) -> None:
    """Before a kernel is first hashed, make its key in Triton's cache the same in any process.

    Triton adds the global constants of a function's callees to its key. Version 3.6 finds them only
    for callees that it has hashed before, and orders those of one name by their modules' addresses.
    So a process whose calls came in another order would compile again what another had built. A
    callee's own key covers its constants, so that is enough. Only speed depends on this.
    """
    finder: Any = getattr(jit, "DependenciesFinder", None)
    if getattr(kernel, "hash", "") is None and hasattr(finder, "_update_hash"):
        with _patching:
            original, finder._update_hash = finder._update_hash, _add_callee
            try:
                hash(kernel)
            finally:
                finder._update_hash = original


@functools.cache
def repair_interpreter() -> None:
    """Triton's interpreter truncates casts to bfloat16, and takes its dots as integers.

    This routes both through PyTorch. Other arithmetic in bfloat16 stays wrong there, so kernels do
    it in float32. It also gives a comparison its operands' type, so that a broadcast would turn a
    mask into integers, which Triton 3.9's loads and stores refuse.
    """
    from triton.runtime import interpreter

    original, original_dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot
    original_splat = interpreter.InterpreterBuilder.create_splat

    def convert(data: Any, source: tl.dtype, result: tl.dtype, rounding: Any) -> Any:
        if (source, result) == (tl.float32, tl.bfloat16) and "RTZ" not in str(rounding):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, result) == (tl.bfloat16, tl.float32):
            return torch.tensor(data).view(torch.bfloat16).float().view(torch.uint32).numpy()
        return original(data, source, result, rounding)

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle(
            convert(x.data, tl.bfloat16, tl.float32, None).view("f4"), tl.float32
        )

    def dot(builder: Any, a: Any, b: Any, *others: Any) -> Any:
        return original_dot(builder, widened(a), widened(b), *others)

    def splat(builder: Any, result: Any, x: Any) -> Any:
        typed = interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x
        return original_splat(builder, result, typed)

    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = convert, dot
    interpreter.InterpreterBuilder.create_splat = splat
