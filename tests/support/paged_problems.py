"""Problems for paged attention: logical tensors, laid out in memory, with their own oracle."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

import foveal
from foveal.backends.common import paged as heuristics
from foveal.ops.paged import PAGED_ATTENTION
from support import int4_heads
from support.cache_bytes import scalar
from support.machine import DEVICE, IS_HOPPER
from support.mla_problems import (
    BOUNDS,
    FP8_CORES_BOUND,
    assert_lse_close,
    assert_rows_close,
    fill_pool,
    free_unseen,
    make_batch,
    nan_byte,
    offsets,
)
from support.mla_variants import BF16, FN
from support.ops import cached_apart
from support.paged_variants import Variant


@contextlib.contextmanager
def with_block_m(rows):
    """Give every batch Q tiles of this many rows, so that it tests a known binary."""
    usual = heuristics.choose_block_m

    def choice(x, workload):
        return usual(x, workload) if rows is None or workload.pass_over == "groups" else rows

    with (
        cached_apart(PAGED_ATTENTION, rows),
        mock.patch.object(heuristics, "choose_block_m", choice),
    ):
        yield


class Arguments(NamedTuple):
    q: object
    k: object
    v: object
    batch: foveal.Batch
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    tree_mask: torch.Tensor | None
    spans: torch.Tensor | None
    causal: torch.Tensor | None
    out_scale: torch.Tensor | None

    def tensors(self):
        parts = [
            (x.data, x.scale, x.calibration) if isinstance(x, foveal.Quantized) else [x]
            for x in self[:3]
        ]
        return [x for x in itertools.chain(*parts, self.batch._indices, self[4:]) if x is not None]


@dataclass
class Problem:
    """Scales apply only to FP8. Results are `(out,)` or `(out, lse)`, with FP8 as bytes."""

    variant: Variant
    q: torch.Tensor  # as stored, without padding
    kv: list  # each request's [length, 2, KV heads, size], as stored
    tokens: list
    kv_scale: torch.Tensor  # [2, KV heads or 1]
    q_scale: float = 0.3
    out_scale: float = 0.011
    softmax_scale: float | None = None
    causal: bool = True
    window: tuple | None = None
    softcap: float | None = None
    slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    tree: torch.Tensor | None = None
    spans: torch.Tensor | None = None
    are_causal: torch.Tensor | None = None  # for each request, unless `causal` is false
    padding: tuple = (0, 0)  # tokens of no request, in front and behind
    calibration: torch.Tensor | None = None

    def token_counts(self):
        return self.tokens

    def rows(self, request):
        """The request's part of the results."""
        return slice(*offsets(self.tokens, self.padding[0])[request : request + 2])

    def select(self, requests):
        """A batch of these requests. If one is repeated, its copies share their pages."""
        parts, slopes = self.q.view(torch.uint8).split(self.tokens), self.slopes
        return replace(
            self,
            q=torch.cat([parts[nth] for nth in requests]).view(self.q.dtype),
            kv=[self.kv[nth] for nth in requests],
            tokens=[self.tokens[nth] for nth in requests],
            slopes=slopes if slopes is None or slopes.ndim == 1 else slopes[requests],
            **{
                name: getattr(self, name)[requests]
                for name in ("tree", "spans", "are_causal")
                if getattr(self, name) is not None
            },
        )

    def neutral(self):
        """With values for the variant's features that change next to nothing."""
        return replace(
            self,
            softcap=self.softcap and 1e6,
            slopes=None if self.slopes is None else self.slopes * 0,
            sinks=None if self.sinks is None else self.sinks - torch.inf,
            tree=None if self.tree is None else torch.ones_like(self.tree).tril(),
            spans=None if self.spans is None else self.spans * 0,
            are_causal=None if self.are_causal is None else self.are_causal | True,
        )

    def unseen(self, request):
        """How many of the request's first keys lie before every window."""
        tokens, keys = self.tokens[request], len(self.kv[request])
        left = self.window[0] if self.window and self.window[0] >= 0 else keys
        return max(keys - tokens - left, 0) if tokens else keys

    def _calibration_of(self, name, device):
        is_given = name == "k" and self.calibration is not None
        return self.calibration.to(device, copy=True) if is_given else None

    def _caches(self, poison, device):
        """Return k, v and each request's pages."""
        variant = self.variant
        like = self.q.new_empty(0, 2, variant.kv_heads, variant.stored_size, dtype=variant.cache)
        pool, owned = fill_pool(variant, self.kv, like, poison)
        if poison:
            free_unseen(pool, owned, map(self.unseen, range(len(owned))))
        pool = pool.view(torch.uint8)
        order = {"NHD": (2, 0, 1, 3), "HND": (2, 0, 3, 1), "joined": (0, 2, 1, 3)}[variant.layout]
        if variant.kind == "ragged" and variant.layout == "HND":
            order = 2, 3, 0, 1
        pool = pool.to(device).movedim(order, (0, 1, 2, 3)).contiguous()
        pool = pool.movedim((0, 1, 2, 3), order).view(variant.cache)[..., variant.offset :]
        caches = pool[:, 0].unbind(1) if variant.kind == "ragged" else pool.unbind(2)
        caches = caches[0][..., : variant.size], caches[1][..., : variant.out_size]
        if variant.cache.itemsize == 1:
            caches = list(map(foveal.Quantized, caches, self.kv_scale.to(device, copy=True)))
        for name in variant.int4:
            nth, calibration = "kv".index(name), self._calibration_of(name, device)
            caches[nth] = int4_heads.from_rows(
                caches[nth].data, calibration, variant.scales_by_head
            )
        return *caches, owned

    def lay_out(self, poison=True, device=DEVICE):
        """With poison, all memory that no token sees is NaN or a wild index."""
        variant, (k, v, owned) = self.variant, self._caches(poison, device)
        rows = offsets(self.tokens, self.padding[0])
        batch = make_batch(variant, self.kv, owned, rows, poison, device)
        nan, tree = nan_byte(variant.query) * poison, self.tree
        q = pad(self.q.view(torch.uint8), (0, 0, 0, 0, *self.padding), value=nan)
        q = q.view(variant.query).to(device)
        if tree is not None:
            tree = pad(tree, (0, sum(self.padding)) * 2, value=poison)
        if q.itemsize == 1:
            q = foveal.Quantized(q, scalar(self.q_scale, device))
        out_scale = scalar(self.out_scale, device) if variant.fp8_out else None
        causal = None if self.are_causal is None else self.are_causal & self.causal
        others = self.slopes, self.sinks, tree, self.spans, causal
        others = (x if x is None else x.to(device, copy=True) for x in others)
        return Arguments(q, k, v, batch, *others, out_scale)

    def _ahead(self, request):
        """[token, key]: how far the key lies after the token's own."""
        tokens, keys = self.tokens[request], len(self.kv[request])
        arange = partial(torch.arange, device=self.q.device)
        return arange(keys) - arange(keys - tokens, keys)[:, None]

    def visible(self, request):
        """Bool [token, key]."""
        ahead, (left, right) = self._ahead(request), self.window or (-1, -1)
        is_causal = self.causal and (self.are_causal is None or bool(self.are_causal[request]))
        sees, (tokens, keys) = (right < 0) | (ahead <= right), ahead.shape
        if is_causal and self.tree is None:
            sees &= ahead <= 0
        for start, stop in [] if self.spans is None else self.spans[request].tolist():
            first, last = (max(at - (keys - tokens), 0) for at in (start, stop))
            sees[first:last, start:stop] = True
        sees &= (left < 0) | (ahead >= -left)
        if self.tree is None:
            return sees
        tree = self.tree[request, :tokens, :tokens]
        return sees & torch.cat([torch.ones_like(sees), tree], 1)[:, tokens : tokens + keys]

    def scores(self, request):
        """Masked [token, KV head, head, key] scores, and [key, KV head, size] values."""
        variant, first = self.variant, sum(self.tokens[:request])
        q, kv = self.q[first : first + self.tokens[request]].double(), self.kv[request].double()
        if variant.query.itemsize == 1:
            q *= scalar(self.q_scale, "cpu").item()
        if variant.cache.itemsize == 1:
            kv *= self.kv_scale[..., None]
        for name in variant.int4:
            nth, calibration = "kv".index(name), self._calibration_of(name, kv.device)
            rows = int4_heads.from_rows(self.kv[request][:, nth], calibration)
            kv[:, nth] = int4_heads.values_of(rows)
        heads = variant.kv_heads, variant.group
        scores = torch.einsum("thgd,khd->thgk", q.unflatten(1, heads), kv[:, 0, :, : variant.size])
        scores *= variant.size**-0.5 if self.softmax_scale is None else self.softmax_scale
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        if self.slopes is not None:
            slopes = self.slopes if self.slopes.ndim == 1 else self.slopes[request]
            scores -= slopes.double().view(*heads, 1) * self._ahead(request).abs()[:, None, None]
        scores.masked_fill_(~self.visible(request)[:, None, None], -torch.inf)
        return scores, kv[:, 1, :, : variant.out_size]

    def expected(self):
        """Float64 attention on the dequantised inputs, and its LSE. A sink is one more score."""
        variant, count = self.variant, len(self.q) + sum(self.padding)
        out = self.q.new_zeros(count, variant.heads, variant.out_size, dtype=torch.float64)
        lse = torch.full_like(out[..., 0], -torch.inf)
        for request in (nth for nth, tokens in enumerate(self.tokens) if tokens):
            (scores, values), rows = self.scores(request), self.rows(request)
            sinks = scores.new_full((len(scores), variant.heads), -torch.inf)
            if self.sinks is not None:
                sinks[:] = self.sinks
            sums = torch.cat([scores, sinks.view(*scores.shape[:3], 1)], -1).logsumexp(-1, True)
            weights = torch.where(sums.isinf(), 0, (scores - sums).exp())
            out[rows] = torch.einsum("thgk,khd->thgd", weights, values).flatten(1, 2)
            lse[rows] = sums.flatten(1)
        return out, lse

    def call(self, function, backend, arguments=None, **options):
        variant, given = self.variant, (arguments or self.lay_out())._asdict()
        if backend == "hopper" and not variant.on_hopper:
            pytest.skip("the hopper back end declines it")
        if (scale := given.pop("out_scale")) is not None:
            shape = (given["q"].data if self.q.itemsize == 1 else given["q"]).shape
            given["out"] = foveal.Quantized(scale.new_empty(shape, dtype=FN), scale)
        given |= {x: getattr(self, x) for x in ("softmax_scale", "window", "softcap")}
        given["causal"] = self.causal if given["causal"] is None else given["causal"]
        given |= {"batch_invariant": variant.invariant, "return_lse": variant.has("lse")}
        with with_block_m(variant.rows):
            return function(backend=backend, **given | options)

    def attend(self, backend, arguments=None, **options):
        result = self.call(foveal.paged_attention, backend, arguments, **options)
        out, *lse = result if isinstance(result, tuple) else [result]
        return out.view(torch.uint8) if out.itemsize == 1 else out, *lse

    def plan(self, backend, arguments=None, **options):
        plan = partial(foveal.plan, foveal.paged_attention)
        return self.call(plan, backend, arguments, **options)

    def assert_close(self, result, expected=None):
        """FP8 may be off by half a step between its codes, on top of bfloat16's bound."""
        (out, *lse), (exact, exact_lse) = result, expected or self.expected()
        bound = FP8_CORES_BOUND if IS_HOPPER and self.variant.has_fp8_products else None
        if self.variant.fp8_out:
            codes, exact = out.view(FN).double(), (exact / self.out_scale).clamp(-448, 448)
            half_step = (codes.abs().clamp_min(2**-6).log2() + 1e-6).floor().exp2() / 16
            nearest = codes + (exact - codes).clamp(-half_step, half_step)
            assert_rows_close(nearest, exact, bound or BOUNDS[BF16])
        else:
            assert out.dtype == (self.q.dtype if self.q.itemsize == 2 else BF16)
            assert_rows_close(out, exact, bound)
        assert len(lse) == self.variant.has("lse")
        if lse:
            assert_lse_close(lse[0], exact_lse)

    def check(self, backend, arguments=None, **options):
        result = self.attend(backend, arguments, **options)
        self.assert_close(result)
        return result


