"""The gradients of flash attention, against float64 autograd of plain attention."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
from foveal.prefill.backward import ladder
from support import plain_attention
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import BOUNDS, offsets
from support.mla_variants import BF16, FP16

import foveal
from foveal.backends.reference.flash import kept
from foveal.ops.flash import FLASH_ATTENTION_BACKWARD, draw_seed

pytestmark = pytest.mark.usefixtures("fresh_calls")

FP32 = torch.float32
LEAVES = "q", "k", "k_rope", "v", "sinks"
MARGIN = 2  # a ragged batch's rows of no request, at either end


class Variant(NamedTuple):
    """Tests that launch kernels keep to the table below, because a binary takes seconds."""

    size: int
    v_size: int
    dtype: torch.dtype = BF16
    features: str = ""  # of "ragged lse softcap slopes sinks dropout"
    rope: int = 0
    group: int = 1
    kv_heads: int = 1
    shares: int = 1  # of a group, whatever the batch and the device

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        flags = [f"rope{self.rope}"] * (self.rope > 0) + ["shared"] * (self.shares > 1)
        return "-".join([f"{self.size}x{self.v_size}", dtype, *self.features.split(), *flags])

    def has(self, feature):
        return feature in self.features.split()


VARIANTS = [
    DENSE := Variant(128, 128, group=2),
    MLA := Variant(192, 128, features="ragged", rope=64, kv_heads=2),
    JOINED := Variant(160, 128, FP16, "lse softcap"),
    WIDE := Variant(256, 256),
    MODIFIED := Variant(80, 40, FP16, "ragged lse softcap slopes sinks", group=2),
    SHARED := Variant(40, 24, BF16, "lse sinks", rope=8, group=4, kv_heads=2, shares=2),
    DROPOUT := Variant(256, 256, features="dropout", group=2),
    FLOAT := Variant(128, 128, FP32, "ragged lse"),
    FLOAT_MODIFIED := Variant(24, 8, FP32, "ragged slopes sinks dropout", rope=8, kv_heads=2),
]


class Problem:
    """Tensors on the CPU, with one axis for the tokens or keys of all requests."""

    def __init__(self, variant, sizes, **options):
        """`sizes` are each request's tokens and keys."""
        self.variant, self.requests, self.heads = (
            variant,
            len(sizes),
            variant.group * variant.kv_heads,
        )
        margin = MARGIN * variant.has("ragged")
        self.edges = [offsets([size[axis] for size in sizes], margin) for axis in (0, 1)]

        def rows(axis, *shape, dtype=variant.dtype):
            x = torch.randn(self.edges[axis][-1] + margin, *shape)
            x[:margin] = x[len(x) - margin :] = torch.nan
            return x.to(dtype)

        self.leaves = {
            "q": rows(0, self.heads, variant.size),
            "k": rows(1, variant.kv_heads, variant.size - variant.rope),
            "v": rows(1, variant.kv_heads, variant.v_size),
        }
        if variant.rope:
            self.leaves["k_rope"] = rows(1, variant.rope)
        if variant.has("sinks"):
            self.leaves["sinks"] = 1 + torch.randn(self.heads)
        self.grads = [rows(0, self.heads, variant.v_size), rows(0, self.heads, dtype=FP32)]
        self.grads[1] *= variant.has("lse")
        self.slopes = torch.exp2(-3 - 6 * torch.rand(len(sizes), self.heads))
        self.options = {
            "softmax_scale": variant.size**-0.5,
            "causal": True,
            "softcap": 3.0 if variant.has("softcap") else None,
            "dropout": 0.3 * variant.has("dropout"),
            **options,
        }

    def placed(self, x, device=DEVICE):
        """In the shape that the call takes."""
        x = x.to(device, copy=True)
        if self.variant.has("ragged") or x.ndim == 1:
            return x
        return x.unflatten(0, (self.requests, len(x) // self.requests))

    def arguments(self, device=DEVICE):
        given = {name: self.placed(x, device).requires_grad_() for name, x in self.leaves.items()}
        if self.variant.has("ragged"):
            tokens, keys = (torch.tensor(x, dtype=torch.int32, device=device) for x in self.edges)
            given["batch"] = foveal.Batch.ragged(keys, q_indptr=tokens)
        if self.variant.has("slopes"):
            given["alibi_slopes"] = self.slopes.to(device)
        return given | self.options | {"return_lse": self.variant.has("lse")}

    def gradients(self, backend, arguments=None, function=foveal.flash_attention, device=DEVICE):
        """They start as NaN."""
        variant, given, run = (
            self.variant,
            arguments or self.arguments(device),
            FLASH_ATTENTION_BACKWARD._run,
        )
        if backend == "hopper" and (variant.dtype == FP32 or variant.has("dropout")):
            pytest.skip("the hopper back end declines it")

        def dirty(tensors, *others):
            for x in tensors[-len(LEAVES) :]:
                if x is not None:
                    x.fill_(torch.nan)
            return run(tensors, *others)

        torch.manual_seed(1)
        results = function(**given, backend=backend)
        grads = [self.placed(x, device) for x in self.grads[: 1 + variant.has("lse")]]
        shares = mock.patch.object(ladder, "shares", return_value=variant.shares)
        with shares, mock.patch.object(FLASH_ATTENTION_BACKWARD, "_run", dirty):
            found = torch.autograd.grad(results, [given[name] for name in self.leaves], grads)
        pairs = zip(self.leaves.items(), found, strict=True)
        return {name: grad.cpu().reshape(x.shape) for (name, x), grad in pairs}

    def _plain(self, leaves, request, tokens, keys):
        q, k, v, options = leaves["q"][tokens], leaves["k"][keys], leaves["v"][keys], self.options
        if "k_rope" in leaves:
            k = torch.cat([k, leaves["k_rope"][keys, None].expand(-1, k.shape[1], -1)], 2)
        gains, rate = 1, options["dropout"]
        if rate:
            torch.manual_seed(1)
            place = request, self.heads, torch.arange(len(q)), torch.arange(-len(k), 0)
            gains = kept(draw_seed(DEVICE).cpu(), rate, *place).transpose(0, 1).to(q.dtype)
            gains /= 1 - rate
        return plain_attention.attend(
            q, k, v, options["softmax_scale"], options["causal"], options.get("window", (-1, -1)),
            options["softcap"], self.slopes[request] if self.variant.has("slopes") else None,
            leaves.get("sinks"), gains=gains, dtype=q.dtype,
        )  # fmt: skip

    def expected(self, dtype):
        """The gradients, and for each sink the norm of the products that are summed to its own."""
        leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in self.leaves.items()}
        spans = (map(slice, edges, edges[1:]) for edges in self.edges)
        squares = torch.zeros(self.heads)
        for request, (tokens, keys) in enumerate(zip(*spans, strict=True)):
            out, lse = self._plain(leaves, request, tokens, keys)
            grad_out, grad_lse = (x[tokens].to(dtype) for x in self.grads)
            ((out * grad_out).sum() + (lse * grad_lse).sum()).backward()
            if "sinks" in leaves:
                products = torch.cat([out * grad_out, grad_lse[..., None]], 2)
                squares += (
                    (products * (leaves["sinks"] - lse).exp()[..., None]).square().sum((0, 2))
                )
        return {name: x.grad.double() for name, x in leaves.items()}, squares.detach().sqrt()

    def assert_close(self, found):
        """Each row is within the forward pass's bound, or twice PyTorch's error in that dtype.

        A row's terms may cancel, so its error counts against no less than the mean row's norm.
        """
        dtype = self.variant.dtype
        (exact, sink_norms), (rounded, _) = self.expected(torch.float64), self.expected(dtype)
        for name, grad in found.items():
            assert grad.dtype == self.leaves[name].dtype and grad.isfinite().all(), name
            if name == "sinks":
                assert ((grad - exact[name]).abs() <= BOUNDS[dtype] * sink_norms).all()
            elif not exact[name].any():
                assert not grad.any(), name
            else:
                norms = exact[name].norm(dim=-1)
                norms = norms.clamp_min(norms[norms > 0].mean())
                ours, theirs = (
                    ((x - exact[name]).norm(dim=-1) / norms).max() for x in (grad, rounded[name])
                )
                assert ours <= max(BOUNDS[dtype], 2 * theirs), name
                assert not grad[self.leaves[name].isnan()].any(), name

    def check(self, backend, **keywords):
        found = self.gradients(backend, **keywords)
        self.assert_close(found)
        return found


def sizes_for(variant):
    """They cross tiles and blocks. A GPU has larger ones, and time for more."""
    if variant.has("ragged"):
        return [(70, 90), (0, 5), (3, 0), (20, 9)] + [(700, 700), (129, 513)] * HAS_GPU
    return [(300, 421)] * 2 if HAS_GPU else [(13, 20)] * 2 if variant == SHARED else [(66, 75)]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_variants(backend, variant, scratches):
    Problem(variant, sizes_for(variant)).check(backend)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((130, 130), {}),
        ((40, 70), {"causal": False}),
        ((40, 150), {"window": (9, 0)}),
        ((140, 40), {"causal": False, "window": (3, 20)}),
        ((70, 100), {"causal": False, "window": (-1, 0), "softmax_scale": -0.1}),
        ((100, 70), {"causal": False, "window": (33, -1)}),
        ((33, 33), {"softmax_scale": 0.0}),
    ],
    ids=str,
)
def test_masks_and_scales(backend, size, options):
    scale = 4 if HAS_GPU else 1
    Problem(FLOAT, [(size[0] * scale, size[1] * scale)], **options).check(backend)


