"""Paged attention in Triton, for NVIDIA, AMD and the interpreter.

One persistent kernel serves every `block_m`. A CTA walks its work range, and runs a plain online
softmax over each chunk, whose loads Triton's own pipeliner overlaps with the matmuls. The merge
kernel follows it. FP8 codes are loaded in pairs and converted to float16 in registers, so K, V, Q
and the accumulator then have two deinterleaved parts, of the even and the odd columns. Int4
has four parts, whose products with their scales are exact in float16.
"""

import triton
import triton.language as tl

from foveal.backends.common import int4, paged
from foveal.backends.common.codec import load_mode, load_pairs
from foveal.backends.common.fault_flags import flag_segment_pages, start_work_range
from foveal.backends.common.merge import merge_launch, pdl_options
from foveal.backends.common.paged import (
    PagedInputs,
    decode_parts,
    describe_rows,
    is_loaded,
    join_parts,
    load_q,
    load_token_scales,
    mask_padding,
    split_q,
)
from foveal.backends.common.paged_kv import key_rows, tile_pages
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait_and_fence
from foveal.backends.common.results import Results, finish_rows, store_out
from foveal.backends.common.scheduler import Partition, Segment, chunk_at, next_segment
from foveal.backends.common.scores import Rows, finish, tile_scores
from foveal.backends.common.softmax import Softmax, cast_probs, softmax_step
from foveal.backends.common.split_kv import SplitKernel, Workload
from foveal.formats import FP8_FNUZ, MAX_HEAD_SIZE
from foveal.ops.paged import PagedAttention
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


