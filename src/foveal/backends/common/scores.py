"""Q tiles, masks, and the step from `Q K^T` to scores: the scale, the softcap and ALiBi.

The query heads that share a KV head form a group, and are packed into one matrix as in
FlashAttention's PackGQA. A request's rows are the (token, head) pairs of a group, with the head
changing fastest, and a Q tile is `block_m` consecutive rows.

A kernel may also pack several neighbouring KV heads into one tile, because memory delivers more
when a CTA reads longer pieces. Consecutive rows then cycle through those `packed_heads`, and
`group` and `kv_heads` count each pack as one KV head.

Masks are aligned at a request's end: its last token sits at the position of its last key. Each
token sees one range of keys, and neither end of it moves back from one token to the next.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.paged_kv import (
    MAX_KEYS,
    Requests,
    divide,
    entry,
    head_rows,
    key_span,
    listed,
    opaque_zero,
    ragged_tokens,
)
from foveal.backends.common.prefixes import clamped, group_at, member_at, own_tokens, shared_keys
from foveal.backends.common.softmax import LOG2_E, Softmax, softmax_finish, tanh
from foveal.runtime.arguments import View

_LEAST_SCALE = tl.constexpr(2.0**-126)  # the smallest normal float32
# The bits of a column index that differ between a warp's lanes, in NVIDIA's accumulator layout.
LANE = tl.constexpr(6)


class Tree(NamedTuple):
    """A mask among a request's own tokens, as speculative decoding uses."""

    mask: Any  # View [request, token, token] of bytes (0 hides a key), or floats added to scores
    size: Any  # the length of its last two axes


class Spans(NamedTuple):
    """Ranges of positions whose tokens see each other, as those of an image do."""

    bounds: Any  # View [request, span, 2] of starts and stops
    count: Any  # of each request


class Queries(NamedTuple):
    """How a call's queries are tiled, and which keys they see."""

    block_m: Any  # constexpr: the rows of a Q tile
    single: Any  # constexpr: every Q tile is one token, which saves arithmetic
    tokens: Any  # the tokens of each request, or None with a q_indptr
    group: Any  # Divisor: the query heads of each KV head
    kv_heads: Any  # Divisor
    packed_heads: Any  # constexpr: the KV heads that one tile spans
    q_tile_tokens: Any  # about how many tokens a Q tile has
    # The sliding window: a token sees this many keys to either side of its own, or all for None.
    # A causal mask has a `right` of 0.
    left: Any
    right: Any
    first_keys: Any  # View [request] of the first key that any token sees, or None
    tree: Any  # Tree, or None
    prefixes: Any = None  # Prefixes, for a batch from `share_prefixes`
    pass_over: Any = None  # constexpr, with `prefixes`: "groups", or the requests' "own keys"
    spans: Any = None  # Spans
    causal: Any = None  # View [request]: where it is not 0, `right` counts as 0


class QTile(NamedTuple):
    """Up to `block_m` rows of one request and one KV head.

    Where Q tiles are `single` tokens, each has `token` and `tokens` as if it were a whole request.
    """

    request: tl.tensor
    token: tl.tensor  # the index of the request's first token, in q and the output
    tokens: tl.tensor  # the request's number of tokens
    kv_head: tl.tensor
    row: tl.tensor  # the tile's first row, within the request


class Span(NamedTuple):
    """A Q tile, and its request's keys `range(low, keys)`. Any record with these fields will do."""

    q_tile: QTile
    keys: tl.tensor
    low: tl.tensor


class Scoring(NamedTuple):
    """The options that turn a product of a query and a key into a score."""

    softmax_scale: Any
    softcap: Any  # or None
    slopes: Any  # View [request, head] of ALiBi slopes, or None
    is_plain: Any  # constexpr: an unmasked score is just a product times one scale for the Q tile


class Rows(NamedTuple):
    """What turns a Q tile's products into scores. The first four fields have a value for each row.

    The whole scale is `product_scale * exp_scale`. The first costs a multiplication for each
    product. The softmax applies the second for free inside its exponent, but it must be positive.
    """

    token: tl.tensor  # within the request
    product_scale: tl.tensor
    exp_scale: tl.tensor
    slope: tl.tensor  # ALiBi's, in log2 units
    # KV tiles within positions range(start, stop) need no mask. If the scoring is plain, they also
    # have a `product_scale` of 1.
    start: tl.tensor
    stop: tl.tensor
    stops: Any  # a tuple with each row's `visible_stop` if that takes loads, and else empty
    shifts: Any  # a tuple with what each row's products lack if the keys are centred, or empty


