"""Caches for tests of their bytes. They are moved and compared as uint8, as every device can."""

import torch

import foveal
from support.machine import DEVICE

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
INF, NAN = float("inf"), float("nan")
DTYPES = {
    "bf16": BF16,
    "fp16": FP16,
    "fp8": FN,
    "fp8_fnuz": FNUZ,
    "fp8_ds_mla": torch.uint8,
    "mxfp4": torch.uint8,
}
JUNK = 0x55  # fills the memory that a call must not write


def scalar(value, device=DEVICE):
    return torch.tensor([value], dtype=FP32, device=device)


def octets(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.uint8, device=device)


def raw(x):
    """The bytes of a tensor, on the CPU."""
    x = torch.atleast_1d(x)
    return (x if x.itemsize == 1 else x.contiguous()).view(torch.uint8).cpu()


def junk(*shape, dtype=torch.uint8, device=DEVICE):
    size = *shape[:-1], shape[-1] * dtype.itemsize
    return torch.full(size, JUNK, dtype=torch.uint8, device=device).view(dtype)


def wrap(format, data, scale=None):
    return data if format in ("bf16", "fp16") else foveal.Quantized(data, scale, format)


def tensors_of(x):
    if isinstance(x, torch.Tensor):
        return [x]
    return [x.data] if x.scale is None else [x.data, x.scale]


def columns(format, width):
    return {"fp8_ds_mla": 656, "mxfp4": width // 2}.get(format, width)


def junk_cache(format, *leading, width=576, device=DEVICE):
    data = junk(*leading, columns(format, width), dtype=DTYPES[format], device=device)
    if format == "mxfp4":
        return wrap(format, data, junk(*leading, width // 32, device=device))
    return wrap(format, data, scalar(0.3, device) if format in ("fp8", "fp8_fnuz") else None)


def spread(*shape, dtype=BF16):
    """Random values on the CPU, whose blocks of 32 differ in size."""
    sizes = torch.randn(*shape[:-1], shape[-1] // 32).mul(2).exp().repeat_interleave(32, -1)
    return (torch.randn(shape) * sizes).to(dtype)


def assert_same_bytes(actual, expected):
    for a, b in zip(tensors_of(actual), tensors_of(expected), strict=True):
        torch.testing.assert_close(raw(a), raw(b), rtol=0, atol=0)


def assert_values(actual, expected):
    """`actual` holds these Python floats, rounded to its dtype, with their signs of zero."""
    expected = torch.tensor(expected, dtype=torch.float64).float().to(actual.dtype)
    actual = actual.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()
