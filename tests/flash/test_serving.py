"""What an engine relies on in flash_attention: graphs, streams, a quiet host, and stable bits."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import torch
from support.binaries import TARGETS
from support.flash_problems import fixed_config, random_problem
from support.flash_variants import (
    DENSE,
    DROPOUT,
    FLOAT_MLA,
    FLUSHED,
    FP8,
    FP8_MLA,
    MLA,
    MODIFIED,
    PLAIN,
    RAGGED,
    SCALED,
    SMALL,
    each,
)
from support.graphs import assert_chain_needs_no_wait, capture, refill
from support.machine import HAS_GPU
from support.mla_problems import assert_same

import foveal
from foveal.runtime import launch

gpu = pytest.mark.gpu


@gpu
@each([MLA, SMALL, RAGGED, MODIFIED[0], MODIFIED[2], FP8_MLA, FLOAT_MLA])
def test_graph_follows_lengths_and_scales(kernel, variant):
    def of_700_tokens(sizes):
        return random_problem(variant, sizes, padding=(1, 699 - sum(n for n, _ in sizes)))

    most = 33_000 if variant in FLUSHED else 3000
    largest = of_700_tokens([(0, most + 1000), (0, 0), (0, 0)])
    arguments, larger = largest.lay_out(), random_problem(variant, [(300, 300)] * 20)
    eager = larger.lay_out()
    refill(arguments, of_700_tokens([(1, 0), (1, 1), (0, 0)]).lay_out())
    graph, result = capture(lambda: largest.attend(kernel, arguments))
    steps = [
        [(256, 256), (257, 257), (1, 1)],
        [(130, most), (0, 5), (5, 0)],
        [(0, 0), (0, 0), (0, 0)],
        [(1, 300), (697, 64), (1, 129)],
    ]
    for sizes in steps:
        problem = of_700_tokens(sizes)
        refill(arguments, problem.lay_out())
        larger.attend(kernel, eager)
        for x in result:
            x.fill_(torch.nan)
        graph.replay()
        problem.assert_close(result)
        assert_same(result, problem.attend(kernel, arguments))


@gpu
@each([*PLAIN, *SCALED, DROPOUT])
def test_the_same_bits_run_to_run_and_at_any_address(kernel, variant):
    """There are more work tiles than SMs, so each run may assign them differently."""
    problem = random_problem(variant.with_heads(6, 4), [(700, 900), (3, 70), (300, 300)])
    expected, layouts = problem.check(kernel), [problem.lay_out() for _ in range(3)]
    for arguments in layouts * 5:
        assert_same(expected, problem.attend(kernel, arguments))


@gpu
@each([DENSE, RAGGED])
def test_call_waits_for_the_one_that_writes_its_inputs(kernel, variant):
    """Kernels may start before their predecessors end; each must still see all their results."""
    problem = random_problem(variant.with_heads(1, 4), [(1500, 1500), (64, 64)])
    given = problem.lay_out()

    def chain(between):
        states = torch.stack([given.q] * 7)
        for x, out in pairwise(states):
            problem.attend(kernel, given._replace(q=x, v=x), out=out)
            between()
        return states.view(torch.int16)  # tokens of no request start as NaN

    assert_chain_needs_no_wait(chain)


@gpu
@each([MLA])
def test_new_threads_share_a_call(kernel, variant):
    problems = [random_problem(variant, [(300, 700), (70, 70)]) for _ in range(4)]
    expected = [problem.check(kernel) for problem in problems]

    def work(x):
        options = {"k_rope": x.k_rope, "return_lse": True, "backend": kernel}
        return [foveal.flash_attention(*x[:4], **options) for _ in range(20)]

    with fixed_config(variant), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, [problem.lay_out() for problem in problems]))
    for first, results in zip(expected, found, strict=True):
        for result in results:
            assert_same(result, first)


@gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each([MLA, FP8, MODIFIED[0], DROPOUT])
def test_eager_calls_never_wait_for_the_device(kernel, variant, fresh_calls):
    problem = random_problem(variant, [(70, 200), (3, 3)])
    arguments = problem.lay_out()
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.attend(kernel, arguments._replace(seed=None))  # it draws its own
        results = [problem.attend(kernel, arguments) for _ in range(50)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    problem.assert_close(results[-1])


def run_time_changes(variant):
    """Yield problems that differ in ratio, heads, batch size, lengths, scale shapes and masks."""
    for group in range(1, 17):
        size = (16, 1, 129, 64, 5)[group % 5], (1, 273, 16)[group % 3]
        masks = [{}, {"causal": False}, {"window": (group, 0)}, {"softmax_scale": -1.0}][group % 4]
        other = variant.with_heads(group, (1, 2, 3)[group // 2 % 3])
        other = other._replace(scales=("", "requests")[group % 2])
        yield random_problem(other, [size] * (1, 16, 17, 3)[group // 3 % 4], **masks)


@pytest.mark.parametrize(
    ("name", "arch"), [("hopper", "sm_90"), ("portable", "sm_90"), ("portable", "gfx942")]
)
@pytest.mark.parametrize("variant", [SMALL, FP8], ids=str)
def test_one_binary_serves_every_ratio_and_size(name, arch, variant):
    with mock.patch.object(launch, "_outcome") as compiler:
        for problem in run_time_changes(variant):
            for kernel in problem.program(name, TARGETS[arch]).launches:
                kernel.compile(TARGETS[arch])
    binaries = {call.args for call in compiler.call_args_list}
    assert 16 * len(binaries) == compiler.call_count > 0


@gpu
@each([MLA, DENSE, FP8])
def test_ratios_and_sizes_never_compile(kernel, variant):
    random_problem(variant, [(2, 2)]).check(kernel)
    compiled = launch._outcome.cache_info().misses
    for problem in run_time_changes(variant):
        problem.check(kernel)
    assert launch._outcome.cache_info().misses == compiled


@each([MLA], [MLA])
def test_the_plan_names_the_call_and_runs_nothing(backend, variant):
    problem = random_problem(variant, [(70, 200), (3, 3)], padding=(0, 0))
    out = problem.q.new_full((73, variant.heads, variant.v_size), 7, dtype=variant.dtype)
    plan = problem.plan(backend, out=out)
    assert (plan.op, plan.backend, plan.reason) == ("flash_attention", backend, "requested")
    assert (" rows x " in plan.tiles) == (backend != "reference")
    assert (out == 7).all()


def test_the_default_back_end(monkeypatch):
    problem = random_problem(DENSE, [(3, 9)])
    assert (problem.plan(None).backend == "reference") == (not HAS_GPU)
    monkeypatch.setenv("FOVEAL_BACKEND", "reference")
    assert problem.plan(None).backend == "reference"


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@each([MODIFIED[1], MODIFIED[2], FLOAT_MLA])
def test_torch_compile_passes_on_every_argument(variant):
    problem = random_problem(variant, [(9, 70), (3, 3)], window=(50, 0), softmax_scale=0.1)
    arguments, results = problem.lay_out()._replace(seed=None), []

    def layer(**given):
        return foveal.flash_attention(**given)

    for function in (layer, compiled(layer)):
        torch.manual_seed(3)
        results.append(problem.attend("reference", arguments, function))
    assert_same(*results)
