import runpy
from dataclasses import replace

import pytest
import torch
from cache_bytes import scalar
from machine import DEVICE, HAS_GPU, ROOT
from plain_attention import on_each_backend, parameters_of
from problems import (
    BF16,
    FN,
    FP16,
    Variant,
    assert_close,
    assert_rows_close,
    index,
    random_problem,
)

from foveal.compat import aiter

SIGNATURES = {
    aiter.mla.mla_decode_fwd: """q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens
        max_seqlen_q page_size=1 nhead_kv=1 sm_scale=None logit_cap=0.0 num_kv_splits=None
        num_kv_splits_indptr=None work_meta_data=None work_indptr=None work_info_set=None
        reduce_indptr=None reduce_final_map=None reduce_partial_map=None q_scale=None kv_scale=None
        intra_batch_mode=False return_logits=False return_lse=False g_kv_indptr=None cp_world_size=1
        cp_rank=0 causal=True""",
    aiter.mla.mla_prefill_fwd: """q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens
        max_seqlen_q sm_scale=None logit_cap=0.0 num_kv_splits=None""",
    aiter.get_mla_metadata_info_v1: """batch_size max_seqlen_qo num_head_qo q_dtype kv_dtype
        is_sparse fast_mode=True num_kv_splits=32 intra_batch_mode=False max_split_per_batch=-1""",
    aiter.get_mla_metadata_v1: """seqlens_qo_indptr seqlens_kv_indptr kv_last_page_lens
        num_heads_per_head_k num_heads_k is_causal work_metadata_ptrs work_info_set work_indptr
        reduce_indptr reduce_final_map reduce_partial_map page_size=1 kv_granularity=16
        max_seqlen_qo=-1 uni_seqlen_qo=-1 fast_mode=True topk=-1 max_split_per_batch=-1
        intra_batch_mode=False is_cp_round_robin=False mla_version=None dtype_q_nope=None
        dtype_q_rope=None dtype_kv_nope=None dtype_kv_rope=None dtype_q=None dtype_kv=None""",
    aiter.dynamic_per_tensor_quant: "out input scale",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature(function):
    assert parameters_of(function) == SIGNATURES[function].split()


ALL_FP8 = Variant("indexed", 1, FN, q_indptr=True)
DRAFTS = Variant("indexed", 16, cache=BF16, q_indptr=True, heads=4, tokens=3)
GROUPED = Variant("indexed", 4, FP16, FP16, q_indptr=True, heads=6, tokens=2, kv_heads=2, rank=256)
LENGTHS = [150, 0, 1]  # with several tokens, the last request may have fewer keys than tokens


def prefill_call(problem, arguments):
    (q, kv, batch, *_), variant = arguments, problem.variant
    qo_indptr, kv_indptr, _, kv_indices, last_page_lens = batch._indices
    shape, dtype = (*problem.q.shape[:2], variant.rank), FP16 if variant.query == FP16 else BF16
    return {
        "q": q.data,
        "kv_buffer": kv.data if variant.kv_heads > 1 else kv.data.unsqueeze(2),
        "o": torch.full(shape, 7, dtype=dtype, device=DEVICE),
        "qo_indptr": qo_indptr,
        "kv_indptr": kv_indptr,
        "kv_indices": kv_indices,
        # For pages of one token, some callers pass whole lengths here.
        "kv_last_page_lens": kv_indptr.diff() if last_page_lens is None else last_page_lens,
        "max_seqlen_q": variant.tokens,
    }


def decode_call(problem):
    arguments = problem.lay_out()
    return prefill_call(problem, arguments) | {
        "page_size": problem.variant.page_size,
        "nhead_kv": problem.variant.kv_heads,
        # Engines pass scales with 16-bit tensors too, and AITER does not apply them.
        "q_scale": getattr(arguments.q, "scale", scalar(123.0)),
        "kv_scale": getattr(arguments.kv, "scale", scalar(123.0)),
    }


@on_each_backend
@pytest.mark.parametrize("variant", [ALL_FP8, DRAFTS, GROUPED], ids=str)
def test_decode(backend, variant, monkeypatch, capsys):
    monkeypatch.setenv("FOVEAL_LOG", "1")
    problem = replace(random_problem(LENGTHS, variant), softmax_scale=variant.width**-0.5)
    call = decode_call(problem)
    out, lse = aiter.mla.mla_decode_fwd(**call, return_lse=True)
    assert out is call["o"]
    assert_close((out, lse), problem.expected())
    (line,) = capsys.readouterr().err.splitlines()
    assert f"mla_decode: {backend}" in line


@on_each_backend
def test_decode_follows_its_scales_and_not_its_hints():
    problem = replace(random_problem([70], ALL_FP8), q_scale=0.2, kv_scale=0.5, softmax_scale=0.07)
    hints = {"num_kv_splits": 3, "work_indptr": index([-1]), "intra_batch_mode": True}
    out, lse = aiter.mla.mla_decode_fwd(**decode_call(problem), **hints, sm_scale=0.07)
    assert lse is None
    assert_rows_close(out, problem.expected()[0])


@on_each_backend
def test_decode_without_the_causal_mask():
    problem = random_problem([20, 0, 1], DRAFTS._replace(mask="none"))
    result = aiter.mla.mla_decode_fwd(**decode_call(problem), causal=False, return_lse=True)
    assert_close(result, problem.expected())


@on_each_backend
@pytest.mark.parametrize(("variant", "scale"), [(DRAFTS, None), (GROUPED, 0.07)], ids=str)
def test_prefill(variant, scale):
    problem = random_problem([9, 70, 0, 5], variant, tokens=[9, 2, 0, 1])
    problem.softmax_scale = scale or variant.width**-0.5
    call = prefill_call(problem, problem.lay_out()) | {"max_seqlen_q": 9}
    out, lse = aiter.mla.mla_prefill_fwd(**call, sm_scale=scale, num_kv_splits=4)
    assert out is call["o"] and lse.shape == (12, 1, variant.heads, 1)
    assert_close((out, lse[:, 0, :, 0]), problem.expected())


def cache(*shape, dtype=FN):
    return {"kv_buffer": torch.empty(shape, dtype=dtype, device=DEVICE)}


BAD = {
    "^sm_scale is nan": {"sm_scale": float("nan")},
    "^causal is a NoneType": {"causal": None},
    "^qo_indptr has dtype torch.int64.*pass qo_indptr.to": {"qo_indptr": torch.arange(2)},
    "^kv_scale is a float": {"kv_scale": 1.0},
    "^logit_cap is 30": {"logit_cap": 30.0},
    "^return_logits is True": {"return_logits": True},
    "^g_kv_indptr is a tensor": {"g_kv_indptr": index([0, 9])},
    r"cp_rank\) is \(2, 1\)": {"cp_world_size": 2, "cp_rank": 1},
    "^kv_buffer has shape .* page_size is 16": {"page_size": 16},
    "^kv_buffer has shape .* nhead_kv is 2": {"nhead_kv": 2},
    "^kv_buffer has shape .* nhead_kv is 1": cache(9, 1, 2, 576),
    "^kv_buffer has 3 KV heads": cache(9, 1, 3, 576, dtype=BF16) | {"nhead_kv": 3},
    "^kv_buffer has shape .* as wide as q, viewed that way$": cache(9, 1, 1, 512),
    "^kv_buffer has dtype torch.uint8": cache(9, 1, 1, 656, dtype=torch.uint8),
    "^kv_buffer has dtype torch.float32": cache(9, 1, 1, 576, dtype=torch.float32),
    "^kv_buffer is a NoneType": {"kv_buffer": None},
    "^kv_scale is None": {"kv_scale": None},
    "^q_scale is None": {"q_scale": None},
    r"^o has shape \[1, 16, 256\], expected \[1, 16, 512\]": {
        "o": torch.full((1, 16, 256), 7, dtype=BF16, device=DEVICE)
    },
}


@pytest.mark.parametrize("message", BAD)
def test_decode_refuses(message):
    call = decode_call(random_problem([5], ALL_FP8)) | BAD[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        aiter.mla.mla_decode_fwd(**call)
    assert (call["o"] == 7).all()


BAD_PREFILL = {
    "^logit_cap is 30": {"logit_cap": 30.0},
    "^kv_buffer has dtype .* takes no scale": cache(9, 16, 1, 576),
    "^kv_buffer has shape": cache(9, 16, 576, dtype=BF16),
    "^kv_last_page_lens is None": {"kv_last_page_lens": None},
}


@pytest.mark.parametrize("message", BAD_PREFILL)
def test_prefill_refuses(message):
    problem = random_problem([5], DRAFTS)
    call = prefill_call(problem, problem.lay_out()) | BAD_PREFILL[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        aiter.mla.mla_prefill_fwd(**call)
    assert (call["o"] == 7).all()


def plan(**options):
    """For 4 tokens, and 8 heads on each of 2 KV heads."""
    sizes = aiter.get_mla_metadata_info_v1(1, 4, 16, BF16, BF16, is_sparse=False)
    buffers = [torch.empty(shape, dtype=dtype) for shape, dtype in sizes]
    indices = [index([0, 4])] * 3
    aiter.get_mla_metadata_v1(*indices, 8, 2, True, *buffers, max_seqlen_qo=4, **options)
    return buffers


def test_planner_takes_several_tokens_and_kv_heads():
    buffers = plan(uni_seqlen_qo=4)
    assert [x.ndim for x in buffers] == [1, 1, 2, 1, 2, 1] and buffers[0].dtype == torch.uint64


@pytest.mark.parametrize(
    "option", [{"topk": 2048}, {"is_cp_round_robin": True}, {"mla_version": 4}], ids=str
)
def test_planner_refuses_what_decode_would_get_wrong(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        plan(**option)


def test_planner_refuses_sparse_sizes():
    with pytest.raises(NotImplementedError, match="is_sparse"):
        aiter.get_mla_metadata_info_v1(1, 1, 16, FN, FN, is_sparse=True)


def test_quant_refuses_int8():
    with pytest.raises(TypeError, match=r"out has dtype torch\.int8"):
        aiter.dynamic_per_tensor_quant(
            torch.empty(4, dtype=torch.int8), torch.ones(4), torch.ones(1)
        )


@on_each_backend
@pytest.mark.usefixtures("uninstalled")
def test_example():
    example = runpy.run_path(str(ROOT / "examples" / "aiter_mla_decode.py"))
    for _ in range(2):  # the second round reuses the plan with fresh tensors
        data = example["make_input"](4, 1024 if HAS_GPU else 70, DEVICE)
        out = example["custom_kernel"](data)
        (q, q_scale), (kv, kv_scale) = example["quantize"](data[0]), data[1]["fp8"]
        keys = kv.view(4, -1, 576).double() * kv_scale.double()
        weights = (q.double() * q_scale.double() @ keys.mT / 24).softmax(-1)
        assert out.dtype == BF16
        assert_rows_close(out, weights @ keys[..., :512])
    assert len(example["_plans"]) == 1
