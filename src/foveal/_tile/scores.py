"""From the products of queries and keys to scores: the scale, softcap, ALiBi and masks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal._tile.locate import head_rows
from foveal._tile.queries import Block, Queries, mask_scores, place, unmasked_keys
from foveal._tile.softmax import LOG2_E, Softmax, softmax_finish, tanh

_LEAST_SCALE = tl.constexpr(2.0**-126)
LANE = tl.constexpr(6)  # the bits of a column that differ between threads, in NVIDIA's layout


class Scoring(NamedTuple):
    softmax_scale: Any
    softcap: Any  # or None
    slopes: Any  # View [request, head], or None
    is_plain: Any  # constexpr: a score is a product times one scale for the block, or masked


class Span(NamedTuple):
    """A block of rows, and its request's keys `range(low, keys)`. Any record with these will do."""

    block: Block
    keys: tl.tensor
    low: tl.tensor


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


@triton.jit
def scale_rows(
    scoring: Scoring,
    queries: Queries,
    span: Span,
    row: tl.tensor,
    descale: tl.tensor,
    unit: tl.tensor,
) -> Rows:
    """The stored products are in units of `descale`, times each row's positive `unit`."""
    token, head, live = place(queries, span.block, row)
    scale = scoring.softmax_scale * LOG2_E * descale
    if scoring.softcap is not None:
        scale = scoring.softmax_scale / scoring.softcap * descale
    ones = (row * 0 + 1).to(tl.float32)
    early, late, slope = scale * unit * ones, ones, ones
    if scoring.slopes is not None:
        slope = tl.load(head_rows(scoring.slopes, span.block.request, head), live, 0.0) * LOG2_E
    start, stop = unmasked_keys(queries, span.block, span.keys, span.low)
    if scoring.is_plain:
        early, late = tl.where(scale > 0, 1.0, early), tl.where(scale > 0, early, 1.0)
        late, stop = tl.maximum(late, _LEAST_SCALE), tl.where(scale > 0, stop, 0)
    return Rows(token, early, late, slope, start, stop)


@triton.jit
def unmasked_scores(
    products: tl.tensor, scoring: Scoring, span: Span, rows: Rows, first: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """`tile_scores` for a tile within `range(rows.start, rows.stop)`."""
    scores = products
    if not scoring.is_plain:
        scores *= rows.early[:, None]
    if scoring.softcap is not None:
        scores = tanh(scores) * (scoring.softcap * LOG2_E)
    if scoring.slopes is not None:
        behind = (span.keys - span.block.tokens - first + rows.token)[:, None] - (key & LANE)
        distance = behind.to(tl.float32) - (key & ~LANE).to(tl.float32)
        scores -= rows.slope[:, None] * tl.abs(distance)
    return scores


@triton.jit
def tile_scores(
    products: tl.tensor,
    scoring: Scoring,
    queries: Queries,
    span: Span,
    rows: Rows,
    first: tl.tensor,
    key: tl.tensor,
    TILE: tl.constexpr,
    MASKS: tl.constexpr = None,
) -> tl.tensor:
    """[row, key] scores for the keys at `first + key`, in log2 units once times `rows.late`.

    MASKS says whether the tile may need a mask, or is None to decide that at run time.
    """
    scores = unmasked_scores(products, scoring, span, rows, first, key)
    if (first < rows.start) | (first + TILE > rows.stop) if MASKS is None else MASKS:
        if scoring.is_plain:
            scores *= rows.early[:, None]
        token = rows.token[:, None]
        scores = mask_scores(
            scores, queries, span.block, span.keys, token, first, key, span.low, LANE
        )
    return scores


@triton.jit
def finish(state: Softmax, rows: Rows, TYPE: tl.constexpr) -> tuple:
    """`softmax_finish` for a peak in the units of `tile_scores`."""
    return softmax_finish(Softmax(state.peak * rows.late, state.mass), 1, TYPE)
