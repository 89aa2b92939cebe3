"""What takes processes of its own: a cold compile cache, and checkers of memory and races."""

import shutil

import pytest
from support.machine import finish, start_python
from support.varying import VARYING

pytestmark = pytest.mark.gpu

COLD_START = """
from support.mla_problems import random_problem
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
from support.mla_problems import random_problem
from support.mla_variants import KINDS, TILE_CONFIGS, WIDE_TREE
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
for variant in [*KINDS, *TILE_CONFIGS, WIDE_TREE][part::parts]:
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
from support.paged_problems import random_problem
from support.paged_variants import MEMCHECKED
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
from support.flash_problems import batches
from support.flash_variants import MEMCHECKED, in_short_loop
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
on_hopper = [x for x in MEMCHECKED if x.on_hopper] + in_short_loop(MEMCHECKED)
for variant in (on_hopper if backend == "hopper" else MEMCHECKED)[part::parts]:
    many = [(3, 40), (0, 5)] * 70 * variant.ragged
    for sizes in ([(1, 1)], [(130, 257), (5, 0), *many, (200, 13)]):
        for problem in batches(variant, sizes, device="cpu", padding=(0, 0)):
            problem.attend(backend, problem.lay_out(poison=False))
torch.cuda.synchronize()
"""
SPARSE_CALLS = """
import sys, torch
from support.sparse_problems import random_problem
from support.sparse_variants import VARIANTS
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
for variant in [x for x in VARIANTS if x.on_hopper or backend == "portable"][part::parts]:
    for tokens, k in ((1, 1), (3, 333), (132, 70)):
        problem = random_problem(tokens, k, variant, device="cpu")
        problem.attend(backend, problem.lay_out(device="cuda"))
torch.cuda.synchronize()
"""
INDEXER_CALLS = """
import sys, torch, foveal
from support.indexer_problems import random_problem
from support.indexer_rankings import ranking
from support.indexer_variants import DECODE, HALF, MODEL, ODD_PAGES, ODD_RECORDS, SHORT, SMALL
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
PREFIX_CALLS = """
import random, sys, torch
from foveal.backends.common import two_passes
from support.shared_problems import EVERY_OPTION, GQA, LATENT, LATENT_TREE, Tree
from support.shared_problems import attend, random_tree, rollouts, shared, shared_problem
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
two_passes.LEAST_SAVED_BYTES = 1
trees = Tree([1], []), rollouts(140, 3, 384, 1), random_tree(random.Random(part), 20, 3000)
for variant in [GQA, EVERY_OPTION, LATENT, LATENT_TREE][part::parts]:
    for tree in trees:
        problem, given = shared_problem(variant, tree, [1, 2, 1])
        attend(problem, backend, shared(problem, given, backend))
torch.cuda.synchronize()
"""
WILD_CALLS = """
import os, sys
from support import wild
backend, part, parts = sys.argv[1], *map(int, sys.argv[2:])
os.environ["FOVEAL_BACKEND"] = backend
for seed in range(8):
    for case in wild.CACHED[part::parts]:
        wild.try_cached(case, backend, seed, guard=0)
    wild.try_flash(backend, 8 * part + seed, guard=0, backward=part == 0)
    if part == 1:
        wild.try_kvcache(16 * (seed % 2), seed, guard=0)
    if part == 2:
        wild.try_indexer((2, 17)[seed % 2], backend, seed, guard=0)
    for form in ("latent", "pair", "indexer") * (part == 3):
        wild.try_append(form, backend, seed, guard=0)
"""
CALLS = {
    "wild": WILD_CALLS,
    "mla": SMALL_CALLS,
    "paged": PAGED_CALLS,
    "prefill": PREFILL_CALLS,
    "sparse": SPARSE_CALLS,
    "indexer": INDEXER_CALLS,
    "prefixes": PREFIX_CALLS,
}
PARTS = 4

BACKWARD_CALLS = """
import sys, torch
from support.flash_backward_problems import DENSE, FLOAT_MODIFIED, ON_HOPPER, SHARED, Problem
backend = sys.argv[1]
for variant in ON_HOPPER if backend == "hopper" else (DENSE, SHARED, FLOAT_MODIFIED):
    others = [(5, 0), (0, 3), (70, 13)] * variant.has("ragged")
    for sizes in ([(1, 1)], [(130, 257), *others]):
        Problem(variant, sizes).gradients(backend)
