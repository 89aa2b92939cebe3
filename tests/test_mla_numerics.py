"""mla_decode on values that are unlike normal random ones."""

import math
from dataclasses import replace

import pytest
import torch
from machine import DEVICE, HAS_GPU
from problems import BF16, FN, FNUZ, FP16, Problem, Variant, assert_close, random_problem

import foveal

each_query = pytest.mark.parametrize(
    "variant", [Variant(), Variant(query=FP16), Variant("paged", 3, FN)], ids=str
)
LONG = 131_072 if HAS_GPU else 1024


def with_scores(variant, scores, values):
    """One request whose keys score `scores` nats on every head, through the RoPE part."""
    keys = torch.zeros(len(scores), 576)
    keys[:, :512] = values
    rest = scores.clone()
    for column in range(512, 516):  # four e4m3 terms add up to nearly any score
        keys[:, column] = rest.to(FN).float()
        rest -= keys[:, column]
    q = torch.zeros(1, 16, 576)
    q[..., 512:516] = 1
    return Problem(variant, q.to(variant.query), [keys.to(FN)], 1.0, 1.0, 1.0)


def check_split_and_unsplit(problem, backend):
    """Alone, a request is split over all programs. Repeated often enough, it lies within one."""
    problem.check(backend)
    q, kv, batch = problem.lay_out()
    count = 2 * torch.cuda.get_device_properties().multi_processor_count if HAS_GPU else 7
    if backend == "reference":
        return
    _, _, lengths, table, _ = batch._indices
    many = foveal.Batch.paged(lengths.expand(count), table.expand(count, -1))
    if isinstance(q, foveal.Quantized):
        q = foveal.Quantized(q.data.expand(count, -1, -1), q.scale)
    else:
        q = q.expand(count, -1, -1)
    expected = [x.expand(count, *x.shape[1:]) for x in problem.expected()]
    assert_close(problem.decode(backend, (q, kv, many)), expected)


@each_query
@pytest.mark.parametrize(("length", "gap"), [(LONG // 32, 8), (LONG, 13), (LONG, 17)])
@pytest.mark.parametrize("tail", [1.0, -1.0, 3.0])
def test_long_tail_under_one_peak(backend, variant, length, gap, tail):
    if not HAS_GPU and (gap, tail) != (13, -1.0):
        pytest.skip("slow in the interpreter")
    scores, values = torch.zeros(length), torch.full((length, 1), tail)
    scores[0], values[0] = gap, 1.0
    check_split_and_unsplit(with_scores(variant, scores, values), backend)


@each_query
def test_long_sum_of_equal_values(backend, variant):
    check_split_and_unsplit(with_scores(variant, torch.zeros(LONG), 1.125), backend)


@each_query
def test_needle(backend, variant):
    scores = torch.zeros(LONG)
    scores[LONG * 2 // 3] = math.log(LONG) + 3
    with_scores(variant, scores, torch.randn(LONG, 512)).check(backend)


SPREADS = {
    "rising by 1 a tile": lambda n: (torch.arange(n) // 64).float(),
    "falling by 1 a tile": lambda n: -(torch.arange(n) // 64).float(),
    "std 2": lambda n: 2 * torch.randn(n),
    "nearly equal": lambda n: 0.01 * torch.randn(n),
    "all far below zero": lambda n: torch.randn(n) - 400,
}


@pytest.mark.parametrize("variant", [Variant(query=FP16), Variant("paged", 3, FN)], ids=str)
@pytest.mark.parametrize("spread", SPREADS)
def test_error_does_not_depend_on_the_spread(backend, variant, spread):
    length = 4096 if HAS_GPU else 256
    check_split_and_unsplit(
        with_scores(variant, SPREADS[spread](length), torch.randn(length, 512)), backend
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_any_finite_starting_maximum(backend, sign):
    problem = with_scores(Variant(), sign * (1 + torch.arange(200) % 7.0), torch.randn(200, 512))
    problem.keys[0].view(torch.uint8)[:, :512] = problem.keys[0].view(torch.uint8)[:1, :512].clone()
    out, lse = replace(problem, q=problem.q * 1e33).decode(backend)
    peak = torch.full((1, 16), 7.0 if sign > 0 else -1.0, dtype=torch.float64, device=DEVICE)
    values = problem.keys[0][0, :512].double().to(DEVICE).expand(1, 16, 512)
    assert_close((out, lse), (values, peak * float(torch.tensor(1e33).to(BF16))))


@pytest.mark.parametrize(
    ("q_gain", "kv_scale"), [(8, 0.37), (1e7, 0.37e-7), (1e-9, 0.37e9), (1e-30, 0.37e30)]
)
def test_query_outside_the_range_of_float16(backend, q_gain, kv_scale):
    replace(random_problem([5, 500, 129, 0], q_gain=q_gain), kv_scale=kv_scale).check(backend)


@pytest.mark.parametrize("variant", [Variant(), Variant(query=FP16)], ids=str)
def test_outlier_channels_and_heads(backend, variant):
    problem = random_problem([300, 70], variant)
    problem.q[:, :, 100] *= 3000
    problem.q[:, 5] *= 1e-4
    problem.q[:, 6] = 0
    keys = [k.float() for k in problem.keys]
    for k in keys:
        k[:, 100], k[:, 7] = 2.0**-9, 448
    problem.with_keys(keys).check(backend)


@each_query
@pytest.mark.parametrize("softmax_scale", [0.05, -0.05, 0.0, 1])
def test_each_scale_applies_once(backend, variant, softmax_scale):
    problem = random_problem([300, 70], variant, q_gain=0.1)
    replace(problem, q_scale=0.3, kv_scale=1.7, softmax_scale=softmax_scale).check(backend)


@each_query
def test_small_latent_beside_large_rope(backend, variant):
    problem = random_problem([LONG // 16], variant)
    keys = torch.cat([0.01 * torch.randn(LONG // 16, 512), torch.randn(LONG // 16, 64)], 1)
    problem.with_keys([keys], kv_scale=1.0).check(backend)


@pytest.mark.parametrize("variant", [Variant(), Variant("paged", 16, BF16, FNUZ)], ids=str)
def test_every_code_is_read_exactly(backend, variant):
    codes = (torch.arange(576) % 256).to(torch.uint8).view(variant.cache)
    finite = codes.float().nan_to_num(0).to(variant.cache)
    problem = replace(random_problem([1], variant), keys=[finite[None]], kv_scale=1.0)
    out, _ = problem.decode("auto" if backend == "hopper" and not variant.on_hopper else backend)
    assert torch.equal(out.float().cpu(), finite[:512].float().expand(1, 16, 512))
