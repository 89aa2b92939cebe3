"""The loop, the tiles and the stages of the Hopper kernel. Timings are from an H200."""

from typing import NamedTuple

import triton.language as tl
from triton import cdiv, next_power_of_2

from foveal.backends.common.softmax import LAP_KEYS
from foveal.backends.hopper.pingpong import GROUPS, MEAN_REGISTERS, ROWS
from foveal.prefill.hopper.feed import Maps, Sizes
from foveal.prefill.operands import Operands
from foveal.prefill.planes import key_columns
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.target import Target

BLOCK = GROUPS.value * ROWS.value
_OTHER_SHARED_BYTES = 2048
_ARRAY_REGISTERS = 192  # of a thread, for the query, the scores, the weights and the total
# With heads of 128 the short loop takes 2 to 24% less time up to here, and 22% more at 4096 keys.
_SHORT_MEAN, _SHORT_WINDOW = 512, 256


class Rung(NamedTuple):
    is_short: bool  # the loop for blocks that see few keys
    tile: int  # keys
    per_processor: int  # programs
    mean_registers: int  # of a thread at the launch
    registers: int  # of one that attends; those that feed get the rest


def _width(x: Operands) -> int:
    return sum(next_power_of_2(size) for *_, size in key_columns(x))


def _fits_twice(x: Operands) -> bool:
    """Whether a processor has the registers for two programs with the short loop."""
    return max(_width(x), x.v.shape[-1]) <= 64 and x.is_plain


def _prefers_short(x: Operands, target: Target) -> bool:
    """Two programs of it are as fast as the long loop on long prompts, given work for both."""
    blocks = x.q.shape[-2] * cdiv(x.q.shape[:-2].numel(), BLOCK)
    if _fits_twice(x) and blocks >= 4 * target.processors:
        return True
    return x.k.shape[:-2].numel() <= _SHORT_MEAN * x.requests or sum(x.window) <= _SHORT_WINDOW


def choose(x: Operands, target: Target) -> Rung:
    """The short loop has no laps. A long tile's scores must fit the registers beside the sums."""
    is_short = min(x.k.shape[-3], sum(x.window) + 1) <= LAP_KEYS.value and _prefers_short(x, target)
    if is_short and _fits_twice(x):
        return Rung(True, 64, 2, 80, 104)
    is_wide = x.v.shape[-1] > 128
    tile = 64 if is_short or is_wide or _width(x) > 192 else 128
    return Rung(is_short, tile, 1, MEAN_REGISTERS, 240 if is_wide else 232)


def sizes_of(rung: Rung, maps: Maps, target: Target) -> Sizes:
    """Queries in registers free their stage at once, and make the long loop 2% faster.

    In the short loop, ptxas would put the weights of heads of 64 in those same registers. FP8
    queries stay in shared memory, from where `exact_products` reads them.
    """
    q, k, v = (
        sum(each.box[2] * each.box[3] * each.dtype.itemsize for each in planes)
        for planes in maps[:3]
    )
    arrays = q // 512 + rung.tile * 3 // 4 + maps.v[0].box[3] // 2
    is_fp8 = maps.q[0].dtype.itemsize == 1
    holds = not (rung.is_short or is_fp8) and arrays <= _ARRAY_REGISTERS
    choices = [(1, 3, 3), (1, 2, 2)] if holds else [(2, 3, 3), (1, 3, 3), (2, 2, 2), (1, 2, 2)]
    registers = rung.registers, (GROUPS.value + 1) * rung.mean_registers - 2 * rung.registers
    room = target.shared_bytes // rung.per_processor - _OTHER_SHARED_BYTES
    for stages in [(2, 4, 4)] * rung.is_short + choices:
        if GROUPS.value * q * stages[0] + k * stages[1] + v * stages[2] <= room:
            return Sizes(*map(tl.constexpr, (*stages, holds, rung.is_short, *registers)))
    raise UnsupportedError("its shared memory is too small for these head sizes")
