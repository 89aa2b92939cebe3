"""indexer_logits against float64. Memory that no row owns is NaN in every test."""

import pytest
import torch
from support.indexer_problems import (
    WILD,
    assert_same_bits,
    bits,
    causal_spans,
    far_apart,
    random_problem,
    random_spans,
)
from support.indexer_variants import (
    BLOCKS,
    DECODE,
    FEW,
    HOPPER_EDGES,
    MODEL,
    ODD,
    ODD_PAGES,
    ODD_RECORDS,
    ROWS,
    SMALL,
    TOKEN_PAGES,
    VARIANTS,
)
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.mla_variants import FN, each

import foveal

gpu = pytest.mark.gpu
each_fill = pytest.mark.parametrize("fill", [True, False], ids=["filled", "unfilled"])


def test_by_hand(backend):
    q, keys = torch.zeros(1, 4, 64), torch.zeros(4, 64)
    q[0, 0, 0], q[0, 1, 0], q[0, 3, 63] = 1, -2, 4
    keys[:, 0], keys[:, 63] = torch.tensor([[3, -1, 2, 8], [0, 1, -1, 8]])
    q, keys = (bits(x.to(FN)).to(DEVICE).view(FN) for x in (q, keys))
    scales, weights = torch.tensor([[1, 0.5, -3, 1], [2, -1, 7, 0.25]], device=DEVICE)
    starts, ends = torch.tensor([[0], [3]], dtype=torch.int32, device=DEVICE)
    k = foveal.Quantized(keys, scales)
    out = foveal.indexer_logits(q, k, weights[None], ends, starts=starts, backend=backend)
    assert out.dtype == torch.float32
    assert out.tolist() == [[6, (-2 + 1) * 0.5, -12, -torch.inf]]


@each(VARIANTS)
def test_every_variant(backend, variant):
    is_slow = INTERPRETING and variant.has_q_tiles and variant.heads > 4
    length = 60 if is_slow else 100 if INTERPRETING else 450
    spans = [(3, length - 1), (0, 1), (0, length), (41, 42)]
    spans += random_spans(variant.tokens * (variant.is_paged and not is_slow), length).tolist()
    random_problem(variant, spans, length).check(backend, fill=not INTERPRETING)


@each(VARIANTS, [SMALL, ODD_RECORDS])
@each_fill
def test_empty_inverted_negative_and_too_large_ranges(backend, variant, fill):
    spans = [(0, 0), (9, 9), (30, 4), (-5, 7), (-9, -2), (-WILD - 1, WILD), (50, 999), (200, 300)]
    spans += [(WILD, -WILD - 1), (WILD, WILD), (0, -1), (-WILD - 1, -WILD - 1)]
    random_problem(variant, spans, 60).check(backend, fill=fill)


@each(VARIANTS, [ODD_PAGES])
def test_no_row_has_a_key(backend, variant):
    out = random_problem(variant, [(0, 0), (70, -3)], 100).check(backend)
    assert (out == -torch.inf).all()


@each(VARIANTS, [SMALL, ODD_RECORDS])
def test_rows_either_side_of_tile_edges(backend, variant):
    edges = [edge + step for edge in (64, 128, 384) for step in (-1, 0, 1)]
    spans = [(start, end) for start in (0, *edges) for end in (*edges, 400) if start < end]
    if INTERPRETING:
        spans = [(63, 129), (64, 128), (65, 127), (0, 63), (127, 128), (0, 65)]
    if not (variant.is_paged or variant.has_q_tiles):
        spans = spans[::4]
    random_problem(variant, spans, 130 if INTERPRETING else 400).check(backend, fill=False)


@each(BLOCKS if HAS_GPU else [SMALL, ODD_PAGES], [SMALL])
def test_blocks_either_side_of_tile_edges(backend, variant):
    """A tile that all rows of a Q tile see in full is stored without a mask."""
    spans = [(0, 128), (1, 384), (128, 383), (127, 385), (129, 769), (384, 768)]
    spans = [(0, 127), (1, 128)] if INTERPRETING else spans
    rows = [span for span in spans for _ in range(70 if variant.is_paged else 64)]
    rows += [spans[0]] * 63  # the last Q tile lacks a row
    problem = random_problem(variant, rows, 128 if INTERPRETING else 800)
    problem.check(backend, fill=False)


