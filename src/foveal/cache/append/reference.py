"""The append of latent keys in plain PyTorch."""

from collections.abc import Sequence

import torch

from foveal.cache import formats
from foveal.cache.append.operands import Operands, check_contents
from foveal.cache.append.tokens import rotate_reference
from foveal.cache.reference import encode
from foveal.runtime.arguments import pointer_dtype
from foveal.runtime.library import Tensors


def append(
    tensors: Tensors,
    scalars: Sequence[float],
    format: str | None,
    rule: str | None,
    interleaved: bool,
) -> None:
    check_contents(tensors)
    found = formats.format_of(tensors[0], format)
    call = Operands(*tensors).uniform(found)
    kept = call.slots >= 0
    keys = torch.cat([x[kept].float() for x in (call.new, call.new_rope) if x is not None], -1)
    if call.positions is not None:
        rope = keys[..., call.latent :]
        rope.copy_(rotate_reference(rope, call.cos, call.sin, call.positions[kept], interleaved))
    data, scales = encode(found, keys, call.scale, formats.scale_rule_of(found, rule))

    slots, page_size, columns = call.slots[kept].long(), call.kv.shape[1], call.kv.shape[-1]
    parts = data[..., :columns], data[..., columns:], scales
    for cache, part in zip((call.kv, call.kv_rope, call.scale), parts, strict=True):
        if cache is not None and part is not None:
            cache.view(pointer_dtype(cache))[slots // page_size, slots % page_size] = part
