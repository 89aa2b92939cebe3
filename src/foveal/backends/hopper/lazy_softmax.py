"""The online softmax with conditional rescaling, for a warpgroup's wgmma accumulator.

FlashAttention-4 skips the rescaling when the running max has barely moved. This also skips the
search for the max. A KV tile's probabilities are first computed against the stale running max. Only
if some come out too large does a warp find its rows' true maxima, compute the probabilities again,
and rescale its running sum and accumulator. That saves two fifths of the instructions, and the
exponentials need not wait for a reduction. It is worth 12% in flash attention.

A score equal to the running max gets the probability 2**LEVEL rather than 1. "Too large" means
above float16's largest number, about 2**16, even if the probabilities are bfloat16. So the running
max may lag the true one by up to 16 - LEVEL, in log2 units.

The FP8 fallback
    The FP8 tensor cores truncate each term of a sum 13 bits below its largest term or partial sum.
    That error is in the score, so it grows with the score's size, or with the size of terms that
    cancel. A warp therefore recomputes `Q K^T` in float16 if a row's running max is far from zero,
    or if a sample that it recomputed from its first KV tile was inaccurate. That happens within the
    branch that finds the true maxima. It uses mma.sync, which needs neither the other warps nor a
    widened copy of the operands in shared memory.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from foveal.backends.common.softmax import exact_scale, finite_shift, reciprocal
from foveal.backends.hopper.dequant import as_operand, mma_layout

_MAX_PROB = gl.constexpr(65504.0)  # the largest float16
_FP16_LEVEL = gl.constexpr(13)  # the level for float16 keys and values, which leaves little room

# The FP8 fallback.
SAMPLE = gl.constexpr(16)  # the keys that `sampled_limit` checks
_MOST_SAMPLED_ERROR = gl.constexpr(0.07)  # summed over a thread's four scores of a row, log2 units
_STEP = gl.constexpr(32)  # the columns of the head dim that are converted at a time


class LazySoftmax(NamedTuple):
    """The running state, in which a probability is `exp2(score * scale + bias)`.

    The first three fields have a value for each row.
    """

    row_max: gl.tensor  # some score of the row, which may lag the true max; or -inf
    scale: gl.tensor  # the caller's scale, as `exact_scale` adjusts it for this `row_max`
    bias: gl.tensor  # +inf until the row has seen a key, which forces a search for its max
    row_sum: gl.tensor  # [row, 4]: a running sum for each of the four threads that share a row
    limit: gl.tensor  # the size of `row_max * scale` beyond which `step` uses the FP8 fallback


# Helpers for [row, column] tensors in the accumulator's layout.


@gluon.jit
def as_rows(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Give a value for each row the layout of the rows of `like`. No data may have to move."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Return a value for each row as a column that broadcasts over `like`."""
    return as_rows(x, like)[:, None]


@gluon.jit
def _halves(x: gl.tensor) -> tuple:
    return gl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def _pieces(x: gl.tensor, COLUMNS: gl.constexpr) -> tuple:
    """Cut a tensor into pieces of COLUMNS columns, which is at least 8."""
    found: gl.tuple = (x,)
    if x.shape[1] > COLUMNS:
        low, high = _halves(x)
        found = _pieces(low, COLUMNS) + _pieces(high, COLUMNS)
    return found


