"""Calls of `flash_attn_with_kvcache`, built on the CPU, and what they should do."""

import torch

from foveal.compat.flash_attn import flash_attn_with_kvcache
from support.cache_bytes import BF16, assert_same_bytes
from support.machine import DEVICE
from support.mla_problems import WILD, assert_lse_close, assert_rows_close, index
from support.plain_attention import angles, attend, rotate, to_device

ROOM = 96  # keys of a request


def places(call, request, positions):
    """The index of a request's keys in the caches."""
    if (table := call.get("block_table")) is not None:
        page_size = call["k_cache"].shape[1]
        return table[request, positions // page_size].long(), positions % page_size
    rows = call.get("cache_batch_idx")
    return request if rows is None else int(rows[request]), positions


def random_call(
    lengths=(70, 0, 15), tokens=2, new=0, page=0, pairs=0, dtype=BF16, size=128, **options
):
    """Memory that holds no key is NaN, and table entries that lead to none are wild."""
    requests, options = len(lengths), dict(options)
    shape = (requests * ROOM // page + 1, page) if page else (requests + 2, ROOM)
    call = {
        "q": torch.randn(requests, tokens, 6, size).to(dtype),
        "k_cache": torch.full((*shape, 2, size), torch.nan, dtype=dtype),
        "v_cache": torch.full((*shape, 2, size), torch.nan, dtype=dtype),
        "cache_seqlens": index(lengths, "cpu"),
    }
    if page:
        table = torch.randperm(shape[0])[1:].view(requests, ROOM // page).int()
        is_unused = torch.arange(0, ROOM, page) >= call["cache_seqlens"][:, None] + new
        call["block_table"] = table.masked_fill(is_unused, WILD)
    if new:
        call["k"], call["v"] = torch.randn(2, requests, new, 2, size).to(dtype)
    if pairs:
        call["rotary_cos"], call["rotary_sin"] = angles(ROOM, pairs, dtype)
    call |= options
    for request, length in enumerate(lengths):
        positions = torch.arange(length)[first_key(call, request) :]
        for name in ("k_cache", "v_cache"):
            values = torch.randn(len(positions), 2, size).to(dtype)
            call[name][places(call, request, positions)] = values
    return call


def first_key(call, request):
    return int(call["cache_leftpad"][request]) if "cache_leftpad" in call else 0


def expected(call):
    """The output, the LSE as `[requests, tokens, heads]`, and the two caches afterwards."""
    caches, results = (call["k_cache"].clone(), call["v_cache"].clone()), []
    causal, window = call.get("causal", False), tuple(call.get("window_size", (-1, -1)))
    lengths, slopes = call["cache_seqlens"], call.get("alibi_slopes")
    for request, q in enumerate(call["q"]):
        length = int(lengths[request]) if isinstance(lengths, torch.Tensor) else lengths
        length = ROOM if length is None else length
        if "k" in call:
            k, v = call["k"][request], call["v"][request]
            positions = torch.arange(length, length + len(k))
            if "rotary_cos" in call:
                tables = call["rotary_cos"], call["rotary_sin"]
                interleaved = call.get("rotary_interleaved", True)
                step = causal or any(0 <= side < ROOM for side in window)
                k = rotate(k, *tables, positions, interleaved).to(q.dtype)
                q = rotate(q, *tables, length + step * torch.arange(len(q)), interleaved).to(
                    q.dtype
                )
            at, length = places(call, request, positions), length + len(k)
            caches[0][at], caches[1][at] = k, v
        at = places(call, request, torch.arange(length)[first_key(call, request) :])
        scale = call.get("softmax_scale", q.shape[-1] ** -0.5)
        own = slopes if slopes is None or slopes.ndim == 1 else slopes[request]
        options = scale, causal, window, call.get("softcap", 0), own
        results.append(attend(q, caches[0][at], caches[1][at], *options))
    return *map(torch.stack, zip(*results, strict=True)), caches


def assert_result(result, arguments, call):
    (out, lse), (true_out, true_lse, caches) = result, expected(call)
    assert out.dtype == call["q"].dtype and out.is_contiguous() and lse.is_contiguous()
    assert_rows_close(out.cpu(), true_out)
    assert not lse.isneginf().any()
    assert_lse_close(lse.masked_fill(lse.isposinf(), -torch.inf).cpu(), true_lse.mT)
    assert_same_bytes(arguments["k_cache"], caches[0])
    assert_same_bytes(arguments["v_cache"], caches[1])
    for name in call.keys() & {"q", "k", "cache_seqlens"}:
        if isinstance(call[name], torch.Tensor):
            assert torch.equal(arguments[name].cpu(), call[name])


def check(call, function=flash_attn_with_kvcache, **arguments):
    """`arguments` replace those of `call` with equals that are on the device already."""
    arguments = to_device(call, DEVICE) | arguments
    assert_result(function(**arguments, return_softmax_lse=True), arguments, call)
