"""`aiter.ops.triton`."""

from foveal.compat.aiter.ops.triton import (
    attention,
    fp8_mqa_logits,
    mha,
    mha_v3,
    pa_mqa_logits,
    quant,
    unified_attention,
    utils,
)

__all__ = [
    "attention",
    "fp8_mqa_logits",
    "mha",
    "mha_v3",
    "pa_mqa_logits",
    "quant",
    "unified_attention",
    "utils",
]
