"""The tiles of every back end, as a pure function of the problem and the target."""

from typing import NamedTuple

from foveal._runtime.target import Target
from foveal.paged.operands import Operands
from foveal.split.partition import MAX_PROGRAMS
from foveal.split.schedule import Demand, Schedule

TALL_ROWS = 128
_TALL_COSTS = 3, 2  # of a tile, and of one that leaves a warp group idle


class Rung(NamedTuple):
    rows: int
    keys: int
    stages: int
    per_processor: int = 1  # programs
    warps: int = 4
    most_lanes: int = 8


def _rows(demand: Demand, width: int) -> int:
    """The least block that holds the largest request, unless decodes far outweigh that.

    No batch may have a say in a batch-invariant choice, so that takes the block that suits all.
    """
    largest = demand.group * max(demand.most_tokens, demand.mean_tokens)
    if demand.invariant:
        return TALL_ROWS
    if largest <= 16:
        return 16
    if largest <= 32 and width <= 128:
        return 32
    # A block of 16 reads its keys again for each 16 rows: here at most an eighth more in all.
    spare = demand.group * (demand.tokens - demand.requests)
    return 16 if demand.group <= 16 and 0 < 8 * spare <= 16 * demand.requests else TALL_ROWS


def _hopper(rows: int, width: int, itemsize: int) -> Rung:
    if rows == TALL_ROWS:
        stages = 3 if width <= 128 and itemsize == 2 else 2
        keys = 128 if width <= 128 else 64 if itemsize == 2 else 32
        return Rung(rows, keys, stages, most_lanes=4)
    keys = max(16384 // (width * itemsize), 64)
    if rows == 32:
        keys = min(keys, 128)
    return Rung(rows, keys, 3, 1 if width * itemsize > 256 else 2)


def _portable(rows: int, width: int, itemsize: int, target: Target) -> Rung:
    if target.platform != "cuda":
        return Rung(min(rows, 64), 32 if target.is_gpu else 64, 2, most_lanes=4)
    is_roomy = target.shared_bytes >= 227 * 1024
    if rows == TALL_ROWS:
        keys = 64 if width <= (128 if is_roomy else 64) else 32
        rows = rows if width <= 128 else 64
        return Rung(rows, keys, 3 if is_roomy else 2, warps=8, most_lanes=4)
    keys = min(max((16384 if is_roomy else 8192) // (width * itemsize), 16), 128)
    return Rung(rows, keys, 3, 3 if is_roomy else 2)


def choose(x: Operands, backend: str, target: Target) -> tuple[Rung, Schedule]:
    demand, sizes = x.demand, (x.width, x.k.itemsize)
    rows = _rows(demand, x.width)
    rung = _hopper(rows, *sizes) if backend == "hopper" else _portable(rows, *sizes, target)
    programs = min(target.processors * rung.per_processor, MAX_PROGRAMS.value)
    is_weighed = backend == "hopper" and rows == TALL_ROWS and not demand.invariant
    costs = _TALL_COSTS if is_weighed else None
    return rung, Schedule(demand, rung.rows, rung.keys, programs, rung.most_lanes, costs, False)
