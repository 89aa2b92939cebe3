"""The kernels that write and read the indexer's keys, for both kernel back ends."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import codec
from foveal.backends.common.paged_kv import divide
from foveal.cache import formats, layouts
from foveal.cache.append import tokens
from foveal.cache.append.tokens import Rotation, Slots, find_slots, rotate, rows_at
from foveal.cache.indexer_keys.operands import Append, page_parts
from foveal.runtime.arguments import Divisor, View, divisor, rows
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors
from foveal.runtime.target import Target

_VALUES = 2048  # of a program: 16 a thread, whose codes are one store
_LEAST_AMAX = tl.constexpr(formats.INDEXER_LEAST_AMAX)


class Pages(NamedTuple):
    codes: View  # [page, key]; a page's scales follow its last key
    page_size: Divisor
    capacity: Any
    size: Any  # constexpr


@triton.jit
def _place(pages: Pages, slot: tl.tensor) -> tuple:
    page, offset = divide(slot, pages.page_size)
    return page.to(tl.int64), offset.to(tl.int64)


@triton.jit
def _scales_at(pages: Pages, place: tl.tuple) -> tl.tensor:
    first = rows_at(pages.codes, (place[0],)) + pages.page_size.value.to(tl.int64) * pages.size
    return first.to(tl.pointer_type(tl.float32)) + place[1]


@triton.jit
def _store_keys(
    pages: Pages, place: tl.tuple, keys: tl.tensor, live: tl.tensor, RULE: tl.constexpr
) -> None:
    largest = tl.max(codec.finite_size(keys), 1, keep_dims=True)
    scales = codec.fp8_scale(tl.maximum(largest, _LEAST_AMAX), "e4m3fn")
    if RULE == "ceil":  # any bit of the mantissa carries into the exponent
        bits = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scales = bits.to(tl.float32, bitcast=True)
    pointers = rows_at(pages.codes, place) + tl.arange(0, keys.shape[1])[None, :]
    tl.store(pointers, codec.encode_fp8(tl.div_rn(keys, scales), "e4m3fn"), live)
    tl.store(_scales_at(pages, place), scales, live)


@triton.jit
def convert_keys_kernel(pages: Pages, floats: View, RULE: tl.constexpr, ROWS: tl.constexpr) -> None:
    """From the floats to the pages, or without a RULE the other way."""
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    place, live = _place(pages, slot), slot < pages.capacity
    if RULE is not None:
        keys = layouts.load_floats(rows_at(floats, place), live, pages.size)
        _store_keys(pages, place, keys, live, RULE)
    else:
        SIZE: tl.constexpr = pages.size
        codes = tl.load(rows_at(pages.codes, place) + tl.arange(0, SIZE)[None, :], live, 0)
        scales = tl.load(_scales_at(pages, place), live, 0.0)
        keys = codec.decode_fp8(codes, "e4m3fn").to(tl.float32) * scales
        layouts.store_floats(rows_at(floats, place), keys, live)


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
    keys = layouts.load_floats(source, token < count, pages.size)  # does not wait for the slots
    slot, position, live = find_slots(places, rotation, token, token < count)
    if rotation is not None:
        keys = rotate(keys, source, rotation, position, live)
    _store_keys(pages, _place(pages, slot.to(tl.int32)), keys, live, RULE)


def _program(kernel: Any, at: int, data: torch.Tensor, keys: int, *others: Any) -> Program:
    """Launch `kernel(pages, *others, ROWS)` for so many keys. The pages are operand `at`."""
    if not keys:
        return Program(())
    codes, _ = page_parts(data)
    count, page_size, size = codes.shape
    pages = Pages(rows(at, codes), divisor(page_size or 1), count * page_size, tl.constexpr(size))
    block = _VALUES // size
    arguments = pages, *others, tl.constexpr(block)
    launch = Launch(kernel, triton.cdiv(keys, block), arguments, tokens.COMPILER_OPTIONS)
    return Program((launch,), tiles=f"{block} keys a program")


def quantize(tensors: Tensors, backend: str, target: Target, rule: str | None) -> Program:
    floats, data, _ = tensors
    view, keys = rows(0, floats.flatten(2)), data.shape[:2].numel()
    return _program(convert_keys_kernel, 1, data, keys, view, rule and tl.constexpr(rule))


def dequantize(tensors: Tensors, backend: str, target: Target) -> Program:
    return quantize(tensors, backend, target, None)


def append(tensors: Tensors, backend: str, target: Target, rule: str, interleaved: bool) -> Program:
    x, slot_of = Append(*tensors), Append._fields.index
    others = (
        rows(slot_of("new"), x.new.flatten(1)),
        tokens.slots_of(x, slot_of, x.kv.shape[:2].numel()),
        tokens.rotation_of(x, slot_of, interleaved),
        len(x.new),
        tl.constexpr(rule),
    )
    return _program(append_keys_kernel, slot_of("kv"), x.kv, len(x.new), *others)
