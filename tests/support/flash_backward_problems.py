"""Problems for flash attention's gradients, checked by float64 autograd of plain attention."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import foveal
from foveal.backends.portable.flash_backward import arguments
from foveal.backends.reference.flash import kept
from foveal.ops.flash import FLASH_ATTENTION_BACKWARD, draw_seed
from support import plain_attention
from support.flash_problems import dirty_results
from support.machine import DEVICE, IS_HOPPER
from support.mla_problems import BOUNDS, offsets
from support.mla_variants import BF16, FP16

FP32 = torch.float32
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
    head_splits: int = 1  # the CTAs that share a KV tile's heads, whatever the batch and the device

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        flags = [f"rope{self.rope}"] * (self.rope > 0) + ["shared"] * (self.head_splits > 1)
        return "-".join([f"{self.size}x{self.v_size}", dtype, *self.features.split(), *flags])

    def has(self, feature):
        return feature in self.features.split()


VARIANTS = [
    DENSE := Variant(128, 128, group=2),
    MLA := Variant(192, 128, features="ragged", rope=64, kv_heads=2),
    JOINED := Variant(160, 128, FP16, "lse softcap"),
    WIDE := Variant(256, 256),
    MODIFIED := Variant(80, 40, FP16, "ragged lse softcap slopes sinks", group=2),
    SHARED := Variant(40, 24, BF16, "lse sinks", rope=8, group=4, kv_heads=2, head_splits=2),
    DROPOUT := Variant(256, 256, features="dropout", group=2),
    FLOAT := Variant(128, 128, FP32, "ragged lse"),
    FLOAT_MODIFIED := Variant(24, 8, FP32, "ragged slopes sinks dropout", rope=8, kv_heads=2),
]


# Those for which hopper has a kernel of its own.
ON_HOPPER = [
    DENSE,
    RAGGED := Variant(128, 128, BF16, "ragged lse sinks", group=4, kv_heads=2, head_splits=2),
    NARROW := Variant(64, 64, FP16, "ragged", group=3, kv_heads=2),
    PADDED := Variant(96, 40, FP16, "lse", kv_heads=3),
    Variant(56, 80),
]


def hopper_at_any_length():
    """Tests use `fresh_calls`, so that no call is cached under this."""
    return mock.patch("foveal.backends.hopper.flash_backward._LEAST_LENGTH", 0)


@contextlib.contextmanager
def fixed_head_splits(variant):
    """Give any batch the variant's head splits, and on hopper the kernel of long requests."""
    splits = mock.patch.object(arguments, "_head_splits", return_value=variant.head_splits)
    with splits, hopper_at_any_length() if IS_HOPPER else contextlib.nullcontext():
        yield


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
        """Return a copy on the device, in the shape that the call takes."""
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
        """Return the gradients by name. They start as NaN."""
        variant, given = self.variant, arguments or self.arguments(device)
        if backend == "hopper" and (variant.dtype == FP32 or variant.has("dropout")):
            pytest.skip("the hopper back end declines it")

        torch.manual_seed(1)
        results = function(**given, backend=backend)
        grads = [self.placed(x, device) for x in self.grads[: 1 + variant.has("lse")]]
        with fixed_head_splits(variant), dirty_results(FLASH_ATTENTION_BACKWARD):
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
        """Return the gradients, and for each sink the norm of the terms of its gradient."""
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
