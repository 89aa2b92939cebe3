"""`foveal.warm_up`: find and prepare every binary and class of shapes that a step can need."""

import functools
import itertools
import os
import random
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from foveal.runtime import checks
from foveal.runtime.launch import BUILD_ERRORS, Variant
from foveal.runtime.probe import Request, requests_of
from foveal.runtime.signatures import Signature
from foveal.runtime.target import target_of
from foveal.runtime.workers import fill_disk_cache

_USUAL_WORKERS, _MOST_WORKERS = 16, 256  # each imports PyTorch
_MOST_LIMITS, _LARGEST_LIMIT = 6, 2**31 - 1
_RANDOM_POINTS = 256
_loaded: set[Variant] = set()

Point = tuple[int, ...]


def default_workers(ranks: int = 1) -> int:
    """One for each of a process's share of the cores, if `ranks` processes warm up on the host."""
    return max(1, min(len(os.sched_getaffinity(0)) // ranks, _USUAL_WORKERS))


def warm_up(
    step: Callable[..., object],
    limits: Mapping[str, int],
    *,
    device: torch.device | str | int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> int:
    """Compile and prepare every launch that `step` can need at sizes within the limits.

    `step` runs many times on meta tensors, so it computes, allocates and overwrites nothing. Real
    tensors that it uses, such as caches and weights, count with their dtypes, strides and
    alignment. It cannot read a tensor's values.

    Args:
        step: Makes the calls of a serving step, native or through drop-ins. It takes a keyword for
            each limit, and may return at once for sizes that do not go together.
        limits: Up to six sizes under names of your choice, such as `{"requests": 256}`. Each goes
            from 1 to its limit, which is at most 2**31 - 1.
        device: Where the calls will run. Defaults to the current GPU, or the CPU without one.
        workers: How many processes compile. Defaults to the CPU cores, up to 16. With 1, this
            process does.
        progress: Whether to show it on stderr.

    Returns:
        The number of binaries that the step can need. The CPU needs none.
    """
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; pass a function that makes the calls")
    if workers is None:
        workers = default_workers()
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
    return _warm_up(step, dict(limits), _device(device), workers, progress)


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
    step: Callable[..., object],
    limits: dict[str, int],
    device: torch.device,
    workers: int,
    shown: bool,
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
            probe = _Probe(step, list(limits), device, broken, start("Trying sizes", None))
            needed = probe.search(list(limits.values()))
            missing = [variant for variant in needed if variant not in _loaded]
            if min(workers, len(missing)) > 1:
                fill_disk_cache(missing, workers, start("Compiling", len(missing)))
            if not (failed := _load(missing, start("Loading", len(missing)))):
                break
            broken |= failed
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for (op, call, backend), signature, _ in probe.classes:
            op.prepare(call, backend, device, signature)
    return len(needed)


def _load(variants: Sequence[Variant], advance: Callable[[], None]) -> set[Variant]:
    """Into this process, which compiles any that are not on disk. Returns those that fail."""
    failed = set()
    for variant in variants:
        try:
            variant.compile()
            _loaded.add(variant)
        except BUILD_ERRORS:
            failed.add(variant)
        advance()
    return failed


class _ShapeClass(NamedTuple):
    request: Request  # the first that fell into it
    signature: Signature
    variants: frozenset[Variant]


class _Probe:
    """Runs a step on meta tensors, and traces each op's host code once for each class of shapes."""

    def __init__(
        self,
        step: Callable[..., object],
        names: Sequence[str],
        device: torch.device,
        broken: set[Variant],
        advance: Callable[[], None],
    ) -> None:
        self._step, self._names, self._device = step, names, device
        self._broken, self._advance = broken, advance
        self._signatures: dict[tuple[Any, ...], Signature] = {}
        self.classes: list[_ShapeClass] = []

    def search(self, limits: Sequence[int]) -> set[Variant]:
        """A size that turns out to vary voids its signature's classes, so the search repeats."""

        def varying() -> list[int]:
            return [len(signature.varying) for signature in self._signatures.values()]

        for corner in itertools.product(*({1, limit} for limit in limits)):
            self(corner)
        before = None
        while before != (before := varying()):
            found = explore(self, limits)
        if not self._signatures:
            raise ValueError(
                f"step is {self._step!r}, which ran no op of Foveal's; pass one that does"
            )
        return found

    def __call__(self, sizes: Point) -> tuple[frozenset[Variant], frozenset[int]]:
        keywords = dict(zip(self._names, sizes, strict=True))
        try:
            requests = requests_of(lambda: self._step(**keywords))[1]
            classes = [self._class_of(request) for request in requests]
        except Exception as error:
            error.add_note(f"foveal.warm_up ran the step on meta tensors, with {keywords}")
            raise
        self._advance()
        return frozenset().union(*(x.variants for x in classes)), frozenset(map(id, classes))

    def _class_of(self, request: Request) -> _ShapeClass:
        (op, call, backend), target = request, target_of(self._device)
        values = op.schema.flatten(call)
        if (key := (op, op.key_of(call, backend))) not in self._signatures:
            self._signatures[key] = op.new_signature(call, self._device)
            self._signatures[key].most_classes = sys.maxsize
        signature = self._signatures[key]

        def prepare(described: Any) -> tuple[_ShapeClass, list[int]]:
            # A broken binary raises the error that it has kept.
            choice = request._replace(call=described).choice(target, self._broken.__contains__)
            self.classes.append(_ShapeClass(request, signature, frozenset(choice.variants)))
            return self.classes[-1], []

        if (found := signature.find(values)) is None:
            op.check(call)
            found = signature.add(values, prepare)
        return found[0]


def _grid(limit: int) -> list[int]:
    """Every octave has a round size and an odd one, since alignment can select a binary too."""
    powers = [1 << bits for bits in range(limit.bit_length())]
    sizes = {size for power in powers for size in (power, power + 1)}
    sizes |= {limit, limit - 1, *(limit - limit % power for power in powers[:5])}
    return sorted(size for size in sizes if 1 <= size <= limit)


def explore[T: Hashable](
    needs: Callable[[Point], tuple[frozenset[T], frozenset[Any]]], limits: Sequence[int]
) -> set[T]:
    """All the binaries that `needs` returns beside its classes, for sizes from 1 up to the limits.

    There are far too many sizes to try them all, but a binary serves whole regions of them. So the
    search follows lines along one size at a time: through the corners of the limits, and through
    each point that has shown a new binary or class. On a line it tries a geometric grid, and
    bisects wherever neighbours differ in their binaries. Random points find the classes that lie
    between the lines. The search knows nothing of how kernels are chosen.
    """
    found: set[T] = set()
    classes: set[Any] = set()
    starts, draw = list(itertools.product(*({1, limit} for limit in limits))), random.Random(0)

    @functools.cache
    def at(point: Point) -> frozenset[T]:
        needed, met = needs(point)
        if not (needed <= found and met <= classes):
            found.update(needed)
            classes.update(met)
            starts.append(point)
        return needed

    @functools.cache
    def follow(before: Point, after: Point) -> None:
        gaps = list(itertools.pairwise(_grid(limits[len(before)])))
        while gaps:
            low, high = gaps.pop()
            if at((*before, low, *after)) != at((*before, high, *after)) and high - low > 1:
                middle = (low + high) // 2
                gaps += (low, middle), (middle, high)

    for _ in range(_RANDOM_POINTS):
        at(tuple(round(limit ** draw.random()) for limit in limits))
    while starts:
        point = starts.pop()
        at(point)
        for axis in range(len(limits)):
            follow(point[:axis], point[axis + 1 :])
    return found
