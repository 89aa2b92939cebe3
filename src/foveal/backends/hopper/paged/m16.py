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
If a key's scale shows that Q's first term was too coarse, the CTA attends to that segment again.
Tensors are [warp x row, column], as in warp_matmuls.py.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from foveal.backends.common import int4
from foveal.backends.common.paged import (
    PagedInputs,
    decode_parts,
    describe_rows,
    join_parts,
    load_q,
    mma_type,
    most_key_scale,
    rounding_error,
    split_q,
)
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import pdl_launch_dependents
from foveal.backends.common.results import Results, finish_rows, store_out
from foveal.backends.common.scheduler import Partition, Segment, next_segment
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
    larger_scales,
    look_up_pairs,
    make_scale_buffers,
    scales_in,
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
from foveal.backends.hopper.paged.warp_matmuls import (
    bias_of_products,
    by_rows,
    for_rows_of,
    integer_products,
    integer_q,
    integer_zeros,
    load_operand,
    own_rows,
    pad_rows,
    q_tile_row,
    row_blocks,
    stack_rows,
    tile_indices,
    transposed_dot,
    transposed_nibble_dots,
    transposed_zeros,
    unstack_rows,
    warp_dot,
    warp_rows,
    warp_scale_words,
    warp_zeros,
)
from foveal.backends.hopper.split_kv import find_own_work_range, prefetch_indices, wait_for_inputs


class WarpQuery(NamedTuple):
    """Each warp's 16 rows of Q, in registers."""

    parts: Any  # an A operand for each part of K, and for each term of Q
    rows: Rows
    biases: Any  # a tuple with `bias_of_products` if the keys' levels keep theirs, or empty
    limits: Any  # a tuple with `_warp_limit` if Q's second term is left out, or empty


class WarpState(NamedTuple):
    """What each warp carries from one KV tile to the next."""

    softmax: Softmax
    acc_o: Any  # an accumulator for each part of V
    peaks: Any  # a tuple with the `peak` of `int4.weigh` if it has scales, or empty


# Each warp's attention over a segment.


@gluon.jit
def _no_scores(queries: Queries, BLOCK_N: gl.constexpr) -> gl.tensor:
    """Return zeros in the shape and the layout of a KV tile's scores."""
    HEADS: gl.constexpr = queries.packed_heads
    KEYS: gl.constexpr = BLOCK_N * row_blocks(queries.block_m, HEADS) * HEADS // gl.num_warps()
    return own_rows(warp_zeros(KEYS), warp_rows(queries.block_m, HEADS))


