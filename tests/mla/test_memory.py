"""mla_decode and the memory around it: junk, NaN, views, and offsets past 32 bits."""

from functools import partial

import pytest
import torch
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.memory import Shelves, gigabytes, on_parts, spread
from support.mla_problems import Arguments, assert_close, assert_same, random_problem
from support.mla_stored import MXFP4
from support.mla_variants import (
    APART,
    BF16,
    DRAFTS,
    FP16,
    HALF,
    INVARIANT,
    KINDS,
    PACKED,
    PAGED,
    RAGGED,
    RECORDS,
    TILE_CONFIGS,
    WIDE_TREE,
    each,
)

import foveal
from foveal.ops.batch import Indices


def dirty_out(problem):
    shape, dtype = (*problem.q.shape[:2], 512), FP16 if problem.variant.query == FP16 else BF16
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


@each([PAGED, *TILE_CONFIGS], [HALF, INVARIANT])
def test_dirty_outputs_and_scratch(kernel, variant, scratches):
    problem = random_problem([300, 0, 3] + [700, 5000] * HAS_GPU, variant)
    arguments, out = problem.lay_out(), dirty_out(problem)
    junk = [torch.full(out.shape[:2], torch.nan, device=DEVICE) for _ in range(8)]
    del junk  # the allocator hands one of these out again as the LSE
    problem.check(kernel, arguments, out=out)
    assert scratches and all((scratch != 0xFF).any() for scratch in scratches)


@pytest.mark.gpu
@each([PAGED, *TILE_CONFIGS])
def test_a_large_call_leaves_no_trace(kernel, variant):
    small, large = random_problem([700, 0, 3], variant), random_problem([20_000] * 3, variant)
    first = small.check(kernel)
    for keys in large.keys:
        keys.view(torch.uint8).fill_(0xFF)
    assert large.decode(kernel)[0].isnan().all()  # and so is every slot
    assert_same(first, small.decode(kernel))


@each([PAGED, *TILE_CONFIGS], [PAGED, RECORDS, PACKED])
def test_nan_stays_in_its_request(backend, variant):
    problem = random_problem([30, 200, 30] if INTERPRETING else [100, 400, 100, 100], variant)
    expected = problem.expected()
    query_bytes = variant.query.itemsize
    problem.q.view(torch.uint8)[0, 3, 8 * query_bytes : 9 * query_bytes] = 0xFF
    key = problem.keys[1].view(torch.uint8)[77]
    if variant.cache == MXFP4:
        key[variant.width // 2 + 1] = 0xFF  # it has no NaN but that of its scales
    else:
        key[4:6] = 0xFF
    result = problem.results(backend)
    spoilt = torch.zeros_like(result[1], dtype=torch.bool)
    spoilt[0, 3] = spoilt[problem.rows(1)] = True
    assert all(out[spoilt].isnan().all() for out in result[::2])
    assert_close([x[~spoilt] for x in result], [x[~spoilt] for x in expected])


@each([*KINDS, *TILE_CONFIGS, WIDE_TREE], [RAGGED, APART, PACKED])
def test_views_give_the_contiguous_result(backend, variant):
    problem = random_problem([70, 0, 9] if INTERPRETING else [130, 0, 333], variant)
    given = problem.lay_out()
    expected = problem.check(backend, given)

    def fused(q):
        tokens, heads, width = q.shape
        return q.new_empty(heads, tokens, 1008)[..., 16 : 16 + width].transpose(0, 1).copy_(q)

    def interleaved(kv):
        return spread(spread(kv, 0, 3), 1, 3).unsqueeze(2)

    def cache_part(x):
        x = spread(x, 0, 2) if x.ndim == 1 else interleaved(x)
        return x[:, 0] if variant.kind == "ragged" and x.ndim > 1 else x

    indices = tuple(x if x is None else spread(x, x.ndim - 1, 3) for x in given.batch._indices)
    views = Arguments(
        on_parts(fused, given.q),
        on_parts(cache_part, given.kv, cache_part),
        foveal.Batch(_indices=Indices(*indices)),
        on_parts(fused, given.q_rope),
        on_parts(cache_part, given.kv_rope),
        on_parts(lambda mask: spread(mask.mT, 0, 2).mT, given.tree_mask),
    )
    whole = expected[0].new_full((2 * len(problem.q), variant.heads + 1, 528), torch.nan)
    out = whole[::2, 1:, 16:]
    assert_same(expected, problem.decode(backend, views, out=out))
    assert whole.isnan().sum() == whole.numel() - out.numel()


@each([PAGED])
def test_unaligned_query_and_output(backend, variant):
    problem = random_problem([130, 0, 33], variant)
    q, kv, batch, *_ = problem.lay_out()
    out = q.new_empty(3, 16, 515)[..., 1:513]
    problem.check(backend, (q.new_empty(3, 16, 577)[..., 1:].copy_(q), kv, batch), out=out)


@each(KINDS + TILE_CONFIGS, [*KINDS, HALF, PACKED])
def test_keys_past_32_bits(backend, variant):
    problem = random_problem([16], variant)
    given = problem.lay_out(poison=False)
    expected = problem.results(backend, given)
    assert_close(expected, problem.expected())
    step, results = 1280 * variant.page_size, []
    with gigabytes(2**32 + 32 * step) as memory:
        for first in (2**31 // step + 1, 2**32 // step + 1):
            place = partial(Shelves(memory, step).place, first=first)
            indices, pages = list(given.batch._indices), 1 if variant.kind == "ragged" else 3
            indices[pages] = indices[pages] + first
            far = given._replace(
                kv=on_parts(place, given.kv, partial(place, skew=2)),  # unaligned, as before
                kv_rope=on_parts(place, given.kv_rope),
                batch=foveal.Batch(_indices=Indices._make(indices)),
            )
            results.append(problem.results(backend, far))
    for result in results:
        assert_same(expected, result)


@each([PAGED, *TILE_CONFIGS], [DRAFTS])
def test_query_and_output_past_32_bits(backend, variant):
    problem = random_problem([3, 20, 200], variant)
    given = problem.lay_out()
    expected = problem.check(backend, given)
    step = (2**32 // (len(problem.q) - 1) // 16 + 1) * 16
    with gigabytes(2**32 + 2**20) as memory:
        place = Shelves(memory, step).place
        far = given._replace(q=on_parts(place, given.q), q_rope=on_parts(place, given.q_rope))
        out, lse = problem.decode(backend, far, out=place(dirty_out(problem)))
        out = out.clone()
    assert_same(expected, (out, lse))
