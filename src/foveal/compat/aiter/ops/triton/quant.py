"""`aiter.ops.triton.quant`."""

import torch

from foveal.compat.aiter.ops import quant
from foveal.compat.aiter.utility import fp4_utils

__all__ = [
    "dynamic_mxfp4_quant",
    "dynamic_per_tensor_quant_fp8_i8",
    "dynamic_per_token_quant_fp8_i8",
    "static_per_tensor_quant_fp8_i8",
]


def dynamic_mxfp4_quant(
    x: torch.Tensor, scaling_mode: str = "even"
) -> tuple[torch.Tensor, torch.Tensor]:
    """`fp4_utils.dynamic_mxfp4_quant`, with both results as uint8."""
    data, scale = fp4_utils.dynamic_mxfp4_quant(x, scaling_mode)
    return data.view(torch.uint8), scale.view(torch.uint8)


def dynamic_per_tensor_quant_fp8_i8(
    qx: torch.Tensor, x_in: torch.Tensor, scale_out: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`dynamic_per_tensor_quant`, which returns what it wrote."""
    quant.dynamic_per_tensor_quant(qx, x_in, scale_out)
    return qx, scale_out


def dynamic_per_token_quant_fp8_i8(
    qx: torch.Tensor, x_in: torch.Tensor, scale_out: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`dynamic_per_token_scaled_quant`, which returns what it wrote."""
    quant.dynamic_per_token_scaled_quant(qx, x_in, scale_out)
    return qx, scale_out


def static_per_tensor_quant_fp8_i8(
    qx: torch.Tensor, x_in: torch.Tensor, scale_in: torch.Tensor
) -> torch.Tensor:
    """`static_per_tensor_quant`, which returns what it wrote."""
    quant.static_per_tensor_quant(qx, x_in, scale_in)
    return qx
