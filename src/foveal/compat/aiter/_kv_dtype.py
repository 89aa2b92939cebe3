"""AITER's `kv_cache_dtype`."""

import torch

from foveal.compat._errors import unsupported
from foveal.compat.aiter import dtypes
from foveal.formats import FP8_DTYPES, HALF_DTYPES
from foveal.runtime.checks import check_type

_CACHE_DTYPES = {
    "auto": HALF_DTYPES,
    "fp8": (*FP8_DTYPES, torch.uint8),
    "fp8_e4m3": (*FP8_DTYPES, torch.uint8),
}


def typed(name: str, cache: torch.Tensor, kv_cache_dtype: str) -> torch.Tensor:
    """The cache in 16 bits or FP8. A uint8 one holds `dtypes.fp8`."""
    if not isinstance(kv_cache_dtype, str) or kv_cache_dtype not in _CACHE_DTYPES:
        raise unsupported("kv_cache_dtype", kv_cache_dtype, f"pass one of {tuple(_CACHE_DTYPES)}")
    check_type(name, cache, torch.Tensor, "pass the cache")
    if cache.dtype not in _CACHE_DTYPES[kv_cache_dtype]:
        raise TypeError(
            f"{name} has dtype {cache.dtype}, but kv_cache_dtype is {kv_cache_dtype!r}; pass"
            " 'auto' with a bfloat16 or float16 cache, or 'fp8' with an FP8 or uint8 one"
        )
    return cache.view(dtypes.fp8) if cache.dtype == torch.uint8 else cache
