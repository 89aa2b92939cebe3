"""Gathers in PyTorch that are safe whatever their indices hold."""

import torch

from foveal.formats import FP8_DTYPES


def rows_or_nan(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`x[indices]` of a floating-point `x`, with NaN for an index outside it."""
    if not len(x):
        return torch.full((*indices.shape, *x.shape[1:]), torch.nan, device=x.device).to(x.dtype)
    inside = indices.clamp(0, len(x) - 1)
    is_outside = (inside != indices).reshape(*indices.shape, *(1,) * (x.ndim - 1))
    if x.dtype not in FP8_DTYPES:
        return x[inside].masked_fill_(is_outside, torch.nan)
    nan = 0x7F if x.dtype == torch.float8_e4m3fn else 0x80  # PyTorch cannot mask FP8 itself
    return x.view(torch.uint8)[inside].masked_fill_(is_outside, nan).view(x.dtype)
