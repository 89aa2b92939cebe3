"""A call of each op at any numbers of tokens, requests and pages. Its tensors hold nothing."""

from functools import partial

import torch

import foveal
from foveal.compat.flash_attn import flash_attn_with_kvcache
from foveal.compat.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache

BF16, FP8, PAGE = torch.bfloat16, torch.float8_e4m3fn, 16


def steps(device):
    """By name, functions of `(tokens, requests, pages)` that return a call."""

    def new(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device=device)

    def fp8(*shape):
        return foveal.Quantized(new(*shape, dtype=FP8), new(1, dtype=torch.float32))

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32, device=device)

    def paged(requests, pages):
        return foveal.Batch.paged(
            ints(requests), ints(requests, pages), q_indptr=ints(requests + 1)
        )

    def mla(tokens, requests, pages, **options):
        q, kv, batch = new(tokens, 16, 576), fp8(pages, PAGE, 576), paged(requests, pages)
        return partial(foveal.mla_decode, q, kv, batch, softmax_scale=0.1, **options)

    def listed_mla(tokens, requests, pages):
        batch = foveal.Batch.indexed(ints(requests + 1), ints(pages * requests))
        q, kv = new(requests, 16, 576), fp8(pages, 1, 576)
        return partial(foveal.mla_decode, q, kv, batch, softmax_scale=0.1)

    def flash_mla(tokens, requests, pages):
        tensors = new(requests, 1, 16, 576), new(pages, 64, 1, 576), ints(requests, pages)
        return partial(flash_mla_with_kvcache, *tensors, ints(requests), 512, FlashMLASchedMeta())

    def gqa(tokens, requests, pages, **options):
        q, (k, v) = new(tokens, 8, 128), new(pages, 2, PAGE, 2, 128).unbind(1)
        return partial(foveal.paged_attention, q, k, v, paged(requests, pages), **options)

    def shared(step, *sizes):
        call = step(*sizes)
        batch = foveal.share_prefixes(call.args[-1], PAGE, backend="reference")
        return partial(call.func, *call.args[:-1], batch, **call.keywords)

    def kvcache(tokens, requests, pages):
        q, k, v = (new(requests, 1, heads, 128) for heads in (8, 2, 2))
        caches = (new(pages, PAGE, 2, 128) for _ in "kv")
        indices = {"cache_seqlens": ints(requests), "block_table": ints(requests, pages)}
        return partial(flash_attn_with_kvcache, q, *caches, k, v, **indices)

    def ragged(tokens, requests, pages, make=new):
        batch = foveal.Batch.ragged(offsets := ints(requests + 1), q_indptr=offsets)
        return partial(foveal.flash_attention, *(make(tokens, n, 128) for n in (8, 2, 2)), batch)

    def dense(tokens, requests, pages):
        parts = new(requests % 4 + 1, tokens, 3, 2, 128).unbind(2)
        return partial(foveal.flash_attention, *parts)

    def indexer(op, tokens, requests, pages, *more):
        keys = foveal.Quantized(new(pages * PAGE, 128, dtype=FP8), new(pages * PAGE).float())
        q, weights = new(tokens, 64, 128, dtype=FP8), new(tokens, 64, dtype=torch.float32)
        return partial(op, q, keys, weights, ints(tokens), *more)

    def paged_select(tokens, requests, pages):
        keys = foveal.Quantized(new(pages, 64, 132, dtype=torch.uint8), format="fp8_indexer")
        q, weights = new(requests, 64, 128, dtype=FP8), new(requests, 64, dtype=torch.float32)
        table = ints(requests, pages)
        return partial(foveal.select_keys, q, keys, weights, ints(requests), 64, block_table=table)

    def sparse(tokens, requests, pages):
        kv = foveal.Quantized(new(pages, PAGE, 656, dtype=torch.uint8), format="fp8_ds_mla")
        q, indices = new(tokens, 16, 576), ints(tokens, 64)
        return partial(foveal.sparse_mla, q, kv, indices, softmax_scale=0.1)

    def append_pair(tokens, requests, pages):
        caches, rows = new(pages, 2, PAGE, 2, 128).unbind(1), new(tokens, 2, 2, 128).unbind(1)
        return partial(foveal.append_kv, caches, rows, ints(tokens))

    def merge(tokens, requests, pages):
        states = [x for _ in "ab" for x in (new(tokens, 4, 128), new(4, tokens).float().T)]
        return partial(foveal.merge_states, *states, out=states[0])

    return {
        "mla_decode": mla,
        "mla_decode, invariant": partial(mla, batch_invariant=True),
        "mla_decode, page list": listed_mla,
        "flash_mla_with_kvcache": flash_mla,
        "paged_attention": gqa,
        "paged_attention, window": partial(gqa, window=(127, 0), return_lse=True),
        "share_prefixes": lambda t, r, p: partial(foveal.share_prefixes, paged(r, p), PAGE),
        "paged_attention, shared": partial(shared, gqa),
        "mla_decode, shared": partial(shared, mla),
        "flash_attn_with_kvcache": kvcache,
        "flash_attention, ragged": ragged,
        "flash_attention, fp8": partial(ragged, make=fp8),
        "flash_attention, dense": dense,
        "indexer_logits": partial(indexer, foveal.indexer_logits),
        "top_k": lambda t, r, p: partial(foveal.top_k, new(t, p * PAGE).float(), 64, ints(t)),
        "top_blocks": lambda t, r, p: partial(foveal.top_blocks, new(t, p * PAGE), 64, 8, ints(t)),
        "select_keys": lambda *sizes: indexer(foveal.select_keys, *sizes, 64),
        "select_keys, paged": paged_select,
        "sparse_mla": sparse,
        "merge_states": merge,
        "quantize, fp8": lambda t, r, p: partial(foveal.quantize, new(t, 576), "fp8"),
        "quantize, mxfp4": lambda t, r, p: partial(foveal.quantize, new(t, 576), "mxfp4"),
        "dequantize": lambda t, r, p: partial(foveal.dequantize, fp8(t, 576)),
        "append_kv, latent": lambda t, r, p: partial(
            foveal.append_kv, fp8(p, PAGE, 576), new(t, 576), ints(t)
        ),
        "append_kv, pair": append_pair,
    }


def random_sizes(draw, tokens, requests, pages):
    """Small sizes are as likely as large ones, and many batches are mostly decodes."""
    found = [round(limit ** draw.random()) for limit in (tokens, requests, pages)]
    if draw.random() < 0.3:
        found[0] = min(
            found[1] * draw.randint(1, 4) + draw.choice([0, draw.randint(0, 40)]), tokens
        )
    return found
