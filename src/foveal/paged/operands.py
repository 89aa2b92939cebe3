"""The operands of paged attention: their order, their meaning, and their form for kernels."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import next_power_of_2

from foveal.backends.common.merge import Results
from foveal.backends.common.scheduler import Partition
from foveal.backends.common.scores import Scoring, Tree
from foveal.backends.common.split_kv import Demand, Extent, Schedule, split_program
from foveal.cache import indices
from foveal.cache.indices import MAX_KEYS, Indices
from foveal.formats import fp8_flavour
from foveal.paged.inputs import Inputs
from foveal.paged.options import Options
from foveal.runtime.arguments import SCRATCH, Float, Pointer, View, broadcast, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors

SCHEMA = (
    "Tensor q, Tensor? q_scale, Tensor k, Tensor? k_scale, Tensor v, Tensor? v_scale,"
    " Tensor? alibi_slopes, Tensor? sinks, Tensor? tree_mask, Tensor? bias, Tensor? first_keys,"
    f" Tensor? out_scale, Tensor(a!) out, Tensor(b!)? lse, {indices.SCHEMA}"
)
_LEAST_WIDTH = 64


class Operands(NamedTuple):
    """Some forms serve only the drop-ins and integrations.

    Those are `bias`, `first_keys`, `options.added`, an unpaged batch, scales of 16-bit tensors,
    and scales `[requests, KV heads]`.
    """

    q: torch.Tensor  # [tokens, heads, size]
    q_scale: torch.Tensor | None
    k: torch.Tensor  # [pages, page size, KV heads, size], once unpacked
    k_scale: torch.Tensor | None
    v: torch.Tensor
    v_scale: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    tree_mask: torch.Tensor | None
    bias: torch.Tensor | None  # [n, n], added to the scores among each request's first n tokens
    first_keys: torch.Tensor | None  # [requests]: the keys before these are hidden
    out_scale: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor | None
    batch: Indices
    options: Options

    @property
    def width(self) -> int:
        """The head size as kernels pad it."""
        return max(next_power_of_2(self.q.shape[2]), _LEAST_WIDTH)

    @property
    def window(self) -> tuple[int, int]:
        """The keys that a token sees to either side of its own, with the causal rule."""
        left, right, tokens = self.options.left, self.options.right, len(self.q)
        if self.options.causal and self.tree_mask is None:
            right = 0
        return MAX_KEYS if left < 0 else left, tokens if right < 0 else min(right, tokens)

    @property
    def empty_lse(self) -> float:
        return float(self.options.empty_lse)

    @property
    def demand(self) -> Demand:
        (tokens, heads, _), (pages, page_size, kv_heads, _) = self.q.shape, self.k.shape
        requests, is_ragged = self.batch.size, self.batch.q_indptr is not None
        most = tokens // max(requests, 1)
        if is_ragged:  # unless told, all requests but one may be decodes
            most = min(self.options.most_tokens or max(tokens - requests + 1, 1), tokens)
        return Demand(
            requests, tokens, is_ragged, heads // kv_heads, kv_heads,
            self.batch.most_keys(pages, page_size), self.options.invariant, *self.window, most,
        )  # fmt: skip


BATCH = Operands._fields.index("batch")
_SOFTMAX_SCALE, _SOFTCAP = (BATCH + len(Indices._fields) + nth for nth in range(2))


def named(tensors: Tensors, *options: Any) -> Operands:
    return Operands._make((*tensors[:BATCH], Indices(*tensors[BATCH:]), Options(*options)))


def unpack(tensors: Tensors, *options: Any) -> Operands:
    """Name the op's arguments, which have been checked, and give every cache the same axes."""
    x = named(tensors, *options)
    k, v = x.batch.as_pages(x.k), x.batch.as_pages(x.v)
    return x._replace(k=k, v=v, batch=x.batch.for_pages(k.shape[1]))


def _view(x: Operands, name: str, axes: int = 0) -> View | None:
    tensor, slot = getattr(x, name), Operands._fields.index(name)
    return broadcast(slot, tensor, axes) if axes else strided(slot, tensor)


def _descale(x: Operands, name: str, least_axes: int) -> View | None:
    """With as few axes as it varies along, or as callers commonly use."""
    if (scale := getattr(x, name)) is None:
        return None
    axes = 0 if scale.numel() == 1 else scale.ndim
    if axes := max(axes, least_axes):
        return _view(x, name, axes)
    return View(Pointer(Operands._fields.index(name), torch.float32), ())


def _flavour(x: torch.Tensor) -> Any:
    return tl.constexpr(fp8_flavour(x.dtype)) if x.itemsize == 1 else None


def kernel_arguments(x: Operands, schedule: Schedule) -> tuple[Inputs, Partition, Results]:
    """The arguments that all the family's kernels share."""
    q, k, v, out = (rows(Operands._fields.index(n), getattr(x, n)) for n in ("q", "k", "v", "out"))
    width, size = tl.constexpr(x.width), tl.constexpr(x.q.shape[2])
    is_plain = not x.options.has_softcap and x.alibi_slopes is None and x.bias is None
    has_head_scales = x.k_scale is not None or (x.q_scale is not None and x.q_scale.numel() > 1)
    is_plain &= not has_head_scales or schedule.demand.bundle == 1
    softcap = Float(_SOFTCAP) if x.options.has_softcap else None
    slopes = _view(x, "alibi_slopes", 2)
    inputs = Inputs(
        q, _descale(x, "q_scale", 0), _flavour(x.q), k, v, _descale(x, "k_scale", 1), _flavour(x.k),
        Scoring(Float(_SOFTMAX_SCALE), softcap, slopes, tl.constexpr(is_plain)), width, size,
    )  # fmt: skip
    out_scale = _descale(x, "out_scale", 0)
    results = Results(
        out, _view(x, "lse"), _descale(x, "v_scale", 1), tl.constexpr(x.v.itemsize == 1),
        Pointer(SCRATCH, torch.float16, aligned=True),
        len(x.q), x.q.shape[1], schedule.slots, tl.constexpr(schedule.block), width, size,
        tl.constexpr(x.empty_lse), _view(x, "sinks"), out_scale and out_scale.ptr, _flavour(x.out),
    )  # fmt: skip
    tree = None
    if x.tree_mask is not None:
        tree = Tree(_view(x, "tree_mask"), x.tree_mask.shape[2])
    elif x.bias is not None:
        tree = Tree(_view(x, "bias", 3), len(x.bias))
    requests = x.batch.for_kernel(BATCH, x.k, len(x.q), x.options.added)
    return inputs, schedule.for_kernel(requests, tree, _view(x, "first_keys")), results


def _extents(options: Options, tensors: Tensors) -> list[Extent]:
    x = unpack(tensors, *options)
    requests = x.batch.on_host(options.added).requests(len(x.q), x.k.shape[1])
    firsts = [0] * x.batch.size if x.first_keys is None else x.first_keys.tolist()
    return [
        Extent(tokens.stop - tokens.start, keys, first)
        for (tokens, _, keys), first in zip(requests, firsts, strict=True)
    ]


def program_of(
    x: Operands, schedule: Schedule, attend: Launch, merge: Launch, more: str, banks: int = 0
) -> Program:
    return split_program(schedule, (attend, merge), more, partial(_extents, x.options), banks)
