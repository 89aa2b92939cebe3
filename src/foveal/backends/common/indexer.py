"""The arguments and jit functions that the indexer's Triton and Gluon kernels share.

A row is one query token, with all its heads. It sees the keys `range(start, end)`, which are its
columns in the logits. Kernels clamp each range to the columns, so no range can be bad.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.codec import decode_fp8
from foveal.backends.common.paged_kv import Requests, entry, is_page, key_rows
from foveal.backends.common.ptx import prefetch
from foveal.backends.common.row_owners import Owners, owner_of
from foveal.formats.fp8 import fp8_flavour
from foveal.formats.indexer import SCALE_BYTES
from foveal.ops.batch import MAX_SLOTS
from foveal.ops.indexer import IndexerInputs
from foveal.runtime.arguments import (
    ERROR_WORD,
    Int64,
    View,
    live_strides,
    pointer,
    rows,
    strided,
)
from foveal.runtime.sizes import minimum
from foveal.runtime.target import Target

MAX_GRID = 2**31 - 1


class RowRanges(NamedTuple):
    """Each row's range of columns, for a launch over the rows `range(first, first + rows)`."""

    starts: Any  # View, or None for zeros
    ends: Any  # View, or None for all columns
    columns: Any
    first: Any
    rows: Any
    owners: Any = None  # Owners, if the call has a `q_indptr`
    block_size: Any = None  # constexpr, if ranges are to be counted in blocks, from each start

    def only(self, kinds: tl.constexpr) -> "RowRanges":
        """The same, for a kernel that takes only these kinds of rows."""
        return self._replace(owners=self.owners and self.owners._replace(kinds=kinds.value))


def _bounds(x: Any) -> View | None:
    """View `starts` or `ends`. A constexpr stride saves an address register for each row."""
    if x is not None and x.is_contiguous():
        return View(pointer(x), (tl.constexpr(1),))
    return strided(x)


def ranges_of(x: Any, columns: int, first: int, count: int, owners: Owners | None) -> RowRanges:
    """Describe `count` rows from `first` on. x is any record with `starts` and `ends`."""
    return RowRanges(_bounds(x.starts), _bounds(x.ends), columns, first, count, owners)


@triton.jit
def range_of(ranges: RowRanges, row: tl.tensor) -> tuple:
    """Return the clamped start and end of rows. A row outside the launch gets an empty range."""
    live = (row >= 0) & (row < ranges.rows)
    start, end = row * 0, tl.where(live, ranges.columns, 0)
    if ranges.starts is not None:
        start = tl.maximum(entry(ranges.starts, ranges.first + row, live), 0)
    if ranges.ends is not None:
        end = tl.maximum(tl.minimum(entry(ranges.ends, ranges.first + row, live), end), 0)
    if ranges.owners is not None:
        kind = owner_of(ranges.owners, ranges.first + row, live)[1]
        end = tl.where((kind & ranges.owners.kinds) != 0, end, 0)
    start = tl.minimum(start, end)
    if ranges.block_size is not None:
        start, end = start * 0, tl.cdiv(end - start, ranges.block_size)
    return start, end


@triton.jit
def request_of(ranges: RowRanges, row: tl.tensor, equal_share: tl.tensor) -> tl.tensor:
    """Return the request of rows. Without a `q_indptr` it is `equal_share`."""
    request = equal_share
    if ranges.owners is not None:
        request = owner_of(ranges.owners, ranges.first + row, row < ranges.rows)[0]
    return request


@triton.jit
def prefetch_range(ranges: RowRanges, row: tl.tensor) -> None:
    for nth in tl.static_range(2):
        if ranges[nth] is not None:
            prefetch(ranges[nth].ptr + (ranges.first + row).to(tl.int64) * ranges[nth].stride[0])


class LogitsInputs(NamedTuple):
    """What the kernels of the logits read."""

    q: Any  # View [row, head] of bytes
    weights: Any  # View [row], or [row, head] if the heads are not contiguous
    k: Any  # View [page, key, 1] of bytes; without a table each key is a page
    scales: Any  # View [page, key, 1] of float32
    scales_at: Any  # the offset of the first scale from that pointer, in elements
    requests: Any  # Requests, of which the table, the page size and the number of pages are used
    tokens: Any  # how many consecutive rows share the same keys, without a `q_indptr`
    heads: Any  # constexpr, as are the fields below
    head_dim: Any
    fp8: Any  # the FP8 flavour
    products: (
        Any  # "native" in FP8; or in float16, "widened" by hardware or "decoded" by bit tricks
    )


class LogitsOutput(NamedTuple):
    """Where the kernels of the logits write."""

    out: Any  # View [row], from the launch's first row
    columns: Any
    is_packed: Any  # constexpr: whether column 0 holds the row's first key rather than key 0
    errors: Any = ERROR_WORD


