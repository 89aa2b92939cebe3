"""Paged attention on Hopper: the choice of kernel and tile config, and the launches.

m16.py serves decodes and short drafts, and m128.py everything else. Both are followed by the merge.
"""

import math
from typing import Any

import torch
import triton.language as tl

from foveal.backends.common import paged
from foveal.backends.common.scheduler import DECODE_ROWS, SmallWork
from foveal.backends.common.split_kv import SplitKernel, Workload
from foveal.backends.hopper.halves import in_halves
from foveal.backends.hopper.paged.m16 import paged_m16_kernel
from foveal.backends.hopper.paged.m128 import paged_m128_kernel
from foveal.backends.hopper.paged.producers import M128Config
from foveal.backends.hopper.pingpong import OTHER_SHARED_BYTES, ROWS, SHORT_WINDOW
from foveal.backends.hopper.split_kv import merge_launch
from foveal.formats import HEAD_STEP, MAX_HEAD_SIZE
from foveal.formats.fp8 import FP8_FNUZ
from foveal.ops.paged import PagedAttention
from foveal.runtime.arguments import (
    VECTOR_BYTES,
    TensorMap,
    fits_tensor_map,
    has_vector_rows,
    is_aligned,
    is_vectorizable,
    tensor_map,
)
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


def _copy_bytes(x: PagedAttention) -> int:
    """Return the widest `cp.async` that all rows of the cache allow, or decline the cache."""
    least = HEAD_STEP * x.k.itemsize
    for name, cache in (("k", x.k), ("v", x.v)):
        if cache.dtype in FP8_FNUZ.dtypes:
            raise UnsupportedError(f"{name}.data has dtype {cache.dtype}, which it does not read")
        if not is_aligned(cache, least):
            raise UnsupportedError(f"{name} has rows that are not aligned to {least} bytes")
    return VECTOR_BYTES if has_vector_rows(x.k) and has_vector_rows(x.v) else least


# The m16 kernel. Timings are from an H200, for requests x keys. They have 32 query heads and 8 KV
# heads of dim 128, unless a comment says otherwise.

_SM_REGISTERS = 65536
_M16_REGISTERS = 57344  # seven eighths of those, so that a merge CTA fits beside it
# Memory delivers less when a CTA reads only a short piece of each token's keys: 2.5 TB/s for 64
# bytes, 4.2 for 128 and 4.5 for 512. The m16 kernel packs KV heads up to this length.
_PACKED_BYTES = 512
# The m16 kernel's loads start afresh in each segment. With 32/2 heads of dim 256, nine requests of
# about 1500 keys take 17.3 us, and 19.1 with an overhead of 1.
_M16_OVERHEAD = 3


