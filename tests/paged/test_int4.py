"""What is particular to paged_attention over int4. Its variants also go through the other files."""

import itertools
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from support import int4_heads
from support.binaries import TARGETS
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import assert_lse_close, assert_rows_close, index
from support.mla_variants import BF16, FNUZ, each
from support.ops import record_of
from support.paged_problems import random_problem, with_block_m
from support.paged_variants import (
    INT4,
    INT4_DECODE,
    INT4_DRAFTS,
    INT4_MODIFIED,
    INT4_PREFILL,
    INT4_TREE,
    INT4_VALUES,
)
from support.plain_attention import attend

import foveal
from foveal.backends.common import int4, paged
from foveal.ops.paged import PAGED_ATTENTION

BOTH_LOOPS = [INT4_DECODE, INT4_DRAFTS, INT4_PREFILL, INT4_TREE, INT4_MODIFIED]
ROTATING = [x for x in INT4 if "k" in x.int4 and x.query.itemsize == 2]
# Hopper multiplies the second term of their Q only where it must.
SPARING = [x for x in ROTATING if x.query == BF16 and not x.has("lse")]
LONG = 40_000 if HAS_GPU else 200


def store(problem, name, heads):
    """Replace the first request's keys or values."""
    int4_heads.store_rows(problem.kv[0].view(torch.uint8)[:, "kv".index(name)], heads)


def heads_like(problem):
    return torch.randn(problem.kv[0][:, 0].shape, device=DEVICE)


def test_append_and_attend_with_keys_far_from_zero(chosen):
    """The caller's keys and the scores that they give, means included, come out the other end."""
    calibration = int4_heads.random_calibration(2, 64, DEVICE)
    calibration[0] *= 8
    k, v = torch.randn(2, 40, 2, 64, device=DEVICE)
    k = k * calibration[1] + calibration[0]
    caches = [foveal.quantize(torch.zeros(3, 16, 2, 64, device=DEVICE), "int4") for _ in "kv"]
    caches[0] = replace(caches[0], calibration=calibration)
    foveal.append_kv(caches, (k, v), torch.arange(40, device=DEVICE))
    q, sinks = torch.randn(3, 4, 64, device=DEVICE).to(BF16), torch.randn(4, device=DEVICE)
    batch = foveal.Batch.paged(index([40]), index([[0, 1, 2]]))
    out, lse = foveal.paged_attention(q, *caches, batch, softcap=9.0, sinks=sinks, return_lse=True)

    def oracle(k, v):
        return attend(q.cpu(), k.cpu(), v.cpu(), 1 / 8, True, softcap=9.0, sinks=sinks.cpu())

    stored = oracle(*(int4_heads.values_of(x).flatten(0, 1)[:40] for x in caches))
    assert_rows_close(out.cpu(), stored[0])
    assert_lse_close(lse.cpu(), stored[1])
    unrounded = oracle(k, v)
    assert_rows_close(out.cpu(), unrounded[0], 0.3)
    assert (lse.cpu() - unrounded[1]).abs().max() < 0.1


@each([x for x in INT4 if x.has("calibrated")], [INT4_DECODE, INT4_TREE])
def test_means_that_dwarf_the_keys(backend, variant):
    problem = random_problem([150, 9], variant, [2])
    problem.calibration[0] *= 20
    problem.check(backend)


@each(BOTH_LOOPS, [INT4_DECODE])
@pytest.mark.parametrize("size", [1e-3, 3e3])
def test_scales_at_either_end_of_their_range(backend, variant, size):
    problem = random_problem([150], variant, [2], softmax_scale=0.1 / size).neutral()
    if problem.calibration is not None:
        problem.calibration[0] *= size
    for name in "kv":
        store(problem, name, heads_like(problem) * size)
    problem.check(backend)


@each(BOTH_LOOPS, [INT4_DECODE])
@pytest.mark.parametrize("at", [0, -1])
def test_a_huge_value_that_is_not_seen_spoils_no_small_ones(backend, variant, at):
    """The window hides the first key from the last token, and the mask the last from the first."""
    problem = random_problem([150], variant, [3], window=(147, 0)).neutral()
    values = heads_like(problem) * 2e-3
    values[at] *= 5e6
    store(problem, "v", values)
    problem.check(backend)


