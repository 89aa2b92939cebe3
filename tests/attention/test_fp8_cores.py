"""The bounds hold where the FP8 tensor cores alone would break them."""

from functools import partial

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import FP8_CORES_BOUND
from support.tensors import index
from torch.nn.functional import pad

import foveal
from foveal import Batch, Quantized

FN = torch.float8_e4m3fn
TOKENS = 700 if HAS_GPU else 40


def outlier(q, k, size):
    q[..., 0], k[..., 0] = size, 16


def negative(q, k, size):
    q[..., -1], k[..., -1] = -size, 16


def cancelling(q, k, size):
    q[..., 0], q[..., -1], k[..., 0], k[..., -1] = size, -size, 16, 16


def in_some_rows(q, k, size):
    q[::23, ::7, 5], k[..., 5] = size, 16


def in_some_keys(q, k, size):
    """A sample of keys misses them."""
    q[..., 0], k[..., 0] = size, 0
    k[20::41, ..., 0] = 16


def shifted(q, k, size):
    q += size / 56
    k += 3


def spread(q, k, size):
    q *= size / 4


SHAPES = [outlier, negative, cancelling, in_some_rows, in_some_keys, shifted, spread]
each_shape = pytest.mark.parametrize("shape", SHAPES)
SIZES = (4, 8, 12, 20, 32, 48, 112, 224) if HAS_GPU else (112,)


def coded(x):
    return Quantized(x.clamp(-448, 448).to(FN), torch.ones(1, device=DEVICE))


