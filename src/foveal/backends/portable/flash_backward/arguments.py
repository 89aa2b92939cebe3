"""The scratch, the arguments and the small launches of the backward pass, on any back end."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common import flash
from foveal.backends.common.faults import Written
from foveal.backends.common.flash_scheduler import SCHEDULE_SCRATCH, FlashSchedule, prepare_launches
from foveal.backends.portable.flash import HeadSlice, slice_of
from foveal.backends.portable.flash_backward.kernels import (
    SUM_ELEMENTS,
    ForwardResults,
    GradientSlice,
    LseDelta,
    Partials,
    SinkTerms,
    add_partials_kernel,
    add_sink_terms_kernel,
)
from foveal.ops.flash import FlashAttention, FlashAttentionBackward
from foveal.runtime.arguments import Int64, Pointer, View, is_vectorizable, pointer, rows, strided
from foveal.runtime.launch import Launch
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import cdiv, maximum, minimum, untraced
from foveal.runtime.target import Target

_SCRATCH_FLOATS = Pointer(SCRATCH, torch.float32, aligned=True)
_ALIGNMENT = 32  # floats, for each array in scratch
_SUM_OPTIONS: dict[str, Any] = {"num_warps": 4}

Slices = list[tuple[str, int, int, int]]  # of K's head dim, as from `flash.key_slices`


class Tiling(NamedTuple):
    q_tile: int  # the tokens of a work tile in the pass over Q tiles
    kv_tile: int  # the keys of a work tile in the pass over KV tiles
    step_tokens: int  # that this second pass takes at a time
    slices: Slices
    is_persistent: bool = False  # its CTAs share a work counter
    waves: int = 2  # the work tiles for each SM that it should have, if need be by splitting heads


class Pass(NamedTuple):
    """A pass over all Q tiles, or over all KV tiles."""

    inputs: flash.FlashInputs
    schedule: FlashSchedule
    results: tuple[GradientSlice, ...]  # the slices of dQ; or those of dK, and then dV
    prepare: tuple[Launch, ...]  # must precede it


class Backward(NamedTuple):
    by_tokens: Pass
    by_keys: Pass
    grad_out: HeadSlice
    saved: ForwardResults
    lse_delta: LseDelta
    sink_terms: SinkTerms | None
    sums: tuple[Launch, ...]  # that end the call
    scratch: "Scratch"


@untraced
def _head_splits(ctas: int, group: int, needed: int, wanted: int) -> int:
    """Return among how many CTAs to split a KV tile's query heads, to have `needed` CTAs in all.

    More than one leaves partial sums in scratch, so this is the smallest number that will do. It
    reaches `wanted` too, if that takes at most twice as many.
    """
    divisors = [n for n in range(1, group + 1) if group % n == 0]
    enough = next((n for n in divisors if n * ctas >= needed), group)
    more = next((n for n in divisors if n * ctas >= wanted), group)
    return more if more * ctas <= 2 * wanted else enough


def _pointer(grads: FlashAttentionBackward, name: str) -> Pointer | None:
    grad = getattr(grads, f"grad_{name}")
    return pointer(grad, is_vectorizable(grad))


def _view(x: FlashAttention, grads: FlashAttentionBackward, name: str) -> View:
    return flash.by_request(x, rows(getattr(grads, f"grad_{name}")))


class Scratch:
    """Lays out scratch. It starts with the list of tiles, which each schedule fills in turn."""

    def __init__(self, *schedules: FlashSchedule) -> None:
        self.bytes = maximum(*(schedule.scratch_bytes for schedule in schedules))

    def take(self, floats: int) -> Int64:
        """Reserve so many floats, and return their offset."""
        offset = self.bytes // 4
        self.bytes += 4 * _ALIGNMENT * cdiv(floats, _ALIGNMENT)
        return Int64(offset, _ALIGNMENT)


def _lse_delta(x: FlashAttention, block_n: int, scratch: Scratch) -> LseDelta:
    each = (x.q.shape[:-2].numel() // block_n + x.requests) * block_n
    shift, delta = (scratch.take(x.q.shape[-2] * each) for _ in range(2))
    start_stride = 1 if x.is_ragged else x.q.shape[1]
    return LseDelta(
        _SCRATCH_FLOATS, shift, delta, Int64(each, block_n), start_stride, tl.constexpr(block_n)
    )


def _sink_terms(
    x: FlashAttention, grads: FlashAttentionBackward, scratch: Scratch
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
    grads: FlashAttentionBackward, slices: Slices, head_splits: int, scratch: Scratch
) -> tuple[tuple[GradientSlice, ...], list[Launch]]:
    """Return where dK's slices and then dV go, and the launches that add up partial sums."""
    x, places, launches = grads.forward, dict[str, tuple[View, Any]](), []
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
    columns = [*slices, ("v", 0, 0, x.v.shape[-1])]
    results = (
        GradientSlice(slice_of(places[name][0], first, size), places[name][1])
        for name, first, _, size in columns
    )
    return tuple(results), launches


def _query_arguments(
    grads: FlashAttentionBackward, slices: Slices
) -> tuple[ForwardResults, tuple[GradientSlice, ...]]:
    x = grads.forward
    outputs, view = flash.outputs_of(x), _view(x, grads, "q")
    grad_lse = None if grads.grad_lse is None else flash.by_request(x, strided(grads.grad_lse))
    saved = ForwardResults(slice_of(outputs.out, 0, x.v.shape[-1]), outputs.lse, grad_lse)
    parts = (slice_of(view, first, size) for _, _, first, size in slices)
    return saved, tuple(GradientSlice(part, tl.constexpr(0)) for part in parts)


def _written(results: tuple[GradientSlice, ...], heads: int) -> tuple[Written, ...]:
    return tuple(
        Written(part.view, heads, part.size.value, Int64(offset.value + part.first.value))
        for part, offset in results
    )


def backward_of(grads: FlashAttentionBackward, tiling: Tiling, target: Target) -> Backward:
    x = grads.forward
    key_ctas = x.k.shape[-2] * cdiv(x.k.shape[:-2].numel(), tiling.kv_tile)
    head_splits = _head_splits(key_ctas, x.group, 2 * target.num_sms, tiling.waves * target.num_sms)
    by_tokens = flash.schedule_of(x, tiling.q_tile, 2 * target.num_sms)
    transposed, by_keys = _transposed(x, tiling.kv_tile, head_splits, target)
    if tiling.is_persistent:
        by_keys = by_keys._replace(scratch=SCHEDULE_SCRATCH)
    scratch = Scratch(by_tokens, by_keys)
    lse_delta = _lse_delta(x, tiling.step_tokens, scratch)
    sink_terms, sink_sums = _sink_terms(x, grads, scratch)
    key_results, sums = _key_results(grads, tiling.slices, head_splits, scratch)
    saved, query_results = _query_arguments(grads, tiling.slices)
    written = _written(query_results, by_tokens.heads)
    if sink_terms is not None:
        written += (Written(sink_terms.view, by_tokens.heads, 1, sink_terms.offset),)
    prepare = partial(prepare_launches, pdl={}, is_backward=True)
    prepare_tokens = prepare(by_tokens, written=written)
    prepare_keys = prepare(by_keys, written=_written(key_results, by_keys.heads))
    return Backward(
        Pass(_inputs(x, tiling.q_tile), by_tokens, query_results, prepare_tokens),
        Pass(transposed, by_keys, key_results, prepare_keys),
        slice_of(_view(x, grads, "out"), 0, x.v.shape[-1]),
        saved, lse_delta, sink_terms, (*sums, *sink_sums), scratch,
    )  # fmt: skip
