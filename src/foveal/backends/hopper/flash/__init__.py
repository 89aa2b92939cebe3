"""The Hopper back end of flash attention."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.flash import (
    heads_view,
    inputs_of,
    key_columns,
    outputs_of,
    request_rows,
    schedule_of,
    written_of,
)
from foveal.backends.common.flash_scheduler import order_launches
from foveal.backends.common.merge import pdl_options
from foveal.backends.common.paged_kv import divide
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper.flash.kernel import flash_hopper_kernel
from foveal.backends.hopper.flash.producer import Maps, Sizes
from foveal.backends.hopper.pingpong import MEAN_REGISTERS, ROWS, WARPGROUPS
from foveal.ops.flash import FlashAttention
from foveal.runtime.arguments import (
    VECTOR_BYTES,
    Divisor,
    Int64,
    Pointer,
    TensorMap,
    View,
    divisor,
    is_vectorizable,
    live_strides,
    tensor_map,
)
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH, Operand
from foveal.runtime.sizes import cdiv, minimum, next_power_of_2
from foveal.runtime.target import Target

_MOST_STRIDE = 2**40 - 1  # bytes, in a tensor map


def _tensors(x: FlashAttention) -> dict[str, torch.Tensor]:
    """Those that are multiplied, as [start, token, head, column]. A ragged batch has one start."""
    found = {"q": x.q, "k": x.k, "v": x.v}
    if x.k_rope is not None:
        found["k_rope"] = x.k_rope.unsqueeze(-2)
    return {name: tensor[None] if x.is_ragged else tensor for name, tensor in found.items()}


def _require(x: FlashAttention) -> None:
    if x.q.dtype in (torch.float32, torch.float8_e4m3fnuz):
        raise UnsupportedError(f"q has dtype {x.q.dtype}, which its tensor cores do not multiply")
    if x.seed is not None:
        raise UnsupportedError("it has no dropout")
    for name, tensor in _tensors(x).items():
        if any(step * tensor.itemsize > _MOST_STRIDE for step in live_strides(tensor)):
            raise UnsupportedError(f"{name} has a stride of more than {_MOST_STRIDE} bytes")
        is_whole = tensor.shape[-1] * tensor.itemsize % VECTOR_BYTES == 0
        if not (is_vectorizable(tensor) and is_whole) and tensor.numel():
            raise UnsupportedError(
                f"the rows of {name} are not aligned to {VECTOR_BYTES} bytes at both ends"
            )


def _whole_map(x: FlashAttention, tensor: Any, offset: int = 0) -> TensorMap:
    """Without a box. A ragged request's start is a coordinate of its own, with the tokens' stride.

    So the tokens before that start are out of bounds, and read as zeros.
    """
    if not tensor.numel():  # it is never read, but needs an address
        return tensor_map(SCRATCH, tensor.dtype, (), (1, 1, 1, tensor.shape[3]), (0, 0, 0))
    by_head = tensor.transpose(1, 2)
    found = tensor_map(tensor.slot, tensor.dtype, (), by_head.shape, by_head.stride())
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


def _wholes(x: FlashAttention, used: int) -> tuple[dict[str, TensorMap], list[Launch], int]:
    """Each tensor's map, what widens FP8 tensors into scratch, and the scratch then used."""
    wholes, launches = {}, []
    for name, tensor in _tensors(x).items():
        if tensor.itemsize == 1 and (name == "v" or x.lse is not None or not x.is_plain):
            own = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            if own.numel():
                launches.append(widen_launch(heads_view(x, name), own.shape, used))
            wide = own.new_empty(own.transpose(1, 2).shape).transpose(1, 2)
            expanded = Operand(
                SCRATCH, torch.float16, wide.device, tensor.shape, live_strides(wide)
            )
            wholes[name] = _whole_map(x, expanded, used)
            used += cdiv(2 * wide.numel(), 128) * 128
        else:
            wholes[name] = _whole_map(x, tensor)
    return wholes, launches, used


def flash_attention(x: FlashAttention, target: Target) -> Program:
    if not x.q.numel():
        return Program(())
    _require(x)
    config = choose(x, target)
    schedule = schedule_of(x, BLOCK, target.num_sms, counts=True)
    wholes, widenings, scratch_bytes = _wholes(x, schedule.scratch_bytes)
    columns, tile = key_columns(x), config.tile
    maps = Maps(
        tuple(_plane(wholes["q"], first, size, ROWS.value) for _, _, first, size in columns),
        tuple(_plane(wholes[name], first, size, tile) for name, first, _, size in columns),
        (_plane(wholes["v"], 0, x.v.shape[-1], tile),),
        tl.constexpr(x.k_rope is not None),
    )
    sizes, pdl = sizes_of(config, maps, target), pdl_options(target)
    ctas = minimum(target.num_sms * config.ctas_per_sm, schedule.most_items)
    arguments = inputs_of(x, BLOCK), schedule, outputs_of(x), maps, sizes
    options = {"num_warps": 4, "maxnreg": config.mean_registers, **pdl}
    attend = Launch(flash_hopper_kernel, ctas, arguments, options)
    tiles = f"{BLOCK} rows x {tile} keys, {sizes.k_stages.value} stages, {ctas} programs"
    launches = *widenings, *order_launches(schedule, pdl, written_of(x)), attend
    return Program(launches, scratch_bytes, lambda: tiles)


