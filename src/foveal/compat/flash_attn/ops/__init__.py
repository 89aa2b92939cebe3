"""`flash_attn.ops`."""

from foveal.compat.flash_attn.ops import triton

__all__ = ["triton"]
