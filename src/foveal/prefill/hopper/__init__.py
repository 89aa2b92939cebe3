"""The Hopper back end of flash attention."""

from dataclasses import replace

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from foveal.backends.common.merge import early_start
from foveal.backends.hopper.pingpong import ROWS
from foveal.prefill.arguments import (
    heads_view,
    inputs_of,
    outputs_of,
    schedule_of,
    slot,
    written_of,
)
from foveal.prefill.hopper import ladder
from foveal.prefill.hopper.feed import Maps
from foveal.prefill.hopper.kernel import flash_hopper_kernel
from foveal.prefill.hopper.ladder import BLOCK
from foveal.prefill.hopper.widen import widen_launch
from foveal.prefill.operands import Operands
from foveal.prefill.planes import key_columns
from foveal.prefill.schedule import order_launches
from foveal.runtime.arguments import (
    SCRATCH,
    VECTOR_BYTES,
    TensorMap,
    is_vectorizable,
    live_strides,
    tensor_map,
)
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target

_MOST_STRIDE = 2**40 - 1  # bytes, in a tensor map


def _tensors(x: Operands) -> dict[str, torch.Tensor]:
    """Those that are multiplied, as [start, token, head, column]. A ragged batch has one start."""
    found = {"q": x.q, "k": x.k, "v": x.v}
    if x.k_rope is not None:
        found["k_rope"] = x.k_rope.unsqueeze(-2)
    return {name: tensor[None] if x.is_ragged else tensor for name, tensor in found.items()}


def _require(x: Operands) -> None:
    if x.q.dtype in (torch.float32, torch.float8_e4m3fnuz):
        raise UnsupportedError(f"q has dtype {x.q.dtype}, which its tensor cores do not multiply")
    if x.seed is not None:
        raise UnsupportedError("it has no dropout")
    for name, tensor in _tensors(x).items():
        if max(live_strides(tensor)) * tensor.itemsize > _MOST_STRIDE:
            raise UnsupportedError(f"{name} has a stride of more than {_MOST_STRIDE} bytes")
        is_whole = tensor.shape[-1] * tensor.itemsize % VECTOR_BYTES == 0
        if tensor.numel() and not (is_vectorizable(tensor) and is_whole):
            raise UnsupportedError(
                f"the rows of {name} are not aligned to {VECTOR_BYTES} bytes at both ends"
            )


def _whole_map(x: Operands, at: int, tensor: torch.Tensor, offset: int = 0) -> TensorMap:
    """Without a box. A ragged request's start is a coordinate of its own, with the tokens' stride.

    So the tokens before that start are out of bounds, and read as zeros.
    """
    if not tensor.numel():  # it is never read, but needs an address
        return tensor_map(SCRATCH, tensor.dtype, (), (1, 1, 1, tensor.shape[3]), (0, 0, 0))
    by_head = tensor.transpose(1, 2)
    found = tensor_map(at, tensor.dtype, (), by_head.shape, by_head.stride())
    found = replace(found, offset=offset)
    if not x.is_ragged:
        return found
    shape, strides = (found.shape[2], *found.shape[1:]), (found.strides[2], *found.strides[1:])
    return replace(found, shape=shape, strides=strides)


def _plane(whole: TensorMap, first: int, size: int, tokens: int) -> TensorMap:
    itemsize = whole.dtype.itemsize
    return replace(
        whole,
        box=(1, 1, tokens, max(next_power_of_2(size), 32 // itemsize)),
        offset=whole.offset + first * itemsize,
        shape=(*whole.shape[:3], size),
    )


def _wholes(x: Operands, used: int) -> tuple[dict[str, TensorMap], list[Launch], int]:
    """Each tensor's map, what widens FP8 tensors into scratch, and the scratch then used."""
    wholes, launches = {}, []
    for name, tensor in _tensors(x).items():
        if tensor.itemsize == 1 and (name == "v" or x.lse is not None or not x.is_plain):
            own = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            if own.numel():
                launches.append(widen_launch(heads_view(x, name), own.shape, used))
            wide = torch.empty(own.transpose(1, 2).shape, dtype=torch.float16, device="meta")
            wholes[name] = _whole_map(x, SCRATCH, wide.transpose(1, 2).expand(tensor.shape), used)
            used += cdiv(wide.nbytes, 128) * 128
        else:
            wholes[name] = _whole_map(x, slot(name), tensor)
    return wholes, launches, used


def program(x: Operands, target: Target) -> Program:
    _require(x)
    rung = ladder.choose(x, target)
    schedule = schedule_of(x, BLOCK, target.processors, counts=True)
    wholes, widenings, scratch_bytes = _wholes(x, schedule.scratch_bytes)
    columns, tile = key_columns(x), rung.tile
    maps = Maps(
        tuple(_plane(wholes["q"], first, size, ROWS.value) for _, _, first, size in columns),
        tuple(_plane(wholes[name], first, size, tile) for name, first, _, size in columns),
        (_plane(wholes["v"], 0, x.v.shape[-1], tile),),
        tl.constexpr(x.k_rope is not None),
    )
    sizes, early = ladder.sizes_of(rung, maps, target), early_start(target)
    programs = min(target.processors * rung.per_processor, schedule.most_items)
    arguments = inputs_of(x, BLOCK), schedule, outputs_of(x), maps, sizes
    options = {"num_warps": 4, "maxnreg": rung.mean_registers, **early}
    attend = Launch(flash_hopper_kernel, programs, arguments, options)
    tiles = f"{BLOCK} rows x {tile} keys, {sizes.k_stages.value} stages, {programs} programs"
    launches = *widenings, *order_launches(schedule, early, written_of(x)), attend
    return Program(launches, scratch_bytes, tiles)
