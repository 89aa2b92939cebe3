"""The indexer on Hopper: which kernel takes a call, and its grid.

The portable back end plans the launches of all three ops. This one swaps in its own top-k, and its
own logits for Q tiles over keys that are not paged, and for decodes over pages of whole KV tiles.
"""

from functools import partial
from typing import Any

import torch
import triton.language as tl

from foveal.backends.common.indexer import MIN_FP8_HEADS, LogitsOutput, RowRanges, logits_inputs
from foveal.backends.hopper.indexer.logits import (
    BLOCK_M,
    CONSUMERS,
    CTA_KEYS,
    FEW_N,
    WorkTileWidths,
    few_heads_logits_kernel,
    many_heads_logits_kernel,
)
from foveal.backends.hopper.indexer.row_logits import hopper_row_logits_kernel
from foveal.backends.hopper.indexer.top_k import hopper_top_k_kernel
from foveal.backends.portable import indexer as portable
from foveal.ops.indexer import IndexerInputs
from foveal.runtime.arguments import (
    TensorMap,
    divisor,
    fits_tensor_map,
    is_vectorizable,
    tensor_map,
)
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv, minimum, next_power_of_2, untraced
from foveal.runtime.target import Target

# The relative time of a work tile by its number of KV tiles. That of two is an estimate.
_WORK_TILE_COSTS = {3: 1.0, 2: 0.7, 1: 0.45}
# Only calls of up to this many waves get a narrow tail. With more there is little to gain, and a
# causal mask upsets the host's count, which assumes that every Q tile sees all keys.
_MAX_WAVES_WITH_TAIL = 4


def _input_map(x: Any, box: tuple[int, ...]) -> TensorMap:
    return tensor_map(x.slot, x.dtype, (*box, x.shape[-1]), x.shape, x.stride())


def _out_maps(ranges: RowRanges, logits: LogitsOutput) -> tuple[TensorMap, ...]:
    """Return the logits' tensor map if TMA can store full tiles, and otherwise nothing."""
    out, row_stride = logits.out.ptr, logits.out.stride[0].value
    if out.dtype != torch.float32 or not out.aligned or logits.is_packed.value:
        return ()
    box, shape = (BLOCK_M.value, FEW_N.value), (ranges.rows, ranges.columns)
    return (tensor_map(out.slot, out.dtype, box, shape, [row_stride]),)


def _many_heads_block_n(q_tiles: int, columns: int, num_sms: int) -> int:
    """Halve the KV tiles if the call still fits one wave, since a consumer takes the heads in turn.

    On an H200, 95 rows of 5525 keys then take 20 us and not 27.
    """
    return 64 if q_tiles * cdiv(columns, CONSUMERS.value * 64) <= num_sms else 128


