"""AITER's attention, MLA, indexer, cache writes, quantisation and dtypes."""

from foveal.compat.aiter import dtypes, mla, ops, paged_mqa_logits, utility
from foveal.compat.aiter.ops.attention import (
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    get_ps_metadata_info_v1,
    get_ps_metadata_v1,
    mla_decode_stage1_asm_fwd,
    mla_prefill_ps_asm_fwd,
    mla_reduce_v1,
    paged_attention_ragged,
)
from foveal.compat.aiter.ops.cache import (
    concat_and_cache_mla,
    cp_gather_indexer_k_quant_cache,
    indexer_k_quant_and_cache,
    reshape_and_cache_flash,
)
from foveal.compat.aiter.ops.enum import MlaVersion, QuantType
from foveal.compat.aiter.ops.mha import (
    flash_attn_fp8_pertensor_func,
    flash_attn_func,
    flash_attn_varlen_fp8_pertensor_func,
    flash_attn_varlen_func,
    mha_batch_prefill_func,
)
from foveal.compat.aiter.ops.quant import (
    dynamic_per_tensor_quant,
    dynamic_per_token_scaled_quant,
    get_hip_quant,
    per_1x32_f4_quant_hip,
    per_1x32_mx_quant_hip,
    per_group_quant_hip,
    per_tensor_quant,
    per_tensor_quant_hip,
    per_token_quant_hip,
    pertoken_quant,
    static_per_tensor_quant,
)
from foveal.compat.aiter.ops.topk import top_k_per_row_decode, top_k_per_row_prefill

__version__ = "0.1.21"  # the release of AITER whose signatures these follow
__all__ = [
    "MlaVersion",
    "QuantType",
    "concat_and_cache_mla",
    "cp_gather_indexer_k_quant_cache",
    "dtypes",
    "dynamic_per_tensor_quant",
    "dynamic_per_token_scaled_quant",
    "flash_attn_fp8_pertensor_func",
    "flash_attn_func",
    "flash_attn_varlen_fp8_pertensor_func",
    "flash_attn_varlen_func",
    "get_hip_quant",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "get_ps_metadata_info_v1",
    "get_ps_metadata_v1",
    "indexer_k_quant_and_cache",
    "mha_batch_prefill_func",
    "mla",
    "mla_decode_stage1_asm_fwd",
    "mla_prefill_ps_asm_fwd",
    "mla_reduce_v1",
    "ops",
    "paged_attention_ragged",
    "paged_mqa_logits",
    "per_1x32_f4_quant_hip",
    "per_1x32_mx_quant_hip",
    "per_group_quant_hip",
    "per_tensor_quant",
    "per_tensor_quant_hip",
    "per_token_quant_hip",
    "pertoken_quant",
    "reshape_and_cache_flash",
    "static_per_tensor_quant",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "utility",
]
