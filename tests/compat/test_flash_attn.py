"""The FlashAttention drop-in. On the kernels these tests share five attention binaries."""

import itertools

import numpy
import pytest
import torch
from support.binaries import TARGETS
from support.cache_bytes import FN, FP16, assert_same_bytes
from support.graphs import capture
from support.kvcache_calls import ROOM, assert_result, check, random_call
from support.machine import DEVICE
from support.mla_problems import index
from support.plain_attention import (
    Recorded,
    on_each_backend,
    on_the_reference,
    parameters_of,
    to_device,
)

import foveal
from foveal.compat.flash_attn import _kvcache, flash_attn_with_kvcache

PAGED = {"new": 2, "page": 16, "pairs": 24}


def test_signature():
    expected = """q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None
        cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False
        window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0
        return_softmax_lse=False"""
    assert parameters_of(flash_attn_with_kvcache) == expected.split()


@on_each_backend
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "softmax_scale": 0.2},
        {"rotary_interleaved": False, "num_splits": 4},  # every query is at cache_seqlens
        {"window_size": (20, 1), "new": 1, "pairs": 64},
        {"causal": True, "new": 3, "pairs": 0, "lengths": (ROOM - 3, 31)},
        {"causal": True, "tokens": 19, "new": 19, "lengths": (33, 0)},
    ],
)
def test_append_through_a_block_table(options):
    check(random_call(**PAGED | options))


@on_each_backend
@pytest.mark.parametrize(
    ("lengths", "given"), [((70, 0, 1), "tensor"), ((ROOM,) * 2, None), ((37,) * 2, 37), ((0,), 0)]
)
def test_forms_of_cache_seqlens(lengths, given):
    call = random_call(lengths, causal=True)
    check(call if given == "tensor" else call | {"cache_seqlens": given})


@on_each_backend
def test_leftpad_alibi_and_softcap():
    options = {"alibi_slopes": torch.rand(3, 6) / 4, "softcap": 1.5, "causal": True}
    pads = index([67, 0, 15], "cpu")
    check(random_call(new=2, pairs=16, dtype=FP16, size=64, cache_leftpad=pads, **options))


@on_each_backend
def test_cache_batch_idx_and_an_int_length():
    call = random_call((65,) * 3, new=2, pairs=64, cache_batch_idx=index([4, 0, 2], "cpu"))
    check(call | {"cache_seqlens": 65})


@on_each_backend
@pytest.mark.parametrize("pairs", [0, 24])
def test_views(pairs):
    """The inputs are slices of one QKV, and K and V share pages whose heads lie outside tokens."""
    call = random_call(**PAGED | {"pairs": pairs}, causal=True)
    on = to_device(call, DEVICE)
    qkv = torch.cat([on["q"], on["k"], on["v"]], 2).repeat(1, 2, 1, 1)[:, :2]
    kv = torch.stack([on["k_cache"].transpose(1, 2), on["v_cache"].transpose(1, 2)], 1)
    check(
        call,
        q=qkv[:, :, :6], k=qkv[:, :, 6:8], v=on["v"].mT.contiguous().mT,
        k_cache=kv[:, 0].transpose(1, 2), v_cache=kv[:, 1].transpose(1, 2),
        block_table=on["block_table"].T.contiguous().T,
        cache_seqlens=on["cache_seqlens"].repeat_interleave(2)[::2],
    )  # fmt: skip


WINDOWS = (-1, -1), (0, 0), (5, -1), [-1, 1], (7, 2), (-3, -2), (ROOM, 10**10)


@on_the_reference
@pytest.mark.parametrize(("causal", "window"), list(itertools.product([False, True], WINDOWS)))
def test_masks_on_the_reference(causal, window):
    options = {"causal": causal, "window_size": window, "alibi_slopes": torch.rand(6) / 4}
    for page, new in [(0, 0), (3, 1), (32, 5)]:
        sizes = {"tokens": 3, "new": new, "page": page, "pairs": 4 * bool(new), "size": 24}
        check(random_call(**sizes, cache_leftpad=index([9, 0, 15], "cpu"), **options))


@on_the_reference
def test_loose_arguments():
    call = random_call(**PAGED, window_size=(4, 1))
    check(call, window_size=torch.tensor([4, 1]), q=call["q"].to(DEVICE).mT.contiguous().mT)
    check(random_call((ROOM,), page=16) | {"cache_seqlens": None})
    check(call | {"k": call["k"][:, :0], "v": call["v"][:, :0]})
    check(call, softcap=-1.0, num_splits=-1, window_size=tuple(torch.tensor([4, 1])))
    call = random_call((9, 9), softmax_scale=0.25) | {"cache_seqlens": 9}
    arguments = to_device(call, DEVICE) | {"softmax_scale": torch.tensor(0.25)}
    arguments |= {"cache_seqlens": numpy.int64(9), "num_splits": numpy.int32(2)}
    assert_result(flash_attn_with_kvcache(**arguments, return_softmax_lse=True), arguments, call)


