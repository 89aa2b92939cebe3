"""What an engine relies on in paged_attention: graphs, streams, a quiet host, and stable bits."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support.binaries import TARGETS
from support.graphs import assert_chain_needs_no_wait, capture, refill
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.memory import peak_bytes
from support.mla_problems import assert_same
from support.mla_variants import each
from support.ops import record_of
from support.paged_problems import random_problem, with_block_m
from support.paged_variants import (
    ANY_BLOCK_M,
    DECODE,
    FP8_DECODE,
    INT4_DECODE,
    INT4_INVARIANT,
    INT4_MODIFIED,
    INT4_PREFILL,
    INVARIANT,
    MODIFIED,
    PLAIN,
    PREFILL,
    TREES,
)

import foveal
from foveal.ops.paged import PAGED_ATTENTION
from foveal.runtime import launch

gpu = pytest.mark.gpu


@gpu
@each([*PLAIN, *TREES, MODIFIED[1], FP8_DECODE, INVARIANT[1], INT4_DECODE, INT4_PREFILL])
def test_graph_follows_lengths_tokens_tables_and_scales(kernel, variant):
    largest = random_problem([100_000, 300, 300], variant, [6, 0, 0])
    arguments, larger = largest.lay_out(), random_problem([2000], variant).select([0] * 40)
    eager = larger.lay_out()

    def like_largest(lengths, tokens, **changes):
        return random_problem(lengths, variant, tokens if variant.q_indptr else [6], **changes)

    refill(arguments, like_largest([0, 1, 0], [2, 2, 2]).lay_out())
    graph, result = capture(lambda: largest.attend(kernel, arguments))
    steps = [
        ([256, 257, 1], [1, 4, 1]),
        ([100_000, 0, 257], [1, 0, 5]),
        ([0, 0, 0], [2, 2, 2]),
        ([1, 300, 64], [0, 6, 0]),
    ]
    for nth, step in enumerate(steps):
        problem = like_largest(*step, q_scale=0.3 - nth / 31, out_scale=0.01 + nth / 300)
        given = problem.lay_out()
        refill(arguments, given)
        larger.attend(kernel, eager)
        graph.replay()
        problem.assert_close(result)
        # The same bits as an eager call means the same partition: none was frozen at capture.
        assert_same(result, problem.attend(kernel, given))


@gpu
@each(PLAIN)
def test_call_waits_for_the_one_that_writes_its_query(kernel, variant):
    """Kernels start before their predecessors end; each must still see all their results."""
    problem = random_problem([5000, 900, 64], variant)
    given = problem.lay_out()

    def chain(between):
        queries = given.q.expand(9, -1, -1, -1).clone()
        for step in range(8):
            problem.attend(kernel, given._replace(q=queries[step]), out=queries[step + 1])
            between()
        return queries

    assert_chain_needs_no_wait(chain)


@gpu
@each([DECODE])
def test_new_threads_share_a_call(kernel, variant):
    problems = [random_problem([3000, 70], variant) for _ in range(4)]
    arguments = [problem.lay_out() for problem in problems]

    def work(x):
        return [foveal.paged_attention(*x[:4], return_lse=True, backend=kernel) for _ in range(20)]

    with with_block_m(variant.rows), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, arguments))
    for problem, results in zip(problems, found, strict=True):
        expected = problem.check(kernel)
        for result in results:
            assert_same(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    problem = random_problem([300, 5], DECODE)
    result = problem.attend("auto", problem.lay_out(device="cuda:1"))
    assert torch.cuda.current_device() == 0
    problem.assert_close([x.to(DEVICE) for x in result])


@gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each([DECODE, TREES[1], INVARIANT[1]])
def test_eager_calls_never_wait_for_the_device(kernel, variant, fresh_calls):
    problem = random_problem([70, 3], variant)
    arguments = problem.lay_out()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(300):
            result = problem.attend(kernel, arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    problem.assert_close(result)


@gpu
@each([DECODE, PREFILL, INVARIANT[0]])
def test_a_call_takes_its_planned_scratch_and_copies_nothing(kernel, variant):
    problem = random_problem([20_000, 5], variant._replace(layout="HND"))
    arguments = problem.lay_out()
    out, lse = problem.attend(kernel, arguments)
    size = peak_bytes(lambda: problem.attend(kernel, arguments, out=out)) - lse.nbytes
    assert size == problem.plan(kernel, arguments).scratch_bytes


def run_time_changes(variant, tokens):
    """Problems that differ in their ratio, heads, batch size, lengths, table width and masks.

    The windows are too large for Hopper's short loop, which has binaries of its own.
    """
    for group in range(1, 17):
        size, length = (1, 16, 17, 3)[group % 4], (273, 16, 1, 64, 5)[group % 5]
        masks = [{}, {"causal": False}, {"window": (256 + group, 0)}][group % 3]
        layout = ("NHD", "HND", "joined")[group // 3 % 3]
        other = variant.with_heads(group, 1 + group % 5)._replace(layout=layout)
        yield random_problem([length] * size, other, [tokens], **masks)


@pytest.mark.parametrize(
    ("name", "arch"), [("hopper", "sm_90"), ("portable", "sm_90"), ("portable", "gfx942")]
)
@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize("q_indptr", [True, False])
def test_one_binary_serves_every_ratio_and_size(name, arch, tokens, q_indptr):
    """The heuristics are free to choose block_m here."""
    with mock.patch.object(launch, "_outcome") as compiler:
        for problem in run_time_changes(ANY_BLOCK_M._replace(q_indptr=q_indptr), tokens):
            record = record_of(lambda x=problem: x.attend("auto"))
            for kernel in PAGED_ATTENTION.program(record, name, TARGETS[arch]).launches:
                kernel.compile(TARGETS[arch])
    assert compiler.call_count == 32
    assert len({call.args for call in compiler.call_args_list}) == 2  # attention, and the merge


@gpu
@each(PLAIN)
def test_ratios_and_sizes_never_compile(kernel, variant):
    random_problem([1], variant).check(kernel)
    compiled = launch._outcome.cache_info().misses
    for problem in run_time_changes(variant, 3):
        problem.check(kernel)
    assert launch._outcome.cache_info().misses == compiled


LENGTH, OTHERS = (8192, 63) if HAS_GPU else (300, 1) if INTERPRETING else (600, 4)


@each([*INVARIANT, INT4_INVARIANT], [INVARIANT[0]])
@pytest.mark.parametrize(
    ("tokens", "window"), [(1, None)] + [(150, None), (3, (500, 0))] * (not INTERPRETING), ids=str
)
def test_invariant_alone_among_others_and_at_any_position(backend, variant, tokens, window):
    lengths = [LENGTH, *torch.randint(0, LENGTH // 4, (OTHERS,)).tolist()]
    counts = [tokens, *[40, 0, 1, 2] * OTHERS]
    everyone = random_problem(lengths, variant, counts, q_gain=2, window=window)
    expected, others = everyone.select([0]).check(backend), list(range(1, OTHERS + 1))
    batches = [[*others, 0], [0, *others], [1, 0, 2], [*others * 5, 0]]
    for requests in batches[: 1 if INTERPRETING else None]:
        problem = everyone.select(requests)
        rows = problem.rows(requests.index(0))
        assert_same(expected, [x[rows] for x in problem.attend(backend, max_q_len=len(requests))])


@each(INVARIANT, [])
def test_invariant_requests_have_their_lone_bits(backend, variant):
    """They lie either side of the lengths at which the chunks may grow. The last is a prefill."""
    edges = [256, 2048, 8192] if HAS_GPU else [256]
    lengths = [0, *(edge + step for edge in edges for step in (0, 1)), 800]
    problem = random_problem(lengths, variant, [1] * (len(lengths) - 1) + [800 if HAS_GPU else 50])
    result = problem.check(backend)
    for request in range(len(lengths)):
        alone = problem.select([request]).attend(backend)
        assert_same(alone, [x[problem.rows(request)] for x in result])


@each([DECODE, TREES[1], MODIFIED[1], INVARIANT[1], INT4_MODIFIED])
def test_torch_compile_passes_on_every_argument(variant):
    problem = random_problem([70, 3, 200], variant, window=(50, 0), softmax_scale=0.1)
    arguments = problem.lay_out()
    torch.compiler.reset()

    def layer(**given):
        return foveal.paged_attention(**given)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    out, lse = problem.call(compiled, "reference", arguments, max_q_len=40)
    out = out.view(torch.uint8) if variant.fp8_out else out
    assert_same((out, lse), problem.check("reference", arguments))
