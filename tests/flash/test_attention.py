"""flash_attention against plain attention: shapes, lengths, empty work and the back ends."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.binaries import TARGETS
from support.flash_problems import batches, check_sizes, random_problem
from support.flash_variants import (
    DENSE,
    FLOAT_MLA,
    FP8,
    FP8_MLA,
    FP32,
    MLA,
    MODIFIED,
    PLAIN,
    PORTABLE_ONLY,
    SMALL,
    TALL,
    VARIANTS,
    WIDE,
    Variant,
    each,
)
from support.machine import DEVICE, HAS_GPU, INTERPRETING, IS_HOPPER
from support.mla_problems import assert_lse_close, assert_rows_close, assert_same
from support.mla_variants import BF16, FN, FNUZ, FP16
from torch.nn.functional import scaled_dot_product_attention

import foveal
from foveal.backends.reference import attention as reference
from foveal.runtime.backends import UnsupportedError

EDGES = [1, 63, 64, 65, 127, 128, 129, 255, 256, 257]


def test_the_basic_call():
    """With every default, against PyTorch's own attention."""
    q, k, v = (torch.randn(2, 70, heads, 128, dtype=BF16, device=DEVICE) for heads in (6, 2, 2))
    out, _ = foveal.flash_attention(q, k, v, return_lse=True)
    expected = scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True
    )
    assert_rows_close(out, expected.transpose(1, 2))


@each(VARIANTS)
def test_mixed_batch(backend, variant):
    """A square, a chunk, more tokens than keys, a decode, and requests that lack either."""
    sizes = [(300, 300), (70, 545), (131, 40), (1, 260), (5, 0), (0, 13)]
    if INTERPRETING:
        sizes = [(9, 40), (3, 2)][: 1 + variant.ragged]
    check_sizes(backend, variant, sizes + [(1100, 1500)] * HAS_GPU, copies=2)


@each(VARIANTS, [MLA])
@pytest.mark.parametrize("causal", [True, False])
def test_lengths_either_side_of_each_edge(backend, variant, causal):
    sizes = list(zip(EDGES, EDGES[3:] + EDGES[:3], strict=True))
    if HAS_GPU:
        sizes += [(n, n) for n in EDGES] + [(128, n) for n in (31, 32, 33, 383, 384, 385, 513)]
    if INTERPRETING:
        sizes = [(1, 33), (63, 65), (64, 64), (65, 31), (129, 63), (64, 1), (65, 97)]
    check_sizes(backend, variant.with_heads(1, 1), sizes, causal=causal)


@pytest.mark.gpu
@each([MLA, SMALL, FP8_MLA])
@pytest.mark.parametrize("causal", [True, False])
def test_every_pair_of_edges(kernel, variant, causal):
    check_sizes(kernel, variant, [(n, keys) for n in EDGES for keys in EDGES], causal=causal)


@each([*PLAIN, FP8], [DENSE])
@pytest.mark.parametrize(
    ("group", "kv_heads"), [(3, 2), (7, 1)] + [(1, 5), (7, 3), (32, 1)] * (not INTERPRETING)
)
def test_any_ratio(backend, variant, group, kv_heads):
    sizes = [(3, 9)] if INTERPRETING else [(130, 150), (9, 70)]
    random_problem(variant.with_heads(group, kv_heads), sizes).check(backend)


