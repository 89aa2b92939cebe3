"""Where each format keeps its codes and scales: loads and stores of rows, for Triton kernels.

Pointers and `live` are `[rows, 1]`, and values are float32 `[rows, width]`. FP8's scale may be one
pointer, and `live` may have the shape of the values if each is stored on its own.
"""

import triton
import triton.language as tl

from foveal.backends.common import codec
from foveal.cache import formats

_MX_BLOCK = tl.constexpr(formats.MX_BLOCK)
_LATENT = tl.constexpr(formats.RECORD_LATENT)
_GROUP = tl.constexpr(formats.RECORD_GROUP)
_ROPE = tl.constexpr(formats.ROPE)
_ROPE_AT = tl.constexpr(formats.RECORD_ROPE_AT)


@triton.jit
def _load(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows + tl.arange(0, WIDTH)[None, :], live, 0)


@triton.jit
def _store(rows: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """`x` may have any axes after its rows."""
    WIDTH: tl.constexpr = x.numel // x.shape[0]
    tl.store(rows + tl.arange(0, WIDTH)[None, :], tl.reshape(x, [x.shape[0], WIDTH]), live)


@triton.jit
def _load_words(
    rows: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """Little-endian integers as int32. They travel as bytes, since a record may start anywhere."""
    octets = tl.reshape(_load(rows, live, COUNT * BYTES), [rows.shape[0], COUNT, BYTES])
    return tl.sum(octets.to(tl.int32) << (8 * tl.arange(0, BYTES))[None, None, :], 2)


@triton.jit
def _store_words(rows: tl.tensor, words: tl.tensor, live: tl.tensor, BYTES: tl.constexpr) -> None:
    octets = words.to(tl.int32)[:, :, None] >> (8 * tl.arange(0, BYTES))[None, None, :]
    _store(rows, octets.to(tl.uint8), live)


@triton.jit
def load_floats(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows + tl.arange(0, WIDTH)[None, :], live, 0.0).to(tl.float32)


@triton.jit
def store_floats(rows: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    _store(rows, codec.encode_float(x, rows.dtype.element_ty), live)


@triton.jit
def load_values(
    data: tl.tensor, scale: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """For any format but the record. An MXFP4 row is one block."""
    if FORMAT == "mxfp4":
        x = codec.decode_mxfp4(_load(data, live, WIDTH // 2), _load(scale, live, 1))
    elif FORMAT == "fp8" or FORMAT == "fp8_fnuz":
        x = codec.decode_fp8(_load(data, live, WIDTH), "e4m3fn" if FORMAT == "fp8" else "e4m3fnuz")
        x = x.to(tl.float32) * tl.load(scale)
    else:
        x = load_floats(data, live, WIDTH)
    return x


@triton.jit
def store_values(
    data: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """For any format but the record. MXFP4 writes its scales, and FP8 reads its scale."""
    if FORMAT == "mxfp4":
        blocks = tl.reshape(x, [x.shape[0], x.shape[1] // _MX_BLOCK, _MX_BLOCK])
        packed, scales = codec.encode_mxfp4(blocks, RULE)
        _store(data, packed, live)
        _store(scale, scales, live)
    elif FORMAT == "fp8" or FORMAT == "fp8_fnuz":
        scaled = tl.div_rn(x, tl.load(scale))
        _store(data, codec.encode_fp8(scaled, "e4m3fn" if FORMAT == "fp8" else "e4m3fnuz"), live)
    else:
        store_floats(data, x, live)


@triton.jit
def load_record(data: tl.tensor, live: tl.tensor) -> tuple:
    """The latent and RoPE parts."""
    ROWS: tl.constexpr = data.shape[0]
    codes = tl.reshape(_load(data, live, _LATENT), [ROWS, _LATENT // _GROUP, _GROUP])
    scales = _load_words(data + _LATENT, live, _LATENT // _GROUP, 4).to(tl.float32, bitcast=True)
    latent = codec.decode_fp8(codes, "e4m3fn").to(tl.float32) * scales[:, :, None]
    rope = _load_words(data + _ROPE_AT, live, _ROPE, 2) << 16
    return tl.reshape(latent, [ROWS, _LATENT]), rope.to(tl.float32, bitcast=True)


@triton.jit
def store_record(
    data: tl.tensor, latent: tl.tensor, rope: tl.tensor, live: tl.tensor, RULE: tl.constexpr
) -> None:
    groups = tl.reshape(latent, [latent.shape[0], _LATENT // _GROUP, _GROUP])
    codes, scales = codec.encode_fp8_groups(groups, RULE)
    _store(data, codes, live)
    _store_words(data + _LATENT, scales.to(tl.int32, bitcast=True), live, 4)
    halves = codec.encode_float(rope, tl.bfloat16).to(tl.int16, bitcast=True)
    _store_words(data + _ROPE_AT, halves, live, 2)
