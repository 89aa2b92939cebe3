"""The storage formats of keys and values. docs/reference/quantization.md has their bytes.

Each format is one module with a subclass of `Format`. This module has their registry, `Quantized`,
and the look-ups by which an op finds and checks the format of an argument.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from foveal.formats.base import FLOAT_DTYPES, HALF_DTYPES, RANKS, ROPE, Format, Traits
from foveal.formats.ds_mla import RECORD, RECORD_BYTES, RECORD_LATENT, RECORD_WIDTH
from foveal.formats.ds_v4 import V4_RECORD, V4_WIDTH
from foveal.formats.fp8 import FP8, FP8_DTYPES, FP8_FNUZ, fp8_flavour
from foveal.formats.half import BF16, FP16
from foveal.formats.indexer import INDEXER, INDEXER_SIZES, SCALE_BYTES
from foveal.formats.int4 import INT4, INT4_SIZES, check_calibration
from foveal.formats.mxfp4 import MX_BLOCK, MXFP4
from foveal.runtime import checks

REGISTRY: dict[str, Format] = {
    format.name: format
    for format in (BF16, FP16, FP8, FP8_FNUZ, RECORD, MXFP4, V4_RECORD, INT4, INDEXER)
}
# Those that hold any MLA key, for dense attention too.
FORMATS = {
    name: x
    for name, x in REGISTRY.items()
    if x.for_attention and not (x.is_sparse_only or x.is_heads_only)
}

ROPE_REMEDY = "store it like the latent part and in the same scale, as two slices of one tensor are"
HEAD_STEP, MAX_HEAD_SIZE = 8, 256  # the head dims of keys and values that are not MLA's
WIDE_HEAD_SIZE = 512  # one more, which keys and values must both have, and which has no gradient

_BY_DTYPE = {format.named_by: format for format in REGISTRY.values() if format.named_by is not None}
_FP8_BY_NAME = {format.name: format.dtypes[0] for format in (FP8, FP8_FNUZ)}
_BYTES = (torch.uint8, torch.int8)
_UINT8, _E8M0, _is_compiling = torch.uint8, torch.float8_e8m0fnu, torch.compiler.is_compiling


@dataclass(frozen=True, slots=True, eq=False)
class Quantized:
    """Quantised bytes, with their scales and their format. It wraps tensors, and copies none.

    Attributes:
        data: The bytes, with the values along the last axis.
        scale: Float32 for FP8: one element, or `[kv_heads]` for a cache of keys or of values. e8m0
            bytes for "mxfp4". Float16 for "int4", with the shape of `data` less its last axis. None
            for the other formats, which hold their own. Kernels read it at every launch.
        format: "fp8", "fp8_fnuz", "fp8_ds_mla", "fp8_ds_v4", "fp8_indexer", "int4" or "mxfp4". If
            it is None, the dtype of `data` decides, never the device. Records and plain bytes must
            name their format. FP8 may be plain bytes.
        calibration: For keys in "int4", a layer's float32 `[2, kv_heads, head_dim]` from
            `foveal calibrate`: each channel's mean, and then its factor. The bytes hold
            `(key - mean) / factor`.
    """

    data: torch.Tensor
    scale: torch.Tensor | None = None
    format: str | None = None
    calibration: torch.Tensor | None = None


class Heads(NamedTuple):
    """A cache of keys or of values, as the fields of an op's record hold it."""

    data: torch.Tensor
    scale: Any
    format: str | None = None  # None if the dtype names it
    calibration: Any = None

    @property
    def size(self) -> int:
        """The head dim."""
        return self.data.shape[-1] * (1 if self.format is None else 2)


def rank_of(width: int) -> int:
    """The width of the latent part of an MLA key or query, with or without its RoPE part."""
    return width - width % RANKS[0]


def named(name: str, format: str) -> Format:
    """The format that the argument `name` names. Raises if there is none."""
    if not isinstance(format, str) or format not in REGISTRY:
        names = tuple(x.name for x in REGISTRY.values() if x.for_attention)
        others = " or ".join(repr(x) for x in REGISTRY if x not in names)
        raise ValueError(
            f"{name} is {format!r}; pass one of {names}, or {others} for the indexer's keys"
        )
    return REGISTRY[format]


def attention_format(name: str, format: str) -> Format:
    """As `named`, but it also refuses the formats that only the indexer or a `Heads` has."""
    found = named(name, format)
    if found.is_heads_only:
        raise ValueError(
            f"{name} is {format!r}, which holds only the keys and values of paged_attention; pass"
            " such a pair to it or to append_kv, or convert it with foveal.dequantize"
        )
    if not found.for_attention:
        raise ValueError(
            f"{name} is {format!r}, which holds only the indexer's keys; pass it to"
            " indexer_logits or select_keys, or convert it with foveal.dequantize"
        )
    return found


