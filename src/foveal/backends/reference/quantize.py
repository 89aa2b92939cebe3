"""`quantize` and `dequantize` in plain PyTorch, through each format's reference codec."""

import torch

from foveal import formats
from foveal.formats.base import finite_size
from foveal.formats.fp8 import encode_fp8, tensor_scale
from foveal.formats.half import encode_float
from foveal.formats.int4 import calibrated, restored
from foveal.ops.quantize import Dequantize, Quantize
from foveal.runtime.arguments import pointer_dtype


def _quantize_per_tensor(x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor) -> None:
    x = x.float()
    amax = torch.cat([finite_size(x).flatten(), x.new_zeros(1)]).max()
    found = tensor_scale(amax, data.dtype)
    data.view(torch.uint8).copy_(encode_fp8(x / found, data.dtype))
    scale.copy_(found)


def quantize(call: Quantize) -> None:
    x, data, scale, format, rule, calibration = call
    if (found := formats.format_of(data, format)).is_fp8:
        _quantize_per_tensor(x, data, scale)
        return
    parts = found.split("out", data, scale, x.shape[-1] if x.ndim else 1)
    encoded = found.encode(calibrated(x.float(), calibration).contiguous(), None, rule)
    for part, new in zip(parts, encoded, strict=True):
        if new is not None:
            part.view(pointer_dtype(part)).copy_(new)


def dequantize(call: Dequantize) -> None:
    data, scale, out, format, calibration = call
    found = formats.format_of(data, format)
    values = found.decode(*found.split("x", data, scale, out.shape[-1] if out.ndim else 1))
    out.copy_(encode_float(restored(values.float(), calibration), out.dtype))
