"""`aiter.ops.enum`."""

from foveal.compat.aiter._enums import MlaVersion, QuantType

__all__ = ["MlaVersion", "QuantType"]
