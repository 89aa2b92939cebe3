"""The sizes of the Hopper kernels, as a pure function of the problem."""

from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from foveal.backends.common.mla import demand_of
from foveal.formats import Traits
from foveal.ops.mla import LatentCache, MlaDecode, SparseMla
from foveal.runtime.arguments import is_vectorizable

TILE_KEYS = 64
WIDE_ROWS = 64

_SHARED_BYTES = 225 * 1024  # a block's, less barriers and alignment
# This much in flight a block saturates memory. With more, one block's first tile queues behind
# others' fourth.
_BYTES_IN_FLIGHT = 72 * 1024
_GAPS = {16: 1, 32: 2, WIDE_ROWS: 3}  # the tiles that a segment's query and result cost, by rows


class Sizes(NamedTuple):
    """Plain values on the host, and constexprs in a kernel."""

    stages: Any  # tiles of keys in shared memory
    in_flight: Any  # of them
    pieces: Any  # of a tile, which are filled and freed apart
    query: Any  # its route, as in query.py
    in_fp8: Any  # the scores are taken on the FP8 tensor cores
    reuses_rope: Any  # a tile's weights take the place of its RoPE part
    score_registers: Any  # a thread's
    gather_registers: Any
    has_room: Any  # the registers leave room for a block of the merge


class TileConfig(NamedTuple):
    rows: int
    sizes: Sizes
    mean_registers: int  # of a thread at the launch; `fetch` gets what the others leave
    request_overhead: int  # as in Partition


def _registers(rows: int, format: Traits, is_direct: bool, is_sparse: bool) -> tuple[int, int, int]:
    """Those of `fetch`, `score` and `gather`: the least with which the loops do not spill."""
    if rows == 16:
        return 56, 104, 144
    if format.scales_in_row:
        return (40, 120, 176) if is_sparse and rows == 32 else (32, 128, 176)
    if rows == 32:
        return (64, 96, 176) if format.has_fp4_codes else (40, 104, 184)
    return (56, 104, 176) if is_direct or format.has_fp4_codes else (40, 120, 176)


def choose(x: MlaDecode | SparseMla, cache: LatentCache) -> TileConfig:
    """The least block that holds the rows of a mean request, and as many stages as are of use."""
    rows = next((n for n in (16, 32) if demand_of(x, cache).rows <= n), WIDE_ROWS)
    is_sparse = isinstance(x, SparseMla)
    traits = cache.format.traits
    is_wide, width = rows == WIDE_ROWS, int(cache.rank + cache.rope_dim)
    # 128 heads on an H200: 800 TFLOP/s, against 590 with both widened to float16. But a score is
    # then off by about 1e-3 of its terms' size, which is too much for an LSE.
    in_fp8 = is_wide and cache.format.is_fp8 and x.q.dtype == torch.float8_e4m3fn and x.lse is None
    is_direct = in_fp8 or cache.format.is_half
    route = "loaded"
    if all(is_vectorizable(part) for part in (x.q, x.q_rope) if part is not None):
        fits = x.q.dtype == cache.data.dtype if is_direct else x.q.itemsize == 2
        route = "staged" if rows == 16 else "copied" if fits else route

    tile = TILE_KEYS * cache.format.stored_width(width) * cache.data.itemsize
    if traits.scales_apart:
        tile += TILE_KEYS * (2 * width // traits.scale_group + 4)
    if is_sparse:  # two tiles' entries of the table
        tile += 8 * TILE_KEYS
    query = rows * width * ((1 if in_fp8 else 2) + (2 * x.q.itemsize if route == "staged" else 0))
    scores, weights = 4 * rows * TILE_KEYS, 2 * rows * TILE_KEYS
    # This leaves room for a third stage of records, without which they take 1.4 times as long.
    reuses_rope = is_wide and cache.rope_dim > 0 and (cache.format.is_half or traits.rope_in_bf16)
    if is_wide:
        others = (0 if reuses_rope else 2 * weights) + (0 if is_direct else scores)
        room = (_SHARED_BYTES - query - others) // tile
    else:
        turning = 32 * cache.rank * cache.format.is_half  # of the result
        room = (_SHARED_BYTES - query - weights - turning) // (tile + scores)
    in_flight, stages = 2, 4
    if 3 * tile <= _BYTES_IN_FLIGHT:  # a power of two saves divisions: 4% for MXFP4 on an H200
        in_flight = stages = next_power_of_2(_BYTES_IN_FLIGHT // tile)
    pieces = 2 if is_wide and cache.format.is_half else 1

    fetch, score, gather = _registers(rows, traits, is_direct, is_sparse)
    groups = [fetch, score] + [gather] * (cache.rank // 256)
    mean = -(-sum(groups) // (8 * len(groups))) * 8
    sizes = Sizes(
        min(room, stages), in_flight, pieces, route, in_fp8, reuses_rope, score, gather, rows == 16
    )
    return TileConfig(rows, sizes, mean, _GAPS[rows])
