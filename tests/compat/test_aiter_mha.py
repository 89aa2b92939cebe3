"""AITER's Triton and top-level `mha`, and the FP8 calls of `mha_v3`."""

import pytest
import torch
from support.cache_bytes import FN, FNUZ, FP16
from support.graphs import capture
from support.machine import DEVICE
from support.mha_calls import (
    assert_gradients,
    assert_result,
    assert_signed_weights,
    dense,
    expected,
    ragged,
    spans,
)
from support.mla_problems import BOUNDS, FP8_CORES_BOUND, assert_rows_close, index
from support.plain_attention import Recorded, on_each_backend, on_the_reference, parameters_of
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence

from foveal.compat import aiter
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
@pytest.mark.parametrize("v_size", [128, 59])
def test_out_is_written(v_size):
    call = ragged(size=192, v_size=v_size, causal=True)
    out = call["q"].new_full((30, 4, v_size), torch.nan)
    found, lse = plain(**call, out=out, return_lse=True, config={"BLOCK_M": 64})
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
    out = torch.empty_like(call["q"])
    assert plain(**call, out=out) is out
    assert_gradients(leaves, out, expected(call)[0])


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


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_fp8_keeps_a_nan_to_its_own_row(make):
    call = make()
    rows = call["q"].view(-1, 4, 64)
    rows[0, 0] = 0
    true = expected(rounded(call))[0].view(-1, 4, 64)
    rows[0, 0] = torch.nan
    out = fp8(**call).view(-1, 4, 64).cpu()
    assert out[0, 0].isnan().all()
    assert_rows_close(out[1:], true[1:])


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_fp8_has_the_gradients_of_its_quantised_values(make):
    call = make(dtype=torch.float32, causal=True)
    true_call, seed = rounded(call), torch.randn(call["q"].shape)
    leaves, true_leaves = ([x[name].requires_grad_() for name in "qkv"] for x in (call, true_call))
    out = fp8(**call)
    assert_rows_close(out.cpu(), expected(true_call)[0])
    true = torch.autograd.grad(expected(true_call)[0], true_leaves, seed)
    for found, x in zip(torch.autograd.grad(out, leaves, seed.to(DEVICE)), true, strict=True):
        assert_rows_close(found.cpu().flatten(), x.double().flatten())


def top(sink=None, softcap=0.0, **call):
    """The call among AITER's top-level names."""
    if "max_seqlen_q" in call:
        return aiter.flash_attn_varlen_func(**call, sink_ptr=sink, logits_soft_cap=softcap)
    return aiter.flash_attn_func(**call, sink_ptr=sink)


def top_fp8(call, descales):
    q, k, v, *rest = call.values()
    if "cu_seqlens_q" in call:
        return aiter.flash_attn_varlen_fp8_pertensor_func(q, k, v, *descales, *rest, causal=True)
    return aiter.flash_attn_fp8_pertensor_func(q, k, v, *descales, causal=True)


@on_each_backend
@pytest.mark.parametrize("make", [lambda **options: dense(9, 4, **options), ragged])
def test_the_top_level_lse_has_its_heads_first(make):
    call = make(heads=(2, 2), size=192, v_size=128, causal=True)
    out, lse = top(**call, return_lse=True, how_v3_bf16_cvt=0)
    assert_result(call, out, lse.mT, -torch.inf)


