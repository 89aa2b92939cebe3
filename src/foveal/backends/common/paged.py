"""What a paged kernel reads, and the jit functions that Triton and Gluon kernels read it with."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.codec import widen_query
from foveal.backends.common.merge import Results
from foveal.backends.common.paged_kv import Requests, has_key, head_rows, head_scale
from foveal.backends.common.scheduler import MAX_CTAS, Partition, Segment
from foveal.backends.common.scores import (
    QTile,
    Queries,
    Rows,
    Scoring,
    Tree,
    kv_head_of,
    row_coords,
    scale_rows,
)
from foveal.backends.common.split_kv import Extent, Schedule, Workload, requests_of, split_program
from foveal.formats.fp8 import fp8_flavour
from foveal.ops.paged import PagedAttention
from foveal.runtime.arguments import Pointer, View, broadcast, pointer, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import maximum, minimum, next_power_of_2, specialized, where
from foveal.runtime.target import Target


class Inputs(NamedTuple):
    q: Any  # View [tokens, heads, size]
    q_scale: Any  # View, as `head_scale` takes it, or None
    q_fp8: Any  # constexpr: the flavour of an FP8 query, else None
    k: Any  # View [pages, page size, KV heads, size], of 16-bit values or else of bytes
    v: Any
    k_scale: Any  # like q_scale
    kv_fp8: Any  # constexpr: the flavour of an FP8 cache, else None
    scoring: Any
    width: Any  # constexpr: the head size, padded to a power of two
    size: Any  # constexpr


@triton.constexpr_function
def value_type(pointer: tl.dtype) -> tl.dtype:
    """The type in which a cache's values, and so the query and the weights, are multiplied."""
    return tl.float16 if pointer.element_ty == tl.uint8 else pointer.element_ty


