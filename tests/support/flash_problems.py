"""Problems for flash attention: logical tensors, laid out in memory, and what they must give."""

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
from foveal.backends.portable import flash as portable
from foveal.backends.reference.flash import kept
from foveal.ops.flash import FLASH_ATTENTION
from support import plain_attention
from support.flash_variants import FP32, Variant
from support.machine import DEVICE, IS_HOPPER
from support.mla_problems import (
    BOUNDS,
    FP8_CORES_BOUND,
    assert_lse_close,
    assert_rows_close,
    index,
    offsets,
)
from support.mla_variants import BF16, FP16
from support.ops import cached_apart, record_of


@contextlib.contextmanager
def fixed_config(variant):
    """Give any batch the variant's tile config, so that each test runs a known binary."""
    choose = portable.choose

    def halve(x, target):
        return choose(x, target._replace(num_sms=2**30))

    with (
        cached_apart(FLASH_ATTENTION, (variant.halved, variant.short_loop)),
        mock.patch.object(portable, "choose", halve if variant.halved else portable._largest),
        mock.patch("foveal.backends.hopper.flash._prefers_short", lambda *_: variant.short_loop),
    ):
        yield


def dirty_results(op):
    """Within this context, the op's results start as NaN, whoever allocates them."""
    run = op._run

    def dirty(call, *others):
        values = op.schema.flatten(call)
        for at in op.schema.results:
            if values[at] is not None:
                values[at].fill_(torch.nan)
        return run(call, *others)

    return mock.patch.object(op, "_run", dirty)


class Arguments(NamedTuple):
    q: object
    k: object
    v: object
    batch: foveal.Batch | None
    k_rope: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    seed: torch.Tensor | None  # stands in for the one that the call draws

    def tensors(self):
        parts = [(x.data, x.scale) if isinstance(x, foveal.Quantized) else [x] for x in self[:3]]
        indices = self.batch._indices if self.batch else ()
        return [x for x in itertools.chain(*parts, indices, self[4:]) if x is not None]


