"""Quantised tensors: the bytes and their scale."""

from dataclasses import dataclass

import torch

FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_fnuz": torch.float8_e4m3fnuz}
FP8_DTYPES = tuple(FORMATS.values())


@dataclass(frozen=True, slots=True, eq=False)
class Quantized:
    """A tensor whose real values are `data * scale`. It wraps both, and copies neither.

    Attributes:
        data: float8_e4m3fn or float8_e4m3fnuz. The dtype decides the format, never the device.
        scale: float32 with one element, on the same device. Kernels read it at every launch.
    """

    data: torch.Tensor
    scale: torch.Tensor


def fp8_flavour(dtype: torch.dtype) -> str:
    """The name by which the codecs know an FP8 dtype."""
    return str(dtype).removeprefix("torch.float8_")
