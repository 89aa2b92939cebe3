"""The kernel that appends latent keys, for both kernel back ends."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.cache import formats, layouts
from foveal.cache.append import tokens
from foveal.cache.append.operands import Operands
from foveal.cache.append.tokens import Rotation, Slots, find_slots, rotate, rows_at
from foveal.cache.units import byte_rows
from foveal.runtime.arguments import VECTOR_BYTES, Int64, Pointer, View, rows
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors
from foveal.runtime.target import Target

_ROWS = tl.constexpr(tokens.COMPILER_OPTIONS["num_warps"])  # a warp for each key
_ROPE = tl.constexpr(formats.ROPE)
_MX_BLOCK = tl.constexpr(formats.MX_BLOCK)


class Keys(NamedTuple):
    """One binary serves joined and separate parts: they differ only in these values."""

    latent: View
    rope: View | None
    rope_at: Any  # the column of `rope` at which that part starts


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
    # These loads do not wait for the slots.
    latent = layouts.load_floats(rows_at(new.latent, (token, head)), key < keys, LATENT)
    if new.rope is not None:
        source = rows_at(new.rope, (token, head)) + new.rope_at
        rope = layouts.load_floats(source, key < keys, _ROPE)
    slot, position, live = find_slots(places, rotation, token, key < keys)
    if rotation is not None:
        rope = rotate(rope, source, rotation, position, live)

    place = slot // page_size, slot % page_size, head
    if FORMAT == "fp8_ds_mla":
        layouts.store_record(rows_at(kv.latent, place), latent, rope, live, RULE)
    else:
        latent_scale, rope_scale = scale, scale
        if FORMAT == "mxfp4":
            latent_scale = rows_at(scale, place)
            rope_scale = latent_scale + LATENT // _MX_BLOCK
        layouts.store_values(rows_at(kv.latent, place), latent_scale, latent, live, FORMAT, RULE)
        if new.rope is not None:
            rope_rows = rows_at(kv.rope, place) + kv.rope_at
            layouts.store_values(rope_rows, rope_scale, rope, live, FORMAT, RULE)


def _keys(call: Operands, name: str, latent_columns: int) -> Keys:
    def view(name: str) -> View:
        return rows(Operands._fields.index(name), getattr(call, name))

    if call.width == call.latent:
        return Keys(view(name), None, None)
    if getattr(call, f"{name}_rope") is None:
        return Keys(view(name), view(name), Int64(latent_columns, VECTOR_BYTES))
    return Keys(view(name), view(f"{name}_rope"), Int64(0, VECTOR_BYTES))


def program(
    tensors: Tensors,
    backend: str,
    target: Target,
    format: str | None,
    rule: str | None,
    interleaved: bool,
) -> Program:
    found, slot_of = formats.format_of(tensors[0], format), Operands._fields.index
    call = Operands(*tensors).uniform(found)
    keys, capacity = call.new.shape[:2].numel(), call.kv.shape[:2].numel()
    if not keys:
        return Program(())
    scale: View | Pointer | None = None
    if call.scale is not None:
        at = slot_of("scale")
        scale = Pointer(at, torch.float32) if found.is_fp8 else byte_rows(at, call.scale)
    rotation = tokens.rotation_of(call, slot_of, interleaved)
    if rotation is not None:
        rotation = rotation._replace(pairs=tl.constexpr(formats.ROPE // 2))
    arguments = (
        _keys(call, "kv", found.stored_width(call.latent)),
        scale,
        _keys(call, "new", call.latent),
        tokens.slots_of(call, slot_of, capacity),
        rotation,
        (keys, call.new.shape[1], Int64(max(call.kv.shape[1], 1))),
        *map(tl.constexpr, (call.latent, found.name, formats.scale_rule_of(found, rule))),
    )
    launch = Launch(
        append_kernel, triton.cdiv(keys, _ROWS.value), arguments, tokens.COMPILER_OPTIONS
    )
    return Program((launch,), tiles=f"{_ROWS.value} keys a program")