@gluon.jit
def some_columns(x: gl.tensor, FIRST: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """Return x[:, FIRST : FIRST + COLUMNS].

    COLUMNS is at least 8 and divides FIRST, so that no value moves between threads.
    """
    HALF: gl.constexpr = x.shape[1] // 2
    if x.shape[1] > COLUMNS:
        found = some_columns(_halves(x)[FIRST // HALF], FIRST % HALF, COLUMNS)
    else:
        found = x
    return found


@gluon.jit
def reduce_row_max(x: gl.tensor) -> gl.tensor:
    """Return each row's max, as a tree reduction. `gl.max` makes one dependent chain a thread."""
    ROWS: gl.constexpr = x.shape[0]
    COLUMNS: gl.constexpr = x.shape[1]
    if COLUMNS > 8:
        found = reduce_row_max(gl.max(x.reshape(ROWS, 2, COLUMNS // 2), 1))
    else:
        found = gl.max(x, 1)
    return as_rows(found, x)


@gluon.jit
def thread_sums(x: gl.tensor) -> gl.tensor:
    """Return the [row, 4] sums of each thread's own columns, which takes no shuffle.

    The columns are added in order. From Triton 3.8 on, `gl.sum` adds them as a tree, whose partial
    sums would spill.
    """
    pieces = _pieces(x, 8)
    total = pieces[0]
    for nth in gl.static_range(1, len(pieces)):
        total += pieces[nth]
    return gl.sum(total.reshape(x.shape[0], 4, 2), 2)


@gluon.jit
def any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Return whether any flag of this warp is set. A thread holds one or two of the `flags`.

    The result is a scalar that differs between warps, so no barrier may depend on it. Gluon's own
    reduction would cross warps, through shared memory. Instead, two inline statements share a PTX
    scope: the first votes, and the second reads the vote as a scalar.
    """
    if flags.numel == 32 * gl.num_warps():
        flags = gl.join(flags, flags)
    gl.inline_asm_elementwise(
        "{ .reg .pred found; .reg .b32 either; or.b32 either, $2, $3; setp.ne.b32 found, either, 0;"
        " vote.sync.any.pred found, found, -1; // $0 $1",
        "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, False, 2,
    )  # fmt: skip
    found = gl.inline_asm_elementwise("selp.b32 $0, 1, 0, found; }", "=r", [], gl.int32, False, 1)
    return found != 0


# Probabilities.


@gluon.constexpr_function
def level_for(keys: gl.dtype, values: gl.dtype) -> int:
    """Return LEVEL, the log2 of the probability at the running max, for these operand types.

    The lower it is, the less often a warp needs the true max. But float16 probabilities lose bits
    below 2**-14, so they need a high level. With FP8 keys it can be lower, because the scores are
    already less accurate. Bfloat16 has float32's range, and loses nothing at a low level. It is the
    only type with a negative level, by which `_packing` recognises it.
    """
    return -8 if values.is_bf16() else 7 if keys.is_fp8() else _FP16_LEVEL.value


@gluon.constexpr_function
def _packing(level: int) -> str:
    return f"cvt.rn.{'bf16' if level < 0 else 'f16'}x2.f32 $0, $2, $1;"


@gluon.jit
def _pack(x: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """Convert probabilities to 16 bits, and pack each pair into an int32.

    Across a branch, LLVM would otherwise delay the conversion or split the pairs.
    """
    even, odd = gl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return gl.inline_asm_elementwise(_packing(LEVEL), "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def operand(probs: gl.tensor, TYPE: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    """Unpack the probabilities that `step` returns, as wgmma's A operand unless MMA is None."""
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [probs], (gl.int16, gl.int16), True, 1
    )
    halves = gl.join(even, odd).reshape(probs.shape[0], 2 * probs.shape[1])
    halves = halves.to(TYPE, bitcast=True)
    if MMA is not None:
        halves = as_operand(halves, MMA)
    return halves


@gluon.jit
def _scale_and_bias(row_max: gl.tensor, scale: gl.tensor, LEVEL: gl.constexpr) -> tuple:
    """Return the scale and the bias that give the score `row_max` the probability 2**LEVEL."""
    scale = exact_scale(finite_shift(row_max), scale)
    bias = LEVEL - row_max * scale
    if LEVEL == _FP16_LEVEL:
        # Round down: beside a huge max, the level could otherwise round up past float16's range.
        TEXT: gl.constexpr = "fma.rm.f32 $0, $1, $2, $3;"
        operands = [-row_max, scale, gl.zeros_like(row_max) + LEVEL]
        bias = gl.inline_asm_elementwise(TEXT, "=r,r,r,r", operands, gl.float32, True, 1)
    return scale, bias


@gluon.jit
def _probs(scores: gl.tensor, scale: gl.tensor, bias: gl.tensor, LEVEL: gl.constexpr) -> tuple:
    """Return the packed probabilities, their `thread_sums`, and where some may be too large.

    A thread's sum bounds its probabilities, so the test needs no max over the scores.
    """
    probs = gl.exp2(gl.fma(scores, scale[:, None], bias[:, None]))
    # At float16's level, eight scores equal to the running max would already fail that test. So it
    # is applied to sums of four probabilities instead.
    if LEVEL == _FP16_LEVEL:
        pieces = _pieces(probs, 16)
        sums = thread_sums(pieces[0])
        most = sums
        for nth in gl.static_range(1, len(pieces)):
            four = thread_sums(pieces[nth])
            sums, most = sums + four, gl.maximum(most, four)
        is_over = (most > _MAX_PROB) | (sums != sums)
    else:
        sums = thread_sums(probs)
        is_over = ~(sums <= _MAX_PROB)  # or NaN
    return _pack(probs, LEVEL), sums, is_over


# The online softmax.


@gluon.jit
def begin(
    scores: gl.tensor, scale: gl.tensor, limit: gl.tensor, LEVEL: gl.constexpr
) -> LazySoftmax:
    """Return the state before the first KV tile, given that tile's scores.

    The running max starts as the max over the tile's first 16 keys. At float16's level, where it
    may hardly lag, it is the max over the whole tile.
    """
    row_max = reduce_row_max(
        some_columns(scores, 0, scores.shape[1] if LEVEL == _FP16_LEVEL else 16)
    )
    row_max = gl.convert_layout(row_max, scale.type.layout, assert_trivial=True)
    scale, bias = _scale_and_bias(row_max, scale, LEVEL)
    return LazySoftmax(row_max, scale, bias, gl.zeros_like(thread_sums(scores)), limit)


@gluon.jit
def unseen(like: gl.tensor) -> LazySoftmax:
    """Return an empty state for scores shaped like `like`. Its first step finds the true maxima."""
    zeros = gl.zeros([like.shape[0]], gl.float32, gl.SliceLayout(1, like.type.layout))
    row_sum = gl.zeros_like(thread_sums(like))
    return LazySoftmax(
        zeros - float("inf"), zeros + 1, zeros + float("inf"), row_sum, gl.to_tensor(0.0)
    )


@gluon.jit
def row_scale_since(row_max: gl.tensor, state: LazySoftmax) -> gl.tensor:
    """Return the factor that rescales a sum from an earlier `row_max` to that of the state."""
    return gl.exp2((row_max - finite_shift(state.row_max)) * state.scale)


@gluon.jit
def _is_far(row_max: gl.tensor, scale: gl.tensor, limit: gl.tensor) -> gl.tensor:
    return gl.abs(finite_shift(row_max) * scale) > limit


@gluon.jit
def step(
    state: LazySoftmax,
    scores: gl.tensor,
    scale: gl.tensor,
    acc_o: gl.tensor,
    LEVEL: gl.constexpr,
    exact_scores: gl.constexpr = None,
    context: gl.tuple = None,
) -> tuple:
    """Return the next state, the KV tile's packed probabilities, and the rescaled accumulator.

    The scores are in log2 units once multiplied by each row's positive `scale`. If they come from
    the FP8 tensor cores, a warp may replace them by `exact_scores(*context)`. That function must
    not contain a barrier, since only some warps may call it.
    """
    row_max, factor, bias, row_sum, limit = state
    probs, sums, is_over = _probs(scores, factor, bias, LEVEL)
    if exact_scores is not None:
        is_over |= by_row(_is_far(row_max, factor, limit), is_over)
    if any_in_warp(is_over):
        row_max = gl.maximum(state.row_max, reduce_row_max(scores))
        if exact_scores is not None:
            if any_in_warp(_is_far(row_max, scale, limit)):
                scores = exact_scores(*context)
                row_max = gl.maximum(state.row_max, reduce_row_max(scores))
        factor, bias = _scale_and_bias(row_max, scale, LEVEL)
        finite = gl.where(row_max == -float("inf"), 0.0, bias)
        probs, sums = _probs(scores, factor, finite, LEVEL)[:2]
        row_scale = row_scale_since(
            state.row_max, LazySoftmax(row_max, factor, bias, row_sum, limit)
        )
        row_sum, acc_o = row_sum * by_row(row_scale, row_sum), acc_o * by_row(row_scale, acc_o)
    return LazySoftmax(row_max, factor, bias, row_sum + sums, limit), probs, acc_o


@gluon.jit
def finish(state: LazySoftmax, scale: gl.tensor, LEVEL: gl.constexpr) -> tuple:
    """Return the factor that normalises the accumulator, and the LSE in log2 units."""
    row_sum = gl.convert_layout(gl.sum(state.row_sum, 1), scale.type.layout, assert_trivial=True)
    return reciprocal(row_sum), state.row_max * scale + gl.log2(row_sum * 2.0**-LEVEL)


# The FP8 fallback.


@gluon.constexpr_function
def safe_max(terms: int) -> float:
    """Return the largest running max, in log2 units, at which FP8 sums of `terms` terms will do.

    Each term loses up to 2**-13 of the score, or 0.58 of that as a root mean square. An error of
    0.02 nats keeps the worst row's output within FP8's bound on the relative error, 4e-2. A score
    may exceed the lagging max by 16 - LEVEL, which is the 9 that is subtracted.
    """
    return 0.02 * math.log2(math.e) * 2**13 / (0.58 * math.sqrt(terms)) - 9


@gluon.jit
def _add_part(
    acc: gl.tensor, q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor
) -> gl.tensor:
    """Add `Q K^T` over one head-dim slice, converting FP8 to float16 in registers."""
    COLUMNS: gl.constexpr = q.shape[1]
    MMA: gl.constexpr = acc.type.layout
    for first in gl.static_range(0, COLUMNS, _STEP):
        a = q.slice(first, _STEP, 1).load(gl.DotOperandLayout(0, MMA, 4))
        b = keys.slice(first, _STEP, 1).permute((1, 0)).load(gl.DotOperandLayout(1, MMA, 4))
        acc = mma_v2(a.to(gl.float16), b.to(gl.float16), acc)
    return acc


@gluon.jit
def exact_products(q: gl.tuple, keys: gl.tuple) -> gl.tensor:
    """Return `Q K^T` with float32 sums. `q` and `keys` are FP8 head-dim slices in shared memory."""
    BLOCK_N: gl.constexpr = keys[0].shape[0]
    ROWS: gl.constexpr = q[0].shape[0]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    acc = gl.zeros([ROWS, BLOCK_N], gl.float32, MMA)
    for nth in gl.static_range(len(q)):
        acc = _add_part(acc, q[nth], keys[nth])
    return gl.convert_layout(acc, mma_layout(gl.num_warps(), BLOCK_N), assert_trivial=True)


@gluon.jit
def sampled_limit(
    q: gl.tuple,
    keys: gl.tuple,
    products: gl.tensor,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    TERMS: gl.constexpr,
) -> gl.tensor:
    """Return this warp's `LazySoftmax.limit`, by recomputing SAMPLE keys' `products` from FIRST on.

    If the sample is off, the limit is negative, so every KV tile takes the fallback. `scale` turns
    a product into a score, and broadcasts to [row, key]. The tensor cores' sums have TERMS terms.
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
