"""top_k is exact for every input. What lies outside a row's range would win in every test."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.indexer_problems import WILD, far_apart, random_spans
from support.indexer_rankings import best_columns, ranking
from support.indexer_variants import BARE, HALF, LONG, MIDDLE, PAGED_LONG, SHORT, TOP_KS
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.mla_variants import each

import foveal

INF, NAN, TINY = torch.inf, torch.nan, 2.0**-149
LARGEST = torch.finfo(torch.float32).max


def lean(variant, columns):
    """The interpreter takes 0.1 s a chunk, so it gets short rows."""
    return variant._replace(columns=columns) if INTERPRETING else variant


def largest_chunk(backend):
    """The interpreter's value holds for a k of up to 64."""
    return 256 if not HAS_GPU else 32_768 if backend == "hopper" else 16_384


def crowded(columns):
    return 1 + torch.randperm(columns) * 2.0**-23


RULES = {
    "ascending": ([5, 1, 9, 7], 3, [0, 2, 3]),
    "padded": ([2, 1], 4, [0, 1, -1, -1]),
    "ties": ([1, 3, 1, 3, 1, 0], 3, [0, 1, 3]),
    "negative": ([-3, -1, -4, -2], 2, [1, 3]),
    "zeros": ([-1, -0.0, 0.0, -0.0, 0.0], 2, [1, 2]),
    "subnormals": ([-TINY, 0, TINY, 2 * TINY, TINY], 2, [2, 3]),
    "negative subnormals": ([-2 * TINY, -TINY, -0.0, -TINY], 2, [1, 2]),
    "infinities": ([LARGEST, INF, -INF, INF, INF], 2, [1, 3]),
    "widest gap": ([-LARGEST, -INF, LARGEST, -LARGEST], 2, [0, 2]),
    "nan is last": ([NAN, -LARGEST, -NAN, 0], 2, [1, 3]),
    "nan ties with -inf": ([-INF, NAN, -INF, NAN, 1], 3, [0, 1, 4]),
    "only nan": ([NAN, -NAN, NAN], 2, [0, 1]),
}


@each([SHORT])
@pytest.mark.parametrize(("row", "k", "expected"), RULES.values(), ids=RULES)
def test_the_stated_rule(backend, variant, row, k, expected):
    problem = ranking(lean(variant, 8), torch.tensor([row], dtype=torch.float32))
    assert problem.check(k, backend).tolist() == [expected]


