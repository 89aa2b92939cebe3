"""The portable flash attention kernel: Triton, for NVIDIA, AMD and the interpreter.

It follows FlashAttention-2. Each CTA takes one work tile, keeps its Q tile, and loops over KV tiles
with an online softmax, while Triton pipelines the loads. FP8 is decoded to float16 as it is loaded.

Triton's tensors have power-of-two widths, so Q and K are held as one or two head-dim slices, such
as 128 and 64 of 192. The backward pass shares the loaders of those slices, and the dropout mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.codec import decode_fp8
from foveal.backends.common.flash import (
    Dropout,
    FlashInputs,
    FlashOutputs,
    FlashWork,
    finish_rows,
    flush_acc,
    heads_view,
    inputs_of,
    key_slices,
    load_flushed,
    outputs_of,
    qk_descale,
    request_rows,
    schedule_of,
    store_out,
    tile_start,
    work_of,
    written_of,
)
from foveal.backends.common.flash_scheduler import FlashSchedule, prepare_launches, tile_info_at
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.scores import Rows, Scoring, finish, scale_rows, tile_scores
from foveal.backends.common.softmax import (
    FLUSH_INTERVAL,
    Softmax,
    cast_probs,
    finite_shift,
    softmax_step,
)
from foveal.formats import MAX_HEAD_SIZE
from foveal.ops.flash import DROPOUT_LEVELS, FlashAttention
from foveal.runtime.arguments import View
from foveal.runtime.launch import Launch, Program
from foveal.runtime.sizes import cdiv, next_power_of_2
from foveal.runtime.target import Target

_MIN_DOT_WIDTH = 16  # the fewest columns that tl.dot takes


class HeadSlice(NamedTuple):
    """A head-dim slice of a tensor. All fields but the first are constexprs."""

    view: Any
    first: Any  # the first column
    size: Any
    width: Any  # the size, padded to a power of two
    is_fnuz: Any  # which FP8 it is, if the view is of bytes


def slice_of(view: View, first: int, size: int, is_fnuz: bool = False) -> HeadSlice:
    width = max(next_power_of_2(size), _MIN_DOT_WIDTH)
    return HeadSlice(view, *map(tl.constexpr, (first, size, width, is_fnuz)))


def slices_of(x: FlashAttention) -> tuple[tuple[HeadSlice, ...], tuple[HeadSlice, ...], HeadSlice]:
    """Return the slices of Q, the matching slices of K, and the one slice of V."""
    fnuz, columns = x.q.dtype == torch.float8_e4m3fnuz, key_slices(x)
    return (
        tuple(slice_of(heads_view(x, "q"), at, size, fnuz) for _, _, at, size in columns),
        tuple(slice_of(heads_view(x, name), at, size, fnuz) for name, at, _, size in columns),
        slice_of(heads_view(x, "v"), 0, x.v.shape[-1], fnuz),
    )


@triton.jit
def load_slice(part: HeadSlice, start: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Load [token, column], with zeros for negative tokens and padding. FP8 becomes float16."""
    PADDED_DIM: tl.constexpr = part.width
    column, live = tl.arange(0, PADDED_DIM)[None, :], token[:, None] >= 0
    if part.size < PADDED_DIM:
        live &= column < part.size
    pointers = request_rows(part.view, start, token[:, None], head) + (part.first + column)
    found = tl.load(pointers, live, 0)
    if found.dtype == tl.uint8:
        found = decode_fp8(found, "e4m3fnuz" if part.is_fnuz else "e4m3fn")
    return found


@triton.jit
def load_slices(slices: tl.tuple, start: tl.tensor, token: tl.tensor, head: tl.tensor) -> tuple:
    found: tl.tuple = ()
    for nth in tl.static_range(len(slices)):
        found = found + (load_slice(slices[nth], start, token, head),)
    return found


