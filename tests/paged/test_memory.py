"""paged_attention and the memory around it: junk, NaN, views, and offsets past 32 bits."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.memory import Shelves, gigabytes, on_parts, spread
from support.mla_problems import assert_same, nan_byte
from support.mla_variants import FN, each
from support.paged_problems import Arguments, random_problem
from support.paged_variants import (
    DECODE,
    FP8_DECODE,
    INT4_DECODE,
    INT4_PREFILL,
    INVARIANT,
    MODIFIED,
    PLAIN,
    PREFILL,
    TREES,
    VARIANTS,
)

import foveal
from foveal.ops.batch import Indices


@each(VARIANTS, [])
def test_poison_changes_no_bit(backend, variant):
    """Nor does the order of the pages, which differs between the two."""
    problem = random_problem([613, 13, 0, 200, 131], variant, window=(150, 0))
    assert_same(problem.attend(backend, problem.lay_out(poison=False)), problem.check(backend))


@each([*PLAIN, TREES[1], MODIFIED[2], INT4_DECODE, INT4_PREFILL], [])
def test_every_layout_gives_the_same_bits(backend, variant):
    problem = random_problem([300, 70, 9], variant)
    expected, strides = problem.check(backend), set()
    for layout in ("NHD", "HND", "joined"):
        other = replace(problem, variant=variant._replace(layout=layout))
        arguments = other.lay_out()
        strides.add(arguments.k.data.stride())
        assert_same(expected, other.attend(backend, arguments))
    assert len(strides) == 3


def dirty_out(problem, arguments):
    """Shaped like the output, and NaN."""
    shape = *arguments.q.data.shape[:2], problem.variant.out_size
    if problem.variant.fp8_out:
        data = torch.full(shape, 0xFF, dtype=torch.uint8, device=DEVICE).view(FN)
        return foveal.Quantized(data, arguments.out_scale)
    dtype = problem.q.dtype if problem.q.itemsize == 2 else torch.bfloat16
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


@each(VARIANTS, [INVARIANT[0]])
def test_dirty_outputs_and_scratch(kernel, variant, scratches):
    padding = (1, 2) if variant.q_indptr else (0, 0)
    problem = random_problem([300, 0, 3] + [700, 5000] * HAS_GPU, variant, [2, 1], padding=padding)
    arguments = problem.lay_out()
    out = dirty_out(problem, arguments)
    junk = [torch.full(out.data.shape[:2], torch.nan, device=DEVICE) for _ in range(8)]
    del junk  # the allocator hands one of these out again as the LSE
    assert problem.check(kernel, arguments, out=out)[0].data_ptr() == out.data.data_ptr()
    assert scratches and all((scratch != 0xFF).any() for scratch in scratches)


@pytest.mark.gpu
@each([*PLAIN, FP8_DECODE, INVARIANT[0]])
def test_a_large_call_leaves_no_trace(kernel, variant):
    small, large = random_problem([700, 0, 3], variant), random_problem([20_000] * 3, variant)
    first = small.check(kernel)
    for kv in large.kv:
        kv.view(torch.uint8).fill_(0xFF)
    assert large.attend(kernel)[0].isnan().all()  # and so is every slot
    assert_same(first, small.attend(kernel))


@each([x for x in VARIANTS if not x.fp8_out], [TREES[1]])
def test_nan_stays_in_its_request(backend, variant):
    problem = random_problem([30, 200, 30] if INTERPRETING else [100, 400, 100], variant, [2])
    expected, width = problem.expected(), variant.query.itemsize
    problem.q.view(torch.uint8)[0, 1, 8 * width : 9 * width] = nan_byte(variant.query)
    problem.kv[1].view(torch.uint8)[77, 0, :, 4:6] = nan_byte(variant.cache)
    result = problem.attend(backend)
    spoilt = torch.zeros_like(expected[1], dtype=torch.bool)
    spoilt[0, 1] = spoilt[problem.rows(1)] = True
    assert result[0][spoilt].isnan().all()
    problem.assert_close([x[~spoilt] for x in result], [x[~spoilt] for x in expected])


@each([*PLAIN, *TREES, MODIFIED[2], INVARIANT[1]], [TREES[1]])
def test_views_give_the_contiguous_result(backend, variant):
    problem = random_problem([70, 9] if INTERPRETING else [130, 0, 333], variant)
    given = problem.lay_out()
    expected = problem.check(backend, given)
    tokens, heads, size = problem.q.shape

    def fused(q):
        return q.new_empty(heads, tokens, 3 * size)[..., size : 2 * size].transpose(0, 1).copy_(q)

    def thinned(x, step=3):
        return spread(x, x.ndim - 1, step)

    views = Arguments(
        on_parts(fused, given.q),
        on_parts(lambda k: spread(spread(k, 0, 3), 1, 3), given.k, thinned),
        on_parts(lambda v: spread(v, v.ndim - 2, 3), given.v, partial(thinned, step=2)),
        foveal.Batch(_indices=Indices._make(on_parts(thinned, x) for x in given.batch._indices)),
        on_parts(thinned, given.alibi_slopes),
        on_parts(thinned, given.sinks),
        on_parts(lambda mask: spread(mask.mT, 0, 2).mT, given.tree_mask),
        on_parts(thinned, given.spans),
        on_parts(thinned, given.causal),
        None,
    )
    whole = expected[0].new_full((2 * tokens, heads + 1, size + 16), torch.nan)
    out = whole[::2, 1:, 16:]
    assert_same(expected, problem.attend(backend, views, out=out))
    assert whole.isnan().sum() == whole.numel() - out.numel()


@each([DECODE, PREFILL], [DECODE])
def test_unaligned_query_and_output(backend, variant):
    """These have binaries of their own."""
    problem = random_problem([130, 33], variant, [1] if INTERPRETING else None)
    given = problem.lay_out()
    q, out = given.q.new_empty(2, *given.q.shape[:2], 131)[..., 1:129]
    problem.check(backend, given._replace(q=q.copy_(given.q)), out=out)


@each([DECODE, FP8_DECODE, PREFILL, TREES[2], MODIFIED[2]], [DECODE])
def test_pool_past_32_bits(backend, variant):
    problem = random_problem([16], variant, [2])
    given = problem.lay_out(poison=False)
    expected, results = problem.check(backend, given), []
    step = 2 * given.k.data[0].nbytes
    with gigabytes(2**32 + 32 * step) as memory:
        for first in (2**31 // step + 1, 2**32 // step + 1):
            place = partial(Shelves(memory, step).place, first=first)
            indices, pages = list(given.batch._indices), 1 if variant.kind == "ragged" else 3
            indices[pages] = indices[pages] + first
            far = given._replace(
                k=on_parts(place, given.k),
                v=on_parts(place, given.v),
                batch=foveal.Batch(_indices=Indices._make(indices)),
            )
            results.append(problem.attend(backend, far))
    for result in results:
        assert_same(expected, result)


@each([DECODE, PREFILL], [DECODE])
def test_query_and_output_past_32_bits(backend, variant):
    """Both the attention kernel and the merge write a far row."""
    for lengths in ([3, 300], [300, 3])[: 1 + HAS_GPU]:
        problem = random_problem(lengths, variant, [1])
        given = problem.lay_out()
        expected = problem.check(backend, given)
        with gigabytes(2**32 + 2**20) as memory:
            place = Shelves(memory, 2**32 + 16).place
            far, out = given._replace(q=place(given.q)), place(dirty_out(problem, given))
            result = [x.clone() for x in problem.attend(backend, far, out=out)]
        assert_same(expected, result)
