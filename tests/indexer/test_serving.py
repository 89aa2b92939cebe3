"""What an engine relies on in the indexer: graphs, a quiet host, stable bits, and plans."""

from functools import partial

import pytest
import torch
from support.graphs import capture
from support.indexer_problems import (
    assert_same_bits,
    causal_spans,
    random_problem,
    random_spans,
    refill,
)
from support.indexer_rankings import best_indices
from support.indexer_variants import DECODE, FEW, LONG, MODEL, ODD_PAGES, SHORT, SMALL
from support.machine import DEVICE, HAS_GPU
from support.mla_variants import each
from support.ops import binaries_of

import foveal
from foveal.ops.indexer import INDEXER_LOGITS, TOP_K

gpu = pytest.mark.gpu
each_kernel = pytest.mark.parametrize("name", ["hopper", "portable"])
COUNT = 64


def pipeline(given, page_size, backend):
    """The logits, their top k, and the keys from the one call."""
    logits = foveal.indexer_logits(**given, backend=backend)
    ranges = {name: given.get(name) for name in ("starts", "ends", "block_table")}
    page_size = page_size if "block_table" in given else None
    best = foveal.top_k(logits, COUNT, **ranges, page_size=page_size, backend=backend)
    return logits, best, foveal.select_keys(**given, count=COUNT, backend=backend)


def assert_right(results, problem, given, backend):
    logits, best, selected = results
    problem.assert_close(logits, backend)
    pages = given.get("block_table"), problem.variant.page_size
    expected = best_indices(logits.cpu(), COUNT, problem.starts, problem.ends, *pages)
    assert torch.equal(best.cpu(), expected) and torch.equal(selected.cpu(), expected)


def length_for(variant):
    """One variant has two levels of the top-k."""
    return 70_000 if variant == FEW else 3000


@gpu
@each([MODEL, SMALL, DECODE, FEW])
def test_graph_follows_ranges_tables_and_scales(kernel, variant):
    length, rows = length_for(variant), 100 if variant.has_q_tiles else 4
    given = random_problem(variant, [(0, 0), (0, 1)] * (rows // 2), length).lay_out()
    larger = random_problem(variant, random_spans(rows + 8, length), length).lay_out()
    graph, results = capture(lambda: pipeline(given, variant.page_size, kernel))
    for spans in (
        causal_spans(rows, 257),
        causal_spans(rows, length),
        [(0, 0)] * rows,
        random_spans(rows, length),
    ):
        problem = random_problem(variant, spans, length)
        refill(given, problem.lay_out())
        pipeline(larger, variant.page_size, kernel)
        graph.replay()
        assert_right(results, problem, given, kernel)


@gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each([MODEL, SMALL, DECODE, FEW])
def test_the_same_bits_on_every_run_without_waiting_for_the_device(kernel, variant, fresh_calls):
    length = length_for(variant)
    problem = random_problem(
        variant, random_spans(100 if variant.has_q_tiles else 6, length), length
    )
    problem.weights[::3] = 0  # rows of ties
    given = problem.lay_out()
    torch.cuda.set_sync_debug_mode("error")
    try:
        runs = [pipeline(given, variant.page_size, kernel) for _ in range(30)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(runs[0], problem, given, kernel)
    for results in runs[1:]:
        for found, first in zip(results, runs[0], strict=True):
            assert_same_bits(found, first)


@each([MODEL, SMALL, FEW], [])
def test_a_row_s_bits_do_not_depend_on_the_others(kernel, variant):
    rows = 200 if variant.has_q_tiles else 15
    given = random_problem(variant, random_spans(rows, 1000), 1000).lay_out()
    some = slice(rows // 3, rows // 3 + variant.tokens)
    fewer = {name: x if name == "k" else x[some] for name, x in given.items()}
    everyone, alone = (foveal.indexer_logits(**x, backend=kernel) for x in (given, fewer))
    assert_same_bits(everyone[some], alone)


@each([FEW])
def test_plans_write_nothing_and_name_the_scratch(backend, variant, scratches):
    length = 70_000 if HAS_GPU else 300
    problem = random_problem(variant, [(0, 9)] * 4, length)
    given, logits = problem.lay_out(), torch.zeros(4, length, device=DEVICE)
    out = torch.full((4, COUNT), 12345, dtype=torch.int32, device=DEVICE)
    ranges = {name: given[name] for name in ("starts", "ends")}
    calls = [
        (foveal.indexer_logits, {**given, "out": logits}),
        (foveal.top_k, {"logits": logits, "count": COUNT, **ranges, "out": out}),
        (foveal.select_keys, {**given, "count": COUNT, "out": out}),
    ]
    plans = [foveal.plan(op, **arguments, backend=backend) for op, arguments in calls]
    assert [x.op for x in plans] == [op.__name__ for op, _ in calls]
    of_single_rows = backend.replace("hopper", "portable")
    assert [x.backend for x in plans] == [of_single_rows, backend, backend]
    assert not logits.any() and (out == 12345).all()
    for op, arguments in calls:
        op(**arguments, backend=backend)
    planned = [x.scratch_bytes for x in plans[1:] if backend != "reference"]
    assert [x.nbytes for x in scratches if x.nbytes] == planned and plans[0].scratch_bytes == 0


def test_meta_tensors_give_the_shapes():
    given = random_problem(DECODE, [(0, 9)] * 4, 128).lay_out("meta")
    shapes = [(x.shape, x.dtype) for x in pipeline(given, 64, "auto")]
    assert shapes == [((4, 128), torch.float32), *[((4, COUNT), torch.int32)] * 2]


@pytest.mark.compiles
@each_kernel
@pytest.mark.parametrize("variant", [MODEL, SMALL, ODD_PAGES, DECODE], ids=str)
def test_one_binary_of_the_logits_serves_every_size(name, variant):
    sizes = [(16, 16), (17, 65), (64, 2), (129, 1000), (16, 1)]
    arguments = [random_problem(variant, [(0, 1)] * n, keys).lay_out("cpu") for n, keys in sizes]
    calls = [partial(foveal.indexer_logits, **given) for given in arguments]
    others = 1 + (variant is ODD_PAGES)  # the fill, and the check of the pages
    assert len(binaries_of(INDEXER_LOGITS, calls, name)) == 1 + others


@pytest.mark.compiles
@each_kernel
@pytest.mark.parametrize(("variant", "levels"), [(SHORT, 1), (LONG, 3)], ids=str)
def test_a_binary_for_each_level_of_the_top_k_serves_every_k_and_size(name, variant, levels):
    ends = torch.zeros(17, dtype=torch.int32)
    calls = [
        partial(foveal.top_k, torch.empty(rows, variant.columns // part), k, ends[:rows])
        for rows, part, k in [(1, 1, 2048), (16, 4, 4), (17, 16, 8192), (2, 1, 8192)]
    ]
    assert len(binaries_of(TOP_K, calls, name)) == levels
