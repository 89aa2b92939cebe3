"""What takes processes of its own: a cold compile cache, and a memory checker."""

import shutil

import pytest
from machine import finish, start_python

pytestmark = pytest.mark.gpu

COLD_START = """
from problems import random_problem
random_problem([200, 0]).check("auto")
print("right")
"""


def test_eight_processes_on_one_cold_compile_cache(tmp_path):
    processes = [
        start_python("-c", COLD_START, TRITON_CACHE_DIR=str(tmp_path), CC="false") for _ in range(8)
    ]
    assert all("right" in finish(process) for process in processes)


# The problems are drawn on the CPU, so that the checker has few of PyTorch's kernels to patch.
SMALL_CALLS = """
import sys, torch, foveal
from problems import random_problem
from variants import KINDS, RUNGS, WIDE_TREE
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
for variant in [*KINDS, *RUNGS, WIDE_TREE][part::parts]:
    for lengths in ([1], [130, 0, 13]):
        result = random_problem(lengths, variant, device="cpu").results(backend)[:2]
    many = 280 if variant in KINDS else 66
    random_problem([40, 3000], variant, device="cpu").select([0] * many + [1]).results(backend)
foveal.merge_states(*result, *result)
foveal.quantize(result[0].flatten()[:5001].clone(), "fp8")
torch.cuda.synchronize()
"""
PAGED_CALLS = """
import sys, torch
from paged_problems import random_problem
from paged_variants import MEMCHECKED
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
for variant in MEMCHECKED[part::parts]:
    for lengths in ([1], [130, 0, 13, 5]):
        random_problem(lengths, variant, device="cpu").attend(backend)
    problem = random_problem([3000, 40], variant, device="cpu", window=(700, 0), padding=(1, 2))
    problem.select([1] * 280 + [0]).attend(backend)
torch.cuda.synchronize()
"""
# Without poison, each tensor ends where its allocation does.
PREFILL_CALLS = """
import sys, torch
from prefill_problems import batches
from prefill_variants import MEMCHECKED
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
for variant in [x for x in MEMCHECKED if x.on_hopper or backend == "portable"][part::parts]:
    many = [(3, 40), (0, 5)] * 70 * variant.ragged
    for sizes in ([(1, 1)], [(130, 257), (5, 0), *many, (200, 13)]):
        for problem in batches(variant, sizes, device="cpu", padding=(0, 0)):
            problem.attend(backend, problem.lay_out(poison=False))
torch.cuda.synchronize()
"""
SPARSE_CALLS = """
import sys, torch
from sparse_problems import random_problem
from sparse_variants import VARIANTS
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
for variant in [x for x in VARIANTS if x.on_hopper or backend == "portable"][part::parts]:
    for tokens, k in ((1, 1), (3, 333), (132, 70)):
        problem = random_problem(tokens, k, variant, device="cpu")
        problem.attend(backend, problem.lay_out(device="cuda"))
torch.cuda.synchronize()
"""
INDEXER_CALLS = """
import sys, torch, foveal
from indexer_problems import random_problem
from indexer_rankings import ranking
from indexer_variants import DECODE, HALF, MODEL, ODD_PAGES, ODD_RECORDS, SHORT, SMALL
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
spans = [(0, 1), (-7, 2**31 - 1), (130, 3), (385, 391), (0, 0)]
for variant in [MODEL, SMALL, DECODE, ODD_PAGES, ODD_RECORDS][part::parts]:
    problem = random_problem(variant, spans, 391)
    given, out = problem.lay_out(), problem.new_out()[1] if variant.gap else None
    foveal.indexer_logits(**given, out=out, backend=backend)
    if variant == SMALL:
        foveal.select_keys(**given, count=20, max_scratch_bytes=5000, backend=backend)
for variant in [SHORT, HALF, SHORT._replace(columns=32772)][part::parts]:
    logits = torch.randn(len(spans), variant.columns)
    given = ranking(variant, logits, spans).lay_out(margin=False)
    foveal.top_k(**given, count=20 + variant.offset, backend=backend)
torch.cuda.synchronize()
"""
CALLS = {
    "mla": SMALL_CALLS,
    "paged": PAGED_CALLS,
    "prefill": PREFILL_CALLS,
    "sparse": SPARSE_CALLS,
    "indexer": INDEXER_CALLS,
}
PARTS = 4


@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("calls", CALLS.values(), ids=CALLS)
def test_no_access_outside_any_tensor(kernel, calls, part):
    tool = "compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no"
    process = start_python(
        "-c", calls, kernel, part, PARTS, prefix=tool.split(), PYTORCH_NO_CUDA_MEMORY_CACHING="1"
    )
    assert "ERROR SUMMARY: 0 errors" in finish(process)
