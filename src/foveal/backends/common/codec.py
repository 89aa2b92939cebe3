"""Conversions to and from FP8 and MXFP4, and of queries to the float16 that the matmuls take.

The portable conversions use no FP8 type, because sm_80 has none, each AMD GPU has only one flavour
of it, and the interpreter misrounds it. Every e4m3 value is exact in float16.
"""

import torch
import triton
import triton.language as tl

from foveal.runtime.arguments import is_vectorizable
from foveal.runtime.target import Target

_MIN_SCALE = tl.constexpr(2.0**-126)  # zeros must not be divided by zero


@triton.jit
def _high_byte_as_half(bits: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Decode the e4m3 code in the high byte of an int16 to float16."""
    # Moved into place, the fields keep their exponent's bias; the product removes it.
    value = ((bits >> 1) & (0xBF80 - 0x10000)).to(tl.float16, bitcast=True)
    if FP8 == "e4m3fnuz":
        value, is_nan = value * 128, (bits & -0x100) == -0x8000
    else:
        value, is_nan = value * 256, (bits & 0x7F00) == 0x7F00
    return tl.where(is_nan, float("nan"), value).to(tl.float16)


@triton.jit
def decode_fp8(codes: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Decode uint8 codes of the flavour "e4m3fn" or "e4m3fnuz" to float16."""
    return _high_byte_as_half(codes.to(tl.int16) << 8, FP8)


@triton.jit
def decode_fp8_pairs(pairs: tl.tensor, FP8: tl.constexpr, NATIVE: tl.constexpr) -> tuple:
    """Decode int16 pairs of codes to two float16 tensors. NATIVE needs e4m3fn and sm_89+."""
    if NATIVE:
        even, odd = tl.inline_asm_elementwise(
            "{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $2, 0, 0x3120; mov.b32 {a, b}, t;"
            " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
            "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2,
        )  # fmt: skip
    else:
        even, odd = _high_byte_as_half(pairs << 8, FP8), _high_byte_as_half(pairs, FP8)
    return even, odd


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """Decode the low nibble of each integer to float32."""
    bits = ((codes & 8).to(tl.int16) << 12) | ((codes & 7).to(tl.int16) << 9)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """Decode uint8 scales to float32. Byte 0 is 2**-127, which is subnormal, and 255 is NaN."""
    codes = codes.to(tl.int32)
    bits = (codes << 23) | tl.where((codes == 0) | (codes == 255), 1 << 22, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode_mxfp4(packed: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Decode uint8 `[..., 16]` with `[..., 1]` scales to float32 `[..., 32]`, in Triton only."""
    return tl.interleave(decode_e2m1(packed), decode_e2m1(packed >> 4)) * decode_e8m0(scales)


@triton.jit
def _encode_magnitude(size: tl.tensor, BIAS: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Return the nearest code, ties to even, for a float32 magnitude within a format's range."""
    CUT: tl.constexpr = 23 - MANTISSA
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (CUT - 1)) - 1) + ((bits >> CUT) & 1)) >> CUT
    # Adding a number whose last bit is one subnormal step makes the adder do the rounding.
    subnormal = (size + 2.0 ** (CUT + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    return tl.where(size < 2.0 ** (1 - BIAS), subnormal, rounded - ((127 - BIAS) << MANTISSA))


@triton.jit
def encode_fp8(x: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Encode float32 as uint8 codes: to nearest, ties to even, saturating. NaN stays NaN."""
    FNUZ: tl.constexpr = FP8 == "e4m3fnuz"
    code = _encode_magnitude(tl.minimum(tl.abs(x), 240.0 if FNUZ else 448.0), 8 if FNUZ else 7, 3)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:  # This flavour has no negative zero: that code is its NaN.
        code = tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, 0x7F, code | sign)
    return code.to(tl.uint8)


@triton.jit
def encode_float(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to DTYPE. NaN always gets the same bits, on which devices otherwise differ."""
    if DTYPE.is_fp32():
        bits = tl.where(x != x, 0x7FC00000, x.to(tl.int32, bitcast=True))
    else:
        NAN: tl.constexpr = 0x7FC0 if DTYPE.is_bf16() else 0x7E00
        bits = tl.where(x != x, NAN, x.to(DTYPE).to(tl.int16, bitcast=True)).to(tl.int16)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def finite_size(x: tl.tensor) -> tl.tensor:
    """Return the magnitudes from which scales are chosen. NaN and infinities count as 0."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def fp8_scale(largest: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Return the scale that maps `largest` to the largest code."""
    scale = tl.div_rn(largest, 240.0 if FP8 == "e4m3fnuz" else 448.0)
    return tl.maximum(scale, tl.full([], _MIN_SCALE, tl.float32))


@triton.jit
def _exponent(size: tl.tensor, ROUND_UP_FROM: tl.constexpr) -> tl.tensor:
    """Return a float32's exponent field, plus one if its mantissa is ROUND_UP_FROM or more."""
    return (size.to(tl.int32, bitcast=True) + ((1 << 23) - ROUND_UP_FROM)) >> 23


@triton.jit
def encode_fp8_groups(x: tl.tensor, RULE: tl.constexpr, LEAST_AMAX: tl.constexpr = 0.0) -> tuple:
    """Encode float32 `[rows, groups, n]` as e4m3fn codes, and float32 scales `[rows, groups]`."""
    largest = tl.maximum(tl.max(finite_size(x), 2), LEAST_AMAX)
    if RULE == "ceil":  # 448 is 1.75 * 2**8
        exponent = tl.maximum(_exponent(largest, 0x600001) - 8, 1)
        scales = (exponent << 23).to(tl.float32, bitcast=True)
    else:
        scales = fp8_scale(largest, "e4m3fn")
    return encode_fp8(tl.div_rn(x, scales[:, :, None]), "e4m3fn"), scales


@triton.jit
def encode_mxfp4(x: tl.tensor, RULE: tl.constexpr) -> tuple:
    """Encode float32 `[rows, groups, 32]` as uint8 `[rows, groups, 16]` and e8m0 scales."""
    # NaN outranks every finite magnitude as an integer, so one reduction finds both.
    sizes = tl.where(x != x, 0x7FC00000, finite_size(x).to(tl.int32, bitcast=True))
    largest = tl.max(sizes, 2)
    has_nan = largest == 0x7FC00000
    # 6 is 1.5 * 2**2. "ceil" rounds up from just above a mantissa of 1.5, and "even" from 1.75.
    exponent = _exponent(tl.where(has_nan, 0, largest), 0x400001 if RULE == "ceil" else 0x600000)
    scales = tl.maximum(exponent - 2, 0)
    scaled = x * ((254 - scales) << 23).to(tl.float32, bitcast=True)[:, :, None]
    sign = (x.to(tl.int32, bitcast=True) >> 28) & 8
    codes = _encode_magnitude(tl.minimum(tl.abs(scaled), 6.0), 1, 1) | sign
    codes = tl.where(has_nan[:, :, None], 0, codes).to(tl.uint8)
    even, odd = tl.split(tl.reshape(codes, [x.shape[0], x.shape[1], 16, 2]))
    return even | (odd << 4), tl.where(has_nan, 255, scales).to(tl.uint8)


@triton.jit
def fp16_descale(largest: tl.tensor) -> tuple:
    """Return a power-of-two descale that fits values up to `largest` in float16, and its inverse.

    bfloat16 has a wider range than float16 but fewer bits. So once it is divided by the descale it
    converts exactly, down to 2**-31 of `largest`.
    """
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15) - 14
    descale = (exponent << 23).to(tl.float32, bitcast=True)
    return descale, ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def widen_query(parts: tl.tuple, FP8: tl.constexpr, TYPE: tl.constexpr) -> tuple:
    """Return the `[row, column]` parts of Q as values that are exact in TYPE, and their descales.

    There is a descale for each row if bfloat16 has to fit float16. Otherwise it is the scalar 1.0.
    """
    descale = 1.0
    found: tl.tuple = ()
    if parts[0].dtype == tl.bfloat16 and TYPE.is_fp16():
        largest = tl.max(tl.abs(parts[0].to(tl.float32)), 1)
        if len(parts) > 1:
            largest = tl.maximum(largest, tl.max(tl.abs(parts[1].to(tl.float32)), 1))
        descale, quant_scale = fp16_descale(largest)
    for nth in tl.static_range(len(parts)):
        if parts[0].dtype == tl.uint8:
            found = found + (decode_fp8(parts[nth], FP8).to(tl.float32),)
        elif parts[0].dtype == tl.bfloat16 and TYPE.is_fp16():
            found = found + (parts[nth].to(tl.float32) * quant_scale[:, None],)
        else:
            found = found + (parts[nth],)
    return found, descale


# Quantised rows are multiplied as deinterleaved parts: part p of n has columns p, p + n and so on.
#
# Codes are loaded as int16, several an element, and taken apart just before the dots. With 16-bit
# elements the compiler pipelines the loads and transposes the values with ldmatrix; with 8-bit ones
# it does neither, and a kernel takes twice as long.


def load_mode(target: Target, is_e4m3fn: bool, *parts: torch.Tensor | None) -> str:
    """Choose how a cache's codes are loaded: "bytes", "pairs", or pairs with "native" decoding."""
    if not all(is_vectorizable(part) for part in parts if part is not None):
        return "bytes"
    return "native" if is_e4m3fn and target.capability >= 89 else "pairs"


@triton.jit
def unzip(x: tl.tensor, PARTS: tl.constexpr) -> tuple:
    """Deinterleave the columns of a tensor into 1, 2 or 4 parts."""
    parts: tl.tuple = (x,)
    if PARTS > 1:
        even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
        parts = (even, odd)
        if PARTS > 2:
            even, odd = unzip(even, 2), unzip(odd, 2)
            parts = (even[0], odd[0], even[1], odd[1])
    return parts


@triton.jit
def interleave_parts(parts: tl.tuple) -> tl.tensor:
    """Undo `unzip`."""
    x = parts[0]
    if len(parts) == 2:
        x = tl.interleave(x, parts[1])
    elif len(parts) == 4:
        x = tl.interleave(tl.interleave(x, parts[2]), tl.interleave(parts[1], parts[3]))
    return x


@triton.jit
def load_pairs(rows: tl.tensor, pair: tl.tensor, live: tl.tensor, LOAD: tl.constexpr) -> tl.tensor:
    """Load `[row, pair]` pairs of bytes as int16, in the way that the `load_mode` LOAD says.

    Pairs that are not live are zeros, so that no stale NaN reaches a matmul.
    """
    if LOAD == "bytes":
        low = tl.load(rows + 2 * pair, live, 0).to(tl.int16)
        pairs = low | tl.load(rows + 2 * pair + 1, live, 0).to(tl.int16) << 8
    else:
        pairs = tl.load(rows.to(tl.pointer_type(tl.int16)) + pair, live, 0)
    return pairs
