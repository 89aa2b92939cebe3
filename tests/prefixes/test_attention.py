"""Attention over a batch from `share_prefixes`, against float64 over each request's own keys."""

import contextlib
import random

import pytest
import torch
from support.graphs import capture, refill
from support.machine import HAS_GPU, INTERPRETING
from support.mla_problems import WILD, assert_rows_close, assert_same
from support.mla_variants import each
from support.paged_variants import INVARIANT
from support.shared_problems import (
    EVERY_OPTION,
    GQA,
    INT4,
    LATENT,
    LATENT_TREE,
    MIXED,
    MLA,
    PAGED,
    Tree,
    attend,
    pages_of,
    random_tree,
    rollouts,
    shared,
    shared_problem,
)

import foveal

both_ops = each([GQA, LATENT])
SMALL = rollouts(5, 1, 320, 20)


def groups_of(problem, backend, given):
    return [(x.requests, x.keys) for x in problem.plan(backend, given).groups]


def serves(variant, backend):
    """The portable MLA kernel has Q tiles of 16 rows, which must hold two requests."""
    if backend == "portable" and variant in MLA:
        return variant.group * (1 if variant.q_indptr else variant.tokens) <= 8
    return backend != "reference"


@each(PAGED + MLA, [GQA, MIXED, EVERY_OPTION, LATENT, LATENT_TREE])
def test_two_levels_beside_a_loner_and_a_chunk(backend, variant):
    first, second = (576, 1664) if variant.page_size < 544 else (1088, 2176)
    lengths = [second + 30, 200, first + 9, second + 8, first + 60, first + 40]
    links = [(2, 0, first), (3, 0, second), (4, 0, first), (5, 0, first)]
    tokens = [2, 1, 1, 1, 11, 4] if variant != LATENT else [1, 1, 1, 1, 2, 0]
    problem, given = shared_problem(variant, Tree(lengths, links), tokens)
    given = shared(problem, given, backend)
    problem.check(backend, given)
    groups = groups_of(problem, backend, given)
    assert [x[:2] for x, _ in groups] == [(0, 2), (0, 3)] * serves(variant, backend)


@each(INT4, INT4[2:])
def test_int4(backend, variant):
    """Reading it is so cheap that only a large group gains."""
    problem, given = shared_problem(variant, rollouts(9, 1, 576, 20), [2, 1])
    given = shared(problem, given, backend)
    problem.check(backend, given)
    assert len(groups_of(problem, backend, given)) == serves(variant, backend)


@pytest.mark.gpu
@each(PAGED + MLA)
@pytest.mark.parametrize("seed", range(3))
def test_random_trees(kernel, variant, seed):
    draw = random.Random(seed)
    tree = random_tree(draw, (7, 40, 300)[seed], (20_000, 3000, 1000)[seed])
    tokens = [draw.randint(1, 2), *draw.choices([1, 1, 1, 2, 4, 8, 0, 20], k=6)]
    problem, given = shared_problem(variant, tree, tokens)
    problem.check(kernel, shared(problem, given, kernel))


@pytest.mark.gpu
@each([GQA, MIXED, LATENT, MLA[1]])
@pytest.mark.parametrize("sizes", [(70, 1, 2048, 100), (9, 2, 20_000, 9000), (270, 20, 512, 1)])
def test_rollouts_give_the_same_bits_in_every_run(kernel, variant, sizes):
    problem, given = shared_problem(variant, rollouts(*sizes))
    result = problem.check(kernel, shared(problem, given, kernel))
    assert_same(result, attend(problem, kernel, shared(problem, given, kernel)))


@both_ops
def test_the_plan_shows_the_groups_and_the_saved_bytes(kernel, variant):
    problem, given = shared_problem(variant, SMALL)
    plan = problem.plan(kernel, shared(problem, given, kernel))
    assert plan.saved_bytes == 4 * 256 * (2 * 2 * 128 * 2 if variant == GQA else 576)
    assert "keys 0:256 are shared by requests 0, 1, 2, 3, 4" in str(plan)
    assert min(x.keys.start for x in plan.segments if x.keys) == 256
    assert "home" in str(plan) and all(x.slot is not None for x in plan.segments)
    problem, given = shared_problem(variant, rollouts(5, 1, 3200, 200))
    assert problem.plan(kernel, shared(problem, given, kernel)).scratch_bytes == plan.scratch_bytes


@both_ops
@pytest.mark.parametrize("tree", [SMALL, Tree([300, 0, 70], [])], ids=["little", "nothing"])
def test_the_plain_bits_where_sharing_does_not_pay(kernel, variant, tree, usual_threshold):
    problem, plain = shared_problem(variant, tree)
    given = shared(problem, plain, kernel)
    assert groups_of(problem, kernel, given) == []
    assert_same(attend(problem, kernel, given), attend(problem, kernel, plain))


@pytest.mark.parametrize(
    ("variant", "options", "name"),
    [(GQA, {"window": (40, 0)}, "a window"), (INVARIANT[0], {}, "batch_invariant")],
    ids=["window", "invariant"],
)
def test_options_under_which_nothing_is_shared(kernel, variant, options, name):
    problem, plain = shared_problem(variant, Tree([340] * 5, SMALL.links), **options)
    given = shared(problem, plain, kernel)
    assert f"no prefix is shared with {name}" in problem.plan(kernel, given).tiles
    assert_same(attend(problem, kernel, given), attend(problem, kernel, plain))


