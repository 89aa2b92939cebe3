"""Each format's encoder and decoder in plain PyTorch: the specification of the bytes."""

import math

import torch

from foveal.cache.formats import (
    FP8,
    INDEXER_LEAST_AMAX,
    MX_BLOCK,
    MXFP4,
    RECORD,
    RECORD_GROUP,
    RECORD_LATENT,
    RECORD_ROPE_AT,
    Format,
)

_LEAST_SCALE = 2.0**-126  # zeros must not be divided by zero
_NAN_BITS = {torch.bfloat16: 0x7FC0, torch.float16: 0x7E00, torch.float32: 0x7FC00000}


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


def encode_float(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float32 rounded to `dtype`, with one code for NaN, on which devices otherwise differ."""
    bits = x.to(dtype).view(torch.int32 if dtype == torch.float32 else torch.int16)
    return bits.masked_fill(x.isnan(), _NAN_BITS[dtype]).view(dtype)


def encode_fp8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float32 as uint8 codes: to nearest, ties to even, saturating, with one code for NaN."""
    limit, nan = torch.finfo(dtype).max, 0x7F if dtype == torch.float8_e4m3fn else 0x80
    return x.clamp(-limit, limit).to(dtype).view(torch.uint8).masked_fill(x.isnan(), nan)


def finite_size(x: torch.Tensor) -> torch.Tensor:
    """The magnitudes from which scales are chosen: NaN and infinities count as 0."""
    return x.abs().nan_to_num(nan=0.0, posinf=0.0)


def fp8_scale(largest: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scale that gives `largest` the largest code."""
    # On a GPU, PyTorch would multiply by the reciprocal of a Python number.
    return (largest / largest.new_full((), torch.finfo(dtype).max)).clamp_min(_LEAST_SCALE)


def tensor_scale(largest: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For a whole tensor. Later appends keep it, so zeros, which any scale suits, get 1."""
    return torch.where(largest > 0, fp8_scale(largest, dtype), 1.0)


def _power_of_two(largest: torch.Tensor, limit: float, rule: str | None) -> torch.Tensor:
    """The e8m0 code of the scale that brings `largest` near `limit`. It may be negative."""
    fraction, exponent = torch.frexp(largest.clamp_min(_LEAST_SCALE))
    limit_fraction, limit_exponent = math.frexp(limit)
    rounds_up = fraction > limit_fraction if rule == "ceil" else fraction >= 1.75 / 2
    return exponent - limit_exponent + rounds_up + 127


def _encode_mxfp4(x: torch.Tensor, rule: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.unflatten(-1, (x.shape[-1] // MX_BLOCK, MX_BLOCK))
    has_nan = blocks.isnan().any(-1, keepdim=True)
    largest = finite_size(blocks).amax(-1, keepdim=True)
    scales = _power_of_two(largest, 6, rule).clamp_min(0).to(torch.uint8)
    size, codes = blocks.abs() / decode_e8m0(scales), blocks.signbit().to(torch.uint8) << 3
    for below, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
        codes += size >= tie if below % 2 else size > tie
    codes = codes.masked_fill(has_nan, 0).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales.masked_fill(has_nan, 255).squeeze(-1)


def _group_scales(largest: torch.Tensor, rule: str | None) -> torch.Tensor:
    """The float32 scales of groups of e4m3fn codes."""
    if rule == "ceil":
        return decode_e8m0(_power_of_two(largest, 448, rule).clamp_min(1).to(torch.uint8))
    return fp8_scale(largest, FP8.dtypes[0])


def _encode_record(x: torch.Tensor, rule: str | None) -> torch.Tensor:
    groups = x[..., :RECORD_LATENT].unflatten(-1, (RECORD_LATENT // RECORD_GROUP, RECORD_GROUP))
    scales = _group_scales(finite_size(groups).amax(-1), rule)
    codes = encode_fp8(groups / scales.unsqueeze(-1), FP8.dtypes[0]).flatten(-2)
    rope = encode_float(x[..., RECORD_LATENT:], torch.bfloat16)
    return torch.cat([codes, scales.view(torch.uint8), rope.view(torch.uint8)], -1)


def encode_indexer_keys(x: torch.Tensor, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of the keys' codes, `[..., size]`, and of their scales, `[..., 4]`."""
    x = x.float()
    scales = _group_scales(finite_size(x).amax(-1).clamp_min(INDEXER_LEAST_AMAX), rule)
    octets = scales.flatten().view(torch.uint8).view(*scales.shape, scales.itemsize)
    return encode_fp8(x / scales.unsqueeze(-1), FP8.dtypes[0]), octets


def decode_indexer_keys(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Those bytes as float32."""
    return codes.view(FP8.dtypes[0]).float() * _reinterpret(scales, torch.float32)


def encode(
    format: Format, x: torch.Tensor, scale: torch.Tensor | None, rule: str | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data for `x`, as uint8 unless it has 16 bits, and MXFP4's uint8 scales or None.

    Only FP8 reads `scale`, and only the formats that choose scales read `rule`.
    """
    x = x.float().contiguous()
    if format is MXFP4:
        return _encode_mxfp4(x, rule)
    if format is RECORD:
        return _encode_record(x, rule), None
    if format.is_half:
        return encode_float(x, format.dtypes[0]), None
    if scale is None:
        raise TypeError(f"scale is None, but {format.name} has one")
    return encode_fp8(x / scale.reshape(()), format.dtypes[0]), None
