"""The kernels of `append_kv`. The Hopper back end runs them too.

There is one for MLA's latent keys, one for pages with their scales at the end, and one for a pair
of caches of keys and values. Each loads its new rows, finds their slots, applies RoPE in float32,
and stores the rows in the cache's format.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal import formats
from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.backends.portable.formats import (
    LOADERS,
    PAGE_VALUES,
    Pages,
    load_floats,
    page_and_offset,
    pages_of,
    rows_at,
    scale_rows,
    store_floats,
    store_head,
    store_page_keys,
    store_record,
    store_values,
)
from foveal.formats import Format, Heads
from foveal.ops.append import Append, AppendPair, unpack, unpack_pair
from foveal.runtime.arguments import ERROR_WORD, VECTOR_BYTES, Int64, View, pointer, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.sizes import cdiv, maximum, next_power_of_2
from foveal.runtime.target import Target

# A fused multiply-add would round the rotation differently from the reference.
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
_ROWS = tl.constexpr(_OPTIONS["num_warps"])  # A CTA has a warp for each latent key.
_ROPE = tl.constexpr(formats.ROPE)
_PAIR_VALUES = tl.constexpr(1024)  # in a CTA's keys of a pair: 16 bytes for each thread
_LEAST_WIDTH = 64  # Smaller head dims are not worth binaries of their own.


class Slots(NamedTuple):
    slots: Any  # View [tokens]
    positions: Any  # likewise, or None
    capacity: Any
    errors: Any = ERROR_WORD


def _slots_of(x: Append | AppendPair, capacity: int) -> Slots:
    return Slots(strided(x.slots), strided(x.positions), Int64(capacity))


class Rotation(NamedTuple):
    cos: Any
    sin: Any
    length: Any  # the rows of the tables
    pairs: Any  # of columns that are rotated
    distance: Any  # between the two columns of a pair


def _rotation_of(x: Append | AppendPair) -> Rotation | None:
    if x.cos is None:
        return None
    length, pairs = x.cos.shape
    distance = 1 if x.interleaved else pairs
    return Rotation(strided(x.cos), strided(x.sin), Int64(length), pairs, distance)


@triton.jit
def _has_angles(rotation: Rotation, position: tl.tensor) -> tl.tensor:
    return (position >= 0) & (position < rotation.length)


@triton.jit
def _find_slots(places: Slots, rotation: Rotation, token: tl.tensor, exists: tl.tensor) -> tuple:
    """Return the tokens' slots, their positions, and which are to be written.

    A negative slot is padding. Any other token that cannot be written is reported.
    """
    slot = tl.load(rows_at(places.slots, (token,)), exists, -1).to(tl.int64)
    position, fault = slot, tl.where(slot < places.capacity, 0, faults.SLOTS)
    if rotation is not None:
        position = tl.load(rows_at(places.positions, (token,)), exists, -1).to(tl.int64)
        is_lost = (slot >= 0) & (fault == 0) & ~_has_angles(rotation, position)
        fault = tl.where(is_lost, faults.POSITIONS, fault)
    report(places.errors, fault, token)
    return slot, position, (slot >= 0) & (fault == 0)


@triton.jit
def _rotate(
    x: tl.tensor,
    rows: tl.tensor,
    rotation: Rotation,
    position: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr = 0,
) -> tl.tensor:
    """Apply RoPE to the `live` rows of `x`, which holds the float32 values that start at `rows`.

    The rotated columns begin with FIRST. Each column's partner is loaded from `rows` again.
    """
    column, rows = tl.arange(0, x.shape[1])[None, :] - FIRST, rows + FIRST
    live &= (column >= 0) & (column < 2 * rotation.pairs)
    is_interleaved = rotation.distance == 1
    is_first = tl.where(is_interleaved, column % 2 == 0, column < rotation.pairs)
    partner = tl.where(is_first, column + rotation.distance, column - rotation.distance)
    pair = tl.where(is_interleaved, column // 2, tl.minimum(column, partner)).to(tl.int64)
    cos = tl.load(rows_at(rotation.cos, (position, pair)), live, 0.0).to(tl.float32)
    sin = tl.load(rows_at(rotation.sin, (position, pair)), live, 0.0).to(tl.float32)
    own, other = x * cos, tl.load(rows + partner, live, 0.0).to(tl.float32) * sin
    return tl.where(live, tl.where(is_first, own - other, own + other), x)


# One cache.


class Keys(NamedTuple):
    """The two parts of latent keys. One binary serves parts that are joined and parts apart."""

    latent: View
    rope: View | None
    rope_at: Any  # the column of `rope` at which the RoPE part starts


@triton.jit
def append_kernel(
    kv: Keys,
    scale: View,
    new: Keys,
    places: Slots,
    rotation: Rotation,
    sizes: tl.tuple,
    LATENT: tl.constexpr,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    keys, heads, page_size = sizes
    key = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]
    token, head = (key // heads).to(tl.int64), (key % heads).to(tl.int64)
    # The new rows are loaded first, so that these loads do not wait for the slots.
    latent = load_floats(rows_at(new.latent, (token, head)), key < keys, LATENT)
    if new.rope is not None:
        source = rows_at(new.rope, (token, head)) + new.rope_at
        rope = load_floats(source, key < keys, _ROPE)
    slot, position, live = _find_slots(places, rotation, token, key < keys)
    if rotation is not None:
        rope = _rotate(rope, source, rotation, position, live)

    place = slot // page_size, slot % page_size, head
    if FORMAT.scales_in_row:
        store_record(rows_at(kv.latent, place), latent, rope, live, FORMAT, RULE)
    else:
        latent_scale, rope_scale = scale, scale
        if FORMAT.scales_apart:
            latent_scale = rows_at(scale, place)
            rope_scale = latent_scale + LATENT // FORMAT.scale_group
        store_values(rows_at(kv.latent, place), latent_scale, latent, live, FORMAT, RULE)
        if new.rope is not None:
            rope_rows = rows_at(kv.rope, place) + kv.rope_at
            store_values(rope_rows, rope_scale, rope, live, FORMAT, RULE)


def _keys(x: Append, latent: torch.Tensor, rope: torch.Tensor | None, latent_columns: int) -> Keys:
    if x.width == x.latent:
        return Keys(rows(latent), None, None)
    if rope is None:
        return Keys(rows(latent), rows(latent), Int64(latent_columns, VECTOR_BYTES))
    return Keys(rows(latent), rows(rope), Int64(0, VECTOR_BYTES))


def _latents_program(x: Append, format: Format, rule: str | None) -> Program:
    keys, rotation = x.new.shape[:2].numel(), _rotation_of(x)
    scale = scale_rows(x.scale) if format.traits.scales_apart else pointer(x.scale)
    if rotation is not None:
        rotation = rotation._replace(pairs=tl.constexpr(formats.ROPE // 2))
    arguments = (
        _keys(x, x.kv, x.kv_rope, format.stored_width(x.latent)),
        scale,
        _keys(x, x.new, x.new_rope, x.latent),
        _slots_of(x, x.kv.shape[:2].numel()),
        rotation,
        (keys, x.new.shape[1], Int64(maximum(x.kv.shape[1], 1))),
        tl.constexpr(x.latent), format.constexpr, tl.constexpr(rule),
    )  # fmt: skip
    launch = Launch(append_kernel, cdiv(keys, _ROWS.value), arguments, _OPTIONS)
    return Program((launch,), tiles=lambda: f"{_ROWS.value} keys a CTA")


@triton.jit
def append_keys_kernel(
    pages: Pages,
    new: View,
    places: Slots,
    rotation: Rotation,
    count: tl.tensor,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    source = rows_at(new, (token,))
    keys = load_floats(source, token < count, pages.head_dim)  # This does not wait for the slots.
    slot, position, live = _find_slots(places, rotation, token, token < count)
    if rotation is not None:
        keys = _rotate(keys, source, rotation, position, live, pages.format.record_latent)
    store_page_keys(pages, page_and_offset(pages, slot.to(tl.int32)), keys, live, RULE)


def _pages_program(x: Append, format: Format, rule: str | None) -> Program:
    keys, block = x.new.shape[0], PAGE_VALUES // x.width
    arguments = (
        pages_of(x.kv, format),
        rows(x.new.flatten(1)),
        _slots_of(x, x.kv.shape[:2].numel()),
        _rotation_of(x),
        keys, tl.constexpr(rule or "ceil"), tl.constexpr(block),
    )  # fmt: skip
    launch = Launch(append_keys_kernel, cdiv(keys, block), arguments, _OPTIONS)
    return Program((launch,), tiles=lambda: f"{block} keys a CTA")


def append_kv(call: Append, target: Target) -> Program:
    x, found = unpack(call)
    found.require_loader("kv", LOADERS)
    if not x.new.numel():
        return Program(())
    program = _pages_program if found.traits.scales_at_page_end else _latents_program
    return program(x, found, found.scale_rule(x.scale_rule))


# A cache of keys and a cache of values.


class Part(NamedTuple):
    """The new keys, values or queries, and where they are written."""

    new: Any  # View [requests, tokens, heads, size]
    out: Any  # View: the cache, or the rotated queries
    scale: Any  # View [heads], or for int4 [pages, page size, heads]; or None
    calibration: Any  # View [2, heads, size], or None
    format: Any  # constexpr
    count: Any  # of rows
    tokens: Any  # of a request
    heads: Any


class Places(NamedTuple):
    """Where new tokens go: to `slots`, or else after `kv_lens`, through any block `table`."""

    slots: Any  # Slots
    kv_lens: Any
    table: Any
    pages: Any
    page_size: Any
    room: Any  # the most that one of the `kv_lens` may be


@triton.jit
def _own_rows(part: Part, cta: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Return the (request, token, head) of a CTA's rows, and which of them exist."""
    row = cta * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // part.heads, (row % part.heads).to(tl.int64)
    request = (token // part.tokens).to(tl.int64)
    return (request, (token % part.tokens).to(tl.int64), head), row < part.count


@triton.jit
def _length(places: Places, request: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(rows_at(places.kv_lens, (request,)), live, 0).to(tl.int64)


@triton.jit
def _locate(places: Places, rotation: Rotation, index: tl.tuple, live: tl.tensor) -> tuple:
    """Return the (page, offset, head) of rows, their positions, and which have a place."""
    if places.kv_lens is None:
        slot, position, live = _find_slots(places.slots, rotation, index[0], live)
        page, offset = slot // places.page_size, slot % places.page_size
    else:
        # The attention kernel that follows reports a bad length. The host has checked that the RoPE
        # tables have a row for every key.
        length = _length(places, index[0], live)
        live &= (length >= 0) & (length <= places.room)
        page, offset, position = index[0], length + index[1], length + index[1]
        if places.table is not None:
            entry = rows_at(places.table, (index[0], position // places.page_size))
            page, offset = tl.load(entry, live, 0).to(tl.int64), position % places.page_size
            is_bad = live & ((page < 0) | (page >= places.pages))
            report(places.slots.errors, tl.where(is_bad, faults.BLOCK_TABLE, 0), index[0])
            live &= ~is_bad
    return (page, offset, index[2]), position, live


@triton.jit
def _store(part: Part, place: tl.tuple, x: tl.tensor, live: tl.tensor, inside: tl.tensor) -> None:
    """Store the `live` rows' columns that are `inside` the head. An int4 head has no others."""
    FORMAT: tl.constexpr = part.format
    if part.scale is None:
        store_floats(rows_at(part.out, place), x, live & inside)
    elif FORMAT.has_int4_codes:
        scale = rows_at(part.scale, place)
        store_head(rows_at(part.out, place), scale, x, live, part.calibration, place[2])
    else:
        scale = rows_at(part.scale, (place[2],))
        store_values(rows_at(part.out, place), scale, x, live & inside, FORMAT, None)


@triton.jit
def append_pair_kernel(
    k: Part,
    v: Part,
    q: Part,
    places: Places,
    rotation: Rotation,
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    """The first CTAs take keys and their values, and the rest take queries."""
    ROWS: tl.constexpr = _PAIR_VALUES // WIDTH
    size, v_size, key_ctas, q_step = sizes
    cta, inside = tl.program_id(0), tl.arange(0, WIDTH)[None, :] < size
    if cta < key_ctas:
        index, exists = _own_rows(k, cta, ROWS)
        # The new rows are loaded first, so that these loads do not wait for the places.
        keys = load_floats(rows_at(k.new, index), exists & inside, WIDTH)
        in_v = tl.arange(0, WIDTH)[None, :] < v_size
        values = load_floats(rows_at(v.new, index), exists & in_v, WIDTH)
        place, position, live = _locate(places, rotation, index, exists)
        if rotation is not None:
            keys = _rotate(keys, rows_at(k.new, index), rotation, position, live)
        _store(k, place, keys, live, inside)
        _store(v, place, values, live, in_v)
    elif q.new is not None:  # Triton 3.6 cannot compare a tuple that holds a None.
        index, exists = _own_rows(q, cta - key_ctas, ROWS)
        length, source = _length(places, index[0], exists), rows_at(q.new, index)
        x = load_floats(source, exists & inside, WIDTH)
        is_sound = (length >= 0) & (length <= places.room)
        is_lost = exists & is_sound & ~_has_angles(rotation, length + (q.tokens - 1) * q_step)
        report(places.slots.errors, tl.where(is_lost, faults.COS, 0), index[0])
        x = _rotate(x, source, rotation, length + index[1] * q_step, exists & is_sound & ~is_lost)
        x = tl.where(is_lost, float("nan"), x)
        _store(q, index, x, exists, inside)


def _part(new: torch.Tensor, out: Heads) -> Part:
    data, scale, format, calibration = out
    if format is not None:
        scale = strided(scale)
    elif scale is not None:
        scale = View(pointer(scale), (Int64(scale.stride(0) if scale.numel() > 1 else 0),))
    codec = scale, rows(calibration), formats.format_of(data, format).constexpr
    return Part(rows(new), rows(data), *codec, new.shape[:3].numel(), *new.shape[1:3])


def append_pair(call: AppendPair, target: Target) -> Program:
    x = unpack_pair(call)
    (keys, values), (pages, page_size) = x.caches, x.k_cache.shape[:2]
    size, v_size = keys.size, values.size
    width = maximum(next_power_of_2(maximum(size, v_size)), _LEAST_WIDTH)
    block = _PAIR_VALUES.value // width
    k, v, q = _part(x.k, keys), _part(x.v, values), Part(None, None, None, None, None, 0, 0, 0)
    if x.q is not None:
        q = _part(x.q, Heads(x.rotated_q, None))
    key_ctas = cdiv(k.count, block)
    ctas = key_ctas + cdiv(q.count, block)
    if not ctas:
        return Program(())
    places = Places(
        _slots_of(x, pages * page_size), strided(x.kv_lens), strided(x.table),
        Int64(pages), Int64(maximum(page_size, 1)), Int64(x.most_keys - x.k.shape[1]),
    )  # fmt: skip
    arguments = (
        k, v, q, places,
        _rotation_of(x),
        (Int64(size, formats.HEAD_STEP), Int64(v_size, formats.HEAD_STEP), key_ctas, x.q_step),
        tl.constexpr(width),
    )  # fmt: skip
    launch = Launch(append_pair_kernel, ctas, arguments, _OPTIONS)
    return Program((launch,), tiles=lambda: f"{block} new keys a CTA")
