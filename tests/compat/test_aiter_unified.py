"""AITER's `unified_attention`, and its other calls over a paged cache."""

import pytest
import torch
from support.cache_bytes import BF16, FN, FNUZ, FP16, JUNK, junk, raw
from support.machine import DEVICE
from support.mla_problems import BOUNDS, WILD, assert_lse_close, assert_rows_close, index, offsets
from support.plain_attention import (
    Recorded,
    attend,
    on_each_backend,
    on_the_reference,
    parameters_of,
    to_device,
)

from foveal.compat import aiter
from foveal.compat.aiter import dtypes
from foveal.compat.aiter.ops.triton.attention.unified_attention import unified_attention

MIXED, DECODES = ((1, 70), (21, 40), (0, 0), (1, 1), (3, 3)), ((1, 70), (0, 9), (1, 17))
HEADS, PAGE = 6, 16


def places(call, request):
    positions = torch.arange(int(call["seqused_k"][request]))
    return call["block_table"][request, positions // PAGE].long(), positions % PAGE


def random_call(sizes=MIXED, query=BF16, cache=BF16, size=128, **options):
    """`sizes` are each request's tokens and keys. Memory that holds no key is NaN."""
    tokens, lengths = zip(*sizes, strict=True)
    table = torch.randperm(5 * len(sizes)).view(-1, 5).int()
    is_unused = torch.arange(0, 5 * PAGE, PAGE) >= torch.tensor(lengths)[:, None]
    call = {
        "q": torch.randn(sum(tokens), HEADS, size).to(query),
        "out": junk(sum(tokens), HEADS, size, dtype=FP16 if query == FP16 else BF16, device="cpu"),
        "cu_seqlens_q": index(offsets(tokens), "cpu"),
        "max_seqlen_q": max(tokens),
        "seqused_k": index(lengths, "cpu"),
        "max_seqlen_k": 5 * PAGE,
        "softmax_scale": 0.11,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": table.masked_fill(is_unused, WILD),
        "softcap": 0,
    } | dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    for name in "kv":
        pool = torch.full((table.numel(), PAGE, 2, size), torch.nan)
        for request, length in enumerate(lengths):
            pool[places(call, request)] = torch.randn(length, 2, size)
        call[name] = pool.to(cache)
    return call | options


def expected(call):
    def values(name, x, request):
        scale = call[f"{name}_descale"]
        scale = (torch.ones(1) if scale is None else scale).expand(len(call["seqused_k"]), 2)
        return x.double() * scale[request].repeat_interleave(x.shape[1] // 2)[:, None]

    (q, k, v), results = (call[name].double() for name in "qkv"), []
    options = [call[name] for name in ("softmax_scale", "causal", "window_size", "softcap")]
    options += [call.get(name) for name in ("alibi_slopes", "sinks", "qq_bias")]
    for request, rows in enumerate(q.split(call["cu_seqlens_q"].diff().tolist())):
        at = places(call, request)
        tensors = map(values, "qkv", (rows, k[at], v[at]), [request] * 3)
        results.append(attend(*tensors, *options)[0])
    return torch.cat(results)


def check(call, function=unified_attention):
    arguments = to_device(call, DEVICE)
    assert function(**arguments) is arguments["out"]
    assert_rows_close(arguments["out"].cpu(), expected(call))


def descales(**scales):
    return {f"{name}_descale": torch.tensor(scale) for name, scale in scales.items()}


def expanded(call):
    """On the device, with descales as vLLM passes them: views `[requests, kv_heads]`."""
    call = to_device(call, DEVICE)
    names = [name for name in call if name.endswith("_descale") and call[name] is not None]
    return call | {name: call[name].expand(len(call["seqused_k"]), 2) for name in names}


def test_signature():
    names = """q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal
        window_size block_table softcap q_descale k_descale v_descale q_scales=None
        alibi_slopes=None output_scale=None qq_bias=None sinks=None shuffled_kv_cache=False
        skip_reduce=False"""
    assert parameters_of(unified_attention) == names.split()


@on_each_backend
@pytest.mark.parametrize("window", [(-1, -1), (7, 0)])
def test_a_mixed_batch(window):
    check(random_call(window_size=window, **descales(q=0.3, k=1.7, v=0.05)))


@on_each_backend
def test_every_modifier():
    bias = torch.randn(3, 3).masked_fill(
        torch.tensor([[0, 0, 0], [0, 0, 0], [0, 1, 0]]) > 0, -torch.inf
    )
    options = {"alibi_slopes": torch.rand(HEADS) / 4, "sinks": torch.randn(HEADS), "qq_bias": bias}
    sizes = (3, 70), (4, 66), (1, 5)
    check(random_call(sizes, FP16, FP16, 64, softcap=1.5, window_size=(30, 0), **options))


@on_each_backend
@pytest.mark.parametrize("scales", [{"k": 1.7, "v": 0.05}, {}])
def test_an_fp8_cache(scales):
    check(random_call(DECODES, cache=FN, **descales(**scales)))


@on_each_backend
@pytest.mark.parametrize(
    "scales", [{"k": [[0.3, 1.7]], "v": [[0.05, 0.9]]}, {"k": [0.3, 1.7], "v": 2.0}]
)
def test_each_kv_head_has_its_own_descale(scales):
    call = random_call(DECODES, cache=FN, **descales(**scales))
    check(call)
    assert_rows_close(unified_attention(**expanded(call)).cpu(), expected(call))


@on_each_backend
@pytest.mark.parametrize(("query", "cache"), [(FN, FN), (BF16, BF16)])
@pytest.mark.parametrize("shape", [(5, 2), (5, 1), (1, 2)])
def test_each_request_and_kv_head_has_its_own_descale(query, cache, shape):
    scales = {f"{name}_descale": (torch.rand(shape[::-1]) + 0.3).T for name in "qkv"}
    check(random_call(MIXED, query, cache, **scales))


@on_the_reference
def test_a_16_bit_output_with_a_scale():
    call = random_call(DECODES, output_scale=torch.tensor([2.0**-10]))
    limit, true = torch.finfo(dtypes.fp8).max, expected(call) * 2**10
    assert true.abs().max() > limit
    assert_rows_close(unified_attention(**to_device(call, DEVICE)).cpu(), true.clamp(-limit, limit))


@on_the_reference
def test_a_cache_whose_last_axis_is_strided():
    call = random_call()
    check(call | {name: call[name].mT.contiguous().mT for name in "kv"})


@on_each_backend
def test_an_fp8_query_and_output():
    call = random_call(DECODES, FN, FN, **descales(q=0.3, k=1.7, v=0.05))
    call |= {"out": junk(2, HEADS, 128, dtype=FN, device="cpu"), "output_scale": torch.tensor(5e-5)}
    out, true = unified_attention(**to_device(call, DEVICE)).cpu().double(), expected(call) / 5e-5
    assert true.abs().max() > 448
    # Each code is the nearest to some value, and those values are within the bound for bfloat16.
    error = (out - true.clamp(-448, 448)).abs() - (out.abs() / 16).clamp_min(2**-10)
    assert (error.clamp_min(0).norm(dim=-1) <= BOUNDS[BF16] * true.norm(dim=-1)).all()


@on_the_reference
@pytest.mark.parametrize(
    "options",
    [
        {"window_size": (0, 0)},
        {"window_size": [5, 9]},
        {"window_size": (5, 2), "causal": False},
        {"causal": False, "size": 40},
        {"sinks": torch.tensor([0, 1, 2, -1, 3, -torch.inf], dtype=BF16)},
        {"qq_bias": torch.arange(900.0).view(30, 30).sin().T},
        {"query": FN, "cache": FN},
        {"query": FNUZ, "cache": FNUZ, **descales(q=0.3, k=1.7, v=0.05)},
        {"max_seqlen_q": 1, "max_seqlen_k": 2**20},
        {"cache": FN, **descales(v=0.05)},
        descales(k=1.7),
    ],
)
def test_options_on_the_reference(options):
    check(random_call(**options))


@on_the_reference
def test_an_fp8_output_without_a_scale():
    call = random_call(DECODES, out=junk(2, HEADS, 128, dtype=FN, device="cpu"))
    out = unified_attention(**to_device(call, DEVICE))
    assert torch.equal(raw(out), raw(expected(call).float().to(FN)))


@on_the_reference
def test_one_op_and_no_other_kernel():
    call = expanded(random_call(cache=FN, **descales(k=1.7, v=[0.05, 0.9])))
    with Recorded() as recorded:
        unified_attention(**call)
    assert recorded.names == ["foveal::paged_attention_"]


@on_the_reference
def test_torch_compile():
    torch.compiler.reset()
    compiled = torch.compile(unified_attention, backend="aot_eager", fullgraph=True)
    for sizes in (MIXED, DECODES):
        call = random_call(sizes, FN, FN, window_size=(9, 0), **descales(k=1.7, v=[0.05, 0.9]))
        assert_rows_close(compiled(**expanded(call)).cpu(), expected(call))


def fp8(call, **scales):
    return {"k": call["k"].to(FN), "v": call["v"].to(FN), **scales}


ONE = torch.ones(1)
BAD = {
    "q_scales is a tensor": lambda c: {"q_scales": ONE},
    "shuffled_kv_cache is True": lambda c: {"shuffled_kv_cache": True},
    "skip_reduce is True": lambda c: {"skip_reduce": True},
    "max_seqlen_q is -1": lambda c: {"max_seqlen_q": -1},
    "block_table is a NoneType": lambda c: {"block_table": None},
    "cu_seqlens_q is a NoneType": lambda c: {"cu_seqlens_q": None},
    "v is a NoneType": lambda c: {"v": None},
    r"cu_seqlens_q has shape \[5\]": lambda c: {"cu_seqlens_q": c["cu_seqlens_q"][1:]},
    "seqused_k has dtype torch.int16": lambda c: {"seqused_k": c["seqused_k"].short()},
    "k has 2 KV heads, and q has 5": lambda c: {"q": c["q"][:, :5]},
    r"v has shape \[25, 16, 2, 64\]": lambda c: {"v": c["v"][..., :64]},
    "k has dtype torch.uint8": lambda c: {"k": c["k"].to(FN).view(torch.uint8)},
    r"k_descale has shape \[3, 2\], expected \[5, 2\]": lambda c: fp8(
        c, k_descale=torch.ones(3, 2)
    ),
    r"q_descale has shape \[6\]": lambda c: {"q_descale": torch.ones(HEADS)},
    "k_descale is a float": lambda c: fp8(c, k_descale=1.0, v_descale=ONE),
    "v_descale has dtype torch.float64": lambda c: fp8(c, k_descale=ONE, v_descale=ONE.double()),
    "output_scale is a float": lambda c: {"output_scale": 1.0},
    r"output_scale has shape \[2\]": lambda c: {
        "out": junk(*c["q"].shape, dtype=FN),
        "output_scale": torch.ones(2),
    },
    r"qq_bias has shape \[2, 3\]": lambda c: {"qq_bias": torch.ones(2, 3)},
    r"sinks has shape \[1\]": lambda c: {"sinks": ONE},
    "window_size is None": lambda c: {"window_size": None},
    "causal is a str": lambda c: {"causal": "yes"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    call = random_call()
    call = to_device(call | BAD[message](call), DEVICE)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        unified_attention(**call)
    assert (raw(call["out"]) == JUNK).all()


def page_list(call, page_size):
    """The cache in pages of `PAGE` keys or of one, and its `kv_indptr`, pages and last lengths."""
    lengths = call["seqused_k"].tolist()
    slots = [page * PAGE + at for page, at in (places(call, n) for n in range(len(lengths)))]
    pages = [x[::page_size] // page_size for x in slots]
    last = index([(n - 1) % page_size + 1 for n in lengths])
    k, v = (call[name].to(DEVICE).view(-1, page_size, 2, 128) for name in "kv")
    return k, v, index(offsets(map(len, pages))), index(torch.cat(pages).tolist()), last


@on_each_backend
@pytest.mark.parametrize("form", ["tokens", "pages", "table"])
def test_batch_prefill(form):
    options = {"window_size": (30, 0), "softcap": 2.0, "sinks": torch.randn(HEADS)}
    call = random_call(MIXED, FN, FN, **options, **descales(q=[0.3], k=[1.7], v=[0.05]))
    x, (k, v, *pages, last) = (
        to_device(call, DEVICE),
        page_list(call, 1 if form == "tokens" else PAGE),
    )
    more = {
        "tokens": {},
        "pages": {"kv_last_page_lens": last, "out": x["out"]},
        "table": {"block_table": x["block_table"], "seqlen_k": x["seqused_k"]},
    }[form] | {name: x[name] for name in x if name.endswith("_descale")}
    out = aiter.mha_batch_prefill_func(
        x["q"], k.squeeze(1), v.squeeze(1), x["cu_seqlens_q"], *pages, 21, 70, softmax_scale=0.11,
        causal=True, logits_soft_cap=2.0, window_size=(30, -1), sink_ptr=x["sinks"], **more,
    )  # fmt: skip
    assert out.dtype == BF16 and out is more.get("out", out)
    assert_rows_close(out.cpu(), expected(call))


@on_the_reference
def test_varlen_over_a_block_table():
    call = random_call(((4, 70),))
    x = to_device(call, DEVICE)
    out, lse = aiter.flash_attn_varlen_func(
        x["q"], x["k"], x["v"], x["cu_seqlens_q"], index([0, 70]), 4, 70, softmax_scale=0.11,
        causal=True, block_table=x["block_table"], return_lse=True,
    )  # fmt: skip
    at = places(call, 0)
    true_out, true_lse = attend(call["q"], call["k"][at], call["v"][at], 0.11, True)
    assert_rows_close(out.cpu(), true_out)
    assert_lse_close(lse.cpu().T, true_lse)


def ragged_call(call, page_size, layout="NHD", mtp=1):
    x, (k, v, kv_indptr, pages, last) = to_device(call, DEVICE), page_list(call, page_size)
    if layout == "HND":
        k, v = k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
    is_fp8, spare = k.dtype != BF16, index([WILD])
    scales = [x[f"{name}_descale"] if is_fp8 else 9 * ONE.to(DEVICE) for name in "kv"]
    values = (
        x["out"], None, x["q"], k.view(torch.uint8) if is_fp8 else k, v, 0.11,
        torch.cat([kv_indptr, spare]), pages, torch.cat([last, spare]), page_size, 1,
        x.get("alibi_slopes"), "fp8_e4m3" if is_fp8 else "auto", layout, x["softcap"], *scales,
    )  # fmt: skip
    names = parameters_of(aiter.paged_attention_ragged)
    return dict(zip(names, values, strict=False)) | {"mtp": mtp}


@on_each_backend
@pytest.mark.parametrize(("page_size", "layout", "mtp"), [(1, "NHD", 1), (PAGE, "HND", 2)])
def test_paged_attention_ragged(page_size, layout, mtp):
    options = {"cache": dtypes.fp8, **descales(k=1.7, v=0.05)}
    if mtp > 1:
        options = {"softcap": 2.0, "alibi_slopes": torch.rand(HEADS) / 4}
    call = random_call(((mtp, 70), (mtp, 17)), **options)
    arguments = ragged_call(call, page_size, layout, mtp)
    assert aiter.paged_attention_ragged(**arguments) is arguments["out"]
    assert_rows_close(arguments["out"].cpu(), expected(call))


BAD_RAGGED = {
    "^kv_cache_layout is 'NDH'": {"kv_cache_layout": "NDH"},
    "^block_size is 1, but key_cache": {"block_size": 1},
    "^query has 2 tokens, mtp is 3": {"mtp": 3},
    "^key_cache has dtype torch.bfloat16, but kv_cache_dtype": {"kv_cache_dtype": "fp8"},
    "^kv_page_indices is a NoneType": {"kv_page_indices": None},
    "^kv_last_page_lens is a NoneType": {"kv_last_page_lens": None},
}


@pytest.mark.parametrize("message", BAD_RAGGED)
def test_paged_attention_ragged_refuses(message):
    call = ragged_call(random_call(((1, 70), (1, 17))), PAGE) | BAD_RAGGED[message]
    with pytest.raises((TypeError, ValueError), match=message):
        aiter.paged_attention_ragged(**call)
    assert (raw(call["out"]) == JUNK).all()


BAD_BATCH = {
    "^dropout_p is 0.1": {"dropout_p": 0.1},
    "^kv_block_descale is a tensor": {"kv_block_descale": ONE},
    "^sink_size is 4": {"sink_size": 4, "window_size": (8, 0)},
    "^seqlen_k is a tensor": {"seqlen_k": ONE},
    "^seqlen_k is a NoneType": {"block_table": index([[0]])},
    "^kv_last_page_lens is None": {},
}


@pytest.mark.parametrize("message", BAD_BATCH)
def test_batch_prefill_refuses(message):
    call = random_call()
    x, (k, v, *pages, _) = to_device(call, DEVICE), page_list(call, PAGE)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        aiter.mha_batch_prefill_func(
            x["q"], k, v, x["cu_seqlens_q"], *pages, 21, 70, **BAD_BATCH[message]
        )
