"""Checks that a kernel follows a change to an option, for paged and flash attention's problems."""

from dataclasses import replace

import torch

from support.machine import DEVICE


def assert_follows(backend, problem, changed, name):
    """Check `changed`, and that a kernel which returned `problem`'s result would fail."""
    before, expected = problem.expected(), changed.expected()
    assert ((before[0] - expected[0]).norm(dim=-1) > 0.1 * expected[0].norm(dim=-1)).any(), name
    changed.assert_close(changed.attend(backend), expected)


def modifier_changes(problem):
    """Yield the name of each score modifier of the variant, and a problem that changes it."""
    variant = problem.variant
    if variant.has("softcap"):
        yield "softcap", replace(problem, softcap=0.5)
    if variant.has("slopes"):
        slopes = torch.linspace(0.2, -0.01, variant.heads, device=DEVICE)
        yield "alibi_slopes [heads]", replace(problem, slopes=slopes)
    if variant.has("sinks"):
        yield "sinks", replace(problem, sinks=problem.sinks + 5)
