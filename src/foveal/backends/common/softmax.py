"""The online softmax. Scores are in log2 units."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Tensor cores truncate as they accumulate, by up to 2**-25 of the total for each key. After so many
# keys a kernel puts its totals aside, and starts the sum from zero.
LAP_KEYS = tl.constexpr(16384)


@triton.constexpr_function
def weight_unit(dtype: tl.dtype) -> float:
    """In float16, a key 29 octaves under the peak then keeps all its bits.

    Unscaled, a long tail 10 nats under one peak would be subnormal.
    """
    return 2.0**-15 if dtype == tl.float16 else 1.0


class Softmax(NamedTuple):
    peak: tl.tensor  # [rows] running maximum; starts at -inf
    # Running sums of exp2(score - peak). Shaped like a tile of scores it saves a reduction a tile;
    # with a key axis of 1 it saves registers.
    mass: tl.tensor


@triton.jit
def finite_shift(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores: a fully masked row must give weights of 0, not NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def as_weights(probs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return (probs * (1 / weight_unit(TYPE))).to(TYPE)


@triton.jit
def exact_scale(shift: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The scale for a fused multiply-add that also subtracts `shift * scale`.

    That leaves the rounding error of this product in the exponent. So where float32 scores have no
    fraction left anyway, the scale is cut to a power of two, and the product is exact.
    """
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(shift * scale) < 2.0**22, scale, power)


@triton.jit
def softmax_step(
    state: Softmax,
    scores: tl.tensor,
    largest: tl.tensor,
    KEY_AXIS: tl.constexpr,
    scale: tl.tensor = None,
    FUSES: tl.constexpr = False,
) -> tuple:
    """Return the next state, this tile's probabilities for `as_weights`, and the total's decay.

    `largest` is each row's. With a positive `scale` for each row, the scores and the peak are in
    its units. Unless the step FUSES that and the shift, large scores cost the weights no accuracy.
    """
    peak = tl.maximum(state.peak, largest)
    shift = finite_shift(peak)
    if FUSES:
        scale = exact_scale(shift, scale)
        bias = tl.expand_dims(shift * -scale, KEY_AXIS)
        exponents = tl.fma(scores, tl.expand_dims(scale, KEY_AXIS), bias)
    else:
        exponents = scores - tl.expand_dims(shift, KEY_AXIS)
        if scale is not None:
            exponents *= tl.expand_dims(scale, KEY_AXIS)
    probs, fall = tl.exp2(exponents), state.peak - shift
    decay, added = tl.exp2(fall if scale is None else fall * scale), probs
    if state.mass.shape[KEY_AXIS] == 1:
        added = tl.sum(probs, KEY_AXIS, keep_dims=True)
    return Softmax(peak, state.mass * tl.expand_dims(decay, KEY_AXIS) + added), probs, decay


@triton.jit
def reciprocal(mass: tl.tensor) -> tl.tensor:
    """1 / mass, or 0 for a row that saw no key."""
    return tl.where(mass == 0, 0.0, 1.0 / mass)


@triton.jit
def softmax_finish(state: Softmax, KEY_AXIS: tl.constexpr, TYPE: tl.constexpr) -> tuple:
    """Return the factor that normalises the accumulator, and the log-sum-exp in log2 units."""
    mass = tl.sum(state.mass, KEY_AXIS)
    return reciprocal(mass) * weight_unit(TYPE), state.peak + tl.log2(mass)


@triton.jit
def natural_lse(log2_sum: tl.tensor, EMPTY: tl.constexpr) -> tl.tensor:
    """EMPTY is for a row that saw no key."""
    return tl.where(log2_sum == -float("inf"), EMPTY, log2_sum * LN_2)


@triton.jit
def merge_two(first: tl.tensor, second: tl.tensor) -> tuple:
    """Return the first's share of two log2 sums, and the log2 of their sum."""
    gap = tl.where(first == second, 0.0, first - second)
    less = tl.exp2(-tl.abs(gap))
    share = 1.0 / (1.0 + less)
    return tl.where(gap < 0, less * share, share), tl.maximum(first, second) + tl.log2(1.0 + less)


@triton.jit
def merge_weights(log2_sums: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Return the unnormalised weights of states along AXIS, and their peak and mass on it."""
    peak = tl.max(log2_sums, AXIS, keep_dims=True)
    weight = tl.exp2(log2_sums - finite_shift(peak))
    return weight, peak, tl.sum(weight, AXIS, keep_dims=True)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To about 1e-5. The hardware's own is good to 5e-4, which a softcap of 50 would magnify."""
    root = tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1.0)  # a division takes more instructions
    far = 1.0 - 2.0 * root * root
    return tl.where(tl.abs(x) < 0.0625, x * (1.0 - x * x * (1 / 3)), far)
