"""Which request owns each row of the indexer, if a `q_indptr` gives them unequal rows.

One small kernel looks that up for the whole call, and leaves a word for each row in scratch: its
request, and which kind of row it is. Each later kernel takes only some kinds, and sees the other
rows as empty. So a mixed batch sends its decodes to the row kernel, and its prompts to Q tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import is_range, report
from foveal.backends.common.paged_kv import entry
from foveal.runtime.arguments import ERROR_WORD, Int64, View, scratch_pointer, strided
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv

MIN_Q_TILE_ROWS = tl.constexpr(16)  # If fewer rows share their keys, the row kernel takes them.
# The kinds are bits. A row of no request has none, and if the offsets are bad, every row is FAULTY.
DECODE, PREFILL, FAULTY = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
_KIND_BITS = tl.constexpr(3)
_BLOCK = tl.constexpr(256)


class Owners(NamedTuple):
    """The rows' words in scratch, and the rows that one kernel takes."""

    scratch: Any  # pointer to int32
    offset: Any  # of the first row's word
    kinds: Any


def owners_at(used: int) -> Owners:
    """Place the words after the first `used` bytes of scratch."""
    return Owners(scratch_pointer(torch.int32), Int64(used // 4), (DECODE | PREFILL).value)


@triton.jit
def owner_of(owners: Owners, row: tl.tensor, live: tl.tensor) -> tuple:
    """Return the request and the kind of the call's rows `row`, or zeros where not `live`."""
    word = tl.load(owners.scratch + owners.offset + row, live, 0)
    return word >> _KIND_BITS, word & (DECODE | PREFILL | FAULTY)


@triton.jit
def find_owners_kernel(
    q_indptr: View, requests: tl.tensor, rows: tl.tensor, owners: Owners, errors: tl.tensor
) -> None:
    """Every CTA checks all the offsets, and then bisects them for each of its rows."""
    iota, first_bad = tl.arange(0, _BLOCK), requests
    for first in range(0, requests, _BLOCK):
        nth = first + iota
        span = entry(q_indptr, nth, nth < requests), entry(q_indptr, nth + 1, nth < requests)
        found = tl.where(is_range(span[0], span[1], rows), requests, nth)
        first_bad = tl.minimum(first_bad, tl.min(found))
    report(errors, tl.where(first_bad < requests, faults.Q_INDPTR, 0), first_bad)

    row = tl.program_id(0) * _BLOCK + iota
    request, end, left = iota * 0, iota * 0 + requests, requests
    while left > 0:
        middle = (request + end) >> 1
        is_later = (request < end) & (entry(q_indptr, middle + 1, request < end) <= row)
        request, end = tl.where(is_later, middle + 1, request), tl.where(is_later, end, middle)
        left >>= 1
    live = request < requests
    start, stop = entry(q_indptr, request, live), entry(q_indptr, request + 1, live)
    kind = tl.where(stop - start < MIN_Q_TILE_ROWS, DECODE, PREFILL)
    word = tl.where(live & (start <= row), (request << _KIND_BITS) | kind, 0)
    word = tl.where(first_bad < requests, FAULTY, word)
    tl.store(owners.scratch + owners.offset + row, word, row < rows)


def owners_launch(q_indptr: torch.Tensor, rows: int, owners: Owners) -> Launch:
    arguments = strided(q_indptr), q_indptr.shape[0] - 1, rows, owners, ERROR_WORD
    return Launch(find_owners_kernel, cdiv(rows, _BLOCK.value), arguments, {"num_warps": 4})
