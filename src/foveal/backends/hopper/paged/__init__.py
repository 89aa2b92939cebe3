"""The Hopper back end of paged attention."""

import math

import triton.language as tl

from foveal.backends.common import paged
from foveal.backends.common.paged import (
    TALL_ROWS,
    TileConfig,
    kernel_arguments,
    padded_head_dim,
    program_of,
    schedule_of,
)
from foveal.backends.hopper.paged import tall
from foveal.backends.hopper.paged.narrow import paged_narrow_kernel
from foveal.backends.hopper.paged.tiles import Sizes
from foveal.backends.hopper.pingpong import MEAN_REGISTERS
from foveal.backends.hopper.split_kv import merge_launch
from foveal.formats import HEAD_STEP
from foveal.formats.fp8 import FP8_FNUZ
from foveal.ops.paged import PagedAttention
from foveal.runtime.arguments import VECTOR_BYTES, is_aligned, is_vectorizable
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target

_NARROW_REGISTERS = 57344  # of a block, which leaves room for one of the merge
# Of a token's keys that one block reads. Head size 64 reaches 4.2 TB/s with 128 and 4.5 with 512.
_STRETCH_BYTES = 512


def _tile_config(x: PagedAttention) -> TileConfig:
    """Timings are from an H200, for 32/8 heads of 128 unless a line says otherwise."""
    rows, width, itemsize, kv_heads = (
        paged.choose_block_m(x),
        padded_head_dim(x),
        x.k.itemsize,
        x.k.shape[2],
    )
    is_modified = x.softcap is not None or x.alibi_slopes is not None
    row_bytes = width * itemsize
    if rows > 16:
        # 64 x 4096 with 32 rows each: 266 us, against 334 on mma.sync. A full tile takes 2.1 us and
        # a decode's 1.0. Over FP8 a full tile takes 2.35, and the costs are an estimate.
        keys = 128 if width <= 128 else 32 * itemsize
        if is_modified:  # a softcap's or ALiBi's terms need registers too
            keys = min(keys, 64)
        stages = 3 if width <= 128 and itemsize == 2 else 2
        costs = (2, 1) if itemsize == 2 else (3, 2)
        return TileConfig(TALL_ROWS, keys, stages, costs=costs if keys == 128 else None)
    if row_bytes < 256:
        # 4 x 120000 with 64 heads of 64: 225 us, and 230 with 4 warps. Over FP8: 122 and 143.
        warps, stages = 8, 3
    else:
        # 1 x 2048: 8.4 us, and 9.2 with 8 warps. 64 x 4096: 248 us, and 254 with 3 stages.
        warps, stages = 4, 4 if row_bytes == 256 else 3
    packed_heads = math.gcd(kv_heads, _STRETCH_BYTES // row_bytes)
    keys = max(4096 // row_bytes, 16) * warps // packed_heads
    return TileConfig(rows, keys, stages, warps=warps, packed_heads=packed_heads)


def _copy_bytes(x: PagedAttention) -> int:
    """The most that one cp.async can take of any row."""
    if x.k.dtype in FP8_FNUZ.dtypes:
        raise UnsupportedError(f"k.data has dtype {x.k.dtype}, which it does not read")
    least = HEAD_STEP * x.k.itemsize
    for name, cache in (("k", x.k), ("v", x.v)):
        if not is_aligned(cache, least):
            raise UnsupportedError(f"{name} has rows that are not aligned to {least} bytes")
    is_whole = x.q.shape[2] * x.k.itemsize % VECTOR_BYTES == 0
    return VECTOR_BYTES if is_whole and is_vectorizable(x.k) and is_vectorizable(x.v) else least


def paged_attention(call: PagedAttention, target: Target) -> Program:
    x = call.as_pages()
    copy_bytes, config = _copy_bytes(x), _tile_config(x)
    schedule = schedule_of(x, config, target)
    inputs, partition, results = kernel_arguments(x, schedule)
    is_tall = config.rows == TALL_ROWS
    can_copy_query = x.q.itemsize == 2 and is_vectorizable(x.q)
    constants = (
        config.stages,
        copy_bytes,
        is_tall and can_copy_query,
        is_tall and padded_head_dim(x) <= 128,
    )
    sizes = Sizes._make(map(tl.constexpr, constants))
    arguments = inputs, partition, results, sizes
    if is_tall:
        # Where blocks land decides how much of the memory's rate the decodes get. An H200 takes a
        # mixed batch in 444 us in pairs, and otherwise in 457 to 500.
        options = {"num_warps": 4, "launch_pdl": True, "maxnreg": MEAN_REGISTERS}
        paired = schedule.ctas % 2 == 0
        attend = Launch(tall.paged_tall_kernel, schedule.ctas, arguments, options, paired)
    else:
        registers = min(_NARROW_REGISTERS // (32 * config.warps), 255)
        options = {"num_warps": config.warps, "launch_pdl": True, "maxnreg": registers}
        attend = Launch(paged_narrow_kernel, schedule.ctas, arguments, options)
    merge = merge_launch(partition, results, target, has_room=not is_tall)
    acc_scratch = schedule.ctas * is_tall
    return program_of(schedule, attend, merge, f"{config.stages} stages", acc_scratch)
