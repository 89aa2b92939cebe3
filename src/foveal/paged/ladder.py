"""The tiles of every back end, as a pure function of the problem and the target.

Timings are from an H200, for 32 heads of 128 over 8 KV heads unless a line says otherwise.
"""

import math
from typing import NamedTuple

from foveal.backends.common.scheduler import MAX_PROGRAMS
from foveal.backends.common.split_kv import Demand, Schedule
from foveal.paged.operands import Operands
from foveal.runtime.target import Target

TALL_ROWS = 128
# Of a token's keys that one block reads. Head size 64 reaches 4.2 TB/s with 128 and 4.5 with 512.
_STRETCH_BYTES = 512
_TALL_GAP, _NARROW_GAP = 2, 1  # the tiles that a segment's query and result cost


class Rung(NamedTuple):
    rows: int
    keys: int
    stages: int
    per_processor: int = 1  # programs
    warps: int = 4
    most_lanes: int = 4
    bundle: int = 1  # KV heads of a tile, each with so many rows and keys
    costs: tuple[int, int] | None = None  # as in Partition, if decodes have a way of their own


def _rows(demand: Demand, width: int) -> int:
    """The least block that holds the largest request, unless decodes far outweigh that.

    No batch may have a say in a batch-invariant choice, so that takes the block that suits all.
    """
    largest = demand.group * max(demand.most_tokens, demand.mean_tokens)
    if demand.invariant:
        return TALL_ROWS
    if largest <= 16:
        return 16
    # A few short drafts among many decodes read their keys once for each 16 rows.
    spare = demand.group * (demand.tokens - demand.requests)
    is_rare = demand.group <= 16 and largest <= 64 and 0 < spare <= 2 * demand.requests
    return 16 if is_rare else 32 if largest <= 32 and width <= 128 else TALL_ROWS


def _hopper(rows: int, width: int, itemsize: int, kv_heads: int, is_modified: bool) -> Rung:
    row_bytes = width * itemsize
    if rows > 16:
        # 64 x 4096 with 32 rows each: 266 us, against 334 on mma.sync. A full tile takes 2.1 us and
        # a decode's 1.0. Over FP8 a full tile takes 2.35, and the costs are an estimate.
        keys = 128 if width <= 128 else 32 * itemsize
        if is_modified:  # a softcap's or ALiBi's terms need registers too
            keys = min(keys, 64)
        stages = 3 if width <= 128 and itemsize == 2 else 2
        costs = (2, 1) if itemsize == 2 else (3, 2)
        return Rung(TALL_ROWS, keys, stages, costs=costs if keys == 128 else None)
    if row_bytes < 256:
        # 4 x 120000 with 64 heads of 64: 225 us, and 230 with 4 warps. Over FP8: 122 and 143.
        warps, stages = 8, 3
    else:
        # 1 x 2048: 8.4 us, and 9.2 with 8 warps. 64 x 4096: 248 us, and 254 with 3 stages.
        warps, stages = 4, 4 if row_bytes == 256 else 3
    bundle = math.gcd(kv_heads, _STRETCH_BYTES // row_bytes)
    keys = max(4096 // row_bytes, 16) * warps // bundle
    return Rung(rows, keys, stages, warps=warps, bundle=bundle)


def _portable(rows: int, width: int, itemsize: int, target: Target) -> Rung:
    """Only sm_90 has been timed. The others' tiles are chosen to fit."""
    if target.platform != "cuda":
        return Rung(min(rows, 64), 32 if target.is_gpu else 64, 2)
    is_roomy = target.shared_bytes >= 227 * 1024
    if rows == TALL_ROWS:  # 4 prefills of 2048: 467 us
        keys = 64 if width <= (128 if is_roomy else 64) else 32
        return Rung(rows if width <= 128 else 64, keys, 3 if is_roomy else 2, warps=8)
    # 64 x 4096: 250 us, and 275 with three programs a processor. With 32 rows: 338.
    keys = min(max((16384 if is_roomy else 8192) // (width * itemsize), 16), 128)
    return Rung(rows, keys, 3, per_processor=2, most_lanes=8)


def choose(x: Operands, backend: str, target: Target) -> tuple[Rung, Schedule]:
    demand = x.demand
    sizes = _rows(demand, x.width), x.width, x.k.itemsize
    if backend == "hopper":
        is_modified = x.options.has_softcap or x.alibi_slopes is not None
        rung = _hopper(*sizes, demand.kv_heads, is_modified)
    else:
        rung = _portable(*sizes, target)
    costs = None if demand.invariant else rung.costs
    gap = _TALL_GAP if rung.rows == TALL_ROWS else _NARROW_GAP
    return rung, Schedule(
        demand.bundled(rung.bundle),
        rung.rows * rung.bundle,
        rung.keys,
        min(target.processors * rung.per_processor, MAX_PROGRAMS.value),
        rung.most_lanes,
        costs,
        specialized=False,
        gap=gap * (costs[0] if costs else 1),
    )
