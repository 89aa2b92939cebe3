"""Quantisation in PyTorch, for AITER's forms that are none of Foveal's cache formats."""

from typing import cast

import torch
from torch.nn.functional import pad

from foveal.compat.aiter import dtypes
from foveal.formats import FLOAT_DTYPES, FP8_DTYPES, MX_BLOCK
from foveal.formats.base import finite_size
from foveal.formats.fp8 import encode_fp8
from foveal.ops.quantize import quantize
from foveal.runtime.checks import check_tensor

CODE_DTYPES = (*FP8_DTYPES, torch.int8)


def largest_of(rows: torch.Tensor) -> torch.Tensor:
    """Each row's largest finite magnitude, as float32 `[..., 1]`. An empty row has 0."""
    if not rows.shape[-1]:
        return rows.new_zeros(*rows.shape[:-1], 1, dtype=torch.float32)
    return finite_size(rows).amax(-1, keepdim=True).float()


def scale_for(
    largest: torch.Tensor, dtype: torch.dtype, limit: float | None = None
) -> torch.Tensor:
    """The scale that gives `largest` the code `limit`, by default the largest. Zeros get 1."""
    if limit is None:
        limit = torch.iinfo(dtype).max if dtype == torch.int8 else torch.finfo(dtype).max
    scale = largest / largest.new_full((), limit)
    return scale.clamp_min(torch.finfo(torch.float32).tiny).masked_fill(largest == 0, 1)


def encode(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Float32 as the nearest codes, saturating. int8 has no NaN, and gets 0 for it."""
    if dtype == torch.int8:
        return x.nan_to_num().round().clamp(-128, 127).to(dtype)
    return encode_fp8(x, dtype).view(dtype)


def mxfp4(x: torch.Tensor, rule: str, shuffle: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """`[..., N]` as fp4x2 and e8m0 scales. The last block may be short."""
    check_tensor("x", x, FLOAT_DTYPES)
    if not x.ndim or x.shape[-1] % 2 or (shuffle and x.ndim != 2):
        raise ValueError(
            f"x has shape {list(x.shape)}; pass [rows, columns], with two columns for each byte"
        )
    columns = x.shape[-1]
    missing = -columns % MX_BLOCK
    result = quantize(pad(x, (0, missing)) if missing else x, "mxfp4", scale_rule=rule)
    data = result.data[..., : columns // 2].contiguous() if missing else result.data
    scale = cast(torch.Tensor, result.scale)
    return data.view(dtypes.fp4x2), (shuffled(scale) if shuffle else scale).view(dtypes.fp8_e8m0)


def shuffled(scale: torch.Tensor) -> torch.Tensor:
    """Scale bytes, padded to multiples of `[256, 8]`, in the tiles of 32 x 8 that AMD's GEMMs load.

    Within a tile, the place of `(row, column)` has these digits, the most significant first:
    `column % 4`, `row % 16`, `column // 4`, `row // 16`.
    """
    padded = pad(scale.view(torch.uint8), (0, -scale.shape[1] % 8, 0, -scale.shape[0] % 256))
    rows, columns = padded.shape
    digits = padded.reshape(rows // 32, 2, 16, columns // 8, 2, 4)
    return torch.einsum("rabcde->rcebda", digits).reshape(rows, columns).view(scale.dtype)
