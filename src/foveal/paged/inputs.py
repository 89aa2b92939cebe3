"""What a paged kernel reads, and the jit functions that Triton and Gluon kernels read it with."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.codec import widen_query
from foveal.backends.common.paged_kv import Requests, has_key, head_rows, head_scale
from foveal.backends.common.scheduler import Segment
from foveal.backends.common.scores import Block, Queries, Rows, kv_head_of, place, scale_rows


class Inputs(NamedTuple):
    q: Any  # View [tokens, heads, size]
    q_scale: Any  # View, as `head_scale` takes it, or None
    q_fp8: Any  # constexpr: the flavour of an FP8 query, else None
    k: Any  # View [pages, page size, KV heads, size], of 16-bit values or else of bytes
    v: Any
    k_scale: Any  # like q_scale
    kv_fp8: Any  # constexpr: the flavour of an FP8 cache, else None
    scoring: Any
    width: Any  # constexpr: the head size, padded to a power of two
    size: Any  # constexpr


@triton.constexpr_function
def value_type(pointer: tl.dtype) -> tl.dtype:
    """The type in which a cache's values, and so the query and the weights, are multiplied."""
    return tl.float16 if pointer.element_ty == tl.uint8 else pointer.element_ty


@triton.jit
def within(inputs: Inputs, live: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`live`, but for the columns that pad a head."""
    if inputs.size < inputs.width:
        live &= column < inputs.size
    return live


@triton.jit
def load_query(
    inputs: Inputs, queries: Queries, block: Block, row: tl.tensor, column: tl.tensor
) -> tuple:
    """Return a block's [row, column] query as `value_type`, and its rows' units."""
    TYPE: tl.constexpr = value_type(inputs.k.ptr.dtype)
    token, head, live = place(queries, block, row)
    pointers = head_rows(inputs.q, block.token + token, head) + column
    q = tl.load(pointers, within(inputs, live, column), 0)
    parts, unit = widen_query((q,), inputs.q_fp8, TYPE)
    return parts[0].to(TYPE), unit


@triton.jit
def describe_rows(
    inputs: Inputs, queries: Queries, segment: Segment, row: tl.tensor, unit: tl.tensor
) -> Rows:
    """`unit` is that of `load_query`."""
    descale, kv_head = 1.0, kv_head_of(queries, segment.block, row)
    if inputs.q_scale is not None:
        descale *= head_scale(inputs.q_scale, segment.block.request, kv_head)
    if inputs.k_scale is not None:
        descale *= head_scale(inputs.k_scale, segment.block.request, kv_head)
    return scale_rows(inputs.scoring, queries, segment, row, descale, unit)


@triton.jit
def is_read(
    requests: Requests, segment: Segment, page: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """Other keys are taken as zeros: they may be NaN, or in no page at all."""
    return (position >= segment.low) & has_key(requests, page, position, segment.keys)
