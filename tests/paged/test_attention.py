"""paged_attention against the oracle: shapes, mixed batches, empty work and split keys."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.binaries import TARGETS
from support.machine import DEVICE, HAS_GPU, INTERPRETING, IS_HOPPER
from support.mla_problems import assert_lse_close, assert_rows_close, assert_same, index
from support.mla_variants import BF16, FN, FP16, each
from support.ops import record_of
from support.paged_problems import random_problem
from support.paged_variants import (
    ANY_BLOCK_M,
    DECODE,
    DRAFTS,
    FP8_DECODE,
    INT4,
    INVARIANT,
    MODIFIED,
    PLAIN,
    PORTABLE_ONLY,
    PREFILL,
    TINY_HEADS,
    TREES,
    UNEQUAL_SIZES,
    VARIANTS,
)
from torch.nn.functional import scaled_dot_product_attention

import foveal
from foveal.ops.paged import PAGED_ATTENTION
from foveal.runtime.backends import UnsupportedError


def test_the_basic_call():
    """A chunk of 20 tokens and a decode, with every default, against PyTorch's own attention."""
    k, v = torch.randn(2, 8, 16, 2, 128, dtype=BF16, device=DEVICE)
    q = torch.randn(21, 8, 128, dtype=BF16, device=DEVICE)
    table = index([[5, 2, 0], [7, 1, 4]])
    batch = foveal.Batch.paged(index([20, 40]), table, q_indptr=index([0, 20, 21]))
    out, _ = foveal.paged_attention(q, k, v, batch, return_lse=True)
    for pages, rows, length in zip(table, (slice(20), slice(20, 21)), (20, 40), strict=True):
        parts = q[rows], *(x[pages].flatten(0, 1)[:length] for x in (k, v))
        expected = scaled_dot_product_attention(
            *(x.double().transpose(0, 1) for x in parts), is_causal=length == 20, enable_gqa=True
        )
        assert_rows_close(out[rows], expected.transpose(0, 1))


@each(
    VARIANTS,
    [PREFILL, *TREES, *MODIFIED, FP8_DECODE, TINY_HEADS, *PORTABLE_ONLY, *UNEQUAL_SIZES[2:], *INT4],
)
def test_mixed_batch(backend, variant):
    """With a request that has no keys, one that has no tokens, and tokens of no request."""
    lengths = [140, 13] if INTERPRETING else [700, 1500, 0, 40, 131, 260, 13, 1, 5, 545]
    random_problem(lengths, variant, padding=(2, 3) if variant.q_indptr else (0, 0)).check(backend)


@each(VARIANTS, [])
def test_decodes(backend, variant):
    lengths = [20_000 if HAS_GPU else 900, 1, 77, 0, 513]
    random_problem(lengths, variant, tokens=[1]).check(backend)


@each(VARIANTS, [])
def test_square_prefill(backend, variant):
    """The scheduler applies causal folding to it."""
    length = (3100 if HAS_GPU else 400) // max(variant.group, 3)
    random_problem([length], variant, tokens=[length]).check(backend)


@each([*PLAIN, *MODIFIED], [DECODE])
@pytest.mark.parametrize(
    ("group", "kv_heads"),
    [(7, 1)] + [(1, 8), (3, 5), (12, 2), (16, 3), (32, 1)] * (not INTERPRETING),
)
def test_any_ratio(backend, variant, group, kv_heads):
    variant = variant.with_heads(group, kv_heads)
    random_problem([150, 70, 9], variant).check(backend)


@pytest.mark.parametrize("size", range(8, 257, 8))
def test_the_reference_takes_any_head_size(size):
    random_problem([20, 3], DECODE._replace(size=size)).check("reference")


@each(VARIANTS, [])
def test_lengths_either_side_of_each_edge(backend, variant):
    edges = {variant.page_size, 2 * variant.page_size, 32, 64, 128, 256}
    lengths = [edge + step for edge in sorted(edges) for step in (-1, 0, 1)]
    random_problem(lengths, variant, tokens=[2, 1, 1, 3]).check(backend)


@each(VARIANTS, [MODIFIED[0]])
@pytest.mark.parametrize(
    ("lengths", "tokens"),
    [([2, 0], [4])] + [([0, 0, 0], [1]), ([5, 9, 2, 0], [1])] * (not INTERPRETING),
)
def test_nothing_to_attend_to(backend, variant, lengths, tokens):
    problem = random_problem(lengths, variant, tokens)
    out = problem.check(backend)[0]
    assert not out[problem.rows(len(lengths) - 1)].any()


@each([*PLAIN, *TREES, *INVARIANT], [DECODE])
@pytest.mark.parametrize("padding", [(0, 0), (1, 2)])
@pytest.mark.parametrize("lengths", [[], [70, 0]], ids=["no requests", "no tokens"])
def test_batch_without_work(backend, variant, lengths, padding):
    out, lse = random_problem(lengths, variant, [0], padding=padding).check(backend)
    assert len(out) == sum(padding) and not out.any() and lse.isneginf().all()


