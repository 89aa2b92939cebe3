"""The top-k's kernel in Gluon. A warp has a stretch of the chunk, and ranks its scores by votes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper.api import barrier
from foveal._runtime.arguments import View
from foveal._tile.locate import divide
from foveal._tile.ptx import prefetch
from foveal.indexer.ranges import Ranges, range_of
from foveal.indexer.top_k.levels import PARTS, Level, Table, take_chunk
from foveal.indexer.top_k.threshold import bracket, count_from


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
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _in_earlier_warps(counts: gl.tensor) -> gl.tensor:
    """The sum of [warp, lane] counts in the warps before each."""
    own = gl.broadcast(gl.sum(counts, 1, keep_dims=True), counts)[0]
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
def _without_late_ties(
    parts: gl.tuple, low: gl.tensor, high: gl.tensor, room: gl.tensor
) -> gl.tuple:
    """Of the scores that reach `low` but not `high`, only the first so many stay."""
    before = _in_earlier_warps(count_from(parts, low) - count_from(parts, high))
    kept: gl.tuple = ()
    for nth in gl.static_range(len(parts)):
        is_tied = (parts[nth] >= low) & ~(parts[nth] >= high)
        lower, count = _vote(is_tied)
        kept = kept + (gl.where(is_tied & (before + lower >= room), float("nan"), parts[nth]),)
        before += count
    return kept


@gluon.jit
def _choose(
    scores: gl.tensor,
    span: gl.tuple,
    k: gl.tensor,
    chosen: gl.tensor,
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
    own = start + warp * (32 * EACH) + gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :]
    pointers, left = scores + own, stop - own
    parts: gl.tuple = ()
    for nth in gl.static_range(EACH):
        x = gl.load(pointers + 32 * nth, left > 32 * nth).to(gl.float32)
        x = gl.where(x == x, x, -float("inf"))
        parts = parts + (gl.where(left > 32 * nth, x, float("nan")),)
    low, high, found, certain = bracket(parts, stop - start, k, _reduce)
    if found > k:
        parts = _without_late_ties(parts, low, high, k - certain)
    before = _in_earlier_warps(count_from(parts, low))
    for nth in gl.static_range(EACH):
        lower, count = _vote(parts[nth] >= low)
        gl.store(chosen + (before + lower), own + 32 * nth, parts[nth] >= low)
        before += count
    barrier()


@gluon.jit
def hopper_top_k_kernel(
    ranges: Ranges, level: Level, k: gl.tensor, table: Table, out: View, resident: gl.tensor
) -> None:
    """`resident` programs run at a time. Each asks the L2 for the chunk that follows its own."""
    WARPS: gl.constexpr = gl.num_warps()
    row, nth = divide(gl.program_id(0) + resident, level.chunks)
    if level.source.columns is None and row < ranges.rows:
        start, stop = range_of(ranges, row)
        line = gl.arange(0, level.chunk // 32, gl.BlockedLayout([1], [32], [WARPS], [0]))
        column = gl.minimum(start + nth * level.chunk + 32 * line, gl.maximum(stop - 1, 0))
        prefetch(
            level.source.scores.ptr + row.to(gl.int64) * level.source.scores.stride[0] + column
        )
    some = gl.arange(0, 128 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    take_chunk(ranges, level, k, table, out, some, _choose)
