"""The search for a top-k's threshold, by counting scores that are in registers."""

import triton
import triton.language as tl

_GUESSES = tl.constexpr(12)  # after so many, every other step bisects, which bounds their number


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Float32 as an int64 that grows with it, by 1 for each next float."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _float(ordered: tl.tensor) -> tl.tensor:
    """The one after +inf is NaN, which no score reaches."""
    bits = ordered.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def count_from(parts: tl.tuple, least: tl.tensor) -> tl.tensor:
    """How many parts reach `least` in each place. In float32, which takes fewer instructions."""
    found = tl.where(parts[0] >= least, 1.0, 0.0)
    for nth in tl.static_range(1, len(parts)):
        found += tl.where(parts[nth] >= least, 1.0, 0.0)
    return found


@triton.jit
def _tighten(parts: tl.tuple, low: tl.tensor, high: tl.tensor) -> tuple:
    """The least `range(low, high)` of ordered floats that has the same scores as this one."""
    least, most = float("inf"), -float("inf")
    for nth in tl.static_range(len(parts)):
        inside = (parts[nth] >= _float(low)) & ~(parts[nth] >= _float(high))
        least = tl.where(inside, tl.minimum(least, parts[nth]), least)
        most = tl.where(inside, tl.maximum(most, parts[nth]), most)
    return _ordered(tl.min(least)), _ordered(tl.max(most) + 0.0) + 1  # the sum turns -0 into 0


@triton.jit
def _odds(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.log2((count + 0.5) / (size - count + 0.5))


@triton.jit
def bracket(parts: tl.tuple, size: tl.tensor, k: tl.tensor) -> tuple:
    """Return a low and a high score, and how many reach each. NaN marks no score.

    The top k are those that reach the high one, and then the first that reach the low one. The
    search interpolates the counts' odds by the Pegasus method: about six steps on indexer logits.
    """
    low, high = _ordered(size * 0 - float("inf")), _ordered(size * 0 + float("inf")) + 1
    from_low, from_high, goal = size, size * 0, _odds(k, size)
    over, under = _odds(size, size) - goal, _odds(size * 0, size) - goal
    steps, side, stalls = 0, 0, 2
    while (from_low > k) & (high - low > 1):
        if stalls == 2:
            low, high = _tighten(parts, low, high)
            stalls = 0
        else:
            guess = _float(low) + (_float(high - 1) - _float(low)) * (over / (over - under))
            bisects = ((steps >= _GUESSES) & (steps % 2 == 0)) | ~(tl.abs(guess) < float("inf"))
            middle = tl.where(bisects, (low + high) >> 1, _ordered(guess))
            middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
            count = tl.sum(count_from(parts, _float(middle)))
            miss = _odds(count, size) - goal
            stalls = tl.where((count == from_low) | (count == from_high), stalls + 1, 0)
            if count >= k:
                under *= tl.where(side > 0, over / (over + miss), 1.0)
                low, from_low, over, side = middle, count, miss, 1
            else:
                over *= tl.where(side < 0, under / (under + miss), 1.0)
                high, from_high, under, side = middle, count, miss, -1
            steps += 1
    return _float(low), _float(high), from_low.to(tl.int32), from_high.to(tl.int32)
