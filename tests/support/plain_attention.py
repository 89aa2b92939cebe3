"""Attention and RoPE on plain tensors: the oracle of the drop-ins and of the append of pairs."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

on_each_backend = pytest.mark.usefixtures("chosen")
on_the_reference = pytest.mark.usefixtures("on_reference")


def rotate(x, cos, sin, positions, interleaved):
    """`[tokens, heads, size]` in float32. Pair i of a token turns by the angle of its position."""
    x, pair = x.float().clone(), torch.arange(cos.shape[1])
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    for token, position in zip(x, positions, strict=True):
        a, b, c, s = token[:, first], token[:, second], cos[position].float(), sin[position].float()
        token[:, first], token[:, second] = a * c - b * s, a * s + b * c
    return x


def angles(length, pairs, dtype=torch.float32):
    """Cosines and sines that share their rows, so neither is contiguous."""
    turns = torch.rand(length, pairs) * 6.3
    return torch.cat([turns.cos(), turns.sin()], 1).to(dtype).chunk(2, 1)


def attend(
    q, k, v, scale, causal, window=(-1, -1), softcap=0, slopes=None, sinks=None, bias=None,
    gains=1, dtype=torch.float64,
):  # fmt: skip
    """One request's `[tokens, heads, size]` and `[keys, kv_heads, size]`.

    `gains` multiply the `[heads, tokens, keys]` weights, as dropout does.
    """
    (tokens, heads, _), keys = q.shape, len(k)
    k, v = (x.to(dtype).repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = q.to(dtype).transpose(0, 1) @ k.mT * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    behind = torch.arange(keys - tokens, keys)[:, None] - torch.arange(keys)
    if slopes is not None:
        scores -= slopes.to(dtype)[:, None, None] * behind.abs()
    if bias is not None:
        size = min(len(bias), tokens)
        scores[:, :size, keys - tokens : keys - tokens + size] += bias[:size, :size].to(dtype)
    left, right = window[0], 0 if causal else window[1]
    scores[:, ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))] = -torch.inf
    extra = torch.full((heads,), -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores, extra.to(dtype)[:, None, None].expand(-1, tokens, 1)], 2)
    out = scores.softmax(2).nan_to_num(0)[..., :keys] * gains @ v
    return out.transpose(0, 1), scores.logsumexp(2).T


def to_device(call, device):
    """Copies of the tensors among keyword arguments."""
    return {
        name: x.to(device, copy=True) if isinstance(x, torch.Tensor) else x
        for name, x in call.items()
    }


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return [str(p.replace(annotation=p.empty)).replace(" ", "") for p in found]


class Recorded(TorchDispatchMode):
    """The ops that do more than allocate or view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or "empty" in func.name()):
            self.names.append(func.name())
        return func(*args, **kwargs or {})
