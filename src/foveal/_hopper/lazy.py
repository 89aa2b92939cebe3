"""The online softmax for four warps' accumulator, which seldom looks for a row's maximum.

A tile's weights are first taken against the peak so far. Only if some come out too large does a
warp find its rows' maxima, take the weights again and rescale its sums. That saves two fifths of
the instructions, and all that the exponentials would have to wait for.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper.operands import as_operand
from foveal._hopper.rows import by_row, first_columns, row_max
from foveal._tile.softmax import exact_scale, finite_shift, reciprocal


@gluon.constexpr_function
def _at_peak(dtype: gl.dtype) -> int:
    """The log2 of a weight at the peak. In float16, keys 21 octaves under it lose no bit."""
    return 7 if dtype.is_fp16() else -8


_MOST = gl.constexpr(2.0**15)  # that a thread's weights of a tile may add up to


class Lazy(NamedTuple):
    """A weight is `exp2(score * scale + bias)`. The first three have a value for each row."""

    peak: gl.tensor  # some score of the row, or -inf
    scale: gl.tensor
    bias: gl.tensor  # +inf until the row has seen a key, so that no weight passes
    mass: gl.tensor  # [row, thread of the row]


@gluon.jit
def _thread_sums(x: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(x.reshape(x.shape[0], x.shape[1] // 8, 4, 2), 1), 2)


@gluon.constexpr_function
def _packing(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2.f32 $0, $2, $1;"


@gluon.jit
def _pack(x: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    """Pairs of TYPE as int32. Across a branch, LLVM would delay a cast or split the pairs."""
    even, odd = gl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return gl.inline_asm_elementwise(_packing(TYPE), "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def operand(weights: gl.tensor, TYPE: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    """A step's weights as the left operand of wgmma."""
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [weights], (gl.int16, gl.int16), True, 1
    )
    halves = gl.join(even, odd).reshape(weights.shape[0], 2 * weights.shape[1])
    return as_operand(halves.to(TYPE, bitcast=True), MMA)


@gluon.jit
def _any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Whether a flag of `_thread_sums`' shape is set, as a scalar that differs between warps.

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
def _at(peak: gl.tensor, scale: gl.tensor, TYPE: gl.constexpr) -> tuple:
    """Return the scale and the bias for a peak."""
    scale = exact_scale(finite_shift(peak), scale)
    return scale, _at_peak(TYPE) - peak * scale


@gluon.jit
def begin(scores: gl.tensor, scale: gl.tensor, TYPE: gl.constexpr) -> Lazy:
    """The state before a first tile. Its first few keys give the peak."""
    peak = row_max(first_columns(scores, 16))
    peak = gl.convert_layout(peak, scale.type.layout, assert_trivial=True)
    scale, bias = _at(peak, scale, TYPE)
    return Lazy(peak, scale, bias, gl.zeros_like(_thread_sums(scores)))


@gluon.jit
def _weigh(scores: gl.tensor, scale: gl.tensor, bias: gl.tensor, TYPE: gl.constexpr) -> tuple:
    probs = gl.exp2(gl.fma(scores, scale[:, None], bias[:, None]))
    return _pack(probs, TYPE), _thread_sums(probs)


@gluon.jit
def decay_since(peak: gl.tensor, state: Lazy) -> gl.tensor:
    """What brings a sum from the units of an earlier peak into those of the state."""
    return gl.exp2((peak - finite_shift(state.peak)) * state.scale)


@gluon.jit
def step(
    state: Lazy, scores: gl.tensor, scale: gl.tensor, total: gl.tensor, TYPE: gl.constexpr
) -> tuple:
    """Return the next state, the tile's weights, and the earlier tiles' total in their units.

    The scores are in log2 units once times each row's positive scale.
    """
    peak, factor, bias, mass = state
    weights, sums = _weigh(scores, factor, bias, TYPE)
    if _any_in_warp(~(sums <= _MOST)):  # or NaN
        peak = gl.maximum(state.peak, row_max(scores))
        factor, bias = _at(peak, scale, TYPE)
        weights, sums = _weigh(scores, factor, gl.where(peak == -float("inf"), 0.0, bias), TYPE)
        decay = decay_since(state.peak, Lazy(peak, factor, bias, mass))
        mass, total = mass * by_row(decay, mass), total * by_row(decay, total)
    return Lazy(peak, factor, bias, mass + sums), weights, total


@gluon.jit
def finish(state: Lazy, scale: gl.tensor, TYPE: gl.constexpr) -> tuple:
    """Return the factor that normalises the total, and the log-sum-exp in log2 units."""
    mass = gl.convert_layout(gl.sum(state.mass, 1), scale.type.layout, assert_trivial=True)
    return reciprocal(mass), state.peak * scale + gl.log2(mass * 2.0 ** -_at_peak(TYPE))
