"""The portable backward pass: its launches, and the layout of its scratch.

One kernel sums over keys for the queries, and another over tokens for the keys and values. Both
compute the weights, which takes seven products where atomics would need five, but every element has
one writer and the result is the same in every run.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.faults import Written
from foveal.backends.common.flash import (
    Inputs,
    by_request,
    inputs_of,
    key_columns,
    outputs_of,
    schedule_of,
)
from foveal.backends.common.flash_scheduler import Schedule, order_launches
from foveal.backends.portable.flash import TileConfig
from foveal.backends.portable.flash.tiles import Plane, plane_of, planes_of
from foveal.backends.portable.flash_backward.kernels import (
    ELEMENTS,
    Factors,
    Notes,
    Partials,
    Result,
    Saved,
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

_FLOATS = Pointer(SCRATCH, torch.float32, aligned=True)
_LINE = 32  # floats
_SMALL: dict[str, Any] = {"num_warps": 4}


def _pointer(grads: FlashAttentionBackward, name: str) -> Pointer | None:
    grad = getattr(grads, f"grad_{name}")
    return pointer(grad, is_vectorizable(grad))


def _view(x: FlashAttention, grads: FlashAttentionBackward, name: str) -> View:
    return by_request(x, rows(getattr(grads, f"grad_{name}")))


def _padded(tree: Any, width: int) -> Any:
    """With no Plane narrower than this."""
    if isinstance(tree, Plane):
        return tree._replace(width=tl.constexpr(max(tree.width.value, width)))
    if not isinstance(tree, tuple):
        return tree
    return getattr(tree, "_make", tuple)(_padded(child, width) for child in tree)


class _Scratch:
    """It starts with the list of blocks, which each schedule fills in its turn."""

    def __init__(self, *schedules: Schedule) -> None:
        self.bytes = maximum(*(schedule.scratch_bytes for schedule in schedules))

    def take(self, floats: int) -> Int64:
        """The offset of so many."""
        offset = self.bytes // 4
        self.bytes += 4 * _LINE * cdiv(floats, _LINE)
        return Int64(offset, _LINE)


def _notes(x: FlashAttention, tile: int, scratch: _Scratch) -> Notes:
    each = (x.q.shape[:-2].numel() // tile + x.requests) * tile
    shift, delta = (scratch.take(x.q.shape[-2] * each) for _ in range(2))
    start_stride = 1 if x.is_ragged else x.q.shape[1]
    return Notes(_FLOATS, shift, delta, Int64(each, tile), start_stride, tl.constexpr(tile))


def _sink_terms(
    x: FlashAttention, grads: FlashAttentionBackward, scratch: _Scratch
) -> tuple[SinkTerms | None, list[Launch]]:
    """Their place, and the launch that adds them."""
    if x.sinks is None:
        return None, []
    tokens = x.q.shape[:-2].numel()
    strides = Int64(1 if x.is_ragged else x.q.shape[1]), tl.constexpr(1), Int64(tokens)
    terms = SinkTerms(View(_FLOATS, strides), scratch.take(x.lse.numel()))
    arguments = terms, tokens, _pointer(grads, "sinks")
    return terms, [Launch(add_sink_terms_kernel, x.sinks.shape[0], arguments, _SMALL)]


def _inputs(x: FlashAttention, block: int) -> Inputs:
    """No maximum is taken, so the whole scale comes early, whatever its sign."""
    inputs = inputs_of(x, block)
    return inputs._replace(scoring=inputs.scoring._replace(is_plain=tl.constexpr(False)))


def _turned(x: FlashAttention, block: int, shares: int, target: Target) -> tuple[Inputs, Schedule]:
    """With keys for rows."""
    inputs, (left, right) = _inputs(x, block), x.window
    queries = inputs.queries._replace(left=right, right=minimum(left, x.k.shape[-3]))
    schedule = schedule_of(x, block, 2 * target.num_sms)
    return inputs._replace(queries=queries), schedule._replace(
        heads=x.k.shape[-2] * shares, group=shares, rows=schedule.keys, keys=schedule.rows,
        row_indptr=schedule.key_indptr, key_indptr=schedule.row_indptr,
        is_turned=tl.constexpr(True),
    )  # fmt: skip


def _key_results(
    x: FlashAttention, grads: FlashAttentionBackward, shares: int, scratch: _Scratch
) -> tuple[tuple[Result, ...], list[Launch]]:
    """Those of the keys' planes and last that of v, and the launches that add partial sums."""
    places: dict[str, tuple[View, Any]] = {}
    launches = []
    for name in ("k", "v") if x.k_rope is None else ("k", "k_rope", "v"):
        grad = getattr(grads, f"grad_{name}")
        parts = shares * (x.k.shape[-2] if name == "k_rope" else 1)
        if shares == 1 and name != "k_rope":
            places[name] = _view(x, grads, name), tl.constexpr(0)
            continue
        size, offset = grad.shape[-1], scratch.take(parts * grad.numel())
        floats = x.k.new_empty((*x.k.shape[:-2], x.k.shape[-2] * shares, size))
        strides = tuple(Int64(stride, 8) for stride in floats.stride()[:-1])
        places[name] = by_request(x, View(_FLOATS, strides)), offset
        partials = Partials(_FLOATS, offset, Int64(grad.numel() // size), parts, tl.constexpr(size))
        ctas, arguments = cdiv(grad.numel(), ELEMENTS.value), (partials, _pointer(grads, name))
        launches.append(Launch(add_partials_kernel, ctas, arguments, _SMALL))
    columns = [*key_columns(x), ("v", 0, 0, x.v.shape[-1])]
    results = (
        Result(plane_of(places[name][0], first, size), places[name][1])
        for name, first, _, size in columns
    )
    return tuple(results), launches


def _query_arguments(
    x: FlashAttention, grads: FlashAttentionBackward
) -> tuple[Saved, tuple[Result, ...]]:
    outputs, view = outputs_of(x), _view(x, grads, "q")
    grad_lse = None if grads.grad_lse is None else by_request(x, strided(grads.grad_lse))
    saved = Saved(plane_of(outputs.out, 0, x.v.shape[-1]), outputs.lse, grad_lse)
    planes = (plane_of(view, first, size) for _, _, first, size in key_columns(x))
    return saved, tuple(Result(plane, tl.constexpr(0)) for plane in planes)


def _written(results: tuple[Result, ...], heads: int) -> tuple[Written, ...]:
    return tuple(
        Written(plane.view, heads, plane.size.value, Int64(offset.value + plane.first.value))
        for plane, offset in results
    )


def flash_attention_backward(grads: FlashAttentionBackward, target: Target) -> Program:
    x = grads.forward
    configs = choose(x, target)
    key_ctas = x.k.shape[-2] * cdiv(x.k.shape[:-2].numel(), configs.keys.rows)
    shares = _head_splits(key_ctas, x.group, 2 * target.num_sms)
    factors = Factors(*planes_of(x), plane_of(_view(x, grads, "out"), 0, x.v.shape[-1]))
    inputs = _inputs(x, configs.queries.rows)
    by_tokens = schedule_of(x, configs.queries.rows, 2 * target.num_sms)
    turned, by_keys = _turned(x, configs.keys.rows, shares, target)
    scratch = _Scratch(by_tokens, by_keys)
    notes = _notes(x, configs.keys.tile, scratch)
    sink_terms, sink_sums = _sink_terms(x, grads, scratch)
    results, sums = _key_results(x, grads, shares, scratch)

    tile = tl.constexpr(configs.queries.tile)
    saved, query_results = _query_arguments(x, grads)
    arguments = inputs, by_tokens, factors, saved, notes, query_results, sink_terms, tile
    written = _written(query_results, by_tokens.heads)
    if sink_terms is not None:
        written += (Written(sink_terms.view, by_tokens.heads, 1, sink_terms.offset),)
    launches = [
        *order_launches(by_tokens, {}, written, is_backward=True),
        Launch(query_gradients_kernel, by_tokens.most_items, arguments, configs.queries.options),
        *order_launches(by_keys, {}, _written(results, by_keys.heads), is_backward=True),
    ]
    keys, values = results[:-1], results[-1:]
    for some in ((keys, ()), ((), values)) if configs.apart else ((keys, values),):
        given = turned, by_keys, factors, notes, *some, tl.constexpr(configs.keys.tile)
        launches.append(
            Launch(key_gradients_kernel, by_keys.most_items, given, configs.keys.options)
        )
    padded = tuple(
        launch._replace(arguments=_padded(launch.arguments, configs.least_width))
        for launch in (*launches, *sums, *sink_sums)
        if launch.ctas
    )
    return Program(padded, scratch.bytes, configs.__str__)


# The tiles of the backward kernels, as a function of the call and the device.


class TileConfigs(NamedTuple):
    queries: TileConfig
    keys: TileConfig  # its rows are keys, and its tiles tokens
    apart: bool = False  # keys and values get a launch each, as their sums would not fit together
    least_width: int = 0  # narrower planes are padded to it

    def __str__(self) -> str:
        keys = self.keys
        return (
            f"for q {self.queries}; for k and v{' apart' * self.apart} {keys.rows} keys x"
            f" {keys.tile} rows, {keys.warps} warps, {keys.stages} stages"
        )


def _on_wgmma(width: int, is_busy: bool) -> TileConfigs:
    """Four warps take 64 rows, so a thread's sums have half a register for each column."""
    if width <= 256:
        config = TileConfig(128, 32 if is_busy else 64, 8, 3)
        return TileConfigs(config, config)
    tiles = (32, 16) if is_busy else (64, 32)
    if width <= 320:
        return TileConfigs(TileConfig(128, tiles[0], 8, 3), TileConfig(128, tiles[1], 8, 3))
    return TileConfigs(TileConfig(128, 32, 8, 2), TileConfig(128, tiles[1], 8, 2), apart=True)


def choose(x: FlashAttention, target: Target) -> TileConfigs:
    """Tiles of tokens must divide the blocks of tokens, which write the notes for them."""
    _, k, v = planes_of(x)
    key = sum(plane.width.value for plane in k)
    width, is_amd = key + v.width.value, target.platform == "hip"
    # Philox, tanh and ALiBi take registers.
    is_busy = x.seed is not None or x.softcap is not None or x.alibi_slopes is not None
    if target.platform == "interpreter":
        return TileConfigs(
            TileConfig(64, 32, 4, 1), TileConfig(64, 32, 4, 1), apart=width > 320, least_width=32
        )
    if x.q.dtype == torch.float32:  # on the vector units
        config = TileConfig(16, 16, 4, 1, 1) if is_amd else TileConfig(16, 16, 8, 1)
        return TileConfigs(config, config)
    if target.capability == 90 and key <= 256:
        return _on_wgmma(width, is_busy)
    if is_amd and width <= 256 and not is_busy:
        return TileConfigs(TileConfig(128, 32, 4, 2, 1), TileConfig(128, 32, 4, 1, 1))
    if is_amd:
        return TileConfigs(TileConfig(64, 32, 4, 1, 1), TileConfig(64, 16, 4, 1, 1))
    if width <= 256 and key <= 128 and not is_busy:
        return TileConfigs(TileConfig(128, 32, 8, 2), TileConfig(64, 32, 4, 2))
    # Warps divide the columns only if every plane has more of them than there are rows. Otherwise
    # each warp holds all the sums, and spills kilobytes.
    return TileConfigs(TileConfig(32, 32, 8, 2), TileConfig(32, 32, 8, 2), least_width=64)


@untraced
def _head_splits(ctas: int, group: int, wanted: int) -> int:
    """Among how many CTAs a KV tile divides its query heads, so that there are as many as `wanted`.

    More than one leaves partial sums in scratch, so it is the fewest that will do.
    """
    return next((n for n in range(1, group) if group % n == 0 and n * ctas >= wanted), group)
