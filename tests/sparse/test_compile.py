"""Sparse MLA builds for every target, within its shared memory and without heavy spills."""

from functools import partial

import pytest
from support.binaries import (
    MERGE,
    PLACES,
    assert_no_barrier_for_some_warps,
    assert_no_idle_barrier,
    build,
    compile_cases,
    merge_cases,
    sass,
)
from support.flash_mla_calls import DECODE, PREFILL, decode_call, prefill_call
from support.ops import binaries_of, record_of
from support.sparse_problems import random_problem, two_caches
from support.sparse_variants import (
    OPTIONS,
    RECORDS,
    TWO_CACHES,
    V4_FEW,
    V4_WIDE,
    VARIANTS,
    WIDE,
    WIDE_FP8,
)

from foveal.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache
from foveal.ops.mla import SPARSE_MLA

pytestmark = pytest.mark.compiles

USUAL = {
    ("hopper", "sm_90"): [WIDE, RECORDS, WIDE_FP8],
    ("portable", "sm_80"): [OPTIONS],
}
SMOKE = {("hopper", "sm_90"): [WIDE]}
USUAL_MERGES = {("hopper", "sm_90"): [RECORDS]}


def build_one(call, variant, backend, arch, only):
    record = record_of(call)
    return build(SPARSE_MLA, record, backend, arch, variant, only)[0]


def assert_builds(call, variant, backend, arch):
    # Rows that are not split have no merge, so the attention kernel is taken from the front.
    attend = build_one(call, variant, backend, arch, slice(1))
    if backend == "hopper":
        assert_no_idle_barrier(attend)
        assert_no_barrier_for_some_warps(attend)
        code = sass(attend, "-sass")
        assert code.count("WARPGROUP.ARRIVE") < code.count("GMMA."), "ptxas has serialised wgmma"


@pytest.mark.parametrize(
    ("variant", "backend", "arch"), list(compile_cases(PLACES, VARIANTS, USUAL, SMOKE))
)
def test_sparse_mla(variant, backend, arch):
    problem = random_problem(2, 5, variant, device="cpu")
    assert_builds(lambda: problem.attend(backend), variant, backend, arch)


@pytest.mark.parametrize(
    ("variant", "backend", "arch"), list(merge_cases(VARIANTS, [RECORDS, OPTIONS], USUAL_MERGES))
)
def test_merge(variant, backend, arch):
    call = partial(random_problem(2, 5, variant, device="cpu").attend, backend)
    assert build_one(call, variant, backend, arch, MERGE).name == "merge_partials_kernel"


def two_cache_cases():
    for backend, arch in PLACES:
        for variant, page_size in TWO_CACHES:
            is_usual = backend == "hopper" and variant in (V4_FEW, V4_WIDE)
            marks = pytest.mark.smoke if is_usual else pytest.mark.matrix
            name = f"{backend}-{arch}-{variant}"
            yield pytest.param(variant, page_size, backend, arch, marks=marks, id=name)


@pytest.mark.parametrize(("variant", "page_size", "backend", "arch"), list(two_cache_cases()))
def test_two_caches(variant, page_size, backend, arch):
    problem = two_caches(40, 5, 7, variant, page_size, device="cpu")
    assert_builds(lambda: problem.attend(backend), f"{variant}-extra", backend, arch)


@pytest.mark.parametrize("variant", [V4_FEW, V4_WIDE], ids=str)
def test_a_prompt_s_gather_and_both_its_attention_kernels(variant):
    problem = two_caches(2**15 // min(variant.heads, 32), 5, 7, variant, 2, device="cpu")
    record = record_of(lambda: problem.attend("hopper"))
    built = build(SPARSE_MLA, record, "hopper", "sm_90", f"{variant}-prompt", slice(7))
    assert built[4].name == "gather_keys_kernel" and built[5].name == built[6].name


@pytest.mark.matrix
@pytest.mark.parametrize(("backend", "arch"), PLACES)
def test_flash_mla_s_calls(backend, arch):
    """They also track the largest score, keep sinks out of the LSE, and share lengths."""
    prefill = prefill_call(random_problem(2, 5, PREFILL, device="cpu"))
    assert_builds(lambda: flash_mla_sparse_fwd(**prefill), "flash_mla_sparse_fwd", backend, arch)
    decode = decode_call(random_problem(4, 5, DECODE, device="cpu"))
    assert_builds(lambda: flash_mla_with_kvcache(**decode), "flash_mla_with_kvcache", backend, arch)
    build_one(
        lambda: flash_mla_with_kvcache(**decode), "flash_mla_with_kvcache", backend, arch, MERGE
    )


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_one_binary_serves_every_page_size(backend):
    variants = [OPTIONS._replace(page_size=size) for size in (2, 3, 16, 53, 64)]
    problems = [random_problem(2, 5, variant, device="cpu") for variant in variants]
    calls = [partial(problem.attend, backend) for problem in problems]
    assert len(binaries_of(SPARSE_MLA, calls, backend)) == 2  # with the merge
