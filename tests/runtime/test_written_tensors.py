"""The tensors that ops write: the memory that they may share, and what autograd learns."""

from functools import partial

import pytest
import torch
from support.cache_bytes import BF16, FN, FP32, scalar
from support.flash_problems import random_problem
from support.flash_variants import DENSE, SMALL
from support.machine import HAS_GPU
from support.mla_variants import each
from support.tensors import index, raw, zeros
from support.warming import pretend

import foveal
from foveal import Batch, Quantized
from foveal.compat.aiter.ops.triton.mha import flash_attn_varlen_func
from foveal.compat.flash_attn import flash_attn_with_kvcache

I32 = torch.int32
HEADS, LATENTS = (2, 4, 2, 64), (2, 4, 576)


def paged():
    return Batch.paged(index([4], I32), index([[0]], I32))


def flash(name, x, out):
    given = {each: zeros(*HEADS) for each in "qkv"} | {name: x(*HEADS)}
    return partial(foveal.flash_attention, **given, out=out(*HEADS))


def indexer(op, x, *count, out):
    k = Quantized(x(8, 32, dtype=FN), zeros(8, dtype=FP32))
    q, weights = zeros(1, 4, 32, dtype=FN), zeros(1, 4, dtype=FP32)
    return partial(op, q, k, weights, index([8], I32), *count, out=out)


def merge(x, out):
    lse = zeros(2, 2, dtype=FP32)
    given = zeros(2, 2, 8), lse, x(2, 2, 8), lse
    return partial(foveal.merge_states, *given, out=out(2, 2, 8).transpose(0, 1))


# Each makes a call from two makers of tensors. The second makes the written one.
CALLS = {
    "out starts at the address of k,": partial(flash, "k"),
    "out starts at the address of v,": partial(flash, "v"),
    "out starts at the address of q, with another dtype or other strides": lambda x, out: flash(
        "q", lambda *shape: x(*shape).transpose(0, 2), out
    ),
    "out starts at the address of out_b, with another": merge,
    "out starts at the address of kv, and": lambda x, out: partial(
        foveal.mla_decode, zeros(1, 4, 576), x(*LATENTS), paged(), softmax_scale=1.0,
        out=out(1, 4, 512),
    ),
    "out starts at the address of q, and": lambda x, out: partial(
        foveal.sparse_mla, x(1, 4, 576), zeros(*LATENTS), index([[0]], I32), softmax_scale=1.0,
        out=out(1, 4, 512),
    ),
    "out starts at the address of v, and": lambda x, out: partial(
        foveal.paged_attention, zeros(1, 2, 64), zeros(*HEADS), x(*HEADS), paged(),
        out=out(1, 2, 64),
    ),
    "out starts at the address of k, and": lambda x, out: indexer(
        foveal.indexer_logits, x, out=out(1, 8, dtype=FP32)
    ),
    "out starts at the address of k": lambda x, out: indexer(
        foveal.select_keys, x, 2, out=out(1, 2, dtype=I32)
    ),
    "out starts at the address of logits": lambda x, out: partial(
        foveal.top_k, x(1, 8, dtype=FP32), 2, out=out(1, 2, dtype=I32)
    ),
    "out.data starts at the address of x": lambda x, out: partial(
        foveal.quantize, x(8), "fp8", out=Quantized(out(8, dtype=FN), scalar(1))
    ),
    "out starts at the address of x.data": lambda x, out: partial(
        foveal.dequantize, Quantized(x(8, dtype=FN), scalar(1)), out=out(8)
    ),
    "kv starts at the address of new": lambda x, out: partial(
        foveal.append_kv, out(*LATENTS), x(1, 576), index([5])
    ),
    r"kv\[1\] starts at the address of kv\[0\]": lambda x, out: partial(
        foveal.append_kv, (x(*HEADS), out(*HEADS)), (zeros(1, 2, 64),) * 2, index([5])
    ),
    "v_cache starts at the address of k_cache": lambda x, out: partial(
        flash_attn_with_kvcache, zeros(2, 1, 2, 64), x(*HEADS), out(*HEADS),
        *[zeros(2, 1, 2, 64)] * 2, cache_seqlens=1,
    ),
    "out starts at the address of v": lambda x, out: partial(
        flash_attn_varlen_func, zeros(4, 2, 64), zeros(4, 2, 64), x(4, 2, 64),
        *[index([0, 4], I32)] * 2, 4, 4, out=out(4, 2, 64),
    ),
}  # fmt: skip


def maker(memory):
    """Of tensors that start where it does, and share its version."""
    return lambda *shape, dtype=BF16: memory.view(dtype)[: torch.Size(shape).numel()].view(shape)


