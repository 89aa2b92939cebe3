"""Results are allocated as `new_empty` would, though mostly without it."""

import contextlib
import itertools
from functools import partial

import pytest
import torch
from support.machine import DEVICE
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal.bench.host import small_calls
from foveal.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache
from foveal.runtime import allocation
from foveal.runtime.allocation import new_tensor


def traits(x):
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.is_inference(), x.requires_grad


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("shape", [(), (5,), (3, 0, 2), (0, 16), torch.Size([2, 1, 512])], ids=str)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, FakeTensorMode])
def test_it_is_new_empty(shape, mode):
    with mode():
        like = torch.empty(1, device=DEVICE, requires_grad=True)
        expected = like.new_empty(shape, dtype=torch.bfloat16)
        assert traits(new_tensor(like, shape, torch.bfloat16)) == traits(expected)


@pytest.mark.parametrize("rank", range(6))
def test_the_strides_of_the_short_way_are_those_of_new_empty(monkeypatch, rank):
    """A tensor passes for one on the current GPU."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(allocation, "current_device", lambda: -1)
    monkeypatch.setattr(allocation, "empty_on_gpu", lambda shape, strides, dtype: strides)
    for shape in itertools.product((0, 1, 3), repeat=rank):
        assert new_tensor(torch.empty(1), shape, torch.bfloat16) == torch.empty(shape).stride()


def test_a_subclass_and_the_meta_device_are_kept():
    for like in torch.empty(1, device=DEVICE).as_subclass(Marked), torch.empty(1, device="meta"):
        assert traits(new_tensor(like, (2, 3), like.dtype)) == traits(like.new_empty(2, 3))


def test_a_dispatch_mode_sees_it():
    like, seen = torch.empty(1, device=DEVICE), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Watch():
        new_tensor(like, (2, 3), like.dtype)
    assert seen == [torch.ops.aten.new_empty.default]


def huge(*shape, dtype=torch.bfloat16):
    """Its results would take terabytes."""
    return torch.zeros(shape[-1], dtype=dtype, device=DEVICE).expand(shape)


def too_large():
    calls, many = small_calls(DEVICE), 2**40
    weights = calls["indexer_logits"].args[2]
    queries = {
        "mla_decode": huge(many, 16, 576),
        "sparse_mla": huge(many, 16, 576),
        "paged_attention": huge(many, 8, 128),
        "flash_attention, dense": huge(2, many, 2, 128),
        "indexer_logits": huge(many, 64, 128, dtype=torch.float8_e4m3fn),
        "select_keys": huge(many, 64, 128, dtype=torch.float8_e4m3fn),
        "top_k": huge(many, 64, dtype=torch.float32),
    }
    for name, q in queries.items():
        yield partial(calls[name].func, q, *calls[name].args[1:], **calls[name].keywords)
    yield partial(foveal.top_k, weights, many)
    yield partial(foveal.select_keys, *calls["indexer_logits"].args, many)
    yield partial(flash_attn_func, *[huge(2, many, 2, 128)] * 3)
    yield partial(flash_attn_with_kvcache, *[huge(2, many, 2, 128)] * 3)


def test_a_size_past_a_limit_is_refused_before_its_result_is_allocated():
    for call in too_large():
        with pytest.raises(ValueError, match=r"\d{5}|[\d,]{13}"):
            call()
