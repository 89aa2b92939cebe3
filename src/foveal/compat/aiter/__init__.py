"""AITER's MLA decode, its planner calls, per-tensor quantisation and dtypes."""

from foveal.compat.aiter import dtypes, mla
from foveal.compat.aiter._planner import get_mla_metadata_info_v1, get_mla_metadata_v1
from foveal.compat.aiter._quant import dynamic_per_tensor_quant

__all__ = [
    "dtypes",
    "dynamic_per_tensor_quant",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "mla",
]
