"""How kernels handle bad contents of index tensors: they report a fault and write NaN rows.

The host never reads device memory to validate a call, so kernels check lengths, offsets and page
numbers themselves. They treat a request with bad lengths as empty and a bad page as zeros, and
store a Fault in the error word, which the host reads later.

A sound call runs only `report` and the range checks. Everything else here runs in one CTA after a
fault, so it is written to be short rather than fast.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.runtime.arguments import View
from foveal.runtime.errors import Fault

# The members of Fault, as constants that jit functions can use.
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
PREFIXES = tl.constexpr(Fault.PREFIXES.value)
SPANS = tl.constexpr(Fault.SPANS.value)


class Written(NamedTuple):
    """An output tensor [row, head, column] whose rows become NaN after a fault."""

    view: Any  # View whose last two strides are those of the rows and the heads
    heads: Any
    columns: Any
    offset: Any = 0  # elements from the view's pointer to the tensor's start
    nan_code: Any = 0  # the byte that means NaN, if the view holds FP8 codes


@triton.jit
def report(errors: tl.tensor, fault: tl.tensor, index: tl.tensor) -> None:
    """Store a Fault of request or token `index` in the error word. A fault of 0 stores nothing."""
    word = (index.to(tl.int64) << 8) | fault
    tl.store(errors + word * 0, word, fault != 0)


@triton.jit
def is_within(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return whether 0 <= x <= limit, for int32, with one unsigned comparison."""
    return x.to(tl.uint32) <= tl.cast(limit, tl.uint32)


@triton.jit
def is_range(start: tl.tensor, stop: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return whether 0 <= start <= stop <= limit."""
    return is_within(start, stop) & is_within(stop, limit)


@triton.jit
def narrowed(x: tl.tensor) -> tl.tensor:
    """Return int64 lengths or offsets as int32. They saturate, so a bad one stays bad."""
    if x.dtype == tl.int64:
        x = tl.minimum(tl.maximum(x, -(2**31 - 1)), 2**31 - 1).to(tl.int32)
    return x


@triton.jit
def _offset(offsets: View, nth: tl.tensor) -> tl.tensor:
    return narrowed(tl.load(offsets.ptr + tl.cast(nth, tl.int64) * offsets.stride[0]))


@triton.jit
def _poison(x: Written, first: tl.tensor, stop: tl.tensor, iota: tl.tensor) -> None:
    AXES: tl.constexpr = len(x.view.stride)
    for row in range(first, stop):
        pointer = x.view.ptr + (x.offset + tl.cast(row, tl.int64) * x.view.stride[AXES - 2])
        for done in range(0, x.heads * x.columns, iota.shape[0]):
            head, column = (done + iota) // x.columns, (done + iota) % x.columns
            pointers = pointer + head.to(tl.int64) * x.view.stride[AXES - 1] + column
            if pointers.dtype.element_ty == tl.uint8:
                nan = iota * 0 + x.nan_code
            else:
                nan = (iota * 0 + 0x7FC00000).to(tl.float32, bitcast=True)
            tl.store(pointers, nan.to(pointers.dtype.element_ty), head < x.heads)


@triton.jit
def poison_rows(tensors: tl.tuple, first: tl.tensor, stop: tl.tensor, iota: tl.tensor) -> None:
    """Fill rows `range(first, stop)` of each Written tensor with NaN."""
    for nth in tl.static_range(len(tensors)):
        _poison(tensors[nth], first, stop, iota)


@triton.jit
def contested_rows(offsets: View, requests: tl.tensor, rows: tl.tensor) -> tuple:
    """Return the smallest range of rows that covers every decrease in `offsets`, or `(rows, 0)`.

    Two requests can claim the same row only where the offsets decrease. Offsets that are out of
    range are skipped.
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
    """Return whether rows `range(start, stop)` overlap the result of `contested_rows`."""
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
    iota: tl.tensor,
) -> None:
    """Report each request's `fault_of(batch, request, iota)`, and fill its rows with NaN.

    If a request's own offsets are bad, the rows between the nearest valid offsets become NaN. So do
    all rows of a request that has a contested row. Without `offsets`, every request has the same
    number of rows.
    """
    contested, done = (rows, rows * 0), rows * 0
    if offsets is not None:
        contested = contested_rows(offsets, requests, rows)
        poison_rows(tensors, contested[0], contested[1], iota)
    for nth in range(requests):
        request = tl.cast(nth, tl.int32)
        if offsets is None:
            start, stop = rows // requests * request, rows // requests * (request + 1)
        else:
            start, stop = _offset(offsets, request), _offset(offsets, request + 1)
            done = tl.maximum(tl.where(is_within(start, rows), start, 0), done)
            stop = tl.where(is_within(stop, rows), stop, tl.where(nth + 1 == requests, rows, 0))
        fault = fault_of(batch, request, iota)
        report(errors, fault, request)
        first = start if offsets is None else done
        # Triton 3.6 would not carry `done` through this loop if it only began the inner ones.
        if ((fault != 0) | is_contested(start, stop, contested)) & (first < stop):
            poison_rows(tensors, first, stop, iota)
