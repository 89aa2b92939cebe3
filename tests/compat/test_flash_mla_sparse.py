"""The sparse calls of the FlashMLA drop-in."""

import pytest
import torch
from support.flash_mla_calls import DECODE, PREFILL, Recorder, decode_call, prefill_call
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import assert_close, assert_lse_close, assert_same, index
from support.mla_variants import FP16, each
from support.plain_attention import parameters_of
from support.sparse_problems import random_problem, two_caches
from support.sparse_variants import V4_FEW, V4_WIDE, WIDE, WIDE_RECORDS
from support.tensors import empty

from foveal.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache

K = 300 if HAS_GPU else 37


def check(problem, out, lse):
    """Token 0 sees no key."""
    assert lse[0].isposinf().all() and lse[1:].isfinite().all()
    expected, _, without_sinks, _ = problem.expected()
    assert_close((out, lse.masked_fill(lse.isposinf(), -torch.inf)), (expected, without_sinks))


def test_signature():
    expected = "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None out=None"
    expected += " use_legacy=False return_log2_lse=None"
    assert parameters_of(flash_mla_sparse_fwd) == expected.split()


@each([PREFILL, WIDE], [PREFILL])
def test_prefill(backend, variant, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    problem = random_problem(3, K, variant)
    problem.indices[0] = -1
    given = empty(3, variant.heads, 512)
    out, max_logits, lse = flash_mla_sparse_fwd(**prefill_call(problem), out=given)
    assert out is given
    check(problem, out, lse)
    assert_lse_close(max_logits, problem.expected()[3])


@each([DECODE, WIDE_RECORDS], [DECODE])
def test_decode(backend, variant, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    problem = random_problem(4, K, variant)
    problem.indices[0] = -1
    call = decode_call(problem) | {"softmax_scale": problem.softmax_scale}
    for invariant in (False, True):
        out, lse = flash_mla_with_kvcache(**call, enable_batch_invariant=invariant)
        assert lse.shape == (2, variant.heads, 2)
        check(problem, out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1))


@each([V4_FEW, V4_WIDE], [V4_FEW])
def test_decode_over_two_caches(backend, variant, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    problem = two_caches(4, 20, K, variant, 2)
    problem.indices[0] = problem.extra.indices[0] = -1
    call, extra = decode_call(problem), decode_call(problem.extra)
    out, lse = flash_mla_with_kvcache(
        **call, softmax_scale=problem.softmax_scale, extra_k_cache=extra["k_cache"],
        extra_indices_in_kvcache=extra["indices"], extra_topk_length=extra["topk_length"],
    )  # fmt: skip
    check(problem, out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1))


def test_the_default_scale_follows_the_width(on_reference):
    call = decode_call(random_problem(2, 9, DECODE))
    expected = flash_mla_with_kvcache(**call, softmax_scale=576**-0.5)
    assert_same(flash_mla_with_kvcache(**call), expected)


def test_a_width_that_equals_the_right_one_is_taken(on_reference):
    call = prefill_call(random_problem(2, 9, PREFILL))
    assert_same(flash_mla_sparse_fwd(**call, d_v=512.0), flash_mla_sparse_fwd(**call))


def test_only_the_op_runs(on_reference):
    prefill = prefill_call(random_problem(2, 9, PREFILL))
    decode = decode_call(random_problem(4, 9, DECODE))
    with Recorder() as recorder:
        flash_mla_sparse_fwd(**prefill)
        flash_mla_with_kvcache(**decode)
    assert [op for op, _ in recorder.calls] == [torch.ops.foveal.sparse_mla.default] * 2


BOTH = {
    "^indices has dtype torch.int64": {"indices": torch.zeros(2, 2, 1, device=DEVICE).long()},
    "^indices is a ndarray": {"indices": torch.zeros(2, 2, 1, dtype=torch.int32).numpy()},
    r"^indices has shape \[4, 1\]": {"indices": index([[0]] * 4)},
    r"^topk_length has shape \[3\]": {"topk_length": index([1] * 3)},
    r"^attn_sink has shape \[3\]": {"attn_sink": empty(3)},
}
BAD_PREFILL = BOTH | {
    r"^q has shape \[4, 16, 192\]": {"q": empty(4, 16, 192)},
    r"^kv has shape \[9, 2, 576\]": {"kv": empty(9, 2, 576)},
    "^kv has dtype torch.float16": {"kv": empty(9, 1, 576, dtype=FP16)},
    "^kv has dtype torch.uint8.* foveal.sparse_mla": {"kv": empty(9, 1, 656, dtype=torch.uint8)},
    "^d_v is 576": {"d_v": 576},
    "^sm_scale is a NoneType": {"sm_scale": None},
}
BAD_DECODE = BOTH | {
    "^kv_format is 'V32_NO_ROPE'": {"kv_format": "V32_NO_ROPE"},
    "^q has dtype torch.float8_e4m3fn": {"q": empty(2, 2, 16, 576, dtype=torch.float8_e4m3fn)},
    "^causal is True": {"causal": True},
    "^extra_indices_in_kvcache is None": {"extra_k_cache": empty(1)},
    "^k_cache has shape .* an FP8 layout": {"k_cache": empty(9, 64, 1, 584, dtype=torch.uint8)},
    r"^k_cache has shape \[9, 64, 2, 656\], expected \[pages, page_size, 1, 656\];": {
        "k_cache": empty(9, 64, 2, 656, dtype=torch.uint8)
    },
}


@pytest.mark.parametrize("message", BAD_PREFILL)
def test_prefill_refuses(message):
    call = prefill_call(random_problem(4, 9, PREFILL)) | BAD_PREFILL[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        flash_mla_sparse_fwd(**call)


@pytest.mark.parametrize("message", BAD_DECODE)
def test_decode_refuses(message):
    call = decode_call(random_problem(4, 9, DECODE)) | BAD_DECODE[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        flash_mla_with_kvcache(**call)
