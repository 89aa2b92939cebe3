"""The Hopper back end of flash attention: its tile config, tensor maps and launches.

A call launches `widen_kernel` for each FP8 operand that must become float16, the scheduler's
prepare kernel, and then the attention kernel of kernel.py. Timings are from an H200.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import flash
from foveal.backends.common.flash import request_rows
from foveal.backends.common.flash_scheduler import prepare_launches
from foveal.backends.common.merge import pdl_options
from foveal.backends.common.paged_kv import divide
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.hopper import pingpong
from foveal.backends.hopper.flash.kernel import KernelConfig, TensorMaps, flash_hopper_kernel
from foveal.backends.hopper.halves import in_halves
from foveal.backends.hopper.pingpong import MEAN_REGISTERS, OTHER_SHARED_BYTES, SHORT_WINDOW
from foveal.formats import MAX_HEAD_SIZE
from foveal.ops.flash import FlashAttention
from foveal.runtime.arguments import (
    MAX_MAP_STRIDE,
    VECTOR_BYTES,
    Divisor,
    Int64,
    TensorMap,
    View,
    divisor,
    fits_tensor_map,
    live_strides,
    scratch_pointer,
    tensor_map,
)
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH, Operand
from foveal.runtime.sizes import cdiv, minimum, next_power_of_2
from foveal.runtime.target import Target


def _operands(x: FlashAttention) -> dict[str, torch.Tensor]:
    """Return Q, K and V as [start, token, head, column].

    In a dense batch, `start` is the request. A ragged batch is one long request here.
    """
    found = {"q": x.q, "k": x.k, "v": x.v}
    if x.k_rope is not None:
        found["k_rope"] = x.k_rope.unsqueeze(-2)
    return {name: tensor[None] if x.is_ragged else tensor for name, tensor in found.items()}


def _check_support(x: FlashAttention) -> None:
    if x.q.dtype in (torch.float32, torch.float8_e4m3fnuz):
        raise UnsupportedError(f"q has dtype {x.q.dtype}, which its tensor cores do not multiply")
    if x.seed is not None:
        raise UnsupportedError("it has no dropout")
    for name, tensor in _operands(x).items():
        if any(step * tensor.itemsize > MAX_MAP_STRIDE for step in live_strides(tensor)):
            raise UnsupportedError(f"{name} has a stride of more than {MAX_MAP_STRIDE} bytes")
        if not fits_tensor_map(tensor) and tensor.numel():
            raise UnsupportedError(
                f"the rows of {name} are not aligned to {VECTOR_BYTES} bytes at both ends"
            )


# The tile config.


BLOCK_M = pingpong.BLOCK_M.value
_ARRAY_REGISTERS = 192  # what a consumer thread can spare for Q, the scores, P and the accumulator
# The short loop serves a batch whose mean number of keys is at most this, and a small window.
# At a head dim of 128 it takes 2 to 24% less time there, but 22% more at 4096 keys. The
# host knows only the mean, so a long prompt among many short ones gets the slower loop. That costs
# 11% if one request of 32 has half of 16,000 keys. A kernel with both loops is no faster.
_SHORT_MEAN_KEYS = 512


class HopperConfig(NamedTuple):
    is_short: bool  # the consumers run the short loop
    block_n: int
    ctas_per_sm: int
    mean_registers: int  # for each thread at launch
    registers: int  # for each consumer thread; the producers get the rest


def _padded_head_dim(x: FlashAttention) -> int:
    return sum(next_power_of_2(size) for *_, size in flash.key_slices(x))


def _fits_twice(x: FlashAttention) -> bool:
    """Return whether an SM has the registers for two CTAs with the short loop."""
    return max(_padded_head_dim(x), x.v.shape[-1]) <= 64 and x.is_plain


def _prefers_short(x: FlashAttention, target: Target) -> bool:
    """Return whether the short loop is the faster one.

    Two CTAs of it on an SM match the long loop even on long prompts, if there is work for both.
    """
    work_tiles = x.q.shape[-2] * cdiv(x.q.shape[:-2].numel(), BLOCK_M)
    fills_twice = _fits_twice(x) and work_tiles >= 4 * target.num_sms
    is_brief = x.k.shape[:-2].numel() <= _SHORT_MEAN_KEYS * x.requests
    return fills_twice | is_brief | (sum(x.window) <= SHORT_WINDOW)


def choose(x: FlashAttention, target: Target) -> HopperConfig:
    """Choose the loop, BLOCK_N and the registers.

    The short loop has no accumulator flush, so the shapes must show that no row sees more keys than
    the flush interval. In a ragged batch, one request might have all the keys. BLOCK_N is 128 only
    in the long loop, and only if the scores then fit the registers beside the accumulator.
    """
    most_keys = minimum(x.k.shape[-3], sum(x.window) + 1)
    is_short = bool((most_keys <= FLUSH_INTERVAL.value) & _prefers_short(x, target))
    if is_short and _fits_twice(x):
        return HopperConfig(True, 64, 2, 80, 104)
    has_large_v = x.v.shape[-1] > 128
    block_n = 64 if is_short or has_large_v or _padded_head_dim(x) > 192 else 128
    if _padded_head_dim(x) > MAX_HEAD_SIZE:  # Q takes 128 KB of shared memory
        block_n = 32
    return HopperConfig(is_short, block_n, 1, MEAN_REGISTERS, 240 if has_large_v else 232)


def _kernel_config(config: HopperConfig, maps: TensorMaps, target: Target) -> KernelConfig:
    """Choose where Q is held, and as many stages as shared memory has room for.

    Q in registers frees its stage at once, and makes the long loop 2% faster. The short loop keeps
    Q in shared memory, because at a head dim of 64 ptxas would wrongly overwrite Q's registers with
    P. An FP8 Q stays there too, since `exact_products` reads it there.
    """
    # The bytes of one box of each operand.
    q, k, v = (
        sum(each.box[2] * each.box[3] * each.dtype.itemsize for each in slices)
        for slices in maps[:3]
    )
    # A consumer thread's registers for Q, for the scores with P, and for the accumulator.
    arrays = q // 1024 + config.block_n * 3 // 4 + maps.v[0].box[3] // 2
    is_fp8 = maps.q[0].dtype.itemsize == 1
    q_in_registers = not (config.is_short or is_fp8) and arrays <= _ARRAY_REGISTERS
    # The stages of Q, K and V, best first.
    if q_in_registers:
        choices = [(1, 3, 3), (1, 2, 2)]
    else:
        choices = [(2, 3, 3), (1, 3, 3), (2, 2, 2), (1, 2, 2)]
    producer_registers = 3 * config.mean_registers - 2 * config.registers
    others = q_in_registers, config.is_short, producer_registers
    room = target.shared_bytes // config.ctas_per_sm - OTHER_SHARED_BYTES
    for stages in [(2, 4, 4)] * config.is_short + choices:
        if q * stages[0] + k * stages[1] + v * stages[2] <= room:
            return KernelConfig(*map(tl.constexpr, (*stages, *others)))
    raise UnsupportedError("its shared memory is too small for these head sizes")


# Widening FP8 to float16 in scratch, for the operands that the FP8 tensor cores cannot serve.
#
# V is always widened, because FP8 wgmma needs it transposed, and would leave P only three bits of
# mantissa. Q and K are widened for an LSE or heads of 512, for which FP8 accumulation is too
# coarse. They are also widened for a softcap or ALiBi: the FP8 fallback judges a product's error by
# the size of its score, and those options change that size. This is a separate kernel because the
# attention kernel would repeat the work for every Q tile.

_WIDEN_ELEMENTS = 8192  # for each CTA


@triton.jit
def widen_kernel(
    source: View,
    scratch: tl.tensor,
    offset: tl.tensor,
    tokens: tl.tensor,
    tiles: Divisor,
    heads: Divisor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Copy FP8 [start, token, head, column] to contiguous float16 [start, head, token, column]."""
    rest, head = divide(tl.program_id(0), heads)
    start, tile = divide(rest, tiles)
    token, column = tile * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    live = (token < tokens) & (column < HEAD_DIM)
    codes = tl.load(request_rows(source, start, token, head) + column, live)
    row = (start.to(tl.int64) * heads.value + head) * tokens + token
    values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    tl.store(scratch + offset + row * HEAD_DIM + column, values, live)


