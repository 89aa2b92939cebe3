"""The formats of stored keys, and their checks. docs/reference/quantization.md gives the bytes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from foveal.runtime import checks

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)  # of values that are not stored
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
RANKS = (256, 512)  # the widths of a key's latent part, which is also its value
ROPE = 64  # the width of its RoPE part, if it has one
ROPE_REMEDY = "store it like the latent part and in the same scale, as two slices of one tensor are"
HEAD_STEP, MAX_HEAD_SIZE = 8, 256  # of keys and values that are not latent
MX_BLOCK = 32  # values that share an e8m0 scale

# FlashMLA's record: 512 e4m3 codes, a float32 scale for each 128, and 64 bfloat16 RoPE values.
RECORD_LATENT, RECORD_GROUP, RECORD_ROPE_AT, RECORD_BYTES, RECORD_WIDTH = 512, 128, 528, 656, 576
# A page of the indexer's keys: all their e4m3 codes, and then a float32 scale for each.
INDEXER_SIZES, INDEXER_LEAST_AMAX, SCALE_BYTES = (32, 64, 128), 1e-4, 4


class Format(NamedTuple):
    name: str
    dtypes: tuple[torch.dtype, ...]  # of the data; `quantize` makes the first
    scale_dtypes: tuple[torch.dtype, ...] = ()  # none if there is no tensor of scales
    scale_rules: tuple[str, ...] = ()  # the ways to choose a block's scale; the default is first

    @property
    def is_half(self) -> bool:
        return self.dtypes[0].itemsize == 2

    @property
    def is_fp8(self) -> bool:
        """One scale for the whole tensor."""
        return self.dtypes[0] in FP8_DTYPES

    def stored_width(self, width: int) -> int:
        """The size of the data's last axis, for `width` values."""
        return {RECORD.name: RECORD_BYTES, MXFP4.name: width // 2}.get(self.name, width)

    def width(self, stored_width: int) -> int:
        """The number of values along the data's last axis."""
        widths = {RECORD.name: RECORD_WIDTH, MXFP4.name: 2 * stored_width}
        return widths.get(self.name, stored_width)


BF16 = Format("bf16", (torch.bfloat16,))
FP16 = Format("fp16", (torch.float16,))
FP8 = Format("fp8", (torch.float8_e4m3fn,), (torch.float32,))
FP8_FNUZ = Format("fp8_fnuz", (torch.float8_e4m3fnuz,), (torch.float32,))
RECORD = Format("fp8_ds_mla", (torch.uint8, torch.int8, torch.float8_e4m3fn), (), ("ceil", "exact"))
MXFP4 = Format(
    "mxfp4",
    (torch.uint8, torch.float4_e2m1fn_x2),
    (torch.uint8, torch.float8_e8m0fnu),
    ("ceil", "even"),
)
FORMATS = {format.name: format for format in (BF16, FP16, FP8, FP8_FNUZ, RECORD, MXFP4)}
INDEXER = Format("fp8_indexer", (torch.uint8,), (), RECORD.scale_rules)  # not for attention

_E8M0, _is_compiling = torch.float8_e8m0fnu, torch.compiler.is_compiling
_BY_DTYPE = {format.dtypes[-1]: format for format in (BF16, FP16, FP8, FP8_FNUZ, MXFP4)}


@dataclass(frozen=True, slots=True, eq=False)
class Quantized:
    """Quantised bytes, with their scales and their format. It wraps tensors, and copies none.

    Attributes:
        data: The bytes, with the values along the last axis.
        scale: Float32 for FP8: one element, or `[kv_heads]` for a cache of keys or of values. e8m0
            bytes for "mxfp4", and None for "fp8_ds_mla" and "fp8_indexer", which hold their own.
            Kernels read it at every launch.
        format: "fp8", "fp8_fnuz", "fp8_ds_mla", "fp8_indexer" or "mxfp4". If it is None, the dtype
            of `data` decides, never the device. Records and plain bytes must name their format.
    """

    data: torch.Tensor
    scale: torch.Tensor | None = None
    format: str | None = None


def rank_of(width: int) -> int:
    """The width of the latent part of a key or a query, with or without its RoPE part."""
    return width - width % RANKS[0]


def parts_of(
    name: str, x: "torch.Tensor | Quantized"
) -> tuple[torch.Tensor, torch.Tensor | None, str | None]:
    """The data, scale and format of an argument that may be quantised."""
    if isinstance(x, Quantized):
        if x.format is not None and not isinstance(x.format, str):
            named(f"{name}.format", x.format)
        scale = x.scale
        if _is_compiling() and isinstance(scale, torch.Tensor) and scale.dtype == _E8M0:
            scale = scale.view(torch.uint8)  # Inductor fails on an op that takes e8m0
        return x.data, scale, x.format
    checks.check_type(name, x, torch.Tensor, "pass a tensor, or foveal.Quantized(data, scale)")
    return x, None, None


def named(name: str, format: str) -> Format:
    """One of attention's formats. An op that also takes the indexer's looks for that first."""
    if not isinstance(format, str) or format not in FORMATS:
        if isinstance(format, str) and format == INDEXER.name:
            raise ValueError(
                f"{name} is {format!r}, which holds only the indexer's keys; pass it to"
                " indexer_logits or select_keys, or convert it with foveal.dequantize"
            )
        raise ValueError(
            f"{name} is {format!r}; pass one of {tuple(FORMATS)}, or {INDEXER.name!r} for the"
            " indexer's keys"
        )
    return FORMATS[format]


def scale_rule_of(format: Format, scale_rule: str | None) -> str | None:
    """The rule that a call follows, or None for a format that has no scales for blocks."""
    if scale_rule is None:
        return format.scale_rules[0] if format.scale_rules else None
    if scale_rule not in format.scale_rules:
        remedy = f"pass one of {format.scale_rules}" if format.scale_rules else "leave it out"
        raise ValueError(
            f"scale_rule is {scale_rule!r}, which {format.name} does not have; {remedy}"
        )
    return scale_rule


def format_of(data: torch.Tensor, format: str | None) -> Format:
    """The format of tensors that have passed `check_stored`."""
    return _BY_DTYPE[data.dtype] if format is None else FORMATS[format]


def data_name(name: str, scale: torch.Tensor | None, format: str | None) -> str:
    """What the caller knows an argument's data as."""
    return name if scale is None and format is None else f"{name}.data"


def check_stored(
    name: str,
    data: torch.Tensor,
    scale: torch.Tensor | None,
    format: str | None,
    device: torch.device | None = None,
    has_heads: bool = False,
) -> Format:
    """The tensors fit their format, which is returned. `block_scales` checks the rest of MXFP4.

    If `has_heads`, the last axis but one is of KV heads, and each may have an FP8 scale of its own.
    """
    label = data_name(name, scale, format)
    if format is not None:
        found = named(f"{name}.format", format)
        checks.check_tensor(label, data, found.dtypes, device)
    elif getattr(data, "dtype", None) in (torch.uint8, torch.int8):
        raise TypeError(
            f"{label} has dtype {data.dtype}, which names no format; view FP8 as its own dtype, or"
            " pass foveal.Quantized(data, scale, format) with 'fp8_ds_mla', 'fp8_indexer' or"
            " 'mxfp4'"
        )
    else:
        checks.check_tensor(label, data, list(_BY_DTYPE), device)
        found = _BY_DTYPE[data.dtype]
    if scale is None and found.scale_dtypes:
        rest = "format='fp8_ds_mla'" if data.shape[-1:] == (RECORD_BYTES,) else "scale"
        raise TypeError(
            f"{label} has dtype {data.dtype} but no scale; pass foveal.Quantized({name}, {rest})"
        )
    if scale is not None and not found.scale_dtypes:
        raise TypeError(
            f"{name}.scale is given, but {label} is {found.name}, which has none; leave it out"
        )
    if scale is not None and found.is_fp8:
        heads = data.shape[-2] if has_heads and data.ndim > 1 else 1
        checks.check_scale(f"{name}.scale", scale, data.device, heads)
    elif scale is not None:
        checks.check_tensor(f"{name}.scale", scale, found.scale_dtypes, data.device)
    if found is RECORD and data.shape[-1:] != (RECORD_BYTES,):
        raise ValueError(
            f"{label} has shape {list(data.shape)}, but an fp8_ds_mla record has {RECORD_BYTES}"
            " bytes; pass them along the last axis"
        )
    if data.ndim:
        checks.check_unit_stride(label, data)
    return found


def check_pair(
    k: tuple[torch.Tensor, torch.Tensor | None],
    v: tuple[torch.Tensor, torch.Tensor | None],
    device: torch.device | None = None,
    names: tuple[str, str] = ("k", "v"),
) -> Format:
    """Keys and values, each with its scale, are alike: `[..., KV heads, head size]`."""
    for name, (data, scale) in zip(names, (k, v), strict=True):
        label = data_name(name, scale, None)
        if getattr(data, "dtype", None) in (torch.uint8, torch.int8):
            raise TypeError(f"{label} has dtype {data.dtype}; view FP8 bytes as their own dtype")
        checks.check_tensor(label, data, (*HALF_DTYPES, *FP8_DTYPES), device)
        found, device = check_stored(name, data, scale, None, has_heads=True), data.device
    if v[0].dtype != k[0].dtype:
        raise TypeError(
            f"{label} has dtype {v[0].dtype}, and {names[0]} has {k[0].dtype}; store them alike"
        )
    checks.check_shape(label, v[0], k[0].shape, remedy=f"give it the shape of {names[0]}")
    return found


def check_head_size(name: str, size: int) -> None:
    if size % HEAD_STEP or not 0 < size <= MAX_HEAD_SIZE:
        raise ValueError(
            f"{name} has a head size of {size}; pass a multiple of {HEAD_STEP} up to"
            f" {MAX_HEAD_SIZE}, padded with zeros if need be"
        )


def head_parts(
    name: str, x: "torch.Tensor | Quantized"
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data and the scale of an argument that may be in FP8, but in no other format."""
    if isinstance(x, torch.Tensor):
        return x, None
    data, scale, format = parts_of(name, x)
    dtype = getattr(data, "dtype", None)
    if scale is not None and dtype in HALF_DTYPES:
        raise TypeError(
            f"{name}.scale is given, but {name}.data has dtype {dtype}, which has none; pass it as"
            " a plain tensor, or convert it with foveal.quantize"
        )
    if format is not None and (named(f"{name}.format", format).dtypes != (dtype,)):
        raise TypeError(
            f"{name}.format is {format!r} and {name}.data has dtype {dtype}; pass FP8 in its own"
            " dtype, or 16-bit values as a plain tensor"
        )
    return data, scale


def claimed_format(
    name: str, data: torch.Tensor, scale: torch.Tensor | None, format: str | None
) -> Format:
    """The format, cheaply enough for every call: only tensors that claim none are checked."""
    if isinstance(data, torch.Tensor):
        found = _BY_DTYPE.get(data.dtype) if format is None else FORMATS.get(format)
        if found is not None:
            return found
    return check_stored(name, data, scale, format)


def block_scales(name: str, data: torch.Tensor, scale: torch.Tensor, width: int) -> torch.Tensor:
    """MXFP4's scales for rows of `width` values, as a view with the leading axes of `data`.

    They may have those axes already, or be a matrix with a row for each of the data's. Spare rows
    of a matrix and spare columns are padding.
    """
    leading, blocks = data.shape[:-1], width // MX_BLOCK
    if scale.ndim == 2 and len(scale) >= leading.numel():
        scale = scale[: leading.numel()].view(*leading, scale.shape[1])
    if scale.ndim != data.ndim or scale.shape[:-1] != leading or scale.shape[-1] < blocks:
        raise ValueError(
            f"{name}.scale has shape {list(scale.shape)}; pass {[*leading, blocks]}, or a matrix of"
            f" at least {[leading.numel(), blocks]}: one scale for each {MX_BLOCK} values"
        )
    checks.check_unit_stride(f"{name}.scale", scale)
    return scale[..., :blocks]


def fp8_flavour(dtype: torch.dtype) -> str:
    """The name by which the codecs know an FP8 dtype."""
    return str(dtype).removeprefix("torch.float8_")
