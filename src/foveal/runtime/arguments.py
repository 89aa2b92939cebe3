"""Kernel arguments, described apart from the values that change from call to call.

A kernel's arguments are a tree of tuples. Its leaves say all that the compiler may assume, so no
value can cause a compilation by being 1 or a multiple of 16:

    Pointer, Float        taken from each call's operands
    TensorMap             likewise its address; the rest follows from the call's sizes
    Int64, int            follow from the call's sizes, and are run-time values to the kernel
    tl.constexpr, None    compile-time values

Any int here may be a symbolic `Size`, and the tensors that these functions take are `Operand`s.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.runtime.operands import ERRORS, SCRATCH
from foveal.runtime.sizes import untraced, where

VECTOR_BYTES = 16  # the widest load or store
MAX_MAP_STRIDE = 2**40 - 1  # bytes, in a tensor map


@dataclass(frozen=True, slots=True)
class Pointer:
    """The address of a call's operand number `slot`."""

    slot: int
    dtype: torch.dtype
    aligned: bool = False  # to VECTOR_BYTES
    offset: int = 0  # bytes from that address, which keep any alignment


ERROR_WORD = Pointer(ERRORS, torch.int64)


@dataclass(frozen=True, slots=True)
class Float:
    """A call's operand number `slot`, as a float32."""

    slot: int


@dataclass(frozen=True, slots=True)
class Int64:
    """A stride or size that may pass 32 bits, known to be a multiple of `multiple`."""

    value: int
    multiple: int = 1


@dataclass(frozen=True, slots=True)
class TensorMap:
    """Part of an operand as TMA reads it: a box at a time, zeros out of bounds.

    The last axis is contiguous, and its address and strides are multiples of VECTOR_BYTES.
    """

    slot: int
    dtype: torch.dtype
    box: tuple[int, ...]
    offset: int = 0  # bytes from the operand's address
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()  # bytes, of all axes but the last
    span: int = 0  # bytes from the first row to the last

    @property
    def swizzle(self) -> int:
        """Bytes. Triton copies a wider box in several parts."""
        return min(self.box[-1] * self.dtype.itemsize, 128)


def tensor_map(
    slot: int, dtype: torch.dtype, box: tuple[int, ...], shape: Sequence[int], steps: Sequence[int]
) -> TensorMap:
    """`steps` are the strides in elements of all axes but the last, or of all."""
    sizes = list(zip(shape[:-1], steps, strict=False))
    strides = tuple(where(size > 1, step * dtype.itemsize, 0) for size, step in sizes)
    span = sum((size - 1) * step * dtype.itemsize for size, step in sizes)
    return TensorMap(slot, dtype, box, 0, tuple(shape), strides, span)


class View(NamedTuple):
    """A tensor and its strides. A last axis that must be contiguous has no stride here."""

    ptr: Any
    stride: tuple[Any, ...]


class Divisor(NamedTuple):
    """A number by which kernels divide with one multiplication. See `divide` in paged_kv.py."""

    value: Any
    factor: Any = None  # None if the value is a constexpr
    shift: Any = None


def divisor(value: int) -> Divisor:
    """A run-time value, for dividends below 2**31."""
    factor, shift = _reciprocal(value)
    return Divisor(value, Int64(factor), shift)


@untraced
@functools.lru_cache(maxsize=4096)
def _reciprocal(value: int) -> tuple[int, int]:
    shift = 31 + (value - 1).bit_length()
    return -(-(1 << shift) // value), shift


def is_aligned(x: torch.Tensor, multiple: int) -> bool:
    """Whether every row along the last axis starts at a multiple of so many bytes."""
    axes = zip(x.shape[:-1], x.stride(), strict=False)
    has_whole_steps = all(step * x.itemsize % multiple == 0 or size <= 1 for size, step in axes)
    return has_whole_steps and not x.data_ptr() % multiple


def is_vectorizable(x: torch.Tensor) -> bool:
    return is_aligned(x, VECTOR_BYTES)


def has_vector_rows(x: torch.Tensor) -> bool:
    """Whether the rows along the last axis are aligned at both ends."""
    return is_vectorizable(x) and x.shape[-1] * x.itemsize % VECTOR_BYTES == 0


def fits_tensor_map(x: torch.Tensor) -> bool:
    """Whether TMA can read a tensor, whose rows must also not be too far apart."""
    is_near = all(step * x.itemsize <= MAX_MAP_STRIDE for step in live_strides(x))
    return is_near and has_vector_rows(x)


def live_strides(x: torch.Tensor) -> tuple[int, ...]:
    """The strides, with 0 for axes of one element, whose stride PyTorch leaves arbitrary."""
    return tuple(where(size > 1, step, 0) for size, step in zip(x.shape, x.stride(), strict=True))


def pointer_dtype(x: torch.Tensor) -> torch.dtype:
    """FP8 travels as bytes, because some targets reject a pointer to it."""
    return torch.uint8 if x.itemsize == 1 else x.dtype


def pointer(x: Any, aligned: bool = False) -> Any:
    """The address of the tensor of which x is a view. Like the views below, it is None for None."""
    return None if x is None else Pointer(x.slot, pointer_dtype(x), aligned)


def scratch_pointer(dtype: torch.dtype) -> Pointer:
    """The start of the call's scratch, which is always aligned."""
    return Pointer(SCRATCH, dtype, aligned=True)


def strided(x: Any) -> Any:
    """A View with any strides and any alignment."""
    return None if x is None else View(pointer(x), tuple(map(Int64, x.stride())))


def indices(x: Any) -> Any:
    """Like `strided`, but a last stride of 1 selects a binary, whose prologue is shorter."""
    view = strided(x)
    if x is not None and x.stride()[-1] == 1:
        view = view._replace(stride=(*view.stride[:-1], tl.constexpr(1)))
    return view


def broadcast(x: Any, axes: int) -> Any:
    """A View with so many axes, of which those that the tensor lacks come first."""
    if x is None:
        return None
    return View(pointer(x), tuple(map(Int64, ((0,) * axes + live_strides(x))[-axes:])))


def rows(x: Any) -> Any:
    """A View whose last axis is contiguous. Accesses are vectorised if the rows are aligned."""
    if x is None:
        return None
    aligned = is_vectorizable(x)
    multiple = VECTOR_BYTES // x.itemsize if aligned else 1
    return View(pointer(x, aligned), tuple(Int64(step, multiple) for step in live_strides(x)[:-1]))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    children = [map_leaves(function, child) for child in tree]
    return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each leaf with its path, in the order in which `map_leaves` visits them."""
    if isinstance(tree, tuple):
        for index, child in enumerate(tree):
            yield from leaves(child, (*path, index))
    else:
        yield path, tree
