"""Operands in the forms that engines hold them give the same bits as tidy ones."""

from functools import partial

import pytest
import torch
from support.machine import DEVICE
from support.tensors import index
from support.wild import assert_near, assert_reported

import foveal
from foveal import Batch, Quantized
from foveal.ops.batch import Indices

I32, TOKENS, HEADS = torch.int32, 3, 16


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def fp8(*shape, format="fp8"):
    return foveal.quantize(normal(*shape), format)


def as_bytes(x, format="fp8"):
    return Quantized(x.data.view(torch.uint8), x.scale, format)


def paged():
    return Batch.paged(index([70, 5, 64], I32), index([[3, 0], [1, 0], [2, 0]], I32))


def mla(kv, width=576):
    return partial(foveal.mla_decode, normal(TOKENS, HEADS, width), kv, paged(), softmax_scale=0.07)


def sparse(kv, width=576):
    chosen = torch.randint(256, (TOKENS, 64), dtype=I32, device=DEVICE)
    return partial(foveal.sparse_mla, normal(TOKENS, HEADS, width), kv, chosen, softmax_scale=0.07)


def gqa(k, v):
    return partial(foveal.paged_attention, normal(TOKENS, HEADS, 128), k, v, paged())


def flash():
    batch = Batch.ragged(index([0, 70], I32), q_indptr=index([0, TOKENS], I32))
    keys = normal(70, 2, 128), normal(70, 2, 128)
    return partial(foveal.flash_attention, normal(TOKENS, HEADS, 128), *keys, batch)


CALLS = {
    "mla_decode": lambda: mla(fp8(4, 64, 576)),
    "sparse_mla": lambda: sparse(fp8(4, 64, 576)),
    "paged_attention": lambda: gqa(fp8(4, 64, 2, 128), fp8(4, 64, 2, 128)),
    "flash_attention": flash,
}


@pytest.mark.parametrize("name", ["mla_decode", "sparse_mla", "paged_attention"])
def test_an_fp8_cache_may_be_bytes(backend, name):
    call = CALLS[name]()
    args = [as_bytes(x) if isinstance(x, Quantized) else x for x in call.args]
    assert torch.equal(call.func(*args, **call.keywords, backend=backend), call(backend=backend))


@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_append_writes_the_bytes_of_the_named_fp8_format(format, is_compiled):
    caches = [fp8(2, 16, 2, 128, format=format) for _ in "kv"]
    copies = [as_bytes(Quantized(x.data.clone(), x.scale), format) for x in caches]
    new, slots = (normal(2, 2, 128), normal(2, 2, 128)), index([17, 3], I32)
    foveal.append_kv(caches, new, slots)
    compiler = partial(torch.compile, fullgraph=True, backend="aot_eager")
    (compiler(foveal.append_kv) if is_compiled else foveal.append_kv)(copies, new, slots)
    for cache, copy in zip(caches, copies, strict=True):
        assert torch.equal(foveal.dequantize(copy), foveal.dequantize(cache))


@pytest.mark.parametrize("name", CALLS)
def test_the_lse_is_written_at_the_callers_strides(backend, name):
    call = partial(CALLS[name](), backend=backend)
    out, expected = call(return_lse=True)
    buffer = torch.full((HEADS, 2 * TOKENS), 7.0, device=DEVICE)
    lse = buffer[:, 1::2].T
    assert torch.equal(call(lse=lse), out)
    assert torch.equal(lse, expected) and (buffer[:, ::2] == 7).all()
    assert call(lse=lse, out=out, return_lse=True)[1] is lse


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_writes_the_callers_lse(name):
    call, lse = CALLS[name](), torch.zeros(HEADS, TOKENS, device=DEVICE).T
    torch.compile(lambda: call(lse=lse), fullgraph=True, backend="aot_eager")()
    assert torch.equal(lse, call(return_lse=True)[1])


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_lse_is_refused(name):
    call, one = CALLS[name](), torch.zeros(1, device=DEVICE)
    wrong = {
        "lse has shape .16, 3.": one.repeat(HEADS, TOKENS),
        "lse has dtype torch.bfloat16": normal(TOKENS, HEADS),
        "lse has .* may overlap": one.expand(TOKENS, HEADS),
        "lse is a bool": True,
    }
    for message, lse in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call(lse=lse)


def test_autograd_cannot_follow_a_write_to_the_lse():
    call = flash()
    call.args[0].requires_grad_()
    with pytest.raises(ValueError, match="lse is given and q has requires_grad=True"):
        call(lse=torch.zeros(TOKENS, HEADS, device=DEVICE))


def with_int64_lengths(call, change=lambda name, x: x):
    """The same call, in which all index tensors but the page numbers are int64."""
    if call.func is foveal.sparse_mla:
        return partial(call, lengths=change("lengths", call.keywords["lengths"].long()))
    fields = call.args[-1]._indices._asdict().items()
    wide = (x if x is None or name == "table" else change(name, x.long()) for name, x in fields)
    return partial(call.func, *call.args[:-1], Batch(_indices=Indices(*wide)), **call.keywords)


