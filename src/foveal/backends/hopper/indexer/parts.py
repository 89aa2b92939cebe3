"""What Hopper's kernels of the logits share.

A block's rows are wgmma's M axis, and each head is a product of its own. So the sum over heads
stays within a thread, at two instructions a product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.indexer import (
    Inputs,
    Logits,
    Ranges,
    load_weights,
    range_of,
    store_logits,
)
from foveal.backends.common.scores import LANE

ROWS = gl.constexpr(64)
HEADS = gl.constexpr(4)  # whose weights are loaded together


@gluon.constexpr_function
def _weights_layout() -> gl.DistributedLinearLayout:
    """[row, head], with the rows of an accumulator."""
    registers, lanes = [[0, 1], [0, 2], [8, 0]], [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def head_weights(inputs: Inputs, ranges: Ranges, first_row: gl.tensor, first: gl.tensor) -> tuple:
    """Those of four heads, which a thread loads as one vector for each of its rows."""
    LAYOUT: gl.constexpr = _weights_layout()
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    head = first + gl.arange(0, HEADS, gl.SliceLayout(0, LAYOUT))[None, :]
    live = row < ranges.rows
    if inputs.heads % HEADS:
        live &= head < inputs.heads
    even, odd = gl.split(load_weights(inputs, ranges.first + row, head, live).reshape(ROWS, 2, 2))
    a, c = gl.split(even)
    b, d = gl.split(odd)
    return a, b, c, d


@gluon.jit
def block_ranges(ranges: Ranges, first_row: gl.tensor) -> tuple:
    """Every warp has all the rows, so that a reduction takes no barrier."""
    return range_of(ranges, first_row + gl.arange(0, ROWS, gl.BlockedLayout([2], [32], [4], [0])))


@gluon.jit
def store_tile(
    ranges: Ranges,
    logits: Logits,
    first_row: gl.tensor,
    first: gl.tensor,
    total: gl.tensor,
    is_whole: gl.tensor,
) -> None:
    """A tile is whole if all its rows have all its keys."""
    key = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, total.type.layout))[:, None]
    if not logits.is_packed and is_whole:
        store_logits(logits, row, (row, row), first, key, total, True)
    else:
        lane, rest = first + (key & LANE), key & ~LANE
        store_logits(logits, row, range_of(ranges, row), lane, rest, total, False)
