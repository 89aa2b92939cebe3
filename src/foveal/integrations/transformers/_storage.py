"""Latent keys as bytes in transformers' caches, which then grow, crop and reorder them as usual.

A layer's "keys" are `[rows, 1, keys, bytes]` of latent keys. Its "values" hold all else that a key
has: the indexer's codes and their scale, and then MXFP4's scales.
"""

from typing import Any, NamedTuple

import torch
from transformers import QuantizedCache

from foveal.formats import BF16, FP8, INDEXER, MXFP4, RECORD, SCALE_BYTES, Quantized
from foveal.ops.quantize import quantize

# Records have a scale for each key. One for the whole cache would have to be calibrated.
FORMATS = BF16.name, RECORD.name, MXFP4.name
_ALIGNMENT = 16  # bytes


def _indexer_pages(x: torch.Tensor) -> torch.Tensor:
    return quantize(x, "fp8_indexer", scale_rule="exact").data


def indexer_queries(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`[tokens, heads, size]` in FP8, and a float32 scale for each head of each token.

    A token is a page, so its heads' codes lie together. Only whole pages change their dtype:
    Inductor cannot do that to every slice.
    """
    pages, codes = _indexer_pages(x).flatten(1), x.shape[1] * x.shape[2]
    scales = pages.view(torch.float32)[:, codes // SCALE_BYTES :]
    return pages.view(FP8.dtypes[0])[:, :codes].unflatten(1, x.shape[1:]), scales


class Stored(NamedTuple):
    """A layer's cache, or the part of it that one call adds."""

    keys: torch.Tensor
    others: torch.Tensor
    format: str
    indexer_size: int  # 0 without an indexer

    @classmethod
    def of(cls, latent: torch.Tensor, indexer: torch.Tensor | None, format: str) -> "Stored":
        """From `[rows, tokens, width]` of each kind of key."""
        others = []
        if indexer is not None:
            pages = _indexer_pages(indexer.flatten(0, 1)[:, None])
            others.append(pages[:, 0].unflatten(0, indexer.shape[:2]))
        if format == BF16.name:
            keys = latent.bfloat16().view(torch.uint8)
        else:
            encoded: Any = quantize(latent, format)
            keys = encoded.data
            others += [encoded.scale] * (format == MXFP4.name)
        size = sum(part.shape[-1] for part in others)
        others.append(keys.new_zeros(*keys.shape[:2], -size % _ALIGNMENT * (indexer is not None)))
        indexer_size = 0 if indexer is None else indexer.shape[-1]
        return cls(keys[:, None], torch.cat(others, -1)[:, None], format, indexer_size)

    def appended_to(self, cache: Any, layer: int) -> "Stored":
        """All that the cache then holds."""
        if isinstance(cache, QuantizedCache):
            raise ValueError(
                "the cache is a QuantizedCache, but a converted model quantises its own keys; pass"
                " a DynamicCache or a StaticCache, and choose with"
                " convert_deepseek(cache_format=...)"
            )
        held = cache.layers[layer].keys if layer < len(cache.layers) else None
        if held is not None and held.ndim == 4:
            if held.dtype != torch.uint8 or held.shape[3] != self.keys.shape[3]:
                raise ValueError(
                    f"the cache has keys of {held.shape[3]} x {held.dtype}, which are not this"
                    f" model's {self.format}; pass a new cache"
                )
        keys, others = cache.update(self.keys, self.others, layer)
        return Stored(keys, others, self.format, self.indexer_size)

    def latent_keys(self) -> torch.Tensor | Quantized:
        """In pages of one key."""
        data = _pages(self.keys)
        if self.format == BF16.name:
            return data.view(torch.bfloat16)
        at = self.indexer_size and self.indexer_size + SCALE_BYTES
        scale = _pages(self.others)[..., at:] if self.format == MXFP4.name else None
        return Quantized(data, scale, self.format)

    def indexer_keys(self) -> Quantized:
        """In pages of one key."""
        data = _pages(self.others)[..., : self.indexer_size + SCALE_BYTES]
        return Quantized(data, None, INDEXER.name)


def _pages(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, 1, x.shape[3])
