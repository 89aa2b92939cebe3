"""What a flash kernel reads and writes, and the jit functions for that which all kernels share.

Blocks of rows and tiles of keys are counted from a request's end, where its causal mask is aligned.
So whatever the lengths, that mask crosses as few tiles as it can. The first block and the first
tile may start at negative positions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.faults import Written
from foveal.backends.common.flash_scheduler import WORDS, Item, Schedule
from foveal.backends.common.paged_kv import entry, head_rows
from foveal.backends.common.scores import (
    QTile,
    Queries,
    Rows,
    Scoring,
    scale_rows,
    visible_start,
    visible_stop,
)
from foveal.backends.common.softmax import LOG2_E, merge_two, natural_lse, reciprocal
from foveal.ops.flash import FlashAttention
from foveal.runtime.arguments import Divisor, View, broadcast, pointer, rows, strided
from foveal.runtime.sizes import next_power_of_2


class Dropout(NamedTuple):
    seed: Any  # pointer to an int64
    rate: Any


class Inputs(NamedTuple):
    """All but the tensors that are multiplied."""

    queries: Any  # each head counts as a KV head of its own
    group: Any  # of the heads that really share one
    scoring: Any
    q_scale: Any  # View [request, KV head], or None
    k_scale: Any
    v_scale: Any
    sinks: Any  # View [head], or None
    dropout: Any  # or None


class Outputs(NamedTuple):
    out: Any  # View [start, token, head], as for `request_rows`
    lse: Any  # likewise, or None
    size: Any  # constexpr: the columns of `out`
    empty_lse: Any  # constexpr


class Work(NamedTuple):
    """A block of rows, and the tiles `range(first, stop)` that it sees. Tile 0 ends the keys."""

    q_tile: QTile  # `token` is an Item's `row_start`, and `kv_head` the query head
    keys: tl.tensor
    low: tl.tensor  # 0
    is_request: tl.tensor  # else `block.request` is 0, and there are no keys
    key_start: tl.tensor
    kv_head: tl.tensor
    first: tl.tensor
    stop: tl.tensor


@triton.jit
def work_of(inputs: Inputs, item: Item, TILE: tl.constexpr) -> Work:
    queries, keys, tokens = inputs.queries, item.keys, item.rows
    end = tokens - item.nth * queries.block_m
    row, low = end - queries.block_m, keys * 0
    start = visible_start(queries, keys, tokens, tl.maximum(row, 0), low)
    stop = visible_stop(queries, keys, tokens, end - 1)
    first = (keys - stop) // TILE
    last = tl.where(stop > start, tl.cdiv(keys - start, TILE), first)
    q_tile = QTile(tl.maximum(item.request, 0), item.row_start, tokens, item.head, row)
    kv_head = item.head // inputs.group
    return Work(q_tile, keys, low, item.request >= 0, item.key_start, kv_head, first, last)


@triton.jit
def tile_start(work: Work, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The position of a tile's first key."""
    return work.keys - (tl.cast(tile, tl.int32) + 1) * TILE


