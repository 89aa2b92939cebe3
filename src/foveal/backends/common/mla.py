"""What the MLA kernels of all back ends share: their arguments, and their split-KV schedule.

Sparse MLA runs dense MLA's kernels. Each query token is a request whose table has a slot of the
cache for each key, and a `pool` in `Requests` selects that code at compile time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.paged_kv import ExtraList, Requests, head_rows, key_rows, slot_place
from foveal.backends.common.results import Results
from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.common.scores import QTile, Queries, Tree, mask_scores, q_token, row_coords
from foveal.backends.common.softmax import LOG2_E
from foveal.backends.common.split_kv import (
    Extent,
    Schedule,
    SplitKernel,
    Workload,
    requests_of,
    split_program,
)
from foveal.backends.common.two_passes import Sharing, shared_program
from foveal.formats import ROPE, fp8_flavour
from foveal.ops.attention import is_by_query_head
from foveal.ops.mla import LatentCache, MlaDecode, SparseMla, cache_of
from foveal.runtime.arguments import View, divisor, pointer, rows, scratch_pointer, strided
from foveal.runtime.launch import Program
from foveal.runtime.sizes import cdiv, maximum
from foveal.runtime.target import Target

_ROPE = tl.constexpr(ROPE)
_LIST_STEP = 64  # keys: a multiple of every kernel's KV tile


class MlaCache(NamedTuple):
    """A cache's Views, `[pages, page_size, KV heads, width]`, of 16-bit values or of bytes."""

    data: Any
    rope: Any  # None if any RoPE part is in `data`
    scale: Any  # a pointer to a per-tensor scale, a View of scales that are kept apart, or None
    format: Any  # constexpr: the format's Traits
    rope_at: Any  # constexpr: where a joined RoPE part starts, in elements of `data`
    extra: Any = None  # the `data` of sparse MLA's second cache
    stored: Any = None  # constexpr: the Traits of `data`, if a producer widens it to `format`


class Gate(NamedTuple):
    """A kernel exits at once, unless an earlier one has stored `runs_on` in the int32 `word`."""

    word: Any
    runs_on: Any


class MlaInputs(NamedTuple):
    """The tensors and sizes that an MLA kernel reads."""

    q: Any  # View [tokens, heads, width]
    q_rope: Any  # View, or None if any RoPE part is in `q`
    q_scale: Any  # pointer, or None
    q_fp8: Any  # constexpr: the flavour of an FP8 query, else None
    cache: Any  # MlaCache
    softmax_scale: Any
    rank: Any  # constexpr: the width of the latent part, and so of the output
    rope_dim: Any  # constexpr: the width of the RoPE part, which may be 0
    q_head_scales: Any = None  # View [head], in place of a `q_scale` for each head
    gate: Any = None  # Gate


@triton.jit
def score_scale(inputs: MlaInputs) -> tl.tensor:
    """Return the factor that turns a product of stored values into a score in log2 units."""
    scale = 1.0
    if inputs.cache.format.scale_per_tensor:
        scale = tl.load(inputs.cache.scale)
    if inputs.q_scale is not None:
        scale *= tl.load(inputs.q_scale)
    return scale * (inputs.softmax_scale * LOG2_E)


@triton.jit
def query_rows(inputs: MlaInputs, queries: Queries, q_tile: QTile, row: tl.tensor) -> tuple:
    """Return pointers to the latent and the RoPE part of a Q tile's rows, and which are live."""
    token, head, live = row_coords(queries, q_tile, row)
    token = q_token(queries, q_tile, token)
    latent = head_rows(inputs.q, token, head)
    if inputs.q_rope is None:
        rope = latent + inputs.rank
    else:
        rope = head_rows(inputs.q_rope, token, head)
    return latent, rope, live


@triton.jit
def rope_rows(
    cache: MlaCache, requests: Requests, page: tl.tensor, position: tl.tensor, kv_head: tl.tensor
) -> tl.tensor:
    """Return pointers to the RoPE part of some keys, as `key_rows` does for the latent part."""
    if cache.rope is None:
        rows = key_rows(cache.data, requests, page, position, kv_head, cache.extra) + cache.rope_at
    else:
        rows = key_rows(cache.rope, requests, page, position, kv_head)
    return rows


