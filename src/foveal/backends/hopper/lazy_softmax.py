"""The online softmax for four warps' accumulator, which seldom looks for a row's maximum.

A tile's weights are first taken against the peak so far. Only if some come out too large does a
warp find its rows' maxima, take the weights again and rescale its sums. That saves two fifths of
the instructions, and all that the exponentials would have to wait for.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from foveal.backends.common.softmax import exact_scale, finite_shift, reciprocal
from foveal.backends.hopper.dequant import as_operand, mma_layout

_MOST = gl.constexpr(65504.0)  # that a weight may be
_TIGHT = gl.constexpr(13)


@gluon.constexpr_function
def level_for(keys: gl.dtype, values: gl.dtype) -> int:
    """The log2 of a weight at the peak. The lower it is, the more seldom a maximum is needed.

    In float16, keys lose bits from 14 octaves under a weight of 1. Only FP8 products can spare any.
    """
    return -8 if values.is_bf16() else 7 if keys.is_fp8() else _TIGHT.value


class Lazy(NamedTuple):
    """A weight is `exp2(score * scale + bias)`. The first three have a value for each row."""

    peak: gl.tensor  # some score of the row, or -inf
    scale: gl.tensor
    bias: gl.tensor  # +inf until the row has seen a key, so that no weight passes
    mass: gl.tensor  # [row, thread of the row]
    limit: gl.tensor  # the size of `peak * scale` past which `step` asks for exact scores


@gluon.jit
def thread_sums(x: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(x.reshape(x.shape[0], x.shape[1] // 8, 4, 2), 1), 2)


@gluon.constexpr_function
def _packing(level: int) -> str:
    return f"cvt.rn.{'bf16' if level < 0 else 'f16'}x2.f32 $0, $2, $1;"


@gluon.jit
def _pack(x: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """Pairs of weights as int32. Across a branch, LLVM would delay a cast or split the pairs."""
    even, odd = gl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return gl.inline_asm_elementwise(_packing(LEVEL), "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def operand(weights: gl.tensor, TYPE: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    """A step's weights as the left operand of wgmma."""
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [weights], (gl.int16, gl.int16), True, 1
    )
    halves = gl.join(even, odd).reshape(weights.shape[0], 2 * weights.shape[1])
    return as_operand(halves.to(TYPE, bitcast=True), MMA)


