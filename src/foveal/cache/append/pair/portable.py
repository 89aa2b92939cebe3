"""The kernel that appends keys and values, for both kernel back ends."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.cache import formats, layouts
from foveal.cache.append import tokens
from foveal.cache.append.pair.operands import Operands
from foveal.cache.append.tokens import Rotation, find_slots, has_angles, rotate, rows_at
from foveal.runtime.arguments import Int64, Pointer, View, rows, strided
from foveal.runtime.launch import Launch, Program

_VALUES = tl.constexpr(1024)  # of a program's keys: 16 bytes for each thread
_LEAST_WIDTH = 64  # smaller heads are not worth binaries of their own


class Part(NamedTuple):
    """Keys, values or queries."""

    new: Any  # View [requests, tokens, heads, size]
    out: Any  # View: the cache, or the rotated queries
    scale: Any  # View [heads], or None
    count: Any  # of rows
    tokens: Any  # of a request
    heads: Any


class Places(NamedTuple):
    """With views of the slots, or else of `kv_lens` and perhaps `table`."""

    slots: Any  # Slots
    kv_lens: Any
    table: Any
    pages: Any
    page_size: Any
    room: Any  # the most that one of the `kv_lens` may be


@triton.jit
def _own_rows(part: Part, program: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Return the (request, token, head) of a program's rows, and which of them exist."""
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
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
        slot, position, live = find_slots(places.slots, rotation, index[0], live)
        page, offset = slot // places.page_size, slot % places.page_size
    else:  # attention follows, and reports a bad length. The tables have a row for every key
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
def _store(
    part: Part, place: tl.tuple, x: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> None:
    if part.scale is None:
        layouts.store_floats(rows_at(part.out, place), x, live)
    else:
        scale = rows_at(part.scale, (place[2],))
        layouts.store_values(rows_at(part.out, place), scale, x, live, FORMAT, None)


@triton.jit
def append_pair_kernel(
    k: Part,
    v: Part,
    q: Part,
    places: Places,
    rotation: Rotation,
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """The first programs take keys and their values, and the rest take queries."""
    ROWS: tl.constexpr = _VALUES // WIDTH
    size, key_programs, q_step = sizes
    program, inside = tl.program_id(0), tl.arange(0, WIDTH)[None, :] < size
    if program < key_programs:
        index, exists = _own_rows(k, program, ROWS)
        # These loads do not wait for the places.
        keys = layouts.load_floats(rows_at(k.new, index), exists & inside, WIDTH)
        values = layouts.load_floats(rows_at(v.new, index), exists & inside, WIDTH)
        place, position, live = _locate(places, rotation, index, exists)
        if rotation is not None:
            keys = rotate(keys, rows_at(k.new, index), rotation, position, live)
        _store(k, place, keys, live & inside, FORMAT)
        _store(v, place, values, live & inside, FORMAT)
    elif q.new is not None:  # Triton 3.6 cannot compare a tuple that holds a None
        index, exists = _own_rows(q, program - key_programs, ROWS)
        length, source = _length(places, index[0], exists), rows_at(q.new, index)
        x = layouts.load_floats(source, exists & inside, WIDTH)
        is_sound = (length >= 0) & (length <= places.room)
        is_lost = exists & is_sound & ~has_angles(rotation, length + (q.tokens - 1) * q_step)
        report(places.slots.errors, tl.where(is_lost, faults.COS, 0), index[0])
        x = rotate(x, source, rotation, length + index[1] * q_step, exists & is_sound & ~is_lost)
        x = tl.where(is_lost, float("nan"), x)
        _store(q, index, x, exists & inside, FORMAT)


def program(x: Operands, slot_of: Callable[[str], int]) -> Program:
    """`slot_of` finds a field of `x` among the operands of the op that runs the program."""

    def part(new: str, out: str, scale_name: str = "") -> Part:
        shape, scale = getattr(x, new).shape, getattr(x, scale_name, None)
        if scale is not None:
            stride = Int64(scale.stride(0) if scale.numel() > 1 else 0)
            scale = View(Pointer(slot_of(scale_name), torch.float32), (stride,))
        source, target = (rows(slot_of(name), getattr(x, name)) for name in (new, out))
        return Part(source, target, scale, shape[:3].numel(), *shape[1:3])

    def index(name: str) -> View | None:
        return None if getattr(x, name) is None else strided(slot_of(name), getattr(x, name))

    pages, page_size, _, size = x.k_cache.shape
    width = max(triton.next_power_of_2(size), _LEAST_WIDTH)
    block = _VALUES.value // width
    k, v = part("k", "k_cache", "k_scale"), part("v", "v_cache", "v_scale")
    q = Part(None, None, None, 0, 0, 0) if x.q is None else part("q", "rotated_q")
    key_programs = triton.cdiv(k.count, block)
    programs = key_programs + triton.cdiv(q.count, block)
    if not programs:
        return Program(())
    places = Places(
        tokens.slots_of(x, slot_of, pages * page_size), index("kv_lens"), index("table"),
        Int64(pages), Int64(max(page_size, 1)), Int64(x.most_keys - x.k.shape[1]),
    )  # fmt: skip
    arguments = (
        k, v, q, places,
        tokens.rotation_of(x, slot_of, x.interleaved),
        (Int64(size, formats.HEAD_STEP), key_programs, x.q_step),
        tl.constexpr(width), tl.constexpr(formats.format_of(x.k_cache, None).name),
    )  # fmt: skip
    launch = Launch(append_pair_kernel, programs, arguments, tokens.COMPILER_OPTIONS)
    return Program((launch,), tiles=f"{block} new keys a program")
