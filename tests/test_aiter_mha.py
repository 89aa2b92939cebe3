"""AITER's `mha`, and the FP8 calls of `mha_v3`."""

import pytest
import torch
from cache_bytes import FN, FNUZ, FP16
from graphs import capture
from machine import DEVICE
from mha_calls import (
    assert_gradients,
    assert_result,
    assert_signed_weights,
    dense,
    expected,
    ragged,
    spans,
)
from plain_attention import Recorded, on_each_backend, on_the_reference, parameters_of
from problems import BOUNDS, FP8_CORES_BOUND, assert_rows_close, index
from torch._subclasses import FakeTensorMode

from foveal.compat.aiter import dtypes
from foveal.compat.aiter.ops.triton.attention import mha, mha_v3

VARLEN = "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
MASKS = "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1)"
SIGNATURES = {
    mha.flash_attn_func: f"""q k v {MASKS} bias=None alibi_slopes=None deterministic=True
        return_lse=False return_attn_probs=False sink=None config=None""",
    mha.flash_attn_varlen_func: f"""{VARLEN} {MASKS} bias=None alibi_slopes=None
        deterministic=False return_lse=False return_attn_probs=False block_table=None out=None
        sink=None config=None""",
    mha_v3.flash_attn_fp8_func: """q k v softmax_scale=None causal=False qv=None
        window_size=(-1,-1) attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None
        deterministic=False sm_margin=0""",
    mha_v3.flash_attn_varlen_fp8_func: f"""{VARLEN} softmax_scale=None causal=False
        window_size=(-1,-1) attention_chunk=0 softcap=0.0 deterministic=False sm_margin=0""",
}


def plain(**call):
    return (mha.flash_attn_varlen_func if "cu_seqlens_q" in call else mha.flash_attn_func)(**call)


def fp8(**call):
    if "cu_seqlens_q" in call:
        return mha_v3.flash_attn_varlen_fp8_func(**call)
    return mha_v3.flash_attn_fp8_func(**call)


def check(call, **arguments):
    out, lse, s_dmask = plain(**call | arguments, return_lse=True, return_attn_probs=True)
    assert (s_dmask is None) == ("dropout_p" not in call)
    assert_result(call, out, lse if "cu_seqlens_q" in call else lse.mT, 0, s_dmask)
    return s_dmask


def rounded(call):
    """With the values that FP8 keeps of each request's heads that share a KV head."""
    call, kv_heads = dict(call), call["k"].shape[-2]
    for name in "qkv":
        call[name] = call[name].to("cpu", torch.float32, copy=True)
        for span in spans(call):
            for part in call[name][span[name != "q"]].chunk(kv_heads, 1):
                if part.any():
                    scale = part.abs().max() / torch.finfo(dtypes.fp8).max
                    part.copy_((part / scale).to(dtypes.fp8).float() * scale)
    return call


def check_fp8(call, backend="reference", out=None):
    out = fp8(**call) if out is None else out
    bounds = {"hopper": FP8_CORES_BOUND, "portable": BOUNDS[FP16], "reference": None}
    assert out.dtype == torch.float32
    assert_rows_close(out.cpu(), expected(rounded(call))[0], bounds[backend])


@pytest.mark.parametrize("function", SIGNATURES)
def test_signature(function):
    assert parameters_of(function) == SIGNATURES[function].split()


@on_each_backend
@pytest.mark.parametrize("make", [lambda **options: dense(9, 4, **options), ragged])
def test_mla_heads_and_rows_without_keys(make):
    check(make(heads=(2, 2), size=192, v_size=128, causal=True))


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_options(make):
    call = make(dtype=torch.float32, size=41, softmax_scale=0.3, window_size=(5, -1))
    slopes = torch.rand(len(spans(call)), 4, device=DEVICE)
    check(call | {"alibi_slopes": slopes, "sink": torch.randn(4, device=DEVICE)})


@on_the_reference
def test_a_left_side_of_0_alone_is_no_window():
    check(dense(causal=True), window_size=(0, -1))
    check(dense(window_size=(0, 2)))


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_results_and_one_op(make):
    call = make()
    with Recorded() as recorded:
        out, _ = plain(**call, return_lse=True)
    assert recorded.names == ["foveal::flash_attention"]
    assert torch.equal(plain(**call), out)
    assert plain(**call, return_attn_probs=True)[1:] == (None,)


@on_the_reference
def test_out_is_written():
    call = ragged(size=192, v_size=128, causal=True)
    out = call["q"].new_full((30, 4, 128), torch.nan)
    found, lse = plain(**call, out=out, return_lse=True)
    assert found is out
    assert_result(call, out, lse, 0)


@on_the_reference
def test_dropout():
    call = ragged(dtype=torch.float32, dropout_p=0.2, max_seqlen_q=25, max_seqlen_k=50)
    s_dmask = check(call)
    assert s_dmask.shape == (4, 4, 25, 50) and s_dmask.dtype == torch.float32
    assert_signed_weights(call, s_dmask)


@on_each_backend
def test_gradients_beside_an_lse_of_0():
    call = dense(9, 4, (2, 2), size=192, v_size=128, causal=True)
    leaves = [call[name].requires_grad_() for name in "qkv"]
    assert_gradients(leaves, plain(**call), expected(call)[0])


