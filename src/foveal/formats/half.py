"""The formats "bf16" and "fp16": plain 16-bit tensors."""

from typing import Any

import torch

from foveal.formats.base import Format, Traits, from_bytes

_NAN_BITS = {torch.bfloat16: 0x7FC0, torch.float16: 0x7E00, torch.float32: 0x7FC00000}


def encode_float(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round float32 to `dtype`, with one code for NaN, on which devices otherwise differ."""
    bits = x.to(dtype).view(torch.int32 if dtype == torch.float32 else torch.int16)
    return bits.masked_fill(x.isnan(), _NAN_BITS[dtype]).view(dtype)


class Half(Format):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__(name, (dtype,), Traits("float", bits=16, matmul=dtype))
        self.named_by = dtype

    def encode(self, x: torch.Tensor, scale: Any, rule: str | None) -> tuple[torch.Tensor, None]:
        return encode_float(x, self.dtypes[0]), None

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        return (from_bytes(codes, self.dtypes[0]) if codes.dtype == torch.uint8 else codes).double()


BF16 = Half("bf16", torch.bfloat16)
FP16 = Half("fp16", torch.float16)
