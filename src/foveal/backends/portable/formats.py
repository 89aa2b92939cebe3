"""The portable back end's loaders and stores for each cache format.

There are three groups. Rows as float32 serve `quantize`, `dequantize` and `append_kv`. Pages serve
the same ops for a format whose scales are at the page's end. KV tiles serve MLA. A function picks
its code by FORMAT, which is a format's `Traits`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal import formats
from foveal.backends.common import codec, int4
from foveal.backends.common.paged_kv import divide
from foveal.formats import (
    BF16,
    FP8,
    FP8_FNUZ,
    FP16,
    INDEXER,
    INT4,
    MXFP4,
    RECORD,
    V4_RECORD,
    Format,
    Traits,
)
from foveal.runtime.arguments import Divisor, Int64, View, divisor, pointer, rows

# The formats that this file's code reads and writes. The back end declines any other traits.
LOADERS = (BF16, FP16, FP8, FP8_FNUZ, RECORD, MXFP4, V4_RECORD, INT4, INDEXER)
PAGE_VALUES = 2048  # of a CTA that converts pages: 16 a thread, whose codes are one store

_ROPE = tl.constexpr(formats.ROPE)


def scale_rows(x: torch.Tensor) -> View:
    """A view of rows of scale bytes. Their alignment is not worth a binary of its own."""
    return View(pointer(x), tuple(map(Int64, x.stride()[:-1])))


@triton.jit
def rows_at(x: View, index: tl.tuple) -> tl.tensor:
    """Pointers to x[index]. The offsets have 64 bits, because the strides do."""
    rows = x.ptr
    for axis in tl.static_range(len(index)):
        rows += index[axis] * x.stride[axis]
    return rows


# Rows as float32. Pointers and `live` are `[rows, 1]`, and values are `[rows, width]`. FP8's scale
# may be one pointer, and `live` may have the shape of the values if each is stored on its own.


@triton.jit
def _load(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows + tl.arange(0, WIDTH)[None, :], live, 0)


@triton.jit
def _store(rows: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """`x` may have any axes after its rows."""
    WIDTH: tl.constexpr = x.numel // x.shape[0]
    tl.store(rows + tl.arange(0, WIDTH)[None, :], tl.reshape(x, [x.shape[0], WIDTH]), live)


@triton.jit
def _load_words(
    rows: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """Load little-endian integers as int32, byte by byte, since a record may start anywhere."""
    octets = tl.reshape(_load(rows, live, COUNT * BYTES), [rows.shape[0], COUNT, BYTES])
    return tl.sum(octets.to(tl.int32) << (8 * tl.arange(0, BYTES))[None, None, :], 2)


@triton.jit
def _store_words(rows: tl.tensor, words: tl.tensor, live: tl.tensor, BYTES: tl.constexpr) -> None:
    octets = words.to(tl.int32)[:, :, None] >> (8 * tl.arange(0, BYTES))[None, None, :]
    _store(rows, octets.to(tl.uint8), live)


@triton.jit
def load_floats(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows + tl.arange(0, WIDTH)[None, :], live, 0.0).to(tl.float32)


@triton.jit
def store_floats(rows: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    _store(rows, codec.encode_float(x, rows.dtype.element_ty), live)


@triton.jit
def load_values(
    data: tl.tensor, scale: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Load and decode rows that are not records. A row of FP4 codes must be one scale group."""
    CODE: tl.constexpr = FORMAT.code
    if FORMAT.has_fp4_codes:
        x = codec.decode_mxfp4(_load(data, live, WIDTH // 2), _load(scale, live, 1))
    elif FORMAT.scale_per_tensor:
        x = codec.decode_fp8(_load(data, live, WIDTH), CODE)
        x = x.to(tl.float32) * tl.load(scale)
    else:
        tl.static_assert(FORMAT.is_half)
        x = load_floats(data, live, WIDTH)
    return x


@triton.jit
def store_values(
    data: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """Encode and store rows that are not records.

    Scales that are kept apart are chosen by RULE and written. A per-tensor scale is only read.
    """
    CODE: tl.constexpr = FORMAT.code
    GROUP: tl.constexpr = FORMAT.scale_group
    if FORMAT.has_fp4_codes:
        blocks = tl.reshape(x, [x.shape[0], x.shape[1] // GROUP, GROUP])
        packed, scales = codec.encode_mxfp4(blocks, RULE)
        _store(data, packed, live)
        _store(scale, scales, live)
    elif FORMAT.scale_per_tensor:
        scaled = tl.div_rn(x, tl.load(scale))
        _store(data, codec.encode_fp8(scaled, CODE), live)
    else:
        tl.static_assert(FORMAT.is_half)
        store_floats(data, x, live)


@triton.jit
def load_record(data: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr) -> tuple:
    """Return the latent and the RoPE part of records whose scales follow their codes."""
    ROWS: tl.constexpr = data.shape[0]
    LATENT: tl.constexpr = FORMAT.record_latent
    GROUP: tl.constexpr = FORMAT.scale_group
    codes = tl.reshape(_load(data, live, LATENT), [ROWS, LATENT // GROUP, GROUP])
    scales = _load_words(data + LATENT, live, LATENT // GROUP, 4).to(tl.float32, bitcast=True)
    latent = codec.decode_fp8(codes, "e4m3fn").to(tl.float32) * scales[:, :, None]
    rope = _load_words(data + FORMAT.record_rope_at, live, _ROPE, 2) << 16
    return tl.reshape(latent, [ROWS, LATENT]), rope.to(tl.float32, bitcast=True)


@triton.jit
def store_record(
    data: tl.tensor,
    latent: tl.tensor,
    rope: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    LATENT: tl.constexpr = FORMAT.record_latent
    GROUP: tl.constexpr = FORMAT.scale_group
    groups = tl.reshape(latent, [latent.shape[0], LATENT // GROUP, GROUP])
    codes, scales = codec.encode_fp8_groups(groups, RULE)
    _store(data, codes, live)
    _store_words(data + LATENT, scales.to(tl.int32, bitcast=True), live, 4)
    halves = codec.encode_float(rope, tl.bfloat16).to(tl.int16, bitcast=True)
    _store_words(data + FORMAT.record_rope_at, halves, live, 2)


@triton.jit
def load_head(
    data: tl.tensor,
    scale: tl.tensor,
    live: tl.tensor,
    calibration: View,
    kv_head: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load and decode int4 heads. `calibration` may be None."""
    column = tl.arange(0, WIDTH)[None, :]
    words = _load_words(data, live, WIDTH // 4, 2).to(tl.int16)
    levels = int4.join_quarters(int4.decode_levels(words, False)).to(tl.float32)
    x = int4.rotated_back(levels * load_floats(scale, live, 1), column)
    if calibration is not None:
        mean, factor = int4.load_calibration(calibration, kv_head, column)
        x = x * factor + mean
    return x


@triton.jit
def store_head(
    data: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    calibration: View,
    kv_head: tl.tensor,
) -> None:
    """Encode and store int4 heads. `calibration` may be None."""
    column = tl.arange(0, x.shape[1])[None, :]
    if calibration is not None:
        mean, factor = int4.load_calibration(calibration, kv_head, column)
        x = tl.div_rn(x - mean, factor)
    words, scales = int4.encode_int4(x, column)
    _store_words(data, words, live, 2)
    tl.store(scale, scales, live)


# Pages whose scales follow their last key.


class Pages(NamedTuple):
    codes: View  # [page, key]
    page_size: Divisor
    capacity: Any  # the slots of all pages
    head_dim: Any  # constexpr
    format: Any  # constexpr


def pages_of(codes: torch.Tensor, format: Format) -> Pages:
    """The kernels' argument, for the view of the codes that `Format.split` returns."""
    codes = codes.flatten(2)
    count, page_size, row_bytes = codes.shape
    head_dim = row_bytes - formats.ROPE * format.traits.rope_in_bf16
    sizes = divisor(page_size or 1), count * page_size, tl.constexpr(head_dim)
    return Pages(rows(codes), *sizes, format.constexpr)


@triton.jit
def page_and_offset(pages: Pages, slot: tl.tensor) -> tuple:
    page, offset = divide(slot, pages.page_size)
    return page.to(tl.int64), offset.to(tl.int64)


@triton.jit
def _scales_at(pages: Pages, place: tl.tuple) -> tl.tensor:
    """Return pointers to the keys' scales: a float32 each, or a record's eight bytes."""
    ROW: tl.constexpr = pages.head_dim + _ROPE * pages.format.rope_in_bf16
    first = rows_at(pages.codes, (place[0],)) + pages.page_size.value.to(tl.int64) * ROW
    if pages.format.is_paged_record:
        scales = first + 8 * place[1]
    else:
        scales = first.to(tl.pointer_type(tl.float32)) + place[1]
    return scales


@triton.jit
def _rope_halves(rows: tl.tensor, column: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Return pointers to some columns of paged records, if those are in their RoPE part."""
    return rows.to(tl.pointer_type(tl.int16)) + (column - FORMAT.record_latent // 2)


@triton.jit
def load_page_keys(pages: Pages, place: tl.tuple, live: tl.tensor) -> tl.tensor:
    """Load and decode the keys at `place`, which is a (page, offset)."""
    HEAD_DIM: tl.constexpr = pages.head_dim
    FORMAT: tl.constexpr = pages.format
    rows, column = rows_at(pages.codes, place), tl.arange(0, HEAD_DIM)[None, :]
    keys = codec.decode_fp8(tl.load(rows + column, live, 0), "e4m3fn").to(tl.float32)
    if FORMAT.is_paged_record:
        is_rope = column >= FORMAT.record_latent
        scales = tl.load(_scales_at(pages, place) + column // FORMAT.scale_group, live, 0)
        rope = tl.load(_rope_halves(rows, column, FORMAT), live & is_rope, 0).to(tl.int32) << 16
        keys = tl.where(
            is_rope, rope.to(tl.float32, bitcast=True), keys * codec.decode_e8m0(scales)
        )
    else:
        keys *= tl.load(_scales_at(pages, place), live, 0.0)
    return keys


@triton.jit
def store_page_keys(
    pages: Pages, place: tl.tuple, keys: tl.tensor, live: tl.tensor, RULE: tl.constexpr
) -> None:
    FORMAT: tl.constexpr = pages.format
    GROUP: tl.constexpr = FORMAT.scale_group if FORMAT.is_paged_record else keys.shape[1]
    COUNT: tl.constexpr = keys.shape[1] // GROUP
    rows, column = rows_at(pages.codes, place), tl.arange(0, keys.shape[1])[None, :]
    groups = tl.reshape(keys, [keys.shape[0], COUNT, GROUP])
    codes, scales = codec.encode_fp8_groups(groups, RULE, FORMAT.least_amax)
    codes = tl.reshape(codes, keys.shape)
    if FORMAT.is_paged_record:
        is_rope, nth = column >= FORMAT.record_latent, tl.arange(0, COUNT)[None, :]
        tl.store(rows + column, codes, live & ~is_rope)
        halves = codec.encode_float(keys, tl.bfloat16).to(tl.int16, bitcast=True)
        tl.store(_rope_halves(rows, column, FORMAT), halves, live & is_rope)
        exponents = tl.where(nth < COUNT - 1, scales.to(tl.int32, bitcast=True) >> 23, 0)
        tl.store(_scales_at(pages, place) + nth, exponents.to(tl.uint8), live)
    else:
        tl.store(rows + column, codes, live)
        tl.store(_scales_at(pages, place), scales, live)


# KV tiles, as the deinterleaved parts that codec.py describes. Pointers and `live` are `[keys]`.


@triton.constexpr_function
def part_count(format: Traits, is_rope: bool) -> int:
    """Codes are loaded 16 bits at a time, and each code of those 16 bits goes to its own part."""
    return 1 if is_rope and format.rope_in_bf16 else 16 // format.bits


@triton.jit
def _load_pairs(
    rows: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, LOAD: tl.constexpr
) -> tl.tensor:
    return codec.load_pairs(rows[:, None], tl.arange(0, COUNT)[None, :], live[:, None], LOAD)


@triton.jit
def load_parts(
    rows: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    LOAD: tl.constexpr,
) -> tuple:
    """Load some columns of a KV tile, exactly, in the format's matmul type.

    Only e8m0 scales are applied here, since only those leave the values exact.
    """
    CODE: tl.constexpr = FORMAT.code
    GROUP: tl.constexpr = FORMAT.scale_group
    parts: tl.tuple = ()
    if FORMAT.is_half:
        parts = (tl.load(rows[:, None] + tl.arange(0, COLUMNS)[None, :], live[:, None], 0.0),)
    elif FORMAT.has_fp4_codes:
        quads = _load_pairs(rows, live, COLUMNS // 4, LOAD)
        group = tl.arange(0, COLUMNS // 4)[None, :] // (GROUP // 4)
        scale = codec.decode_e8m0(tl.load(scales[:, None] + group, live[:, None], 0))
        for shift in tl.static_range(0, 16, 4):
            parts = parts + ((codec.decode_e2m1(quads >> shift) * scale).to(tl.bfloat16),)
    else:
        tl.static_assert(FORMAT.has_fp8_codes)
        pairs = _load_pairs(rows, live, COLUMNS // 2, LOAD)
        parts = codec.decode_fp8_pairs(pairs, CODE, LOAD == "native")
        if FORMAT.matmul_type.is_bf16():
            parts = (
                parts[0].to(tl.float32).to(tl.bfloat16),
                parts[1].to(tl.float32).to(tl.bfloat16),
            )
    return parts


@triton.jit
def load_record_parts(
    rows: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    LOAD: tl.constexpr,
) -> tuple:
    """Do `load_parts` for some columns of paged records, which may reach into their RoPE part."""
    column, live = FIRST + 2 * tl.arange(0, COLUMNS // 2)[None, :], live[:, None]
    pairs = codec.load_pairs(rows[:, None] + FIRST, tl.arange(0, COLUMNS // 2)[None, :], live, LOAD)
    codes = codec.decode_fp8_pairs(pairs, "e4m3fn", LOAD == "native")
    low = tl.load(scales[:, None] + FIRST // FORMAT.scale_group, live, 0)
    high = tl.load(scales[:, None] + (FIRST // FORMAT.scale_group + 1), live, 0)
    tl.static_assert(2 * FORMAT.scale_group == COLUMNS)
    is_low = column < FIRST + FORMAT.scale_group
    scale = tl.where(is_low, codec.decode_e8m0(low), codec.decode_e8m0(high))
    even, odd = codes[0].to(tl.float32) * scale, codes[1].to(tl.float32) * scale
    if FORMAT.record_latent < FIRST + COLUMNS:
        words = _rope_halves(rows[:, None], FIRST, FORMAT).to(tl.pointer_type(tl.int32))
        rope = tl.load(words + tl.arange(0, COLUMNS // 2)[None, :], live, 0)
        even = tl.where(is_low, even, (rope << 16).to(tl.float32, bitcast=True))
        odd = tl.where(is_low, odd, (rope & -0x10000).to(tl.float32, bitcast=True))
    return even.to(tl.bfloat16), odd.to(tl.bfloat16)


@triton.jit
def load_bf16_rope(
    rows: tl.tensor, live: tl.tensor, COLUMNS: tl.constexpr, LOAD: tl.constexpr
) -> tuple:
    """Load a RoPE part that is stored as bfloat16 among bytes. It is not deinterleaved."""
    return (_load_pairs(rows, live, COLUMNS, LOAD).to(tl.bfloat16, bitcast=True),)


@triton.jit
def load_group_scale(scales: tl.tensor, live: tl.tensor, LOAD: tl.constexpr) -> tl.tensor:
    """Load one float32 scale from within each key's row, as `[1, keys]`."""
    if LOAD == "bytes":
        nth = tl.arange(0, 4)[None, :]
        bits = tl.load(scales[:, None] + nth, live[:, None], 0).to(tl.int32) << 8 * nth
        scale = tl.sum(bits, 1).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales.to(tl.pointer_type(tl.float32)), live, 0.0)
    return scale[None, :]
