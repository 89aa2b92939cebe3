"""Where a request's queries are, and which keys they see.

The query heads of one KV head are a group. A request's rows are the (token, head) pairs of a
group, with the head changing fastest, and kernels take them a block at a time.

A kernel may take a bundle of neighbouring KV heads as one, to read longer stretches of memory. Its
rows then go round the bundle's heads, and `group` and `kv_heads` count bundles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import is_range
from foveal.backends.common.paged_kv import (
    MAX_KEYS,
    Requests,
    divide,
    entry,
    head_rows,
    opaque_zero,
)
from foveal.backends.common.softmax import LOG2_E, Softmax, softmax_finish, tanh


class Tree(NamedTuple):
    mask: Any  # View [request, token, token]: bytes that hide keys, or floats to add to scores
    size: Any  # of its last two axes


class Queries(NamedTuple):
    block: Any  # constexpr: the rows of a block
    single: Any  # constexpr: every request is one token and one block, which saves arithmetic
    tokens: Any  # of each request, or None with a q_indptr
    group: Any  # Divisor
    kv_heads: Any  # Divisor
    bundle: Any  # constexpr: KV heads
    block_tokens: Any  # about how many a block has
    # A token sees so many keys to either side of its own, or all for None. Causal: `right` is 0.
    left: Any
    right: Any
    first_keys: Any  # View [request] of the first key that any token sees, or None
    tree: Any  # Tree, or None


class Block(NamedTuple):
    request: tl.tensor
    token: tl.tensor  # the request's first, in q and the output
    tokens: tl.tensor  # the request's
    kv_head: tl.tensor
    row: tl.tensor  # the block's first, within the request


@triton.jit
def token_span(requests: Requests, queries: Queries, request: tl.tensor) -> tuple:
    """Return a request's first token, its number of them, and any Fault of its queries."""
    fault = request * 0
    if requests.q_indptr is None:
        first, tokens = request * queries.tokens, request * 0 + queries.tokens
    else:
        first = entry(requests.q_indptr, request, request < requests.size)
        stop = entry(requests.q_indptr, request + 1, request < requests.size)
        is_sound = is_range(first, stop, requests.tokens)
        first, tokens = tl.where(is_sound, first, 0), tl.where(is_sound, stop - first, 0)
        fault = tl.where(is_sound, 0, faults.Q_INDPTR)
        if queries.tree is not None and queries.tree.mask.ptr.dtype.element_ty == tl.uint8:
            fault = tl.where(tokens > queries.tree.size, faults.TREE_MASK, fault)
    if queries.first_keys is not None:
        is_negative = entry(queries.first_keys, request, request < requests.size) < 0
        fault = tl.where(is_negative & (tokens > 0), faults.FIRST_KEYS, fault)
    return first, tokens, fault


@triton.jit
def blocks_per_kv_head(queries: Queries, tokens: tl.tensor) -> tl.tensor:
    rows = (tokens * queries.group.value + (queries.block - 1)).to(tl.uint32)
    return (rows // queries.block).to(tl.int32)


@triton.jit
def live_rows(queries: Queries, block: Block) -> tl.tensor:
    """How many rows the request has from this block on. The last block may be partly padding."""
    return block.tokens * queries.group.value - block.row


@triton.jit
def place(queries: Queries, block: Block, nth: tl.tensor) -> tuple:
    """Return the token within the request, the query head and the liveness of a block's rows."""
    if queries.single:
        token, head = nth * 0, nth
    else:
        token, head = divide(block.row + nth, queries.group)
        if queries.bundle > 1:
            head = (
                head % queries.bundle * (queries.group.value // queries.bundle)
                + head // queries.bundle
            )
        head += block.kv_head * queries.group.value
    return token, head, nth < live_rows(queries, block)


@triton.jit
def kv_head_of(queries: Queries, block: Block, nth: tl.tensor) -> tl.tensor:
    """The KV head of a block's rows: one scalar without bundles."""
    kv_head = block.kv_head
    if queries.bundle > 1:
        kv_head = kv_head * queries.bundle + nth % queries.bundle
    return kv_head


@triton.jit
def visible_stop(
    queries: Queries, keys: tl.tensor, tokens: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """The position from which a token sees none of its request's keys."""
    if queries.right is not None:
        keys = tl.minimum(keys, keys - tokens + token + 1 + queries.right)
    return keys


@triton.jit
def visible_start(
    queries: Queries, keys: tl.tensor, tokens: tl.tensor, token: tl.tensor, low: tl.tensor
) -> tl.tensor:
    """The first position from `low` on that a token sees."""
    if queries.left is not None:
        low = tl.maximum(keys - tokens + token - queries.left, low)
    return low


@triton.jit
def first_key(requests: Requests, queries: Queries, request: tl.tensor) -> tl.tensor:
    first = request * 0
    if queries.first_keys is not None:
        first = entry(queries.first_keys, request, request < requests.size)
        first = tl.minimum(tl.maximum(first, 0), MAX_KEYS)
    return first


@triton.jit
def unmasked_keys(queries: Queries, block: Block, keys: tl.tensor, low: tl.tensor) -> tuple:
    """Return a range of positions in which `mask_scores` changes nothing."""
    stop = visible_stop(queries, keys, block.tokens, place(queries, block, keys * 0)[0])
    if queries.tree is not None:
        stop = tl.minimum(stop, keys - block.tokens)
    return visible_start(queries, keys, block.tokens, last_token(queries, block), low), stop


@triton.jit
def last_token(queries: Queries, block: Block) -> tl.tensor:
    token = place(queries, block, block.row * 0 + (queries.block - 1))[0]
    return tl.minimum(token, block.tokens - 1)


@triton.jit
def mask_scores(
    scores: tl.tensor,
    queries: Queries,
    block: Block,
    keys: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    key: tl.tensor,
    low: tl.tensor = None,
    LANE: tl.constexpr = 0,
) -> tl.tensor:
    """-inf where `token` does not see the key at `first + key`. Both broadcast to the scores.

    No token sees a key before `low`, if there is one. If the bits LANE of `key` are those that
    differ between threads, the comparisons are with constants. A caller with a `low` has a branch
    around this, within which Triton 3.6 could not compile another for AMD.
    """
    own, rest = first + (key & LANE), key & ~LANE
    sees = rest < visible_stop(queries, keys, block.tokens, token) - own
    if low is not None:
        sees &= rest >= visible_start(queries, keys, block.tokens, token, low) - own
    if queries.tree is not None:
        offset = first - (keys - block.tokens)  # among the keys of the request's own tokens
        if low is not None or offset + key.numel > 0:
            mask, size, zero = queries.tree.mask, queries.tree.size, opaque_zero(first)
            row, nth = token + zero, offset + (key & LANE)
            at = block.request.to(tl.int64) * mask.stride[0] + row.to(tl.int64) * mask.stride[1]
            pointers = mask.ptr + (at + nth.to(tl.int64) * mask.stride[2])
            pointers += rest.to(tl.int64) * (mask.stride[2] + zero)
            inside = (rest >= -nth) & (rest < size - nth) & (row < size)
            if mask.ptr.dtype.element_ty == tl.uint8:
                scores = tl.where(tl.load(pointers, inside, 1) != 0, scores, -float("inf"))
            else:
                scores += tl.load(pointers, inside, 0.0).to(tl.float32) * LOG2_E
    return tl.where(sees, scores, -float("inf"))


# From the products of queries and keys to scores: the scale, softcap, ALiBi and masks.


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