@triton.jit
def page_scales_at(
    requests: Requests, slot: tl.tensor, position: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return the bytes from the `key_rows` of some paged records to their eight scale bytes."""
    _, offset, size = slot_place(requests, slot, position)
    offset = offset.to(tl.int32)
    return (size - offset) * (FORMAT.record_rope_at + 2 * _ROPE) + 8 * offset


@triton.jit
def may_hide_keys(partition: Partition, segment: Segment, first: tl.tensor) -> tl.tensor:
    """Return whether dense MLA's KV tile from position `first` on may need a mask."""
    found = first + partition.block_n > segment.keys - segment.q_tile.tokens
    if partition.queries.left is not None:
        found |= first < segment.keys - partition.queries.left
    return found


@triton.jit
def hide_keys(
    scores: tl.tensor,
    queries: Queries,
    segment: Segment,
    token: tl.tensor,
    first: tl.tensor,
    key: tl.tensor,
) -> tl.tensor:
    """Do `mask_scores` for dense MLA, which looks at a token's first key only under a window."""
    return mask_scores(
        scores, queries, segment.q_tile, segment.keys, token, first, key,
        None if queries.left is None else segment.low,
    )  # fmt: skip


def _extra_first(x: SparseMla) -> int:
    return cdiv(x.indices.shape[1], _LIST_STEP) * _LIST_STEP


def _workload_of(x: MlaDecode | SparseMla, cache: LatentCache) -> Workload:
    """Return what a call's shapes say about its work.

    Sparse MLA never asks for the scheduler's batch-invariant mode, since it gets the same effect by
    not splitting a token's keys.
    """
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, cache.data.shape
    if isinstance(x, SparseMla):
        keys = x.indices.shape[1]
        if x.extra_kv is not None:
            keys = _extra_first(x) + x.extra_indices.shape[1]
        return Workload(tokens, tokens, False, heads, 1, keys, False)
    return Workload(
        x.batch.size, tokens, x.batch.q_indptr is not None, heads // kv_heads, kv_heads,
        x.batch.most_keys(pages, page_size), x.batch_invariant, *x.window,
    )  # fmt: skip


def schedule_of(
    x: MlaDecode | SparseMla,
    workload: Workload,
    block_m: int,
    block_n: int,
    ctas: int,
    request_overhead: int,
) -> Schedule:
    """Return a call's split-KV schedule.

    Sparse MLA assigns whole tokens round-robin instead if that fills the GPU, or if it must: for
    batch invariance, and for `max_logits`, which the merge does not combine.
    """
    found = Schedule(workload, block_m, block_n, ctas, request_overhead=request_overhead)
    if isinstance(x, MlaDecode):
        return found
    needs_whole = x.batch_invariant or x.max_logits is not None
    are_alike = x.lengths is None and x.extra_lengths is None
    return found._replace(round_robin=needs_whole or found.is_filled_by_requests(are_alike))


def _dense_requests(x: MlaDecode, cache: LatentCache) -> Requests:
    found = requests_of(x.batch.for_pages(cache.data.shape[1]), cache.data.shape, x.q.shape[0])
    return found if x.window[0] is None else found._replace(has_window=tl.constexpr(True))


def selected_requests(x: SparseMla, cache: LatentCache) -> Requests:
    """Describe each token of sparse MLA as a request, whose table lists its selected slots."""
    (pages, page_size, _, _), (tokens, k) = cache.data.shape, x.indices.shape
    extra = None
    if (data := extra_data(x)) is not None:
        count, size = data.shape[:2]
        entries = strided(x.extra_indices), x.extra_indices.shape[1]
        extra = ExtraList(_extra_first(x), *entries, count * size, divisor(maximum(size, 1)))
    is_flat = extra is None and not cache.format.traits.scales_at_page_end and page_size == 1
    has_lengths = x.lengths is not None or x.extra_lengths is not None
    return Requests(
        None, None, strided(x.lengths), strided(x.indices), None, tokens, k, tl.constexpr(1),
        pool=pages * page_size,
        pool_page=None if is_flat else divisor(maximum(page_size, 1)),
        sharing=divisor(x.tokens_per_length) if has_lengths else None,
        extra=extra, extra_lens=strided(x.extra_lengths),
    )  # fmt: skip


def extra_data(x: MlaDecode | SparseMla) -> torch.Tensor | None:
    """Return the `data` of a call's second LatentCache, if it has one."""
    if isinstance(x, MlaDecode) or x.extra_kv is None:
        return None
    return cache_of(x.by_cache()[1]).data


def kernel_arguments(
    x: MlaDecode | SparseMla, cache: LatentCache, schedule: Schedule
) -> tuple[MlaInputs, Partition, Results]:
    """Return the first three arguments of every MLA kernel."""
    (tokens, heads, _), format, rank = x.q.shape, cache.format, tl.constexpr(cache.rank)
    scale = rows(cache.scale) if format.traits.scales_apart else pointer(x.kv_scale)
    rope_at = tl.constexpr(format.traits.record_rope_at or format.stored_width(cache.rank))
    is_by_head, extra = is_by_query_head(x.q_scale, 1), rows(extra_data(x))
    inputs = MlaInputs(
        rows(x.q), rows(x.q_rope), None if is_by_head else pointer(x.q_scale),
        None if x.q_scale is None else tl.constexpr(fp8_flavour(x.q.dtype)),
        MlaCache(rows(cache.data), rows(cache.rope), scale, format.constexpr, rope_at, extra),
        x.softmax_scale, rank, tl.constexpr(cache.rope_dim),
        strided(x.q_scale) if is_by_head else None,
    )  # fmt: skip
    results = Results(
        rows(x.out), strided(x.lse), View(scale, ()) if format.is_fp8 else None,
        tl.constexpr(format.is_fp8), scratch_pointer(torch.float16), tokens, heads,
        schedule.slots, tl.constexpr(schedule.block_m), rank, rank,
        tl.constexpr(float(x.empty_lse)), strided(x.sinks), **schedule.workload.homes,
    )  # fmt: skip
    if isinstance(x, MlaDecode):
        tree = None if x.tree_mask is None else Tree(strided(x.tree_mask), x.tree_mask.shape[2])
        return inputs, schedule.for_kernel(_dense_requests(x, cache), tree), results
    omits_sinks = tl.constexpr(True) if x.sinks is not None and x.lse_omits_sinks else None
    results = results._replace(lse_omits_sinks=omits_sinks, max_logits=strided(x.max_logits))
    return inputs, schedule.for_kernel(selected_requests(x, cache), None), results


def _extents(x: MlaDecode | SparseMla) -> list[Extent]:
    """Read each request's tokens and keys on the host, for `foveal.plan`."""
    if isinstance(x, SparseMla):
        own, *extra = (part.row_lengths().tolist() for part in x.by_cache())
        if not extra:
            return [Extent(1, keys) for keys in own]
        first = _extra_first(x)
        return [
            Extent(1, first + more, first - keys) for keys, more in zip(own, *extra, strict=True)
        ]
    page_size = cache_of(x).data.shape[1]
    requests = x.batch.for_pages(page_size).on_host().requests(len(x.q), page_size)
    return [Extent(tokens.stop - tokens.start, keys) for tokens, _, keys in requests]


def program_of(
    x: MlaDecode | SparseMla,
    kernel_for: Callable[[MlaDecode | SparseMla, LatentCache, Target, Workload], SplitKernel],
    target: Target,
) -> Program:
    cache = cache_of(x)
    workload = _workload_of(x, cache)
    if isinstance(x, SparseMla) or x.prefixes is None:
        return split_program(kernel_for(x, cache, target, workload), _extents)
    scales = cache.scale if cache.format.traits.scales_apart else None
    parts = (y for y in (cache.data, cache.rope, scales) if y is not None)
    key_bytes = sum(y.shape[2] * y.shape[3] * y.itemsize for y in parts)
    # On an H200, a quantised KV tile takes 1.8 us for 64 rows, and 0.6 to 1.1 us for 16.
    group_cost = 1 if cache.format.is_half else 2
    requests, obstacle = _dense_requests(x, cache), "a window" * (workload.left is not None)
    sharing = Sharing(workload, requests, key_bytes, cache.rank, group_cost, obstacle)
    return shared_program(x, sharing, partial(kernel_for, x, cache, target), _extents)
