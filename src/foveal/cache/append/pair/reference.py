"""The append of keys and values in plain PyTorch. It reads the index tensors on the host."""

from typing import Any

import torch

from foveal.cache.append import tokens
from foveal.cache.append.pair.operands import Operands
from foveal.cache.indices import Indices
from foveal.cache.reference import encode_float, encode_fp8
from foveal.runtime.arguments import pointer_dtype


def _positions(x: Operands, count: int, step: int = 1) -> torch.Tensor:
    """[request, token]"""
    return x.kv_lens[:, None].long() + torch.arange(count, device=x.k.device) * step


def _check_lengths(x: Operands) -> None:
    most, new = x.most_keys - x.k.shape[1], x.k.shape[1]
    reason = f"there is room for {x.most_keys} keys, of which {new} are new"
    if x.q is not None and (last := len(x.cos) - 1 - (x.q.shape[1] - 1) * x.q_step) < most:
        most, reason = last, f"cos has {len(x.cos)} rows, and every query needs one"
    lengths = Indices(None, None, x.kv_lens, None, None).on_host().kv_lens.tolist()
    for request, length in enumerate(lengths):
        if not 0 <= length <= most:
            raise ValueError(f"kv_lens[{request}] is {length}, but {reason}; pass 0 to {most}")


def locate(x: Operands) -> tuple[torch.Tensor, Any]:
    """Each token's slot and position. Raises for those that are out of range."""
    pages, page_size = x.k_cache.shape[:2]
    if x.kv_lens is None:
        tokens.check_ranges(x.slots, pages * page_size, x.positions, x.cos)
        return x.slots.long(), x.positions
    _check_lengths(x)
    positions = _positions(x, x.k.shape[1])
    if x.table is None:
        page = torch.arange(len(positions), device=positions.device)[:, None]
    else:
        page = x.table.long().gather(1, positions // page_size)
        for request, token in ((page < 0) | (page >= pages)).nonzero()[:1].tolist():
            raise ValueError(
                f"block_table gives request {request} the page {int(page[request, token])} for a"
                f" new key; pass a value from 0 to {pages - 1}"
            )
    return (page * page_size + positions % page_size).flatten(), positions.flatten()


def _store(
    cache: torch.Tensor, scale: torch.Tensor | None, slots: torch.Tensor, new: torch.Tensor
) -> None:
    if scale is None:
        data = encode_float(new.float(), cache.dtype)
    else:
        data = encode_fp8(new.float() / scale.reshape(-1, 1), cache.dtype)
    cache.view(pointer_dtype(cache))[slots // cache.shape[1], slots % cache.shape[1]] = data


def append(x: Operands) -> None:
    slots, positions = locate(x)
    kept = slots >= 0
    k, v = x.k.flatten(0, 1)[kept], x.v.flatten(0, 1)[kept]
    if x.cos is not None:
        k = tokens.rotate_reference(k, x.cos, x.sin, positions[kept], x.interleaved)
    _store(x.k_cache, x.k_scale, slots[kept], k)
    _store(x.v_cache, x.v_scale, slots[kept], v)
    if x.q is not None:
        positions = _positions(x, x.q.shape[1], x.q_step).flatten()
        q = tokens.rotate_reference(x.q.flatten(0, 1), x.cos, x.sin, positions, x.interleaved)
        x.rotated_q.copy_(encode_float(q, x.rotated_q.dtype).view(x.q.shape))
