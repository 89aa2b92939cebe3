"""sparse_mla against its oracle: invalid entries, empty rows, splitting and dealing."""

from dataclasses import replace

import pytest
import torch
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.memory import on_parts
from support.mla_problems import assert_close, assert_rows_close, assert_same, index
from support.mla_variants import FN, each
from support.sparse_problems import INT_MAX, INT_MIN, random_problem
from support.sparse_variants import (
    APART,
    FNUZ_CACHE,
    MODEL,
    OPTIONS,
    PLAIN,
    RECORDS,
    VARIANTS,
    WIDE,
    WIDE_OPTIONS,
    WIDE_RECORDS,
)

import foveal

SPREAD = [*MODEL, OPTIONS, WIDE_OPTIONS]


@pytest.fixture(autouse=True)
def _skip_what_hopper_does_not_read(request):
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if "hopper" in params.values() and not params.get("variant", PLAIN).on_hopper:
        pytest.skip("the Hopper kernels do not read this cache")


def is_split(plan):
    return any(segment.slot is not None for segment in plan.segments)


@each(VARIANTS, [x for x in VARIANTS if x not in (WIDE, WIDE_RECORDS)])
def test_invalid_entries_are_ignored_wherever_they_stand(backend, variant):
    sizes = [(3, 333), (5, 2048), (150, 200), (1, 1)] if HAS_GPU else [(2, 37)]
    for tokens, k in sizes:
        random_problem(tokens, k, variant).check(backend)


@pytest.mark.parametrize("heads", [129, 200])
def test_more_heads_than_two_blocks_hold(backend, heads):
    tokens, k = (70, 300) if HAS_GPU else (1, 9)
    random_problem(tokens, k, WIDE._replace(heads=heads)).check(backend)


@pytest.mark.gpu
@each(VARIANTS)
def test_each_entry_of_a_tile_is_masked_alone(kernel, variant):
    """Token n lacks entry n, and token 128 + n has no other."""
    problem = random_problem(256, 128, variant, spoilt=0)
    diagonal = torch.eye(128, dtype=torch.bool, device=DEVICE)
    problem.indices[torch.cat([diagonal, ~diagonal])] = -1
    if variant.lengths:
        problem.lengths.fill_(128)
    problem.check(kernel)


@each(SPREAD, [PLAIN, OPTIONS])
def test_rows_and_tiles_without_a_key(backend, variant):
    k = 700 if HAS_GPU else 40
    problem = random_problem(4, k, variant, spoilt=0)
    problem.indices[0], problem.indices[1, :-1], problem.indices[2, 1:] = -1, INT_MAX, INT_MIN
    if variant.lengths:
        problem.lengths = index([k, INT_MAX, k + 1, INT_MIN])
    for invariant in (False, True):
        out, _ = problem.check(backend, batch_invariant=invariant)
        assert not out[0].any() and out[1:3].any(-1).all()


@each([PLAIN, OPTIONS] + [WIDE_OPTIONS] * HAS_GPU)
def test_no_entries_no_slots_and_no_tokens(backend, variant):
    assert not random_problem(2, 0, variant).check(backend)[0].any()
    problem = random_problem(2, 5, variant)
    assert not replace(problem, keys=problem.keys[:0]).check(backend)[0].any()
    out, lse = random_problem(0, 5, variant).attend(backend)
    assert out.shape == (0, variant.heads, 512) and lse.shape == (0, variant.heads)


@each(SPREAD, [RECORDS])
def test_nothing_unselected_changes_a_bit(kernel, variant, scratches):
    """Neither NaN in the cache, the output and the scratch, nor entries past a row's length."""
    problem = random_problem(2, 500 if HAS_GPU else 40, variant)
    clean = replace(problem, indices=problem.indices.masked_fill(~problem.counted(), -1))
    expected = clean.attend(kernel, clean.lay_out(poison=False))
    assert_same(problem.check(kernel, out=torch.full_like(expected[0], torch.nan)), expected)
    assert any((scratch != 0xFF).any() for scratch in scratches)


@each([OPTIONS, WIDE_OPTIONS], [OPTIONS])
def test_infinite_sinks_and_a_negative_scale(backend, variant):
    problem = replace(random_problem(2, 20, variant), softmax_scale=-0.05)
    problem.sinks[0] = -torch.inf
    problem.indices[1] = -1
    expected = problem.expected()
    problem.sinks[1] = torch.inf
    out, lse = problem.attend(backend)
    assert not out[:, 1].any() and lse[:, 1].isposinf().all()
    others = torch.arange(variant.heads, device=DEVICE) != 1
    assert_close((out[:, others], lse[:, others]), [x[:, others] for x in expected])


@each(VARIANTS, [FNUZ_CACHE])
def test_tokens_that_fill_the_device_are_not_split(kernel, variant):
    problem = random_problem(3, 150 if HAS_GPU else 33, variant)
    ctas = int(problem.plan(kernel).tiles.split()[0])
    few = torch.arange(17 * ctas - 1 if HAS_GPU else 2 * ctas) % 3
    assert is_split(problem.plan(kernel)) and not is_split(problem.select(few).plan(kernel))
    assert_close(problem.select(few).attend(kernel), [x[few] for x in problem.expected()])


