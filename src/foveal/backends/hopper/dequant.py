"""Decoding of quantised keys and values in registers, on their way from shared memory to wgmma.

A KV tile has 64 keys, stored as int32 words of several codes each. No decoded value moves between
threads. Instead the matmuls see the columns in the order in which they arrive, and the other side
follows suit: `key_order` permutes Q, and `value_order` undoes the permutation of the output. Each
thread has eight neighbouring columns of V, which it multiplies as two halves of four.

The layouts come first, then the decoders of FP8 and MXFP4, and last the functions that pick a
decoder by a format's traits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.codec import decode_e8m0
from foveal.backends.hopper.pipeline import reinterpret
from foveal.formats import BF16, FP8, FP16, MXFP4, RECORD, V4_RECORD, Traits

# The formats that the loaders were written for. The back end declines any other traits.
LOADERS = (BF16, FP16, FP8, RECORD, MXFP4, V4_RECORD)


@gluon.constexpr_function
def mma_layout(warps: int, columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """Return a wgmma accumulator's layout for `bits`-bit inputs, with M split among warps."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.jit
def as_operand(x: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """Give a tensor the layout of wgmma's A operand, which must move no data between threads."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon.jit
def load_keys(words: gl.shared_memory_descriptor, MMA: gl.constexpr) -> gl.tensor:
    """Load the words for `decode_keys`. This is a separate step, so a kernel can load ahead."""
    return words.load(gl.DotOperandLayout(0, MMA, 1))


@gluon.jit
def key_order(q: gl.tensor, CODES: gl.constexpr) -> gl.tensor:
    """Permute the columns of Q as `decode_keys` permutes those of K, with CODES codes a word."""
    ROWS: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    words = q.reshape(ROWS, COLUMNS // (4 * CODES), 4, 2, CODES // 2)
    if CODES == 8:
        words = words.permute(0, 1, 4, 2, 3)
    else:
        words = words.permute(0, 1, 3, 2, 4)
    return words.reshape(ROWS, COLUMNS)


@gluon.jit
def word_scales(scales: gl.shared_memory_descriptor, words: gl.tensor) -> gl.tensor:
    """Load `[key, scale group]` scales, repeated so that each of `words` has its group's."""
    groups = words.reshape(words.shape[0], scales.shape[1], words.shape[1] // scales.shape[1])
    scale = gl.broadcast(scales.load(gl.SliceLayout(2, groups.type.layout))[:, :, None], groups)[0]
    return gl.convert_layout(scale.reshape(words.shape), words.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _doublings(first: int, stop: int) -> list[int]:
    return [first << bit for bit in range((stop // first).bit_length() - 1)]


@gluon.constexpr_function
def _value_words(keys: int, words: int, each: int) -> gl.DistributedLinearLayout:
    """Return the `[key, word]` layout in which a thread has `each` words of a key.

    With a 128-byte swizzle, loads in this layout have no bank conflicts.
    """
    registers = [[1, 0], *([0, n] for n in _doublings(1, each))]
    registers += [[n, 0] for n in _doublings(8, keys)]
    lanes = [[2, 0], [4, 0], *([0, n] for n in _doublings(each, 8 * each))]
    warps = [[0, n] for n in _doublings(8 * each, words)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [keys, words])


@gluon.jit
def load_values(words: gl.shared_memory_descriptor) -> tuple:
    """Load the words of each half of V's columns. Each warp takes 64 columns."""
    KEYS: gl.constexpr = words.shape[0]
    WORDS: gl.constexpr = words.shape[1]
    EACH: gl.constexpr = WORDS // (8 * gl.num_warps())
    loaded = words.load(_value_words(KEYS, WORDS, EACH))
    halves = loaded, loaded
    if EACH == 2:
        halves = gl.split(loaded.reshape(KEYS, WORDS // 2, 2))
    return halves


@gluon.jit
def value_operand(columns: gl.tuple, MMA: gl.constexpr) -> gl.tensor:
    """Arrange one decoded half of V as the A operand, `[permuted column, key]`."""
    KEYS: gl.constexpr = columns[0].shape[0]
    WARPS: gl.constexpr = columns[0].shape[1] // 8
    values = gl.join(gl.join(columns[0], columns[1]), gl.join(columns[2], columns[3]))
    values = values.reshape(KEYS, WARPS, 8, 2, 2).permute(4, 1, 3, 2, 0)
    return as_operand(values.reshape(32 * WARPS, KEYS), MMA)


@gluon.constexpr_function
def output_layout(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """Return the layout in which a thread has eight neighbouring columns, one 16-byte store."""
    registers = [[0, 1], [0, 2], [0, 4], [1, 0], *([n, 0] for n in _doublings(8, rows))]
    lanes = [[2, 0], [4, 0], [0, 8], [0, 16], [0, 32]]
    warps = [[0, n] for n in _doublings(64, columns)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])


@gluon.jit
def value_order(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Join both halves of `V^T P^T`, each `[permuted column, row]`, into `[row, column]`."""
    WARPS: gl.constexpr = low.shape[0] // 32
    ROWS: gl.constexpr = low.shape[1]
    acc = gl.join(low, high).reshape(2, WARPS, 2, 8, ROWS, 2).permute(4, 1, 3, 5, 0, 2)
    acc = acc.reshape(ROWS, 64 * WARPS)
    return gl.convert_layout(acc, output_layout(ROWS, 64 * WARPS), assert_trivial=True)


@gluon.constexpr_function
def own_rows_layout(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """Return a layout in which a thread has its accumulator's rows, eight columns at a time."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, n] for n in _doublings(32, columns))]
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[n, 0] for n in _doublings(16, rows)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])


@gluon.constexpr_function
def _four_columns(rows: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    second = [[0, columns // 4]] * (16 * warps > rows)
    registers = [[0, 1], [0, 2], [8, 0], *([0, n] for n in _doublings(16, columns))]
    registers = [step for step in registers if step not in second]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    by_row = [[n, 0] for n in _doublings(16, rows)]
    return gl.DistributedLinearLayout(registers, lanes, by_row + second, [], [rows, columns])


@gluon.jit
def whole_sectors(acc: gl.tensor) -> gl.tensor:
    """Exchange an accumulator's values between lanes, so that stores fill whole sectors.

    With eight warps for 64 rows, the last four must hold the columns' second and fourth quarter.
    """
    return gl.convert_layout(acc, _four_columns(acc.shape[0], acc.shape[1], gl.num_warps()))


# FP8 keys and values are decoded to float16.


@gluon.jit
def decode_fp8_keys(words: gl.tensor) -> gl.tensor:
    """Decode `[key, word]` to `[key, column]`, with each 16 columns in `key_order`."""
    WORDS: gl.constexpr = words.shape[1]
    a, b, c, d = gl.inline_asm_elementwise(
        "{ .reg .b16 l, h; .reg .b32 x, y; mov.b32 {l, h}, $4; cvt.rn.f16x2.e4m3x2 x, l;"
        " cvt.rn.f16x2.e4m3x2 y, h; mov.b32 {$0, $1}, x; mov.b32 {$2, $3}, y; }",
        "=h,=h,=h,=h,r", [words],
        (gl.float16, gl.float16, gl.float16, gl.float16), True, 1,
    )  # fmt: skip
    keys = gl.join(gl.join(a, b), gl.join(c, d)).reshape(64, WORDS // 4, 4, 2, 2)
    return keys.permute(0, 1, 4, 2, 3).reshape(64, 4 * WORDS)


@gluon.jit
def decode_fp8_values(words: gl.tensor) -> tuple:
    """Decode the four columns of each word. Neighbouring registers must hold neighbouring keys."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 x, y; .reg .b16 a, b, c, d;"
        " prmt.b32 x, $4, $5, 0x5140; prmt.b32 y, $4, $5, 0x7362;"
        " mov.b32 {a, b}, x; mov.b32 {c, d}, y;"
        " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;"
        " cvt.rn.f16x2.e4m3x2 $2, c; cvt.rn.f16x2.e4m3x2 $3, d; }",
        "=r,=r,=r,=r,r,r", [words],
        (gl.float16, gl.float16, gl.float16, gl.float16), True, 2,
    )  # fmt: skip


@gluon.jit
def widen_pairs(pairs: gl.tensor) -> gl.tensor:
    """Decode `[key, pair]` of FP8 codes to float16 `[key, column]`, without permuting them."""
    even, odd = gl.inline_asm_elementwise(
        "{ .reg .b32 x; cvt.rn.f16x2.e4m3x2 x, $2; mov.b32 {$0, $1}, x; }",
        "=h,=h,h", [pairs], (gl.float16, gl.float16), True, 1,
    )  # fmt: skip
    return gl.join(even, odd).reshape(pairs.shape[0], 2 * pairs.shape[1])


# DeepSeek-V4's records have a power-of-two scale for each 64 codes. Keys are decoded to float16, at
# the largest size that fits. That is exact for all groups within 2**22 of the key's largest.

_GROUPS = gl.constexpr(V4_RECORD.traits.record_latent // V4_RECORD.traits.scale_group)
_HEADROOM = gl.constexpr(7)  # log2 of the largest factor by which a code stays finite in float16


class KeyScales(NamedTuple):
    """The e8m0 scales of each key of a tile."""

    words: Any  # two tensors, with four scales in each word
    largest: gl.tensor
    descale: gl.tensor  # of the keys that `group_factor` has multiplied


@gluon.jit
def _nth_scale(words: gl.tuple, NTH: gl.constexpr) -> gl.tensor:
    return words[NTH // 4] >> 8 * (NTH % 4) & 255


@gluon.jit
def load_key_scales(scales: gl.shared_memory_descriptor, MMA: gl.constexpr) -> KeyScales:
    """Load `[key, scale group]` bytes, for the keys that a thread has in the accumulator."""
    KEYS: gl.constexpr = scales.shape[0]
    like = gl.zeros([KEYS], gl.int32, gl.SliceLayout(1, MMA))
    scales = reinterpret(scales, gl.int32, [KEYS, 2], scales.layout)
    low, high = gl.split(scales.load(gl.join(like, like).type.layout))
    words = (
        gl.convert_layout(low, like.type.layout, assert_trivial=True),
        gl.convert_layout(high, like.type.layout, assert_trivial=True),
    )
    largest = like
    for nth in gl.static_range(_GROUPS):
        largest = gl.maximum(largest, _nth_scale(words, nth))
    return KeyScales(words, largest, decode_e8m0(largest) * 0.5**_HEADROOM)


@gluon.jit
def group_factor(scales: KeyScales, NTH: gl.constexpr, keys: gl.tensor) -> gl.tensor:
    """Return the float16 factors of the decoded `keys` of scale group NTH."""
    exponent = gl.maximum(_nth_scale(scales.words, NTH) - scales.largest + (127 + _HEADROOM), 0)
    factor = (exponent << 23).to(gl.float32, bitcast=True).to(gl.float16)
    BY_KEY: gl.constexpr = gl.SliceLayout(1, keys.type.layout)
    return gl.convert_layout(factor, BY_KEY, assert_trivial=True)[:, None]


# Their values are decoded to bfloat16, which holds them exactly, as it does their RoPE columns.
# With its sign in bit 15 and its magnitude in bits 4 to 10, a code reads as 2**-120 of its value. A
# NaN's code reads as a number, but as a key it has made the scores NaN.

_SCALED_VALUES = gl.constexpr(
    "{ .reg .b32 x, s, up; prmt.b32 s, $6, $7, 0x5410; shl.b32 s, s, 7; mov.b32 x, 0x00400040;"
    " max.bf16x2 s, s, x; mov.b32 up, 0x7B807B80;"
    + "".join(
        f" prmt.b32 x, $4, $5, {0xC480 + 0x1111 * n}; shl.b32 x, x, 4; and.b32 x, x, 0x87F087F0;"
        f" mul.rn.bf16x2 x, x, up; mul.rn.bf16x2 ${n}, x, s;"
        for n in range(4)
    )
    + " }"
)


@gluon.jit
def decode_scaled_values(words: gl.tensor, scale: gl.tensor) -> tuple:
    """Do `decode_fp8_values` to bfloat16, with an e8m0 scale for each word."""
    return gl.inline_asm_elementwise(
        _SCALED_VALUES, "=r,=r,=r,=r,r,r,r,r", [words, scale.to(gl.int32)],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2,
    )  # fmt: skip


@gluon.jit
def load_rope_values(
    rope: gl.shared_memory_descriptor, HALF: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    """Return what `decode_values` does, but with the 64 columns of a RoPE part in every warp."""
    KEYS: gl.constexpr = rope.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    like = gl.zeros([KEYS, 64 * WARPS], rope.dtype, output_layout(KEYS, 64 * WARPS))
    like = like.reshape(KEYS, WARPS, 64)
    values = gl.broadcast(gl.expand_dims(rope.load(gl.SliceLayout(1, like.type.layout)), 1), like)[
        0
    ]
    values = gl.split(values.reshape(KEYS, WARPS, 8, 2, 2, 2).permute(4, 1, 5, 2, 0, 3))[HALF]
    return as_operand(values.reshape(32 * WARPS, KEYS), MMA)


# MXFP4 keys and values are decoded to bfloat16. Hopper has no 4-bit conversion, so eight values
# take 15 instructions where FP8 takes 4 to 6, and instruction issue bounds a kernel, not memory.


def _mxfp4_ptx(results: tuple[str, ...]) -> str:
    """Return PTX that decodes the word `w` to four bfloat16 pairs, and scales them by the pair `s`.

    Each pair holds nibbles n and n + 4. With its sign in bit 15 and its magnitude in bits 6 to 8, a
    nibble reads as 2**-126 of its value in bfloat16. One `lop3` spreads both nibbles of a byte that
    way, four bits apart.
    """
    text = ".reg .b32 m, n, t;"
    shifts = "shl.b32 m, w, 2; shl.b32 n, w, 8;", "shr.u32 m, w, 6; mov.b32 n, w;"
    for shift, low, high in zip(shifts, results[::2], results[1::2], strict=True):
        text += f" {shift} lop3.b32 m, m, n, 0x88008800, 0xD8;"
        text += f" and.b32 t, m, 0x81C081C0; mul.rn.bf16x2 {high}, t, s;"
        text += f" shl.b32 t, m, 4; and.b32 t, t, 0x81C081C0; mul.rn.bf16x2 {low}, t, s;"
    return text


_KEYS = gl.constexpr(
    "{ .reg .b32 w, s, a, b, c, d; mov.b32 w, $8; mov.b32 s, {$9, $9};"
    + _mxfp4_ptx(("a", "b", "c", "d"))
    + " mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b; mov.b32 {$4, $5}, c; mov.b32 {$6, $7}, d; }"
)
_LOW_VALUES, _HIGH_VALUES = (
    gl.constexpr(
        f"{{ .reg .b32 w, s; prmt.b32 w, $4, $5, {halves}; mov.b32 s, $6;"
        + _mxfp4_ptx(("$0", "$1", "$2", "$3"))
        + " }"
    )
    for halves in ("0x5410", "0x7632")
)


@gluon.jit
def split_scales(parts: gl.tuple) -> tuple:
    """Split `[key, scale group]` e8m0 scales into the decoders' factors and a descale for each key.

    The bfloat16 factors include 2**126, so a scale above 2 would overflow them. A key that has one
    is decoded too small by a power of two, which is its descale.
    """
    top = gl.max(parts[0].to(gl.int32), 1)
    if len(parts) > 1:
        top = gl.maximum(top, gl.max(parts[1].to(gl.int32), 1))
    excess = gl.minimum(gl.maximum(top, 128), 254) - 128
    factors: gl.tuple = ()
    for nth in gl.static_range(len(parts)):
        bits = (parts[nth].to(gl.int32) + (126 - excess)[:, None]) << 7
        bits = gl.where(parts[nth] == 255, 0x7FC0, bits)
        factors = factors + (bits.to(gl.int16).to(gl.bfloat16, bitcast=True),)
    return factors, ((excess + 127) << 23).to(gl.float32, bitcast=True)


@gluon.jit
def decode_mxfp4_keys(words: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Decode and scale `[key, word]` to `[key, column]`, with each 32 columns in `key_order`."""
    WORDS: gl.constexpr = words.shape[1]
    x = gl.inline_asm_elementwise(
        _KEYS, "=h,=h,=h,=h,=h,=h,=h,=h,r,h", [words, scale],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16,
         gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 1,
    )  # fmt: skip
    low = gl.join(gl.join(x[0], x[1]), gl.join(x[2], x[3]))
    high = gl.join(gl.join(x[4], x[5]), gl.join(x[6], x[7]))
    keys = gl.join(low, high).reshape(64, WORDS // 4, 4, 2, 2, 2)
    return keys.permute(0, 1, 5, 4, 2, 3).reshape(64, 8 * WORDS)


@gluon.jit
def decode_mxfp4_values(words: gl.tensor, scale: gl.tensor, HIGH: gl.constexpr) -> tuple:
    """Decode four columns of each word. Neighbouring registers must hold neighbouring keys."""
    return gl.inline_asm_elementwise(
        _HIGH_VALUES if HIGH else _LOW_VALUES, "=r,=r,=r,=r,r,r,r", [words, scale],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2,
    )  # fmt: skip


# The loaders. FORMAT is the `Traits` of a format with codes; 16-bit tiles go to wgmma as they are.


@gluon.constexpr_function
def permuted_columns(format: Traits) -> int:
    """Return how many neighbouring columns of Q a thread must hold for `query_as_keys`."""
    return max(4 * format.codes_per_word, 16)


@gluon.jit
def query_as_keys(FORMAT: gl.constexpr, rows: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    """Convert rows of Q to TYPE, with their columns in the order that `decode_keys` gives K.

    FP8 codes are decoded to float16. A part of Q in another type meets keys that are not decoded,
    such as a bfloat16 RoPE part, and so keeps its order.
    """
    converted = rows.to(TYPE)
    if FORMAT.has_fp4_codes or (FORMAT.has_fp8_codes and TYPE.is_fp16()):
        converted = key_order(converted, FORMAT.codes_per_word)
    return converted


@gluon.jit
def decode_keys(FORMAT: gl.constexpr, chunk: gl.tuple, MMA: gl.constexpr) -> gl.tensor:
    """Decode some columns of a K tile as wgmma's A operand.

    `chunk` has their words, and for FP4 codes the scale of each word. FP8 codes stay unscaled.
    """
    if FORMAT.has_fp4_codes:
        keys = decode_mxfp4_keys(chunk[0], chunk[1])
    else:
        gl.static_assert(FORMAT.has_fp8_codes)
        keys = decode_fp8_keys(chunk[0])
    return as_operand(keys, MMA)


@gluon.jit
def decode_values(
    FORMAT: gl.constexpr, codes: gl.tuple, HALF: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    """Decode half 0 or 1 of a V tile's columns as wgmma's A operand, [permuted column, key].

    `codes` has the words of both halves, and then any scale of each word.
    """
    if FORMAT.has_fp4_codes:
        columns = decode_mxfp4_values(codes[HALF], codes[2], HALF)
    elif FORMAT.is_paged_record:
        columns = decode_scaled_values(codes[HALF], codes[2])
    else:
        gl.static_assert(FORMAT.has_fp8_codes)
        columns = decode_fp8_values(codes[HALF])
    if FORMAT.scales_in_row:
        scaled: gl.tuple = ()
        for nth in gl.static_range(len(columns)):
            scaled = scaled + ((columns[nth].to(gl.float32) * codes[2]).to(gl.bfloat16),)
        columns = scaled
    return value_operand(columns, MMA)