@each([INT4_DECODE, INT4_PREFILL], [INT4_DECODE])
def test_a_long_tail_of_large_values_under_one_small_peak(backend, variant):
    """The first key takes nearly all the weight, and the others give nearly all the output."""
    problem = random_problem([LONG], variant, [1], softmax_scale=1 / variant.size)
    problem.calibration[0], problem.calibration[1] = 0, 1
    problem.q[:] = 1
    keys, values = heads_like(problem) * 0, heads_like(problem) * 200 + 300
    keys[0], values[0] = 13, 1e-3
    store(problem, "k", keys)
    store(problem, "v", values)
    problem.check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0.1, 1, 2])
def test_the_mean_of_many_values_shows_no_offset(kernel, spread):
    """It is far smaller than the levels' offset, which Hopper's decode takes off in a matmul."""
    random_problem([500_000], INT4_DECODE._replace(kv_heads=1), q_gain=spread).check(kernel)


@each(ROTATING, [INT4_DECODE, INT4_TREE])
def test_two_terms_keep_an_outlier_channel_of_q_from_the_others(backend, variant):
    problem = random_problem([130, 70], variant, [3]).neutral()
    problem.q[:, :, 20] *= 300
    problem.q[:, 0] *= 1e-4
    problem.q[:, 1] = 0
    problem.check(backend)


@each([INT4_DECODE, INT4_PREFILL], [INT4_DECODE])
@pytest.mark.parametrize("channel", [0, 20])
def test_one_term_bears_scores_with_a_spread_of_eight(backend, variant, channel):
    """Channel 0 rotates into equal columns, whose products with the levels' biases all add up."""
    problem = random_problem([130, 70], variant, [3])
    problem.calibration[1] = 1
    problem.q[:, :, channel] = 8 * variant.size**0.5
    problem.check(backend)


@each(SPARING, [INT4_DECODE])
@pytest.mark.parametrize("spread", [10, 40, 400])
@pytest.mark.parametrize("window", [None, (100, 0)])
def test_the_bound_holds_at_any_spread_of_the_scores(backend, variant, spread, window):
    lengths = [300, 70, 129] * (8 if HAS_GPU else 1)
    random_problem(lengths, variant, q_gain=spread, window=window).neutral().check(backend)


@each(SPARING, [INT4_DECODE])
@pytest.mark.parametrize("large", [slice(40), slice(300, 340), slice(-40, None)], ids=str)
def test_a_few_large_keys_get_the_second_term(backend, variant, large):
    problem = random_problem([600], variant, [64 if HAS_GPU else 4]).neutral()
    keys = heads_like(problem)
    keys[large] *= 150
    store(problem, "k", keys)
    problem.check(backend)


@each([INT4_VALUES._replace(cache=FNUZ, query=FNUZ)])
def test_beside_fnuz(backend, variant):
    random_problem([70, 9], variant, [2]).check(backend)


def program_of(variant):
    problem = random_problem([20], variant, device="cpu")
    record = record_of(lambda: problem.attend("hopper", problem.lay_out(device="cpu")))
    with with_block_m(variant.rows):
        return record, PAGED_ATTENTION.program(record, "hopper", TARGETS["sm_90"])


def test_the_plan_says_when_a_decode_cannot_copy_its_scales():
    slow = INT4_DECODE._replace(scales_by_head=False), INT4_DECODE._replace(page_size=3)
    said = ["without cp.async" in program_of(x)[1].tiles() for x in (INT4_DECODE, *slow)]
    assert said == [False, True, True]


