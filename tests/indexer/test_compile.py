"""The indexer builds for every target, within its shared memory and without heavy spills."""

import itertools

import pytest
import torch
from support.binaries import PLACES, TARGETS, assert_no_idle_barrier, build, sass
from support.indexer_problems import random_problem
from support.indexer_rankings import ranking
from support.indexer_variants import (
    DECODE,
    HOPPER_EDGES,
    HOPPER_ROWS,
    MODEL,
    SHORT,
    SMALL,
    TOP_KS,
    VARIANTS,
    TopK,
)
from support.mla_variants import FNUZ
from support.ops import record_of

import foveal
from foveal.ops.indexer import INDEXER_LOGITS, SELECT_KEYS, TOP_K

pytestmark = pytest.mark.compiles


def mark(is_smoke):
    return pytest.mark.smoke if is_smoke else pytest.mark.matrix


def build_logits(variant, backend, arch, keys=130):
    """Build all of a call's kernels, and return the name and the binary of that of the logits."""
    problem = random_problem(variant, [(0, 5)] * 2 * variant.tokens, keys)
    given, (_, out) = problem.lay_out("cpu"), problem.new_out(device="cpu")
    record = record_of(lambda: foveal.indexer_logits(**given, out=out))
    kernel = INDEXER_LOGITS.program(record, backend, TARGETS[arch]).launches[1].kernel
    return kernel.__name__, build(INDEXER_LOGITS, record, backend, arch, variant)[1]


def logits_cases():
    """Each FP8 flavour is multiplied as it is on some targets, and decoded on the others."""
    smoke = [(SMALL, "hopper"), *itertools.product((MODEL, DECODE), ("hopper", "portable"))]
    variants = [*VARIANTS, MODEL._replace(dtype=FNUZ), DECODE._replace(cache="codes", dtype=FNUZ)]
    variants = dict.fromkeys(variants + HOPPER_EDGES + HOPPER_ROWS)
    for (backend, arch), variant in itertools.product(PLACES, variants):
        if backend == "portable" or variant.on_hopper:
            marks = mark((variant, backend) in smoke and arch == "sm_90")
            name = f"{backend}-{arch}-{variant}"
            yield pytest.param(variant, backend, arch, marks=marks, id=name)


@pytest.mark.parametrize(("variant", "backend", "arch"), list(logits_cases()))
def test_logits(variant, backend, arch):
    name, binary = build_logits(variant, backend, arch)
    kind = "q_tile" if variant.has_q_tiles else "row"
    if backend == "hopper":
        kind = "hopper_row" if kind == "row" else "few" if variant.heads < 32 else "many"
    assert name.startswith(kind)
    if kind == "many":
        wide = build_logits(variant, backend, arch, keys=26_000)[1]
        assert wide.metadata.shared > binary.metadata.shared
        assert_no_idle_barrier(wide)
        assert_no_idle_barrier(binary)
    if arch == "sm_90" and variant in (MODEL, SMALL, DECODE):
        code = sass(binary, "-sass")
        assert ("HGMMA" if variant == SMALL else "QGMMA") in code and " HMMA" not in code
        assert ("UTMALDG" in code) == (backend == "hopper")


@pytest.mark.parametrize(
    ("backend", "arch"), [pytest.param(*x, marks=mark(x == PLACES[0])) for x in PLACES]
)
def test_unequal_rows(backend, arch):
    given = random_problem(DECODE, [(0, 5)] * 40, 130).lay_out("cpu")
    given["q_indptr"] = torch.zeros(21, dtype=torch.int32)
    calls = {
        INDEXER_LOGITS: lambda: foveal.indexer_logits(**given),
        SELECT_KEYS: lambda: foveal.select_keys(**given, count=64),
    }
    for op, call in calls.items():
        names = [x.name for x in build(op, record_of(call), backend, arch, "unequal")]
        by_row = "hopper_" * (backend == "hopper") + "row_logits_kernel"
        assert {"find_owners_kernel", "q_tile_logits_kernel", by_row} < set(names)


def top_k_cases():
    """On Hopper, many rows have fewer threads each, except with the largest chunk."""
    variants = [*TOP_KS, TopK(8192), TopK(32_768)]
    for (backend, arch), variant, is_many in itertools.product(PLACES, variants, (False, True)):
        if not is_many or (backend == "hopper" and variant.columns <= 16_384):
            marks = mark((arch, variant, is_many) == ("sm_90", SHORT, False))
            name = f"{backend}-{arch}-{variant}" + "-many" * is_many
            yield pytest.param(variant, backend, arch, is_many, marks=marks, id=name)


@pytest.mark.parametrize(("variant", "backend", "arch", "is_many"), list(top_k_cases()))
def test_top_k(variant, backend, arch, is_many):
    problem = ranking(variant, torch.zeros(400 if is_many else 2, variant.columns))
    given, (_, out) = problem.lay_out("cpu"), problem.new_out(2048, "cpu")
    record = record_of(lambda: foveal.top_k(**given, count=2048, out=out))
    binaries = build(TOP_K, record, backend, arch, variant)
    assert all(x.name.startswith("hopper") == (backend == "hopper") for x in binaries)
