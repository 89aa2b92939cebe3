"""MLA decode in Triton. See planes.py for the form of its operands."""

import triton
import triton.language as tl

from foveal.backends.common.merge import (
    Results,
    finish_rows,
    flag_segment_pages,
    start_work_range,
    store_out,
    value_scale,
)
from foveal.backends.common.mla import Inputs, score_scale
from foveal.backends.common.paged_kv import has_key, tile_pages
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait_and_fence
from foveal.backends.common.scheduler import Partition, Segment, chunk_at, next_segment
from foveal.backends.common.scores import mask_scores, row_coords
from foveal.backends.common.softmax import Softmax, cast_probs, softmax_finish, softmax_step
from foveal.backends.portable.mla.planes import load_query, load_tile, whole, zero_planes


@triton.jit
def _products(q: tl.tuple, keys: tl.tuple, scales: tl.tuple) -> tl.tensor:
    """A record's scales multiply its groups' products, since no 16-bit type holds its keys.

    Otherwise each plane has a sum of its own. As one chain, the dots take 13% longer on an H200.
    """
    zeros = tl.zeros([q[0][0].shape[0], keys[0][0].shape[0]], tl.float32)
    if len(scales):
        total = tl.dot(q[len(scales)][0], keys[len(scales)][0].T)
        for nth in tl.static_range(len(scales)):
            part = tl.dot(q[nth][1], keys[nth][1].T, tl.dot(q[nth][0], keys[nth][0].T))
            total = tl.fma(part, scales[nth], total)
    else:
        for plane in tl.static_range(len(q[0])):
            part = zeros
            for nth in tl.static_range(len(q) - 1, -1, -1):
                part = tl.dot(q[nth][plane], keys[nth][plane].T, part)
            if plane == 0:
                total = part
            else:
                total = tl.fma(total, 1.0, part)  # a plain sum would be folded into the chain
    return total


@triton.jit
def _accumulate(
    totals: tl.tuple, decay: tl.tensor, weights: tl.tensor, keys: tl.tuple, scales: tl.tuple
) -> tuple:
    """Tensor cores truncate as they accumulate, so each tile's sum starts from zero."""
    found: tl.tuple = ()
    for nth in tl.static_range(len(totals)):
        scaled = weights
        if len(scales):
            scaled = (weights * scales[nth]).to(tl.bfloat16)
        planes: tl.tuple = ()
        for plane in tl.static_range(len(totals[nth])):
            added = tl.dot(scaled, keys[nth][plane])
            planes = planes + (tl.fma(totals[nth][plane], decay[:, None], added),)
        found = found + (planes,)
    return found


@triton.jit
def _attend(
    inputs: Inputs,
    partition: Partition,
    chunk: Segment,
    upcoming: tl.tensor,
    q: tl.tuple,
    scale: tl.tensor,
    LOAD: tl.constexpr,
) -> tuple:
    """Return a chunk's [row, column] sum, `softmax_finish`, the peak and the next tile's pages."""
    ROWS: tl.constexpr = partition.queries.block_m
    TILE: tl.constexpr = partition.block_n
    GROUP: tl.constexpr = len(q[0]) * q[0][0].shape[1]
    WEIGHTS: tl.constexpr = tl.float32 if inputs.cache.format.scales_in_row else q[0][0].dtype
    key = tl.arange(0, TILE)
    token = row_coords(partition.queries, chunk.q_tile, tl.arange(0, ROWS))[0][:, None]
    state = Softmax(tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS, TILE], tl.float32))
    totals = zero_planes(inputs.rank // GROUP, len(q[0]), ROWS, GROUP // len(q[0]))
    for tile in range(chunk.first, chunk.stop):
        # Looked up a tile ahead, or the pipeliner gives the lookup half of its stages.
        page, first = upcoming, tl.cast(tile, tl.int32) * TILE
        upcoming = tile_pages(partition.requests, chunk.start, chunk.keys, first + TILE, key)
        keys, scales = load_tile(inputs, partition, chunk, page, first + key, GROUP, LOAD)
        scores = _products(q, keys, scales) * scale
        if partition.requests.pool is None:
            scores = mask_scores(
                scores, partition.queries, chunk.q_tile, chunk.keys, token, first, key[None, :]
            )
        else:
            live = has_key(partition.requests, page, first + key, chunk.keys)
            scores = tl.where(live[None, :], scores, -float("inf"))
        state, probs, decay = softmax_step(state, scores, tl.max(scores, 1), 1)
        totals = _accumulate(totals, decay, cast_probs(probs, WEIGHTS), keys, scales)
    norm, log2_sum = softmax_finish(state, 1, WEIGHTS)
    return whole(totals), norm, log2_sum, state.row_max, upcoming


@triton.jit
def mla_decode_kernel(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    LOAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILE: tl.constexpr = partition.block_n
    FORMAT: tl.constexpr = inputs.cache.format
    TYPE: tl.constexpr = FORMAT.matmul_type
    GROUP: tl.constexpr = FORMAT.scale_group if FORMAT.scales_in_row else inputs.rank
    if USE_PDL:
        pdl_wait_and_fence()
    common_scale, out_scale = score_scale(inputs), value_scale(results)
    row, column = tl.arange(0, partition.queries.block_m), tl.arange(0, inputs.rank)[None, :]
    cursor = start_work_range(partition)
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        first, key = segment.first * TILE, tl.arange(0, TILE)
        pages = tile_pages(partition.requests, segment.start, segment.keys, first, key)
        q, unit = load_query(inputs, partition, segment, GROUP, TYPE)
        flag_segment_pages(partition, segment, tl.arange(0, 256))  # while the query loads
        if USE_PDL:
            pdl_launch_dependents()
        scale = (tl.full(row.shape, 1.0, tl.float32) * unit * common_scale)[:, None]
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            total, norm, log2_sum, peak, pages = _attend(
                inputs, partition, chunk, pages, q, scale, LOAD
            )
            factor = finish_rows(
                results, partition.queries, chunk, row, norm, log2_sum, out_scale, peak
            )[:, None]
            store_out(results, partition.queries, chunk, row[:, None], column, total * factor)
