"""`flash_attn.ops.triton`."""

from foveal.compat.flash_attn.ops.triton import rotary

__all__ = ["rotary"]
