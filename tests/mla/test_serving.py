"""What an engine relies on: graphs, streams, threads, and a quiet host."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import triton
from support.graphs import capture, refill
from support.machine import DEVICE
from support.memory import on_parts, peak_bytes, spread
from support.mla_problems import assert_close, assert_same, random_problem
from support.mla_variants import (
    ANY_SHAPE,
    KINDS,
    ONE_TOKEN,
    PAGED,
    RAGGED,
    TILE_CONFIGS,
    WIDE_HALF,
    WIDE_TREE,
    each,
)
from support.varying import VARYING
from triton.runtime import _allocation

import foveal
from foveal.runtime import driver, launch

pytestmark = pytest.mark.gpu


@each([*KINDS, *TILE_CONFIGS])
def test_graph_follows_lengths_tables_and_scales(kernel, variant):
    largest = random_problem([100_000, 300, 300], variant)
    arguments = largest.lay_out()
    larger = random_problem([2000], variant).select([0] * 40)
    refill(arguments, random_problem([0, 1, 0], variant).lay_out())
    graph, result = capture(lambda: largest.results(kernel, arguments))
    for step, lengths in enumerate([[256, 257, 1], [100_000, 0, 257], [0, 0, 0], [1, 300, 64]]):
        problem = replace(
            random_problem(lengths, variant), kv_scale=0.2 + step / 20, q_scale=0.3 - step / 31
        )
        refill(arguments, problem.lay_out())
        larger.decode(kernel)  # an eager call in between
        graph.replay()
        assert_close(result, problem.expected())
        # The same bits as an eager call means the same partition: none was frozen at capture.
        assert_same(result, problem.results(kernel))


@each([ANY_SHAPE[3], WIDE_TREE, ONE_TOKEN[0]])
def test_graph_follows_token_counts(kernel, variant):
    counts = [17, 0, 1], [6, 6, 6], [0, 1, 17], [1, 16, 1]
    if variant in ONE_TOKEN:
        counts = [1, 1, 1], [3, 0, 0], [0, 1, 2]
    first, *others = (random_problem([3000, 70, 9], variant, tokens=tokens) for tokens in counts)
    arguments = first.lay_out()
    graph, result = capture(lambda: first.decode(kernel, arguments))
    for problem in others:
        refill(arguments, problem.lay_out())
        graph.replay()
        assert_close(result, problem.expected())


def test_call_waits_for_the_one_that_writes_its_query(kernel):
    """Kernels start before their predecessors end; each must still see all their results."""
    problem = random_problem([5000, 900, 64])
    q, kv, batch, *_ = problem.lay_out()

    def chain(between):
        queries = q.expand(9, -1, -1, -1).clone()
        for step in range(8):
            problem.decode(kernel, (queries[step], kv, batch), out=queries[step + 1, ..., :512])
            between()
        return queries

    expected = chain(torch.cuda.synchronize)
    graph, result = capture(lambda: chain(lambda: None))
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


def test_threads_share_a_call(kernel):
    problems = [random_problem([3000, 70]) for _ in range(4)]
    arguments = [problem.lay_out() for problem in problems]
    start = threading.Barrier(4)

    def work(nth):
        start.wait()
        return [problems[nth].decode(kernel, arguments[nth]) for _ in range(200)]

    with ThreadPoolExecutor(4) as pool:
        for problem, results in zip(problems, pool.map(work, range(4)), strict=True):
            expected = problem.check(kernel)
            for result in results:
                assert_same(result, expected)


@each([RAGGED])
def test_new_thread_whose_first_cuda_call_is_the_launch(kernel, variant):
    problem = random_problem([300], variant)
    arguments, out = problem.lay_out(), torch.zeros(1, 16, 512, dtype=torch.bfloat16, device=DEVICE)
    expected = problem.decode(kernel, arguments, out=torch.empty_like(out), return_lse=False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(problem.decode, kernel, arguments, out=out, return_lse=False).result()
    assert torch.equal(out, expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", VARYING)
def test_first_call_from_a_new_thread_never_waits_or_sets_an_allocator(kernel, name, fresh_calls):
    call, allocator = partial(VARYING[name](5000).call, backend=kernel), mock.Mock()

    def work():
        triton.set_allocator(allocator)  # for this thread alone
        return call(), _allocation._allocator.get()

    torch.cuda.set_sync_debug_mode("error")
    try:
        with ThreadPoolExecutor(1) as pool:
            result, left = pool.submit(work).result()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert left is allocator and not allocator.called
    assert_same(result, call())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    problem = random_problem([300, 5])
    result = problem.decode("auto", problem.lay_out(device="cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_close([x.to(DEVICE) for x in result], problem.expected())


@each([PAGED])
def test_scratch_is_as_documented_for_any_batch(kernel, variant):
    num_sms = torch.cuda.get_device_properties().multi_processor_count
    sizes = set()
    for lengths in ([1], [100_000], [3] * 8192):
        problem = random_problem(lengths, variant)
        arguments = problem.lay_out()
        out, lse = problem.decode(kernel, arguments)
        size = peak_bytes(partial(problem.decode, kernel, arguments, out=out)) - lse.nbytes
        assert size == problem.plan(kernel, arguments).scratch_bytes
        sizes.add(size)
    assert sizes in ({1024 + 33_024 * num_sms}, {1024 + 2 * 33_024 * num_sms})


@each([PAGED, WIDE_HALF])
def test_a_strided_cache_is_not_copied(kernel, variant):
    problem = random_problem([3000, 5], variant)
    given = problem.lay_out()
    given = given._replace(kv=on_parts(lambda kv: spread(spread(kv, 0, 3), 1, 2), given.kv))
    out, lse = problem.check(kernel, given)
    size = peak_bytes(partial(problem.decode, kernel, given, out=out)) - lse.nbytes
    assert size == problem.plan(kernel, given).scratch_bytes


@each([PAGED, WIDE_HALF])
def test_sizes_and_strides_never_compile(kernel, variant):
    random_problem([1], variant).check(kernel)
    foveal.quantize(torch.randn(16, device=DEVICE), "fp8", backend=kernel)
    compiled = launch._outcome.cache_info().misses
    for size, length, pad in [
        (1, 1, 0),
        (16, 16, 16),
        (17, 1023, 1),
        (33, 64, 3),
        (257, 5, 16),
        (2, 4096, 7),
    ]:
        problem = random_problem([length] * size, variant)
        q, kv, batch, *_ = problem.lay_out()
        _, _, lengths, table, _ = batch._indices
        padded_q = torch.nn.functional.pad(q, (0, 8 * pad))[..., :576]
        padded_table = torch.nn.functional.pad(table, (pad, 0))[:, pad:-2]
        problem.check(kernel, (padded_q, kv, foveal.Batch.paged(lengths, padded_table)))
        foveal.quantize(torch.randn(size * length, device=DEVICE), "fp8", backend=kernel)
    assert launch._outcome.cache_info().misses == compiled


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_eager_calls_never_wait_for_the_device(kernel):
    problem = random_problem([70, 3])
    q, kv, batch, *_ = problem.lay_out()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(1000):
            result = problem.decode(kernel, (q, kv, batch))
        foveal.quantize(q, "fp8", backend=kernel)
        foveal.merge_states(*result, *result, backend=kernel)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(result, problem.expected())


def test_tritons_own_launcher_gives_the_same_bits(monkeypatch, request):
    """AMD takes this path."""
    problem = random_problem([700, 3])
    expected = problem.check("portable")
    monkeypatch.setattr(driver, "can_launch", lambda *_: False)
    request.getfixturevalue("fresh_calls")
    assert_same(expected, problem.decode("portable"))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_contents_cannot_be_checked_during_capture(monkeypatch):
    problem = random_problem([5])
    arguments = problem.lay_out()
    problem.decode("auto", arguments)
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with (
        pytest.raises(RuntimeError, match="use none of them while capturing"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        problem.decode("auto", arguments)
