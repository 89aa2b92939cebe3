"""The older path of `aiter.ops.triton.attention.mha`."""

from foveal.compat.aiter.ops.triton.attention.mha import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
