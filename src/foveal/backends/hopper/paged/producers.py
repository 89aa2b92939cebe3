"""The warps that feed the consumers of the m128 kernel, and the shared memory between them.

    scheduler       one warp, which walks the work range and sends each segment to all others
    Q producer      one warp, which gathers a Q tile's rows with `cp.async`
    K, V producers  a warp each, which loads by TMA, a page or a part of one at a time
    helper          a warpgroup, which only a kernel without TMA or with a cache of codes has

One warp runs an instruction in several nanoseconds. If it had all those jobs, a Q tile would take
it 9 us on an H100, which is six KV tiles of the consumers' time.

The helper converts FP8 or int4 to float16, from stages of codes into the consumers' stages. K is
not converted if `Q K^T` runs in FP8. Where TMA cannot read the cache, as with pages of one key, the
helper also copies it with `cp.async`. That costs a fifth of the main loop's speed.

Throughout, `step` counts the KV tiles that the CTA has been through.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
)

from foveal.backends.common.merge import leave_merge_work
from foveal.backends.common.paged import PagedInputs, mask_padding, mma_type
from foveal.backends.common.paged_kv import (
    Requests,
    flag_bad_pages,
    head_rows,
    is_page,
    key_rows,
    opaque_zero,
    page_of,
)
from foveal.backends.common.ptx import pdl_fence_and_launch, pinned, prefetch
from foveal.backends.common.results import Results
from foveal.backends.common.scheduler import (
    DECODE_ROWS,
    Partition,
    Segment,
    WorkRange,
    enter_request,
    segment_in,
)
from foveal.backends.common.scores import QTile, first_own_key, live_rows, q_token, row_coords
from foveal.backends.hopper import pipeline, warp_barriers
from foveal.backends.hopper.dequant import widen_pairs
from foveal.backends.hopper.paged.int4_tiles import (
    load_key_scales,
    look_up_keys,
    make_key_scale_buffer,
    scales_of,
    widen_int4,
)
from foveal.backends.hopper.paged.loads import (
    copy_kv_tile,
    flag_tile_pages,
    look_up_pages,
    make_kv_buffer,
    share_pages,
)
from foveal.backends.hopper.pingpong import ROWS, WARPS, Tiles
from foveal.backends.hopper.pipeline import pick, reinterpret
from foveal.backends.hopper.segments import WORDS, receive_segment, send_end, send_segment

# The merge is started, through PDL, at this step at the latest. If that waited for the end of the
# work range, a mixed batch would take 6% longer on an H200.
_PDL_STEP = gl.constexpr(8)
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


class M128Config(NamedTuple):
    """The constexprs that shape the kernel."""

    q_stages: Any
    k_stages: Any
    v_stages: Any
    code_stages: Any  # of each operand that the helper converts
    copy_bytes: Any  # the size of one `cp.async` from the cache
    copies_q: Any  # the Q producer can copy Q; otherwise the consumers load it
    q_in_registers: Any
    qk_in_fp8: Any
    is_short: Any  # the consumers run the short loop
    producer_registers: Any  # for each thread
    helper_registers: Any  # 0 without a helper


class Operand(NamedTuple):
    """The stages of K or of V."""

    tiles: Tiles  # [stage, key, column], which the consumers read
    codes: Any  # a tuple, with a buffer of codes as int16 if the helper converts them
    code_pipe: Any  # the fields of their Pipeline if TMA fills them, or else an empty tuple
    scales: Any  # a tuple, with the scales of K's tiles if they decide about Q's second term


class PagedStorage(NamedTuple):
    segments: pipeline.Channel
    q: Tiles  # [stage, row, column], with a slice for each term
    k: Operand
    v: Operand
    log2_sums: Any  # [consumer warp, row]: the LSEs of the decode path's splits


@gluon.jit
def _make_operand(
    inputs: PagedInputs,
    partition: Partition,
    config: M128Config,
    TYPE: gl.constexpr,
    IS_V: gl.constexpr,
    STAGES: gl.constexpr,
    ARRIVALS: gl.constexpr,
    at: gl.tensor,
) -> Operand:
    """A stage that TMA fills takes ARRIVALS. Without TMA, that is 0."""
    WIDTH: gl.constexpr = inputs.v_width if IS_V else inputs.width
    IS_CONVERTED: gl.constexpr = inputs.k_parts > 1 and not TYPE.is_fp8()
    PRODUCERS: gl.constexpr = 1 if IS_CONVERTED else ARRIVALS if ARRIVALS > 0 else 128
    buffer = pipeline.make_rows(STAGES, partition.block_n, WIDTH, TYPE)
    codes: gl.tuple = ()
    code_pipe: gl.tuple = ()
    if IS_CONVERTED:
        codes = (make_kv_buffer(inputs, partition, config.code_stages, IS_V),)
        if ARRIVALS > 0:
            full, empty = pipeline.make_pipeline(config.code_stages, ARRIVALS, 1)
            code_pipe = full, empty
    tiles = Tiles(pipeline.make_pipeline(STAGES, PRODUCERS, gl.num_warps(), at), (buffer,))
    scales: gl.tuple = ()
    if not IS_V and inputs.k_parts == 4 and inputs.q_terms == 1:
        scales = (make_key_scale_buffer(STAGES, partition.block_n),)
    return Operand(tiles, codes, code_pipe, scales)


@gluon.jit
def make_storage(
    inputs: PagedInputs, partition: Partition, config: M128Config, maps: gl.tuple
) -> PagedStorage:
    V_TYPE: gl.constexpr = mma_type(inputs.k.ptr.dtype)
    K_TYPE: gl.constexpr = gl.float8e4nv if config.qk_in_fp8 else V_TYPE
    BOXES: gl.constexpr = partition.block_n // maps[0].block_shape[2] if len(maps) else 0
    RECEIVERS: gl.constexpr = gl.num_warps() + 1 + len(maps) + 4 * min(config.helper_registers, 1)
    at = warp_barriers.allocate(4)
    q: gl.tuple = ()
    for _ in gl.static_range(2 if inputs.k_parts == 4 else 1):
        q = q + (
            pipeline.make_rows(config.q_stages, partition.queries.block_m, inputs.width, K_TYPE),
        )
    return PagedStorage(
        pipeline.make_channel(WORDS, RECEIVERS, at[0]),
        Tiles(pipeline.make_pipeline(config.q_stages, 1, gl.num_warps(), at[1]), q),
        _make_operand(
            inputs, partition, config, K_TYPE, False, config.k_stages, min(BOXES, 1), at[2]
        ),
        _make_operand(inputs, partition, config, V_TYPE, True, config.v_stages, BOXES, at[3]),
        gl.allocate_shared_memory(
            gl.float32, [WARPS, DECODE_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
    )


@gluon.jit
def as_pairs(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """View stages of FP8 as pairs of codes, and any others as they are."""
    if buffer.dtype.is_fp8():
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(buffer.layout.swizzle_byte_width, 16)
        found = reinterpret(
            buffer, gl.int16, [buffer.shape[0], buffer.shape[1], buffer.shape[2] // 2], LAYOUT
        )
    else:
        found = buffer
    return found


# Segments.


@gluon.jit
def scheduler(
    partition: Partition, results: Results, smem: PagedStorage, work_range: WorkRange
) -> None:
    sent, cursor = 0, work_range.cursor
    while cursor.left > 0:
        nth, request = cursor.request, enter_request(partition, cursor)
        while (cursor.left > 0) & (cursor.request == nth):
            x, cursor = segment_in(partition, cursor, request)
            send_segment(smem.segments, sent, x)
            sent += 1
    send_end(smem.segments, sent)
    if partition.small_work is not None and partition.queries.pass_over != "groups":
        leave_merge_work(partition, results, work_range)


@gluon.jit
def is_decode(inputs: PagedInputs, partition: Partition, segment: Segment) -> gl.tensor:
    """Return whether a segment takes the decode path, which does not use the Q pipeline."""
    found = segment.stop < 0
    if partition.costs is not None and inputs.k_parts < 4:
        rows = live_rows(partition.queries, segment.q_tile)
        found = (rows > 0) & (rows <= DECODE_ROWS) & (segment.stop > segment.first)
    return found


# Q.


@gluon.constexpr_function
def _part_columns(buffer: Any) -> int:
    """A stage holds all its rows for one part of the columns after another: a swizzle's width."""
    return min(buffer.shape[-1], 1024 // buffer.element_ty.primitive_bitwidth)


@gluon.jit
def _copy_piece(
    inputs: PagedInputs,
    buffer: gl.shared_memory_descriptor,
    stage: gl.tensor,
    nth: gl.tensor,
    rows: gl.tensor,
    live: gl.tensor,
    IS_V: gl.constexpr,
) -> None:
    """Start copying from the pointers `rows` to the `nth` piece of so many rows in a stage."""
    LAYOUT: gl.constexpr = rows.type.layout.parent
    COLUMNS: gl.constexpr = _part_columns(buffer.type)
    PARTS: gl.constexpr = buffer.shape[2] // COLUMNS
    PIECES: gl.constexpr = buffer.shape[1] // rows.shape[0]
    pieces = reinterpret(
        buffer, buffer.dtype, [buffer.shape[0] * PARTS * PIECES, rows.shape[0], COLUMNS],
        buffer.layout,
    )  # fmt: skip
    for part in gl.static_range(PARTS):
        column = part * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        pipeline.async_load(
            pieces.index((stage * PARTS + part) * PIECES + nth),
            rows.to(gl.pointer_type(buffer.dtype))[:, None] + column,
            mask_padding(inputs, live[:, None], column, buffer.shape[2], IS_V),
            cache_modifier=".cg",
        )


@gluon.jit
def _wait_for_pieces() -> None:
    """Wait until this warp's copies have landed, and wgmma can read them."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()


@gluon.jit
def _piece_range(ROWS: gl.constexpr, TYPE: gl.constexpr) -> gl.tensor:
    """Return arange(ROWS) in the layout that `_copy_piece` wants."""
    EACH: gl.constexpr = 128 // TYPE.primitive_bitwidth
    return gl.arange(
        0, ROWS, gl.SliceLayout(1, gl.BlockedLayout([1, EACH], [8, 4], [1, 1], [1, 0]))
    )


@gluon.jit
def _q_rows(inputs: PagedInputs, partition: Partition, q_tile: QTile, row: gl.tensor) -> tuple:
    token, head, live = row_coords(partition.queries, q_tile, pinned(row))
    return head_rows(inputs.q, q_token(partition.queries, q_tile, token), head), live


@gluon.jit
def q_producer(
    inputs: PagedInputs, partition: Partition, smem: PagedStorage, config: M128Config
) -> None:
    """Copy each Q tile. Without `copies_q` the consumers load it, and this keeps them in step."""
    buffer = smem.q.slices[0]
    received, q_step = 0, 0
    segment = receive_segment(smem.segments, received)
    while segment.chunks > 0:
        if (segment.stop > segment.first) & ~is_decode(inputs, partition, segment):
            count = gl.minimum(live_rows(partition.queries, segment.q_tile), buffer.shape[1])
            if config.q_stages == 1 and not config.q_in_registers:  # the stage is released late
                for first in range(0, count, 32):
                    row = gl.minimum(first + gl.arange(0, 32, _LANES), count - 1)
                    start = _q_rows(inputs, partition, segment.q_tile, row)[0]
                    for line in gl.static_range(0, inputs.head_dim, _part_columns(buffer.type)):
                        prefetch(start + line)
            stage = pipeline.producer_acquire(smem.q.pipe, q_step)
            if config.copies_q:
                for nth in range(gl.cdiv(count, ROWS) * (ROWS // 32)):
                    own = nth * 32 + gl.arange(0, 32, _LANES)  # a lane finds one row's address
                    piece = nth * 32 + _piece_range(32, buffer.dtype)
                    rows = _q_rows(inputs, partition, segment.q_tile, own)[0]
                    rows = gl.multiple_of(gl.convert_layout(rows, piece.type.layout), 16)
                    _copy_piece(inputs, buffer, stage, nth, rows, piece < count, False)
                _wait_for_pieces()
            pipeline.arrive(smem.q.pipe.full, stage)
            q_step += 1
        received += 1
        segment = receive_segment(smem.segments, received)


# K and V by TMA. Their maps are [page, KV head, key, column], and no box crosses a page.
#
# A box that the Q tile does not need gets the page -1, and so zeros. A page may hold NaN after a
# request's last key, and before its window. In K the mask hides that, but in V it would survive a
# probability of zero. So such a box of V is copied with `cp.async`, which can leave out rows.
# Int4 has no code for NaN, and the helper gives such rows a scale of zero.


@gluon.jit
def _look_up_boxes(
    requests: Requests, segment: Segment, first: gl.tensor, BOX: gl.constexpr
) -> gl.tensor:
    """Return the pages of 32 boxes, from position `first` on."""
    position = first + BOX * gl.arange(0, 32, _LANES)
    return page_of(requests, segment.start, position, position < segment.keys)


@gluon.jit
def _needed_pages(
    requests: Requests, segment: Segment, first: gl.tensor, pages: gl.tensor, BOX: gl.constexpr
) -> gl.tensor:
    position = first + BOX * gl.arange(0, 32, _LANES)
    is_needed = (position + BOX > segment.low) & (position < segment.keys)
    flag_bad_pages(requests, pages, is_needed)
    return gl.where(is_needed & is_page(requests, pages), pages, -1)


@gluon.jit
def _copy_cut_box(
    inputs: PagedInputs,
    requests: Requests,
    segment: Segment,
    buffer: gl.shared_memory_descriptor,
    stage: gl.tensor,
    page: gl.tensor,
    first: gl.tensor,
    BOX: gl.constexpr,
) -> None:
    """Copy the box of V at position `first`, and wait for it."""
    for some in range(first, first + BOX + opaque_zero(first), 16):
        position = some + pinned(_piece_range(16, buffer.dtype))
        rows = key_rows(inputs.v, requests, page, position, segment.q_tile.kv_head)
        live = (position >= segment.low) & (position < segment.keys)
        _copy_piece(inputs, buffer, stage, some % buffer.shape[1] // 16, rows, live, True)
    _wait_for_pieces()


@gluon.jit
def _load_box(
    source: tma.tensor_descriptor,
    requests: Requests,
    buffer: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    at: gl.tuple,
    nth: gl.tensor,
    page: gl.tensor,
) -> None:
    """Issue the loads of a KV tile's `nth` box. `at` is the tile's stage, KV head and position."""
    BOX: gl.constexpr = source.block_shape[2]
    COLUMNS: gl.constexpr = source.block_shape[3]
    BOXES: gl.constexpr = buffer.shape[1] // BOX
    PARTS: gl.constexpr = buffer.shape[2] // _part_columns(buffer.type)
    boxes = reinterpret(
        buffer, source.dtype, [buffer.shape[0] * PARTS * BOXES, 1, 1, BOX, COLUMNS], source.layout
    )
    key = ((at[2] + nth * BOX).to(gl.uint32) % requests.page_size).to(gl.int32)
    for part in gl.static_range(PARTS):
        box = boxes.index((at[0] * PARTS + part) * BOXES + nth)
        pipeline.tma_load(source, [page, at[1], key, part * COLUMNS], full, box)


@gluon.jit
def _load_tile(
    inputs: PagedInputs,
    partition: Partition,
    segment: Segment,
    source: tma.tensor_descriptor,
    operand: Operand,
    pages: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    IS_V: gl.constexpr,
) -> None:
    """Acquire a stage, and issue its loads. `pages` are those of 32 boxes, among them the tile's.

    A stage of V takes an arrival for each box, since a cut box brings no bytes by TMA.
    """
    BOX: gl.constexpr = source.block_shape[2]
    BOXES: gl.constexpr = partition.block_n // BOX
    WIDTH: gl.constexpr = inputs.v_width if IS_V else inputs.width
    PARTS: gl.constexpr = inputs.v_parts if IS_V else inputs.k_parts
    BOX_BYTES: gl.constexpr = BOX * WIDTH * 2 // PARTS
    if len(operand.code_pipe):
        pipe = pipeline.Pipeline(operand.code_pipe[0], operand.code_pipe[1])
    else:
        pipe = operand.tiles.pipe
    buffer, first = (operand.codes + operand.tiles.slices)[0], tile * partition.block_n
    own = first_own_key(partition.queries, segment)
    lane = gl.arange(0, 32, _LANES) - (tile - segment.first) * BOXES % 32
    stage = pipeline.producer_acquire(pipe, step)
    full, at = pipe.full.index(stage), (stage, segment.q_tile.kv_head, first)
    if IS_V and PARTS < 4 and (first < own) | (first + partition.block_n > segment.keys):
        for nth in range(BOXES + opaque_zero(step)):
            page, start = pick(pages, lane, nth), first + nth * BOX
            if ((start < own) | (start + BOX > segment.keys)) & (page >= 0):
                _copy_cut_box(inputs, partition.requests, segment, buffer, stage, page, start, BOX)
                pipeline.arrive(pipe.full, stage)
            else:
                mbarrier.expect(full, BOX_BYTES)
                _load_box(source, partition.requests, buffer, full, at, nth, page)
    else:
        mbarrier.expect(full, BOXES * BOX_BYTES)
        if IS_V and BOXES > 1:
            mbarrier.arrive(full, count=BOXES - 1)
        for each in gl.static_range(BOXES):  # as a loop, a box takes 0.1 us
            _load_box(source, partition.requests, buffer, full, at, each, pick(pages, lane, each))


@gluon.jit
def tma_producer(
    inputs: PagedInputs,
    partition: Partition,
    smem: PagedStorage,
    maps: gl.tuple,
    IS_V: gl.constexpr,
) -> None:
    """Load K or V. Each lane looks up the page of one box, up to 64 boxes ahead."""
    if len(maps):
        BLOCK_N: gl.constexpr = partition.block_n
        BOX: gl.constexpr = maps[0].block_shape[2]
        TILES: gl.constexpr = 32 * BOX // BLOCK_N
        received, step = 0, 0
        segment = receive_segment(smem.segments, received)
        while segment.chunks > 0:
            ahead = _look_up_boxes(partition.requests, segment, segment.first * BLOCK_N, BOX)
            pages = ahead
            for tile in range(segment.first, segment.stop):
                if (tile - segment.first) % TILES == 0:
                    pages = _needed_pages(partition.requests, segment, tile * BLOCK_N, ahead, BOX)
                    ahead = _look_up_boxes(
                        partition.requests, segment, (tile + TILES) * BLOCK_N, BOX
                    )
                operand = (smem.k, smem.v)[IS_V]
                _load_tile(inputs, partition, segment, maps[IS_V], operand, pages, tile, step, IS_V)
                if not IS_V and step == _PDL_STEP:
                    pdl_fence_and_launch()
                step += 1
            received += 1
            segment = receive_segment(smem.segments, received)
        if not IS_V and step <= _PDL_STEP:
            pdl_fence_and_launch()


# The helper.


@gluon.jit
def _convert(operand: Operand, step: gl.tensor, scales: gl.tuple, IS_V: gl.constexpr) -> None:
    """Convert the step's codes into the consumers' stage, and make that stage full.

    `scales` are the step's results of `load_key_scales`.
    """
    if len(operand.codes):
        tiles = operand.tiles
        BLOCK_N: gl.constexpr = tiles.slices[0].shape[1]
        WIDTH: gl.constexpr = tiles.slices[0].shape[2]
        KEYS: gl.constexpr = 4096 // WIDTH  # that are converted while as many more are loaded
        LANES: gl.constexpr = min(WIDTH // 8, 16)  # that share a key, without bank conflicts
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [32 // LANES, LANES], [4, 1], [1, 0])
        code_stage = step & 1
        if len(operand.code_pipe):
            code_stage = pipeline.wait(operand.code_pipe[0], step)
        source = operand.codes[0].index(code_stage)
        if 4 * source.shape[1] == WIDTH:
            stage = pipeline.producer_acquire(tiles.pipe, step)
            if len(operand.scales):
                operand.scales[0].index(stage).store(scales[0])
            widen_int4(source, tiles.slices[0].index(stage), scales[len(scales) - 1 if IS_V else 0])
        else:
            ahead = source.slice(0, KEYS).load(LAYOUT)
            stage = pipeline.producer_acquire(tiles.pipe, step)
            for first in gl.static_range(0, BLOCK_N, KEYS):
                pairs = ahead
                if first + KEYS < BLOCK_N:
                    ahead = source.slice(first + KEYS, KEYS).load(LAYOUT)
                tiles.slices[0].index(stage).slice(first, KEYS).store(widen_pairs(pairs))
        fence_async_shared()
        pipeline.arrive(tiles.pipe.full, stage)
        if len(operand.code_pipe):
            mbarrier.arrive(operand.code_pipe[1].index(code_stage))


@gluon.jit
def _convert_segments(inputs: PagedInputs, partition: Partition, smem: PagedStorage) -> None:
    """Any scales are loaded a KV tile ahead, and their pages are looked up one further."""
    views = scales_of(inputs)
    received, step = 0, 0
    segment = receive_segment(smem.segments, received)
    while segment.chunks > 0:
        pages = look_up_keys(views, partition, segment, segment.first)
        ahead = load_key_scales(views, partition, segment, segment.first, pages)
        pages = look_up_keys(views, partition, segment, segment.first + 1)
        for tile in range(segment.first, segment.stop):
            scales, ahead = ahead, load_key_scales(views, partition, segment, tile + 1, pages)
            pages = look_up_keys(views, partition, segment, tile + 2)
            _convert(smem.k, step, scales, False)
            _convert(smem.v, step, scales, True)
            step += 1
        received += 1
        segment = receive_segment(smem.segments, received)


@gluon.jit
def _copy_tile(
    inputs: PagedInputs,
    requests: Requests,
    segment: Segment,
    smem: PagedStorage,
    like: gl.shared_memory_descriptor,
    tile: gl.tensor,
    pages: gl.tensor,
    scales: gl.tuple,
    step: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """Start copying a KV tile. With codes, also convert the one before, which has `scales`."""
    operands = smem.k, smem.v
    for nth in gl.static_range(2):
        stage = step & 1
        if not len(operands[nth].codes):
            stage = pipeline.producer_acquire(operands[nth].tiles.pipe, step)
        copy_kv_tile(
            inputs, nth, requests, segment,
            as_pairs((operands[nth].codes + operands[nth].tiles.slices)[0]), like, stage, tile,
            pages, BYTES,
        )  # fmt: skip
        if not len(operands[nth].codes):
            pipeline.producer_commit(operands[nth].tiles.pipe, stage)
        async_copy.commit_group()
        if len(operands[nth].codes):
            async_copy.wait_group(2)
            if tile > segment.first:
                _convert(operands[nth], step - 1, scales, nth)


@gluon.jit
def _copy_segments(
    inputs: PagedInputs, partition: Partition, smem: PagedStorage, BYTES: gl.constexpr
) -> None:
    narrower = (smem.k, smem.v)[0 if inputs.k_parts > inputs.v_parts else 1]
    like, views = as_pairs((narrower.codes + narrower.tiles.slices)[0]), scales_of(inputs)
    received, step = 0, 0
    segment = receive_segment(smem.segments, received)
    while segment.chunks > 0:
        ahead = look_up_pages(partition.requests, segment, like, segment.first, BYTES, True)
        key_pages = look_up_keys(views, partition, segment, segment.first)
        scales = load_key_scales(views, partition, segment, segment.first, key_pages)
        for tile in range(segment.first, segment.stop):
            flag_tile_pages(partition.requests, segment, like, tile, ahead, BYTES, True)
            pages = share_pages(partition.requests, like, ahead, BYTES)
            ahead = look_up_pages(partition.requests, segment, like, tile + 1, BYTES, True)
            key_pages = look_up_keys(views, partition, segment, tile)
            _copy_tile(
                inputs, partition.requests, segment, smem, like, tile, pages, scales, step, BYTES
            )
            scales = load_key_scales(views, partition, segment, tile, key_pages)
            if step == _PDL_STEP:
                pdl_fence_and_launch()
            step += 1
        if len(smem.v.codes):
            if segment.stop > segment.first:
                async_copy.wait_group(0)
                _convert(smem.k, step - 1, scales, False)
                _convert(smem.v, step - 1, scales, True)
        received += 1
        segment = receive_segment(smem.segments, received)
    pdl_fence_and_launch()
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def helper(
    inputs: PagedInputs, partition: Partition, smem: PagedStorage, config: M128Config
) -> None:
    if len(smem.v.code_pipe):
        _convert_segments(inputs, partition, smem)
    else:
        _copy_segments(inputs, partition, smem, config.copy_bytes)
