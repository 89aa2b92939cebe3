"""AITER's quantisation calls."""

import torch

from foveal._runtime.checks import check_output, check_type
from foveal.cache.formats import FP8, FP8_DTYPES, FP8_FNUZ, Quantized
from foveal.cache.quantize import quantize
from foveal.compat._errors import in_callers_words

_NAMES = {"x": "input", "out.data": "out", "out.scale": "scale"}
_FORMAT_OF = {format.dtypes[0]: format.name for format in (FP8, FP8_FNUZ)}


def dynamic_per_tensor_quant(out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor) -> None:
    """Overwrite the FP8 tensor `out` and the float32 `scale`, as `foveal.quantize` does."""
    if getattr(out, "dtype", None) not in _FORMAT_OF:
        check_type("input", input, torch.Tensor, "pass the values to quantise")
        check_output("out", out, FP8_DTYPES, input.device)
    try:
        quantize(input, _FORMAT_OF[out.dtype], out=Quantized(out, scale))
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _NAMES) from None