# The rows of a Q tile.


@triton.jit
def _bounds_of(spans: Spans, request: tl.tensor, nth: tl.tensor, live: tl.tensor) -> tuple:
    """Return the start and the stop of a request's `nth` span, or zeros where `live` is false."""
    start = head_rows(spans.bounds, request, tl.cast(nth, tl.int32))
    stop = start + spans.bounds.stride[2]
    return faults.narrowed(tl.load(start, live, 0)), faults.narrowed(tl.load(stop, live, 0))


@triton.jit
def token_span(requests: Requests, queries: Queries, request: tl.tensor) -> tuple:
    """Return a request's first token, its number of tokens, and the Fault of its queries, or 0."""
    fault = request * 0
    if requests.q_indptr is None:
        first, tokens = request * queries.tokens, request * 0 + queries.tokens
    else:
        first, tokens, is_sound = ragged_tokens(requests, request)
        fault = tl.where(is_sound, 0, faults.Q_INDPTR)
        if queries.tree is not None and queries.tree.mask.ptr.dtype.element_ty == tl.uint8:
            fault = tl.where(tokens > queries.tree.size, faults.TREE_MASK, fault)
    if queries.first_keys is not None:
        is_negative = entry(queries.first_keys, request, request < requests.size) < 0
        fault = tl.where(is_negative & (tokens > 0), faults.FIRST_KEYS, fault)
    if queries.spans is not None:
        is_read = (request < requests.size) & (tokens > 0)
        for nth in range(queries.spans.count):
            start, stop = _bounds_of(queries.spans, request, nth, is_read)
            fault = tl.where((start < 0) | (start > stop), faults.SPANS, fault)
    return first, tokens, fault


