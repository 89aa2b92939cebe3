"""paged_attention on values that are unlike normal random ones."""

import math
import re
from dataclasses import replace

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.mla_variants import BF16, FN, each
from support.paged_problems import random_problem
from support.paged_variants import (
    BOTH_KERNELS,
    DECODE,
    FNUZ_CACHE,
    FP8_DECODE,
    FP8_PREFILL,
    MODIFIED,
    PLAIN,
    PREFILL,
    TREES,
    VARIANTS,
    WIDE_HEADS,
)

LONG = 131_072 + 77 if HAS_GPU else 200
# Copies of a request share their pages, and larger pages keep the table small.
LONG_SUMS = [*PLAIN, FP8_DECODE, TREES[1], WIDE_HEADS, FP8_PREFILL]


def with_scores(variant, scores, values):
    """One request of nearly a whole Q tile, whose keys score about `scores` nats on every head."""
    variant = variant.with_heads(4, 1)
    problem = random_problem([0], variant, [variant.rows * 7 // 32]).neutral()
    q = torch.zeros(problem.q.shape, device=DEVICE)
    kv = torch.zeros(len(scores), 2, variant.kv_heads, variant.size, device=DEVICE)
    q[..., 0], kv[:, 0, :, 0], kv[:, 1] = 1, scores[:, None], values[..., None, :]
    scales = {"q_scale": 1.0, "kv_scale": torch.ones_like(problem.kv_scale), "softmax_scale": 1.0}
    return replace(problem, q=q.to(variant.query), kv=[kv.to(variant.cache)], **scales)


def check_split_and_unsplit(problem, kernel):
    """Alone, a request is split over all CTAs. With a copy for each, it is one long sum."""
    arguments, expected = problem.lay_out(), problem.expected()
    problem.assert_close(problem.attend(kernel, arguments), expected)
    if HAS_GPU:
        count = int(re.match(r"(\d+) CTAs", problem.plan(kernel, arguments).tiles)[1])
        crowd = problem.select([0] * count)
        arguments = crowd.lay_out()
        segments = crowd.plan(kernel, arguments).segments
        assert max(len(x.keys) for x in segments) == len(problem.kv[0])
        expected = [torch.cat([x] * count) for x in expected]
        crowd.assert_close(crowd.attend(kernel, arguments), expected)


@each(LONG_SUMS, [FP8_DECODE])
@pytest.mark.parametrize("gap", [13] + [16] * HAS_GPU)
def test_long_tail_under_one_peak(kernel, variant, gap):
    """The tail's values equal the top key's in some columns only, so a lost tail shows."""
    scores = torch.zeros(LONG, device=DEVICE)
    values = torch.tensor([1.0, -1.0, 3.0, -3.0], device=DEVICE).repeat(LONG, variant.size // 4)
    scores[0], values[0] = gap, 1.0
    check_split_and_unsplit(with_scores(variant, scores, values), kernel)


@pytest.mark.gpu
@each([x for x in BOTH_KERNELS if x.query == FN and not (x.invariant or x.int4)])
def test_an_fp8_query_keeps_the_weights_of_a_tail(kernel, variant):
    """In e4m3 they would be zero, and they are more than half of the sum."""
    scores = torch.zeros(4096, device=DEVICE)
    values = torch.tensor([1.0, -1.0, 3.0, -3.0], device=DEVICE).repeat(4096, variant.size // 4)
    scores[0], values[0] = 8, 1.0
    check_split_and_unsplit(with_scores(variant, scores, values), kernel)


@pytest.mark.gpu
@each(LONG_SUMS)
def test_a_tail_that_is_all_of_the_output(kernel, variant):
    scores = torch.zeros(4096, device=DEVICE)
    values = torch.full((4096, variant.size), 256.0, device=DEVICE)
    scores[0], values[0] = 18, 0.0
    check_split_and_unsplit(with_scores(variant, scores, values), kernel)


@pytest.mark.gpu
@each(LONG_SUMS)
def test_long_sum_of_equal_values(kernel, variant):
    scores, values = torch.zeros(LONG, device=DEVICE), torch.tensor([1.125], device=DEVICE)
    check_split_and_unsplit(with_scores(variant, scores, values), kernel)


@each(LONG_SUMS, [DECODE])
def test_late_needles(kernel, variant):
    """Each raises the running max, which must also rescale an accumulator that was flushed."""
    scores = torch.zeros(LONG, device=DEVICE)
    scores[LONG * 2 // 3], scores[-40] = math.log(LONG), math.log(LONG) + 1
    values = 1 + torch.randn(LONG, variant.size, device=DEVICE)
    check_split_and_unsplit(with_scores(variant, scores, values), kernel)


SPREADS = {
    "rising by 1 a tile": lambda n: (torch.arange(n) // 64).float(),
    "falling by 1 a tile": lambda n: -(torch.arange(n) // 64).float(),
    "std 2": lambda n: 2 * torch.randn(n),
    "nearly equal": lambda n: 0.01 * torch.randn(n),
    "all far below zero": lambda n: torch.randn(n) - 400,
}


@each([DECODE, FP8_DECODE, WIDE_HEADS, FP8_PREFILL], [])
@pytest.mark.parametrize("spread", SPREADS)
def test_error_does_not_depend_on_the_spread(kernel, variant, spread):
    values = torch.randn(4096, variant.size, device=DEVICE)
    check_split_and_unsplit(with_scores(variant, SPREADS[spread](4096).to(DEVICE), values), kernel)


@each([*PLAIN, FP8_DECODE, FP8_PREFILL], [DECODE])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_any_finite_starting_maximum(backend, variant, sign):
    scores = sign * (1 + torch.arange(200, device=DEVICE) % 7.0)
    problem = with_scores(variant, scores, torch.randn(variant.size, device=DEVICE))
    gain, shape = float(torch.tensor(1e33).to(BF16)), problem.q.shape
    peak = torch.full(shape[:2], 7.0 if sign > 0 else -1.0, dtype=torch.float64, device=DEVICE)
    values = problem.kv[0][0, 1, 0].double().expand(shape)
    problem.assert_close(
        replace(problem, q=problem.q * gain).attend(backend), (values, peak * gain)
    )


@each([DECODE, PREFILL, FP8_DECODE, TREES[1], FP8_PREFILL], [])
@pytest.mark.parametrize("gain", [1e7, 1e-30])
def test_values_outside_the_range_of_float16(backend, variant, gain):
    """The query and the values grow by `gain`, and the keys shrink by it."""
    problem = random_problem([500, 5, 129], variant, q_gain=gain)
    gains = torch.tensor([[1 / gain], [gain]], device=DEVICE)
    if variant.cache.itemsize == 1:
        problem.kv_scale *= gains
    else:
        problem.kv = [(kv * gains[..., None]).to(BF16) for kv in problem.kv]
    problem.check(backend)


@each(VARIANTS, [])
def test_peaked_rows(backend, variant):
    random_problem([300, 70], variant, q_gain=8).neutral().check(backend)


@each([x for x in BOTH_KERNELS if x.query.itemsize == 2 and not x.int4], [MODIFIED[2]])
def test_outlier_channels_and_heads(backend, variant):
    problem = random_problem([130, 70], variant, [3])
    problem.q[:, :, 20] *= 3000
    problem.q[:, 0] *= 1e-4
    problem.q[:, 1] = 0
    stored = [kv.float() for kv in problem.kv]
    for kv in stored:
        kv[:, 0, :, 20], kv[:, 1, :, 7] = 2.0**-9, 448
    replace(problem, kv=[kv.to(variant.cache) for kv in stored]).neutral().check(backend)


@pytest.mark.gpu
@each([FP8_DECODE, FP8_PREFILL, MODIFIED[2], FNUZ_CACHE])
def test_every_code_as_a_key_and_as_a_value(kernel, variant):
    """A request for each code gives it times `tanh(score / 2)`, with a score from 1 to 2 in size.

    So the next code would be far outside the bound, in either place. NaN is only a value.
    """
    variant, code = variant.with_heads(4, 1), torch.arange(256, device=DEVICE)
    values, tokens = code.byte().view(variant.cache).float(), variant.rows // 4
    problem = random_problem([2] * 256, variant, [tokens], causal=False, softmax_scale=8.0)
    finite, column = values.nan_to_num(0), code % variant.size
    q = torch.zeros(256, tokens, variant.heads, variant.size, device=DEVICE)
    q[code, ..., column] = 0.25 / torch.exp2(finite.frexp().exponent.float())[:, None, None]
    kv = torch.zeros(256, 2, 2, variant.kv_heads, variant.size, device=DEVICE)
    kv[code, 0, 0, :, column], kv[:, 1, 1] = finite[:, None], -finite[:, None, None]
    stored = kv.to(variant.cache)
    stored.view(torch.uint8)[:, 0, 1] = code.byte()[:, None, None]
    problem = replace(problem.neutral(), q=q.flatten(0, 1).to(variant.query), kv=list(stored))
    problem.q_scale, problem.kv_scale = 1.0, torch.ones_like(problem.kv_scale)
    result, is_nan = problem.attend(kernel), values.isnan().repeat_interleave(tokens)
    assert result[0][is_nan].isnan().all()
    problem.assert_close(*([x[~is_nan] for x in both] for both in (result, problem.expected())))
