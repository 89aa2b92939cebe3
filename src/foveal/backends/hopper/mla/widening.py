"""The producer's loop for records that it widens to bfloat16, which are DeepSeek-V4's.

Their scales are powers of two, so bfloat16 holds every value exactly, and the consumers see a plain
16-bit KV tile. With more than 16 rows, decoding once here is cheaper than in both consumers.

Shared memory has no room for codes beside two widened tiles. So they go through registers, and one
half of the columns is loaded while the other is decoded. That hides the L2 cache's latency, and a
prefetch two tiles ahead hides the memory's. A slab is the 64 columns of one scale. Four threads
share a key, each with 16 codes of every slab.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.mla import MlaCache, page_scales_at
from foveal.backends.common.paged_kv import Requests, has_key, key_rows, opaque_zero, tile_pages
from foveal.backends.common.ptx import prefetch
from foveal.backends.common.scheduler import Segment
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.pipeline import async_load, barrier, copy_layout

_KEYS, _SLAB = gl.constexpr(64), gl.constexpr(64)
# More tokens are a prompt's, which share keys in the L2 cache. A prefetch costs them a tenth.
_MOST_PREFETCHING = gl.constexpr(1024)
_WORDS = gl.constexpr(copy_layout(64, True, 32))  # [key, word]
# A thread finds the address of one key, of the two that it and its three neighbours will load.
_LOOKUPS = gl.constexpr(
    gl.DistributedLinearLayout(
        [], [[32, 0], [0, 1], [1, 0], [2, 0], [4, 0]], [[8, 0], [16, 0]], [], [64, 2]
    )
)
_PAIR = (
    " cvt.rn.f16x2.e4m3x2 x, {codes}; mov.b32 {{a, b}}, x; cvt.f32.f16 u, a; cvt.f32.f16 v, b;"
    " cvt.rn.bf16x2.f32 x, v, u; mul.rn.bf16x2 x, x, $5; mov.b32 {{{results}}}, x;"
)
# This goes through float32, which keeps a NaN. A shift of the bits into place would not.
_WIDEN = gl.constexpr(
    "{ .reg .b16 l, h, a, b; .reg .b32 x; .reg .f32 u, v; mov.b32 {l, h}, $4;"
    + _PAIR.format(codes="l", results="$0, $1")
    + _PAIR.format(codes="h", results="$2, $3")
    + " }"
)
# This makes a bfloat16 pair of the e8m0 byte that $2 selects. The maximum gives byte 0 its
# subnormal value, and the multiply-add turns byte 255 from an infinity into a NaN.
_SCALE = gl.constexpr(
    "{ .reg .b32 x, y; prmt.b32 x, $1, 0, $2; shl.b32 x, x, 7; mov.b32 y, 0x00400040;"
    " max.bf16x2 x, x, y; mov.b32 y, 0; fma.rn.bf16x2 $0, x, y, x; }"
)


class _Records(NamedTuple):
    """Where the keys of a KV tile are."""

    rows: gl.tensor
    scales_at: gl.tensor  # the bytes from each row to its scales, or 0 for an absent key


@gluon.jit
def look_up_slots(requests: Requests, segment: Segment, tile: gl.tensor) -> gl.tensor:
    """Return the slots of a tile's keys, which past the segment's end select nothing."""
    keys = gl.minimum(segment.keys, segment.stop * _KEYS)
    key = gl.arange(0, _KEYS, gl.SliceLayout(1, _LOOKUPS))
    return tile_pages(requests, segment.start, keys, tile * _KEYS, key, segment.low)


@gluon.jit
def _locate(cache: MlaCache, requests: Requests, slots: gl.tensor, tile: gl.tensor) -> _Records:
    """Find a tile's keys, and prefetch them into the L2 cache, 64 bytes at a time."""
    rows = key_rows(cache.data, requests, slots, tile * _KEYS, 0, cache.extra)
    scales_at = page_scales_at(requests, slots, tile * _KEYS, cache.stored)
    if requests.size <= _MOST_PREFETCHING:
        nth = gl.arange(0, 2, gl.SliceLayout(0, _LOOKUPS))[None, :]
        for first in gl.static_range(0, 512, 128):
            prefetch(rows[:, None] + 64 * nth + first)
        prefetch(rows[:, None] + gl.where(nth == 0, 512, scales_at[:, None]))
    return _Records(rows, gl.where(has_key(requests, slots, tile * _KEYS, 0), scales_at, 0))


@gluon.jit
def _for_loads(records: _Records) -> _Records:
    BY_KEY: gl.constexpr = gl.SliceLayout(1, _WORDS)
    return _Records(
        gl.convert_layout(records.rows, BY_KEY), gl.convert_layout(records.scales_at, BY_KEY)
    )


