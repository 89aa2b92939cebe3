"""What a back end asks to have launched, and its compilation for a target."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from foveal.runtime.arguments import (
    VECTOR_BYTES,
    Float,
    Int64,
    Pointer,
    TensorMap,
    leaves,
    map_leaves,
)
from foveal.runtime.backends import GluonError, gluon_guard
from foveal.runtime.plans import Group, Segment
from foveal.runtime.private import gluon_source_type, settle_key
from foveal.runtime.ptx_edits import CACHE_KEY, editing_ptx
from foveal.runtime.sizes import Size, specialized
from foveal.runtime.target import Target

_TYPE_NAMES = {
    torch.uint8: "u8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
BUILD_ERRORS = triton.TritonError, RuntimeError, GluonError  # of a variant that does not compile
_compiling = threading.Lock()


class _NotOnDisk(Exception):
    pass


def _refuse_to_build(*_: object, **__: object) -> None:
    raise _NotOnDisk


class Variant(NamedTuple):
    """All that selects a binary."""

    kernel: Any
    arguments: tuple[Any, ...]  # without their run-time values
    options: tuple[tuple[str, Any], ...]
    target: Target

    def compile(self) -> CompiledKernel:
        """The binary, which is built once. This needs no GPU."""
        with _compiler_guard(self.kernel):
            settle_key(self.kernel)
        with _compiling:
            outcome = _outcome(*self)
        if isinstance(outcome, Exception):
            raise outcome.with_traceback(None)
        return outcome

    def is_on_disk(self) -> bool:
        """Whether Triton's disk cache has the binary, so that `compile` would only load it."""
        try:
            with _compiler_guard(self.kernel):
                settle_key(self.kernel)
            with _compiling:
                _compile(*self, only_loads=True)
        except (_NotOnDisk, *BUILD_ERRORS):
            return False
        return True