@pytest.mark.gpu
@each(SPREAD)
def test_any_number_of_tokens(kernel, variant):
    problem = random_problem(7, 330, variant)
    expected = problem.expected()
    for tokens in (1, 64, 65, 128, 133, 257, 1000):
        few = torch.arange(tokens) % 7
        assert_close(problem.select(few).attend(kernel), [x[few] for x in expected])


@pytest.mark.gpu
@each(SPREAD)
def test_rows_either_side_of_tile_edges(kernel, variant):
    """Split and whole. The table ends there, or with `lengths` goes on with keys."""
    whole = random_problem(2, 1100, variant, spoilt=0)
    for k in (edge + step for edge in (64, 512, 1024) for step in (-1, 0, 1)):
        cut = {"lengths": index([k, k])} if variant.lengths else {"indices": whole.indices[:, :k]}
        for invariant in (False, True):
            replace(whole, **cut).check(kernel, batch_invariant=invariant)


@pytest.mark.gpu
@each([WIDE, RECORDS])
def test_a_row_longer_than_a_lap(kernel, variant):
    random_problem(2, 17_000, variant).check(kernel, batch_invariant=True)


@each([*SPREAD, APART], [APART])
def test_batch_invariant(kernel, variant):
    problem = random_problem(3, 900 if HAS_GPU else 20, variant)
    alone = problem.select([1]).check(kernel, batch_invariant=True)
    for tokens in (3, 300) if HAS_GPU else (5,):
        batch = problem.select(torch.arange(tokens) % 3)
        batch.indices = torch.nn.functional.pad(batch.indices, (0, tokens), value=-1)
        for x, wanted in zip(batch.attend(kernel, batch_invariant=True), alone, strict=True):
            assert (x[1::3] == wanted).all()


@each([OPTIONS, APART], [OPTIONS])
def test_the_plan_covers_each_entry_once(kernel, variant):
    problem = random_problem(9, 200, variant)
    lengths = problem.lengths.tolist() if variant.lengths else [200] * 9
    for invariant in (False, True):
        plan = problem.plan(kernel, batch_invariant=invariant)
        covered = sorted(
            (x.request, key) for x in plan.segments if x.rows.start == 0 for key in x.keys
        )
        assert covered == [(n, key) for n, length in enumerate(lengths) for key in range(length)]
        assert is_split(plan) != invariant


def test_a_repeated_slot_counts_each_time(backend):
    problem = replace(random_problem(2, 2), indices=index([[5, -1], [5, 5]]))
    problem.q[1] = problem.q[0]
    _, lse = problem.check(backend)
    assert torch.allclose(lse[1] - lse[0], torch.tensor(2.0, device=DEVICE).log(), atol=1e-4)


@each([OPTIONS] + [WIDE_OPTIONS] * HAS_GPU)
def test_views_give_the_contiguous_result(backend, variant):
    problem = random_problem(2, 20 if INTERPRETING else 200, variant)
    given = problem.lay_out()
    expected = problem.check(backend, given)
    views = {
        "q": given["q"].transpose(0, 1).contiguous().transpose(0, 1),
        "kv": on_parts(lambda kv: kv.unsqueeze(2), given["kv"]),
        "indices": given["indices"].T.contiguous().T,
        "lengths": given["lengths"].repeat_interleave(3)[::3],
        "sinks": given["sinks"].repeat_interleave(2)[::2],
    }
    whole = torch.full((2, variant.heads + 2, 512), 7, dtype=torch.bfloat16, device=DEVICE)
    assert_same(problem.attend(backend, given | views, out=whole[:, 1:-1]), expected)
    assert (whole[:, [0, -1]] == 7).all()


def test_contiguous_pages_are_one_run_of_slots(backend):
    problem = random_problem(2, 20)
    given = problem.lay_out()
    paged = given | {"kv": given["kv"].unflatten(0, (-1, 8))}
    assert_same(problem.attend(backend, paged), problem.check(backend, given))


@pytest.mark.gpu
@each([x for x in VARIANTS if x.query == FN])
def test_an_fp8_query_without_an_lse(kernel, variant):
    problem = random_problem(5, 500, variant)
    assert_rows_close(problem.attend(kernel, return_lse=False), problem.expected()[0], 4e-2)


def test_torch_compile():
    problem = random_problem(2, 20, OPTIONS)
    given = problem.lay_out()
    compiled = torch.compile(foveal.sparse_mla, fullgraph=True, backend="aot_eager")
    assert_same(problem.attend(None, given, compiled), problem.check(None, given))


@pytest.mark.parametrize("softmax_scale", [1e33, -1e33])
def test_a_repeated_key_shares_its_weight_at_any_score(backend, softmax_scale):
    """The logarithm of its count is then lost in the log-sum-exp."""
    problem = replace(random_problem(1, 5, spoilt=0), softmax_scale=softmax_scale)
    problem.indices.fill_(7)
    problem.check(backend)
