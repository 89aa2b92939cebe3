"""How paged_attention divides its work. Most of this needs no GPU and no compiler."""

import collections
import re

import pytest
import torch
from support.binaries import TARGETS
from support.machine import HAS_GPU
from support.mla_problems import index, offsets
from support.mla_variants import BF16, each
from support.ops import record_of
from support.paged_problems import random_problem, with_block_m
from support.paged_variants import AHEAD, BOTH_KERNELS, DECODE, INVARIANT, PREFILL, TREES
from support.plans import assert_covers, assert_scratch_as_planned, is_split, plan_and_layout
from triton import cdiv

import foveal
from foveal.ops.paged import PAGED_ATTENTION

each_kernel = pytest.mark.parametrize("name", ["hopper", "portable"])


def on_an_h100(name, call, rows=None):
    """The program of a call, and its segments."""
    record = record_of(call)
    with with_block_m(rows):
        program = PAGED_ATTENTION.program(record, name, TARGETS["sm_90"])
    return program, program.segments(record)


def llama(name, tokens, lengths, **options):
    """`on_an_h100` for 32 query and 8 KV heads of 128, whose values take no memory."""
    q, kv = (torch.empty(128, dtype=BF16).expand(*x, 128) for x in ([sum(tokens), 32], [1, 16, 8]))
    table = index([[0]], "cpu").expand(len(lengths), cdiv(max(lengths), 16))
    batch = foveal.Batch.paged(index(lengths, "cpu"), table, q_indptr=index(offsets(tokens), "cpu"))
    return on_an_h100(name, lambda: foveal.paged_attention(q, kv, kv, batch, **options))


def sizes(program):
    """The number of CTAs, block_m and block_n."""
    return tuple(map(int, re.match(r"(\d+) .* (\d+) rows x (\d+) keys", program.tiles()).groups()))


@each_kernel
@pytest.mark.parametrize(
    ("tokens", "rows"), [([1] * 8, 16), ([8] * 8, 32), ([2048], 128), ([512] + [1] * 30, 128)]
)
def test_the_choice_reaches_each_block_m(name, tokens, rows):
    program, _ = llama(name, tokens, [4096] * len(tokens), max_q_len=max(tokens))
    assert sizes(program)[1] == rows


@each_kernel
@pytest.mark.parametrize("variant", [DECODE, TREES[1], PREFILL, INVARIANT[0], *AHEAD], ids=str)
@pytest.mark.parametrize("window", [None, (0, 0), (300, 0), (200, 50), (-1, -1)], ids=str)
def test_segments_cover_each_visible_key_once_and_none_before_the_window(name, variant, window):
    causal = variant.has("tree") or not (window and window[1])
    window = (window[0], 0) if window and causal else window
    for lengths, tokens in [([700, 0, 65, 90, 4100, 64, 2], [150, 1, 3, 0, 1]), ([801], [801])]:
        problem = random_problem(lengths, variant, tokens, causal=causal, window=window)
        _, segments = on_an_h100(name, lambda x=problem: x.attend("auto"), variant.rows)
        assert_covers(problem, segments)
        assert all(x.keys.start >= problem.unseen(x.request) for x in segments if x.keys)


BATCHES = {
    "square prefill": ([4096], [4096]),
    "unequal prompts": ([2294, 311, 1650, 702, 2100, 1135],) * 2,
    "chunk": ([512], [16_384]),
    "mixed": ([2048, 512] + [1] * 62, [2048, 8192] + [500 + 250 * n for n in range(62)]),
    "one long decode among short ones": ([1] * 33, [120_000] + [300] * 32),
}


