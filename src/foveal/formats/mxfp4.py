"""The format "mxfp4": two e2m1 codes in a byte, and a tensor with an e8m0 scale for each 32."""

from typing import Any

import torch

from foveal.formats.base import Format, Traits, decode_e8m0, e8m0_scale, finite_size

MX_BLOCK = 32


def decode_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Bytes `[..., n]` as the unscaled float32 values `[..., 2 n]` of their nibbles."""
    packed = packed.view(torch.uint8)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(torch.int16)
    # Moved into a float16, the fields keep their exponent's bias; the product removes it.
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14


class Mxfp4(Format):
    scale_dtypes = (torch.uint8, torch.float8_e8m0fnu)
    scale_rules = ("ceil", "even")
    named_by = torch.float4_e2m1fn_x2

    def encode(
        self, x: torch.Tensor, scale: Any, rule: str | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = x.unflatten(-1, (x.shape[-1] // MX_BLOCK, MX_BLOCK))
        has_nan = blocks.isnan().any(-1, keepdim=True)
        amax = finite_size(blocks).amax(-1, keepdim=True)
        scales = e8m0_scale(amax, 6, rule).clamp_min(0).to(torch.uint8)
        size, codes = blocks.abs() / decode_e8m0(scales), blocks.signbit().to(torch.uint8) << 3
        # A magnitude's code counts the midpoints that it passes. A tie goes to the even code.
        for below, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
            codes += size >= tie if below % 2 else size > tie
        codes = codes.masked_fill(has_nan, 0).flatten(-2)
        packed = codes[..., 0::2] | codes[..., 1::2] << 4
        return packed, scales.masked_fill(has_nan, 255).squeeze(-1)

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        scales = decode_e8m0(scale).double().repeat_interleave(MX_BLOCK, -1)
        return decode_e2m1(codes).double() * scales


MXFP4 = Mxfp4(
    "mxfp4",
    (torch.uint8, torch.float4_e2m1fn_x2),
    Traits(
        "e2m1",
        bits=4,
        matmul=torch.bfloat16,
        scales="apart",
        scale_type="e8m0",
        scale_group=MX_BLOCK,
    ),
)
