"""MLA decode on Hopper: three groups of warps, joined by rings in shared memory.

    fetch    walks the run; copies each segment's query and each tile of keys with cp.async
    score    S^T = K Q^T, scaled and masked
    gather   the softmax step, then O^T += V^T P^T; writes each segment's result

Both products are transposed, so the cache is wgmma's A operand, which may come from registers: it
is converted to float16 on the way and never stored that way. The heads are the N axis, unpadded.
Each group's time for a tile is the latency of one instruction stream, so the work is divided to
make those equal. With the softmax in `score`, an H200 reads 15% slower.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal._hopper import fp8, ring
from foveal._hopper.api import async_load
from foveal._hopper.start import Mailbox, make_mailbox, prefetch_indices, receive, send
from foveal._runtime.arguments import View
from foveal._tile.codec import half_unit
from foveal._tile.locate import Requests, head_rows, key_rows, tile_pages
from foveal._tile.ptx import prefetch, release_next_kernel, wait_for_previous_kernel
from foveal._tile.softmax import Softmax, softmax_finish, softmax_step
from foveal.mla.operands import HEADS, RANK, ROPE, Inputs, score_scale
from foveal.split.partials import Results, out_factor, store_lse, store_out
from foveal.split.partition import SCAN, Cursor, Segment, find_run, next_segment

TILE = gl.constexpr(64)
KEY_STAGES = gl.constexpr(4)
QUERY_STAGES = gl.constexpr(2)
# Two tiles a block saturate memory. With more, one block's first tile queues behind others' fourth.
IN_FLIGHT = gl.constexpr(2)

# Registers a thread. The block has seven eighths of a processor's, and the merge has the rest.
MEAN_REGISTERS = 112
SCORE_REGISTERS = gl.constexpr(104)
GATHER_REGISTERS = gl.constexpr(144)  # which leaves 56 for `fetch`
GATHER_WARPS = gl.constexpr(8)

# [key, word]. In both copies a warp has the same keys, so a key's pieces are requested together.
COPY_LATENT = gl.constexpr(gl.BlockedLayout([2, 4], [4, 8], [4, 1], [1, 0]))
COPY_ROPE = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
QUERY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))  # [head, column]
PRODUCTS = gl.constexpr(fp8.mma_layout(4, HEADS))  # [key, head]
SOFTMAX = gl.constexpr(gl.BlockedLayout([4, 1], [16, 2], [1, 8], [0, 1]))  # two heads a warp
TOTALS = gl.constexpr(fp8.mma_layout(GATHER_WARPS, HEADS))  # [permuted column, head]


class Stages(NamedTuple):
    """Rows in shared memory, [stage, row, column], as two parts whose widths are powers of two."""

    ring: Any
    latent: Any
    rope: Any


class Scores(NamedTuple):
    """From `score` to `gather`, in step with the keys, whose ring also frees these stages."""

    ready: Any
    tiles: Any  # [stage, key, head]


class Shared(NamedTuple):
    run: Mailbox  # the first Cursor
    queries: Stages
    keys: Stages
    scores: Scores


@gluon.jit
def _receive_run(shared: Shared) -> Cursor:
    request, tile, left = receive(shared.run, 3)
    return Cursor(request, tile, left)


@gluon.jit
def _opaque_zero(count: gl.tensor) -> gl.tensor:
    """A zero that keeps the compiler from hoisting addresses out of a loop and spilling them."""
    return count >> 31


# ---- fetch ----


@gluon.jit
def _find_run(requests: Requests, PROGRAMS: gl.constexpr) -> Cursor:
    """Every warp scans all the lengths, which takes no barrier. A narrow scan is 0.4 us quicker."""
    if requests.size <= 64:
        narrow = gl.arange(0, 64, gl.BlockedLayout([2], [32], [4], [0]))
        cursor = find_run(requests, narrow, gl.program_id(0), PROGRAMS, TILE)[0]
    else:
        wide = gl.arange(0, SCAN, gl.BlockedLayout([SCAN // 32], [32], [4], [0]))
        cursor = find_run(requests, wide, gl.program_id(0), PROGRAMS, TILE)[0]
    return cursor


@gluon.jit
def _prefetch_query(inputs: Inputs, tokens: gl.tensor, PROGRAMS: gl.constexpr) -> None:
    """Ask the L2 for the query at this block's fraction of the batch: all of a small batch's."""
    line = gl.arange(0, HEADS * 16, gl.BlockedLayout([1], [32], [4], [0]))
    rows = head_rows(inputs.q, gl.program_id(0) * tokens // PROGRAMS, line // 16)
    prefetch(rows + gl.minimum(line % 16 * 64, RANK + ROPE - 1))
    prefetch(inputs.kv_scale)


@gluon.jit
def _copy_rows(
    destination: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor, LAYOUT: gl.constexpr
) -> None:
    """Rows that are not live become zeros: a stale NaN would survive a weight of zero."""
    column = gl.arange(0, destination.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = rows.to(gl.pointer_type(destination.dtype))[:, None] + column[None, :]
    async_load(destination, pointers, live, cache_modifier=".cg")


@gluon.jit
def _fetch_query(q: View, row: gl.tensor, queries: Stages, step: gl.tensor) -> None:
    VECTOR: gl.constexpr = 128 // queries.latent.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [4, 1], [1, 0])
    rows = head_rows(q, row, gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT)))
    stage = ring.wait_empty(queries.ring, step)
    _copy_rows(queries.latent.index(stage), rows, row >= 0, LAYOUT)
    _copy_rows(queries.rope.index(stage), rows + RANK, row >= 0, LAYOUT)
    ring.publish_copies(queries.ring, stage)


@gluon.jit
def _tile_keys(LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _look_up(requests: Requests, segment: Segment, tile: gl.tensor) -> tuple:
    """A tile's pages, in the layouts of the two copies."""
    return (
        tile_pages(requests, segment.start, segment.keys, tile * TILE, _tile_keys(COPY_LATENT)),
        tile_pages(requests, segment.start, segment.keys, tile * TILE, _tile_keys(COPY_ROPE)),
    )


