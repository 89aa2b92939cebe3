"""MLA decode in Triton, for NVIDIA, AMD and the interpreter.

Quantised keys are loaded as int16, several codes an element, and taken apart into planes just
before the dots: plane p of n has columns p, p + n and so on. With 16-bit elements the compiler
pipelines the loads and transposes the values with ldmatrix; with 8-bit ones it does neither, and
the kernel takes twice as long.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from foveal._runtime.arguments import is_vectorizable
from foveal._runtime.launch import Launch, Program
from foveal._runtime.target import Target
from foveal._tile.codec import decode_e2m1, decode_e8m0, decode_fp8_pairs
from foveal._tile.locate import key_rows, tile_pages
from foveal._tile.ptx import release_next_kernel, wait_for_previous_kernel
from foveal._tile.queries import mask_scores, place
from foveal._tile.softmax import Softmax, softmax_finish, softmax_step
from foveal.cache import formats
from foveal.mla.inputs import (
    Cache,
    Inputs,
    query_rows,
    rope_rows,
    score_scale,
    value_type,
    widen_query,
)
from foveal.mla.operands import Operands, kernel_arguments, program_of
from foveal.split.merge import early_start, merge_launch
from foveal.split.partials import Results, out_factor, store_lse, store_out, value_scale
from foveal.split.partition import MAX_PROGRAMS, SCAN, Partition, Segment, find_run, next_segment
from foveal.split.schedule import Schedule

_MX_BLOCK = tl.constexpr(formats.MX_BLOCK)
_RECORD_GROUP = tl.constexpr(formats.RECORD_GROUP)


class Tiles(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int  # one more than the tiles in shared memory
    per_processor: int = 1  # programs


def decode_tiles(target: Target, format: formats.Format, load: str) -> Tiles:
    """Only the first rung has been timed. The others are chosen to fit their targets' registers."""
    if format.is_fp8 and load == "native" and target.shared_bytes >= 227 * 1024:
        # H200, 256 x 8192: 350 us. One program of 8 warps: 430 with 128 keys, 510 with 64.
        return Tiles(rows=16, keys=64, num_warps=4, num_stages=3, per_processor=2)
    if load == "bytes":
        return Tiles(rows=16, keys=16, num_warps=4, num_stages=2)
    if target.platform == "cuda":
        keys = 32 if format.is_half and target.shared_bytes < 163 * 1024 else 64
        return Tiles(rows=16, keys=keys, num_warps=8, num_stages=3)
    return Tiles(rows=16, keys=32, num_warps=4, num_stages=2)


@triton.constexpr_function
def _plane_count(kind: str, is_rope: bool) -> int:
    return {"half": 1, "fp8": 2, "fp8_ds_mla": 1 if is_rope else 2, "mxfp4": 4}[kind]


