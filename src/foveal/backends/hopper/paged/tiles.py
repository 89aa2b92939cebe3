"""Copies of a tile's keys or values from their pages into shared memory.

A thread takes neighbouring rows, so with pages of 16 it looks up one page a tile. A stretch is as
many of its rows as always share a page. FP8 codes travel in pairs, as int16.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.paged import Inputs, is_read
from foveal.backends.common.paged_kv import Requests, flag_bad_pages, key_rows, page_of, table_entry
from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.hopper.pipeline import async_load, make_rows
from foveal.runtime.arguments import View

_WARM_TILES = gl.constexpr(16)


class Sizes(NamedTuple):
    """Constexprs."""

    stages: Any
    copy_bytes: Any  # that one cp.async takes of the cache
    can_copy_query: Any  # it has 16 bits, and is aligned for cp.async
    holds_query: Any  # in registers


@gluon.jit
def make_tiles(
    inputs: Inputs, partition: Partition, STAGES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """[stage, key, head of the bundle x column], as the cache stores them."""
    TYPE: gl.constexpr = inputs.k.ptr.dtype.element_ty if inputs.kv_fp8 is None else gl.int16
    COLUMNS: gl.constexpr = inputs.width // (1 if inputs.kv_fp8 is None else 2)
    return make_rows(STAGES, partition.block_n, partition.queries.packed_heads * COLUMNS, TYPE)


@gluon.constexpr_function
def _layout(keys: int, columns: int, copy_bytes: int, warps: int) -> gl.BlockedLayout:
    """[key, column] of 16-bit elements."""
    lanes = max(min(columns, 64) * 2 // copy_bytes, 32 * warps // keys)
    each = keys * lanes // (32 * warps)
    return gl.BlockedLayout([each, copy_bytes // 2], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def _stretch(layout: gl.BlockedLayout, page_size: int) -> int:
    return math.gcd(layout.size_per_thread[0], page_size)


@gluon.constexpr_function
def _by_stretch(layout: gl.BlockedLayout, stretch: int) -> gl.SliceLayout:
    """The keys of `layout` as [stretch, key within it]."""
    each, vector = layout.size_per_thread
    rows, lanes = layout.threads_per_warp
    parent = gl.BlockedLayout(
        [each // stretch, stretch, vector],
        [rows, 1, lanes],
        [layout.warps_per_cta[0], 1, 1],
        [2, 1, 0],
    )
    return gl.SliceLayout(2, parent)


@gluon.jit
def _stretches(
    requests: Requests, tiles: gl.shared_memory_descriptor, tile: gl.tensor, BYTES: gl.constexpr
) -> gl.tensor:
    """The position of each one's first key."""
    TILE: gl.constexpr = tiles.shape[1]
    LAYOUT: gl.constexpr = _layout(TILE, tiles.shape[2], BYTES, gl.num_warps())
    STRETCH: gl.constexpr = _stretch(LAYOUT, requests.page_size)
    nth = gl.arange(0, TILE // STRETCH, gl.SliceLayout(1, _by_stretch(LAYOUT, STRETCH)))
    return tile * TILE + nth * STRETCH


@gluon.jit
def look_up(
    requests: Requests,
    segment: Segment,
    tiles: gl.shared_memory_descriptor,
    tile: gl.tensor,
    BYTES: gl.constexpr,
) -> gl.tensor:
    """The page of each stretch of a tile. A copy takes so many BYTES."""
    position = _stretches(requests, tiles, tile, BYTES)
    return page_of(requests, segment.start, position, position < segment.keys)


@gluon.jit
def make_sink() -> gl.shared_memory_descriptor:
    """For `warm_table` to copy into. Nothing reads it."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    return gl.allocate_shared_memory(gl.int32, [THREADS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def warm_table(
    partition: Partition, segment: Segment, tile: gl.tensor, sink: gl.shared_memory_descriptor
) -> None:
    """Every so often, bring the table's entries for the next tiles into the L1 cache.

    A lookup that misses it holds up the copies, which costs up to a third of the bandwidth. A
    prefetch instruction does not fill that cache, and a load would have to be waited for.
    """
    if partition.requests.table is not None:
        if (tile - segment.first) % _WARM_TILES == 0:
            PAGE: gl.constexpr = partition.requests.page_size
            stop = gl.minimum(
                gl.minimum(tile + 2 * _WARM_TILES, segment.stop) * partition.block_n, segment.keys
            )
            last = ((stop - 1).to(gl.uint32) // PAGE).to(gl.int32)
            sector = gl.arange(0, sink.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            nth = ((tile * partition.block_n).to(gl.uint32) // PAGE).to(gl.int32) + 8 * sector
            pointers = table_entry(partition.requests, segment.start, gl.minimum(nth, last))
            async_load(
                sink, pointers, (nth < last + 8) & (tile < segment.stop), cache_modifier=".ca"
            )


@gluon.jit
def watch_tile(
    requests: Requests,
    segment: Segment,
    tiles: gl.shared_memory_descriptor,
    tile: gl.tensor,
    pages: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """`flag_bad_pages` for those of `look_up`. Pages behind a window may be anything."""
    STRETCH: gl.constexpr = tiles.shape[1] // pages.shape[0]
    flag_bad_pages(
        requests, pages, _stretches(requests, tiles, tile, BYTES) + STRETCH > segment.low
    )


@gluon.jit
def copy_tile(
    inputs: Inputs,
    cache: View,
    requests: Requests,
    segment: Segment,
    tiles: gl.shared_memory_descriptor,
    stage: gl.tensor,
    tile: gl.tensor,
    pages: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """What the segment does not read becomes zeros: a stale NaN would survive a weight of zero."""
    TILE: gl.constexpr = tiles.shape[1]
    COLUMNS: gl.constexpr = tiles.shape[2]
    LAYOUT: gl.constexpr = _layout(TILE, COLUMNS, BYTES, gl.num_warps())
    STRETCH: gl.constexpr = TILE // pages.shape[0]
    position = _stretches(requests, tiles, tile, BYTES)
    HEAD: gl.constexpr = inputs.width // (1 if inputs.kv_fp8 is None else 2)  # its columns
    firsts = key_rows(cache, requests, pages, position, segment.q_tile.kv_head * (COLUMNS // HEAD))
    within = gl.arange(0, STRETCH, gl.SliceLayout(0, _by_stretch(LAYOUT, STRETCH)))
    rows = (firsts[:, None] + (within * cache.stride[1])[None, :]).reshape(TILE)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    heads = (rows + column // HEAD * cache.stride[2]).to(gl.pointer_type(tiles.dtype))
    pointers = gl.multiple_of(heads, [BYTES, BYTES]) + column % HEAD
    key = gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
    page = gl.broadcast(pages[:, None], within[None, :])[0].reshape(TILE)
    page = gl.convert_layout(page, key.type.layout, assert_trivial=True)
    live = is_read(requests, segment, page, tile * TILE + key)[:, None]
    if inputs.size < inputs.width:
        live &= column % HEAD < inputs.size * HEAD // inputs.width
    async_load(tiles.index(stage), pointers, live, cache_modifier=".cg" if BYTES == 16 else ".ca")