def test_tokens_of_an_empty_batch(backend):
    problem, given = shared_problem(GQA, Tree([], []), padding=(0, 2))
    assert not problem.check(backend, shared(problem, given, backend))[0].any()


@both_ops
def test_wild_words_cause_no_wild_access(kernel, variant):
    """A capture's words hold anything until its first replay. Results are then unspecified."""
    problem, given = shared_problem(variant, SMALL)
    given, draw = shared(problem, given, kernel), random.Random(0)
    sound = given.batch._prefixes.clone()
    for _ in range(3 if INTERPRETING else 200):
        words = sound.clone()
        for at in draw.sample(range(90), 6):
            words[at] = draw.choice([-1, 0, 1, 7, 300, WILD, -WILD])
        given.batch._prefixes.copy_(words)
        attend(problem, kernel, given)[0].cpu()
        with contextlib.suppress(ValueError):
            foveal.check_errors()
    given.batch._prefixes.copy_(sound)
    problem.check(kernel, given)


@both_ops
def test_requests_may_grow_shrink_or_change_their_tokens(kernel, variant):
    tree = Tree([400, 200, 330, 340, 500, 330], [(nth, 0, 320) for nth in (2, 3, 4, 5)])
    problem, given = shared_problem(variant, tree, [1, 1, 2, 0, 1, 1])
    q_indptr, _, lengths, table, _ = (x if x is None else x.clone() for x in given.batch._indices)
    table[1] = table[0]  # then, request 1 was longer, and all had other tokens
    earlier = foveal.Batch.paged(lengths * 0 + 321, table, q_indptr=q_indptr.new_tensor(range(7)))
    batch = foveal.share_prefixes(earlier, variant.page_size, backend=kernel)
    for old, new in zip(earlier._indices, given.batch._indices, strict=True):
        if old is not None:
            old.copy_(new)
    problem.check(kernel, given._replace(batch=batch))
    assert groups_of(problem, kernel, given._replace(batch=batch)) == [((0, 4, 5), range(256))]


@both_ops
@pytest.mark.parametrize(
    ("changed", "page", "argument", "lost"),
    [
        (3, None, "prefixes: request 3 no longer has the pages of its group", [3]),
        (0, None, "prefixes: request 4 no longer", [1, 2, 3, 4]),
        (2, -1, "block_table: request 2 has a page that is not in the cache", [2]),
    ],
    ids=["member", "leader", "wild"],
)
def test_a_changed_page_is_reported(kernel, variant, changed, page, argument, lost):
    problem, given = shared_problem(variant, SMALL)
    given = shared(problem, given, kernel)
    row = pages_of(given.batch, changed)
    row[256 // variant.page_size - 1] = row[0] if page is None else page
    out = attend(problem, kernel, given)[0].cpu()
    with pytest.raises(ValueError, match=argument):
        foveal.check_errors()
    kept = [nth for nth in range(5) if nth not in (changed, *lost)]
    assert out[lost].isnan().all()
    assert_rows_close(out[kept], problem.expected()[0].cpu()[kept])


@pytest.mark.gpu
@each([LATENT._replace(kind="indexed", page_size=1)])
@pytest.mark.parametrize("requests", [5, 70])
def test_a_page_that_changes_anywhere_in_a_long_prefix_is_reported(kernel, variant, requests):
    """With few requests, several CTAs divide the pages of each."""
    problem, given = shared_problem(variant, rollouts(requests, 1, 8192, 20))
    given = shared(problem, given, kernel)
    row = pages_of(given.batch, 3)
    for at in range(511, 8192, 512):
        kept, row[at] = row[at].item(), row[0]
        assert attend(problem, kernel, given)[0].view(requests, -1)[3].isnan().all()
        with pytest.raises(ValueError, match="request 3 no longer"):
            foveal.check_errors()
        row[at] = kept


@both_ops
def test_a_nan_query_stays_in_its_own_row(kernel, variant):
    problem, given = shared_problem(variant, SMALL, q_gain=4.0)
    given.q[1] = torch.nan
    out, kept = attend(problem, kernel, shared(problem, given, kernel))[0], [0, 2, 3, 4]
    assert_rows_close(out[kept], problem.expected()[0][kept])
    assert out[1].isnan().all()


@both_ops
def test_scratch_needs_no_initial_value(kernel, variant, scratches):
    problem, given = shared_problem(variant, SMALL if INTERPRETING else rollouts(40, 3, 4096, 900))
    given = shared(problem, given, kernel)
    problem.check(kernel, given)
    assert len(scratches[-1]) == problem.plan(kernel, given).scratch_bytes


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@both_ops
def test_a_graph_follows_new_tables_and_lengths(kernel, variant):
    problem, given = shared_problem(variant, Tree([4000] * 24, []))
    graph, result = capture(lambda: attend(problem, kernel, shared(problem, given, kernel)))
    for tree in rollouts(24, 2, 2048, 300), Tree([700] * 24, []), rollouts(24, 5, 1024, 1):
        other, arguments = shared_problem(variant, tree)
        refill(given, arguments)
        graph.replay()
        assert_rows_close(result[0], other.expected()[0])
