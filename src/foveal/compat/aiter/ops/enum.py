"""`aiter.ops.enum`."""

from enum import IntEnum

__all__ = ["MlaVersion", "QuantType"]


class MlaVersion(IntEnum):
    """The layout of an MLA cache. Foveal reads `V32`."""

    V32 = 0
    V40 = 1


class QuantType(IntEnum):
    """The values that share a scale. Engines name every member, whichever they use."""

    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