@gluon.jit
def _load_half(records: _Records, HALF: gl.constexpr, zero: gl.tensor) -> tuple:
    """Start the loads of half the columns: a word of scales, and then each slab's `[key, word]`.

    Absent keys are zeros. The second half has three slabs, beside the RoPE part. The loads wait for
    `zero`, which is added to their addresses.
    """
    rows, live = records.rows + zero * 16, records.scales_at > 0
    word = gl.arange(0, _SLAB // 4, gl.SliceLayout(0, _WORDS))[None, :]
    words = rows.to(gl.pointer_type(gl.int32))[:, None] + word
    scales = (rows + records.scales_at).to(gl.pointer_type(gl.int32))
    loaded: gl.tuple = (gl.load(scales + HALF, live, 0),)
    for nth in gl.static_range(4 * HALF, 4 + 3 * HALF):
        codes = gl.load(words + _SLAB // 4 * nth, live[:, None], 0, cache_modifier=".cg")
        loaded = loaded + (codes,)
    return loaded


@gluon.jit
def _store_half(tile: gl.shared_memory_descriptor, loaded: gl.tuple, HALF: gl.constexpr) -> None:
    """Decode and scale what `_load_half` returns, and store it in a `[key, column]` tile."""
    for nth in gl.static_range(len(loaded) - 1):
        choice = gl.to_tensor(0x4040 + nth * 0x0101)
        scale = gl.inline_asm_elementwise(_SCALE, "=r,r,r", [loaded[0], choice], gl.int32, True, 1)
        a, b, c, d = gl.inline_asm_elementwise(
            _WIDEN, "=h,=h,=h,=h,r,r", [loaded[1 + nth], scale[:, None]],
            (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 1,
        )  # fmt: skip
        values = gl.join(gl.join(a, c), gl.join(b, d)).reshape(_KEYS, _SLAB)
        tile.slice(_SLAB * (4 * HALF + nth), _SLAB, 1).store(values)


@gluon.jit
def _copy_rope(tile: gl.shared_memory_descriptor, records: _Records, AT: gl.constexpr) -> None:
    """Start the copy of the RoPE columns, which are stored as they are needed, from byte AT on."""
    HALVES: gl.constexpr = copy_layout(_KEYS, True, 16)
    BY_KEY: gl.constexpr = gl.SliceLayout(1, HALVES)
    rows = gl.convert_layout(records.rows + AT, BY_KEY, assert_trivial=True)
    live = gl.convert_layout(records.scales_at > 0, BY_KEY, assert_trivial=True)
    column = gl.arange(0, _SLAB, gl.SliceLayout(0, HALVES))[None, :]
    pointers = rows.to(gl.pointer_type(gl.bfloat16))[:, None] + column
    async_load(tile.slice(AT, _SLAB, 1), pointers, live[:, None], cache_modifier=".cg")


@gluon.jit
def widen_tiles(
    cache: MlaCache,
    requests: Requests,
    segment: Segment,
    slots: gl.tensor,
    pipes: gl.tuple,
    stages: gl.tuple,
    step: gl.tensor,
) -> gl.tensor:
    """Widen a segment's KV tiles, the first of which is in `slots`, and return the next step.

    `pipes` and `stages` are those of KvStages: its pipelines, and its `latent` and `slots` buffers.

    ptxas gives all these loads one scoreboard, so a wait for one half would also wait for any later
    loads. The loads of each half therefore depend on the half before, and barriers keep them ahead
    of its stores.
    """
    ROPE_AT: gl.constexpr = cache.stored.record_rope_at
    second = look_up_slots(requests, segment, segment.first + 1)
    later = look_up_slots(requests, segment, segment.first + 2)
    records = _for_loads(_locate(cache, requests, slots, segment.first))
    low = _load_half(records, 0, 0)
    ahead = _locate(cache, requests, second, segment.first + 1)
    for tile in range(segment.first, segment.stop):
        high = _load_half(records, 1, low[0] & opaque_zero(step))
        after = _locate(cache, requests, later, tile + 2)
        later = look_up_slots(requests, segment, tile + 3 + (later & opaque_zero(step)))
        stage = pipeline.producer_acquire(pipes[0], step)
        buffer = stages[0].index(stage)
        if len(pipes) == 1:
            _copy_rope(buffer, records, ROPE_AT)
        pipeline.producer_commit(pipes[0], stage)
        # The mask needs only some slot for each key that is there.
        stages[1].index(stage).slice(0, _KEYS).store(gl.where(records.scales_at > 0, 0, -1))
        _store_half(buffer, low, 0)
        if len(pipes) == 1:
            barrier()
        else:
            pipeline.arrive(pipes[0].full, stage)
            pipeline.producer_acquire(pipes[1], step)
            _copy_rope(buffer, records, ROPE_AT)
            pipeline.producer_commit(pipes[1], stage)
        records, ahead = _for_loads(ahead), after
        low = _load_half(records, 0, high[0] & opaque_zero(step))
        barrier()
        _store_half(buffer, high, 1)
        pipeline.arrive(pipes[len(pipes) - 1].full, stage)
        step += 1
    return step
