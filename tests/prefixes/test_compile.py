"""Both passes, their merge and `share_prefixes` build for every target, without heavy spills."""

import pytest
from support.binaries import PLACES, build
from support.ops import record_of
from support.paged_problems import with_block_m
from support.shared_problems import (
    GQA,
    INT4,
    LATENT,
    MIXED,
    MLA,
    PAGED,
    attend,
    rollouts,
    shared,
    shared_problem,
)

import foveal
from foveal.ops.mla import MLA_DECODE
from foveal.ops.paged import PAGED_ATTENTION
from foveal.ops.prefixes import SHARE_PREFIXES

pytestmark = pytest.mark.compiles


def cases():
    for backend, arch in PLACES:
        for variant in PAGED + INT4 + MLA if backend == "hopper" else [GQA, MIXED, LATENT]:
            is_usual = backend == "hopper" and variant in (GQA, LATENT)
            marks = pytest.mark.smoke if is_usual else pytest.mark.matrix
            yield pytest.param(
                variant, backend, arch, marks=marks, id=f"{backend}-{arch}-{variant}"
            )


@pytest.mark.parametrize(("variant", "backend", "arch"), list(cases()))
def test_attention(variant, backend, arch):
    problem, given = shared_problem(variant, rollouts(3, 1, 0, 9), device="cpu")
    given = shared(problem, given, "reference")
    record = record_of(lambda: attend(problem, backend, given))
    op = MLA_DECODE if variant in MLA else PAGED_ATTENTION
    with with_block_m(getattr(variant, "rows", None)):
        for part, name in enumerate(("groups", "own", "shared")):
            build(op, record, backend, arch, f"{variant}-{name}", slice(part, part + 1))


@pytest.mark.parametrize("arch", [arch for backend, arch in PLACES if backend == "portable"])
def test_share_prefixes(arch):
    batch = shared_problem(GQA, rollouts(3, 1, 0, 9), device="cpu")[1].batch
    record = record_of(lambda: foveal.share_prefixes(batch, 16))
    assert len(build(SHARE_PREFIXES, record, "portable", arch)) == 3
