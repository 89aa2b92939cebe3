"""The matmuls of the m16 kernel, in which each warp has operands of its own, and their layouts.

They use mma.sync. The warps of a CTA are numbered as [split, row block, packed head]. Tensors are
[warp x row, column], and have the warp as a batch axis only around the matmuls.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from foveal.backends.common import int4
from foveal.backends.common.paged import PREFILL_BLOCK_M
from foveal.backends.common.scheduler import DECODE_ROWS, Segment
from foveal.backends.common.scores import Queries
from foveal.backends.hopper.paged.int4_tiles import load_scale_words
from foveal.backends.hopper.pipeline import reinterpret

_UNIT = gl.constexpr(1.01)  # `convert_q` keeps Q under 2**15, and its high byte must stay under 128


@gluon.constexpr_function
def _mma_layout(
    warps: int, operand: int | None, bits: int = 16
) -> gl.DotOperandLayout | gl.NVMMADistributedLayout:
    """Return the [warp, row, column] layout of operand 0 or 1, or for None of the accumulator."""
    acc = gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    return acc if operand is None else gl.DotOperandLayout(operand, acc, 32 // bits)


@gluon.jit
def warp_zeros(COLUMNS: gl.constexpr, OPERAND: gl.constexpr = None) -> gl.tensor:
    """Return [warp x row, column] zeros, laid out as an accumulator or as that OPERAND."""
    WARPS: gl.constexpr = gl.num_warps()
    zeros = gl.zeros([WARPS, DECODE_ROWS, COLUMNS], gl.float32, _mma_layout(WARPS, OPERAND))
    return zeros.reshape(WARPS * DECODE_ROWS, COLUMNS)


@gluon.jit
def _batched(x: gl.tensor, OPERAND: gl.constexpr = None) -> gl.tensor:
    """View [warp x row, column] as [warp, row, column]."""
    WARPS: gl.constexpr = gl.num_warps()
    x = x.reshape(WARPS, x.shape[0] // WARPS, x.shape[1])
    return gl.convert_layout(
        x, _mma_layout(WARPS, OPERAND, x.dtype.primitive_bitwidth), assert_trivial=True
    )


@gluon.jit
def warp_dot(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Return each warp's `acc + a b`. `b` is a part of `load_operand`'s result."""
    return mma_v2(_batched(a, 0), b, _batched(acc)).reshape(acc.shape)


