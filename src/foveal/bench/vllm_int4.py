"""A cache in vLLM's own 4-bit format, for timing its kernel beside Foveal's int4.

The two formats differ in their rotation and their levels, so neither can hold the other's values.
vLLM's writer rounds 16-bit keys and values, and the check of its output allows for that rounding.
"""

import importlib
from typing import Any

import torch

MODULE = "vllm.v1.attention.ops.int4_per_token_head"
BOUND = 0.4  # Rounding normal keys and values to 4 bits changes a row by about 0.15.
_SCALE_BYTES, _PAGES_AT_ONCE = 4, 4096


def rounded(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """K and V as vLLM lays them out, and their scales as keywords of its attention kernel."""
    (pages, page_size, kv_heads, size), vllm = k.shape, importlib.import_module(MODULE)
    pool = k.new_zeros(pages, page_size, kv_heads, 2, size // 2 + _SCALE_BYTES, dtype=torch.uint8)
    k_scale, v_scale = pool.view(torch.float32)[..., -1].unbind(3)
    scales = {"k_scale_cache": k_scale, "v_scale_cache": v_scale}
    slots = torch.arange(pages * page_size, device=k.device).view(pages, page_size)
    for some in zip(*(x.split(_PAGES_AT_ONCE) for x in (k, v, slots)), strict=True):
        keys, values, places = (x.flatten(0, 1) for x in some)
        vllm.reshape_and_cache_int4(keys, values, *pool.unbind(3), places, **scales)
    return pool[:, :, :, 0], pool[:, :, :, 1], scales
