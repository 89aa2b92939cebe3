"""The operands of MLA, dense and sparse: their order, their meaning, and their form for kernels."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.merge import Results
from foveal.backends.common.scheduler import Partition
from foveal.backends.common.scores import Tree
from foveal.backends.common.split_kv import Demand, Extent, Schedule, split_program
from foveal.cache import indices
from foveal.cache.indices import Indices
from foveal.formats import (
    ROPE,
    Format,
    format_of,
    fp8_flavour,
    rank_of,
)
from foveal.mla.inputs import Cache, Inputs
from foveal.mla.selection import Selection, as_pool
from foveal.runtime.arguments import SCRATCH, Float, Pointer, View, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors

SCHEMA = (
    "Tensor q, Tensor? q_rope, Tensor? q_scale, Tensor kv, Tensor? kv_rope, Tensor? kv_scale,"
    f" Tensor? tree_mask, Tensor(a!) out, Tensor(b!)? lse, {indices.SCHEMA}"
)
OPTIONS = ("str? format", "bool causal", "bool batch_invariant", "str empty_lse")
_Q, _Q_ROPE, _Q_SCALE, _KV, _KV_ROPE, _KV_SCALE, _TREE_MASK, _OUT, _LSE, BATCH = range(10)
_SINKS = _TREE_MASK  # sparse MLA has them in its place, and a Selection for the Indices


class SparseOptions(NamedTuple):
    """In the order of SPARSE_OPTIONS."""

    format: str | None
    invariant: bool
    empty_lse: str
    lse_omits_sinks: bool
    sharing: int


SPARSE_OPTIONS = (
    "str? format", "bool batch_invariant", "str empty_lse", "bool lse_omits_sinks",
    "int tokens_per_length",
)  # fmt: skip


class Operands(NamedTuple):
    q: torch.Tensor  # [tokens, heads, width]
    q_rope: torch.Tensor | None
    q_scale: torch.Tensor | None
    kv: torch.Tensor  # [pages, page size, KV heads, stored width]
    kv_rope: torch.Tensor | None  # likewise
    kv_scale: torch.Tensor | None  # likewise, if the format has rows of scales
    tree_mask: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor | None
    batch: Indices | Selection
    format: Format
    causal: bool  # False under a tree mask, which replaces it
    invariant: bool
    empty_lse: float  # of a row that sees no key: -inf, or +inf for FlashMLA's callers
    sinks: torch.Tensor | None = None
    lse_omits_sinks: bool = False
    sharing: int = 1  # tokens that have one of a Selection's lengths

    @property
    def rank(self) -> int:
        return rank_of(self.q.shape[2])

    @property
    def rope(self) -> int:
        return self.q.shape[2] - self.rank if self.q_rope is None else ROPE

    @property
    def demand(self) -> Demand:
        (tokens, heads, _), (pages, page_size, kv_heads, _) = self.q.shape, self.kv.shape
        if isinstance(self.batch, Selection):  # which is invariant by never being split
            return Demand(tokens, tokens, False, heads, 1, self.batch.indices.shape[1], False)
        return Demand(
            self.batch.size, tokens, self.batch.q_indptr is not None, heads // kv_heads, kv_heads,
            self.batch.most_keys(pages, page_size), self.invariant,
            right=0 if self.causal else None,
        )  # fmt: skip

    def schedule(self, block: int, tile: int, programs: int, gap: int) -> Schedule:
        found = Schedule(self.demand, block, tile, programs, gap=gap)
        if isinstance(self.batch, Indices):
            return found
        needs_whole = self.invariant or self.batch.max_logits is not None
        is_filled = found.is_filled_by_requests(self.batch.lengths is None)
        return found._replace(deals=needs_whole or is_filled)


def unpack(
    tensors: Tensors, format: str | None, causal: bool, invariant: bool, empty_lse: str
) -> Operands:
    """Name the op's arguments, which have been checked."""
    q, q_rope, q_scale, kv, kv_rope, kv_scale, tree_mask, out, lse = tensors[:BATCH]
    batch, found = Indices(*tensors[BATCH:]), format_of(kv, format)
    kv, kv_scale = found.split("kv", kv, kv_scale, q.shape[2] + (0 if q_rope is None else ROPE))
    if found.traits.has_scale_rows:
        kv_scale = batch.as_pages(kv_scale)
    kv, kv_rope = batch.as_pages(kv), kv_rope if kv_rope is None else batch.as_pages(kv_rope)
    batch = batch.for_pages(kv.shape[1])
    named = q, q_rope, q_scale, kv, kv_rope, kv_scale, tree_mask, out, lse
    options = causal and tree_mask is None, invariant, float(empty_lse)
    return Operands(*named, batch, found, *options)


