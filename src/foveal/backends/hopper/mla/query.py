"""A block of query rows on its way into shared memory, as an operand of wgmma.

It takes one of three routes, each run by a group of four warps:

    staged   `fetch` copies it ahead of the keys, and `score` converts it. The quickest start
    copied   `score` copies it into place, and converts it there if it has 16 bits
    loaded   `score` converts it from global memory, which takes no alignment
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from foveal.backends.common.codec import fp16_descale, widen_query
from foveal.backends.common.mla import Inputs, query_rows
from foveal.backends.common.paged_kv import head_rows, opaque_zero
from foveal.backends.common.ptx import prefetch
from foveal.backends.common.scheduler import Partition
from foveal.backends.common.scores import QTile, Queries
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import permuted_columns, query_as_keys
from foveal.backends.hopper.pipeline import (
    barrier,
    copy_range,
    copy_rows,
    is_short,
    make_rows,
    reinterpret,
)

_ROWS = gl.constexpr(16)  # that are converted at a time
_SLAB = gl.constexpr(64)  # 16-bit columns whose rows lie together in shared memory
_LARGER = gl.constexpr("max.xorsign.abs.bf16x2 $0, $1, $2;")  # in size, with any sign
_LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Query(NamedTuple):
    """Index each part with `opaque_zero`."""

    parts: Any  # [1, row, column]: the latent part, and any RoPE part
    units: Any  # [row]


@gluon.jit
def make_query(inputs: Inputs, ROWS: gl.constexpr, AS_FP8: gl.constexpr) -> Query:
    """Each part has the type in which the keys' is multiplied."""
    WIDENED: gl.constexpr = inputs.cache.format.matmul_type
    TYPE: gl.constexpr = gl.float8e4nv if AS_FP8 else WIDENED
    LATENT: gl.constexpr = gl.float16 if inputs.cache.format.scales_in_row else TYPE
    latent = make_rows(1, ROWS, inputs.rank, LATENT)
    parts: gl.tuple = (latent,)
    if inputs.rope:
        parts = latent, make_rows(1, ROWS, inputs.rope, TYPE)
    units = gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Query(parts, units)


@gluon.jit
def make_staging(inputs: Inputs, ROUTE: gl.constexpr) -> tuple:
    """A ring and the parts of its stages, or nothing for the other routes."""
    TYPE: gl.constexpr = inputs.q.ptr.dtype.element_ty
    staging: gl.tuple = ()
    if ROUTE == "staged":
        staging = pipeline.make_pipeline(2, 128, 1), make_rows(2, _ROWS, inputs.rank, TYPE)
        if inputs.rope:
            staging = staging + (make_rows(2, _ROWS, inputs.rope, TYPE),)
    return staging


@gluon.jit
def _copy(
    inputs: Inputs, queries: Queries, q_tile: QTile, parts: gl.tuple, stage: gl.tensor
) -> None:
    for nth in gl.static_range(len(parts)):
        row = copy_range(queries.block_m, is_short(parts[nth].type))
        if queries.block_m > _ROWS:  # or their offsets are kept in registers between segments
            row += opaque_zero(stage)
        rows = query_rows(inputs, queries, q_tile, row)
        copy_rows(parts[nth].index(stage), rows[nth], rows[2])


