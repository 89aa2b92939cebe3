"""The portable back end of MLA decode: Triton, for NVIDIA, AMD and the interpreter."""

from typing import NamedTuple

import triton.language as tl

from foveal._runtime.arguments import is_vectorizable
from foveal._runtime.launch import Launch, Program
from foveal._runtime.target import Target
from foveal.cache import formats
from foveal.mla.operands import Operands, kernel_arguments, program_of
from foveal.mla.portable.kernel import mla_decode_kernel
from foveal.split.merge import early_start, merge_launch
from foveal.split.partition import MAX_PROGRAMS


class Tiles(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int  # one more than the tiles in shared memory
    per_processor: int = 1  # programs


def decode_tiles(target: Target, format: formats.Format, load: str) -> Tiles:
    """Only the first two rungs have been timed. The others are chosen to fit their targets."""
    if format.is_fp8 and load == "native" and target.shared_bytes >= 227 * 1024:
        # H200, 256 x 8192: 350 us. One program of 8 warps: 430 with 128 keys, 510 with 64.
        return Tiles(rows=16, keys=64, num_warps=4, num_stages=3, per_processor=2)
    if format.is_half and load != "bytes" and target.shared_bytes >= 227 * 1024:
        # H200, 64 x 8192: 161 us. With 32 keys: 258, or 165 for two programs of 4 warps.
        return Tiles(rows=16, keys=64, num_warps=8, num_stages=3)
    if load == "bytes":
        return Tiles(rows=16, keys=16, num_warps=4, num_stages=2)
    if target.platform == "cuda":
        return Tiles(rows=16, keys=64 if format.is_fp8 else 32, num_warps=8, num_stages=3)
    is_narrow = format.is_fp8 or format is formats.MXFP4
    return Tiles(rows=16, keys=32 if is_narrow else 16, num_warps=4, num_stages=2)


def program(x: Operands, target: Target) -> Program:
    is_aligned = all(is_vectorizable(part) for part in (x.kv, x.kv_rope) if part is not None)
    load = "pairs" if is_aligned else "bytes"
    if is_aligned and target.capability >= 89 and x.format in (formats.FP8, formats.RECORD):
        load = "native"
    tiles, early = decode_tiles(target, x.format, load), early_start(target)
    programs = min(target.processors * tiles.per_processor, MAX_PROGRAMS.value)
    schedule = x.schedule(tiles.rows, tiles.keys, programs)
    inputs, partition, results = kernel_arguments(x, schedule)
    arguments = inputs, partition, results, tl.constexpr(load), tl.constexpr(bool(early))
    options = {"num_warps": tiles.num_warps, "num_stages": tiles.num_stages, **early}
    attend = Launch(mla_decode_kernel, programs, arguments, options)
    more = f"{tiles.num_warps} warps, {tiles.num_stages} stages"
    return program_of(x, schedule, attend, merge_launch(partition, results, target), more)
