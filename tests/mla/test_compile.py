"""Every kernel builds for every target, within its shared memory and without heavy spills."""

import pytest
import torch
from support.binaries import (
    ATTENTION,
    MERGE,
    PLACES,
    TARGETS,
    assert_no_barrier_for_some_warps,
    assert_no_idle_barrier,
    build,
    compile_cases,
    merge_cases,
    sass,
    usage,
)
from support.mla_problems import random_problem
from support.mla_stored import MXFP4, RECORD
from support.mla_variants import (
    BF16,
    DRAFTS,
    FN,
    FNUZ,
    FNUZ_CACHE,
    FP16,
    HALF,
    INVARIANT,
    KINDS,
    PACKED,
    PAGE_LIST,
    PAGED,
    TILE_CONFIGS,
    TREE,
    UNALIGNED,
    VARIANTS,
    WIDE_FP8,
    WIDE_HALF,
    Variant,
)
from support.ops import record_of

from foveal.ops.merge_states import MERGE_STATES, MergeStates
from foveal.ops.mla import MLA_DECODE
from foveal.ops.quantize import QUANTIZE, Quantize

pytestmark = pytest.mark.compiles

ON_SM_90 = [("hopper", "sm_90"), ("portable", "sm_90")]
# The portable kernel's tiles follow the format and the way that it loads keys.
LOADS = [PAGED, HALF, TREE, PACKED, FNUZ_CACHE, UNALIGNED]
USUAL = {
    ("hopper", "sm_90"): KINDS + TILE_CONFIGS,
    ("portable", "sm_90"): LOADS,
    ("portable", "sm_89"): [PAGED, HALF, TREE],  # the least shared memory of NVIDIA's
    ("portable", "sm_80"): [PAGED, HALF, PACKED],  # no FP8 conversion
    ("portable", "sm_100"): [PAGED, WIDE_HALF],
    ("portable", "sm_120"): [PAGED, WIDE_HALF],
    ("portable", "gfx942"): [FNUZ_CACHE, HALF, TREE, PACKED],
    ("portable", "gfx950"): [PAGED],
}
SMOKE = {place: usual[:1] for place, usual in USUAL.items()}
SMOKE["hopper", "sm_90"] = [PAGED, WIDE_HALF]
# The merge takes longer to build than attention does, and changes less with the variant.
USUAL_MERGES = {
    ("hopper", "sm_90"): [PAGED, WIDE_HALF, INVARIANT],
    **{("portable", arch): USUAL["portable", arch][:1] for arch in TARGETS},
}
MATRIX = [
    Variant(kind, page_size, query, cache, q_indptr)
    for kind, page_size, q_indptr in [
        ("ragged", 1, False),
        ("paged", 64, True),
        ("paged", 16, False),
        ("indexed", 1, True),
        ("indexed", 64, False),
    ]
    for query, cache in [
        (BF16, FN),
        (FP16, FN),
        (FN, FN),
        (BF16, FNUZ),
        (FNUZ, FNUZ),
        (BF16, BF16),
        (FP16, FP16),
        (BF16, RECORD),
        (BF16, MXFP4),
    ]
]


def build_decode(variant, backend, arch, with_lse=True, only=ATTENTION):
    problem = random_problem([5] * 6, variant, device="cpu")
    given = problem.lay_out(device="cpu")
    record = record_of(lambda: problem.decode(backend, given, return_lse=with_lse))
    (binary,) = build(MLA_DECODE, record, backend, arch, variant, only)
    if backend == "hopper" and only == ATTENTION:
        assert_no_idle_barrier(binary)
        assert_no_barrier_for_some_warps(binary)
    return binary


def decode_cases():
    """The portable kernel changes less with the kind of batch, and builds for seven targets."""
    more = [x for x in MATRIX if x not in VARIANTS]
    yield from compile_cases(PLACES, VARIANTS, USUAL, SMOKE, True, suffix="-lse")
    yield from compile_cases(ON_SM_90[:1], more, {}, {}, True, suffix="-lse")
    yield from compile_cases(ON_SM_90, KINDS + TILE_CONFIGS, {}, {}, False)


@pytest.mark.parametrize(("variant", "backend", "arch", "with_lse"), list(decode_cases()))
def test_decode(variant, backend, arch, with_lse):
    assert build_decode(variant, backend, arch, with_lse).name.startswith("mla_")


@pytest.mark.parametrize(
    ("variant", "backend", "arch"),
    list(merge_cases(VARIANTS, [*LOADS, INVARIANT], USUAL_MERGES, {ON_SM_90[1]: [PAGED]})),
)
def test_merge(variant, backend, arch):
    assert build_decode(variant, backend, arch, True, MERGE).name == "merge_partials_kernel"


@pytest.mark.parametrize(
    "variant", [pytest.param(PAGED, marks=pytest.mark.smoke), PAGE_LIST], ids=str
)
def test_hopper_takes_the_fast_paths(variant):
    attend, merge = (build_decode(variant, "hopper", "sm_90", only=x) for x in (ATTENTION, MERGE))
    code = sass(attend, "-sass")
    assert code.count("HGMMA.64x16x16") == 36 + 16 and " HMMA" not in code
    assert code.count("WARPGROUP.ARRIVE") == 9 + 2, "ptxas has serialised the wgmmas"
    assert code.count("F2FP.F16.E4M3") == 144 + 64, "a key is converted more than twice"
    assert code.count("LDGSTS.") == code.count("LDGSTS.E.BYPASS.128") > 0
    assert "LDG.E.EF.128" in sass(merge, "-sass")
    # The merge starts early only if it fits on an SM beside the attention kernel.
    assert sum(usage(x, "REG") * 32 * x.metadata.num_warps for x in (attend, merge)) <= 65536
    assert sum(x.metadata.shared + 1024 for x in (attend, merge)) <= 228 * 1024


@pytest.mark.parametrize(
    ("variant", "with_lse"),
    [(DRAFTS, True), (WIDE_HALF, True), (WIDE_FP8, True), (WIDE_FP8, False)],
    ids=str,
)
def test_hopper_multiplies_in_fp8_only_for_a_wide_fp8_query_without_lse(variant, with_lse):
    code = sass(build_decode(variant, "hopper", "sm_90", with_lse), "-sass")
    assert "HGMMA" in code and ("QGMMA" in code) == (" HMMA" in code) == (not with_lse)
    assert code.count("WARPGROUP.ARRIVE") < code.count("GMMA."), "ptxas has serialised the wgmmas"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_portable_pipelines_its_loads_and_uses_tensor_cores(arch):
    code = sass(build_decode(PAGED, "portable", arch), "-sass")
    assert "LDGSTS.E.BYPASS.128" in code and "HMMA.16816.F32" in code


each_dtype = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(BF16, marks=pytest.mark.smoke),
        *(pytest.param(x, marks=pytest.mark.matrix) for x in (FP16, torch.float32)),
    ],
)


@each_dtype
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("fp8", [FN, FNUZ])
def test_quantize(arch, dtype, fp8):
    tensors = torch.empty(100, dtype=dtype), torch.empty(100, dtype=fp8), torch.empty(1)
    record = Quantize(*tensors, "fp8" if fp8 == FN else "fp8_fnuz", None)
    assert len(build(QUANTIZE, record, "portable", arch)) == 2


@each_dtype
@pytest.mark.parametrize("arch", TARGETS)
def test_merge_states(arch, dtype):
    tensors = (torch.empty(2, 16, 512, dtype=dtype), torch.empty(2, 16)) * 3
    assert len(build(MERGE_STATES, MergeStates(*tensors), "portable", arch)) == 1
