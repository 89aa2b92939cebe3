"""The portable backward pass of flash attention: its tile configs, scratch and launches.

The Hopper back end uses it too. It launches the kernels of kernels.py in this order:

    query_gradients_kernel   dQ, and each row's LSE and delta in scratch
    key_gradients_kernel     dK and dV, in one launch or in one each
    add_partials_kernel      the sums over head splits, and for k_rope over all heads
    add_sink_terms_kernel    the gradient of the sinks

For a ragged batch, the scheduler's prepare kernel runs before each of the first two.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common import flash
from foveal.backends.common.faults import Written
from foveal.backends.common.flash_scheduler import FlashSchedule, prepare_launches
from foveal.backends.portable.flash import HeadSlice, PortableConfig, slice_of, slices_of
from foveal.backends.portable.flash_backward.kernels import (
    SUM_ELEMENTS,
    ForwardResults,
    GradientSlice,
    LseDelta,
    MatmulOperands,
    Partials,
    SinkTerms,
    add_partials_kernel,
    add_sink_terms_kernel,
    key_gradients_kernel,
    query_gradients_kernel,
)
from foveal.ops.flash import FlashAttention, FlashAttentionBackward
from foveal.runtime.arguments import Int64, Pointer, View, is_vectorizable, pointer, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import cdiv, maximum, minimum, untraced
from foveal.runtime.target import Target

_SCRATCH_FLOATS = Pointer(SCRATCH, torch.float32, aligned=True)
_ALIGNMENT = 32  # floats, for each array in scratch
_SUM_OPTIONS: dict[str, Any] = {"num_warps": 4}


# The tile configs.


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


@untraced
def _head_splits(ctas: int, group: int, wanted: int) -> int:
    """Return among how many CTAs to split a KV tile's query heads, to have `wanted` CTAs in all.

    More than one leaves partial sums in scratch, so this is the smallest number that will do.
    """
    return next((n for n in range(1, group) if group % n == 0 and n * ctas >= wanted), group)


# The arguments and the launches.


def _pointer(grads: FlashAttentionBackward, name: str) -> Pointer | None:
    grad = getattr(grads, f"grad_{name}")
    return pointer(grad, is_vectorizable(grad))


def _view(x: FlashAttention, grads: FlashAttentionBackward, name: str) -> View:
    return flash.by_request(x, rows(getattr(grads, f"grad_{name}")))


def _padded(tree: Any, width: int) -> Any:
    """Return a tree of kernel arguments with each HeadSlice padded to at least `width`."""
    if isinstance(tree, HeadSlice):
        return tree._replace(width=tl.constexpr(max(tree.width.value, width)))
    if not isinstance(tree, tuple):
        return tree
    return getattr(tree, "_make", tuple)(_padded(child, width) for child in tree)


class _Scratch:
    """Lays out scratch. It starts with the list of tiles, which each schedule fills in turn."""

    def __init__(self, *schedules: FlashSchedule) -> None:
        self.bytes = maximum(*(schedule.scratch_bytes for schedule in schedules))

    def take(self, floats: int) -> Int64:
        """Reserve so many floats, and return their offset."""
        offset = self.bytes // 4
        self.bytes += 4 * _ALIGNMENT * cdiv(floats, _ALIGNMENT)
        return Int64(offset, _ALIGNMENT)


def _lse_delta(x: FlashAttention, block_n: int, scratch: _Scratch) -> LseDelta:
    each = (x.q.shape[:-2].numel() // block_n + x.requests) * block_n
    shift, delta = (scratch.take(x.q.shape[-2] * each) for _ in range(2))
    start_stride = 1 if x.is_ragged else x.q.shape[1]
    return LseDelta(
        _SCRATCH_FLOATS, shift, delta, Int64(each, block_n), start_stride, tl.constexpr(block_n)
    )


def _sink_terms(
    x: FlashAttention, grads: FlashAttentionBackward, scratch: _Scratch
) -> tuple[SinkTerms | None, list[Launch]]:
    """Return the sink terms' place in scratch, and the launch that adds them up."""
    if x.sinks is None:
        return None, []
    tokens = x.q.shape[:-2].numel()
    strides = Int64(1 if x.is_ragged else x.q.shape[1]), tl.constexpr(1), Int64(tokens)
    terms = SinkTerms(View(_SCRATCH_FLOATS, strides), scratch.take(x.lse.numel()))
    arguments = terms, tokens, _pointer(grads, "sinks")
    return terms, [Launch(add_sink_terms_kernel, x.sinks.shape[0], arguments, _SUM_OPTIONS)]


def _inputs(x: FlashAttention, block_m: int) -> flash.FlashInputs:
    """Return the inputs, with the whole scale applied to `Q K^T`, since no running max is taken."""
    inputs = flash.inputs_of(x, block_m)
    return inputs._replace(scoring=inputs.scoring._replace(is_plain=tl.constexpr(False)))