@pytest.mark.parametrize("int4", ["k", "v", "kv"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_hopper_has_room_for_every_mix_of_formats(int4, size):
    for rows, page_size, features in itertools.product((64, 128), (1, 16), ("", "lse")):
        changes = {"rows": rows, "page_size": page_size, "features": features}
        program = program_of(INT4_PREFILL._replace(int4=int4, size=size, **changes))[1]
        assert program.launches[0].kernel.__name__ == "paged_m128_kernel"


def test_only_a_fine_result_over_int4_keys_always_pays_for_a_second_term():
    variants = INT4_DECODE, INT4_VALUES, INT4_DECODE._replace(features="lse")
    variants += (INT4_DECODE._replace(query=torch.float16),)
    assert [paged.q_terms(program_of(x)[0]) for x in variants] == [1, 1, 2, 2]


@triton.jit
def weighed_kernel(probs, scales, row_scales, out, TILES: tl.constexpr):
    """Each row's sum of weights, by the steps of Hopper's decode."""
    row, key = tl.arange(0, 16), tl.arange(0, 32)[None, :]
    peak, total = tl.zeros([16], tl.float32), tl.zeros([16], tl.float32)
    for tile in range(TILES):
        some = tl.load(probs + (tile * 16 + row[:, None]) * 32 + key)
        row_scale = tl.load(row_scales + tile * 16 + row)
        weights, peak, factor = int4.weigh(some, tl.load(scales + tile * 32 + key), peak, row_scale)
        total = total * factor + tl.sum(weights.to(tl.float32), 1)
    tl.store(out + row, total * peak * 2.0**-15)


@pytest.mark.parametrize("least", [-24, -3, 11])
def test_weights_keep_their_bits_whatever_the_scales(kernel, least):
    probs = torch.exp2(-60 * torch.rand(4, 16, 32, device=DEVICE))
    scales = torch.exp2(least + (12 - least) * torch.rand(4, 1, 32, device=DEVICE))
    row_scales, out = torch.exp2(-9 * torch.rand(4, 16, device=DEVICE)), probs.new_empty(16)
    probs[:, 0], probs[:2, 1], scales[2] = 0, 0, 0
    weighed_kernel[(1,)](probs, scales, row_scales, out, 4)
    expected = torch.zeros_like(out).double()
    for sums, row_scale in zip((probs.double() * scales).sum(-1), row_scales, strict=True):
        expected = expected * row_scale + sums
    torch.testing.assert_close(out.double(), expected, rtol=2**-11, atol=0)


@triton.jit
def levels_kernel(words, out, IS_BIASED: tl.constexpr):
    nth = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    parts = int4.masked_levels(tl.load(words + nth), IS_BIASED)
    for part in tl.static_range(4):
        tl.store(out + 4 * nth + part, parts[part])


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="it is PTX")
@pytest.mark.parametrize("is_biased", [False, True])
def test_the_masks_decode_every_word(is_biased):
    words = torch.randperm(2**16, device=DEVICE).short()
    out = torch.empty(2**16, 4, dtype=torch.float16, device=DEVICE)
    levels_kernel[(64,)](words, out, is_biased)
    biases = torch.tensor([int4.EVEN_BIAS.value, int4.ODD_BIAS.value] * 2, device=DEVICE)
    expected = int4_heads.levels_of(words.view(torch.uint8).view(-1, 2)) + biases * is_biased
    assert torch.equal(out.long(), expected)


@triton.jit
def nibbles_kernel(words, out):
    nth = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    parts = int4.subnormal_nibbles(tl.load(words + nth))
    for part in tl.static_range(4):
        tl.store(out + 4 * nth + part, parts[part])


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="it is PTX")
def test_subnormal_nibbles_decode_every_word():
    words = torch.randperm(2**16, device=DEVICE).short()
    out = torch.empty(2**16, 4, dtype=torch.float16, device=DEVICE)
    nibbles_kernel[(64,)](words, out)
    units = torch.tensor([int4.EVEN_UNIT.value, int4.ODD_UNIT.value] * 2, device=DEVICE)
    expected = int4_heads.levels_of(words.view(torch.uint8).view(-1, 2)) + 15
    assert torch.equal((out / units).long(), expected)


def test_the_check_of_contents_refuses_a_factor_of_zero(monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    given = random_problem([20], INT4_DECODE).lay_out()
    given.k.calibration[1, 0, 5] = 0
    before, new = given.k.data.clone(), given.q[:, : given.k.data.shape[2]]
    with pytest.raises(ValueError, match=r"k.calibration is not .* positive factors"):
        foveal.paged_attention(*given[:4])
    with pytest.raises(ValueError, match=r"kv\[0\].calibration is not .* positive factors"):
        foveal.append_kv((given.k, given.v), (new, new), index([0]))
    assert torch.equal(given.k.data, before)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_query_that_is_not_finite_spoils_only_its_row(kernel, bad):
    problem = random_problem([70, 20], INT4_DECODE)
    given = problem.lay_out()
    given.q[1, 2, 5] = bad
    is_nan = problem.attend(kernel, given)[0].isnan().all(-1)
    assert is_nan.nonzero().tolist() == [[1, 2]]
