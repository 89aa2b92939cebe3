"""Whatever index tensors hold, kernels stay within their operands, and bad contents are loud."""

import pytest
import torch
from support import wild
from support.machine import DEVICE, HAS_GPU, finish, start_python
from support.tensors import index, zeros

import foveal
from foveal import Batch, Quantized
from foveal.compat.flash_attn import flash_attn_with_kvcache

SEEDS = range(40 if HAS_GPU else 5)
I32 = torch.int32


def assert_some_are_bad(found):
    assert any(found), "no seed has drawn a fault"


@pytest.mark.parametrize("case", wild.CACHED, ids=str)
def test_attention_over_a_cache(kernel, case):
    assert_some_are_bad([wild.try_cached(case, kernel, seed) for seed in SEEDS])


@pytest.mark.parametrize("backward", [False, True])
def test_flash_attention(kernel, backward, fresh_calls):
    assert_some_are_bad([wild.try_flash(kernel, seed, backward=backward) for seed in SEEDS])


@pytest.mark.parametrize("page_size", [0, 16])
def test_an_append_with_attention(kernel, page_size, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", kernel)
    assert_some_are_bad([wild.try_kvcache(page_size, seed) for seed in SEEDS])


@pytest.mark.parametrize("form", ["latent", "pair", "indexer"])
def test_append(kernel, form):
    assert_some_are_bad([wild.try_append(form, kernel, seed) for seed in SEEDS])


@pytest.mark.parametrize("tokens", [2, 17])
def test_the_indexer(kernel, tokens):
    assert_some_are_bad([wild.try_indexer(tokens, kernel, seed) for seed in SEEDS])


def decode(backend, lengths, q_indptr=None, **more):
    """Over two pages of 64 keys for each request, whose values are 1."""
    kv = Quantized(zeros(4, 64, 576).fill_(1).to(torch.float8_e4m3fn), zeros(1).float() + 1)
    lengths = index(lengths, I32) if isinstance(lengths, list) else lengths
    batch = Batch.paged(lengths, index([[0, 1], [2, 3]], I32), q_indptr=q_indptr)
    q = zeros(2, 16, 576)
    return lambda: foveal.mla_decode(
        q, kv, batch, softmax_scale=1.0, return_lse=True, backend=backend, **more
    )[0]


def test_the_next_call_of_any_op_raises_once_and_does_nothing(kernel):
    out = decode(kernel, [5, 129])().cpu()
    assert (out[0] == 1).all() and out[1].isnan().all()
    logits, chosen = zeros(1, 4).float(), index([[7]], I32)
    message = "an earlier call of foveal.mla_decode had bad contents in kv_lens: request 1 has"
    with pytest.raises(ValueError, match=f"^{message}"):
        foveal.top_k(logits, 1, out=chosen, backend="reference")
    assert chosen.item() == 7
    assert (decode(kernel, [5, 128])() == 1).all()


def test_the_check_raises_at_the_call_itself(kernel, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=r"^kv_lens: entry 1 is 129"):
        decode(kernel, [5, 129])()


def test_a_request_without_tokens_may_have_any_length(kernel):
    assert (decode(kernel, [-(2**31), 70], index([0, 0, 2], I32))() == 1).all()


def test_a_full_cache_takes_nothing_of_its_neighbour(chosen):
    k_cache, v_cache = zeros(2, 2, 8, 2, 64)
    v_cache[1] = 100
    q, k, v = zeros(3, 2, 1, 2, 64)
    with pytest.raises(ValueError, match="cache_seqlens"):
        out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=index([8, 3], I32))
        assert out[0].isnan().all() and (out[1] == 75).all()
        foveal.check_errors()


def test_a_query_past_the_rotary_tables_is_not_left_unrotated(chosen):
    (k_cache, v_cache), (k, v) = zeros(2, 2, 8, 2, 64), zeros(2, 2, 1, 2, 64)
    tables, lengths = zeros(2, 8, 16), index([1, 7], I32)
    with pytest.raises(ValueError, match="rotary_cos"):
        out = flash_attn_with_kvcache(
            zeros(2, 2, 2, 64), k_cache, v_cache, k, v, *tables, lengths, causal=True
        )
        assert not out[0].any() and out[1].isnan().all()
        foveal.check_errors()


def test_an_append_to_a_cache_without_slots_is_loud(backend):
    with pytest.raises(ValueError, match="slots"):
        foveal.append_kv(zeros(0, 4, 576), zeros(1, 576), index([0]), backend=backend)
        wild.assert_reported("append_kv", ())


def test_a_batch_with_more_tiles_than_can_be_counted(kernel):
    """Every request has 2**30 keys, all in one page."""
    requests = 8192 if HAS_GPU else 40  # the interpreter refuses a sum that overflows
    kv = Quantized(zeros(1, 64, 576).to(torch.float8_e4m3fn), zeros(1).float() + 1)
    table = index([[0]], I32).expand(requests, 2**24)
    batch = Batch.paged(index([2**30], I32).expand(requests), table)
    q = zeros(1, 1, 576).expand(requests, -1, -1)
    out, lse = foveal.mla_decode(q, kv, batch, softmax_scale=1.0, return_lse=True, backend=kernel)
    assert out.isnan().all() and lse.isnan().all()
    wild.assert_reported("mla_decode", ["batch"])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_an_fp8_out_gets_its_own_code_for_nan(kernel, dtype):
    out, cache = Quantized(zeros(1, 2, 64).to(dtype), zeros(1).float() + 1), zeros(1, 16, 2, 64)
    batch = Batch.paged(index([3], I32), index([[1]], I32))
    foveal.paged_attention(zeros(1, 2, 64), cache, cache, batch, out=out, backend=kernel)
    assert out.data.cpu().float().isnan().all()
    wild.assert_reported("paged_attention", ["block_table"])


@pytest.mark.gpu
def test_a_graph_reports_on_demand_and_then_goes_on(kernel):
    lengths, graph = index([5, 9], I32), torch.cuda.CUDAGraph()
    call = decode(kernel, lengths)
    call()
    with torch.cuda.graph(graph):
        out = call()
    for length in 9, 2**20, 100:
        lengths[1] = length
        graph.replay()
        assert (out[0] == 1).all() and (out[1].isnan() if length > 128 else out[1] == 1).all()
        wild.assert_reported("mla_decode", ["kv_lens"] * (length > 128))


FIRST_CALL_IN_A_GRAPH = """
import torch, foveal
from support import wild
kv, new = torch.zeros(2, 4, 576, dtype=torch.bfloat16, device="cuda")
slots, graph = torch.tensor([0, 1, 2, 4], device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    foveal.append_kv(kv, new, slots)
graph.replay()
del graph
wild.assert_reported("append_kv", ["slots"])
print("loud")
"""


@pytest.mark.gpu
def test_a_first_call_may_be_captured():
    assert DEVICE.type == "cuda" and "loud" in finish(start_python("-c", FIRST_CALL_IN_A_GRAPH))
