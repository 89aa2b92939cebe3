"""The indexer's logits on Hopper, for Q tiles of 64 rows over keys that are not paged.

A logit is `scale[key] * sum(weights[row, head] * relu(q[row, head] . k[key]))` over the heads. In
both kernels the rows are wgmma's M axis and each head is a `Q K^T` of its own. The sum over heads
therefore stays within a thread, and costs two instructions for each product. A tile of logits is
called full if every row's range covers all its keys. It is then stored without a mask.

`few_heads_logits_kernel` takes up to 8 heads, where the stores are the limit. A CTA is one
warpgroup with one Q tile and 256 keys. It keeps the Q tile in shared memory, loads KV tiles by TMA
through two stages, and stores full float32 tiles by TMA. Up to five CTAs share an SM, so that some
store while others wait for their first loads. Those waits bound it: even without the products it
reaches only 74 to 79% of the write bandwidth. It multiplies in float16, for the reason given at
`MIN_FP8_HEADS`.

`many_heads_logits_kernel` takes 32 heads or more, where the FP8 tensor cores are the limit. It is
persistent and warp-specialised. One producer warp scans the rows' ranges, and takes work tiles
round-robin with the other CTAs. A work tile here is a Q tile with up to three KV tiles, one for
each of three consumer warpgroups. The producer loads those KV tiles by TMA, and then streams the Q
tile through a second pipeline, four heads to a stage, since all its heads would not fit shared
memory. Every consumer reads every stage of Q, and stores its own logits from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from foveal.backends.common.indexer import (
    LogitsInputs,
    LogitsOutput,
    RowRanges,
    load_scales,
    load_weights,
    range_hull,
    range_of,
    relu,
    store_logits,
)
from foveal.backends.common.paged_kv import divide, opaque_zero
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait
from foveal.backends.common.scores import LANE
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import (
    as_operand,
    decode_fp8_keys,
    key_order,
    load_keys,
    mma_layout,
)
from foveal.backends.hopper.lazy_softmax import by_row
from foveal.backends.hopper.pipeline import (
    barrier,
    get_scalars,
    make_channel,
    make_rows,
    pick,
    put_scalars,
    reinterpret,
    send,
    tma_load,
    tma_store,
)
from foveal.runtime.arguments import Divisor

BLOCK_M = gl.constexpr(64)
_Q_HEADS = gl.constexpr(4)  # Weights, and stages of the Q pipeline, come this many heads at a time.
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _weights_layout() -> gl.DistributedLinearLayout:
    """Return a [row, head] layout in which a thread has the same rows as in an accumulator."""
    registers, lanes = [[0, 1], [0, 2], [8, 0]], [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def _load_head_weights(
    inputs: LogitsInputs, ranges: RowRanges, first_row: gl.tensor, first: gl.tensor
) -> tuple:
    """Return the [row] weights of four heads from `first` on. A row's four load as one vector."""
    LAYOUT: gl.constexpr = _weights_layout()
    row = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))[:, None]
    head = first + gl.arange(0, _Q_HEADS, gl.SliceLayout(0, LAYOUT))[None, :]
    live = row < ranges.rows
    if inputs.heads % _Q_HEADS:
        live &= head < inputs.heads
    weights = load_weights(inputs, ranges.first + row, head, live)
    even, odd = gl.split(weights.reshape(BLOCK_M, 2, 2))
    a, c = gl.split(even)
    b, d = gl.split(odd)
    return a, b, c, d


@gluon.jit
def _q_tile_ranges(ranges: RowRanges, first_row: gl.tensor) -> tuple:
    """Return the rows' ranges. Every warp holds all rows, so that a reduction needs no barrier."""
    row = first_row + gl.arange(0, BLOCK_M, gl.BlockedLayout([2], [32], [4], [0]))
    return range_of(ranges, row)


@gluon.jit
def _store_tile(
    ranges: RowRanges,
    logits: LogitsOutput,
    first_row: gl.tensor,
    first: gl.tensor,
    acc: gl.tensor,
    is_full: gl.tensor,
) -> None:
    """Store a tile of logits, whose keys start at `first`, from registers."""
    key = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    row = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, acc.type.layout))[:, None]
    if not logits.is_packed and is_full:
        store_logits(logits, row, (row, row), first, key, acc, True)
    else:
        lane, rest = first + (key & LANE), key & ~LANE
        store_logits(logits, row, range_of(ranges, row), lane, rest, acc, False)


# The kernel for few heads.

FEW_N = gl.constexpr(64)  # its BLOCK_N
CTA_KEYS = gl.constexpr(256)  # A CTA takes this many consecutive keys.


