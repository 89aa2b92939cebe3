"""The indexer's logits for blocks of 64 rows over keys that lie together, on Hopper."""

import torch
from triton import cdiv

from foveal.indexer.logits.hopper import few, many
from foveal.indexer.logits.hopper.parts import ROWS
from foveal.indexer.logits.inputs import Inputs, Logits
from foveal.indexer.logits.operands import Operands, has_few_heads, slot
from foveal.indexer.ranges import Ranges
from foveal.runtime.arguments import TensorMap, divisor, tensor_map
from foveal.runtime.launch import Launch
from foveal.runtime.target import Target

_ITEM_COSTS = {3: 1.0, 2: 0.7, 1: 0.45}  # the time of so many tiles at once; two's is an estimate
_FEW_ROUNDS = 4  # with more there is little to gain, and a causal mask upsets the host's count


def _map(name: str, x: torch.Tensor, box: tuple[int, ...]) -> TensorMap:
    return tensor_map(slot(name), x.dtype, (*box, x.shape[-1]), x.shape, x.stride())


def _out_maps(ranges: Ranges, logits: Logits) -> tuple[TensorMap, ...]:
    """One if the copy engine can store whole tiles, and else none."""
    out, row = logits.out.ptr, logits.out.stride[0].value
    if out.dtype != torch.float32 or not out.aligned or logits.is_packed.value:
        return ()
    box, shape = (ROWS.value, few.TILE.value), (ranges.rows, ranges.columns)
    return (tensor_map(out.slot, out.dtype, box, shape, [row]),)


def _deal(blocks: int, tiles: int, target: Target) -> many.Deal:
    """Items have three tiles, unless the last round would then leave processors idle."""
    groups, keys = many.GROUPS.value, many.TILE.value
    rounds = blocks * (tiles // groups) // target.processors
    grouped = rounds * target.processors // blocks * groups
    costs = {
        late: cost * cdiv(blocks * cdiv(tiles - grouped, late), target.processors)
        for late, cost in _ITEM_COSTS.items()
    }
    late = min(costs, key=costs.__getitem__) if rounds <= _FEW_ROUNDS else groups
    return many.Deal((tiles if late == groups else grouped) * keys, late * keys)


def block_launch(
    x: Operands, inputs: Inputs, ranges: Ranges, logits: Logits, target: Target
) -> Launch:
    _, heads, size = x.q.shape
    q, blocks = _map("q", x.q.transpose(0, 1), (1, ROWS.value)), cdiv(ranges.rows, ROWS.value)
    if has_few_heads(x):
        maps = q, _map("k", x.k, (few.TILE.value,)), *_out_maps(ranges, logits)
        runs = cdiv(ranges.columns, few.RUN.value)
        # Shared memory has room for four programs, or for three.
        registers = 128 if heads <= 4 and size <= 64 and len(maps) > 2 else 168
        options = {"num_warps": 4, "maxnreg": registers, "launch_pdl": True}
        arguments = inputs, ranges, logits, maps, divisor(runs)
        return Launch(few.few_logits_kernel, blocks * runs, arguments, options)
    tiles, maps = cdiv(ranges.columns, many.TILE.value), (q, _map("k", x.k, (many.TILE.value,)))
    return Launch(
        many.many_logits_kernel,
        min(target.processors, blocks * tiles),
        (inputs, ranges, logits, maps, _deal(blocks, tiles, target)),
        {"num_warps": 4, "maxnreg": 128, "launch_pdl": True},
    )
