"""The backward pass of flash attention on Hopper: which calls its kernel takes, and the launches.

The portable back end serves the others. Timings are from an H100.
"""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from foveal.backends.hopper.flash import slice_map, whole_map
from foveal.backends.hopper.flash_backward import dq_sums
from foveal.backends.hopper.flash_backward.dq_sums import DqSums, finish_dq_kernel, start_dq_kernel
from foveal.backends.hopper.flash_backward.kernel import (
    KEYS,
    WARPS,
    KernelConfig,
    Steps,
    TensorMaps,
    flash_backward_kernel,
)
from foveal.backends.hopper.pingpong import MEAN_REGISTERS
from foveal.backends.portable import flash_backward as portable
from foveal.backends.portable.flash_backward.arguments import Tiling, backward_of
from foveal.formats.base import HALF_DTYPES
from foveal.ops.flash import FlashAttention, FlashAttentionBackward
from foveal.runtime.arguments import TensorMap, fits_tensor_map, tensor_map
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import cdiv, maximum, minimum, next_power_of_2, specialized
from foveal.runtime.target import Target

_TOKENS = dq_sums.TOKENS.value
_WIDTHS = 64, 128  # the padded head dims that the kernel has
_PRODUCER_REGISTERS = 24
_SMALL_OPTIONS = {"num_warps": 4}
# The tokens and the keys of a mean request. Scratch pads each request's dQ to whole Q tiles,
# which would outgrow the job with shorter ones. At this length, portable takes 1.15 times as long.
_LEAST_LENGTH = 256


def _width(size: int) -> int:
    return specialized(next_power_of_2(size))


def _has_kernel(grads: FlashAttentionBackward) -> bool:
    x = grads.forward
    if x.q.dtype not in HALF_DTYPES or x.seed is not None or x.k_rope is not None or not x.is_plain:
        return False
    operands = x.q, x.k, x.v, grads.grad_out
    return all(
        y.numel() and _width(y.shape[-1]) in _WIDTHS and fits_tensor_map(y) for y in operands
    )


def _is_long(x: FlashAttention) -> bool:
    rows = minimum(x.q.shape[:-2].numel(), x.k.shape[:-2].numel())
    return bool((x.requests > 0) & (rows >= _LEAST_LENGTH * x.requests))


def _waves(keys: int) -> int:
    """Return the work tiles to have for each SM. A few long ones would end unevenly."""
    return minimum(maximum(keys // 1500, 2), 8)


def _l2_swizzle(keys: int, heads: int, width: int, target: Target) -> int:
    """Return the work tiles of a section of the schedule, if each has so many `heads`.

    In a larger section, a KV tile starts longer after the one before it, and waits for it less. But
    less stays in the L2 cache. With one head, the best size is one work tile for each SM at 1024
    keys, two at 4096 and four at 16,384. Larger sections than four were not timed.
    """
    tiles = target.num_sms * (4096 + minimum(keys, 16384)) // 4096
    return maximum(tiles // heads, minimum(tiles, 2 * target.num_sms)) * (128 // width)


def _maps(grads: FlashAttentionBackward, dq: DqSums, rows: int) -> TensorMaps:
    x = grads.forward

    def map_of(tensor: Any, tokens: int) -> TensorMap:
        whole = whole_map(x, tensor[None] if x.is_ragged else tensor)
        return slice_map(whole, 0, tensor.shape[-1], tokens)

    q, grad_out = (map_of(tensor, _TOKENS) for tensor in (x.q, grads.grad_out))
    k, v = (map_of(tensor, KEYS.value) for tensor in (x.k, x.v))
    line, lines = dq_sums.LINE.value, dq.width.value // dq_sums.LINE.value  # of a row
    sums = tensor_map(SCRATCH, torch.float32, (_TOKENS * lines, line), (rows * lines, line), [line])
    return TensorMaps(q, grad_out, k, v, replace(sums, offset=4 * dq.sums.value))


def flash_attention_backward(grads: FlashAttentionBackward, target: Target) -> Program:
    x = grads.forward
    if not (_has_kernel(grads) and _is_long(x)):
        return portable.flash_attention_backward(grads, target)
    whole_head, width = [("k", 0, 0, x.k.shape[-1])], _width(x.k.shape[-1])
    keys = x.k.shape[:-2].numel() // x.requests  # of a mean request
    tiling = Tiling(_TOKENS, KEYS.value, _TOKENS, whole_head, True, _waves(keys))
    backward = backward_of(grads, tiling, target)
    scratch, rows = backward.scratch, x.q.shape[-2] * backward.lse_delta.head_stride.value
    arrays = scratch.take(rows // _TOKENS), scratch.take(rows * width)
    dq = DqSums(backward.lse_delta, *arrays, tl.constexpr(width))

    inputs, schedule, (grad_q,), prepare = backward.by_tokens
    ctas, given = schedule.max_work_tiles, (backward.grad_out, backward.saved, backward.sink_terms)
    start = Launch(start_dq_kernel, ctas, (inputs, schedule, dq, *given), _SMALL_OPTIONS)
    finish = Launch(finish_dq_kernel, ctas, (inputs, schedule, dq, grad_q), _SMALL_OPTIONS)

    inputs, schedule, results, prepare_keys = backward.by_keys
    period = minimum(cdiv(sum(x.window) + KEYS.value, _TOKENS), 2**24)
    steps = Steps(x.group // schedule.group, period)
    schedule = schedule._replace(l2_swizzle=_l2_swizzle(keys, steps.heads, width, target))
    stages = 2 if width == 128 else 4
    config = KernelConfig(tl.constexpr(stages), tl.constexpr(_PRODUCER_REGISTERS))
    ctas = minimum(target.num_sms, schedule.max_work_tiles)
    arguments = inputs, schedule, dq, steps, results, _maps(grads, dq, rows), config
    options = {"num_warps": WARPS.value, "maxnreg": MEAN_REGISTERS}
    main = Launch(flash_backward_kernel, ctas, arguments, options)
    # A ragged batch's two lists of tiles share their scratch, so the first is made twice.
    launches = *prepare, start, *prepare_keys, main, *prepare, finish, *backward.sums
    tiles = f"{KEYS.value} keys x {_TOKENS} rows, {stages} stages, {ctas} CTAs"
    return Program(launches, scratch.bytes, lambda: tiles)
