"""The older path of `aiter.ops.triton.attention.unified_attention`, which vLLM imports."""

from foveal.compat.aiter.ops.triton.attention.unified_attention import unified_attention

__all__ = ["unified_attention"]