@gluon.jit
def _fetch(
    inputs: Inputs, requests: Requests, tokens: gl.tensor, PROGRAMS: gl.constexpr, shared: Shared
) -> None:
    prefetch_indices(requests, PROGRAMS)
    _prefetch_query(inputs, tokens, PROGRAMS)
    wait_for_previous_kernel()
    release_next_kernel()
    cursor = _find_run(requests, PROGRAMS)
    send(shared.run, cursor)
    keys = shared.keys
    segments, tiles = 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(requests, cursor, TILE)
        upcoming = _look_up(requests, segment, segment.first)
        _fetch_query(inputs.q, segment.row, shared.queries, segments)
        for tile in range(segment.first, segment.stop):
            pages, upcoming = upcoming, _look_up(requests, segment, tile + 1)
            latent, rope = (
                tile * TILE + _tile_keys(COPY_LATENT),
                tile * TILE + _tile_keys(COPY_ROPE),
            )
            latent_rows = key_rows(inputs.kv, requests, pages[0], latent)
            rope_rows = key_rows(inputs.kv, requests, pages[1], rope) + RANK
            if tiles >= IN_FLIGHT:
                ring.wait_full(keys.ring, tiles - IN_FLIGHT)
            stage = ring.wait_empty(keys.ring, tiles)
            live = (latent < segment.keys)[:, None], (rope < segment.keys)[:, None]
            _copy_rows(keys.latent.index(stage), latent_rows, live[0], COPY_LATENT)
            _copy_rows(keys.rope.index(stage), rope_rows, live[1], COPY_ROPE)
            ring.publish_copies(keys.ring, stage)
            tiles += 1
        segments += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


# ---- score ----


