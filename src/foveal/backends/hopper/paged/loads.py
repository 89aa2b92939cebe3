"""Copies of K and V tiles from their pages into shared memory, for both of Hopper's paged kernels.

The m128 kernel uses them only where TMA cannot read the cache.

The copies use `cp.async`, which unlike TMA can gather rows from any pages and fill others with
zeros. A thread copies neighbouring keys, so with pages of 16 it looks up only one page for each KV
tile. Those of its keys that always share a page are called a stretch, and there is one lookup for
each stretch. Codes are copied as int16: two of FP8, or four of int4.

For each KV tile a kernel calls `look_up_pages` at least a tile ahead, and then `copy_kv_tile` for K
and for V, `flag_tile_pages` and `prefetch_table`. Throughout, `tile` is the index of a KV tile in
its request, `buffer` holds all stages of K or of V, and BYTES is the size of one `cp.async`.
Where int4 stands beside FP8, the lookups take the narrower buffer, whose layout both copies follow.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.paged import PagedInputs, is_loaded, mask_padding
from foveal.backends.common.paged_kv import Requests, flag_bad_pages, key_rows, page_of, table_entry
from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.hopper.pipeline import async_load, make_rows

_PREFETCH_INTERVAL = gl.constexpr(16)  # the KV tiles between two prefetches of the page table


@gluon.jit
def make_kv_buffer(
    inputs: PagedInputs, partition: Partition, STAGES: gl.constexpr, IS_V: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocate [stage, key, packed head x column] for K or V, in the format of the cache."""
    TYPE: gl.constexpr = inputs.k.ptr.dtype.element_ty if inputs.k_parts == 1 else gl.int16
    COLUMNS: gl.constexpr = (
        inputs.v_width // inputs.v_parts if IS_V else inputs.width // inputs.k_parts
    )
    return make_rows(STAGES, partition.block_n, partition.queries.packed_heads * COLUMNS, TYPE)


# Which thread copies which keys.


