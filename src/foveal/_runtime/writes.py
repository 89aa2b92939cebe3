"""The tensors that an op writes, and the operands whose memory they must not share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from foveal._runtime.arguments import live_strides

Pairs = tuple[tuple[int, int], ...]  # a written tensor's slot, and another's


class Writes:
    """Only equal addresses are found: comparing ranges would cost more than the rest of a call."""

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

    def apart(self, tensors: Sequence[Any]) -> Pairs:
        """Those that must start at different addresses. It depends only on the signature."""
        filled = [at for at, x in enumerate(tensors) if x is not None and x.numel()]
        written = [at for at in filled if at in self._slots]
        return tuple(
            (at, other)
            for at in written
            for other in filled
            if (other not in written or other < at) and not self._may_share(tensors, at, other)
        )

    def _may_share(self, tensors: Sequence[Any], at: int, other: int) -> bool:
        x, y = tensors[at], tensors[other]
        is_allowed = (at, other) in self._in_place
        return is_allowed and x.dtype == y.dtype and live_strides(x) == live_strides(y)

    def check(self, pairs: Pairs, addresses: Sequence[int]) -> None:
        for at, other in pairs:
            if addresses[at] == addresses[other]:
                name, its_name = self._names[at], self._names[other]
                unlike = ", with another dtype or other strides" * ((at, other) in self._in_place)
                raise ValueError(
                    f"{name} starts at the address of {its_name}{unlike}, and writing it would"
                    f" destroy values that are still needed; give {name} memory of its own"
                )
