"""What the indexer's kernels read and write, and the jit functions that they share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import key_rows
from foveal.indexer.ranges import Ranges
from foveal.runtime.arguments import ERROR_WORD


class Inputs(NamedTuple):
    q: Any  # View [row, head] of bytes
    weights: Any  # View [row], or [row, head] if the heads are not contiguous
    k: Any  # View [page, key, 1] of bytes. Without a table each key is a page
    scales: Any  # likewise, of float32
    scales_at: Any  # elements from that pointer to the first
    requests: Any  # only its table, its page size and its pages
    tokens: Any  # the rows that have the same keys
    heads: Any  # constexprs from here on
    size: Any
    fp8: Any  # the flavour
    products: Any  # "native" in FP8, or in float16 once "widened" by hardware or "decoded"


class Logits(NamedTuple):
    out: Any  # View [row of the launch]
    columns: Any
    is_packed: Any  # constexpr: a row's first column has its first key, and not key 0
    errors: Any = ERROR_WORD


@triton.jit
def load_weights(inputs: Inputs, row: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    at = row.to(tl.int64) * inputs.weights.stride[0]
    if len(inputs.weights.stride) > 1:
        head = head * inputs.weights.stride[1]
    return tl.load(inputs.weights.ptr + at + head, live, 0.0)


@triton.jit
def load_scales(inputs: Inputs, page: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    pointers = key_rows(inputs.scales, inputs.requests, page, key, key * 0)
    return tl.load(pointers + inputs.scales_at + key * 0, live, 0.0)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)


@triton.jit
def hull(ranges: Ranges, start: tl.tensor, end: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """The least range that has all of these, or one that ends at 0 if they are empty."""
    low = tl.min(tl.where(start < end, start, ranges.columns), AXIS)
    return low, tl.max(tl.where(start < end, end, 0), AXIS)


@triton.jit
def store_logits(
    logits: Logits,
    row: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    key: tl.tensor,
    values: tl.tensor,
    IS_WHOLE: tl.constexpr,
) -> None:
    """For the keys `first + key`. If the tile IS_WHOLE, all are in range, and stores can be wide.

    `row`, its `span` and the keys broadcast to the values.
    """
    pointers = logits.out.ptr + row.to(tl.int64) * logits.out.stride[0] + first
    values = values.to(pointers.dtype.element_ty)
    if IS_WHOLE:
        tl.store(pointers + key, values)
    else:
        start, end = span
        if logits.is_packed:
            pointers, end = pointers - start, start + tl.minimum(end - start, logits.columns)
        tl.store(pointers + key, values, (key >= start - first) & (key < end - first))
