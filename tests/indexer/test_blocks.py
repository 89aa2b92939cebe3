"""DeepSeek-V4.1's two steps: the best blocks, and then the best keys among those."""

import pytest
import torch
from support.indexer_problems import WILD, random_problem
from support.indexer_variants import DECODE, MODEL, ODD_PAGES, SMALL
from support.machine import DEVICE, INTERPRETING
from support.mla_problems import index
from support.mla_variants import each
from support.wild import assert_reported

import foveal

LENGTH, SIZE = 192 if INTERPRETING else 2880, 8
SPANS = [(0, LENGTH), (0, 0), (5, 20), (70, LENGTH - 1)]
each_layout = each([MODEL, SMALL, DECODE, ODD_PAGES], [SMALL, DECODE])


def padded(rows, count):
    return [[*row, *[-1] * (count - len(row))] for row in rows]


def best_blocks(row, count, size):
    """In plain Python, for the logits of one row's range."""
    row = [x if x == x else -float("inf") for x in row]
    scores = [max(row[first : first + size]) for first in range(0, len(row), size)]
    others = sorted(range(len(scores) - 1), key=lambda nth: -scores[nth])[: count - 1]
    return [*sorted(others), len(scores) - 1] if scores else []


@pytest.mark.parametrize(
    ("columns", "count", "size", "dtype"),
    [
        (301, 5, 8, torch.float32),
        (3001, 1, 8, torch.float32),
        (301, 4, 128, torch.bfloat16),
        pytest.param(400_003, 2048, 8, torch.float32, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_top_blocks(backend, columns, count, size, dtype):
    logits = torch.randn(6, columns).to(dtype)
    logits[0, -size:], logits[3, ::3], logits[4] = -torch.inf, torch.nan, torch.inf
    spans = [(0, columns), (7, 7), (3, 30), (101, columns + 9), (-4, 200), (9, 2)]
    starts, ends = (index(side) for side in zip(*spans, strict=True))
    found = foveal.top_blocks(logits.to(DEVICE), count, size, ends, starts=starts, backend=backend)
    rows = (row[max(a, 0) : b] for row, (a, b) in zip(logits.tolist(), spans, strict=True))
    assert found.tolist() == padded((best_blocks(row, count, size) for row in rows), count)


def with_blocks(variant, backend):
    """A problem, a call over its 12 best blocks, all logits, and each row's keys in the blocks."""
    problem = random_problem(variant, SPANS, LENGTH)
    given = problem.lay_out()
    logits = foveal.indexer_logits(**given, backend=backend)
    ranges = {name: given.get(name) for name in ("starts", "ends")}
    blocks = foveal.top_blocks(logits, 12, SIZE, **ranges, backend=backend)
    keys = [
        [key for n in row if n >= 0 for key in range(start, end)[n * SIZE : (n + 1) * SIZE]]
        for row, start, end in zip(
            blocks.tolist(), problem.starts.tolist(), problem.ends.tolist(), strict=True
        )
    ]
    return problem, given | {"blocks": blocks, "block_size": SIZE}, logits, keys


@each_layout
def test_logits_of_blocks(backend, variant):
    problem, given, logits, keys = with_blocks(variant, backend)
    found = foveal.indexer_logits(**given, backend=backend)
    assert found.shape == (len(keys), 12 * SIZE)
    for row, some, own in zip(logits, found, keys, strict=True):
        assert some[len(own) :].isneginf().all()
        torch.testing.assert_close(some[: len(own)], row[own], rtol=0, atol=tolerance(row[own]))
        row[own] = some[: len(own)]
    problem.assert_close(logits, backend)


def tolerance(logits):
    """Two kernels may round differently, each by 1e-3 of a row's size."""
    return 2e-3 * float(logits.norm())


@each_layout
@pytest.mark.parametrize("positions", [False, True])
def test_selection_among_blocks(backend, variant, positions):
    problem, given, _, keys = with_blocks(variant, backend)
    logits, expected = foveal.indexer_logits(**given, backend=backend).tolist(), []
    for nth, (row, own) in enumerate(zip(logits, keys, strict=True)):
        best = sorted(key for _, key in sorted(zip((-x for x in row), own, strict=False))[:24])
        if variant.is_paged and not positions:
            pages = given["block_table"][nth * len(problem.keys) // len(keys)].tolist()
            size = variant.page_size
            best = [pages[key // size] * size + key % size for key in best]
        elif positions and not variant.is_paged:
            best = [key - int(problem.starts[nth]) for key in best]
        expected.append(best)
    for budget in 2**30, 8 * 12 * SIZE:  # all rows at once, and one at a time
        options = {"positions": positions, "max_scratch_bytes": budget, "backend": backend}
        assert foveal.select_keys(**given, count=24, **options).tolist() == padded(expected, 24)


@each([DECODE])
def test_requests_with_unequal_rows(backend, variant):
    _, given, _, _ = with_blocks(variant, backend)
    expected = foveal.select_keys(**given, count=24, backend=backend)
    rows, requests = len(expected), len(given["block_table"])
    given["q_indptr"] = index([*range(0, rows, rows // requests), rows - 1])
    expected[-1] = -1  # a row of no request
    assert torch.equal(foveal.select_keys(**given, count=24, backend=backend), expected)


@each([DECODE])
def test_blocks_outside_a_range_select_nothing(backend, variant):
    _, given, _, _ = with_blocks(variant, backend)
    given["blocks"][:] = index([WILD, -WILD, LENGTH // SIZE, 2**29] * 3)
    assert (foveal.select_keys(**given, count=24, backend=backend) == -1).all()


@each([DECODE])
def test_a_bad_page_is_loud_and_never_selected(kernel, variant):
    _, given, _, keys = with_blocks(variant, kernel)
    bad = keys[0][0] // variant.page_size
    given["block_table"][0, bad] = WILD
    found = foveal.select_keys(**given, count=96, positions=True, backend=kernel)[0]
    assert_reported("select_keys", {"block_table"})
    assert found[found >= 0].tolist() == [x for x in keys[0] if x // variant.page_size != bad]


@each([DECODE])
def test_only_the_pages_of_blocks_must_be_valid(backend, variant, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    _, given, _, _ = with_blocks(variant, backend)
    given["blocks"][0] = index([LENGTH // SIZE - 1] + [-1] * 11)
    expected = foveal.select_keys(**given, count=24, backend=backend)[0]
    given["blocks"][1:], given["block_table"][0, :-1] = -1, WILD
    assert torch.equal(foveal.select_keys(**given, count=24, backend=backend)[0], expected)
    given["blocks"][0, 0] = 0
    with pytest.raises(ValueError, match=rf"block_table\[0, 0\] is {WILD}"):
        foveal.select_keys(**given, count=24, backend=backend)


BAD = {
    "block_size is 3; pass a power of two": {"block_size": 3},
    "block_size is None, but blocks is given": {"block_size": None},
    "block_size is 8, but blocks is None": {"blocks": None},
    "blocks is a list": {"blocks": [0]},
    "blocks has shape": {"blocks": torch.zeros(1, dtype=torch.int32, device=DEVICE)},
    "fill is False": {"fill": False},
    "out has shape": {"out": torch.zeros(len(SPANS), 5, device=DEVICE)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    _, given, _, _ = with_blocks(DECODE, "reference")
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.indexer_logits(**given | BAD[message], backend="reference")
