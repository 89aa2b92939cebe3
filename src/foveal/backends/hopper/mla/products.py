"""The products of a block of query rows with a tile of keys, by one group of four warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal.backends.common.mla import Inputs
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import (
    decode_keys,
    load_keys,
    mma_layout,
    word_scales,
)
from foveal.backends.hopper.mla.fetch import TILE, Keys, in_key_units, piece_of
from foveal.backends.hopper.mla.query import Query

_CHUNK = gl.constexpr(64)  # columns of the keys that are converted at a time
_AHEAD = gl.constexpr(2)  # chunks that are loaded before they are converted


@gluon.jit
def _start_product(
    k: gl.shared_memory_descriptor,
    q: gl.shared_memory_descriptor,
    total: gl.tensor,
    ADD: gl.constexpr,
    BY_KEY: gl.constexpr,
) -> gl.tensor:
    if BY_KEY:
        total = warpgroup_mma(k, q.permute((1, 0)), total, use_acc=ADD, is_async=True)
    else:
        total = warpgroup_mma(q, k.permute((1, 0)), total, use_acc=ADD, is_async=True)
    return total


@gluon.jit
def half_products(keys: Keys, step: gl.tensor, query: Query, BY_KEY: gl.constexpr) -> gl.tensor:
    """K Q^T if BY_KEY, else Q K^T, for 16-bit keys. Their first ring must be full."""
    ROWS: gl.constexpr = query.units.shape[0]
    COLUMNS: gl.constexpr = keys.latent.shape[2] // len(keys.rings)
    stage, zero = pipeline.stage_of(keys.rings[0].full, step), opaque_zero(step)
    total = gl.zeros([TILE, ROWS], gl.float32, mma_layout(4, ROWS))
    fence_async_shared()
    for nth in gl.static_range(len(keys.rings)):
        if nth > 0:
            pipeline.consumer_wait(keys.rings[nth], step)
            fence_async_shared()
        q = query.parts[0].index(zero).slice(nth * COLUMNS, COLUMNS, 1)
        if len(keys.rope) and nth == len(keys.rings) - 1:
            rope = query.parts[1].index(zero)
            total = _start_product(keys.rope[0].index(stage), rope, total, nth > 0, BY_KEY)
            total = _start_product(piece_of(keys, stage, nth), q, total, True, BY_KEY)
        else:
            total = _start_product(piece_of(keys, stage, nth), q, total, nth > 0, BY_KEY)
    return warpgroup_mma_wait(0, deps=[total])


@gluon.jit
def fp8_operands(keys: Keys, step: gl.tensor, query: Query) -> tuple:
    """Return the parts of an FP8 query, and those of a tile of keys like them."""
    stage, zero = pipeline.stage_of(keys.rings[0].full, step), opaque_zero(step)
    q: gl.tuple = ()
    k: gl.tuple = ()
    for nth in gl.static_range(len(query.parts)):
        part, words = query.parts[nth].index(zero), ((keys.latent,) + keys.rope)[nth].index(stage)
        q, k = q + (part,), k + (pipeline.reinterpret(words, part.dtype, part.shape, part.layout),)
    return q, k


@gluon.jit
def fp8_products(keys: Keys, step: gl.tensor, query: Query) -> gl.tensor:
    """Q K^T on the FP8 tensor cores, which keep about 13 bits: so as two sums, of half the size."""
    HALF: gl.constexpr = query.parts[0].shape[2] // 2
    ROWS: gl.constexpr = query.units.shape[0]
    zeros = gl.zeros([ROWS, TILE], gl.float32, mma_layout(4, TILE, 8))
    q, k = fp8_operands(keys, step, query)
    fence_async_shared()
    low = _start_product(k[0].slice(0, HALF, 1), q[0].slice(0, HALF, 1), zeros, False, False)
    high = _start_product(k[0].slice(HALF, HALF, 1), q[0].slice(HALF, HALF, 1), zeros, False, False)
    if len(keys.rope):
        high = _start_product(k[1], q[1], high, True, False)
    low, high = warpgroup_mma_wait(0, deps=[low, high])
    return gl.convert_layout(low + high, mma_layout(4, TILE), assert_trivial=True)


@gluon.jit
def _load_chunk(
    FORMAT: gl.constexpr,
    keys: Keys,
    stage: gl.tensor,
    PART: gl.constexpr,
    NTH: gl.constexpr,
    MMA: gl.constexpr,
) -> tuple:
    """The words of a chunk, and for MXFP4 their scales."""
    WORDS: gl.constexpr = _CHUNK // FORMAT.codes_per_word
    part = ((keys.latent,) + keys.rope)[PART].index(stage)
    words = load_keys(part.slice(NTH * WORDS, WORDS, 1), MMA)
    chunk: gl.tuple = (words,)
    if FORMAT.scales_apart:
        BLOCKS: gl.constexpr = _CHUNK // FORMAT.scale_group
        scales = keys.scales[PART].index(stage).slice(NTH * BLOCKS, BLOCKS, 1)
        chunk = words, word_scales(scales, words)
    return chunk


@gluon.jit
def _coded_products(
    FORMAT: gl.constexpr, keys: Keys, stage: gl.tensor, query: Query, zero: gl.tensor
) -> gl.tensor:
    """While the tensor cores take one chunk, the next is converted and others are loaded."""
    ROWS: gl.constexpr = query.units.shape[0]
    MMA: gl.constexpr = mma_layout(4, ROWS)
    chunks: gl.tuple = ()
    q: gl.tuple = ()
    if len(keys.rope):
        chunks, q = (_load_chunk(FORMAT, keys, stage, 1, 0, MMA),), (query.parts[1].index(zero),)
    RANK: gl.constexpr = query.parts[0].shape[2]
    for first in gl.static_range(0, RANK, _CHUNK):
        q = q + (query.parts[0].index(zero).slice(first, _CHUNK, 1),)
    total = gl.zeros([TILE, ROWS], gl.float32, MMA)
    operands: gl.tuple = ()
    for nth in gl.static_range(len(q)):
        for later in gl.static_range(len(chunks), min(nth + 1 + _AHEAD, len(q))):
            chunks = chunks + (_load_chunk(FORMAT, keys, stage, 0, later - len(keys.rope), MMA),)
        operands = operands + (decode_keys(FORMAT, chunks[nth], MMA),)
        total = warpgroup_mma(
            operands[nth], q[nth].permute((1, 0)), total, use_acc=nth > 0, is_async=True
        )
        if nth > 0:
            warpgroup_mma_wait(1, deps=[operands[nth - 1]])
    return warpgroup_mma_wait(0, deps=[total, operands[len(q) - 1]])[0]


@gluon.jit
def _record_products(
    FORMAT: gl.constexpr, keys: Keys, stage: gl.tensor, query: Query, zero: gl.tensor
) -> gl.tensor:
    """A record's scales multiply its groups' products, since no 16-bit type holds its keys."""
    ROWS: gl.constexpr = query.units.shape[0]
    MMA: gl.constexpr = mma_layout(4, ROWS)
    CHUNK: gl.constexpr = _CHUNK // 2 if ROWS == 64 else _CHUNK  # two sums leave few registers
    EACH: gl.constexpr = FORMAT.scale_group // CHUNK
    COUNT: gl.constexpr = keys.scales[0].shape[2] * EACH
    zeros = gl.zeros([TILE, ROWS], gl.float32, MMA)
    fence_async_shared()
    total = _start_product(
        keys.rope[0].index(stage), query.parts[1].index(zero), zeros, False, True
    )
    part, scale = zeros, zeros
    chunks: gl.tuple = ()
    operands: gl.tuple = ()
    for nth in gl.static_range(COUNT):
        for later in gl.static_range(len(chunks), min(nth + 1 + _AHEAD, COUNT)):
            words = keys.latent.index(stage).slice(later * CHUNK // 4, CHUNK // 4, 1)
            chunks = chunks + (load_keys(words, MMA),)
        operands = operands + (decode_keys(FORMAT, (chunks[nth],), MMA),)
        if nth % EACH == 0:
            if nth == EACH:
                part, total = warpgroup_mma_wait(0, deps=[part, total, operands[nth - 1]])[:2]
            elif nth > 0:
                part = warpgroup_mma_wait(0, deps=[part, operands[nth - 1]])[0]
            if nth > 0:
                total += scale * part
            part, scale = zeros, keys.scales[0].index(stage).slice(nth // EACH, 1, 1).load(MMA)
        q = query.parts[0].index(zero).slice(nth * CHUNK, CHUNK, 1).permute((1, 0))
        part = warpgroup_mma(operands[nth], q, part, use_acc=nth % EACH > 0, is_async=True)
        if nth % EACH > 0:
            warpgroup_mma_wait(1, deps=[operands[nth - 1]])
    return total + scale * warpgroup_mma_wait(0, deps=[part, operands[COUNT - 1]])[0]


@gluon.jit
def key_products(inputs: Inputs, keys: Keys, step: gl.tensor, query: Query) -> gl.tensor:
    """K Q^T, with the rows as wgmma's N axis.

    The keys are its A operand, which may come from registers, so any codes are converted on the way
    and never stored that way.
    """
    FORMAT: gl.constexpr = inputs.cache.format
    stage, zero = pipeline.stage_of(keys.rings[0].full, step), opaque_zero(step)
    if FORMAT.is_half:
        total = half_products(keys, step, query, True)
    elif FORMAT.scales_in_row:
        total = _record_products(FORMAT, keys, stage, query, zero)
    else:
        total = _coded_products(FORMAT, keys, stage, query, zero)
    return in_key_units(total, keys, stage, 0)
