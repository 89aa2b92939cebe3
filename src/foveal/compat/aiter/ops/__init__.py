"""`aiter.ops`."""

from foveal.compat.aiter.ops import attention, cache, enum, mha, quant, topk, triton

__all__ = ["attention", "cache", "enum", "mha", "quant", "topk", "triton"]
