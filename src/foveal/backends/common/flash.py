"""The arguments, the prologue and the epilogue that all flash attention kernels share.

Q tiles and KV tiles are counted from a request's end, where the causal mask is aligned. So that
mask crosses as few KV tiles as it can, whatever the lengths. KV tile 0 holds the last keys, and the
tiles at a request's front may start at negative positions, which are padding.

Tensors are addressed as [start, token, head, column], where `token` counts from the request's
first. `start` is the request's index in a dense batch, and its offset in a ragged one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.faults import Written
from foveal.backends.common.flash_scheduler import SCHEDULE_SCRATCH, FlashSchedule, WorkTileInfo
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
from foveal.ops.attention import is_by_query_head
from foveal.ops.flash import FlashAttention
from foveal.runtime.arguments import Divisor, View, broadcast, pointer, rows, strided
from foveal.runtime.sizes import next_power_of_2


class Dropout(NamedTuple):
    seed: Any  # pointer to an int64
    rate: Any


class FlashInputs(NamedTuple):
    """A kernel's inputs other than Q, K and V."""

    queries: Any  # heads are not packed into a Q tile, so each counts as a KV head of its own here
    group: Any  # the number of query heads that really share a KV head
    scoring: Any
    q_scale: Any  # View [request, KV head], or None
    k_scale: Any
    v_scale: Any
    sinks: Any  # View [head], or None
    dropout: Any  # Dropout, or None
    q_head_scales: Any = None  # View [head], in place of a `q_scale` that differs within a group


class FlashOutputs(NamedTuple):
    out: Any  # View [start, token, head], for `request_rows`
    lse: Any  # View [start, token, head], or None
    head_dim: Any  # constexpr: the columns of `out`
    empty_lse: Any  # constexpr: the LSE of a row that sees no key


class FlashWork(NamedTuple):
    """A Q tile, and the KV tiles `range(first, stop)` that it sees. It also serves as a Span.

    `first` and `stop` are tile numbers, counted from the request's end, and not positions.
    """

    q_tile: QTile  # its `token` is the WorkTileInfo's `row_start`, and its `kv_head` the query head
    keys: tl.tensor
    low: tl.tensor  # always 0: the lowest key position that a Span may see
    is_request: tl.tensor  # false for rows of no request, which have request 0 and no keys
    key_start: tl.tensor
    kv_head: tl.tensor
    first: tl.tensor
    stop: tl.tensor


@triton.jit
def work_of(inputs: FlashInputs, info: WorkTileInfo, BLOCK_N: tl.constexpr) -> FlashWork:
    """Find a work tile's rows, and the KV tiles that the causal mask and the window leave it."""
    queries, keys, tokens = inputs.queries, info.keys, info.rows
    end = tokens - info.nth * queries.block_m
    row, low = end - queries.block_m, keys * 0
    start = visible_start(queries, keys, tokens, tl.maximum(row, 0), low)
    stop = visible_stop(queries, keys, tokens, end - 1)
    first = (keys - stop) // BLOCK_N
    last = tl.where(stop > start, tl.cdiv(keys - start, BLOCK_N), first)
    q_tile = QTile(tl.maximum(info.request, 0), info.row_start, tokens, info.head, row)
    kv_head = info.head // inputs.group
    return FlashWork(q_tile, keys, low, info.request >= 0, info.key_start, kv_head, first, last)