@each(VARIANTS, [])
def test_split_and_unsplit(kernel, variant):
    """Alone, a request is split. Among enough copies, it lies within one work range."""
    problem = random_problem([1000 if HAS_GPU else 400], variant, [2])
    expected = problem.expected()
    assert any(x.slot is not None for x in problem.plan(kernel).segments)
    problem.assert_close(problem.attend(kernel), expected)
    if not variant.invariant:
        crowd = problem.select([0] * 512)
        arguments = crowd.lay_out()
        assert any(x.slot is None for x in crowd.plan(kernel, arguments).segments)
        crowd.assert_close(
            crowd.attend(kernel, arguments), [torch.cat([x] * 512) for x in expected]
        )


@each([DRAFTS, PREFILL], [])
def test_lse_merges_a_prefix_with_a_suffix(backend, variant):
    whole = random_problem([3072 + 64, 0], variant, [5])
    prefix = replace(whole, kv=[kv[:3072] for kv in whole.kv], causal=False)
    suffix = replace(whole, kv=[kv[3072:] for kv in whole.kv])
    states = *prefix.check(backend), *suffix.check(backend)
    (out, lse), expected = foveal.merge_states(*states), whole.expected()
    assert_rows_close(out, expected[0])
    assert_lse_close(lse, expected[1])


@each([ANY_BLOCK_M], [])
def test_a_wrong_max_q_len_changes_only_the_tiles(backend, variant):
    tiles = set()
    for tokens in ([90] + [1] * 29, [1] * 30):
        problem = random_problem([300] + [20] * 29, variant, tokens)
        arguments, expected = problem.lay_out(), problem.expected()
        for max_q_len in (None, 0, 1, 8, 90, 10**6):
            problem.assert_close(problem.attend(backend, arguments, max_q_len=max_q_len), expected)
            tiles.add(problem.plan(backend, arguments, max_q_len=max_q_len).tiles)
    assert len(tiles) >= {"hopper": 3, "portable": 3, "reference": 1}[backend]  # its configs


@each([*PLAIN, TREES[2], INVARIANT[0]], [])
@settings(max_examples=6)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 100), st.integers(0, 700)), min_size=1, max_size=6),
    group=st.integers(1, 9),
    kv_heads=st.integers(1, 5),
    window=st.tuples(st.integers(-1, 300), st.integers(-1, 40)),
)
def test_random_batches(backend, variant, sizes, group, kv_heads, window):
    tokens, lengths = zip(*sizes, strict=True)
    variant = variant.with_heads(group, kv_heads)
    masks = {"window": window, "causal": False}
    if variant.has("tree"):
        masks = {"window": (window[0], -1)}
    random_problem(lengths, variant, tokens, **masks).check(backend)


@pytest.mark.gpu
@each([*PLAIN, FP8_DECODE, INVARIANT[0]])
def test_the_most_requests_with_more_rows_than_a_grid_axis(kernel, variant):
    few = random_problem([30, 9, 0, 70], variant.with_heads(2, 1), [9])
    many = few.select([0, 1, 2, 3] * 2048)
    many.assert_close(many.attend(kernel), [torch.cat([x] * 2048) for x in few.expected()])


@pytest.mark.gpu
@each([*PLAIN, INVARIANT[0]])
def test_one_request_with_more_tokens_than_a_grid_axis(kernel, variant):
    variant = variant.with_heads(3, 1)
    random_problem([33], variant, [66_000], causal=False).check(kernel)


@pytest.mark.parametrize(
    ("query", "cache", "out"),
    [(FN, FP16, FP16), (FN, BF16, BF16), (FN, FN, BF16), (FP16, FN, FP16)],
)
def test_the_dtype_of_the_output(query, cache, out):
    problem = random_problem([20, 3], DECODE._replace(query=query, cache=cache))
    result = problem.attend("reference")[0]
    assert result.dtype == out
    assert_rows_close(result, problem.expected()[0])


@pytest.mark.parametrize("variant", PORTABLE_ONLY, ids=str)
def test_hopper_declines(variant):
    problem = random_problem([20, 3], variant)
    record = record_of(lambda: problem.attend("auto"))
    with pytest.raises(
        UnsupportedError, match=r"does not read|not aligned to 16 bytes|heads of 512"
    ):
        PAGED_ATTENTION.program(record, "hopper", TARGETS["sm_90"])


@pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")
@pytest.mark.parametrize("kernel", ["portable"])
@each(PORTABLE_ONLY)
def test_auto_falls_back_to_portable(kernel, variant):
    problem = random_problem([200, 3], variant)
    plan = problem.plan("auto")
    assert plan.backend == kernel and "hopper cannot serve" in plan.reason
    assert_same(problem.check("auto"), problem.attend(kernel))


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1, 32, 33, 64, 65])
@pytest.mark.parametrize("longest", [500, 3000, 9000])
@each([DECODE, PREFILL])
def test_either_side_of_the_short_scan_and_of_the_early_merge(kernel, variant, requests, longest):
    tokens = [1] if variant is DECODE else None
    random_problem([longest] + [9] * (requests - 1), variant, tokens).check(kernel)
