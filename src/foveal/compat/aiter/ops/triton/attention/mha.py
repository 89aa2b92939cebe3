"""`aiter.ops.triton.attention.mha`. Gradients are always `deterministic`; `config` is a hint."""

from typing import Any

import torch

from foveal.compat import _flash
from foveal.compat._arguments import native_window, refuse
from foveal.compat._flash import Call, Lengths, translate
from foveal.compat.aiter._mha import NO_BIAS, run_into

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    bias: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    sink: torch.Tensor | None = None,
    config: dict[str, Any] | None = None,
) -> torch.Tensor | tuple[Any, ...]:
    """`foveal.flash_attention` of `q` `[B, Sq, H, D]` over `k` and `v` `[B, Sk, Hk, D or Dv]`.

    Returns:
        `out`, or `(out[, lse][, S_dmask])`. The LSE is a transposed view `[B, H, Sq]`, and 0 for a
        row that sees no key. See docs/compat/aiter.md.
    """
    refuse("bias", bias, NO_BIAS)
    options = dropout_p, softmax_scale, causal, _window(window_size), 0.0, alibi_slopes, sink
    return _attend(translate(q, k, v, None, *options), return_lse, return_attn_probs, None)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    bias: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    sink: torch.Tensor | None = None,
    config: dict[str, Any] | None = None,
) -> torch.Tensor | tuple[Any, ...]:
    """`flash_attn_func` for requests that lie end to end, as `[T, H, D]`. The LSE is `[T, H]`."""
    refuse("bias", bias, NO_BIAS)
    refuse("block_table", block_table, "give a paged cache to aiter.flash_attn_varlen_func")
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = dropout_p, softmax_scale, causal, _window(window_size), 0.0, alibi_slopes, sink
    return _attend(translate(q, k, v, lengths, *options), return_lse, return_attn_probs, out)


def _window(window_size: Any) -> tuple[int, int]:
    """To AITER, (0, -1) is no window."""
    sides = native_window(window_size, False)
    return (-1, -1) if sides == (0, -1) else sides


def _attend(
    call: Call, return_lse: bool, return_attn_probs: bool, out: torch.Tensor | None
) -> torch.Tensor | tuple[Any, ...]:
    out, lse = run_into(call, return_lse, "0", out)
    more: list[torch.Tensor | None] = []
    if return_lse:
        more.append(lse.mT if call.lengths is None else lse)
    if return_attn_probs:
        more.append(None if call.seed is None else _flash.signed_weights(call, torch.float32))
    return (out, *more) if more else out