@triton.jit
def tile_start(work: FlashWork, tile: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return the position of a KV tile's first key."""
    return work.keys - (tl.cast(tile, tl.int32) + 1) * BLOCK_N


@triton.jit
def request_rows(x: View, start: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return pointers to a request's rows. In a ragged batch the first two strides are equal."""
    at = start.to(tl.int64) * x.stride[0] + head.to(tl.int64) * x.stride[2]
    return x.ptr + at + token.to(tl.int64) * x.stride[1]


@triton.jit
def _descale(scale: View, work: FlashWork) -> tl.tensor:
    return tl.load(head_rows(scale, work.q_tile.request, work.kv_head), work.is_request, 1.0)


@triton.jit
def qk_descale(inputs: FlashInputs, work: FlashWork) -> tl.tensor:
    """Return the descale of `Q K^T`, which is 1 unless Q and K are FP8."""
    descale = 1.0
    if inputs.q_scale is not None:
        descale = _descale(inputs.q_scale, work) * _descale(inputs.k_scale, work)
    elif inputs.q_head_scales is not None:
        descale = entry(inputs.q_head_scales, work.q_tile.kv_head, True)
        descale *= _descale(inputs.k_scale, work)
    return descale


@triton.jit
def describe_rows(inputs: FlashInputs, work: FlashWork, row: tl.tensor) -> Rows:
    """Return the positions, scales and unmasked range of these rows of the Q tile."""
    return scale_rows(inputs.scoring, inputs.queries, work, row, qk_descale(inputs, work), 1.0)


@triton.jit
def finish_rows(
    inputs: FlashInputs,
    outputs: FlashOutputs,
    work: FlashWork,
    token: tl.tensor,
    norm: tl.tensor,
    log2_sum: tl.tensor,
) -> tl.tensor:
    """Store the LSE, and return the factor that turns the accumulator into the output.

    That factor is the softmax's `norm`, with V's descale, dropout and the sink applied.
    """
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
def _out_at(outputs: FlashOutputs, q_tile: QTile, token: tl.tensor, column: tl.tensor) -> tuple:
    """Return pointers to out[token, column], and the mask that leaves out padding."""
    live = token[:, None] >= 0
    if outputs.head_dim < column.numel:
        live &= column[None, :] < outputs.head_dim
    rows = request_rows(outputs.out, q_tile.token, token[:, None], q_tile.kv_head)
    return rows + column[None, :], live


@triton.jit
def store_out(
    outputs: FlashOutputs, q_tile: QTile, token: tl.tensor, column: tl.tensor, values: tl.tensor
) -> None:
    pointers, live = _out_at(outputs, q_tile, token, column)
    tl.store(pointers, values.to(pointers.dtype.element_ty), live)


@triton.jit
def flush_acc(
    outputs: FlashOutputs, q_tile: QTile, at: tl.tuple, acc_o: tl.tensor, norm: tl.tensor
) -> None:
    """Round the normalised accumulator into `out`. `at` is its tokens and its columns.

    The caller then keeps in its accumulator only what that rounding has lost, and later adds
    `load_flushed`. So a long tail of small probabilities is not added to a large accumulator, which
    would round it away.
    """
    store_out(outputs, q_tile, at[0], at[1], acc_o * norm[:, None])


@triton.jit
def load_flushed(
    outputs: FlashOutputs, q_tile: QTile, at: tl.tuple, norm: tl.tensor, row_scale: tl.tensor
) -> tl.tensor:
    """Return what `flush_acc` stored, without its `norm` and times the rescaling since then.

    If other threads stored it, a barrier must lie between the two calls.
    """
    pointers, live = _out_at(outputs, q_tile, at[0], at[1])
    return tl.load(pointers, live, 0.0).to(tl.float32) * (reciprocal(norm) * row_scale)[:, None]


# Host code, which turns the op's record into kernel arguments.


def by_request(x: FlashAttention, view: Any) -> View:
    """Give a View with q's or k's leading axes the `start` axis that `request_rows` needs."""
    return View(view.ptr, (view.stride[0],) * x.is_ragged + view.stride)


def heads_view(x: FlashAttention, name: str) -> View:
    """Return the View of q, k, k_rope, v or out. That of k_rope is the same for every head."""
    tensor = getattr(x, name)
    return by_request(x, rows(tensor.unsqueeze(-2) if name == "k_rope" else tensor))


def _per_request(x: FlashAttention, name: str) -> View | None:
    """Return a View [request, head] of scales or slopes. An empty batch has none to read."""
    tensor = getattr(x, name)
    return broadcast(tensor, 2) if tensor is not None and x.requests else None


def inputs_of(x: FlashAttention, block_m: int) -> FlashInputs:
    slopes, one = _per_request(x, "alibi_slopes"), tl.constexpr(1)
    is_plain = tl.constexpr(slopes is None and x.softcap is None)
    queries = Queries(
        tl.constexpr(block_m), tl.constexpr(False), None, Divisor(one), None, one, None, *x.window,
        None, None,
    )  # fmt: skip
    is_by_head = x.requests > 0 and is_by_query_head(x.q_scale, x.k.shape[-2])
    return FlashInputs(
        queries,
        x.group,
        Scoring(x.softmax_scale, x.softcap, slopes, is_plain),
        None if is_by_head else _per_request(x, "q_scale"),
        _per_request(x, "k_scale"),
        _per_request(x, "v_scale"),
        strided(x.sinks),
        None if x.seed is None else Dropout(pointer(x.seed), x.dropout),
        strided(x.q_scale) if is_by_head else None,
    )


def outputs_of(x: FlashAttention) -> FlashOutputs:
    lse = None if x.lse is None else by_request(x, strided(x.lse))
    constants = x.out.shape[-1], float(x.empty_lse)
    return FlashOutputs(heads_view(x, "out"), lse, *map(tl.constexpr, constants))


def written_of(x: FlashAttention) -> tuple[Written, ...]:
    """Return the results that the prepare kernel fills with NaN where offsets are bad."""
    outputs, (heads, size) = outputs_of(x), x.out.shape[-2:]
    parts = (outputs.out, size), (outputs.lse, 1)
    return tuple(Written(view, heads, columns) for view, columns in parts if view is not None)


def schedule_of(
    x: FlashAttention, block_m: int, ctas: int, is_persistent: bool = False
) -> FlashSchedule:
    """Return the schedule for `ctas` resident CTAs. Persistent ones share a work counter."""
    return FlashSchedule(
        tl.constexpr(block_m), 2 * ctas, x.requests, x.q.shape[-2], x.group,
        x.q.shape[-3], x.k.shape[-3],
        strided(x.q_indptr), strided(x.kv_indptr),
        SCHEDULE_SCRATCH if is_persistent or x.is_ragged else None,
        tl.constexpr(x.is_ragged and not is_persistent),
    )  # fmt: skip


def key_slices(x: FlashAttention) -> list[tuple[str, int, int, int]]:
    """Return K's head-dim slices, each as (tensor, first column there, first in q, size)."""
    size = x.k.shape[-1]
    if x.k_rope is not None:
        return [("k", 0, 0, size), ("k_rope", 0, size, x.k_rope.shape[-1])]
    half = next_power_of_2(size) // 2
    if half >= 64 and size <= half * 3 // 2:  # two slices save at least a quarter of `Q K^T`
        return [("k", 0, 0, half), ("k", half, half, size - half)]
    return [("k", 0, 0, size)]