@each_kernel
@pytest.mark.parametrize("window", [None, (1023, 0)], ids=str)
@pytest.mark.parametrize("batch", BATCHES)
def test_work_is_balanced(name, batch, window, request):
    """In Hopper's m128 kernel, a KV tile costs less if its request has at most 16 rows."""
    if batch == "unequal prompts" and window:
        reason = "Q tiles whose window is not yet full count as full: 1.2 times the mean"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    program, segments = llama(name, *BATCHES[batch], window=window)
    (ctas, _, block_n), work = sizes(program), collections.Counter()
    prefill_cost, decode_cost = program.launches[0].arguments[1].costs or (1, 1)
    packed_heads = int(program.launches[0].arguments[1].queries.packed_heads)
    overhead = getattr(program.launches[0].arguments[1].small_work, "overhead", 0)
    for x in segments:
        tiles = (cdiv(x.keys.stop, block_n) - x.keys.start // block_n) / packed_heads + overhead
        work[x.cta] += tiles * (1 if len(x.rows) > 16 else int(decode_cost) / int(prefill_cost))
    assert ctas % 132 == 0
    assert max(work.values()) <= 1.15 * work.total() / ctas + 2


@each_kernel
@pytest.mark.parametrize("tokens", [1, 8, 512])
def test_scratch_does_not_grow_with_the_context_or_the_batch(name, tokens):
    batches = [512], [1_000_000], [4096] * 40
    programs = [llama(name, [tokens] * len(x), x, max_q_len=tokens)[0] for x in batches]
    assert len({program.scratch_bytes for program in programs}) == 1


@pytest.mark.parametrize(
    ("tokens", "invariant", "resident"), [(1, False, 228), (40, True, 3), (40, False, 228)]
)
def test_the_merge_spreads_out_only_to_find_its_work_after_attention(tokens, invariant, resident):
    """An SM has 228 KB of shared memory, and each CTA takes 1 KB besides its own.

    The m128 kernel leaves a merge no room beside it, but in the default mode it finds its work.
    """
    merge = llama("hopper", [tokens] * 4, [5000] * 4, batch_invariant=invariant)[0].launches[-1]
    assert 228 * 1024 // (merge.least_shared + 1024) == resident


@pytest.mark.parametrize(
    ("tokens", "group"), [([123] + [1] * 30, 8), ([2048] + [1] * 30, 4), ([2048], 4)]
)
def test_cta_groups_span_the_kv_heads_where_decodes_outweigh_prompts(tokens, group):
    program, segments = llama("hopper", tokens, [4096] * len(tokens), max_q_len=max(tokens))
    assert f"in groups of {group}," in program.tiles()
    assert all(x.cta % group == x.kv_head % group for x in segments if x.request)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_heads", [12, 32, 40])
def test_cta_groups_of_many_kv_heads(kernel, kv_heads):
    variant = PREFILL._replace(group=1, kv_heads=kv_heads)
    random_problem([900, 0, 3000, 65, 1, 700], variant, [150, 1, 1, 2, 1, 1]).check(kernel)


@each_kernel
def test_invariant_scratch_has_a_limit(name):
    batches = [2**17], [2**20], [2**24]
    assert len({llama(name, [1], x, batch_invariant=True)[0].scratch_bytes for x in batches}) == 1


@each(BOTH_KERNELS, [TREES[2], INVARIANT[0]])
def test_kernels_use_the_planned_partition(kernel, variant, scratches):
    cases = [([400, 0, 66], [2, 1], (300, 0))]
    if HAS_GPU:
        square = 2000 // max(variant.group, 3)
        cases = [([9000, 0, 65, 1, 3000], [2, 1, 9], (2500, 0)), ([square], [square], None)]
    for lengths, tokens, window in cases:
        problem = random_problem(lengths, variant, tokens, window=window)
        if problem.calibration is not None:  # partial sums need not have `q . mean`
            problem.calibration[0] = 0
        arguments = problem.lay_out()
        plan, layout = plan_and_layout(problem, kernel, arguments)
        problem.check(kernel, arguments)
        assert plan.op == "paged_attention" and (is_split(plan) or window is None)
        assert_scratch_as_planned(problem, plan, layout, scratches[-1])
