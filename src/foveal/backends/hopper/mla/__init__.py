"""The Hopper back end of MLA decode."""

import triton.language as tl

from foveal.backends.common.softmax import LAP_KEYS
from foveal.backends.hopper.dequant import LOADERS
from foveal.backends.hopper.split_kv import merge_launch
from foveal.backends.hopper.mla.ladder import TILE_KEYS, WIDE_ROWS, Sizes, choose
from foveal.backends.hopper.mla.narrow import mla_narrow_kernel
from foveal.backends.hopper.mla.wide import mla_wide_kernel
from foveal.runtime.arguments import VECTOR_BYTES, is_vectorizable
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target
from foveal.backends.common.mla import demand_of, kernel_arguments, program_of, schedule_of
from foveal.ops.mla import LatentCache, MlaDecode, SparseMla, cache_of


def mla_decode(x: MlaDecode | SparseMla, target: Target) -> Program:
    cache = cache_of(x)
    cache.format.require_loader("kv", LOADERS)
    for name, part in (("kv", cache.data), ("kv_rope", cache.rope)):
        if part is not None and not is_vectorizable(part):
            raise UnsupportedError(f"{name} has rows that are not aligned to {VECTOR_BYTES} bytes")
    rung = choose(x, cache)
    schedule = schedule_of(x, cache, rung.rows, TILE_KEYS, target.processors, rung.gap)
    inputs, partition, results = kernel_arguments(x, cache, schedule)
    attend = Launch(
        mla_wide_kernel if rung.rows == WIDE_ROWS else mla_narrow_kernel,
        schedule.programs,
        (inputs, partition, results, Sizes._make(map(tl.constexpr, rung.sizes))),
        {"num_warps": 4, "launch_pdl": True, "maxnreg": rung.mean_registers},
    )
    merge = merge_launch(partition, results, target, rung.sizes.has_room)
    has_one_lap = isinstance(x, SparseMla) and demand_of(x, cache).most_keys <= LAP_KEYS.value
    banks = schedule.programs if rung.rows == WIDE_ROWS and not has_one_lap else 0
    return program_of(schedule, attend, merge, f"{rung.sizes.stages} stages", banks)


sparse_mla = mla_decode
