"""What the engines' back ends share: the check of a version, shared prefixes and warm-ups."""

import importlib.metadata
import itertools
import time
import warnings
from collections.abc import Callable, Hashable

import torch

from foveal.ops.batch import Batch
from foveal.ops.prefixes import share_prefixes
from foveal.runtime.probe import requests_of
from foveal.runtime.target import target_of
from foveal.runtime.warm_up import default_workers, warm_up

Step = Callable[..., object]

# Looking for prefixes costs every layer a launch. In a step of fewer requests that counts the most,
# and there is the least to save.
LEAST_SHARING_REQUESTS = 4

_warm: dict[Hashable, float] = {}  # the seconds that each warm-up took
_scratch_bytes: dict[Hashable, int] = {}


def is_tested(package: str, series: str) -> bool:
    """Whether the installed engine is of the series that its back end is written for. If not, warn.

    Raising would break the engine for those who do not use Foveal.
    """
    if (version := importlib.metadata.version(package)).startswith(f"{series}."):
        return True
    warnings.warn(
        f"Foveal's attention back end is not available: it is written for {package} {series}, and"
        f" this is {version}; pip install '{package}=={series}.*'",
        stacklevel=1,
    )
    return False


def with_prefixes(batch: Batch, page_size: int, caches_prefixes: bool) -> Batch:
    """The batch for a step's layers. An engine's requests share pages only by its prefix cache."""
    is_worthwhile = caches_prefixes and batch._indices.size >= LEAST_SHARING_REQUESTS
    return share_prefixes(batch, page_size) if is_worthwhile else batch


def meta(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def resized(x: torch.Tensor, rows: int) -> torch.Tensor:
    """A meta tensor that is laid out like `x`, with this many rows."""
    return torch.empty_strided((rows, *x.shape[1:]), x.stride(), dtype=x.dtype, device="meta")


def layouts(*tensors: torch.Tensor | None) -> Hashable:
    """All of the tensors that selects a binary, but for their numbers of rows."""
    return tuple(None if x is None else (x.dtype, x.shape[1:], x.stride()) for x in tensors)


def warm_up_once(
    step: Step, limits: dict[str, int], kind: Hashable, device: torch.device, ranks: int, rank: int
) -> None:
    """Compile all that `step` can need, unless a layer of the same `kind` has done so.

    The host's cores are shared by `ranks` processes, of which rank 0 shows progress.
    """
    if (key := (kind, *limits.values())) not in _warm:
        start = time.perf_counter()
        warm_up(step, limits, device=device, workers=default_workers(ranks), progress=rank == 0)
        _warm[key] = time.perf_counter() - start


def warm_up_seconds() -> float:
    """The time that this process has spent on warm-ups."""
    return sum(_warm.values())


def claim_scratch(step: Step, limits: dict[str, int], kind: Hashable, device: torch.device) -> None:
    """Hold the most scratch of `step`'s calls for a moment, so that a memory profile counts it."""
    if (key := (kind, *limits.values())) not in _scratch_bytes:
        corners = itertools.product(*({1, limit} for limit in limits.values()))
        sizes = [dict(zip(limits, corner, strict=True)) for corner in corners]
        requests = requests_of(lambda: [step(**x) for x in sizes])[1]
        _scratch_bytes[key] = max(x.scratch_bytes(target_of(device)) for x in requests)
    torch.empty(_scratch_bytes[key], dtype=torch.uint8, device=device)
