"""The gradients of flash attention, against float64 autograd of plain attention."""

import pytest
import torch
from support.flash_backward_problems import (
    DENSE,
    FLOAT,
    JOINED,
    MARGIN,
    MLA,
    MODIFIED,
    SHARED,
    VARIANTS,
    Problem,
)
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import BOUNDS
from support.mla_variants import BF16, FP16

import foveal

pytestmark = pytest.mark.usefixtures("fresh_calls")


def sizes_for(variant):
    """Return sizes that cross Q tiles and KV tiles. A GPU has larger tiles, and time for more."""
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
    assert given["v"].grad.max() <= 40 * given["q"].shape[2]  # no probability is more than 1


def test_offsets_pass_32_bits(kernel):
    problem = Problem(DENSE, [(3, 3)])
    given, memory = problem.arguments(), torch.empty(2**31 + 2**12, dtype=BF16, device=DEVICE)
    for nth, name in enumerate("qkv"):
        far = memory.as_strided(given[name].shape, (0, 2**30, 128, 1), 256 * nth)
        given[name] = far.copy_(given[name].detach()).detach().requires_grad_()
    problem.check(kernel, arguments=given)
