"""Sparse MLA's keys: each token is a request, whose table lists the slots that it selects."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.paged_kv import Requests
from foveal.runtime.arguments import View, divisor, strided


class Selection(NamedTuple):
    """The last tensors of the op."""

    indices: torch.Tensor  # [tokens, k]
    lengths: torch.Tensor | None  # [tokens / sharing]
    max_logits: torch.Tensor | None  # [tokens, heads], to be written

    def row_lengths(self, sharing: int) -> torch.Tensor:
        tokens, k = self.indices.shape
        if self.lengths is None:
            return self.indices.new_full((tokens,), k)
        return self.lengths.clamp(0, k).repeat_interleave(sharing)

    def for_kernel(
        self, first_slot: int, kv: torch.Tensor, sharing: int
    ) -> tuple[Requests, View | None]:
        """The requests, and where their largest scores go. `kv` is as `as_pool` gives it."""
        table, lengths, peaks = (strided(first_slot + nth, x) for nth, x in enumerate(self))
        (pages, page_size, _, _), (tokens, k) = kv.shape, self.indices.shape
        requests = Requests(
            None, None, lengths, table, None, tokens, k, tl.constexpr(1),
            pool=pages * page_size,
            pool_page=None if page_size == 1 else divisor(page_size),
            sharing=None if lengths is None else divisor(sharing),
        )  # fmt: skip
        return requests, peaks


def as_pool(*parts: torch.Tensor | None) -> list[Any]:
    """A cache's parts with all four axes, in pages of one token if all their strides allow that.

    Kernels then need no division to find a slot.
    """
    found = [x if x is None or x.ndim != 2 else x.unsqueeze(1) for x in parts]
    found = [x if x is None or x.ndim == 4 else x.unsqueeze(2) for x in found]
    if all(x is None or _is_evenly_spaced(x) for x in found):
        return [x if x is None else x.flatten(0, 1).unsqueeze(1) for x in found]
    return found


def _is_evenly_spaced(x: torch.Tensor) -> bool:
    return min(x.shape[:2]) <= 1 or x.stride(0) == x.shape[1] * x.stride(1)
