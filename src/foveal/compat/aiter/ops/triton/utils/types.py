"""`aiter.ops.triton.utils.types`."""

from foveal.compat.aiter.dtypes import fp8 as e4m3_dtype

__all__ = ["e4m3_dtype"]