def format_of(data: torch.Tensor, format: str | None) -> Format:
    """The format of tensors that have passed `check_stored`."""
    return _BY_DTYPE[data.dtype] if format is None else REGISTRY[format]


def claimed_format(
    name: str, data: torch.Tensor, scale: torch.Tensor | None, format: str | None
) -> Format:
    """Find the format quickly enough for every call. The tensors are checked only if that fails."""
    if isinstance(data, torch.Tensor):
        found = _BY_DTYPE.get(data.dtype) if format is None else REGISTRY.get(format)
        if found is not None:
            return found
    return check_stored(name, data, scale, format)


def parts_of(
    name: str, x: "torch.Tensor | Quantized"
) -> tuple[torch.Tensor, torch.Tensor | None, str | None]:
    """The data, scale and format of an argument that may be quantised."""
    if isinstance(x, Quantized):
        data, scale, format = x.data, x.scale, x.format
        if x.calibration is not None and format != INT4.name:
            raise ValueError(
                f"{name}.calibration is given, but {name}.format is {format!r}; leave it out, or"
                f" store the keys as {INT4.name!r}"
            )
        if format is not None:
            if not isinstance(format, str):
                named(f"{name}.format", format)
            if format in _FP8_BY_NAME:
                is_bytes = getattr(data, "dtype", None) is _UINT8
                return data.view(_FP8_BY_NAME[format]) if is_bytes else data, scale, format
        if isinstance(scale, torch.Tensor) and scale.dtype is _E8M0 and _is_compiling():
            scale = scale.view(torch.uint8)  # Inductor fails on an op that takes e8m0.
        return data, scale, format
    checks.check_type(name, x, torch.Tensor, "pass a tensor, or foveal.Quantized(data, scale)")
    return x, None, None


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
    if format is not None:
        found = attention_format(f"{name}.format", format)
        if not found.is_plain or found.named_by != dtype:
            raise TypeError(
                f"{name}.format is {format!r} and {name}.data has dtype {dtype}; pass FP8 in its"
                " own dtype, or 16-bit values as a plain tensor"
            )
    return data, scale


def cache_parts(
    name: str, x: "torch.Tensor | Quantized"
) -> tuple[torch.Tensor, torch.Tensor | None, str | None, torch.Tensor | None]:
    """The fields of `Heads`, for a cache that may be in FP8 or in int4."""
    if isinstance(x, torch.Tensor):
        return x, None, None, None
    if isinstance(x, Quantized) and x.format == INT4.name:
        return x.data, x.scale, x.format, x.calibration
    data, scale = head_parts(name, x)
    return data, scale, None, None


def refuse_calibration(name: str) -> None:
    raise ValueError(f"{name}.calibration is given, but only keys have one; leave it out")


def rope_part(x: torch.Tensor | None) -> torch.Tensor | None:
    """A RoPE part of width 0 is none. Engines pass one for a model without RoPE."""
    return None if isinstance(x, torch.Tensor) and x.ndim and not x.shape[-1] else x


def data_name(name: str, scale: torch.Tensor | None, format: str | None) -> str:
    """The name by which the caller knows an argument's data."""
    return name if scale is None and format is None else f"{name}.data"


def check_stored(
    name: str,
    data: torch.Tensor,
    scale: torch.Tensor | None,
    format: str | None,
    device: torch.device | None = None,
    has_heads: bool = False,
) -> Format:
    """Check that the tensors fit their format, and return it.

    The shape of scales that are kept apart depends on the rows' width, so `Format.split` checks it.
    If `has_heads`, the last axis but one is of KV heads, and each may have an FP8 scale of its own.
    """
    label = data_name(name, scale, format)
    if format is not None:
        found = named(f"{name}.format", format)
        checks.check_tensor(label, data, found.dtypes, device)
    elif getattr(data, "dtype", None) in _BYTES:
        others = (x.name for x in REGISTRY.values() if x.dtypes[0] in _BYTES)
        *names, last = sorted(map(repr, (*_FP8_BY_NAME, *others)))
        raise TypeError(
            f"{label} has dtype {data.dtype}, which names no format; pass"
            f" foveal.Quantized(data, scale, format) with {', '.join(names)} or {last}"
        )
    else:
        checks.check_tensor(label, data, list(_BY_DTYPE), device)
        found = _BY_DTYPE[data.dtype]
    if scale is None and found.scale_dtypes:
        records = (x for x in REGISTRY.values() if x.record_bytes)
        fits = (f"format={x.name!r}" for x in records if data.shape[-1:] == (x.record_bytes,))
        scaled = f"scale, {format!r}" if found.is_heads_only else "scale"
        raise TypeError(
            f"{label} has dtype {data.dtype} but no scale; pass"
            f" foveal.Quantized({name}, {next(fits, scaled)})"
        )
    if scale is not None and not found.scale_dtypes:
        raise TypeError(
            f"{name}.scale is given, but {label} is {found.name}, which has none; leave it out"
        )
    found.check(name, data, scale, has_heads)
    if data.ndim:
        checks.check_unit_stride(label, data)
    return found


