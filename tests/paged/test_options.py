"""The masks and score modifiers of paged_attention, alone and together. None is ignored."""

from dataclasses import replace

import pytest
import torch
from support.machine import DEVICE, HAS_GPU, INTERPRETING, IS_HOPPER
from support.mla_problems import assert_same
from support.mla_variants import each
from support.modifiers import assert_follows, modifier_changes
from support.paged_problems import random_problem
from support.paged_variants import (
    DECODE,
    FP8_PRODUCTS,
    INVARIANT,
    M128_SHAPES,
    M128_WINDOWS,
    MODIFIED,
    PLAIN,
    PREFILL,
    SMALL_HEADS,
    TREES,
    VARIANTS,
)

LENGTHS = [2500, 700, 3, 90, 131] if HAS_GPU else [140] if INTERPRETING else [300, 70, 3]


@each(VARIANTS, [TREES[2], INVARIANT[1]])
@pytest.mark.parametrize("left", [37] + [0, 600] * (not INTERPRETING))
def test_causal_window(backend, variant, left):
    """The keys before it are NaN, and the table's entries for their pages are wild."""
    random_problem(LENGTHS, variant, window=(left, 0)).check(backend)


@each([*PLAIN, *MODIFIED, INVARIANT[0]], [MODIFIED[0]])
@pytest.mark.parametrize(
    "window", [(20, 3)] + [None, (-1, 2), (70, -1), (2**40, 2**40)] * (not INTERPRETING), ids=str
)
def test_not_causal(backend, variant, window):
    random_problem(LENGTHS, variant, causal=False, window=window).check(backend)


@each([*PLAIN, TREES[2], INVARIANT[0], FP8_PRODUCTS, SMALL_HEADS], [])
def test_window_within_a_long_chunk(backend, variant):
    """Each Q tile has its own first key. The second request has more tokens than keys."""
    tokens = 700 if HAS_GPU else 150
    lengths, right = [tokens + 300, tokens // 2], 0 if variant.has("tree") else 40
    problem = random_problem(lengths, variant, [tokens], causal=not right, window=(130, right))
    problem.check(backend)


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("backend", ["hopper"])
@pytest.mark.parametrize("loop", M128_WINDOWS)
@pytest.mark.parametrize("variant", M128_SHAPES, ids=str)
def test_every_shape_of_the_m128_kernel(backend, variant, loop):
    lengths, tokens = [9000, 700, 3, 90, 1310], [300, 1, 3, 90, 17]
    random_problem(lengths, variant, tokens, window=M128_WINDOWS[loop]).check(backend)


@each(PLAIN, [])
def test_the_corners_of_a_window(backend, variant):
    problem = random_problem([300, 70, 3], variant, [5, 1, 3])
    causal = problem.check(backend)
    assert_same(causal, replace(problem, causal=False, window=(-1, 0)).attend(backend))
    assert_same(causal, replace(problem, window=(-1, -1)).attend(backend))
    own = torch.cat([kv[-n:, 1] for kv, n in zip(problem.kv, problem.tokens, strict=True)])
    diagonal, _ = replace(problem, causal=False, window=(0, 0)).check(backend)
    assert torch.equal(diagonal, own.repeat_interleave(variant.group, 1))


@each([*TREES, INVARIANT[1]], [TREES[0]])
@pytest.mark.parametrize("name", ["softcap", "slopes", "sinks", "tree"])
def test_each_feature_alone(backend, variant, name):
    problem = random_problem(LENGTHS if not INTERPRETING else [20], variant, q_gain=2)
    problem.sinks += 3
    problem.slopes[:, 0] = 0.2
    alone = replace(problem.neutral(), **{name: getattr(problem, name)})
    assert_follows(backend, problem.neutral(), alone, name)


def changes(problem):
    """Problems that differ in one argument, and take the same binaries."""
    variant = problem.variant
    yield "softmax_scale", replace(problem, softmax_scale=-0.07)
    if variant.query.itemsize == 1:
        yield "q.scale", replace(problem, q_scale=0.5)
    if problem.calibration is not None:
        gains = torch.tensor([1.0, 1.3], device=DEVICE).view(2, 1, 1)
        yield "k.calibration", replace(problem, calibration=problem.calibration * gains)
    if variant.cache.itemsize == 1 and variant.int4 != "kv":
        for name, gains in (("k", [[1.7], [1]]), ("v", [[1], [0.05]])):
            if name not in variant.int4:
                scale = problem.kv_scale * torch.tensor(gains, device=DEVICE)
                yield f"{name}.scale", replace(problem, kv_scale=scale)
        gains = torch.linspace(1.5, 0.5, 1 if variant.per_head else variant.kv_heads, device=DEVICE)
        yield "scales' shape", replace(problem, kv_scale=problem.kv_scale[:, :1] * gains)
    yield from modifier_changes(problem)


@each(VARIANTS, [])
def test_values_apply(backend, variant):
    problem = random_problem([300, 9], variant, [3])
    problem.check(backend)
    for name, changed in changes(problem):
        assert_follows(backend, problem, changed, name)


@each([x for x in VARIANTS if x.fp8_out], [])
@pytest.mark.parametrize("scale", [0.3, 1e-4], ids=["subnormal", "saturated"])
def test_fp8_output_takes_its_scale(backend, variant, scale):
    random_problem([600, 9], variant, [2], out_scale=scale).check(backend)


@each(MODIFIED, [])
@pytest.mark.parametrize("softcap", [0.01, 50.0, 1e30])
def test_softcap_of_any_size(backend, variant, softcap):
    problem = random_problem([300, 70], variant, q_gain=8).neutral()
    replace(problem, softcap=softcap).check(backend)


@each([DECODE, PREFILL], [])
def test_softcap_of_zero_is_none(backend, variant):
    problem = random_problem([70, 9], variant)
    assert_same(problem.check(backend), replace(problem, softcap=0).attend(backend))


def with_sinks(variant, values):
    """The first request is split, the second is not, and the third has no keys."""
    problem = random_problem([600 if HAS_GPU else 300, 9, 0], variant, [1])
    sinks = torch.tensor(values, device=DEVICE).repeat(variant.heads)[: variant.heads]
    return replace(problem, sinks=sinks)


@each([x for x in VARIANTS if x.has("sinks")], [TREES[0]])
def test_sinks_far_from_the_scores(backend, variant):
    with_sinks(variant, [-torch.inf, 1e4, -1e4, 7.0, -200.0, 1e30]).check(backend)


@each([*TREES, INVARIANT[1]], [TREES[0]])
def test_an_infinite_sink_takes_all_the_weight(backend, variant):
    problem = with_sinks(variant, [torch.inf, 0.0])
    (out, lse), expected = problem.attend(backend), problem.expected()
    problem.assert_close((out[:, 1::2], lse[:, 1::2]), [x[:, 1::2] for x in expected])
    assert not out[:, ::2].any()
    assert lse[:, ::2].isposinf().all()


@each([*TREES, INVARIANT[1]], [])
def test_tree_masks_that_show_nothing_or_all(backend, variant):
    """The first request has no keys but its tokens' own. Its mask is one for all, expanded."""
    problem = random_problem([70, 370], variant, [70])
    for value in (False, True):
        problem.tree = torch.full_like(problem.tree, value)
        arguments = problem.lay_out()
        shared = arguments.tree_mask[:1].expand(2, -1, -1)
        out, _ = problem.check(backend, arguments._replace(tree_mask=shared))
        assert bool(out[:70].any()) == value
