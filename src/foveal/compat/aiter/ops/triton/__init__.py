"""`aiter.ops.triton`."""

from foveal.compat.aiter.ops.triton import attention, unified_attention, utils

__all__ = ["attention", "unified_attention", "utils"]
