"""Queries and tiles of keys, loaded as the planes that the portable kernel multiplies."""

import triton
import triton.language as tl

from foveal.backends.common.codec import (
    decode_e2m1,
    decode_e8m0,
    decode_fp8_pairs,
    load_pairs,
    unzip,
    widen_query,
    zip_planes,
)
from foveal.backends.common.paged_kv import has_key, key_rows
from foveal.backends.common.scheduler import Partition, Segment
from foveal.cache import formats
from foveal.mla.inputs import Cache, Inputs, query_rows, rope_rows

_MX_BLOCK = tl.constexpr(formats.MX_BLOCK)
RECORD_GROUP = tl.constexpr(formats.RECORD_GROUP)


@triton.constexpr_function
def plane_count(kind: str, is_rope: bool) -> int:
    return {"half": 1, "fp8": 2, "fp8_ds_mla": 1 if is_rope else 2, "mxfp4": 4}[kind]


@triton.jit
def zero_planes(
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
def whole(groups: tl.tuple) -> tl.tensor:
    """The planes of one group of columns, or of four, as one tensor."""
    x = zip_planes(groups[0])
    if len(groups) > 1:
        x = tl.join(
            tl.join(x, zip_planes(groups[2])), tl.join(zip_planes(groups[1]), zip_planes(groups[3]))
        )
        x = x.permute(0, 2, 3, 1).reshape(x.shape[0], 4 * x.shape[1])
    return x


@triton.jit
def load_query(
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
            unzip(parts[nth].to(TYPE), plane_count(inputs.cache.kind, nth * GROUP == inputs.rank)),
        )
    return q, unit


@triton.jit
def _load_pairs(
    rows: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, LOAD: tl.constexpr
) -> tl.tensor:
    return load_pairs(rows[:, None], tl.arange(0, COUNT)[None, :], live[:, None], LOAD)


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
def load_tile(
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
        has_key(partition.requests, page, position, segment.keys),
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