@gpu
@each([x for x in (MODEL, *HOPPER_EDGES) if x.heads >= 32], [])
def test_both_widths_of_the_kv_tiles_give_the_same_bits(variant):
    """Hopper halves its KV tiles for a call that then fits one wave, as with the narrow `out`."""
    spans = [(0, 128), (1, 384), (128, 383), (127, 385), (129, 769), (384, 768)]
    problem = random_problem(variant, [x for x in spans for _ in range(64)][:-1], 8000)
    wide, narrow = (problem.check("auto", columns=count) for count in (8000, 800))
    assert_same_bits(wide[:, :800], narrow)


@each([SMALL, ODD, DECODE, ODD_RECORDS] + [MODEL] * HAS_GPU, [ODD_RECORDS])
@pytest.mark.parametrize("columns", [1, 67, 4096, 8200])
@each_fill
def test_out_narrower_or_wider_than_the_keys(backend, variant, columns, fill):
    problem = random_problem(variant, [(0, 999), (5, 66), (66, 68)], 128)
    assert problem.check(backend, columns=columns, fill=fill).shape[1] == columns


@each([FEW], [])
def test_fill_either_side_of_its_chunks(backend, variant):
    edges = [4095, 4096, 4097, 8192]
    spans = [(0, end) for end in edges] + [(start, 12_300) for start in edges]
    random_problem(variant, [*spans, (5000, 5000), (4096, 8192)], 12_300).check(backend)


@each([SMALL, DECODE], [DECODE])
def test_the_default_out_has_a_column_for_each_key(backend, variant):
    problem = random_problem(variant, [(2, 70), (0, 9)], 77)
    out = foveal.indexer_logits(**problem.lay_out(), backend=backend)
    assert out.shape == (len(problem.q), problem.length) and out.dtype == torch.float32
    problem.assert_close(out, backend)


@each(VARIANTS, [ODD_PAGES, FEW])
def test_memory_that_no_row_owns_changes_no_bit(backend, variant):
    problem = random_problem(variant, [(4, 13), (40, 50), (0, 0)], 64 if INTERPRETING else 200)
    clean = problem.check(backend, problem.lay_out(poison=False))
    assert_same_bits(problem.check(backend), clean)


@each(VARIANTS, [ODD_PAGES, FEW])
def test_every_code_is_exact_and_nan_stays_in_its_column(backend, variant):
    """Each key has one code. Queries of 1 and -1 get both signs past the ReLU."""
    problem = random_problem(variant, [(0, 256)] * 2, 256)
    code = torch.arange(256)
    problem.keys.zero_()[:, code, code % variant.size] = code.byte()
    signs = 1 - 2.0 * (torch.arange(len(problem.q)) % 2)
    problem.q[:] = bits(signs.to(variant.dtype))[:, None, None]
    problem.weights.fill_(1), problem.scales.fill_(0.5)
    _, out = problem.new_out(256)
    foveal.indexer_logits(**problem.lay_out(), fill=False, out=out, backend=backend)
    values = code.byte().view(variant.dtype).float()
    expected = (signs[:, None] * values).clamp_min(0) * variant.heads / 2
    torch.testing.assert_close(out.cpu(), expected.to(out.dtype), rtol=0, atol=0, equal_nan=True)


@each([MODEL, DECODE] + [SMALL] * HAS_GPU, [DECODE])
def test_the_largest_codes_with_scales_of_any_size(backend, variant):
    problem = random_problem(variant, [(0, 64)], 64)
    for x in (problem.q, problem.keys):
        x.copy_(bits((x.view(FN).float() * 200).clamp(-448, 448).to(FN)))
    problem.weights *= torch.logspace(-12, 12, len(problem.q))[:, None]
    problem.scales *= -1e-3
    problem.check(backend)


@each([SMALL, DECODE, TOKEN_PAGES], [SMALL])
def test_no_rows(backend, variant):
    given = random_problem(variant, [(0, 5)], 64).lay_out()
    given = {name: x if name == "k" else x[:0] for name, x in given.items()}
    assert foveal.indexer_logits(**given, backend=backend).shape == (0, 64)
    assert foveal.select_keys(**given, count=4, backend=backend).shape == (0, 4)