def test_rows_that_take_no_part_get_zeros(backend):
    """Whatever the gradient of an LSE of -inf, which may well be NaN."""
    problem = Problem(FLOAT, [(9, 4), (2, 30)], window=(3, 0))
    blind, unseen = slice(MARGIN, MARGIN + 5), slice(MARGIN + 4, MARGIN + 29)
    problem.grads[1][blind] = torch.nan
    found = problem.check(backend)
    assert not any(x.any() for x in (found["q"][blind], found["k"][unseen], found["v"][unseen]))


@pytest.mark.parametrize("variant", [MLA, SHARED], ids=str)
@pytest.mark.parametrize("size", [(0, 5), (5, 0), (0, 0)], ids=str)
def test_without_tokens_or_keys(backend, variant, size):
    Problem(variant, [size]).check(backend)


def test_infinite_sinks_have_no_gradient(backend):
    problem = Problem(MODIFIED, [(9, 4)])
    problem.leaves["sinks"] = torch.tensor([-torch.inf, torch.inf])
    found = problem.gradients(backend)
    assert all(x.isfinite().all() for x in found.values())
    assert found["q"][:, 0].any() and not found["q"][:, 1].any() and not found["sinks"].any()


def test_small_weights_survive_in_float16(backend):
    """One key takes nearly all of the weight, and the others have under 2**-20 each."""
    problem = Problem(JOINED, [(2, 40)], causal=False, softcap=100.0, softmax_scale=1.0)
    q, k = problem.leaves["q"].zero_(), problem.leaves["k"].mul_(0.1)
    q[..., 0], k[0, :, 0] = 1, 15
    problem.grads[0] *= 2**12  # as loss scaling does
    found, exact = problem.gradients(backend)["v"], problem.expected(torch.float64)[0]["v"]
    assert ((found - exact).norm(dim=-1) <= BOUNDS[FP16] * exact.norm(dim=-1)).all()


