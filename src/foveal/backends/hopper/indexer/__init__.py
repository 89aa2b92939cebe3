"""The indexer on Hopper: logits for Q tiles of 64 rows over keys that lie together, and a top-k."""

import math
from functools import partial
from typing import Any

import torch

from foveal.backends.common.indexer import LEAST_FP8_HEADS, Logits, Ranges, inputs_of
from foveal.backends.hopper.indexer import few, many
from foveal.backends.hopper.indexer.parts import ROWS
from foveal.backends.hopper.indexer.top_k import hopper_top_k_kernel
from foveal.backends.portable import indexer as portable
from foveal.ops.indexer import IndexerInputs
from foveal.runtime.arguments import TensorMap, divisor, is_vectorizable, tensor_map
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv, minimum, untraced
from foveal.runtime.target import Target

_ITEM_COSTS = {3: 1.0, 2: 0.7, 1: 0.45}  # the time of so many tiles at once; two's is an estimate
_FEW_ROUNDS = 4  # with more there is little to gain, and a causal mask upsets the host's count


def _map(x: Any, box: tuple[int, ...]) -> TensorMap:
    return tensor_map(x.slot, x.dtype, (*box, x.shape[-1]), x.shape, x.stride())


def _out_maps(ranges: Ranges, logits: Logits) -> tuple[TensorMap, ...]:
    """One if the copy engine can store whole tiles, and else none."""
    out, row = logits.out.ptr, logits.out.stride[0].value
    if out.dtype != torch.float32 or not out.aligned or logits.is_packed.value:
        return ()
    box, shape = (ROWS.value, few.TILE.value), (ranges.rows, ranges.columns)
    return (tensor_map(out.slot, out.dtype, box, shape, [row]),)


@untraced
def _deal(blocks: int, tiles: int, num_sms: int) -> tuple[int, int]:
    """Items have three tiles, unless the last round would then leave processors idle."""
    groups, keys = many.GROUPS.value, many.TILE.value
    if (rounds := blocks * (tiles // groups) // num_sms) > _FEW_ROUNDS:
        return tiles * keys, groups * keys
    grouped = rounds * num_sms // blocks * groups
    least, late = math.inf, groups
    for size, cost in _ITEM_COSTS.items():
        if (time := cost * -(blocks * ((grouped - tiles) // size) // num_sms)) < least:
            least, late = time, size
    return (tiles if late == groups else grouped) * keys, late * keys


def _logits_launch(x: IndexerInputs, ranges: Ranges, logits: Logits, target: Target) -> Launch:
    _, heads, size = x.q.shape
    has_few_heads = heads <= 8 and heads * size <= 512  # several CTAs' queries then fit one SM
    is_plain = x.block_table is None and x.q.dtype == torch.float8_e4m3fn
    has_kernel = is_plain and (has_few_heads or heads >= LEAST_FP8_HEADS)
    if not (has_kernel and is_vectorizable(x.q) and is_vectorizable(x.k)):
        return portable.KERNELS.logits(x, ranges, logits, target)
    inputs = inputs_of(x, target)
    q, blocks = _map(x.q.transpose(0, 1), (1, ROWS.value)), cdiv(ranges.rows, ROWS.value)
    if has_few_heads:
        maps = q, _map(x.k, (few.TILE.value,)), *_out_maps(ranges, logits)
        runs = cdiv(ranges.columns, few.RUN.value)
        # Shared memory has room for four programs, or for three.
        registers = 128 if heads <= 4 and size <= 64 and len(maps) > 2 else 168
        options = {"num_warps": 4, "maxnreg": registers, "launch_pdl": True}
        arguments = inputs, ranges, logits, maps, divisor(runs)
        return Launch(few.few_logits_kernel, blocks * runs, arguments, options)
    tiles, maps = cdiv(ranges.columns, many.TILE.value), (q, _map(x.k, (many.TILE.value,)))
    return Launch(
        many.many_logits_kernel,
        minimum(target.num_sms, blocks * tiles),
        (inputs, ranges, logits, maps, many.Deal(*_deal(blocks, tiles, target.num_sms))),
        {"num_warps": 4, "maxnreg": 128, "launch_pdl": True},
    )


def _top_k_launch(chunk: int, ctas: int, arguments: tuple[Any, ...], target: Target) -> Launch:
    # A thread has 64 scores, or 32 if there are processors to spare. On an H200, 64 rows of 8192
    # take 8.6 us with 8 warps and 9.2 with 16, and those of 32768 18 us with 16 and 25 with 8.
    each = 32 if ctas <= target.num_sms else 64
    warps = min(max(chunk // (32 * each), 4), 16)
    arguments = *arguments, target.num_sms * 16 // warps
    options = {"num_warps": warps, "maxnreg": 128, "launch_pdl": True}
    return Launch(hopper_top_k_kernel, ctas, arguments, options)


_KERNELS = portable.Kernels(_logits_launch, _top_k_launch, largest_chunk=32768, reads_fours=False)
indexer_logits = partial(portable.indexer_logits, kernels=_KERNELS)
top_k = partial(portable.top_k, kernels=_KERNELS)
select_keys = partial(portable.select_keys, kernels=_KERNELS)
