"""mla_decode against float64 attention: variants, shapes and lengths."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.cache_bytes import scalar
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.mla_problems import assert_close, assert_same, index, offsets, random_problem
from support.mla_variants import (
    ANY_SHAPE,
    APART,
    BF16,
    DRAFTS,
    FP8_QUERY,
    FP16,
    HALF,
    INVARIANT,
    KINDS,
    ONE_TOKEN,
    PACKED,
    PACKED_INVARIANT,
    PAGE_LIST,
    PAGED,
    RAGGED,
    TILE_CONFIGS,
    VARIANTS,
    WIDE_CAUSAL,
    WIDE_INVARIANT,
    each,
)

import foveal

HEADS, TOKENS = (1, 4, 8, 12, 20, 32, 96, 128), range(1, 18)


def serving(backend, variant):
    return "auto" if backend == "hopper" and not variant.on_hopper else backend


@each(
    VARIANTS,
    [x for x in VARIANTS if x not in (*ANY_SHAPE[1:], *ONE_TOKEN[1:], WIDE_CAUSAL, WIDE_INVARIANT)],
)
def test_variant_is_right_and_ignores_memory_it_does_not_own(backend, variant):
    lengths = [13, 0, 65, 1, 600, 64] + [9000, 129] * HAS_GPU
    if INTERPRETING:
        lengths = [70] if variant.heads * variant.tokens > 32 else [13, 0, 270]
    problem = random_problem(lengths, variant)
    if serving(backend, variant) != backend:
        with pytest.raises(ValueError, match="hopper cannot serve this call"):
            problem.decode(backend)
    backend = serving(backend, variant)
    result = problem.check(backend)
    if not INTERPRETING or variant in (*KINDS, PACKED):
        # Other pages, and zeros in place of NaN and wild indices.
        assert_same(result, problem.decode(backend, problem.lay_out(poison=False)))


def test_the_variants_have_real_page_sizes():
    assert {1, 3, 16, 64, 544} <= {x.page_size for x in VARIANTS if x.on_hopper}


def shapes_like(variant):
    """The real shapes that take the same binaries, as variants."""
    shapes = (
        variant._replace(heads=heads, tokens=tokens)
        for heads, tokens in itertools.product(HEADS, TOKENS)
        if heads % variant.kv_heads == 0
    )
    return [shape for shape in shapes if shape.config == variant.config]


def test_seven_variants_serve_every_real_shape():
    assert sum(len(shapes_like(x)) for x in ANY_SHAPE + ONE_TOKEN) == len(HEADS) * len(TOKENS)


def check_shape(backend, variant):
    lengths = [70] if INTERPRETING else [333, 20]
    random_problem(lengths, variant, tokens=[variant.tokens] * len(lengths)).check(backend)


@each(ANY_SHAPE + ONE_TOKEN, ANY_SHAPE[:3])
def test_every_real_shape(backend, variant):
    for shape in shapes_like(variant)[:: 6 if INTERPRETING else 1]:
        check_shape(backend, shape)


@each([x for x in VARIANTS if x not in ANY_SHAPE and not x.q_indptr], [DRAFTS])
def test_other_heads_and_tokens(backend, variant):
    shapes = shapes_like(variant) or [variant._replace(heads=variant.heads - 1)]
    for shape in shapes[:: -(-len(shapes) // 4)]:
        check_shape(serving(backend, variant), shape)


@each([ANY_SHAPE[0], ONE_TOKEN[0], PACKED_INVARIANT], ANY_SHAPE[:1])
def test_one_long_prompt_among_single_tokens(backend, variant):
    """The kernel is chosen for the mean request, so the prompt takes many sweeps."""
    tokens = [1, 40, 0, 1] if INTERPRETING else [1, 100, *[0] * 101]
    lengths = [30, 70, 5, 0] if INTERPRETING else [300, 700, *[5] * 101]
    random_problem(lengths, variant, tokens=tokens).check(backend)


@each(ONE_TOKEN, ONE_TOKEN[:1])
def test_several_tokens_among_empty_requests(backend, variant):
    """With no more tokens than requests, each token is a Q tile that ends at its own key.

    The first request's tokens straddle a KV tile's edge, and some of the fourth's see no key.
    """
    tokens, lengths = [3, 0, 0, 3, 1, 0, 0, 0], [65, 9, 0, 2, 140, 0, 70, 1]
    problem = random_problem(lengths, variant, tokens=tokens)
    problem.check(backend)
    if backend == "hopper" or (backend == "portable" and variant.heads <= 16):  # its BLOCK_M
        segments = problem.plan(backend).segments
        assert {len(x.rows) for x in segments} == {variant.heads}


@each([RAGGED, DRAFTS], [RAGGED])
def test_lse_is_optional(backend, variant):
    problem = random_problem([5, 200, 0], variant)
    assert torch.equal(problem.decode(backend, return_lse=False), problem.check(backend)[0])


@each(KINDS + TILE_CONFIGS, [RAGGED, PAGE_LIST, DRAFTS, INVARIANT])
def test_nothing_to_attend_to(backend, variant):
    for lengths in ([5, 9, 2, 0], [0, 0, 0], [0], []):
        problem = random_problem(lengths, variant)
        dtype = FP16 if variant.query == FP16 else BF16
        out = torch.full((*problem.q.shape[:2], 512), torch.nan, dtype=dtype, device=DEVICE)
        assert problem.check(backend, out=out)[0] is out


@each([PAGED, HALF, INVARIANT], [PAGED])
def test_empty_cache_and_table(backend, variant):
    problem = random_problem([0, 0], variant)
    q, kv, *_ = problem.lay_out()
    kv = kv[:0] if variant == HALF else foveal.Quantized(kv.data[:0], kv.scale)
    problem.check(backend, (q, kv, foveal.Batch.paged(index([0, 0]), index([[], []]))))


@each(KINDS + TILE_CONFIGS, [PAGE_LIST, HALF])
def test_lengths_either_side_of_tile_and_chunk_edges(backend, variant):
    edges = (32, 64) if INTERPRETING else (16, 32, 64, 128, 256, 512) + (1024, 4096) * HAS_GPU
    steps = range(-1, variant.tokens + 1)  # so that each token's last key crosses the edge
    random_problem([edge + step for edge in edges for step in steps], variant).check(backend)


@pytest.mark.gpu
@each([PAGED, *TILE_CONFIGS])
def test_every_width_of_merge(kernel, variant):
    """One request over as many CTAs as it has tiles, and a last tile of one key."""
    for tiles in (2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 66, 67, 128, 129, 132, 133, 264, 265):
        random_problem([64 * tiles - 63], variant, q_gain=3).check(kernel)


@pytest.mark.parametrize("variant", [PAGED] if INTERPRETING else KINDS, ids=str)
@given(lengths=st.lists(st.integers(0, 3000 if HAS_GPU else 150), max_size=60 if HAS_GPU else 6))
def test_any_lengths(kernel, variant, lengths):
    torch.manual_seed(len(lengths))
    random_problem(lengths, variant, q_gain=2).check(kernel)


@each(KINDS + TILE_CONFIGS, [PAGED])
def test_large_batches(kernel, variant):
    sizes = [64, 65, 256, 257] + [1000] * (variant in KINDS) + [8192] * (variant == PAGED)
    for size in sizes if HAS_GPU else [257]:
        lengths = torch.randint(0, 20, (size,))
        lengths *= HAS_GPU or torch.arange(size) % 16 == 0
        lengths[-1] = 50_000 if HAS_GPU else 2000  # split, and behind all the other lengths
        random_problem(lengths.tolist(), variant).check(kernel)


@pytest.mark.gpu
@each([ANY_SHAPE[0], ANY_SHAPE[2]])
def test_the_most_requests_with_more_tokens_than_a_grid_axis(kernel, variant):
    variant = variant._replace(heads=min(variant.heads, 4), tokens=9)
    few = random_problem([30, 9, 0, 70], variant, tokens=[9] * 4)
    expected = [torch.cat([x] * 256) for x in few.expected()]
    out = few.q.new_full((2048 * len(few.q), variant.heads, 512), torch.nan)
    result = few.select([0, 1, 2, 3] * 2048).decode(kernel, out=out)
    for part in zip(*(x.chunk(8) for x in result), strict=True):
        assert_close(part, expected)


def test_pages_of_one_token_have_no_last_page_length(backend):
    problem = random_problem([5, 70], PAGE_LIST)
    q, kv, batch, *_ = problem.lay_out()
    _, indptr, _, indices, _ = batch._indices
    problem.check(backend, (q, kv, foveal.Batch.indexed(indptr, indices, indptr.diff())))


@each([ANY_SHAPE[0], ANY_SHAPE[3], PACKED_INVARIANT], ANY_SHAPE[:1])
def test_q_indptr_places_the_rows(backend, variant):
    """Requests 1 and 3 have keys but no token; the first and the last row belong to nobody."""
    tokens = [1, 0, 1, 0, 1]
    problem = random_problem([70, 400, 300, 5, 9], variant, tokens=tokens)
    q, kv, batch, *_ = problem.lay_out()
    padded = torch.nn.functional.pad(q, (0, 0, 0, 0, 1, 1), value=torch.nan)
    batch = foveal.Batch(_indices=batch._indices._replace(q_indptr=index(offsets(tokens, 1))))
    whole = q.new_full((7, variant.heads, 512), torch.nan)
    out, lse = problem.decode(backend, (padded, kv, batch), out=whole[1:6])
    assert_close((out[1:4], lse[1:4]), problem.expected())
    assert (out[::4] == 0).all() and lse[::4].isneginf().all() and whole[::6].isnan().all()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@each([FP8_QUERY])
def test_fp8_query_takes_either_output_dtype(backend, variant, dtype):
    out = torch.empty(2, 16, 512, dtype=dtype, device=DEVICE)
    assert random_problem([100, 7], variant).check(backend, out=out)[0] is out


@each([PAGED, APART], [PAGED])
def test_prefix_and_suffix_merge_to_the_whole(backend, variant):
    whole = random_problem([3072 + 64 if HAS_GPU else 400, 64, 0], variant)
    prefix, suffix = (
        whole.with_keys([k[part] for k in whole.keys]) for part in (slice(-64), slice(-64, None))
    )
    merged = foveal.merge_states(*prefix.decode(backend), *suffix.decode(backend), backend=backend)
    assert_close(merged, whole.expected())


def test_two_dimensional_cache_and_scalar_scale(backend):
    problem = random_problem([40, 90], RAGGED)
    q, kv, batch, *_ = problem.lay_out()
    flat = foveal.Quantized(kv.data[:, 0], scalar(problem.kv_scale).reshape(()))
    problem.check(backend, (q, flat, batch))


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1, 32, 33, 64, 65])
@pytest.mark.parametrize("tiles", [88, 89, 131, 133, 261])
def test_either_side_of_the_short_scan_and_of_the_early_merge(kernel, requests, tiles):
    """Of 132 CTAs, 89 with work start the merge at once, and the others then wait for it."""
    lengths = [64 * (tiles - requests + 1) - 5] + [9] * (requests - 1)
    random_problem(lengths, PAGED).check(kernel)
