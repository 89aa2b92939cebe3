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
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from foveal._hopper import ring
from foveal._hopper.api import barrier, reinterpret, tma_load, tma_store
from foveal._hopper.operands import mma_layout
from foveal._hopper.rows import by_row
from foveal._hopper.start import get_scalars, put_scalars
from foveal._runtime.arguments import TensorMap, live_strides
from foveal._runtime.launch import Launch
from foveal._runtime.target import Target
from foveal._tile.locate import opaque_zero
from foveal._tile.scores import LANE
from foveal.indexer.logits.inputs import (
    Inputs,
    Logits,
    hull,
    load_scales,
    load_weights,
    relu,
    store_logits,
)
from foveal.indexer.logits.operands import Operands, slot
from foveal.indexer.ranges import Ranges, range_of

_ROWS, _TILE, _GROUPS = gl.constexpr(64), gl.constexpr(128), gl.constexpr(3)
_HEADS = gl.constexpr(4)  # of a stage
_MOST_STORED_SIZE = 64  # of heads that leave shared memory for tiles of logits
_Q_STAGES = gl.constexpr(3)


class Feed(NamedTuple):
    items: Any  # Ring of `words` and `keys`
    words: Any  # [stage, word]: as `_fetch` sends them
    keys: Any  # [stage x group, key, column]
    heads: Any  # Ring of `q`
    q: Any  # [stage x head, 1, row, column]
    scales: Any  # [group, key]
    totals: Any  # a tuple of [group, row, key] if the copy engine stores whole tiles, or empty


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
def _pick(x: gl.tensor, index: gl.tensor, nth: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(index == nth, x, 0), 0)


@gluon.jit
def _fetch(inputs: Inputs, ranges: Ranges, maps: gl.tuple, feed: Feed) -> None:
    """The tiles that some row of their block sees are dealt out to the programs in turn.

    An item is its block's first row or -1, its first key, the end of the keys that some row has,
    and the range that all have.
    """
    SCANNED: gl.constexpr = (
        8 if ranges.starts is None else 4
    )  # blocks whose ranges fit the registers
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [SCANNED, 32 // SCANNED], [1, 1], [1, 0])
    block = gl.arange(0, SCANNED, gl.SliceLayout(1, LAYOUT))
    within = gl.arange(0, _ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    ahead, sent = gl.program_id(0), 0  # items until this program's next
    for first in range(0, ranges.rows, SCANNED * _ROWS):
        start, end = range_of(ranges, first + block[:, None] * _ROWS + within)
        lows, highs = hull(ranges, start, end, 1)
        starts, ends = gl.max(start, 1), gl.min(end, 1)  # of the keys that all rows have
        lows = lows // _TILE * _TILE
        counts = gl.cdiv(gl.maximum(highs - lows, 0), _GROUPS * _TILE)
        for nth in range(SCANNED):
            count = _pick(counts, block, nth)
            while ahead < count:
                low, high = _pick(lows, block, nth), _pick(highs, block, nth)
                common = _pick(starts, block, nth), _pick(ends, block, nth)
                item = (first + nth * _ROWS, low + ahead * (_GROUPS * _TILE), high) + common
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
    for step in range(STEPS + opaque_zero(taken)):  # as straight code, ptxas serialises the wgmmas
        weights = _head_weights(inputs, ranges, first_row, step * _HEADS)
        stage = ring.wait_full(feed.heads, taken * STEPS + step)
        for nth in gl.static_range(_HEADS):
            q = feed.q.index(stage * _HEADS + nth)
            q = reinterpret(q, q.dtype, [_ROWS, inputs.size], keys.layout)
            products = warpgroup_mma(q, keys.permute((1, 0)), gl.zeros_like(total), use_acc=False)
            if nth == _HEADS - 1:
                ring.release(feed.heads, stage)
            total = gl.fma(relu(products), by_row(weights[nth], total), total)
    return total


@gluon.jit
def _store(
    ranges: Ranges,
    logits: Logits,
    maps: gl.tuple,
    feed: Feed,
    at: gl.tuple,
    total: gl.tensor,
    NTH: gl.constexpr,
) -> None:
    """`at` is the first row, the first key, and whether all rows have all the keys."""
    first_row, first, is_whole = at
    key = gl.arange(0, _TILE, gl.SliceLayout(0, total.type.layout))[None, :]
    row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, total.type.layout))[:, None]
    if not logits.is_packed and is_whole:
        if len(feed.totals):
            tma.store_wait(0)
            barrier()
            feed.totals[0].index(NTH).store(total)
            fence_async_shared()
            barrier()
            tma_store(maps[2], [first_row, first], feed.totals[0].index(NTH))
        else:
            store_logits(logits, row, (row, row), first, key, total, True)
    else:
        lane, rest = first + (key & LANE), key & ~LANE
        store_logits(logits, row, range_of(ranges, row), lane, rest, total, False)


