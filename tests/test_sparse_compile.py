"""Sparse MLA builds for every target, within its shared memory and without heavy spills."""

from unittest import mock

import pytest
from sparse_problems import random_problem
from sparse_variants import OPTIONS, RECORDS, VARIANTS, WIDE
from test_compile import TARGETS, assert_no_idle_barrier, build, sass, spill_limit_of

from foveal.mla.sparse import SPARSE

pytestmark = pytest.mark.compiles

USUAL = {
    ("hopper", "sm_90"): [WIDE, RECORDS],
    ("portable", "sm_80"): [OPTIONS],
}


def cases():
    for backend, arch in [("hopper", "sm_90"), *(("portable", arch) for arch in TARGETS)]:
        for variant in VARIANTS:
            if backend == "portable" or variant.on_hopper:
                is_usual = variant in USUAL.get((backend, arch), ())
                marks = [pytest.mark.matrix] * (not is_usual)
                marks += [pytest.mark.smoke] * (is_usual and variant == WIDE)
                name = f"{backend}-{arch}-{variant}"
                yield pytest.param(variant, backend, arch, marks=marks, id=name)


@pytest.mark.parametrize(("variant", "backend", "arch"), list(cases()))
def test_sparse_mla(variant, backend, arch):
    with mock.patch("foveal.mla.sparse.SPARSE") as op:
        random_problem(2, 5, variant, device="cpu").attend(backend)
    tensors, _, _, options = op.call_args.args
    attend, _ = build(SPARSE, tensors, backend, arch, options, spill_limit_of(backend, arch))
    if backend == "hopper":
        assert_no_idle_barrier(attend)
        code = sass(attend, "-sass")
        assert code.count("WARPGROUP.ARRIVE") < code.count("GMMA."), "ptxas has serialised wgmma"