@gluon.constexpr_function
def warp_rows(block_m: int, packed_heads: int) -> int:
    return min(block_m // packed_heads, DECODE_ROWS.value)


@gluon.constexpr_function
def row_blocks(block_m: int, packed_heads: int) -> int:
    """Return the blocks of rows of each packed head. The decode path of m128.py has only one."""
    rows = block_m // packed_heads
    return 1 if rows == PREFILL_BLOCK_M else rows // warp_rows(block_m, packed_heads)


@gluon.jit
def own_rows(x: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """Keep the first ROWS, 8 or 16, of the 16 rows that each warp has in a matmul."""
    return unstack_rows(x)[0] if ROWS < DECODE_ROWS else x


@gluon.jit
def stack_rows(first: gl.tensor, last: gl.tensor) -> gl.tensor:
    """Give each warp its 8 rows of `first`, and then those of `last`."""
    WARPS: gl.constexpr = gl.num_warps()
    both = gl.join(first, last).reshape(WARPS, 8, first.shape[1], 2)
    return both.permute(0, 3, 1, 2).reshape(WARPS * DECODE_ROWS, first.shape[1])


@gluon.jit
def unstack_rows(x: gl.tensor) -> tuple:
    WARPS: gl.constexpr = gl.num_warps()
    first, last = gl.split(x.reshape(WARPS, 2, 8, x.shape[1]).permute(0, 2, 3, 1))
    return first.reshape(WARPS * 8, x.shape[1]), last.reshape(WARPS * 8, x.shape[1])


@gluon.jit
def pad_rows(x: gl.tensor) -> gl.tensor:
    """Undo `own_rows` for float16. The added rows give results that nothing reads.

    They are the squares of the others. With zeros or copies, ptxas would assemble the operand again
    for every matmul.
    """
    return stack_rows(x, x * x) if x.shape[0] < gl.num_warps() * DECODE_ROWS else x


@gluon.jit
def load_operand(
    tile: gl.shared_memory_descriptor,
    queries: Queries,
    TRANSPOSE: gl.constexpr,
    OPERAND: gl.constexpr = 1,
) -> gl.tensor:
    """Load each warp's [key, column] share of a tile, in the layout of that OPERAND."""
    WARPS: gl.constexpr = gl.num_warps()
    HEADS: gl.constexpr = queries.packed_heads
    BLOCKS: gl.constexpr = row_blocks(queries.block_m, HEADS)
    SPLITS: gl.constexpr = WARPS // (BLOCKS * HEADS)
    KEYS: gl.constexpr = tile.shape[0] // SPLITS
    COLUMNS: gl.constexpr = tile.shape[1] // HEADS
    LAYOUT: gl.constexpr = _mma_layout(WARPS, OPERAND, tile.dtype.primitive_bitwidth)
    # Reshaping a dummy operand backwards gives the layout in which the load needs no shuffle.
    if TRANSPOSE:
        like = gl.zeros([WARPS, COLUMNS, KEYS], gl.int16, LAYOUT).permute(0, 2, 1)
    else:
        like = gl.zeros([WARPS, KEYS, COLUMNS], gl.int16, LAYOUT)
    every = like.reshape(SPLITS, BLOCKS, HEADS, KEYS, COLUMNS)
    like = gl.zeros([SPLITS, HEADS, KEYS, COLUMNS], gl.int16, gl.SliceLayout(1, every.type.layout))
    x = tile.load(like.permute(0, 2, 1, 3).reshape(tile.shape).type.layout)
    x = x.reshape(SPLITS, KEYS, HEADS, COLUMNS).permute(0, 2, 1, 3)
    x = gl.expand_dims(gl.convert_layout(x, like.type.layout, assert_trivial=True), 1)
    x = gl.broadcast(x, every)[0].reshape(WARPS, KEYS, COLUMNS)
    if TRANSPOSE:
        x = x.permute(0, 2, 1)
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def warp_scale_words(
    words: gl.shared_memory_descriptor,
    queries: Queries,
    like: gl.tensor,
    segment: Segment | None = None,
    first: gl.tensor = None,
) -> gl.tensor:
    """Do `load_scale_words` for a [warp x row, key] tensor, and return [warp x row, pair]."""
    HEADS: gl.constexpr = queries.packed_heads
    BLOCKS: gl.constexpr = row_blocks(queries.block_m, HEADS)
    SPLITS: gl.constexpr = gl.num_warps() // (BLOCKS * HEADS)
    by_warp = like.reshape(SPLITS, BLOCKS, HEADS, like.shape[0] // gl.num_warps(), like.shape[1])
    return load_scale_words(words, by_warp, segment, first).reshape(
        like.shape[0], like.shape[1] // 2
    )


@gluon.jit
def q_tile_row(queries: Queries, row: gl.tensor) -> gl.tensor:
    """Map an index of [warp x row] to a row of the Q tile, in which packed heads alternate."""
    HEADS: gl.constexpr = queries.packed_heads
    BLOCKS: gl.constexpr = row_blocks(queries.block_m, HEADS)
    ROWS: gl.constexpr = warp_rows(queries.block_m, HEADS)
    warp = row // ROWS
    return (warp // HEADS % BLOCKS * ROWS + row % ROWS) * HEADS + warp % HEADS


@gluon.jit
def tile_indices(like: gl.tensor) -> tuple:
    """Return the row and the column indices of a tensor, shaped to broadcast over it."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return row[:, None], gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def bias_of_products(q: gl.tuple) -> gl.tensor:
    """Return by how much the biases of `int4.masked_levels` raise each row's products."""
    SHAPE: gl.constexpr = [gl.num_warps(), q[0].shape[1], 8]
    found = warp_zeros(8)
    for nth in gl.static_range(4):
        biases = gl.full(
            SHAPE, int4.ODD_BIAS if nth % 2 else int4.EVEN_BIAS, gl.float16,
            _mma_layout(gl.num_warps(), 1),
        )  # fmt: skip
        found = warp_dot(q[nth], biases, found)
    return gl.max(found, 1)


# Q tiles of 8 rows. A warp waits for each of its mma.syncs, so both matmuls avoid the padding to 16
# rows, which halves their number. `Q K^T` over int4 is in 8-bit integers: Q's high bytes take 8
# rows and its low bytes the others. `P V` is transposed, which makes the rows its N axis.


@gluon.jit
def _nibble_columns(x: gl.tensor) -> tuple:
    """Cut [row, column] into the columns of a head's low nibbles and of its high ones, by byte."""
    return gl.split(
        x.reshape(x.shape[0], 2, 2, x.shape[1] // 4)
        .permute(0, 3, 1, 2)
        .reshape(x.shape[0], x.shape[1] // 2, 2)
    )


@gluon.jit
def integer_zeros(WIDTH: gl.constexpr) -> gl.tensor:
    """Return [warp x row, column] zeros, whose `_nibble_columns` are laid out as A operands."""
    WARPS: gl.constexpr = gl.num_warps()
    part = gl.zeros([WARPS, DECODE_ROWS, WIDTH // 2], gl.float32, _mma_layout(WARPS, 0, 8))
    both = gl.join(part, part).reshape(WARPS * DECODE_ROWS, WIDTH // 4, 2, 2)
    return both.permute(0, 2, 3, 1).reshape(WARPS * DECODE_ROWS, WIDTH)


@gluon.jit
def integer_q(q: gl.tensor) -> tuple:
    """Return the parts of `q / _UNIT` in integers, each row's bias, and the norm of its rounding.

    The bias is that of the row's products, and is NaN if q is not finite.
    """
    whole = (q * (1 / _UNIT) + 1.5 * 2**23).to(gl.int32, bitcast=True) - 0x4B400000  # it rounds
    low, high = _nibble_columns(stack_rows((whole + 128) >> 8, whole).to(gl.int8))
    bias = gl.sum(whole.to(gl.float32) + q * 0.0, 1) * (15 * _UNIT)
    return (low, high), bias, _UNIT * (q.shape[1] / 12) ** 0.5


@gluon.jit
def integer_products(q: gl.tuple, keys: gl.shared_memory_descriptor, queries: Queries) -> gl.tensor:
    """Return each warp's `Q K^T`, with twice a nibble for its level."""
    BYTES: gl.constexpr = gl.NVMMASharedLayout(keys.layout.swizzle_byte_width, 8)
    codes = reinterpret(keys, gl.int8, [keys.shape[0], 2 * keys.shape[1]], BYTES)
    nibbles = gl.inline_asm_elementwise(
        "{ .reg .b32 x; shr.u32 x, $2, 4; and.b32 $0, $2, 0x0F0F0F0F; and.b32 $1, x, 0x0F0F0F0F; }",
        "=r,=r,r", [load_operand(codes, queries, True)], (gl.int8, gl.int8), True, 4,
    )  # fmt: skip
    sums = warp_zeros(nibbles[0].shape[2]).to(gl.int32)
    high, low = unstack_rows(warp_dot(q[1], nibbles[1], warp_dot(q[0], nibbles[0], sums)))
    return (high * 256 + low).to(gl.float32) * (2 * _UNIT)


@gluon.jit
def transposed_zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    return gl.zeros([WARPS, COLUMNS, 8], gl.float32, _mma_layout(WARPS, None))


@gluon.jit
def by_rows(transposed: gl.tensor) -> gl.tensor:
    """View [warp, column, row] as [warp x row, column]."""
    return transposed.permute(0, 2, 1).reshape(8 * gl.num_warps(), transposed.shape[1])


@gluon.jit
def _transposed_probs(probs: gl.tensor) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    probs = probs.reshape(WARPS, 8, probs.shape[1]).permute(0, 2, 1)
    return gl.convert_layout(probs, _mma_layout(WARPS, 1), assert_trivial=True)


@gluon.jit
def transposed_dot(probs: gl.tensor, values: gl.tensor) -> gl.tensor:
    """Return each warp's `P V`. `values` is a part of an A operand, [warp, column, key]."""
    return by_rows(mma_v2(values, _transposed_probs(probs), transposed_zeros(values.shape[1])))


@gluon.jit
def transposed_nibble_dots(probs: gl.tensor, words: gl.tensor) -> tuple:
    """Do `transposed_dot` for each quarter of int4 values, in the units of `subnormal_nibbles`.

    One more matmul takes the 15 off all levels, which would cost an instruction for each pair.
    """
    probs, nibbles = _transposed_probs(probs), int4.subnormal_nibbles(words)
    offsets = gl.full_like(nibbles[0], -15 * int4.ODD_UNIT)
    odd = mma_v2(offsets, probs, transposed_zeros(words.shape[1]))
    starts = odd * (int4.EVEN_UNIT / int4.ODD_UNIT), odd
    found: gl.tuple = ()
    for nth in gl.static_range(4):
        found = found + (by_rows(mma_v2(nibbles[nth], probs, starts[nth % 2])),)
    return found


@gluon.jit
def for_rows_of(acc_o: gl.tensor, x: gl.tensor) -> gl.tensor:
    """Do `by_row`, with the shuffles that a transposed accumulator needs."""
    return gl.convert_layout(x, gl.SliceLayout(1, acc_o.type.layout))[:, None]
