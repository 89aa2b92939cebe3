"""What kernels do about bad contents of index tensors: report them, and make rows NaN.

Only `report` and the tests of ranges run in a sound call. The rest is the work of one CTA after a
fault, and is written to be short rather than fast.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.runtime.arguments import View
from foveal.runtime.errors import Fault

Q_INDPTR = tl.constexpr(Fault.Q_INDPTR.value)
KV_INDPTR = tl.constexpr(Fault.KV_INDPTR.value)
KV_LENS = tl.constexpr(Fault.KV_LENS.value)
BLOCK_TABLE = tl.constexpr(Fault.BLOCK_TABLE.value)
KV_INDICES = tl.constexpr(Fault.KV_INDICES.value)
LAST_PAGE_LENS = tl.constexpr(Fault.LAST_PAGE_LENS.value)
FIRST_KEYS = tl.constexpr(Fault.FIRST_KEYS.value)
TREE_MASK = tl.constexpr(Fault.TREE_MASK.value)
BATCH = tl.constexpr(Fault.BATCH.value)
SLOTS = tl.constexpr(Fault.SLOTS.value)
POSITIONS = tl.constexpr(Fault.POSITIONS.value)
COS = tl.constexpr(Fault.COS.value)


class Written(NamedTuple):
    """A tensor [row, head, column] that a call writes."""

    view: Any  # its last two strides are those of the rows and the heads
    heads: Any
    columns: Any
    offset: Any = 0  # elements from the view's pointer
    nan_code: Any = 0  # if the view is of FP8 codes


@triton.jit
def report(errors: tl.tensor, fault: tl.tensor, index: tl.tensor) -> None:
    """Tell the host of a Fault of request or token `index`. A fault of 0 is none."""
    word = (index.to(tl.int64) << 8) | fault
    tl.store(errors + word * 0, word, fault != 0)


@triton.jit
def is_within(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    """0 <= x <= most, for int32."""
    return x.to(tl.uint32) <= tl.cast(most, tl.uint32)


@triton.jit
def is_range(start: tl.tensor, stop: tl.tensor, most: tl.tensor) -> tl.tensor:
    return is_within(start, stop) & is_within(stop, most)


@triton.jit
def _offset(offsets: View, nth: tl.tensor) -> tl.tensor:
    return tl.load(offsets.ptr + tl.cast(nth, tl.int64) * offsets.stride[0])


@triton.jit
def poison_rows(tensors: tl.tuple, first: tl.tensor, stop: tl.tensor, some: tl.tensor) -> None:
    """Make rows `range(first, stop)` of each Written tensor NaN. `some` is a range."""
    for nth in tl.static_range(len(tensors)):
        _poison(tensors[nth], first, stop, some)


@triton.jit
def _poison(x: Written, first: tl.tensor, stop: tl.tensor, some: tl.tensor) -> None:
    AXES: tl.constexpr = len(x.view.stride)
    for row in range(first, stop):
        pointer = x.view.ptr + (x.offset + tl.cast(row, tl.int64) * x.view.stride[AXES - 2])
        for done in range(0, x.heads * x.columns, some.shape[0]):
            head, column = (done + some) // x.columns, (done + some) % x.columns
            pointers = pointer + head.to(tl.int64) * x.view.stride[AXES - 1] + column
            if pointers.dtype.element_ty == tl.uint8:
                nan = some * 0 + x.nan_code
            else:
                nan = (some * 0 + 0x7FC00000).to(tl.float32, bitcast=True)
            tl.store(pointers, nan.to(pointers.dtype.element_ty), head < x.heads)


@triton.jit
def contested_rows(offsets: View, requests: tl.tensor, rows: tl.tensor) -> tuple:
    """The least range that holds all rows over which the offsets fall, or `(rows, 0)`.

    Only there can two requests claim one row. Offsets that are out of range are passed over.
    """
    last, low, high = rows * 0, rows, rows * 0
    for nth in range(requests + 1):
        at = _offset(offsets, nth)
        falls = is_within(at, rows) & (at < last)
        low = tl.where(falls, tl.minimum(low, at), low)
        high = tl.where(falls, tl.maximum(high, last), high)
        last = tl.where(is_within(at, rows), at, last)
    return low, high


@triton.jit
def is_contested(start: tl.tensor, stop: tl.tensor, contested: tl.tuple) -> tl.tensor:
    return (start < contested[1]) & (stop > contested[0])


@triton.jit
def poison_requests(
    offsets: View,
    requests: tl.tensor,
    rows: tl.tensor,
    fault_of: tl.constexpr,
    batch: tl.tuple,
    tensors: tl.tuple,
    errors: tl.tensor,
    some: tl.tensor,
) -> None:
    """Report each request's `fault_of(batch, request, some)`, and make its rows NaN.

    So become the rows between the nearest valid offsets, and the requests with contested rows.
    Without `offsets`, the requests share the rows equally.
    """
    contested, done = (rows, rows * 0), rows * 0
    if offsets is not None:
        contested = contested_rows(offsets, requests, rows)
        poison_rows(tensors, contested[0], contested[1], some)
    for nth in range(requests):
        request = tl.cast(nth, tl.int32)
        if offsets is None:
            start, stop = rows // requests * request, rows // requests * (request + 1)
        else:
            start, stop = _offset(offsets, request), _offset(offsets, request + 1)
            done = tl.maximum(tl.where(is_within(start, rows), start, 0), done)
            stop = tl.where(is_within(stop, rows), stop, tl.where(nth + 1 == requests, rows, 0))
        fault = fault_of(batch, request, some)
        report(errors, fault, request)
        first = start if offsets is None else done
        # Triton 3.6 would not carry `done` through this loop if it only began the inner ones.
        if ((fault != 0) | is_contested(start, stop, contested)) & (first < stop):
            poison_rows(tensors, first, stop, some)