def unpack_sparse(tensors: Tensors, *options: Any) -> Operands:
    """`unpack` for sparse MLA."""
    format, invariant, empty_lse, lse_omits_sinks, sharing = SparseOptions(*options)
    q, q_rope, q_scale, kv, kv_rope, kv_scale, sinks, out, lse = tensors[:BATCH]
    found = format_of(kv, format)
    kv, kv_scale = found.split("kv", kv, kv_scale, q.shape[2] + (0 if q_rope is None else ROPE))
    if found.traits.has_scale_rows:
        kv, kv_rope, kv_scale = as_pool(kv, kv_rope, kv_scale)
    else:
        kv, kv_rope = as_pool(kv, kv_rope)
    return Operands(
        q, q_rope, q_scale, kv, kv_rope, kv_scale, None, out, lse, Selection(*tensors[BATCH:]),
        found, False, invariant, float(empty_lse), sinks, lse_omits_sinks, sharing,
    )  # fmt: skip


def _rows(slot: int, x: torch.Tensor | None) -> View | None:
    return None if x is None else rows(slot, x)


def _cache(x: Operands) -> Cache:
    traits = x.format.traits
    scale: Any = _rows(_KV_SCALE, x.kv_scale) if traits.scales_apart else None
    if traits.scale_per_tensor:
        scale = Pointer(_KV_SCALE, torch.float32)
    rope_at = tl.constexpr(traits.record_rope_at or x.format.stored_width(x.rank))
    return Cache(rows(_KV, x.kv), _rows(_KV_ROPE, x.kv_rope), scale, x.format.constexpr, rope_at)


def kernel_arguments(x: Operands, schedule: Schedule) -> tuple[Inputs, Partition, Results]:
    """The arguments that all decode kernels share."""
    cache = _cache(x)
    inputs = Inputs(
        rows(_Q, x.q),
        _rows(_Q_ROPE, x.q_rope),
        None if x.q_scale is None else Pointer(_Q_SCALE, torch.float32),
        None if x.q_scale is None else tl.constexpr(fp8_flavour(x.q.dtype)),
        cache,
        Float(BATCH + len(x.batch)),
        tl.constexpr(x.rank),
        tl.constexpr(x.rope),
    )
    results = Results(
        rows(_OUT, x.out),
        strided(_LSE, x.lse),
        View(cache.scale, ()) if x.format.is_fp8 else None,
        tl.constexpr(x.format.is_fp8),
        Pointer(SCRATCH, torch.float16, aligned=True),
        len(x.q),
        x.q.shape[1],
        schedule.slots,
        tl.constexpr(schedule.block),
        tl.constexpr(x.rank),
        tl.constexpr(x.rank),
        tl.constexpr(x.empty_lse),
    )
    if isinstance(x.batch, Indices):
        requests = x.batch.for_kernel(BATCH, x.kv, len(x.q))
    else:
        requests, peaks = x.batch.for_kernel(BATCH, x.kv, x.sharing)
        results = results._replace(sinks=strided(_SINKS, x.sinks), peaks=peaks)
        if x.sinks is not None and x.lse_omits_sinks:
            results = results._replace(lse_omits_sinks=tl.constexpr(True))
    mask = x.tree_mask
    tree = None if mask is None else Tree(strided(_TREE_MASK, mask), mask.shape[2])
    return inputs, schedule.for_kernel(requests, tree), results


def _extents(tokens: int, page_size: int, tensors: Tensors) -> list[Extent]:
    batch = Indices(*tensors[BATCH:]).for_pages(page_size).on_host()
    return [Extent(x.stop - x.start, keys) for x, _, keys in batch.requests(tokens, page_size)]


def _selected_extents(sharing: int, tensors: Tensors) -> list[Extent]:
    return [Extent(1, keys) for keys in Selection(*tensors[BATCH:]).row_lengths(sharing).tolist()]


def program_of(
    x: Operands, schedule: Schedule, attend: Launch, merge: Launch, more: str, banks: int = 0
) -> Program:
    extents = partial(_extents, len(x.q), x.kv.shape[1])
    if isinstance(x.batch, Selection):
        extents = partial(_selected_extents, x.sharing)
    return split_program(schedule, (attend, merge), more, extents, banks)
