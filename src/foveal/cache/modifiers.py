"""What changes or hides scores: the scale, softcap, window, ALiBi and sinks."""

from typing import Any

import torch

from foveal.formats import FLOAT_DTYPES
from foveal.runtime.checks import check_shape, check_tensor, finite_float, is_count

_LEAST_SOFTCAP, _LARGEST_SOFTCAP = 1e-30, 1e30  # kernels use it and its reciprocal in float32
_NO_LIMIT = 2**30


def scalars(q: torch.Tensor, scale: float | None, softcap: float | None) -> tuple[float, float]:
    """The op's scale and softcap, which is 0 if there is none."""
    if scale is None:
        scale = (q.shape[-1] or 1) ** -0.5 if q.ndim else 1.0  # the op refuses those shapes
    else:
        scale = finite_float("softmax_scale", scale)
    if softcap is None:
        return scale, 0.0
    softcap = finite_float("softcap", softcap)
    if softcap and not _LEAST_SOFTCAP <= softcap <= _LARGEST_SOFTCAP:
        raise ValueError(
            f"softcap is {softcap}; pass {_LEAST_SOFTCAP} to {_LARGEST_SOFTCAP}, or 0 for none"
        )
    return scale, softcap


def window_sides(window: Any, causal: bool) -> tuple[int, int]:
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not (is_pair and is_count(window[0], -1) and is_count(window[1], -1)):
        raise ValueError(
            f"window is {window!r}; pass (left, right), each a number of keys or -1 for no limit"
        )
    if causal and window[1] > 0:
        raise ValueError(
            f"window is {window!r}, but causal hides the keys to the right; pass causal=False, or"
            f" {(window[0], 0)}"
        )
    return min(window[0], _NO_LIMIT), min(window[1], _NO_LIMIT)


def check_slopes_and_sinks(
    slopes: torch.Tensor | None, sinks: torch.Tensor | None, q: torch.Tensor, requests: int
) -> None:
    heads, remedy = q.shape[-2], "pass one for each query head"
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, [torch.float32], q.device)
        check_shape("alibi_slopes", slopes, [heads], [requests, heads], remedy=remedy)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOAT_DTYPES[::-1], q.device)
        check_shape("sinks", sinks, [heads], remedy=remedy)


def softmax_with_sinks(
    scores: torch.Tensor, sinks: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys' weights for [token, head, key] scores, and the log-sum-exp with any sinks.

    Dividing by the exponential of that sum would lose the count of tied keys at huge scores.
    """
    tokens, heads, _ = scores.shape
    sinks = scores.new_full([heads], -torch.inf) if sinks is None else sinks.to(scores.dtype)
    logits = torch.cat([scores, sinks[:, None].expand(tokens, -1, 1)], -1)
    lse = logits.logsumexp(-1)
    return logits.softmax(-1)[..., :-1].masked_fill(lse.isinf()[..., None], 0.0), lse
