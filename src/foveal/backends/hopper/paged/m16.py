"""Paged attention for Q tiles of up to 32 rows a KV head: the decode kernel, bound by memory.

There is no warp specialisation. All of a CTA's 4 or 8 warps copy K and V with `cp.async` into a
multi-stage buffer, and all of them compute. They use mma.sync, since wgmma would pad to 64 rows.

A KV tile spans `packed_heads` neighbouring KV heads, so that the CTA reads long pieces of memory.
Each warp takes a block of 16 rows of one of those heads. Where there are more warps than blocks,
they split the tile's keys. A warp has its own softmax and accumulator, so no result crosses warps
until the segment ends, when the splits are merged by their LSEs. For each segment the warps call:

    begin_segment    loads Q into registers
    qk_step          computes one KV tile's masked scores
    pv_step          does that tile's softmax step, and adds `P V`
    end_segment      returns each warp's normalised output and its LSE
    merge_and_store  merges the splits, and stores the result

The decode path of m128.py calls the same five functions.

FP8 is converted to float16 in registers. Codes are loaded in pairs, so they come as two
deinterleaved parts, of the even and the odd columns; Q and the accumulator then have two parts too.
Int4 comes as four parts, and its scales go onto the products and the probabilities. Its softmax
costs as much as its loads, so it also has Q tiles of 8 rows, which only the matmuls pad to 16.
Tensors are [warp x row, column], and have the warp as a batch axis only around the matmuls.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from foveal.backends.common import int4
from foveal.backends.common.paged import (
    PREFILL_BLOCK_M,
    PagedInputs,
    decode_parts,
    describe_rows,
    join_parts,
    load_q,
    mma_type,
    split_q,
)
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import pdl_launch_dependents
from foveal.backends.common.results import Results, finish_rows, store_out
from foveal.backends.common.scheduler import DECODE_ROWS, Partition, Segment, next_segment
from foveal.backends.common.scores import Queries, Rows, finish, live_rows, tile_scores
from foveal.backends.common.softmax import (
    Softmax,
    cast_probs,
    merge_weights,
    reciprocal,
    softmax_step,
)
from foveal.backends.hopper.lazy_softmax import as_rows, by_row, reduce_row_max
from foveal.backends.hopper.paged.int4_tiles import (
    copy_scales,
    load_scales,
    look_up_pairs,
    make_scale_buffers,
    scales_of,
)
from foveal.backends.hopper.paged.loads import (
    copy_kv_tile,
    flag_tile_pages,
    look_up_pages,
    make_kv_buffer,
    make_prefetch_buffer,
    prefetch_table,
)
from foveal.backends.hopper.pipeline import reinterpret
from foveal.backends.hopper.split_kv import find_own_work_range, prefetch_indices, wait_for_inputs

_UNIT = gl.constexpr(1.01)  # `convert_q` keeps Q under 2**15, and its high byte must stay under 128


class WarpQuery(NamedTuple):
    """Each warp's 16 rows of Q, in registers."""

    parts: Any  # an A operand for each part of K, and for each term of Q
    rows: Rows
    biases: Any  # a tuple with `_bias_of_products` if the keys' levels keep theirs, or empty


class WarpState(NamedTuple):
    """What each warp carries from one KV tile to the next."""

    softmax: Softmax
    acc_o: Any  # an accumulator for each part of V
    peaks: Any  # a tuple with the `peak` of `int4.weigh` if it has scales, or empty


# Matmuls in which each warp has operands of its own.