@gluon.jit
def _score(
    inputs: Inputs, ranges: Ranges, logits: Logits, maps: gl.tuple, feed: Feed, NTH: gl.constexpr
) -> None:
    STEPS: gl.constexpr = (inputs.heads + _HEADS - 1) // _HEADS
    taken = 0
    stage = ring.wait_full(feed.items, taken)
    item = get_scalars(feed.words.index(stage), 5)
    while item[0] >= 0:
        first = gl.multiple_of(item[1] + NTH * _TILE, _TILE)
        if first < item[2]:
            key = first + gl.arange(0, _TILE, gl.BlockedLayout([1], [32], [4], [0]))
            scales = load_scales(inputs, key, key, key < item[2])
            keys = feed.keys.index(stage * _GROUPS + NTH)
            total = _sum_heads(inputs, ranges, feed, keys, item[0], taken)
            feed.scales.index(NTH).store(scales)
            ring.release(feed.items, stage)
            total *= feed.scales.index(NTH).load(gl.SliceLayout(0, total.type.layout))[None, :]
            is_whole = (item[3] <= first) & (item[4] >= first + _TILE)
            _store(ranges, logits, maps, feed, (item[0], first, is_whole), total, NTH)
        else:
            ring.release(feed.items, stage)
            for step in range(taken * STEPS, (taken + 1) * STEPS):
                ring.release(feed.heads, ring.wait_full(feed.heads, step))
        taken += 1
        stage = ring.wait_full(feed.items, taken)
        item = get_scalars(feed.words.index(stage), 5)
    if len(feed.totals):
        tma.store_wait(0)


@gluon.jit
def hopper_logits_kernel(inputs: Inputs, ranges: Ranges, logits: Logits, maps: gl.tuple) -> None:
    """`maps` are of q as [head, row, column], of the keys, and perhaps of the logits."""
    totals: gl.tuple = ()
    if len(maps) > 2:
        totals = (gl.allocate_shared_memory(gl.float32, [_GROUPS, _ROWS, _TILE], maps[2].layout),)
    feed = Feed(
        ring.make_ring(2, 1, _GROUPS),
        gl.allocate_shared_memory(gl.int32, [2, 8], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(maps[1].dtype, [2 * _GROUPS, _TILE, inputs.size], maps[1].layout),
        ring.make_ring(_Q_STAGES, 1, _GROUPS),
        gl.allocate_shared_memory(
            maps[0].dtype, [_Q_STAGES * _HEADS, 1, _ROWS, inputs.size], maps[0].layout
        ),
        gl.allocate_shared_memory(
            gl.float32, [_GROUPS, _TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
        totals,
    )
    gl.warp_specialize(
        [
            (_score, (inputs, ranges, logits, maps, feed, gl.constexpr(0))),
            (_score, (inputs, ranges, logits, maps, feed, gl.constexpr(1))),
            (_score, (inputs, ranges, logits, maps, feed, gl.constexpr(2))),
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
    maps: tuple[TensorMap, ...] = (
        _map("q", x.q.transpose(0, 1), (1, _ROWS.value)),
        _map("k", x.k, (_TILE.value,)),
    )
    out = logits.out.ptr
    if (
        x.q.shape[2] <= _MOST_STORED_SIZE
        and out.dtype == torch.float32
        and out.aligned
        and not logits.is_packed.value
    ):
        shape, row = (ranges.rows, ranges.columns), 4 * logits.out.stride[0].value
        span = (ranges.rows - 1) * row
        maps += (
            TensorMap(out.slot, out.dtype, (_ROWS.value, _TILE.value), 0, shape, (row,), span),
        )
    most = cdiv(ranges.rows, _ROWS.value) * cdiv(ranges.columns, _GROUPS.value * _TILE.value)
    options = {"num_warps": 4, "maxnreg": 128}
    arguments = inputs, ranges, logits, maps
    return Launch(hopper_logits_kernel, min(target.processors, most), arguments, options)