@each([SMALL, DECODE], [DECODE])
def test_no_keys(backend, variant):
    problem = random_problem(variant, [(0, 5)], 64)
    given = problem.lay_out()
    if variant.is_paged:
        given["k"] = foveal.Quantized(given["k"].data[:0], format="fp8_indexer")
        given["block_table"] = given["block_table"][:, :0]
    else:
        given["k"] = foveal.Quantized(given["k"].data[:0], given["k"].scale[:0])
    assert foveal.indexer_logits(**given, backend=backend).shape == (len(problem.q), 0)
    out = foveal.indexer_logits(**given, out=problem.new_out()[1], backend=backend)
    assert (out == -torch.inf).all()


@each([ODD, ODD_RECORDS] + [MODEL] * HAS_GPU)
@pytest.mark.parametrize("name", ["q", "k", "out"])
def test_offsets_past_32_bits(kernel, variant, name):
    problem = random_problem(variant, [(0, 60)], 60)
    given = {**problem.lay_out(), "out": problem.new_out()[1]}
    if name == "k":
        k = given["k"]
        data = far_apart(bits(k.data)).view(k.data.dtype)
        given["k"] = foveal.Quantized(data, k.scale, k.format)
    else:
        given[name] = far_apart(bits(given[name])).view(given[name].dtype)
    out = foveal.indexer_logits(**given, fill=HAS_GPU, backend=kernel)
    problem.assert_close(out, kernel, HAS_GPU)


@gpu
@each([SMALL, MODEL])
def test_whole_tiles_past_32_bits(kernel, variant):
    problem = random_problem(variant, [(0, 128)] * 128, 128)
    out = far_apart(torch.empty(128, 128, device=DEVICE))
    foveal.indexer_logits(**problem.lay_out(), out=out, backend=kernel)
    problem.assert_close(out, kernel)


@each([MODEL, SMALL], [])
def test_tiles_between_the_ranges_of_a_block(backend, variant):
    spans = [(0, 130), (1153, 1200), (5, 5), (640, 641)] * 4
    random_problem(variant, spans, 1200).check(backend, fill=False)


@gpu
@each([SMALL, HOPPER_EDGES[2], ODD_PAGES, ODD_RECORDS])
def test_more_than_65536_rows(kernel, variant):
    random_problem(variant, random_spans(66_000, 36), 36).check(kernel)


@gpu
@each([MODEL, SMALL, ODD])
@pytest.mark.parametrize("spans", [causal_spans, random_spans])
def test_more_tiles_than_sms(kernel, variant, spans):
    problem = random_problem(variant, spans(1100, 6001), 6001)
    problem.ends[192:330] = 0  # whole Q tiles without work
    problem.check(kernel)


@gpu
@each([MODEL])
@pytest.mark.parametrize("spans", [causal_spans, random_spans])
@pytest.mark.parametrize("length", [3200, 3400, 4000, 4600, 5300])
def test_last_tiles_that_go_singly_or_in_pairs(kernel, variant, spans, length):
    """These 16 Q tiles fill one wave of 132 SMs, and more or less of the next."""
    random_problem(variant, spans(1000, length), length).check(kernel, fill=False)


@each([DECODE])
@pytest.mark.parametrize("rows", [127, 129, 257] if HAS_GPU else [129])
def test_long_rows_among_short_and_empty_ones(backend, variant, rows):
    """Up to 128 rows share their CTAs."""
    length, spans = 2500 if HAS_GPU else 600, torch.zeros(rows, 2, dtype=torch.int32)
    spans[:: 1 if HAS_GPU else 30, 1] = 9
    spans[[0, rows // 2, rows // 2 + 1, -1], 1] = length
    random_problem(variant._replace(tokens=1), spans, length).check(backend, fill=False)


@each(ROWS, [FEW])
def test_rows_that_are_split_between_programs(backend, variant):
    length = 20_000 if HAS_GPU else 530
    spans = [(0, length), (length // 2 + 1, length - 3), (0, 0), (length - 1, length)]
    random_problem(variant, spans, length).check(backend, fill=False)


@each([DECODE], [])
@pytest.mark.parametrize("tokens", [1, 3, 4, 15])
def test_any_few_rows_a_request(backend, variant, tokens):
    spans = [span for length in (300, 15, 129) for span in causal_spans(tokens, length)]
    random_problem(variant._replace(tokens=tokens), spans, 300).check(backend)
