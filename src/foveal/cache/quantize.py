"""Dynamic per-tensor FP8 quantisation: one kernel finds the largest values, and one encodes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from foveal._runtime import checks
from foveal._runtime.arguments import SCRATCH, Int64, Pointer, rows
from foveal._runtime.launch import Launch, Program
from foveal._runtime.op import Family, Op
from foveal._runtime.runners import Tensors
from foveal._runtime.target import Target
from foveal._tile.codec import encode_fp8
from foveal.cache.formats import FP8, FP8_DTYPES, FP8_FNUZ, Quantized, fp8_flavour

FORMATS = {format.name: format.dtypes[0] for format in (FP8, FP8_FNUZ)}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_BLOCK = tl.constexpr(4096)
_MAX_PROGRAMS = tl.constexpr(1024)
_LEAST_SCALE = tl.constexpr(2.0**-126)  # an all-zero tensor must not divide by zero


@triton.jit
def _load_block(x: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    at = tl.arange(0, _BLOCK)
    if start + _BLOCK <= size:  # without a mask the load is vectorised, whatever the size
        block = tl.load(x + start + at)
    else:
        block = tl.load(x + start + at, start + at < size, 0.0)
    return block.to(tl.float32)


@triton.jit
def largest_kernel(x: tl.tensor, size: tl.tensor, largest: tl.tensor) -> None:
    """Each program's largest finite magnitude."""
    found = tl.zeros([_BLOCK], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, _BLOCK), tl.num_programs(0)):
        magnitude = tl.abs(_load_block(x, tl.cast(block, tl.int64) * _BLOCK, size))
        found = tl.maximum(found, tl.where(magnitude < float("inf"), magnitude, 0.0))
    tl.store(largest + tl.program_id(0), tl.max(found, 0))


@triton.jit
def encode_kernel(
    x: tl.tensor,
    size: tl.tensor,
    largest: tl.tensor,
    codes: tl.tensor,
    scale_ptr: tl.tensor,
    FP8: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    nth, at = tl.arange(0, _MAX_PROGRAMS), tl.arange(0, _BLOCK)
    found = tl.max(tl.load(largest + nth, nth < tl.num_programs(0), 0.0), 0)
    scale = tl.maximum(tl.div_rn(found, FP8_MAX), tl.full([], _LEAST_SCALE, tl.float32))
    tl.store(scale_ptr, scale, tl.program_id(0) == 0)
    for block in range(tl.program_id(0), tl.cdiv(size, _BLOCK), tl.num_programs(0)):
        start = tl.cast(block, tl.int64) * _BLOCK
        encoded = encode_fp8(tl.div_rn(_load_block(x, start, size), scale), FP8)
        if start + _BLOCK <= size:
            tl.store(codes + start + at, encoded)
        else:
            tl.store(codes + start + at, encoded, start + at < size)


def _program(tensors: Tensors, backend: str, target: Target) -> Program:
    """The same for both kernel back ends."""
    x, data, _ = tensors
    blocks = max(triton.cdiv(x.numel(), _BLOCK.value), 1)
    programs = min(blocks, 4 * target.processors, _MAX_PROGRAMS.value)
    shared = rows(0, x.view(-1)).ptr, Int64(x.numel()), Pointer(SCRATCH, torch.float32)
    fp8 = tl.constexpr(fp8_flavour(data.dtype)), tl.constexpr(torch.finfo(data.dtype).max)
    outputs = rows(1, data.view(-1)).ptr, Pointer(2, torch.float32)
    launches = (
        Launch(largest_kernel, programs, shared, {"num_warps": 8}),
        Launch(encode_kernel, programs, (*shared, *outputs, *fp8), {"num_warps": 8}),
    )
    return Program(launches, 4 * programs, f"{programs} programs")


def _reference(tensors: Tensors, scalars: Sequence[float]) -> None:
    x, data, scale = tensors
    x = x.float()
    limit = x.new_full((), torch.finfo(data.dtype).max)
    finite = x.abs().nan_to_num(nan=0.0, posinf=0.0).flatten()
    found = (torch.cat([finite, x.new_zeros(1)]).max() / limit).clamp_min(_LEAST_SCALE.value)
    scaled = (x / found).clamp(-limit, limit)
    data.copy_(torch.where(scaled.isnan(), torch.nan, scaled))  # one code for either sign of NaN
    scale.copy_(found)


def _check(tensors: Tensors) -> None:
    x, data, scale = tensors
    checks.check_tensor("x", x, _DTYPES)
    checks.check_output("out.data", data, FP8_DTYPES, x.device)
    checks.check_output("out.scale", scale, [torch.float32], x.device)
    checks.check_shape("out.data", data, x.shape, remedy="give it the shape of x")
    checks.check_scale("out.scale", scale, x.device)
    for name, tensor in (("x", x), ("out.data", data)):
        if not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {tensor.stride()}; pass a contiguous tensor")


QUANTIZE = Op(
    "quantize",
    "Tensor x, Tensor(a!) data, Tensor(b!) scale",
    [],
    Family(_check, _reference, _program),
)


def quantize(
    x: torch.Tensor, format: str, *, out: Quantized | None = None, backend: str | None = None
) -> Quantized:
    """Quantise a tensor with one scale, found on the device.

    The scale is the largest finite magnitude over the format's largest value, and at least 2**-126.
    Each `x / scale` is rounded to nearest, ties to even. Infinities saturate, and NaN stays NaN.

    Args:
        x: bfloat16, float16 or float32, of any shape.
        format: "fp8" (float8_e4m3fn) or "fp8_fnuz" (float8_e4m3fnuz, the FP8 of gfx942).
        out: Contiguous data of x's shape and the format's dtype, and a scale. Both are overwritten.
        backend: As for `mla_decode`.
    """
    checks.check_type("x", x, torch.Tensor, "pass a floating-point tensor")
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format is {format!r}; pass one of {tuple(FORMATS)}")
    if out is None:
        out = Quantized(
            x.new_empty(x.shape, dtype=FORMATS[format]), x.new_empty(1, dtype=torch.float32)
        )
    else:
        checks.check_type("out", out, Quantized, "pass foveal.Quantized(data, scale)")
        if getattr(out.data, "dtype", None) != FORMATS[format]:
            checks.check_output("out.data", out.data, [FORMATS[format]], x.device)
    QUANTIZE((x.contiguous(), out.data, out.scale), (), backend)
    return out
