"""The conversions of the indexer's keys in plain PyTorch."""

from collections.abc import Sequence

import torch

from foveal.cache.append.tokens import rotate_reference
from foveal.cache.indexer_keys.operands import Append, check_contents, page_parts
from foveal.cache.reference import decode_indexer_keys, encode_float, encode_indexer_keys
from foveal.runtime.library import Tensors


def quantize(tensors: Tensors, scalars: Sequence[float], rule: str) -> None:
    x, data, _ = tensors
    for part, found in zip(page_parts(data), encode_indexer_keys(x.flatten(2), rule), strict=True):
        part.copy_(found)


def dequantize(tensors: Tensors, scalars: Sequence[float]) -> None:
    out, data, _ = tensors
    out.copy_(encode_float(decode_indexer_keys(*page_parts(data)), out.dtype).view(out.shape))


def append(tensors: Tensors, scalars: Sequence[float], rule: str, interleaved: bool) -> None:
    check_contents(tensors)
    x = Append(*tensors)
    kept, page_size = x.slots >= 0, x.kv.shape[1]
    keys, slots = x.new.flatten(1)[kept], x.slots[kept].long()
    if x.positions is not None:
        keys = rotate_reference(keys[:, None], x.cos, x.sin, x.positions[kept], interleaved)[:, 0]
    place: tuple[torch.Tensor, ...] = slots // page_size, slots % page_size
    for part, found in zip(page_parts(x.kv), encode_indexer_keys(keys, rule), strict=True):
        part[place] = found
