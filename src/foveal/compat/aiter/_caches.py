"""AITER's caches as Foveal reads them: `kv_cache_dtype`, MLA's latents and the indexer's pages."""

from typing import NamedTuple

import torch

from foveal.compat._arguments import check_axes, unsupported
from foveal.compat.aiter import dtypes
from foveal.formats import FP8_DTYPES, HALF_DTYPES, SCALE_BYTES, Quantized
from foveal.runtime.checks import check_scale, check_shape, check_tensor, check_type

_CACHE_DTYPES = {
    "auto": HALF_DTYPES,
    "fp8": (*FP8_DTYPES, torch.uint8),
    "fp8_e4m3": (*FP8_DTYPES, torch.uint8),
}


def typed(name: str, cache: torch.Tensor, kv_cache_dtype: str) -> torch.Tensor:
    """View a cache in 16 bits or FP8, as `kv_cache_dtype` says. uint8 holds `dtypes.fp8`."""
    if not isinstance(kv_cache_dtype, str) or kv_cache_dtype not in _CACHE_DTYPES:
        raise unsupported("kv_cache_dtype", kv_cache_dtype, f"pass one of {tuple(_CACHE_DTYPES)}")
    check_type(name, cache, torch.Tensor, "pass the cache")
    if cache.dtype not in _CACHE_DTYPES[kv_cache_dtype]:
        raise TypeError(
            f"{name} has dtype {cache.dtype}, but kv_cache_dtype is {kv_cache_dtype!r}; pass"
            " 'auto' with a bfloat16 or float16 cache, or 'fp8' with an FP8 or uint8 one"
        )
    return cache.view(dtypes.fp8) if cache.dtype == torch.uint8 else cache


# MLA's queries and latent caches.


MLA_NAMES = {
    "q.data": "q",
    "q.scale": "q_scale",
    "kv": "kv_buffer",
    "kv.data": "kv_buffer",
    "kv.scale": "kv_scale",
}
_WIDTHS = (512, 64), (512, 0), (256, 64), (256, 0)


def scaled(
    name: str, x: torch.Tensor, scale_name: str, scale: torch.Tensor | None
) -> torch.Tensor | Quantized:
    """Pair an FP8 query or cache with its scale. As in AITER, 16-bit tensors ignore the scale."""
    dtype = getattr(x, "dtype", None)
    if dtype in HALF_DTYPES:
        return x
    if dtype not in FP8_DTYPES:
        check_tensor(name, x, (*HALF_DTYPES, *FP8_DTYPES) if dtype != torch.uint8 else FP8_DTYPES)
    if scale is None:
        raise TypeError(
            f"{scale_name} is None, but {name} has dtype {dtype}; pass its float32 scale"
        )
    if name == "q" and isinstance(scale, torch.Tensor) and scale.numel() > 1:
        check_scale(scale_name, scale, x.device)  # the op would take one for each head
    return Quantized(x, scale)


def check_widths(q: torch.Tensor, kv_lora_rank: int, qk_rope_head_dim: int) -> None:
    """Check the latent and RoPE widths against `q`, from whose width `mla_decode` infers them."""
    check_axes("q", q, ("tokens", "heads", "width"))
    widths = kv_lora_rank, qk_rope_head_dim
    if widths not in _WIDTHS or sum(widths) != q.shape[2]:
        raise ValueError(
            f"(kv_lora_rank, qk_rope_head_dim) is {widths}, and q has shape {list(q.shape)}; pass"
            f" the one of {_WIDTHS} that adds up to the width of q"
        )


# The indexer's pages, whose codes are in key order or "preshuffled".
#
# A preshuffled page holds its codes in tiles of 16 keys x 16 columns. Its scales are in key order.


_TILE = 16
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
    width = size + SCALE_BYTES
    shapes = ("pages", "page_size", width), ("pages", "page_size", 1, width)
    check_shape(name, cache, *shapes, remedy=f"pass pages of keys of {size} codes and a scale")
    page_size = cache.shape[1]
    tile = (_TILE, _TILE) if preshuffle else (1, size)
    if not page_size or not size or page_size % tile[0] or size % tile[1] or size % SCALE_BYTES:
        raise ValueError(
            f"{name} has shape {list(cache.shape)}; pass keys whose size 4 divides, and if they are"
            f" preshuffled, multiples of {_TILE} for both the page size and that size"
        )
    is_aligned = not (cache.stride(0) % SCALE_BYTES or cache.storage_offset() % SCALE_BYTES)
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
