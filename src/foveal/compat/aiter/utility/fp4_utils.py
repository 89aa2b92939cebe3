"""`aiter.utility.fp4_utils`."""

import torch

from foveal.compat._arguments import unsupported
from foveal.compat.aiter._codes import mxfp4, shuffled
from foveal.formats.mxfp4 import MXFP4, decode_e2m1, decode_e8m0
from foveal.runtime.autograd import sources_of, tie
from foveal.runtime.checks import check_shape, check_tensor

__all__ = ["dynamic_mxfp4_quant", "e8m0_shuffle", "e8m0_to_f32", "mxfp4_to_f32"]


def dynamic_mxfp4_quant(
    x: torch.Tensor, scaling_mode: str = "even", shuffle: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """`foveal.quantize` of `[M, N]` as fp4x2 `[M, N / 2]` and e8m0 scales `[M, N / 32]`."""
    if scaling_mode != "even":
        raise unsupported("scaling_mode", scaling_mode, "pass 'even', or call foveal.quantize")
    return mxfp4(x, "even", shuffle)


def e8m0_shuffle(scale: torch.Tensor | None) -> torch.Tensor | None:
    """Scales `[M, n]` in the order of AITER's GEMMs. Float32 scales and None stay as they are."""
    if scale is None or getattr(scale, "dtype", None) == torch.float32:
        return scale
    check_tensor("scale", scale, MXFP4.scale_dtypes)
    check_shape("scale", scale, ["rows", "blocks"], remedy="flatten the leading axes")
    return shuffled(scale)


def mxfp4_to_f32(x: torch.Tensor) -> torch.Tensor:
    """Packed `[..., n]` as its unscaled float32 values `[..., 2 n]`."""
    check_tensor("x", x, MXFP4.dtypes)
    tie("dequantize", values := decode_e2m1(x), sources_of([x]))
    return values


def e8m0_to_f32(scale_e8m0_biased: torch.Tensor) -> torch.Tensor:
    """Scales as float32. Byte 0 is 2**-127, and 255 is NaN."""
    check_tensor("scale_e8m0_biased", scale_e8m0_biased, MXFP4.scale_dtypes)
    return decode_e8m0(scale_e8m0_biased)
