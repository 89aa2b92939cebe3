"""The Hopper back end of MLA decode."""

import triton.language as tl

from foveal.backends.common.mla import demand_of, kernel_arguments, program_of, schedule_of
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper.dequant import LOADERS
from foveal.backends.hopper.mla.ladder import TILE_KEYS, WIDE_ROWS, Sizes, choose
from foveal.backends.hopper.mla.narrow import mla_narrow_kernel
from foveal.backends.hopper.mla.wide import mla_wide_kernel
from foveal.backends.hopper.split_kv import merge_launch
from foveal.ops.mla import MlaDecode, SparseMla, cache_of
from foveal.runtime.arguments import VECTOR_BYTES, is_vectorizable
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


def mla_decode(x: MlaDecode | SparseMla, target: Target) -> Program:
    cache = cache_of(x)
    cache.format.require_loader("kv", LOADERS)
    for name, part in (("kv", cache.data), ("kv_rope", cache.rope)):
        if part is not None and not is_vectorizable(part):
            raise UnsupportedError(f"{name} has rows that are not aligned to {VECTOR_BYTES} bytes")
    config = choose(x, cache)
    schedule = schedule_of(
        x, cache, config.rows, TILE_KEYS, target.num_sms, config.request_overhead
    )
    inputs, partition, results = kernel_arguments(x, cache, schedule)
    attend = Launch(
        mla_wide_kernel if config.rows == WIDE_ROWS else mla_narrow_kernel,
        schedule.ctas,
        (inputs, partition, results, Sizes._make(map(tl.constexpr, config.sizes))),
        {"num_warps": 4, "launch_pdl": True, "maxnreg": config.mean_registers},
    )
    merge = merge_launch(partition, results, target, config.sizes.has_room)
    has_one_lap = isinstance(x, SparseMla) and demand_of(x, cache).most_keys <= FLUSH_INTERVAL.value
    acc_scratch = schedule.ctas if config.rows == WIDE_ROWS and not has_one_lap else 0
    return program_of(schedule, attend, merge, f"{config.sizes.stages} stages", acc_scratch)


sparse_mla = mla_decode
