"""flash_attention and the memory around it: junk, NaN, views, and offsets past 32 bits."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support.flash_problems import Arguments, random_problem
from support.flash_variants import (
    DENSE,
    FLOAT_MLA,
    FP8,
    FP8_MLA,
    MLA,
    MODIFIED,
    PLAIN,
    SCALED,
    SMALL,
    TALL,
    UNALIGNED,
    VARIANTS,
    WIDE,
    each,
)
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.memory import Shelves, gigabytes, on_parts, peak_bytes, spread
from support.mla_problems import assert_same

import foveal
from foveal.ops.batch import Indices

SIZES = [(9, 40), (3, 2)] if INTERPRETING else [(130, 200), (5, 0), (70, 13)]


def with_inputs(given, change):
    """The arguments, with the data of q, k, v and k_rope changed."""
    names = "q", "k", "v", "k_rope"
    return given._replace(**{name: on_parts(change, getattr(given, name)) for name in names})


def shaped_out(problem, result):
    """An `out` for the problem that gave this result."""
    out = torch.full_like(result[0], torch.nan)
    return out if problem.variant.ragged else out.unflatten(0, (len(problem.sizes), -1))


@each(VARIANTS, [MODIFIED[1], FP8_MLA])
def test_poison_changes_no_bit(backend, variant):
    problem = random_problem(variant.lean, SIZES)
    assert_same(problem.attend(backend, problem.lay_out(poison=False)), problem.check(backend))


@each(VARIANTS, [MLA, FP8])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_junk_stays_in_its_request(backend, variant, junk):
    """A Q tile or a KV tile that reaches into a neighbour must drop it, for 0 * NaN is NaN."""
    sizes = [(5, 9)] * 3 if INTERPRETING else [(70, 150), (131, 77), (9, 200)]
    problem = random_problem(variant.lean, sizes, padding=(0, 0))
    rows, expected = problem.rows(1), problem.expected()
    for x, axis in ((problem.q, 0), (problem.k, 1), (problem.v, 1)):
        for neighbour in problem.spans(axis)[::2]:
            x[neighbour] = junk
    result = problem.attend(backend, problem.lay_out(poison=False))
    problem.assert_close(result, expected, rows)


@each([*PLAIN, *SCALED, MODIFIED[0]], [MODIFIED[0]])
def test_nan_stays_in_its_row_or_head(backend, variant):
    problem = random_problem(variant.with_heads(1, 2), SIZES[:1], causal=False, padding=(0, 0))
    expected = problem.expected()
    problem.q[3, 0, 5] = problem.k[17, 1, 2] = torch.nan
    result, spoilt = problem.attend(backend), torch.zeros_like(expected[1], dtype=torch.bool)
    spoilt[3, 0] = spoilt[:, 1] = True
    assert all(x[spoilt].isnan().all() for x in result)
    problem.assert_close(result, expected, ~spoilt)


@each([MLA, SMALL, MODIFIED[0]], [MLA])
def test_dirty_scratch(kernel, variant, scratches):
    random_problem(variant.lean, SIZES + [(130, 40_000)] * HAS_GPU).check(kernel)
    assert scratches and all((scratch != 0xFF).any() for scratch in scratches)


@pytest.mark.gpu
@each([MLA, WIDE, FP8])
def test_a_large_call_leaves_no_trace(kernel, variant):
    small = random_problem(variant, SIZES)
    large = random_problem(variant, [(3000, 17_000)] * 2, padding=(0, 0))
    first = small.check(kernel)
    large.v.fill_(torch.nan)
    assert large.attend(kernel)[0].isnan().all()
    assert_same(first, small.attend(kernel))


@each([*PLAIN, *MODIFIED, *SCALED, TALL, FLOAT_MLA], [TALL, MODIFIED[2]])
def test_views_give_the_contiguous_result(backend, variant):
    problem = random_problem(variant, SIZES)
    given = problem.lay_out(poison=False)
    expected = problem.check(backend, given)

    def fused(x):
        """A third of each row of a tensor whose leading axes are in the reverse order."""
        x, dtype, size = x.view(torch.uint8), x.dtype, x.shape[-1] * x.itemsize
        order = *range(x.ndim - 1)[::-1], -1
        whole = x.new_full((*x.shape[-2::-1], 3 * size), 0xFF).permute(order)
        return whole[..., size : 2 * size].copy_(x).view(dtype)

    def thinned(x):
        return spread(x, x.ndim - 1, 3)

    indices = given.batch and tuple(on_parts(thinned, x) for x in given.batch._indices)
    views = Arguments(
        on_parts(fused, given.q, thinned),
        on_parts(lambda k: spread(spread(k, 0, 3), 1, 2), given.k, thinned),
        on_parts(fused, given.v, lambda scale: spread(scale, 0, 2)),
        indices and foveal.Batch(_indices=Indices(*indices)),
        on_parts(fused, given.k_rope),
        on_parts(thinned, given.alibi_slopes),
        on_parts(thinned, given.sinks),
        given.seed,
    )
    *leading, tokens, heads, size = shaped_out(problem, expected).shape
    whole = expected[0].new_full((*leading, heads + 1, 2 * tokens, size + 16), torch.nan)
    out = whole[..., 1:, ::2, 16:].transpose(-2, -3)
    assert_same(expected, problem.attend(backend, views, out=out))
    assert whole.isnan().sum() == whole.numel() - out.numel()


@each([MLA, DENSE, FP8], [DENSE])
@pytest.mark.parametrize("axis", [0, -3, -2], ids=["first", "tokens", "heads"])
def test_expanded_inputs(backend, variant, axis):
    """Of q and k, and then of v: a stride of 0 gives the result of a copy."""
    sizes = [(3, 9)] * 2 if INTERPRETING else SIZES
    problem = random_problem(variant.with_heads(1, 2), sizes, padding=(0, 0))
    given = problem.lay_out(poison=False)

    def expanded(x):
        return x.narrow(axis, 0, 1).expand(x.shape)

    for names in ("qk", "v"):
        views = given._replace(**{x: on_parts(expanded, getattr(given, x)) for x in names})
        copies = with_inputs(views, torch.Tensor.contiguous)
        assert_same(problem.attend(backend, copies), problem.attend(backend, views))


@each([DENSE], [DENSE])
def test_one_tensor_as_query_key_and_value(backend, variant):
    problem = random_problem(variant.with_heads(1, 2), [(9 if INTERPRETING else 200,) * 2])
    problem = replace(problem, k=problem.q, v=problem.q)
    given = problem.lay_out()
    problem.check(backend, given._replace(k=given.q, v=given.q))


@each([SMALL, UNALIGNED], [UNALIGNED])
def test_unaligned_output(backend, variant):
    """It has a binary of its own, but no back end declines it."""
    problem = random_problem(variant.lean, SIZES)
    shape = problem.lay_out().q.shape[:-1]
    whole = torch.full((*shape, 67), torch.nan, dtype=variant.dtype, device=DEVICE)
    problem.check(backend, out=whole[..., 1:65])
    assert whole[..., [0, 65, 66]].isnan().all()


@each([MLA, DENSE, MODIFIED[0], *SCALED], [MLA, DENSE])
def test_offsets_past_32_bits(backend, variant):
    """The second request starts past them, and the last rows of a ragged first one lie there."""
    sizes, step = ([(129, 129), (2, 2)], 2**25) if variant.ragged else (SIZES[:2], 2**32)
    problem = random_problem(variant.lean, sizes, padding=(0, 0))
    given = problem.lay_out(poison=False)
    expected = problem.check(backend, given)
    out = shaped_out(problem, expected)
    with gigabytes((len(out) - 1) * (step + 16) + 2**22) as memory:
        place = Shelves(memory, step + 16).place
        result = [
            x.clone() for x in problem.attend(backend, with_inputs(given, place), out=place(out))
        ]
    assert_same(expected, result)


@pytest.mark.gpu
@each([MLA, WIDE, FP8])
def test_peak_memory_is_linear_in_the_length(kernel, variant):
    """A call takes its outputs and its planned scratch."""
    peaks = []
    for length in (16_000, 160_000):
        problem = random_problem(variant.with_heads(2, 1), [(length, length)])
        call = partial(problem.attend, kernel, given := problem.lay_out())
        peaks.append(peak_bytes(call))
        scratch = problem.plan(kernel, given).scratch_bytes
        assert peaks[-1] == sum(x.nbytes for x in call()) + scratch
    assert peaks[1] <= 10 * peaks[0] + 2**25  # some scratch is of a fixed size
