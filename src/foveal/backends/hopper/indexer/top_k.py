"""The order of the scores that reach a top-k's threshold, in Gluon.

Tensors are [warp, lane]. Scores come in the order of their warps, then parts, then lanes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.indexer import Ranges, prefetch_range, range_of
from foveal.backends.common.paged_kv import divide
from foveal.backends.common.ptx import pdl_launch_dependents, pdl_wait, prefetch
from foveal.backends.common.top_k import PARTS, Level, Table, bracket, count_from, take_chunk
from foveal.backends.hopper.pipeline import barrier
from foveal.ops.indexer import MAX_K
from foveal.runtime.arguments import View

_STAGING = gl.constexpr(f"{{ .shared .b16 places[{MAX_K}]; mov.b32 $0, places; }}")


@gluon.jit
def make_staging() -> gl.tensor:
    """An address in shared memory, since Gluon's own buffers cannot be stored to by index."""
    return gl.inline_asm_elementwise(_STAGING, "=r", [], gl.int32, False, 1)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _in_warp(counts: gl.tensor) -> gl.tensor:
    """The sum of [warp, lane] counts, in each lane."""
    return gl.broadcast(gl.sum(counts, 1, keep_dims=True), counts)[0]


@gluon.jit
def _in_earlier(own: gl.tensor) -> gl.tensor:
    """The sum of `_in_warp` over the warps before each."""
    return gl.associative_scan(own, 0, _add) - own


