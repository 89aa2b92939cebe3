"""Which keys each token sees: the causal rule, windows and tree masks."""

from dataclasses import replace

import pytest
import torch
from support.machine import DEVICE, INTERPRETING
from support.mla_problems import assert_close, assert_same, random_problem
from support.mla_variants import ANY_SHAPE, DRAFTS, TREE, WIDE_CAUSAL, WIDE_TREE, WINDOWED, each

import foveal

each_tree = each([TREE, WIDE_TREE], [TREE])


def with_all_tokens(lengths, variant):
    return random_problem(lengths, variant, tokens=[variant.tokens] * len(lengths))


@each([DRAFTS, WIDE_CAUSAL, *(x._replace(tokens=4) for x in ANY_SHAPE[::3])], [DRAFTS])
def test_causal_with_more_tokens_than_keys(backend, variant):
    """The last token has the last key, so the first ones have none."""
    lengths = list(range(variant.tokens + 1))
    out, lse = with_all_tokens(lengths, variant).check(backend)
    for request, keys in enumerate(lengths):
        blind = slice(request * variant.tokens, (request + 1) * variant.tokens - keys)
        assert (out[blind] == 0).all() and lse[blind].isneginf().all()
    assert lse.isfinite().sum() == sum(lengths) * variant.heads


@each([DRAFTS, WIDE_CAUSAL], [DRAFTS])
def test_later_keys_do_not_reach_earlier_tokens(backend, variant):
    problem = random_problem([65], variant)
    before = problem.check(backend)
    (keys,) = problem.key_values()
    keys[-1] = -keys[-1]
    after = problem.with_keys([keys]).check(backend)
    assert_same([x[:-1] for x in before], [x[:-1] for x in after])
    assert (before[1][-1] != after[1][-1]).any()


@each_tree
def test_lower_triangular_tree_is_causal(backend, variant):
    problem = with_all_tokens([66, 3], variant)
    problem.tree = torch.ones_like(problem.tree).tril()
    causal = replace(problem, variant=variant._replace(mask="causal"), tree=None)
    assert_close(problem.decode(backend), causal.expected())


@each_tree
def test_full_tree_is_no_mask(backend, variant):
    problem = with_all_tokens([66, 3], variant)
    problem.tree = torch.ones_like(problem.tree)
    unmasked = replace(problem, variant=variant._replace(mask="none"), tree=None)
    assert_close(problem.decode(backend), unmasked.expected())


@each_tree
def test_requests_share_a_tree_by_expand(backend, variant):
    problem = with_all_tokens([20, 9], variant)
    shared = problem.tree[0].expand_as(problem.tree)
    problem.tree = shared.clone()
    assert_same(problem.check(backend), problem.decode(backend, tree_mask=shared))


@each_tree
def test_tree_rows_that_see_nothing(backend, variant):
    """Token 1 sees no draft token. Only the second request has other keys."""
    tokens = variant.tokens
    problem = with_all_tokens([tokens, tokens + 1], variant)
    problem.tree[:, 1] = False
    out, lse = problem.check(backend)
    assert (out[1] == 0).all() and lse[1].isneginf().all() and lse[tokens + 1].isfinite().all()


@each_tree
def test_tree_across_a_tile_edge(backend, variant):
    """The draft tokens' keys score highly, so that one wrong entry shows."""
    tokens = variant.tokens
    lengths = [64 + 2] if INTERPRETING else [*range(63, 65 + tokens), 2, 256 + 2, 1024 + 1]
    problem = with_all_tokens(lengths, variant)
    keys = problem.key_values()
    for k in keys:
        k[:, 575], k[-tokens:, 575] = 0, 16
    problem.q[..., 575] = 8
    problem.with_keys(keys).check(backend)


@each([WIDE_TREE], [])
def test_padding_of_a_tree_is_not_read(backend, variant):
    tokens = [17, 3, 0, 9]
    problem = random_problem([70, 130, 5, 9], variant, tokens=tokens)
    expected = problem.check(backend)
    for fill in (False, True):
        padded = torch.full((len(tokens), 20, 20), fill, device=DEVICE)
        for mask, tree, count in zip(padded, problem.tree, tokens, strict=True):
            mask[:count, :count] = tree[:count, :count]
        assert_same(expected, problem.decode(backend, tree_mask=padded))


@each([WIDE_TREE], [])
def test_nothing_is_read_past_a_tree_that_is_too_small(kernel, variant):
    """The host cannot know that one request has more than its share of the tokens."""
    problem = random_problem([70, 30], variant, tokens=[1, 7])
    results = []
    for fill in (False, True):
        around = torch.full((2, 8, 8), fill, device=DEVICE)
        out = problem.decode(kernel, tree_mask=around[:, :4, :4].fill_(True))[0].cpu()
        with pytest.raises(ValueError, match="tree_mask: request 1 has more tokens"):
            foveal.check_errors()
        assert out[1:].isnan().all() and out[0].isfinite().all()
        results.append(out[0])
    assert torch.equal(*results)


@each(WINDOWED, WINDOWED[:4:3])
@pytest.mark.parametrize("left", [0, 63, 700][: 2 if INTERPRETING else 3])
def test_a_window_needs_no_key_or_page_before_it(backend, variant, left):
    lengths = [0, 1, 65, 200] + [64, 129, 764, 3000] * (not INTERPRETING)
    replace(random_problem(lengths, variant), window=(left, 0)).check(backend)


@each([x._replace(mask="none") for x in WINDOWED[-1:]])
@pytest.mark.parametrize("window", [(40, 1), (-1, 1), (40, -1)], ids=str)
def test_a_window_to_both_sides(backend, variant, window):
    replace(random_problem([3, 150], variant, tokens=[1, 4]), window=window).check(backend)


@each(WINDOWED[:1])
def test_a_row_without_keys_has_its_sink_as_its_lse(backend, variant):
    problem = random_problem([0], variant)
    out, lse = problem.check(backend)
    assert not out.any()
    torch.testing.assert_close(lse[0], problem.sinks)
