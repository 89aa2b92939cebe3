"""Every kernel builds for every target, within its shared memory and without heavy spills."""

import itertools
import re
import subprocess
import tempfile

import pytest
import torch
import triton
from problems import BF16, FN, FNUZ, FP16, PAGE_LIST, PAGED, VARIANTS, Variant, random_problem

import foveal
from foveal._runtime.target import Target
from foveal.cache.quantize import QUANTIZE
from foveal.mla import DECODE
from foveal.split.states import MERGE_STATES

pytestmark = pytest.mark.compiles

IS_TUNED_TRITON = triton.__version__.startswith("3.6.")  # others allocate registers differently
TARGETS = {
    "sm_80": Target("cuda", "sm_80", 108, 163 * 1024),
    "sm_89": Target("cuda", "sm_89", 128, 99 * 1024),
    "sm_90": Target("cuda", "sm_90", 132, 227 * 1024),
    "gfx942": Target("hip", "gfx942", 304, 64 * 1024),
    "gfx950": Target("hip", "gfx950", 256, 160 * 1024),
}
BACKENDS = [("hopper", "sm_90"), *(("portable", arch) for arch in TARGETS)]
# One variant for each way that the portable kernel loads keys, and so for each rung of its tiles.
RUNGS = [PAGED, Variant("indexed", 1, FNUZ, FNUZ, q_indptr=True), Variant("paged", 64, offset=1)]
MATRIX = [
    Variant(kind, page_size, query, cache, q_indptr)
    for kind, page_size in [
        ("ragged", 1),
        ("paged", 64),
        ("paged", 16),
        ("indexed", 1),
        ("indexed", 64),
    ]
    for query, cache in [(BF16, FN), (FP16, FN), (FN, FN), (BF16, FNUZ), (FNUZ, FNUZ)]
    for q_indptr in (False, True)
]


def sass(binary, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
        )


def usage(binary, name):
    return int(re.search(rf"{name}:(\d+)", sass(binary, "-res-usage"))[1])


def spilled_bytes(binary):
    if "cubin" in binary.asm:
        return usage(binary, "STACK")
    return 4 * int(re.search(r"\.vgpr_spill_count: +(\d+)", binary.asm["amdgcn"])[1])


def build(op, tensors, backend, arch, spill_limit=0):
    op.family.check(tensors)
    target = TARGETS[arch]
    binaries = [
        launch.compile(target) for launch in op.family.program(tensors, backend, target).launches
    ]
    assert binaries
    for binary in binaries:
        assert binary.metadata.shared <= target.shared_bytes
        assert spilled_bytes(binary) <= (spill_limit if IS_TUNED_TRITON else 512), binary.name
    return binaries


def build_decode(variant, backend, arch, with_lse=True):
    q, kv, batch = random_problem([5], variant).lay_out(device="cpu")
    q, q_scale = (q.data, q.scale) if isinstance(q, foveal.Quantized) else (q, None)
    out = torch.empty(1, 16, 512, dtype=q.dtype if q_scale is None else BF16)
    tensors = (
        q,
        q_scale,
        kv.data,
        kv.scale,
        out,
        torch.empty(1, 16) if with_lse else None,
        *batch._indices,
    )
    # Both sm_90 kernels run at their register limit, where a few spills beat a smaller tile.
    limit = {"hopper": 96, "portable": 256}[backend] if arch == "sm_90" else 32
    return build(DECODE, tensors, backend, arch, limit)


def decode_cases():
    for (backend, arch), with_lse in itertools.product(BACKENDS, (True, False)):
        for variant in dict.fromkeys(VARIANTS + MATRIX):
            if backend == "portable" or variant.on_hopper:
                usual = with_lse and variant in (VARIANTS if backend == "hopper" else RUNGS)
                marks = [pytest.mark.matrix] * (not usual) + [pytest.mark.smoke] * (
                    usual and variant == PAGED
                )
                name = f"{backend}-{arch}-{variant}" + "-lse" * with_lse
                yield pytest.param(variant, backend, arch, with_lse, marks=marks, id=name)


@pytest.mark.parametrize(("variant", "backend", "arch", "with_lse"), list(decode_cases()))
def test_decode(variant, backend, arch, with_lse):
    assert len(build_decode(variant, backend, arch, with_lse)) == 2


@pytest.mark.smoke
@pytest.mark.parametrize("variant", [PAGED, PAGE_LIST], ids=str)
def test_hopper_takes_the_fast_paths(variant):
    attend, merge = build_decode(variant, "hopper", "sm_90")
    code = sass(attend, "-sass")
    assert code.count("HGMMA.64x16x16") == 36 + 16 and " HMMA" not in code
    assert code.count("WARPGROUP.ARRIVE") == 9 + 2, "ptxas has serialised the wgmmas"
    assert code.count("F2FP.F16.E4M3") == 144 + 64, "a key is converted more than twice"
    assert code.count("LDGSTS.") == code.count("LDGSTS.E.BYPASS.128") > 0
    assert "LDG.E.128" in sass(merge, "-sass")
    # The merge starts early only if it fits on a processor beside the attention kernel.
    assert sum(usage(x, "REG") * 32 * x.metadata.num_warps for x in (attend, merge)) <= 65536
    assert sum(x.metadata.shared + 1024 for x in (attend, merge)) <= 228 * 1024


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_portable_pipelines_its_loads_and_uses_tensor_cores(arch):
    code = sass(build_decode(PAGED, "portable", arch)[0], "-sass")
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
    assert len(build(QUANTIZE, tensors, "portable", arch)) == 2


@each_dtype
@pytest.mark.parametrize("arch", TARGETS)
def test_merge_states(arch, dtype):
    tensors = (torch.empty(2, 16, 512, dtype=dtype), torch.empty(2, 16)) * 3
    assert len(build(MERGE_STATES, tensors, "portable", arch)) == 1
