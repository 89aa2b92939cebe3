"""The operands of flash attention in their form for kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from foveal.backends.common.faults import Written
from foveal.backends.common.scores import Queries, Scoring
from foveal.prefill.dropout import Dropout
from foveal.prefill.inputs import Inputs, Outputs
from foveal.prefill.operands import SCALARS, TENSORS, Operands
from foveal.prefill.schedule import WORDS, Schedule
from foveal.runtime.arguments import Divisor, Float, Pointer, View, broadcast, rows, strided

slot = TENSORS.index


def by_request(x: Operands, view: Any) -> View:
    """A View of a tensor with q's or k's leading axes, for `request_rows`."""
    return View(view.ptr, (view.stride[0],) * x.is_ragged + view.stride)


def heads_view(x: Operands, name: str) -> View:
    """Of q, k, v or out. That of k_rope is the same for every head."""
    tensor = getattr(x, name)
    return by_request(x, rows(slot(name), tensor.unsqueeze(-2) if name == "k_rope" else tensor))


def _of_requests(x: Operands, name: str) -> View | None:
    """Without requests it has no element, and no row has a key."""
    return broadcast(slot(name), getattr(x, name), 2) if x.requests else None


def inputs_of(x: Operands, block: int, tensors: Sequence[str] = TENSORS) -> Inputs:
    """The op's scalars follow its `tensors`, which start as those of the forward op do."""
    softmax_scale, softcap, rate = (Float(len(tensors) + nth) for nth in range(len(SCALARS)))
    slopes, one = _of_requests(x, "alibi_slopes"), tl.constexpr(1)
    is_plain = tl.constexpr(slopes is None and not x.options.has_softcap)
    queries = Queries(
        tl.constexpr(block), tl.constexpr(False), None, Divisor(one), None, one, None, *x.window,
        None, None,
    )  # fmt: skip
    return Inputs(
        queries,
        x.group,
        Scoring(softmax_scale, softcap if x.options.has_softcap else None, slopes, is_plain),
        _of_requests(x, "q_scale"),
        _of_requests(x, "k_scale"),
        _of_requests(x, "v_scale"),
        strided(slot("sinks"), x.sinks),
        None if x.seed is None else Dropout(Pointer(slot("seed"), torch.int64), rate),
    )


def outputs_of(x: Operands) -> Outputs:
    lse = None if x.lse is None else by_request(x, strided(slot("lse"), x.lse))
    constants = x.out.shape[-1], float(x.options.empty_lse)
    return Outputs(heads_view(x, "out"), lse, *map(tl.constexpr, constants))


def written_of(x: Operands) -> tuple[Written, ...]:
    outputs, (heads, size) = outputs_of(x), x.out.shape[-2:]
    parts = (outputs.out, size), (outputs.lse, 1)
    return tuple(Written(view, heads, columns) for view, columns in parts if view is not None)


def schedule_of(x: Operands, block: int, programs: int, counts: bool = False) -> Schedule:
    """For so many programs at a time. If it `counts`, they take items as they become free."""
    return Schedule(
        tl.constexpr(block), 2 * programs, x.requests, x.q.shape[-2], x.group,
        x.q.shape[-3], x.k.shape[-3],
        strided(slot("q_indptr"), x.q_indptr), strided(slot("kv_indptr"), x.kv_indptr),
        WORDS if counts or x.is_ragged else None, tl.constexpr(x.is_ragged and not counts),
    )  # fmt: skip
