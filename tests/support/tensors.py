"""Short ways to make an argument on the device."""

import torch

from foveal import Quantized
from support.cache_bytes import BF16, FN, scalar
from support.machine import DEVICE


def zeros(*shape, dtype=BF16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


def cache(*shape, dtype=FN):
    return Quantized(zeros(*shape, dtype=dtype), scalar(1.0))


def raw(*shape):
    return zeros(*shape, dtype=torch.uint8)


def mask(*shape, **options):
    return zeros(*shape, dtype=torch.bool, **options)


def floats(*shape):
    return zeros(*shape).float()


def both(x):
    return {"k": x, "v": x}


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(DEVICE, dtype)


def index(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)
