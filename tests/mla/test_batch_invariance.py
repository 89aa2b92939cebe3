"""With batch_invariant=True, a request has the same bits in any batch."""

import pytest
import torch
from support.graphs import capture, refill
from support.machine import HAS_GPU, INTERPRETING
from support.mla_problems import assert_close, assert_same, random_problem
from support.mla_variants import INVARIANT, PACKED_INVARIANT, WIDE_INVARIANT, each

ALL = [INVARIANT, PACKED_INVARIANT, WIDE_INVARIANT]
LENGTH, OTHERS = (8192, 63) if HAS_GPU else (600, 3)


def crowd(variant, tokens=None):
    """Request 0 is the one to watch."""
    lengths = torch.randint(0, LENGTH // 4, (OTHERS,)).tolist()
    return random_problem([LENGTH, *lengths], variant, q_gain=2, tokens=tokens)


def batches():
    others = list(range(1, OTHERS + 1))
    half = OTHERS // 2
    yield [0, *others]
    yield [*others[:half], 0, *others[half:]]
    if not INTERPRETING:
        yield from ([*others[::-1], 0], [1, 0], [*others * 5, 0])


def result_of(request, problem, result):
    return [x[problem.rows(request)] for x in result]


def assert_invariant(backend, everyone):
    expected = everyone.select([0]).check(backend)
    for requests in batches():
        problem = everyone.select(requests)
        assert_same(expected, result_of(requests.index(0), problem, problem.decode(backend)))


@each(ALL, [INVARIANT])
def test_alone_among_others_and_at_any_position(backend, variant):
    assert_invariant(backend, crowd(variant))


@pytest.mark.parametrize("tokens", [1] if INTERPRETING else [1, 3])
@each(ALL[1:], [PACKED_INVARIANT])
def test_among_requests_of_other_token_counts(backend, variant, tokens):
    """Their mean decides how many CTAs form a group."""
    others = [(5, 0, 1, 2)[nth % 4] for nth in range(OTHERS)]
    variant = variant._replace(heads=4) if INTERPRETING else variant
    assert_invariant(backend, crowd(variant, [tokens, *others]))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [WIDE_INVARIANT.cache, INVARIANT.cache], ids=str)
def test_a_cta_without_rows_passes_over_several_chunks(kernel, cache):
    """CTA groups have two CTAs, and a request of one token has only one Q tile."""
    variant = WIDE_INVARIANT._replace(heads=64, cache=cache)
    random_problem([4096] * 64, variant, tokens=[1, 3] * 32).check(kernel)


@each(ALL, [])
def test_every_request_of_a_batch_has_its_lone_bits(backend, variant):
    """They lie either side of the lengths at which the chunks may grow."""
    edges = [2**bits for bits in range(6, 17 if HAS_GPU else 10)]
    problem = random_problem([0, 1] + [edge + step for edge in edges for step in (0, 1)], variant)
    result = problem.check(backend)
    for request in range(len(problem.keys)):
        assert_same(problem.select([request]).decode(backend), result_of(request, problem, result))


@each(ALL)
def test_a_lone_request_is_still_split(kernel, variant):
    """And in the same places as in a batch."""
    everyone = random_problem([8192, 700, 3000], variant)
    alone, among = (everyone.select(x).plan(kernel).segments for x in ([0], [1, 2, 0]))
    assert len({x.cta for x in alone if 0 in x.rows}) >= (4 if HAS_GPU else 1)
    assert len({x.cta for x in alone}) >= (8 if HAS_GPU else 4)
    parts = {(x.rows, x.keys) for x in alone}
    assert parts == {(x.rows, x.keys) for x in among if x.request == 2}
    assert len({keys for _, keys in parts}) >= 4


@pytest.mark.gpu
@each(ALL)
def test_under_a_graph(kernel, variant):
    everyone = crowd(variant)
    expected = everyone.select([0]).check(kernel)
    arguments = everyone.lay_out()
    refill(arguments, random_problem([1] * (OTHERS + 1), variant).lay_out())
    graph, result = capture(lambda: everyone.decode(kernel, arguments))
    for requests in batches():
        if len(requests) == OTHERS + 1:
            problem = everyone.select(requests)
            refill(arguments, problem.lay_out())
            graph.replay()
            assert_same(expected, result_of(requests.index(0), problem, result))
    assert_close(result, everyone.select([*range(OTHERS, 0, -1), 0]).expected())