def random_problem(lengths, variant, tokens=None, q_gain=1.0, device=DEVICE, **changes):
    """By default the first request's rows spill into a second Q tile, and the others differ.

    `tokens` repeats to fit. Without a q_indptr, every request has the first's.
    """
    most = (variant.rows or 128) // variant.group + 2
    tokens = (tokens or [most, 1, 2, 0, most - 2])[: None if variant.q_indptr else 1]
    tokens = list(itertools.islice(itertools.cycle(tokens), len(lengths)))
    randn, rand = (partial(draw, device=device) for draw in (torch.randn, torch.rand))
    q = randn(sum(tokens), variant.heads, variant.size) * q_gain
    q /= 0.3 if variant.query.itemsize == 1 else 1
    kv = randn(sum(lengths), 2, variant.kv_heads, variant.stored_size)
    kv[:, 0, :, variant.size :] = kv[:, 1, :, variant.out_size :] = torch.nan
    kv *= 2.7 if variant.cache.itemsize == 1 else 1
    size, features = max(tokens, default=1), {}
    if variant.has("softcap"):
        features["softcap"] = 3.0
    if variant.has("slopes"):  # most are slight, or far keys would not count
        features["slopes"] = torch.exp2(-3 - 14 * rand(len(lengths), variant.heads))
    if variant.has("sinks"):
        features["sinks"] = 1 + randn(variant.heads)
    if variant.has("tree"):
        features["tree"] = rand(len(lengths), size, size) < 0.5
    if variant.has("spans"):  # around each request's tokens; some overlap, or pass its last key
        counts, keys = (torch.tensor(x, device=device).view(-1, 1, 1) for x in (tokens, lengths))
        back = (rand(len(lengths), 3, 2) * 1.4 - 0.2) * (counts + 1)
        features["spans"] = (keys - back).clamp_min(0).int().sort().values
    if variant.has("causal"):
        features["are_causal"] = torch.arange(len(lengths), device=device) % 3 > 0
    if variant.has("calibrated"):
        features["calibration"] = int4_heads.random_calibration(*kv.shape[2:], device)
    stored = kv.to(variant.cache)
    for nth in map("kv".index, variant.int4):  # each head has a size of its own
        sizes = 0.2 + 0.3 * rand(*kv[:, nth].shape[:2], 1)
        int4_heads.store_rows(stored.view(torch.uint8)[:, nth], kv[:, nth] * sizes)
    stored = list(stored.split(list(lengths)))
    scale = 0.2 + 0.3 * rand(2, variant.kv_heads if variant.per_head else 1)
    return Problem(variant, q.to(variant.query), stored, tokens, scale, **features | changes)
