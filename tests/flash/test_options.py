"""The masks, scales and score modifiers of flash_attention, alone and together. None is ignored."""

from dataclasses import replace

import pytest
import torch
from support.flash_problems import check_sizes, random_problem
from support.flash_variants import (
    DENSE,
    FLOAT_MLA,
    FP8,
    FP8_FNUZ,
    FP8_MLA,
    MLA,
    MODIFIED,
    PLAIN,
    SCALED,
    SMALL,
    TALL,
    VARIANTS,
    each,
)
from support.machine import DEVICE, INTERPRETING
from support.mla_problems import assert_same
from support.modifiers import assert_follows, modifier_changes

SIZES = [(70, 100), (9, 4)] if INTERPRETING else [(300, 450), (260, 130), (1, 200)]
FEW = [(9, 40), (3, 5)] if INTERPRETING else [(130, 300), (3, 9)]


@each(VARIANTS, [MLA])
@pytest.mark.parametrize("left", [0, 37] + [256] * (not INTERPRETING))
def test_causal_window(backend, variant, left):
    random_problem(variant.with_heads(1, 1), SIZES, window=(left, 0)).check(backend)


@each([*PLAIN, *MODIFIED, FP8_MLA, FLOAT_MLA], [MODIFIED[0]])
@pytest.mark.parametrize(
    "window", [None, (20, 3), (-1, 2), (70, -1), (0, 140), (2**40, 2**40)], ids=str
)
def test_not_causal(backend, variant, window):
    check_sizes(backend, variant.with_heads(1, 1), SIZES, causal=False, window=window)


@pytest.mark.gpu
@each([MLA, SMALL, FP8])
@pytest.mark.parametrize("side", [63, 64, 65, 127, 128, 129])
def test_windows_that_end_either_side_of_each_edge(kernel, variant, side):
    for window in ((side, -1), (-1, side), (side, side)):
        check_sizes(kernel, variant, [(512, 512), (257, 640)], causal=False, window=window)


@each(PLAIN, [SMALL])
def test_the_corners_of_a_window(backend, variant):
    problem = random_problem(variant.with_heads(1, 1), FEW, padding=(0, 0))
    causal = problem.check(backend)
    assert_same(causal, replace(problem, causal=False, window=(-1, 0)).attend(backend))
    assert_same(causal, replace(problem, window=(-1, -1)).attend(backend))
    assert_same(causal, replace(problem, softcap=0).attend(backend))
    diagonal, _ = replace(problem, causal=False, window=(0, 0)).check(backend)
    for request, keys in enumerate(problem.spans(1)):
        own = problem.v[keys][-problem.sizes[request][0] :]
        assert torch.equal(diagonal[problem.rows(request)], own.to(variant.dtype))


@each([*MODIFIED, FLOAT_MLA], [MODIFIED[1]])
@pytest.mark.parametrize("name", ["softcap", "slopes", "sinks"])
def test_each_modifier_alone(backend, variant, name):
    problem = random_problem(variant.lean, FEW, q_gain=2)
    problem.sinks += 6
    problem.slopes[:, 0] = 0.2
    alone = replace(problem.neutral(), **{name: getattr(problem, name)})
    assert_follows(backend, problem.neutral(), alone, name)


def changes(problem):
    """Yield problems that differ in one argument, and take the same binaries."""
    variant = problem.variant
    yield "causal", replace(problem, causal=False)
    yield "negative softmax_scale", replace(problem, softmax_scale=-0.07)
    yield "zero softmax_scale", replace(problem, softmax_scale=0.0)
    for nth, gain in enumerate((-0.3, 1.7, 0.05)[: len(problem.scales)]):
        scales = [x * gain if at == nth else x for at, x in enumerate(problem.scales)]
        yield f"{'qkv'[nth]}.scale", replace(problem, scales=scales)
    yield from modifier_changes(problem)
    if variant.has("dropout"):
        yield "dropout", replace(problem, dropout=0.6)
        yield "the seed's high half", replace(problem, seed=problem.seed + 2**32)


@each(VARIANTS, [DENSE, FP8_MLA, FLOAT_MLA])
def test_values_apply(backend, variant):
    problem = random_problem(variant.lean, FEW[: 1 if INTERPRETING else 2], padding=(0, 0))
    for name, changed in changes(problem):
        assert_follows(backend, problem, changed, name)


@each([*SCALED, MODIFIED[2], FP8_FNUZ], [FP8])
def test_every_shape_of_scale(backend, variant):
    """There are as many requests as KV heads, so only the shape tells the two apart."""
    sizes = [(2, 9)] * 2 if INTERPRETING else FEW
    problem = random_problem(variant.with_heads(1 if INTERPRETING else 3, 2), sizes)
    shapes = [(), (2,), (2, 1), (1, 1), (2, 2), (1,)]
    for nth in range(len(shapes)):
        chosen = [shapes[nth - step] for step in range(3)]
        if variant.rope and chosen[1][-1:] == (2,):  # all heads share k_rope, and so its scale
            chosen[1] = (2, 1)
        scales = [0.1 + 0.4 * torch.rand(shape, device=DEVICE) for shape in chosen]
        replace(problem, scales=scales).check(backend)


@each([MLA, FP8_MLA, TALL], [FP8_MLA])
def test_small_keys_beside_their_rope(backend, variant):
    problem = random_problem(variant.lean, FEW)
    problem.k[..., : -variant.rope] *= 0.05
    problem.check(backend)


@each(MODIFIED, [MODIFIED[0]])
@pytest.mark.parametrize("softcap", [0.01, 50.0, 1e30])
def test_softcap_of_any_size(backend, variant, softcap):
    problem = random_problem(variant.lean, FEW, q_gain=8, padding=(0, 0)).neutral()
    replace(problem, softcap=softcap).check(backend)


@each([*MODIFIED, TALL], [MODIFIED[1]])
def test_sinks_far_from_the_scores(backend, variant):
    """The first rows see no key."""
    sinks = torch.tensor([-torch.inf, 1e4, -1e4, 7.0, -200.0, 1e30], device=DEVICE)
    random_problem(variant.with_heads(6, 1), [(12, 9)], sinks=sinks).check(backend)


@each([*MODIFIED, TALL], [TALL])
def test_an_infinite_sink_takes_all_the_weight(backend, variant):
    sinks = torch.tensor([torch.inf, 0.0], device=DEVICE)
    problem = random_problem(variant.with_heads(2, 1), [(12, 9)], sinks=sinks, padding=(0, 0))
    out, lse = result = problem.attend(backend)
    problem.assert_close(result, rows=(slice(None), 1))
    assert not out[:, 0].any() and lse[:, 0].isposinf().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sinks_in_16_bits(dtype):
    problem = random_problem(TALL, [(12, 9)])
    replace(problem, sinks=problem.sinks.to(dtype)).check("reference")
