"""The masks of dropout, read from the output: independent, and repeatable from PyTorch's seed."""

import itertools
import math

import pytest
import torch
from support.flash_problems import fixed_config, random_problem
from support.flash_variants import DENSE, DROPOUT, DROPOUTS, FLOAT_MLA
from support.graphs import capture
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.mla_problems import assert_lse_close, assert_same
from support.mla_variants import BF16, each

import foveal

KEYS = 64 if INTERPRETING else 128
TOKENS = 200 if HAS_GPU else 64


def weights_call(backend, rate, requests=2, heads=2):
    """Gives [request, token, head, key] weights over their size without dropout."""
    if backend == "hopper":
        pytest.skip("the hopper back end declines it")
    q = torch.zeros(requests, TOKENS, heads, DROPOUT.size, dtype=BF16, device=DEVICE)
    k = q.new_zeros(requests, KEYS, 1, DROPOUT.size)
    v = torch.eye(KEYS, DROPOUT.v_size, dtype=BF16, device=DEVICE) * KEYS
    options = {"causal": False, "dropout": rate, "return_lse": True, "backend": backend}

    def call():
        with fixed_config(DROPOUT):
            out, _ = foveal.flash_attention(q, k, v[:, None].expand(requests, -1, 1, -1), **options)
        return out[..., :KEYS]

    return call


def assert_share(flags, share):
    """Within five standard deviations."""
    assert abs(flags.double().mean() - share) <= 5 * math.sqrt(share * (1 - share) / flags.numel())


def assert_independent(masks):
    for a, b in itertools.combinations(masks, 2):
        assert_share(a == b, 0.5)


@each([DROPOUT])
@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_rate_and_the_scale_of_what_is_kept(backend, variant, rate):
    weights = weights_call(backend, rate, 1, 2)()
    assert_share(weights == 0, rate)
    assert (weights[weights != 0] == torch.tensor(1 / (1 - rate), dtype=BF16).item()).all()


@each([DROPOUT])
def test_masks_are_independent(backend, variant):
    call = weights_call(backend, 0.5)
    first, second = call(), call()
    assert_independent([x[r, :, h] for x in (first, second) for r in (0, 1) for h in (0, 1)])
    for axis, step in itertools.product((1, 3), (1, 2, 4, 8, 16, 32)):
        pairs = first.movedim(axis, 0)[:64].unflatten(0, (-1, 2, step))
        assert_independent(pairs.unbind(1))


@each([DROPOUT])
def test_the_seed_repeats_a_mask_on_every_back_end(backend, variant):
    found = []
    for name, seed in ((backend, 5), (backend, 5), ("reference", 5), (backend, 6)):
        torch.manual_seed(seed)
        found.append(weights_call(name, 0.5, 1, 2)())
    assert_same(found[:2], found[1:3])
    assert_independent(found[2:])


@pytest.mark.gpu
@each([DROPOUT])
def test_each_replay_draws_a_mask(kernel, variant):
    call = weights_call(kernel, 0.5)  # it owns the inputs
    graph, weights = capture(call)
    masks = []
    for seed in (5, None, None, 5):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        masks.append(weights.clone())
    assert_independent(masks[:3])
    assert torch.equal(masks[0], masks[3])


@each([*DROPOUTS, FLOAT_MLA], [DROPOUTS[1]])
@pytest.mark.parametrize("rate", [1e-9, 1 - 2**-16])
def test_the_least_and_the_largest_rate(backend, variant, rate):
    """The LSE is that without dropout."""
    problem = random_problem(variant.lean, [(9, 40)], dropout=rate)
    _, lse = problem.check(backend)
    problem.dropout = 0.0
    assert_lse_close(lse, problem.expected()[1])


def test_a_rate_of_zero_leaves_the_generator_alone():
    problem = random_problem(DENSE, [(3, 9)])
    draws = []
    for calls in (0, 1):
        torch.manual_seed(1)
        for _ in range(calls):
            problem.attend("reference", dropout=0.0)
        draws.append(torch.rand(4, device=DEVICE))
    assert torch.equal(*draws)