@gluon.jit
def _or(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def _bit_range(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Return a word in which the bits `range(low, high)` are set."""
    return gl.where(low < high, (1 << high) - (1 << low), 0)


@gluon.jit
def _lowest_bit(bits: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [bits & -bits], gl.int32, True, 1)


@gluon.jit
def _tile_masks(start: gl.tensor, end: gl.tensor) -> tuple:
    """Return bit masks of the CTA's KV tiles that some row sees, and of those that are not full.

    `start` and `end` count from the CTA's first key.
    """
    low = gl.minimum(gl.maximum(start, 0), CTA_KEYS)
    high = gl.minimum(gl.maximum(end, 0), CTA_KEYS)
    seen = gl.where(low < high, _bit_range(low // FEW_N, gl.cdiv(high, FEW_N)), 0)
    partial = ~_bit_range(gl.cdiv(low, FEW_N), high // FEW_N)
    return gl.reduce(seen, 0, _or), gl.reduce(partial, 0, _or)


@gluon.jit
def _load_next_tile(
    source: tma.tensor_descriptor,
    keys: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    first: gl.tensor,
    pending: gl.tensor,
    MORE_BYTES: gl.constexpr = 0,
) -> gl.tensor:
    """Start the TMA load of the first KV tile in the mask `pending`, if any, and clear its bit.

    The mbarrier also expects MORE_BYTES from loads that the caller starts.
    """
    mbarrier.expect(full, FEW_N * keys.shape[1] + MORE_BYTES, pending != 0)
    tma_load(source, [first + _lowest_bit(pending) * FEW_N, 0], full, keys, pending != 0)
    return pending & (pending - 1)


@gluon.jit
def _widen_keys(codes: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> None:
    """Convert a KV tile from FP8 to float16 in shared memory.

    Each 16 columns are permuted to the order in which `decode_fp8_keys` leaves those of Q.
    """
    HEAD_DIM: gl.constexpr = keys.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 16], [512 // HEAD_DIM, HEAD_DIM // 16], [4, 1], [1, 0]
    )
    keys.store(key_order(codes.load(LAYOUT).to(gl.float16), 4))
    fence_async_shared()
    barrier()


@gluon.jit
def _qk_fp16(q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> gl.tensor:
    """Return one head's `Q K^T`. Its FP8 queries are widened in registers."""
    HEAD_DIM: gl.constexpr = keys.shape[1]
    MMA: gl.constexpr = mma_layout(4, FEW_N)
    words = reinterpret(q, gl.int32, [BLOCK_M, HEAD_DIM // 4], gl.NVMMASharedLayout(HEAD_DIM, 32))
    rows = as_operand(decode_fp8_keys(load_keys(words, MMA)), MMA)
    zeros = gl.zeros([BLOCK_M, FEW_N], gl.float32, MMA)
    return warpgroup_mma(rows, keys.permute((1, 0)), zeros, use_acc=False)


@gluon.jit
def _sum_few_heads(
    q: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    weights: gl.tuple,
    zero: gl.tensor,
) -> gl.tensor:
    """Return the weighted sum of `relu(Q K^T)` over the heads.

    The compiler cannot see that `zero` is 0, so it keeps what depends on it inside the caller's
    loop.
    """
    acc = relu(_qk_fp16(q.index(zero), keys))
    acc *= by_row(weights[0], acc)
    COUNT: gl.constexpr = q.shape[0]
    for nth in gl.static_range(1, COUNT):
        products = _qk_fp16(q.index(zero + nth), keys)
        acc = gl.fma(relu(products), by_row(weights[nth], acc), acc)
    return acc


@gluon.jit
def few_heads_logits_kernel(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    maps: gl.tuple,
    ctas_per_q_tile: Divisor,
) -> None:
    """`maps` describe q as [head, row, head dim], the keys, and any logits that TMA stores."""
    q_tile, kv_range = divide(gl.program_id(0), ctas_per_q_tile)
    first_row, first = q_tile * BLOCK_M, kv_range * CTA_KEYS
    pdl_wait()
    pdl_launch_dependents()
    start, end = _q_tile_ranges(ranges, first_row)
    weights: gl.tuple = ()
    for head in gl.static_range(0, inputs.heads, _Q_HEADS):
        weights = weights + _load_head_weights(inputs, ranges, first_row, head)
    key = first + gl.arange(0, CTA_KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    key_scales = load_scales(inputs, key, key, key < ranges.columns)
    seen, partial = _tile_masks(start - first, end - first)
    if seen != 0:
        TYPE: gl.constexpr = maps[0].dtype
        q = gl.allocate_shared_memory(
            TYPE, [inputs.heads, 1, BLOCK_M, inputs.head_dim], maps[0].layout
        )
        keys = gl.allocate_shared_memory(TYPE, [2, FEW_N, inputs.head_dim], maps[1].layout)
        keys_fp16 = make_rows(1, FEW_N, inputs.head_dim, gl.float16)
        scales = gl.allocate_shared_memory(gl.float32, [CTA_KEYS], _PLAIN)
        if len(maps) > 2:
            out_tile = gl.allocate_shared_memory(gl.float32, [BLOCK_M, FEW_N], maps[2].layout)
        full = pipeline.make_mbarriers(2, 1)  # The Q tile arrives with the first KV tile.
        fence_async_shared()
        Q_BYTES: gl.constexpr = inputs.heads * BLOCK_M * inputs.head_dim
        pending = _load_next_tile(maps[1], keys.index(0), full.index(0), first, seen, Q_BYTES)
        for head in gl.static_range(inputs.heads):
            tma_load(maps[0], [head, ranges.first + first_row, 0], full.index(0), q.index(head))
        pending = _load_next_tile(maps[1], keys.index(1), full.index(1), first, pending)
        scales.store(key_scales)
        tile_scales, step = (
            reinterpret(scales, gl.float32, [CTA_KEYS // FEW_N, FEW_N], scales.layout),
            0,
        )
        barrier()
        while seen != 0:
            kv_tile, stage, zero = _lowest_bit(seen), pipeline.wait(full, step), opaque_zero(step)
            _widen_keys(keys.index(stage), keys_fp16.index(zero))
            pending = _load_next_tile(maps[1], keys.index(stage), full.index(stage), first, pending)
            acc = _sum_few_heads(q, keys_fp16.index(zero), weights, zero)
            acc *= tile_scales.index(kv_tile).load(gl.SliceLayout(0, acc.type.layout))[None, :]
            if len(maps) > 2:
                tma.store_wait(0)
            barrier()
            at, is_full = (
                gl.multiple_of(first + kv_tile * FEW_N, FEW_N),
                (partial >> kv_tile) & 1 == 0,
            )
            if len(maps) == 2:
                _store_tile(ranges, logits, first_row + zero, at, acc, is_full)
            elif is_full:
                out_tile.store(acc)
                fence_async_shared()
                barrier()
                tma_store(maps[2], [first_row, at], out_tile)
            else:
                _store_tile(ranges, logits, first_row + zero, at, acc, False)
            seen, step = seen & (seen - 1), step + 1
        if len(maps) > 2:
            tma.store_wait(0)


# The kernel for many heads.

CONSUMERS = gl.constexpr(3)  # warpgroups
_Q_STAGES = gl.constexpr(3)


class WorkTileWidths(NamedTuple):
    """How the keys of each Q tile are cut into work tiles.

    The first `bulk` keys make work tiles with a KV tile for every consumer. The others make work
    tiles of `tail` keys, which may be narrower so that the last wave has work for more SMs.
    """

    bulk: Any
    tail: Any


class LogitsPipes(NamedTuple):
    """The shared memory through which the producer feeds the consumers."""

    work: Any  # Channel of work tiles, whose pipeline also guards `keys`
    keys: Any  # [stage x consumer, key, head dim]
    q_pipe: Any  # Pipeline that guards `q`
    q: Any  # [stage x head, 1, row, head dim]
    scales: Any  # [consumer, key]; each consumer stores its own, and loads them in another layout


@gluon.jit
def _load_work_tile(
    inputs: LogitsInputs,
    ranges: RowRanges,
    maps: gl.tuple,
    pipes: LogitsPipes,
    work_tile: gl.tuple,
    sent: gl.tensor,
) -> None:
    """Send a work tile to the consumers with its KV tiles, and then stream its Q tile."""
    BLOCK_N: gl.constexpr = pipes.keys.shape[1]
    STEPS: gl.constexpr = (inputs.heads + _Q_HEADS - 1) // _Q_HEADS
    stage = pipeline.producer_acquire(pipes.work.pipe, sent)
    put_scalars(pipes.work.words.index(stage), work_tile)
    full = pipes.work.pipe.full.index(stage)
    barrier()
    mbarrier.expect(full, CONSUMERS * BLOCK_N * inputs.head_dim)
    for nth in gl.static_range(CONSUMERS):
        tma_load(
            maps[1],
            [work_tile[1] + nth * BLOCK_N, 0],
            full,
            pipes.keys.index(stage * CONSUMERS + nth),
        )
    for step in range(STEPS):
        stage = pipeline.producer_acquire(pipes.q_pipe, sent * STEPS + step)
        full = pipes.q_pipe.full.index(stage)
        mbarrier.expect(full, _Q_HEADS * BLOCK_M * inputs.head_dim)
        for nth in gl.static_range(_Q_HEADS):
            at = [step * _Q_HEADS + nth, ranges.first + work_tile[0], 0]
            tma_load(maps[0], at, full, pipes.q.index(stage * _Q_HEADS + nth))


@gluon.jit
def _producer(
    inputs: LogitsInputs,
    ranges: RowRanges,
    maps: gl.tuple,
    pipes: LogitsPipes,
    widths: WorkTileWidths,
) -> None:
    """Enumerate all work tiles, and load those that round-robin assigns to this CTA.

    The bulk of every Q tile comes first, and then the tails. A work tile is five scalars: its first
    row, its first key, the end of its keys that any row sees, and the start and the end of the keys
    that all rows see. A first row of -1 tells the consumers to stop.
    """
    BLOCK_N: gl.constexpr = pipes.keys.shape[1]
    # The ranges of this many Q tiles fit the producer's registers.
    SCANNED: gl.constexpr = 8 if ranges.starts is None else 4
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [SCANNED, 32 // SCANNED], [1, 1], [1, 0])
    q_tile = gl.arange(0, SCANNED, gl.SliceLayout(1, LAYOUT))
    within = gl.arange(0, BLOCK_M, gl.SliceLayout(0, LAYOUT))[None, :]
    ahead, sent = gl.program_id(0), 0  # `ahead` work tiles precede this CTA's next one.
    pdl_wait()
    pdl_launch_dependents()
    has_tail = (widths.bulk < ranges.columns).to(gl.int32)
    for is_tail in range((widths.bulk == 0).to(gl.int32), 1 + has_tail):
        keys = gl.where(is_tail > 0, widths.tail, CONSUMERS * BLOCK_N)
        for first in range(0, ranges.rows, SCANNED * BLOCK_M):
            start, end = range_of(ranges, first + q_tile[:, None] * BLOCK_M + within)
            lows, highs = range_hull(ranges, start, end, 1)
            starts, ends = gl.max(start, 1), gl.min(end, 1)  # All rows see these keys.
            lows = lows // BLOCK_N * BLOCK_N
            middles = lows + gl.minimum(highs - lows, widths.bulk)
            lows, highs = (
                gl.where(is_tail > 0, middles, lows),
                gl.where(is_tail > 0, highs, middles),
            )
            counts = gl.cdiv(gl.maximum(highs - lows, 0), keys)
            for nth in range(SCANNED):
                count = pick(counts, q_tile, nth)
                while ahead < count:
                    low = pick(lows, q_tile, nth) + ahead * keys
                    high = gl.minimum(pick(highs, q_tile, nth), low + keys)
                    common = pick(starts, q_tile, nth), pick(ends, q_tile, nth)
                    work_tile = (first + nth * BLOCK_M, low, high) + common
                    _load_work_tile(inputs, ranges, maps, pipes, work_tile, sent)
                    ahead, sent = ahead + gl.num_programs(0), sent + 1
                ahead -= count
    send(pipes.work, sent, (-1,))


@gluon.jit
def _qk_fp8(q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> gl.tensor:
    """Return one head's `Q K^T`, with both operands in shared memory."""
    BLOCK_N: gl.constexpr = keys.shape[0]
    rows = reinterpret(q, q.dtype, [BLOCK_M, keys.shape[1]], keys.layout)
    zeros = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, mma_layout(4, BLOCK_N, 8))
    return warpgroup_mma(rows, keys.permute((1, 0)), zeros, use_acc=False)


@gluon.jit
def _sum_many_heads(
    inputs: LogitsInputs,
    ranges: RowRanges,
    pipes: LogitsPipes,
    keys: gl.shared_memory_descriptor,
    first_row: gl.tensor,
    received: gl.tensor,
) -> gl.tensor:
    """Return the weighted sum of `relu(Q K^T)` over the heads, as the Q pipeline delivers them."""
    STEPS: gl.constexpr = (inputs.heads + _Q_HEADS - 1) // _Q_HEADS
    BLOCK_N: gl.constexpr = keys.shape[0]
    acc = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, mma_layout(4, BLOCK_N, 8))
    # The opaque bound keeps this a loop. If it is unrolled, ptxas serialises the wgmmas.
    for step in range(STEPS + opaque_zero(received)):
        weights = _load_head_weights(inputs, ranges, first_row, step * _Q_HEADS)
        stage = pipeline.consumer_wait(pipes.q_pipe, received * STEPS + step)
        for nth in gl.static_range(_Q_HEADS):
            products = _qk_fp8(pipes.q.index(stage * _Q_HEADS + nth), keys)
            if nth == _Q_HEADS - 1:
                pipeline.consumer_release(pipes.q_pipe, stage)
            acc = gl.fma(relu(products), by_row(weights[nth], acc), acc)
    return acc


@gluon.jit
def _is_seen(
    ranges: RowRanges, first_row: gl.tensor, first: gl.tensor, stop: gl.tensor
) -> gl.tensor:
    """Return whether any row of the Q tile sees a key in `range(first, stop)`."""
    start, end = _q_tile_ranges(ranges, first_row)
    return gl.max(((start < end) & (start < stop) & (end > first)).to(gl.int32), 0) > 0


@gluon.jit
def _consumer(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    pipes: LogitsPipes,
    WARPGROUP: gl.constexpr,
) -> None:
    """Compute and store the logits of this warpgroup's KV tile in each work tile."""
    BLOCK_N: gl.constexpr = pipes.keys.shape[1]
    STEPS: gl.constexpr = (inputs.heads + _Q_HEADS - 1) // _Q_HEADS
    received = 0
    stage = pipeline.consumer_wait(pipes.work.pipe, received)
    work_tile = get_scalars(pipes.work.words.index(stage), 5)
    while work_tile[0] >= 0:
        first = gl.multiple_of(work_tile[1] + WARPGROUP * BLOCK_N, BLOCK_N)
        is_full, is_seen = (
            (work_tile[3] <= first) & (work_tile[4] >= first + BLOCK_N),
            first < work_tile[2],
        )
        if ranges.starts is not None:  # The tile may lie in a gap between the rows' ranges.
            if is_seen & ~is_full:
                is_seen = _is_seen(ranges, work_tile[0], first, first + BLOCK_N)
        if is_seen:
            key = first + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [4], [0]))
            scales = load_scales(inputs, key, key, key < work_tile[2])
            keys = pipes.keys.index(stage * CONSUMERS + WARPGROUP)
            acc = _sum_many_heads(inputs, ranges, pipes, keys, work_tile[0], received)
            pipes.scales.index(WARPGROUP).store(scales)
            pipeline.consumer_release(pipes.work.pipe, stage)
            acc *= pipes.scales.index(WARPGROUP).load(gl.SliceLayout(0, acc.type.layout))[None, :]
            _store_tile(ranges, logits, work_tile[0], first, acc, is_full)
        else:  # An idle consumer must still release every stage.
            pipeline.consumer_release(pipes.work.pipe, stage)
            for step in range(received * STEPS, (received + 1) * STEPS):
                pipeline.consumer_release(pipes.q_pipe, pipeline.consumer_wait(pipes.q_pipe, step))
        received += 1
        stage = pipeline.consumer_wait(pipes.work.pipe, received)
        work_tile = get_scalars(pipes.work.words.index(stage), 5)


@gluon.jit
def many_heads_logits_kernel(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    maps: gl.tuple,
    widths: WorkTileWidths,
) -> None:
    """`maps` describe q as [head, row, head dim], and the keys, whose box is a KV tile."""
    BLOCK_N: gl.constexpr = maps[1].block_shape[0]
    pipes = LogitsPipes(
        make_channel(8, CONSUMERS),
        gl.allocate_shared_memory(
            maps[1].dtype, [2 * CONSUMERS, BLOCK_N, inputs.head_dim], maps[1].layout
        ),
        pipeline.make_pipeline(_Q_STAGES, 1, CONSUMERS),
        gl.allocate_shared_memory(
            maps[0].dtype, [_Q_STAGES * _Q_HEADS, 1, BLOCK_M, inputs.head_dim], maps[0].layout
        ),
        gl.allocate_shared_memory(gl.float32, [CONSUMERS, BLOCK_N], _PLAIN),
    )
    gl.warp_specialize(
        [
            (_consumer, (inputs, ranges, logits, pipes, gl.constexpr(0))),
            (_consumer, (inputs, ranges, logits, pipes, gl.constexpr(1))),
            (_consumer, (inputs, ranges, logits, pipes, gl.constexpr(2))),
            (_producer, (inputs, ranges, maps, pipes, widths)),
        ],
        [4, 4, 1],  # warps, after those of the first consumer
        [160, 160, 32],  # registers
    )