def _m16_config(x: PagedAttention, block_m: int) -> paged.PagedConfig:
    width, row_blocks = paged.padded_head_dim(x), -(-block_m // DECODE_ROWS.value)
    row_bytes = 2 * width // min(map(paged.parts_of, x.caches))
    warp_keys = min(max(4096 // row_bytes, 16), 64)
    is_light = block_m == 8 and row_bytes == width // 2 and paged.q_terms(x) == 1  # int4 alone
    ctas_per_sm = 1
    if is_light and width <= 128 and x.prefixes is None:
        # Two CTAs overlap their phases. 4 x 120000 takes 6 to 7% longer with one of 8 warps.
        num_warps, num_stages, ctas_per_sm = 4, 3, 2
    elif is_light and width == MAX_HEAD_SIZE:  # a third slower with 4 warps of 16 keys
        num_warps, num_stages = 8, 3
    elif width == MAX_HEAD_SIZE > row_bytes:  # not timed: int4 spills less with half the keys
        num_warps, num_stages, warp_keys = 4 if row_blocks == 1 else 8, 6, warp_keys // 2
    elif width == 128 and paged.q_terms(x) > 1:  # likewise
        num_warps, num_stages, warp_keys = 8, 4, warp_keys // 2
    elif row_bytes < 256:
        # With 64 heads of dim 64, 4 x 120000 takes 225 us, and 230 with 4 warps. With FP8, it takes
        # 122 and 143.
        num_warps, num_stages = 8, 3
    else:
        # 1 x 2048 takes 8.4 us, and 9.2 with 8 warps. 64 x 4096 takes 248, and 254 with 3 stages.
        num_warps, num_stages = 4 if row_blocks == 1 else 8, 4 if row_bytes == 256 else 3
    sharers = num_warps // row_blocks
    packed_heads = math.gcd(x.k.shape[2], _PACKED_BYTES // row_bytes, sharers)
    block_n = warp_keys * sharers // packed_heads
    if row_blocks > 1:  # its KV tiles have fewer keys, so it takes 64 KB of stages for K
        num_stages = min(65536 // (block_n * packed_heads * row_bytes), 6)
    return paged.PagedConfig(
        block_m,
        block_n,
        num_stages,
        ctas_per_sm,
        num_warps=num_warps,
        # With 16/8 heads of dim 256, three short requests take 12.8 us, and 15.0 in groups of four.
        max_ctas_per_group=8,
        packed_heads=packed_heads,
        request_overhead=_M16_OVERHEAD,
    )


def _are_scales_paired(x: PagedAttention) -> bool:
    """Return whether there are int4 scales, and each even key's shares a word with the next's."""
    scales = [cache.scale.transpose(1, 2) for cache in x.caches if cache.format]
    are_words = (y.shape[2] % 2 == 0 and y.stride(2) == 1 and is_aligned(y, 4) for y in scales)
    return bool(scales) and all(are_words)


def _m16_kernel(
    x: PagedAttention, workload: Workload, block_m: int, copy_bytes: int, target: Target
) -> SplitKernel:
    config = _m16_config(x, block_m)
    schedule = paged.schedule_of(workload, config, target)
    inputs, partition, results = paged.kernel_arguments(x, schedule)
    are_paired = _are_scales_paired(x)
    constants = config.num_stages, copy_bytes, are_paired
    arguments = inputs, partition, results, *map(tl.constexpr, constants)
    threads = 32 * config.num_warps * config.ctas_per_sm
    # Over int4 keys, a warp with so large an accumulator would spill, which costs a fifth.
    is_large = paged.padded_head_dim(x) * min(block_m, DECODE_ROWS.value) > 1024
    has_room = not (x.k_format is not None and is_large and threads > 128)
    registers = min((_M16_REGISTERS if has_room else _SM_REGISTERS) // threads, 255)
    options = {"num_warps": config.num_warps, "launch_pdl": True, "maxnreg": registers}
    attend = Launch(paged_m16_kernel, schedule.ctas, arguments, options)
    merge = merge_launch(partition, results, target, has_room)
    slow = ", scales without cp.async" if x.has_int4 and not are_paired else ""
    return SplitKernel(schedule, attend, merge, f"{config.num_stages} stages{slow}")


# The m128 kernel.

_LEAST_BOX, _MOST_BOX = 16, 64  # the keys of a TMA box
_MERGE_SHARED_BYTES = 2048  # that a CTA of the merge takes, with what the driver reserves


def _tensor_maps(x: PagedAttention, block_n: int) -> tuple[TensorMap, ...]:
    """Return the maps [page, KV head, key, column] of K and V, or none if TMA cannot serve."""
    keys = min(block_n, _MOST_BOX)
    if not x.batch.is_unpaged:
        keys = math.gcd(keys, x.k.shape[1])
    if keys < _LEAST_BOX or not (x.k.numel() and fits_tensor_map(x.k) and fits_tensor_map(x.v)):
        return ()

    def of(cache: Any, is_int4: bool) -> TensorMap:
        box = 1, 1, keys, min(paged.padded_head_dim(x) >> is_int4, 128 // cache.itemsize)
        return tensor_map(cache.slot, cache.dtype, box, cache.shape, cache.stride())

    return tuple(of(y.data.transpose(1, 2), y.format is not None) for y in x.caches)


def _is_qk_in_fp8(x: PagedAttention) -> bool:
    """FP8 sums are too coarse for an LSE, and their fallback needs plain scores."""
    are_fp8 = x.q.dtype == x.k.dtype == torch.float8_e4m3fn
    is_allowed = x.lse is None and x.is_plain and not x.batch_invariant
    return bool(are_fp8 and is_allowed and has_vector_rows(x.q) and x.q.shape[2] <= MAX_HEAD_SIZE)


def _registers(
    consumers: int, has_helper: bool, ctas_per_sm: int, has_int4: bool
) -> tuple[int, int, int]:
    """Return the registers of a consumer's thread, of a producer's and of the helper's."""
    if consumers == 1:
        return (232, 96, 104) if has_helper else (232, 104, 0)
    if ctas_per_sm == 2:
        return (96, 32, 32) if has_helper else (104, 32, 0)
    if has_int4:  # the helper also holds scales and their pages
        return 208, 40, 56
    return (216, 40, 40) if has_helper else (232, 40, 0)


def _stages(
    x: PagedAttention, block_m: int, block_n: int, qk_in_fp8: bool, uses_tma: bool, room: int
) -> tuple[int, ...]:
    """Return the stages of Q, K, V and codes: the best that fit in `room` bytes."""
    width, v_width = paged.padded_head_dim(x), paged.padded_v_head_dim(x)
    converted = 0 if x.k.itemsize == 2 else 1 if qk_in_fp8 else 2
    qk_bytes = width * (1 if qk_in_fp8 else 2)
    k_row, v_row = width >> bool(x.k_format), v_width >> bool(x.v_format)  # of codes, in bytes
    q_bytes = block_m * qk_bytes * (2 if x.k_format else 1)
    codes_bytes = block_n * (v_row * (converted > 0) + k_row * (converted > 1))
    sizes = q_bytes, block_n * qk_bytes, block_n * v_width * 2, codes_bytes
    choices = [(2, 4, 4, 4), (2, 4, 3, 4), (1, 4, 3, 3), (1, 3, 3, 3), (1, 3, 3, 2), (1, 2, 2, 2)]
    for *stages, codes in choices:
        stages.append(codes if uses_tma else 2)
        if sum(count * size for count, size in zip(stages, sizes, strict=True)) <= room:
            return tuple(stages)
    raise UnsupportedError("its shared memory is too small for this head dim")


def _block_n(x: PagedAttention, consumers: int, is_short: bool, qk_in_fp8: bool) -> int:
    if paged.padded_head_dim(x) > 128:
        is_large = paged.padded_head_dim(x) > MAX_HEAD_SIZE or (x.k.itemsize == 1 and not qk_in_fp8)
        return 32 if is_large else 64
    has_terms = x.softcap is not None or x.alibi_slopes is not None  # these need registers too
    # Memory bounds one consumer over 16-bit keys, and smaller tiles start sooner and divide better.
    is_waiting = consumers == 1 and x.k.itemsize == 2
    # Two terms of Q leave no shared memory for 128 keys beside FP8 values.
    is_full = paged.q_terms(x) > 1 or (x.k_format is not None and x.v_format is None)
    return 64 if is_short or has_terms or is_waiting or is_full else 128


def _small_work(block_n: int, is_fp8: bool) -> SmallWork:
    """A work tile's prologue and epilogue take as long as 256 keys, and a merge as four KV tiles.

    Over FP8, counting a KV tile more is faster. On an H200, six prompts of unequal lengths with 64
    heads take 427 us with this overhead, and 566 without.
    """
    overhead = 256 // block_n + is_fp8
    return SmallWork(overhead, overhead + 4)


def _m128_kernel(
    x: PagedAttention, workload: Workload, block_m: int, copy_bytes: int, target: Target
) -> SplitKernel:
    width, is_fp8, qk_in_fp8 = paged.padded_head_dim(x), x.k.itemsize == 1, _is_qk_in_fp8(x)
    is_short = bool(not x.batch_invariant and x.spans is None and sum(x.window) <= SHORT_WINDOW)
    consumers = block_m // ROWS.value
    block_n = _block_n(x, consumers, is_short, qk_in_fp8)
    maps = _tensor_maps(x, block_n)
    has_helper = is_fp8 or not maps
    fits_twice = is_short and width == 64 and x.is_plain and x.tree_mask is None and bool(maps)
    # With only 32 registers, a helper that converts both K and V is too slow for two CTAs to pay.
    ctas_per_sm = (
        2 if consumers == 2 and fits_twice and ((qk_in_fp8 and not x.v_format) or not is_fp8) else 1
    )
    has_room = consumers == 1
    room = target.shared_bytes // ctas_per_sm - OTHER_SHARED_BYTES - has_room * _MERGE_SHARED_BYTES
    stages = _stages(x, block_m, block_n, qk_in_fp8, bool(maps), room)
    consumer, *others = _registers(consumers, has_helper, ctas_per_sm, x.has_int4)
    copies_q = qk_in_fp8 or (x.q.itemsize == 2 and is_vectorizable(x.q))
    q_in_registers = not (has_helper or is_short) and stages[0] == 1 and width <= 128
    config = *stages, copy_bytes, copies_q, q_in_registers, qk_in_fp8, is_short, *others

    # The cost of a KV tile in the main loop and on the decode path, where each warp needs 16 keys.
    costs = None if block_n < 128 or consumers == 1 else (1, 1) if qk_in_fp8 else (3, 2)
    small_work = _small_work(block_n, is_fp8) if consumers == 2 else None
    tiles = paged.PagedConfig(
        block_m, block_n, stages[1], ctas_per_sm, costs=costs, small_work=small_work
    )
    # Memory bounds decodes over 16-bit keys, and delivers most when a token's heads are all read at
    # once. With 32/32 heads of dim 96, a short chunk among ten decodes takes 136 us on an H200, and
    # 189 in groups of four. With 32/8 heads of dim 128, 198 requests take 265 and 285.
    schedule = paged.schedule_of(workload, tiles, target)._replace(spans_heads=not is_fp8)
    inputs, partition, results = paged.kernel_arguments(x, schedule)
    arguments = inputs, partition, results, M128Config._make(map(tl.constexpr, config)), maps
    registers = (consumers * consumer + sum(others)) // (consumers + 1 + has_helper)
    options = {"num_warps": 4 * consumers, "launch_pdl": True, "maxnreg": registers}
    # The CTAs share nothing, but clusters of two are placed so that decodes get more of the
    # memory's bandwidth. On an H200 a mixed batch takes 444 us, and 457 to 500 without them.
    attend = Launch(paged_m128_kernel, schedule.ctas, arguments, options, schedule.ctas % 2 == 0)
    merge = merge_launch(partition, results, target, has_room)
    details = f"{tiles.num_stages} stages, {'TMA' if maps else 'cp.async'}"
    return SplitKernel(schedule, attend, merge, details, schedule.ctas)


def _converts_wide_heads(x: PagedAttention) -> bool:
    """With heads of 512, a Q tile of 128 rows leaves no shared memory to convert anything."""
    is_direct = x.q.itemsize == x.k.itemsize == 2 and is_vectorizable(x.q)
    return bool(x.q.shape[2] > MAX_HEAD_SIZE and not is_direct)


def _kernel(x: PagedAttention, target: Target, workload: Workload) -> SplitKernel:
    copy_bytes, block_m = _copy_bytes(x), paged.choose_block_m(x, workload)
    if x.q.shape[2] > MAX_HEAD_SIZE and block_m < paged.PREFILL_BLOCK_M:
        raise UnsupportedError("with heads of 512 it would read the keys of decodes twice")
    if _converts_wide_heads(x):
        block_m = ROWS.value
    # With 64 query heads and 4 tokens, 64 x 4096 takes 150 us on the FP8 cores, and 178 on m16.
    if block_m == 32 and paged.padded_head_dim(x) == 128 and _is_qk_in_fp8(x) and x.k.shape[2] > 1:
        block_m = ROWS.value
    kernel = _m16_kernel if block_m < ROWS.value else _m128_kernel
    return kernel(x, workload, block_m, copy_bytes, target)


def paged_attention(call: PagedAttention, target: Target) -> Program:
    # The first pass over shared prefixes needs 128 rows.
    obstacle = "heads of 512 that are converted" * _converts_wide_heads(call)
    return in_halves(call, lambda x: paged.program_of(x, _kernel, target, obstacle))