class Launch(NamedTuple):
    """One kernel launch on a one-dimensional grid. `arguments` is a tree as in arguments.py."""

    kernel: Any
    ctas: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # for the compiler, such as num_warps
    paired: bool = False  # neighbouring CTAs are placed together, as a cluster; only for speed
    least_shared: int = 0  # bytes that a CTA takes to keep others off its SM; only for speed

    def specialized(self) -> "Launch":
        """The same launch, with plain values wherever they select the binary or its resources."""
        return self._replace(
            arguments=map_leaves(_specialized, self.arguments),
            options={name: specialized(x) for name, x in self.options.items()},
            paired=specialized(self.paired),
            least_shared=specialized(self.least_shared),
        )

    def moved(self, offsets: Mapping[int, int]) -> "Launch":
        """The same launch, with the operands in these slots taken from so many bytes further on."""

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Pointer | TensorMap) and leaf.slot in offsets:
                return replace(leaf, offset=leaf.offset + offsets[leaf.slot])
            return leaf

        return self._replace(arguments=map_leaves(move, self.arguments))

    def variant(self, target: Target) -> Variant:
        with _compiler_guard(self.kernel):
            settle_key(self.kernel)
        arguments = map_leaves(_without_value, self.arguments)
        return Variant(self.kernel, arguments, tuple(self.options.items()), target)

    def compile(self, target: Target) -> CompiledKernel:
        return self.variant(target).compile()

    def filled(self, operands: Sequence[Any], value_of: Callable[[Any], int] = int) -> Any:
        """The arguments as Triton's own launcher and interpreter take them."""

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Pointer):
                x = operands[leaf.slot]
                if leaf.offset:
                    x = x.as_strided([1], [1], x.storage_offset() + leaf.offset // x.itemsize)
                return x.view(leaf.dtype) if isinstance(x, torch.Tensor) else x
            if isinstance(leaf, Float):
                return float(operands[leaf.slot])
            leaf = leaf.value if isinstance(leaf, Int64) else leaf
            return value_of(leaf) if isinstance(leaf, Size) else leaf

        return map_leaves(fill, self.arguments)


class Program(NamedTuple):
    """What a kernel back end does for one call. The functions are for `foveal.plan`."""

    launches: tuple[Launch, ...]
    scratch_bytes: int = 0
    tiles: Callable[[], str] = str  # the kernel's sizes in words
    segments: Callable[[Any], Iterable[Segment]] = lambda call: ()  # it takes the real tensors
    groups: Callable[[Any], Iterable[Group]] = lambda call: ()  # likewise


def _specialized(leaf: Any) -> Any:
    if isinstance(leaf, tl.constexpr):
        return tl.constexpr(specialized(leaf.value)) if type(leaf.value) is Size else leaf
    if isinstance(leaf, TensorMap):
        return replace(leaf, box=tuple(map(specialized, leaf.box)))
    return replace(leaf, multiple=specialized(leaf.multiple)) if isinstance(leaf, Int64) else leaf


def _is_gluon(kernel: Any) -> bool:
    return isinstance(kernel, triton.JITFunction) and kernel.is_gluon()


def _compiler_guard(kernel: Any) -> AbstractContextManager[None]:
    return gluon_guard() if _is_gluon(kernel) else nullcontext()


def _without_value(leaf: Any) -> Any:
    if isinstance(leaf, Int64):
        return Int64(0, leaf.multiple)
    if isinstance(leaf, Pointer):
        return replace(leaf, offset=0)
    if isinstance(leaf, TensorMap):
        return TensorMap(leaf.slot, leaf.dtype, leaf.box)
    return 0 if isinstance(leaf, int | Size) else leaf


def _type_name(leaf: Any) -> str:
    if isinstance(leaf, Pointer):
        return "*" + _TYPE_NAMES[leaf.dtype]
    if isinstance(leaf, TensorMap):
        layout = f"NVMMASharedLayout({leaf.swizzle}, {8 * leaf.dtype.itemsize}, {len(leaf.box)})"
        return f"tensordesc<{_TYPE_NAMES[leaf.dtype]}{list(leaf.box)},{layout}>"
    if leaf is None or isinstance(leaf, tl.constexpr):
        return "constexpr"
    return {Float: "fp32", Int64: "i64", int: "i32"}[type(leaf)]


@functools.cache
def _outcome(*variant: Any) -> CompiledKernel | Exception:
    """A failure is kept too, or a fallback would try to compile again for every new shape."""
    try:
        return _compile(*variant)
    except BUILD_ERRORS as error:
        return error


def _compile(
    kernel: Any,
    arguments: tuple[Any, ...],
    options: tuple[tuple[str, Any], ...],
    target: Target,
    only_loads: bool = False,
) -> CompiledKernel:
    signature = dict(zip(kernel.arg_names, map_leaves(_type_name, arguments), strict=True))
    constants, attributes = {}, {}
    for path, leaf in leaves(arguments):
        if _type_name(leaf) == "constexpr":
            constants[path] = None if leaf is None else leaf.value
        elif isinstance(leaf, Pointer) and leaf.aligned:
            attributes[path] = [["tt.divisibility", VECTOR_BYTES]]
        elif isinstance(leaf, Int64) and leaf.multiple > 1:
            attributes[path] = [["tt.divisibility", leaf.multiple]]
    if target.platform == "cuda":
        gpu = GPUTarget("cuda", target.capability, 32)
    else:
        gpu = GPUTarget("hip", target.arch, 64)
    settings = {"enable_fp_fusion": True, **dict(options)}
    with _compiler_guard(kernel):
        source_type = gluon_source_type() if kernel.is_gluon() else ASTSource
        source = source_type(kernel, signature, constants, attributes)
        if only_loads:  # Triton asks for the IR only if its cache misses
            source.make_ir = _refuse_to_build
        if not kernel.is_gluon():
            return triton.compile(source, gpu, settings)
        key = source.hash() + CACHE_KEY
        source.hash = lambda: key
        with editing_ptx():
            return triton.compile(source, gpu, settings)