@gluon.constexpr_function
def _copy_layout(block_n: int, columns: int, copy_bytes: int, warps: int) -> gl.BlockedLayout:
    """Return the [key, column] layout of a copy of 16-bit elements."""
    lanes = max(min(columns, 64) * 2 // copy_bytes, 32 * warps // block_n)  # that share a key
    each = block_n * lanes // (32 * warps)
    return gl.BlockedLayout([each, copy_bytes // 2], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def _stretch_keys(layout: gl.BlockedLayout, page_size: int) -> int:
    return math.gcd(layout.size_per_thread[0], page_size)


@gluon.constexpr_function
def _by_stretch(layout: gl.BlockedLayout, stretch: int) -> gl.SliceLayout:
    """Return the layout of the same keys as [stretch, key within it]."""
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
def _stretch_starts(
    requests: Requests,
    buffer: gl.shared_memory_descriptor,
    tile: gl.tensor,
    BYTES: gl.constexpr,
    SPREAD: gl.constexpr = False,
) -> gl.tensor:
    """Return the position of the first key of each stretch of a KV tile.

    A thread has those that it copies, or with SPREAD, only one.
    """
    BLOCK_N: gl.constexpr = buffer.shape[1]
    LAYOUT: gl.constexpr = _copy_layout(BLOCK_N, buffer.shape[2], BYTES, gl.num_warps())
    STRETCH: gl.constexpr = _stretch_keys(LAYOUT, requests.page_size)
    OWN: gl.constexpr = gl.SliceLayout(1, _by_stretch(LAYOUT, STRETCH))
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    nth = gl.arange(0, BLOCK_N // STRETCH, ONE_EACH if SPREAD else OWN)
    return tile * BLOCK_N + nth * STRETCH


# The page table.


@gluon.jit
def look_up_pages(
    requests: Requests,
    segment: Segment,
    buffer: gl.shared_memory_descriptor,
    tile: gl.tensor,
    BYTES: gl.constexpr,
    SPREAD: gl.constexpr = False,
) -> gl.tensor:
    """Return the page of each stretch of a KV tile. SPREAD saves registers with small pages."""
    position = _stretch_starts(requests, buffer, tile, BYTES, SPREAD)
    return page_of(requests, segment.start, position, position < segment.keys)


@gluon.jit
def share_pages(
    requests: Requests, buffer: gl.shared_memory_descriptor, pages: gl.tensor, BYTES: gl.constexpr
) -> gl.tensor:
    """Pass pages that were looked up with SPREAD to the threads that copy from them."""
    return gl.convert_layout(pages, _stretch_starts(requests, buffer, 0, BYTES).type.layout)


@gluon.jit
def make_prefetch_buffer() -> gl.shared_memory_descriptor:
    """Allocate the destination of the copies of `prefetch_table`. Nothing reads it."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    return gl.allocate_shared_memory(gl.int32, [THREADS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def prefetch_table(
    partition: Partition, segment: Segment, tile: gl.tensor, unread: gl.shared_memory_descriptor
) -> None:
    """Every few KV tiles, bring the page table's next entries into the L1 cache.

    A lookup that misses the L1 holds up the copies, which costs up to a third of the bandwidth. A
    prefetch instruction does not fill that cache, and a load would have to be waited for. So each
    thread copies one entry of a 32-byte sector into the `unread` buffer, with `cp.async.ca`.
    """
    if partition.requests.table is not None:
        if (tile - segment.first) % _PREFETCH_INTERVAL == 0:
            PAGE: gl.constexpr = partition.requests.page_size
            stop_tile = gl.minimum(tile + 2 * _PREFETCH_INTERVAL, segment.stop)
            stop = gl.minimum(stop_tile * partition.block_n, segment.keys)
            last = ((stop - 1).to(gl.uint32) // PAGE).to(gl.int32)
            LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
            sector = gl.arange(0, unread.shape[0], LAYOUT)
            nth = ((tile * partition.block_n).to(gl.uint32) // PAGE).to(gl.int32) + 8 * sector
            pointers = table_entry(partition.requests, segment.start, gl.minimum(nth, last))
            live = (nth < last + 8) & (tile < segment.stop)
            async_load(unread, pointers, live, cache_modifier=".ca")


@gluon.jit
def flag_tile_pages(
    requests: Requests,
    segment: Segment,
    buffer: gl.shared_memory_descriptor,
    tile: gl.tensor,
    pages: gl.tensor,
    BYTES: gl.constexpr,
    SPREAD: gl.constexpr = False,
) -> None:
    """Set the fault flag if one of a KV tile's `pages` is bad. Those before a window may be."""
    STRETCH: gl.constexpr = buffer.shape[1] // pages.shape[0]
    is_needed = _stretch_starts(requests, buffer, tile, BYTES, SPREAD) + STRETCH > segment.low
    flag_bad_pages(requests, pages, is_needed)


# The copy.


@gluon.jit
def copy_kv_tile(
    inputs: PagedInputs,
    IS_V: gl.constexpr,
    requests: Requests,
    segment: Segment,
    buffer: gl.shared_memory_descriptor,
    like: gl.shared_memory_descriptor,
    stage: gl.tensor,
    tile: gl.tensor,
    pages: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """Start copying a tile of K or V from its `pages`, which were looked up for `like`.

    Keys that the segment does not load, and the columns that pad the head dim, become zeros. A
    stale NaN there would survive a probability of zero.
    """
    BLOCK_N: gl.constexpr = buffer.shape[1]
    COLUMNS: gl.constexpr = buffer.shape[2]
    WIDTH: gl.constexpr = inputs.v_width if IS_V else inputs.width
    HEAD: gl.constexpr = WIDTH // (inputs.v_parts if IS_V else inputs.k_parts)  # one head's columns
    LAYOUT: gl.constexpr = _copy_layout(BLOCK_N, like.shape[2], BYTES, gl.num_warps())
    STRETCH: gl.constexpr = BLOCK_N // pages.shape[0]

    # The address of each stretch, of each key, and then of each column of each packed head.
    cache = inputs.v if IS_V else inputs.k
    position = _stretch_starts(requests, like, tile, BYTES)
    firsts = key_rows(cache, requests, pages, position, segment.q_tile.kv_head * (COLUMNS // HEAD))
    within = gl.arange(0, STRETCH, gl.SliceLayout(0, _by_stretch(LAYOUT, STRETCH)))
    rows = (firsts[:, None] + (within * cache.stride[1])[None, :]).reshape(BLOCK_N)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    heads = (rows + column // HEAD * cache.stride[2]).to(gl.pointer_type(buffer.dtype))
    pointers = gl.multiple_of(heads, [BYTES, BYTES]) + column % HEAD

    key = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))
    page = gl.broadcast(pages[:, None], within[None, :])[0].reshape(BLOCK_N)
    page = gl.convert_layout(page, key.type.layout, assert_trivial=True)
    live = is_loaded(requests, segment, page, tile * BLOCK_N + key)[:, None]
    live = mask_padding(inputs, live, column % HEAD, HEAD, IS_V)
    async_load(buffer.index(stage), pointers, live, cache_modifier=".cg" if BYTES == 16 else ".ca")
