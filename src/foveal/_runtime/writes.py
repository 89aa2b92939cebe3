"""The tensors that an op writes, and the operands whose memory they must not share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from foveal._runtime.arguments import live_strides


class Pair(NamedTuple):
    """The slots of a written tensor and of another."""

    written: int
    other: int
    may_coincide: bool  # the op works in place, so they may be the same elements


class Apart(NamedTuple):
    """What must not overlap in calls of one signature."""

    pairs: tuple[Pair, ...]
    stretches: tuple[int, ...]  # each slot's `_stretch`


def _stretch(x: torch.Tensor | None) -> int:
    """The bytes from a tensor's start to the first gap between its elements."""
    if x is None or not x.numel():
        return 0
    elements = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if stride <= elements:
            elements += (size - 1) * stride
    return elements * x.itemsize


class Writes:
    """Only first stretches are compared. Past a gap, disjoint views may lie within each other."""

    def __init__(
        self, schema: torch.FunctionSchema, in_place: Collection[str], labels: Mapping[str, str]
    ) -> None:
        names = [x.name for x in schema.arguments]
        self._slots = [at for at, x in enumerate(schema.arguments) if x.is_write]
        self._names = [labels.get(name, name.replace("_scale", ".scale")) for name in names]
        self._in_place = {(names.index("out"), names.index(name)) for name in in_place}

    def picker(self, tensors: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """A function from tensors like these to a sequence of those that are written."""
        first, *others = (at for at in self._slots if tensors[at] is not None)
        return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))

    def apart(self, tensors: Sequence[Any]) -> Apart:
        filled = [at for at, x in enumerate(tensors) if x is not None and x.numel()]
        written = [at for at in filled if at in self._slots]
        pairs = tuple(
            Pair(at, other, self._may_share(tensors, at, other))
            for at in written
            for other in filled
            if other not in written or other < at
        )
        return Apart(pairs, tuple(map(_stretch, tensors)))

    def _may_share(self, tensors: Sequence[Any], at: int, other: int) -> bool:
        x, y = tensors[at], tensors[other]
        is_allowed = (at, other) in self._in_place
        return is_allowed and x.dtype == y.dtype and live_strides(x) == live_strides(y)

    def check(self, apart: Apart, addresses: Sequence[int]) -> None:
        for at, other, may_coincide in apart.pairs:
            offset = addresses[at] - addresses[other]
            overlaps = -apart.stretches[at] < offset < apart.stretches[other]
            if overlaps and (offset or not may_coincide):
                name = self._names[at]
                raise ValueError(
                    f"{name} starts {self._place(at, other, offset)}, and writing it would destroy"
                    f" values that are still needed; give {name} memory of its own"
                )

    def _place(self, at: int, other: int, offset: int) -> str:
        if offset:
            side = "after" if offset > 0 else "before"
            return f"{abs(offset)} bytes {side} {self._names[other]}, which it overlaps"
        unlike = ", with another dtype or other strides" * ((at, other) in self._in_place)
        return f"at the address of {self._names[other]}{unlike}"