@gluon.constexpr_function
def _mma_layout(
    warps: int, operand: int | None, bits: int = 16
) -> gl.DotOperandLayout | gl.NVMMADistributedLayout:
    """Return the [warp, row, column] layout of operand 0 or 1, or for None of the accumulator."""
    acc = gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    return acc if operand is None else gl.DotOperandLayout(operand, acc, 32 // bits)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, OPERAND: gl.constexpr = None) -> gl.tensor:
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
def _dot(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Return each warp's `acc + a b`. `b` is a part of `_load_operand`'s result."""
    return mma_v2(_batched(a, 0), b, _batched(acc)).reshape(acc.shape)


@gluon.constexpr_function
def _warp_rows(block_m: int, packed_heads: int) -> int:
    return min(block_m // packed_heads, DECODE_ROWS.value)


@gluon.constexpr_function
def _row_blocks(block_m: int, packed_heads: int) -> int:
    """Return the blocks of rows of each packed head. The decode path of m128.py has only one."""
    rows = block_m // packed_heads
    return 1 if rows == PREFILL_BLOCK_M else rows // _warp_rows(block_m, packed_heads)


@gluon.jit
def _own_rows(x: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """Keep the first ROWS, 8 or 16, of the 16 rows that each warp has in a matmul."""
    return _unstacked(x)[0] if ROWS < DECODE_ROWS else x


@gluon.jit
def _stacked(first: gl.tensor, last: gl.tensor) -> gl.tensor:
    """Give each warp its 8 rows of `first`, and then those of `last`."""
    WARPS: gl.constexpr = gl.num_warps()
    both = gl.join(first, last).reshape(WARPS, 8, first.shape[1], 2)
    return both.permute(0, 3, 1, 2).reshape(WARPS * DECODE_ROWS, first.shape[1])


@gluon.jit
def _unstacked(x: gl.tensor) -> tuple:
    WARPS: gl.constexpr = gl.num_warps()
    first, last = gl.split(x.reshape(WARPS, 2, 8, x.shape[1]).permute(0, 2, 3, 1))
    return first.reshape(WARPS * 8, x.shape[1]), last.reshape(WARPS * 8, x.shape[1])


@gluon.jit
def _padded(x: gl.tensor) -> gl.tensor:
    """Undo `_own_rows` for float16. The added rows give results that nothing reads.

    They are the squares of the others. With zeros or copies, ptxas would assemble the operand again
    for every matmul.
    """
    return _stacked(x, x * x) if x.shape[0] < gl.num_warps() * DECODE_ROWS else x


@gluon.jit
def _load_operand(
    tile: gl.shared_memory_descriptor,
    queries: Queries,
    TRANSPOSE: gl.constexpr,
    OPERAND: gl.constexpr = 1,
) -> gl.tensor:
    """Load each warp's [key, column] share of a tile, in the layout of that OPERAND.

    The warps are numbered as [split, row block, packed head].
    """
    WARPS: gl.constexpr = gl.num_warps()
    HEADS: gl.constexpr = queries.packed_heads
    BLOCKS: gl.constexpr = _row_blocks(queries.block_m, HEADS)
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
def _warp_scales(
    words: gl.shared_memory_descriptor,
    queries: Queries,
    like: gl.tensor,
    segment: Segment | None = None,
    first: gl.tensor = None,
) -> gl.tensor:
    """Do `load_scales` for a [warp x row, key] tensor."""
    HEADS: gl.constexpr = queries.packed_heads
    BLOCKS: gl.constexpr = _row_blocks(queries.block_m, HEADS)
    SPLITS: gl.constexpr = gl.num_warps() // (BLOCKS * HEADS)
    by_warp = like.reshape(SPLITS, BLOCKS, HEADS, like.shape[0] // gl.num_warps(), like.shape[1])
    scales = load_scales(words, by_warp, segment, first).reshape(like.shape)
    return gl.convert_layout(scales, like.type.layout, assert_trivial=True)


@gluon.jit
def _q_tile_row(queries: Queries, row: gl.tensor) -> gl.tensor:
    """Map an index of [warp x row] to a row of the Q tile, in which packed heads alternate."""
    HEADS: gl.constexpr = queries.packed_heads
    BLOCKS: gl.constexpr = _row_blocks(queries.block_m, HEADS)
    ROWS: gl.constexpr = _warp_rows(queries.block_m, HEADS)
    warp = row // ROWS
    return (warp // HEADS % BLOCKS * ROWS + row % ROWS) * HEADS + warp % HEADS


@gluon.jit
def _indices(like: gl.tensor) -> tuple:
    """Return the row and the column indices of a tensor, shaped to broadcast over it."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return row[:, None], gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _bias_of_products(q: gl.tuple) -> gl.tensor:
    """Return by how much the biases of `int4.masked_levels` raise each row's products."""
    SHAPE: gl.constexpr = [gl.num_warps(), q[0].shape[1], 8]
    found = _zeros(8)
    for nth in gl.static_range(4):
        biases = gl.full(
            SHAPE, int4.ODD_BIAS if nth % 2 else int4.EVEN_BIAS, gl.float16,
            _mma_layout(gl.num_warps(), 1),
        )  # fmt: skip
        found = _dot(q[nth], biases, found)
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
def _integer_zeros(WIDTH: gl.constexpr) -> gl.tensor:
    """Return [warp x row, column] zeros, whose `_nibble_columns` are laid out as A operands."""
    WARPS: gl.constexpr = gl.num_warps()
    part = gl.zeros([WARPS, DECODE_ROWS, WIDTH // 2], gl.float32, _mma_layout(WARPS, 0, 8))
    both = gl.join(part, part).reshape(WARPS * DECODE_ROWS, WIDTH // 4, 2, 2)
    return both.permute(0, 2, 3, 1).reshape(WARPS * DECODE_ROWS, WIDTH)


@gluon.jit
def _integer_q(q: gl.tensor) -> tuple:
    """Return the parts of `q / _UNIT` in integers, and the bias of each row's products.

    That bias is NaN if q is not finite.
    """
    whole = (q * (1 / _UNIT) + 1.5 * 2**23).to(gl.int32, bitcast=True) - 0x4B400000  # it rounds
    low, high = _nibble_columns(_stacked((whole + 128) >> 8, whole).to(gl.int8))
    return (low, high), gl.sum(whole.to(gl.float32) + q * 0.0, 1) * (15 * _UNIT)


@gluon.jit
def _integer_products(
    q: gl.tuple, keys: gl.shared_memory_descriptor, queries: Queries
) -> gl.tensor:
    """Return each warp's `Q K^T`, with twice a nibble for its level."""
    BYTES: gl.constexpr = gl.NVMMASharedLayout(keys.layout.swizzle_byte_width, 8)
    codes = reinterpret(keys, gl.int8, [keys.shape[0], 2 * keys.shape[1]], BYTES)
    nibbles = gl.inline_asm_elementwise(
        "{ .reg .b32 x; shr.u32 x, $2, 4; and.b32 $0, $2, 0x0F0F0F0F; and.b32 $1, x, 0x0F0F0F0F; }",
        "=r,=r,r", [_load_operand(codes, queries, True)], (gl.int8, gl.int8), True, 4,
    )  # fmt: skip
    sums = _zeros(nibbles[0].shape[2]).to(gl.int32)
    high, low = _unstacked(_dot(q[1], nibbles[1], _dot(q[0], nibbles[0], sums)))
    return (high * 256 + low).to(gl.float32) * (2 * _UNIT)


@gluon.jit
def _transposed_zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    return gl.zeros([WARPS, COLUMNS, 8], gl.float32, _mma_layout(WARPS, None))


@gluon.jit
def _by_rows(transposed: gl.tensor) -> gl.tensor:
    """View [warp, column, row] as [warp x row, column]."""
    return transposed.permute(0, 2, 1).reshape(8 * gl.num_warps(), transposed.shape[1])


@gluon.jit
def _transposed_dot(probs: gl.tensor, values: gl.tensor) -> gl.tensor:
    """Return each warp's `P V`. `values` is a part of an A operand, [warp, column, key]."""
    WARPS: gl.constexpr = gl.num_warps()
    probs = probs.reshape(WARPS, 8, probs.shape[1]).permute(0, 2, 1)
    probs = gl.convert_layout(probs, _mma_layout(WARPS, 1), assert_trivial=True)
    return _by_rows(mma_v2(values, probs, _transposed_zeros(values.shape[1])))


@gluon.jit
def _for_rows_of(acc_o: gl.tensor, x: gl.tensor) -> gl.tensor:
    """Do `by_row`, with the shuffles that a transposed accumulator needs."""
    return gl.convert_layout(x, gl.SliceLayout(1, acc_o.type.layout))[:, None]


# Each warp's attention over a segment.


@gluon.jit
def begin_segment(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    keys: gl.shared_memory_descriptor,
    values: gl.shared_memory_descriptor,
) -> tuple:
    """Return the WarpQuery and an empty WarpState, for tiles of the types of these."""
    PARTS: gl.constexpr = inputs.k_parts if keys.dtype == gl.int16 else 1
    V_PARTS: gl.constexpr = inputs.v_parts if values.dtype == gl.int16 else 1
    HEADS: gl.constexpr = partition.queries.packed_heads
    BLOCKS: gl.constexpr = _row_blocks(partition.queries.block_m, HEADS)
    ROWS: gl.constexpr = _warp_rows(partition.queries.block_m, HEADS)
    no_scores = _own_rows(_zeros(keys.shape[0] * BLOCKS * HEADS // gl.num_warps()), ROWS)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, no_scores.type.layout)
    zero = opaque_zero(segment.first)
    IN_INTEGERS: gl.constexpr = ROWS == 8 and PARTS == 4 and inputs.q_terms == 1
    if IN_INTEGERS:
        like = _own_rows(_integer_zeros(inputs.width), ROWS)
    elif inputs.k_parts == 4:
        like = _own_rows(_zeros(inputs.width, 0), ROWS)
    else:
        like = join_parts((_own_rows(_zeros(inputs.width // PARTS, 0), ROWS),) * PARTS)
    row, column = _indices(like)
    row = _q_tile_row(partition.queries, row) + zero
    q, row_descale, shifts = load_q(
        inputs, partition.queries, segment.q_tile, row, column, not IN_INTEGERS
    )
    if len(row_descale.shape):
        row_descale = gl.convert_layout(row_descale, BY_ROW, assert_trivial=True)
    if len(shifts):
        shifts = (as_rows(shifts[0], no_scores),)
    row = _q_tile_row(partition.queries, gl.arange(0, no_scores.shape[0], BY_ROW)) + zero
    rows = describe_rows(inputs, partition.queries, segment, row, row_descale, shifts)
    softmax = Softmax(gl.max(no_scores, 1) - float("inf"), gl.sum(no_scores, 1, keep_dims=True))
    COLUMNS: gl.constexpr = inputs.v_width // V_PARTS
    acc_o = (_by_rows(_transposed_zeros(COLUMNS)) if ROWS == 8 else _zeros(COLUMNS),) * V_PARTS
    terms: gl.tuple = ()
    biases: gl.tuple = ()
    peaks: gl.tuple = ()
    if IN_INTEGERS:
        parts, bias = _integer_q(q[0])
        biases = (bias,)
    else:
        for nth in gl.static_range(len(q)):
            terms = terms + (_padded(q[nth]),)
        parts = split_q(terms, PARTS)
        if PARTS == 4 and len(q) == 1:  # a second term is for accuracy, which biases would cost
            biases = (_bias_of_products(parts),)
    if V_PARTS == 4:
        peaks = (gl.zeros_like(softmax.row_max),)
    return WarpQuery(parts, rows, biases), WarpState(softmax, acc_o, peaks)


@gluon.jit
def qk_step(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    q: WarpQuery,
    keys: gl.shared_memory_descriptor,
    first: gl.tensor,
    scales: gl.shared_memory_descriptor = None,
) -> gl.tensor:
    """Return each warp's `tile_scores` for its share of `keys`, which start at position `first`."""
    PARTS: gl.constexpr = inputs.k_parts if keys.dtype == gl.int16 else 1
    HEADS: gl.constexpr = partition.queries.packed_heads
    BLOCK_N: gl.constexpr = keys.shape[0]
    ROWS: gl.constexpr = _warp_rows(partition.queries.block_m, HEADS)
    SHARERS: gl.constexpr = HEADS * _row_blocks(partition.queries.block_m, HEADS)
    WARP_KEYS: gl.constexpr = BLOCK_N * SHARERS // gl.num_warps()
    if q.parts[0].dtype == gl.int8:
        products = _integer_products(q.parts, keys, partition.queries)
    else:
        operand = _load_operand(keys, partition.queries, True)
        if len(q.biases):
            parts, products = int4.masked_levels(operand, True), _zeros(WARP_KEYS)
        else:
            parts, products = decode_parts(inputs, operand, PARTS, True), _zeros(WARP_KEYS)
        for nth in gl.static_range(len(q.parts)):
            products = _dot(q.parts[nth], parts[nth % PARTS], products)
        products = _own_rows(products, ROWS)
    if len(q.biases):
        products -= by_row(q.biases[0], products)
    if scales is not None:
        products *= _warp_scales(scales, partition.queries, products)
    row, key = _indices(products)
    key += row // (ROWS * SHARERS) * WARP_KEYS
    return tile_scores(
        products, inputs.scoring, partition.queries, segment, q.rows, first, key, BLOCK_N
    )


@gluon.jit
def pv_step(
    inputs: PagedInputs,
    partition: Partition,
    q: WarpQuery,
    state: WarpState,
    scores: gl.tensor,
    values: gl.shared_memory_descriptor,
    scales: gl.tensor = None,
) -> WarpState:
    """Do the softmax step for a KV tile's scores, and add `P V` to the rescaled accumulator.

    Tensor cores truncate as they accumulate, so each tile's `P V` starts from zero.
    """
    ROWS: gl.constexpr = scores.shape[0] // gl.num_warps()
    softmax, probs, row_scale = softmax_step(
        state.softmax, scores, reduce_row_max(scores), 1, q.rows.exp_scale, True
    )
    peaks: gl.tuple = ()
    if scales is None:
        probs = cast_probs(probs, mma_type(inputs.k.ptr.dtype))
    else:
        probs, peak, row_scale = int4.weigh(probs, scales, state.peaks[0], row_scale)
        peaks = (peak,)
    operand = _load_operand(values, partition.queries, ROWS == 8, 0 if ROWS == 8 else 1)
    parts = decode_parts(inputs, operand, len(state.acc_o), True)
    acc_o: gl.tuple = ()
    for nth in gl.static_range(len(parts)):
        if ROWS == 8:
            pv = _transposed_dot(probs, parts[nth])
        else:
            pv = _dot(probs, parts[nth], gl.zeros_like(state.acc_o[nth]))
        acc_o = acc_o + (state.acc_o[nth] * _for_rows_of(pv, row_scale) + pv,)
    return WarpState(softmax, acc_o, peaks)


@gluon.jit
def end_segment(q: WarpQuery, state: WarpState) -> tuple:
    """Return each warp's normalised output, and its LSE in log2 units."""
    norm, log2_sum = finish(
        state.softmax, q.rows, gl.float16 if q.parts[0].dtype == gl.int8 else q.parts[0].dtype
    )
    if len(state.peaks):
        norm *= state.peaks[0]
    acc_o = join_parts(state.acc_o)
    return acc_o * _for_rows_of(acc_o, norm), log2_sum


@gluon.constexpr_function
def splits_layout(splits: int, rows: int, width: int, warps: int) -> gl.BlockedLayout:
    """Return a [split, row, column] layout in which a thread has all splits of eight columns."""
    lanes = min(max(32 * warps // rows, 4), width // 8)
    return gl.BlockedLayout([splits, 1, 8], [1, 32 // lanes, lanes], [1, warps, 1], [2, 1, 0])


@gluon.jit
def in_own_basis(results: Results, acc_o: gl.tensor) -> gl.tensor:
    """Rotate an accumulator over int4 values back. Each of its rows must lie within one warp."""
    if results.is_rotated is not None:
        rotated = int4.rotated_back(acc_o, _indices(acc_o)[1])
        acc_o = gl.convert_layout(rotated, acc_o.type.layout, assert_trivial=True)
    return acc_o


@gluon.jit
def merge_and_store(
    partition: Partition, results: Results, segment: Segment, outs: gl.tensor, log2_sums: gl.tensor
) -> None:
    """Merge the results of `end_segment`, given in `splits_layout`, and store the segment's."""
    weight, row_max, row_sum = merge_weights(log2_sums[:, :, None], 0)
    acc_o, row_max, row_sum = gl.sum(outs * weight, 0), gl.sum(row_max, 0), gl.sum(row_sum, 0)
    acc_o = in_own_basis(results, acc_o)
    row, column = _indices(acc_o)
    row = _q_tile_row(partition.queries, row) + opaque_zero(segment.first)
    log2_sum = row_max + gl.log2(row_sum)
    factor = finish_rows(results, partition.queries, segment, row, reciprocal(row_sum), log2_sum)
    store_out(results, partition.queries, segment, row, column, acc_o * factor)


# The kernel.


class Stages(NamedTuple):
    """The buffers of all stages."""

    kv: Any  # K's and V's
    like: Any  # the one of those for which pages are looked up
    scales: Any  # from `make_scale_buffers`


@gluon.jit
def _look_up(
    partition: Partition,
    segment: Segment,
    stages: Stages,
    tile: gl.tensor,
    BYTES: gl.constexpr,
    ARE_PAIRED: gl.constexpr,
) -> tuple:
    """Return the pages for `_issue_copies`: those of the keys, and those of their scales."""
    pages = look_up_pages(partition.requests, segment, stages.like, tile, BYTES)
    return pages, look_up_pairs(partition, segment, tile, ARE_PAIRED)


@gluon.jit
def _issue_copies(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    stages: Stages,
    stage: gl.tensor,
    tile: gl.tensor,
    pages: gl.tuple,
    BYTES: gl.constexpr,
) -> None:
    """Start copying K and V as one `cp.async` group, which is empty past the segment's end."""
    if tile < segment.stop:
        for nth in gl.static_range(2):
            copy_kv_tile(
                inputs, nth, partition.requests, segment, stages.kv[nth], stages.like, stage, tile,
                pages[0], BYTES,
            )  # fmt: skip
        copy_scales(scales_of(inputs), partition, segment, stages.scales, stage, tile, pages[1])
        flag_tile_pages(partition.requests, segment, stages.like, tile, pages[0], BYTES)
    async_copy.commit_group()


@gluon.jit
def _attend_tile(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    q: WarpQuery,
    state: WarpState,
    stages: Stages,
    stage: gl.tensor,
    first: gl.tensor,
) -> WarpState:
    """Do `qk_step` and `pv_step` for the KV tile in a stage, with any scales."""
    k_scales = stages.scales[0].index(stage) if inputs.k_token_scales is not None else None
    scores = qk_step(inputs, partition, segment, q, stages.kv[0].index(stage), first, k_scales)
    v_scales = None
    if inputs.v_token_scales is not None:
        words = stages.scales[len(stages.scales) - 1].index(stage)
        v_scales = _warp_scales(words, partition.queries, scores, segment, first)
    return pv_step(inputs, partition, q, state, scores, stages.kv[1].index(stage), v_scales)


@gluon.jit
def _attend_segment(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
    ARE_PAIRED: gl.constexpr,
) -> tuple:
    """Run the main loop, and return the results of `end_segment`.

    The copies run STAGES - 1 KV tiles ahead of the matmuls, and the page lookups one tile further.
    """
    # The buffers live only in here, so the exchange between warps that follows reuses their memory.
    kv = (
        make_kv_buffer(inputs, partition, STAGES, False),
        make_kv_buffer(inputs, partition, STAGES, True),
    )
    scales = make_scale_buffers(scales_of(inputs), partition, STAGES)
    stages = Stages(kv, kv[1 if inputs.v_parts > inputs.k_parts else 0], scales)
    unread = make_prefetch_buffer()
    ahead: gl.tuple = ()
    for nth in gl.static_range(STAGES):
        ahead = ahead + (
            _look_up(partition, segment, stages, segment.first + nth, BYTES, ARE_PAIRED),
        )
    prefetch_table(partition, segment, segment.first, unread)
    for nth in gl.static_range(STAGES - 1):
        _issue_copies(
            inputs, partition, segment, stages, nth, segment.first + nth, ahead[nth], BYTES
        )
    pdl_launch_dependents()
    next_pages = ahead[STAGES - 1]
    q, state = begin_segment(inputs, partition, segment, kv[0].index(0), kv[1])
    stage = 0
    for tile in range(segment.first, segment.stop):
        pages = next_pages
        # This lookup must come before the wait. Otherwise ptxas moves it behind the copies, which
        # costs short calls 4 to 8%.
        next_pages = _look_up(partition, segment, stages, tile + STAGES, BYTES, ARE_PAIRED)
        async_copy.wait_group(STAGES - 2)
        free = gl.where(stage == 0, STAGES, stage) - 1  # the previous KV tile's stage
        prefetch_table(partition, segment, tile + 1, unread)
        _issue_copies(inputs, partition, segment, stages, free, tile + (STAGES - 1), pages, BYTES)
        first = tile * partition.block_n
        state = _attend_tile(inputs, partition, segment, q, state, stages, stage, first)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    async_copy.wait_group(0)
    return end_segment(q, state)


@gluon.jit
def paged_m16_kernel(
    inputs: PagedInputs,
    partition: Partition,
    results: Results,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
    ARE_PAIRED: gl.constexpr,
) -> None:
    """STAGES is that of K and of V, and BYTES the size of one `cp.async`.

    ARE_PAIRED says that there are int4 scales, and that `cp.async` can copy them.
    """
    BLOCK_M: gl.constexpr = results.block_m
    ROWS: gl.constexpr = _warp_rows(BLOCK_M, partition.queries.packed_heads)
    SPLITS: gl.constexpr = gl.num_warps() * ROWS // BLOCK_M
    LAYOUT: gl.constexpr = splits_layout(SPLITS, BLOCK_M, results.width, gl.num_warps())
    prefetch_indices(partition.requests, partition.ctas)
    wait_for_inputs(partition, FENCES=True)
    cursor = find_own_work_range(partition, HAS_ROOM=True).cursor
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        if live_rows(partition.queries, segment.q_tile) > 0:
            outs, log2_sums = _attend_segment(inputs, partition, segment, STAGES, BYTES, ARE_PAIRED)
            # These conversions bring the warps' results together, through shared memory.
            outs = gl.convert_layout(outs.reshape(SPLITS, BLOCK_M, results.width), LAYOUT)
            log2_sums = gl.convert_layout(
                log2_sums.reshape(SPLITS, BLOCK_M), gl.SliceLayout(2, LAYOUT)
            )
            merge_and_store(partition, results, segment, outs, log2_sums)
