"""The group of four warps that walks a block's run and copies its tiles of keys."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from foveal.backends.common.mla import Inputs, rope_rows
from foveal.backends.common.paged_kv import (
    Requests,
    flag_bad_pages,
    has_key,
    key_rows,
    opaque_zero,
    table_entry,
    tile_pages,
)
from foveal.backends.common.ptx import (
    pdl_launch_dependents,
    pdl_wait_and_fence,
    per_thread,
    prefetch,
)
from foveal.backends.common.scheduler import Cursor, Partition, Segment, next_segment
from foveal.backends.hopper import dequant, pipeline
from foveal.backends.hopper.mla.ladder import TILE_KEYS, Sizes
from foveal.backends.hopper.mla.query import guess_query, make_staging, request_query
from foveal.backends.hopper.pipeline import (
    Mailbox,
    async_load,
    collect,
    copy_layout,
    copy_range,
    copy_rows,
    is_short,
    make_mailbox,
    make_rows,
    post,
)
from foveal.backends.hopper.split_kv import find_own_work_range, prefetch_indices, prefetch_slots

TILE = gl.constexpr(TILE_KEYS)
_BY_KEY = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Keys(NamedTuple):
    """Tiles in shared memory, [stage, key, column], in parts whose widths are powers of two.

    16-bit values keep their type, and codes are int32 words.
    """

    rings: Any  # each has an equal piece of the latent part; the last also has any RoPE part
    latent: Any
    rope: Any  # a tuple of one, or none
    scales: Any  # a tuple: a record's, or MXFP4's factors for each of the parts above
    units: Any  # a tuple of MXFP4's [stage, key], or none
    slots: Any  # a tuple of sparse MLA's [stage, entry], as `_copy_slots` fills it, or none


class Fetched(NamedTuple):
    run: Mailbox  # the first Cursor
    staging: Any  # of queries
    keys: Keys


@gluon.jit
def make_fetched(inputs: Inputs, requests: Requests, sizes: Sizes) -> Fetched:
    """For `fetch` to fill, and one group to release."""
    FORMAT: gl.constexpr = inputs.cache.format
    STAGES: gl.constexpr = sizes.stages
    TYPE: gl.constexpr = inputs.cache.data.ptr.dtype.element_ty if FORMAT.is_half else gl.int32
    PACK: gl.constexpr = 1 if FORMAT.is_half else FORMAT.codes_per_word
    GROUP: gl.constexpr = FORMAT.scale_group
    rope: gl.tuple = ()
    scales: gl.tuple = ()
    units: gl.tuple = ()
    slots: gl.tuple = ()
    first = pipeline.make_pipeline(STAGES, 128 + FORMAT.scales_apart, 1)
    rings: gl.tuple = (first,)
    if sizes.pieces == 2:
        rings = first, pipeline.make_pipeline(STAGES, 128, 1)
    if FORMAT.rope_in_bf16:
        rope = (make_rows(STAGES, TILE, inputs.rope, gl.bfloat16),)
    elif inputs.rope:
        rope = (make_rows(STAGES, TILE, inputs.rope // PACK, TYPE),)
    if FORMAT.scales_in_row:
        scales = (_make_scales(STAGES, inputs.rank // GROUP, gl.float32, [1, 0]),)
    if FORMAT.scales_apart:
        units = (gl.allocate_shared_memory(gl.float32, [STAGES, TILE], _BY_KEY),)
        scales = (_make_scales(STAGES, inputs.rank // GROUP, gl.bfloat16, [0, 1]),)
        if inputs.rope:
            scales = scales + (_make_scales(STAGES, inputs.rope // GROUP, gl.bfloat16, [0, 1]),)
    if requests.pool is not None:
        slots = (gl.allocate_shared_memory(gl.int32, [STAGES, 2 * TILE], _BY_KEY),)
    latent = make_rows(STAGES, TILE, inputs.rank // PACK, TYPE)
    keys = Keys(rings, latent, rope, scales, units, slots)
    return Fetched(make_mailbox(), make_staging(inputs, sizes.query), keys)


@gluon.jit
def _make_scales(
    STAGES: gl.constexpr, COUNT: gl.constexpr, TYPE: gl.constexpr, ORDER: gl.constexpr
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, ORDER)
    return gl.allocate_shared_memory(TYPE, [STAGES, TILE, COUNT], LAYOUT)


@gluon.jit
def in_key_units(x: gl.tensor, keys: Keys, stage: gl.tensor, KEY_AXIS: gl.constexpr) -> gl.tensor:
    """Products or weights times the unit in which each key is decoded, if it has one."""
    if len(keys.units):
        unit = keys.units[0].index(stage).load(gl.SliceLayout(1 - KEY_AXIS, x.type.layout))
        x = (x.to(gl.float32) * gl.expand_dims(unit, 1 - KEY_AXIS)).to(x.dtype)
    return x


@gluon.jit
def piece_of(keys: Keys, stage: gl.tensor, NTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """The latent columns that one of the rings guards."""
    COLUMNS: gl.constexpr = keys.latent.shape[2] // len(keys.rings)
    return keys.latent.index(stage).slice(NTH * COLUMNS, COLUMNS, 1)


@gluon.jit
def is_selected(
    requests: Requests,
    keys: Keys,
    stage: gl.tensor,
    count: gl.tensor,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """Which of some keys of a full stage are there, if its row has `count` entries from here on."""
    slots = keys.slots[0].index(stage).slice(FIRST, COUNT).load(LAYOUT)
    key = gl.arange(FIRST, FIRST + COUNT, LAYOUT)
    return has_key(requests, slots, key, count) & (key < count)


@gluon.jit
def _copy_slots(
    requests: Requests, segment: Segment, tile: gl.tensor, slots: gl.shared_memory_descriptor
) -> None:
    """A tile's slots, for `score`, whose fences would wait for a load from global memory.

    The spare threads copy those of the third tile from here, so that `_look_up` finds them in L1.
    """
    nth = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    at = tile * TILE + nth + 2 * (nth & TILE)
    pointers = table_entry(requests, segment.start, at)
    async_load(slots, pointers, at < segment.keys, cache_modifier=".ca")


@gluon.jit
def receive_run(fetched: Fetched) -> Cursor:
    request, tile, left = collect(fetched.run, 3)
    return Cursor(request, tile, left)


@gluon.jit
def _look_up(requests: Requests, segment: Segment, tile: gl.tensor) -> tuple:
    """A tile's pages, for copies of long rows and of short ones."""
    first = tile * TILE
    if requests.table is not None and requests.page_size % TILE == 0:
        first = per_thread(first)
    return (
        tile_pages(requests, segment.start, segment.keys, first, copy_range(TILE, False)),
        tile_pages(requests, segment.start, segment.keys, first, copy_range(TILE, True)),
    )


