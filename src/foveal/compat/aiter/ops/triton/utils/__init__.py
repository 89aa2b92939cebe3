"""`aiter.ops.triton.utils`."""

from foveal.compat.aiter.ops.triton.utils import types

__all__ = ["types"]
