"""Results are allocated as `new_empty` would, though mostly without it."""

import contextlib

import pytest
import torch
from machine import DEVICE
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from foveal._runtime.allocation import new_tensor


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