@triton.jit
def _zeros(
    GROUPS: tl.constexpr, PLANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    planes: tl.tuple = ()
    for _ in tl.static_range(PLANES):
        planes = planes + (tl.zeros([ROWS, COLUMNS], tl.float32),)
    groups: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        groups = groups + (planes,)
    return groups


@triton.jit
def _unzip(x: tl.tensor, PLANES: tl.constexpr) -> tuple:
    planes: tl.tuple = (x,)
    if PLANES > 1:
        even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
        planes = (even, odd)
        if PLANES > 2:
            even, odd = _unzip(even, 2), _unzip(odd, 2)
            planes = (even[0], odd[0], even[1], odd[1])
    return planes


@triton.jit
def _zip(planes: tl.tuple) -> tl.tensor:
    x = planes[0]
    if len(planes) == 2:
        x = tl.interleave(x, planes[1])
    elif len(planes) == 4:
        x = tl.interleave(tl.interleave(x, planes[2]), tl.interleave(planes[1], planes[3]))
    return x


@triton.jit
def _whole(groups: tl.tuple) -> tl.tensor:
    """The planes of one group of columns, or of four, as one tensor."""
    x = _zip(groups[0])
    if len(groups) > 1:
        x = tl.join(tl.join(x, _zip(groups[2])), tl.join(_zip(groups[1]), _zip(groups[3])))
        x = x.permute(0, 2, 3, 1).reshape(x.shape[0], 4 * x.shape[1])
    return x


@triton.jit
def _load_query(
    inputs: Inputs, partition: Partition, segment: Segment, GROUP: tl.constexpr, TYPE: tl.constexpr
) -> tuple:
    """Return the planes of each GROUP latent columns and then of any RoPE part, and the unit."""
    row = tl.arange(0, partition.queries.block)[:, None]
    latent, rope, live = query_rows(inputs, partition.queries, segment.block, row)
    parts: tl.tuple = ()
    for start in tl.static_range(0, inputs.rank, GROUP):
        parts = parts + (tl.load(latent + start + tl.arange(0, GROUP)[None, :], live, 0),)
    if inputs.rope:
        parts = parts + (tl.load(rope + tl.arange(0, inputs.rope)[None, :], live, 0),)
    parts, unit = widen_query(parts, inputs.q_fp8, TYPE)
    q: tl.tuple = ()
    for nth in tl.static_range(len(parts)):
        q = q + (
            _unzip(
                parts[nth].to(TYPE), _plane_count(inputs.cache.kind, nth * GROUP == inputs.rank)
            ),
        )
    return q, unit


@triton.jit
def _load_pairs(
    rows: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, LOAD: tl.constexpr
) -> tl.tensor:
    """Bytes as int16. Rows that are not live are zeros, never a stale NaN."""
    pair = tl.arange(0, COUNT)[None, :]
    if LOAD == "bytes":
        low = tl.load(rows[:, None] + 2 * pair, live[:, None], 0).to(tl.int16)
        pairs = low | tl.load(rows[:, None] + 2 * pair + 1, live[:, None], 0).to(tl.int16) << 8
    else:
        pairs = tl.load(rows.to(tl.pointer_type(tl.int16))[:, None] + pair, live[:, None], 0)
    return pairs


@triton.jit
def _load_planes(
    cache: Cache,
    rows: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    COLUMNS: tl.constexpr,
    LOAD: tl.constexpr,
) -> tuple:
    """Some columns of a tile, exactly, as `value_type`. Only MXFP4 has its scales applied."""
    planes: tl.tuple = ()
    if cache.kind == "half":
        planes = (tl.load(rows[:, None] + tl.arange(0, COLUMNS)[None, :], live[:, None], 0.0),)
    elif cache.kind == "mxfp4":
        quads = _load_pairs(rows, live, COLUMNS // 4, LOAD)
        block = tl.arange(0, COLUMNS // 4)[None, :] // (_MX_BLOCK // 4)
        scale = decode_e8m0(tl.load(scales[:, None] + block, live[:, None], 0))
        for shift in tl.static_range(0, 16, 4):
            planes = planes + ((decode_e2m1(quads >> shift) * scale).to(tl.bfloat16),)
    else:
        pairs = _load_pairs(rows, live, COLUMNS // 2, LOAD)
        planes = decode_fp8_pairs(pairs, cache.fp8, LOAD == "native")
        if cache.kind == "fp8_ds_mla":
            planes = (
                planes[0].to(tl.float32).to(tl.bfloat16),
                planes[1].to(tl.float32).to(tl.bfloat16),
            )
    return planes


@triton.jit
def _record_scale(scales: tl.tensor, live: tl.tensor, LOAD: tl.constexpr) -> tl.tensor:
    if LOAD == "bytes":
        nth = tl.arange(0, 4)[None, :]
        bits = tl.load(scales[:, None] + nth, live[:, None], 0).to(tl.int32) << 8 * nth
        scale = tl.sum(bits, 1).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales.to(tl.pointer_type(tl.float32)), live, 0.0)
    return scale[None, :]


@triton.jit
def _load_tile(
    inputs: Inputs,
    partition: Partition,
    segment: Segment,
    page: tl.tensor,
    position: tl.tensor,
    GROUP: tl.constexpr,
    LOAD: tl.constexpr,
) -> tuple:
    """Return the keys, arranged like the query, and the scale that a record has for each group."""
    kv_head = segment.block.kv_head
    rows, live = (
        key_rows(inputs.cache.data, partition.requests, page, position, kv_head),
        position < segment.keys,
    )
    blocks = rows
    if inputs.cache.kind == "mxfp4":
        blocks = key_rows(inputs.cache.scale, partition.requests, page, position, kv_head)
    keys: tl.tuple = ()
    scales: tl.tuple = ()
    for start in tl.static_range(0, inputs.rank, GROUP):
        keys = keys + (_load_planes(inputs.cache, rows + start, blocks, live, GROUP, LOAD),)
        if inputs.cache.kind == "fp8_ds_mla":
            scales = scales + (
                _record_scale(rows + (inputs.rank + 4 * start // GROUP), live, LOAD),
            )
    if inputs.rope:
        rows = rope_rows(inputs.cache, partition.requests, page, position, kv_head)
        if inputs.cache.kind == "fp8_ds_mla":
            rope = (_load_pairs(rows, live, inputs.rope, LOAD).to(tl.bfloat16, bitcast=True),)
        else:
            rope = _load_planes(
                inputs.cache, rows, blocks + inputs.rank // _MX_BLOCK, live, inputs.rope, LOAD
            )
        keys = keys + (rope,)
    return keys, scales


@triton.jit
def _products(q: tl.tuple, keys: tl.tuple, scales: tl.tuple) -> tl.tensor:
    """A record's scales multiply its groups' products, since no 16-bit type holds its keys.

    Otherwise each plane has a sum of its own. As one chain, the dots take 13% longer on an H200.
    """
    zeros = tl.zeros([q[0][0].shape[0], keys[0][0].shape[0]], tl.float32)
    if len(scales):
        total = tl.dot(q[len(scales)][0], keys[len(scales)][0].T)
        for nth in tl.static_range(len(scales)):
            part = tl.dot(q[nth][1], keys[nth][1].T, tl.dot(q[nth][0], keys[nth][0].T))
            total = tl.fma(part, scales[nth], total)
    else:
        for plane in tl.static_range(len(q[0])):
            part = zeros
            for nth in tl.static_range(len(q) - 1, -1, -1):
                part = tl.dot(q[nth][plane], keys[nth][plane].T, part)
            if plane == 0:
                total = part
            else:
                total = tl.fma(total, 1.0, part)  # a plain sum would be folded into the chain
    return total


@triton.jit
def _accumulate(
    totals: tl.tuple, decay: tl.tensor, weights: tl.tensor, keys: tl.tuple, scales: tl.tuple
) -> tuple:
    """Tensor cores truncate as they accumulate, so each tile's sum starts from zero."""
    found: tl.tuple = ()
    for nth in tl.static_range(len(totals)):
        scaled = weights
        if len(scales):
            scaled = (weights * scales[nth]).to(tl.bfloat16)
        planes: tl.tuple = ()
        for plane in tl.static_range(len(totals[nth])):
            added = tl.dot(scaled, keys[nth][plane])
            planes = planes + (tl.fma(totals[nth][plane], decay[:, None], added),)
        found = found + (planes,)
    return found


@triton.jit
def mla_decode_kernel(
    inputs: Inputs, partition: Partition, results: Results, LOAD: tl.constexpr, EARLY: tl.constexpr
) -> None:
    ROWS: tl.constexpr = partition.queries.block
    TILE: tl.constexpr = partition.tile
    TYPE: tl.constexpr = value_type(inputs.cache.kind, inputs.cache.data.ptr.dtype)
    IS_RECORD: tl.constexpr = inputs.cache.kind == "fp8_ds_mla"
    GROUP: tl.constexpr = _RECORD_GROUP if IS_RECORD else inputs.rank
    PLANES: tl.constexpr = _plane_count(inputs.cache.kind, False)
    WEIGHTS: tl.constexpr = tl.float32 if IS_RECORD else TYPE
    if EARLY:
        wait_for_previous_kernel()
        release_next_kernel()
    common_scale, out_scale = score_scale(inputs), value_scale(results)
    key, row = tl.arange(0, TILE), tl.arange(0, ROWS)
    cursor, _ = find_run(partition, tl.arange(0, SCAN), tl.program_id(0))
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        upcoming = tile_pages(
            partition.requests, segment.start, segment.keys, segment.first * TILE, key
        )
        q, unit = _load_query(inputs, partition, segment, GROUP, TYPE)
        scale = (tl.full([ROWS], 1.0, tl.float32) * unit * common_scale)[:, None]
        token = place(partition.queries, segment.block, row)[0][:, None]
        state = Softmax(
            tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS, TILE], tl.float32)
        )
        totals = _zeros(inputs.rank // GROUP, PLANES, ROWS, GROUP // PLANES)
        for tile in range(segment.first, segment.stop):
            # Looked up a tile ahead, or the pipeliner gives the lookup half of its stages.
            page, first = upcoming, tl.cast(tile, tl.int32) * TILE
            upcoming = tile_pages(
                partition.requests, segment.start, segment.keys, first + TILE, key
            )
            keys, scales = _load_tile(inputs, partition, segment, page, first + key, GROUP, LOAD)
            scores = _products(q, keys, scales) * scale
            scores = mask_scores(
                scores, partition.queries, segment.block, segment.keys, token, first, key[None, :]
            )
            state, weights, decay = softmax_step(state, scores, 1, WEIGHTS)
            totals = _accumulate(totals, decay, weights, keys, scales)
        norm, log2_sum = softmax_finish(state, 1, WEIGHTS)
        factor = (norm * out_factor(results, segment, out_scale))[:, None]
        total, column = _whole(totals) * factor, tl.arange(0, inputs.rank)[None, :]
        store_out(results, partition.queries, segment, row[:, None], column, total)
        store_lse(results, partition.queries, segment, row, log2_sum)


def program(x: Operands, target: Target) -> Program:
    is_aligned = all(is_vectorizable(part) for part in (x.kv, x.kv_rope) if part is not None)
    load = "pairs" if is_aligned else "bytes"
    if is_aligned and target.capability >= 89 and x.format in (formats.FP8, formats.RECORD):
        load = "native"
    tiles, early = decode_tiles(target, x.format, load), early_start(target)
    programs = min(target.processors * tiles.per_processor, MAX_PROGRAMS.value)
    schedule = Schedule(x.demand, tiles.rows, tiles.keys, programs)
    inputs, partition, results = kernel_arguments(x, schedule)
    arguments = inputs, partition, results, tl.constexpr(load), tl.constexpr(bool(early))
    options = {"num_warps": tiles.num_warps, "num_stages": tiles.num_stages, **early}
    attend = Launch(mla_decode_kernel, programs, arguments, options)
    more = f"{tiles.num_warps} warps, {tiles.num_stages} stages"
    return program_of(x, schedule, attend, merge_launch(partition, results, target), more)
