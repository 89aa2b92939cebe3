"""sparse_mla on values that are unlike normal random ones, with its rows split and whole."""

from dataclasses import replace

import pytest
import torch
from support.machine import DEVICE
from support.mla_problems import assert_close, index
from support.mla_stored import decode, encode
from support.mla_values import SPREADS, every_code
from support.mla_variants import BF16, FN, each
from support.sparse_problems import KV_SCALE, Q_SCALE, random_problem
from support.sparse_variants import MODEL, OPTIONS, PACKED, VARIANTS, WIDE_OPTIONS

pytestmark = pytest.mark.gpu

ALL = [x for x in VARIANTS if x.on_hopper and x.width == 576]
LONG = 131_072


def with_scores(variant, scores, values, indices):
    """One token, for whose heads slot n scores about `scores[n]` nats through the RoPE part."""
    problem = random_problem(1, len(indices), variant, slots=len(scores))
    keys, q = (
        torch.zeros(len(problem.keys), 576, device=DEVICE),
        torch.zeros_like(problem.q.float()),
    )
    keys[: len(scores), :512], keys[: len(scores), 512], q[..., 512] = values, scores, 1
    unit = (Q_SCALE if variant.query == FN else 1) * (KV_SCALE if variant.cache == FN else 1)
    stored = {"q": q.to(variant.query), "keys": encode(keys, variant.cache)}
    lengths = index([len(indices)]) if variant.lengths else None
    problem = replace(problem, **stored, indices=indices[None], lengths=lengths)
    return replace(problem, softmax_scale=1 / unit)


def check_split_and_whole(problem, kernel):
    given, expected = problem.lay_out(), problem.expected()
    for invariant in (False, True):
        assert_close(problem.attend(kernel, given, batch_invariant=invariant), expected)


@each(ALL)
@pytest.mark.parametrize(("k", "gap"), [(4096, 8), (LONG, 12), (LONG, 0)], ids=str)
def test_long_tail_under_one_peak(kernel, variant, k, gap):
    """The tail repeats one slot, which has the top key's values in some columns only."""
    values = torch.tensor([[1.0] * 4, [1, -1, 3, -3]], device=DEVICE).repeat(1, 128)
    indices = (torch.arange(k, device=DEVICE) > 0).int()
    check_split_and_whole(with_scores(variant, index([gap, 0]), values, indices), kernel)


@each(ALL)
def test_needle(kernel, variant):
    indices, scores = torch.randint(1, 300, (LONG,), device=DEVICE).int(), index([14] + [0] * 299)
    indices[LONG * 2 // 3] = 0
    values = torch.randn(300, 512, device=DEVICE)
    check_split_and_whole(with_scores(variant, scores, values, indices), kernel)


@each([x for x in ALL if x.query == BF16])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_any_finite_starting_maximum(kernel, variant, sign):
    scores, values = sign * index([1, 2, 4]), torch.randn(3, 512, device=DEVICE)
    problem = with_scores(variant, scores, values, index(range(200)) % 3)
    check_split_and_whole(replace(problem, q=problem.q * 1e33), kernel)


@each([*MODEL, OPTIONS, PACKED])
@pytest.mark.parametrize("spread", SPREADS)
def test_error_does_not_depend_on_the_spread(kernel, variant, spread):
    scores, values = SPREADS[spread](2048).to(DEVICE), torch.randn(2048, 512, device=DEVICE)
    check_split_and_whole(with_scores(variant, scores, values, index(range(2048))), kernel)


@each([*ALL, WIDE_OPTIONS])
def test_peaked_rows(kernel, variant):
    check_split_and_whole(replace(random_problem(2, 300, variant), softmax_scale=1 / 3), kernel)


@each([*ALL, WIDE_OPTIONS])
def test_nan_reaches_only_the_tokens_that_select_it(kernel, variant):
    """Slot 0 is where an ignored entry would be likely to lead."""
    problem = random_problem(3, 300, variant)
    problem.indices[problem.indices == 0] = -1
    expected = problem.expected()
    problem.keys.view(torch.uint8)[0], problem.indices[1, 77] = 0xFF, 0
    for invariant in (False, True):
        out, lse = problem.attend(kernel, batch_invariant=invariant)
        assert out[1].isnan().all()
        assert_close((out[::2], lse[::2]), [x[::2] for x in expected])


@each([x for x in ALL if x.cache != BF16])
def test_every_code_is_exact_as_a_value(kernel, variant):
    """Each token selects one key."""
    codes = every_code(variant.cache).to(DEVICE)
    problem = random_problem(len(codes), 1, variant, slots=len(codes))
    problem.keys.view(torch.uint8)[: len(codes)] = codes.view(torch.uint8)
    problem.indices[:, 0] = index(range(len(codes)))
    problem.q.view(torch.uint8).zero_()
    if variant.lengths:
        problem.lengths.fill_(1)
    if variant.sinks:
        problem.sinks.fill_(-torch.inf)
    given = problem.lay_out()
    if variant.cache == FN:
        given["kv"].scale.fill_(1)
    out, _ = problem.attend(kernel, given, batch_invariant=True)
    assert (out.double() == decode(codes, variant.cache)[:, None, :512]).all()