def _transposed(
    x: FlashAttention, block_m: int, head_splits: int, target: Target
) -> tuple[flash.FlashInputs, FlashSchedule]:
    """Return the inputs and the schedule for dK and dV, in which keys and tokens swap roles."""
    inputs, (left, right) = _inputs(x, block_m), x.window
    queries = inputs.queries._replace(left=right, right=minimum(left, x.k.shape[-3]))
    schedule = flash.schedule_of(x, block_m, 2 * target.num_sms)
    return inputs._replace(queries=queries), schedule._replace(
        heads=x.k.shape[-2] * head_splits, group=head_splits,
        rows=schedule.keys, keys=schedule.rows,
        row_indptr=schedule.key_indptr, key_indptr=schedule.row_indptr,
        is_transposed=tl.constexpr(True),
    )  # fmt: skip


def _key_results(
    x: FlashAttention, grads: FlashAttentionBackward, head_splits: int, scratch: _Scratch
) -> tuple[tuple[GradientSlice, ...], list[Launch]]:
    """Return where dK's slices and then dV go, and the launches that add up partial sums."""
    places: dict[str, tuple[View, Any]] = {}
    launches = []
    for name in ("k", "v") if x.k_rope is None else ("k", "k_rope", "v"):
        grad = getattr(grads, f"grad_{name}")
        parts = head_splits * (x.k.shape[-2] if name == "k_rope" else 1)
        if head_splits == 1 and name != "k_rope":
            places[name] = _view(x, grads, name), tl.constexpr(0)
            continue
        size, offset = grad.shape[-1], scratch.take(parts * grad.numel())
        floats = x.k.new_empty((*x.k.shape[:-2], x.k.shape[-2] * head_splits, size))
        strides = tuple(Int64(stride, 8) for stride in floats.stride()[:-1])
        places[name] = flash.by_request(x, View(_SCRATCH_FLOATS, strides)), offset
        partials = Partials(
            _SCRATCH_FLOATS, offset, Int64(grad.numel() // size), parts, tl.constexpr(size)
        )
        ctas, arguments = cdiv(grad.numel(), SUM_ELEMENTS.value), (partials, _pointer(grads, name))
        launches.append(Launch(add_partials_kernel, ctas, arguments, _SUM_OPTIONS))
    columns = [*flash.key_slices(x), ("v", 0, 0, x.v.shape[-1])]
    results = (
        GradientSlice(slice_of(places[name][0], first, size), places[name][1])
        for name, first, _, size in columns
    )
    return tuple(results), launches


def _query_arguments(
    x: FlashAttention, grads: FlashAttentionBackward
) -> tuple[ForwardResults, tuple[GradientSlice, ...]]:
    outputs, view = flash.outputs_of(x), _view(x, grads, "q")
    grad_lse = None if grads.grad_lse is None else flash.by_request(x, strided(grads.grad_lse))
    saved = ForwardResults(slice_of(outputs.out, 0, x.v.shape[-1]), outputs.lse, grad_lse)
    slices = (slice_of(view, first, size) for _, _, first, size in flash.key_slices(x))
    return saved, tuple(GradientSlice(part, tl.constexpr(0)) for part in slices)


def _written(results: tuple[GradientSlice, ...], heads: int) -> tuple[Written, ...]:
    return tuple(
        Written(part.view, heads, part.size.value, Int64(offset.value + part.first.value))
        for part, offset in results
    )


def flash_attention_backward(grads: FlashAttentionBackward, target: Target) -> Program:
    x = grads.forward
    config = choose(x, target)
    key_ctas = x.k.shape[-2] * cdiv(x.k.shape[:-2].numel(), config.keys.block_m)
    head_splits = _head_splits(key_ctas, x.group, 2 * target.num_sms)
    operands = MatmulOperands(*slices_of(x), slice_of(_view(x, grads, "out"), 0, x.v.shape[-1]))
    inputs = _inputs(x, config.queries.block_m)
    by_tokens = flash.schedule_of(x, config.queries.block_m, 2 * target.num_sms)
    transposed, by_keys = _transposed(x, config.keys.block_m, head_splits, target)
    scratch = _Scratch(by_tokens, by_keys)
    lse_delta = _lse_delta(x, config.keys.block_n, scratch)
    sink_terms, sink_sums = _sink_terms(x, grads, scratch)
    results, sums = _key_results(x, grads, head_splits, scratch)

    block_n = tl.constexpr(config.queries.block_n)
    saved, query_results = _query_arguments(x, grads)
    arguments = inputs, by_tokens, operands, saved, lse_delta, query_results, sink_terms, block_n
    written = _written(query_results, by_tokens.heads)
    if sink_terms is not None:
        written += (Written(sink_terms.view, by_tokens.heads, 1, sink_terms.offset),)
    launches = [
        *prepare_launches(by_tokens, {}, written, is_backward=True),
        Launch(query_gradients_kernel, by_tokens.max_work_tiles, arguments, config.queries.options),
        *prepare_launches(by_keys, {}, _written(results, by_keys.heads), is_backward=True),
    ]
    keys, values = results[:-1], results[-1:]
    for some in ((keys, ()), ((), values)) if config.apart else ((keys, values),):
        given = transposed, by_keys, operands, lse_delta, *some, tl.constexpr(config.keys.block_n)
        launches.append(
            Launch(key_gradients_kernel, by_keys.max_work_tiles, given, config.keys.options)
        )
    padded = tuple(
        launch._replace(arguments=_padded(launch.arguments, config.min_width))
        for launch in (*launches, *sums, *sink_sums)
        if launch.ctas
    )
    return Program(padded, scratch.bytes, config.__str__)
