"""`dequantize`: the values of any format, as floats."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from foveal.cache import formats, layouts, reference
from foveal.cache.formats import FLOAT_DTYPES, INDEXER, MX_BLOCK, MXFP4, Format, Quantized
from foveal.cache.indexer_keys import DEQUANTIZE_KEYS
from foveal.cache.indexer_keys.operands import values_shape
from foveal.cache.units import conversion, locate_units
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.arguments import Int64
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target


@triton.jit
def dequantize_kernel(
    operands: tl.tuple,
    sizes: tl.tuple,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    head_scales: tl.tuple,
) -> None:
    out, data, scale, live = locate_units(operands, sizes, count, ROWS, FORMAT)
    if head_scales is not None:
        size, heads, stride = head_scales
        unit = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        scale += unit * WIDTH // size % heads * stride
    if FORMAT == "fp8_ds_mla":
        latent, rope = layouts.load_record(data, live)
        layouts.store_floats(out, latent, live)
        layouts.store_floats(out + latent.shape[1], rope, live)
    else:
        layouts.store_floats(out, layouts.load_values(data, scale, live, WIDTH, FORMAT), live)


def _has_head_scales(format: Format, scale: torch.Tensor) -> bool:
    return format.is_fp8 and scale.numel() != 1


def _program(tensors: Tensors, backend: str, target: Target, format: str | None) -> Program:
    """The same for both kernel back ends."""
    _, data, scale = tensors
    found, head_scales = formats.format_of(data, format), None
    if _has_head_scales(found, scale):
        head_scales = Int64(data.shape[-1]), Int64(len(scale)), Int64(scale.stride(0))
    program = conversion(dequantize_kernel, tensors, found)
    launches = (x._replace(arguments=(*x.arguments, head_scales)) for x in program.launches)
    return program._replace(launches=tuple(launches))


def _reference(tensors: Tensors, scalars: Sequence[float], format: str | None) -> None:
    out, data, scale = tensors
    found = formats.format_of(data, format)
    if found is MXFP4:
        scale = formats.block_scales("x", data, scale, out.shape[-1])
    if _has_head_scales(found, scale):
        values = reference.decode(found, data, scale.new_ones(())) * scale.double()[:, None]
    else:
        values = reference.decode(found, data, scale)
    out.copy_(reference.encode_float(values.float(), out.dtype))


def _shape(data: torch.Tensor, format: Format) -> tuple[int, ...]:
    return (*data.shape[:-1], format.width(data.shape[-1])) if data.ndim else ()


def _check(tensors: Tensors, format: str | None) -> None:
    out, data, scale = tensors
    found = formats.check_stored("x", data, scale, format, has_heads=getattr(data, "ndim", 0) > 2)
    if found is MXFP4:
        if not data.ndim or found.width(data.shape[-1]) % MX_BLOCK:
            raise ValueError(
                f"x.data has shape {list(data.shape)}, but an mxfp4 block has {MX_BLOCK // 2}"
                " bytes; pass whole blocks along the last axis"
            )
        formats.block_scales("x", data, scale, found.width(data.shape[-1]))
    checks.check_output("out", out, FLOAT_DTYPES, data.device)
    checks.check_shape("out", out, _shape(data, found), remedy="give it the shape of x's values")
    if out.ndim:
        checks.check_unit_stride("out", out)


DEQUANTIZE = Op(
    "dequantize",
    "Tensor(a!) out, Tensor data, Tensor? scale",
    [],
    Family(_check, _reference, _program),
    ["str? format"],
    results=("out",),
    labels={"data": "x.data", "scale": "x.scale"},
)


def dequantize(
    x: torch.Tensor | Quantized,
    *,
    dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The values that a cache format holds: each code times its scale in float32, then rounded.

    Args:
        x: A `Quantized` in any format, or a bfloat16 or float16 tensor. Its last axis must be
            contiguous; the others may have any strides. FP8 `[..., tokens, kv_heads, size]` may
            have a scale for each KV head. Each page of "fp8_indexer" must be contiguous.
        dtype: bfloat16, float16 or float32.
        out: `[..., width]`, of `dtype`, with a contiguous last axis.
        backend: As for `mla_decode`.
    """
    data, scale, format = formats.parts_of("x", x)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype is {dtype!r}; pass one of {FLOAT_DTYPES}")
    is_new = out is None
    if out is None and format == INDEXER.name:
        shape = values_shape("x.data", data)
        out = new_tensor(data, shape, dtype)
    elif out is None:
        found = formats.claimed_format("x", data, scale, format)
        out = new_tensor(data, _shape(data, found), dtype)
    else:
        checks.check_type("out", out, torch.Tensor, f"pass a tensor of dtype {dtype}")
        if out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but dtype is {dtype}; make them agree")
    if format == INDEXER.name:
        return DEQUANTIZE_KEYS((out, data, scale), (), backend, (), is_new)
    return DEQUANTIZE((out, data, scale), (), backend, (format,), is_new)