@gluon.jit
def _vote(flags: gl.tensor) -> tuple:
    """Return how many are set in a warp's lower lanes, and in all of them."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 all, low; setp.ne.b32 p, $2, 0; vote.sync.ballot.b32 all, p, -1;"
        " mov.b32 low, %lanemask_lt; and.b32 low, low, all; popc.b32 $0, low; popc.b32 $1, all; }",
        "=r,=r,r", [flags.to(gl.int32)], (gl.int32, gl.int32), False, 1,
    )  # fmt: skip


@gluon.jit
def without_late_ties(
    parts: gl.tuple, low: gl.tensor, high: gl.tensor, room: gl.tensor
) -> gl.tuple:
    """Of the scores that reach `low` but not `high`, only the first so many stay."""
    before = _in_earlier(_in_warp(count_from(parts, low) - count_from(parts, high)))
    kept: gl.tuple = ()
    for nth in gl.static_range(len(parts)):
        is_tied = (parts[nth] >= low) & ~(parts[nth] >= high)
        lower, count = _vote(is_tied)
        kept = kept + (gl.where(is_tied & (before + lower >= room), float("nan"), parts[nth]),)
        before += count
    return kept


@gluon.jit
def _marks(parts: gl.tuple, low: gl.tensor, FIRST: gl.constexpr, lane: gl.tensor) -> gl.tensor:
    """Lane n gets a bit for each lane in which part FIRST + n reaches `low`."""
    word = gl.zeros_like(parts[0]).to(gl.int32)
    for half in gl.static_range(FIRST, min(FIRST + 32, len(parts)), 16):
        bits = gl.zeros_like(parts[0])  # float32 gathers them in fewer instructions
        for nth in gl.static_range(min(half + 16, len(parts)) - 1, half - 1, -1):
            bits = 2 * bits + gl.where(parts[nth] >= low, 1.0, 0.0)
        word |= bits.to(gl.int32) << (half - FIRST)
    for level in gl.static_range(5):  # transposes the warp's 32 x 32 bits
        word = _swap_bits(word, lane, 1 << level)
    return word


@gluon.jit
def _swap_bits(word: gl.tensor, lane: gl.tensor, APART: gl.constexpr) -> gl.tensor:
    LOWER: gl.constexpr = 0xFFFFFFFF // ((1 << APART) + 1)  # bits whose number lacks APART
    is_upper = lane & APART != 0
    other = gl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1; shf.l.wrap.b32 $0, $0, $0, $3;", "=&r,r,r,r",
        [word, gl.full_like(word, APART), gl.where(is_upper, 32 - APART, APART)],
        gl.int32, False, 1,
    )  # fmt: skip
    kept = gl.where(is_upper, ~LOWER, LOWER)
    return word & kept | other & ~kept


@gluon.jit
def _list_marks(word: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    """Store `first` plus the number of each set bit, in order, before a shared address."""
    gl.inline_asm_elementwise(
        "{ .reg .pred more; .reg .b32 left, at, nth, bit; mov.b32 left, $1; mov.b32 at, $3;"
        " next: setp.ne.b32 more, left, 0; @!more bra done; bfind.u32 nth, left;"
        " shl.b32 bit, 1, nth; xor.b32 left, left, bit; add.s32 nth, nth, $2; sub.s32 at, at, 2;"
        " st.shared.u16 [at], nth; bra next; done: bar.warp.sync -1; } // $0",
        "=r,r,r,r,~{memory}", [word, first, end], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def stage_places(
    parts: gl.tuple, low: gl.tensor, first: gl.tensor, lane: gl.tensor, staged: gl.tensor
) -> None:
    """Of the scores that reach `low`, where `first` is the place of a warp's first.

    A vote for each part would take two counts of bits, which run at an eighth of the full rate.
    """
    words: gl.tuple = ()
    ends: gl.tuple = ()
    total = gl.zeros_like(first)
    for part in gl.static_range(0, len(parts), 32):
        word = _marks(parts, low, part, lane)
        count = gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], gl.int32, True, 1)
        words, ends = words + (word,), ends + (total + gl.associative_scan(count, 1, _add),)
        total += _in_warp(count)
    before = _in_earlier(total)
    for nth in gl.static_range(len(words)):
        _list_marks(words[nth], first + 32 * (32 * nth + lane), staged + 2 * (before + ends[nth]))


# The top-k's kernel in Gluon. A warp has a stretch of the chunk, 32 scores to a part.


@gluon.constexpr_function
def _reduction(how: str, warps: int) -> str:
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
def _reduce(x: gl.tensor, HOW: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    """Of a value in each thread, with one barrier where Gluon's own has three.

    Each use has slots of its own, in two halves for the turns. Two statements share a PTX scope.
    """
    half = gl.zeros_like(x) + (turn & 1) * 128
    TEXT: gl.constexpr = _reduction(HOW, gl.num_warps())
    gl.inline_asm_elementwise(TEXT, "=r,r,r,~{memory}", [x, half], gl.int32, False, 1)
    return gl.inline_asm_elementwise("mov.b32 $0, all; }", "=r", [], gl.int32, False, 1)


@gluon.jit
def _as_score(x: gl.tensor, left: gl.tensor, offset: gl.tensor) -> gl.tensor:
    """NaN becomes -inf where `left + offset` is positive, in half the time of two selects."""
    return gl.inline_asm_elementwise(
        "{ .reg .f32 least; add.sat.f32 least, $2, $3; mul.f32 least, least, 0fFF800000;"
        " max.f32 $0, $1, least; }",
        "=f,f,f,f", [x, left, offset], gl.float32, True, 1,
    )  # fmt: skip


@gluon.jit
def _choose(
    scores: gl.tensor,
    span: gl.tuple,
    k: gl.tensor,
    staged: gl.tensor,
    CHUNK: gl.constexpr,
    COUNT: gl.constexpr,
    STEP: gl.constexpr,
) -> None:
    gl.static_assert(STEP == 1)
    WARPS: gl.constexpr = gl.num_warps()
    EACH: gl.constexpr = CHUNK // PARTS * COUNT // (32 * WARPS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    _, start, stop = span
    warp = gl.arange(0, WARPS, gl.SliceLayout(1, LAYOUT))[:, None]
    warp, lane = gl.broadcast(warp, gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :])
    own = start + warp * (32 * EACH) + lane
    pointers, left = scores + own, stop - own
    parts: gl.tuple = ()
    for nth in gl.static_range(EACH):
        x = gl.load(pointers + 32 * nth, left > 32 * nth, float("nan")).to(gl.float32)
        parts = parts + (_as_score(x, left.to(gl.float32), gl.full_like(x, -32 * nth)),)
    low, high, found, certain = bracket(parts, stop - start, k, _reduce)
    if found > k:
        parts = without_late_ties(parts, low, high, k - certain)
    stage_places(parts, low, warp * (32 * EACH), lane, staged)
    barrier()


@gluon.jit
def hopper_top_k_kernel(
    ranges: Ranges, level: Level, k: gl.tensor, table: Table, out: View, resident: gl.tensor
) -> None:
    """`resident` programs run at a time. Each asks the L2 for the chunk that follows its own."""
    WARPS: gl.constexpr = gl.num_warps()
    prefetch_range(ranges, divide(gl.program_id(0), level.chunks)[0])
    pdl_wait()
    pdl_launch_dependents()
    row, nth = divide(gl.program_id(0) + resident, level.chunks)
    if level.source.columns is None and row < ranges.rows:
        start, stop = range_of(ranges, row)
        line = gl.arange(0, level.chunk // 32, gl.BlockedLayout([1], [32], [WARPS], [0]))
        column = gl.minimum(start + nth * level.chunk + 32 * line, gl.maximum(stop - 1, 0))
        prefetch(
            level.source.scores.ptr + row.to(gl.int64) * level.source.scores.stride[0] + column
        )
    some = gl.arange(0, 128 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    take_chunk(ranges, level, k, table, out, some, _choose, make_staging())
