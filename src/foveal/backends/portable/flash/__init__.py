"""The portable back end of flash attention: Triton, for NVIDIA, AMD and the interpreter."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.flash import (
    Inputs,
    Outputs,
    Work,
    finish_rows,
    inputs_of,
    outputs_of,
    product_unit,
    put_aside,
    schedule_of,
    store_out,
    tile_start,
    what_is_aside,
    work_of,
    written_of,
)
from foveal.backends.common.flash_scheduler import Schedule, item_at, order_launches
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.scores import Rows, Scoring, finish, scale_rows, tile_scores
from foveal.backends.common.softmax import (
    FLUSH_INTERVAL,
    Softmax,
    cast_probs,
    finite_shift,
    softmax_step,
)
from foveal.backends.portable.flash.tiles import (
    Plane,
    kept_tile,
    load_plane,
    load_planes,
    planes_of,
    products_of,
)
from foveal.ops.flash import FlashAttention
from foveal.runtime.launch import Launch, Program
from foveal.runtime.sizes import cdiv
from foveal.runtime.target import Target

# The tiles of the portable kernel, as a function of the call and the device.


_FLOAT32_LAP_KEYS = 1024


class TileConfig(NamedTuple):
    rows: int
    tile: int  # keys
    warps: int
    stages: int
    waves: int = 0  # on each of an AMD processor's units; 0 leaves it to the compiler

    @property
    def options(self) -> dict[str, Any]:
        waves = {"waves_per_eu": self.waves} if self.waves else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **waves}

    def __str__(self) -> str:
        return f"{self.rows} rows x {self.tile} keys, {self.warps} warps, {self.stages} stages"


class Loop(NamedTuple):
    """Constexprs. The last two keep a long tail of small weights from being rounded away."""

    tile: Any
    starts_anew: Any  # each tile's sum starts from zero
    lap: Any  # tiles after which the total is put aside, or None


def loop_of(x: FlashAttention, target: Target, tile: int) -> Loop:
    """wgmma has no registers for a second sum. Laps cost it 10%, so only a long `k` gets them."""
    is_exact = x.q.dtype == torch.float32
    on_wgmma, lap = target.capability == 90 and not is_exact, None
    if is_exact:
        lap = tl.constexpr(_FLOAT32_LAP_KEYS // tile)
    elif on_wgmma and x.k.shape[-3] > FLUSH_INTERVAL.value:
        lap = tl.constexpr(FLUSH_INTERVAL.value // tile)
    return Loop(tl.constexpr(tile), tl.constexpr(not on_wgmma), lap)


def _largest(x: FlashAttention, target: Target) -> TileConfig:
    _, k, v = planes_of(x)
    key, value = sum(plane.width.value for plane in k), v.width.value
    is_amd, is_wide = target.platform == "hip", key > 192 or value > 128
    if target.platform == "interpreter":
        return TileConfig(64, 32, 4, 1)
    if x.q.dtype == torch.float32:  # on the vector units
        return TileConfig(
            16 if is_wide and is_amd else 32, 16, 8 if is_wide and not is_amd else 4, 1
        )
    if x.seed is not None or x.q.itemsize == 1:  # Philox and decoding take registers
        return TileConfig(
            64, 32, 8 if is_wide and not is_amd else 4, 1 if is_wide and is_amd else 2
        )
    if is_amd:  # AITER's tuning for 192/128 on gfx942, whose 64 KB have no room for a third stage
        return TileConfig(64, 32, 4, 1, 1) if is_wide else TileConfig(128, 64, 4, 2, 1)
    if is_wide and target.capability < 90:  # so that two warps share the sums of each row
        return TileConfig(64, 32, 8, 2)
    if target.shared_bytes < 128 * 1024:
        return TileConfig(64, 32, 4, 2) if key + value > 256 else TileConfig(128, 32, 8, 2)
    if is_wide:
        return TileConfig(128, 32, 8, 2)
    if target.capability == 90:  # two blocks a processor: 5% faster on an H200 than one of 128 rows
        return TileConfig(64, 64, 4, 3 if key + value <= 256 else 2)
    return TileConfig(128, 64, 8, 2)


def choose(x: FlashAttention, target: Target) -> TileConfig:
    """Blocks have half the rows where whole ones would leave processors idle, or be half empty."""
    config = _largest(x, target)
    heads, tokens = x.q.shape[-2], x.q.shape[:-2].numel()
    is_few = heads * cdiv(tokens, config.rows) < 2 * target.num_sms
    if config.rows == 128 and is_few | (tokens <= 64 * x.requests):
        return config._replace(rows=64, warps=4)
    return config


@triton.jit
def _attend_tiles(
    inputs: Inputs,
    work: Work,
    rows: Rows,
    q: tl.tuple,
    k: tl.tuple,
    v: Plane,
    sums: tl.tuple,
    tiles: tl.tuple,
    loop: Loop,
    MASKS: tl.constexpr,
) -> tuple:
    """Return `sums`, which are the softmax and the [row, column] total, after some more tiles.

    `tiles` are the first and their number, and then where they leave a gap and of how many.
    """
    TILE: tl.constexpr = loop.tile
    q_tile, key = work.q_tile, tl.arange(0, TILE)
    state, total = sums
    if tiles[1] > 0:  # a loop that may not run makes ptxas wait for each wgmma in turn
        for nth in range(tiles[1]):
            tile = tiles[0] + nth
            if MASKS:
                tile += tl.where(tile < tiles[2], 0, tiles[3])
            first = tile_start(work, tile, TILE)
            keys = load_planes(k, work.key_start, first + key, work.kv_head)
            values = load_plane(v, work.key_start, first + key, work.kv_head)
            scores = tile_scores(
                products_of(q, keys), inputs.scoring, inputs.queries, work, rows, first,
                key[None, :], TILE, MASKS,
            )  # fmt: skip
            state, probs, decay = softmax_step(
                state, scores, tl.max(scores, 1), 1, rows.exp_scale, values.dtype != tl.float32
            )
            if inputs.dropout is not None:
                place = q_tile.request, q_tile.kv_head, rows.token, first - work.keys
                probs = tl.where(kept_tile(inputs.dropout, *place, TILE), probs, 0.0)
            weights = cast_probs(probs, values.dtype)
            if loop.starts_anew:
                total = tl.fma(
                    total, decay[:, None], tl.dot(weights, values, input_precision="ieee")
                )
            else:
                total = tl.dot(weights, values, total * decay[:, None])
    return state, total


@triton.jit
def _take_query(inputs: Inputs, work: Work, planes: tl.tuple, ROWS: tl.constexpr) -> tuple:
    """Return q and its Rows. q takes the scale's sign, or else every tile would count as masked."""
    scale = inputs.scoring.softmax_scale * product_unit(inputs, work)
    sign = tl.where(scale == 0, 0.0, tl.where(scale < 0, -1.0, 1.0))
    size = tl.where(scale == 0, 1.0, tl.abs(scale))
    rows = scale_rows(
        Scoring(size, inputs.scoring.softcap, inputs.scoring.slopes, inputs.scoring.is_plain),
        inputs.queries, work, tl.arange(0, ROWS), 1.0, 1.0,
    )  # fmt: skip
    q: tl.tuple = ()
    for nth in tl.static_range(len(planes)):
        plane = load_plane(planes[nth], work.q_tile.token, rows.token, work.q_tile.kv_head)
        q = q + ((plane.to(tl.float32) * sign).to(plane.dtype),)
    return q, rows


