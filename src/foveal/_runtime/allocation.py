"""The allocation of results, which is much of a call's time on the host."""

from collections.abc import Sequence

import torch


def new_tensor(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`like.new_empty`, which parses separate sizes in half the time that a `torch.Size` takes."""
    return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)