def with_page_list():
    offsets, tokens = index([0, 2, 3, 4], I32), index([0, 2, 2, 3], I32)
    batch = Batch.indexed(
        offsets, index([3, 0, 1, 2], I32), index([6, 5, 64], I32), q_indptr=tokens
    )
    call = CALLS["mla_decode"]()
    return partial(call.func, *call.args[:-1], batch, **call.keywords)


LENGTHS = CALLS | {
    "sparse_mla": lambda: partial(CALLS["sparse_mla"](), lengths=index([64, 3, 0], I32)),
    "page list": with_page_list,
}


@pytest.mark.parametrize("name", LENGTHS)
def test_lengths_and_offsets_may_be_int64(backend, name):
    call = partial(LENGTHS[name](), backend=backend)
    assert torch.equal(with_int64_lengths(call)(), call())


@pytest.mark.parametrize("far", [2**32, -(2**32)])
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("paged_attention", "kv_lens"),
        ("flash_attention", "kv_indptr"),
        ("flash_attention", "q_indptr"),
        ("page list", "q_indptr"),
        ("page list", "last_page_lens"),
    ],
)
def test_an_int64_length_does_not_wrap_to_a_valid_one(kernel, name, argument, far):
    def change(field, x):
        x[-1] += far * (field == argument)
        return x

    call = with_int64_lengths(LENGTHS[name](), change)
    assert call(backend=kernel)[-1].isnan().all()
    assert_reported(call.func.__name__, [argument])


def test_a_sparse_int64_length_is_clamped(backend):
    call = partial(CALLS["sparse_mla"](), backend=backend)
    far = index([2**32 + 3, 3 - 2**32, 2**40], torch.int64)
    assert torch.equal(call(lengths=far), call(lengths=index([64, 0, 64], I32)))


def fp8_flash():
    call = flash()
    k, v = (foveal.quantize(x, "fp8") for x in call.args[1:3])
    return partial(call.func, call.args[0], k, v, call.args[3])


def prompt(call, tokens, heads):
    """The call with more rows, so that it takes its largest Q tile."""
    q = normal(tokens * TOKENS, heads, call.args[0].shape[2])
    return partial(call.func, q, *call.args[1:], **call.keywords)


SCALED = CALLS | {
    "flash_attention": fp8_flash,
    "paged prompt": lambda: prompt(CALLS["paged_attention"](), 5, HEADS),
    "mla, 64 heads": lambda: prompt(CALLS["mla_decode"](), 1, 64),
}


@pytest.mark.parametrize("name", SCALED)
def test_an_fp8_query_may_have_a_scale_for_each_head(backend, name):
    """Each head must give what it does when all heads have its scale."""
    call = SCALED[name]()
    codes, heads = call.args[0].to(torch.float8_e4m3fn), call.args[0].shape[1]
    values = torch.tensor([0.25, 1.5, -0.75, 0.0, 1.0], device=DEVICE)
    kind = torch.arange(heads, device=DEVICE) % len(values)

    def attend(scale, backend):
        return call.func(Quantized(codes, scale), *call.args[1:], **call.keywords, backend=backend)

    found = attend(values[kind].repeat_interleave(2)[::2], backend)
    for nth, value in enumerate(values):
        assert_near(found[:, kind == nth], attend(value, "reference")[:, kind == nth].cpu(), 4e-2)
    with pytest.raises(ValueError, match=r"q\.scale has shape \[5\]"):
        attend(values, backend)


def test_a_rope_part_of_width_0_is_none(on_reference):
    kv = normal(4, 64, 512)
    for call in mla(kv, 512), sparse(kv, 512):
        assert torch.equal(call(q_rope=normal(TOKENS, HEADS, 0), kv_rope=kv[..., 512:]), call())
    call = flash()
    assert torch.equal(call(k_rope=normal(70, 0)), call())
    new = normal(1, 512)
    foveal.append_kv(kv, new, index([65], I32), new_rope=normal(1, 0), kv_rope=kv[..., 512:])
    assert torch.equal(kv[1, 1], new[0])


APPENDS = {
    "latent": lambda: ([fp8(2, 16, 576)], [normal(5, 576)]),
    "pair": lambda: ([fp8(2, 16, 2, 128) for _ in "kv"], [normal(5, 2, 128) for _ in "kv"]),
    "indexer": lambda: ([fp8(2, 16, 128, format="fp8_indexer")], [normal(5, 128)]),
}


@pytest.mark.parametrize("kind", APPENDS)
@pytest.mark.parametrize(("count", "positions"), [(2, 2), (2, 5), (0, 5)])
def test_tokens_past_the_last_slot_are_padding(backend, kind, count, positions):
    caches, new = APPENDS[kind]()
    copies = [Quantized(x.data.clone(), x.scale, x.format) for x in caches]
    slots, at = index([17, 3, 9, 10, 11], I32), index([1, 0, 2, 1, 0], I32)
    options = {"cos": normal(3, 32), "sin": normal(3, 32), "backend": backend}

    def append(caches, slots, at):
        operands = (caches, new) if kind == "pair" else (caches[0], new[0])
        foveal.append_kv(*operands, slots, positions=at, **options)

    append(caches, slots[:count], at[:positions])
    slots[count:] = -1
    append(copies, slots, at)
    for cache, copy in zip(caches, copies, strict=True):
        assert torch.equal(cache.data.view(torch.uint8), copy.data.view(torch.uint8))