@gluon.jit
def _warp_limit(inputs: PagedInputs, rows: Rows, q_error: gl.tensor) -> gl.tensor:
    """Return the least `most_key_scale` among each warp's rows."""
    limits = most_key_scale(inputs.scoring, rows, q_error)
    return gl.min(limits.reshape(gl.num_warps(), limits.numel // gl.num_warps()), 1)


@gluon.jit
def begin_segment(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    keys: gl.shared_memory_descriptor,
    values: gl.shared_memory_descriptor,
    TERMS: gl.constexpr = 1,
) -> tuple:
    """Return the WarpQuery with TERMS of Q, and an empty WarpState, for tiles like these."""
    PARTS: gl.constexpr = inputs.k_parts if keys.dtype == gl.int16 else 1
    V_PARTS: gl.constexpr = inputs.v_parts if values.dtype == gl.int16 else 1
    HEADS: gl.constexpr = partition.queries.packed_heads
    ROWS: gl.constexpr = warp_rows(partition.queries.block_m, HEADS)
    no_scores = _no_scores(partition.queries, keys.shape[0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, no_scores.type.layout)
    zero = opaque_zero(segment.first)
    IN_INTEGERS: gl.constexpr = ROWS == 8 and PARTS == 4 and TERMS == 1
    if IN_INTEGERS:
        like = own_rows(integer_zeros(inputs.width), ROWS)
    elif PARTS == 4:
        like = own_rows(warp_zeros(inputs.width, 0), ROWS)
    else:
        like = join_parts((own_rows(warp_zeros(inputs.width // PARTS, 0), ROWS),) * PARTS)
    row, column = tile_indices(like)
    row = q_tile_row(partition.queries, row) + zero
    q, row_descale, shifts = load_q(
        inputs, partition.queries, segment.q_tile, row, column, not IN_INTEGERS
    )
    if len(row_descale.shape):
        row_descale = gl.convert_layout(row_descale, BY_ROW, assert_trivial=True)
    if len(shifts):
        shifts = (as_rows(shifts[0], no_scores),)
    row = q_tile_row(partition.queries, gl.arange(0, no_scores.shape[0], BY_ROW)) + zero
    rows = describe_rows(inputs, partition.queries, segment, row, row_descale, shifts)
    softmax = Softmax(gl.max(no_scores, 1) - float("inf"), gl.sum(no_scores, 1, keep_dims=True))
    COLUMNS: gl.constexpr = inputs.v_width // V_PARTS
    acc_o = (by_rows(transposed_zeros(COLUMNS)) if ROWS == 8 else warp_zeros(COLUMNS),) * V_PARTS
    terms: gl.tuple = ()
    biases: gl.tuple = ()
    limits: gl.tuple = ()
    peaks: gl.tuple = ()
    if IN_INTEGERS:
        parts, bias, error = integer_q(q[0])
        biases, limits = (bias,), (_warp_limit(inputs, rows, error),)
    elif ROWS == 8 and TERMS == 2:  # the second term takes the rows that would be padding
        parts = split_q((stack_rows(q[0], q[1]),), PARTS)
    else:
        for nth in gl.static_range(TERMS):
            terms = terms + (pad_rows(q[nth]),)
        parts = split_q(terms, PARTS)
        if PARTS == 4 and TERMS == 1:  # a second term is for accuracy, which biases would cost
            biases = (bias_of_products(parts),)
            limits = (_warp_limit(inputs, rows, as_rows(rounding_error(q[0]), no_scores)),)
    if V_PARTS == 4:
        peaks = (gl.zeros_like(softmax.row_max),)
    return WarpQuery(parts, rows, biases, limits), WarpState(softmax, acc_o, peaks)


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
    ROWS: gl.constexpr = warp_rows(partition.queries.block_m, HEADS)
    SHARERS: gl.constexpr = HEADS * row_blocks(partition.queries.block_m, HEADS)
    WARP_KEYS: gl.constexpr = BLOCK_N * SHARERS // gl.num_warps()
    if q.parts[0].dtype == gl.int8:
        products = integer_products(q.parts, keys, partition.queries)
    else:
        operand = load_operand(keys, partition.queries, True)
        if len(q.biases):
            parts, products = int4.masked_levels(operand, True), warp_zeros(WARP_KEYS)
        else:
            parts, products = decode_parts(inputs, operand, PARTS, True), warp_zeros(WARP_KEYS)
        for nth in gl.static_range(len(q.parts)):
            products = warp_dot(q.parts[nth], parts[nth % PARTS], products)
        if ROWS == 8 and PARTS == 4:  # Q has two terms, one above the other
            first_term, second_term = unstack_rows(products)
            products = first_term + second_term
        else:
            products = own_rows(products, ROWS)
    if len(q.biases):
        products -= by_row(q.biases[0], products)
    if scales is not None:
        factors = scales_in(warp_scale_words(scales, partition.queries, products))
        products *= gl.convert_layout(factors, products.type.layout, assert_trivial=True)
    row, key = tile_indices(products)
    key += row // (ROWS * SHARERS) * WARP_KEYS
    return tile_scores(
        products, inputs.scoring, partition.queries, segment, q.rows, first, key, BLOCK_N
    )


@gluon.constexpr_function
def _is_in_nibbles(q_type: gl.dtype, v_parts: int) -> bool:
    """Return whether `P V` uses `transposed_nibble_dots`.

    Tensor cores keep fewer bits of subnormal products. So it serves only the results for which Q
    is in integers, which are not the fine ones.
    """
    return q_type == gl.int8 and v_parts == 4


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
        scales = gl.convert_layout(scales, probs.type.layout, assert_trivial=True)
        probs, peak, row_scale = int4.weigh(probs, scales, state.peaks[0], row_scale)
        peaks = (peak,)
    operand = load_operand(values, partition.queries, ROWS == 8, 0 if ROWS == 8 else 1)
    IN_NIBBLES: gl.constexpr = _is_in_nibbles(q.parts[0].dtype, len(state.acc_o))
    if IN_NIBBLES:
        parts = transposed_nibble_dots(probs, operand)
    else:
        parts = decode_parts(inputs, operand, len(state.acc_o), True)
    acc_o: gl.tuple = ()
    for nth in gl.static_range(len(parts)):
        if IN_NIBBLES:
            pv = parts[nth]
        elif ROWS == 8:
            pv = transposed_dot(probs, parts[nth])
        else:
            pv = warp_dot(probs, parts[nth], gl.zeros_like(state.acc_o[nth]))
        acc_o = acc_o + (state.acc_o[nth] * for_rows_of(pv, row_scale) + pv,)
    return WarpState(softmax, acc_o, peaks)


@gluon.jit
def end_segment(q: WarpQuery, state: WarpState) -> tuple:
    """Return each warp's normalised output, and its LSE in log2 units."""
    norm, log2_sum = finish(
        state.softmax, q.rows, gl.float16 if q.parts[0].dtype == gl.int8 else q.parts[0].dtype
    )
    parts = state.acc_o
    if len(state.peaks):
        norm *= state.peaks[0]
    if _is_in_nibbles(q.parts[0].dtype, len(parts)):
        EVEN: gl.constexpr = 1 / int4.EVEN_UNIT
        ODD: gl.constexpr = 1 / int4.ODD_UNIT
        parts = parts[0] * EVEN, parts[1] * ODD, parts[2] * EVEN, parts[3] * ODD
    acc_o = join_parts(parts)
    return acc_o * for_rows_of(acc_o, norm), log2_sum


@gluon.constexpr_function
def splits_layout(splits: int, rows: int, width: int, warps: int) -> gl.BlockedLayout:
    """Return a [split, row, column] layout in which a thread has all splits of eight columns."""
    lanes = min(max(32 * warps // rows, 4), width // 8)
    return gl.BlockedLayout([splits, 1, 8], [1, 32 // lanes, lanes], [1, warps, 1], [2, 1, 0])


@gluon.jit
def in_own_basis(results: Results, acc_o: gl.tensor) -> gl.tensor:
    """Rotate an accumulator over int4 values back. Each of its rows must lie within one warp."""
    if results.is_rotated is not None:
        rotated = int4.rotated_back(acc_o, tile_indices(acc_o)[1])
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
    row, column = tile_indices(acc_o)
    row = q_tile_row(partition.queries, row) + opaque_zero(segment.first)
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
        buffer = stages.scales[len(stages.scales) - 1].index(stage)
        v_scales = scales_in(warp_scale_words(buffer, partition.queries, scores, segment, first))
    return pv_step(inputs, partition, q, state, scores, stages.kv[1].index(stage), v_scales)


@gluon.jit
def _warp_keys(partition: Partition) -> gl.tensor:
    """Return [warp, key] zeros for a warp's share of a KV tile, with a pair for each lane."""
    KEYS: gl.constexpr = _no_scores(partition.queries, partition.block_n).shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [gl.num_warps(), 1], [1, 0])
    return gl.zeros([gl.num_warps(), KEYS], gl.int32, LAYOUT)


@gluon.jit
def _attend_segment(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
    ARE_PAIRED: gl.constexpr,
    TERMS: gl.constexpr,
) -> tuple:
    """Run the main loop. Return the results of `end_segment`, and whether TERMS were too few.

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
    q, state = begin_segment(inputs, partition, segment, kv[0].index(0), kv[1], TERMS)
    stage, keys = 0, _warp_keys(partition)
    largest = gl.sum(keys.reshape(keys.shape[0], keys.shape[1] // 2, 2), 2)  # pairs of K's scales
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
        if len(q.limits):
            words = warp_scale_words(
                scales[0].index(stage), partition.queries, keys, segment, first
            )
            words = gl.convert_layout(words, largest.type.layout, assert_trivial=True)
            largest = larger_scales(largest, words)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    async_copy.wait_group(0)
    outs, log2_sums = end_segment(q, state)
    is_coarse = False
    if len(q.limits):
        sizes = gl.abs(scales_in(largest))
        is_coarse = gl.max((sizes > by_row(q.limits[0], sizes)).to(gl.int32)) > 0
    return outs, log2_sums, is_coarse


@gluon.jit
def _attend_again(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
    ARE_PAIRED: gl.constexpr,
) -> tuple:
    """Do `_attend_segment` with both terms of Q, on KV tiles of half the size where that can be.

    With whole ones, this rare loop would spill, and ptxas would then spill in the usual one too.
    """
    CUTS: gl.constexpr = 2 if _warp_keys(partition).shape[1] > 16 else 1
    q_tile, start, keys, low, first, stop, slot, chunks, bits = segment
    return _attend_segment(
        inputs,
        Partition(*partition[:2], partition.block_n // CUTS, *partition[3:]),
        Segment(q_tile, start, keys, low, first * CUTS, stop * CUTS, slot, chunks, bits),
        STAGES, BYTES, ARE_PAIRED, 2,
    )  # fmt: skip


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
    ROWS: gl.constexpr = warp_rows(BLOCK_M, partition.queries.packed_heads)
    SPLITS: gl.constexpr = gl.num_warps() * ROWS // BLOCK_M
    LAYOUT: gl.constexpr = splits_layout(SPLITS, BLOCK_M, results.width, gl.num_warps())
    prefetch_indices(partition.requests, partition.ctas)
    wait_for_inputs(partition, FENCES=True)
    cursor = find_own_work_range(partition, HAS_ROOM=True).cursor
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        if live_rows(partition.queries, segment.q_tile) > 0:
            outs, log2_sums, is_coarse = _attend_segment(
                inputs, partition, segment, STAGES, BYTES, ARE_PAIRED, inputs.q_terms
            )
            if inputs.k_parts == 4 and inputs.q_terms == 1:
                if is_coarse:
                    again = _attend_again(inputs, partition, segment, STAGES, BYTES, ARE_PAIRED)
                    outs = gl.convert_layout(again[0], outs.type.layout, assert_trivial=True)
                    log2_sums = gl.convert_layout(
                        again[1], log2_sums.type.layout, assert_trivial=True
                    )
            # These conversions bring the warps' results together, through shared memory.
            outs = gl.convert_layout(outs.reshape(SPLITS, BLOCK_M, results.width), LAYOUT)
            log2_sums = gl.convert_layout(
                log2_sums.reshape(SPLITS, BLOCK_M), gl.SliceLayout(2, LAYOUT)
            )
            merge_and_store(partition, results, segment, outs, log2_sums)
