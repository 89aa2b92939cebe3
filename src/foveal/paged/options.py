"""The arguments of paged attention that are not tensors, in the form that its op takes."""

from typing import Any, NamedTuple

import torch

from foveal._runtime.checks import check_type, finite_float

_LEAST_SOFTCAP, _LARGEST_SOFTCAP = 1e-30, 1e30  # kernels use it and its reciprocal in float32
_MANY_TOKENS = 2**12
_NO_LIMIT = 2**30


class Options(NamedTuple):
    """They belong to a call's signature."""

    causal: bool
    left: int  # of the window, or -1
    right: int
    has_softcap: bool
    most_tokens: int  # of a request, roughly; 0 if unknown
    invariant: bool
    added: int  # keys that each request has beyond its `kv_lens`
    empty_lse_is_positive: bool


SCHEMA = tuple(f"{kind.__name__} {name}" for name, kind in Options.__annotations__.items())


def scalars(q: torch.Tensor, scale: float | None, softcap: float | None) -> tuple[float, float]:
    """The op's scale and softcap, which is 0 if there is none."""
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5 if q.ndim else 1.0  # the op refuses those shapes
    softcap = 0.0 if softcap is None else finite_float("softcap", softcap)
    if softcap and not _LEAST_SOFTCAP <= softcap <= _LARGEST_SOFTCAP:
        raise ValueError(
            f"softcap is {softcap}; pass {_LEAST_SOFTCAP} to {_LARGEST_SOFTCAP}, or 0 for none"
        )
    return finite_float("softmax_scale", scale), softcap


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool) and value >= least


def _window(window: Any, causal: bool) -> tuple[int, int]:
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not (is_pair and _is_count(window[0], -1) and _is_count(window[1], -1)):
        raise ValueError(
            f"window is {window!r}; pass (left, right), each a number of keys or -1 for no limit"
        )
    if causal and window[1] > 0:
        raise ValueError(
            f"window is {window!r}, but causal hides the keys to the right; pass causal=False, or"
            f" {(window[0], 0)}"
        )
    return min(window[0], _NO_LIMIT), min(window[1], _NO_LIMIT)


def settings(
    causal: bool,
    window: tuple[int, int] | None,
    softcap: float,
    max_q_len: int | None,
    invariant: bool,
    added: int = 0,
    empty_lse_is_positive: bool = False,
) -> tuple[Any, ...]:
    """Options as a plain tuple. They are keys of the cache of calls, so they are checked here."""
    if not type(causal) is type(invariant) is bool:
        check_type("causal", causal, bool, "pass True or False")
        check_type("batch_invariant", invariant, bool, "pass True or False")
    left, right = (-1, -1) if window is None else _window(window, causal)
    most = 0
    if max_q_len is not None:
        if not _is_count(max_q_len, 0):
            raise ValueError(f"max_q_len is {max_q_len!r}; pass a Python int from 0 up, or None")
        most = max(max_q_len, 1)
        if most > 32:  # too many for any decode tile, so few values need a signature
            most = 128 if most <= 128 else _MANY_TOKENS
    return causal, left, right, softcap != 0, most, invariant, added, empty_lse_is_positive
