"""Pages of the indexer's keys: their checks, and views of their parts."""

from typing import Any, NamedTuple

import torch

from foveal.cache.append import tokens
from foveal.cache.formats import FLOAT_DTYPES, INDEXER, INDEXER_SIZES, SCALE_BYTES
from foveal.runtime import checks
from foveal.runtime.arguments import live_strides
from foveal.runtime.library import Tensors


class Append(NamedTuple):
    kv: torch.Tensor
    scale: Any  # only to be refused
    new: torch.Tensor
    slots: torch.Tensor
    cos: Any
    sin: Any
    positions: Any


def page_parts(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the bytes of the codes, `[pages, page_size, size]`, and likewise of the scales."""
    page_size, size = data.shape[1], data.shape[-1] - SCALE_BYTES
    codes, scales = data.flatten(1).split([page_size * size, page_size * SCALE_BYTES], 1)
    return codes.unflatten(1, (page_size, size)), scales.unflatten(1, (page_size, SCALE_BYTES))


def _check_paged(name: str, x: torch.Tensor, widths: list[int], remedy: str) -> None:
    if x.ndim < 3 or x.shape[2:-1] not in ((), (1,)) or x.shape[-1] not in widths:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected [pages, page_size, width] or [pages,"
            f" page_size, 1, width] with a width in {widths}; {remedy}"
        )
    checks.check_limit(name, x.shape[:2].numel(), tokens.MAX_ROWS, "keys")


def stored_shape(x: torch.Tensor) -> tuple[int, ...]:
    _check_paged("x", x, list(INDEXER_SIZES), f"view its keys as the pages of {INDEXER.name}")
    return *x.shape[:-1], x.shape[-1] + SCALE_BYTES


def values_shape(name: str, data: torch.Tensor) -> tuple[int, ...]:
    checks.check_tensor(name, data, INDEXER.dtypes, remedy="pass the pages as bytes")
    widths = [size + SCALE_BYTES for size in INDEXER_SIZES]
    _check_paged(name, data, widths, f"{INDEXER.name} has {SCALE_BYTES} more bytes than values")
    return *data.shape[:-1], data.shape[-1] - SCALE_BYTES


def check_pages(name: str, data: torch.Tensor, scale: Any) -> tuple[int, ...]:
    """Returns the shape of their values."""
    shape = values_shape(f"{name}.data", data)
    if scale is not None:
        raise TypeError(
            f"{name}.scale is given, but pages of {INDEXER.name} hold their own; leave it out"
        )
    is_aligned = (live_strides(data)[0] | int(data.storage_offset())) % SCALE_BYTES == 0
    if not (is_aligned and data[:1].is_contiguous()):
        raise ValueError(
            f"{name}.data has strides {data.stride()} and starts at byte {data.storage_offset()};"
            f" pass contiguous pages that start at multiples of {SCALE_BYTES} bytes"
        )
    return shape


def check_quantize(tensors: Tensors, rule: str) -> None:
    x, data, scale = tensors
    checks.check_tensor("x", x, FLOAT_DTYPES)
    checks.check_output("out.data", data, INDEXER.dtypes, x.device)
    checks.check_shape("out.data", data, stored_shape(x), remedy=f"that holds x as {INDEXER.name}")
    check_pages("out", data, scale)


def check_dequantize(tensors: Tensors) -> None:
    out, data, scale = tensors
    shape = check_pages("x", data, scale)
    checks.check_output("out", out, FLOAT_DTYPES, data.device)
    checks.check_shape("out", out, shape, remedy="give it a row for each key of x")
    checks.check_unit_stride("out", out)


def check_append(tensors: Tensors, rule: str, interleaved: bool) -> None:
    x = Append(*tensors)
    size, device = check_pages("kv", x.kv, x.scale)[-1], x.kv.device
    checks.check_output("kv.data", x.kv, INDEXER.dtypes, device)
    checks.check_tensor("new", x.new, FLOAT_DTYPES, device)
    remedy = "pass one key a token, of the size that kv holds"
    checks.check_shape("new", x.new, ["tokens", size], ["tokens", 1, size], remedy=remedy)
    checks.check_limit("new", len(x.new), tokens.MAX_ROWS, "keys")
    checks.check_unit_stride("new", x.new)
    tokens.check_slots(x.slots, len(x.new), device)
    if tokens.is_rotated(x.cos, x.sin, x.positions, interleaved):
        tokens.check_tables(x.cos, x.sin, device, size)
        tokens.check_positions(x.positions, x.slots)


def check_contents(tensors: Tensors, *options: object) -> None:
    x = Append(*tensors)
    tokens.check_ranges(x.slots, x.kv.shape[:2].numel(), x.positions, x.cos)
