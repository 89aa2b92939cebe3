"""The gradients of flash attention on a GPU: junk, edges, large calls, graphs and a quiet host."""

from functools import partial

import pytest
import torch
from support.flash_backward_problems import (
    DENSE,
    MLA,
    MODIFIED,
    NARROW,
    SHARED,
    WIDE,
    Problem,
    fixed_head_splits,
)
from support.graphs import capture
from support.memory import Shelves, gigabytes
from support.mla_variants import each

import foveal
from foveal.runtime import launch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_calls")]


def on_device(problem, backend, given, grads):
    """Return the gradients by name, with nothing copied from or to the host."""
    leaves = {name: given[name].detach().requires_grad_() for name in problem.leaves}
    results = foveal.flash_attention(**given | leaves, backend=backend)
    with fixed_head_splits(problem.variant):
        found = torch.autograd.grad(results, list(leaves.values()), grads)
    return dict(zip(leaves, found, strict=True))


def laid_out(problem):
    """Return the arguments, and the gradients of the results."""
    grads = problem.grads[: 1 + problem.variant.has("lse")]
    return problem.arguments(), list(map(problem.placed, grads))


def assert_right(problem, found):
    problem.assert_close({name: x.cpu().view_as(problem.leaves[name]) for name, x in found.items()})


@each([DENSE, MLA, MODIFIED, NARROW])
def test_junk_stays_in_its_request(kernel, variant):
    """A Q tile or a KV tile that reaches into a neighbour must drop it, for 0 * NaN is NaN."""
    sizes = [(70, 150), (131, 77), (9, 200)] if variant.has("ragged") else [(70, 150)] * 3
    problem = Problem(variant, sizes)
    expected, (tokens, keys) = problem.check(kernel), (slice(*x[1:3]) for x in problem.edges)
    own = {name: tokens if name == "q" else keys for name in problem.leaves if name != "sinks"}
    inputs = [(problem.leaves[name], rows) for name, rows in own.items()]
    for x, rows in inputs + [(grad, tokens) for grad in problem.grads]:
        x[: rows.start], x[rows.stop :] = torch.nan, torch.inf
    found = problem.gradients(kernel)
    for name, rows in own.items():
        assert torch.equal(found[name][rows], expected[name][rows]), name


@each([MLA, MODIFIED, NARROW])
@pytest.mark.parametrize("causal", [True, False])
def test_lengths_either_side_of_each_edge(kernel, variant, causal):
    edges = [edge + step for edge in (32, 64, 128) for step in (-1, 0, 1)]
    sizes = list(zip(edges, edges[4:] + edges[:4], strict=True))
    Problem(variant, sizes, causal=causal).check(kernel)


@each([DENSE, MLA, WIDE, MODIFIED])
@pytest.mark.parametrize(
    ("size", "window"), [((140, 300), (65, 0)), ((300, 140), (-1, 33)), ((200, 200), (20, -1))]
)
def test_windows_in_16_bits(kernel, variant, size, window):
    Problem(variant, [size], causal=False, window=window).check(kernel)


@each([DENSE, MLA])
def test_peaked_rows(kernel, variant):
    problem = Problem(variant, [(130, 200)])
    problem.leaves["q"] *= 8
    problem.check(kernel)


@each([DENSE])
def test_more_requests_than_a_grid_axis(kernel, variant):
    problem = Problem(variant, [(2, 3)] * 4)
    given, grads = laid_out(problem)
    expected = on_device(problem, kernel, given, grads)
    assert_right(problem, expected)
    many = {name: given[name].detach().repeat(16_500, 1, 1, 1) for name in "qkv"}
    found = on_device(problem, kernel, given | many, [grads[0].repeat(16_500, 1, 1, 1)])
    for name, x in found.items():
        assert (x.unflatten(0, (-1, 4)) == expected[name]).all(), name


@each([DENSE])
def test_a_key_sums_over_131072_tokens(kernel, variant):
    """They are copies of 64 tokens, so the sums never cancel."""
    problem, copies = Problem(variant, [(64, 40)], causal=False), 2048
    given, grads = laid_out(problem)
    q, grad_out = (x.detach().repeat(1, copies, 1, 1) for x in (given["q"], grads[0]))
    found = on_device(problem, kernel, given | {"q": q}, [grad_out])
    each_copy = found["q"].unflatten(1, (copies, -1))
    assert (each_copy == each_copy[:, :1]).all()
    assert_right(problem, {"q": each_copy[:, 0], **{x: found[x] / copies for x in "kv"}})


@each([MLA, NARROW])
def test_ragged_inputs_and_output_gradient_past_32_bits(kernel, variant):
    """The first request's last rows lie there, and the second starts there."""
    problem, step = Problem(variant, [(129, 129), (2, 2)]), 2**25 + 16
    given, grads = laid_out(problem)
    expected = on_device(problem, kernel, given, grads)
    with gigabytes(len(given["q"]) * step) as memory:
        place = Shelves(memory, step).place
        far = {name: place(given[name].detach()) for name in problem.leaves}
        found = on_device(problem, kernel, given | far, list(map(place, grads)))
    assert_right(problem, found)
    assert all(map(torch.equal, found.values(), expected.values()))


@each([MLA, MODIFIED, NARROW])
def test_graph_follows_lengths(kernel, variant):
    first = Problem(variant, [(0, 0), (0, 299), (260, 1)])
    (given, grads), larger = laid_out(first), Problem(variant, [(300, 300)] * 4)
    graph, found = capture(lambda: on_device(first, kernel, given, grads))

    def tensors(given, grads):
        slopes = [given["alibi_slopes"]] if variant.has("slopes") else []
        return (
            *(given[name] for name in first.leaves),
            *given["batch"]._indices[:2],
            *slopes,
            *grads,
        )

    for sizes in ([(256, 257), (3, 0), (1, 43)], [(1, 100), (129, 129), (130, 71)]):
        problem = Problem(variant, sizes)
        for old, new in zip(tensors(given, grads), tensors(*laid_out(problem)), strict=True):
            old.detach().copy_(new.detach())
        on_device(larger, kernel, *laid_out(larger))
        for x in found.values():
            x.fill_(torch.nan)
        graph.replay()
        assert_right(problem, found)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each([DENSE, MLA])
def test_ratios_and_sizes_never_compile_and_nothing_waits_for_the_device(kernel, variant):
    compiled = set()
    for group, sizes in [(1, [(16, 16)]), (3, [(1, 33)] * 16), (7, [(65, 5)] * 3), (12, [(9, 64)])]:
        problem = Problem(variant._replace(group=group), sizes)
        arguments = laid_out(problem)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = on_device(problem, kernel, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_right(problem, found)
        compiled.add(launch._outcome.cache_info().misses)
    assert len(compiled) == 1


@pytest.mark.parametrize("variant", [DENSE, MLA, SHARED], ids=str)
def test_every_run_gives_the_same_bits(kernel, variant):
    gradients = partial(Problem(variant, [(2000, 2000)] * 2).gradients, kernel)
    first = gradients()
    for _ in range(3):
        assert all(map(torch.equal, gradients().values(), first.values()))
