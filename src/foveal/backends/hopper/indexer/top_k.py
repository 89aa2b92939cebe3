"""The top-k kernel on Hopper. `common/top_k.py` explains the levels and the threshold search.

A CTA holds one chunk of a row in registers, up to 64 scores a thread. Each warp has a contiguous
piece of the chunk. A part is a [warp, lane] tensor with one score for each thread, so columns are
ordered by warp, then by part, then by lane.

Once the threshold is known, each thread marks its selected scores in a word, and the warp
transposes those bits. Each lane then has the marks of 32 neighbouring columns, and lists the marked
ones in shared memory. From there the CTA translates them and stores whole cache lines.

Instructions matter more than bytes here: on long rows, ncu shows the issue slots half busy, and
memory a fifth.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.indexer import RowRanges, prefetch_range, range_of
from foveal.backends.common.paged_kv import divide
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait, prefetch
from foveal.backends.common.top_k import (
    PARTS,
    SlotTable,
    TopKLevel,
    count_at_least,
    find_threshold,
    top_k_of_chunk,
)
from foveal.backends.hopper.pipeline import barrier
from foveal.ops.indexer import MAX_K
from foveal.runtime.arguments import View

_STAGING = gl.constexpr(f"{{ .shared .b16 places[{MAX_K}]; mov.b32 $0, places; }}")


@gluon.jit
def _make_staging() -> gl.tensor:
    """Return the address of a shared array for the selected columns, in 16 bits each.

    It is declared in PTX, because Gluon cannot scatter into its own buffers.
    """
    return gl.inline_asm_elementwise(_STAGING, "=r", [], gl.int32, False, 1)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _warp_sum(counts: gl.tensor) -> gl.tensor:
    """Return each warp's sum of [warp, lane] counts, in all its lanes."""
    return gl.broadcast(gl.sum(counts, 1, keep_dims=True), counts)[0]


@gluon.jit
def _sum_of_earlier_warps(own: gl.tensor) -> gl.tensor:
    """Return the exclusive prefix sum, over the warps, of a result of `_warp_sum`."""
    return gl.associative_scan(own, 0, _add) - own