def worst_row(found, expected):
    return ((found.double() - expected.double()).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def flash(backend, q, k, v, **options):
    return foveal.flash_attention(*(coded(x[None]) for x in (q, k, v)), backend=backend, **options)


@each_shape
@pytest.mark.parametrize(("width", "tokens"), [(128, TOKENS), (128, 256), (64, 256)])
def test_flash_attention(kernel, shape, width, tokens):
    """Few tokens take the short loop."""
    for size in SIZES:
        q, k, v = torch.randn(3, min(tokens, TOKENS), 4, width, device=DEVICE)
        shape(q, k, size)
        assert worst_row(flash(kernel, q, k, v), flash("reference", q, k, v)) <= FP8_CORES_BOUND


def test_flash_attention_with_modified_scores(kernel):
    q, k, v = torch.randn(3, TOKENS, 4, 128, device=DEVICE)
    outlier(q, k, 112)
    options = {"softcap": 300.0, "alibi_slopes": torch.full((4,), 0.01, device=DEVICE)}
    expected = flash("reference", q, k, v, **options)
    assert worst_row(flash(kernel, q, k, v, **options), expected) <= 8e-3


def paged(backend, q, k, v, **options):
    """The last of the keys are those of the tokens."""
    pages = -(-len(k) // 16)
    k, v = (pad(x, (0, 0, 0, 0, 0, -len(x) % 16)).unflatten(0, (pages, 16)) for x in (k, v))
    table = torch.arange(pages, dtype=torch.int32, device=DEVICE)[None]
    batch = Batch.paged(index([options.pop("keys")], torch.int32), table)
    return foveal.paged_attention(*map(coded, (q, k, v)), batch, backend=backend, **options)


@each_shape
@pytest.mark.parametrize(
    ("keys", "window"), [(TOKENS, None), *[(100, None), (TOKENS, (200, 0))] * HAS_GPU], ids=str
)
def test_paged_attention(kernel, shape, keys, window):
    """A request may end within its first KV tile, and a small window takes the short loop."""
    for size in SIZES:
        q, k, v = torch.randn(3, keys, 4, 128, device=DEVICE)
        shape(q, k, size)
        found, expected = (
            paged(x, q, k, v, keys=keys, window=window) for x in (kernel, "reference")
        )
        assert worst_row(found, expected) <= FP8_CORES_BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("left", [200, 328])
def test_junk_before_a_window_is_not_sampled(kernel, left):
    """The first token's window starts at position 123 or 251, within the keys of the sample."""
    unseen = 123 if left == 200 else 251
    keys = unseen + left + 100
    q, k, v = torch.randn(3, keys, 4, 128, device=DEVICE)
    cancelling(q, k, 112)
    attend = partial(paged, q=q[-100:], v=v, keys=keys, window=(left, 0))
    clean = attend(kernel, k=k)
    assert worst_row(clean, attend("reference", k=k)) <= FP8_CORES_BOUND
    k[:unseen] = torch.nan
    assert torch.equal(attend(kernel, k=k), clean)


@pytest.mark.gpu
def test_an_lse_keeps_paged_attention_off_the_fp8_tensor_cores(kernel):
    q, k, v = torch.randn(3, 2048, 4, 128, device=DEVICE)
    expected = paged("reference", 2 * q, k, v, keys=2048)
    exact, _ = paged(kernel, 2 * q, k, v, keys=2048, return_lse=True)
    assert worst_row(exact, expected) <= 8e-3
    changed = (paged(kernel, 2 * q, k, v, keys=2048) != exact).float().mean()
    assert (changed > 0.05) == (kernel == "hopper")


def mla(backend, q, kv, is_sparse=False, **options):
    q, options = coded(q), options | {"softmax_scale": 192**-0.5, "backend": backend}
    if is_sparse:
        slots = torch.arange(len(kv), dtype=torch.int32, device=DEVICE).expand(2, -1)
        return foveal.sparse_mla(
            q, coded(kv), slots.where((slots % 9 > 0) & (slots >= 16), -1), **options
        )
    table = torch.arange(len(kv) // 64, dtype=torch.int32, device=DEVICE)[None]
    batch = Batch.paged(index([len(kv) - 5], torch.int32), table)
    return foveal.mla_decode(q, coded(kv.view(-1, 64, 576)), batch, **options)


@each_shape
@pytest.mark.parametrize("is_sparse", [False, True])
def test_mla(kernel, shape, is_sparse):
    for size in SIZES:
        q = torch.randn(2, 128 if HAS_GPU else 8, 576, device=DEVICE)
        kv = torch.randn(64 * (300 if HAS_GPU else 2), 576, device=DEVICE)
        shape(q, kv, size)
        expected = mla("reference", q, kv, is_sparse)
        assert worst_row(mla(kernel, q, kv, is_sparse), expected) <= FP8_CORES_BOUND


@pytest.mark.gpu
def test_ordinary_inputs_keep_the_fp8_tensor_cores(kernel):
    """Their rounding shows beside that of a call with an LSE, which is in float16."""
    q, k, v = torch.randn(3, 2048, 4, 128, device=DEVICE)
    q, outs = 2 * q, torch.empty(2, 1, 2048, 4, 128, device=DEVICE)
    flash(kernel, q, k, v, out=outs[0])
    flash(kernel, q, k, v, out=outs[1], return_lse=True)
    errors = (outs[0] - outs[1]).norm(dim=-1) / outs[1].norm(dim=-1)
    assert (errors[:, 64:].median() > 5e-4) == (kernel == "hopper")


@pytest.mark.parametrize("rows", [3, 64])
@pytest.mark.parametrize("heads", [1, 4, 8, 16, 32, 64] if HAS_GPU else [4])
def test_the_indexer_with_key_norms_that_vary_widely(kernel, heads, rows):
    for _ in range(20 if HAS_GPU else 1):
        q, k = torch.randn(rows, heads, 64).to(FN), torch.randn(200, 64).to(FN)
        weights, scales = torch.randn(rows, heads), (4 * torch.randn(200)).exp()
        terms = (q.double() @ k.double().T).relu() * weights[..., None] * scales
        given = q.to(DEVICE), Quantized(k.to(DEVICE), scales.to(DEVICE)), weights.to(DEVICE)
        found = foveal.indexer_logits(*given, index([200] * rows, torch.int32), backend=kernel)
        errors = (found.cpu() - terms.sum(1)).norm(dim=1) / terms.abs().sum(1).norm(dim=1)
        assert errors.max() <= 1e-3
