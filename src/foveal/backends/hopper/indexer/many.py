"""The logits of many heads, which the tensor cores bound.

One warp has the copy engine fetch a tile of keys for each of three groups of warps, and then the
block's queries, four heads at a time.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from foveal.backends.common.indexer import Inputs, Logits, Ranges, hull, load_scales, range_of, relu
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import mma_layout
from foveal.backends.hopper.indexer.parts import HEADS, ROWS, block_ranges, head_weights, store_tile
from foveal.backends.hopper.lazy_softmax import by_row
from foveal.backends.hopper.pipeline import (
    barrier,
    get_scalars,
    make_channel,
    put_scalars,
    reinterpret,
    send,
    tma_load,
)

TILE, GROUPS = gl.constexpr(128), gl.constexpr(3)
_Q_STAGES = gl.constexpr(3)


class Deal(NamedTuple):
    """How a block's tiles make items."""

    early: Any  # its first keys, of which an item has a tile for each group
    late: Any  # the keys in each item after those


class Feed(NamedTuple):
    items: Any  # Channel, as `_fetch` sends them; its ring also guards `keys`
    keys: Any  # [stage x group, key, column]
    heads: Any  # Pipeline of `q`
    q: Any  # [stage x head, 1, row, column]
    scales: Any  # [group, key]


@gluon.jit
def _fetch_item(
    inputs: Inputs, ranges: Ranges, maps: gl.tuple, feed: Feed, item: gl.tuple, sent: gl.tensor
) -> None:
    STEPS: gl.constexpr = (inputs.heads + HEADS - 1) // HEADS
    stage = pipeline.producer_acquire(feed.items.pipe, sent)
    put_scalars(feed.items.words.index(stage), item)
    full = feed.items.pipe.full.index(stage)
    barrier()
    mbarrier.expect(full, GROUPS * TILE * inputs.size)
    for nth in gl.static_range(GROUPS):
        tma_load(maps[1], [item[1] + nth * TILE, 0], full, feed.keys.index(stage * GROUPS + nth))
    for step in range(STEPS):
        stage = pipeline.producer_acquire(feed.heads, sent * STEPS + step)
        full = feed.heads.full.index(stage)
        mbarrier.expect(full, HEADS * ROWS * inputs.size)
        for nth in gl.static_range(HEADS):
            at = [step * HEADS + nth, ranges.first + item[0], 0]
            tma_load(maps[0], at, full, feed.q.index(stage * HEADS + nth))


@gluon.jit
def _pick(x: gl.tensor, index: gl.tensor, nth: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(index == nth, x, 0), 0)


