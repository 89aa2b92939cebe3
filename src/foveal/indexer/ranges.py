"""Which columns each row has, and the pages that hold their keys."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.paged_kv import entry
from foveal.backends.common.ptx import prefetch
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.arguments import Pointer, View, strided

MAX_ROWS = 2**24
MAX_COLUMNS = 2**30  # they are counted in 32 bits, with room for tiles past the end
MAX_PROGRAMS = 2**31 - 1


class Ranges(NamedTuple):
    """For a launch that takes the rows `range(first, first + rows)` of a call."""

    starts: Any  # View, or None for zeros
    ends: Any  # View, or None for all columns
    columns: Any
    first: Any
    rows: Any


def _bounds(slot: int, x: Any) -> View | None:
    """A known stride saves the registers of an address for each row."""
    if x is not None and x.is_contiguous():
        return View(Pointer(slot, x.dtype), (tl.constexpr(1),))
    return strided(slot, x)


def ranges_of(slot: int, starts: Any, ends: Any, columns: int, rows: range) -> Ranges:
    """`slot` is that of the starts, which the ends follow."""
    return Ranges(_bounds(slot, starts), _bounds(slot + 1, ends), columns, rows.start, len(rows))


@triton.jit
def range_of(ranges: Ranges, row: tl.tensor) -> tuple:
    """The start and the end of the launch's rows, within the columns. Others are empty."""
    live = (row >= 0) & (row < ranges.rows)
    start, end = row * 0, tl.where(live, ranges.columns, 0)
    if ranges.starts is not None:
        start = tl.maximum(entry(ranges.starts, ranges.first + row, live), 0)
    if ranges.ends is not None:
        end = tl.maximum(tl.minimum(entry(ranges.ends, ranges.first + row, live), end), 0)
    return tl.minimum(start, end), end


@triton.jit
def prefetch_range(ranges: Ranges, row: tl.tensor) -> None:
    for nth in tl.static_range(2):
        if ranges[nth] is not None:
            prefetch(ranges[nth].ptr + (ranges.first + row).to(tl.int64) * ranges[nth].stride[0])


def range_masks(starts: Any, ends: Any, columns: int, rows: int, device: Any) -> torch.Tensor:
    """Bool [row, column], in PyTorch."""
    column = torch.arange(columns, device=device).expand(rows, -1)
    inside = column >= (0 if starts is None else starts[:, None])
    return inside if ends is None else inside & (column < ends[:, None])


def new_rows(name: str, like: torch.Tensor, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """A result with as many rows as the argument of this name."""
    rows = like.shape[0] if like.ndim else 0
    if rows > MAX_ROWS:
        checks.check_limit(name, rows, MAX_ROWS, "rows")
    return new_tensor(like, (rows, columns), dtype)


def check_ranges(starts: Any, ends: Any, table: Any, rows: int, device: torch.device) -> None:
    for name, x in (("starts", starts), ("ends", ends)):
        if x is not None:
            checks.check_tensor(name, x, [torch.int32], device)
            checks.check_shape(name, x, [rows], remedy="give one for each row")
    if table is not None:
        checks.check_tensor("block_table", table, [torch.int32], device)
        remedy = "give a row for each request"
        checks.check_shape("block_table", table, ["requests", "pages"], remedy=remedy)
        if rows % len(table) if len(table) else rows:
            raise ValueError(
                f"block_table has {len(table)} requests for {rows} rows; pass as many rows for each"
                " request, or repeat a request's pages for each of its rows"
            )


def check_pages_read(
    starts: Any, ends: Any, table: torch.Tensor, shape: tuple[int, int], page_size: int, pages: int
) -> None:
    """Every entry that a row's range meets is one of so many pages. `shape` is [rows, columns]."""
    checks.check_host_may_read("block_table", table.device)
    (rows, columns), table = shape, table.cpu()
    row = torch.arange(rows, device="cpu")
    end = torch.full_like(row, columns) if ends is None else ends.cpu().long().clamp(0, columns)
    start = 0 * row if starts is None else starts.cpu().clamp_min(0).minimum(end)
    request, first = row * len(table) // max(rows, 1), start // page_size
    is_bad = (table < 0) | (table >= pages)
    bad_before = torch.nn.functional.pad(is_bad.cumsum(1), (1, 0))
    is_met = bad_before[request, -(-end // page_size)] > bad_before[request, first]
    for nth in (is_met & (start < end)).nonzero()[:1, 0].tolist():
        own, at = int(request[nth]), int(first[nth])
        at += int(is_bad[own, at:].byte().argmax())
        raise ValueError(
            f"block_table[{own}, {at}] is {int(table[own, at])}; pass a page from 0 to {pages - 1}"
        )