@gluon.jit
def any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Whether one of two flags a thread is set, as a scalar that differs between warps.

    Gluon would reduce across warps, through shared memory. So two statements share a PTX scope. No
    barrier may depend on the result.
    """
    gl.inline_asm_elementwise(
        "{ .reg .pred found; .reg .b32 either; or.b32 either, $2, $3; setp.ne.b32 found, either, 0;"
        " vote.sync.any.pred found, found, -1; // $0 $1",
        "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, False, 2,
    )  # fmt: skip
    found = gl.inline_asm_elementwise("selp.b32 $0, 1, 0, found; }", "=r", [], gl.int32, False, 1)
    return found != 0


@gluon.jit
def _at(peak: gl.tensor, scale: gl.tensor, LEVEL: gl.constexpr) -> tuple:
    """Return the scale and the bias for a peak."""
    scale = exact_scale(finite_shift(peak), scale)
    bias = LEVEL - peak * scale
    if LEVEL == _TIGHT:  # beside a huge peak, the level might be rounded up past float16's range
        TEXT: gl.constexpr = "fma.rm.f32 $0, $1, $2, $3;"
        operands = [-peak, scale, gl.zeros_like(peak) + LEVEL]
        bias = gl.inline_asm_elementwise(TEXT, "=r,r,r,r", operands, gl.float32, True, 1)
    return scale, bias


@gluon.jit
def begin(scores: gl.tensor, scale: gl.tensor, limit: gl.tensor, LEVEL: gl.constexpr) -> Lazy:
    """The state before a first tile. Where there is room, a few keys give the peak."""
    peak = row_max(some_columns(scores, 0, scores.shape[1] if LEVEL == _TIGHT else 16))
    peak = gl.convert_layout(peak, scale.type.layout, assert_trivial=True)
    scale, bias = _at(peak, scale, LEVEL)
    return Lazy(peak, scale, bias, gl.zeros_like(thread_sums(scores)), limit)


@gluon.jit
def unseen(like: gl.tensor) -> Lazy:
    """A state from which the first step finds the maxima of scores that are laid out `like` so."""
    zeros = gl.zeros([like.shape[0]], gl.float32, gl.SliceLayout(1, like.type.layout))
    mass = gl.zeros_like(thread_sums(like))
    return Lazy(zeros - float("inf"), zeros + 1, zeros + float("inf"), mass, gl.to_tensor(0.0))


@gluon.jit
def _weigh(scores: gl.tensor, scale: gl.tensor, bias: gl.tensor, LEVEL: gl.constexpr) -> tuple:
    """Return the weights, their `thread_sums`, and where those show that some may be too large."""
    probs = gl.exp2(gl.fma(scores, scale[:, None], bias[:, None]))
    sums = thread_sums(probs)
    is_over = ~(sums <= _MOST)  # or NaN
    if LEVEL == _TIGHT:  # only a few weights at the peak may be added
        fours = gl.sum(gl.sum(probs.reshape(probs.shape[0], probs.shape[1] // 16, 2, 4, 2), 4), 2)
        sums = gl.convert_layout(gl.sum(fours, 1), sums.type.layout, assert_trivial=True)
        most = gl.convert_layout(gl.max(fours, 1), sums.type.layout, assert_trivial=True)
        is_over = (most > _MOST) | (sums != sums)
    return _pack(probs, LEVEL), sums, is_over


@gluon.jit
def decay_since(peak: gl.tensor, state: Lazy) -> gl.tensor:
    """What brings a sum from the units of an earlier peak into those of the state."""
    return gl.exp2((peak - finite_shift(state.peak)) * state.scale)


@gluon.jit
def _is_far(peak: gl.tensor, scale: gl.tensor, limit: gl.tensor) -> gl.tensor:
    return gl.abs(finite_shift(peak) * scale) > limit


@gluon.jit
def step(
    state: Lazy,
    scores: gl.tensor,
    scale: gl.tensor,
    total: gl.tensor,
    LEVEL: gl.constexpr,
    exact_scores: gl.constexpr = None,
    context: gl.tuple = None,
) -> tuple:
    """Return the next state, the tile's weights, and the earlier tiles' total in their units.

    The scores are in log2 units once times each row's positive scale. If they are from the FP8
    tensor cores, a warp may replace them by `exact_scores(*context)`, which has no barrier.
    """
    peak, factor, bias, mass, limit = state
    weights, sums, is_over = _weigh(scores, factor, bias, LEVEL)
    if exact_scores is not None:
        is_over |= by_row(_is_far(peak, factor, limit), is_over)
    if any_in_warp(is_over):
        peak = gl.maximum(state.peak, row_max(scores))
        if exact_scores is not None:
            if any_in_warp(_is_far(peak, scale, limit)):
                scores = exact_scores(*context)
                peak = gl.maximum(state.peak, row_max(scores))
        factor, bias = _at(peak, scale, LEVEL)
        finite = gl.where(peak == -float("inf"), 0.0, bias)
        weights, sums = _weigh(scores, factor, finite, LEVEL)[:2]
        decay = decay_since(state.peak, Lazy(peak, factor, bias, mass, limit))
        mass, total = mass * by_row(decay, mass), total * by_row(decay, total)
    return Lazy(peak, factor, bias, mass + sums, limit), weights, total


@gluon.jit
def finish(state: Lazy, scale: gl.tensor, LEVEL: gl.constexpr) -> tuple:
    """Return the factor that normalises the total, and the log-sum-exp in log2 units."""
    mass = gl.convert_layout(gl.sum(state.mass, 1), scale.type.layout, assert_trivial=True)
    return reciprocal(mass), state.peak * scale + gl.log2(mass * 2.0**-LEVEL)


# A value for each row of a [row, column] tensor that is laid out like an accumulator.


@gluon.jit
def as_rows(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """To broadcast over `like`."""
    return as_rows(x, like)[:, None]


@gluon.jit
def row_max(x: gl.tensor) -> gl.tensor:
    """As a tree. `gl.max` takes a thread's values in one chain, each waiting for the last."""
    ROWS: gl.constexpr = x.shape[0]
    COLUMNS: gl.constexpr = x.shape[1]
    if COLUMNS > 8:
        found = row_max(gl.max(x.reshape(ROWS, 2, COLUMNS // 2), 1))
    else:
        found = gl.max(x, 1)
    return as_rows(found, x)


@gluon.jit
def some_columns(x: gl.tensor, FIRST: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """Eight or more, from a multiple of their number on, so that no value moves between threads."""
    HALF: gl.constexpr = x.shape[1] // 2
    if x.shape[1] > COLUMNS:
        halves = gl.split(x.reshape(x.shape[0], 2, HALF).permute(0, 2, 1))
        found = some_columns(halves[FIRST // HALF], FIRST % HALF, COLUMNS)
    else:
        found = x
    return found


# When the FP8 tensor cores are too coarse for `Q K^T`, and the product that then replaces theirs.
#
# They cut each term of a sum 13 bits below its largest term or partial sum. That error is in the
# score, so it grows with the score's size, or with that of terms which cancel. A warp takes a tile
# again in float16 if a row's running max is far from zero, or if a sample of its first tile was off.
# It uses mma.sync, which needs neither the other warps nor a widened copy in shared memory.


SAMPLE = gl.constexpr(16)  # keys
_MOST_SAMPLED_ERROR = gl.constexpr(0.07)  # of four scores together, in log2 units
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_STEP = gl.constexpr(32)  # columns


@gluon.constexpr_function
def safe_max(terms: int) -> float:
    """The size of a running max, in log2 units, up to which sums of so many terms will do.

    Each term loses up to 2**-13 of the score, or 0.58 of that as a root mean square. An error of
    0.02 nats keeps the worst row within 4e-2. A score may lie 9 octaves above the lazy max.
    """
    return 0.02 * math.log2(math.e) * 2**13 / (0.58 * math.sqrt(terms)) - 9


@gluon.jit
def _add_part(
    total: gl.tensor, q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor
) -> gl.tensor:
    COLUMNS: gl.constexpr = q.shape[1]
    for first in gl.static_range(0, COLUMNS, _STEP):
        a = q.slice(first, _STEP, 1).load(gl.DotOperandLayout(0, _MMA, 4))
        b = keys.slice(first, _STEP, 1).permute((1, 0)).load(gl.DotOperandLayout(1, _MMA, 4))
        total = mma_v2(a.to(gl.float16), b.to(gl.float16), total)
    return total


@gluon.jit
def exact_products(q: gl.tuple, keys: gl.tuple) -> gl.tensor:
    """[row, key] with float32 sums, over the matching parts of FP8 tiles in shared memory."""
    TILE: gl.constexpr = keys[0].shape[0]
    ROWS: gl.constexpr = q[0].shape[0]
    total = gl.zeros([ROWS, TILE], gl.float32, _MMA)
    for nth in gl.static_range(len(q)):
        total = _add_part(total, q[nth], keys[nth])
    return gl.convert_layout(total, mma_layout(4, TILE), assert_trivial=True)


@gluon.jit
def sampled_limit(
    q: gl.tuple,
    keys: gl.tuple,
    products: gl.tensor,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    TERMS: gl.constexpr,
) -> gl.tensor:
    """`Lazy.limit` for this warp, by the FP8 `products` of SAMPLE keys from FIRST on.

    `scale` turns a product into a score, and broadcasts to [row, key]. Sums have so many TERMS.
    """
    sample: gl.tuple = ()
    for nth in gl.static_range(len(keys)):
        sample = sample + (keys[nth].slice(FIRST, SAMPLE),)
    found = some_columns(products * scale, FIRST, SAMPLE)
    exact = exact_products(q, sample)
    exact = gl.convert_layout(exact, found.type.layout, assert_trivial=True)
    exact *= some_columns(gl.broadcast(scale, products)[0], FIRST, SAMPLE)
    is_off = any_in_warp(thread_sums(gl.abs(found - exact)) > _MOST_SAMPLED_ERROR)
    return gl.where(is_off, -1.0, safe_max(TERMS))
