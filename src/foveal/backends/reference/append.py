"""`append_kv` in plain PyTorch. It reads the index tensors on the host."""

from typing import Any

import torch

from foveal import formats
from foveal.formats.half import encode_float
from foveal.formats.int4 import calibrated
from foveal.ops.append import Append, AppendPair, locate, token_positions, unpack, unpack_pair
from foveal.runtime.arguments import pointer_dtype


def rotate_reference(
    x: torch.Tensor, cos: Any, sin: Any, positions: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """Apply RoPE in float32 to as many first columns of `[tokens, heads, size]` as `cos` covers."""
    x, width, axis = x.float(), 2 * cos.shape[1], -1 if interleaved else -2
    cos, sin = (table[positions, None].float() for table in (cos, sin))
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([rotated.flatten(-2), x[..., width:]], -1)


def _scatter(cache: torch.Tensor, slots: torch.Tensor, new: torch.Tensor) -> None:
    cache.view(pointer_dtype(cache))[slots // cache.shape[1], slots % cache.shape[1]] = new


def append_kv(call: Append) -> None:
    x, found = unpack(call)
    kept = x.slots >= 0
    keys = torch.cat([part[kept].float() for part in (x.new, x.new_rope) if part is not None], -1)
    if x.positions is not None:
        rope = keys[..., x.latent :]
        rope.copy_(rotate_reference(rope, x.cos, x.sin, x.positions[kept], x.interleaved))
    codes, scales = found.encode(keys.contiguous(), x.scale, found.scale_rule(x.scale_rule))
    parts = codes[..., : x.kv.shape[-1]], codes[..., x.kv.shape[-1] :], scales
    for cache, part in zip((x.kv, x.kv_rope, x.scale), parts, strict=True):
        if cache is not None and part is not None:
            _scatter(cache, x.slots[kept].long(), part)


def append_pair(call: AppendPair) -> None:
    x = unpack_pair(call)
    slots, positions = locate(x)
    kept = slots >= 0
    k, v = x.k.flatten(0, 1)[kept], x.v.flatten(0, 1)[kept]
    if x.cos is not None:
        k = rotate_reference(k, x.cos, x.sin, positions[kept], x.interleaved)
    for (cache, scale, format, calibration), new in zip(x.caches, (k, v), strict=True):
        new = calibrated(new.float(), calibration).contiguous()
        codes, scales = formats.format_of(cache, format).encode(new, scale, None)
        _scatter(cache, slots[kept], codes)
        if scales is not None:
            _scatter(scale, slots[kept], scales.squeeze(-1))
    if x.q is not None:
        positions = token_positions(x, x.q.shape[1], x.q_step).flatten()
        q = rotate_reference(x.q.flatten(0, 1), x.cos, x.sin, positions, x.interleaved)
        x.rotated_q.copy_(encode_float(q, x.rotated_q.dtype).view(x.q.shape))
