"""The Hopper back end of MLA decode."""

import triton.language as tl

from foveal.backends.common.softmax import LAP_KEYS
from foveal.backends.hopper.dequant import LOADERS
from foveal.backends.hopper.split_kv import merge_launch
from foveal.mla.hopper.ladder import TILE_KEYS, WIDE_ROWS, Sizes, choose
from foveal.mla.hopper.narrow import mla_narrow_kernel
from foveal.mla.hopper.wide import mla_wide_kernel
from foveal.mla.operands import Operands, kernel_arguments, program_of
from foveal.mla.selection import Selection
from foveal.runtime.arguments import VECTOR_BYTES, is_vectorizable
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


def program(x: Operands, target: Target) -> Program:
    x.format.require_loader("kv", LOADERS)
    for name, part in (("kv", x.kv), ("kv_rope", x.kv_rope)):
        if part is not None and not is_vectorizable(part):
            raise UnsupportedError(f"{name} has rows that are not aligned to {VECTOR_BYTES} bytes")
    rung = choose(x)
    schedule = x.schedule(rung.rows, TILE_KEYS, target.processors, rung.gap)
    inputs, partition, results = kernel_arguments(x, schedule)
    attend = Launch(
        mla_wide_kernel if rung.rows == WIDE_ROWS else mla_narrow_kernel,
        schedule.programs,
        (inputs, partition, results, Sizes._make(map(tl.constexpr, rung.sizes))),
        {"num_warps": 4, "launch_pdl": True, "maxnreg": rung.mean_registers},
    )
    merge = merge_launch(partition, results, target, rung.sizes.has_room)
    has_one_lap = isinstance(x.batch, Selection) and x.demand.most_keys <= LAP_KEYS.value
    banks = schedule.programs if rung.rows == WIDE_ROWS and not has_one_lap else 0
    return program_of(x, schedule, attend, merge, f"{rung.sizes.stages} stages", banks)
