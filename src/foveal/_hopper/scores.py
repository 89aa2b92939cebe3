"""`tile_scores` for four warps' accumulator, with half the instructions in a masked tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._tile.queries import Queries, visible_start, visible_stop
from foveal._tile.scores import LANE, Rows, Scoring, Span, tile_scores, unmasked_scores


@gluon.jit
def _bit_of(column: gl.tensor) -> gl.tensor:
    """Columns 0, 1, 8, 9 and so on, which are one thread's, as 0, 1, 2, 3. Others round up."""
    return (column >> 3) * 2 + gl.minimum(column & 7, 2)


@gluon.jit
def _bits_from(column: gl.tensor) -> gl.tensor:
    nth = gl.minimum(gl.maximum(_bit_of(column), 0), 32)
    return (-1 << nth.to(gl.int64)).to(gl.int32)


@gluon.jit
def _masked(
    scores: gl.tensor,
    scoring: Scoring,
    queries: Queries,
    span: Span,
    rows: Rows,
    first: gl.tensor,
    key: gl.tensor,
) -> gl.tensor:
    if (first < rows.start) | (first + key.numel > rows.stop):
        if scoring.is_plain:
            if rows.stop <= 0:  # else it is 1
                scores *= rows.early[:, None]
        token, own = rows.token[:, None], first + (key & LANE)
        start = visible_start(queries, span.keys, span.block.tokens, token, span.low) - own
        stop = visible_stop(queries, span.keys, span.block.tokens, token) - own
        seen = _bits_from(gl.minimum(start, stop)) - _bits_from(stop)
        scores = gl.where(seen & (1 << _bit_of(key & ~LANE)) != 0, scores, -float("inf"))
    return scores


@gluon.jit
def wide_scores(
    products: gl.tensor,
    scoring: Scoring,
    queries: Queries,
    span: Span,
    rows: Rows,
    first: gl.tensor,
) -> gl.tensor:
    """For up to 128 keys from position `first` on."""
    TILE: gl.constexpr = products.shape[1]
    key = gl.arange(0, TILE, gl.SliceLayout(0, products.type.layout))[None, :]
    if queries.tree is None:
        scores = unmasked_scores(products, scoring, span, rows, first, key)
        scores = _masked(scores, scoring, queries, span, rows, first, key)
    else:
        scores = tile_scores(products, scoring, queries, span, rows, first, key, TILE)
    return scores