@on_the_reference
@pytest.mark.parametrize("window", [(0, -1), (5, 2, 0), (-1, -1, 3)])
def test_top_level_options(window):
    call = ragged(((19, 40), (9, 14)), window_size=window[:2], softcap=2.0, softmax_scale=0.3)
    call |= {"alibi_slopes": torch.rand(4, device=DEVICE), "sink": torch.randn(4, device=DEVICE)}
    given = torch.empty_like(call["q"])
    options = {"window_size": window, "out": given, "min_seqlen_q": 1, "return_attn_probs": True}
    out, lse, s_dmask = top(**call | options, return_lse=True)
    assert out is given and not s_dmask.numel()
    assert_result(call, out, lse.T, -torch.inf)


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_top_level_dropout_returns_random_bytes(make):
    call = make(dtype=torch.float32, dropout_p=0.2)
    out, lse, draws = top(**call, return_lse=True, return_attn_probs=True)
    assert draws.dtype == torch.uint8
    signs = int(255 * 0.8) - draws.float()
    if make is ragged:
        assert draws.shape == (4, 30, 40)
        signs = pad_sequence(
            [signs[:, rows].transpose(0, 1) for rows, _ in spans(call)], True
        ).transpose(1, 2)
    assert_result(call, out, lse.mT, -torch.inf, signs)


@on_the_reference
@pytest.mark.parametrize("is_dense", [False, True])
def test_top_level_padding_may_hold_anything(is_dense):
    call = ragged(dtype=torch.float32, causal=True, alibi_slopes=torch.rand(4, 4, device=DEVICE))
    leaves, padded = [call[name].requires_grad_() for name in "qkv"], dict(call)
    for name in "qkv":
        parts = [call[name][span[name != "q"]] for span in spans(call)]
        padded[name] = pad_sequence(parts, True, torch.nan).flatten(0, int(not is_dense))
    if is_dense:
        padded["cu_seqlens_kv"] = padded.pop("cu_seqlens_k")
        del padded["max_seqlen_q"], padded["max_seqlen_k"]
    else:
        starts = index([*range(5)])
        padded |= {"cu_seqlens_q_padded": 19 * starts, "cu_seqlens_k_padded": 40 * starts}
    out, lse = top(**padded, return_lse=True)
    out, lse = out.view(4, 19, 4, 64), lse.mT.reshape(4, 19, 4)
    is_live = torch.arange(19, device=DEVICE) < call["cu_seqlens_q"].diff()[:, None]
    assert_result(call, out[is_live], lse[is_live], -torch.inf)
    assert not out[~is_live].any()
    assert_gradients(leaves, out[is_live], expected(call)[0])


@pytest.mark.parametrize("make", [dense, ragged])
def test_top_level_fp8_has_a_descale_for_each_request_and_kv_head(chosen, make):
    call = make(size=128, dtype=FN)
    k_descale = torch.rand(len(spans(call)), 2, device=DEVICE) + 0.3
    out = top_fp8(call, [ones(1) / 2, k_descale, None])
    call |= {"q": call["q"].double() / 2, "k": call["k"].double(), "causal": True}
    for scale, (_, keys) in zip(k_descale, spans(call), strict=True):
        call["k"][keys] *= scale[:, None]
    assert out.dtype == torch.bfloat16
    assert_rows_close(out.cpu(), expected(call)[0], FP8_CORES_BOUND if chosen == "hopper" else None)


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
    "block_table is .*aiter.flash_attn_varlen_func": lambda: plain(
        **ragged(block_table=index([[0]]))
    ),
    r"sink has shape \[3\]": lambda: plain(**dense(sink=ones(3))),
    "out has dtype": lambda: plain(**ragged(out=ones(30, 4, 64))),
    r"out has shape \[1\]": lambda: plain(**ragged(size=59, dtype=torch.float32, out=ones(1))),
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
    r"^bias is a tensor \[2\]": lambda: top(**ragged(bias=ones(2))),
    r"^window_size\[2\] is 4": lambda: top(**dense(window_size=(8, 0, 4))),
    r"^sink_ptr has shape \[3\]": lambda: top(**dense(sink=ones(3))),
    r"^cu_seqlens_kv has shape \[2\]": lambda: top(**dense(cu_seqlens_kv=index([0, 5]))),
    "^q has dtype torch.bfloat16": lambda: top_fp8(dense(), [None] * 3),
    r"^k_descale has shape \[3\]": lambda: top_fp8(dense(dtype=FN), [None, ones(3), None]),
}


@on_the_reference
@pytest.mark.parametrize("message", BAD)
def test_refused(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        BAD[message]()
