"""What checks and launch code get in place of a tensor: its layout, and its slot in the call."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from foveal.runtime.sizes import maximum, minimum, where

# A launch's operands are its call's tensors and floats, its op's error word, and its scratch.
ERRORS, SCRATCH = -2, -1


class Shape(tuple[Any, ...]):
    """A `torch.Size` whose sizes may be symbolic."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found

    def numel(self) -> int:
        return math.prod(self)


class Operand:
    """It has the part of a tensor's interface that needs no memory, and passes for a tensor.

    Its views keep its slot, so a kernel's argument that is made from one gets the tensor's address.
    """

    layout = torch.strided

    def __init__(
        self,
        slot: int,
        dtype: torch.dtype,
        device: torch.device,
        shape: Sequence[int],
        strides: Sequence[int],
        address: int = 0,  # only its low bits are known
    ) -> None:
        self.slot, self.dtype, self.device, self.itemsize = slot, dtype, device, dtype.itemsize
        self.shape, self.ndim = Shape(shape), len(shape)
        self._strides, self._address = tuple(strides), address

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Tensor

    def __len__(self) -> int:
        return int(self.shape[0])

    def numel(self) -> int:
        return self.shape.numel()

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def data_ptr(self) -> int:
        return self._address

    def is_contiguous(self) -> bool:
        fits: Any = True
        for size, step, dense in zip(self.shape, self._strides, _dense(self.shape), strict=True):
            fits = fits if _is_same(step, dense) else fits & ((size <= 1) | (step == dense))
        return bool(fits) or not self.numel()

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "Operand":
        """A contiguous tensor in scratch."""
        return Operand(SCRATCH, dtype or self.dtype, self.device, shape, _dense(shape))

    def _with_axes(self, axes: Sequence[tuple[int, int]], skipped: int = 0) -> "Operand":
        shape, strides = [size for size, _ in axes], [step for _, step in axes]
        address = self._address + skipped * self.itemsize
        return Operand(self.slot, self.dtype, self.device, shape, strides, address)

    @property
    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self._strides, strict=True))

    def unsqueeze(self, axis: int) -> "Operand":
        axes = self._axes
        axes.insert(axis % (self.ndim + 1), (1, 0))
        return self._with_axes(axes)

    def transpose(self, a: int, b: int) -> "Operand":
        axes = self._axes
        axes[a], axes[b] = axes[b], axes[a]
        return self._with_axes(axes)

    def flatten(self, first: int = 0, last: int = -1) -> "Operand":
        """As a view. Axes that only a copy could join are refused."""
        axes, first = self._axes or [(1, 1)], first % max(self.ndim, 1)
        for _ in range(last % len(axes) - first):
            (outer, outer_step), (inner, step) = axes[first : first + 2]
            if not _is_same(outer_step, inner * step):
                is_even = (outer <= 1) | (inner <= 1) | (outer_step == inner * step)
                if not is_even and self.numel():
                    raise ValueError(f"the strides {self._strides} have gaps; pass a dense tensor")
                step = where(inner > 1, step, outer_step)
            axes[first : first + 2] = [(outer * inner, step)]
        return self._with_axes(axes)

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "Operand":
        axes, axis = self._axes, axis % self.ndim
        steps = (axes[axis][1] * step for step in _dense(sizes))
        axes[axis : axis + 1] = zip(sizes, steps, strict=True)
        return self._with_axes(axes)

    def view(self, dtype: torch.dtype) -> "Operand":
        """The same bytes as another type. For another shape, use `flatten` and `unflatten`."""
        shape, strides = list(self.shape), list(self._strides)
        if dtype.itemsize != self.itemsize:
            shape[-1] = shape[-1] * self.itemsize // dtype.itemsize
            strides = [*(step * self.itemsize // dtype.itemsize for step in strides[:-1]), 1]
        return Operand(self.slot, dtype, self.device, shape, strides, self._address)

    def __getitem__(self, index: Any) -> "Operand":
        """Basic indexing, without steps or negative bounds."""
        items, axes, skipped = index if isinstance(index, tuple) else (index,), self._axes, 0
        found: list[tuple[int, int]] = []
        for item in items:
            if item is None:
                found.append((1, 0))
            elif item is ...:
                count = self.ndim - sum(x is not None and x is not ... for x in items)
                found, axes = found + axes[:count], axes[count:]
            elif isinstance(item, slice):
                (size, step), start = axes.pop(0), item.start or 0
                stop = size if item.stop is None else minimum(item.stop, size)
                found.append((maximum(stop - start, 0) if start else stop, step))
                skipped += start and start * step
            else:
                skipped += item * axes.pop(0)[1]
        return self._with_axes(found + axes, skipped)


def _is_same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal whatever the call, which needs no guard."""
    return bool(getattr(a, "name", a) == getattr(b, "name", b))


def _dense(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
