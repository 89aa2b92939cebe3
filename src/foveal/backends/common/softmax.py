"""The online softmax, and the log-sum-exp (LSE) arithmetic that merges partial results.

Scores are in log2 units, so that the exponential is one `exp2`. The caller owns both matmuls and
the output accumulator. For each KV tile it calls `softmax_step`, multiplies the accumulator by the
`row_scale` and adds `cast_probs(probs) @ V`. `softmax_finish` gives the final factor and the LSE.

hopper/lazy_softmax.py has a variant that rescales only when it must.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Tensor cores truncate as they accumulate, by up to 2**-25 of the accumulator for each key, which
# would lose a long tail of small probabilities. After this many keys a kernel flushes its
# accumulator to memory, and starts the sum again.
FLUSH_INTERVAL = tl.constexpr(16384)


class Softmax(NamedTuple):
    """The running state of the online softmax, for the rows of one Q tile."""

    row_max: tl.tensor  # [rows] running max, which starts at -inf
    # The running sum of exp2(score - row_max). If it has the shape of a tile of scores, it saves a
    # reduction for each KV tile. If its key axis has length 1, it saves registers.
    row_sum: tl.tensor


@triton.constexpr_function
def probs_descale(dtype: tl.dtype) -> float:
    """Return the factor that undoes the scaling which `cast_probs` applies for this type.

    Float16 probabilities are scaled by 2**15, so that a key 2**29 times less likely than the row's
    best keeps all its bits. Unscaled, a long tail 10 nats under the max would be subnormal.
    """
    return 2.0**-15 if dtype == tl.float16 else 1.0


@triton.jit
def cast_probs(probs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale and convert probabilities to the operand type of the PV matmul."""
    return (probs * (1 / probs_descale(TYPE))).to(TYPE)


@triton.jit
def finite_shift(row_max: tl.tensor) -> tl.tensor:
    """Return what to subtract from a row's scores: a fully masked row must give 0, not NaN."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def exact_scale(shift: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return the scale for computing `score * scale - shift * scale` as one fused multiply-add.

    That form leaves the rounding error of `shift * scale` in the exponent. Where the product is so
    large that float32 scores have no fraction left anyway, the scale is therefore cut to a power of
    two, which makes the product exact.
    """
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(shift * scale) < 2.0**22, scale, power)


@triton.jit
def softmax_step(
    state: Softmax,
    scores: tl.tensor,
    tile_max: tl.tensor,
    KEY_AXIS: tl.constexpr,
    scale: tl.tensor = None,
    USE_FMA: tl.constexpr = False,
) -> tuple:
    """Return the next state, this KV tile's probabilities, and the accumulator's `row_scale`.

    `tile_max` is each row's largest score in the tile. With a positive `scale` for each row, it is
    `scores * scale` that is in log2 units, and the running max stays unscaled. USE_FMA joins that
    scale and the subtraction in one instruction. Without it, large scores cost no accuracy.
    """
    row_max = tl.maximum(state.row_max, tile_max)
    shift = finite_shift(row_max)
    if USE_FMA:
        scale = exact_scale(shift, scale)
        bias = tl.expand_dims(shift * -scale, KEY_AXIS)
        exponents = tl.fma(scores, tl.expand_dims(scale, KEY_AXIS), bias)
    else:
        exponents = scores - tl.expand_dims(shift, KEY_AXIS)
        if scale is not None:
            exponents *= tl.expand_dims(scale, KEY_AXIS)
    probs, drop = tl.exp2(exponents), state.row_max - shift
    row_scale, added = tl.exp2(drop if scale is None else drop * scale), probs
    if state.row_sum.shape[KEY_AXIS] == 1:
        added = tl.sum(probs, KEY_AXIS, keep_dims=True)
    return (
        Softmax(row_max, state.row_sum * tl.expand_dims(row_scale, KEY_AXIS) + added),
        probs,
        row_scale,
    )


@triton.jit
def reciprocal(row_sum: tl.tensor) -> tl.tensor:
    """Return 1 / row_sum, or 0 for a row that saw no key."""
    return tl.where(row_sum == 0, 0.0, 1.0 / row_sum)


@triton.jit
def softmax_finish(state: Softmax, KEY_AXIS: tl.constexpr, TYPE: tl.constexpr) -> tuple:
    """Return the factor that normalises the accumulator, and the LSE in log2 units.

    TYPE is the type that was given to `cast_probs`.
    """
    row_sum = tl.sum(state.row_sum, KEY_AXIS)
    return reciprocal(row_sum) * probs_descale(TYPE), state.row_max + tl.log2(row_sum)


@triton.jit
def natural_lse(log2_sum: tl.tensor, EMPTY: tl.constexpr) -> tl.tensor:
    """Convert an LSE from log2 units to nats. A row that saw no key gets EMPTY."""
    return tl.where(log2_sum == -float("inf"), EMPTY, log2_sum * LN_2)


@triton.jit
def merge_two(first: tl.tensor, second: tl.tensor) -> tuple:
    """Given two LSEs in log2 units, return the first's share of the total, and the total's LSE."""
    diff = tl.where(first == second, 0.0, first - second)
    less = tl.exp2(-tl.abs(diff))
    share = 1.0 / (1.0 + less)
    return tl.where(diff < 0, less * share, share), tl.maximum(first, second) + tl.log2(1.0 + less)


@triton.jit
def merge_weights(log2_sums: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Given the LSEs of partial results along AXIS, return their weights, max and sum of weights.

    The weights are not normalised.
    """
    row_max = tl.max(log2_sums, AXIS, keep_dims=True)
    weight = tl.exp2(log2_sums - finite_shift(row_max))
    return weight, row_max, tl.sum(weight, AXIS, keep_dims=True)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh to about 1e-5. A softcap of 50 would magnify the 5e-4 of `tanh.approx`."""
    root = tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1.0)  # a division takes more instructions
    far = 1.0 - 2.0 * root * root
    return tl.where(tl.abs(x) < 0.0625, x * (1.0 - x * x * (1 / 3)), far)
