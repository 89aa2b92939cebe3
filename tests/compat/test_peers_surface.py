"""The drop-ins' modules and names, each of which its peer has too."""

import importlib
import pkgutil
import sys
import types

import pytest

import foveal

pytestmark = pytest.mark.usefixtures("uninstalled")

FLASH_MLA = """FlashMLASchedMeta flash_attn_varlen_func flash_attn_varlen_kvpacked_func
    flash_attn_varlen_qkvpacked_func flash_mla_sparse_fwd flash_mla_sparse_fwd_small_heads
    flash_mla_with_kvcache get_mla_decoding_metadata get_mla_metadata"""
FLASH_ATTN = """flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func
    flash_attn_varlen_func flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func
    flash_attn_with_kvcache"""
OPERATORS = {
    "fp8_mqa_logits": "fp8_mqa_logits",
    "mha": "flash_attn_func flash_attn_varlen_func",
    "mha_v3": "flash_attn_fp8_func flash_attn_varlen_fp8_func",
    "pa_mqa_logits": """deepgemm_fp8_paged_mqa_logits
        deepgemm_fp8_paged_mqa_logits_persistent_schedule""",
    "unified_attention": "unified_attention",
}
AITER_OPS = {
    "attention": """get_mla_metadata_info_v1 get_mla_metadata_v1 get_ps_metadata_info_v1
        get_ps_metadata_v1 mla_decode_stage1_asm_fwd mla_prefill_ps_asm_fwd mla_reduce_v1
        paged_attention_ragged""",
    "cache": """concat_and_cache_mla cp_gather_indexer_k_quant_cache indexer_k_quant_and_cache
        reshape_and_cache_flash""",
    "enum": "MlaVersion QuantType",
    "mha": """flash_attn_fp8_pertensor_func flash_attn_func flash_attn_varlen_fp8_pertensor_func
        flash_attn_varlen_func mha_batch_prefill_func""",
    "quant": """dynamic_per_tensor_quant dynamic_per_token_scaled_quant get_hip_quant
        per_1x32_f4_quant_hip per_1x32_mx_quant_hip per_group_quant_hip per_tensor_quant
        per_tensor_quant_hip per_token_quant_hip pertoken_quant static_per_tensor_quant""",
    "topk": "top_k_per_row_decode top_k_per_row_prefill",
}
OLDER, NEWER = "aiter.ops.triton", "aiter.ops.triton.attention"
SURFACE = {
    "aiter": " ".join([*AITER_OPS.values(), "dtypes mla ops paged_mqa_logits utility"]),
    "aiter.dtypes": "bf16 fp16 fp32 fp4x2 fp8 fp8_e8m0 i16 i32 i4x2 i64 i8 u32 u64 u8",
    "aiter.mla": "get_meta_param mla_decode_fwd mla_prefill_fwd",
    "aiter.ops": " ".join([*AITER_OPS, "triton"]),
    **{f"aiter.ops.{name}": names for name, names in AITER_OPS.items()},
    "aiter.paged_mqa_logits": "paged_mqa_logits",
    OLDER: " ".join([*OPERATORS, "attention", "quant", "utils"]),
    NEWER: " ".join([*OPERATORS, "mla", "sparse_mla"]),
    f"{NEWER}.mla": "mla_decode_fwd mla_prefill_fwd",
    f"{NEWER}.sparse_mla": "sparse_mla_fwd",
    f"{OLDER}.quant": """dynamic_mxfp4_quant dynamic_per_tensor_quant_fp8_i8
        dynamic_per_token_quant_fp8_i8 static_per_tensor_quant_fp8_i8""",
    **{f"{path}.{name}": names for path in (OLDER, NEWER) for name, names in OPERATORS.items()},
    f"{OLDER}.utils": "types",
    f"{OLDER}.utils.types": "e4m3_dtype",
    "aiter.utility": "fp4_utils",
    "aiter.utility.fp4_utils": "dynamic_mxfp4_quant e8m0_shuffle e8m0_to_f32 mxfp4_to_f32",
    "deep_gemm": """fp8_fp4_mqa_logits fp8_fp4_mqa_logits_legacy fp8_fp4_paged_mqa_logits
        fp8_mqa_logits fp8_paged_mqa_logits get_mqa_logits_metadata get_mqa_logits_metadata_legacy
        get_num_sms get_paged_mqa_logits_metadata set_num_sms""",
    "flash_attn": FLASH_ATTN,
    "flash_attn.flash_attn_interface": FLASH_ATTN,
    "flash_attn.bert_padding": """index_first_axis index_first_axis_residual index_put_first_axis
        pad_input unpad_input unpad_input_for_concatenated_sequences""",
    "flash_attn.layers": "rotary",
    "flash_attn.layers.rotary": """RotaryEmbedding apply_rotary_emb apply_rotary_emb_func
        apply_rotary_emb_kv_ apply_rotary_emb_qkv_ apply_rotary_emb_torch rotate_half""",
    "flash_attn.ops": "triton",
    "flash_attn.ops.triton": "rotary",
    "flash_attn.ops.triton.rotary": "apply_rotary",
    "flash_mla": FLASH_MLA,
    "flash_mla.flash_mla_interface": FLASH_MLA,
    "flash_mla.fused_norm_rope_attn_rope_cast": "decode permute_q_b_proj permute_wv_proj prefill",
}


def ours(path):
    return importlib.import_module(f"foveal.compat.{path}")


def test_the_public_modules():
    found = pkgutil.walk_packages(foveal.compat.__path__, "foveal.compat.")
    paths = {module.name.removeprefix("foveal.compat.") for module in found}
    assert {path for path in paths if "._" not in f".{path}"} == set(SURFACE)


@pytest.mark.parametrize("path", SURFACE)
def test_install_serves_a_module_with_its_names(path):
    library = path.partition(".")[0]
    assert library not in sys.modules
    for _ in range(2):
        foveal.compat.install(library)
    module = importlib.import_module(path)
    assert module is ours(path) and sorted(module.__all__) == sorted(SURFACE[path].split())
    assert set(module.__all__) <= vars(module).keys()
    own = {n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__}
    assert {name for name in own if name[0] != "_"} <= set(module.__all__)


def test_two_paths_lead_to_one_object():
    pairs = [(f"{OLDER}.{name}", f"{NEWER}.{name}") for name in OPERATORS]
    pairs += [(name, f"{name}.{name}_interface") for name in ("flash_attn", "flash_mla")]
    for first, second in pairs:
        for name in SURFACE[first].split():
            assert getattr(ours(first), name) is getattr(ours(second), name)
    assert ours(f"{OLDER}.utils.types").e4m3_dtype is ours("aiter.dtypes").fp8


def test_install_serves_nothing_else():
    foveal.compat.install("aiter")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("aiter.fused_moe")
    with pytest.raises(ValueError, match="name is 'numpy'"):
        foveal.compat.install("numpy")


def test_install_refuses_to_shadow_an_imported_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", real := types.ModuleType("aiter"))
    with pytest.raises(RuntimeError, match="already imported"):
        foveal.compat.install("aiter")
    assert sys.modules["aiter"] is real
