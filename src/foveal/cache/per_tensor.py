"""Dynamic per-tensor FP8 quantisation: one kernel finds the largest values, and one encodes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from foveal.backends.common.codec import encode_fp8, finite_size, fp8_scale
from foveal.cache import reference
from foveal.cache.formats import FLOAT_DTYPES, FP8_DTYPES, fp8_flavour
from foveal.runtime import checks
from foveal.runtime.arguments import SCRATCH, Int64, Pointer, rows
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target

_BLOCK = tl.constexpr(4096)
_MAX_PROGRAMS = tl.constexpr(1024)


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
        start = tl.cast(block, tl.int64) * _BLOCK
        found = tl.maximum(found, finite_size(_load_block(x, start, size)))
    tl.store(largest + tl.program_id(0), tl.max(found, 0))


@triton.jit
def encode_kernel(
    x: tl.tensor,
    size: tl.tensor,
    largest: tl.tensor,
    codes: tl.tensor,
    scale_ptr: tl.tensor,
    FP8: tl.constexpr,
) -> None:
    nth, at = tl.arange(0, _MAX_PROGRAMS), tl.arange(0, _BLOCK)
    found = tl.max(tl.load(largest + nth, nth < tl.num_programs(0), 0.0), 0)
    scale = tl.where(found > 0, fp8_scale(found, FP8), 1.0)  # see reference.tensor_scale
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
    fp8 = tl.constexpr(fp8_flavour(data.dtype))
    outputs = rows(1, data.view(-1)).ptr, Pointer(2, torch.float32)
    launches = (
        Launch(largest_kernel, programs, shared, {"num_warps": 8}),
        Launch(encode_kernel, programs, (*shared, *outputs, fp8), {"num_warps": 8}),
    )
    return Program(launches, 4 * programs, f"{programs} programs")


def _reference(tensors: Tensors, scalars: Sequence[float]) -> None:
    x, data, scale = tensors
    x = x.float()
    largest = torch.cat([reference.finite_size(x).flatten(), x.new_zeros(1)]).max()
    found = reference.tensor_scale(largest, data.dtype)
    data.view(torch.uint8).copy_(reference.encode_fp8(x / found, data.dtype))
    scale.copy_(found)


def _check(tensors: Tensors) -> None:
    x, data, scale = tensors
    checks.check_tensor("x", x, FLOAT_DTYPES)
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
    results=("data", "scale"),
    labels={"data": "out.data", "scale": "out.scale"},
)
