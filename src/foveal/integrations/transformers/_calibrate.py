"""Finding a model's calibration for int4, and measuring what a rounded cache does to the model.

The model keeps its own attention. A hook sees each layer's Q, K and V just before it, after RoPE.
"""

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from foveal.formats import INT4, INT4_SIZES, Quantized
from foveal.ops.append import append_kv
from foveal.ops.quantize import dequantize

# It gets a layer's index, and Q, K and V as `[tokens, heads, head dim]`. It returns K and V.
Hook = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], Sequence[torch.Tensor]]

_NAME = "foveal_hooked"
_MOST_FACTOR = 64.0  # A channel that the text never moves must not get an extreme one.
_LOGITS_AT_ONCE = 512


@contextlib.contextmanager
def hooked(model: Any, hook: Hook) -> Iterator[None]:
    """Within this context, every attention layer of `model` takes its K and V from `hook`."""
    own = model.config._attn_implementation
    has_softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    kind = "sdpa" if own == "sdpa" and not has_softcap else "eager"  # SDPA would drop a softcap

    def attention(module: Any, *args: Any, **keywords: Any) -> Any:
        q, k, v = (x[0].transpose(0, 1) for x in args[:3])
        k, v = (x.transpose(0, 1)[None] for x in hook(module.layer_idx, q, k, v))
        if kind == "sdpa":
            attend = AttentionInterface()[kind]
        else:
            attend = sys.modules[type(module).__module__].eager_attention_forward
        return attend(module, args[0], k, v, *args[3:], **keywords)

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()[kind])
    model.set_attn_implementation(_NAME)
    try:
        yield
    finally:
        model.set_attn_implementation(own)


def _fits_int4(k: torch.Tensor, v: torch.Tensor) -> bool:
    return k.shape[-1] == v.shape[-1] and k.shape[-1] in INT4_SIZES


def window_starts(windows: int, tokens: int, context: int) -> list[int]:
    """A position for each window, spread over the context. Even steps would beat with RoPE's."""
    draw = random.Random(0)
    return [int((nth + draw.random()) / windows * (context - tokens + 1)) for nth in range(windows)]


@torch.no_grad()
def find_calibration(
    model: Any, windows: Iterable[torch.Tensor], starts: Iterable[int]
) -> dict[int, torch.Tensor]:
    """The calibration of each layer whose heads int4 can hold, from windows at these positions.

    A key's error is spread evenly over its channels, and reaches a score through the query. That
    error is least if a channel's factor is the root of its keys' deviation over its queries' size.
    """
    moments: dict[int, list[torch.Tensor]] = {}

    def note(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        if _fits_int4(k, v):
            keys, by_kv_head = k.double(), q.double().unflatten(1, (k.shape[1], -1))
            found = keys.mean(0), keys.square().mean(0), by_kv_head.square().mean((0, 2))
            moments.setdefault(layer, []).append(torch.stack(found))
        return k, v

    with hooked(model, note):
        for ids, start in zip(windows, starts, strict=True):
            positions = torch.arange(start, start + len(ids), device=ids.device)
            model.base_model(ids[None], position_ids=positions[None], use_cache=False)
    layers = {}
    for layer, parts in moments.items():
        mean, k_square, q_square = torch.stack(parts).mean(0)
        k_log, q_log = (x.clamp_min(1e-30).log() for x in (k_square - mean.square(), q_square))
        logs = (k_log - q_log) / 4
        factor = (logs - logs.median(-1, keepdim=True).values).exp()
        layers[layer] = torch.stack([mean, factor.clamp(1 / _MOST_FACTOR, _MOST_FACTOR)]).float()
    return layers


def through_int4(layers: Mapping[int, torch.Tensor]) -> Hook:
    """A hook that appends K and V to an int4 cache with this calibration, and reads them back."""

    def cache(x: torch.Tensor, calibration: torch.Tensor | None) -> Quantized:
        return Quantized(*INT4.allocate(x), INT4.name, calibration)

    def rounded(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        if not _fits_int4(k, v):
            return k, v
        caches = cache(k, layers.get(layer)), cache(v, None)
        append_kv(caches, (k.contiguous(), v.contiguous()), torch.arange(len(k), device=k.device))
        return [dequantize(x, dtype=k.dtype) for x in caches]

    return rounded


@torch.no_grad()
def log_probabilities(model: Any, ids: torch.Tensor, hook: Hook | None) -> torch.Tensor:
    """Of each token of a window but its first. Every layer's cache goes through `hook`."""
    with hooked(model, hook or (lambda layer, q, k, v: (k, v))):
        logits = model(ids[None], use_cache=False).logits[0, :-1]
    pieces = zip(logits.split(_LOGITS_AT_ONCE), ids[1:].split(_LOGITS_AT_ONCE), strict=True)
    return torch.cat([x.float().log_softmax(-1).gather(1, y[:, None])[:, 0] for x, y in pieces])


def perplexity(model: Any, windows: Iterable[torch.Tensor], hook: Hook | None) -> float:
    return math.exp(-torch.cat([log_probabilities(model, ids, hook) for ids in windows]).mean())
