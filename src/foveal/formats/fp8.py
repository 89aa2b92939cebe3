"""The formats "fp8" and "fp8_fnuz": e4m3 codes, with a descale for the tensor or for each KV head.

The other formats with e4m3 codes share the reference arithmetic here.
"""

from typing import Any

import torch

from foveal.formats.base import LEAST_SCALE, Format, Traits, decode_e8m0, e8m0_scale
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def fp8_flavour(dtype: torch.dtype) -> str:
    """The name by which kernels know an FP8 dtype: "e4m3fn" or "e4m3fnuz"."""
    return str(dtype).removeprefix("torch.float8_")


def encode_fp8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round float32 to uint8 codes: to nearest, ties to even, saturating, with one code for NaN."""
    limit, nan = torch.finfo(dtype).max, 0x7F if dtype == torch.float8_e4m3fn else 0x80
    return x.clamp(-limit, limit).to(dtype).view(torch.uint8).masked_fill(x.isnan(), nan)


def fp8_scale(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scale that gives `amax` the largest code."""
    # The divisor is a tensor, since on a GPU PyTorch multiplies by the reciprocal of a number.
    return (amax / amax.new_full((), torch.finfo(dtype).max)).clamp_min(LEAST_SCALE)


def tensor_scale(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scale of a whole tensor. Later appends keep it, so a tensor of zeros gets 1."""
    return torch.where(amax > 0, fp8_scale(amax, dtype), 1.0)


def group_scales(amax: torch.Tensor, rule: str | None) -> torch.Tensor:
    """The float32 scales of groups of e4m3fn codes. The rule "ceil" makes them powers of two."""
    if rule == "ceil":
        return decode_e8m0(e8m0_scale(amax, 448, rule).clamp_min(1).to(torch.uint8))
    return fp8_scale(amax, torch.float8_e4m3fn)


def _broadcast(scale: torch.Tensor) -> torch.Tensor:
    """The scale as a factor for `[..., KV heads, head dim]`."""
    return scale.reshape(()) if scale.numel() == 1 else scale[:, None]


class Fp8(Format):
    scale_dtypes = (torch.float32,)

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        # Every e4m3 value is exact in float16.
        traits = Traits(fp8_flavour(dtype), bits=8, matmul=torch.float16, scales="tensor")
        super().__init__(name, (dtype,), traits)
        self.named_by = dtype

    def allocate(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return new_tensor(x, x.shape, self.dtypes[0]), new_tensor(x, (1,), torch.float32)

    def check(self, name: str, data: torch.Tensor, scale: Any, has_heads: bool) -> None:
        heads = data.shape[-2] if has_heads and data.ndim > 1 else 1
        checks.check_scale(f"{name}.scale", scale, data.device, heads)

    def encode(self, x: torch.Tensor, scale: Any, rule: str | None) -> tuple[torch.Tensor, None]:
        return encode_fp8(x / _broadcast(scale), self.dtypes[0]), None

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        return codes.view(self.dtypes[0]).float().double() * _broadcast(scale.double())


FP8 = Fp8("fp8", torch.float8_e4m3fn)
FP8_FNUZ = Fp8("fp8_fnuz", torch.float8_e4m3fnuz)
