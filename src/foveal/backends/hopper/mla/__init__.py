"""The Hopper back end of dense and sparse MLA: the choice of a kernel's config, and the launch.

Both kernels use split-KV, and are followed by the merge. m16.py serves BLOCK_M 16 and 32, and
m64.py serves 64. Sparse MLA runs the same kernels, with each query token as a request.
gather.py prepares the keys of DeepSeek-V4's prompts.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.mla import (
    MlaInputs,
    extra_data,
    kernel_arguments,
    program_of,
    schedule_of,
)
from foveal.backends.common.results import Results
from foveal.backends.common.scheduler import Partition
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.common.split_kv import SplitKernel, Workload
from foveal.backends.hopper.dequant import LOADERS
from foveal.backends.hopper.mla import gather
from foveal.backends.hopper.mla.m16 import mla_m16_kernel
from foveal.backends.hopper.mla.m64 import mla_m64_kernel
from foveal.backends.hopper.mla.producer import BLOCK_N, MlaKernelConfig
from foveal.backends.hopper.split_kv import merge_launch
from foveal.formats import BF16, RECORD, ROPE, Traits
from foveal.ops.mla import LatentCache, MlaDecode, SparseMla, cache_of
from foveal.runtime.arguments import VECTOR_BYTES, is_vectorizable
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.sizes import cdiv, next_power_of_2, specialized
from foveal.runtime.target import Target

_SHARED_BYTES = 225 * 1024  # a CTA's shared memory, less mbarriers and alignment
# Memory is saturated when each CTA has this much in flight. With more, one CTA's first tile queues
# behind the fourth tiles of others.
_BYTES_IN_FLIGHT = 72 * 1024
# By BLOCK_M: loading a segment's Q and storing its result takes as long as this many KV tiles.
_REQUEST_OVERHEADS = {16: 1, 32: 2, 64: 3}


class MlaLaunchConfig(NamedTuple):
    block_m: int
    kernel: MlaKernelConfig
    mean_registers: int  # of each thread at launch; the producer gets what the consumers leave


def _registers(
    block_m: int, format: Traits, is_direct: bool, is_sparse: bool
) -> tuple[int, int, int]:
    """Return the registers of a thread of the producer, the QK consumer and the PV consumer.

    They are the fewest with which the main loops do not spill. At BLOCK_M 16 they leave an eighth
    of the SM's registers free, for a CTA of the merge.
    """
    if block_m == 16:
        return 56, 104, 144
    if format.is_paged_record:
        return (112, 80, 160) if block_m == 32 else (96, 96, 160)
    if format.scales_in_row:
        return (40, 120, 176) if is_sparse and block_m == 32 else (32, 128, 176)
    if block_m == 32:
        return (64, 96, 176) if format.has_fp4_codes else (40, 104, 184)
    if is_direct or format.has_fp4_codes:
        return 56, 104, 176
    return (40, 120, 176) if is_sparse else (32, 112, 184)


def _has_small_pages(x: MlaDecode | SparseMla, cache: LatentCache) -> bool:
    """Return whether each KV tile of a dense call needs another sector of the table.

    A prefetch of the table then saves 5 to 8% at BLOCK_M 32 on an H200, and nothing at 16.
    """
    is_paged = isinstance(x, MlaDecode) and x.batch.table is not None
    return is_paged and bool(8 * cache.data.shape[1] <= BLOCK_N.value)


def _config(x: MlaDecode | SparseMla, cache: LatentCache, rows: int) -> MlaLaunchConfig:
    """Choose the least BLOCK_M that holds a mean request's rows, and as many stages as help."""
    block_m, block_n = next((n for n in (16, 32) if rows <= n), 64), BLOCK_N.value
    format, traits, head_dim = cache.format, cache.format.traits, int(cache.rank + cache.rope_dim)
    dtype = cache.data.dtype
    if traits.is_paged_record and block_m == 16:  # its stages are those of the other record
        format, head_dim = RECORD, head_dim + ROPE
    elif traits.is_paged_record:  # the producer widens it
        format, dtype = BF16, BF16.dtypes[0]
    is_m64, is_sparse = block_m == 64, isinstance(x, SparseMla)
    # With 128 heads an H200 reaches 800 TFLOP/s in FP8, and 590 with Q and K widened to float16.
    # But a score is then off by about 1e-3 of its terms' size, which is too much for an LSE.
    qk_in_fp8 = is_m64 and format.is_fp8 and x.q.dtype == torch.float8_e4m3fn and x.lse is None
    if isinstance(x, MlaDecode) and x.window[0] is not None:
        qk_in_fp8 = False  # its bound on the error samples keys, which the window may have left
    is_direct = qk_in_fp8 or format.is_half  # wgmma reads K from shared memory, as it is stored
    q_route = "loaded"
    if all(is_vectorizable(part) for part in (x.q, x.q_rope) if part is not None):
        fits = x.q.dtype == dtype if is_direct else x.q.itemsize == 2
        q_route = "staged" if block_m == 16 else "copied" if fits else q_route

    kv_bytes = block_n * format.stored_width(head_dim) * dtype.itemsize
    if traits.scales_apart:  # a bfloat16 factor for each scale, and a float32 descale for each key
        kv_bytes += block_n * (2 * head_dim // traits.scale_group + 4)
    if is_sparse:  # two tiles' entries of the table
        kv_bytes += 8 * block_n
    staged_itemsize = 2 * x.q.itemsize if q_route == "staged" else 0
    q_bytes = block_m * head_dim * ((1 if qk_in_fp8 else 2) + staged_itemsize)
    scores_bytes, probs_bytes = 4 * block_m * block_n, 2 * block_m * block_n
    reuses_rope = is_m64 and bool(cache.rope_dim > 0) and format.is_half
    if is_m64:
        others = 0 if reuses_rope else 2 * probs_bytes if is_direct else probs_bytes + scores_bytes
        max_stages = (_SHARED_BYTES - q_bytes - others) // kv_bytes
    else:
        others = probs_bytes + 32 * int(cache.rank) * format.is_half  # for `_store_transposed`
        max_stages = (_SHARED_BYTES - q_bytes - others) // (kv_bytes + scores_bytes)
    # Over FP8 on an H200, a third tile in flight or `cp.async`'s L2::128B (which Triton does not
    # emit) makes m16's copies alone 3 to 4% quicker, but its arithmetic is at its limit too.
    in_flight, num_stages = 2, 4
    if 3 * kv_bytes <= _BYTES_IN_FLIGHT:
        # A power of two saves divisions, which is worth 4% for MXFP4 on an H200.
        in_flight = num_stages = next_power_of_2(_BYTES_IN_FLIGHT // kv_bytes)

    producer, qk, pv = _registers(block_m, traits, is_direct, is_sparse)
    warpgroups = [producer, qk] + [pv] * (cache.rank // 256)
    num_stages = min(max_stages, num_stages)
    kernel = MlaKernelConfig(
        num_stages=num_stages,
        in_flight=in_flight,
        num_slices=2 if is_m64 and format.is_half else 1,
        q_route=q_route,
        qk_in_fp8=qk_in_fp8,
        reuses_rope=reuses_rope,
        qk_registers=qk,
        pv_registers=pv,
        has_room=block_m == 16,
        prefetches_table=block_m == 32 and _has_small_pages(x, cache),
        score_stages=int(not is_direct) if is_m64 else num_stages,
    )
    return MlaLaunchConfig(block_m, kernel, 8 * cdiv(sum(warpgroups), 8 * len(warpgroups)))


def _for_paged_records(inputs: MlaInputs, block_m: int, q_itemsize: int) -> MlaInputs:
    """Return the inputs as the consumers see them: widened, or with the RoPE part apart.

    On an H200, 128 tokens of 16 heads take 25 us if the consumers decode, and 31 if the producer
    widens. With 64 heads that is 45 and 40.
    """
    format = inputs.cache.format
    if block_m > 16:
        return inputs._replace(cache=inputs.cache._replace(format=BF16.constexpr, stored=format))
    rope = replace(inputs.q.ptr, offset=format.value.record_latent * q_itemsize)
    return inputs._replace(q_rope=inputs.q._replace(ptr=rope), rope_dim=tl.constexpr(ROPE))


def _launch(
    inputs: MlaInputs, partition: Partition, results: Results, config: MlaLaunchConfig
) -> Launch:
    return Launch(
        mla_m64_kernel if config.block_m == 64 else mla_m16_kernel,
        partition.ctas.value,
        (inputs, partition, results, MlaKernelConfig._make(map(tl.constexpr, config.kernel))),
        {"num_warps": 4, "launch_pdl": True, "maxnreg": config.mean_registers},
    )


def _kernel(
    x: MlaDecode | SparseMla, cache: LatentCache, target: Target, workload: Workload
) -> SplitKernel:
    cache.format.require_loader("kv", LOADERS)
    for name, part in ("kv", cache.data), ("kv_rope", cache.rope), ("extra_kv", extra_data(x)):
        if part is not None and not is_vectorizable(part):
            raise UnsupportedError(f"{name} has rows that are not aligned to {VECTOR_BYTES} bytes")
    rows = workload.rows
    # Few tokens fill the GPU with smaller Q tiles, and so with fewer splits to merge. On an H100,
    # 32 tokens of 64 heads then take 23 us in place of 27, but of 128 heads 32 in place of 29.
    if cache.format.traits.is_paged_record and not x.batch_invariant and rows > 32:
        rows = 32 if 4 * workload.tokens * cdiv(rows, 64) <= target.num_sms else rows
    config = _config(x, cache, rows)
    block_m = config.block_m
    overhead = _REQUEST_OVERHEADS[block_m]
    schedule = schedule_of(x, workload, block_m, BLOCK_N.value, target.num_sms, overhead)
    if isinstance(x, SparseMla) and gather.is_worthwhile(x):
        schedule = schedule._replace(round_robin=True)
    inputs, partition, results = kernel_arguments(x, cache, schedule)
    if cache.format.traits.is_paged_record:
        inputs = _for_paged_records(inputs, block_m, x.q.itemsize)
    attend = _launch(inputs, partition, results, config)
    merge = merge_launch(partition, results, target, config.kernel.has_room)
    # Only the m64 kernel flushes its accumulator, and sparse MLA's shapes can rule that out.
    may_flush = block_m == 64 and (
        isinstance(x, MlaDecode) or schedule.workload.most_keys > FLUSH_INTERVAL.value
    )
    acc_scratch = schedule.ctas if may_flush else 0
    return SplitKernel(schedule, attend, merge, f"{config.kernel.num_stages} stages", acc_scratch)


def mla_decode(x: MlaDecode, target: Target) -> Program:
    return program_of(x, _kernel, target)


def _with_gather(x: SparseMla, program: Program, target: Target) -> Program:
    """Add the launches of gather.py, and an attention kernel that reads what they gather."""
    in_place, merge = program.launches
    inputs, partition, results, config = in_place.arguments
    found = gather.gathered(x, specialized(program.scratch_bytes), target)
    arguments = inputs._replace(gate=found.gate(False)), partition, results, config
    cache = cache_of(x)._replace(data=x.q.new_empty((), dtype=torch.bfloat16), format=BF16)
    from_scratch = _launch(
        inputs._replace(
            q_rope=None, rope_dim=tl.constexpr(0), cache=found.cache, gate=found.gate(True)
        ),
        partition._replace(requests=found.requests(partition.requests)),
        results,
        _config(x, cache, results.block_m.value),
    )
    launches = *found.launches, in_place._replace(arguments=arguments), from_scratch, merge
    return program._replace(
        launches=launches,
        scratch_bytes=found.scratch_bytes,
        tiles=lambda: f"{program.tiles()}, unless the pages in use can be gathered into scratch",
    )


def sparse_mla(x: SparseMla, target: Target) -> Program:
    program = program_of(x, _kernel, target)
    return _with_gather(x, program, target) if gather.is_worthwhile(x) else program