@triton.jit
def request_rows(x: View, start: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to a request's rows. For a ragged batch the first two strides are the same."""
    at = start.to(tl.int64) * x.stride[0] + head.to(tl.int64) * x.stride[2]
    return x.ptr + at + token.to(tl.int64) * x.stride[1]


@triton.jit
def _descale(scale: View, work: Work) -> tl.tensor:
    return tl.load(head_rows(scale, work.q_tile.request, work.kv_head), work.is_request, 1.0)


@triton.jit
def product_unit(inputs: Inputs, work: Work) -> tl.tensor:
    unit = 1.0
    if inputs.q_scale is not None:
        unit = _descale(inputs.q_scale, work) * _descale(inputs.k_scale, work)
    return unit


@triton.jit
def describe_rows(inputs: Inputs, work: Work, row: tl.tensor) -> Rows:
    return scale_rows(inputs.scoring, inputs.queries, work, row, product_unit(inputs, work), 1.0)


@triton.jit
def finish_rows(
    inputs: Inputs,
    outputs: Outputs,
    work: Work,
    token: tl.tensor,
    norm: tl.tensor,
    log2_sum: tl.tensor,
) -> tl.tensor:
    """Store the LSE, and return the factor that turns a sum of stored values into the output."""
    q_tile = work.q_tile
    if inputs.v_scale is not None:
        norm *= _descale(inputs.v_scale, work)
    if inputs.dropout is not None:
        norm /= 1.0 - inputs.dropout.rate
    if inputs.sinks is not None:
        sink = entry(inputs.sinks, q_tile.kv_head, True).to(tl.float32) * LOG2_E
        share, log2_sum = merge_two(log2_sum, tl.where(work.is_request, sink, -float("inf")))
        norm *= share
    if outputs.lse is not None:
        lse = natural_lse(log2_sum, outputs.empty_lse)
        tl.store(request_rows(outputs.lse, q_tile.token, token, q_tile.kv_head), lse, token >= 0)
    return norm


@triton.jit
def _out_at(outputs: Outputs, q_tile: QTile, token: tl.tensor, column: tl.tensor) -> tuple:
    """Pointers to [token, column], and which of them are live."""
    live = token[:, None] >= 0
    if outputs.size < column.numel:
        live &= column[None, :] < outputs.size
    rows = request_rows(outputs.out, q_tile.token, token[:, None], q_tile.kv_head)
    return rows + column[None, :], live


@triton.jit
def store_out(
    outputs: Outputs, q_tile: QTile, token: tl.tensor, column: tl.tensor, values: tl.tensor
) -> None:
    pointers, live = _out_at(outputs, q_tile, token, column)
    tl.store(pointers, values.to(pointers.dtype.element_ty), live)


@triton.jit
def put_aside(
    outputs: Outputs, q_tile: QTile, at: tl.tuple, total: tl.tensor, norm: tl.tensor
) -> None:
    """Keep a sum in the output for a while. `at` is its tokens and its columns.

    A kernel goes on with what the output's type could not hold, `total - what_is_aside`. So a long
    tail of small weights is not added to a large sum, which would round it away.
    """
    store_out(outputs, q_tile, at[0], at[1], total * norm[:, None])


@triton.jit
def what_is_aside(
    outputs: Outputs, q_tile: QTile, at: tl.tuple, norm: tl.tensor, decay: tl.tensor
) -> tl.tensor:
    """Times each row's decay since. If other threads have put it there, a barrier lies between."""
    pointers, live = _out_at(outputs, q_tile, at[0], at[1])
    return tl.load(pointers, live, 0.0).to(tl.float32) * (reciprocal(norm) * decay)[:, None]


# The operands of flash attention in their form for kernels.


def by_request(x: FlashAttention, view: Any) -> View:
    """A View of a tensor with q's or k's leading axes, for `request_rows`."""
    return View(view.ptr, (view.stride[0],) * x.is_ragged + view.stride)


def heads_view(x: FlashAttention, name: str) -> View:
    """Of q, k, v or out. That of k_rope is the same for every head."""
    tensor = getattr(x, name)
    return by_request(x, rows(tensor.unsqueeze(-2) if name == "k_rope" else tensor))


def _of_requests(x: FlashAttention, name: str) -> View | None:
    """Without requests it has no element, and no row has a key."""
    tensor = getattr(x, name)
    return broadcast(tensor, 2) if tensor is not None and x.requests else None


def inputs_of(x: FlashAttention, block: int) -> Inputs:
    slopes, one = _of_requests(x, "alibi_slopes"), tl.constexpr(1)
    is_plain = tl.constexpr(slopes is None and x.softcap is None)
    queries = Queries(
        tl.constexpr(block), tl.constexpr(False), None, Divisor(one), None, one, None, *x.window,
        None, None,
    )  # fmt: skip
    return Inputs(
        queries,
        x.group,
        Scoring(x.softmax_scale, x.softcap, slopes, is_plain),
        _of_requests(x, "q_scale"),
        _of_requests(x, "k_scale"),
        _of_requests(x, "v_scale"),
        strided(x.sinks),
        None if x.seed is None else Dropout(pointer(x.seed), x.dropout),
    )


def outputs_of(x: FlashAttention) -> Outputs:
    lse = None if x.lse is None else by_request(x, strided(x.lse))
    constants = x.out.shape[-1], float(x.empty_lse)
    return Outputs(heads_view(x, "out"), lse, *map(tl.constexpr, constants))


def written_of(x: FlashAttention) -> tuple[Written, ...]:
    outputs, (heads, size) = outputs_of(x), x.out.shape[-2:]
    parts = (outputs.out, size), (outputs.lse, 1)
    return tuple(Written(view, heads, columns) for view, columns in parts if view is not None)


def schedule_of(x: FlashAttention, block: int, ctas: int, counts: bool = False) -> Schedule:
    """For so many programs at a time. If it `counts`, they take items as they become free."""
    return Schedule(
        tl.constexpr(block), 2 * ctas, x.requests, x.q.shape[-2], x.group,
        x.q.shape[-3], x.k.shape[-3],
        strided(x.q_indptr), strided(x.kv_indptr),
        WORDS if counts or x.is_ragged else None, tl.constexpr(x.is_ragged and not counts),
    )  # fmt: skip


def key_columns(x: FlashAttention) -> list[tuple[str, int, int, int]]:
    """The planes of a key: the tensor of each, its first column there and in q, and its size."""
    size = x.k.shape[-1]
    if x.k_rope is not None:
        return [("k", 0, 0, size), ("k_rope", 0, size, x.k_rope.shape[-1])]
    half = next_power_of_2(size) // 2
    if half >= 64 and size <= half * 3 // 2:  # two planes save a quarter of the products or more
        return [("k", 0, 0, half), ("k", half, half, size - half)]
    return [("k", 0, 0, size)]