@triton.jit
def products_of(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Return `a @ b.T`, summed over one or two slices. Float32 is not rounded to TF32."""
    products = tl.dot(a[0], b[0].T, input_precision="ieee")
    if len(a) > 1:
        products = tl.dot(a[1], b[1].T, products, input_precision="ieee")
    return products


# The dropout mask. It depends only on the seed and the coordinates, so all tile configs and the
# backward pass agree on it.
#
# One call of Philox-4x32-10 decides eight neighbouring keys, with 16 bits for each. Its counter is
# (key // 8, token, head, request). Keys are counted from the request's end, as KV tiles are.

_LEVELS = tl.constexpr(DROPOUT_LEVELS)


@triton.jit
def kept_tile(
    dropout: Dropout,
    request: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return which probabilities dropout keeps, as bool [token, key].

    `first` is the first key's position less the request's keys, and is a multiple of 8.
    """
    zeros = tl.zeros([token.shape[0], BLOCK_N // 8], tl.int32)
    eighth = (first >> 3) + tl.arange(0, BLOCK_N // 8)[None, :]
    counter = zeros + eighth, zeros + token[:, None], zeros + head, zeros + request
    a, b, c, d = tl.philox(
        tl.load(dropout.seed),
        counter[0].to(tl.uint32), counter[1].to(tl.uint32),
        counter[2].to(tl.uint32), counter[3].to(tl.uint32),
    )  # fmt: skip
    words = tl.join(tl.join(a, c), tl.join(b, d))
    numbers = tl.join(words & (_LEVELS - 1), words >> 16).reshape(token.shape[0], BLOCK_N)
    return numbers.to(tl.float32) >= dropout.rate * _LEVELS


# The kernel.


class LoopConfig(NamedTuple):
    """The main loop's constexprs.

    The last two keep a long tail of small probabilities from being rounded away.
    """

    block_n: Any
    separate_pv: Any  # each KV tile's `P V` starts from zero, and is then added to the accumulator
    flush_tiles: Any  # the KV tiles between accumulator flushes, or None for no flush


@triton.jit
def _attend_tiles(
    inputs: FlashInputs,
    work: FlashWork,
    rows: Rows,
    q: tl.tuple,
    k: tl.tuple,
    v: HeadSlice,
    carry: tl.tuple,
    tiles: tl.tuple,
    loop: LoopConfig,
    MASKED: tl.constexpr,
) -> tuple:
    """Run the main loop, and return `carry`: the softmax state and the accumulator.

    `tiles` holds the first KV tile and the number of tiles. If MASKED, it also holds the start and
    the length of a gap to skip, which the unmasked loop covers.
    """
    BLOCK_N: tl.constexpr = loop.block_n
    q_tile, key = work.q_tile, tl.arange(0, BLOCK_N)
    state, acc_o = carry
    if tiles[1] > 0:  # a loop that may not run makes ptxas wait for each wgmma in turn
        for nth in range(tiles[1]):
            tile = tiles[0] + nth
            if MASKED:
                tile += tl.where(tile < tiles[2], 0, tiles[3])
            first = tile_start(work, tile, BLOCK_N)
            keys = load_slices(k, work.key_start, first + key, work.kv_head)
            values = load_slice(v, work.key_start, first + key, work.kv_head)
            scores = tile_scores(
                products_of(q, keys), inputs.scoring, inputs.queries, work, rows, first,
                key[None, :], BLOCK_N, MASKED,
            )  # fmt: skip
            state, probs, row_scale = softmax_step(
                state, scores, tl.max(scores, 1), 1, rows.exp_scale, values.dtype != tl.float32
            )
            if inputs.dropout is not None:
                coords = q_tile.request, q_tile.kv_head, rows.token, first - work.keys
                probs = tl.where(kept_tile(inputs.dropout, *coords, BLOCK_N), probs, 0.0)
            p = cast_probs(probs, values.dtype)
            if loop.separate_pv:
                acc_o = tl.fma(acc_o, row_scale[:, None], tl.dot(p, values, input_precision="ieee"))
            else:
                acc_o = tl.dot(p, values, acc_o * row_scale[:, None])
    return state, acc_o


@triton.jit
def _load_q(inputs: FlashInputs, work: FlashWork, slices: tl.tuple, BLOCK_M: tl.constexpr) -> tuple:
    """Return the slices of the Q tile, and its Rows.

    Q takes the sign of the softmax scale. Otherwise every KV tile would count as masked when the
    scale is not positive.
    """
    scale = inputs.scoring.softmax_scale * qk_descale(inputs, work)
    sign = tl.where(scale == 0, 0.0, tl.where(scale < 0, -1.0, 1.0))
    magnitude = tl.where(scale == 0, 1.0, tl.abs(scale))
    rows = scale_rows(
        Scoring(magnitude, inputs.scoring.softcap, inputs.scoring.slopes, inputs.scoring.is_plain),
        inputs.queries, work, tl.arange(0, BLOCK_M), 1.0, 1.0,
    )  # fmt: skip
    q: tl.tuple = ()
    for nth in tl.static_range(len(slices)):
        part = load_slice(slices[nth], work.q_tile.token, rows.token, work.q_tile.kv_head)
        q = q + ((part.to(tl.float32) * sign).to(part.dtype),)
    return q, rows


@triton.jit
def _attend_range(
    inputs: FlashInputs,
    work: FlashWork,
    rows: Rows,
    q: tl.tuple,
    k: tl.tuple,
    v: HeadSlice,
    carry: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    loop: LoopConfig,
) -> tuple:
    """Attend to KV tiles `range(first, stop)`: the masked ones at both ends, and then the rest.

    Each kind has its own loop, because a branch between two dots spoils their layouts.
    """
    BLOCK_N: tl.constexpr = loop.block_n
    low = tl.minimum(tl.maximum(tl.cdiv(work.keys - rows.stop, BLOCK_N), first), stop)
    unmasked = tl.minimum(tl.maximum((work.keys - rows.start) // BLOCK_N, low), stop) - low
    around = first, stop - first - unmasked, low, unmasked
    carry = _attend_tiles(inputs, work, rows, q, k, v, carry, around, loop, True)
    return _attend_tiles(inputs, work, rows, q, k, v, carry, (low, unmasked), loop, False)


@triton.jit
def flash_attention_kernel(
    inputs: FlashInputs,
    schedule: FlashSchedule,
    outputs: FlashOutputs,
    q_slices: tl.tuple,
    k: tl.tuple,
    v: HeadSlice,
    loop: LoopConfig,
) -> None:
    BLOCK_M: tl.constexpr = schedule.block_m
    PADDED_DIM: tl.constexpr = v.width
    info = tile_info_at(schedule, tl.program_id(0))
    if info.is_live:
        work = work_of(inputs, info, loop.block_n)
        q, rows = _load_q(inputs, work, q_slices, BLOCK_M)
        TYPE: tl.constexpr = q[0].dtype
        state = Softmax(
            tl.full([BLOCK_M], -float("inf"), tl.float32), tl.zeros([BLOCK_M, 1], tl.float32)
        )
        carry = state, tl.zeros([BLOCK_M, PADDED_DIM], tl.float32)
        column = tl.arange(0, PADDED_DIM)
        if loop.flush_tiles is None:
            carry = _attend_range(inputs, work, rows, q, k, v, carry, work.first, work.stop, loop)
        else:
            # Each interval after the first starts from the remainder of a flush and a running sum
            # of zero. What came before is rescaled and added back at the interval's end.
            for first in range(work.first, work.stop, loop.flush_tiles):
                before, stop = carry[0], tl.minimum(first + loop.flush_tiles, work.stop)
                norm = finish(before, rows, TYPE)[0]
                if first > work.first:
                    at = rows.token + opaque_zero(first), column
                    flush_acc(outputs, work.q_tile, at, carry[1], norm)
                    tl.debug_barrier()
                    acc_o = carry[1] - load_flushed(outputs, work.q_tile, at, norm, 1.0)
                    carry = Softmax(before.row_max, tl.zeros_like(before.row_sum)), acc_o
                carry = _attend_range(inputs, work, rows, q, k, v, carry, first, stop, loop)
                if first > work.first:
                    at = rows.token + opaque_zero(stop), column
                    shift = finite_shift(carry[0].row_max)
                    row_scale = tl.exp2((before.row_max - shift) * rows.exp_scale)
                    acc_o = carry[1] + load_flushed(outputs, work.q_tile, at, norm, row_scale)
                    row_sum = carry[0].row_sum + before.row_sum * row_scale[:, None]
                    carry = Softmax(carry[0].row_max, row_sum), acc_o
                    tl.debug_barrier()
        state, acc_o = carry
        norm, log2_sum = finish(state, rows, TYPE)
        acc_o *= finish_rows(inputs, outputs, work, rows.token, norm, log2_sum)[:, None]
        store_out(outputs, work.q_tile, rows.token, column, acc_o)


# The tile config and the launch.

_FLOAT32_FLUSH_INTERVAL = 1024  # keys


class PortableConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    waves_per_eu: int = 0  # on AMD; 0 leaves it to the compiler

    @property
    def options(self) -> dict[str, Any]:
        waves_per_eu = {"waves_per_eu": self.waves_per_eu} if self.waves_per_eu else {}
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **waves_per_eu}

    def __str__(self) -> str:
        tile = f"{self.block_m} rows x {self.block_n} keys"
        return f"{tile}, {self.num_warps} warps, {self.num_stages} stages"


def loop_config(x: FlashAttention, target: Target, block_n: int) -> LoopConfig:
    """Choose how the accumulator keeps its precision over many keys.

    With wgmma there are no registers for a separate `P V`, so the kernel flushes instead. The code
    for that costs 10%, so it is compiled in only if `k` is longer than the flush interval.
    """
    is_float32 = x.q.dtype == torch.float32
    on_wgmma, flush_tiles = target.capability == 90 and not is_float32, None
    if is_float32:
        flush_tiles = tl.constexpr(_FLOAT32_FLUSH_INTERVAL // block_n)
    elif on_wgmma and x.k.shape[-3] > FLUSH_INTERVAL.value:
        flush_tiles = tl.constexpr(FLUSH_INTERVAL.value // block_n)
    return LoopConfig(tl.constexpr(block_n), tl.constexpr(not on_wgmma), flush_tiles)


def _largest(x: FlashAttention, target: Target) -> PortableConfig:
    """Return the tile config for a call that has enough rows to fill the GPU."""
    _, k, v = slices_of(x)
    width, width_v = sum(part.width.value for part in k), v.width.value
    is_amd, is_wide = target.platform == "hip", width > 192 or width_v > 128
    if target.platform == "interpreter":
        return PortableConfig(64, 32, 4, 1)
    num_warps = 8 if is_wide and not is_amd else 4
    if width > MAX_HEAD_SIZE:  # only few rows of such an accumulator fit in the registers
        is_roomy = target.shared_bytes >= 160 * 1024 and x.q.dtype != torch.float32
        if is_roomy and target.capability == 90:
            return PortableConfig(32, 32, 4, 2)  # 163 TFLOP/s on an H100, and 120 with 64 rows
        return PortableConfig(32 if is_roomy else 16, 16, num_warps, 1 + is_roomy)
    if x.q.dtype == torch.float32:  # float32 matmuls run without tensor cores
        return PortableConfig(16 if is_wide and is_amd else 32, 16, num_warps, 1)
    if x.seed is not None or x.q.itemsize == 1:  # Philox and FP8 decoding take registers
        return PortableConfig(64, 32, num_warps, 1 if is_wide and is_amd else 2)
    if is_amd and not (x.is_plain or is_wide):  # with more keys, LLVM aborts on Triton 3.9
        return PortableConfig(128, 32, 4, 2, 1)
    if is_amd:  # AITER's tuning for 192/128 on gfx942, whose 64 KB have no room for a third stage
        return PortableConfig(64, 32, 4, 1, 1) if is_wide else PortableConfig(128, 64, 4, 2, 1)
    if is_wide and target.capability < 90:  # two warps share each row's accumulator
        return PortableConfig(64, 32, 8, 2)
    if target.shared_bytes < 128 * 1024:
        is_tight = width + width_v > 256
        return PortableConfig(64, 32, 4, 2) if is_tight else PortableConfig(128, 32, 8, 2)
    if is_wide:
        return PortableConfig(128, 32, 8, 2)
    if target.capability == 90:  # on an H200, two CTAs an SM are 5% faster than one of 128 rows
        return PortableConfig(64, 64, 4, 3 if width + width_v <= 256 else 2)
    return PortableConfig(128, 64, 8, 2)


def choose(x: FlashAttention, target: Target) -> PortableConfig:
    """Return the tile config. BLOCK_M is halved if SMs would idle or Q tiles be half empty."""
    config = _largest(x, target)
    heads, tokens = x.q.shape[-2], x.q.shape[:-2].numel()
    is_few = heads * cdiv(tokens, config.block_m) < 2 * target.num_sms
    if config.block_m == 128 and is_few | (tokens <= 64 * x.requests):
        return config._replace(block_m=64, num_warps=4)
    return config


def flash_attention(x: FlashAttention, target: Target) -> Program:
    if not x.q.numel():
        return Program(())
    config = choose(x, target)
    schedule = schedule_of(x, config.block_m, 2 * target.num_sms)
    loop = loop_config(x, target, config.block_n)
    arguments = inputs_of(x, config.block_m), schedule, outputs_of(x), *slices_of(x), loop
    attend = Launch(flash_attention_kernel, schedule.max_work_tiles, arguments, config.options)
    launches = *prepare_launches(schedule, {}, written_of(x)), attend
    return Program(launches, schedule.scratch_bytes, config.__str__)