@triton.jit
def _load_kv_tile(
    inputs: PagedInputs,
    IS_V: tl.constexpr,
    partition: Partition,
    chunk: Segment,
    page: tl.tensor,
    position: tl.tensor,
    LOAD: tl.constexpr,
) -> tuple:
    """Load a [key, column] tile of K or V as `decode_parts` returns it. LOAD is a `load_mode`."""
    PARTS: tl.constexpr = inputs.v_parts if IS_V else inputs.k_parts
    WIDTH: tl.constexpr = inputs.v_width if IS_V else inputs.width
    cache = inputs.v if IS_V else inputs.k
    rows = key_rows(cache, partition.requests, page, position, chunk.q_tile.kv_head)[:, None]
    live = is_loaded(partition.requests, chunk, page, position)[:, None]
    if PARTS == 1:
        column = tl.arange(0, WIDTH)[None, :]
        live = mask_padding(inputs, live, column, WIDTH, IS_V)
        parts: tl.tuple = (tl.load(rows + column, live, 0.0),)
    else:
        pair = tl.arange(0, WIDTH // PARTS)[None, :]
        pairs = load_pairs(rows, pair, mask_padding(inputs, live, pair, WIDTH // PARTS, IS_V), LOAD)
        parts = decode_parts(inputs, pairs, PARTS, LOAD == "native")
    if PARTS == 4:
        scales = inputs.v_token_scales if IS_V else inputs.k_token_scales
        scale = load_token_scales(scales, partition.requests, chunk, page, position)[:, None]
        parts = parts[0] * scale, parts[1] * scale, parts[2] * scale, parts[3] * scale
    return parts


@triton.jit
def _attend_chunk(
    inputs: PagedInputs,
    partition: Partition,
    chunk: Segment,
    q: tl.tuple,
    rows: Rows,
    LOAD: tl.constexpr,
) -> tuple:
    """Run the main loop over a chunk, and return its accumulator and its softmax state."""
    BLOCK_M: tl.constexpr = partition.queries.block_m
    BLOCK_N: tl.constexpr = partition.block_n
    key = tl.arange(0, BLOCK_N)
    row_sum = tl.zeros([BLOCK_M, BLOCK_N if BLOCK_M == 16 else 1], tl.float32)
    softmax = Softmax(tl.full([BLOCK_M], -float("inf"), tl.float32), row_sum)
    V_PARTS: tl.constexpr = inputs.v_parts
    acc_o: tl.tuple = ()
    for _ in tl.static_range(V_PARTS):
        acc_o = acc_o + (tl.zeros([BLOCK_M, inputs.v_width // V_PARTS], tl.float32),)
    next_page = tile_pages(partition.requests, chunk.start, chunk.keys, chunk.first * BLOCK_N, key)
    for tile in range(chunk.first, chunk.stop):
        # Pages are looked up a tile ahead, or the pipeliner would spend half its stages on that.
        page, first = next_page, tl.cast(tile, tl.int32) * BLOCK_N
        next_page = tile_pages(partition.requests, chunk.start, chunk.keys, first + BLOCK_N, key)
        keys = _load_kv_tile(inputs, False, partition, chunk, page, first + key, LOAD)
        values = _load_kv_tile(inputs, True, partition, chunk, page, first + key, LOAD)
        products = tl.dot(q[0], keys[0].T)
        for nth in tl.static_range(1, len(q)):
            products = tl.dot(q[nth], keys[nth % len(keys)].T, products)
        scores = tile_scores(
            products, inputs.scoring, partition.queries, chunk, rows, first, key[None, :], BLOCK_N
        )
        softmax, probs, row_scale = softmax_step(
            softmax, scores, tl.max(scores, 1), 1, rows.exp_scale, True
        )
        probs = cast_probs(probs, q[0].dtype)
        # Tensor cores truncate as they accumulate, so each tile's `P V` starts from zero.
        updated: tl.tuple = ()
        for nth in tl.static_range(V_PARTS):
            updated = updated + (
                tl.fma(acc_o[nth], row_scale[:, None], tl.dot(probs, values[nth])),
            )
        acc_o = updated
    joined = join_parts(acc_o)
    if inputs.v_token_scales is not None:
        joined = int4.rotated_back(joined, tl.arange(0, inputs.v_width)[None, :])
    return joined, softmax


@triton.jit
def paged_attention_kernel(
    inputs: PagedInputs,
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
        q, row_descale, shifts = load_q(
            inputs, partition.queries, segment.q_tile, row[:, None], column
        )
        rows = describe_rows(inputs, partition.queries, segment, row, row_descale, shifts)
        flag_segment_pages(partition, segment, tl.arange(0, 256))  # overlaps the load of Q
        if USE_PDL:
            pdl_launch_dependents()
        parts = split_q(q, inputs.k_parts)
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            acc_o, softmax = _attend_chunk(inputs, partition, chunk, parts, rows, LOAD)
            norm, log2_sum = finish(softmax, rows, q[0].dtype)
            factor = finish_rows(results, partition.queries, chunk, row, norm, log2_sum)[:, None]
            v_column = tl.arange(0, results.width)[None, :]
            store_out(results, partition.queries, chunk, row[:, None], v_column, acc_o * factor)


def _tile_config(x: PagedAttention, block_m: int, target: Target) -> paged.PagedConfig:
    """Choose the tile sizes. Only sm_90 has been timed; on other targets they are chosen to fit.

    Timings are from an H200, for requests x keys, with 32 query heads and 8 KV heads of dim 128.
    """
    width, itemsize = paged.padded_head_dim(x), x.k.itemsize
    if block_m == 64:  # it has only one config for more than 32 rows
        block_m = paged.PREFILL_BLOCK_M
    if width > MAX_HEAD_SIZE:  # only few rows of such an accumulator fit in the registers
        if target.capability == 90 and block_m == 16:
            # With 8/2 heads, 32 x 16384 takes 718 us on an H100, and 1023 with tiles of 16 keys.
            return paged.PagedConfig(16, 32, 3, num_warps=8, max_ctas_per_group=8)
        if target.capability == 90:  # a prompt of 8192 takes 6.8 ms, and 9.2 with 32 rows
            return paged.PagedConfig(64, 32, 2, num_warps=8)
        rows = 16 if target.shared_bytes < 160 * 1024 else min(block_m, 32)
        num_stages = 2 if target.platform == "cuda" else 1
        return paged.PagedConfig(rows, 16, num_stages, num_warps=8 if num_stages > 1 else 4)
    if target.platform != "cuda":
        # Triton 3.6 cannot always pipeline the load of a tree mask for AMD.
        num_stages = 2 if x.tree_mask is None and x.bias is None else 1
        return paged.PagedConfig(min(block_m, 64), 32 if target.is_gpu else 64, num_stages)
    is_roomy = target.shared_bytes >= 227 * 1024
    if block_m == paged.PREFILL_BLOCK_M:  # four prefills of 2048 tokens take 467 us
        block_n = 64 if width <= (128 if is_roomy else 64) else 32
        num_stages = 3 if is_roomy else 2
        return paged.PagedConfig(block_m if width <= 128 else 64, block_n, num_stages, num_warps=8)
    # 64 x 4096 takes 250 us, and 275 with three CTAs on each SM. With 32 rows it takes 338.
    # Tiles of 32 keys, or one CTA on each SM, help some short calls, but cost long ones 1 to 10%.
    block_n = min(max((16384 if is_roomy else 8192) // (width * itemsize), 16), 128)
    return paged.PagedConfig(block_m, block_n, num_stages=3, ctas_per_sm=2, max_ctas_per_group=8)


def _kernel(x: PagedAttention, target: Target, workload: Workload) -> SplitKernel:
    is_native = x.k.itemsize == 1 and not any(y.dtype in FP8_FNUZ.dtypes for y in (x.k, x.v))
    load = load_mode(target, is_native, x.k, x.v)
    block_m = max(paged.choose_block_m(x, workload), 16)  # the least that `tl.dot` takes
    config, pdl = _tile_config(x, block_m, target), pdl_options(target)
    schedule = paged.schedule_of(workload, config, target)
    inputs, partition, results = paged.kernel_arguments(x, schedule)
    arguments = inputs, partition, results, tl.constexpr(load), tl.constexpr(bool(pdl))
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages, **pdl}
    attend = Launch(paged_attention_kernel, schedule.ctas, arguments, options)
    merge = merge_launch(partition, results, target)
    details = f"{config.num_warps} warps, {config.num_stages} stages"
    return SplitKernel(schedule, attend, merge, details)


def paged_attention(call: PagedAttention, target: Target) -> Program:
    return paged.program_of(call, _kernel, target)
