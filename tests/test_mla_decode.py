"""mla_decode against float64 attention: variants, lengths and layouts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from machine import DEVICE, HAS_GPU
from problems import (
    BF16,
    FN,
    FP16,
    KINDS,
    PAGED,
    RAGGED,
    VARIANTS,
    Variant,
    assert_close,
    assert_rows_close,
    assert_same,
    index,
    offsets,
    random_problem,
    scalar,
)

import foveal

each_kind = pytest.mark.parametrize("variant", KINDS, ids=str)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_variant_is_right_and_ignores_memory_it_does_not_own(backend, variant):
    problem = random_problem([13, 0, 65, 1, 600, 64] + [9000, 129] * HAS_GPU, variant)
    if backend == "hopper" and not variant.on_hopper:
        with pytest.raises(ValueError, match="hopper cannot serve this call"):
            problem.decode(backend)
        backend = "auto"
    result = problem.check(backend)
    # Other pages, and zeros in place of NaN and wild indices.
    assert_same(result, problem.decode(backend, problem.lay_out(poison=False)))


@each_kind
def test_lse_is_optional(backend, variant):
    problem = random_problem([5, 300, 0], variant)
    assert torch.equal(problem.decode(backend, return_lse=False), problem.check(backend)[0])


@each_kind
@pytest.mark.parametrize("lengths", [[5, 9, 2, 0], [0, 0, 0], [0], []], ids=str)
def test_nothing_to_attend_to(backend, variant, lengths):
    out = torch.full((len(lengths), 16, 512), torch.nan, dtype=BF16, device=DEVICE)
    result, _ = random_problem(lengths, variant).check(backend, out=out)
    assert result is out


def test_empty_cache_and_table(backend):
    problem = random_problem([0, 0])
    q, kv, _ = problem.lay_out()
    batch = foveal.Batch.paged(index([0, 0]), index([[], []]))
    problem.check(backend, (q, foveal.Quantized(kv.data[:0], kv.scale), batch))


@each_kind
def test_lengths_either_side_of_tile_edges(backend, variant):
    random_problem([edge + step for edge in (32, 64, 128) for step in (-1, 0, 1)], variant).check(
        backend
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tiles", [2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 132, 133, 264, 265]
)
def test_every_width_of_merge(kernel, tiles):
    """One request over as many programs as it has tiles, and a last tile of one key."""
    random_problem([64 * tiles - 63], q_gain=3).check(kernel)


@given(
    lengths=st.lists(st.integers(0, 3000 if HAS_GPU else 150), max_size=60 if HAS_GPU else 6),
    variant=st.sampled_from(KINDS),
)
def test_any_lengths(kernel, lengths, variant):
    torch.manual_seed(len(lengths))
    random_problem(lengths, variant, q_gain=2).check(kernel)


@each_kind
@pytest.mark.parametrize("size", [65, 257] + [64, 256, 1000, 8192] * HAS_GPU)
def test_large_batches(kernel, variant, size):
    if not HAS_GPU and (size, variant) != (257, PAGED):
        pytest.skip("slow in the interpreter")
    lengths = torch.randint(0, 20, (size,)).tolist()
    lengths[-1] = 50_000 if HAS_GPU else 2000  # split, and behind all the other lengths
    random_problem(lengths, variant).check(kernel)


def test_pages_of_one_token_have_no_last_page_length(backend):
    problem = random_problem([5, 70], Variant("indexed", 1))
    q, kv, batch = problem.lay_out()
    _, indptr, _, indices, _ = batch._indices
    problem.check(backend, (q, kv, foveal.Batch.indexed(indptr, indices, indptr.diff())))


def test_q_indptr_places_the_rows(backend):
    """Requests 1 and 3 have keys but no token; rows 0 and 4 belong to nobody."""
    problem = random_problem([70, 400, 300, 5, 9], RAGGED)
    _, kv, _ = problem.lay_out()
    batch = foveal.Batch.ragged(
        index(offsets([70, 400, 300, 5, 9], 2)), q_indptr=index([1, 2, 2, 3, 3, 4])
    )
    none = problem.keys[0][:0]
    by_row = problem.with_keys([none, *problem.keys[::2], none])
    out = torch.full((7, 16, 512), torch.nan, dtype=BF16, device=DEVICE)
    by_row.check(backend, (problem.q.to(DEVICE), kv, batch), out=out[1:6])
    assert out[0].isnan().all() and out[6].isnan().all()


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_fp8_query_takes_either_output_dtype(backend, dtype):
    problem = random_problem([200, 7], Variant("paged", 3, FN))
    problem.check(backend, out=torch.empty(2, 16, 512, dtype=dtype, device=DEVICE))


def test_dirty_outputs_and_scratch(kernel):
    small = random_problem([700, 0, 3])
    first = small.check(kernel)
    large = random_problem([20_000 if HAS_GPU else 300] * 3)
    large.with_keys([k.float() * torch.nan for k in large.keys]).decode(kernel)  # NaN in every slot
    junk = [
        torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE)
        for size in (192, 49152, 9 << 20)
    ]
    del junk  # the allocator hands these out again
    assert_same(first, small.decode(kernel))


def test_nan_stays_in_its_request(backend):
    problem = random_problem([100, 400, 100, 100])
    expected = problem.expected()
    problem.q[0, 3, 9] = torch.nan
    problem.keys[1].view(torch.uint8)[77, 5] = 0x7F
    out, lse = problem.decode(backend)
    spoilt = torch.zeros(4, 16, dtype=torch.bool, device=DEVICE)
    spoilt[0, 3] = spoilt[1] = True
    assert out[spoilt].isnan().all()
    assert_close((out[~spoilt], lse[~spoilt]), [x[~spoilt] for x in expected])


def spread(x, axis, step):
    """The same values as every `step`th slice of a larger tensor."""
    shape = list(x.shape)
    shape[axis] *= step
    return x.new_full(shape, 77)[(slice(None),) * axis + (slice(step - 1, None, step),)].copy_(x)


@pytest.mark.parametrize("variant", [*KINDS, Variant("indexed", 64, FP16, q_indptr=True)], ids=str)
def test_views_give_the_contiguous_result(backend, variant):
    problem = random_problem([130, 0, 333], variant)
    q, kv, batch = problem.lay_out()
    expected = problem.check(backend, (q, kv, batch))
    fused = q.new_zeros(16, 3, 1000)[..., 8:584].transpose(0, 1).copy_(q)
    interleaved = spread(spread(kv.data.view(torch.uint8), 0, 2), 1, 3).view(FN).unsqueeze(2)
    indices = tuple(x if x is None else spread(x, x.ndim - 1, 3) for x in batch._indices)
    whole = q.new_full((6, 17, 528), torch.nan)
    out = whole[::2, 1:, 16:]
    cache = foveal.Quantized(
        interleaved[:, 0] if variant == RAGGED else interleaved, spread(kv.scale, 0, 2)
    )
    assert_same(
        expected, problem.decode(backend, (fused, cache, foveal.Batch(_indices=indices)), out=out)
    )
    assert whole.isnan().sum() == whole.numel() - out.numel()


@pytest.mark.parametrize("which", ["q", "out"])
def test_unaligned_query_or_output(backend, which):
    problem = random_problem([130, 0, 333])
    q, kv, batch = problem.lay_out()
    out = q.new_empty(3, 16, 515)[..., 1:513] if which == "out" else None
    if which == "q":
        q = q.new_empty(3, 16, 577)[..., 1:].copy_(q)
        backend = "auto" if backend == "hopper" else backend
    problem.check(backend, (q, kv, batch), out=out)


@each_kind
def test_keys_past_32_bits(backend, variant):
    problem = random_problem([16], variant)
    q, kv, _ = problem.lay_out()
    expected = problem.check(backend)
    page_size, pages = variant.page_size, -(-16 // variant.page_size)
    for first in (2**31 // (576 * page_size) + 1, 2**32 // (576 * page_size) + 1):
        pool = torch.empty(first + pages, page_size, 576, dtype=FN, device=DEVICE)
        pool[first:].view(-1, 576)[:16] = problem.keys[0]
        batch = {
            "ragged": foveal.Batch.ragged(index([first, first + 16])),
            "paged": foveal.Batch.paged(index([16]), index([[first]])),
            "indexed": foveal.Batch.indexed(index([0, 16]), index(range(first, first + 16))),
        }[variant.kind]
        assert_same(expected, problem.decode(backend, (q, foveal.Quantized(pool, kv.scale), batch)))
        del pool


def test_query_and_output_past_32_bits(backend):
    problem = random_problem([3, 20, 200])
    q, kv, batch = problem.lay_out()
    far = q.new_empty(2**31 + 2**17).as_strided((3, 16, 1088), (2**30 + 2**15, 1088, 1))
    problem.check(backend, (far[..., :576].copy_(q), kv, batch), out=far[..., 576:])


def test_prefix_and_suffix_merge_to_the_whole(backend):
    whole = random_problem([3072 + 64 if HAS_GPU else 400, 64, 0])
    prefix, suffix = (
        whole.with_keys([k[part] for k in whole.keys]) for part in (slice(-64), slice(-64, None))
    )
    merged = foveal.merge_states(*prefix.decode(backend), *suffix.decode(backend), backend=backend)
    assert_close(merged, whole.expected())


def test_two_dimensional_cache_and_scalar_scale(backend):
    problem = random_problem([40, 90], RAGGED)
    q, kv, batch = problem.lay_out()
    flat = foveal.Quantized(kv.data[:, 0], scalar(problem.kv_scale).reshape(()))
    assert_rows_close(
        problem.decode(backend, (q, flat, batch), return_lse=False), problem.expected()[0]
    )
