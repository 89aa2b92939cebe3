"""The older path of `aiter.ops.triton.attention.mha_v3`."""

from foveal.compat.aiter.ops.triton.attention.mha_v3 import (
    flash_attn_fp8_func,
    flash_attn_varlen_fp8_func,
)

__all__ = ["flash_attn_fp8_func", "flash_attn_varlen_fp8_func"]
