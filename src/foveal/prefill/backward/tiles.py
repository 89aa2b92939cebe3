"""What the two kernels of the backward pass share: their records, and the step for one tile.

A token's weights are `exp2(score - shift)`, and the gradient of a score is its weight times the
weight's gradient less the token's `delta`. Rows and columns are tokens and keys, in either order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.scores import Rows, tile_scores
from foveal.backends.common.softmax import tanh
from foveal.prefill.inputs import Inputs, Work, request_rows


class Factors(NamedTuple):
    """The Planes that are multiplied."""

    q: Any  # one or two
    k: Any  # likewise
    v: Any
    grad_out: Any


class Notes(NamedTuple):
    """Two floats for each head and token, which the first kernel leaves in scratch for the second.

    Each request is padded at its front to whole tiles, so that loads are aligned and need no mask.
    """

    scratch: Any  # pointer
    shift: Any  # the offset of the LSE in log2 units; +inf if the token has no weights
    delta: Any  # that of the output times its gradient, less the gradient of the LSE
    head_stride: Any
    start_stride: Any  # the tokens of each request if the batch is dense, else 1
    tile: Any  # constexpr


class Result(NamedTuple):
    """Where some columns of a gradient go: to its tensor, or as a partial sum to scratch."""

    plane: Any
    offset: Any


@triton.jit
def notes_end(
    notes: Notes, request: tl.tensor, start: tl.tensor, tokens: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Pointer to just after a request's last token, but for the offset of either note."""
    tiles = start * notes.start_stride // notes.tile + request + tl.cdiv(tokens, notes.tile)
    return notes.scratch + head.to(tl.int64) * notes.head_stride + tiles.to(tl.int64) * notes.tile


@triton.jit
def tile_probs(
    products: tl.tensor,
    shift: tl.tensor,
    inputs: Inputs,
    work: Work,
    rows: Rows,
    first: tl.tensor,
) -> tl.tensor:
    """The weights before dropout, for the columns from `first` on."""
    TILE: tl.constexpr = products.shape[1]
    scoring, column = inputs.scoring, tl.arange(0, TILE)[None, :]
    if scoring.softcap is None:  # one fused multiply-add, which a mask's branch would cut in two
        ones = tl.full(rows.early.shape, 1.0, tl.float32)
        scaled = Rows(rows.token, ones, ones, rows.slope, rows.start, rows.stop)
        shifted = products * rows.early[:, None] - shift
        scores = tile_scores(shifted, scoring, inputs.queries, work, scaled, first, column, TILE)
    else:
        scores = tile_scores(products, scoring, inputs.queries, work, rows, first, column, TILE)
        scores -= shift
    # The LSE's rounding error may be many octaves, but no weight is more than 1.
    return tl.exp2(tl.minimum(scores, 0.0, tl.PropagateNan.ALL))


@triton.jit
def product_gradients(
    products: tl.tensor,
    probs: tl.tensor,
    grad_probs: tl.tensor,
    delta: tl.tensor,
    is_kept: tl.tensor,
    inputs: Inputs,
    rows: Rows,
) -> tl.tensor:
    """In units of the softmax scale. `is_kept` is None without dropout."""
    if is_kept is not None:
        grad_probs = tl.where(is_kept, grad_probs * (1.0 / (1.0 - inputs.dropout.rate)), 0.0)
    grads = probs * (grad_probs - delta)
    if inputs.scoring.softcap is not None:
        capped = tanh(products * rows.early[:, None])  # the compiler reuses that of the scores
        grads *= 1.0 - capped * capped
    return grads


@triton.jit
def _zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def zero_sums(results: tl.tuple, ROWS: tl.constexpr) -> tuple:
    sums: tl.tuple = ()
    for nth in tl.static_range(len(results)):
        sums = sums + (_zeros(ROWS, results[nth].plane.width),)
    return sums


@triton.jit
def add_products(sums: tl.tuple, weights: tl.tensor, planes: tl.tuple) -> tuple:
    weights = weights.to(planes[0].dtype)
    added: tl.tuple = ()
    for nth in tl.static_range(len(planes)):
        added = added + (tl.dot(weights, planes[nth], sums[nth], input_precision="ieee"),)
    return added


@triton.jit
def store_sums(
    results: tl.tuple,
    sums: tl.tuple,
    factor: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
) -> None:
    """Negative rows and the columns that pad a plane are left out."""
    for nth in tl.static_range(len(sums)):
        column, live = tl.arange(0, sums[nth].shape[1])[None, :], row[:, None] >= 0
        if results[nth].plane.size < sums[nth].shape[1]:
            live &= column < results[nth].plane.size
        pointers = request_rows(results[nth].plane.view, start, row[:, None], head)
        pointers += results[nth].offset + results[nth].plane.first + column
        tl.store(pointers, (sums[nth] * factor).to(pointers.dtype.element_ty), live)
