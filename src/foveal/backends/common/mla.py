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

from foveal.backends.common.paged_kv import Requests, head_rows, key_rows
from foveal.backends.common.results import Results
from foveal.backends.common.scheduler import Partition
from foveal.backends.common.scores import QTile, Queries, Tree, q_token, row_coords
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
from foveal.formats import fp8_flavour
from foveal.ops.attention import is_by_query_head
from foveal.ops.mla import LatentCache, MlaDecode, SparseMla, cache_of
from foveal.runtime.arguments import View, divisor, pointer, rows, scratch_pointer, strided
from foveal.runtime.launch import Program
from foveal.runtime.target import Target


class MlaCache(NamedTuple):
    """A cache's Views, `[pages, page_size, KV heads, width]`, of 16-bit values or of bytes."""

    data: Any
    rope: Any  # None if any RoPE part is in `data`
    scale: Any  # a pointer to a per-tensor scale, a View of scales that are kept apart, or None
    format: Any  # constexpr: the format's Traits
    rope_at: Any  # constexpr: where a joined RoPE part starts, in elements of `data`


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
        rows = key_rows(cache.data, requests, page, position, kv_head) + cache.rope_at
    else:
        rows = key_rows(cache.rope, requests, page, position, kv_head)
    return rows


def _workload_of(x: MlaDecode | SparseMla, cache: LatentCache) -> Workload:
    """Return what a call's shapes say about its work.

    Sparse MLA never asks for the scheduler's batch-invariant mode, since it gets the same effect by
    not splitting a token's keys.
    """
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, cache.data.shape
    if isinstance(x, SparseMla):
        return Workload(tokens, tokens, False, heads, 1, x.indices.shape[1], False)
    return Workload(
        x.batch.size, tokens, x.batch.q_indptr is not None, heads // kv_heads, kv_heads,
        x.batch.most_keys(pages, page_size), x.batch_invariant,
        right=0 if x.causal and x.tree_mask is None else None,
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
    return found._replace(round_robin=needs_whole or found.is_filled_by_requests(x.lengths is None))


def _dense_requests(x: MlaDecode, cache: LatentCache) -> Requests:
    return requests_of(x.batch.for_pages(cache.data.shape[1]), cache.data.shape, x.q.shape[0])


def _selected_requests(x: SparseMla, cache: LatentCache) -> Requests:
    """Describe each token of sparse MLA as a request, whose table lists its selected slots."""
    (pages, page_size, _, _), (tokens, k) = cache.data.shape, x.indices.shape
    return Requests(
        None, None, strided(x.lengths), strided(x.indices), None, tokens, k, tl.constexpr(1),
        pool=pages * page_size,
        pool_page=None if page_size == 1 else divisor(page_size),
        sharing=None if x.lengths is None else divisor(x.tokens_per_length),
    )  # fmt: skip


def kernel_arguments(
    x: MlaDecode | SparseMla, cache: LatentCache, schedule: Schedule
) -> tuple[MlaInputs, Partition, Results]:
    """Return the first three arguments of every MLA kernel."""
    (tokens, heads, _), format, rank = x.q.shape, cache.format, tl.constexpr(cache.rank)
    scale = rows(cache.scale) if format.traits.scales_apart else pointer(x.kv_scale)
    rope_at = tl.constexpr(format.traits.record_rope_at or format.stored_width(cache.rank))
    is_by_head = is_by_query_head(x.q_scale, 1)
    inputs = MlaInputs(
        rows(x.q), rows(x.q_rope), None if is_by_head else pointer(x.q_scale),
        None if x.q_scale is None else tl.constexpr(fp8_flavour(x.q.dtype)),
        MlaCache(rows(cache.data), rows(cache.rope), scale, format.constexpr, rope_at),
        x.softmax_scale, rank, tl.constexpr(cache.rope_dim),
        strided(x.q_scale) if is_by_head else None,
    )  # fmt: skip
    results = Results(
        rows(x.out), strided(x.lse), View(scale, ()) if format.is_fp8 else None,
        tl.constexpr(format.is_fp8), scratch_pointer(torch.float16), tokens, heads,
        schedule.slots, tl.constexpr(schedule.block_m), rank, rank,
        tl.constexpr(float(x.empty_lse)), **schedule.workload.homes,
    )  # fmt: skip
    if isinstance(x, MlaDecode):
        tree = None if x.tree_mask is None else Tree(strided(x.tree_mask), x.tree_mask.shape[2])
        return inputs, schedule.for_kernel(_dense_requests(x, cache), tree), results
    omits_sinks = tl.constexpr(True) if x.sinks is not None and x.lse_omits_sinks else None
    results = results._replace(
        sinks=strided(x.sinks), lse_omits_sinks=omits_sinks, max_logits=strided(x.max_logits)
    )
    return inputs, schedule.for_kernel(_selected_requests(x, cache), None), results


def _extents(x: MlaDecode | SparseMla) -> list[Extent]:
    """Read each request's tokens and keys on the host, for `foveal.plan`."""
    if isinstance(x, SparseMla):
        return [Extent(1, keys) for keys in x.row_lengths().tolist()]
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
    sharing = Sharing(workload, _dense_requests(x, cache), key_bytes, cache.rank, group_cost)
    return shared_program(x, sharing, partial(kernel_for, x, cache, target), _extents)