@gluon.jit
def _take_query(queries: Stages, step: gl.tensor, q: gl.tuple) -> gl.tensor:
    """Store the next query's two parts in `q`, as wgmma's B operand. Returns each head's unit."""
    stage = ring.wait_full(queries.ring, step)
    latent, rope = queries.latent.index(stage).load(QUERY), queries.rope.index(stage).load(QUERY)
    unit = 1.0
    if latent.dtype == gl.bfloat16:
        latent, rope = latent.to(gl.float32), rope.to(gl.float32)
        unit, per_unit = half_unit(gl.maximum(gl.max(gl.abs(latent), 1), gl.max(gl.abs(rope), 1)))
        latent, rope = latent * per_unit[:, None], rope * per_unit[:, None]
        unit = gl.convert_layout(unit, gl.SliceLayout(0, PRODUCTS))[None, :]
    q[0].store(fp8.key_order(latent.to(gl.float16)))
    q[1].store(fp8.key_order(rope.to(gl.float16)))
    fence_async_shared()
    ring.release(queries.ring, stage)
    return unit


@gluon.jit
def _products(keys: Stages, stage: gl.tensor, q: gl.tuple) -> gl.tensor:
    """K Q^T. While the tensor cores take one chunk, the next is converted and two are loaded."""
    WORDS: gl.constexpr = 16
    AHEAD: gl.constexpr = 2 * WORDS
    latent = keys.latent.index(stage)
    rope = fp8.load_keys(keys.rope.index(stage), PRODUCTS)
    words: gl.tuple = ()
    for word in gl.static_range(0, AHEAD, WORDS):
        words = words + (fp8.load_keys(latent.slice(word, WORDS, 1), PRODUCTS),)
    k = fp8.decode_keys(rope, PRODUCTS)
    products = gl.zeros([TILE, HEADS], gl.float32, PRODUCTS)
    products = warpgroup_mma(k, q[1].permute((1, 0)), products, use_acc=False, is_async=True)
    for word in gl.static_range(0, RANK // 4, WORDS):
        in_flight, k = k, fp8.decode_keys(words[word // WORDS], PRODUCTS)
        if word + AHEAD < RANK // 4:
            words = words + (fp8.load_keys(latent.slice(word + AHEAD, WORDS, 1), PRODUCTS),)
        q_chunk = q[0].slice(4 * word, 4 * WORDS, 1).permute((1, 0))
        products = warpgroup_mma(k, q_chunk, products, is_async=True)
        warpgroup_mma_wait(1, deps=[in_flight])
    return warpgroup_mma_wait(0, deps=[products, k])[0]


@gluon.jit
def _score(inputs: Inputs, requests: Requests, shared: Shared) -> None:
    latent = gl.allocate_shared_memory(gl.float16, [1, HEADS, RANK], gl.NVMMASharedLayout(128, 16))
    rope = gl.allocate_shared_memory(gl.float16, [1, HEADS, ROPE], gl.NVMMASharedLayout(128, 16))
    key = _tile_keys(PRODUCTS)[:, None]
    cursor = _receive_run(shared)
    common_scale = score_scale(inputs)
    segments, tiles = 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(requests, cursor, TILE)
        zero = _opaque_zero(segments)
        scale = (
            _take_query(shared.queries, segments, (latent.index(zero), rope.index(zero)))
            * common_scale
        )
        for tile in range(segment.first, segment.stop):
            stage, zero = ring.wait_full(shared.keys.ring, tiles), _opaque_zero(tiles)
            products = _products(shared.keys, stage, (latent.index(zero), rope.index(zero)))
            scores = gl.where(key < segment.keys - tile * TILE, products * scale, -float("inf"))
            shared.scores.tiles.index(stage).store(scores)
            ring.signal(shared.scores.ready, stage)
            tiles += 1
        segments += 1


# ---- gather ----


@gluon.jit
def _gather(requests: Requests, results: Results, shared: Shared) -> None:
    BY_HEAD: gl.constexpr = gl.SliceLayout(0, TOTALS)
    OUTPUT: gl.constexpr = fp8.output_layout(GATHER_WARPS)
    HEAD_MAJOR: gl.constexpr = gl.NVMMASharedLayout(128, 16, transposed=True)
    weights = gl.allocate_shared_memory(gl.float16, [TILE, HEADS], HEAD_MAJOR)
    factors = gl.allocate_shared_memory(gl.float32, [HEADS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    zeros = gl.zeros([RANK // 2, HEADS], gl.float32, TOTALS)
    cursor = _receive_run(shared)
    value_scale = gl.load(results.scale)
    tiles = 0
    while cursor.left > 0:
        segment, cursor = next_segment(requests, cursor, TILE)
        even, odd = zeros, zeros
        state = Softmax(
            gl.full([HEADS], -float("inf"), gl.float32, gl.SliceLayout(0, SOFTMAX)),
            gl.zeros([TILE, HEADS], gl.float32, SOFTMAX),
        )
        for _ in range(segment.first, segment.stop):
            stage = ring.wait(shared.scores.ready, tiles)
            even_words, odd_words = fp8.load_values(shared.keys.latent.index(stage))
            even_values = fp8.decode_values(even_words, TOTALS)
            odd_values = fp8.decode_values(odd_words, TOTALS)
            scores = shared.scores.tiles.index(stage).load(SOFTMAX)
            state, tile_weights, tile_decay = softmax_step(state, scores, 0)
            weights.store(tile_weights)
            factors.store(tile_decay)
            fence_async_shared()
            ring.release(shared.keys.ring, stage)
            # Tensor cores truncate as they accumulate, so each tile's sum starts from zero.
            decay = factors.load(BY_HEAD)[None, :]
            even = even * decay + warpgroup_mma(even_values, weights, zeros, use_acc=False)
            odd = odd * decay + warpgroup_mma(odd_values, weights, zeros, use_acc=False)
            tiles += 1

        norm, log2_sum = softmax_finish(state, 0)
        factors.store(norm * out_factor(segment, value_scale))
        factor = factors.load(BY_HEAD)[None, :]
        head = gl.arange(0, HEADS, gl.SliceLayout(1, OUTPUT)) + _opaque_zero(tiles)
        column = gl.arange(0, RANK, gl.SliceLayout(0, OUTPUT))
        store_out(results, segment, head, column, fp8.value_order(even * factor, odd * factor))
        lse_head = gl.arange(0, HEADS, gl.SliceLayout(0, SOFTMAX)) + _opaque_zero(tiles)
        store_lse(results, segment, lse_head, log2_sum)


# ---- the kernel ----


@gluon.jit
def _make_stages(
    STAGES: gl.constexpr, ROWS: gl.constexpr, TYPE: gl.constexpr, PACK: gl.constexpr
) -> Stages:
    """For `fetch` to fill, and one group to release. An element of TYPE holds PACK columns."""
    BITS: gl.constexpr = TYPE.primitive_bitwidth
    LATENT: gl.constexpr = gl.NVMMASharedLayout(128, BITS)
    WHOLE_ROW: gl.constexpr = gl.NVMMASharedLayout(ROPE // PACK * BITS // 8, BITS)
    return Stages(
        ring.make_ring(STAGES, 128, 1),
        gl.allocate_shared_memory(TYPE, [STAGES, ROWS, RANK // PACK], LATENT),
        gl.allocate_shared_memory(TYPE, [STAGES, ROWS, ROPE // PACK], WHOLE_ROW),
    )


@gluon.jit
def mla_decode_kernel(inputs: Inputs, requests: Requests, results: Results) -> None:
    Q_TYPE: gl.constexpr = inputs.q.ptr.dtype.element_ty if inputs.q_fp8 is None else gl.float8e4nv
    BY_HEAD: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [0, 1])
    scores = gl.allocate_shared_memory(gl.float32, [KEY_STAGES, TILE, HEADS], BY_HEAD)
    shared = Shared(
        make_mailbox(),
        _make_stages(QUERY_STAGES, HEADS, Q_TYPE, 1),
        _make_stages(KEY_STAGES, TILE, gl.int32, 4),
        Scores(ring.make_signals(KEY_STAGES, 1), scores),
    )
    gl.warp_specialize(
        [
            (_fetch, (inputs, requests, results.tokens, results.programs, shared)),
            (_score, (inputs, requests, shared)),
            (_gather, (requests, results, shared)),
        ],
        [4, GATHER_WARPS],
        [SCORE_REGISTERS, GATHER_REGISTERS],
    )