@gluon.jit
def _vote(flags: gl.tensor) -> tuple:
    """Return how many flags are set in the warp's lower lanes, and in all its lanes."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 all, low; setp.ne.b32 p, $2, 0; vote.sync.ballot.b32 all, p, -1;"
        " mov.b32 low, %lanemask_lt; and.b32 low, low, all; popc.b32 $0, low; popc.b32 $1, all; }",
        "=r,=r,r", [flags.to(gl.int32)], (gl.int32, gl.int32), False, 1,
    )  # fmt: skip


@gluon.jit
def _drop_excess_ties(
    parts: gl.tuple, low: gl.tensor, high: gl.tensor, room: gl.tensor
) -> gl.tuple:
    """Keep the first `room` scores that reach `low` but not `high`, and make the rest NaN."""
    before = _sum_of_earlier_warps(
        _warp_sum(count_at_least(parts, low) - count_at_least(parts, high))
    )
    kept: gl.tuple = ()
    for nth in gl.static_range(len(parts)):
        is_tied = (parts[nth] >= low) & ~(parts[nth] >= high)
        lower, count = _vote(is_tied)
        kept = kept + (gl.where(is_tied & (before + lower >= room), float("nan"), parts[nth]),)
        before += count
    return kept


@gluon.jit
def _selection_mask(
    parts: gl.tuple, low: gl.tensor, FIRST: gl.constexpr, lane: gl.tensor
) -> gl.tensor:
    """Return a word whose bit m, in lane n, says whether part FIRST + n reaches `low` in lane m."""
    word = gl.zeros_like(parts[0]).to(gl.int32)
    for half in gl.static_range(FIRST, min(FIRST + 32, len(parts)), 16):
        bits = gl.zeros_like(parts[0])  # Float32 collects 16 bits in fewer instructions.
        for nth in gl.static_range(min(half + 16, len(parts)) - 1, half - 1, -1):
            bits = 2 * bits + gl.where(parts[nth] >= low, 1.0, 0.0)
        word |= bits.to(gl.int32) << (half - FIRST)
    for level in gl.static_range(5):  # This transposes the warp's 32 x 32 bits.
        word = _swap_bits(word, lane, 1 << level)
    return word


@gluon.jit
def _swap_bits(word: gl.tensor, lane: gl.tensor, APART: gl.constexpr) -> gl.tensor:
    """Do one butterfly step of the bit transposition, between lanes that are APART apart."""
    LOWER: gl.constexpr = 0xFFFFFFFF // ((1 << APART) + 1)  # the bits n with n & APART == 0
    is_upper = lane & APART != 0
    other = gl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1; shf.l.wrap.b32 $0, $0, $0, $3;", "=&r,r,r,r",
        [word, gl.full_like(word, APART), gl.where(is_upper, 32 - APART, APART)],
        gl.int32, False, 1,
    )  # fmt: skip
    kept = gl.where(is_upper, ~LOWER, LOWER)
    return word & kept | other & ~kept


@gluon.jit
def _store_set_bits(word: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    """Store `first + n` for each set bit n, in a sorted shared list that ends at `end`."""
    gl.inline_asm_elementwise(
        "{ .reg .pred more; .reg .b32 left, at, nth, bit; mov.b32 left, $1; mov.b32 at, $3;"
        " next: setp.ne.b32 more, left, 0; @!more bra done; bfind.u32 nth, left;"
        " shl.b32 bit, 1, nth; xor.b32 left, left, bit; add.s32 nth, nth, $2; sub.s32 at, at, 2;"
        " st.shared.u16 [at], nth; bra next; done: bar.warp.sync -1; } // $0",
        "=r,r,r,r,~{memory}", [word, first, end], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _stage_columns(
    parts: gl.tuple, low: gl.tensor, first: gl.tensor, lane: gl.tensor, staged: gl.tensor
) -> None:
    """List the columns of the scores that reach `low` in shared memory, in ascending order.

    `first` is each warp's first column, counted from the chunk's start. A ballot for each part
    would be simpler than the transposition, but takes two `popc`, which run at an eighth of the
    full rate.
    """
    words: gl.tuple = ()
    ends: gl.tuple = ()
    total = gl.zeros_like(first)
    for part in gl.static_range(0, len(parts), 32):
        word = _selection_mask(parts, low, part, lane)
        count = gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], gl.int32, True, 1)
        words, ends = words + (word,), ends + (total + gl.associative_scan(count, 1, _add),)
        total += _warp_sum(count)
    before = _sum_of_earlier_warps(total)
    for nth in gl.static_range(len(words)):
        _store_set_bits(
            words[nth], first + 32 * (32 * nth + lane), staged + 2 * (before + ends[nth])
        )


@gluon.constexpr_function
def _reduction_ptx(how: str, warps: int) -> str:
    """Return the PTX of a CTA-wide reduction. Its scope stays open, with the result in `all`."""
    none = {"add": 0, "min": 2**31 - 1, "max": -(2**31)}[how]
    return (
        "{ .shared .b32 slots[64]; .reg .b32 all, base, at, nth; .reg .pred has;"
        f" redux.sync.{how}.s32 all, $1, -1; mov.b32 base, slots; add.s32 base, base, $2;"
        " mov.b32 nth, %tid.x; shr.u32 nth, nth, 5; mad.lo.s32 at, nth, 4, base;"
        " st.shared.b32 [at], all; bar.sync 0; mov.b32 nth, %laneid; mad.lo.s32 at, nth, 4, base;"
        f" setp.lt.u32 has, nth, {warps}; mov.b32 all, {none}; @has ld.shared.b32 all, [at];"
        f" redux.sync.{how}.s32 all, all, -1; // $0"
    )


@gluon.jit
def _reduce(x: gl.tensor, HOW: gl.constexpr, step: gl.tensor) -> gl.tensor:
    """Reduce one value a thread over the CTA, with one barrier where Gluon's reduction has three.

    Each call site has shared slots of its own, in two halves that alternate with `step`, so that no
    second barrier must protect them. The two statements below share one PTX scope.
    """
    half = gl.zeros_like(x) + (step & 1) * 128
    TEXT: gl.constexpr = _reduction_ptx(HOW, gl.num_warps())
    gl.inline_asm_elementwise(TEXT, "=r,r,r,~{memory}", [x, half], gl.int32, False, 1)
    return gl.inline_asm_elementwise("mov.b32 $0, all; }", "=r", [], gl.int32, False, 1)


@gluon.jit
def _as_score(x: gl.tensor, left: gl.tensor, offset: gl.tensor) -> gl.tensor:
    """Turn NaN into -inf where `left + offset` is positive, which is inside the row's range.

    Outside the range, NaN stays and means no score. This takes half the time of two selects.
    """
    return gl.inline_asm_elementwise(
        "{ .reg .f32 least; add.sat.f32 least, $2, $3; mul.f32 least, least, 0fFF800000;"
        " max.f32 $0, $1, least; }",
        "=f,f,f,f", [x, left, offset], gl.float32, True, 1,
    )  # fmt: skip


@gluon.jit
def _select(
    scores: gl.tensor,
    span: gl.tuple,
    k: gl.tensor,
    staged: gl.tensor,
    CHUNK: gl.constexpr,
    COUNT: gl.constexpr,
    STEP: gl.constexpr,
) -> None:
    """Stage the columns of the chunk's top k, as `top_k_of_chunk` requires of its `select`."""
    gl.static_assert(STEP == 1)
    NUM_WARPS: gl.constexpr = gl.num_warps()
    PER_THREAD: gl.constexpr = CHUNK // PARTS * COUNT // (32 * NUM_WARPS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [NUM_WARPS, 1], [1, 0])
    _, start, stop = span
    warp = gl.arange(0, NUM_WARPS, gl.SliceLayout(1, LAYOUT))[:, None]
    warp, lane = gl.broadcast(warp, gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :])
    own = start + warp * (32 * PER_THREAD) + lane
    pointers, left = scores + own, stop - own
    parts: gl.tuple = ()
    for nth in gl.static_range(PER_THREAD):
        x = gl.load(pointers + 32 * nth, left > 32 * nth, float("nan")).to(gl.float32)
        parts = parts + (_as_score(x, left.to(gl.float32), gl.full_like(x, -32 * nth)),)
    low, high, from_low, from_high = find_threshold(parts, stop - start, k, _reduce)
    if from_low > k:
        parts = _drop_excess_ties(parts, low, high, k - from_high)
    _stage_columns(parts, low, warp * (32 * PER_THREAD), lane, staged)
    barrier()


