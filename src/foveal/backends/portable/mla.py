"""The portable back end of dense and sparse MLA: one Triton kernel, for NVIDIA, AMD and the CPU.

Each persistent CTA walks its work range with split-KV, in Q tiles of 16 rows. It has no warp
specialisation: Triton's pipeliner overlaps the loads of KV tiles with the matmuls. One tile serves
as both K and V.

Q, a KV tile and the output accumulator are each a tuple of column groups, and each of those is a
tuple of deinterleaved parts (see codec.py). The latent columns are one group, or four for
records. In Q and K, any RoPE part follows as one more group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from foveal import formats
from foveal.backends.common.codec import interleave_parts, load_mode, unzip, widen_query
from foveal.backends.common.fault_flags import flag_segment_pages, start_work_range
from foveal.backends.common.merge import merge_launch, pdl_options
from foveal.backends.common.mla import (
    MlaInputs,
    extra_data,
    hide_keys,
    kernel_arguments,
    page_scales_at,
    program_of,
    query_rows,
    rope_rows,
    schedule_of,
    score_scale,
)
from foveal.backends.common.paged_kv import has_key, key_rows, tile_pages
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait_and_fence
from foveal.backends.common.results import Results, finish_rows, store_out, value_scale
from foveal.backends.common.scheduler import MAX_CTAS, Partition, Segment, chunk_at, next_segment
from foveal.backends.common.scores import row_coords, with_head_descales
from foveal.backends.common.softmax import Softmax, cast_probs, softmax_finish, softmax_step
from foveal.backends.common.split_kv import SplitKernel, Workload
from foveal.backends.portable.formats import (
    LOADERS,
    load_bf16_rope,
    load_group_scale,
    load_parts,
    load_record_parts,
    part_count,
)
from foveal.ops.mla import LatentCache, MlaDecode, SparseMla
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


@triton.jit
def _zero_acc(
    GROUPS: tl.constexpr, PARTS: tl.constexpr, BLOCK_M: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """Return an output accumulator of zeros, as column groups of deinterleaved parts."""
    parts: tl.tuple = ()
    for _ in tl.static_range(PARTS):
        parts = parts + (tl.zeros([BLOCK_M, COLUMNS], tl.float32),)
    groups: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        groups = groups + (parts,)
    return groups


@triton.jit
def _join_columns(groups: tl.tuple) -> tl.tensor:
    """Join the deinterleaved parts of one column group, or of four, into one tensor."""
    x = interleave_parts(groups[0])
    if len(groups) > 1:
        x = tl.join(
            tl.join(x, interleave_parts(groups[2])),
            tl.join(interleave_parts(groups[1]), interleave_parts(groups[3])),
        )
        x = x.permute(0, 2, 3, 1).reshape(x.shape[0], 4 * x.shape[1])
    return x


@triton.jit
def _load_q(
    inputs: MlaInputs,
    partition: Partition,
    segment: Segment,
    GROUP: tl.constexpr,
    TYPE: tl.constexpr,
) -> tuple:
    """Return a Q tile, in groups of GROUP latent columns and any RoPE part, and its descales."""
    row = tl.arange(0, partition.queries.block_m)[:, None]
    latent, rope, live = query_rows(inputs, partition.queries, segment.q_tile, row)
    raw: tl.tuple = ()
    for start in tl.static_range(0, inputs.rank, GROUP):
        raw = raw + (tl.load(latent + start + tl.arange(0, GROUP)[None, :], live, 0),)
    if inputs.rope_dim:
        raw = raw + (tl.load(rope + tl.arange(0, inputs.rope_dim)[None, :], live, 0),)
    raw, descale = widen_query(raw, inputs.q_fp8, TYPE)
    q: tl.tuple = ()
    for nth in tl.static_range(len(raw)):
        q = q + (
            unzip(raw[nth].to(TYPE), part_count(inputs.cache.format, nth * GROUP == inputs.rank)),
        )
    return q, descale


@triton.jit
def _load_kv_tile(
    inputs: MlaInputs,
    partition: Partition,
    segment: Segment,
    page: tl.tensor,
    position: tl.tensor,
    GROUP: tl.constexpr,
    LOAD: tl.constexpr,
) -> tuple:
    """Return a KV tile, arranged like Q, and for records the scales of each column group."""
    FORMAT: tl.constexpr = inputs.cache.format
    kv_head = segment.q_tile.kv_head
    rows = key_rows(
        inputs.cache.data, partition.requests, page, position, kv_head, inputs.cache.extra
    )
    live = has_key(partition.requests, page, position, segment.keys, segment.low)
    scale_rows = rows
    if FORMAT.scales_apart:
        scale_rows = key_rows(inputs.cache.scale, partition.requests, page, position, kv_head)
    if FORMAT.is_paged_record:
        scale_rows += page_scales_at(partition.requests, page, position, FORMAT)
    kv: tl.tuple = ()
    scales: tl.tuple = ()
    for start in tl.static_range(0, inputs.rank, GROUP):
        if FORMAT.is_paged_record:
            kv = kv + (load_record_parts(rows, scale_rows, live, start, GROUP, FORMAT, LOAD),)
        else:
            kv = kv + (load_parts(rows + start, scale_rows, live, GROUP, FORMAT, LOAD),)
        if FORMAT.scales_in_row:
            scale_at = rows + (inputs.rank + 4 * start // GROUP)
            scales = scales + (load_group_scale(scale_at, live, LOAD),)
    if inputs.rope_dim:
        rows = rope_rows(inputs.cache, partition.requests, page, position, kv_head)
        if FORMAT.rope_in_bf16:
            rope = load_bf16_rope(rows, live, inputs.rope_dim, LOAD)
        else:
            if FORMAT.scales_apart:
                scale_rows += inputs.rank // FORMAT.scale_group
            rope = load_parts(rows, scale_rows, live, inputs.rope_dim, FORMAT, LOAD)
        kv = kv + (rope,)
    return kv, scales


@triton.jit
def _qk(q: tl.tuple, kv: tl.tuple, scales: tl.tuple) -> tl.tensor:
    """Return `Q K^T`, without the softmax scale.

    No 16-bit type holds a record's scaled keys exactly, so its scales multiply the product of each
    column group. For other formats, each deinterleaved part has its own accumulator, because one
    chain of dots takes 13% longer on an H200.
    """
    zeros = tl.zeros([q[0][0].shape[0], kv[0][0].shape[0]], tl.float32)
    if len(scales):
        acc_s = tl.dot(q[len(scales)][0], kv[len(scales)][0].T)
        for nth in tl.static_range(len(scales)):
            partial = tl.dot(q[nth][1], kv[nth][1].T, tl.dot(q[nth][0], kv[nth][0].T))
            acc_s = tl.fma(partial, scales[nth], acc_s)
    else:
        for part in tl.static_range(len(q[0])):
            partial = zeros
            for nth in tl.static_range(len(q) - 1, -1, -1):
                partial = tl.dot(q[nth][part], kv[nth][part].T, partial)
            if part == 0:
                acc_s = partial
            else:
                # The compiler would fold a plain sum into the chain of dots.
                acc_s = tl.fma(acc_s, 1.0, partial)
    return acc_s


@triton.jit
def _add_pv(
    acc_o: tl.tuple, row_scale: tl.tensor, probs: tl.tensor, kv: tl.tuple, scales: tl.tuple
) -> tuple:
    """Return the rescaled accumulator plus one tile's `P V`.

    Tensor cores truncate as they accumulate, so each tile's product starts from zero.
    """
    found: tl.tuple = ()
    for nth in tl.static_range(len(acc_o)):
        scaled = probs
        if len(scales):
            scaled = (probs * scales[nth]).to(tl.bfloat16)
        parts: tl.tuple = ()
        for part in tl.static_range(len(acc_o[nth])):
            pv = tl.dot(scaled, kv[nth][part])
            parts = parts + (tl.fma(acc_o[nth][part], row_scale[:, None], pv),)
        found = found + (parts,)
    return found


@triton.jit
def _attend_chunk(
    inputs: MlaInputs,
    partition: Partition,
    chunk: Segment,
    next_pages: tl.tensor,
    q: tl.tuple,
    scale: tl.tensor,
    LOAD: tl.constexpr,
) -> tuple:
    """Run the main loop over one chunk, whose first tile lies in `next_pages`.

    Returns the unnormalised `[row, column]` output, the results of `softmax_finish`, the running
    max, and the pages of the tile after the chunk.
    """
    BLOCK_M: tl.constexpr = partition.queries.block_m
    BLOCK_N: tl.constexpr = partition.block_n
    GROUP: tl.constexpr = len(q[0]) * q[0][0].shape[1]
    PROBS: tl.constexpr = tl.float32 if inputs.cache.format.scales_in_row else q[0][0].dtype
    key = tl.arange(0, BLOCK_N)
    token = row_coords(partition.queries, chunk.q_tile, tl.arange(0, BLOCK_M))[0][:, None]
    state = Softmax(
        tl.full([BLOCK_M], -float("inf"), tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    )
    acc_o = _zero_acc(inputs.rank // GROUP, len(q[0]), BLOCK_M, GROUP // len(q[0]))
    for tile in range(chunk.first, chunk.stop):
        # Pages are looked up a tile ahead. Otherwise the pipeliner spends half of its stages on the
        # lookup.
        page, first = next_pages, tl.cast(tile, tl.int32) * BLOCK_N
        next_pages = tile_pages(
            partition.requests, chunk.start, chunk.keys, first + BLOCK_N, key, chunk.low
        )
        # With two caches a position only chooses one, and a scalar keeps the loads vectorised.
        at = first + key if partition.requests.extra is None else first
        kv, scales = _load_kv_tile(inputs, partition, chunk, page, at, GROUP, LOAD)
        scores = _qk(q, kv, scales) * scale
        if partition.requests.pool is None:
            scores = hide_keys(scores, partition.queries, chunk, token, first, key[None, :])
        else:
            live = has_key(partition.requests, page, first + key, chunk.keys)
            scores = tl.where(live[None, :], scores, -float("inf"))
        state, probs, row_scale = softmax_step(state, scores, tl.max(scores, 1), 1)
        acc_o = _add_pv(acc_o, row_scale, cast_probs(probs, PROBS), kv, scales)
    norm, log2_sum = softmax_finish(state, 1, PROBS)
    return _join_columns(acc_o), norm, log2_sum, state.row_max, next_pages


@triton.jit
def mla_decode_kernel(
    inputs: MlaInputs,
    partition: Partition,
    results: Results,
    LOAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = partition.block_n
    FORMAT: tl.constexpr = inputs.cache.format
    TYPE: tl.constexpr = FORMAT.matmul_type
    GROUP: tl.constexpr = inputs.rank // 4 if FORMAT.record_latent else inputs.rank
    if USE_PDL:
        pdl_wait_and_fence()
    common_scale, out_scale = score_scale(inputs), value_scale(results)
    row, column = tl.arange(0, partition.queries.block_m), tl.arange(0, inputs.rank)[None, :]
    cursor = start_work_range(partition)
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        first, key = segment.first * BLOCK_N, tl.arange(0, BLOCK_N)
        pages = tile_pages(partition.requests, segment.start, segment.keys, first, key, segment.low)
        q, descale = _load_q(inputs, partition, segment, GROUP, TYPE)
        flag_segment_pages(partition, segment, tl.arange(0, 256))  # overlaps the load of Q
        if USE_PDL:
            pdl_launch_dependents()
        descale = with_head_descales(
            descale, inputs.q_head_scales, partition.queries, segment.q_tile, row
        )
        scale = (tl.full(row.shape, 1.0, tl.float32) * descale * common_scale)[:, None]
        for nth in range(segment.chunks):
            chunk = chunk_at(partition, segment, nth)
            out, norm, log2_sum, row_max, pages = _attend_chunk(
                inputs, partition, chunk, pages, q, scale, LOAD
            )
            factor = finish_rows(
                results, partition.queries, chunk, row, norm, log2_sum, out_scale, row_max
            )[:, None]
            store_out(results, partition.queries, chunk, row[:, None], column, out * factor)


_BLOCK_M = 16
# Triton 3.8 passes half of a decoded FP8 tile through shared memory. With 64 keys the kernel would
# spill, and not fit on sm_89 or sm_120.
_SHARES_DECODED_KEYS = triton.__version__.startswith("3.8.")


class PortableMlaConfig(NamedTuple):
    block_n: int
    num_warps: int
    num_stages: int  # one more than the KV tiles in shared memory
    ctas_per_sm: int = 1


def _config(target: Target, format: formats.Format, load: str) -> PortableMlaConfig:
    """Only the first two configs have been timed. The others are chosen to fit their targets."""
    if _SHARES_DECODED_KEYS and format.is_fp8 and load != "bytes" and target.platform == "cuda":
        return PortableMlaConfig(block_n=32, num_warps=8, num_stages=3)
    if format.is_fp8 and load == "native" and target.shared_bytes >= 227 * 1024:
        # On an H200, at 256 requests of 8192 keys, one CTA of 8 warps on each SM is slower than
        # this: 430 us with BLOCK_N 128, and 510 us with 64.
        return PortableMlaConfig(block_n=64, num_warps=4, num_stages=3, ctas_per_sm=2)
    if format.is_half and load != "bytes" and target.shared_bytes >= 227 * 1024:
        # On an H200, 64 requests of 8192 keys take 161 us. With BLOCK_N 32 they take 258 us, or 165
        # us with two CTAs of 4 warps on each SM.
        return PortableMlaConfig(block_n=64, num_warps=8, num_stages=3)
    if load == "bytes":
        return PortableMlaConfig(block_n=16, num_warps=4, num_stages=2)
    if target.platform == "cuda":
        return PortableMlaConfig(block_n=64 if format.is_fp8 else 32, num_warps=8, num_stages=3)
    has_small_codes = format.is_fp8 or format.traits.has_fp4_codes
    return PortableMlaConfig(block_n=32 if has_small_codes else 16, num_warps=4, num_stages=2)


def _kernel(
    x: MlaDecode | SparseMla, cache: LatentCache, target: Target, workload: Workload
) -> SplitKernel:
    cache.format.require_loader("kv", LOADERS)
    load = load_mode(
        target, cache.format.traits.code == "e4m3fn", cache.data, cache.rope, extra_data(x)
    )
    config, pdl = _config(target, cache.format, load), pdl_options(target)
    ctas = min(target.num_sms * config.ctas_per_sm, MAX_CTAS.value)
    schedule = schedule_of(x, workload, _BLOCK_M, config.block_n, ctas, request_overhead=1)
    inputs, partition, results = kernel_arguments(x, cache, schedule)
    arguments = inputs, partition, results, tl.constexpr(load), tl.constexpr(bool(pdl))
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages, **pdl}
    attend = Launch(mla_decode_kernel, ctas, arguments, options)
    more = f"{config.num_warps} warps, {config.num_stages} stages"
    return SplitKernel(schedule, attend, merge_launch(partition, results, target), more)


def mla_decode(x: MlaDecode | SparseMla, target: Target) -> Program:
    return program_of(x, _kernel, target)


sparse_mla = mla_decode
