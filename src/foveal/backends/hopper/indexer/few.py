"""The logits of few heads, which their stores bound.

A program keeps a block's queries in shared memory, and takes a short run of keys. Several programs
share a processor, so that some are storing while others wait for their inputs.

The products are in float16, for the reason that `LEAST_FP8_HEADS` gives.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from foveal.backends.common.indexer import Inputs, Logits, Ranges, load_scales, relu
from foveal.backends.common.paged_kv import divide, opaque_zero
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import (
    as_operand,
    decode_fp8_keys,
    key_order,
    load_keys,
    mma_layout,
)
from foveal.backends.hopper.indexer.parts import HEADS, ROWS, block_ranges, head_weights, store_tile
from foveal.backends.hopper.lazy_softmax import by_row
from foveal.backends.hopper.pipeline import barrier, make_rows, reinterpret, tma_load, tma_store
from foveal.runtime.arguments import Divisor

TILE, RUN = gl.constexpr(64), gl.constexpr(256)  # keys


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def _bits(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return gl.where(low < high, (1 << high) - (1 << low), 0)


@gluon.jit
def _lowest(bits: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [bits & -bits], gl.int32, True, 1)


@gluon.jit
def _tiles(start: gl.tensor, end: gl.tensor) -> tuple:
    """Words with a bit for each tile of the run that some row sees, and that is not whole."""
    low, high = gl.minimum(gl.maximum(start, 0), RUN), gl.minimum(gl.maximum(end, 0), RUN)
    seen = gl.where(low < high, _bits(low // TILE, gl.cdiv(high, TILE)), 0)
    cut = ~_bits(gl.cdiv(low, TILE), high // TILE)
    return gl.reduce(seen, 0, _either), gl.reduce(cut, 0, _either)


@gluon.jit
def _request(
    source: tma.tensor_descriptor,
    keys: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    first: gl.tensor,
    left: gl.tensor,
    MORE_BYTES: gl.constexpr = 0,
) -> gl.tensor:
    """Have the lowest of the tiles that are `left` copied, if there is one. Return the others."""
    mbarrier.expect(full, TILE * keys.shape[1] + MORE_BYTES, left != 0)
    tma_load(source, [first + _lowest(left) * TILE, 0], full, keys, left != 0)
    return left & (left - 1)


@gluon.jit
def _widen_keys(codes: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> None:
    """Each 16 columns in the order in which `decode_keys` has those of the queries."""
    SIZE: gl.constexpr = keys.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [512 // SIZE, SIZE // 16], [4, 1], [1, 0])
    keys.store(key_order(codes.load(LAYOUT).to(gl.float16), 4))
    fence_async_shared()
    barrier()


@gluon.jit
def _products(q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> gl.tensor:
    """[row, key], for a head's box of queries."""
    SIZE: gl.constexpr = keys.shape[1]
    MMA: gl.constexpr = mma_layout(4, TILE)
    words = reinterpret(q, gl.int32, [ROWS, SIZE // 4], gl.NVMMASharedLayout(SIZE, 32))
    rows = as_operand(decode_fp8_keys(load_keys(words, MMA)), MMA)
    zeros = gl.zeros([ROWS, TILE], gl.float32, MMA)
    return warpgroup_mma(rows, keys.permute((1, 0)), zeros, use_acc=False)


@gluon.jit
def _sum_heads(
    q: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    weights: gl.tuple,
    zero: gl.tensor,
) -> gl.tensor:
    total = relu(_products(q.index(zero), keys))
    total *= by_row(weights[0], total)
    COUNT: gl.constexpr = q.shape[0]
    for nth in gl.static_range(1, COUNT):
        products = _products(q.index(zero + nth), keys)
        total = gl.fma(relu(products), by_row(weights[nth], total), total)
    return total


@gluon.jit
def few_logits_kernel(
    inputs: Inputs, ranges: Ranges, logits: Logits, maps: gl.tuple, runs: Divisor
) -> None:
    """`maps` are of q as [head, row, column], of the keys, and perhaps of the logits."""
    block, run = divide(gl.program_id(0), runs)
    first_row, first = block * ROWS, run * RUN
    pdl_wait()
    pdl_launch_dependents()
    start, end = block_ranges(ranges, first_row)
    weights: gl.tuple = ()
    for head in gl.static_range(0, inputs.heads, HEADS):
        weights = weights + head_weights(inputs, ranges, first_row, head)
    key = first + gl.arange(0, RUN, gl.BlockedLayout([1], [32], [4], [0]))
    loaded = load_scales(inputs, key, key, key < ranges.columns)
    seen, cut = _tiles(start - first, end - first)
    if seen != 0:
        TYPE: gl.constexpr = maps[0].dtype
        q = gl.allocate_shared_memory(TYPE, [inputs.heads, 1, ROWS, inputs.size], maps[0].layout)
        keys = gl.allocate_shared_memory(TYPE, [2, TILE, inputs.size], maps[1].layout)
        wide = make_rows(1, TILE, inputs.size, gl.float16)
        scales = gl.allocate_shared_memory(gl.float32, [RUN], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        if len(maps) > 2:
            staged = gl.allocate_shared_memory(gl.float32, [ROWS, TILE], maps[2].layout)
        full = pipeline.make_mbarriers(2, 1)  # the queries come with the first tile
        fence_async_shared()
        Q_BYTES: gl.constexpr = inputs.heads * ROWS * inputs.size
        left = _request(maps[1], keys.index(0), full.index(0), first, seen, Q_BYTES)
        for head in gl.static_range(inputs.heads):
            tma_load(maps[0], [head, ranges.first + first_row, 0], full.index(0), q.index(head))
        left = _request(maps[1], keys.index(1), full.index(1), first, left)
        scales.store(loaded)
        by_tile, step = reinterpret(scales, gl.float32, [RUN // TILE, TILE], scales.layout), 0
        barrier()
        while seen != 0:
            tile, stage, zero = _lowest(seen), pipeline.wait(full, step), opaque_zero(step)
            _widen_keys(keys.index(stage), wide.index(zero))
            left = _request(maps[1], keys.index(stage), full.index(stage), first, left)
            total = _sum_heads(q, wide.index(zero), weights, zero)
            total *= by_tile.index(tile).load(gl.SliceLayout(0, total.type.layout))[None, :]
            if len(maps) > 2:
                tma.store_wait(0)
            barrier()
            at, is_whole = gl.multiple_of(first + tile * TILE, TILE), (cut >> tile) & 1 == 0
            if len(maps) == 2:
                store_tile(ranges, logits, first_row + zero, at, total, is_whole)
            elif is_whole:
                staged.store(total)
                fence_async_shared()
                barrier()
                tma_store(maps[2], [first_row, at], staged)
            else:
                store_tile(ranges, logits, first_row + zero, at, total, False)
            seen, step = seen & (seen - 1), step + 1
        if len(maps) > 2:
            tma.store_wait(0)
