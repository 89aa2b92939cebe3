"""AITER's quantisation calls."""

import torch

from foveal._runtime.checks import check_tensor
from foveal.cache.formats import FORMATS, FP8_DTYPES, Quantized
from foveal.cache.quantize import quantize

_FORMAT_OF = {dtype: name for name, dtype in FORMATS.items()}


def dynamic_per_tensor_quant(out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor) -> None:
    """Overwrite the FP8 tensor `out` and the float32 `scale`, as `foveal.quantize` does."""
    check_tensor("out", out, FP8_DTYPES)
    quantize(input, _FORMAT_OF[out.dtype], out=Quantized(out, scale))
