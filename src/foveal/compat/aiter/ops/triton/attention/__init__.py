"""`aiter.ops.triton.attention`."""

from foveal.compat.aiter.ops.triton.attention import unified_attention

__all__ = ["unified_attention"]
