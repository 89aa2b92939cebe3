"""`aiter.ops.triton.attention`."""

from foveal.compat.aiter.ops.triton.attention import mha, mha_v3, unified_attention

__all__ = ["mha", "mha_v3", "unified_attention"]