@triton.jit
def _attend_lap(
    inputs: Inputs,
    work: Work,
    rows: Rows,
    q: tl.tuple,
    k: tl.tuple,
    v: Plane,
    sums: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    loop: Loop,
) -> tuple:
    """Masked tiles have a loop of their own: a branch between two dots spoils their layouts."""
    TILE: tl.constexpr = loop.tile
    low = tl.minimum(tl.maximum(tl.cdiv(work.keys - rows.stop, TILE), first), stop)
    plain = tl.minimum(tl.maximum((work.keys - rows.start) // TILE, low), stop) - low
    around = first, stop - first - plain, low, plain
    sums = _attend_tiles(inputs, work, rows, q, k, v, sums, around, loop, True)
    return _attend_tiles(inputs, work, rows, q, k, v, sums, (low, plain), loop, False)


@triton.jit
def flash_attention_kernel(
    inputs: Inputs,
    schedule: Schedule,
    outputs: Outputs,
    q_planes: tl.tuple,
    k: tl.tuple,
    v: Plane,
    loop: Loop,
) -> None:
    ROWS: tl.constexpr = schedule.block_m
    WIDTH: tl.constexpr = v.width
    item = item_at(schedule, tl.program_id(0))
    if item.is_live:
        work = work_of(inputs, item, loop.tile)
        q, rows = _take_query(inputs, work, q_planes, ROWS)
        TYPE: tl.constexpr = q[0].dtype
        state = Softmax(tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS, 1], tl.float32))
        sums, column = (state, tl.zeros([ROWS, WIDTH], tl.float32)), tl.arange(0, WIDTH)
        if loop.lap is None:
            sums = _attend_lap(inputs, work, rows, q, k, v, sums, work.first, work.stop, loop)
        else:
            for first in range(work.first, work.stop, loop.lap):
                before, stop = sums[0], tl.minimum(first + loop.lap, work.stop)
                norm = finish(before, rows, TYPE)[0]
                if first > work.first:
                    at = rows.token + opaque_zero(first), column
                    put_aside(outputs, work.q_tile, at, sums[1], norm)
                    tl.debug_barrier()
                    total = sums[1] - what_is_aside(outputs, work.q_tile, at, norm, 1.0)
                    sums = Softmax(before.row_max, tl.zeros_like(before.row_sum)), total
                sums = _attend_lap(inputs, work, rows, q, k, v, sums, first, stop, loop)
                if first > work.first:
                    at = rows.token + opaque_zero(stop), column
                    decay = tl.exp2(
                        (before.row_max - finite_shift(sums[0].row_max)) * rows.exp_scale
                    )
                    total = sums[1] + what_is_aside(outputs, work.q_tile, at, norm, decay)
                    sums = (
                        Softmax(sums[0].row_max, sums[0].row_sum + before.row_sum * decay[:, None]),
                        total,
                    )
                    tl.debug_barrier()
        state, total = sums
        norm, log2_sum = finish(state, rows, TYPE)
        total *= finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)[:, None]
        store_out(outputs, work.q_tile, rows.token, column, total)


def flash_attention(x: FlashAttention, target: Target) -> Program:
    if not x.q.numel():
        return Program(())
    config = choose(x, target)
    schedule = schedule_of(x, config.rows, 2 * target.num_sms)
    loop = loop_of(x, target, config.tile)
    arguments = inputs_of(x, config.rows), schedule, outputs_of(x), *planes_of(x), loop
    attend = Launch(flash_attention_kernel, schedule.most_items, arguments, config.options)
    launches = *order_launches(schedule, {}, written_of(x)), attend
    return Program(launches, schedule.scratch_bytes, config.__str__)
