"""foveal.plan says what a call does, and the kernels do just that."""

import re

import pytest
import torch
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.mla_problems import random_problem
from support.mla_variants import (
    ANY_SHAPE,
    DRAFTS,
    INVARIANT,
    PAGED,
    TILE_CONFIGS,
    VARIANTS,
    Variant,
    each,
)
from support.plans import (
    assert_covers,
    assert_scratch_as_planned,
    is_split,
    is_written,
    partial_sums,
    plan_and_layout,
)
from triton.runtime.interpreter import InterpreterBuilder

import foveal

RAGGED_TOKENS = ANY_SHAPE[3]._replace(heads=20, tokens=17)
# Several Q tiles and KV heads, in a size that the interpreter can take.
SMALL = Variant(q_indptr=True, heads=12, tokens=5, kv_heads=2, rank=256, rope=0)
SMALL_INVARIANT = SMALL._replace(invariant=True)


@each([PAGED])
def test_table(kernel, variant):
    plan = random_problem([1000, 3], variant).plan(kernel)
    assert (plan.op, plan.backend, plan.reason) == ("mla_decode", kernel, "requested")
    title, header, *lines = str(plan).splitlines()
    scratch = f"{plan.scratch_bytes:,} bytes of scratch"
    assert title == f"foveal.mla_decode: {kernel} (requested); {plan.tiles}; {scratch}"
    assert re.split(r"  +", header) == ["cta", "request", "kv head", "rows", "keys", "result"]
    assert {len(line) for line in lines} == {len(header)} and repr(plan) == str(plan)
    for line, x in zip(lines, plan.segments, strict=True):
        result = ["out"] if x.slot is None else ["slot", str(x.slot)]
        keys = f"{x.keys.start}:{x.keys.stop}"
        assert line.split() == [str(x.cta), str(x.request), "0", "0:16", keys, *result]
    assert lines[-1].split()[1:] == ["1", "0", "0:16", "0:3", "out"]


def test_the_reference_has_no_table():
    plan = random_problem([100]).plan("reference")
    assert str(plan) == "foveal.mla_decode: reference (requested)"
    assert (plan.segments, plan.scratch_bytes) == ((), 0)


@each([PAGED])
def test_log_prints_the_plan_of_each_call(backend, variant, monkeypatch, capsys):
    problem = random_problem([130, 3], variant)
    arguments = problem.lay_out()
    monkeypatch.setenv("FOVEAL_LOG", "plan")
    plans = []
    for length in (130, 5):  # in place, so that the prepared call is the same
        arguments.batch._indices[2][0] = length
        plans.append(str(problem.plan(backend, arguments)))
        problem.decode(backend, arguments)
    assert capsys.readouterr().err == f"{plans[0]}\n{plans[1]}\n"
    assert (plans[0] != plans[1]) == (backend != "reference")


@each([PAGED])
def test_plan_launches_nothing(backend, variant, scratches):
    problem = random_problem([70, 3], variant)
    out = torch.full((2, 16, 512), 7, dtype=torch.bfloat16, device=DEVICE)
    plan = problem.plan(backend, out=out)
    assert (out == 7).all() and not scratches
    problem.check(backend, out=out)
    assert sum(map(len, scratches)) == plan.scratch_bytes


def test_plan_checks_its_arguments():
    problem = random_problem([70, 3])
    arguments = problem.lay_out()
    with pytest.raises(ValueError, match="out has shape"):
        problem.plan("reference", arguments, out=problem.q.clone())
    arguments.batch._indices[2][0] = -1
    with pytest.raises(ValueError, match="kv_lens: entry 0 is -1"):
        problem.plan("reference", arguments)
    with pytest.raises(TypeError, match="tree_mask is a list"):
        problem.plan("reference", tree_mask=[[True]])
    with pytest.raises(TypeError, match="op is a str; pass a function"):
        foveal.plan("mla_decode")
    with pytest.raises(ValueError, match="ran no op of Foveal's"):
        foveal.plan(torch.zeros, 3)


@each([PAGED, *TILE_CONFIGS])
def test_scratch_grows_with_the_lengths_only_if_invariant(kernel, variant):
    batches = [1], [5000], [5000, 3, 3]
    plans = [random_problem(lengths, variant).plan(kernel) for lengths in batches]
    sizes = [plan.scratch_bytes for plan in plans]
    if variant.invariant:
        assert sizes[0] < sizes[1] < sizes[2]
    else:
        ctas = int(re.match(r"(\d+) CTAs", plans[0].tiles)[1])
        rows = int(re.search(r"tiles of (\d+) rows", plans[0].tiles)[1])
        accumulator = 4 * rows * 512 * (rows == 64)
        assert set(sizes) == {1024 + (33_024 * rows // 16 + accumulator) * ctas}


def planned(variants):
    """Without a GPU, a kernel costs no compilation."""
    return [x for x in variants if x.on_hopper] + [SMALL, SMALL_INVARIANT] * (not HAS_GPU)


@each(planned([*VARIANTS, RAGGED_TOKENS]))
def test_segments_cover_each_visible_key_once(kernel, variant):
    problem = random_problem([700, 0, 65, 1, 4100, 64, 2], variant)
    assert_covers(problem, problem.plan(kernel).segments)


@each(planned([*VARIANTS, RAGGED_TOKENS]), [PAGED, INVARIANT, DRAFTS, SMALL, SMALL_INVARIANT])
def test_kernels_use_the_planned_partition(kernel, variant, scratches):
    batches = [[9000, 0, 65, 1, 20_000, 300, 2], [1025], [300] * 70] if HAS_GPU else [[520, 0, 66]]
    for lengths in batches:
        problem = random_problem(lengths, variant)
        arguments = problem.lay_out()
        plan, layout = plan_and_layout(problem, kernel, arguments)
        problem.decode(kernel, arguments)
        is_one_chunk = variant.invariant and variant.has_window  # the window is shorter than one
        assert is_split(plan) or lengths != batches[0] or is_one_chunk
        assert_scratch_as_planned(problem, plan, layout, scratches[-1])


@pytest.mark.interpreted
@pytest.mark.skipif(not INTERPRETING, reason="only the interpreter runs one CTA at a time")
@each([SMALL, SMALL_INVARIANT])
def test_the_planned_block_writes_each_slot(variant, scratches, monkeypatch):
    problem = random_problem([520, 66], variant._replace(tokens=3))
    arguments = problem.lay_out()
    plan, layout = plan_and_layout(problem, "portable", arguments)
    start, writers, running = InterpreterBuilder.set_grid_idx, {}, [None]

    def watched(builder, cta, *others):
        for slot in is_written(partial_sums(scratches[-1], layout))[:, 0].nonzero():
            writers.setdefault(int(slot), running[-1])
        running.append(cta)
        start(builder, cta, *others)

    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", watched)
    problem.decode("portable", arguments)
    assert writers and writers == {x.slot: x.cta for x in plan.segments if x.slot is not None}


def test_a_plan_leaves_the_random_generator_as_it_was():
    q, draws = torch.zeros(1, 4, 1, 8, device=DEVICE), []
    for count in range(2):
        torch.manual_seed(0)
        for _ in range(count):
            foveal.plan(foveal.flash_attention, q, q, q, dropout=0.5, backend="reference")
        draws.append(torch.rand(4, device=DEVICE))
    assert torch.equal(*draws)
