"""FP8 keys and values from shared memory as float16 A operands of wgmma.

A tile is 64 tokens, typed int32: four e4m3 codes a word. No value moves between threads. Instead
the matmuls see the columns in the order in which they arrive, and the other side follows suit:
`key_order` permutes the query, and `value_order` undoes the permutation of the output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def mma_layout(warps: int, rows: int) -> gl.NVMMADistributedLayout:
    """The accumulator of a transposed product, whose N axis is the `rows` query rows."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 16])


@gluon.jit
def load_keys(words: gl.shared_memory_descriptor, MMA: gl.constexpr) -> gl.tensor:
    """Apart from `decode_keys`, so that a kernel can load well ahead."""
    return words.load(gl.DotOperandLayout(0, MMA, 1))


@gluon.jit
def decode_keys(words: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """[token, word] from `load_keys` as [token, column], each 16 columns in `key_order`."""
    WORDS: gl.constexpr = words.shape[1]
    a, b, c, d = gl.inline_asm_elementwise(
        "{ .reg .b16 l, h; .reg .b32 x, y; mov.b32 {l, h}, $4; cvt.rn.f16x2.e4m3x2 x, l;"
        " cvt.rn.f16x2.e4m3x2 y, h; mov.b32 {$0, $1}, x; mov.b32 {$2, $3}, y; }",
        "=h,=h,=h,=h,r", [words],
        (gl.float16, gl.float16, gl.float16, gl.float16), True, 1,
    )  # fmt: skip
    keys = gl.join(gl.join(a, b), gl.join(c, d)).reshape(64, WORDS // 4, 4, 2, 2)
    keys = keys.permute(0, 1, 4, 2, 3).reshape(64, 4 * WORDS)
    return gl.convert_layout(keys, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon.jit
def key_order(q: gl.tensor) -> gl.tensor:
    """Permute the columns of a [row, column] query as `decode_keys` permutes those of the keys."""
    ROWS: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    return q.reshape(ROWS, COLUMNS // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)


@gluon.constexpr_function
def _warp_bases(warps: int, columns: int) -> list[list[int]]:
    return [[0, columns << bit] for bit in range(warps.bit_length() - 1)]


@gluon.constexpr_function
def _value_words(warps: int) -> gl.DistributedLinearLayout:
    """[token, word]: a thread reads 8 bytes of a token, free of conflicts if swizzled by 128."""
    registers = [[1, 0], [0, 1], [8, 0], [16, 0], [32, 0]]
    lanes = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(
        registers, lanes, _warp_bases(warps, 16), [], [64, 16 * warps]
    )


@gluon.jit
def load_values(words: gl.shared_memory_descriptor) -> tuple:
    """The even and the odd words of each token, 64 columns a warp."""
    WORDS: gl.constexpr = words.shape[1]
    return gl.split(words.load(_value_words(WORDS // 16)).reshape(64, WORDS // 2, 2))


@gluon.jit
def decode_values(words: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """One half from `load_values` as [permuted column, token]."""
    WARPS: gl.constexpr = words.shape[1] // 8
    a, b, c, d = gl.inline_asm_elementwise(  # from one word of each of two tokens
        "{ .reg .b32 x, y; .reg .b16 a, b, c, d;"
        " prmt.b32 x, $4, $5, 0x5140; prmt.b32 y, $4, $5, 0x7362;"
        " mov.b32 {a, b}, x; mov.b32 {c, d}, y;"
        " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;"
        " cvt.rn.f16x2.e4m3x2 $2, c; cvt.rn.f16x2.e4m3x2 $3, d; }",
        "=r,=r,=r,=r,r,r", [words],
        (gl.float16, gl.float16, gl.float16, gl.float16), True, 2,
    )  # fmt: skip
    values = gl.join(gl.join(a, b), gl.join(c, d)).reshape(64, WARPS, 8, 2, 2)
    values = values.permute(4, 1, 3, 2, 0).reshape(32 * WARPS, 64)
    return gl.convert_layout(values, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon.constexpr_function
def output_layout(warps: int) -> gl.DistributedLinearLayout:
    """[16 rows, column]: a thread has eight neighbouring columns, one 16-byte store."""
    registers = [[0, 1], [0, 2], [0, 4], [1, 0], [8, 0]]
    lanes = [[2, 0], [4, 0], [0, 8], [0, 16], [0, 32]]
    return gl.DistributedLinearLayout(
        registers, lanes, _warp_bases(warps, 64), [], [16, 64 * warps]
    )


@gluon.jit
def value_order(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    """The [permuted column, row] products of both halves of the values as [row, column]."""
    WARPS: gl.constexpr = even.shape[0] // 32
    total = gl.join(even, odd).reshape(2, WARPS, 2, 8, 16, 2).permute(4, 1, 3, 5, 0, 2)
    total = total.reshape(16, 64 * WARPS)
    return gl.convert_layout(total, output_layout(WARPS), assert_trivial=True)
