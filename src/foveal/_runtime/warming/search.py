"""The sizes at which a step is tried. The search knows nothing of how kernels are chosen.

There are far too many to try them all, but a binary serves whole regions of them. So it follows
lines along one size at a time: through the corners of the limits, and through each point that has
shown a new binary. On a line it tries a geometric ladder, and bisects wherever neighbours differ.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

Point = tuple[int, ...]
T = TypeVar("T", bound=Hashable)


def _ladder(limit: int) -> list[int]:
    """Every octave has a round size and an odd one, since alignment can select a binary too."""
    powers = [1 << bits for bits in range(limit.bit_length())]
    sizes = {size for power in powers for size in (power, power + 1)}
    sizes |= {limit, limit - 1, *(limit - limit % power for power in powers[:5])}
    return sorted(size for size in sizes if 1 <= size <= limit)


def explore(needs: Callable[[Point], frozenset[T]], limits: Sequence[int]) -> set[T]:
    """All that `needs` returns, for sizes from 1 up to the limits."""
    found: set[T] = set()
    starts = list(itertools.product(*({1, limit} for limit in limits)))

    @functools.cache
    def at(point: Point) -> frozenset[T]:
        needed = needs(point)
        if not needed <= found:
            found.update(needed)
            starts.append(point)
        return needed

    @functools.cache
    def follow(before: Point, after: Point) -> None:
        gaps = list(itertools.pairwise(_ladder(limits[len(before)])))
        while gaps:
            low, high = gaps.pop()
            if at((*before, low, *after)) != at((*before, high, *after)) and high - low > 1:
                middle = (low + high) // 2
                gaps += (low, middle), (middle, high)

    while starts:
        point = starts.pop()
        at(point)
        for axis in range(len(limits)):
            follow(point[:axis], point[axis + 1 :])
    return found