@gluon.jit
def _load_scales(
    inputs: Inputs,
    requests: Requests,
    segment: Segment,
    tile: gl.tensor,
    pages: gl.tuple,
    keys: Keys,
) -> tuple:
    """MXFP4's rows of scales have no alignment that cp.async could use."""
    BY_BLOCK: gl.constexpr = gl.SliceLayout(0, copy_layout(TILE, True, 32))
    at = tile * TILE + opaque_zero(tile) + copy_range(TILE, True)
    rows = key_rows(inputs.cache.scale, requests, pages[1], at, segment.q_tile.kv_head)[:, None]
    found: gl.tuple = ()
    for part in gl.static_range(len(keys.scales)):
        block = part * keys.scales[0].shape[2] + gl.arange(0, keys.scales[part].shape[2], BY_BLOCK)
        live = has_key(requests, pages[1], at, segment.keys)
        found = found + (gl.load(rows + block[None, :], live[:, None], 0),)
    return found


@gluon.jit
def _fetch_tile(
    inputs: Inputs,
    requests: Requests,
    segment: Segment,
    tile: gl.tensor,
    pages: gl.tuple,
    keys: Keys,
    step: gl.tensor,
    sizes: Sizes,
) -> None:
    kv_head = segment.q_tile.kv_head
    at = tile * TILE + copy_range(TILE, False), tile * TILE + copy_range(TILE, True)
    live = (
        has_key(requests, pages[0], at[0], segment.keys),
        has_key(requests, pages[1], at[1], segment.keys),
    )
    latent = key_rows(inputs.cache.data, requests, pages[0], at[0], kv_head)
    if inputs.rope:
        FORM: gl.constexpr = 1 if is_short(keys.rope[0].type) else 0
        rope = rope_rows(inputs.cache, requests, pages[FORM], at[FORM], kv_head)
    if inputs.cache.format.scales_apart:
        scales = _load_scales(inputs, requests, segment, tile, pages, keys)
    if sizes.in_flight < sizes.stages:
        if step >= sizes.in_flight:
            pipeline.consumer_wait(keys.rings[0], step - sizes.in_flight)
    for nth in gl.static_range(len(keys.rings)):
        stage = pipeline.producer_acquire(keys.rings[nth], step)
        copy_rows(
            piece_of(keys, stage, nth),
            latent + nth * inputs.cache.rope_at // len(keys.rings),
            live[0],
        )
        if nth == len(keys.rings) - 1 and inputs.rope:
            copy_rows(keys.rope[0].index(stage), rope, live[FORM])
        if inputs.cache.format.scales_in_row:
            records = key_rows(inputs.cache.data, requests, pages[1], at[1], kv_head)
            copy_rows(keys.scales[0].index(stage), records + inputs.rank, live[1])
        if nth == 0 and len(keys.slots):
            _copy_slots(requests, segment, tile, keys.slots[0].index(stage))
        pipeline.producer_commit(keys.rings[nth], stage)
    if inputs.cache.format.scales_apart:
        factors, unit = dequant.split_scales(scales)
        for part in gl.static_range(len(factors)):
            keys.scales[part].index(stage).store(factors[part])
        keys.units[0].index(stage).store(unit)
        pipeline.arrive(keys.rings[0].full, stage)


@gluon.jit
def fetch(
    inputs: Inputs, partition: Partition, tokens: gl.tensor, fetched: Fetched, sizes: Sizes
) -> None:
    """No other group touches global memory before it has received the run from this one."""
    if partition.requests.pool is None:
        prefetch_indices(partition.requests, partition.ctas)
    else:
        row = gl.program_id(0).to(gl.int64) * tokens // partition.ctas
        prefetch_slots(partition.requests, row.to(gl.int32))
    guess_query(inputs, partition, tokens)
    if inputs.cache.format.scale_per_tensor:
        prefetch(inputs.cache.scale)
    pdl_wait_and_fence()
    cursor = find_own_work_range(partition, sizes.has_room)
    post(fetched.run, cursor)
    segments, step = 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        upcoming = _look_up(partition.requests, segment, segment.first)
        request_query(inputs, partition.queries, segment.q_tile, fetched.staging, segments)
        if partition.requests.pool is not None:  # a lookup that goes to memory stalls the copies
            prefetch_slots(partition.requests, cursor.request)
        for tile in range(segment.first, segment.stop):
            pages, upcoming = upcoming, _look_up(partition.requests, segment, tile + 1)
            _fetch_tile(inputs, partition.requests, segment, tile, pages, fetched.keys, step, sizes)
            flag_bad_pages(partition.requests, pages[1])
            step += 1
        segments += 1
    pdl_launch_dependents()
    async_copy.commit_group()
    async_copy.wait_group(0)
