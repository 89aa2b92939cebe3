"""AITER's `unified_attention`. On the kernels these tests share four attention binaries."""

import pytest
import torch
from cache_bytes import BF16, FN, FNUZ, FP16, JUNK, junk, raw
from machine import DEVICE
from plain_attention import (
    Recorded,
    attend,
    on_each_backend,
    on_the_reference,
    parameters_of,
    to_device,
)
from problems import BOUNDS, WILD, assert_rows_close, index, offsets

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
    def values(name):
        x, scale = call[name], call[f"{name}_descale"]
        return x.double() * (1 if scale is None else scale.flatten()[0].item())

    (q, k, v), results = map(values, "qkv"), []
    options = [call[name] for name in ("softmax_scale", "causal", "window_size", "softcap")]
    options += [call.get(name) for name in ("alibi_slopes", "sinks", "qq_bias")]
    for request, rows in enumerate(q.split(call["cu_seqlens_q"].diff().tolist())):
        at = places(call, request)
        results.append(attend(rows, k[at], v[at], *options)[0])
    return torch.cat(results)


def check(call, function=unified_attention):
    arguments = to_device(call, DEVICE)
    assert function(**arguments) is arguments["out"]
    assert_rows_close(arguments["out"].cpu(), expected(call))


def descales(**firsts):
    """`[requests, kv_heads]`, of which only element 0 may be read. They are slices."""
    scales = torch.full((len(firsts), 3, 2), torch.nan)
    scales[:, 0, 0] = torch.tensor(list(firsts.values()))
    return {f"{name}_descale": scale for name, scale in zip(firsts, scales, strict=True)}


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
        {"max_seqlen_q": 1, "max_seqlen_k": 70},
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
    call = to_device(random_call(cache=FN, **descales(k=1.7, v=0.05)), DEVICE)
    with Recorded() as recorded:
        unified_attention(**call)
    assert recorded.names == ["foveal::paged_attention"]


@on_the_reference
def test_torch_compile():
    torch.compiler.reset()
    compiled = torch.compile(unified_attention, backend="aot_eager", fullgraph=True)
    for sizes in (MIXED, DECODES):
        check(random_call(sizes, FN, FN, window_size=(9, 0), **descales(k=1.7, v=0.05)), compiled)


def fp8(call, **scales):
    return {"k": call["k"].to(FN), "v": call["v"].to(FN), **scales}


ONE = torch.ones(1)
BAD = {
    "q_scales is a tensor": lambda c: {"q_scales": ONE},
    "shuffled_kv_cache is True": lambda c: {"shuffled_kv_cache": True},
    "skip_reduce is True": lambda c: {"skip_reduce": True},
    "max_seqlen_k is 81, but block_table .* room for 80": lambda c: {"max_seqlen_k": 81},
    "max_seqlen_k is tensor": lambda c: {"max_seqlen_k": torch.tensor(5)},
    "max_seqlen_q is -1": lambda c: {"max_seqlen_q": -1},
    "block_table is a NoneType": lambda c: {"block_table": None},
    "cu_seqlens_q is a NoneType": lambda c: {"cu_seqlens_q": None},
    "v is a NoneType": lambda c: {"v": None},
    r"cu_seqlens_q has shape \[5\]": lambda c: {"cu_seqlens_q": c["cu_seqlens_q"][1:]},
    "seqused_k has dtype torch.int64": lambda c: {"seqused_k": c["seqused_k"].long()},
    "k has 2 KV heads, and q has 5": lambda c: {"q": c["q"][:, :5]},
    r"v has shape \[25, 16, 2, 64\]": lambda c: {"v": c["v"][..., :64]},
    "k has dtype torch.uint8": lambda c: {"k": c["k"].to(FN).view(torch.uint8)},
    "v_descale is None, but the other": lambda c: fp8(c, k_descale=ONE),
    "k_descale is a float": lambda c: fp8(c, k_descale=1.0, v_descale=ONE),
    "v_descale has dtype torch.float64": lambda c: fp8(c, k_descale=ONE, v_descale=ONE.double()),
    "output_scale is given, but out has dtype": lambda c: {"output_scale": ONE},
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
