"""`aiter.ops.quant`.

Dynamic per-tensor FP8 and MXFP4 are `foveal.quantize`. The other forms are plain PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from foveal.compat._arguments import in_callers_words, refuse, unsupported
from foveal.compat.aiter import dtypes
from foveal.compat.aiter._codes import CODE_DTYPES, encode, largest_of, mxfp4, scale_for
from foveal.compat.aiter.ops.enum import QuantType
from foveal.formats import FLOAT_DTYPES, FP8, FP8_FNUZ, MX_BLOCK, Quantized
from foveal.ops.quantize import quantize
from foveal.runtime import checks

__all__ = [
    "dynamic_per_tensor_quant",
    "dynamic_per_token_scaled_quant",
    "get_hip_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_mx_quant_hip",
    "per_group_quant_hip",
    "per_tensor_quant",
    "per_tensor_quant_hip",
    "per_token_quant_hip",
    "pertoken_quant",
    "static_per_tensor_quant",
]

_Pair = tuple[torch.Tensor, torch.Tensor]
_NAMES = {"x": "input", "out.data": "out", "out.scale": "scale"}
_FORMAT_OF = {format.dtypes[0]: format.name for format in (FP8, FP8_FNUZ)}


def dynamic_per_tensor_quant(out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor) -> None:
    """Overwrite `out`, which is FP8 or int8, and the float32 `scale`."""
    if getattr(out, "dtype", None) in _FORMAT_OF and out.is_contiguous():
        with in_callers_words(_NAMES):
            quantize(input, _FORMAT_OF[out.dtype], out=Quantized(out, scale))
        return
    _check_codes(out, input)
    checks.check_scale("scale", scale, input.device)
    scale.copy_(scale_for(largest_of(input.detach().flatten()), out.dtype)[0])
    static_per_tensor_quant(out, input, scale)


def static_per_tensor_quant(out: torch.Tensor, input: torch.Tensor, scale: torch.Tensor) -> None:
    """Overwrite `out` with `input / scale`, which saturates."""
    _check_codes(out, input)
    checks.check_scale("scale", scale, input.device)
    out.copy_(encode(input.detach().float() / scale.reshape(()), out.dtype))


def dynamic_per_token_scaled_quant(
    out: torch.Tensor,
    input: torch.Tensor,
    scales: torch.Tensor,
    scale_ub: torch.Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Overwrite `out`, and a scale for each row. `scale_ub` bounds a row's largest magnitude."""
    if shuffle_scale:
        raise unsupported("shuffle_scale", shuffle_scale, "call per_group_quant_hip")
    refuse("num_rows", num_rows, "pass None, and slices of the tensors")
    _check_codes(out, input)
    _check_rows("input", input)
    checks.check_output("scales", scales, [torch.float32], input.device)
    if scales.numel() != input.shape[:-1].numel():
        checks.check_shape("scales", scales, [*input.shape[:-1], 1], remedy="give each row one")
    largest = largest_of(input.detach())
    if scale_ub is not None:
        checks.check_scale("scale_ub", scale_ub, input.device)
        largest = largest.minimum(scale_ub.reshape(()))
    found = scale_for(largest, out.dtype)
    out.copy_(encode(input.detach() / found, out.dtype))
    scales.copy_(found.reshape(scales.shape))


def pertoken_quant(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    scale_dtype: torch.dtype = dtypes.fp32,
    quant_dtype: torch.dtype = dtypes.i8,
    dtypeMax: float | None = None,
) -> _Pair:
    """The codes of `x * x_scale`, and the scales `[..., 1]`, which are found unless given."""
    _check_rows("x", x)
    if quant_dtype not in CODE_DTYPES:
        raise TypeError(f"quant_dtype is {quant_dtype!r}; pass one of {CODE_DTYPES}")
    x = x.detach().float() if x_scale is None else x.detach().float() * x_scale
    if scale is None:
        scale = scale_for(largest_of(x), quant_dtype, dtypeMax)
    checks.check_tensor("scale", scale, FLOAT_DTYPES, x.device)
    return encode(x / scale, quant_dtype), scale.to(scale_dtype)