@gluon.jit
def guess_query(inputs: Inputs, partition: Partition, tokens: gl.tensor) -> None:
    """Ask the L2 for the query at this block's fraction of the batch: all of a small batch's."""
    LAST: gl.constexpr = inputs.rank + inputs.rope * (inputs.q_rope is None) - 1
    line = gl.arange(0, 256, _LINE)
    token = gl.program_id(0).to(gl.int64) * tokens // partition.ctas
    rows = head_rows(inputs.q, token, gl.minimum(line // 16, partition.queries.group.value - 1))
    prefetch(rows + gl.minimum(line % 16 * 64, LAST))


@gluon.jit
def request_query(
    inputs: Inputs, queries: Queries, q_tile: QTile, staging: gl.tuple, step: gl.tensor
) -> None:
    """The part of `fetch`: stage the rows, or else ask the L2 for them if `score` is behind."""
    if len(staging):
        stage = pipeline.producer_acquire(staging[0], step)
        _copy(inputs, queries, q_tile, staging[1:], stage)
        pipeline.producer_commit(staging[0], stage)
    elif step > 0:
        line = gl.arange(0, 128, _LINE) + opaque_zero(step)
        for first in range(0, queries.block_m, 16):
            latent, rope, live = query_rows(inputs, queries, q_tile, first + line // 8)
            prefetch(gl.where(live, latent + line % 8 * (inputs.rank // 8), inputs.q.ptr))
            if inputs.rope:
                prefetch(gl.where(live, rope + line % 8 * (inputs.rope // 8), inputs.q.ptr))


@gluon.jit
def _convert(
    inputs: Inputs, raw: gl.tuple, query: Query, zero: gl.tensor, FIRST: gl.constexpr
) -> None:
    parts: gl.tuple = ()
    for nth in gl.static_range(len(raw)):
        part = raw[nth]
        if inputs.q_fp8 == "e4m3fn":
            part = part.to(gl.float8e4nv, bitcast=True).to(gl.float16)
        parts = parts + (part,)
    parts, unit = widen_query(parts, inputs.q_fp8, query.parts[0].dtype)
    for nth in gl.static_range(len(parts)):
        part = query_as_keys(inputs.cache.format, parts[nth], query.parts[nth].dtype)
        query.parts[nth].index(zero).slice(FIRST, _ROWS).store(part)
    if len(unit.shape):
        query.units.slice(FIRST, _ROWS).store(unit)


@gluon.jit
def _slabs(
    part: gl.shared_memory_descriptor, zero: gl.tensor, TYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """[slab, row, column]."""
    SHAPE: gl.constexpr = [part.shape[2] // _SLAB, part.shape[1], _SLAB]
    return reinterpret(part.index(zero), TYPE, SHAPE, part.layout)


@gluon.jit
def _convert_in_place(inputs: Inputs, query: Query, zero: gl.tensor) -> None:
    """This waits for memory once, where "loaded" does for every 16 rows."""
    ROWS: gl.constexpr = query.units.shape[0]
    RAW: gl.constexpr = inputs.q.ptr.dtype.element_ty
    EACH: gl.constexpr = 32 if ROWS == 64 else permuted_columns(inputs.cache.format)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, EACH], [EACH // 2, _SLAB // EACH], [4, 1], [1, 0])
    HAS_UNITS: gl.constexpr = RAW.is_bf16() and query.parts[0].dtype.is_fp16()
    if HAS_UNITS:
        largest = gl.zeros([ROWS, _SLAB], gl.bfloat16, LAYOUT)
        for nth in gl.static_range(len(query.parts)):
            raw = _slabs(query.parts[nth], zero, RAW)
            for slab in range(raw.shape[0] + zero):
                pair = [largest, raw.index(slab).load(LAYOUT)]
                largest = gl.inline_asm_elementwise(_LARGER, "=r,r,r", pair, gl.bfloat16, True, 2)
        unit, per_unit = fp16_descale(gl.max(gl.abs(largest.to(gl.float32)), 1))
        query.units.store(unit)
    for nth in gl.static_range(len(query.parts)):
        part = query.parts[nth]
        raw, converted = _slabs(part, zero, RAW), _slabs(part, zero, part.dtype)
        for slab in range(raw.shape[0] + zero):
            values = raw.index(slab).load(LAYOUT)
            if HAS_UNITS:
                values = values.to(gl.float32) * per_unit[:, None]
            barrier()  # two warps may hold the same rows
            converted.index(slab).store(query_as_keys(inputs.cache.format, values, part.dtype))


@gluon.jit
def take_query(
    inputs: Inputs,
    queries: Queries,
    q_tile: QTile,
    staging: gl.tuple,
    step: gl.tensor,
    query: Query,
    ROUTE: gl.constexpr,
    BY_ROW: gl.constexpr,
) -> gl.tensor:
    """The part of `score`: fill `query`, and return its rows' units in the layout BY_ROW."""
    COLUMNS: gl.constexpr = permuted_columns(inputs.cache.format)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, COLUMNS], [4, 8], [4, 1], [1, 0])
    zero = opaque_zero(step)
    raw: gl.tuple = ()
    if ROUTE == "staged":
        stage = pipeline.consumer_wait(staging[0], step)
        for nth in gl.static_range(len(query.parts)):
            raw = raw + (staging[1 + nth].index(stage).load(LAYOUT),)
        _convert(inputs, raw, query, zero, 0)
        fence_async_shared()
        pipeline.consumer_release(staging[0], stage)
    elif ROUTE == "copied":
        _copy(inputs, queries, q_tile, query.parts, zero)
        async_copy.commit_group()
        async_copy.wait_group(0)
        if not inputs.cache.format.is_half and query.parts[0].dtype.primitive_bitwidth == 16:
            barrier()
            _convert_in_place(inputs, query, zero)
        fence_async_shared()
        barrier()
    else:
        for first in gl.static_range(0, queries.block_m, _ROWS):
            row = zero + gl.arange(first, first + _ROWS, gl.SliceLayout(1, LAYOUT))
            rows, raw = query_rows(inputs, queries, q_tile, row[:, None]), ()
            for nth in gl.static_range(len(query.parts)):
                column = gl.arange(0, query.parts[nth].shape[2], gl.SliceLayout(0, LAYOUT))
                raw = raw + (gl.load(rows[nth] + column[None, :], rows[2], 0),)
            _convert(inputs, raw, query, zero, first)
        fence_async_shared()
        barrier()
    if inputs.q.ptr.dtype.element_ty == gl.bfloat16 and query.parts[0].dtype == gl.float16:
        unit = query.units.load(BY_ROW)
    else:
        unit = gl.full(query.units.shape, 1.0, gl.float32, BY_ROW)
    return unit
