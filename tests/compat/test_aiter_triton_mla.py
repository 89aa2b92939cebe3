"""AITER's Triton MLA: over a block table, and over each token's own slots."""

import pytest
import torch
from support.cache_bytes import BF16, FN, scalar
from support.machine import DEVICE
from support.mla_problems import (
    SCALE,
    assert_close,
    assert_rows_close,
    index,
    offsets,
    random_problem,
)
from support.mla_variants import Variant
from support.plain_attention import attend, on_each_backend

import foveal
from foveal.compat.aiter.ops.triton.attention import mla
from foveal.compat.aiter.ops.triton.attention.sparse_mla import sparse_mla_fwd


def table_call(problem):
    q, kv, batch, *_ = problem.lay_out()
    cu_seqlens_q, _, seqused_k, block_tables, _ = batch._indices
    return {
        "q": q.data,
        "kv_buffer": kv.data[:, :, None],
        "out": torch.full((*problem.q.shape[:2], 512), 7, dtype=BF16, device=DEVICE),
        "cu_seqlens_q": cu_seqlens_q,
        "seqused_k": seqused_k,
        "max_seqlen_kv": 0,
        "block_tables": block_tables,
        "softmax_scale": problem.softmax_scale,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "causal": True,
        "q_descale": getattr(q, "scale", None),
        "kv_descale": getattr(kv, "scale", None),
    }


@on_each_backend
@pytest.mark.parametrize("function", [mla.mla_decode_fwd, mla.mla_prefill_fwd])
def test_a_block_table(function):
    problem = random_problem([70, 0, 5], Variant("paged", 16, FN, q_indptr=True, tokens=2))
    call = table_call(problem)
    assert function(**call) is call["out"]
    assert_rows_close(call["out"], problem.expected()[0])


BAD_TABLE = {
    r"qk_rope_head_dim\) is \(448, 128\)": {"kv_lora_rank": 448, "qk_rope_head_dim": 128},
    "^out_scale is a tensor": {"out_scale": scalar(1)},
    "^shuffled_kv_cache is True": {"shuffled_kv_cache": True},
    "^q_descale is a tensor .* q has dtype torch.bfloat16": {"q_descale": scalar(1)},
    "^block_tables is a NoneType": {"block_tables": None},
}


@pytest.mark.parametrize("message", BAD_TABLE)
def test_a_bad_call_over_a_block_table(message):
    call = table_call(random_problem([5], Variant("paged", 16, q_indptr=True)))
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        mla.mla_decode_fwd(**call | BAD_TABLE[message])
    assert (call["out"] == 7).all()


SLOTS = [[5, -1, 31, 2], [], [-1], [-1, 7, 7, 20]]


@on_each_backend
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_ds_mla"])
@pytest.mark.parametrize("has_invalid", [False, True])
def test_sparse(format, has_invalid):
    kv = foveal.quantize(torch.randn(2, 16, 576, device=DEVICE), format)
    q, kept = torch.randn(4, 4, 576).to(BF16), [[n for n in row if n >= 0] for row in SLOTS]
    lists = SLOTS if has_invalid else kept
    sink = torch.tensor([0, 2, -1, -torch.inf]) if has_invalid else None
    indices = index([n for row in lists for n in row])
    out, lse = sparse_mla_fwd(
        q.to(DEVICE), kv.data, index(offsets(map(len, lists))),
        indices if has_invalid else indices.long(), SCALE, kv_scale=getattr(kv, "scale", None),
        has_invalid=has_invalid, attn_sink=sink if sink is None else sink.to(DEVICE),
        return_lse=True,
    )  # fmt: skip
    keys = foveal.dequantize(kv, dtype=torch.float32).cpu().view(32, 1, 576)
    true = [
        attend(row[None], keys[own], keys[own, :, :512], SCALE, False, sinks=sink)
        for row, own in zip(q, kept, strict=True)
    ]
    assert_close((out.cpu(), lse.cpu()), tuple(map(torch.cat, zip(*true, strict=True))))


BAD_SPARSE = {
    "^extra_kv is a tensor": {"extra_kv": scalar(1)},
    "^skip_reduce is True": {"skip_reduce": True},
    r"^attn_sink has shape \[3\]": {"attn_sink": torch.ones(3, device=DEVICE)},
    r"^kv_indptr has shape \[3\]": {"kv_indptr": index([0, 1, 1])},
    r"qk_rope_head_dim\) is \(512, 0\)": {"qk_rope_head_dim": 0},
}


@pytest.mark.parametrize("message", BAD_SPARSE)
def test_a_bad_sparse_call(message):
    x = torch.zeros(1, 4, 576, dtype=BF16, device=DEVICE)
    call = {"q": x, "kv_buffer": x, "kv_indptr": index([0, 1]), "kv_indices": index([0])}
    with pytest.raises((NotImplementedError, ValueError), match=message):
        sparse_mla_fwd(**call | BAD_SPARSE[message], softmax_scale=SCALE)