@gluon.jit
def hopper_top_k_kernel(
    ranges: RowRanges,
    level: TopKLevel,
    k: gl.tensor,
    table: SlotTable,
    out: View,
    resident_ctas: gl.tensor,
) -> None:
    """Select from one chunk of a row.

    `resident_ctas` CTAs run at a time. Each prefetches into L2 the chunk of the CTA that will take
    its place.
    """
    NUM_WARPS: gl.constexpr = gl.num_warps()
    prefetch_range(ranges, divide(gl.program_id(0), level.chunks)[0])
    pdl_wait()
    pdl_launch_dependents()
    row, nth = divide(gl.program_id(0) + resident_ctas, level.chunks)
    if level.source.columns is None and row < ranges.rows:
        start, stop = range_of(ranges, row)
        line = gl.arange(0, level.chunk // 32, gl.BlockedLayout([1], [32], [NUM_WARPS], [0]))
        column = gl.minimum(start + nth * level.chunk + 32 * line, gl.maximum(stop - 1, 0))
        prefetch(
            level.source.scores.ptr + row.to(gl.int64) * level.source.scores.stride[0] + column
        )
    iota = gl.arange(0, 128 * NUM_WARPS, gl.BlockedLayout([1], [32], [NUM_WARPS], [0]))
    top_k_of_chunk(ranges, level, k, table, out, iota, _select, _make_staging())
