"""The operands of the indexer: their order, their checks, and their form for kernels."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.paged_kv import Requests
from foveal.cache.indices import MAX_SLOTS, room_of
from foveal.formats import (
    FP8,
    FP8_DTYPES,
    INDEXER,
    INDEXER_SIZES,
    SCALE_BYTES,
    Quantized,
    format_of,
    fp8_flavour,
    parts_of,
)
from foveal.formats.indexer import page_parts
from foveal.indexer.logits.inputs import Inputs
from foveal.indexer.ranges import (
    MAX_COLUMNS,
    MAX_ROWS,
    Ranges,
    check_pages_read,
    check_ranges,
    ranges_of,
)
from foveal.runtime import checks
from foveal.runtime.arguments import Int64, Pointer, View, live_strides, rows, strided
from foveal.runtime.library import Tensors
from foveal.runtime.target import Target

SCHEMA = (
    "Tensor q, Tensor k, Tensor? k_scale, Tensor weights, Tensor? starts, Tensor ends,"
    " Tensor? block_table, Tensor(a!) out"
)
MAX_HEADS = 64
# The FP8 tensor cores of these GPUs keep about 13 bits of a sum. Where one large key dominates a
# row, only a sum over many heads is sure to be large beside that error.
_SHORT_SUMS, LEAST_FP8_HEADS = (89, 90), 32
_FP8_CORES = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}


class Operands(NamedTuple):
    q: torch.Tensor  # [rows, heads, size]
    k: torch.Tensor  # [keys, size], or with a table [pages, page size, size], or records
    k_scale: Any  # like k without its last axis; None for records, whose pages hold them
    weights: torch.Tensor
    starts: Any
    ends: torch.Tensor
    block_table: Any
    out: torch.Tensor

    @property
    def page_size(self) -> int:
        return 1 if self.block_table is None else self.k.shape[1]

    @property
    def keys(self) -> int:
        return most_keys(self.k, self.block_table)

    @property
    def tokens(self) -> int:
        """The rows that have the same keys: a request's, or all of a call without a table."""
        return len(self.q) // (1 if self.block_table is None else max(len(self.block_table), 1))

    def pages(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the codes, [pages, page size, size], and of the scales, [pages, page size]."""
        if self.k_scale is None:
            codes, scales = page_parts(self.k)
            return codes.view(self.q.dtype), scales.view(torch.float32)[..., 0]
        if self.block_table is None:
            return self.k[:, None], self.k_scale[:, None]
        return self.k, self.k_scale


slot = Operands._fields.index


def has_few_heads(x: Operands) -> bool:
    """So few that several CTAs' queries fit an SM's shared memory."""
    _, heads, size = x.q.shape
    return heads <= 8 and heads * size <= 512


def most_keys(k: torch.Tensor, table: Any) -> int:
    """That a row can have, or 0 for arguments that the checks refuse."""
    if table is None:
        return k.shape[:1].numel()
    return room_of(k, table) if k.ndim > 1 and getattr(table, "ndim", 0) == 2 else 0


def key_parts(k: Quantized) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data and the scales, of which records have none apart."""
    remedy = (
        f"pass foveal.Quantized(codes, scales), or foveal.Quantized(pages, format={INDEXER.name!r})"
    )
    checks.check_type("k", k, Quantized, remedy)
    data, scale, format = parts_of("k", k)
    checks.check_type("k.data", data, torch.Tensor, remedy)
    flavour = format_of(data, None).name if data.dtype in FP8_DTYPES else None
    if format not in ((INDEXER.name,) if scale is None else (None, flavour)):
        found = "no scale" if scale is None else f"a scale and dtype {data.dtype}"
        raise TypeError(f"k has format {format!r} and {found}; {remedy}")
    return data, scale


def check_inputs(tensors: Tensors) -> None:
    x = Operands(*tensors)
    q, device = x.q, x.q.device
    checks.check_tensor(
        "q", q, FP8_DTYPES, remedy="pass FP8 codes, and fold their scales into weights"
    )
    checks.check_shape("q", q, ["rows", "heads", "size"], remedy="flatten the batch axes")
    if not 1 <= q.shape[1] <= MAX_HEADS or q.shape[2] not in INDEXER_SIZES:
        raise ValueError(
            f"q has shape {list(q.shape)}; pass 1 to {MAX_HEADS} heads of a size in {INDEXER_SIZES}"
        )
    checks.check_limit("q", len(q), MAX_ROWS, "rows")
    checks.check_unit_stride("q", q)
    checks.check_tensor("weights", x.weights, [torch.float32], device)
    checks.check_shape("weights", x.weights, q.shape[:2], remedy="give one for each row and head")
    checks.check_type("ends", x.ends, torch.Tensor, "pass where each row's keys end")
    check_ranges(x.starts, x.ends, x.block_table, len(q), device)
    if x.k_scale is None:
        _check_records(x)
    else:
        checks.check_tensor("k.data", x.k, [q.dtype], device, "store it like q")
        leading = ["keys"] if x.block_table is None else ["pages", "page_size"]
        remedy = "pass keys of q's size, in pages if and only if there is a block_table"
        checks.check_shape("k.data", x.k, [*leading, q.shape[2]], remedy=remedy)
        checks.check_unit_stride("k.data", x.k)
        checks.check_tensor("k.scale", x.k_scale, [torch.float32], device)
        checks.check_shape("k.scale", x.k_scale, x.k.shape[:-1], remedy="give one for each key")
    if x.page_size < 1:
        raise ValueError("k.data has pages of 0 keys; pass a page size from 1 up")
    checks.check_limit("a row", x.keys, MAX_COLUMNS, "keys")


def _check_records(x: Operands) -> None:
    checks.check_tensor("k.data", x.k, INDEXER.dtypes, x.q.device)
    remedy = f"quantise q to that, as {INDEXER.name!r} does its keys on every device"
    checks.check_tensor("q", x.q, FP8.dtypes, remedy=remedy)
    if x.block_table is None:
        raise ValueError(
            f"k has format {INDEXER.name!r}, but block_table is None; pass its pages' table"
        )
    INDEXER.check("k", x.k, None, has_heads=False)
    if (size := INDEXER.values_shape("k", x.k)[-1]) != x.q.shape[2]:
        raise ValueError(
            f"k.data has shape {list(x.k.shape)}, which is for keys of {size}; pass pages for keys"
            " of q's size"
        )


def check_contents(x: Operands, columns: int) -> None:
    """The pages that rows read are in the cache. Ranges need no check: kernels clamp them."""
    if x.block_table is not None:
        shape = len(x.q), columns
        check_pages_read(x.starts, x.ends, x.block_table, shape, x.page_size, len(x.k))


def inputs_of(x: Operands, target: Target) -> Inputs:
    codes, scales = x.pages()
    keys, at = rows(slot("k"), codes), slot("k" if x.k_scale is None else "k_scale")
    steps = scales.stride(0), live_strides(scales)[1], 0  # one page takes the binary of many
    strides = tuple(tl.constexpr(n) if n <= 1 else Int64(n) for n in steps)
    table = strided(slot("block_table"), x.block_table)
    lengths = None if table is None else strided(slot("ends"), x.ends)
    cores = torch.float8_e4m3fn if target.capability >= 89 else _FP8_CORES.get(target.arch)
    pages, is_native = min(len(codes), MAX_SLOTS), x.q.dtype == cores
    if x.q.shape[1] < LEAST_FP8_HEADS and target.capability in _SHORT_SUMS:
        products = "widened" if is_native else "decoded"
    else:
        products = "native" if is_native else "decoded"
    constants = *x.q.shape[1:], fp8_flavour(x.q.dtype), products
    return Inputs(
        rows(slot("q"), x.q),
        rows(slot("weights"), x.weights)
        if x.weights.stride(1) == 1
        else strided(slot("weights"), x.weights),
        View(keys.ptr, (*keys.stride, Int64(0, 16))),
        View(Pointer(at, torch.float32), strides),
        x.page_size * x.q.shape[2] // SCALE_BYTES * (x.k_scale is None),
        Requests(None, None, lengths, table, None, 0, 0, tl.constexpr(x.page_size), pages),
        x.tokens,
        *map(tl.constexpr, constants),
    )


def row_ranges(x: Operands, columns: int, some: range) -> Ranges:
    return ranges_of(slot("starts"), x.starts, x.ends, columns, some)