@triton.jit
def q_tiles_per_kv_head(queries: Queries, tokens: tl.tensor) -> tl.tensor:
    """Return the number of Q tiles for each KV head of a request with this many tokens."""
    rows = (tokens * queries.group.value + (queries.block_m - 1)).to(tl.uint32)
    return (rows // queries.block_m).to(tl.int32)


@triton.jit
def live_rows(queries: Queries, q_tile: QTile) -> tl.tensor:
    """Return the request's rows from this Q tile on. Its last Q tile may be partly padding."""
    return q_tile.tokens * queries.group.value - q_tile.row


@triton.jit
def row_coords(queries: Queries, q_tile: QTile, nth: tl.tensor) -> tuple:
    """For a Q tile's `nth` rows, return the token in the request, the query head, and `live`.

    `live` is false for the rows that are padding.
    """
    if queries.single:
        token, head = nth * 0, nth
    else:
        token, head = divide(q_tile.row + nth, queries.group)
        if queries.packed_heads > 1:
            head = (
                head % queries.packed_heads * (queries.group.value // queries.packed_heads)
                + head // queries.packed_heads
            )
        head += q_tile.kv_head * queries.group.value
    return token, head, nth < live_rows(queries, q_tile)


@triton.jit
def q_token(queries: Queries, q_tile: QTile, token: tl.tensor) -> tl.tensor:
    """Return the index in q of a `token` from `row_coords`."""
    token = q_tile.token + token
    if queries.pass_over == "groups":  # a place that has lost its token reads another, to no effect
        request, nth = member_at(queries.prefixes, token)
        first = own_tokens(queries.prefixes, request)[0]
        token = clamped(first + nth, queries.prefixes.requests.tokens - 1)
    return token


@triton.jit
def last_token(queries: Queries, q_tile: QTile) -> tl.tensor:
    """Return the token, within the request, of a Q tile's last live row."""
    token = row_coords(queries, q_tile, q_tile.row * 0 + (queries.block_m - 1))[0]
    return tl.minimum(token, q_tile.tokens - 1)


@triton.jit
def kv_head_of(queries: Queries, q_tile: QTile, nth: tl.tensor) -> tl.tensor:
    """Return the KV head of a Q tile's `nth` rows. It is one scalar unless KV heads are packed."""
    kv_head = q_tile.kv_head
    if queries.packed_heads > 1:
        kv_head = kv_head * queries.packed_heads + nth % queries.packed_heads
    return kv_head


# Masks. Positions count from a request's first key, and `keys` and `tokens` are its sizes.


@triton.jit
def first_key(requests: Requests, queries: Queries, request: tl.tensor) -> tl.tensor:
    """Return the position before which no token of the request sees a key."""
    first = request * 0
    if queries.first_keys is not None:
        first = entry(queries.first_keys, request, request < requests.size)
        first = tl.minimum(tl.maximum(first, 0), MAX_KEYS)
    if requests.extra is not None:
        first = requests.extra.first - listed(requests, requests.kv_lens, requests.entries, request)
    if queries.pass_over == "groups":
        first = group_at(queries.prefixes, request).low
    if queries.pass_over == "own keys":
        first = shared_keys(queries.prefixes, request)
    return first


@triton.jit
def visible_start(
    queries: Queries, keys: tl.tensor, tokens: tl.tensor, token: tl.tensor, low: tl.tensor
) -> tl.tensor:
    """Return the first position, from `low` on, that a token sees."""
    if queries.left is not None:
        low = tl.maximum(keys - tokens + token - queries.left, low)
    return low


@triton.jit
def first_own_key(queries: Queries, span: Span) -> tl.tensor:
    """Return the position from which memory surely holds the request's keys, and not junk."""
    first = span.low
    if queries.first_keys is None:
        first = visible_start(queries, span.keys, span.q_tile.tokens, 0, 0)
    return first


@triton.jit
def visible_stop(
    queries: Queries,
    keys: tl.tensor,
    tokens: tl.tensor,
    token: tl.tensor,
    request: tl.tensor = None,
) -> tl.tensor:
    """Return the position after the last key that a token sees.

    Only `spans` and `causal` need the `request`. One without keys may be past the batch's end.
    """
    stop, position = keys, keys - tokens + token
    if queries.right is not None:
        stop = tl.minimum(keys, position + 1 + queries.right)
    if queries.causal is not None:
        is_causal = entry(queries.causal, request, keys > 0) != 0
        stop = tl.where(is_causal, tl.minimum(stop, position + 1), stop)
    if queries.spans is not None:
        for nth in range(queries.spans.count):
            start, end = _bounds_of(queries.spans, request, nth, keys > 0)
            is_within = (start <= position) & (position < end)
            stop = tl.where(is_within, tl.maximum(stop, tl.minimum(end, keys)), stop)
    return stop


@triton.jit
def unmasked_keys(queries: Queries, q_tile: QTile, keys: tl.tensor, low: tl.tensor) -> tuple:
    """Return a range of positions in which `mask_scores` changes no score of this Q tile."""
    token = row_coords(queries, q_tile, keys * 0)[0]
    stop = visible_stop(queries, keys, q_tile.tokens, token, q_tile.request)
    if queries.tree is not None:
        stop = tl.minimum(stop, keys - q_tile.tokens)
    return visible_start(queries, keys, q_tile.tokens, last_token(queries, q_tile), low), stop


@triton.jit
def mask_scores(
    scores: tl.tensor,
    queries: Queries,
    q_tile: QTile,
    keys: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    key: tl.tensor,
    low: tl.tensor = None,
    LANE: tl.constexpr = 0,
    stop: tl.tensor = None,
) -> tl.tensor:
    """Return the scores with -inf where `token` does not see the key at position `first + key`.

    `token` and `key` broadcast to the scores. No token sees a key before `low`, if that is given.
    If LANE has the bits of `key` that differ between threads, the rest of `key` is known at compile
    time, and the comparisons are with constants. `stop` is `visible_stop`, if the caller has it.

    With a `low`, the tree mask is loaded without a branch. Those callers have a branch around this
    call, and Triton 3.6 cannot compile a second one within it for AMD.
    """
    own, rest = first + (key & LANE), key & ~LANE
    if stop is None:
        sees = rest < visible_stop(queries, keys, q_tile.tokens, token) - own
    else:
        sees = rest < stop - own
    if low is not None:
        sees &= rest >= visible_start(queries, keys, q_tile.tokens, token, low) - own
    if queries.tree is not None:
        offset = first - (keys - q_tile.tokens)  # from the key of the request's first token
        if low is not None or offset + key.numel > 0:
            mask, size, zero = queries.tree.mask, queries.tree.size, opaque_zero(first)
            row, nth = token + zero, offset + (key & LANE)
            at = q_tile.request.to(tl.int64) * mask.stride[0] + row.to(tl.int64) * mask.stride[1]
            pointers = mask.ptr + (at + nth.to(tl.int64) * mask.stride[2])
            pointers += rest.to(tl.int64) * (mask.stride[2] + zero)
            inside = (rest >= -nth) & (rest < size - nth) & (row < size)
            if mask.ptr.dtype.element_ty == tl.uint8:
                scores = tl.where(tl.load(pointers, inside, 1) != 0, scores, -float("inf"))
            else:
                scores += tl.load(pointers, inside, 0.0).to(tl.float32) * LOG2_E
    return tl.where(sees, scores, -float("inf"))


# From products to scores.


@triton.jit
def with_head_descales(
    descale: tl.tensor, scales: View, queries: Queries, q_tile: QTile, row: tl.tensor
) -> tl.tensor:
    """Multiply a descale of a Q tile's rows by that of each one's head, unless `scales` is None."""
    if scales is not None:
        _, head, live = row_coords(queries, q_tile, row)
        descale = descale * entry(scales, head, live)
    return descale


@triton.jit
def scale_rows(
    scoring: Scoring,
    queries: Queries,
    span: Span,
    row: tl.tensor,
    descale: tl.tensor,
    row_descale: tl.tensor,
    shift: tl.tensor = None,
) -> Rows:
    """Return the Rows of a Q tile's rows `row`.

    A true product is the computed one times `descale` and times the positive `row_descale`. With
    plain scoring and a positive scale, the whole scale goes into the softmax's exponent. If that
    scale is not positive, the unmasked range is made empty, so that every KV tile applies
    `product_scale`. Any `shift` is added to the computed products.
    """
    token, head, live = row_coords(queries, span.q_tile, row)
    scale = scoring.softmax_scale * LOG2_E * descale
    if scoring.softcap is not None:
        scale = scoring.softmax_scale / scoring.softcap * descale
    ones = (row * 0 + 1).to(tl.float32)
    product_scale, exp_scale, slope = scale * row_descale * ones, ones, ones
    if scoring.slopes is not None:
        request = span.q_tile.request
        # No mask needs a group's tokens, so they can give ALiBi each member's true position.
        if queries.pass_over == "groups":
            request, nth = member_at(queries.prefixes, span.q_tile.token + token)
            keys = key_span(queries.prefixes.requests, request)[1]
            position = keys - own_tokens(queries.prefixes, request)[1] + nth
            token = position - (span.keys - span.q_tile.tokens)
        slope = tl.load(head_rows(scoring.slopes, request, head), live, 0.0) * LOG2_E
    start, stop = unmasked_keys(queries, span.q_tile, span.keys, span.low)
    if scoring.is_plain:
        whole = product_scale
        product_scale, exp_scale = tl.where(scale > 0, 1.0, whole), tl.where(scale > 0, whole, 1.0)
        exp_scale, stop = tl.maximum(exp_scale, _LEAST_SCALE), tl.where(scale > 0, stop, 0)
    stops: tl.tuple = ()
    if queries.spans is not None or queries.causal is not None:
        stops = (visible_stop(queries, span.keys, span.q_tile.tokens, token, span.q_tile.request),)
    shifts: tl.tuple = ()
    if shift is not None:
        shifts = (shift,)
    return Rows(token, product_scale, exp_scale, slope, start, stop, stops, shifts)


@triton.jit
def unmasked_scores(
    products: tl.tensor, scoring: Scoring, span: Span, rows: Rows, first: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Compute `tile_scores` for a KV tile that lies within `range(rows.start, rows.stop)`."""
    scores = products
    if len(rows.shifts):
        scores += rows.shifts[0][:, None]
    if not scoring.is_plain:
        scores *= rows.product_scale[:, None]
    if scoring.softcap is not None:
        scores = tanh(scores) * (scoring.softcap * LOG2_E)
    if scoring.slopes is not None:
        behind = (span.keys - span.q_tile.tokens - first + rows.token)[:, None] - (key & LANE)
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
    BLOCK_N: tl.constexpr,
    MASKS: tl.constexpr = None,
) -> tl.tensor:
    """Return the [row, key] scores of the keys at positions `first + key`.

    They are in log2 units once multiplied by `rows.exp_scale`. MASKS says whether this KV tile may
    need a mask, or is None to decide that at run time.
    """
    scores = unmasked_scores(products, scoring, span, rows, first, key)
    if (first < rows.start) | (first + BLOCK_N > rows.stop) if MASKS is None else MASKS:
        if scoring.is_plain:
            scores *= rows.product_scale[:, None]
        token = rows.token[:, None]
        scores = mask_scores(
            scores, queries, span.q_tile, span.keys, token, first, key, span.low, LANE,
            rows.stops[0][:, None] if len(rows.stops) else None,
        )  # fmt: skip
    return scores


@triton.jit
def finish(state: Softmax, rows: Rows, TYPE: tl.constexpr) -> tuple:
    """Do `softmax_finish` for a state that was built from `tile_scores`."""
    return softmax_finish(Softmax(state.row_max * rows.exp_scale, state.row_sum), 1, TYPE)
