"""`aiter.ops.triton.attention.fp8_mqa_logits`."""

import torch

from foveal.compat._arguments import as_bool, with_unit_stride
from foveal.compat._indexer import ragged_logits

__all__ = ["fp8_mqa_logits"]

_NAMES = {
    "q": "Q",
    "k.data": "KV",
    "k.scale": "kv_scales",
    "weights": "weights",
    "starts": "cu_starts",
    "ends": "cu_ends",
}


def fp8_mqa_logits(
    Q: torch.Tensor,
    KV: torch.Tensor,
    kv_scales: torch.Tensor,
    weights: torch.Tensor,
    cu_starts: torch.Tensor,
    cu_ends: torch.Tensor,
    clean_logits: bool = True,
) -> torch.Tensor:
    """`foveal.indexer_logits` of Q `[M, H, D]` over KV `[N, D]`, as float32 `[M, N]`.

    A Q or a KV whose last axis is strided is copied, and so are weights in 16 bits.
    """
    clean_logits = as_bool("clean_logits", clean_logits)
    inputs = with_unit_stride(Q), with_unit_stride(KV), kv_scales, weights, cu_starts, cu_ends
    return ragged_logits(inputs, _NAMES, clean_logits)
