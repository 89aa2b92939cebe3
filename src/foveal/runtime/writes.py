"""The tensors that an op writes, and the operands whose memory they must not share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from foveal.runtime.arguments import live_strides

_MOST_CLEARED = 4096  # distances that a pair remembers
_MOST_WORK = 10**6  # for numpy.shares_memory, whose problem is NP-complete: under a second


class Pair(NamedTuple):
    """The slots of a written tensor and of another."""

    written: int
    other: int


class Apart(NamedTuple):
    """What must not overlap in calls of one signature.

    Views may lie in each other's gaps. Deciding that takes up to 30 us, so the answers are kept.
    """

    pairs: tuple[Pair, ...] = ()
    extents: tuple[int, ...] = ()  # of each slot: the bytes from its start to its end
    cleared: tuple[set[int], ...] = ()  # of each pair: distances at which the two may be


def _extent(x: torch.Tensor | None) -> int:
    if x is None or not x.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize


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
        in_place: Collection[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Of tensors with these names. `in_place` names those that "out" may be."""
        self._slots = written
        self._names = [(labels or {}).get(x, x.replace("_scale", ".scale")) for x in names]
        self._in_place = {(names.index("out"), names.index(name)) for name in in_place}

    def picker(self, tensors: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """A function from tensors like these to a sequence of those that are written."""
        first, *others = (at for at in self._slots if tensors[at] is not None)
        return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))

    def apart(self, tensors: Sequence[Any]) -> Apart:
        filled = [at for at, x in enumerate(tensors) if x is not None and x.numel()]
        written = [at for at in filled if at in self._slots]
        pairs = tuple(
            Pair(at, other)
            for at in written
            for other in filled
            if other not in written or other < at
        )
        cleared = tuple({0} if self._may_coincide(tensors, pair) else set() for pair in pairs)
        return Apart(pairs, tuple(map(_extent, tensors)), cleared)

    def _may_coincide(self, tensors: Sequence[Any], pair: Pair) -> bool:
        x, y = tensors[pair.written], tensors[pair.other]
        return pair in self._in_place and x.dtype == y.dtype and live_strides(x) == live_strides(y)

    def check(self, apart: Apart, tensors: Sequence[Any]) -> None:
        for (at, other), cleared in zip(apart.pairs, apart.cleared, strict=True):
            offset = tensors[at].data_ptr() - tensors[other].data_ptr()
            if offset in cleared or not -apart.extents[at] < offset < apart.extents[other]:
                continue
            if _overlap(tensors[at], tensors[other]):
                name = self._names[at]
                raise ValueError(
                    f"{name} starts {self._place(at, other, offset)}, and writing it would destroy"
                    f" values that are still needed; give {name} memory of its own"
                )
            if len(cleared) < _MOST_CLEARED:
                cleared.add(offset)

    def _place(self, at: int, other: int, offset: int) -> str:
        if offset:
            side = "after" if offset > 0 else "before"
            return f"{abs(offset)} bytes {side} {self._names[other]}, which it overlaps"
        unlike = ", with another dtype or other strides" * ((at, other) in self._in_place)
        return f"at the address of {self._names[other]}{unlike}"


def check_apart(written: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    """For tensors that PyTorch's own ops write on Foveal's behalf, if they are real."""
    if not torch.compiler.is_compiling() and any(x is not None for x in written.values()):
        named = {**written, **others}
        tensors = [x if type(x) is torch.Tensor and not x.is_meta else None for x in named.values()]
        writes = Writes(list(named), range(len(written)))
        writes.check(writes.apart(tensors), tensors)
