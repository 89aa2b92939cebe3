"""`aiter.utility`."""

from foveal.compat.aiter.utility import fp4_utils

__all__ = ["fp4_utils"]
