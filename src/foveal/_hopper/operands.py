"""Layouts that take quantised keys and values from shared memory to wgmma, through registers.

A tile is 64 tokens, typed int32: several codes a word. No value moves between threads. Instead the
matmuls see the columns in the order in which they arrive, and the other side follows suit:
`key_order` permutes the query, and `value_order` undoes the permutation of the output.

A thread has eight neighbouring columns of the values, and multiplies them as two halves of four.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def mma_layout(warps: int, columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """An accumulator whose M axis is divided among the warps, for operands of so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.jit
def as_operand(x: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon.jit
def load_keys(words: gl.shared_memory_descriptor, MMA: gl.constexpr) -> gl.tensor:
    """For a format's `decode_keys`, but apart from it, so that a kernel can load well ahead."""
    return words.load(gl.DotOperandLayout(0, MMA, 1))


@gluon.jit
def key_order(q: gl.tensor, CODES: gl.constexpr) -> gl.tensor:
    """Permute a [row, column] query as `decode_keys` permutes keys with so many CODES a word."""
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
    """The [token, block] scales, repeated for each word of their blocks."""
    blocks = words.reshape(words.shape[0], scales.shape[1], words.shape[1] // scales.shape[1])
    scale = gl.broadcast(scales.load(gl.SliceLayout(2, blocks.type.layout))[:, :, None], blocks)[0]
    return gl.convert_layout(scale.reshape(words.shape), words.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _doublings(first: int, stop: int) -> list[int]:
    return [first << bit for bit in range((stop // first).bit_length() - 1)]


@gluon.constexpr_function
def _value_words(tokens: int, words: int, each: int) -> gl.DistributedLinearLayout:
    """[token, word], `each` words of a token to a thread. Swizzled by 128, it has no conflicts."""
    registers = [[1, 0], *([0, n] for n in _doublings(1, each))]
    registers += [[n, 0] for n in _doublings(8, tokens)]
    lanes = [[2, 0], [4, 0], *([0, n] for n in _doublings(each, 8 * each))]
    warps = [[0, n] for n in _doublings(8 * each, words)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [tokens, words])


@gluon.jit
def load_values(words: gl.shared_memory_descriptor) -> tuple:
    """The words that hold each half of the values, for 64 columns a warp."""
    TOKENS: gl.constexpr = words.shape[0]
    WORDS: gl.constexpr = words.shape[1]
    EACH: gl.constexpr = WORDS // (8 * gl.num_warps())
    loaded = words.load(_value_words(TOKENS, WORDS, EACH))
    halves = loaded, loaded
    if EACH == 2:
        halves = gl.split(loaded.reshape(TOKENS, WORDS // 2, 2))
    return halves


@gluon.jit
def value_operand(columns: gl.tuple, MMA: gl.constexpr) -> gl.tensor:
    """One half from a format's `decode_values` as [permuted column, token]."""
    TOKENS: gl.constexpr = columns[0].shape[0]
    WARPS: gl.constexpr = columns[0].shape[1] // 8
    values = gl.join(gl.join(columns[0], columns[1]), gl.join(columns[2], columns[3]))
    values = values.reshape(TOKENS, WARPS, 8, 2, 2).permute(4, 1, 3, 2, 0)
    return as_operand(values.reshape(32 * WARPS, TOKENS), MMA)


@gluon.constexpr_function
def output_layout(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """A thread has eight neighbouring columns, one 16-byte store."""
    registers = [[0, 1], [0, 2], [0, 4], [1, 0], *([n, 0] for n in _doublings(8, rows))]
    lanes = [[2, 0], [4, 0], [0, 8], [0, 16], [0, 32]]
    warps = [[0, n] for n in _doublings(64, columns)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])


@gluon.jit
def value_order(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """The [permuted column, row] products of both halves of the values as [row, column]."""
    WARPS: gl.constexpr = low.shape[0] // 32
    ROWS: gl.constexpr = low.shape[1]
    total = gl.join(low, high).reshape(2, WARPS, 2, 8, ROWS, 2).permute(4, 1, 3, 5, 0, 2)
    total = total.reshape(ROWS, 64 * WARPS)
    return gl.convert_layout(total, output_layout(ROWS, 64 * WARPS), assert_trivial=True)


@gluon.constexpr_function
def _four_columns(columns: int, warps: int) -> gl.DistributedLinearLayout:
    second = [[0, columns // 4]] * (warps // 8)
    registers = [[0, 1], [0, 2], [8, 0], *([0, n] for n in _doublings(16, columns))]
    registers = [step for step in registers if step not in second]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    rows = [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, rows + second, [], [64, columns])


@gluon.jit
def whole_sectors(total: gl.tensor) -> gl.tensor:
    """An accumulator of 64 rows after one exchange between lanes, for stores of whole sectors.

    Of eight warps, the last four have the second and the fourth quarter of the columns.
    """
    return gl.convert_layout(total, _four_columns(total.shape[1], gl.num_warps()))
