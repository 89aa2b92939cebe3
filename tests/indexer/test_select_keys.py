"""select_keys gives the indices of the two calls, within any budget that holds a row."""

import re

import pytest
import torch
from support.indexer_problems import bits, causal_spans, random_problem, random_spans
from support.indexer_rankings import best_indices
from support.indexer_variants import DECODE, FEW, MODEL, ODD_PAGES, SMALL
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.memory import gigabytes, peak_bytes
from support.mla_variants import FN, each

import foveal

gpu = pytest.mark.gpu
COUNT = 24


def expected_keys(problem, given, count, backend):
    """The best of that back end's logits, which are checked first."""
    logits = foveal.indexer_logits(**given, fill=False, backend=backend)
    problem.assert_close(logits, backend, fill=False)
    pages = given.get("block_table"), problem.variant.page_size
    return best_indices(logits.cpu(), count, problem.starts, problem.ends, *pages).to(DEVICE)


def least_budget(given, count, backend):
    with pytest.raises(ValueError, match="max_scratch_bytes is 0") as error:
        foveal.select_keys(**given, count=count, max_scratch_bytes=0, backend=backend)
    return int(re.search(r"at least (\d+)", str(error.value))[1])


def assert_any_budget_gives(expected, given, backend, row_counts):
    count = expected.shape[1]
    least = least_budget(given, count, backend)
    for rows in row_counts:
        options = {"count": count, "max_scratch_bytes": rows * least + 3, "backend": backend}
        out = torch.full_like(expected, 12345)
        assert foveal.plan(foveal.select_keys, **given, **options).scratch_bytes <= rows * least
        assert foveal.select_keys(**given, **options, out=out) is out
        assert torch.equal(out, expected), f"{rows} rows at a time"


@each([MODEL, SMALL, DECODE], [DECODE])
def test_equals_the_two_calls(backend, variant, scratches):
    length = 128 if INTERPRETING else 700
    spans = [(0, length), (0, 0), (5, 20), (70, length - 1)][: 2 if INTERPRETING else None]
    given = random_problem(variant, spans, length).lay_out()
    logits = foveal.indexer_logits(**given, backend=backend)
    ranges = {name: given.get(name) for name in ("starts", "ends", "block_table")}
    page_size = variant.page_size if variant.is_paged else None
    expected = foveal.top_k(logits, COUNT, **ranges, page_size=page_size, backend=backend)
    found = foveal.select_keys(**given, count=COUNT, backend=backend)
    assert found.dtype == torch.int32 and torch.equal(found, expected)
    assert (found[0] >= 0).all() and (found[1] == -1).all()


@each([SMALL] + [MODEL] * HAS_GPU, [])
def test_any_budget_for_blocks_of_rows(backend, variant, scratches):
    problem = random_problem(variant, random_spans(130, 701), 701)
    given = problem.lay_out()
    expected = expected_keys(problem, given, COUNT, backend)
    assert_any_budget_gives(expected, given, backend, [1, 7, 63, 64, 65, 129, 130, 10**15])


@each([ODD_PAGES, DECODE])
def test_any_budget_for_rows_of_several_requests(backend, variant, scratches):
    """The budgets cut requests anywhere."""
    rows, length = (2 * variant.tokens, 60) if INTERPRETING else (5 * variant.tokens, 300)
    problem = random_problem(variant, random_spans(rows, length), length)
    if INTERPRETING:  # where a row with keys takes long
        problem.ends[1 : variant.tokens - 2] = problem.ends[variant.tokens + 4 :] = 0
    given = problem.lay_out()
    expected = expected_keys(problem, given, 8, backend)
    cuts = [variant.tokens + 1] + [1, 3, variant.tokens, rows - 1] * (not INTERPRETING)
    assert_any_budget_gives(expected, given, backend, cuts)


@each([FEW])
def test_the_error_names_the_least_budget(backend, variant, scratches):
    """The rows are longer than a chunk, so the top-k needs scratch too."""
    length = 70_001 if HAS_GPU else 301
    problem = random_problem(variant, [(1, length), (9, 60), (0, 0), (5, 6)], length)
    given = problem.lay_out()
    least = least_budget(given, COUNT, backend)
    assert 4 * length <= least <= 6 * length
    out = torch.full((len(problem.q), COUNT), 12345, dtype=torch.int32, device=DEVICE)
    options = {"count": COUNT, "out": out, "backend": backend}
    with pytest.raises(ValueError, match=f"at least {least}$"):
        foveal.select_keys(**given, **options, max_scratch_bytes=least - 1)
    assert (out == 12345).all()
    foveal.select_keys(**given, **options, max_scratch_bytes=least)
    assert torch.equal(out, expected_keys(problem, given, COUNT, backend))
    assert all(x.nbytes <= least for x in scratches)


