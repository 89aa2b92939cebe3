"""`foveal.warm_up`: find every binary that a step can need, and build them all at once."""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch
import triton

from foveal.runtime import checks
from foveal.runtime.backends import GluonError
from foveal.runtime.launch import Variant
from foveal.runtime.probe import Probe
from foveal.runtime.target import Target, target_of
from foveal.runtime.workers import fill_disk_cache

_USUAL_WORKERS, _MOST_WORKERS = 16, 256  # each imports PyTorch
_MOST_LIMITS, _LARGEST_LIMIT = 6, 2**31 - 1
_loaded: set[Variant] = set()


def warm_up(
    step: Callable[..., object],
    limits: Mapping[str, int],
    *,
    device: torch.device | str | int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> int:
    """Compile every kernel that `step` can need, at any sizes within the limits.

    `step` runs many times on meta tensors, so it computes, allocates and overwrites nothing. Real
    tensors that it uses, such as caches and weights, count with their dtypes, strides and
    alignment. It cannot read a tensor's values.

    Args:
        step: Makes the calls of a serving step, native or through drop-ins. It takes a keyword for
            each limit, and may return at once for sizes that do not go together.
        limits: Up to six sizes under names of your choice, such as `{"requests": 256}`. Each goes
            from 1 to its limit, which is at most 2**31 - 1.
        device: Where the calls will run. Defaults to the current GPU, or the CPU without one.
        workers: How many processes compile. Defaults to the processors, up to 16. With 1, this
            process does.
        progress: Whether to show it on stderr.

    Returns:
        The number of binaries that the step can need. The CPU needs none.
    """
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; pass a function that makes the calls")
    if workers is None:
        workers = min(len(os.sched_getaffinity(0)), _USUAL_WORKERS)
    checks.check_count("workers", workers, 1, _MOST_WORKERS)
    checks.check_flag("progress", progress)
    checks.check_type("limits", limits, Mapping, 'pass the largest sizes, as in {"requests": 256}')
    for name, limit in limits.items():
        if not isinstance(name, str):
            raise TypeError(f"limits has the key {name!r}; pass the names of step's keywords")
        checks.check_count(f"limits[{name!r}]", limit, 1, _LARGEST_LIMIT)
    if len(limits) > _MOST_LIMITS:
        raise ValueError(
            f"there are {len(limits)} limits, {list(limits)}; pass at most {_MOST_LIMITS}, and"
            " warm up the other ops with a step of their own"
        )
    return _warm_up(step, dict(limits), target_of(_device(device)), workers, progress)


def _device(given: torch.device | str | int | None) -> torch.device:
    has_gpu = torch.cuda.is_available()
    device = torch.device(("cuda" if has_gpu else "cpu") if given is None else given)
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device is {given!r}; pass 'cpu', or one of the {torch.cuda.device_count()} GPUs here"
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _warm_up(
    step: Callable[..., object], limits: dict[str, int], target: Target, workers: int, shown: bool
) -> int:
    from rich import progress  # which `import foveal` should not wait for
    from rich.console import Console

    columns = *progress.Progress.get_default_columns()[:2], progress.MofNCompleteColumn()
    console, broken = Console(stderr=True), set[Variant]()
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=console, disable=not shown
    ) as bars:

        def start(title: str, total: int | None) -> Callable[[], None]:
            task = bars.add_task(title, total=total)
            return lambda: bars.advance(task)

        while True:  # if a binary does not build, its calls raise or take another back end
            probe = Probe(step, list(limits), target, broken, start("Trying sizes", None))
            needed = explore(probe, list(limits.values()))
            if not probe.has_met_op:
                raise ValueError(
                    f"step is {step!r}, which ran no op of Foveal's; pass one that does"
                )
            missing = [variant for variant in needed if variant not in _loaded]
            if min(workers, len(missing)) > 1:
                fill_disk_cache(missing, workers, start("Compiling", len(missing)))
            if not (failed := _load(missing, start("Loading", len(missing)))):
                return len(needed)
            broken |= failed


def _load(variants: Sequence[Variant], advance: Callable[[], None]) -> set[Variant]:
    """Into this process, which compiles any that are not on disk. Returns those that fail."""
    failed = set()
    for variant in variants:
        try:
            variant.compile()
            _loaded.add(variant)
        except (triton.TritonError, RuntimeError, GluonError):
            failed.add(variant)
        advance()
    return failed


# The sizes at which a step is tried. The search knows nothing of how kernels are chosen.
#
# There are far too many to try them all, but a binary serves whole regions of them. So it follows
# lines along one size at a time: through the corners of the limits, and through each point that has
# shown a new binary. On a line it tries a geometric ladder, and bisects wherever neighbours differ.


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
