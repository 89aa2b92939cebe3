"""The search for a top-k's threshold, by counting scores that are in registers."""

import triton
import triton.language as tl

_LOWEST, _HIGHEST = tl.constexpr(-0x7F800001), tl.constexpr(0x7F800000)  # the infinities, ordered
_SAMPLED = tl.constexpr(8)  # one part in so many gives the first guess
_GUESSES = tl.constexpr(12)  # after so many, every other step bisects, which bounds their number


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Float32 as an int32 that grows with it, by 1 for each next float."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _float(ordered: tl.tensor) -> tl.tensor:
    """The one after +inf is NaN, which no score reaches."""
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def count_from(parts: tl.tuple, least: tl.tensor) -> tl.tensor:
    """How many parts reach `least` in each place. Float32 counts in fewer instructions."""
    found = tl.where(parts[0] >= least, 1.0, 0.0)
    for nth in tl.static_range(1, len(parts)):
        found += tl.where(parts[nth] >= least, 1.0, 0.0)
    return found.to(tl.int32)


@triton.jit
def _extremes(
    parts: tl.tuple, low: tl.tensor, high: tl.tensor, reduce: tl.constexpr, STEP: tl.constexpr
) -> tuple:
    """The least and the largest score in `range(low, high)` of ordered floats, in some parts."""
    least, most = float("inf"), -float("inf")
    for nth in tl.static_range(0, len(parts), STEP):
        inside = (parts[nth] >= _float(low)) & ~(parts[nth] >= _float(high))
        least = tl.where(inside, tl.minimum(least, parts[nth]), least)
        most = tl.where(inside, tl.maximum(most, parts[nth]), most)
    return reduce(_ordered(least), "min", 0), reduce(_ordered(most + 0.0), "max", 0)  # never -0


@triton.jit
def _odds(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Their logarithm, roughly, as a float's bits are."""
    these, others = count.to(tl.float32) + 0.5, (size - count).to(tl.float32) + 0.5
    return these.to(tl.int32, bitcast=True) - others.to(tl.int32, bitcast=True)


@triton.jit
def bracket(parts: tl.tuple, size: tl.tensor, k: tl.tensor, reduce: tl.constexpr) -> tuple:
    """Return a low and a high score, and how many reach each. NaN marks no score.

    The top k are those that reach the high one, and then the first that reach the low one. The
    search interpolates the counts' odds by the Pegasus method: about six steps on indexer logits.
    `reduce(x, "add" or "min" or "max", turn)` takes int32, and a turn differs from the one before.
    """
    low, high = size * 0 + _LOWEST, size * 0 + (_HIGHEST + 1)
    from_low, from_high, goal = size, size * 0, _odds(k, size)
    over = (_odds(size, size) - goal).to(tl.float32)
    under = (_odds(size * 0, size) - goal).to(tl.float32)
    left, right = _extremes(parts, low, high, reduce, _SAMPLED)  # between which it interpolates
    steps, side, stalls = 0, 0, 0
    while (from_low > k) & (low + 1 < high):
        if stalls == 2:
            left, right = _extremes(parts, low, high, reduce, 1)
            low, high, stalls = left, right + 1, 0
        else:
            guess = _float(left) + (_float(right) - _float(left)) * (over / (over - under))
            bisects = ((steps >= _GUESSES) & (steps & 1 == 0)) | ~(tl.abs(guess) < float("inf"))
            middle = tl.where(bisects, (low >> 1) + (high >> 1), _ordered(guess))
            middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
            count = reduce(count_from(parts, _float(middle)), "add", steps)
            miss = (_odds(count, size) - goal).to(tl.float32)
            stalls = tl.where((count == from_low) | (count == from_high), stalls + 1, 0)
            if count >= k:
                under *= tl.where(side > 0, over / (over + miss), 1.0)
                low, left, from_low, over, side = middle, middle, count, miss, 1
            else:
                over *= tl.where(side < 0, under / (under + miss), 1.0)
                high, right, from_high, under, side = middle, middle, count, miss, -1
            steps += 1
    return _float(low), _float(high), from_low, from_high
