"""MLA decode in Triton, for NVIDIA, AMD and the interpreter.

The cache is loaded as int16, two codes an element, and split into even and odd columns just before
the dots. With 16-bit elements the compiler pipelines the loads and transposes the values with
ldmatrix; with 8-bit ones it does neither, and the kernel takes twice as long.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foveal._runtime.arguments import is_vectorizable
from foveal._runtime.launch import Launch, Program
from foveal._runtime.target import Target
from foveal._tile.codec import decode_fp8, decode_fp8_pairs, half_unit
from foveal._tile.locate import Requests, head_rows, key_rows, tile_pages
from foveal._tile.ptx import release_next_kernel, wait_for_previous_kernel
from foveal._tile.softmax import Softmax, softmax_finish, softmax_step
from foveal.mla.operands import HEADS, RANK, ROPE, Inputs, Operands, kernel_arguments, score_scale
from foveal.split.merge import early_start, merge_launch
from foveal.split.partials import Results, out_factor, scratch_bytes, store_lse, store_out
from foveal.split.partition import MAX_PROGRAMS, SCAN, find_run, next_segment


class Tiles(NamedTuple):
    keys: int
    num_warps: int
    num_stages: int  # one more than the tiles in shared memory
    per_processor: int  # programs


def decode_tiles(target: Target, load: str) -> Tiles:
    """Only the first rung has been timed. The others are chosen to fit their targets' registers."""
    if load == "native" and target.shared_bytes >= 227 * 1024:
        # H200, 256 x 8192: 350 us. One program of 8 warps: 430 with 128 keys, 510 with 64.
        return Tiles(keys=64, num_warps=4, num_stages=3, per_processor=2)
    if load == "bytes":
        return Tiles(keys=16, num_warps=4, num_stages=2, per_processor=1)
    if target.platform == "cuda":
        return Tiles(keys=64, num_warps=8, num_stages=3, per_processor=1)
    return Tiles(keys=32, num_warps=4, num_stages=2, per_processor=1)


