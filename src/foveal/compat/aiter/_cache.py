"""AITER's cache write."""

import torch

from foveal._runtime.checks import check_type
from foveal.cache.append import append_kv
from foveal.cache.formats import FP8_DTYPES, Quantized
from foveal.compat._errors import in_callers_words, unsupported
from foveal.compat.aiter import dtypes

_NAMES = {
    "kv": "kv_cache",
    "kv.data": "kv_cache",
    "kv.scale": "scale",
    "new": "kv_c",
    "new_rope": "k_pe",
    "slots": "slot_mapping",
}
_CACHE_DTYPES = {
    "auto": (torch.bfloat16, torch.float16),
    "fp8": (*FP8_DTYPES, torch.uint8),
    "fp8_e4m3": (*FP8_DTYPES, torch.uint8),
}


def _cache(
    kv_cache: torch.Tensor, kv_cache_dtype: str, scale: torch.Tensor
) -> torch.Tensor | Quantized:
    if not isinstance(kv_cache_dtype, str) or kv_cache_dtype not in _CACHE_DTYPES:
        raise unsupported("kv_cache_dtype", kv_cache_dtype, f"pass one of {tuple(_CACHE_DTYPES)}")
    check_type("kv_cache", kv_cache, torch.Tensor, "pass the [pages, page_size, 576] cache")
    if kv_cache.dtype not in _CACHE_DTYPES[kv_cache_dtype]:
        raise TypeError(
            f"kv_cache has dtype {kv_cache.dtype}, but kv_cache_dtype is {kv_cache_dtype!r}; pass"
            " 'auto' with a bfloat16 or float16 cache, or 'fp8' with an FP8 or uint8 one"
        )
    if kv_cache_dtype == "auto":
        return kv_cache
    check_type("scale", scale, torch.Tensor, "pass the cache's float32 scale")
    is_bytes = kv_cache.dtype == torch.uint8
    return Quantized(kv_cache.view(dtypes.fp8) if is_bytes else kv_cache, scale)


def concat_and_cache_mla(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
) -> None:
    """`foveal.append_kv` of the latents `kv_c` and the RoPE parts `k_pe`.

    As in AITER, rows past the length of `slot_mapping` are padding, `scale` applies to an FP8 cache
    only, and a uint8 cache holds `dtypes.fp8`.
    """
    kv = _cache(kv_cache, kv_cache_dtype, scale)
    check_type("kv_c", kv_c, torch.Tensor, "pass the [tokens, 512] latents")
    check_type("k_pe", k_pe, torch.Tensor, "pass the [tokens, 64] RoPE parts")
    check_type("slot_mapping", slot_mapping, torch.Tensor, "pass an int64 slot for each token")
    tokens = slot_mapping.numel()
    if kv_c.ndim and k_pe.ndim and max(kv_c.shape[0], k_pe.shape[0]) > tokens:
        kv_c, k_pe = kv_c[:tokens], k_pe[:tokens]
    try:
        append_kv(kv, kv_c, slot_mapping, new_rope=k_pe)
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _NAMES) from None
