"""The FlashMLA drop-in."""

from dataclasses import replace

import pytest
import torch
from support.flash_mla_calls import Recorder
from support.machine import DEVICE
from support.mla_problems import assert_close, assert_same, index, random_problem
from support.mla_stored import RECORD
from support.mla_variants import BF16, FN, FP16, Variant
from support.plain_attention import on_each_backend, parameters_of
from support.tensors import empty

from foveal.compat import flash_mla
from foveal.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata

DRAFTS = Variant(cache=BF16, heads=8, tokens=2)
RECORDS = Variant(cache=RECORD, heads=12)
GROUPED = Variant("paged", 16, FP16, FP16, heads=6, tokens=2, kv_heads=2, rope=0)


def call_for(problem):
    (q, kv, batch, *_), variant = problem.lay_out(), problem.variant
    _, _, cache_seqlens, block_table, _ = batch._indices
    return {
        "q": q.unflatten(0, (len(problem.keys), variant.tokens)),
        "k_cache": kv.data if variant.kv_heads > 1 else kv.data.unsqueeze(2),
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
        "head_dim_v": variant.rank,
        "tile_scheduler_metadata": get_mla_metadata()[0],
        "is_fp8_kvcache": variant.cache == RECORD,
    } | ({"causal": True} if variant.mask == "causal" else {})


def check(problem, call):
    (out, lse), variant = flash_mla_with_kvcache(**call), problem.variant
    assert out.shape == (len(problem.keys), variant.tokens, variant.heads, variant.rank)
    assert lse.shape == (len(problem.keys), variant.heads, variant.tokens)
    assert not lse.isneginf().any()
    native = lse.masked_fill(lse.isposinf(), -torch.inf).transpose(1, 2).flatten(0, 1)
    assert_close((out.flatten(0, 1), native), problem.expected())
    return out, lse


def test_signature():
    expected = """q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata
        num_splits=None softmax_scale=None causal=False is_fp8_kvcache=None indices=None
        attn_sink=None extra_k_cache=None extra_indices_in_kvcache=None topk_length=None
        extra_topk_length=None out=None enable_batch_invariant=False use_legacy=False
        kv_format=None descale_q=None descale_k=None"""
    assert parameters_of(flash_mla_with_kvcache) == expected.split()


@on_each_backend
@pytest.mark.parametrize(
    "variant", [DRAFTS, DRAFTS._replace(mask="none"), RECORDS, GROUPED], ids=str
)
def test_decode(variant):
    problem = replace(random_problem([150, 0, 1], variant), softmax_scale=variant.width**-0.5)
    _, lse = check(problem, call_for(problem))
    assert lse[1].isposinf().all()
    assert lse.is_contiguous() == (variant.tokens == 1)


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.int8, FN], ids=str)
def test_records_in_other_dtypes(dtype):
    problem = random_problem([5], RECORDS)
    call = call_for(problem)
    check(problem, call | {"k_cache": call["k_cache"].view(dtype)})


@on_each_backend
def test_scale_and_out():
    problem = replace(random_problem([5, 9], DRAFTS), softmax_scale=0.07)
    whole = torch.full((2, 2, 9, 512), 7, dtype=BF16, device=DEVICE)
    out = whole[:, :, :8]
    assert check(problem, call_for(problem) | {"softmax_scale": 0.07, "out": out})[0] is out
    assert (whole[:, :, 8] == 7).all()


@on_each_backend
def test_out_with_a_request_s_rows_on_one_axis():
    problem = random_problem([5, 70], DRAFTS)
    out = empty(2, 1, DRAFTS.tokens * DRAFTS.heads, 512)
    assert torch.equal(check(problem, call_for(problem) | {"out": out})[0].view_as(out), out)


def test_query_whose_tokens_are_outermost():
    problem = random_problem([5, 9, 2], DRAFTS)
    call = call_for(problem)
    check(problem, call | {"q": call["q"].transpose(0, 1).contiguous().transpose(0, 1)})