@on_the_reference
def test_gradients_reach_the_sink():
    call = ragged(dtype=torch.float32, causal=True, sink=torch.randn(4, device=DEVICE))
    leaves = [call[name].requires_grad_() for name in ("q", "k", "v", "sink")]
    assert_gradients(leaves, plain(**call), expected(call)[0])
    with pytest.raises(ValueError, match="out is given and q has requires_grad"):
        plain(**call, out=torch.empty_like(call["q"]))


@pytest.mark.parametrize("make", [dense, ragged])
def test_fp8_has_a_scale_for_each_request_and_kv_head(chosen, make):
    call = make(size=128, causal=True)
    for request, (rows, keys) in enumerate(spans(call)):  # one scale would flush most to zero
        for kv_head in range(2):
            factor = 1e3 ** (request + 2 * kv_head - 2)
            call["q"][rows][:, 2 * kv_head : 2 * kv_head + 2] *= factor
            call["k"][keys][:, kv_head] /= factor
            call["v"][keys][:, kv_head] *= factor
    check_fp8(call, chosen)


def test_fp8_of_zeros_and_of_tokens_of_no_request(chosen):
    call = ragged(((2, 3), (9, 12), (5, 7), (4, 1)), size=128, causal=True)
    call["q"][2:11], call["k"][3:15], call["v"][15:22, 0] = 0, 0, 0
    for name, first, stop in ("q", 2, 16), ("k", 3, 22), ("v", 3, 22):
        call[name][:first] = call[name][stop:] = torch.nan
    check_fp8(call | {name: call[name][1:-1] for name in call if name.startswith("cu_")}, chosen)


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
@pytest.mark.parametrize(("dtype", "flavour"), [(FP16, FN), (torch.float32, FNUZ)])
def test_fp8_options(make, dtype, flavour, monkeypatch):
    monkeypatch.setattr(dtypes, "fp8", flavour)
    options = {"softmax_scale": 0.3, "window_size": (0, 4), "softcap": 2.0, "attention_chunk": 1}
    check_fp8(make(dtype=dtype, size=41, **options))


@on_the_reference
@pytest.mark.parametrize(("tokens", "keys"), [(3, 0), (0, 3)])
def test_fp8_of_nothing(tokens, keys):
    check_fp8(dense(tokens, keys))
    check_fp8(ragged([(tokens, keys)]))


def test_fp8_reads_nothing_on_the_host():
    call = ragged()
    with FakeTensorMode() as mode:  # whose tensors have no values
        out = fp8(**{n: mode.from_tensor(x) if torch.is_tensor(x) else x for n, x in call.items()})
    assert out.shape == call["q"].shape


@pytest.mark.gpu
def test_a_graph_of_fp8_follows_its_lengths(kernel, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", kernel)
    call = ragged(size=128, causal=True)
    graph, out = capture(lambda: fp8(**call))
    call["cu_seqlens_q"].copy_(index([0, 1, 8, 20, 30]))
    call["cu_seqlens_k"].copy_(index([0, 9, 16, 30, 47]))
    graph.replay()
    check_fp8(call, kernel, out)


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


BAD = {
    r"bias is a tensor \[11, 37\].*alibi_slopes": lambda: plain(**dense(bias=ones(11, 37))),
    r"bias is a tensor \[3\]": lambda: plain(**ragged(bias=ones(3))),
    "config is {'BLOCK_M': 64}": lambda: plain(**dense(config={"BLOCK_M": 64})),
    "config is {}": lambda: plain(**ragged(config={})),
    "block_table is .*unified_attention": lambda: plain(**ragged(block_table=index([[0]]))),
    r"sink has shape \[3\]": lambda: plain(**dense(sink=ones(3))),
    "out has dtype": lambda: plain(**ragged(out=ones(30, 4, 64))),
    "out is given, but v has a head size of 59": lambda: plain(**ragged(size=59, out=ones(1))),
    "qv is a tensor": lambda: fp8(**dense(qv=ones(2))),
    "num_splits is 2": lambda: fp8(**dense(num_splits=2)),
    "pack_gqa is True": lambda: fp8(**dense(pack_gqa=True)),
    "attention_chunk is 64": lambda: fp8(**dense(attention_chunk=64)),
    "sm_margin is 8": lambda: fp8(**ragged(sm_margin=8)),
    "q has dtype torch.float8_e4m3fn": lambda: fp8(**dense(dtype=FN)),
    "v has dtype torch.float32.*one dtype": lambda: fp8(**dense(v=ones(2, 37, 2, 64))),
    "k has 3 KV heads": lambda: fp8(**dense(heads=(4, 3))),
    r"v has shape \[2, 36": lambda: fp8(**dense(v=dense(keys=36)["v"])),
    "cu_seqlens_q has dtype": lambda: fp8(**ragged(cu_seqlens_q=ones(5))),
    "k requires a gradient.*FP8": lambda: fp8(**dense(k=dense()["k"].requires_grad_())),
}


@on_the_reference
@pytest.mark.parametrize("message", BAD)
def test_refused(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        BAD[message]()
