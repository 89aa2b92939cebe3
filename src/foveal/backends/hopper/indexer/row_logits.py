"""The indexer's logits on Hopper for decodes over paged keys, which memory bounds.

As in the portable row kernel, a CTA takes one split of one row's keys. The keys are wgmma's M axis,
and the row's heads its N axis. A CTA is one warpgroup, which loads a page's KV tiles by TMA, and
six share an SM. Keys outside the row's range are loaded too, but their logits are not stored.
"""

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
    relu,
    request_of,
    store_logits,
)
from foveal.backends.common.paged_kv import head_rows, is_page, page_of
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


@gluon.jit
def _load_keys(
    inputs: LogitsInputs,
    source: tma.tensor_descriptor,
    keys: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    page: gl.tensor,
    tile: gl.tensor,
    is_live: gl.tensor,
) -> None:
    key = ((tile * _BLOCK_N).to(gl.uint32) % inputs.requests.page_size).to(gl.int32)
    mbarrier.expect(full, source.block_type.nbytes, is_live)
    pipeline.tma_load(source, [page, key, 0], full, keys, is_live)


@gluon.jit
def _tile_scales(
    inputs: LogitsInputs, page: gl.tensor, tile: gl.tensor, key: gl.tensor, is_live: gl.tensor
) -> gl.tensor:
    is_live &= is_page(inputs.requests, page)
    return load_scales(inputs, page, tile * _BLOCK_N + key, is_live & (key >= 0))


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
    boxes = gl.allocate_shared_memory(
        source.dtype, [_STAGES, 1, _BLOCK_N, inputs.head_dim], source.layout
    )
    full = pipeline.make_mbarriers(_STAGES, 1)
    fence_async_shared()
    pdl_wait()
    nth = gl.arange(0, SET_ROWS, gl.BlockedLayout([SET_ROWS // 32], [32], [4], [0]))
    row, start, end, low, high = find_split(ranges, row_ctas, nth, _BLOCK_N)
    if high > low:
        request = request_of(ranges, row, (ranges.first + row) // inputs.tokens)
        pages: gl.tuple = ()  # those of the stages, and the next
        for ahead in gl.static_range(_STAGES + 1):
            at = (low + ahead) * _BLOCK_N
            pages = pages + (page_of(inputs.requests, request, at, low + ahead < high),)
        codes = _load_q(inputs, ranges.first + row, HEADS)
        head = gl.arange(0, HEADS, gl.SliceLayout(0, MMA))
        weights = load_weights(inputs, ranges.first + row, head, head < inputs.heads)
        for ahead in gl.static_range(_STAGES):
            _load_keys(
                inputs, source, boxes.index(ahead), full.index(ahead), pages[ahead], low + ahead,
                low + ahead < high,
            )  # fmt: skip
        key = gl.arange(0, _BLOCK_N, gl.SliceLayout(1, MMA))
        next_scales = _tile_scales(inputs, pages[0], low, key, low < high)
        q.store(codes)
        fence_async_shared()
        iota = gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))
        has_fault = report_bad_pages(inputs, logits, request, (start, end), iota)
        weights = gl.where(has_fault, float("nan"), weights)
        pipeline.barrier()
        for tile in range(low, high):
            scales, later = next_scales, tile + _STAGES
            next_scales = _tile_scales(inputs, pages[1], tile + 1, key, tile + 1 < high)
            page = page_of(inputs.requests, request, (later + 1) * _BLOCK_N, later + 1 < high)
            stage = pipeline.wait(full, tile - low)
            keys = pipeline.reinterpret(
                boxes.index(stage), source.dtype, [_BLOCK_N, inputs.head_dim], q.layout
            )
            zeros = gl.zeros([_BLOCK_N, HEADS], gl.float32, MMA)
            products = warpgroup_mma(keys, q.permute((1, 0)), zeros, use_acc=False)
            pipeline.barrier()
            _load_keys(
                inputs, source, boxes.index(stage), full.index(stage), pages[_STAGES], later,
                later < high,
            )  # fmt: skip
            acc = as_rows(gl.sum(thread_sums(relu(products) * weights[None, :]), 1), products)
            store_logits(logits, row, (start, end), tile * _BLOCK_N, key, acc * scales, False)
            pages = pages[1:] + (page,)
