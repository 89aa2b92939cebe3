"""The indexer's logits on Hopper for decodes over paged keys, which memory bounds.

As in the portable row kernel, a CTA takes one split of one row's keys. The keys are wgmma's M axis,
and the row's heads its N axis. A CTA is one warpgroup, which loads a page's KV tiles by TMA, and
six share an SM. Keys outside the row's range are loaded too, but their logits are not stored.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from foveal.backends.common.indexer import (
    LogitsInputs,
    LogitsOutput,
    RowRanges,
    load_weights,
    relu,
    request_of,
    store_logits,
)
from foveal.backends.common.paged_kv import head_rows, is_page, key_rows, page_of
from foveal.backends.common.ptx import pdl_wait
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import mma_layout
from foveal.backends.hopper.lazy_softmax import as_rows, thread_sums
from foveal.backends.portable.indexer import (
    ROW_BLOCK_N,
    SET_ROWS,
    RowCtas,
    find_split,
    report_bad_pages,
)

_BLOCK_N, _STAGES = gl.constexpr(ROW_BLOCK_N), gl.constexpr(3)


class Stages(NamedTuple):
    keys: Any  # [stage, 1, key, head dim]
    scales: Any  # [stage, key]
    full: Any


@gluon.jit
def _load_tile(
    inputs: LogitsInputs,
    source: tma.tensor_descriptor,
    stages: Stages,
    stage: gl.tensor,
    page: gl.tensor,
    tile: gl.tensor,
) -> None:
    """Start loading a KV tile and its scales. A load into registers would stall the loop."""
    full, first = stages.full.index(stage), tile * _BLOCK_N
    at = (first.to(gl.uint32) % inputs.requests.page_size).to(gl.int32)
    mbarrier.expect(full, source.block_type.nbytes)
    pipeline.tma_load(source, [page, at, 0], full, stages.keys.index(stage))
    key = gl.arange(0, _BLOCK_N, gl.BlockedLayout([1], [32], [4], [0]))
    pointers = key_rows(inputs.scales, inputs.requests, page, first, page * 0) + inputs.scales_at
    pipeline.async_load(
        stages.scales.index(stage), pointers + key * inputs.scales.stride[1],
        is_page(inputs.requests, page) & (key >= 0),
    )  # fmt: skip
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _load_q(inputs: LogitsInputs, row: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    LANES: gl.constexpr = inputs.head_dim // 16
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [32 // LANES, LANES], [4, 1], [1, 0])
    head = gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, inputs.head_dim, gl.SliceLayout(0, LAYOUT))[None, :]
    codes = gl.load(head_rows(inputs.q, row, head) + column, head < inputs.heads, 0)
    return codes.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def hopper_row_logits_kernel(
    inputs: LogitsInputs,
    ranges: RowRanges,
    logits: LogitsOutput,
    row_ctas: RowCtas,
    source: tma.tensor_descriptor,
    HEADS: gl.constexpr,
) -> None:
    """`source` describes the keys as [page, key, head dim]. HEADS is a power of two."""
    MMA: gl.constexpr = mma_layout(4, HEADS, 8)
    q = pipeline.make_rows(1, HEADS, inputs.head_dim, source.dtype).index(0)
    stages = Stages(
        gl.allocate_shared_memory(
            source.dtype, [_STAGES, 1, _BLOCK_N, inputs.head_dim], source.layout
        ),
        gl.allocate_shared_memory(
            gl.float32, [_STAGES, _BLOCK_N], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
        pipeline.make_mbarriers(_STAGES, 1 + 128),
    )
    fence_async_shared()
    pdl_wait()
    nth = gl.arange(0, SET_ROWS, gl.BlockedLayout([SET_ROWS // 32], [32], [4], [0]))
    row, start, end, low, high = find_split(ranges, row_ctas, nth, _BLOCK_N)
    if high > low:
        request = request_of(ranges, row, (ranges.first + row) // inputs.tokens)
        pages: gl.tuple = ()
        for ahead in gl.static_range(_STAGES):
            at = (low + ahead) * _BLOCK_N
            pages = pages + (page_of(inputs.requests, request, at, low + ahead < high),)
        codes = _load_q(inputs, ranges.first + row, HEADS)
        head = gl.arange(0, HEADS, gl.SliceLayout(0, MMA))
        weights = load_weights(inputs, ranges.first + row, head, head < inputs.heads)
        for ahead in gl.static_range(_STAGES):
            if low + ahead < high:
                _load_tile(inputs, source, stages, ahead, pages[ahead], low + ahead)
        q.store(codes)
        fence_async_shared()
        iota = gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))
        has_fault = report_bad_pages(inputs, logits, request, (start, end), iota)
        weights = gl.where(has_fault, float("nan"), weights)
        key = gl.arange(0, _BLOCK_N, gl.SliceLayout(1, MMA))
        pipeline.barrier()
        for tile in range(low, high):
            later = tile + _STAGES
            page = page_of(inputs.requests, request, later * _BLOCK_N, later < high)
            stage = pipeline.wait(stages.full, tile - low)
            keys = pipeline.reinterpret(
                stages.keys.index(stage), source.dtype, [_BLOCK_N, inputs.head_dim], q.layout
            )
            scales = stages.scales.index(stage).load(key.type.layout)
            zeros = gl.zeros([_BLOCK_N, HEADS], gl.float32, MMA)
            products = warpgroup_mma(keys, q.permute((1, 0)), zeros, use_acc=False)
            pipeline.barrier()
            if later < high:
                _load_tile(inputs, source, stages, stage, page, later)
            acc = as_rows(gl.sum(thread_sums(relu(products) * weights[None, :]), 1), products)
            store_logits(logits, row, (start, end), tile * _BLOCK_N, key, acc * scales, False)