@pytest.mark.parametrize("size", range(8, 257, 8))
def test_the_reference_takes_any_head_size(size):
    variant = Variant(size, 264 - size, rope=size // 24 * 8)
    random_problem(variant, [(5, 20)]).check("reference")


@each([MLA, MODIFIED[2], FLOAT_MLA])
def test_the_reference_takes_a_long_request_in_parts(variant, monkeypatch):
    monkeypatch.setattr(reference, "MOST_SCORES", 2000)
    random_problem(variant, [(100, 90), (33, 200)], window=(50, 0)).check("reference")


@pytest.mark.parametrize("dtype", [FN, FNUZ], ids=str)
@pytest.mark.parametrize("out", [None, BF16, FP16, FP32], ids=str)
def test_the_dtype_of_the_output(dtype, out):
    random_problem(FP8._replace(dtype=dtype, out=out), [(5, 20)] * 3).check("reference")


@each(VARIANTS, [DENSE, MODIFIED[0], FP8_MLA, TALL])
def test_nothing_to_attend_to(backend, variant):
    """The first tokens of each request lie before all its keys. Some whole Q tiles do."""
    sizes = [(4, 2), (3, 0), (70 if INTERPRETING else 300, 1)]
    for problem in batches(variant.lean, sizes, copies=1 if INTERPRETING else 2):
        out = problem.check(backend)[0]
        for request, (tokens, keys) in enumerate(problem.sizes):
            assert not out[problem.rows(request)][: tokens - keys].any()


@each(PLAIN, [MLA, DENSE])
@pytest.mark.parametrize("padding", [(0, 0), (1, 2)], ids=str)
@pytest.mark.parametrize(
    "sizes", [[], [(0, 70)] * 2, [(3, 0)] * 2], ids=["no requests", "no tokens", "no keys"]
)
def test_batch_without_work(backend, variant, sizes, padding):
    problem = random_problem(variant.lean, sizes, padding=padding)
    out, lse = problem.check(backend, problem.lay_out(poison=False))
    assert not out.any() and lse.isneginf().all()


@each([MLA, MODIFIED[0], FP8_MLA], [MODIFIED[0]])
def test_whole_blocks_of_no_request(backend, variant):
    problem = random_problem(variant.lean, [(5, 9)], padding=(129, 65 if INTERPRETING else 300))
    problem.check(backend)


@each([MLA, SMALL, MODIFIED[0], FP8_MLA, FLOAT_MLA], [FP8_MLA])
def test_more_requests_than_are_sorted_together(backend, variant):
    sizes = [(n * 37 % 150, n * 53 % 140) for n in range(200 if HAS_GPU else 70)]
    if not HAS_GPU:
        sizes = [(n % 3 + 1 if n % 31 < 4 else 0, n * 7 % 30) for n in range(70)]
    random_problem(variant.lean, sizes).check(backend)


@pytest.mark.gpu
@each(VARIANTS)
def test_many_blocks_for_each_processor(kernel, variant):
    """A persistent CTA goes through long, short and empty work tiles in turn."""
    sizes = [(700, 300), (129, 900), (300, 0), (5, 5), (600, 600)]
    random_problem(variant.with_heads(6, 4), sizes).check(kernel)


@pytest.mark.gpu
@each([SMALL, WIDE])
def test_more_requests_than_a_grid_axis(kernel, variant):
    few, copies = random_problem(variant.with_heads(2, 1), [(2, 3), (1, 0), (1, 2)]), 22_000
    few = replace(few, padding=(0, 0))
    parts = {name: getattr(few, name).repeat(copies, 1, 1) for name in "qkv"}
    many = replace(few, sizes=few.sizes * copies, **parts)
    result = many.attend(kernel, many.lay_out(poison=False))
    many.assert_close(result, [torch.cat([x] * copies) for x in few.expected()])


@pytest.mark.gpu
@each([SMALL, DENSE])
def test_more_tokens_than_a_grid_axis(kernel, variant):
    random_problem(variant.with_heads(2, 1), [(66_000, 33)], causal=False).check(kernel)


@each([MLA, DENSE], [])
def test_lse_merges_a_prefix_with_a_suffix(backend, variant):
    whole = random_problem(variant, [(64, 3072 + 64)], padding=(0, 0))
    prefix = replace(whole, sizes=[(64, 3072)], k=whole.k[:3072], v=whole.v[:3072], causal=False)
    suffix = replace(whole, sizes=[(64, 64)], k=whole.k[3072:], v=whole.v[3072:])
    out, lse = foveal.merge_states(*prefix.check(backend), *suffix.check(backend))
    exact, exact_lse = whole.expected()
    assert_rows_close(out, exact)
    assert_lse_close(lse, exact_lse)


@each([*PLAIN, MODIFIED[0], FP8_MLA], [])
@settings(max_examples=8)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 600)), min_size=1, max_size=4),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    window=st.tuples(st.integers(-1, 300), st.integers(-1, 200)),
)
def test_random_batches(backend, variant, sizes, heads, window):
    problem = random_problem(variant.with_heads(*heads), sizes, causal=False, window=window)
    if variant.has("slopes"):  # or a sink can leave far keys an output that float16 does not hold
        problem.slopes /= 16
    problem.check(backend)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_hopper_declines_only_what_it_must(variant):
    problem = random_problem(variant, [(20, 30)] * 2, device="cpu")
    if variant.on_hopper:
        assert problem.program("hopper", TARGETS["sm_90"]).launches
    else:
        with pytest.raises(UnsupportedError, match=r"float32|dropout|fnuz|align|than 256"):
            problem.program("hopper", TARGETS["sm_90"])


@pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")
@pytest.mark.parametrize("kernel", ["portable"])
@each(PORTABLE_ONLY)
def test_auto_falls_back_to_portable(kernel, variant):
    problem = random_problem(variant, [(70, 200), (3, 3)])
    plan = problem.plan("auto")
    assert plan.backend == kernel and "hopper cannot serve" in plan.reason
    assert_same(problem.check("auto"), problem.attend(kernel))

    def insist(backend, **given):
        return foveal.flash_attention(backend="hopper", **given)

    with pytest.raises(UnsupportedError, match="hopper cannot serve"):
        problem.call(insist, "auto")


@pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")
@pytest.mark.parametrize("kernel", ["hopper"])
@each([MLA, DENSE, FP8])
def test_auto_takes_hopper(kernel, variant):
    assert random_problem(variant, [(70, 200), (3, 3)]).plan("auto").backend == kernel
