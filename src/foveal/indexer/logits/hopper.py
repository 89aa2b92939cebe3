"""The indexer's logits for blocks of 64 rows over keys that lie together, on Hopper.

The rows are wgmma's M axis, and each head is a product of its own. So the sum over heads stays
within a thread, at two instructions a product. One warp has the copy engine fetch a tile of keys
for each of three groups of warps, and then the block's queries, four heads at a time.
"""

from typing import Any, NamedTuple

import torch
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from foveal._hopper import ring
from foveal._hopper.api import barrier, tma_load
from foveal._hopper.operands import mma_layout
from foveal._hopper.rows import by_row
from foveal._hopper.start import get_scalars, put_scalars
from foveal._runtime.arguments import TensorMap, live_strides
from foveal._runtime.launch import Launch
from foveal._runtime.target import Target
from foveal._tile.scores import LANE
from foveal.indexer.logits.inputs import (
    Inputs,
    Logits,
    hull,
    load_weights,
    relu,
    store_logits,
)
from foveal.indexer.logits.operands import Operands, slot
from foveal.indexer.ranges import Ranges, range_of

_ROWS, _TILE, _GROUPS = gl.constexpr(64), gl.constexpr(128), gl.constexpr(3)
_HEADS = gl.constexpr(4)  # of a stage
_SCANNED = gl.constexpr(2)  # blocks whose ranges are read at a time
_Q_STAGES = gl.constexpr(3)


class Feed(NamedTuple):
    items: Any  # Ring of `words` and `keys`
    words: Any  # [stage, word]: the block's first row or -1, the first key, and the block's last
    keys: Any  # [stage x group, key, column]
    heads: Any  # Ring of `q`
    q: Any  # [stage x head, 1, row, column]


@gluon.jit
def _fetch_item(
    inputs: Inputs, ranges: Ranges, maps: gl.tuple, feed: Feed, item: gl.tuple, sent: gl.tensor
) -> None:
    STEPS: gl.constexpr = (inputs.heads + _HEADS - 1) // _HEADS
    stage = ring.wait_empty(feed.items, sent)
    put_scalars(feed.words.index(stage), item)
    full = feed.items.full.index(stage)
    barrier()
    mbarrier.expect(full, _GROUPS * _TILE * inputs.size)
    for nth in gl.static_range(_GROUPS):
        tma_load(maps[1], [item[1] + nth * _TILE, 0], full, feed.keys.index(stage * _GROUPS + nth))
    for step in range(STEPS):
        stage = ring.wait_empty(feed.heads, sent * STEPS + step)
        full = feed.heads.full.index(stage)
        mbarrier.expect(full, _HEADS * _ROWS * inputs.size)
        for nth in gl.static_range(_HEADS):
            at = [step * _HEADS + nth, ranges.first + item[0], 0]
            tma_load(maps[0], at, full, feed.q.index(stage * _HEADS + nth))


@gluon.jit
def _fetch(inputs: Inputs, ranges: Ranges, maps: gl.tuple, feed: Feed) -> None:
    """The tiles that some row of their block sees are dealt out to the programs in turn."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [_SCANNED, 32 // _SCANNED], [1, 1], [1, 0])
    block = gl.arange(0, _SCANNED, gl.SliceLayout(1, LAYOUT))
    within = gl.arange(0, _ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    ahead, sent = gl.program_id(0), 0  # items until this program's next
    for first in range(0, ranges.rows, _SCANNED * _ROWS):
        start, end = range_of(ranges, first + block[:, None] * _ROWS + within)
        lows, highs = hull(ranges, start, end, 1)
        for nth in range(_SCANNED):
            low = gl.sum(gl.where(block == nth, lows, 0), 0) // _TILE * _TILE
            high = gl.sum(gl.where(block == nth, highs, 0), 0)
            count = gl.cdiv(gl.maximum(high - low, 0), _GROUPS * _TILE)
            while ahead < count:
                item = first + nth * _ROWS, low + ahead * (_GROUPS * _TILE), high
                _fetch_item(inputs, ranges, maps, feed, item, sent)
                ahead, sent = ahead + gl.num_programs(0), sent + 1
            ahead -= count
    stage = ring.wait_empty(feed.items, sent)
    put_scalars(feed.words.index(stage), (-1,))
    ring.signal(feed.items.full, stage)


@gluon.constexpr_function
def _weights_layout() -> gl.DistributedLinearLayout:
    """[row, head], with the rows of an accumulator."""
    registers, lanes = [[0, 1], [0, 2], [8, 0]], [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def _head_weights(inputs: Inputs, ranges: Ranges, first_row: gl.tensor, first: gl.tensor) -> tuple:
    """Those of a stage's heads, which a thread loads as one vector for each of its rows."""
    LAYOUT: gl.constexpr = _weights_layout()
    row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    head = first + gl.arange(0, _HEADS, gl.SliceLayout(0, LAYOUT))[None, :]
    live = row < ranges.rows
    if inputs.heads % _HEADS:
        live &= head < inputs.heads
    even, odd = gl.split(load_weights(inputs, ranges.first + row, head, live).reshape(_ROWS, 2, 2))
    a, c = gl.split(even)
    b, d = gl.split(odd)
    return a, b, c, d


