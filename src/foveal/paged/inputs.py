"""What a paged kernel reads, and the jit functions that Triton and Gluon kernels read it with."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._tile.codec import widen_query
from foveal._tile.locate import head_rows, head_scale
from foveal._tile.queries import Block, Queries, mask_scores, place, unmasked_keys
from foveal._tile.softmax import LOG2_E, tanh
from foveal.split.partition import Segment


_LANE = tl.constexpr(6)  # the bits of a column that differ between threads, in NVIDIA's layout


class Inputs(NamedTuple):
    q: Any  # View [tokens, heads, size]
    q_scale: Any  # pointer, or None
    q_fp8: Any  # constexpr: the flavour of an FP8 query, else None
    k: Any  # View [pages, page size, KV heads, size], of 16-bit values or else of bytes
    v: Any
    k_scale: Any  # View [KV heads], or None
    kv_fp8: Any  # constexpr: the flavour of an FP8 cache, else None
    softmax_scale: Any
    softcap: Any  # or None
    slopes: Any  # View [request, head], or None
    width: Any  # constexpr: the head size, padded to a power of two
    size: Any  # constexpr
    tune: Any = None


class Rows(NamedTuple):
    """What turns a block's products into scores. The first three are [row, 1], or scalars."""

    token: tl.tensor
    scale: tl.tensor
    slope: tl.tensor
    start: tl.tensor  # tiles within range(start, stop) need no mask
    stop: tl.tensor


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
    """`row` and any `unit` are [row, 1]."""
    block = segment.block
    token, head, live = place(queries, block, row)
    scale = inputs.softmax_scale * LOG2_E
    if inputs.softcap is not None:
        scale = inputs.softmax_scale / inputs.softcap
    if inputs.k_scale is not None:
        scale *= head_scale(inputs.k_scale, block.kv_head)
    if inputs.q_scale is not None:
        scale *= tl.load(inputs.q_scale)
    slope = 0.0
    if inputs.slopes is not None:
        slope = tl.load(head_rows(inputs.slopes, block.request, head), live, 0.0) * LOG2_E
    start, stop = unmasked_keys(queries, block, segment.keys, segment.low)
    return Rows(token, scale * unit, slope, start, stop)


@triton.jit
def tile_scores(
    products: tl.tensor,
    inputs: Inputs,
    queries: Queries,
    segment: Segment,
    rows: Rows,
    first: tl.tensor,
    key: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[row, key] scores in log2 units, for the keys at `first + key`."""
    block, scores = segment.block, products * rows.scale
    if inputs.softcap is not None:
        scores = tanh(scores) * (inputs.softcap * LOG2_E)
    if inputs.slopes is not None:
        behind = segment.keys - block.tokens - first + rows.token - (key & _LANE)
        scores -= rows.slope * tl.abs(behind.to(tl.float32) - (key & ~_LANE).to(tl.float32))
    if (first < rows.start) | (first + TILE > rows.stop):
        scores = mask_scores(
            scores, queries, block, segment.keys, rows.token, first, key, segment.low, _LANE
        )
    return scores


@triton.jit
def is_read(segment: Segment, position: tl.tensor) -> tl.tensor:
    """Other keys are taken as zeros: they may be NaN, or in no page at all."""
    return (position >= segment.low) & (position < segment.keys)
