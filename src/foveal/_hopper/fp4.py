"""MXFP4 keys and values as bfloat16 A operands of wgmma. See operands.py for their order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


def _decode(results: tuple[str, ...]) -> str:
    """PTX that turns the word `w` into four pairs, of nibbles n and n + 4, times the pair `s`.

    With its sign in bit 15 and its magnitude in bits 6 to 8, a nibble reads as 2**-126 of its value
    in bfloat16. One selection spreads both nibbles of a byte that way, four bits apart.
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
    + _decode(("a", "b", "c", "d"))
    + " mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b; mov.b32 {$4, $5}, c; mov.b32 {$6, $7}, d; }"
)
_LOW_VALUES, _HIGH_VALUES = (
    gl.constexpr(
        f"{{ .reg .b32 w, s; prmt.b32 w, $4, $5, {halves}; mov.b32 s, $6;"
        + _decode(("$0", "$1", "$2", "$3"))
        + " }"
    )
    for halves in ("0x5410", "0x7632")
)


@gluon.jit
def split_scales(parts: gl.tuple) -> tuple:
    """Return [token, block] e8m0 scales as the decoders take them, and each token's unit.

    Their factors include 2**126, so a token with a scale above 2 is decoded in a larger unit.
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
def decode_keys(words: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """[token, word] as [token, column], each 32 columns in `key_order`. Each word has a `scale`."""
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
def decode_values(words: gl.tensor, scale: gl.tensor, HIGH: gl.constexpr) -> tuple:
    """Four of the columns of each word. Neighbouring registers must hold neighbouring tokens."""
    return gl.inline_asm_elementwise(
        _HIGH_VALUES if HIGH else _LOW_VALUES, "=r,=r,=r,=r,r,r,r", [words, scale],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2,
    )  # fmt: skip
