"""The producer warpgroup of both MLA kernels, and the loading of Q into shared memory.

The producer finds the CTA's segments, sends each to the two consumers, and copies its KV tiles
into a pipeline of stages in shared memory. One tile serves as both K and V, because MLA's values
are the latent part of its keys. The copies are cp.async and not TMA, since cp.async can gather rows
from any pages or slots, and fills absent rows with zeros.

DeepSeek-V4's keys have 448 codes and then the RoPE part. Widths must be powers of two, so at
BLOCK_M 16 its stages and its Q tiles are those of DeepSeek-V3.2's records, with the last 64 latent
columns unused. At larger BLOCK_M its records go through the producer's registers, and arrive as
bfloat16 (widening.py).

A Q tile takes one of three routes to become an operand of wgmma:

    "staged"  The producer copies it ahead of the keys, and the QK consumer converts it. This route
              starts soonest, and BLOCK_M 16 has the shared memory for it.
    "copied"  The QK consumer copies it into place with cp.async, and there converts a 16-bit Q that
              meets quantised keys.
    "loaded"  The QK consumer loads and converts it 16 rows at a time, which needs no alignment.

FP8 keys are decoded to float16, so a bfloat16 Q is converted to float16 too, with a power-of-two
descale for each row.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from foveal.backends.common.codec import fp16_descale, widen_query
from foveal.backends.common.mla import Gate, MlaInputs, page_scales_at, query_rows, rope_rows
from foveal.backends.common.paged_kv import (
    Requests,
    flag_bad_pages,
    has_key,
    head_rows,
    is_listed,
    key_rows,
    opaque_zero,
    table_entry,
    tile_pages,
)
from foveal.backends.common.ptx import (
    pdl_launch_dependents,
    pdl_wait,
    per_thread,
    prefetch,
)
from foveal.backends.common.scheduler import Partition, Segment, next_segment
from foveal.backends.common.scores import QTile, Queries
from foveal.backends.hopper import dequant, pipeline
from foveal.backends.hopper.dequant import permuted_columns, query_as_keys
from foveal.backends.hopper.mla import widening
from foveal.backends.hopper.pipeline import (
    Channel,
    async_load,
    barrier,
    copy_layout,
    copy_range,
    copy_rows,
    is_short,
    make_channel,
    make_rows,
    reinterpret,
)
from foveal.backends.hopper.segments import WORDS, send_end, send_segment
from foveal.backends.hopper.split_kv import (
    find_own_work_range,
    prefetch_indices,
    prefetch_slots,
    wait_for_inputs,
)

BLOCK_N = gl.constexpr(64)
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_CONVERT_ROWS = gl.constexpr(16)  # rows of Q that are converted at a time
_SLAB = gl.constexpr(64)  # a slab is this many 16-bit columns, contiguous in shared memory
# This takes the larger magnitudes of two bfloat16 pairs, and leaves their signs arbitrary.
_LARGER = gl.constexpr("max.xorsign.abs.bf16x2 $0, $1, $2;")
_LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class MlaKernelConfig(NamedTuple):
    """The options of either kernel. They are plain values on the host, and constexprs in it."""

    num_stages: Any  # KV tiles in shared memory
    in_flight: Any  # the most KV tiles that are being copied at once
    num_slices: Any  # head-dim slices of a KV tile, each with its own pipeline
    q_route: Any  # "staged", "copied" or "loaded"
    qk_in_fp8: Any  # Q K^T runs on the FP8 tensor cores
    reuses_rope: Any  # a tile's probabilities overwrite its RoPE part
    qk_registers: Any  # of each thread
    pv_registers: Any
    has_room: Any  # the registers leave room for a CTA of the merge on the same SM
    prefetches_table: Any  # into the L2 cache, ahead of the lookups
    score_stages: Any  # of a transposed `Q K^T`, as in transposed_qk.py; otherwise 0


class KvStages(NamedTuple):
    """The stages of KV tiles in shared memory, as `[stage, key, column]`.

    The latent and the RoPE part are apart, because widths must be powers of two. 16-bit values keep
    their type, and quantised codes are packed in int32 words. An optional field is a tuple, which
    is empty if the format or the op has no use for it.
    """

    # Each pipeline guards an equal slice of the latent part. The last also guards any RoPE part.
    pipes: Any
    latent: Any
    rope: Any  # optional
    scales: Any  # optional: a record's scales, or MXFP4's factors for the latent and the RoPE part
    descales: Any  # optional: MXFP4's descales, [stage, key]
    slots: Any  # optional: sparse MLA's table entries, [stage, entry], from `_copy_slots`


class Produced(NamedTuple):
    """All that the producer passes to the consumers."""

    segments: Channel
    q_staging: Any  # from `make_q_staging`
    kv: KvStages


class SharedQ(NamedTuple):
    """A Q tile in shared memory. Index its parts with `opaque_zero`, so no address is hoisted."""

    parts: Any  # [1, row, column]: the latent part, and any RoPE part
    descales: Any  # [row]: those of a conversion to float16, which the QK consumer may overwrite


@gluon.jit
def make_produced(inputs: MlaInputs, requests: Requests, config: MlaKernelConfig) -> Produced:
    """Allocate the producer's buffers and pipelines. The PV consumer releases the KV stages.

    A stage is full once the copies of all 128 producer threads have landed. One more arrival
    follows what the producer stores itself: MXFP4's scales, or widened keys.
    """
    FORMAT: gl.constexpr = inputs.cache.format
    STAGES: gl.constexpr = config.num_stages
    TYPE: gl.constexpr = FORMAT.matmul_type if FORMAT.is_half else gl.int32
    PACK: gl.constexpr = 1 if FORMAT.is_half else FORMAT.codes_per_word
    GROUP: gl.constexpr = FORMAT.scale_group
    rope: gl.tuple = ()
    scales: gl.tuple = ()
    descales: gl.tuple = ()
    slots: gl.tuple = ()
    ARRIVALS: gl.constexpr = 128 if inputs.cache.stored is None else 129
    first = pipeline.make_pipeline(STAGES, ARRIVALS + FORMAT.scales_apart, 1)
    pipes: gl.tuple = (first,)
    if config.num_slices == 2:
        pipes = first, pipeline.make_pipeline(STAGES, ARRIVALS, 1)
    if FORMAT.rope_in_bf16:
        rope = (make_rows(STAGES, BLOCK_N, inputs.rope_dim, gl.bfloat16),)
    elif inputs.rope_dim:
        rope = (make_rows(STAGES, BLOCK_N, inputs.rope_dim // PACK, TYPE),)
    if FORMAT.record_latent:
        SCALE: gl.constexpr = gl.float32 if FORMAT.scales_in_row else gl.uint8
        scales = (_make_scales(STAGES, inputs.rank // GROUP, SCALE, [1, 0]),)
    if FORMAT.scales_apart:
        descales = (gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_N], _UNSWIZZLED),)
        scales = (_make_scales(STAGES, inputs.rank // GROUP, gl.bfloat16, [0, 1]),)
        if inputs.rope_dim:
            scales = scales + (_make_scales(STAGES, inputs.rope_dim // GROUP, gl.bfloat16, [0, 1]),)
    if requests.pool is not None:
        slots = (gl.allocate_shared_memory(gl.int32, [STAGES, 2 * BLOCK_N], _UNSWIZZLED),)
    latent = make_rows(STAGES, BLOCK_N, inputs.rank // PACK, TYPE)
    kv = KvStages(pipes, latent, rope, scales, descales, slots)
    return Produced(make_channel(WORDS, 2), make_q_staging(inputs, config.q_route), kv)


@gluon.jit
def _make_scales(
    STAGES: gl.constexpr, COUNT: gl.constexpr, TYPE: gl.constexpr, ORDER: gl.constexpr
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, ORDER)
    return gl.allocate_shared_memory(TYPE, [STAGES, BLOCK_N, COUNT], LAYOUT)


@gluon.jit
def make_q_staging(inputs: MlaInputs, ROUTE: gl.constexpr) -> tuple:
    """Allocate a pipeline and its stages' parts for the "staged" route, or else nothing."""
    TYPE: gl.constexpr = inputs.q.ptr.dtype.element_ty
    staging: gl.tuple = ()
    if ROUTE == "staged":
        staging = pipeline.make_pipeline(2, 128, 1), make_rows(2, _CONVERT_ROWS, inputs.rank, TYPE)
        if inputs.rope_dim:
            staging = staging + (make_rows(2, _CONVERT_ROWS, inputs.rope_dim, TYPE),)
    return staging


