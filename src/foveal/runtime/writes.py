"""The tensors that an op writes, and the operands whose memory they must not share."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from foveal.runtime.arguments import live_strides
from foveal.runtime.sizes import where

_MOST_WORK = 10**6  # for numpy.shares_memory, whose problem is NP-complete: under a second

Pair = tuple[int, int]  # the positions of a written tensor and of another


def extent_of(x: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return where(x.numel(), (last + 1) * x.itemsize, 0)


def _as_array(x: torch.Tensor) -> numpy.ndarray:
    """An array at a tensor's addresses, which may be a device's. It must never be read."""
    layout = {
        "data": (x.data_ptr(), True),
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
        "typestr": f"<u{x.itemsize}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=layout))


def _overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Strides that are too intricate to decide count as an overlap."""
    try:
        return numpy.shares_memory(_as_array(x), _as_array(y), _MOST_WORK)
    except RuntimeError:
        return True


class Writes:
    def __init__(
        self,
        names: Sequence[str],
        written: Sequence[int],
        in_place: Mapping[str, int] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Of tensors with these names. `in_place` is as for Op."""
        self._written = written
        self._names = [(labels or {}).get(x, x.replace("_scale", ".scale")) for x in names]
        self.in_place = {
            (names.index("out"), names.index(name)): most for name, most in (in_place or {}).items()
        }

    def pairs(self, present: Sequence[int]) -> list[Pair]:
        """Those that must not overlap, among the tensors at these positions."""
        written = [at for at in present if at in self._written]
        return [(x, y) for x in written for y in present if y not in written or y < x]

    def collide(self, pair: Pair, x: torch.Tensor, y: torch.Tensor) -> bool:
        offset = x.data_ptr() - y.data_ptr()
        if not (x.numel() and y.numel() and -extent_of(x) < offset < extent_of(y)):
            return False
        is_same = not offset and x.dtype == y.dtype and live_strides(x) == live_strides(y)
        return not (is_same and self._may_be(pair, y)) and _overlap(x, y)

    def _may_be(self, pair: Pair, y: torch.Tensor) -> bool:
        return pair in self.in_place and y.shape[-1] <= self.in_place[pair]

    def check(self, values: Sequence[Any]) -> None:
        present = [at for at, x in enumerate(values) if isinstance(x, torch.Tensor)]
        for at, other in self.pairs(present):
            if self.collide((at, other), values[at], values[other]):
                name, offset = self._names[at], values[at].data_ptr() - values[other].data_ptr()
                place = self._place(at, other, offset, self._may_be((at, other), values[other]))
                raise ValueError(
                    f"{name} starts {place}, and writing it would destroy"
                    f" values that are still needed; give {name} memory of its own"
                )

    def _place(self, at: int, other: int, offset: int, may_be: bool) -> str:
        if offset:
            side = "after" if offset > 0 else "before"
            return f"{abs(offset)} bytes {side} {self._names[other]}, which it overlaps"
        unlike = ", with another dtype or other strides" * may_be
        return f"at the address of {self._names[other]}{unlike}"


def check_apart(written: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    """For tensors that PyTorch's own ops write on Foveal's behalf, if they are real."""
    if not torch.compiler.is_compiling() and any(x is not None for x in written.values()):
        named = {**written, **others}
        tensors = [x if type(x) is torch.Tensor and not x.is_meta else None for x in named.values()]
        Writes(list(named), range(len(written))).check(tensors)
