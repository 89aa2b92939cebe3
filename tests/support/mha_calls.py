"""Calls of FlashAttention's and AITER's prefill drop-ins, and what they should give."""

import itertools

import torch

from support.cache_bytes import BF16
from support.machine import DEVICE
from support.mla_problems import WILD, assert_lse_close, assert_rows_close, index, offsets
from support.plain_attention import attend

RAGGED = (19, 40), (0, 3), (9, 4), (2, 0)  # each request's tokens and keys; some rows see none


def _tensors(rows, keys, heads, size, v_size, dtype):
    shapes = (*rows, heads[0], size), (*keys, heads[1], size), (*keys, heads[1], v_size or size)
    return {n: torch.randn(x).to(DEVICE, dtype) for n, x in zip("qkv", shapes, strict=True)}


def dense(tokens=11, keys=37, heads=(4, 2), size=64, v_size=0, dtype=BF16, **options):
    return _tensors((2, tokens), (2, keys), heads, size, v_size, dtype) | options


def ragged(sizes=RAGGED, heads=(4, 2), size=64, v_size=0, dtype=BF16, **options):
    tokens, keys = zip(*sizes, strict=True)
    return _tensors([sum(tokens)], [sum(keys)], heads, size, v_size, dtype) | {
        "cu_seqlens_q": index(offsets(tokens)),
        "cu_seqlens_k": index(offsets(keys)),
        "max_seqlen_q": max(tokens),
        "max_seqlen_k": max(keys),
        **options,
    }


def spans(call):
    """Each request's index into q, and into k and v."""
    if "cu_seqlens_q" not in call:
        return [(request, request) for request in range(len(call["q"]))]
    rows, keys = (itertools.pairwise(call[f"cu_seqlens_{name}"].tolist()) for name in "qk")
    return [(slice(*a), slice(*b)) for a, b in zip(rows, keys, strict=True)]


def _attend(call, request, q, k, v):
    slopes, sink = (call[name].cpu() if name in call else None for name in ("alibi_slopes", "sink"))
    return attend(
        q.cpu(), k.cpu(), v.cpu(), call.get("softmax_scale", q.shape[-1] ** -0.5),
        call.get("causal", False), call.get("window_size", (-1, -1)), call.get("softcap", 0),
        slopes if slopes is None or slopes.ndim == 1 else slopes[request], sink,
    )  # fmt: skip


def weights(call, request):
    """`[heads, tokens, keys]` before dropout: the output, if the values are the identity."""
    rows, keys = spans(call)[request]
    k = call["k"][keys]
    identity = torch.eye(len(k))[:, None].expand(-1, k.shape[1], -1)
    return _attend(call, request, call["q"][rows], k, identity)[0].transpose(0, 1)


def expected(call, s_dmask=None):
    """The output, and the LSE with its heads last. Dropout follows the signs of `s_dmask`."""
    q, k, v = (call[name].cpu() for name in "qkv")
    out = torch.zeros(*q.shape[:-1], v.shape[-1], dtype=torch.float64)
    lse = torch.full(q.shape[:-1], -torch.inf, dtype=torch.float64)
    for request, (rows, keys) in enumerate(spans(call)):
        out[rows], lse[rows] = _attend(call, request, q[rows], k[keys], v[keys])
        if s_dmask is not None:
            kept = weights(call, request)
            kept = kept * (s_dmask[request, :, : kept.shape[1], : kept.shape[2]].cpu() >= 0)
            values = v[keys].double().repeat_interleave(len(kept) // v.shape[-2], 1)
            out[rows] = torch.einsum("htk,khd->thd", kept, values) / (1 - call["dropout_p"])
    return out, lse


def assert_result(call, out, lse, empty_lse, s_dmask=None):
    """`lse` has its heads last."""
    true_out, true_lse = expected(call, s_dmask)
    assert out.dtype == call["q"].dtype
    assert_rows_close(out.cpu(), true_out)
    assert_lse_close(lse.cpu().masked_fill(true_lse.isneginf(), -torch.inf), true_lse)
    assert (lse.cpu()[true_lse.isneginf()] == empty_lse).all()


def assert_signed_weights(call, s_dmask):
    """The sizes are the weights, the signs drop the right share, and the padding is zeros."""
    rest, signs = s_dmask.cpu().clone(), []
    for request, padded in enumerate(rest):
        true = weights(call, request)
        found = padded[:, : true.shape[1], : true.shape[2]]
        is_seen = true.any(-1)
        assert_rows_close(found.abs()[is_seen], true[is_seen])
        assert (found.abs()[~is_seen] <= torch.finfo(found.dtype).tiny).all()
        signs.append(found.flatten() < 0)
        found.zero_()
    assert not rest.any()
    assert abs(torch.cat(signs).float().mean() - call["dropout_p"]) < 0.04  # over 4 deviations


def assert_gradients(leaves, out, true_out):
    """Each is compared as a whole: a row's true gradient may cancel to nothing."""
    seed = torch.randn_like(out)
    found = torch.autograd.grad(out, leaves, seed)
    for x, true in zip(found, torch.autograd.grad(true_out, leaves, seed.cpu()), strict=True):
        assert_rows_close(x.flatten(), true.double().flatten())


LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


def paged(call, page=16):
    """Memory that holds no key is NaN, and table entries that lead to none are wild."""
    table = torch.randperm(3 * len(spans(call)), device=DEVICE).view(-1, 3)
    pools = {
        n: call[n].new_full((table.numel(), page, *call[n].shape[1:]), torch.nan) for n in "kv"
    }
    for pages, (_, keys) in zip(table, spans(call), strict=True):
        at = torch.arange(keys.stop - keys.start, device=DEVICE)
        for name, pool in pools.items():
            pool[pages[at // page], at % page] = call[name][keys]
        pages[-(-len(at) // page) :] = WILD
    return call | pools | {"block_table": table.int()}
