"""flash_attention on values that are unlike normal random ones."""

import math
from dataclasses import replace

import pytest
import torch
import triton.language as tl
from support.flash_problems import random_problem
from support.flash_variants import (
    BOTH_KERNELS,
    DENSE,
    FLOAT,
    FLOAT_MLA,
    FLUSHED,
    FP8,
    FP8_FNUZ,
    MLA,
    MODIFIED,
    PLAIN,
    SCALED,
    SMALL,
    VARIANTS,
    WIDE,
    WIDE_CAPPED,
    each,
)
from support.machine import DEVICE, HAS_GPU, INTERPRETING

from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.backends.portable import flash as portable

INTERVAL = FLUSH_INTERVAL.value if HAS_GPU else 64
LONG = 8 * INTERVAL + 77
# Each way in which a kernel keeps its running max and its accumulator.
SOFTMAXES = [*PLAIN, *SCALED, MODIFIED[0], WIDE_CAPPED, FLOAT]
TOKENS = 3 if INTERPRETING else 130


@pytest.fixture
def early_flushes(monkeypatch, fresh_calls):
    """Without a GPU, the accumulator is flushed after fewer keys."""
    if not HAS_GPU:

        def loop_config(x, target, block_n):
            fields = block_n, x.q.itemsize == 4, INTERVAL // block_n
            return portable.LoopConfig(*map(tl.constexpr, fields))

        monkeypatch.setattr(portable, "loop_config", loop_config)


def arange(count):
    return torch.arange(count, device=DEVICE)


def with_scores(variant, profiles, gains, tokens=TOKENS, noise=True, **changes):
    """Head h of request r scores about `gains[h] * profiles[r]` nats. Products are exact."""
    variant, (requests, keys) = variant.with_heads(len(gains), 1), profiles.shape
    problem = random_problem(variant, [(tokens, keys)] * requests, padding=(0, 0)).neutral()
    q, k = problem.q.zero_(), problem.k
    q[..., 0], q[..., 1] = torch.tensor(gains, device=DEVICE), noise
    k[:, 0, 0], k[..., 1] = profiles.flatten(), torch.randint_like(k[..., 1], -4, 5) / 4
    scales = list(map(torch.ones_like, problem.scales))
    return replace(problem, scales=scales, **{"softmax_scale": 1.0, "causal": False} | changes)


@each(SOFTMAXES, [SMALL])
@pytest.mark.parametrize("shape", ["step", "needle"])
def test_maximum_jumps_once(backend, variant, shape):
    """At any tile and, as the gains have both signs, in whichever order tiles are taken."""
    gaps, keys, edges = [5, 5.5, 6, 8, 11, 12, 22, 44, 88, 96, 200], 640, range(13, 640, 64)
    if not HAS_GPU:
        gaps, keys, edges = [6, 200], 96, [13, 77]
    behind = arange(keys) - torch.tensor(edges, device=DEVICE)[:, None]
    profiles = behind >= 0 if shape == "step" else behind == 0
    with_scores(variant, profiles, [*gaps, *(-gap for gap in gaps)]).check(backend)