@dataclass
class Problem:
    """Results are `(out,)` or `(out, lse)`, with one axis for the tokens of all requests."""

    variant: Variant
    sizes: list  # each request's tokens and keys
    q: torch.Tensor  # [tokens, heads, size] in float32, and rounded to the dtype on each use
    k: torch.Tensor  # all heads take their `k_rope` from the first
    v: torch.Tensor
    scales: list  # of q, k and v, if they are FP8
    softmax_scale: float | None = None
    causal: bool = True
    window: tuple | None = None
    softcap: float | None = None
    slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    dropout: float = 0.0
    seed: int = 0x1234_5678_9ABC_DEF1
    padding: tuple = (2, 3)  # a ragged batch's tokens and keys of no request, in front and behind

    def spans(self, axis, first=0):
        """Return a slice for each request's tokens (axis 0) or keys (axis 1)."""
        edges = offsets([size[axis] for size in self.sizes], first)
        return list(map(slice, edges, edges[1:]))

    @property
    def margins(self):
        return self.padding if self.variant.ragged else (0, 0)

    def rows(self, request):
        """Return the request's slice of the results."""
        return self.spans(0, self.margins[0])[request]

    def neutral(self):
        """Return the problem with values for its score modifiers that change next to nothing."""
        slopes = None if self.slopes is None else self.slopes * 0
        sinks = None if self.sinks is None else self.sinks - torch.inf
        return replace(self, softcap=self.softcap and 1e6, slopes=slopes, sinks=sinks)

    def _stored(self, x, axis, poison, device):
        variant, fill, size = self.variant, torch.nan if poison else 0.0, x.shape[-1]
        x = pad(x, (0, 0, 0, 0, *self.margins), value=fill)
        if not variant.ragged:
            x = x.unflatten(0, (len(self.sizes), self.sizes[0][axis] if self.sizes else 5))
        whole = pad(x, (variant.offset, 16 * poison, 0, 0, poison, poison), value=fill)
        whole = whole.to(variant.dtype).to(device)
        return whole.narrow(-3, int(poison), x.shape[-3]).narrow(-1, variant.offset, size)

    def lay_out(self, poison=True, device=DEVICE):
        """With poison, NaN lies around the inputs and after each row. Else they are contiguous."""
        variant, batch, k_rope = self.variant, None, None
        stored, own = (
            partial(self._stored, poison=poison, device=device),
            variant.size - variant.rope,
        )
        qkv = stored(self.q, 0), stored(self.k[..., :own], 1), stored(self.v, 1)
        if variant.is_fp8:
            qkv = map(foveal.Quantized, qkv, (x.to(device, copy=True) for x in self.scales))
        if variant.rope:
            k_rope = stored(self.k[:, :1, own:], 1).squeeze(-2)
        if variant.ragged:
            q_indptr, kv_indptr = (
                index(offsets([size[axis] for size in self.sizes], self.padding[0]), device)
                for axis in (0, 1)
            )
            batch = foveal.Batch.ragged(kv_indptr, q_indptr=q_indptr)
        seed = torch.tensor([self.seed]) if self.dropout else None
        others = (
            x if x is None else x.to(device, copy=True) for x in (self.slopes, self.sinks, seed)
        )
        return Arguments(*qkv, batch, k_rope, *others)

    def _oracle(self, request, tokens, keys, dtype):
        variant, own = self.variant, self.variant.size - self.variant.rope
        parts = self.q[tokens], self.k[keys], self.v[keys]
        q, k, v = (x.to(variant.dtype).double() for x in parts)
        k[:, 1:, own:] = k[:, :1, own:]
        for x, scale in zip((q, k, v), self.scales, strict=False):
            scale = scale.expand(len(self.sizes), variant.kv_heads)[request]
            x.unflatten(1, (variant.kv_heads, -1)).mul_(scale[:, None, None])
        slopes, gains = self.slopes, 1
        if slopes is not None:
            slopes = slopes.expand(len(self.sizes), -1)[request]
        if self.dropout:
            place = request, variant.heads, torch.arange(len(q)), torch.arange(-len(k), 0)
            is_kept = kept(torch.tensor([self.seed]), self.dropout, *place).transpose(0, 1)
            gains = is_kept.to(dtype) / (1 - self.dropout)
        scale = variant.size**-0.5 if self.softmax_scale is None else self.softmax_scale
        options = self.causal, self.window or (-1, -1), self.softcap, slopes, self.sinks
        return plain_attention.attend(q, k, v, scale, *options, gains=gains, dtype=dtype)

    def expected(self, dtype=torch.float64):
        """Plain attention on the dequantised inputs, and its LSE."""
        out = self.q.new_zeros(*self.q.shape[:2], self.variant.v_size, dtype=torch.float64)
        lse = torch.full_like(out[..., 0], -torch.inf)
        with self.q.device:
            for request, (rows, keys) in enumerate(zip(self.spans(0), self.spans(1), strict=True)):
                out[rows], lse[rows] = self._oracle(request, rows, keys, dtype)
        margins = 0, 0, *self.margins
        return pad(out, (0, 0, *margins)), pad(lse, margins, value=-torch.inf)

    def call(self, function, backend, arguments=None, **options):
        variant, given = self.variant, (arguments or self.lay_out())._asdict()
        if backend == "hopper" and not variant.on_hopper:
            pytest.skip("the hopper back end declines it")
        if variant.out and "out" not in options:
            q = given["q"].data
            given["out"] = q.new_empty(*q.shape[:-1], variant.v_size, dtype=variant.out)
        names = "softmax_scale", "causal", "window", "softcap", "dropout"
        given |= {name: getattr(self, name) for name in names} | {"return_lse": variant.has("lse")}
        seed = given.pop("seed")
        draw = mock.patch("foveal.ops.flash.draw_seed", lambda device: seed)
        with fixed_config(variant), contextlib.nullcontext() if seed is None else draw:
            return function(backend=backend, **given | options)

    def attend(self, backend, arguments=None, function=foveal.flash_attention, **options):
        result = self.call(function, backend, arguments, **options)
        result = result if isinstance(result, tuple) else [result]
        return tuple(x if self.variant.ragged else x.flatten(0, 1) for x in result)

    def plan(self, backend, arguments=None, **options):
        plan = partial(foveal.plan, foveal.flash_attention)
        return self.call(plan, backend, arguments, **options)

    def record(self):
        """Return the op's record for this problem, with its tensors on the CPU."""
        return record_of(lambda: self.attend("auto", self.lay_out(device="cpu")))

    def program(self, backend, target):
        record = self.record()
        with fixed_config(self.variant):
            return FLASH_ATTENTION.program(record, backend, target)

    def bound(self, exact):
        """Only Hopper has FP8 products. Elsewhere P is float16 when the values are FP8."""
        variant = self.variant
        if variant.is_fp8:
            return FP8_CORES_BOUND if IS_HOPPER else max(BOUNDS[variant.out or BF16], BOUNDS[FP16])
        if variant.dtype != FP32 or not exact.numel():
            return BOUNDS[variant.dtype]
        errors = (self.expected(FP32)[0] - exact).norm(dim=-1) / exact.norm(dim=-1)
        return max(BOUNDS[FP32], 2 * errors.nan_to_num(0, 0).max().item())  # PyTorch's own

    def assert_close(self, result, expected=None, rows=...):
        variant, (out, *lse), (exact, exact_lse) = self.variant, result, expected or self.expected()
        assert out.dtype == (variant.out or BF16 if variant.is_fp8 else variant.dtype)
        assert_rows_close(out[rows], exact[rows], self.bound(exact))
        assert len(lse) == variant.has("lse")
        if lse:
            assert_lse_close(lse[0][rows], exact_lse[rows])

    def check(self, backend, arguments=None, **options):
        with dirty_results(FLASH_ATTENTION):
            result = self.attend(backend, arguments, **options)
        self.assert_close(result)
        return result


