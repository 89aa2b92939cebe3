"""AITER's MLA with its planner and cache write, attention, the indexer, quantisation and dtypes."""

from foveal.compat.aiter import dtypes, mla, ops, utility
from foveal.compat.aiter._cache import concat_and_cache_mla
from foveal.compat.aiter._planner import get_mla_metadata_info_v1, get_mla_metadata_v1
from foveal.compat.aiter._quant import dynamic_per_tensor_quant
from foveal.compat.aiter._top_k import top_k_per_row_decode, top_k_per_row_prefill

__all__ = [
    "concat_and_cache_mla",
    "dtypes",
    "dynamic_per_tensor_quant",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "mla",
    "ops",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "utility",
]
