"""FP8 keys and values as float16 A operands of wgmma. See operands.py for their order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def decode_keys(words: gl.tensor) -> gl.tensor:
    """[token, word] as [token, column], each 16 columns in `key_order`."""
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
def decode_values(words: gl.tensor) -> tuple:
    """The four columns of each word. Neighbouring registers must hold neighbouring tokens."""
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
    """[token, pair] of codes as [token, column], in their own order."""
    even, odd = gl.inline_asm_elementwise(
        "{ .reg .b32 x; cvt.rn.f16x2.e4m3x2 x, $2; mov.b32 {$0, $1}, x; }",
        "=h,=h,h", [pairs], (gl.float16, gl.float16), True, 1,
    )  # fmt: skip
    return gl.join(even, odd).reshape(pairs.shape[0], 2 * pairs.shape[1])
