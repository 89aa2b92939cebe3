"""The operands of flash attention: their order and their meaning."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from foveal.cache.indices import MAX_KEYS, Indices
from foveal.runtime.library import Tensors

SCHEMA = (
    "Tensor q, Tensor? q_scale, Tensor k, Tensor? k_scale, Tensor? k_rope, Tensor v,"
    " Tensor? v_scale, Tensor? alibi_slopes, Tensor? sinks, Tensor? seed, Tensor? q_indptr,"
    " Tensor? kv_indptr, Tensor(a!) out, Tensor(b!)? lse"
)
SCALARS = ("softmax_scale", "softcap", "dropout")


class Options(NamedTuple):
    """They belong to a call's signature."""

    left: int  # of the window, or -1
    right: int  # likewise; 0 if causal
    has_softcap: bool
    empty_lse: str  # of a row that sees no key, as `float` reads it


OPTIONS = tuple(f"{kind.__name__} {name}" for name, kind in Options.__annotations__.items())


class Operands(NamedTuple):
    """Tensors or None, and then the options.

    q, k, k_rope, v and out are `[requests, tokens, heads, size]`, or without the first axis if the
    batch is ragged. k_rope has no axis of heads, and lse none of columns.
    """

    q: torch.Tensor
    q_scale: Any
    k: torch.Tensor
    k_scale: Any
    k_rope: Any
    v: torch.Tensor
    v_scale: Any
    alibi_slopes: Any
    sinks: Any
    seed: Any  # one int64, if there is dropout
    q_indptr: Any
    kv_indptr: Any
    out: torch.Tensor
    lse: Any
    options: Options

    @property
    def is_ragged(self) -> bool:
        return self.kv_indptr is not None

    @property
    def batch(self) -> Indices:
        """Of a ragged call."""
        return Indices(self.q_indptr, self.kv_indptr, None, None, None)

    @property
    def requests(self) -> int:
        return len(self.kv_indptr) - 1 if self.is_ragged else len(self.q)

    @property
    def group(self) -> int:
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def is_plain(self) -> bool:
        """A score is a product times a scale, or masked."""
        return self.alibi_slopes is None and not self.options.has_softcap

    @property
    def window(self) -> tuple[int, int]:
        """The keys that a token sees to either side of its own."""
        left, right, tokens = self.options.left, self.options.right, self.q.shape[-3]
        return MAX_KEYS if left < 0 else left, tokens if right < 0 else min(right, tokens)

    def spans(self) -> Iterator[tuple[Any, Any]]:
        """Each request's index into q and into k. Reads device memory."""
        if not self.is_ragged:
            return ((request, request) for request in range(self.requests))
        host = self.batch.on_host()
        tokens, keys = host.q_indptr.tolist(), host.kv_indptr.tolist()
        return zip(map(slice, tokens, tokens[1:]), map(slice, keys, keys[1:]), strict=True)


TENSORS = Operands._fields[:-1]


def named(tensors: Tensors, *options: Any) -> Operands:
    return Operands._make((*tensors, Options(*options)))
