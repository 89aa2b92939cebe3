"""Copies of a tile's keys or values from their pages into shared memory, by four warps.

A thread takes neighbouring rows, so with pages of 16 it looks up one page a tile. A stretch is as
many of its rows as always share a page. FP8 codes travel in pairs, as int16.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper.api import async_load
from foveal._hopper.copies import make_rows
from foveal._runtime.arguments import View
from foveal._tile.locate import Requests, key_rows, page_of
from foveal.paged.inputs import Inputs, is_read
from foveal.split.partition import Segment


@gluon.jit
def make_tiles(
    inputs: Inputs, STAGES: gl.constexpr, TILE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """[stage, key, column], as the cache stores them."""
    TYPE: gl.constexpr = inputs.k.ptr.dtype.element_ty if inputs.kv_fp8 is None else gl.int16
    return make_rows(STAGES, TILE, inputs.width // (1 if inputs.kv_fp8 is None else 2), TYPE)


@gluon.constexpr_function
def _layout(keys: int, columns: int, copy_bytes: int) -> gl.BlockedLayout:
    """[key, column] of 16-bit elements."""
    lanes = min(columns, 64) * 2 // copy_bytes
    return gl.BlockedLayout(
        [keys * lanes // 128, copy_bytes // 2], [32 // lanes, lanes], [4, 1], [1, 0]
    )


@gluon.constexpr_function
def _stretch(layout: gl.BlockedLayout, page_size: int) -> int:
    return math.gcd(layout.size_per_thread[0], page_size)


@gluon.constexpr_function
def _by_stretch(layout: gl.BlockedLayout, stretch: int) -> gl.SliceLayout:
    """The keys of `layout` as [stretch, key within it]."""
    each, vector = layout.size_per_thread
    rows, lanes = layout.threads_per_warp
    parent = gl.BlockedLayout(
        [each // stretch, stretch, vector], [rows, 1, lanes], [4, 1, 1], [2, 1, 0]
    )
    return gl.SliceLayout(2, parent)


@gluon.jit
def _stretches(
    requests: Requests, tiles: gl.shared_memory_descriptor, tile: gl.tensor, BYTES: gl.constexpr
) -> gl.tensor:
    """The position of each one's first key."""
    TILE: gl.constexpr = tiles.shape[1]
    LAYOUT: gl.constexpr = _layout(TILE, tiles.shape[2], BYTES)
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
    LAYOUT: gl.constexpr = _layout(TILE, COLUMNS, BYTES)
    STRETCH: gl.constexpr = TILE // pages.shape[0]
    position = _stretches(requests, tiles, tile, BYTES)
    firsts = key_rows(cache, requests, pages, position, segment.block.kv_head)
    within = gl.arange(0, STRETCH, gl.SliceLayout(0, _by_stretch(LAYOUT, STRETCH)))
    rows = (firsts[:, None] + (within * cache.stride[1])[None, :]).reshape(TILE)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    rows = gl.multiple_of(rows.to(gl.pointer_type(tiles.dtype))[:, None], [BYTES, BYTES])
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    live = is_read(segment, tile * TILE + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT)))[:, None]
    if inputs.size < inputs.width:
        live &= column < inputs.size * COLUMNS // inputs.width
    async_load(
        tiles.index(stage), rows + column, live, cache_modifier=".cg" if BYTES == 16 else ".ca"
    )
