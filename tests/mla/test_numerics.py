"""mla_decode on values that are unlike normal random ones."""

import math
import re
from dataclasses import replace

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import assert_close, random_problem
from support.mla_stored import MXFP4
from support.mla_values import SPREADS
from support.mla_variants import (
    BF16,
    FN,
    FP8_QUERY,
    FP16_QUERY,
    HALF,
    PACKED,
    PAGED,
    RECORDS,
    TILE_CONFIGS,
    each,
)

ALL = [PAGED, FP16_QUERY, FP8_QUERY, *TILE_CONFIGS]
LONG = 131_072 if HAS_GPU else 512
DIGITS = 4.0 ** -torch.arange(9) * 128


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def with_scores(variant, scores, values):
    """One request whose keys score `scores` nats on every head, through the RoPE part.

    That holds the score's digits in base 4, which are exact in every format.
    """
    problem, scores = random_problem([0], variant), scores.to(DEVICE)
    keys = torch.zeros(len(scores), 576, device=DEVICE)
    keys[:, :512] = values
    digits = (scores.abs()[:, None] / DIGITS.to(DEVICE)).floor() % 4
    keys[:, 512:521] = digits * scores.sign()[:, None]
    q = torch.zeros(problem.q.shape, device=DEVICE)
    q[..., 512:521] = DIGITS.to(DEVICE)
    scales = {"q_scale": 1.0, "kv_scale": 1.0, "softmax_scale": 1.0}
    return problem.with_keys([keys], q=q.to(variant.query), **scales)


@each(ALL)
def test_with_scores_gives_those_scores(variant):
    scores = torch.linspace(-500, 500, 77, device=DEVICE)
    problem = with_scores(variant, scores, randn(77, 512))
    found = problem.scores(0)[0][..., : -variant.tokens]
    assert (found - scores[: -variant.tokens]).abs().max() < 2**-9


def check_split_and_unsplit(problem, backend):
    """Alone, a request is split over all CTAs. Repeated often enough, it lies within one."""
    variant, arguments, expected = problem.variant, problem.lay_out(), problem.expected()
    assert_close(problem.results(backend, arguments), expected)
    if variant.invariant:  # its chunks are the same in any batch
        return
    tiles = problem.plan(backend, arguments).tiles
    ctas, rows = map(int, re.search(r"(\d+) CTAs.* (\d+) rows", tiles).groups())
    count = math.ceil(ctas / math.ceil(variant.heads * variant.tokens / rows))
    if variant.kind == "ragged":  # it cannot share keys, so the longest stay in a few parts
        count = min(count, 2**29 // problem.keys[0].nbytes)
    result = problem.select([0] * count).results(backend)
    expected = [torch.cat([x] * count) for x in expected]
    assert_close(result, expected)


@each(ALL, [FP16_QUERY])
@pytest.mark.parametrize(("length", "gap"), [(LONG, 13)] + [(4096, 8), (LONG, 17)] * HAS_GPU)
def test_long_tail_under_one_peak(kernel, variant, length, gap):
    """The tail shares only some columns with the top key, so a lost probability shows."""
    scores = torch.zeros(length, device=DEVICE)
    values = torch.tensor([1.0, -1.0, 3.0, -3.0], device=DEVICE).repeat(length, 128)
    scores[0], values[0] = gap, 1.0
    check_split_and_unsplit(with_scores(variant, scores, values), kernel)


@pytest.mark.gpu
@each(ALL)
def test_long_sum_of_equal_values(kernel, variant):
    value = 1.5 if variant.cache == MXFP4 else 1.125
    check_split_and_unsplit(with_scores(variant, torch.zeros(LONG), value), kernel)


@each(ALL, [FP8_QUERY, PACKED])
def test_needle(backend, variant):
    length = LONG if backend != "reference" else 512
    scores = torch.zeros(length)
    scores[length * 2 // 3] = math.log(length) + 3
    problem = with_scores(variant, scores, randn(length, 512))
    if HAS_GPU and backend != "reference":  # unsplit, all that came before the needle must decay
        check_split_and_unsplit(problem, backend)
    else:
        problem.check(backend)


@each(ALL, [FP16_QUERY])
@pytest.mark.parametrize("spread", SPREADS)
def test_error_does_not_depend_on_the_spread(kernel, variant, spread):
    length = 4096 if HAS_GPU else 130
    problem = with_scores(variant, SPREADS[spread](length), randn(length, 512))
    check_split_and_unsplit(problem, kernel)


@each([x for x in ALL if x.query == BF16], [PAGED, HALF])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_any_finite_starting_maximum(backend, variant, sign):
    problem = with_scores(variant, sign * (1 + torch.arange(200) % 7.0), randn(512))
    gain, shape = float(torch.tensor(1e33).to(BF16)), problem.q.shape[:2]
    peak = torch.full(shape, 7.0 if sign > 0 else -1.0, dtype=torch.float64, device=DEVICE)
    values = problem.key_values()[0][0, :512].expand(*shape, 512)
    assert_close(replace(problem, q=problem.q * gain).decode(backend), (values, peak * gain))


@each([x for x in ALL if x.query in (BF16, FN)], [PAGED, RECORDS, PACKED])
@pytest.mark.parametrize("gain", [1e7, 1e-9, 1e-30])
def test_values_outside_the_range_of_float16(backend, variant, gain):
    """The query grows by `gain`, and the keys shrink by it."""
    problem = random_problem([5, 500, 129, 0] if HAS_GPU else [5, 70], variant)
    if variant.query == FN:
        problem.q_scale *= gain
    else:
        problem.q *= gain
    if variant.cache == FN:
        problem.kv_scale /= gain
    else:
        problem = problem.with_keys([k / gain for k in problem.key_values()])
    problem.check(backend)


@each(ALL, [PAGED])
def test_peaked_rows(backend, variant):
    random_problem([300, 70], variant, q_gain=8).check(backend)


@each([x for x in ALL if x.query != FN], [PAGED, RECORDS])
def test_outlier_channels_and_heads(backend, variant):
    problem = random_problem([300, 70], variant)
    problem.q[:, :, 100] *= 3000
    problem.q[:, 4] *= 1e-4
    problem.q[:, 5] = 0
    keys = problem.key_values()
    for k in keys:
        k[:, 100], k[:, 7] = 2.0**-9, 448
    problem.with_keys(keys).check(backend)


@each(ALL, [FP8_QUERY])
@pytest.mark.parametrize("softmax_scale", [0.05, -0.05, 0.0, 1])
def test_each_scale_applies_once(backend, variant, softmax_scale):
    problem = random_problem([300 if HAS_GPU else 9, 70], variant, q_gain=0.1)
    replace(problem, q_scale=0.3, kv_scale=1.7, softmax_scale=softmax_scale).check(backend)


@each(ALL, [FP16_QUERY, RECORDS])
def test_small_latent_beside_large_rope(backend, variant):
    keys = torch.cat([0.01 * randn(LONG // 16, 512), randn(LONG // 16, 64)], 1)
    random_problem([0], variant).with_keys([keys], kv_scale=1.0).check(backend)
