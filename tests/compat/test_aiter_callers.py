"""What vLLM 0.36 and SGLang 1.0 import from `aiter` for Foveal's ops, and how they call it.

transformers imports nothing from it.
"""

import importlib.util
import inspect

import pytest
from packaging.version import Version

import foveal

pytestmark = pytest.mark.usefixtures("uninstalled")

LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale k_descale v_descale"
UNIFIED = f"""0 q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal
    alibi_slopes window_size block_table softcap {DESCALES} sinks output_scale"""
# Each call is the count of its positional arguments, and then its keywords.
CALLS = {
    "aiter.dynamic_per_tensor_quant": ["3"],
    "aiter.dynamic_per_token_scaled_quant": ["3"],
    "aiter.flash_attn_fp8_pertensor_func": ["6 causal softmax_scale window_size"],
    "aiter.flash_attn_func": [
        "3 dropout_p softmax_scale causal return_attn_probs return_lse how_v3_bf16_cvt"
    ],
    "aiter.flash_attn_varlen_fp8_pertensor_func": [
        f"3 {DESCALES} {LENGTHS} causal softmax_scale",
        "10 softmax_scale causal",
    ],
    "aiter.flash_attn_varlen_func": [
        f"""0 q k v {LENGTHS} min_seqlen_q dropout_p softmax_scale causal window_size alibi_slopes
        return_lse out sink_ptr""",
        "7 softmax_scale causal return_lse how_v3_bf16_cvt",
    ],
    "aiter.get_hip_quant": ["1"],
    "aiter.get_mla_metadata_info_v1": [
        "5 is_sparse fast_mode num_kv_splits intra_batch_mode max_split_per_batch"
    ],
    "aiter.get_mla_metadata_v1": [
        """12 page_size kv_granularity max_seqlen_qo uni_seqlen_qo fast_mode topk
        max_split_per_batch intra_batch_mode is_cp_round_robin dtype_q dtype_kv"""
    ],
    "aiter.get_ps_metadata_info_v1": ["0 batch_size num_head_k max_qlen qlen_granularity"],
    "aiter.get_ps_metadata_v1": [
        "11 qhead_granularity qlen_granularity kvlen_granularity block_size is_causal need_lse"
    ],
    "aiter.mha_batch_prefill_func": [
        f"""8 softmax_scale causal logits_soft_cap alibi_slopes return_lse return_attn_probs
        window_size sink_ptr {DESCALES} block_table seqlen_k out kv_last_page_lens"""
    ],
    "aiter.mla_decode_stage1_asm_fwd": ["26"],
    "aiter.mla_prefill_ps_asm_fwd": ["17"],
    "aiter.mla_reduce_v1": ["9"],
    "aiter.paged_attention_ragged": ["19"],
    "aiter.per_1x32_f4_quant_hip": ["1 shuffle"],
    "aiter.per_token_quant_hip": ["1 quant_dtype"],
    "aiter.static_per_tensor_quant": ["3"],
    "aiter.mla.get_meta_param": ["6"],
    "aiter.mla.mla_decode_fwd": [
        """8 sm_scale logit_cap num_kv_splits num_kv_splits_indptr work_meta_data work_indptr
        work_info_set reduce_indptr reduce_final_map reduce_partial_map q_scale kv_scale
        intra_batch_mode return_lse g_kv_indptr cp_world_size cp_rank causal"""
    ],
    "aiter.mla.mla_prefill_fwd": ["10"],
    "aiter.ops.cache.cp_gather_indexer_k_quant_cache": ["5 preshuffle"],
    "aiter.ops.cache.indexer_k_quant_and_cache": ["5 preshuffle"],
    "aiter.ops.enum.QuantType": ["1"],
    "aiter.ops.quant.dynamic_per_tensor_quant": ["3"],
    "aiter.ops.quant.dynamic_per_token_scaled_quant": [
        "3 scale_ub shuffle_scale num_rows num_rows_factor"
    ],
    "aiter.ops.quant.per_1x32_f4_quant_hip": ["1 shuffle"],
    "aiter.ops.quant.per_1x32_mx_quant_hip": ["1 scale quant_dtype shuffle scale_type"],
    "aiter.ops.quant.per_group_quant_hip": ["1 quant_dtype group_size transpose_scale scale_type"],
    "aiter.ops.quant.pertoken_quant": ["1 quant_dtype"],
    "aiter.ops.quant.static_per_tensor_quant": ["3"],
    "aiter.ops.topk.top_k_per_row_decode": ["7 k stable values", "8 values"],
    "aiter.ops.topk.top_k_per_row_prefill": [
        "8 k",
        "0 logits rowStarts rowEnds indices values numRows stride0 stride1 stable k",
    ],
    "aiter.ops.triton.attention.mla.mla_decode_fwd": [
        """0 q kv_buffer out cu_seqlens_q seqused_k max_seqlen_kv block_tables softmax_scale
        kv_lora_rank qk_rope_head_dim causal q_descale kv_descale"""
    ],
    "aiter.ops.triton.attention.sparse_mla.sparse_mla_fwd": [
        """5 kv_scale kv_lora_rank qk_rope_head_dim has_invalid dot_precision q_scale out attn_sink
        extra_kv extra_indptr extra_indices inv_rope_positions inv_rope_cos_sin_cache out_mxfp8
        return_lse"""
    ],
    "aiter.ops.triton.attention.pa_mqa_logits.deepgemm_fp8_paged_mqa_logits": [
        "7 KVBlockSize Preshuffle"
    ],
    "aiter.ops.triton.attention.unified_attention.unified_attention": [UNIFIED],
    "aiter.ops.triton.fp8_mqa_logits.fp8_mqa_logits": ["6 clean_logits"],
    "aiter.ops.triton.mha.flash_attn_varlen_func": [f"3 {LENGTHS} causal softmax_scale return_lse"],
    "aiter.ops.triton.pa_mqa_logits.deepgemm_fp8_paged_mqa_logits": [
        "7 ChunkK Preshuffle KVBlockSize WavePerEU PersistentSchedule"
    ],
    "aiter.ops.triton.pa_mqa_logits.deepgemm_fp8_paged_mqa_logits_persistent_schedule": ["4"],
    "aiter.ops.triton.quant.dynamic_mxfp4_quant": ["1"],
    "aiter.ops.triton.unified_attention.unified_attention": [UNIFIED],
    "aiter.paged_mqa_logits.paged_mqa_logits": ["7 Preshuffle KVBlockSize"],
    "aiter.utility.fp4_utils.dynamic_mxfp4_quant": ["1"],
    "aiter.utility.fp4_utils.e8m0_shuffle": ["1"],
}


@pytest.mark.parametrize("name", CALLS)
def test_an_engines_calls_bind(name):
    foveal.compat.install("aiter")
    path, _, function = name.rpartition(".")
    assert importlib.util.find_spec(path) is not None  # which is how vLLM looks for a module
    signature = inspect.signature(getattr(importlib.import_module(path), function))
    for call in CALLS[name]:
        count, *keywords = call.split()
        bound = signature.bind(*range(int(count)), **dict.fromkeys(keywords))
        assert len(bound.arguments) == int(count) + len(keywords)


def test_the_top_level_has_the_names_of_ops_and_a_version():
    foveal.compat.install("aiter")
    aiter = importlib.import_module("aiter")
    for path in ("attention", "cache", "enum", "mha", "quant", "topk"):
        module = importlib.import_module(f"aiter.ops.{path}")
        assert all(getattr(aiter, name) is getattr(module, name) for name in module.__all__)
    assert Version(aiter.__version__) >= Version("0.1.20")  # which vLLM asks for