torch.cuda.synchronize()
"""
# Each append writes the first slot and the last.
CACHE_CALLS = """
import torch, foveal
from support.cache_bytes import junk, junk_cache, spread
from support.kvcache_calls import ROOM, random_call
from support.machine import DEVICE
from support.plain_attention import angles, to_device
from support.tensors import index
from foveal.compat.flash_attn import flash_attn_with_kvcache
def new(*shape):
    return spread(*shape).to(DEVICE)
slots, (cos, sin) = index([0, -1, 7, 11, 5]), (x.to(DEVICE) for x in angles(9, 32, torch.float32))
rotation = {"cos": cos, "sin": sin, "positions": index([8, 9, 0, 8, 0])}
for options in {}, rotation:
    for format in "fp8", "fp8_ds_mla", "mxfp4":
        foveal.append_kv(junk_cache(format, 4, 3), new(5, 576), slots, **options)
    pair = [junk_cache("fp8" if options else "bf16", 4, 3, 2, width=128) for _ in "kv"]
    foveal.append_kv(pair, (new(5, 2, 128), new(5, 2, 128)), slots, **options)
    pages = foveal.Quantized(junk(4, 3, 132), format="fp8_indexer")
    foveal.append_kv(pages, new(5, 128), slots, **options)
for format in "fp8", "fp8_ds_mla", "mxfp4", "fp8_indexer":
    for leading in (1, 1), (7, 5):
        x = new(*leading, 128 if format == "fp8_indexer" else 576)
        foveal.dequantize(foveal.quantize(x, format))
for page in 0, 16:
    call = random_call((0, 70, ROOM - 2), new=2, page=page, pairs=32, causal=True)
    call |= {name: call[name][: None if page else 3] for name in ("k_cache", "v_cache")}
    flash_attn_with_kvcache(**to_device(call, DEVICE))
torch.cuda.synchronize()
"""
needs_sanitizer = pytest.mark.skipif(
    shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer"
)


def assert_no_access_outside(calls, *arguments):
    tool = "compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no"
    process = start_python(
        "-c", calls, *arguments, prefix=tool.split(), PYTORCH_NO_CUDA_MEMORY_CACHING="1"
    )
    assert "ERROR SUMMARY: 0 errors" in finish(process)


@needs_sanitizer
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("calls", CALLS.values(), ids=CALLS)
def test_no_access_outside_any_tensor(kernel, calls, part):
    assert_no_access_outside(calls, kernel, part, PARTS)


@needs_sanitizer
def test_no_access_outside_any_tensor_by_the_backward_pass(kernel):
    assert_no_access_outside(BACKWARD_CALLS, kernel)


@needs_sanitizer
def test_no_access_outside_any_tensor_by_shared_kernels():
    assert_no_access_outside(CACHE_CALLS)


RACE_CALLS = """
import sys, torch
from support.varying import VARYING
for name in sys.argv[2:]:
    x = VARYING[name](700)
    for nth in 0, 2:
        x.lengths.copy_(x.choices[nth])
        x.call(backend=sys.argv[1])
torch.cuda.synchronize()
"""
# racecheck does not follow the hand-overs between groups of warps, which the others have.
IN_ONE_GROUP = "paged-decodes", "paged-fp8-window", "select-decodes", "select-few-heads"


@needs_sanitizer
def test_no_race_in_shared_memory(kernel):
    tool = "compute-sanitizer --tool racecheck --error-exitcode 1"
    names = VARYING if kernel == "portable" else IN_ONE_GROUP
    process = start_python("-c", RACE_CALLS, kernel, *names, prefix=tool.split())
    assert "RACECHECK SUMMARY: 0 hazards" in finish(process)
