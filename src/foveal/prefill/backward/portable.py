"""The portable backward pass: its launches, and the layout of its scratch.

One kernel sums over keys for the queries, and another over tokens for the keys and values. Both
compute the weights, which takes seven products where atomics would need five, but every element has
one writer and the result is the same in every run.
"""

from typing import Any

import torch
import triton.language as tl
from triton import cdiv

from foveal.backends.common.faults import Written
from foveal.prefill.arguments import by_request, inputs_of, outputs_of, schedule_of
from foveal.prefill.backward import ladder
from foveal.prefill.backward.keys import key_gradients_kernel
from foveal.prefill.backward.operands import TENSORS, Gradients
from foveal.prefill.backward.queries import Saved, SinkTerms, query_gradients_kernel
from foveal.prefill.backward.sums import (
    ELEMENTS,
    Partials,
    add_partials_kernel,
    add_sink_terms_kernel,
)
from foveal.prefill.backward.tiles import Factors, Notes, Result
from foveal.prefill.inputs import Inputs
from foveal.prefill.operands import Operands
from foveal.prefill.planes import Plane, key_columns, plane_of, planes_of
from foveal.prefill.schedule import Schedule, order_launches
from foveal.runtime.arguments import SCRATCH, Int64, Pointer, View, is_vectorizable, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.target import Target

_FLOATS = Pointer(SCRATCH, torch.float32, aligned=True)
_LINE = 32  # floats
_SMALL: dict[str, Any] = {"num_warps": 4}


def _slot(name: str) -> int:
    return TENSORS.index(f"grad_{name}")


def _pointer(grads: Gradients, name: str) -> Pointer:
    grad = getattr(grads, name)
    return Pointer(_slot(name), grad.dtype, is_vectorizable(grad))


def _view(x: Operands, grads: Gradients, name: str) -> View:
    return by_request(x, rows(_slot(name), getattr(grads, name)))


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
        self.bytes = max(schedule.scratch_bytes for schedule in schedules)

    def take(self, floats: int) -> Int64:
        """The offset of so many."""
        offset = self.bytes // 4
        self.bytes += 4 * _LINE * cdiv(floats, _LINE)
        return Int64(offset, _LINE)


