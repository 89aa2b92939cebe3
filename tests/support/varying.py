"""A call of each kernel whose work depends on one tensor of lengths, which may change under it."""

from functools import partial
from typing import Any, NamedTuple

import torch

import foveal
from support.machine import DEVICE
from support.tensors import normal

SCALE = 192**-0.5


class Varying(NamedTuple):
    call: Any  # takes a backend, and returns a tuple of results
    lengths: torch.Tensor  # the call reads it
    choices: torch.Tensor  # [choice, like lengths]


def _int32(x):
    return x.to(DEVICE, torch.int32)


def _lengths(requests, most):
    """All the longest, all empty, and then some that are spread over every order of magnitude."""
    drawn = (most + 1) ** torch.rand(5, requests) - 1
    return _int32(
        torch.cat([torch.full((1, requests), most), torch.zeros(1, requests), drawn.round()])
    )


def _table(requests, most, page_size, pages):
    return _int32(torch.randint(pages, (requests, -(-most // page_size))))


def _mla(heads, format, requests, most):
    q, kv = normal(requests, heads, 576), normal(40, 64, 576)
    kv, choices = foveal.quantize(kv, format, backend="reference"), _lengths(requests, most)
    lengths = choices[0].clone()
    batch = foveal.Batch.paged(lengths, _table(requests, most, 64, 40))
    call = partial(foveal.mla_decode, q, kv, batch, softmax_scale=SCALE, return_lse=True)
    return Varying(call, lengths, choices)


def _invariant_mla(requests, most):
    """The variant PACKED_INVARIANT: a list of pages of 4, whose offsets change."""
    q, pages = normal(requests, 32, 576), -(-most // 4)
    kv = foveal.quantize(normal(640, 4, 576), "mxfp4", backend="reference")
    choices = _int32(torch.nn.functional.pad(_lengths(requests, pages).cumsum(1), (1, 0)))
    offsets, last_page_lens = choices[0].clone(), _int32(torch.arange(requests) % 4 + 1)
    batch = foveal.Batch.indexed(
        offsets,
        _int32(torch.randint(640, (requests * pages,))),
        last_page_lens,
        q_indptr=_int32(torch.arange(requests + 1)),
    )
    options = {"softmax_scale": SCALE, "batch_invariant": True, "return_lse": True}
    return Varying(partial(foveal.mla_decode, q, kv, batch, **options), offsets, choices)


def _paged(tokens, most, format="bf16", window=None):
    q, choices = normal(sum(tokens), 8, 128), _lengths(len(tokens), most)
    k, v = (foveal.quantize(normal(99, 16, 2, 128), format, backend="reference") for _ in "kv")
    lengths = choices[0].clone()
    q_indptr = _int32(torch.tensor([0, *tokens]).cumsum(0))
    batch = foveal.Batch.paged(lengths, _table(len(tokens), most, 16, 99), q_indptr=q_indptr)
    call = partial(foveal.paged_attention, q, k, v, batch, window=window, return_lse=True)
    return Varying(call, lengths, choices)


def _flash(heads, sizes, requests, tokens):
    q, k, v = (normal(tokens, heads, size) for size in (sizes[0], *sizes))
    ends = _lengths(requests, tokens // requests).cumsum(1)
    choices = _int32(torch.nn.functional.pad(ends, (1, 0)))
    offsets = choices[0].clone()
    batch = foveal.Batch.ragged(offsets, q_indptr=offsets)
    return Varying(
        partial(foveal.flash_attention, q, k, v, batch, return_lse=True), offsets, choices
    )


def _sparse(heads, format, tokens, most):
    q, kv, k = normal(tokens, heads, 576), normal(2000, 576), min(most, 1024)
    kv, choices = foveal.quantize(kv, format, backend="reference"), _lengths(tokens, k)
    indices, lengths = _int32(torch.randint(-50, 2050, (tokens, k))), choices[0].clone()
    call = partial(
        foveal.sparse_mla, q, kv, indices, softmax_scale=SCALE, lengths=lengths, return_lse=True
    )
    return Varying(call, lengths, choices)


def _select(heads, size, rows, most):
    """Fewer than 16 rows are decodes over pages, which are long enough for two levels of top-k."""
    q, table = normal(rows, heads, size, dtype=torch.float8_e4m3fn), None
    if rows < 16:
        most *= 8
        k = foveal.quantize(normal(40, 64, size), "fp8_indexer", backend="reference")
        table = _table(rows, most, 64, 40)
    else:
        codes = normal(most, size, dtype=torch.float8_e4m3fn)
        k = foveal.Quantized(codes, normal(most, dtype=torch.float32).abs())
    weights, choices = normal(rows, heads, dtype=torch.float32), _lengths(rows, most)
    ends = choices[0].clone()

    def call(backend):
        return (foveal.select_keys(q, k, weights, ends, 64, block_table=table, backend=backend),)

    return Varying(call, ends, choices)


VARYING = {  # each takes about the most keys of a request
    "mla-narrow": partial(_mla, 16, "fp8", 7),
    "mla-many-requests": lambda most: _mla(16, "fp8", 301, most // 16),
    "mla-wide": partial(_mla, 128, "bf16", 3),
    "mla-invariant-mxfp4": partial(_invariant_mla, 5),
    "paged-decodes": partial(_paged, [1] * 9),
    "paged-mixed": partial(_paged, [1, 100, 1, 1, 37]),
    "paged-fp8-window": lambda most: _paged([1] * 9, most, "fp8", (most // 7, 0)),
    "flash-long-loop": lambda most: _flash(4, (192, 128), 2, most // 4),
    "flash-short-loop": lambda most: _flash(4, (192, 128), 5, most // 8),
    "flash-two-blocks": lambda most: _flash(64, (64, 64), 5, most // 8),
    "sparse-narrow": partial(_sparse, 16, "bf16", 9),
    "sparse-wide": partial(_sparse, 128, "fp8_ds_mla", 5),
    "select-decodes": partial(_select, 64, 128, 3),
    "select-many-heads": partial(_select, 64, 128, 70),
    "select-few-heads": partial(_select, 4, 64, 70),
}