@gluon.jit
def make_shared_q(inputs: MlaInputs, BLOCK_M: gl.constexpr, AS_FP8: gl.constexpr) -> SharedQ:
    """Allocate the Q tile. Each part has the type in which that part of K is multiplied."""
    WIDENED: gl.constexpr = inputs.cache.format.matmul_type
    TYPE: gl.constexpr = gl.float8e4nv if AS_FP8 else WIDENED
    LATENT: gl.constexpr = gl.float16 if inputs.cache.format.record_latent else TYPE
    latent = make_rows(1, BLOCK_M, inputs.rank, LATENT)
    parts: gl.tuple = (latent,)
    if inputs.rope_dim:
        parts = latent, make_rows(1, BLOCK_M, inputs.rope_dim, TYPE)
    descales = gl.allocate_shared_memory(gl.float32, [BLOCK_M], _UNSWIZZLED)
    return SharedQ(parts, descales)


@gluon.jit
def is_shut(gate: Gate) -> gl.tensor:
    pdl_wait()
    return gl.load(gate.word) != gate.runs_on


# The producer.


@gluon.jit
def producer(
    inputs: MlaInputs,
    partition: Partition,
    tokens: gl.tensor,
    produced: Produced,
    config: MlaKernelConfig,
) -> None:
    """Run the producer warpgroup.

    Only this warpgroup waits for the previous kernel (PDL). That is safe because no consumer
    touches global memory before it has received a message. A first pass over shared prefixes has
    waited already, in `has_no_groups`.
    """
    if partition.requests.pool is not None:
        row = gl.program_id(0).to(gl.int64) * tokens // partition.ctas
        prefetch_slots(partition.requests, row.to(gl.int32))
    elif partition.queries.pass_over != "groups":
        prefetch_indices(partition.requests, partition.ctas)
    _prefetch_likely_q(inputs, partition, tokens)
    if inputs.cache.format.scale_per_tensor:
        prefetch(inputs.cache.scale)
    if partition.queries.pass_over != "groups":
        wait_for_inputs(partition, FENCES=True)
    cursor = find_own_work_range(partition, config.has_room).cursor
    segments, step = 0, 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        if inputs.cache.stored is None:
            pages = _look_up_pages(partition.requests, segment, segment.first)
        else:
            pages = widening.look_up_slots(partition.requests, segment, segment.first)
        send_segment(produced.segments, segments, segment)
        _produce_q(inputs, partition.queries, segment.q_tile, produced.q_staging, segments)
        # A lookup that goes to memory stalls the copies, so the next row is prefetched.
        if partition.requests.pool is not None:
            prefetch_slots(partition.requests, cursor.request)
        if inputs.cache.stored is None:
            step = _copy_tiles(
                inputs, partition.requests, segment, pages, produced.kv, step, config
            )
        else:
            step = widening.widen_tiles(
                inputs.cache, partition.requests, segment, pages, produced.kv.pipes,
                (produced.kv.latent, produced.kv.slots[0]), step,
            )  # fmt: skip
        segments += 1
    pdl_launch_dependents()  # not sooner: the merge's launch slows a kernel that is starting
    send_end(produced.segments, segments)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _copy_tiles(
    inputs: MlaInputs,
    requests: Requests,
    segment: Segment,
    next_pages: gl.tuple,
    kv: KvStages,
    step: gl.tensor,
    config: MlaKernelConfig,
) -> gl.tensor:
    """Copy a segment's KV tiles, the first of which is in `next_pages`. Return the next step."""
    for tile in range(segment.first, segment.stop):
        pages, next_pages = next_pages, _look_up_pages(requests, segment, tile + 1)
        _copy_kv_tile(inputs, requests, segment, tile, pages, kv, step, config)
        flag_bad_pages(requests, pages[1])
        if config.prefetches_table:
            _prefetch_table(requests, segment, tile)
        step += 1
    return step


