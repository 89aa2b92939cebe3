"""Each format's decoder in plain PyTorch: the specification of the bytes."""

import torch

from foveal.cache.formats import (
    FP8,
    MX_BLOCK,
    MXFP4,
    RECORD,
    RECORD_GROUP,
    RECORD_LATENT,
    RECORD_ROPE_AT,
    Format,
)


def _reinterpret(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes as a wider type. The copy aligns them."""
    wide = data.new_empty((*data.shape[:-1], data.shape[-1] // dtype.itemsize), dtype=dtype)
    wide.view(torch.uint8).copy_(data)
    return wide


def decode_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Bytes `[..., n]` as the unscaled float32 values `[..., 2 n]` of their nibbles."""
    packed = packed.view(torch.uint8)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(torch.int16)
    # Moved into a float16, the fields keep their exponent's bias; the product removes it.
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14


def decode_e8m0(codes: torch.Tensor) -> torch.Tensor:
    """Scale bytes as float32. Byte 0 is 2**-127, which is subnormal, and 255 is NaN."""
    codes = codes.view(torch.uint8).int()
    return (codes << 23 | ((codes == 0) | (codes == 255)).int() << 22).view(torch.float32)


def decode(format: Format, data: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    """The exact values `[..., width]`, as float64.

    `data` has one of the format's dtypes, or is a uint8 view of one. `scale` has one element for
    FP8, is `[..., blocks]` for MXFP4, and is None otherwise.
    """
    if format is RECORD:
        data = data.view(torch.uint8)
        codes = data[..., :RECORD_LATENT].view(FP8.dtypes[0]).float().double()
        scales = _reinterpret(data[..., RECORD_LATENT:RECORD_ROPE_AT], torch.float32).double()
        rope = _reinterpret(data[..., RECORD_ROPE_AT:], torch.bfloat16).double()
        return torch.cat([codes * scales.repeat_interleave(RECORD_GROUP, -1), rope], -1)
    if format.is_half:
        is_bytes = data.dtype == torch.uint8
        return (_reinterpret(data, format.dtypes[0]) if is_bytes else data).double()
    if scale is None:
        raise TypeError(f"scale is None, but {format.name} has one")
    if format is MXFP4:
        scales = decode_e8m0(scale).double().repeat_interleave(MX_BLOCK, -1)
        return decode_e2m1(data).double() * scales
    return data.view(format.dtypes[0]).float().double() * scale.double().reshape(())
