"""`append_kv` in plain PyTorch."""

from collections.abc import Sequence

import torch

from foveal._runtime.arguments import pointer_dtype
from foveal._runtime.runners import Tensors
from foveal.cache import formats
from foveal.cache.append.operands import Operands, check_contents
from foveal.cache.reference import encode


def _rotated(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)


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
    if call.cos is not None and call.sin is not None and call.positions is not None:
        cos, sin = (table[call.positions[kept], None].float() for table in (call.cos, call.sin))
        keys[..., call.latent :] = _rotated(keys[..., call.latent :], cos, sin, interleaved)
    data, scales = encode(found, keys, call.scale, formats.scale_rule_of(found, rule))

    slots, page_size, columns = call.slots[kept].long(), call.kv.shape[1], call.kv.shape[-1]
    parts = data[..., :columns], data[..., columns:], scales
    for cache, part in zip((call.kv, call.kv_rope, call.scale), parts, strict=True):
        if cache is not None and part is not None:
            cache.view(pointer_dtype(cache))[slots // page_size, slots % page_size] = part