def _widen_launch(source: View, shape: torch.Size, offset: int) -> Launch:
    """Return the launch that widens a tensor of this `shape` to `offset` bytes into scratch."""
    starts, tokens, heads, size = shape
    width = next_power_of_2(size)
    rows = _WIDEN_ELEMENTS // width
    tiles = cdiv(tokens, rows)
    arguments = (
        source, scratch_pointer(torch.float16), Int64(offset // 2, 8), tokens,
        divisor(tiles), divisor(heads), *map(tl.constexpr, (size, width, rows)),
    )  # fmt: skip
    return Launch(widen_kernel, starts * tiles * heads, arguments, {"num_warps": 4})


# The tensor maps and the launch.


def whole_map(x: FlashAttention, tensor: Any, offset: int = 0) -> TensorMap:
    """Return an operand's tensor map [start, head, token, column], as yet without a box.

    In a ragged batch, `start` is the request's offset, and has the same stride as `token`. Tiles
    are aligned at a request's end, so they overhang only its front. There `token` is negative and
    TMA reads zeros, so no neighbour's NaN can reach a matmul.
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


def slice_map(whole: TensorMap, first: int, size: int, tokens: int) -> TensorMap:
    """Return the map of `size` columns from `first` on, with a box of so many tokens."""
    itemsize = whole.dtype.itemsize
    return replace(
        whole,
        box=(1, 1, tokens, max(next_power_of_2(size), 32 // itemsize)),
        offset=whole.offset + first * itemsize,
        shape=(*whole.shape[:3], size),
    )


def _whole_maps(x: FlashAttention, used: int) -> tuple[dict[str, TensorMap], list[Launch], int]:
    """Return each operand's map, the launches that widen FP8, and the bytes of scratch in all.

    The first `used` bytes of scratch are already taken.
    """
    wholes, launches = {}, []
    has_fp8_qk = x.lse is None and x.is_plain and x.q.shape[-1] <= MAX_HEAD_SIZE
    for name, tensor in _operands(x).items():
        if tensor.itemsize == 1 and (name == "v" or not has_fp8_qk):
            # A broadcast axis, whose stride is 0, is widened once and stays broadcast.
            own = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            if own.numel():
                launches.append(_widen_launch(flash.heads_view(x, name), own.shape, used))
            widened = own.new_empty(own.transpose(1, 2).shape).transpose(1, 2)
            expanded = Operand(
                SCRATCH, torch.float16, widened.device, tensor.shape, live_strides(widened)
            )
            wholes[name] = whole_map(x, expanded, used)
            used += cdiv(2 * widened.numel(), 128) * 128
        else:
            wholes[name] = whole_map(x, tensor)
    return wholes, launches, used


def _program(x: FlashAttention, target: Target) -> Program:
    config = choose(x, target)
    schedule = flash.schedule_of(x, BLOCK_M, target.num_sms, is_persistent=True)
    wholes, widenings, scratch_bytes = _whole_maps(x, schedule.scratch_bytes)
    columns, block_n = flash.key_slices(x), config.block_n
    maps = TensorMaps(
        tuple(slice_map(wholes["q"], first, size, BLOCK_M) for _, _, first, size in columns),
        tuple(slice_map(wholes[name], first, size, block_n) for name, first, _, size in columns),
        (slice_map(wholes["v"], 0, x.v.shape[-1], block_n),),
        tl.constexpr(x.k_rope is not None),
    )
    kernel_config, pdl = _kernel_config(config, maps, target), pdl_options(target)
    ctas = minimum(target.num_sms * config.ctas_per_sm, schedule.max_work_tiles)
    arguments = flash.inputs_of(x, BLOCK_M), schedule, flash.outputs_of(x), maps, kernel_config
    options = {"num_warps": pingpong.WARPS.value, "maxnreg": config.mean_registers, **pdl}
    attend = Launch(flash_hopper_kernel, ctas, arguments, options)
    launches = *widenings, *prepare_launches(schedule, pdl, flash.written_of(x)), attend
    tiles = f"{BLOCK_M} rows x {block_n} keys, {kernel_config.k_stages.value} stages, {ctas} CTAs"
    return Program(launches, scratch_bytes, lambda: tiles)


def flash_attention(call: FlashAttention, target: Target) -> Program:
    if not call.q.numel():
        return Program(())
    _check_support(call)
    return in_halves(call, lambda x: _program(x, target))
