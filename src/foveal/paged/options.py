"""The arguments of paged attention that are not tensors, in the form that its op takes."""

from typing import Any, NamedTuple

from foveal.cache.modifiers import window_sides
from foveal.runtime.checks import check_flag, is_count

_MANY_TOKENS = 2**12


class Options(NamedTuple):
    """They belong to a call's signature."""

    causal: bool
    left: int  # of the window, or -1
    right: int
    has_softcap: bool
    most_tokens: int  # of a request, roughly; 0 if unknown
    invariant: bool
    added: int  # keys that each request has beyond its `kv_lens`
    empty_lse: str  # of a row that sees no key, as `float` reads it


OPTIONS = tuple(f"{kind.__name__} {name}" for name, kind in Options.__annotations__.items())


def options_of(
    causal: bool,
    window: tuple[int, int] | None,
    softcap: float,
    max_q_len: int | None,
    invariant: bool,
    added: int = 0,
    empty_lse: str = "-inf",
) -> tuple[Any, ...]:
    """Options as a plain tuple. They are keys of the cache of calls, so they are checked here."""
    if not type(causal) is type(invariant) is bool:
        check_flag("causal", causal)
        check_flag("batch_invariant", invariant)
    left, right = (-1, -1) if window is None else window_sides(window, causal)
    most = 0
    if max_q_len is not None:
        if not is_count(max_q_len, 0):
            raise ValueError(f"max_q_len is {max_q_len!r}; pass a Python int from 0 up, or None")
        most = max(max_q_len, 1)
        if most > 32:  # too many for any decode tile, so few values need a signature
            most = 128 if most <= 128 else _MANY_TOKENS
    return causal, left, right, softcap != 0, most, invariant, added, empty_lse
