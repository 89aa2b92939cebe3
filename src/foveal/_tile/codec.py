"""Conversions to and from FP8 and MXFP4, and of queries to the float16 that the matmuls take.

The portable conversions use integer operations alone: sm_80 has no FP8 type, each AMD part has one
flavour of it, and the interpreter misrounds it. Every e4m3 value is exact in float16.
"""

import triton
import triton.language as tl


@triton.jit
def _high_byte_as_half(bits: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """The e4m3 code in the high byte of an int16, as a float16."""
    # Moved into place, the fields keep their exponent's bias; the product removes it.
    value = ((bits >> 1) & (0xBF80 - 0x10000)).to(tl.float16, bitcast=True)
    if FP8 == "e4m3fnuz":
        value, is_nan = value * 128, (bits & -0x100) == -0x8000
    else:
        value, is_nan = value * 256, (bits & 0x7F00) == 0x7F00
    return tl.where(is_nan, float("nan"), value).to(tl.float16)


@triton.jit
def decode_fp8(codes: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """uint8 codes of the flavour "e4m3fn" or "e4m3fnuz" as float16."""
    return _high_byte_as_half(codes.to(tl.int16) << 8, FP8)


@triton.jit
def decode_fp8_pairs(pairs: tl.tensor, FP8: tl.constexpr, NATIVE: tl.constexpr) -> tuple:
    """int16 pairs of codes as two float16 tensors. NATIVE needs e4m3fn, and sm_89 or later."""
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
    """The low nibble of each integer as float32."""
    bits = ((codes & 8).to(tl.int16) << 12) | ((codes & 7).to(tl.int16) << 9)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """uint8 scales as float32. Byte 0 is 2**-127, which is subnormal, and 255 is NaN."""
    codes = codes.to(tl.int32)
    bits = (codes << 23) | tl.where((codes == 0) | (codes == 255), 1 << 22, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def encode_fp8(x: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """float32 as uint8 codes: to nearest, ties to even, saturating; NaN stays NaN."""
    FNUZ: tl.constexpr = FP8 == "e4m3fnuz"
    BIAS: tl.constexpr = 8 if FNUZ else 7
    size = tl.minimum(tl.abs(x), 240.0 if FNUZ else 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
    # Adding a number whose last bit is one subnormal step makes the adder do the rounding.
    subnormal = (size + 2.0 ** (21 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:  # it has no negative zero: that code is its NaN
        code = tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, 0x7F, code | sign)
    return code.to(tl.uint8)


@triton.jit
def half_unit(largest: tl.tensor) -> tuple:
    """Return a power of two in which values up to `largest` fit float16, and its reciprocal.

    bfloat16 has a wider range than float16 but fewer bits, so in this unit it converts exactly,
    down to 2**-31 of `largest`.
    """
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15) - 14
    unit = (exponent << 23).to(tl.float32, bitcast=True)
    return unit, ((254 - exponent) << 23).to(tl.float32, bitcast=True)