@on_each_backend
@pytest.mark.parametrize("options", [PAGED, {}])
def test_a_head_size_that_8_does_not_divide(options):
    check(random_call(**options, size=123, causal=True))


@on_the_reference
def test_a_length_from_a_tensor_in_a_compiled_graph():
    def attend(cache_seqlens, **arguments):
        return flash_attn_with_kvcache(**arguments, cache_seqlens=cache_seqlens[0].item())

    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
        check(random_call((21, 21), causal=True), compiled)


@on_the_reference
def test_without_the_lse_and_without_requests():
    call = to_device(random_call(**PAGED), DEVICE)
    out = flash_attn_with_kvcache(**call)
    assert torch.equal(out, flash_attn_with_kvcache(**call, return_softmax_lse=True)[0])
    empty = {name: call[name][:0] for name in ("q", "k", "v", "cache_seqlens", "block_table")}
    assert flash_attn_with_kvcache(**call | empty).shape == (0, 2, 6, 128)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


BAD = {
    "q is a NoneType": lambda c: {"q": None},
    r"q has shape \[2, 6, 128\]": lambda c: {"q": c["q"][0]},
    "q has dtype torch.float32": lambda c: {"q": c["q"].float()},
    "pass at least one token": lambda c: {"q": c["q"][:, :0]},
    r"k_cache has shape .*100\]; pass heads of q's size": lambda c: {"q": c["q"][..., :100]},
    r"rotary_cos has shape \[96, 24\], but a head has 47": lambda c: {
        name: c[name][..., :47] for name in ("q", "k", "v", "k_cache", "v_cache")
    },
    "k_cache has 2 KV heads, and q has 5": lambda c: {"q": c["q"][:, :, :5]},
    "k_cache has dtype torch.float8_e4m3fn": lambda c: {"k_cache": c["k_cache"].to(FN)},
    "k_cache has strides": lambda c: {"k_cache": c["k_cache"].mT.contiguous().mT},
    "v_cache has shape .* the shape of k_cache": lambda c: {"v_cache": c["v_cache"][1:]},
    "k_cache has room for 2 requests": lambda c: {
        "block_table": None, "k_cache": c["k_cache"][:2], "v_cache": c["v_cache"][:2]
    },
    "v is a NoneType": lambda c: {"v": None},
    "v is given, but k is None": lambda c: {"k": None},
    "rotary_cos is given, but k is None": lambda c: {"k": None, "v": None},
    "k is a list": lambda c: {"k": [1]},
    r"k has shape \[2, 2, 2, 128\]": lambda c: {"k": c["k"][:2]},
    "k has 2 keys a request, but there is room for 0": lambda c: {"block_table": zeros(3, 0)},
    "rotary_sin is a NoneType": lambda c: {"rotary_sin": None},
    "rotary_cos is a NoneType": lambda c: {"rotary_cos": None},
    "rotary_cos has 96 rows, but .* room for 112": lambda c: {"block_table": zeros(3, 7)},
    r"rotary_cos has shape \[96, 72\]": lambda c: {"rotary_cos": c["rotary_cos"].repeat(1, 3)},
    "cache_seqlens is None": lambda c: {"cache_seqlens": None},
    "cache_seqlens is 3.0": lambda c: {"cache_seqlens": 3.0},
    "cache_seqlens is -1": lambda c: {"cache_seqlens": -1},
    "is 95 and 2 keys are new, but block_table has room for 96": lambda c: {"cache_seqlens": 95},
    "but k_cache has room for 16": lambda c: {"cache_seqlens": 15, "block_table": None},
    "cache_seqlens has dtype torch.int64": lambda c: {"cache_seqlens": zeros(3).long()},
    r"cache_seqlens has shape \[6\]": lambda c: {"cache_seqlens": zeros(6)},
    r"block_table has shape \[2, 6\]": lambda c: {"block_table": zeros(2, 6)},
    "block_table is a list": lambda c: {"block_table": [0], "cache_seqlens": 1},
    "cache_batch_idx is given beside block_table": lambda c: {"cache_batch_idx": zeros(3)},
    r"cache_batch_idx has shape \[2\]": lambda c: {"cache_batch_idx": zeros(2)},
    r"cache_leftpad has shape \[2\]": lambda c: {"cache_leftpad": zeros(2)},
    r"alibi_slopes has shape \[2\]": lambda c: {"alibi_slopes": zeros(2).float()},
    "softmax_scale is nan": lambda c: {"softmax_scale": float("nan")},
    "softcap is inf": lambda c: {"softcap": float("inf")},
    "causal is a float": lambda c: {"causal": 0.1},
    "rotary_interleaved is a str": lambda c: {"rotary_interleaved": "no"},
    "window_size is 7": lambda c: {"window_size": 7},
    "num_splits is 129": lambda c: {"num_splits": 129},
    "num_splits is None": lambda c: {"num_splits": None},
}  # fmt: skip
BAD_CONTENTS = {
    r"cache_seqlens\[0\] is 95, but there is room": lambda c: c["cache_seqlens"][0].fill_(95),
    r"cache_seqlens\[1\] is -1": lambda c: c["cache_seqlens"][1].fill_(-1),
    "block_table gives request 2 the page 19": lambda c: c["block_table"][2, 1].fill_(19),
    "request 0's pages in block_table: entry 0 is -1": lambda c: c["block_table"][0, 0].fill_(-1),
}