# The loop, the tiles and the stages of the Hopper kernel. Timings are from an H200.


BLOCK = WARPGROUPS.value * ROWS.value
_OTHER_SHARED_BYTES = 2048
_ARRAY_REGISTERS = 192  # of a thread, for the query, the scores, the weights and the total
# With heads of 128 the short loop takes 2 to 24% less time up to here, and 22% more at 4096 keys.
_SHORT_MEAN, _SHORT_WINDOW = 512, 256


class TileConfig(NamedTuple):
    is_short: bool  # the loop for blocks that see few keys
    tile: int  # keys
    ctas_per_sm: int  # programs
    mean_registers: int  # of a thread at the launch
    registers: int  # of one that attends; those that feed get the rest


def _width(x: FlashAttention) -> int:
    return sum(next_power_of_2(size) for *_, size in key_columns(x))


def _fits_twice(x: FlashAttention) -> bool:
    """Whether a processor has the registers for two programs with the short loop."""
    return max(_width(x), x.v.shape[-1]) <= 64 and x.is_plain


def _prefers_short(x: FlashAttention, target: Target) -> bool:
    """Two programs of it are as fast as the long loop on long prompts, given work for both."""
    blocks = x.q.shape[-2] * cdiv(x.q.shape[:-2].numel(), BLOCK)
    fills_twice = _fits_twice(x) and blocks >= 4 * target.num_sms
    is_brief = x.k.shape[:-2].numel() <= _SHORT_MEAN * x.requests
    return fills_twice | is_brief | (sum(x.window) <= _SHORT_WINDOW)


def choose(x: FlashAttention, target: Target) -> TileConfig:
    """The short loop has no laps. A long tile's scores must fit the registers beside the sums."""
    most_keys = minimum(x.k.shape[-3], sum(x.window) + 1)
    is_short = bool((most_keys <= FLUSH_INTERVAL.value) & _prefers_short(x, target))
    if is_short and _fits_twice(x):
        return TileConfig(True, 64, 2, 80, 104)
    is_wide = x.v.shape[-1] > 128
    tile = 64 if is_short or is_wide or _width(x) > 192 else 128
    return TileConfig(is_short, tile, 1, MEAN_REGISTERS, 240 if is_wide else 232)


def sizes_of(config: TileConfig, maps: Maps, target: Target) -> Sizes:
    """Queries in registers free their stage at once, and make the long loop 2% faster.

    In the short loop, ptxas would put the weights of heads of 64 in those same registers. FP8
    queries stay in shared memory, from where `exact_products` reads them.
    """
    q, k, v = (
        sum(each.box[2] * each.box[3] * each.dtype.itemsize for each in planes)
        for planes in maps[:3]
    )
    arrays = q // 512 + config.tile * 3 // 4 + maps.v[0].box[3] // 2
    is_fp8 = maps.q[0].dtype.itemsize == 1
    holds = not (config.is_short or is_fp8) and arrays <= _ARRAY_REGISTERS
    choices = [(1, 3, 3), (1, 2, 2)] if holds else [(2, 3, 3), (1, 3, 3), (2, 2, 2), (1, 2, 2)]
    registers = (
        config.registers,
        (WARPGROUPS.value + 1) * config.mean_registers - 2 * config.registers,
    )
    room = target.shared_bytes // config.ctas_per_sm - _OTHER_SHARED_BYTES
    for stages in [(2, 4, 4)] * config.is_short + choices:
        if WARPGROUPS.value * q * stages[0] + k * stages[1] + v * stages[2] <= room:
            return Sizes(*map(tl.constexpr, (*stages, holds, config.is_short, *registers)))
    raise UnsupportedError("its shared memory is too small for these head sizes")


# FP8 tensors as float16 in scratch, where the FP8 tensor cores cannot serve.
#
# They need the values transposed and the weights in three bits, and their sums are too coarse for an
# LSE. Under a softcap or ALiBi, the scores would not show when they are too coarse for the output.
# Widening in the attention kernel would be repeated for every block of rows.


_VALUES = 8192  # of a program


@triton.jit
def widen_kernel(
    source: View,
    scratch: tl.tensor,
    offset: tl.tensor,
    tokens: tl.tensor,
    blocks: Divisor,
    heads: Divisor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """From [start, token, head, column] to a contiguous [start, head, token, column]."""
    rest, head = divide(tl.program_id(0), heads)
    start, block = divide(rest, blocks)
    token, column = block * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (token < tokens) & (column < SIZE)
    codes = tl.load(request_rows(source, start, token, head) + column, live)
    row = (start.to(tl.int64) * heads.value + head) * tokens + token
    values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    tl.store(scratch + offset + row * SIZE + column, values, live)


def widen_launch(source: View, shape: torch.Size, offset: int) -> Launch:
    """For a tensor of [start, token, head, column], to `offset` bytes into scratch."""
    starts, tokens, heads, size = shape
    width = next_power_of_2(size)
    rows = _VALUES // width
    blocks = cdiv(tokens, rows)
    arguments = (
        source, Pointer(SCRATCH, torch.float16, aligned=True), Int64(offset // 2, 8), tokens,
        divisor(blocks), divisor(heads), *map(tl.constexpr, (size, width, rows)),
    )  # fmt: skip
    return Launch(widen_kernel, starts * blocks * heads, arguments, {"num_warps": 4})
