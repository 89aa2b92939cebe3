"""FlashAttention-2's attention over a KV cache."""

from foveal.compat.flash_attn.flash_attn_interface import flash_attn_with_kvcache

__all__ = ["flash_attn_with_kvcache"]
