"""The gradients of flash attention in PyTorch. It reads the index tensors on the host.

They are written out because autograd would keep all of P until the end, and is switched off inside
a registered op.
"""

from typing import Any

import torch

from foveal.backends.reference.attention import probabilities
from foveal.backends.reference.flash import dropout_factors, request_inputs
from foveal.ops.flash import FlashAttentionBackward


def _request(
    call: FlashAttentionBackward, request: int, span: tuple[Any, Any]
) -> tuple[torch.Tensor, ...]:
    """Return a request's float64 gradients of q, the keys with their RoPE part, v and the sinks."""
    x, tokens = call.forward, span[0]
    q, k, v, scoring = request_inputs(x, request, span)
    parts, dropout = probabilities(q, k, scoring), dropout_factors(x, request, q, k)
    groups = k.shape[1], x.group
    q, grad_out = q.unflatten(1, groups), call.grad_out[tokens].double().unflatten(1, groups)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    grad_sinks = q.new_zeros(x.q.shape[-2])
    for rows, probs, lse in parts:
        # In ring attention, the saved LSE and output are those of more keys than these.
        saved_lse = x.lse[tokens][rows]
        is_part = saved_lse.isfinite() & (saved_lse != lse.float())
        probs = probs * (lse - saved_lse).exp().where(is_part, 1.0)[..., None]
        probs = probs.unflatten(1, groups)
        dropped = probs if dropout is None else probs * dropout(rows).view_as(probs)
        grad_v += torch.einsum("thgk,thgd->khd", dropped, grad_out[rows])
        terms = dropped * torch.einsum("thgd,khd->thgk", grad_out[rows], v)
        saved_delta = (grad_out[rows].flatten(1, 2) * x.out[tokens][rows]).sum(-1)
        delta = saved_delta.where(is_part, terms.sum(-1).flatten(1))
        if call.grad_lse is not None:
            delta -= call.grad_lse[tokens][rows].masked_fill(lse.isinf(), 0.0)
        if x.sinks is not None:
            grad_sinks -= ((x.sinks - lse).exp() * delta).masked_fill(lse.isinf(), 0.0).sum(0)
        grad_products = (terms - probs * delta.unflatten(1, groups)[..., None]) * x.softmax_scale
        if x.softcap is not None:
            products = torch.einsum("thgd,khd->thgk", q[rows], k)
            grad_products *= 1 - torch.tanh(products * (x.softmax_scale / x.softcap)) ** 2
        grad_q[rows] = torch.einsum("thgk,khd->thgd", grad_products, k)
        grad_k += torch.einsum("thgk,thgd->khd", grad_products, q[rows])
    return grad_q.flatten(1, 2), grad_k, grad_v, grad_sinks


def flash_attention_backward(call: FlashAttentionBackward) -> None:
    x = call.forward
    for grad in (call.grad_q, call.grad_k, call.grad_k_rope, call.grad_v):
        if grad is not None:
            grad.zero_()
    size, sinks = x.k.shape[-1], x.q.new_zeros(x.q.shape[-2], dtype=torch.float64)
    for request, (tokens, keys) in enumerate(x.spans()):
        grad_q, grad_k, grad_v, grad_sinks = _request(call, request, (tokens, keys))
        call.grad_q[tokens], call.grad_k[keys] = grad_q, grad_k[..., :size]
        call.grad_v[keys] = grad_v
        if x.k_rope is not None:
            call.grad_k_rope[keys] = grad_k[..., size:].sum(1)
        sinks += grad_sinks
    if x.sinks is not None:
        call.grad_sinks.copy_(sinks)
