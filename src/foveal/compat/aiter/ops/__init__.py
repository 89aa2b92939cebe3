"""`aiter.ops`."""

from foveal.compat.aiter.ops import triton

__all__ = ["triton"]
