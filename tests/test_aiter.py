import importlib
import inspect
import runpy
import sys
import types

import pytest
import torch
from machine import DEVICE, HAS_GPU, ROOT
from problems import (
    BF16,
    FN,
    Variant,
    assert_close,
    assert_rows_close,
    index,
    random_problem,
    scalar,
)

import foveal
from foveal.compat import aiter


@pytest.fixture(autouse=True)
def _forget_aiter():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]


def test_install_is_on_request_and_repeatable():
    assert "aiter" not in sys.modules
    foveal.compat.install("aiter")
    foveal.compat.install("aiter")
    assert importlib.import_module("aiter") is aiter
    assert importlib.import_module("aiter.mla") is aiter.mla
    assert importlib.import_module("aiter.dtypes").fp4x2 == torch.float4_e2m1fn_x2
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("aiter.fused_moe")


def test_install_refuses_to_shadow_an_imported_library():
    sys.modules["aiter"] = real = types.ModuleType("aiter")
    with pytest.raises(RuntimeError, match="already imported"):
        foveal.compat.install("aiter")
    assert sys.modules["aiter"] is real
    with pytest.raises(ValueError, match="name is 'numpy'"):
        foveal.compat.install("numpy")


SIGNATURES = {
    aiter.mla.mla_decode_fwd: """q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens
        max_seqlen_q page_size=1 nhead_kv=1 sm_scale=None logit_cap=0.0 num_kv_splits=None
        num_kv_splits_indptr=None work_meta_data=None work_indptr=None work_info_set=None
        reduce_indptr=None reduce_final_map=None reduce_partial_map=None q_scale=None kv_scale=None
        intra_batch_mode=False return_logits=False return_lse=False g_kv_indptr=None cp_world_size=1
        cp_rank=0 causal=True""",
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
    parameters = inspect.signature(function).parameters.values()
    assert [str(p.replace(annotation=p.empty)) for p in parameters] == SIGNATURES[function].split()


def call_for(problem):
    q, kv, batch = problem.lay_out()
    qo_indptr, kv_indptr, _, kv_indices, last_page_lens = batch._indices
    is_fp8 = isinstance(q, foveal.Quantized)
    return {
        "q": q.data if is_fp8 else q,
        "kv_buffer": kv.data.unsqueeze(2),
        "o": torch.full((len(problem.keys), 16, 512), 7, dtype=BF16, device=DEVICE),
        "qo_indptr": index(range(len(problem.keys) + 1)) if qo_indptr is None else qo_indptr,
        "kv_indptr": kv_indptr,
        "kv_indices": kv_indices,
        # For pages of one token, some callers pass whole lengths here.
        "kv_last_page_lens": kv_indptr.diff() if last_page_lens is None else last_page_lens,
        "max_seqlen_q": 1,
        "page_size": problem.variant.page_size,
        "q_scale": q.scale if is_fp8 else scalar(123.0),
        "kv_scale": kv.scale,
    }


@pytest.mark.parametrize("variant", [Variant("indexed", 1, FN), Variant("indexed", 16)], ids=str)
def test_decode(backend, variant, monkeypatch, capsys):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    monkeypatch.setenv("FOVEAL_LOG", "1")
    problem = random_problem([300, 0, 17], variant)  # whose softmax scale is AITER's default
    call = call_for(problem)
    out, lse = aiter.mla.mla_decode_fwd(**call, return_lse=True)
    assert out is call["o"]
    assert_close((out, lse), problem.expected())
    assert capsys.readouterr().err.count("\n") == 1 and problem.softmax_scale == 576**-0.5

    problem.softmax_scale = 0.07
    assert aiter.mla.mla_decode_fwd(**call, sm_scale=0.07, num_kv_splits=3, causal=False)[1] is None
    assert_rows_close(out, problem.expected()[0])
    assert f"mla_decode: {backend}" in capsys.readouterr().err


BAD = {
    "max_seqlen_q is 2": {"max_seqlen_q": 2},
    "max_seqlen_q is None": {"max_seqlen_q": None},
    "^sm_scale is nan": {"sm_scale": float("nan")},
    "^qo_indptr has dtype torch.int64.*pass qo_indptr.to": {"qo_indptr": torch.arange(2)},
    "^kv_scale is a float": {"kv_scale": 1.0},
    "nhead_kv is 2": {"nhead_kv": 2},
    "logit_cap is 30": {"logit_cap": 30.0},
    "return_logits is True": {"return_logits": True},
    r"cp_rank\) is \(2, 1\)": {"cp_world_size": 2, "cp_rank": 1},
    "kv_buffer has shape .* page_size is 16": {"page_size": 16},
    "kv_scale is None": {"kv_scale": None},
    "q_scale is None": {"q_scale": None},
    "kv_buffer has dtype torch.bfloat16": {
        "kv_buffer": torch.zeros(9, 1, 1, 576, dtype=BF16),
        "kv_scale": None,
    },
}


@pytest.mark.parametrize("message", BAD)
def test_unsupported_option(message):
    call = call_for(random_problem([5], Variant("indexed", 1, FN))) | BAD[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        aiter.mla.mla_decode_fwd(**call)
    assert (call["o"] == 7).all()


@pytest.mark.parametrize(
    "option",
    [{"topk": 2048}, {"max_seqlen_qo": 4}, {"is_cp_round_robin": True}, {"mla_version": 4}],
    ids=str,
)
def test_planner_refuses_what_decode_would_get_wrong(option):
    sizes = aiter.get_mla_metadata_info_v1(1, 1, 16, FN, FN, is_sparse=False)
    buffers = [torch.empty(shape, dtype=dtype) for shape, dtype in sizes]
    assert [x.ndim for x in buffers] == [1, 1, 2, 1, 2, 1] and buffers[0].dtype == torch.uint64
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        aiter.get_mla_metadata_v1(*[index([0, 1])] * 3, 16, 1, True, *buffers, **option)


def test_quant_refuses_int8():
    with pytest.raises(TypeError, match=r"out has dtype torch\.int8"):
        aiter.dynamic_per_tensor_quant(
            torch.empty(4, dtype=torch.int8), torch.ones(4), torch.ones(1)
        )


def test_example(backend, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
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