@gluon.jit
def _prefetch_likely_q(inputs: MlaInputs, partition: Partition, tokens: gl.tensor) -> None:
    """Prefetch into L2 the token of Q that lies as far into the batch as this CTA into the grid.

    The work range is not known yet, so this is a guess. In a small batch it covers every token.
    """
    LAST: gl.constexpr = inputs.rank + inputs.rope_dim * (inputs.q_rope is None) - 1
    line = gl.arange(0, 256, _LINE)
    token = gl.program_id(0).to(gl.int64) * tokens // partition.ctas
    rows = head_rows(inputs.q, token, gl.minimum(line // 16, partition.queries.group.value - 1))
    prefetch(rows + gl.minimum(line % 16 * 64, LAST))


@gluon.jit
def _produce_q(
    inputs: MlaInputs, queries: Queries, q_tile: QTile, staging: gl.tuple, step: gl.tensor
) -> None:
    """Do the producer's share of loading a Q tile: stage it, or else prefetch it into L2.

    The first segment gets no prefetch, because the QK consumer is not behind the producer yet. Nor
    does a group of requests, whose rows take two lookups to find.
    """
    if len(staging):
        stage = pipeline.producer_acquire(staging[0], step)
        _copy_q(inputs, queries, q_tile, staging[1:], stage)
        pipeline.producer_commit(staging[0], stage)
    elif queries.pass_over != "groups" and step > 0:
        line = gl.arange(0, 128, _LINE) + opaque_zero(step)
        for first in range(0, queries.block_m, 16):
            latent, rope, live = query_rows(inputs, queries, q_tile, first + line // 8)
            prefetch(gl.where(live, latent + line % 8 * (inputs.rank // 8), inputs.q.ptr))
            if inputs.rope_dim:
                prefetch(gl.where(live, rope + line % 8 * (inputs.rope_dim // 8), inputs.q.ptr))


@gluon.jit
def _copy_q(
    inputs: MlaInputs, queries: Queries, q_tile: QTile, parts: gl.tuple, stage: gl.tensor
) -> None:
    """Start the copies of a Q tile's parts from global memory, unconverted."""
    for nth in gl.static_range(len(parts)):
        row = copy_range(queries.block_m, is_short(parts[nth].type))
        # An opaque zero stops the compiler from holding the rows' offsets between segments.
        if queries.block_m > _CONVERT_ROWS:
            row += opaque_zero(stage)
        rows = query_rows(inputs, queries, q_tile, row)
        copy_rows(parts[nth].index(stage), rows[nth], rows[2])


@gluon.jit
def _look_up_pages(requests: Requests, segment: Segment, tile: gl.tensor) -> tuple:
    """Return the page of each key of a tile, in the layouts for copying long and short rows."""
    first = tile * BLOCK_N
    if requests.table is not None and requests.page_size % BLOCK_N == 0:
        first = per_thread(first)
    start, keys, low = segment.start, segment.keys, segment.low
    return (
        tile_pages(requests, start, keys, first, copy_range(BLOCK_N, False), low),
        tile_pages(requests, start, keys, first, copy_range(BLOCK_N, True), low),
    )


@gluon.jit
def _prefetch_table(requests: Requests, segment: Segment, tile: gl.tensor) -> None:
    """Every eight KV tiles, prefetch into L2 the table's entries for sixteen later ones.

    With small pages, each lookup would otherwise go to memory, and queue behind the keys.
    """
    if (tile - segment.first) % 8 == 0:
        position = gl.minimum((tile + 2) * BLOCK_N + 8 * gl.arange(0, 128, _LINE), segment.keys - 1)
        nth = gl.maximum(position, 0).to(gl.uint32) // requests.page_size
        prefetch(table_entry(requests, segment.start, nth))


@gluon.jit
def _copy_kv_tile(
    inputs: MlaInputs,
    requests: Requests,
    segment: Segment,
    tile: gl.tensor,
    pages: gl.tuple,
    kv: KvStages,
    step: gl.tensor,
    config: MlaKernelConfig,
) -> None:
    """Start the copies of one KV tile, once its stage is free and few enough are in flight."""
    kv_head = segment.q_tile.kv_head
    at = tile * BLOCK_N + copy_range(BLOCK_N, False), tile * BLOCK_N + copy_range(BLOCK_N, True)
    if requests.extra is not None:  # A position only chooses the cache, which is one for the tile.
        at = tile * BLOCK_N, tile * BLOCK_N
    live = (
        has_key(requests, pages[0], at[0], segment.keys, segment.low),
        has_key(requests, pages[1], at[1], segment.keys, segment.low),
    )
    latent = key_rows(inputs.cache.data, requests, pages[0], at[0], kv_head, inputs.cache.extra)
    if inputs.rope_dim:
        FORM: gl.constexpr = 1 if is_short(kv.rope[0].type) else 0
        rope = rope_rows(inputs.cache, requests, pages[FORM], at[FORM], kv_head)
    if inputs.cache.format.is_paged_record:
        # An address takes a division here. A thread finds two, and gets its others by shuffles.
        records = key_rows(
            inputs.cache.data, requests, pages[1], at[1], kv_head, inputs.cache.extra
        )
        scales = records + page_scales_at(requests, pages[1], at[1], inputs.cache.format)
        address = gl.where(live[1], records.to(gl.int64), 0)
        address = gl.convert_layout(address, latent.type.layout)
        latent, live = gl.multiple_of(address.to(latent.dtype), 16), (address != 0, live[1])
        rope = latent + inputs.cache.rope_at
    if inputs.cache.format.scales_apart:
        scales = _load_scales(inputs, requests, segment, tile, pages, kv)
    if config.in_flight < config.num_stages:
        if step >= config.in_flight:
            pipeline.consumer_wait(kv.pipes[0], step - config.in_flight)
    for nth in gl.static_range(len(kv.pipes)):
        stage = pipeline.producer_acquire(kv.pipes[nth], step)
        copy_rows(
            latent_slice(kv, stage, nth),
            latent + nth * inputs.cache.rope_at // len(kv.pipes),
            live[0],
            inputs.cache.format.record_latent,
        )
        if nth == len(kv.pipes) - 1 and inputs.rope_dim:
            copy_rows(kv.rope[0].index(stage), rope, live[FORM])
        if inputs.cache.format.scales_in_row:
            records = key_rows(
                inputs.cache.data, requests, pages[1], at[1], kv_head, inputs.cache.extra
            )
            copy_rows(kv.scales[0].index(stage), records + inputs.rank, live[1])
        elif inputs.cache.format.is_paged_record:
            copy_rows(kv.scales[0].index(stage), gl.multiple_of(scales, 8), live[1])
        if nth == 0 and len(kv.slots):
            _copy_slots(requests, segment, tile, kv.slots[0].index(stage))
        pipeline.producer_commit(kv.pipes[nth], stage)
    if inputs.cache.format.scales_apart:
        factors, descale = dequant.split_scales(scales)
        for part in gl.static_range(len(factors)):
            kv.scales[part].index(stage).store(factors[part])
        kv.descales[0].index(stage).store(descale)
        pipeline.arrive(kv.pipes[0].full, stage)


@gluon.jit
def _load_scales(
    inputs: MlaInputs,
    requests: Requests,
    segment: Segment,
    tile: gl.tensor,
    pages: gl.tuple,
    kv: KvStages,
) -> tuple:
    """Load a tile's MXFP4 scales into registers. Their rows lack cp.async's alignment."""
    BY_GROUP: gl.constexpr = gl.SliceLayout(0, copy_layout(BLOCK_N, True, 32))
    at = tile * BLOCK_N + opaque_zero(tile) + copy_range(BLOCK_N, True)
    rows = key_rows(inputs.cache.scale, requests, pages[1], at, segment.q_tile.kv_head)[:, None]
    found: gl.tuple = ()
    for part in gl.static_range(len(kv.scales)):
        group = part * kv.scales[0].shape[2] + gl.arange(0, kv.scales[part].shape[2], BY_GROUP)
        live = has_key(requests, pages[1], at, segment.keys, segment.low)
        found = found + (gl.load(rows + group[None, :], live[:, None], 0),)
    return found


@gluon.jit
def _copy_slots(
    requests: Requests, segment: Segment, tile: gl.tensor, slots: gl.shared_memory_descriptor
) -> None:
    """Copy a tile's entries of sparse MLA's table into its stage, for the QK consumer's mask.

    That consumer does not load them itself, since its fences would wait for a load from global
    memory. The spare 64 threads copy the entries of the third tile from here, only so that
    `_look_up_pages` finds them in L1.
    """
    nth = gl.arange(0, 2 * BLOCK_N, gl.BlockedLayout([1], [32], [4], [0]))
    at = tile * BLOCK_N + nth + 2 * (nth & BLOCK_N)
    pointers = table_entry(requests, segment.start, at)
    async_load(
        slots, pointers, is_listed(requests, at, segment.keys, segment.low), cache_modifier=".ca"
    )


# What the consumers call.


@gluon.jit
def latent_slice(kv: KvStages, stage: gl.tensor, NTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """Return the slice of a tile's latent columns that pipeline NTH guards."""
    COLUMNS: gl.constexpr = kv.latent.shape[2] // len(kv.pipes)
    return kv.latent.index(stage).slice(NTH * COLUMNS, COLUMNS, 1)


@gluon.jit
def descale_keys(x: gl.tensor, kv: KvStages, stage: gl.tensor, KEY_AXIS: gl.constexpr) -> gl.tensor:
    """Multiply scores or probabilities by each key's descale, if the format has one."""
    if len(kv.descales):
        descale = kv.descales[0].index(stage).load(gl.SliceLayout(1 - KEY_AXIS, x.type.layout))
        x = (x.to(gl.float32) * gl.expand_dims(descale, 1 - KEY_AXIS)).to(x.dtype)
    return x


@gluon.jit
def is_selected(
    requests: Requests,
    kv: KvStages,
    stage: gl.tensor,
    segment: Segment,
    tile: gl.tensor,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """Return which of COUNT entries of a full stage, from FIRST on, select a key in sparse MLA."""
    slots = kv.slots[0].index(stage).slice(FIRST, COUNT).load(LAYOUT)
    key = gl.arange(FIRST, FIRST + COUNT, LAYOUT)
    first = tile * BLOCK_N
    has_entry = is_listed(requests, key, segment.keys - first, segment.low - first)
    return has_key(requests, slots, first, 0) & has_entry


@gluon.jit
def load_q(
    inputs: MlaInputs,
    queries: Queries,
    q_tile: QTile,
    staging: gl.tuple,
    step: gl.tensor,
    q_smem: SharedQ,
    ROUTE: gl.constexpr,
    BY_ROW: gl.constexpr,
) -> gl.tensor:
    """Do the QK consumer's share of loading a Q tile. Return its rows' descales in BY_ROW."""
    COLUMNS: gl.constexpr = permuted_columns(inputs.cache.format)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, COLUMNS], [4, 8], [4, 1], [1, 0])
    zero = opaque_zero(step)
    raw: gl.tuple = ()
    if ROUTE == "staged":
        stage = pipeline.consumer_wait(staging[0], step)
        for nth in gl.static_range(len(q_smem.parts)):
            raw = raw + (staging[1 + nth].index(stage).load(LAYOUT),)
        _convert_q(inputs, raw, q_smem, zero, 0)
        fence_async_shared()
        pipeline.consumer_release(staging[0], stage)
    elif ROUTE == "copied":
        _copy_q(inputs, queries, q_tile, q_smem.parts, zero)
        async_copy.commit_group()
        async_copy.wait_group(0)
        if not inputs.cache.format.is_half and q_smem.parts[0].dtype.primitive_bitwidth == 16:
            barrier()
            _convert_q_in_place(inputs, q_smem, zero)
        fence_async_shared()
        barrier()
    else:
        for first in gl.static_range(0, queries.block_m, _CONVERT_ROWS):
            row = zero + gl.arange(first, first + _CONVERT_ROWS, gl.SliceLayout(1, LAYOUT))
            rows, raw = query_rows(inputs, queries, q_tile, row[:, None]), ()
            for nth in gl.static_range(len(q_smem.parts)):
                column = gl.arange(0, q_smem.parts[nth].shape[2], gl.SliceLayout(0, LAYOUT))
                raw = raw + (gl.load(rows[nth] + column[None, :], rows[2], 0),)
            _convert_q(inputs, raw, q_smem, zero, first)
        fence_async_shared()
        barrier()
    if inputs.q.ptr.dtype.element_ty == gl.bfloat16 and q_smem.parts[0].dtype == gl.float16:
        descale = q_smem.descales.load(BY_ROW)
    else:
        descale = gl.full(q_smem.descales.shape, 1.0, gl.float32, BY_ROW)
    return descale


@gluon.jit
def _convert_q(
    inputs: MlaInputs, raw: gl.tuple, q_smem: SharedQ, zero: gl.tensor, FIRST: gl.constexpr
) -> None:
    """Convert 16 rows of Q from registers, and store them in the Q tile from row FIRST on."""
    parts: gl.tuple = ()
    for nth in gl.static_range(len(raw)):
        part = raw[nth]
        if inputs.q_fp8 == "e4m3fn":
            part = part.to(gl.float8e4nv, bitcast=True).to(gl.float16)
        parts = parts + (part,)
    parts, descale = widen_query(parts, inputs.q_fp8, q_smem.parts[0].dtype)
    for nth in gl.static_range(len(parts)):
        part = query_as_keys(inputs.cache.format, parts[nth], q_smem.parts[nth].dtype)
        q_smem.parts[nth].index(zero).slice(FIRST, _CONVERT_ROWS).store(part)
    if len(descale.shape):
        q_smem.descales.slice(FIRST, _CONVERT_ROWS).store(descale)


@gluon.jit
def _convert_q_in_place(inputs: MlaInputs, q_smem: SharedQ, zero: gl.tensor) -> None:
    """Convert a 16-bit Q tile where it lies in shared memory.

    This route waits for global memory once, where the "loaded" route waits for every 16 rows.
    """
    BLOCK_M: gl.constexpr = q_smem.descales.shape[0]
    RAW: gl.constexpr = inputs.q.ptr.dtype.element_ty
    EACH: gl.constexpr = 32 if BLOCK_M == 64 else permuted_columns(inputs.cache.format)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, EACH], [EACH // 2, _SLAB // EACH], [4, 1], [1, 0])
    HAS_DESCALES: gl.constexpr = RAW.is_bf16() and q_smem.parts[0].dtype.is_fp16()
    if HAS_DESCALES:
        largest = gl.zeros([BLOCK_M, _SLAB], gl.bfloat16, LAYOUT)
        for nth in gl.static_range(len(q_smem.parts)):
            raw = _slabs(q_smem.parts[nth], zero, RAW)
            for slab in range(raw.shape[0] + zero):
                pair = [largest, raw.index(slab).load(LAYOUT)]
                largest = gl.inline_asm_elementwise(_LARGER, "=r,r,r", pair, gl.bfloat16, True, 2)
        descale, quant_scale = fp16_descale(gl.max(gl.abs(largest.to(gl.float32)), 1))
        q_smem.descales.store(descale)
    for nth in gl.static_range(len(q_smem.parts)):
        part = q_smem.parts[nth]
        raw, converted = _slabs(part, zero, RAW), _slabs(part, zero, part.dtype)
        for slab in range(raw.shape[0] + zero):
            values = raw.index(slab).load(LAYOUT)
            if HAS_DESCALES:
                values = values.to(gl.float32) * quant_scale[:, None]
            barrier()  # two warps may hold the same rows
            converted.index(slab).store(query_as_keys(inputs.cache.format, values, part.dtype))


@gluon.jit
def _slabs(
    part: gl.shared_memory_descriptor, zero: gl.tensor, TYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """View a part of the Q tile as `[slab, row, column]` of TYPE."""
    SHAPE: gl.constexpr = [part.shape[2] // _SLAB, part.shape[1], _SLAB]
    return reinterpret(part.index(zero), TYPE, SHAPE, part.layout)
