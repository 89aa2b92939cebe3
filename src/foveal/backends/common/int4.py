"""Device code for the format "int4", whose definition and reference codec are in formats/int4.py.

A head is stored after a rotation that keeps dot products. So attention never rotates the cache: it
rotates Q before `Q K^T`, and rotates its output back. Codes are loaded four at a time, as int16,
and come apart as the four quarters of the head's columns.

Triton and Gluon kernels both call these functions, so the caller makes `column`, the arange of the
columns. In Gluon, a result's layout is equivalent to its argument's, but need not be equal to it.
"""

import triton
import triton.language as tl

from foveal.backends.common.codec import encode_float
from foveal.backends.common.softmax import probs_descale
from foveal.formats import int4
from foveal.runtime.arguments import View

_STEP, _SUM_BITS = tl.constexpr(int4.STEP), tl.constexpr(int4.SUM_BITS)
_MAX_INPUT, _MAX_SCALE = tl.constexpr(int4.MAX_INPUT), tl.constexpr(int4.MAX_SCALE)
_SCALE_CUT = tl.constexpr(24 - int4.SCALE_BITS)
_HALF_CUT = tl.constexpr(2**_SCALE_CUT.value // 2)
_LEAST_WEIGHT = tl.constexpr(2.0**-100)
LEVEL_RMS = tl.constexpr(2 / int4.STEP)  # the root mean square of a head's levels

# The rotation.


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _sign_of(column: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    return tl.where((column >> BIT & 1) == 0, 1.0, -1.0)


@triton.jit
def _signs(column: tl.tensor) -> tl.tensor:
    """Return each column's factor: its Rudin-Shapiro sign over the root of the head dim.

    The compiler knows single bits of a thread's columns. It would compute and spill tests of two.
    """
    factor = column.shape[1] ** -0.5
    for bit in tl.static_range(1, _log2(column.shape[1])):
        factor *= tl.where((column >> bit & 1) == 0, 1.0, _sign_of(column, bit - 1))
    return factor


@triton.jit
def _butterflies(x: tl.tensor, column: tl.tensor) -> tuple:
    """Return the Walsh-Hadamard transform of float32 [row, column], and `column` in its layout.

    A value finds its partner as the integer sum of their bits less its own. That works in any
    layout, and the compiler reduces it to nothing within a thread and to a shuffle across lanes.
    """
    ROWS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    column = tl.broadcast(column, x)[0]
    for bit in tl.static_range(_log2(SIZE)):
        x = x.reshape(ROWS, SIZE >> bit + 1, 2, 1 << bit)
        column = column.reshape(ROWS, SIZE >> bit + 1, 2, 1 << bit)
        own = x.to(tl.int32, bitcast=True)
        partner = (tl.sum(own, 2, keep_dims=True) - own).to(tl.float32, bitcast=True)
        x = x * _sign_of(column, bit) + partner
    return x.reshape(ROWS, SIZE), column.reshape(ROWS, SIZE)


@triton.jit
def rotated(x: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Rotate float32 [row, column] heads into the basis of the codes."""
    return _butterflies(x * _signs(column), column)[0]


@triton.jit
def rotated_back(x: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Undo `rotated`."""
    x, column = _butterflies(x, column)
    return x * _signs(column) + 0.0  # which leaves no negative zero


@triton.jit
def load_calibration(calibration: View, kv_head: tl.tensor, column: tl.tensor) -> tuple:
    """Return the means and the factors of these channels."""
    means = calibration.ptr + kv_head.to(tl.int64) * calibration.stride[1] + column
    return tl.load(means), tl.load(means + calibration.stride[0])


# Codes.


@triton.jit
def quarters(x: tl.tensor) -> tuple:
    """Cut [row, column] into the four quarters of its columns."""
    even, odd = tl.split(x.reshape(x.shape[0], 2, 2, x.shape[1] // 4).permute(0, 3, 1, 2))
    even, odd = tl.split(even), tl.split(odd)
    return even[0], odd[0], even[1], odd[1]


@triton.jit
def join_quarters(parts: tl.tuple) -> tl.tensor:
    """Undo `quarters`."""
    x = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    return x.permute(0, 2, 3, 1).reshape(x.shape[0], 4 * x.shape[1])


# In bits 2 to 5 of the float16 512, a nibble n makes it `512 + 2 n`, and in bits 6 to 9 of 32 it
# makes `32 + 2 n`. So a mask gives the level plus one of these biases, for even and odd quarters.
EVEN_BIAS, ODD_BIAS = tl.constexpr(527), tl.constexpr(47)
# Without those bases the nibbles are subnormal numbers, in which a level of 1 is worth this.
EVEN_UNIT, ODD_UNIT = tl.constexpr(2.0**-23), tl.constexpr(2.0**-19)


@triton.constexpr_function
def _levels_ptx(is_biased: bool) -> str:
    """Return PTX that decodes a pair of words, in 6 instructions, or 10 without the biases."""
    text = ".reg .b32 a, b, bias; shl.b32 a, $4, 2; shr.u32 b, $4, 6;"
    fields = ("0x003C003C, 0x60006000", "0x601E601E"), ("0x03C003C0, 0x50005000", "0x51E051E0")
    for nth in range(4):
        mask_and_base, bias = fields[nth % 2]
        text += f" lop3.b32 ${nth}, {'ab'[nth // 2]}, {mask_and_base}, 0xEA;"
        if not is_biased:
            text += f" mov.b32 bias, {bias}; sub.rn.f16x2 ${nth}, ${nth}, bias;"
    return f"{{ {text} }}"


@triton.jit
def masked_levels(words: tl.tensor, IS_BIASED: tl.constexpr) -> tuple:
    """Do `decode_levels` on NVIDIA. If IS_BIASED, the levels keep their biases."""
    TEXT: tl.constexpr = _levels_ptx(IS_BIASED)
    return tl.inline_asm_elementwise(
        TEXT, "=r,=r,=r,=r,r", [words], (tl.float16, tl.float16, tl.float16, tl.float16), True, 2
    )


@triton.jit
def subnormal_nibbles(words: tl.tensor) -> tuple:
    """Return each quarter's levels plus 15, in EVEN_UNIT and ODD_UNIT by turns. It needs NVIDIA."""
    TEXT: tl.constexpr = (
        "{ .reg .b32 a, b; shl.b32 a, $4, 2; shr.u32 b, $4, 6; and.b32 $0, a, 0x003C003C;"
        " and.b32 $1, a, 0x03C003C0; and.b32 $2, b, 0x003C003C; and.b32 $3, b, 0x03C003C0; }"
    )
    return tl.inline_asm_elementwise(
        TEXT, "=r,=r,=r,=r,r", [words], (tl.float16, tl.float16, tl.float16, tl.float16), True, 2
    )


@triton.jit
def decode_levels(words: tl.tensor, NATIVE: tl.constexpr) -> tuple:
    """Decode int16 words to the float16 levels of each quarter, unscaled. NATIVE needs NVIDIA."""
    parts: tl.tuple = ()
    if NATIVE:
        parts = masked_levels(words, False)
    else:
        for shift in tl.static_range(0, 16, 4):
            biased = ((words >> shift & 15) << 2 | 0x6000).to(tl.int16)
            parts = parts + (biased.to(tl.float16, bitcast=True) - EVEN_BIAS,)
    return parts


@triton.jit
def encode_int4(x: tl.tensor, column: tl.tensor) -> tuple:
    """Encode float32 [row, column] heads as int16 words, and float16 scales [row, 1].

    The kernel must be compiled without fused multiply-adds.
    """
    x = rotated(tl.clamp(x, -_MAX_INPUT, _MAX_INPUT, tl.PropagateNan.ALL), column)
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    has_nan, exponent = largest > 0x7F800000, tl.maximum((largest >> 23) - _SUM_BITS + 1, 1)
    x = tl.where(has_nan, 0.0, x * ((254 - exponent) << 23).to(tl.float32, bitcast=True))
    whole = (x + 1.5 * 2**23).to(tl.int32, bitcast=True) - 0x4B400000  # the adder rounds it
    energy = tl.sum(whole * whole, 1, keep_dims=True).to(tl.float32)
    step = tl.maximum(tl.sqrt_rn(energy) * (_STEP * x.shape[1] ** -0.5), 1.0)
    codes = tl.minimum(tl.maximum(x * tl.div_rn(1.0, step) + 8, 0.0), 15.0).to(tl.int32)
    overlap = tl.maximum(tl.sum(whole * (2 * codes - 15), 1, keep_dims=True), 1).to(tl.float32)
    scales = tl.div_rn(energy, overlap) * (exponent << 23).to(tl.float32, bitcast=True)
    bits = tl.minimum(scales, _MAX_SCALE).to(tl.int32, bitcast=True) + _HALF_CUT
    scales = (bits >> _SCALE_CUT << _SCALE_CUT).to(tl.float32, bitcast=True)
    nibbles = codes << column // (x.shape[1] // 4) * 4
    words = tl.sum(nibbles.reshape(x.shape[0], 4, x.shape[1] // 4), 1)
    return words.to(tl.int16), encode_float(tl.where(has_nan, float("nan"), scales), tl.float16)


@triton.jit
def weigh(probs: tl.tensor, scales: tl.tensor, peak: tl.tensor, row_scale: tl.tensor) -> tuple:
    """Do `cast_probs` for [row, key] probabilities times the float32 scales of their values.

    Those products have a far wider range than float16. So they are divided by `peak`, their running
    max in each row, which starts at 0. The accumulator is in units of it too. Given the softmax's
    `row_scale`, this returns the operand of `P V`, the next `peak` and the accumulator's row scale.
    """
    weights, before = probs * scales, peak * row_scale
    peak = tl.maximum(tl.maximum(before, tl.max(tl.abs(weights), 1)), _LEAST_WEIGHT)
    inverse = 1.0 / peak
    weights *= (inverse * (1 / probs_descale(tl.float16)))[:, None]
    return weights.to(tl.float16), peak, before * inverse