@gluon.jit
def _fetch(inputs: Inputs, ranges: Ranges, maps: gl.tuple, feed: Feed, deal: Deal) -> None:
    """The tiles from a block's first key to its last are dealt out to the programs in turn.

    An item is its block's first row or -1, its first key, the end of its keys that some row has,
    and the range that all have.
    """
    SCANNED: gl.constexpr = 8 if ranges.starts is None else 4  # blocks that fit the registers
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [SCANNED, 32 // SCANNED], [1, 1], [1, 0])
    block = gl.arange(0, SCANNED, gl.SliceLayout(1, LAYOUT))
    within = gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    ahead, sent = gl.program_id(0), 0  # items until this program's next
    pdl_wait()
    pdl_launch_dependents()
    has_late = (deal.early < ranges.columns).to(gl.int32)
    for late in range((deal.early == 0).to(gl.int32), 1 + has_late):
        keys = gl.where(late > 0, deal.late, GROUPS * TILE)
        for first in range(0, ranges.rows, SCANNED * ROWS):
            start, end = range_of(ranges, first + block[:, None] * ROWS + within)
            lows, highs = hull(ranges, start, end, 1)
            starts, ends = gl.max(start, 1), gl.min(end, 1)  # of the keys that all rows have
            lows = lows // TILE * TILE
            middles = lows + gl.minimum(highs - lows, deal.early)
            lows, highs = gl.where(late > 0, middles, lows), gl.where(late > 0, highs, middles)
            counts = gl.cdiv(gl.maximum(highs - lows, 0), keys)
            for nth in range(SCANNED):
                count = _pick(counts, block, nth)
                while ahead < count:
                    low = _pick(lows, block, nth) + ahead * keys
                    high = gl.minimum(_pick(highs, block, nth), low + keys)
                    common = _pick(starts, block, nth), _pick(ends, block, nth)
                    item = (first + nth * ROWS, low, high) + common
                    _fetch_item(inputs, ranges, maps, feed, item, sent)
                    ahead, sent = ahead + gl.num_programs(0), sent + 1
                ahead -= count
    send(feed.items, sent, (-1,))


@gluon.jit
def _products(q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> gl.tensor:
    """[row, key], for a head's box of queries."""
    TILE: gl.constexpr = keys.shape[0]
    rows = reinterpret(q, q.dtype, [ROWS, keys.shape[1]], keys.layout)
    zeros = gl.zeros([ROWS, TILE], gl.float32, mma_layout(4, TILE, 8))
    return warpgroup_mma(rows, keys.permute((1, 0)), zeros, use_acc=False)


@gluon.jit
def _sum_heads(
    inputs: Inputs,
    ranges: Ranges,
    feed: Feed,
    keys: gl.shared_memory_descriptor,
    first_row: gl.tensor,
    taken: gl.tensor,
) -> gl.tensor:
    STEPS: gl.constexpr = (inputs.heads + HEADS - 1) // HEADS
    total = gl.zeros([ROWS, TILE], gl.float32, mma_layout(4, TILE, 8))
    for step in range(STEPS + opaque_zero(taken)):  # as straight code, ptxas serialises the wgmmas
        weights = head_weights(inputs, ranges, first_row, step * HEADS)
        stage = pipeline.consumer_wait(feed.heads, taken * STEPS + step)
        for nth in gl.static_range(HEADS):
            products = _products(feed.q.index(stage * HEADS + nth), keys)
            if nth == HEADS - 1:
                pipeline.consumer_release(feed.heads, stage)
            total = gl.fma(relu(products), by_row(weights[nth], total), total)
    return total


@gluon.jit
def _is_seen(ranges: Ranges, first_row: gl.tensor, first: gl.tensor) -> gl.tensor:
    start, end = block_ranges(ranges, first_row)
    return gl.max(((start < end) & (start < first + TILE) & (end > first)).to(gl.int32), 0) > 0


@gluon.jit
def _score(inputs: Inputs, ranges: Ranges, logits: Logits, feed: Feed, NTH: gl.constexpr) -> None:
    STEPS: gl.constexpr = (inputs.heads + HEADS - 1) // HEADS
    taken = 0
    stage = pipeline.consumer_wait(feed.items.pipe, taken)
    item = get_scalars(feed.items.words.index(stage), 5)
    while item[0] >= 0:
        first = gl.multiple_of(item[1] + NTH * TILE, TILE)
        is_whole, is_seen = (item[3] <= first) & (item[4] >= first + TILE), first < item[2]
        if ranges.starts is not None:  # there may be gaps between the rows' ranges
            if is_seen & ~is_whole:
                is_seen = _is_seen(ranges, item[0], first)
        if is_seen:
            key = first + gl.arange(0, TILE, gl.BlockedLayout([1], [32], [4], [0]))
            scales = load_scales(inputs, key, key, key < item[2])
            keys = feed.keys.index(stage * GROUPS + NTH)
            total = _sum_heads(inputs, ranges, feed, keys, item[0], taken)
            feed.scales.index(NTH).store(scales)
            pipeline.consumer_release(feed.items.pipe, stage)
            total *= feed.scales.index(NTH).load(gl.SliceLayout(0, total.type.layout))[None, :]
            store_tile(ranges, logits, item[0], first, total, is_whole)
        else:
            pipeline.consumer_release(feed.items.pipe, stage)
            for step in range(taken * STEPS, (taken + 1) * STEPS):
                pipeline.consumer_release(feed.heads, pipeline.consumer_wait(feed.heads, step))
        taken += 1
        stage = pipeline.consumer_wait(feed.items.pipe, taken)
        item = get_scalars(feed.items.words.index(stage), 5)


@gluon.jit
def many_logits_kernel(
    inputs: Inputs, ranges: Ranges, logits: Logits, maps: gl.tuple, deal: Deal
) -> None:
    """`maps` are of q as [head, row, column], and of the keys."""
    feed = Feed(
        make_channel(8, GROUPS),
        gl.allocate_shared_memory(maps[1].dtype, [2 * GROUPS, TILE, inputs.size], maps[1].layout),
        pipeline.make_pipeline(_Q_STAGES, 1, GROUPS),
        gl.allocate_shared_memory(
            maps[0].dtype, [_Q_STAGES * HEADS, 1, ROWS, inputs.size], maps[0].layout
        ),
        gl.allocate_shared_memory(
            gl.float32, [GROUPS, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
    )
    gl.warp_specialize(
        [
            (_score, (inputs, ranges, logits, feed, gl.constexpr(0))),
            (_score, (inputs, ranges, logits, feed, gl.constexpr(1))),
            (_score, (inputs, ranges, logits, feed, gl.constexpr(2))),
            (_fetch, (inputs, ranges, maps, feed, deal)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )
