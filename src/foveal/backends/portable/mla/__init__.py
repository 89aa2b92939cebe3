"""The portable back end of MLA decode: Triton, for NVIDIA, AMD and the interpreter."""

from typing import NamedTuple

import triton.language as tl

from foveal import formats
from foveal.backends.common.codec import load_mode
from foveal.backends.common.merge import merge_launch, pdl_options
from foveal.backends.common.mla import kernel_arguments, program_of, schedule_of
from foveal.backends.common.scheduler import MAX_CTAS
from foveal.backends.portable.formats import LOADERS
from foveal.backends.portable.mla.kernel import mla_decode_kernel
from foveal.ops.mla import MlaDecode, SparseMla, cache_of
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


class TileConfig(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # one more than the tiles in shared memory
    ctas_per_sm: int = 1  # programs


def _config(target: Target, format: formats.Format, load: str) -> TileConfig:
    """Only the first two rungs have been timed. The others are chosen to fit their targets."""
    if format.is_fp8 and load == "native" and target.shared_bytes >= 227 * 1024:
        # H200, 256 x 8192: 350 us. One program of 8 warps: 430 with 128 keys, 510 with 64.
        return TileConfig(rows=16, keys=64, warps=4, stages=3, ctas_per_sm=2)
    if format.is_half and load != "bytes" and target.shared_bytes >= 227 * 1024:
        # H200, 64 x 8192: 161 us. With 32 keys: 258, or 165 for two programs of 4 warps.
        return TileConfig(rows=16, keys=64, warps=8, stages=3)
    if load == "bytes":
        return TileConfig(rows=16, keys=16, warps=4, stages=2)
    if target.platform == "cuda":
        return TileConfig(rows=16, keys=64 if format.is_fp8 else 32, warps=8, stages=3)
    is_narrow = format.is_fp8 or format.traits.has_fp4_codes
    return TileConfig(rows=16, keys=32 if is_narrow else 16, warps=4, stages=2)


def mla_decode(x: MlaDecode | SparseMla, target: Target) -> Program:
    cache = cache_of(x)
    cache.format.require_loader("kv", LOADERS)
    load = load_mode(target, cache.format.traits.code == "e4m3fn", cache.data, cache.rope)
    config, pdl = _config(target, cache.format, load), pdl_options(target)
    ctas = min(target.num_sms * config.ctas_per_sm, MAX_CTAS.value)
    schedule = schedule_of(x, cache, config.rows, config.keys, ctas, request_overhead=1)
    inputs, partition, results = kernel_arguments(x, cache, schedule)
    arguments = inputs, partition, results, tl.constexpr(load), tl.constexpr(bool(pdl))
    options = {"num_warps": config.warps, "num_stages": config.stages, **pdl}
    attend = Launch(mla_decode_kernel, ctas, arguments, options)
    more = f"{config.warps} warps, {config.stages} stages"
    return program_of(schedule, attend, merge_launch(partition, results, target), more)


sparse_mla = mla_decode
