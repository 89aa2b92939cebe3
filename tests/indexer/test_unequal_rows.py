"""With a `q_indptr`, each request of the paged indexer gets what it would get alone."""

import itertools

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.wild import WILD, Arena, assert_near, assert_reported, offsets_of

import foveal
from foveal import Quantized

I32, PAGES, COLUMNS, COUNT = torch.int32, 3, 192, 8
# Decodes, drafts and prompts. Several prompts share a Q tile, and one spans two.
MIXES = {
    "mixed": [1, 0, 3, 16, 17, 1, 70, 15],
    "decodes": [2, 1, 0, 4],
    "many": [0] * 300 + [1, 20] + [1, 2] * 200 * HAS_GPU,
}


def problem(counts, before=2, after=3):
    """Rows of no request lie before and after the requests'. All is on the CPU."""
    rows, pages = before + sum(counts) + after, 12
    table = torch.randint(pages, (len(counts), PAGES), dtype=I32)
    table[torch.tensor(counts) == 0] = WILD[0]
    return {
        "q": torch.randn(rows, 32, 128).to(torch.float8_e4m3fn),
        "k": foveal.quantize(torch.randn(pages, 64, 128), "fp8_indexer", backend="reference"),
        "weights": torch.rand(rows, 32),
        "ends": torch.randint(COLUMNS + 1, (rows,), dtype=I32),
        "block_table": table,
        "q_indptr": offsets_of(counts, before),
    }


def placed(given, arena):
    k = Quantized(arena(given["k"].data), format="fp8_indexer")
    return {name: k if name == "k" else arena(x) for name, x in given.items()}


def each_alone(given):
    """The reference's logits of each request by itself, and each row's pages."""
    logits = torch.full((len(given["q"]), COLUMNS), -torch.inf)
    pages = torch.zeros(len(logits), PAGES, dtype=I32)
    for request, span in enumerate(itertools.pairwise(given["q_indptr"].tolist())):
        own, table = slice(*span), given["block_table"][request, None]
        if span[0] < span[1]:
            inputs = given["q"][own], given["k"], given["weights"][own], given["ends"][own]
            logits[own] = foveal.indexer_logits(*inputs, block_table=table, backend="reference")
            pages[own] = table
    return logits, pages


def top_k(logits, on_device, backend):
    ranges = {name: on_device[name] for name in ("ends", "block_table", "q_indptr")}
    return foveal.top_k(logits, COUNT, **ranges, page_size=64, backend=backend).cpu()


@pytest.mark.parametrize("mix", MIXES)
def test_each_request_gets_its_own_logits_and_slots(backend, mix):
    given, arena = problem(MIXES[mix]), Arena(4096)
    on_device, (expected, pages) = placed(given, arena), each_alone(given)
    out = arena(torch.zeros_like(expected), True)
    found = foveal.indexer_logits(**on_device, out=out, backend=backend).cpu()
    inside = expected.isfinite()
    assert torch.equal(found.isneginf(), ~inside)
    assert_near(found.where(inside, 0), expected.where(inside, 0), 2e-3)

    slots = foveal.top_k(found, COUNT, inside.sum(1), block_table=pages, page_size=64)
    assert torch.equal(top_k(out, on_device, backend), slots)
    for budget in 2**30, 40 * 4 * COLUMNS + 4 * len(out):  # the second cuts through requests
        chosen = foveal.select_keys(
            **on_device, count=COUNT, max_scratch_bytes=budget, backend=backend
        )
        assert torch.equal(chosen.cpu(), slots)
    arena.assert_intact()


def test_int64_ranges_and_offsets_give_the_same_slots(backend):
    given = placed(problem(MIXES["decodes"]), Arena(0))
    given["ends"][2] = COLUMNS
    wide = given | {name: given[name].long() for name in ("ends", "q_indptr")}
    wide["ends"][2] = 2**32 + 1
    found = (foveal.select_keys(**x, count=COUNT, backend=backend) for x in (given, wide))
    assert torch.equal(*found)


@pytest.mark.parametrize(
    ("at", "value"), [(0, -1), (3, 1), (3, 2**31 - 1), (-1, 999), (2, WILD[0])]
)
def test_bad_offsets_are_loud_and_select_nothing(kernel, at, value):
    given, arena = problem([1, 3, 17, 2]), Arena(4096)
    given["q_indptr"][at] = value
    on_device, inside = placed(given, arena), torch.arange(COLUMNS) < given["ends"][:, None]
    logits = foveal.indexer_logits(**on_device, backend=kernel)
    assert_reported("indexer_logits", ["q_indptr"])
    assert torch.equal(logits.isnan().cpu(), inside)
    assert (top_k(logits, on_device, kernel) == -1).all()
    assert_reported("top_k", ["q_indptr"])
    assert (foveal.select_keys(**on_device, count=COUNT, backend=kernel) == -1).all()
    assert_reported("select_keys", ["q_indptr"])
    arena.assert_intact()
    with pytest.raises(ValueError, match="q_indptr: entry"):
        foveal.select_keys(**given, count=COUNT, backend="reference")


@pytest.mark.parametrize("bad", [1, 2])
def test_a_bad_page_spoils_only_its_own_request(kernel, bad):
    given = problem([1, 3, 17, 16])
    given["ends"].fill_(COLUMNS)
    given["block_table"][bad, 1] = 12
    on_device, is_bad = placed(given, Arena(0)), torch.zeros(len(given["q"]), dtype=torch.bool)
    is_bad[slice(*given["q_indptr"][bad : bad + 2])] = True
    logits = foveal.indexer_logits(**on_device, backend=kernel)
    assert_reported("indexer_logits", ["block_table"])
    assert torch.equal(logits.isnan().cpu(), is_bad[:, None].expand(-1, COLUMNS))
    with pytest.raises(ValueError, match=rf"block_table\[{bad}, 1\] is 12"):
        foveal.indexer_logits(**given, backend="reference")


def test_a_q_indptr_that_does_not_fit_is_refused():
    given = placed(problem([1, 3]), Arena(0))
    many = torch.zeros(8194, PAGES, dtype=I32, device=DEVICE)
    wrong = {
        r"q_indptr has shape \[2\]": {"q_indptr": given["q_indptr"][1:]},
        "q_indptr is given, but block_table is None": {"block_table": None},
        "q_indptr has 8193 requests": {"block_table": many[1:], "q_indptr": many[:, 0]},
        "pass at least 804": {"max_scratch_bytes": 4 * COLUMNS},
    }
    for message, change in wrong.items():
        with pytest.raises(ValueError, match=message):
            foveal.select_keys(**given | change, count=COUNT)