def assert_refused(call, message, function=flash_attn_with_kvcache):
    arguments = to_device(call, DEVICE)
    with pytest.raises((TypeError, ValueError), match=message):
        function(**arguments)
    assert_same_bytes(arguments["k_cache"], call["k_cache"])
    assert_same_bytes(arguments["v_cache"], call["v_cache"])


@on_the_reference
def test_flags_may_be_ints():
    check(random_call(**PAGED, causal=1, rotary_interleaved=0))


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_raises_before_any_write(message):
    call = random_call(**PAGED)
    assert_refused(call | BAD[message](call), message)


@pytest.mark.parametrize("message", BAD_CONTENTS)
def test_bad_contents_raise_before_any_write(backend, message, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    monkeypatch.setenv("FOVEAL_CHECK", str(int(backend != "reference")))
    call = random_call(**PAGED, return_softmax_lse=True)
    BAD_CONTENTS[message](call)
    assert_refused(call, message)


@on_the_reference
def test_queries_past_the_tables():
    call = random_call((ROOM - 1,), new=1, pairs=8, causal=True)
    assert_refused(call, "rotary_cos has 96 rows, and every query needs one")
    assert_refused(call | {"cache_seqlens": ROOM - 1}, "rotary_cos has 96 rows")


@on_the_reference
def test_torch_compile():
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)
    for length in (20, 21, 22):
        call = random_call((length,) * 2, **PAGED, causal=True)
        call["k"], call["v"] = call["k"].clone(), call["v"].clone()
        check(call | {"cache_seqlens": length}, compiled)
    assert_refused(call | {"alibi_slopes": torch.ones(5)}, "alibi_slopes has shape", compiled)


@on_the_reference
@pytest.mark.parametrize(("options", "launches"), [(PAGED, 3), ({}, 2)])
def test_one_op_with_the_launches_of_the_native_calls(options, launches, monkeypatch):
    call, seen = to_device(random_call(**options), DEVICE), []
    with Recorded() as recorded:
        flash_attn_with_kvcache(**call)
    assert len(recorded.names) == 1 and recorded.names[0].startswith("foveal::")
    for op in (_kvcache.ATTEND_ONLY, _kvcache.APPEND_AND_ATTEND):
        monkeypatch.setitem(vars(op), "_run", lambda *arguments: seen.append(arguments))
    flash_attn_with_kvcache(**call | {"cache_seqlens": 5})
    ((record, *_),) = seen
    assert record.kv_lens.stride() == (0,)  # a view, which no kernel had to fill
    program = op.program(record, "portable", TARGETS["sm_90"])
    assert len(program.launches) == launches


@on_each_backend
def test_a_plan_writes_nothing():
    call = random_call(**PAGED, return_softmax_lse=True)
    arguments = to_device(call, DEVICE)
    plan = foveal.plan(flash_attn_with_kvcache, **arguments)
    assert plan.backend == "reference" or max(x.keys.stop for x in plan.segments) == 72
    assert_same_bytes(arguments["k_cache"], call["k_cache"])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_graph_follows_its_lengths_and_calls_never_wait(kernel, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", kernel)
    options = PAGED | {"causal": True, "return_softmax_lse": True}
    arguments = to_device(random_call((0, 0, 0), **options), DEVICE)
    graph, result = capture(lambda: flash_attn_with_kvcache(**arguments))
    flash_attn_with_kvcache(**arguments | {"cache_seqlens": 0})
    torch.cuda.set_sync_debug_mode("error")
    try:
        for lengths in (1, arguments["cache_seqlens"]):
            flash_attn_with_kvcache(**arguments | {"cache_seqlens": lengths})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    call = random_call((94, 15, 64), **options)
    for name, x in call.items():
        if isinstance(x, torch.Tensor):
            arguments[name].copy_(x)
    graph.replay()
    assert_result(result, arguments, call)
