"""Queries and tiles of keys, loaded as the planes that the portable kernel multiplies."""

import triton
import triton.language as tl

from foveal.backends.common.codec import (
    interleave_parts,
    unzip,
    widen_query,
)
from foveal.backends.common.mla import Inputs, query_rows, rope_rows
from foveal.backends.common.paged_kv import has_key, key_rows
from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.portable.formats import (
    load_bf16_rope,
    load_group_scale,
    load_planes,
    plane_count,
)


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
    x = interleave_parts(groups[0])
    if len(groups) > 1:
        x = tl.join(
            tl.join(x, interleave_parts(groups[2])),
            tl.join(interleave_parts(groups[1]), interleave_parts(groups[3])),
        )
        x = x.permute(0, 2, 3, 1).reshape(x.shape[0], 4 * x.shape[1])
    return x


@triton.jit
def load_query(
    inputs: Inputs, partition: Partition, segment: Segment, GROUP: tl.constexpr, TYPE: tl.constexpr
) -> tuple:
    """Return the planes of each GROUP latent columns and then of any RoPE part, and the unit."""
    row = tl.arange(0, partition.queries.block_m)[:, None]
    latent, rope, live = query_rows(inputs, partition.queries, segment.q_tile, row)
    parts: tl.tuple = ()
    for start in tl.static_range(0, inputs.rank, GROUP):
        parts = parts + (tl.load(latent + start + tl.arange(0, GROUP)[None, :], live, 0),)
    if inputs.rope:
        parts = parts + (tl.load(rope + tl.arange(0, inputs.rope)[None, :], live, 0),)
    parts, unit = widen_query(parts, inputs.q_fp8, TYPE)
    q: tl.tuple = ()
    for nth in tl.static_range(len(parts)):
        q = q + (
            unzip(
                parts[nth].to(TYPE), plane_count(inputs.cache.format, nth * GROUP == inputs.rank)
            ),
        )
    return q, unit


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
    FORMAT: tl.constexpr = inputs.cache.format
    kv_head = segment.q_tile.kv_head
    rows, live = (
        key_rows(inputs.cache.data, partition.requests, page, position, kv_head),
        has_key(partition.requests, page, position, segment.keys),
    )
    blocks = rows
    if FORMAT.scales_apart:
        blocks = key_rows(inputs.cache.scale, partition.requests, page, position, kv_head)
    keys: tl.tuple = ()
    scales: tl.tuple = ()
    for start in tl.static_range(0, inputs.rank, GROUP):
        keys = keys + (load_planes(rows + start, blocks, live, GROUP, FORMAT, LOAD),)
        if FORMAT.scales_in_row:
            scale_at = rows + (inputs.rank + 4 * start // GROUP)
            scales = scales + (load_group_scale(scale_at, live, LOAD),)
    if inputs.rope:
        rows = rope_rows(inputs.cache, partition.requests, page, position, kv_head)
        if FORMAT.rope_in_bf16:
            rope = load_bf16_rope(rows, live, inputs.rope, LOAD)
        else:
            if FORMAT.scales_apart:
                blocks += inputs.rank // FORMAT.scale_group
            rope = load_planes(rows, blocks, live, inputs.rope, FORMAT, LOAD)
        keys = keys + (rope,)
    return keys, scales
