"""Paged attention builds for every target, within its shared memory and without heavy spills."""

import pytest
from support.binaries import (
    MERGE,
    PLACES,
    assert_no_idle_barrier,
    assert_query_stays_in_registers,
    build,
    compile_cases,
    merge_cases,
    sass,
    usage,
)
from support.ops import record_of
from support.paged_problems import random_problem, with_block_m
from support.paged_variants import (
    DECODE,
    DRAFTS,
    FNUZ_CACHE,
    FP8_DECODE,
    FP8_PREFILL,
    INT4_DECODE,
    INT4_KEYS,
    INT4_PREFILL,
    INT4_TREE,
    INT4_VALUES,
    INVARIANT,
    LONG_DRAFTS,
    M128_SHAPES,
    M128_WINDOWS,
    PLAIN,
    PREFILL,
    TINY_HEADS,
    TREES,
    VARIANTS,
)

from foveal.ops.paged import PAGED_ATTENTION

pytestmark = pytest.mark.compiles

USUAL = {
    ("hopper", "sm_90"): [
        DECODE,
        PREFILL,
        FP8_DECODE,
        FP8_PREFILL,
        *INVARIANT[:2],
        TINY_HEADS,
        INT4_DECODE,
        INT4_PREFILL,
        INT4_TREE,
        INT4_VALUES,
        INT4_KEYS,
    ],
    **{("portable", arch): [DECODE, DRAFTS, PREFILL] for arch in ("sm_90", "sm_89", "sm_80")},
    ("portable", "gfx942"): [FNUZ_CACHE, DRAFTS, PREFILL, *TREES, INT4_DECODE],
    ("portable", "gfx950"): [DECODE, DRAFTS, PREFILL, *TREES],
    ("portable", "sm_100"): [DECODE, PREFILL],
    ("portable", "sm_120"): [DECODE, PREFILL],
}
SMOKE = {
    ("hopper", "sm_90"): [DECODE, PREFILL, INT4_DECODE, INT4_PREFILL],
    ("portable", "sm_90"): [DECODE],
}
USUAL_MERGES = {("hopper", "sm_90"): [DECODE, PREFILL], ("portable", "gfx942"): [PREFILL]}


def build_attention(variant, backend, arch, only=slice(1), loop="long"):
    problem = random_problem([5] * 3, variant, device="cpu", window=M128_WINDOWS[loop])
    record = record_of(lambda: problem.attend(backend, problem.lay_out(device="cpu")))
    with with_block_m(variant.rows):
        name = variant if loop == "long" else f"{variant}-{loop}"
        return build(PAGED_ATTENTION, record, backend, arch, name, only)[0]


@pytest.mark.parametrize(
    ("variant", "backend", "arch"), list(compile_cases(PLACES, VARIANTS, USUAL, SMOKE))
)
def test_attention(variant, backend, arch):
    attend = build_attention(variant, backend, arch)
    if backend == "hopper" and variant.rows >= 64:
        assert_no_idle_barrier(attend)
        assert_query_stays_in_registers(attend)


@pytest.mark.matrix
@pytest.mark.parametrize("loop", M128_WINDOWS)
@pytest.mark.parametrize("variant", M128_SHAPES, ids=str)
def test_every_shape_of_the_m128_kernel(variant, loop):
    attend = build_attention(variant, "hopper", "sm_90", loop=loop)
    assert_no_idle_barrier(attend)
    assert_query_stays_in_registers(attend)


@pytest.mark.parametrize(
    ("variant", "backend", "arch"), list(merge_cases(VARIANTS, [*PLAIN, *INVARIANT], USUAL_MERGES))
)
def test_merge(variant, backend, arch):
    assert build_attention(variant, backend, arch, MERGE).name == "merge_partials_kernel"


def test_the_merge_fits_beside_one_consumer():
    both = [build_attention(LONG_DRAFTS, "hopper", "sm_90", x) for x in (slice(1), MERGE)]
    assert sum(usage(x, "REG") * 32 * x.metadata.num_warps for x in both) <= 65536
    assert sum(x.metadata.shared + usage(x, "SHARED") + 1024 for x in both) <= 228 * 1024


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("variant", [DECODE, PREFILL], ids=str)
def test_wide_copies_and_tensor_cores(variant, backend):
    code = sass(build_attention(variant, backend, "sm_90"), "-sass")
    assert "LDGSTS.E.BYPASS.128" in code
    assert ("UTMALDG" in code) == ((variant, backend) == (PREFILL, "hopper"))
    if variant == DECODE:
        assert "HMMA.16816.F32" in code
    else:
        assert 0 < code.count("WARPGROUP.ARRIVE") < code.count("HGMMA"), "wgmmas are serialised"