@untraced
def _work_tile_widths(q_tiles: int, kv_tiles: int, block_n: int, num_sms: int) -> tuple[int, int]:
    """Return the fields of WorkTileWidths.

    Work tiles have three KV tiles. If that would leave SMs idle in the last wave, the KV tiles of
    that wave go singly or in pairs, whichever ends soonest.
    """
    consumers = CONSUMERS.value
    if (waves := q_tiles * (kv_tiles // consumers) // num_sms) > _MAX_WAVES_WITH_TAIL:
        return kv_tiles * block_n, consumers * block_n
    bulk = waves * num_sms // q_tiles * consumers

    def time_of(tail: int) -> float:
        return _WORK_TILE_COSTS[tail] * cdiv(q_tiles * cdiv(kv_tiles - bulk, tail), num_sms)

    tail = min(_WORK_TILE_COSTS, key=time_of)
    return (kv_tiles if tail == consumers else bulk) * block_n, tail * block_n


def _logits_launch(
    x: IndexerInputs, ranges: RowRanges, logits: LogitsOutput, target: Target
) -> Launch:
    _, heads, head_dim = x.q.shape
    has_few_heads = heads <= 8 and heads * head_dim <= 512  # Several CTAs' Q tiles then fit one SM.
    is_plain = x.block_table is None and x.q.dtype == torch.float8_e4m3fn
    has_kernel = is_plain and (has_few_heads or heads >= MIN_FP8_HEADS)
    if not (has_kernel and is_vectorizable(x.q) and is_vectorizable(x.k)):
        return portable.KERNELS.logits(x, ranges, logits, target)
    inputs, q_tiles = logits_inputs(x, target), cdiv(ranges.rows, BLOCK_M.value)
    q_map = _input_map(x.q.transpose(0, 1), (1, BLOCK_M.value))
    if has_few_heads:
        maps = q_map, _input_map(x.k, (FEW_N.value,)), *_out_maps(ranges, logits)
        # On an H200 a persistent kernel is no faster, nor is another number of keys for each CTA.
        ctas_per_q_tile = cdiv(ranges.columns, CTA_KEYS.value)
        # The register limit lets four CTAs share an SM if shared memory does, and otherwise three.
        registers = 128 if heads <= 4 and head_dim <= 64 and len(maps) > 2 else 168
        options = {"num_warps": 4, "maxnreg": registers, "launch_pdl": True}
        arguments = inputs, ranges, logits, maps, divisor(ctas_per_q_tile)
        return Launch(few_heads_logits_kernel, q_tiles * ctas_per_q_tile, arguments, options)
    block_n = _many_heads_block_n(q_tiles, ranges.columns, target.num_sms)
    kv_tiles, maps = cdiv(ranges.columns, block_n), (q_map, _input_map(x.k, (block_n,)))
    widths = WorkTileWidths(*_work_tile_widths(q_tiles, kv_tiles, block_n, target.num_sms))
    return Launch(
        many_heads_logits_kernel,
        minimum(target.num_sms, q_tiles * kv_tiles),
        (inputs, ranges, logits, maps, widths),
        {"num_warps": 4, "maxnreg": 128, "launch_pdl": True},
    )


def _row_launch(
    x: IndexerInputs, ranges: RowRanges, logits: LogitsOutput, target: Target
) -> Launch:
    codes, heads = x.pages()[0], x.q.shape[1]
    has_tiles = x.block_table is not None and x.page_size % portable.ROW_BLOCK_N == 0
    has_kernel = x.q.dtype == torch.float8_e4m3fn and MIN_FP8_HEADS <= heads <= 64
    if not (has_tiles and has_kernel and codes.numel() and fits_tensor_map(codes)):
        return portable.KERNELS.row_logits(x, ranges, logits, target)
    ctas, row_ctas = portable.row_grid(ranges, target)
    keys = _input_map(codes.view(x.q.dtype), (1, portable.ROW_BLOCK_N))
    padded_heads = tl.constexpr(next_power_of_2(heads))
    arguments = logits_inputs(x, target), ranges, logits, row_ctas, keys, padded_heads
    options = {"num_warps": 4, "maxnreg": 80, "launch_pdl": True}
    return Launch(hopper_row_logits_kernel, ctas, arguments, options)


def _top_k_launch(chunk: int, ctas: int, arguments: tuple[Any, ...], target: Target) -> Launch:
    # A thread holds 64 scores, or 32 if there are SMs to spare. On an H200, 64 rows of 8192 take
    # 8.6 us with 8 warps and 9.2 with 16, and rows of 32768 take 18 us with 16 and 25 with 8.
    scores_per_thread = 32 if ctas <= target.num_sms else 64
    num_warps = min(max(chunk // (32 * scores_per_thread), 4), 16)
    resident_ctas = target.num_sms * 16 // num_warps
    options = {"num_warps": num_warps, "maxnreg": 128, "launch_pdl": True}
    return Launch(hopper_top_k_kernel, ctas, (*arguments, resident_ctas), options)


# Chunks of 16384 would let two CTAs share an SM, but rows of 32768 would then need a second level,
# and take 1.3 to 1.7 times as long.
_KERNELS = portable.IndexerKernels(
    _logits_launch, _row_launch, _top_k_launch, max_chunk=32768, load_width=1
)
indexer_logits = partial(portable.indexer_logits, kernels=_KERNELS)
top_k = partial(portable.top_k, kernels=_KERNELS)
top_blocks = partial(portable.top_blocks, kernels=_KERNELS)
select_keys = partial(portable.select_keys, kernels=_KERNELS)