@each([FEW])
def test_keys_with_equal_logits_are_chosen_from_the_front(backend, variant):
    problem = random_problem(variant, [(7, 60)], 60)
    problem.weights.zero_()
    found = foveal.select_keys(**problem.lay_out(), count=8, backend=backend)
    assert found.tolist() == [list(range(7, 15))] * variant.tokens


@each([FEW])
def test_no_keys(backend, variant):
    given = random_problem(variant, [(0, 5)], 64).lay_out()
    given["k"] = foveal.Quantized(given["k"].data[:0], given["k"].scale[:0])
    assert foveal.select_keys(**given, count=4, backend=backend).tolist() == [[-1] * 4] * 4


@gpu
@each([MODEL, SMALL])
def test_more_than_65536_rows(kernel, variant):
    """They repeat, so that the answer is quick."""
    problem = random_problem(variant, random_spans(100, 130), 130)
    given = problem.lay_out()
    expected = expected_keys(problem, given, COUNT, kernel)
    rows = torch.arange(66_000, device=DEVICE) % 100
    many = {name: bits(x)[rows].view(x.dtype) for name, x in given.items() if name != "k"}
    out = expected.new_full((len(rows), COUNT), 12345)
    foveal.select_keys(**given | many, count=COUNT, out=out, backend=kernel)
    assert torch.equal(out, expected[rows])


def against_a_million_keys(rows):
    given = random_problem(SMALL, causal_spans(rows, 2**20), 1).lay_out(poison=False)
    codes = torch.randn(2**20, SMALL.size, device=DEVICE).to(FN)
    return given | {"k": foveal.Quantized(codes, torch.rand(2**20, device=DEVICE) + 0.5)}


@gpu
def test_scratch_past_32_bits(kernel):
    """The last rows' logits lie past 2**31 elements, and so do all candidates."""
    given = against_a_million_keys(2112) | {"count": 2048, "backend": kernel}
    expected = foveal.select_keys(**given, max_scratch_bytes=2**30)
    given["max_scratch_bytes"] = 2**34
    assert foveal.plan(foveal.select_keys, **given).tiles == "2112 rows at a time"
    with gigabytes(0):  # the call allocates them
        found = foveal.select_keys(**given)
    assert torch.equal(found, expected)


@gpu
def test_8192_queries_against_a_million_keys_within_a_gibibyte(kernel):
    rows, count = 8192, 2048
    given = against_a_million_keys(rows)
    out = torch.full((rows, count), -2, dtype=torch.int32, device=DEVICE)
    options = {"count": count, "max_scratch_bytes": 2**30, "out": out, "backend": kernel}
    peak = peak_bytes(lambda: foveal.select_keys(**given, **options))
    assert peak == foveal.plan(foveal.select_keys, **given, **options).scratch_bytes <= 2**30
    for first in range(0, rows, 128):
        some = {name: x if name == "k" else x[first : first + 128] for name, x in given.items()}
        logits = foveal.indexer_logits(**some, fill=False, backend=kernel)
        found = foveal.top_k(logits, count, some["ends"], starts=some["starts"], backend=kernel)
        assert torch.equal(found, out[first : first + 128])
    expected = best_indices(logits[-2:], count, some["starts"][-2:], some["ends"][-2:])
    assert torch.equal(out[-2:].cpu(), expected)


@each([SMALL, DECODE, MODEL], [DECODE, SMALL])
@pytest.mark.parametrize("length", [300] + [40_000] * HAS_GPU)
def test_positions_count_from_the_start_of_a_request(backend, variant, length):
    spans = [(0, length), (0, 0), (5, 20), (-3, 9), (70, length - 1)]
    given = random_problem(variant, spans, length).lay_out()
    logits = foveal.indexer_logits(**given, backend=backend)
    ranges = {name: given.get(name) for name in ("starts", "ends")}
    expected = foveal.top_k(logits, COUNT, **ranges, backend="reference")
    if variant.is_paged:
        ranges |= {"block_table": given["block_table"], "page_size": variant.page_size}
    elif variant.starts:
        expected = (expected - given["starts"].clamp_min(0)[:, None]).where(expected >= 0, -1)
    options = {"count": COUNT, "positions": True, "backend": backend}
    assert torch.equal(foveal.top_k(logits, **ranges, **options), expected)
    assert torch.equal(foveal.select_keys(**given, **options), expected)
