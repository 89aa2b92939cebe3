"""The portable backward pass of flash attention: its tile configs and launches.

It launches the kernels of kernels.py in this order:

    query_gradients_kernel   dQ, and each row's LSE and delta in scratch
    key_gradients_kernel     dK and dV, in one launch or in one each
    add_partials_kernel      the sums over head splits, and for k_rope over all heads
    add_sink_terms_kernel    the gradient of the sinks

For a ragged batch, the scheduler's prepare kernel runs before each of the first two.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.flash import key_slices
from foveal.backends.portable.flash import HeadSlice, PortableConfig, slices_of
from foveal.backends.portable.flash_backward.arguments import Tiling, backward_of
from foveal.backends.portable.flash_backward.kernels import (
    MatmulOperands,
    key_gradients_kernel,
    query_gradients_kernel,
)
from foveal.ops.flash import FlashAttention, FlashAttentionBackward
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target


class BackwardConfig(NamedTuple):
    queries: PortableConfig
    keys: PortableConfig  # its `block_m` counts keys, and its `block_n` tokens
    apart: bool = False  # dK and dV get a launch each, as both accumulators would not fit
    min_width: int = 0  # narrower head-dim slices are padded to this

    def __str__(self) -> str:
        keys = self.keys
        return (
            f"for q {self.queries}; for k and v{' apart' * self.apart} {keys.block_m} keys x"
            f" {keys.block_n} rows, {keys.num_warps} warps, {keys.num_stages} stages"
        )


def _on_wgmma(width: int, has_extras: bool) -> BackwardConfig:
    """Return the configs for Hopper, where `width` is the padded head dims of K and V together.

    A warpgroup takes 64 rows, so a thread's accumulators need half a register for each column.
    """
    if width <= 256:
        both = PortableConfig(128, 32 if has_extras else 64, 8, 3)
        return BackwardConfig(both, both)
    dq_block_n, dkv_block_n = (32, 16) if has_extras else (64, 32)
    if width <= 320:
        return BackwardConfig(
            PortableConfig(128, dq_block_n, 8, 3), PortableConfig(128, dkv_block_n, 8, 3)
        )
    return BackwardConfig(
        PortableConfig(128, 32, 8, 2), PortableConfig(128, dkv_block_n, 8, 2), apart=True
    )


def choose(x: FlashAttention, target: Target) -> BackwardConfig:
    """Return the tile configs for a call and a device.

    `keys.block_n` must divide `queries.block_m`, because the Q tiles write LseDelta's padding.
    """
    _, k, v = slices_of(x)
    key_width = sum(part.width.value for part in k)
    width, is_amd = key_width + v.width.value, target.platform == "hip"
    # Philox, tanh and ALiBi take registers.
    has_extras = x.seed is not None or x.softcap is not None or x.alibi_slopes is not None
    if target.platform == "interpreter":
        both = PortableConfig(64, 32, 4, 1)
        return BackwardConfig(both, both, apart=width > 320, min_width=32)
    if x.q.dtype == torch.float32:  # float32 matmuls run without tensor cores
        both = PortableConfig(16, 16, 4, 1, 1) if is_amd else PortableConfig(16, 16, 8, 1)
        return BackwardConfig(both, both)
    if target.capability == 90 and key_width <= 256:
        return _on_wgmma(width, has_extras)
    if is_amd and width <= 256 and not has_extras:
        return BackwardConfig(PortableConfig(128, 32, 4, 2, 1), PortableConfig(128, 32, 4, 1, 1))
    if is_amd:
        return BackwardConfig(PortableConfig(64, 32, 4, 1, 1), PortableConfig(64, 16, 4, 1, 1))
    if width <= 256 and key_width <= 128 and not has_extras:
        return BackwardConfig(PortableConfig(128, 32, 8, 2), PortableConfig(64, 32, 4, 2))
    # Triton divides the columns among warps only if every slice has more columns than there are
    # rows. Otherwise each warp holds the whole accumulator, and spills kilobytes.
    return BackwardConfig(PortableConfig(32, 32, 8, 2), PortableConfig(32, 32, 8, 2), min_width=64)


def _padded(tree: Any, width: int) -> Any:
    """Return a tree of kernel arguments with each HeadSlice padded to at least `width`."""
    if isinstance(tree, HeadSlice):
        return tree._replace(width=tl.constexpr(max(tree.width.value, width)))
    if not isinstance(tree, tuple):
        return tree
    return getattr(tree, "_make", tuple)(_padded(child, width) for child in tree)


def flash_attention_backward(grads: FlashAttentionBackward, target: Target) -> Program:
    x = grads.forward
    config = choose(x, target)
    tiling = Tiling(config.queries.block_m, config.keys.block_m, config.keys.block_n, key_slices(x))
    backward = backward_of(grads, tiling, target)
    operands = MatmulOperands(*slices_of(x), backward.grad_out)

    inputs, schedule, results, prepare = backward.by_tokens
    arguments = (
        inputs, schedule, operands, backward.saved, backward.lse_delta, results,
        backward.sink_terms, tl.constexpr(config.queries.block_n),
    )  # fmt: skip
    ctas, options = schedule.max_work_tiles, config.queries.options
    launches = [*prepare, Launch(query_gradients_kernel, ctas, arguments, options)]

    inputs, schedule, results, prepare = backward.by_keys
    launches += prepare
    keys, values, block_n = results[:-1], results[-1:], tl.constexpr(config.keys.block_n)
    for some in ((keys, ()), ((), values)) if config.apart else ((keys, values),):
        given = inputs, schedule, operands, backward.lse_delta, *some, block_n
        launches.append(
            Launch(key_gradients_kernel, schedule.max_work_tiles, given, config.keys.options)
        )
    padded = tuple(
        launch._replace(arguments=_padded(launch.arguments, config.min_width))
        for launch in (*launches, *backward.sums)
        if launch.ctas
    )
    return Program(padded, backward.scratch.bytes, config.__str__)