def check_pair(
    k: Heads, v: Heads, device: torch.device | None = None, names: tuple[str, str] = ("k", "v")
) -> Format:
    """Check that keys and values fit each other, and return the format of the keys.

    They are alike but for their head dims, except that int4 may stand beside FP8.
    """
    found = []
    for name, (data, scale, format, _) in zip(names, (k, v), strict=True):
        label = data_name(name, scale, format)
        if format is None and getattr(data, "dtype", None) in _BYTES:
            raise TypeError(
                f"{label} has dtype {data.dtype}, which names no format; view FP8 as its own dtype,"
                " or pass foveal.Quantized(data, scale, 'fp8'), or 'int4' for that"
            )
        dtypes = (*HALF_DTYPES, *FP8_DTYPES) if format is None else INT4.dtypes
        checks.check_tensor(label, data, dtypes, device)
        found.append(check_stored(name, data, scale, format, has_heads=True))
        device = data.device
    if k.format is v.format is None:
        if v.data.dtype != k.data.dtype:
            raise TypeError(
                f"{label} has dtype {v.data.dtype}, and {names[0]} has {k.data.dtype}; store them"
                " alike"
            )
    elif found[0].is_half or found[1].is_half:
        raise TypeError(
            f"{names[0]} is {found[0].name}, and {names[1]} is {found[1].name}; store the one that"
            " is not int4 in int4 or in FP8"
        )
    remedy = f"give it the shape of {names[0]}, with any head dim"
    checks.check_shape(label, v.data, [*k.data.shape[:-1], "size"], remedy=remedy)
    if k.calibration is not None:
        check_calibration(
            names[0], k.calibration, INT4.values_shape(names[0], k.data), k.data.device
        )
    if (k.format or v.format) and k.size != v.size:
        raise ValueError(
            f"{names[0]} has a head size of {k.size}, and {names[1]} of {v.size}; with int4, pass"
            " the same for both"
        )
    return found[0]


def is_head_size(size: int) -> bool:
    return not size % HEAD_STEP and 0 < size <= MAX_HEAD_SIZE


def check_head_size(name: str, size: int) -> None:
    if not is_head_size(size):
        raise ValueError(
            f"{name} has a head size of {size}; pass a multiple of {HEAD_STEP} up to"
            f" {MAX_HEAD_SIZE}, or {WIDE_HEAD_SIZE} for whole keys and values, padded with zeros"
            " if need be"
        )


def are_head_sizes(size: int, v_size: int) -> bool:
    return size == v_size == WIDE_HEAD_SIZE or (is_head_size(size) and is_head_size(v_size))


def check_head_sizes(names: tuple[str, str], size: int, v_size: int) -> None:
    """Check the head dims of keys and of values, for a forward pass or a cache."""
    if (size == WIDE_HEAD_SIZE) != (v_size == WIDE_HEAD_SIZE):
        raise ValueError(
            f"{names[0]} has a head size of {size}, and {names[1]} of {v_size}; pass"
            f" {WIDE_HEAD_SIZE} for both, or for neither"
        )
    if size != WIDE_HEAD_SIZE:
        check_head_size(names[0], size)
        check_head_size(names[1], v_size)


__all__ = [
    "BF16", "FLOAT_DTYPES", "FORMATS", "FP8", "FP8_DTYPES", "FP8_FNUZ", "FP16", "HALF_DTYPES",
    "HEAD_STEP", "INDEXER", "INDEXER_SIZES", "INT4", "INT4_SIZES", "MAX_HEAD_SIZE", "MXFP4",
    "MX_BLOCK", "RANKS", "RECORD", "RECORD_BYTES", "RECORD_LATENT", "RECORD_WIDTH", "REGISTRY",
    "ROPE", "ROPE_REMEDY", "SCALE_BYTES", "V4_RECORD", "V4_WIDTH", "WIDE_HEAD_SIZE", "Format",
    "Heads", "Quantized", "Traits", "are_head_sizes", "attention_format", "cache_parts",
    "check_calibration", "check_head_size", "check_head_sizes", "check_pair", "check_stored",
    "claimed_format", "data_name", "format_of", "fp8_flavour", "head_parts", "is_head_size",
    "named", "parts_of", "rank_of", "refuse_calibration", "rope_part",
]  # fmt: skip