@triton.jit
def load_weights(
    inputs: LogitsInputs, row: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tl.tensor:
    at = row.to(tl.int64) * inputs.weights.stride[0]
    if len(inputs.weights.stride) > 1:
        head = head * inputs.weights.stride[1]
    return tl.load(inputs.weights.ptr + at + head, live, 0.0)


@triton.jit
def load_scales(
    inputs: LogitsInputs, page: tl.tensor, key: tl.tensor, live: tl.tensor
) -> tl.tensor:
    pointers = key_rows(inputs.scales, inputs.requests, page, key, key * 0)
    return tl.load(pointers + inputs.scales_at + key * 0, live, 0.0)


@triton.jit
def load_codes(inputs: LogitsInputs, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Load [row, head dim] FP8 codes, in a type that the target's tensor cores multiply."""
    HEAD_DIM: tl.constexpr = inputs.head_dim
    pointers = rows[:, None] + tl.arange(0, HEAD_DIM)[None, :]
    if inputs.products != "decoded":
        TYPE: tl.constexpr = tl.float8e4nv if inputs.fp8 == "e4m3fn" else tl.float8e4b8
        found = tl.load(pointers.to(tl.pointer_type(TYPE)), live[:, None], 0.0)
        if inputs.products == "widened":
            found = found.to(tl.float16)
    else:
        found = decode_fp8(tl.load(pointers, live[:, None], 0), inputs.fp8)
    return found


@triton.jit
def load_keys(inputs: LogitsInputs, page: tl.tensor, key: tl.tensor, live: tl.tensor) -> tuple:
    if inputs.requests.table is not None:  # An entry between rows' ranges may be anything.
        live &= is_page(inputs.requests, page)
    rows = key_rows(inputs.k, inputs.requests, page, key, key * 0)
    return load_codes(inputs, rows, live), load_scales(inputs, page, key, live)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    """Unlike the default maximum, this lets NaN through."""
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)


@triton.jit
def range_hull(ranges: RowRanges, start: tl.tensor, end: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Return the smallest range that covers all these ranges. It ends at 0 if all are empty."""
    low = tl.min(tl.where(start < end, start, ranges.columns), AXIS)
    return low, tl.max(tl.where(start < end, end, 0), AXIS)


@triton.jit
def store_logits(
    logits: LogitsOutput,
    row: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    key: tl.tensor,
    values: tl.tensor,
    IS_FULL: tl.constexpr,
) -> None:
    """Store the logits of the keys `first + key` that lie in each row's `span` of start and end.

    If the tile IS_FULL, all its keys are in range, so the stores need no mask and can be
    vectorised. `row`, `span` and the keys broadcast to the values.
    """
    pointers = logits.out.ptr + row.to(tl.int64) * logits.out.stride[0] + first
    values = values.to(pointers.dtype.element_ty)
    if IS_FULL:
        tl.store(pointers + key, values)
    else:
        start, end = span
        if logits.is_packed:
            pointers, end = pointers - start, start + tl.minimum(end - start, logits.columns)
        tl.store(pointers + key, values, (key >= start - first) & (key < end - first))


# The FP8 tensor cores of these compute capabilities keep about 13 bits of a sum. If one large key
# dominates a row, only a sum over many heads is sure to be large beside that error. So calls with
# fewer than MIN_FP8_HEADS heads multiply in float16.
_SHORT_SUMS, MIN_FP8_HEADS = (89, 90), 32
_FP8_CORES = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}


def logits_inputs(x: IndexerInputs, target: Target) -> LogitsInputs:
    codes, scales = x.pages()
    keys = rows(codes)
    # The page stride is kept even for a single page, which then needs no binary of its own.
    steps = scales.stride(0), live_strides(scales)[1], 0
    strides = tuple(tl.constexpr(n) if n <= 1 else Int64(n) for n in steps)
    table = strided(x.block_table)
    lengths = None if table is None else strided(x.ends)
    cores = torch.float8_e4m3fn if target.capability >= 89 else _FP8_CORES.get(target.arch)
    pages, is_native = minimum(codes.shape[0], MAX_SLOTS), x.q.dtype == cores
    needs_fp16 = x.q.shape[1] < MIN_FP8_HEADS and target.capability in _SHORT_SUMS
    products = "decoded" if not is_native else "widened" if needs_fp16 else "native"
    constants = *x.q.shape[1:], fp8_flavour(x.q.dtype), products
    return LogitsInputs(
        rows(x.q),
        rows(x.weights) if x.weights.stride(1) == 1 else strided(x.weights),
        View(keys.ptr, (*keys.stride, Int64(0, 16))),
        View(pointer(scales), strides),
        x.page_size * x.q.shape[2] // SCALE_BYTES if x.k_scale is None else 0,
        Requests(None, None, lengths, table, None, 0, 0, tl.constexpr(x.page_size), pages),
        x.tokens,
        *map(tl.constexpr, constants),
    )
