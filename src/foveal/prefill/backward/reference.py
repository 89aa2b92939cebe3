"""The gradients of flash attention in PyTorch. It reads the index tensors on the host.

Autograd would keep every weight until the end, and is switched off inside a registered op.
"""

from collections.abc import Sequence
from typing import Any

import torch

from foveal.prefill.backward.operands import DIFFERENTIABLE, Gradients, named
from foveal.prefill.operands import Operands
from foveal.prefill.reference import real_rows, weights_of
from foveal.runtime.library import Tensors


def _request(
    x: Operands, grads: Gradients, request: int, indices: tuple[Any, Any], scalars: Sequence[float]
) -> tuple[torch.Tensor, ...]:
    """In float64, for q, the keys with their RoPE part, v and the sinks."""
    softmax_scale, softcap, rate = scalars
    tokens, keys = indices
    q, k, v = (
        real_rows(x, name, request, at) for name, at in (("q", tokens), ("k", keys), ("v", keys))
    )
    groups = k.shape[1], x.group
    q, grad_out = q.unflatten(1, groups), grads.out[tokens].double().unflatten(1, groups)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    grad_sinks = q.new_zeros(x.q.shape[-2])
    for rows, weights, lse, is_kept in weights_of(x, request, indices, scalars):
        # In a ring, the saved LSE and output are those of more keys than these.
        saved_lse = x.lse[tokens][rows]
        is_part = saved_lse.isfinite() & (saved_lse != lse.float())
        weights = weights * (lse - saved_lse).exp().where(is_part, 1.0)[..., None]
        weights = weights.unflatten(1, groups)
        dropped = weights if is_kept is None else weights * is_kept.view_as(weights) / (1 - rate)
        grad_v += torch.einsum("thgk,thgd->khd", dropped, grad_out[rows])
        terms = dropped * torch.einsum("thgd,khd->thgk", grad_out[rows], v)
        saved_delta = (grad_out[rows].flatten(1, 2) * x.out[tokens][rows]).sum(-1)
        delta = saved_delta.where(is_part, terms.sum(-1).flatten(1))
        if grads.lse is not None:
            delta -= grads.lse[tokens][rows].masked_fill(lse.isinf(), 0.0)
        if x.sinks is not None:
            grad_sinks -= ((x.sinks - lse).exp() * delta).masked_fill(lse.isinf(), 0.0).sum(0)
        grad_products = (terms - weights * delta.unflatten(1, groups)[..., None]) * softmax_scale
        if x.options.has_softcap:
            products = torch.einsum("thgd,khd->thgk", q[rows], k)
            grad_products *= 1 - torch.tanh(products * (softmax_scale / softcap)) ** 2
        grad_q[rows] = torch.einsum("thgk,khd->thgd", grad_products, k)
        grad_k += torch.einsum("thgk,thgd->khd", grad_products, q[rows])
    return grad_q.flatten(1, 2), grad_k, grad_v, grad_sinks


def gradients(tensors: Tensors, scalars: Sequence[float], *options: Any) -> None:
    x, grads = named(tensors, *options)
    for name in DIFFERENTIABLE:
        if (grad := getattr(grads, name)) is not None:
            grad.zero_()
    size, sinks = x.k.shape[-1], x.q.new_zeros(x.q.shape[-2], dtype=torch.float64)
    for request, (tokens, keys) in enumerate(x.spans()):
        grad_q, grad_k, grad_v, grad_sinks = _request(x, grads, request, (tokens, keys), scalars)
        grads.q[tokens], grads.k[keys], grads.v[keys] = grad_q, grad_k[..., :size], grad_v
        if x.k_rope is not None:
            grads.k_rope[keys] = grad_k[..., size:].sum(1)
        sinks += grad_sinks
    if x.sinks is not None:
        grads.sinks.copy_(sinks)