def test_inputs_may_be_views(backend):
    problem = Problem(DENSE, [(9, 9)] * 2)
    given = problem.arguments()
    packed = torch.cat([given[name].transpose(1, 2) for name in "qkv"], 1).transpose(1, 2)
    given |= dict(zip("qkv", packed.split([2, 1, 1], 2), strict=True))
    problem.check(backend, arguments=given)


@pytest.mark.parametrize("axes", [(), (3,), (0, 1), (2, 3)], ids=str)
def test_the_output_gradient_may_be_expanded(backend, axes):
    """It varies along these axes alone."""
    problem = Problem(DENSE, [(9, 9)] * 2)
    given, shape = problem.arguments(), (2, 9, 2, 128)
    own = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    grad_out = torch.randn(own, dtype=BF16, device=DEVICE).expand(shape)
    out, leaves = foveal.flash_attention(**given, backend=backend), [given[name] for name in "qkv"]
    found = torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
    expected = torch.autograd.grad(out, leaves, grad_out.contiguous())
    assert all(map(torch.equal, found, expected)) and all(x.any() for x in found)


@pytest.mark.parametrize("gain", [300, 20000])
def test_large_scores_leave_gradients_finite(backend, gain):
    given = Problem(DENSE, [(40, 40)]).arguments()
    for name in "qk":
        given[name] = (given[name].detach() * gain).requires_grad_()
    foveal.flash_attention(**given, backend=backend).sum().backward()
    assert all(given[name].grad.isfinite().all() for name in "qkv")
    assert given["v"].grad.max() <= 40 * given["q"].shape[2]  # no weight is more than 1


def test_offsets_pass_32_bits(kernel):
    problem = Problem(DENSE, [(3, 3)])
    given, memory = problem.arguments(), torch.empty(2**31 + 2**12, dtype=BF16, device=DEVICE)
    for nth, name in enumerate("qkv"):
        far = memory.as_strided(given[name].shape, (0, 2**30, 128, 1), 256 * nth)
        given[name] = far.copy_(given[name].detach()).detach().requires_grad_()
    problem.check(kernel, arguments=given)
