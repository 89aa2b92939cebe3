"""The portable back end of paged attention: Triton, for NVIDIA, AMD and the interpreter."""

import torch
import triton
import triton.language as tl

from foveal.backends.common import paged
from foveal.backends.common.codec import (
    decode_fp8_pairs,
    interleave_parts,
    load_mode,
    load_pairs,
    unzip,
)
from foveal.backends.common.merge import (
    Results,
    finish_rows,
    flag_segment_pages,
    merge_launch,
    pdl_options,
    start_work_range,
    store_out,
)
from foveal.backends.common.paged import (
    TALL_ROWS,
    Inputs,
    TileConfig,
    describe_rows,
    is_read,
    kernel_arguments,
    load_query,
    padded_head_dim,
    program_of,
    schedule_of,
    within,
)
from foveal.backends.common.paged_kv import key_rows, tile_pages
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait_and_fence
from foveal.backends.common.scheduler import Partition, Segment, chunk_at, next_segment
from foveal.backends.common.scores import Rows, finish, tile_scores
from foveal.backends.common.softmax import Softmax, cast_probs, softmax_step
from foveal.ops.paged import PagedAttention
from foveal.runtime.arguments import View
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


@triton.jit
def _load_tile(
    inputs: Inputs,
    cache: View,
    partition: Partition,
    chunk: Segment,
    page: tl.tensor,
    position: tl.tensor,
    LOAD: tl.constexpr,
) -> tuple:
    """The [key, column] planes of some keys or values: one, or two for FP8."""
    rows = key_rows(cache, partition.requests, page, position, chunk.q_tile.kv_head)[:, None]
    live = is_read(partition.requests, chunk, page, position)[:, None]
    if inputs.kv_fp8 is None:
        column = tl.arange(0, inputs.width)[None, :]
        planes: tl.tuple = (tl.load(rows + column, within(inputs, live, column), 0.0),)
    else:
        pair = tl.arange(0, inputs.width // 2)[None, :]
        if inputs.size < inputs.width:
            live &= pair < inputs.size // 2
        pairs = load_pairs(rows, pair, live, LOAD)
        planes = decode_fp8_pairs(pairs, inputs.kv_fp8, LOAD == "native")
    return planes


@triton.jit
def _attend(
    inputs: Inputs,
    partition: Partition,
    chunk: Segment,
    q: tl.tuple,
    rows: Rows,
    LOAD: tl.constexpr,
) -> tuple:
    """Return a chunk's [row, column] sum, and its softmax."""
    ROWS: tl.constexpr = partition.queries.block_m
    TILE: tl.constexpr = partition.block_n
    key = tl.arange(0, TILE)
    mass = tl.zeros([ROWS, TILE if ROWS == 16 else 1], tl.float32)
    state = Softmax(tl.full([ROWS], -float("inf"), tl.float32), mass)
    totals = (tl.zeros(q[0].shape, tl.float32),) * len(q)
    upcoming = tile_pages(partition.requests, chunk.start, chunk.keys, chunk.first * TILE, key)
    for tile in range(chunk.first, chunk.stop):
        # Looked up a tile ahead, or the pipeliner gives the lookup half of its stages.
        page, first = upcoming, tl.cast(tile, tl.int32) * TILE
        upcoming = tile_pages(partition.requests, chunk.start, chunk.keys, first + TILE, key)
        keys = _load_tile(inputs, inputs.k, partition, chunk, page, first + key, LOAD)
        values = _load_tile(inputs, inputs.v, partition, chunk, page, first + key, LOAD)
        products = tl.dot(q[0], keys[0].T)
        if len(q) > 1:
            products = tl.dot(q[1], keys[1].T, products)
        scores = tile_scores(
            products, inputs.scoring, partition.queries, chunk, rows, first, key[None, :], TILE
        )
        state, probs, decay = softmax_step(
            state, scores, tl.max(scores, 1), 1, rows.exp_scale, True
        )
        weights = cast_probs(probs, q[0].dtype)
        # Tensor cores truncate as they accumulate, so each tile's sum starts from zero.
        added: tl.tuple = ()
        for nth in tl.static_range(len(q)):
            added = added + (tl.fma(totals[nth], decay[:, None], tl.dot(weights, values[nth])),)
        totals = added
    return interleave_parts(totals), state


@triton.jit
def paged_attention_kernel(
    inputs: Inputs,
    partition: Partition,
    results: Results,
    LOAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if USE_PDL:
        pdl_wait_and_fence()
    row, column = tl.arange(0, results.block_m), tl.arange(0, inputs.width)[None, :]
    cursor = start_work_range(partition)
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        q, unit = load_query(inputs, partition.queries, segment.q_tile, row[:, None], column)
        rows = describe_rows(inputs, partition.queries, segment, row, unit)
        flag_segment_pages(partition, segment, tl.arange(0, 256))  # while the query loads
        if USE_PDL:
            pdl_launch_dependents()
        planes = unzip(q, 1 if inputs.kv_fp8 is None else 2)
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            total, state = _attend(inputs, partition, chunk, planes, rows, LOAD)
            norm, log2_sum = finish(state, rows, q.dtype)
            factor = finish_rows(results, partition.queries, chunk, row, norm, log2_sum)[:, None]
            store_out(results, partition.queries, chunk, row[:, None], column, total * factor)


def _tile_config(x: PagedAttention, target: Target) -> TileConfig:
    """Only sm_90 has been timed: an H200, with 32/8 heads of 128. Other tiles are chosen to fit."""
    rows, width, itemsize = paged.choose_block_m(x), padded_head_dim(x), x.k.itemsize
    if target.platform != "cuda":
        return TileConfig(min(rows, 64), 32 if target.is_gpu else 64, 2)
    is_roomy = target.shared_bytes >= 227 * 1024
    if rows == TALL_ROWS:  # 4 prefills of 2048: 467 us
        keys = 64 if width <= (128 if is_roomy else 64) else 32
        return TileConfig(rows if width <= 128 else 64, keys, 3 if is_roomy else 2, warps=8)
    # 64 x 4096: 250 us, and 275 with three programs a processor. With 32 rows: 338.
    keys = min(max((16384 if is_roomy else 8192) // (width * itemsize), 16), 128)
    return TileConfig(rows, keys, 3, ctas_per_sm=2, max_ctas_per_group=8)


def paged_attention(call: PagedAttention, target: Target) -> Program:
    x = call.as_pages()
    load = load_mode(target, x.k.dtype == torch.float8_e4m3fn, x.k, x.v)
    config, pdl = _tile_config(x, target), pdl_options(target)
    schedule = schedule_of(x, config, target)
    inputs, partition, results = kernel_arguments(x, schedule)
    arguments = inputs, partition, results, tl.constexpr(load), tl.constexpr(bool(pdl))
    options = {"num_warps": config.warps, "num_stages": config.stages, **pdl}
    attend = Launch(paged_attention_kernel, schedule.ctas, arguments, options)
    merge = merge_launch(partition, results, target)
    return program_of(schedule, attend, merge, f"{config.warps} warps, {config.stages} stages")
