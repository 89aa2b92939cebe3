"""DeepSeek-V4.1's two steps of selection: a score for each block of keys, and logits over blocks.

Blocks are counted from a row's start. Every row has blocks of its own, so no two rows share a load
of keys, and a CTA has one row's heads as its N axis, as in the row kernel of indexer.py.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.backends.common.indexer import (
    MAX_GRID,
    LogitsInputs,
    LogitsOutput,
    RowRanges,
    load_codes,
    load_keys,
    load_weights,
    logits_inputs,
    range_of,
    relu,
    request_of,
)
from foveal.backends.common.paged_kv import divide, head_rows, is_page, page_of
from foveal.backends.common.row_owners import DECODE, FAULTY, PREFILL, owner_of
from foveal.ops.indexer import IndexerInputs
from foveal.runtime import checks
from foveal.runtime.arguments import Divisor, View, divisor, strided
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv, next_power_of_2, specialized
from foveal.runtime.target import Target

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_SCORED_COLUMNS = tl.constexpr(4096)  # by one CTA
_BLOCK_N, _CTA_COLUMNS = tl.constexpr(64), tl.constexpr(512)


@triton.jit
def block_scores_kernel(
    logits: View, ranges: RowRanges, scores: View, chunks: Divisor, SIZE: tl.constexpr
) -> None:
    """Store each block's largest logit. Only a row's last block gets +inf, so it is always kept."""
    row, chunk = divide(tl.program_id(0), chunks)
    start, end = range_of(ranges, row)
    if chunk * _SCORED_COLUMNS < end - start:
        block = chunk * (_SCORED_COLUMNS // SIZE) + tl.arange(0, _SCORED_COLUMNS // SIZE)
        column = start + block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        pointers = logits.ptr + row.to(tl.int64) * logits.stride[0] + column
        x = tl.load(pointers, column < end, -float("inf")).to(tl.float32)
        best = tl.minimum(tl.max(tl.where(x == x, x, -float("inf")), 1), _LARGEST)
        last = (end - start - 1) // SIZE
        best = tl.where(block == last, float("inf"), best)
        tl.store(scores.ptr + row.to(tl.int64) * scores.stride[0] + block, best, block <= last)


def scores_launch(logits: View, ranges: RowRanges, scores: View, size: int) -> Launch:
    chunks = cdiv(ranges.columns, _SCORED_COLUMNS.value)
    checks.check_limit("the call", ranges.rows * chunks, MAX_GRID, "chunks of rows")
    arguments = logits, ranges, scores, divisor(chunks), tl.constexpr(specialized(size))
    return Launch(block_scores_kernel, ranges.rows * chunks, arguments, {"num_warps": 4})


class Blocks(NamedTuple):
    """Each row's blocks, and where the keys of the logits' columns go, for a top-k."""

    numbers: Any  # View [row, block]
    keys: Any  # pointer to int32 with the strides of the logits, or None
    keys_at: Any  # the offset of the first from that pointer
    size: Any  # constexpr
    positions: Any  # constexpr: `keys` are positions within their requests


@triton.jit
def block_logits_kernel(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    blocks: Blocks,
    chunks: Divisor,
    HEADS: tl.constexpr,
) -> None:
    """A CTA takes some of a row's blocks. A column without a key gets -inf, and the key -1."""
    row, chunk = divide(tl.program_id(0), chunks)
    start, end = range_of(ranges, row)
    own, head = ranges.first + row, tl.arange(0, HEADS)
    request = request_of(ranges, row, own // inputs.tokens)
    q = load_codes(inputs, head_rows(inputs.q, own, head), head < inputs.heads)
    weights = load_weights(inputs, own, head, head < inputs.heads)
    absent, has_bad_page = -float("inf"), tl.zeros([_BLOCK_N], tl.int32)
    if ranges.owners is not None:
        absent = tl.where(owner_of(ranges.owners, own, True)[1] == FAULTY, float("nan"), absent)
    stop = tl.minimum((chunk + 1) * _CTA_COLUMNS, logits.columns)
    for first in range(chunk * _CTA_COLUMNS, stop, _BLOCK_N):
        column = first + tl.arange(0, _BLOCK_N)
        block = tl.load(head_rows(blocks.numbers, own, column // blocks.size), column < stop, -1)
        live = (block >= 0) & (block < tl.cdiv(end - start, blocks.size))
        key = start + tl.where(live, block, 0) * blocks.size + column % blocks.size
        live &= key < end
        page = page_of(inputs.requests, request, key, live)
        keys, scales = load_keys(inputs, page, key, live)
        found = tl.sum(relu(tl.dot(keys, q.T)) * weights[None, :], 1) * scales
        found = tl.where(live, found, absent)
        if inputs.requests.table is not None:
            is_bad = live & ~is_page(inputs.requests, page)
            found, live = tl.where(is_bad, float("nan"), found), live & ~is_bad
            has_bad_page |= is_bad.to(tl.int32)
            if not blocks.positions:
                key = page * inputs.requests.page_size + key % inputs.requests.page_size
        elif blocks.positions:
            key -= start
        at = row.to(tl.int64) * logits.out.stride[0] + column
        tl.store(logits.out.ptr + at, found.to(logits.out.ptr.dtype.element_ty), column < stop)
        if blocks.keys is not None:
            tl.store(blocks.keys + blocks.keys_at + at, tl.where(live, key, -1), column < stop)
    if inputs.requests.table is not None:
        report(logits.errors, tl.max(has_bad_page, 0) * faults.BLOCK_TABLE, request)


def logits_launch(
    x: IndexerInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    target: Target,
    keys: tuple[Any, Any] = (None, None),
    positions: bool = False,
) -> Launch:
    """`keys` has the pointer and the offset of Blocks, if a top-k follows."""
    inputs, chunks = logits_inputs(x, target), cdiv(logits.columns, _CTA_COLUMNS.value)
    checks.check_limit("the call", ranges.rows * chunks, MAX_GRID, "chunks of rows")
    constants = map(tl.constexpr, (specialized(x.block_size), positions))
    arguments = (
        inputs, ranges.only(DECODE | PREFILL), logits, Blocks(strided(x.blocks), *keys, *constants),
        divisor(chunks), tl.constexpr(max(next_power_of_2(inputs.heads.value), 16)),
    )  # fmt: skip
    options = {"num_warps": 4, "num_stages": 3 if target.platform == "cuda" else 1}
    return Launch(block_logits_kernel, ranges.rows * chunks, arguments, options)
