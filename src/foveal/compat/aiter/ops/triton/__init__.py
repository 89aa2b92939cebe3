"""`aiter.ops.triton`."""

from foveal.compat.aiter.ops.triton import attention, mha, mha_v3, unified_attention, utils

__all__ = ["attention", "mha", "mha_v3", "unified_attention", "utils"]
