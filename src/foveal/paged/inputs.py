"""What a paged kernel reads, and the jit functions that Triton and Gluon kernels read it with."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._tile.codec import widen_query
from foveal._tile.locate import head_rows, head_scale
from foveal._tile.queries import Block, Queries, kv_head_of, mask_scores, place, unmasked_keys
from foveal._tile.softmax import LOG2_E, Softmax, softmax_finish, tanh
from foveal.split.partition import Segment

_LEAST_SCALE = tl.constexpr(2.0**-126)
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
    is_plain: Any  # constexpr: a score is a product times one scale for the block, or masked
    width: Any  # constexpr: the head size, padded to a power of two
    size: Any  # constexpr


class Rows(NamedTuple):
    """What turns a block's products into scores. The first four have a value for each row.

    The scale is `early * late`. The softmax applies `late` for free, but it must be positive.
    """

    token: tl.tensor
    early: tl.tensor
    late: tl.tensor
    slope: tl.tensor
    start: tl.tensor  # tiles within range(start, stop) need no mask, and have an `early` of 1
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
    """`unit` is that of `load_query`."""
    block = segment.block
    token, head, live = place(queries, block, row)
    scale = inputs.softmax_scale * LOG2_E
    if inputs.softcap is not None:
        scale = inputs.softmax_scale / inputs.softcap
    if inputs.q_scale is not None:
        scale *= tl.load(inputs.q_scale)
    if inputs.k_scale is not None:
        scale *= head_scale(inputs.k_scale, kv_head_of(queries, block, row))
    ones = (row * 0 + 1).to(tl.float32)
    early, late, slope = scale * unit * ones, ones, ones
    if inputs.slopes is not None:
        slope = tl.load(head_rows(inputs.slopes, block.request, head), live, 0.0) * LOG2_E
    start, stop = unmasked_keys(queries, block, segment.keys, segment.low)
    if inputs.is_plain:
        early, late = tl.where(scale > 0, 1.0, early), tl.where(scale > 0, early, 1.0)
        late, stop = tl.maximum(late, _LEAST_SCALE), tl.where(scale > 0, stop, 0)
    return Rows(token, early, late, slope, start, stop)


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
    """[row, key] scores for the keys at `first + key`, in log2 units once times `rows.late`."""
    block, scores = segment.block, products
    if not inputs.is_plain:
        scores *= rows.early[:, None]
    if inputs.softcap is not None:
        scores = tanh(scores) * (inputs.softcap * LOG2_E)
    if inputs.slopes is not None:
        behind = (segment.keys - block.tokens - first + rows.token)[:, None] - (key & _LANE)
        distance = behind.to(tl.float32) - (key & ~_LANE).to(tl.float32)
        scores -= rows.slope[:, None] * tl.abs(distance)
    if (first < rows.start) | (first + TILE > rows.stop):
        if inputs.is_plain:
            scores *= rows.early[:, None]
        scores = mask_scores(
            scores,
            queries,
            block,
            segment.keys,
            rows.token[:, None],
            first,
            key,
            segment.low,
            _LANE,
        )
    return scores


@triton.jit
def finish(state: Softmax, rows: Rows, TYPE: tl.constexpr) -> tuple:
    """`softmax_finish` for a peak in the units of `tile_scores`."""
    return softmax_finish(Softmax(state.peak * rows.late, state.mass), 1, TYPE)


@triton.jit
def is_read(segment: Segment, position: tl.tensor) -> tl.tensor:
    """Other keys are taken as zeros: they may be NaN, or in no page at all."""
    return (position >= segment.low) & (position < segment.keys)
