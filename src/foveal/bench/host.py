"""`bench host`: what one eager call of each public op costs the host."""

import itertools
import operator
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench import timing
from foveal.bench.result import HOST, NEW_SHAPE, WITH_OUT, Result, new_result
from foveal.runtime.target import target_of

_PAGE_SIZE, _SELECTED, _SCALE = 64, 32, 192**-0.5
_REQUESTS = 2, 3, 4, 5, 6, 7


def small_calls(device: torch.device, requests: int = 2) -> dict[str, partial[Any]]:
    """A decode or a short prompt for each request, so that the GPU keeps up with the host.

    Each name starts with that of its op.
    """

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    pages, slots = (requests, _PAGE_SIZE), torch.arange(requests, device=device) * _PAGE_SIZE
    table = torch.arange(requests, dtype=torch.int32, device=device)[:, None].clone()
    lengths = torch.full((requests,), _PAGE_SIZE - 9, dtype=torch.int32, device=device)
    offsets = partial(torch.arange, requests + 1, dtype=torch.int32, device=device)
    latents, q = normal(*pages, 576), normal(requests, 16, 576)
    kv, records = foveal.quantize(latents, "fp8"), foveal.quantize(latents, "fp8_ds_mla")
    caches: Any = tuple(normal(4 * requests, 16, 2, 128) for _ in "kv")
    wide_table = torch.arange(4 * requests, dtype=torch.int32, device=device).view(-1, 4).clone()
    mixed = foveal.Batch.paged(lengths, wide_table, q_indptr=offsets())
    prompts = [normal(requests, 8, 2, 128) for _ in "qkv"]
    ragged = [normal(8 * requests, 2, 128) for _ in "qkv"]
    prompt_batch = foveal.Batch.ragged(8 * offsets(), q_indptr=8 * offsets())
    index_keys = foveal.quantize(normal(*pages, 128), "fp8_indexer")
    index_q, weights = (
        normal(requests, 64, 128).to(torch.float8_e4m3fn),
        normal(requests, 64).float(),
    )
    indexer = index_q, index_keys, weights, lengths
    logits = normal(*pages).float()
    chosen = (slots[:, None] + torch.arange(_SELECTED, device=device)).int()
    states = [x for _ in "ab" for x in (normal(requests, 16, 512), normal(requests, 16).float())]
    batch = foveal.Batch.paged(lengths, table)
    pair = (normal(requests, 2, 128), normal(requests, 2, 128))
    return {
        "mla_decode": partial(foveal.mla_decode, q, kv, batch, softmax_scale=_SCALE),
        "paged_attention": partial(
            foveal.paged_attention, normal(requests, 8, 128), *caches, mixed, max_q_len=1
        ),
        "share_prefixes": partial(foveal.share_prefixes, mixed, 16),
        "flash_attention, dense": partial(foveal.flash_attention, *prompts),
        "flash_attention, ragged": partial(foveal.flash_attention, *ragged, prompt_batch),
        "indexer_logits": partial(foveal.indexer_logits, *indexer, block_table=table),
        "top_k": partial(
            foveal.top_k, logits, _SELECTED, lengths, block_table=table, page_size=_PAGE_SIZE
        ),
        "top_blocks": partial(foveal.top_blocks, logits, _SELECTED, 8, lengths),
        "select_keys": partial(foveal.select_keys, *indexer, _SELECTED, block_table=table),
        "sparse_mla": partial(foveal.sparse_mla, q, records, chosen, softmax_scale=_SCALE),
        "merge_states": partial(foveal.merge_states, *states),
        "quantize, fp8": partial(foveal.quantize, q, "fp8"),
        "quantize, mxfp4": partial(foveal.quantize, q, "mxfp4"),
        "dequantize, fp8": partial(foveal.dequantize, foveal.quantize(q, "fp8")),
        "append_kv, latent": partial(foveal.append_kv, kv, normal(requests, 576), slots),
        "append_kv, pair": partial(foveal.append_kv, caches, pair, slots),
        "append_kv, indexer": partial(foveal.append_kv, index_keys, normal(requests, 128), slots),
    }


def _forms(call: partial[Any]) -> list[timing.Call]:
    """It, and for an op that has results, the same with `out=`. The first call compiles."""
    result = call()
    if result is None:
        return [call]
    forms: list[timing.Call] = [
        call,
        partial(call, out=result[0] if type(result) is tuple else result),
    ]
    forms[1]()
    return forms


def _in_turn(calls: list[partial[Any]]) -> timing.Call:
    """Each call has other numbers of tokens, requests and pages than the one before it.

    That is a new shape to an op, which keeps the sizes of its latest call alone.
    """
    for call in calls * 2:  # the first round shows which sizes vary
        call()
    return partial(next, map(operator.call, itertools.cycle(calls)))


def run(device: torch.device) -> Result:
    is_gpu, one = target_of(device).is_gpu, torch.ones(1, device=device)
    calls: dict[str, timing.Call] = {}
    shapes = [small_calls(device, requests) for requests in _REQUESTS]
    for name, call in shapes[0].items():
        calls[name + NEW_SHAPE] = _in_turn([each[name] for each in shapes])
        calls.update(zip((name, name + WITH_OUT), _forms(call), strict=False))
    calls["torch's add_, for scale"] = partial(one.add_, 1)
    times = timing.host_us(list(calls.values()), *(() if is_gpu else (1, 3)))
    found = {name: round(us, 1) for name, us in zip(calls, times, strict=True)}
    return new_result(HOST, device) | {"host_us": found}