def test_batch_invariant(kernel, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", kernel)
    problem = random_problem([600, 200], DRAFTS)
    call = call_for(problem) | {"enable_batch_invariant": True}
    alone = call | {name: call[name][:1] for name in ("q", "block_table", "cache_seqlens")}
    assert_same([x[:1] for x in check(problem, call)], flash_mla_with_kvcache(**alone))


def test_empty_batch():
    problem = random_problem([], DRAFTS)
    check(problem, call_for(problem))


def test_metadata_in_both_call_styles(on_reference):
    metadata, num_splits = get_mla_metadata()
    assert isinstance(metadata, flash_mla.FlashMLASchedMeta) and num_splits is None
    problem = random_problem([5, 9, 2], DRAFTS)
    call = call_for(problem)
    lengths = call["cache_seqlens"]
    for metadata, num_splits in (
        get_mla_metadata(lengths, 16, 1),
        get_mla_metadata(cache_seqlens=lengths, num_q_tokens_per_head_k=16, num_heads_k=1),
    ):
        assert metadata.dtype == torch.int32 and num_splits.shape == (4,)
        check(problem, call | {"tile_scheduler_metadata": metadata, "num_splits": num_splits})


@pytest.mark.parametrize("invariant", [False, True])
def test_only_the_op_runs(on_reference, invariant):
    call = call_for(random_problem([5, 9], DRAFTS))
    with Recorder() as recorder:
        get_mla_metadata(call["cache_seqlens"], 16, 1)
        flash_mla_with_kvcache(**call, enable_batch_invariant=invariant)
    ((op, args),) = recorder.calls
    assert op is torch.ops.foveal.mla_decode.default
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=True))
    assert named["batch_invariant"] is invariant


SPARSE = "attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length"
BAD = {f"^{name} is (given|a tensor)": {name: index([0])} for name in SPARSE.split()} | {
    "^head_dim_v is 256": {"head_dim_v": 256},
    "^tile_scheduler_metadata is a NoneType": {"tile_scheduler_metadata": None},
    "^num_splits is a float": {"num_splits": 0.07},
    "^softmax_scale is nan": {"softmax_scale": float("nan")},
    "^causal is a str": {"causal": "no"},
    "^enable_batch_invariant is a NoneType": {"enable_batch_invariant": None},
    r"^q has shape \[4, 8, 576\]": {"q": empty(4, 8, 576)},
    r"^q has shape \[2, 0, 8, 576\]": {"q": empty(2, 0, 8, 576)},
    r"^q has shape \[2, 2, 8, 192\]": {"q": empty(2, 2, 8, 192)},
    "^q has dtype torch.float8_e4m3fn": {"q": empty(2, 2, 8, 576, dtype=FN)},
    "^q has dtype torch.bfloat16, but the cache": {"k_cache": empty(9, 64, 1, 576, dtype=FP16)},
    "^k_cache has dtype .* is_fp8_kvcache is True": {"is_fp8_kvcache": True},
    "^k_cache has dtype .* is_fp8_kvcache is False": {"k_cache": empty(9, 64, 1, 576, dtype=FN)},
    "^k_cache has shape .* an FP8 layout": {
        "k_cache": empty(9, 64, 1, 584, dtype=torch.uint8),
        "is_fp8_kvcache": True,
    },
    r"^k_cache has shape \[9, 64, 576\]": {"k_cache": empty(9, 64, 576)},
    "^k_cache has 3 KV heads": {"k_cache": empty(9, 64, 3, 576)},
    "^kv_format is 'V32'": {"kv_format": "V32"},
    "^descale_k is given, but q has": {"descale_k": empty(1).float()},
    "^q has 2048 heads": {"q": empty(1, 1, 1, 576).expand(2**30, 1, 2048, -1)},
    "^block_table is a NoneType": {"block_table": None},
    "^cache_seqlens is a NoneType": {"cache_seqlens": None},
    "^cache_seqlens has dtype torch.int16": {"cache_seqlens": index([5, 9]).short()},
    r"^cache_seqlens has shape \[4\]": {
        "cache_seqlens": index([1] * 4),
        "block_table": index([[0]] * 4),
    },
    "^out has shape": {"out": empty(4, 1, 8, 512).fill_(7)},
    "^out has dtype": {"out": empty(2, 2, 8, 512, dtype=FP16).fill_(7)},
    "^out has strides": {"out": empty(2, 2, 8, 512).fill_(7).transpose(0, 1)},
}


@pytest.mark.parametrize("message", BAD)
def test_refuses(message):
    call = call_for(random_problem([5, 9], DRAFTS)) | {"out": empty(2, 2, 8, 512).fill_(7)}
    call |= BAD[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        flash_mla_with_kvcache(**call)
    assert (call["out"] == 7).all()


def test_a_descale_for_each_request_is_not_taken_as_one_for_each_head():
    q, kv = empty(16, 1, 16, 576, dtype=FN), empty(1, 64, 1, 576, dtype=FN)
    batch, ones = (index([[0]] * 16), index([1] * 16)), torch.ones(16, device=DEVICE)
    with pytest.raises(ValueError, match=r"descale_q has shape \[16\]"):
        flash_mla_with_kvcache(q, kv, *batch, 512, get_mla_metadata()[0], descale_q=ones)