@each(TOP_KS, [BARE, HALF, PAGED_LONG])
def test_every_variant(backend, variant):
    variant = variant if HAS_GPU else variant._replace(columns=min(variant.columns, 40_000))
    variant = lean(variant, 300 + variant.columns % 4)
    columns = variant.columns
    spans = [(0, columns), (3, 20), (columns // 3, columns - 2), (0, 0)][: 4 - 2 * INTERPRETING]
    ranking(variant, torch.randn(len(spans), columns), spans, tokens=2).check(37, backend)


@each([MIDDLE])
@pytest.mark.parametrize("k", [1, 2, 3, 511, 2048, 2049, 8191, 8192])
def test_any_k(backend, variant, k):
    variant = lean(variant, max(2 * k, 100))
    ranking(variant, torch.randn(1 if INTERPRETING else 3, variant.columns)).check(k, backend)


@each([MIDDLE])
def test_a_crowded_threshold(backend, variant):
    row = crowded(16_384)
    found = ranking(variant, row[None]).check(2048, backend)
    assert row[found[0]].min() == 1 + (16_384 - 2048) * 2.0**-23


@each([LONG], [])
@pytest.mark.parametrize(("columns", "k"), [(2**18, 2048), (2**20, 2048), (2**20, 8192)])
def test_long_rows(backend, variant, columns, k):
    rows = [torch.randn(columns)] + [crowded(columns)] * HAS_GPU
    ranking(variant._replace(columns=columns), torch.stack(rows)).check(k, backend)


@each([MIDDLE])
def test_ties_go_to_the_lowest_columns(backend, variant):
    logits, positive = torch.zeros(2, 8320), torch.randperm(8320)[:100]
    logits[0, positive] = torch.rand(100) + 0.1
    mixed, equal = ranking(variant, logits).check(2048, backend).tolist()
    zeros = sorted(set(range(8320)) - set(positive.tolist()))
    assert mixed == sorted(positive.tolist() + zeros[:1948]) and equal == list(range(2048))


@each([MIDDLE])
def test_short_and_offset_rows(backend, variant):
    k = 2048
    spans = [(0, n) for n in (0, 1, k - 1, k, k + 1)] + [(5000, 9500), (9499, 9500)]
    found = ranking(variant, torch.randn(len(spans), 10_000), spans).check(k, backend)
    assert (found >= 0).sum(1).tolist() == [0, 1, k - 1, k, k, k, 1]
    assert found[5].min() >= 5000 and found[5].max() < 9500 and found[6, 0] == 9499


@each([SHORT])
@pytest.mark.parametrize("k", [2048] + [50] * (not INTERPRETING))
def test_mostly_nan(backend, variant, k):
    row, order = torch.randn(4096), torch.randperm(4096)
    row[order[:4000]] = NAN
    row.view(torch.int32)[order[:2000]] = -1  # a NaN with the sign and all its payload set
    found = ranking(variant, row[None]).check(k, backend)[0]
    assert (~row[found].isnan()).sum() == min(k, 96)


@each([SHORT, HALF], [SHORT])
def test_empty_inverted_negative_and_too_large_ranges(backend, variant):
    variant = lean(variant, 100)
    spans = [(9, 9), (30, 4), (-5, 7), (-9, -2), (-WILD - 1, WILD), (WILD, -WILD - 1), (WILD, WILD)]
    ranking(variant, torch.randn(len(spans), variant.columns), spans).check(10, backend)


def unlike_randn(columns):
    x = torch.randn(columns)
    return {
        "few values": (3 * x).round(),
        "every exponent": (60 * x).exp() * x.roll(1).sign(),
        "any bits": torch.randint(-WILD, WILD, (columns,), dtype=torch.int32).view(torch.float32),
        "subnormal": x * 1e-44,
        "one outlier": crowded(columns).index_fill(0, torch.tensor(7), 1e38),
        "rising": torch.arange(columns).float(),
        "falling": -torch.arange(columns).float(),
        "mostly zeros": x.relu() * (torch.rand(columns) < 0.01),
        "mostly nan": x.masked_fill(x < 2.5, NAN),
        "mostly infinite": x.masked_fill(x > -1, INF).masked_fill(x < -2, -INF),
    }


@each([SHORT, BARE, HALF, LONG], [SHORT])
def test_logits_unlike_randn(backend, variant):
    variant = lean(variant._replace(columns=min(variant.columns, 40_000)), 256)
    logits = torch.stack(list(unlike_randn(variant.columns).values()))
    ranking(variant, logits).check(40 if INTERPRETING else 600, backend)


@each([SHORT, MIDDLE, LONG], [LONG])
def test_rows_either_side_of_chunk_edges(backend, variant, scratches):
    """Rows also end near a quarter, which is loaded alone. Chunks may start at multiples of 4."""
    chunk = min(variant.columns, largest_chunk(backend))
    columns = 2 * chunk + 8 if variant == LONG else chunk
    edges = [edge + step for edge in (chunk // 4, chunk, 2 * chunk) for step in (-1, 0, 1)]
    spans = [
        (start, first + end) for start, first in [(0, 0), (3, 0), (5, 4), (5, 5)] for end in edges
    ]
    spans = [(3, 64), (3, 65), (5, 260), (5, 261), (0, 513)] if INTERPRETING else spans
    logits = torch.randn(len(spans), columns)
    for row, (start, end) in zip(logits, spans, strict=True):
        row[[start, min(end, columns) - 1]] = 9
    ranking(variant._replace(columns=columns), logits, spans).check(30, backend)


@each([LONG])
def test_rows_that_end_at_different_levels(backend, variant, scratches):
    """Ties cross the chunks, and one row's second level is a chunk and one candidate."""
    chunk, k = largest_chunk(backend), largest_chunk(backend) // 4
    ends = [4 * chunk + 1, 9, chunk + k - 1]
    if not INTERPRETING:
        ends += [0, chunk, 4 * chunk, 16 * chunk + 1, 17 * chunk + 4]
    columns = -(-max(ends) // 4) * 4
    logits = torch.randn(len(ends), columns).round()
    logits[0, 4 * chunk] = 9
    problem = ranking(variant._replace(columns=columns), logits, [(0, end) for end in ends])
    problem.check(k, backend)


@each([HALF], [])
@pytest.mark.parametrize("page_size", [1, 3, 64, 10_000])
@pytest.mark.parametrize("tokens", [1, 3])
def test_block_tables(backend, variant, page_size, tokens):
    variant = variant._replace(page_size=page_size)
    spans = [(0, end) for end in (8191, 0, 64, 65, 3000, 1)]
    ranking(variant, torch.randn(6, variant.columns), spans, tokens).check(64, backend)


@each([SHORT])
def test_no_rows_and_no_columns(backend, variant):
    logits = torch.zeros(2, 4, device=DEVICE)
    starts, ends = torch.tensor([[0, 0], [4, 4]], dtype=torch.int32, device=DEVICE)
    assert foveal.top_k(logits[:0], 4, ends[:0], backend=backend).shape == (0, 4)
    found = foveal.top_k(logits[:, :0], 4, ends, starts=starts, backend=backend)
    assert found.dtype == torch.int32 and found.tolist() == [[-1] * 4] * 2


@each([HALF])
def test_offsets_past_32_bits(kernel, variant):
    variant = lean(variant, 99)
    problem = ranking(variant, torch.randn(2, variant.columns))
    arguments = problem.lay_out()
    found = problem.check(9, kernel, {**arguments, "logits": far_apart(arguments["logits"])})
    assert (found >= 0).all()


@pytest.mark.gpu
@each([HALF])
def test_out_past_32_bits(kernel, variant):
    problem = ranking(variant, torch.randn(2, variant.columns))
    out = far_apart(problem.new_out(9)[1])
    foveal.top_k(**problem.lay_out(), count=9, out=out, backend=kernel)
    assert torch.equal(out.cpu(), problem.expected(9))


@pytest.mark.gpu
@each([SHORT, MIDDLE])
def test_more_rows_than_sms(kernel, variant):
    """They get fewer threads each. They repeat, past 65,536, so that the answer is quick."""
    columns, times = variant.columns, 660 if variant == SHORT else 4
    problem = ranking(
        variant, torch.randn(100, columns).mul(50).round(), random_spans(100, columns)
    )
    arguments = problem.lay_out()
    many = {name: x.repeat(times, *[1] * (x.ndim - 1)) for name, x in arguments.items()}
    found = foveal.top_k(**many, count=200, backend=kernel)
    assert (found.view(times, 100, 200) == problem.expected(200).to(DEVICE)).all()


@each([SHORT])
@given(
    values=st.lists(st.floats(width=32), min_size=1, max_size=30),
    length=st.integers(1, 4096 if HAS_GPU else 300),
    k=st.integers(1, 300),
    cuts=st.tuples(st.floats(-0.1, 0.5), st.floats(0.4, 1.1)),
    rng=st.randoms(use_true_random=True),
)
def test_equals_a_stable_sort(backend, variant, values, length, k, cuts, rng):
    row, (start, end) = rng.choices(values, k=length), (round(cut * length) for cut in cuts)
    ranked = sorted(
        range(max(start, 0), min(end, length)), key=lambda at: -row[at] if row[at] > -INF else INF
    )
    logits = torch.tensor([row], dtype=torch.float32)
    assert best_columns(logits[0], k, start, end) == sorted(ranked[:k])
    ranking(lean(variant, 0), logits, [(start, end)]).check(k, backend)
