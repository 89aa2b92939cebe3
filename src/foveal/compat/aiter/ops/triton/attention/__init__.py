"""`aiter.ops.triton.attention`."""

from foveal.compat.aiter.ops.triton.attention import (
    fp8_mqa_logits,
    mha,
    mha_v3,
    mla,
    pa_mqa_logits,
    sparse_mla,
    unified_attention,
)

__all__ = [
    "fp8_mqa_logits",
    "mha",
    "mha_v3",
    "mla",
    "pa_mqa_logits",
    "sparse_mla",
    "unified_attention",
]
