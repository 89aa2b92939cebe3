"""Graphs that are replayed for long, on two streams at once, while their lengths change."""

import pytest
import torch
from support.graphs import capture
from support.machine import DEVICE
from support.mla_problems import assert_close
from support.varying import VARYING

REPLAYS, KEYS = 10_000, 5000


def results_by_choice(varying, backend):
    """Each of the call's results, with a first axis of the choices."""
    found = []
    for choice in varying.choices:
        varying.lengths.copy_(choice)
        found.append(varying.call(backend=backend))
    return [torch.stack(results) for results in zip(*found, strict=True)]


def checked_step(varying, backend):
    """A step that takes the next lengths, and its counts of steps and of changed elements."""
    expected = results_by_choice(varying, backend)
    if len(expected) == 2:
        exact = results_by_choice(varying, "reference")
        assert_close(*([x.flatten(0, 1) for x in results] for results in (expected, exact)))
    counts = torch.zeros(2, 1, dtype=torch.int64, device=DEVICE)

    def step():
        nth = counts[0] % len(varying.choices)
        torch.index_select(varying.choices, 0, nth, out=varying.lengths[None])
        varying.call(backend=backend)  # so that the next one starts before this one ends
        for found, eager in zip(varying.call(backend=backend), expected, strict=True):
            counts[1] += (found != eager.index_select(0, nth)).sum()
        counts[0] += 1

    return step, counts


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARYING)
def test_no_replay_hangs_or_changes_a_bit(kernel, name):
    """The two calls have the same shapes, and so share all that was prepared for them."""
    steps = [checked_step(VARYING[name](KEYS), kernel) for _ in range(2)]
    graphs = {torch.cuda.Stream(): capture(step)[0] for step, _ in steps}
    torch.cuda.synchronize()
    for _ in range(REPLAYS):
        for stream, graph in graphs.items():
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [counts.flatten().tolist() for _, counts in steps] == [[1 + REPLAYS, 0]] * 2
