"""Inputs for the drop-ins of the indexer, and their logits by the definition."""

import torch

from support.cache_bytes import FN, FP32, raw
from support.machine import DEVICE


def codes(*shape, dtype=FN):
    """Small integers, so that every product and sum is exact, whatever its order."""
    return torch.randint(-3, 4, shape).float().to(dtype).to(DEVICE)


def factors(*shape, least=-4):
    return (torch.randint(least, 5, shape) / 4).to(DEVICE)


def plain_logits(q, k, scales, weights, starts, ends):
    """Float32 on the CPU, with -inf outside each row's range."""
    q, k = (raw(x).view(x.dtype).double() for x in (q, k))
    found = torch.full((len(q), len(k)), -torch.inf, dtype=torch.float64)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        keys = slice(max(start, 0), max(end, 0))
        products = (q[row] @ k[keys].T).clamp_min(0)
        found[row, keys] = weights[row].cpu().double() @ products * scales.cpu()[keys]
    return found.to(FP32)


def assert_logits(found, expected, is_clean=True):
    found = found.cpu()
    assert found.shape == expected.shape and expected.isfinite().any()
    if not is_clean:
        found = found.masked_fill(expected.isneginf(), -torch.inf)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