@triton.jit
def within(inputs: Inputs, live: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`live`, but for the columns that pad a head."""
    if inputs.size < inputs.width:
        live &= column < inputs.size
    return live


@triton.jit
def load_query(
    inputs: Inputs, queries: Queries, q_tile: QTile, row: tl.tensor, column: tl.tensor
) -> tuple:
    """Return a block's [row, column] query as `value_type`, and its rows' units."""
    TYPE: tl.constexpr = value_type(inputs.k.ptr.dtype)
    token, head, live = row_coords(queries, q_tile, row)
    pointers = head_rows(inputs.q, q_tile.token + token, head) + column
    q = tl.load(pointers, within(inputs, live, column), 0)
    parts, unit = widen_query((q,), inputs.q_fp8, TYPE)
    return parts[0].to(TYPE), unit


@triton.jit
def describe_rows(
    inputs: Inputs, queries: Queries, segment: Segment, row: tl.tensor, unit: tl.tensor
) -> Rows:
    """`unit` is that of `load_query`."""
    descale, kv_head = 1.0, kv_head_of(queries, segment.q_tile, row)
    if inputs.q_scale is not None:
        descale *= head_scale(inputs.q_scale, segment.q_tile.request, kv_head)
    if inputs.k_scale is not None:
        descale *= head_scale(inputs.k_scale, segment.q_tile.request, kv_head)
    return scale_rows(inputs.scoring, queries, segment, row, descale, unit)


@triton.jit
def is_read(
    requests: Requests, segment: Segment, page: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """Other keys are taken as zeros: they may be NaN, or in no page at all."""
    return (position >= segment.low) & has_key(requests, page, position, segment.keys)


TALL_ROWS = 128
_LEAST_WIDTH = 64
_TALL_GAP, _NARROW_GAP = 2, 1  # the tiles that a segment's query and result cost


class TileConfig(NamedTuple):
    rows: int
    keys: int
    stages: int
    ctas_per_sm: int = 1  # programs
    warps: int = 4
    max_ctas_per_group: int = 4
    packed_heads: int = 1  # KV heads of a tile, each with so many rows and keys
    costs: tuple[int, int] | None = None  # as in Partition, if decodes have a way of their own


def padded_head_dim(x: PagedAttention) -> int:
    return specialized(maximum(next_power_of_2(x.q.shape[2]), _LEAST_WIDTH))


def demand_of(x: PagedAttention) -> Workload:
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, x.k.shape
    requests, is_ragged = x.batch.size, x.batch.q_indptr is not None
    most = tokens // maximum(requests, 1)
    if is_ragged:  # without a max_q_len, all requests but one may be decodes
        most = minimum(where(x.max_q_len, x.max_q_len, maximum(tokens - requests + 1, 1)), tokens)
    return Workload(
        requests, tokens, is_ragged, heads // kv_heads, kv_heads,
        x.batch.most_keys(pages, page_size), x.batch_invariant, *x.window, most,
    )  # fmt: skip


def choose_block_m(x: PagedAttention) -> int:
    """The least Q tile that holds the largest request, unless decodes far outweigh that request.

    No batch may have a say in a batch-invariant choice, so that mode takes the tile that suits all.
    """
    workload = demand_of(x)
    if workload.invariant:
        return TALL_ROWS
    largest = workload.group * maximum(workload.most_tokens, workload.mean_tokens)
    # A few short drafts among many decodes read their keys once for each 16 rows.
    spare = workload.group * (workload.tokens - workload.requests)
    is_rare = (
        (workload.group <= 16) & (largest <= 64) & (spare > 0) & (spare <= 2 * workload.requests)
    )
    if (largest <= 16) | is_rare:
        return 16
    return 32 if padded_head_dim(x) <= 128 and largest <= 32 else TALL_ROWS


def schedule_of(x: PagedAttention, config: TileConfig, target: Target) -> Schedule:
    costs = None if x.batch_invariant else config.costs
    request_overhead = _TALL_GAP if config.rows == TALL_ROWS else _NARROW_GAP
    return Schedule(
        demand_of(x).with_packed_heads(config.packed_heads),
        config.rows * config.packed_heads,
        config.keys,
        min(target.num_sms * config.ctas_per_sm, MAX_CTAS.value),
        config.max_ctas_per_group,
        costs,
        specialized=False,
        request_overhead=request_overhead * (costs[0] if costs else 1),
    )


def _descale(scale: torch.Tensor | None, least_axes: int) -> View | None:
    """A View with as few axes as the scale varies along, or as callers commonly use."""
    if scale is None:
        return None
    axes = max(0 if scale.numel() == 1 else scale.ndim, least_axes)
    return broadcast(scale, axes) if axes else View(pointer(scale), ())


def _flavour(x: torch.Tensor) -> Any:
    return tl.constexpr(fp8_flavour(x.dtype)) if x.itemsize == 1 else None


def kernel_arguments(x: PagedAttention, schedule: Schedule) -> tuple[Inputs, Partition, Results]:
    """The arguments that all the family's kernels share."""
    (tokens, heads, head_dim), width = x.q.shape, tl.constexpr(padded_head_dim(x))
    is_plain = x.softcap is None and x.alibi_slopes is None and x.bias is None
    has_head_scales = x.k_scale is not None or (x.q_scale is not None and x.q_scale.numel() > 1)
    is_plain = is_plain and (not has_head_scales or schedule.workload.packed_heads == 1)
    scoring = Scoring(
        x.softmax_scale, x.softcap, broadcast(x.alibi_slopes, 2), tl.constexpr(is_plain)
    )
    inputs = Inputs(
        rows(x.q), _descale(x.q_scale, 0), _flavour(x.q), rows(x.k), rows(x.v),
        _descale(x.k_scale, 1), _flavour(x.k), scoring, width, tl.constexpr(head_dim),
    )  # fmt: skip
    results = Results(
        rows(x.out), strided(x.lse), _descale(x.v_scale, 1), tl.constexpr(x.v.itemsize == 1),
        Pointer(SCRATCH, torch.float16, aligned=True), tokens, heads, schedule.slots,
        tl.constexpr(schedule.block_m), width, tl.constexpr(head_dim),
        tl.constexpr(float(x.empty_lse)), strided(x.sinks), pointer(x.out_scale), _flavour(x.out),
    )  # fmt: skip
    tree = None
    if x.tree_mask is not None:
        tree = Tree(strided(x.tree_mask), x.tree_mask.shape[2])
    elif x.bias is not None:
        tree = Tree(broadcast(x.bias, 3), x.bias.shape[0])
    requests = requests_of(x.batch, x.k, tokens, x.added)
    return inputs, schedule.for_kernel(requests, tree, strided(x.first_keys)), results


def _extents(call: PagedAttention) -> list[Extent]:
    x = call.as_pages()
    requests = x.batch.on_host(x.added).requests(len(x.q), x.k.shape[1])
    firsts = [0] * x.batch.size if x.first_keys is None else x.first_keys.tolist()
    return [
        Extent(tokens.stop - tokens.start, keys, first)
        for (tokens, _, keys), first in zip(requests, firsts, strict=True)
    ]


def program_of(
    schedule: Schedule, attend: Launch, merge: Launch, more: str, acc_scratch: int = 0
) -> Program:
    return split_program(schedule, (attend, merge), more, _extents, acc_scratch)
