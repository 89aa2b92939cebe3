"""Hopper's own backward kernel, in which the KV tiles take turns to add to dQ."""

import pytest
import torch
from support.flash_backward_problems import (
    DENSE,
    MARGIN,
    NARROW,
    ON_HOPPER,
    PADDED,
    RAGGED,
    Problem,
)
from support.machine import IS_HOPPER

import foveal
from foveal.backends.hopper import flash_backward
from foveal.ops.flash import FLASH_ATTENTION_BACKWARD

pytestmark = [
    pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90"),
    pytest.mark.usefixtures("scratches"),
]


@pytest.mark.parametrize("variant", ON_HOPPER, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False},
        {"window": (9, 0)},
        {"window": (200, 0)},
        {"causal": False, "window": (70, 130), "softmax_scale": -0.1},
        {"causal": False, "window": (33, -1)},
        {"softmax_scale": 0.0},
    ],
    ids=str,
)
def test_masks_and_scales(variant, options):
    """Some Q tiles see no KV tile, and some KV tiles no Q tile."""
    if variant.has("ragged"):
        batches = [[(70, 90), (0, 5), (3, 0), (400, 130), (129, 513), (640, 640)]]
    else:
        batches = [[(300, 701)] * 2, [(577, 258)]]
    for sizes in batches:
        Problem(variant, sizes, **options).check("hopper")


def test_rows_that_take_no_part_get_zeros():
    problem = Problem(RAGGED._replace(features="ragged lse"), [(200, 4), (2, 300)], window=(3, 0))
    blind, unseen = slice(MARGIN, MARGIN + 196), slice(MARGIN + 4, MARGIN + 299)
    problem.grads[1][blind] = torch.nan
    found = problem.check("hopper")
    assert not any(x.any() for x in (found["q"][blind], found["k"][unseen], found["v"][unseen]))


def test_the_keys_that_pad_a_tile_overflow_nothing():
    """A row's delta is past float16's range, though no true dS is."""
    problem = Problem(PADDED, [(70, 70)], causal=False)
    problem.leaves["q"] *= 0.01
    problem.leaves["v"].fill_(500)
    problem.grads[0].fill_(500)
    assert all(x.isfinite().all() for x in problem.gradients("hopper").values())


@pytest.mark.parametrize("ctas", [1, 3, 1000])
def test_the_bits_do_not_depend_on_how_many_ctas_run(ctas, monkeypatch):
    """With more than fit the GPU, some start only once the others have done all the work."""
    problem, launch = Problem(NARROW, [(900, 900), (300, 1100)]), flash_backward.Launch
    expected = problem.check("hopper")

    def resized(kernel, usual, *others):
        is_main = kernel is flash_backward.flash_backward_kernel
        return launch(kernel, ctas if is_main else usual, *others)

    monkeypatch.setattr(flash_backward, "Launch", resized)
    FLASH_ATTENTION_BACKWARD.forget()
    assert all(map(torch.equal, problem.gradients("hopper").values(), expected.values()))


@pytest.mark.parametrize("window", [(-1, -1), (700, 0)], ids=str)
def test_a_full_gpu_agrees_with_portable_and_repeats_its_bits(window):
    """Two streams compete for the SMs, so that the CTAs come in another order each time."""
    q, k, v, grad_out = (
        torch.randn(2, 3000, heads, 128, dtype=DENSE.dtype, device="cuda", requires_grad=True)
        for heads in (32, 16, 16, 32)
    )

    def gradients(backend):
        out = foveal.flash_attention(q, k, v, window=window, backend=backend)
        return torch.autograd.grad(out, (q, k, v), grad_out)

    first, streams, found = gradients("hopper"), [torch.cuda.Stream() for _ in range(2)], []
    for ours, theirs in zip(first, gradients("portable"), strict=True):
        assert (ours.float() - theirs).norm() <= 2**-7 * theirs.float().norm()
    torch.cuda.synchronize()
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            found.append(gradients("hopper"))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, each, first)) for each in found)