@gluon.jit
def _sum_heads(
    inputs: Inputs,
    ranges: Ranges,
    feed: Feed,
    keys: gl.shared_memory_descriptor,
    first_row: gl.tensor,
    taken: gl.tensor,
) -> gl.tensor:
    STEPS: gl.constexpr = (inputs.heads + _HEADS - 1) // _HEADS
    total = gl.zeros([_ROWS, _TILE], gl.float32, mma_layout(4, _TILE, 8))
    for step in range(STEPS):
        weights = _head_weights(inputs, ranges, first_row, step * _HEADS)
        stage = ring.wait_full(feed.heads, taken * STEPS + step)
        for nth in gl.static_range(_HEADS):
            q = feed.q.index(stage * _HEADS + nth)
            q = q._reinterpret(q.dtype, [_ROWS, inputs.size], keys.layout)
            products = warpgroup_mma(q, keys.permute((1, 0)), gl.zeros_like(total), use_acc=False)
            if nth == _HEADS - 1:
                ring.release(feed.heads, stage)
            total = gl.fma(relu(products), by_row(weights[nth], total), total)
    return total


@gluon.jit
def _score(inputs: Inputs, ranges: Ranges, logits: Logits, feed: Feed, NTH: gl.constexpr) -> None:
    STEPS: gl.constexpr = (inputs.heads + _HEADS - 1) // _HEADS
    TOTAL: gl.constexpr = mma_layout(4, _TILE, 8)
    EVERY_WARP: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    taken = 0
    stage = ring.wait_full(feed.items, taken)
    first_row, first, high = get_scalars(feed.words.index(stage), 3)
    while first_row >= 0:
        first = gl.multiple_of(first + NTH * _TILE, _TILE)
        if first < high:
            total = _sum_heads(
                inputs, ranges, feed, feed.keys.index(stage * _GROUPS + NTH), first_row, taken
            )
            ring.release(feed.items, stage)
            key = gl.arange(0, _TILE, gl.SliceLayout(0, TOTAL))[None, :]
            row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, TOTAL))[:, None]
            start, end = range_of(ranges, first_row + gl.arange(0, _ROWS, EVERY_WARP))
            is_whole = gl.min(((start <= first) & (end >= first + _TILE)).to(gl.int32), 0) > 0
            lane, rest = first + (key & LANE), key & ~LANE
            stride = inputs.scales.stride[0]
            scales = inputs.scales.ptr + lane.to(gl.int64) * stride + rest.to(gl.int64) * stride
            total *= gl.load(scales, rest < high - lane, 0.0)
            if not logits.is_packed and is_whole:
                store_logits(logits, row, (row, row), first, key, total, True)
            else:
                store_logits(logits, row, range_of(ranges, row), lane, rest, total, False)
        else:
            ring.release(feed.items, stage)
            for step in range(taken * STEPS, (taken + 1) * STEPS):
                ring.release(feed.heads, ring.wait_full(feed.heads, step))
        taken += 1
        stage = ring.wait_full(feed.items, taken)
        first_row, first, high = get_scalars(feed.words.index(stage), 3)


@gluon.jit
def hopper_logits_kernel(inputs: Inputs, ranges: Ranges, logits: Logits, maps: gl.tuple) -> None:
    """`maps` are of q as [head, row, column], and of the keys."""
    feed = Feed(
        ring.make_ring(2, 1, _GROUPS),
        gl.allocate_shared_memory(gl.int32, [2, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(maps[1].dtype, [2 * _GROUPS, _TILE, inputs.size], maps[1].layout),
        ring.make_ring(_Q_STAGES, 1, _GROUPS),
        gl.allocate_shared_memory(
            maps[0].dtype, [_Q_STAGES * _HEADS, 1, _ROWS, inputs.size], maps[0].layout
        ),
    )
    gl.warp_specialize(
        [
            (_score, (inputs, ranges, logits, feed, gl.constexpr(0))),
            (_score, (inputs, ranges, logits, feed, gl.constexpr(1))),
            (_score, (inputs, ranges, logits, feed, gl.constexpr(2))),
            (_fetch, (inputs, ranges, maps, feed)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )


def _map(name: str, x: torch.Tensor, box: tuple[int, ...]) -> TensorMap:
    strides = live_strides(x)[:-1]
    span = sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=False))
    return TensorMap(slot(name), x.dtype, (*box, x.shape[-1]), 0, tuple(x.shape), strides, span)


def block_launch(
    x: Operands, inputs: Inputs, ranges: Ranges, logits: Logits, target: Target
) -> Launch:
    maps = _map("q", x.q.transpose(0, 1), (1, _ROWS.value)), _map("k", x.k, (_TILE.value,))
    most = cdiv(ranges.rows, _ROWS.value) * cdiv(ranges.columns, _GROUPS.value * _TILE.value)
    options = {"num_warps": 4, "maxnreg": 128}
    arguments = inputs, ranges, logits, maps
    return Launch(hopper_logits_kernel, min(target.processors, most), arguments, options)
