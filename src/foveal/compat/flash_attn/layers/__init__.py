"""`flash_attn.layers`."""

from foveal.compat.flash_attn.layers import rotary

__all__ = ["rotary"]
