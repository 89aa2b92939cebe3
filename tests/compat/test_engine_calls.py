"""What vLLM 0.36 and SGLang 1.0 import from `deep_gemm` and `flash_mla`, and how they call it.

transformers takes only GEMMs from them, and vLLM has its own copy of FlashMLA.
"""

import importlib
import math

import pytest
import torch
from support.cache_bytes import BF16, FN, FP32
from support.deep_gemm_calls import (
    KEYS,
    PAGE,
    paged_call,
    paged_expected,
    ragged_call,
    ragged_expected,
)
from support.flash_mla_calls import DECODE, PREFILL, decode_call, prefill_call
from support.indexer_calls import assert_logits
from support.mla_problems import assert_same, index
from support.sparse_problems import random_problem
from support.tensors import normal

import foveal
from foveal.compat import deep_gemm, flash_mla

pytestmark = pytest.mark.usefixtures("on_reference")
IMPORTED = {
    "deep_gemm": """__version__ fp8_fp4_mqa_logits fp8_fp4_mqa_logits_legacy fp8_mqa_logits
        fp8_fp4_paged_mqa_logits fp8_paged_mqa_logits get_mqa_logits_metadata_legacy get_num_sms
        get_paged_mqa_logits_metadata set_num_sms""",
    "flash_mla": """__version__ FlashMLASchedMeta flash_mla_sparse_fwd flash_mla_with_kvcache
        flash_mla_sparse_fwd_small_heads fused_norm_rope_attn_rope_cast get_mla_decoding_metadata
        get_mla_metadata""",
    "flash_mla.flash_mla_interface": "FlashMLASchedMeta",
}
# The engines take other paths if they find these.
PROBED = {
    deep_gemm: "fp8_fp4_paged_sparse_mqa_logits fp8_fp4_sparse_mqa_logits fp8_gemm_nt set_pdl",
    flash_mla: "sparse_decode_num_sm_parts",
}


@pytest.mark.parametrize("path", IMPORTED)
def test_the_names_are_there(uninstalled, path):
    foveal.compat.install(path.partition(".")[0])
    assert set(IMPORTED[path].split()) <= set(dir(importlib.import_module(path)))


def test_what_is_not_served_is_not_offered():
    assert not [name for x, names in PROBED.items() for name in names.split() if hasattr(x, name)]
    with pytest.raises(NotImplementedError, match="does not fuse a norm"):
        flash_mla.fused_norm_rope_attn_rope_cast.decode(q=None)


def test_the_number_of_sms_is_kept():
    whole = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(7)
    some = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(0)
    assert (some, deep_gemm.get_num_sms()) == (7, whole)


def test_ragged_logits_with_a_plan_a_plain_query_and_bfloat16_weights():
    call = ragged_call()
    call["weights"] = call["weights"].to(BF16).float()
    (q, _), kv, weights, *bounds = call.values()
    plan = deep_gemm.get_mqa_logits_metadata_legacy(*bounds, KEYS, 4)
    options = False, 0, BF16, plan
    found = deep_gemm.fp8_fp4_mqa_logits_legacy(q, kv, weights.to(BF16), *bounds, *options)
    assert_logits(found, ragged_expected(call).to(BF16), False)


def test_paged_logits_with_the_request_of_each_row():
    call, indices = paged_call([[70], [9]], 1), index([0, 1])
    plan = deep_gemm.get_paged_mqa_logits_metadata(call["context_lens"], PAGE, 8, indices=indices)
    arguments = (call | {"schedule_meta": plan}).values()
    found = deep_gemm.fp8_fp4_paged_mqa_logits(*arguments, logits_dtype=FP32, indices=indices)
    assert_logits(found, paged_expected(call, [[70], [9]]), False)


def sglang_s_keywords(lengths):
    plan, splits = flash_mla.get_mla_decoding_metadata(
        lengths, 16, 1, None, True, None, use_legacy=True
    )
    assert splits.shape == (len(lengths) + 1,)
    meta = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=plan, num_splits=splits)
    return {"tile_scheduler_metadata": meta, "use_legacy": True, "is_fp8_kvcache": True}


@pytest.mark.parametrize("scales", [(0.25, 3.0), None])
def test_dense_decode_in_fp8(scales):
    q, cache = normal(2, 2, 8, 576, dtype=FN), normal(3, 64, 1, 576, dtype=FN)
    lengths, table = index([70, 9]), index([[2, 0], [1, 0]])
    q_scale, k_scale = torch.tensor(scales or (1.0, 1.0), device=q.device).split(1)
    descales = {"descale_q": q_scale, "descale_k": k_scale} if scales else {}
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512,
        softmax_scale=0.07, causal=True, **sglang_s_keywords(lengths), **descales,
    )  # fmt: skip
    expected = foveal.mla_decode(
        foveal.Quantized(q.flatten(0, 1), q_scale), foveal.Quantized(cache, k_scale),
        foveal.Batch.paged(lengths, table), softmax_scale=0.07, return_lse=True,
    )  # fmt: skip
    assert_same((out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)), expected)


def test_sparse_decode_with_a_named_or_an_implied_format():
    call = decode_call(random_problem(2, 9, DECODE))
    expected = flash_mla.flash_mla_with_kvcache(**call)
    named = call | sglang_s_keywords(index([9])) | {"kv_format": "V32", "descale_q": None}
    for other in named, call | {"is_fp8_kvcache": None}:
        assert_same(flash_mla.flash_mla_with_kvcache(**other), expected)


def test_sparse_prefill_in_base_2_or_of_some_heads():
    call = prefill_call(random_problem(2, 9, PREFILL))
    out, *natural = flash_mla.flash_mla_sparse_fwd(**call)
    found = flash_mla.flash_mla_sparse_fwd(**call, use_legacy=True, return_log2_lse=True)
    torch.testing.assert_close(found, (out, *(x * math.log2(math.e) for x in natural)))
    some, *statistics = flash_mla.flash_mla_sparse_fwd_small_heads(**call, active_heads=8)
    assert torch.equal(some, out[:, :8]) and statistics == [None, None]


@pytest.mark.parametrize(("is_varlen", "offsets"), [(True, [0, 1, 6]), (False, [0, 3, 6])])
def test_dense_prefill_and_its_gradient(is_varlen, offsets):
    qkv, given = normal(6, 2, 2 * 192 + 128).requires_grad_(), index([0, 1, 6])
    q, k, v = qkv.split([192, 192, 128], 2)
    batch = foveal.Batch.ragged(index(offsets), q_indptr=index(offsets))
    expected = foveal.flash_attention(q, k, v, batch, return_lse=True)
    options = {"causal": True, "is_varlen": is_varlen}
    for found in (
        flash_mla.flash_attn_varlen_func(q, k, v, given, given, 5, 5, **options),
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, given, 5, 192, **options),
    ):
        assert_same(found, expected)
        ours, theirs = (
            torch.autograd.grad(x[0].sum(), qkv, retain_graph=True)[0] for x in (found, expected)
        )
        assert torch.equal(ours, theirs)
