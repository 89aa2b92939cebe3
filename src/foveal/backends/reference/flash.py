"""Flash attention in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from foveal.backends.reference.attention import Scoring, attend, descaled, store_lse
from foveal.ops.flash import DROPOUT_LEVELS, FlashAttention

_WORD = 2**32 - 1


def _product(factor: int, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the high and the low word of a 32-bit multiplication, for Philox."""
    product = x * factor  # wraps around, and keeps all 64 bits
    return (product >> 32) & _WORD, product & _WORD


def kept(
    seed: torch.Tensor,
    rate: float,
    request: int,
    heads: int,
    token: torch.Tensor,
    key: torch.Tensor,
) -> torch.Tensor:
    """Return which probabilities dropout keeps, as bool [token, head, key].

    This is the kernels' `kept_tile` in PyTorch. `key` is each position less the request's keys.
    """
    head = torch.arange(heads, device=key.device)
    a, b, c, d = (key >> 3) & _WORD, token[:, None, None], head[:, None], seed.new_tensor(request)
    low, high = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = _product(0xD2511F53, a), _product(0xCD9E8D57, c)
        a, b, c, d = c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    is_odd, is_late = key & 2 != 0, key & 4 != 0
    word = torch.where(is_late, torch.where(is_odd, d, c), torch.where(is_odd, b, a))
    return ((word >> 16 * (key & 1)) & (DROPOUT_LEVELS - 1)).float() >= rate * DROPOUT_LEVELS


def request_inputs(
    x: FlashAttention, request: int, span: tuple[Any, Any]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Scoring]:
    """Return a request's q, k and v in float64, and its Scoring. `span` is one of `x.spans()`."""
    tokens, keys = span
    k = x.k[keys].double()
    if x.k_rope is not None:
        k = torch.cat([k, x.k_rope[keys].double()[:, None].expand(*k.shape[:2], -1)], -1)
    slopes = None if x.alibi_slopes is None else x.alibi_slopes.expand(x.requests, -1)[request]
    return (
        descaled(x.q[tokens], x.q_scale, request),
        descaled(k, x.k_scale, request),
        descaled(x.v[keys], x.v_scale, request),
        Scoring(x.softmax_scale, x.softcap, x.window, slopes, x.sinks),
    )


def dropout_factors(
    x: FlashAttention, request: int, q: torch.Tensor, k: torch.Tensor
) -> Callable[[slice], torch.Tensor] | None:
    """Return a function from a slice of the request's tokens to dropout's factors for their P."""
    if x.seed is None:
        return None
    token, key = torch.arange(len(q), device=q.device), torch.arange(-len(k), 0, device=q.device)

    def factors(rows: slice) -> torch.Tensor:
        is_kept = kept(x.seed, x.dropout, request, q.shape[1], token[rows], key)
        return is_kept.double() / (1 - x.dropout)

    return factors


def flash_attention(x: FlashAttention) -> None:
    out = x.q.new_zeros((*x.q.shape[:-1], x.v.shape[-1]), dtype=torch.float64)
    lse = out.new_full(out.shape[:-1], -torch.inf)
    for request, span in enumerate(x.spans()):
        q, k, v, scoring = request_inputs(x, request, span)
        out[span[0]], lse[span[0]] = attend(q, k, v, scoring, dropout_factors(x, request, q, k))
    x.out.copy_(out)
    store_lse(x.lse, lse, x.empty_lse)