def per_tensor_quant(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    scale_dtype: torch.dtype = dtypes.fp32,
    quant_dtype: torch.dtype = dtypes.i8,
    dtypeMax: float | None = None,
) -> _Pair:
    """The codes, and one scale `[1]`, which is found unless it is given."""
    checks.check_tensor("x", x, FLOAT_DTYPES)
    if scale is not None:
        checks.check_scale("scale", scale, x.device)
    codes, scale = pertoken_quant(x.flatten(), scale, None, scale_dtype, quant_dtype, dtypeMax)
    return codes.reshape(x.shape), scale.reshape(1)


def per_tensor_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.i8,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
) -> _Pair:
    """`per_tensor_quant`, through `foveal.quantize` where that has the form."""
    refuse("num_rows", num_rows, "pass None, and a slice of x")
    if scale is not None or quant_dtype not in _FORMAT_OF:
        return per_tensor_quant(x, scale, quant_dtype=quant_dtype)
    result: Any = quantize(x, _FORMAT_OF[quant_dtype])
    return result.data, result.scale.reshape(1)


def per_token_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.i8,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
) -> _Pair:
    """`pertoken_quant`. `num_rows`, here and below, is a hint: every row is quantised."""
    return pertoken_quant(x, scale, quant_dtype=quant_dtype)


def per_group_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.i8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
) -> _Pair:
    """The codes, and a float32 scale for each `group_size` values of a row.

    With `transpose_scale` the scales keep their shape, but their memory holds the transpose.
    """
    _check_dynamic(scale, scale_type, dtypes.fp32)
    _check_rows("x", x)
    checks.check_count("group_size", group_size, 1, 2**31 - 1)
    if x.shape[-1] % group_size:
        raise ValueError(f"x has shape {list(x.shape)}; pass whole groups of {group_size} a row")
    groups = x.unflatten(-1, (x.shape[-1] // group_size, group_size))
    codes, scales = pertoken_quant(groups, quant_dtype=quant_dtype)
    scales = scales[..., 0]
    if transpose_scale:
        scales = scales.movedim(-1, 0).contiguous().view(scales.shape)
    return codes.flatten(-2), scales


def per_1x32_mx_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
) -> _Pair:
    """MXFP4 by the rule "ceil", or for another `quant_dtype` groups of 32 with float32 scales."""
    if quant_dtype == dtypes.fp4x2:
        _check_dynamic(scale, scale_type, dtypes.fp8_e8m0)
        return mxfp4(x, "ceil", shuffle)
    if shuffle:
        raise unsupported("shuffle", shuffle, "pass False, or quant_dtype=dtypes.fp4x2")
    return per_group_quant_hip(x, scale, quant_dtype, MX_BLOCK, scale_type=scale_type)


def per_1x32_f4_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
) -> _Pair:
    """The older name of `per_1x32_mx_quant_hip`."""
    return per_1x32_mx_quant_hip(x, scale, quant_dtype, shuffle)


def get_hip_quant(qType: QuantType) -> Callable[..., Any]:
    """The function that quantises that way."""
    functions: dict[QuantType, Callable[..., Any]] = {
        QuantType.No: lambda x, *args, **kwargs: (x, None),
        QuantType.per_Tensor: per_tensor_quant_hip,
        QuantType.per_Token: per_token_quant_hip,
        QuantType.per_1x32: per_1x32_mx_quant_hip,
        QuantType.per_1x128: functools.partial(per_group_quant_hip, group_size=128),
    }
    if qType not in functions:
        raise unsupported("qType", qType, f"pass one of {[kind.name for kind in functions]}")
    return functions[qType]


def _check_codes(out: torch.Tensor, input: torch.Tensor) -> None:
    checks.check_tensor("input", input, FLOAT_DTYPES)
    checks.check_output("out", out, CODE_DTYPES, input.device)
    checks.check_shape("out", out, input.shape, remedy="give it the shape of input")


def _check_rows(name: str, x: torch.Tensor) -> None:
    checks.check_tensor(name, x, FLOAT_DTYPES)
    if not x.ndim:
        raise ValueError(f"{name} has shape []; pass [..., columns]")


def _check_dynamic(scale: object, scale_type: object, made: torch.dtype) -> None:
    refuse("scale", scale, "pass None, as this call finds its own")
    if scale_type not in (None, made):
        raise unsupported("scale_type", scale_type, f"pass {made}")