def _notes(x: Operands, tile: int, scratch: _Scratch) -> Notes:
    each = (x.q.shape[:-2].numel() // tile + x.requests) * tile
    shift, delta = (scratch.take(x.q.shape[-2] * each) for _ in range(2))
    start_stride = 1 if x.is_ragged else x.q.shape[1]
    return Notes(_FLOATS, shift, delta, Int64(each, tile), start_stride, tl.constexpr(tile))


def _sink_terms(
    x: Operands, grads: Gradients, scratch: _Scratch
) -> tuple[SinkTerms | None, list[Launch]]:
    """Their place, and the launch that adds them."""
    if x.sinks is None:
        return None, []
    tokens = x.q.shape[:-2].numel()
    strides = Int64(1 if x.is_ragged else x.q.shape[1]), tl.constexpr(1), Int64(tokens)
    terms = SinkTerms(View(_FLOATS, strides), scratch.take(x.lse.numel()))
    arguments = terms, tokens, _pointer(grads, "sinks")
    return terms, [Launch(add_sink_terms_kernel, len(x.sinks), arguments, _SMALL)]


def _inputs(x: Operands, block: int) -> Inputs:
    """No maximum is taken, so the whole scale comes early, whatever its sign."""
    inputs = inputs_of(x, block, TENSORS)
    return inputs._replace(scoring=inputs.scoring._replace(is_plain=tl.constexpr(False)))


def _turned(x: Operands, block: int, shares: int, target: Target) -> tuple[Inputs, Schedule]:
    """With keys for rows."""
    inputs, (left, right) = _inputs(x, block), x.window
    queries = inputs.queries._replace(left=right, right=min(left, x.k.shape[-3]))
    schedule = schedule_of(x, block, 2 * target.processors)
    return inputs._replace(queries=queries), schedule._replace(
        heads=x.k.shape[-2] * shares, group=shares, rows=schedule.keys, keys=schedule.rows,
        row_indptr=schedule.key_indptr, key_indptr=schedule.row_indptr,
        is_turned=tl.constexpr(True),
    )  # fmt: skip


def _key_results(
    x: Operands, grads: Gradients, shares: int, scratch: _Scratch
) -> tuple[tuple[Result, ...], list[Launch]]:
    """Those of the keys' planes and last that of v, and the launches that add partial sums."""
    places: dict[str, tuple[View, Any]] = {}
    launches = []
    for name in ("k", "v") if x.k_rope is None else ("k", "k_rope", "v"):
        grad, parts = getattr(grads, name), shares * (x.k.shape[-2] if name == "k_rope" else 1)
        if shares == 1 and name != "k_rope":
            places[name] = _view(x, grads, name), tl.constexpr(0)
            continue
        size, offset = grad.shape[-1], scratch.take(parts * grad.numel())
        floats = torch.empty(*x.k.shape[:-2], x.k.shape[-2] * shares, size, device="meta")
        strides = tuple(Int64(stride, 8) for stride in floats.stride()[:-1])
        places[name] = by_request(x, View(_FLOATS, strides)), offset
        partials = Partials(_FLOATS, offset, Int64(grad.numel() // size), parts, tl.constexpr(size))
        programs, arguments = cdiv(grad.numel(), ELEMENTS.value), (partials, _pointer(grads, name))
        launches.append(Launch(add_partials_kernel, programs, arguments, _SMALL))
    columns = [*key_columns(x), ("v", 0, 0, x.v.shape[-1])]
    results = (
        Result(plane_of(places[name][0], first, size), places[name][1])
        for name, first, _, size in columns
    )
    return tuple(results), launches


def _query_arguments(x: Operands, grads: Gradients) -> tuple[Saved, tuple[Result, ...]]:
    outputs, view = outputs_of(x), _view(x, grads, "q")
    grad_lse = None if grads.lse is None else by_request(x, strided(_slot("lse"), grads.lse))
    saved = Saved(plane_of(outputs.out, 0, x.v.shape[-1]), outputs.lse, grad_lse)
    planes = (plane_of(view, first, size) for _, _, first, size in key_columns(x))
    return saved, tuple(Result(plane, tl.constexpr(0)) for plane in planes)


def _written(results: tuple[Result, ...], heads: int) -> tuple[Written, ...]:
    return tuple(
        Written(plane.view, heads, plane.size.value, Int64(offset.value + plane.first.value))
        for plane, offset in results
    )


def program(x: Operands, grads: Gradients, target: Target) -> Program:
    rungs = ladder.choose(x, target)
    shares = ladder.shares(x, target, rungs.keys.rows)
    factors = Factors(*planes_of(x), plane_of(_view(x, grads, "out"), 0, x.v.shape[-1]))
    inputs = _inputs(x, rungs.queries.rows)
    by_tokens = schedule_of(x, rungs.queries.rows, 2 * target.processors)
    turned, by_keys = _turned(x, rungs.keys.rows, shares, target)
    scratch = _Scratch(by_tokens, by_keys)
    notes = _notes(x, rungs.keys.tile, scratch)
    sink_terms, sink_sums = _sink_terms(x, grads, scratch)
    results, sums = _key_results(x, grads, shares, scratch)

    tile = tl.constexpr(rungs.queries.tile)
    saved, query_results = _query_arguments(x, grads)
    arguments = inputs, by_tokens, factors, saved, notes, query_results, sink_terms, tile
    written = _written(query_results, by_tokens.heads)
    if sink_terms is not None:
        written += (Written(sink_terms.view, by_tokens.heads, 1, sink_terms.offset),)
    launches = [
        *order_launches(by_tokens, {}, written, is_backward=True),
        Launch(query_gradients_kernel, by_tokens.most_items, arguments, rungs.queries.options),
        *order_launches(by_keys, {}, _written(results, by_keys.heads), is_backward=True),
    ]
    keys, values = results[:-1], results[-1:]
    for some in ((keys, ()), ((), values)) if rungs.apart else ((keys, values),):
        given = turned, by_keys, factors, notes, *some, tl.constexpr(rungs.keys.tile)
        launches.append(Launch(key_gradients_kernel, by_keys.most_items, given, rungs.keys.options))
    padded = tuple(
        launch._replace(arguments=_padded(launch.arguments, rungs.least_width))
        for launch in (*launches, *sums, *sink_sums)
        if launch.programs
    )
    return Program(padded, scratch.bytes, str(rungs))