@pytest.mark.parametrize("message", CALLS)
def test_the_address_of_another_argument_is_refused(on_reference, message):
    """The first call leaves a prepared call, whose signature the others have."""
    memory = raw(2**14)
    CALLS[message](maker(raw(2**14)), maker(raw(2**14)))()
    call = CALLS[message](*[maker(memory.fill_(7))] * 2)
    for run in call, partial(foveal.plan, call):
        with pytest.raises(ValueError, match=f"^{message}"):
            run()
    assert (memory == 7).all()


@pytest.mark.parametrize("message", CALLS)
def test_a_partial_overlap_is_refused(on_reference, message):
    memory = raw(2**14).fill_(7)
    CALLS[message](maker(raw(2**14)), maker(raw(2**14)[4:]))()
    CALLS[message](maker(raw(2**14)[4:]), maker(raw(2**14)))()
    for side, starts in ("before", (4, 0)), ("after", (0, 4)):
        call = CALLS[message](*(maker(memory[start:]) for start in starts))
        with pytest.raises(ValueError, match=f"^{message.split()[0]} starts 4 bytes {side} "):
            call()
    assert (memory == 7).all()


@pytest.mark.parametrize("name", "qk")
@pytest.mark.parametrize("shift", [-1032, -1024, -1016, -8, 8, 1016, 1024, 1032])
def test_tensors_may_touch_but_not_overlap(on_reference, name, shift):
    """All the calls have one signature, so the second meets a prepared one."""
    memory = zeros(4096).fill_(7)
    flash(name, zeros, zeros)()
    call = flash(name, maker(memory[1536:]), maker(memory[1536 + shift :]))
    if abs(shift) >= 1024:
        assert not call().any() and memory.count_nonzero() == 4096 - 1024
    else:
        with pytest.raises(
            ValueError, match=f"{2 * abs(shift)} bytes .* {name}, which it overlaps"
        ):
            call()
        assert (memory == 7).all()


def test_views_may_lie_in_each_others_gaps(on_reference):
    memory = zeros(*HEADS[:-1], 256).normal_()
    q, k, v, out = memory.split(64, -1)
    expected = foveal.flash_attention(q, k, v)
    assert torch.equal(foveal.flash_attention(q, k, v, out=out), expected)
    with pytest.raises(ValueError, match=r"^out starts 112 bytes after v, which it overlaps"):
        foveal.flash_attention(q, k, v, out=memory[..., 184:248])


def test_an_overlap_beyond_a_gap_is_refused(on_reference):
    """The keys are every other page of a pool, and the pages between them are free."""
    pool, q, batch = zeros(4, 2, 16, 2, 64).fill_(7), zeros(1, 8, 64), one_page()
    k = pool[:, 0]
    for _ in range(2):
        foveal.paged_attention(q, k, k, batch, out=pool[1, 1, :4].view_as(q))
        with pytest.raises(ValueError, match=r"^out starts 8192 bytes after k, which it overlaps"):
            foveal.paged_attention(q - 1, k, k, batch, out=pool[1, 0, :4].view_as(q))
    assert (pool == 7).all()


def one_page():
    return foveal.Batch.paged(index([16], torch.int32), index([[0]], torch.int32))


def test_empty_tensors_may_share_an_address(on_reference):
    x = zeros(*HEADS)
    assert not foveal.flash_attention(x, x[:, :0], x[:, :0], out=x.fill_(1)).any()


@each([DENSE, SMALL], [SMALL])
def test_flash_attention_may_write_over_its_query(backend, variant):
    problem = random_problem(variant, [(150, 160) if HAS_GPU else (20, 30)] * 2, padding=(0, 0))
    given = problem.lay_out()
    expected = problem.attend(backend, given)[0]
    problem.attend(backend, given, out=given.q)
    assert torch.equal(given.q.flatten(0, -3), expected)


@pytest.mark.parametrize("message", CALLS)
def test_a_launch_advances_the_version_of_what_it_writes(monkeypatch, message):
    """Nothing is launched here, so no write by PyTorch can do it instead."""
    pretend(monkeypatch)
    monkeypatch.setenv("FOVEAL_BACKEND", "portable")
    read, written = raw(2**14), raw(2**14)
    call = CALLS[message](maker(read), maker(written))
    for _ in range(2):  # to prepare the call, and then to repeat it
        before = written._version
        call()
        assert written._version > before
    assert bool(read._version) == message.startswith(("v_cache", r"kv\["))
    with torch.inference_mode():  # whose tensors have no version
        CALLS[message](maker(raw(2**14)), maker(raw(2**14)))()


def test_a_backward_pass_notices_an_append_to_its_keys(backend):
    q, k, v = zeros(*HEADS).requires_grad_(), zeros(*HEADS), zeros(*HEADS)
    out = foveal.flash_attention(q, k, v, backend="reference")
    foveal.append_kv((k, v), (zeros(1, 2, 64),) * 2, index([1]), backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