@triton.jit
def _load_query(inputs: Inputs, row: tl.tensor) -> tuple:
    """Return the even and odd columns of both parts in float16, and each head's unit."""
    rows = head_rows(inputs.q, row, tl.arange(0, HEADS))[:, None]
    latent = tl.load(rows + tl.arange(0, RANK)[None, :], row >= 0, 0)
    rope = tl.load(rows + RANK + tl.arange(0, ROPE)[None, :], row >= 0, 0)
    unit = tl.full([HEADS], 1.0, tl.float32)
    if inputs.q_fp8 is not None:
        latent, rope = decode_fp8(latent, inputs.q_fp8), decode_fp8(rope, inputs.q_fp8)
    elif latent.dtype == tl.bfloat16:
        latent, rope = latent.to(tl.float32), rope.to(tl.float32)
        unit, per_unit = half_unit(tl.maximum(tl.max(tl.abs(latent), 1), tl.max(tl.abs(rope), 1)))
        latent, rope = latent * per_unit[:, None], rope * per_unit[:, None]
    latent_even, latent_odd = tl.split(latent.to(tl.float16).reshape(HEADS, RANK // 2, 2))
    rope_even, rope_odd = tl.split(rope.to(tl.float16).reshape(HEADS, ROPE // 2, 2))
    return (latent_even, latent_odd, rope_even, rope_odd), unit


@triton.jit
def _load_keys(
    rows: tl.tensor, live: tl.tensor, COLUMNS: tl.constexpr, FP8: tl.constexpr, LOAD: tl.constexpr
) -> tuple:
    """Even and odd columns in float16. Rows that are not live are zeros, never a stale NaN."""
    pair = tl.arange(0, COLUMNS // 2)[None, :]
    if LOAD == "bytes":
        even = decode_fp8(tl.load(rows[:, None] + 2 * pair, live[:, None], 0), FP8)
        odd = decode_fp8(tl.load(rows[:, None] + 2 * pair + 1, live[:, None], 0), FP8)
    else:
        pairs = tl.load(rows.to(tl.pointer_type(tl.int16))[:, None] + pair, live[:, None], 0)
        even, odd = decode_fp8_pairs(pairs, FP8, LOAD == "native")
    return even, odd


@triton.jit
def mla_decode_kernel(
    inputs: Inputs,
    requests: Requests,
    results: Results,
    TILE: tl.constexpr,
    LOAD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if EARLY:
        wait_for_previous_kernel()
        release_next_kernel()
    common_scale, value_scale = score_scale(inputs), tl.load(results.scale)
    key, head = tl.arange(0, TILE), tl.arange(0, HEADS)
    cursor, _ = find_run(requests, tl.arange(0, SCAN), tl.program_id(0), results.programs, TILE)
    while cursor.left > 0:
        segment, cursor = next_segment(requests, cursor, TILE)
        upcoming = tile_pages(requests, segment.start, segment.keys, segment.first * TILE, key)
        q, unit = _load_query(inputs, segment.row)
        scale = (unit * common_scale)[:, None]
        state = Softmax(
            tl.full([HEADS], -float("inf"), tl.float32), tl.zeros([HEADS, TILE], tl.float32)
        )
        even, odd = (
            tl.zeros([HEADS, RANK // 2], tl.float32),
            tl.zeros([HEADS, RANK // 2], tl.float32),
        )
        for tile in range(segment.first, segment.stop):
            # Looked up a tile ahead, or the pipeliner gives the lookup half of its stages.
            page, first = upcoming, tl.cast(tile, tl.int32) * TILE
            upcoming = tile_pages(requests, segment.start, segment.keys, first + TILE, key)
            position = first + key
            rows, live = key_rows(inputs.kv, requests, page, position), position < segment.keys
            k_even, k_odd = _load_keys(rows, live, RANK, inputs.kv_fp8, LOAD)
            rope_even, rope_odd = _load_keys(rows + RANK, live, ROPE, inputs.kv_fp8, LOAD)
            products = tl.dot(q[2], rope_even.T, tl.dot(q[3], rope_odd.T))
            products = tl.dot(q[0], k_even.T, tl.dot(q[1], k_odd.T, products))
            scores = tl.where(live[None, :], products * scale, -float("inf"))
            state, weights, decay = softmax_step(state, scores, 1)
            # Tensor cores truncate as they accumulate, so each tile's sum starts from zero.
            even = tl.fma(even, decay[:, None], tl.dot(weights, k_even))
            odd = tl.fma(odd, decay[:, None], tl.dot(weights, k_odd))
        norm, log2_sum = softmax_finish(state, 1)
        factor = (norm * out_factor(segment, value_scale))[:, None]
        total = tl.join(even * factor, odd * factor).reshape(HEADS, RANK)
        store_out(results, segment, head, tl.arange(0, RANK), total)
        store_lse(results, segment, head, log2_sum)


def program(x: Operands, target: Target) -> Program:
    load = "pairs" if is_vectorizable(x.kv) else "bytes"
    if load == "pairs" and target.capability >= 89 and x.kv.dtype == torch.float8_e4m3fn:
        load = "native"
    tiles, early = decode_tiles(target, load), early_start(target)
    programs = min(target.processors * tiles.per_processor, MAX_PROGRAMS.value)
    inputs, requests, results = kernel_arguments(x, programs)
    arguments = inputs, requests, results, *map(tl.constexpr, (tiles.keys, load, bool(early)))
    options = {"num_warps": tiles.num_warps, "num_stages": tiles.num_stages, **early}
    attend = Launch(mla_decode_kernel, programs, arguments, options)
    merge = merge_launch(requests, results, tiles.keys, target)
    return Program((attend, merge), scratch_bytes(results), f"{programs} programs, {tiles}")
