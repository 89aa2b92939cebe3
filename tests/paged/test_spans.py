"""Tokens that see later keys: spans, and `causal` for each request."""

from dataclasses import replace

import pytest
import torch
from support.machine import DEVICE, INTERPRETING
from support.mla_problems import assert_close, index
from support.mla_variants import each
from support.paged_problems import random_problem
from support.paged_variants import AHEAD

import foveal

each_with_spans = each(AHEAD[:3], AHEAD[:1])


@each_with_spans
@pytest.mark.parametrize("window", [None, (50, 0)], ids=str)
def test_images_in_a_prompt_that_comes_in_chunks(backend, variant, window):
    """The second chunk starts within one image, and ends within another."""
    size = 20 if INTERPRETING else 256
    images = [[5, 5 + size], [5 + size, 5 + 2 * size], [0, 0], [3 * size, 4 * size]]
    lengths, tokens = [4 * size + 9, 3 * size + 7], [4 * size + 9, 2 * size]
    problem = random_problem(lengths, variant, tokens, window=window, spans=index([images] * 2))
    problem.check(backend)


@each_with_spans
def test_a_span_of_all_keys_is_no_causal_mask(backend, variant):
    problem = random_problem([40], variant, [33], spans=index([[[0, 2**31 - 1]]]))
    both_ways = replace(problem, causal=False, spans=None)
    assert_close(problem.attend(backend), both_ways.expected())


@each_with_spans
def test_no_spans(backend, variant):
    random_problem([40, 3], variant, spans=index([]).view(2, 0, 2)).check(backend)


@each(AHEAD[:1])
def test_other_integer_types(backend, variant):
    problem = random_problem([40, 3, 20], variant)
    given = problem.lay_out()
    problem.check(backend, given._replace(spans=given.spans.long(), causal=given.causal.int()))


@each(AHEAD[::3], AHEAD[:1])
def test_a_window_to_the_right_is_for_the_requests_that_are_not_causal(backend, variant):
    random_problem([90, 90], variant, [30], window=(40, 7)).check(backend)


@each_with_spans
@pytest.mark.parametrize("span", [[-1, -1], [9, 8]], ids=str)
def test_a_bad_span_is_loud_and_spares_other_requests(kernel, variant, span, monkeypatch):
    problem = random_problem([40, 30], variant, [9, 4])
    given, rows = problem.lay_out(), problem.rows(0)
    given.spans[1, 2] = index(span)
    out, lse = problem.attend(kernel, given)
    assert out[problem.rows(1)].isnan().all()
    assert_close((out[rows], lse[rows]), [x[rows] for x in problem.expected()])
    with pytest.raises(ValueError, match="bad contents in spans: request 1 "):
        foveal.check_errors()
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=r"spans has \[.*\] for request 1"):
        problem.attend(kernel, given)


@pytest.mark.gpu
@each(AHEAD[2:3])
def test_a_graph_follows_new_spans(kernel, variant):
    problem = random_problem([700, 300], variant, [600, 300])
    given, graph = problem.lay_out(), torch.cuda.CUDAGraph()
    problem.check(kernel, given)
    with torch.cuda.graph(graph):
        result = problem.attend(kernel, given)
    problem.spans = index([[[100, 356], [400, 656], [0, 0]]] * 2)
    problem.are_causal = torch.tensor([True, False], device=DEVICE)
    given.spans.copy_(problem.spans), given.causal.copy_(problem.are_causal)
    graph.replay()
    problem.assert_close(result)
