"""Views of the indexer's pages, whose codes are in key order or "preshuffled".

A preshuffled page holds its codes in tiles of 16 keys x 16 columns. Its scales are in key order.
"""

from typing import NamedTuple

import torch

from foveal.compat.aiter import dtypes
from foveal.formats import FP8_DTYPES
from foveal.runtime.checks import check_shape, check_tensor

_TILE = 16
_SCALE_BYTES = 4
_Index = tuple[torch.Tensor, ...]


class Pages(NamedTuple):
    """Views of one cache. Without preshuffling, a tile is one whole key."""

    codes: torch.Tensor  # uint8 [pages, tiles of keys, keys of a tile, tiles of columns, columns]
    scales: torch.Tensor  # float32 [pages, page_size]
    dtype: torch.dtype  # of the codes

    def places(self, slots: torch.Tensor) -> tuple[_Index, _Index]:
        """The indices into `codes` and into `scales` of slots that lie inside the cache."""
        page_size, tile = self.scales.shape[1], self.codes.shape[2]
        page, key = slots // page_size, slots % page_size
        return (page, key // tile, key % tile), (page, key)

    def keys(self, pages: torch.Tensor | slice) -> torch.Tensor:
        """Those pages' codes as FP8 `[pages, page_size, size]`, which may be a copy."""
        return self.codes[pages].flatten(3).flatten(1, 2).view(self.dtype)


def pages_of(name: str, cache: torch.Tensor, size: int, preshuffle: bool) -> Pages:
    """`cache` is `[pages, page_size, size + 4]`, with or without an axis of one head."""
    check_tensor(name, cache, (torch.uint8, *FP8_DTYPES))
    width = size + _SCALE_BYTES
    shapes = ("pages", "page_size", width), ("pages", "page_size", 1, width)
    check_shape(name, cache, *shapes, remedy=f"pass pages of keys of {size} codes and a scale")
    page_size = cache.shape[1]
    tile = (_TILE, _TILE) if preshuffle else (1, size)
    if not page_size or not size or page_size % tile[0] or size % tile[1] or size % _SCALE_BYTES:
        raise ValueError(
            f"{name} has shape {list(cache.shape)}; pass keys whose size 4 divides, and if they are"
            f" preshuffled, multiples of {_TILE} for both the page size and that size"
        )
    is_aligned = not (cache.stride(0) % _SCALE_BYTES or cache.storage_offset() % _SCALE_BYTES)
    if not (is_aligned and cache[:1].is_contiguous()):
        raise ValueError(
            f"{name} has strides {cache.stride()} and offset {cache.storage_offset()}; pass"
            " contiguous pages that start at multiples of 4 bytes"
        )
    octets = cache.view(torch.uint8).flatten(1)
    codes, scales = octets[:, : page_size * size], octets[:, page_size * size :]
    tiles = codes.unflatten(1, (page_size // tile[0], size // tile[1], *tile)).transpose(2, 3)
    dtype = dtypes.fp8 if cache.dtype == torch.uint8 else cache.dtype
    return Pages(tiles, scales.view(torch.float32), dtype)
