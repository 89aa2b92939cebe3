"""Paged attention on Hopper: the choice of kernel and tile config, and the launches.

m16.py serves decodes and m128.py everything else. Both copy K and V with loads.py, and are followed
by the merge kernel.
"""

import math

import triton.language as tl

from foveal.backends.common import paged
from foveal.backends.hopper.paged.loads import LoadConfig
from foveal.backends.hopper.paged.m16 import paged_m16_kernel
from foveal.backends.hopper.paged.m128 import paged_m128_kernel
from foveal.backends.hopper.pingpong import MEAN_REGISTERS
from foveal.backends.hopper.split_kv import merge_launch
from foveal.formats import HEAD_STEP
from foveal.formats.fp8 import FP8_FNUZ
from foveal.ops.paged import PagedAttention
from foveal.runtime.arguments import VECTOR_BYTES, is_aligned, is_vectorizable
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target

_M16_REGISTERS = 57344  # for a CTA: seven eighths of an SM's, so that a merge CTA fits beside it
# Memory delivers less when a CTA reads only a short piece of each token's keys: on an H200, 2.5
# TB/s for 64 bytes, 4.2 for 128 and 4.5 for 512. The m16 kernel packs KV heads up to this length.
_PACKED_BYTES = 512


def _tile_config(x: PagedAttention) -> paged.PagedConfig:
    """Choose the kernel, by its `block_m`, and its other sizes.

    Timings are from an H200, for requests x keys. They have 32 query heads and 8 KV heads of dim
    128, unless a comment says otherwise.
    """
    block_m, width, itemsize = paged.choose_block_m(x), paged.padded_head_dim(x), x.k.itemsize
    if block_m > 16:
        # Even at 32 rows a request, m128 takes 266 us for 64 x 4096, where mma.sync takes 334.
        block_n = 128 if width <= 128 else 32 * itemsize
        if x.softcap is not None or x.alibi_slopes is not None:  # their terms need registers too
            block_n = min(block_n, 64)
        num_stages = 3 if width <= 128 and itemsize == 2 else 2
        # A KV tile takes 2.1 us in the main loop, and 1.0 us on the decode path. With FP8 the main
        # loop takes 2.35 us, and the ratio is an estimate.
        costs = (2, 1) if itemsize == 2 else (3, 2)
        has_decode_path = block_n == 128  # each of the eight consumer warps needs 16 keys
        return paged.PagedConfig(
            paged.PREFILL_BLOCK_M, block_n, num_stages, costs=costs if has_decode_path else None
        )
    row_bytes = width * itemsize
    if row_bytes < 256:
        # With 64 heads of dim 64, 4 x 120000 takes 225 us, and 230 with 4 warps. With FP8, it takes
        # 122 and 143.
        num_warps, num_stages = 8, 3
    else:
        # 1 x 2048 takes 8.4 us, and 9.2 with 8 warps. 64 x 4096 takes 248, and 254 with 3 stages.
        num_warps, num_stages = 4, 4 if row_bytes == 256 else 3
    packed_heads = math.gcd(x.k.shape[2], _PACKED_BYTES // row_bytes)
    block_n = max(4096 // row_bytes, 16) * num_warps // packed_heads
    return paged.PagedConfig(
        block_m, block_n, num_stages, num_warps=num_warps, packed_heads=packed_heads
    )


def _copy_bytes(x: PagedAttention) -> int:
    """Return the widest `cp.async` that all rows of the cache allow, or decline the cache."""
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
    schedule = paged.schedule_of(x, config, target)
    inputs, partition, results = paged.kernel_arguments(x, schedule)
    is_m128 = config.block_m == paged.PREFILL_BLOCK_M
    loads = LoadConfig(
        num_stages=tl.constexpr(config.num_stages),
        copy_bytes=tl.constexpr(copy_bytes),
        copies_q=tl.constexpr(is_m128 and x.q.itemsize == 2 and is_vectorizable(x.q)),
        q_in_registers=tl.constexpr(is_m128 and paged.padded_head_dim(x) <= 128),
    )
    arguments = inputs, partition, results, loads
    if is_m128:
        # The CTAs share nothing, but clusters of two are placed so that decodes get more of the
        # memory's bandwidth. On an H200 a mixed batch takes 444 us, and 457 to 500 without them.
        paired = schedule.ctas % 2 == 0
        options = {"num_warps": 4, "launch_pdl": True, "maxnreg": MEAN_REGISTERS}
        attend = Launch(paged_m128_kernel, schedule.ctas, arguments, options, paired)
    else:
        registers = min(_M16_REGISTERS // (32 * config.num_warps), 255)
        options = {"num_warps": config.num_warps, "launch_pdl": True, "maxnreg": registers}
        attend = Launch(paged_m16_kernel, schedule.ctas, arguments, options)
    merge = merge_launch(partition, results, target, has_room=not is_m128)
    acc_scratch = schedule.ctas if is_m128 else 0
    return paged.program_of(schedule, attend, merge, f"{config.num_stages} stages", acc_scratch)