@each(SOFTMAXES, [])
@pytest.mark.parametrize("row", [0, 7, 77, 129])
def test_maximum_jumps_in_one_row_alone(backend, variant, row):
    problem = with_scores(variant, arange(640)[None] // 128 == 2, [0.0] * 3)
    problem.q[row, :, 0] = torch.tensor([7.0, 24, 192], device=DEVICE)
    problem.check(backend)


@each(SOFTMAXES, [SMALL])
def test_maximum_keeps_rising(backend, variant):
    """Small steps, of which none alone is worth a new maximum, must not add up unnoticed."""
    slopes, keys, tile = ([0.25, 1, 2.5, 5, 12], 4096, 64) if HAS_GPU else ([1, 5], 256, 32)
    gains = [*slopes, *(-slope for slope in slopes)]
    with_scores(variant, arange(keys)[None] // tile, gains).check(backend)


@each(SOFTMAXES, [SMALL])
@pytest.mark.parametrize("window", [(-1, 0), (9, 0), (0, -1)], ids=str)
def test_very_negative_scores_after_masked_tiles(backend, variant, window):
    """Most rows see nothing of their Q tile's first KV tile, or of its last."""
    tokens, gains = (64, [-400.0]) if INTERPRETING else (300, [-20.0, -96, -400, 400])
    with_scores(variant, arange(tokens)[None] >= 0, gains, tokens, window=window).check(backend)


@each([*PLAIN, *SCALED, FLOAT], [DENSE])
@pytest.mark.parametrize("scale", [2.0**110, 1e33, -1e33, 1e-38])
def test_scores_past_any_finite_starting_maximum(backend, variant, scale):
    profile = 2 + arange(70 if INTERPRETING else 300)[None] % 7
    with_scores(variant, profile, [1.0, -1.0], 3, softmax_scale=scale).check(backend)


@each([SMALL, DENSE], [SMALL])
@pytest.mark.parametrize("octaves", range(20, 30))
def test_scores_whose_last_bit_is_some_octaves(backend, variant, octaves):
    """The scale of P is then rounded, along with the running max."""
    profile = 2 + arange(70 if INTERPRETING else 300)[None] % 7
    with_scores(variant, profile, [1.0, -1.0], 3, noise=False, softmax_scale=2.0**octaves).check(
        backend
    )


@each(FLUSHED, [FP8])
@pytest.mark.parametrize("at", [0, -1])
@pytest.mark.parametrize(
    ("keys", "gap"), [(LONG, 13)] + [(4096, 8), (INTERVAL, 13), (LONG, 16)] * HAS_GPU, ids=str
)
def test_long_tail_under_one_peak(kernel, variant, at, keys, gap, early_flushes):
    """The tail's values are the peak's in some columns only: a lost weight shows in the others."""
    problem = with_scores(variant, arange(keys)[None] == at % keys, [float(gap)], 3, noise=False)
    problem.v[:] = torch.tensor([1.0, -1, 3, -3], device=DEVICE).repeat(variant.v_size // 4)
    problem.v[at] = 1
    problem.check(kernel)


@pytest.mark.gpu
@each([SMALL], [SMALL])
@pytest.mark.parametrize("at", [0, -1])
def test_a_tail_that_is_all_of_the_output(kernel, variant, at):
    keys = 4096 if HAS_GPU else 256
    problem = with_scores(variant, arange(keys)[None] == at % keys, [18.0], 3, noise=False)
    problem.v[:] = 256
    problem.v[at] = 0
    problem.check(kernel)


@each(FLUSHED)
def test_long_sum_of_equal_values(kernel, variant):
    keys = INTERVAL if variant.short_loop else LONG
    problem = with_scores(variant, arange(keys)[None] < 0, [0.0], 3, noise=False)
    problem.v[:] = 1.125
    problem.check(kernel)


@each(FLUSHED, [FLOAT])
def test_needles_in_several_flush_intervals(kernel, variant, early_flushes):
    """All that came before each must decay, also what has been flushed."""
    profile = torch.zeros(1, LONG, device=DEVICE)
    profile[0, [40, LONG // 3, LONG * 2 // 3, -40]] = profile.new_tensor([1.125, 1, 1, 1.125])
    profile = torch.cat([profile * (arange(LONG) < LONG // 2), profile * (arange(LONG) > 40)])
    problem = with_scores(variant, profile, [float(round(math.log(LONG)))], 3)
    problem.v += 1
    problem.check(kernel)


@each([*FLUSHED, FLOAT_MLA], [MODIFIED[0], FLOAT_MLA])
def test_lengths_either_side_of_a_lap(kernel, variant, early_flushes):
    """The last request's first tokens see less than a flush interval, and its last ones more."""
    sizes = [(TOKENS, INTERVAL + 1), (3, INTERVAL), (70 if INTERPRETING else 300, INTERVAL + 40)]
    random_problem(variant.with_heads(1, 1), sizes, padding=(0, 0)).check(kernel)


@pytest.mark.gpu
@each([MLA, SMALL, WIDE, FP8])
def test_every_processor_takes_several_long_blocks(kernel, variant):
    """What one work tile flushes must reach no other. Each head has the same result."""
    one = random_problem(variant.with_heads(1, 1)._replace(scales=""), [(130, 2 * INTERVAL + 300)])
    many = replace(one, variant=variant.with_heads(300, 1), q=one.q.repeat(1, 300, 1))
    expected = [x.repeat_interleave(300, 1) for x in one.expected()]
    many.assert_close(many.attend(kernel), expected)


@each([MLA, DENSE, FP8, FLOAT], [FP8])
@pytest.mark.parametrize("gain", [1e7, 1e-30])
def test_values_outside_the_range_of_float16(backend, variant, gain):
    """The query and the values grow by `gain`, and the keys shrink by it."""
    problem = random_problem(variant.lean, [(TOKENS, 70)])
    parts = problem.scales or (problem.q, problem.k, problem.v)
    for x, factor in zip(parts, (gain, 1 / gain, gain), strict=True):
        x *= factor
    problem.check(backend)


@each([x for x in VARIANTS if not x.has("dropout")], [])
@pytest.mark.parametrize("spread", [0.01, 2, 8])
def test_error_does_not_depend_on_the_spread(backend, variant, spread):
    """With dropout, a row that loses its peak would be too small for float16."""
    problem = random_problem(variant.with_heads(1, 1), [(130, 256)], q_gain=spread)
    problem.neutral().check(backend)


@each([x for x in BOTH_KERNELS if not x.is_fp8], [MLA])
def test_outlier_channels_and_heads(backend, variant):
    problem = random_problem(variant.with_heads(3, 1), [(3, 130)], padding=(0, 0))
    problem.q[..., 5] *= 3000
    problem.q[:, 0] *= 1e-4
    problem.q[:, 1] = 0
    problem.k[..., 5], problem.v[..., 7] = 2.0**-9, 448
    problem.neutral().check(backend)


@pytest.mark.gpu
@each([*SCALED, MODIFIED[2], FP8_FNUZ])
def test_every_code_as_a_key_and_as_a_value(kernel, variant):
    """Each has a head with one key. The LSE shows it as a key, and NaN is only a value."""
    variant, code = variant.with_heads(1, 256), arange(256)
    values = code.byte().view(variant.dtype).float()
    problem = random_problem(variant, [(3, 1)], causal=False, softmax_scale=8.0, padding=(0, 0))
    problem = replace(problem.neutral(), scales=list(map(torch.ones_like, problem.scales)))
    column, is_nan = code % (variant.size - variant.rope), values.isnan()
    problem.q.zero_()[:, code, column] = 1
    problem.k.zero_()[:, code, column] = values.nan_to_num(0)
    problem.v[:] = values[:, None]
    result = problem.attend(kernel)
    assert result[0][:, is_nan].isnan().all()
    problem.assert_close(result, rows=(slice(None), ~is_nan))
