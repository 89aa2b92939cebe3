"""The Hopper back end of paged attention."""

import triton.language as tl

from foveal.backends.hopper.pingpong import MEAN_REGISTERS
from foveal.backends.hopper.split_kv import merge_launch
from foveal.formats import FP8_FNUZ, HEAD_STEP
from foveal.paged import ladder
from foveal.paged.hopper import tall
from foveal.paged.hopper.narrow import paged_narrow_kernel
from foveal.paged.hopper.tiles import Sizes
from foveal.paged.operands import Operands, kernel_arguments, program_of
from foveal.runtime.arguments import is_vectorizable, live_strides
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target

_NARROW_REGISTERS = 57344  # of a block, which leaves room for one of the merge


def _copy_bytes(x: Operands) -> int:
    """The most that one cp.async can take of any row."""
    if x.k.dtype in FP8_FNUZ.dtypes:
        raise UnsupportedError(f"k.data has dtype {x.k.dtype}, which it does not read")
    least, bits = HEAD_STEP * x.k.itemsize, x.q.shape[2] * x.k.itemsize
    for name, cache in (("k", x.k), ("v", x.v)):
        bits |= cache.data_ptr()
        for stride in live_strides(cache)[:-1]:
            bits |= stride * cache.itemsize
        if bits % least:
            raise UnsupportedError(f"{name} has rows that are not aligned to {least} bytes")
    return least if bits % 16 else 16


def program(x: Operands, target: Target) -> Program:
    copy_bytes = _copy_bytes(x)
    rung, schedule = ladder.choose(x, "hopper", target)
    inputs, partition, results = kernel_arguments(x, schedule)
    is_tall = rung.rows == ladder.TALL_ROWS
    can_copy_query = x.q.itemsize == 2 and is_vectorizable(x.q)
    constants = rung.stages, copy_bytes, is_tall and can_copy_query, is_tall and x.width <= 128
    sizes = Sizes._make(map(tl.constexpr, constants))
    arguments = inputs, partition, results, sizes
    if is_tall:
        # Where blocks land decides how much of the memory's rate the decodes get. An H200 takes a
        # mixed batch in 444 us in pairs, and otherwise in 457 to 500.
        options = {"num_warps": 4, "launch_pdl": True, "maxnreg": MEAN_REGISTERS}
        paired = schedule.programs % 2 == 0
        attend = Launch(tall.paged_tall_kernel, schedule.programs, arguments, options, paired)
    else:
        registers = min(_NARROW_REGISTERS // (32 * rung.warps), 255)
        options = {"num_warps": rung.warps, "launch_pdl": True, "maxnreg": registers}
        attend = Launch(paged_narrow_kernel, schedule.programs, arguments, options)
    merge = merge_launch(partition, results, target, has_room=not is_tall)
    banks = schedule.programs * is_tall
    return program_of(x, schedule, attend, merge, f"{rung.stages} stages", banks)
