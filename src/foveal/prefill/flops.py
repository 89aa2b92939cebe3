"""The work of flash attention for PyTorch's `FlopCounterMode`. As for SDPA, no mask lowers it."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula


def _flops(args: tuple[Any, ...], by_keys: int, by_values: int) -> int:
    """Of so many products that are as wide as the keys, and as the values."""
    q, v, q_indptr, kv_indptr = args[0], args[5], args[10], args[11]
    pairs = q.shape[:-2].numel() * v.shape[-3]
    if q_indptr is not None and not (q.is_meta or is_fake(q_indptr)):
        pairs = int((q_indptr.diff().long() * kv_indptr.diff()).sum())
    return 2 * pairs * q.shape[-2] * (by_keys * q.shape[-1] + by_values * v.shape[-1])


def register_flops() -> None:
    ops = torch.ops.foveal
    forward = [ops.flash_attention, ops.flash_attention_]
    register_flop_formula(forward, True)(lambda *args, **_: _flops(args, 1, 1))
    register_flop_formula(ops.flash_attention_backward, True)(lambda *args, **_: _flops(args, 3, 2))