def random_problem(variant, sizes, q_gain=1.0, device=DEVICE, **changes):
    """`sizes` are (tokens, keys). In a dense batch, every request has those of the first."""
    sizes = list(sizes if variant.ragged else sizes[:1] * len(sizes))
    tokens, keys = (sum(size[axis] for size in sizes) for axis in (0, 1))
    randn, rand = (partial(draw, device=device) for draw in (torch.randn, torch.rand))
    spread, scales = 1.0, []
    if variant.is_fp8:
        shape = [len(sizes)] * ("requests" in variant.scales)
        shape.append(variant.kv_heads if "heads" in variant.scales else 1)
        spread, scales = 2.7, [0.2 + 0.3 * rand(shape) for _ in "qkv"]
    q = randn(tokens, variant.heads, variant.size) * spread * q_gain
    k, v = (randn(keys, variant.kv_heads, size) * spread for size in variant[:2])
    if variant.v_size == 8:  # or in some of many rows, all columns would cancel at once
        v[..., 0] = 1
    features = {
        "softcap": 3.0,
        "slopes": torch.exp2(-3 - 14 * rand(len(sizes), variant.heads)),  # far keys count in most
        "sinks": 1 + randn(variant.heads),
        "dropout": 0.3,
    }
    features = {name: value for name, value in features.items() if variant.has(name)}
    return Problem(variant, sizes, q, k, v, scales, **features | changes)


def batches(variant, sizes, copies=1, **changes):
    """Yield one ragged problem with all these sizes, or a dense one of `copies` for each size."""
    for some in [sizes] if variant.ragged else ([size] * copies for size in sizes):
        yield random_problem(variant, some, **changes)


def check_sizes(backend, variant, sizes, copies=1, **changes):
    for problem in batches(variant, sizes, copies, **changes):
        problem.check(backend)
