"""The top-k's kernel in Gluon. A warp has a stretch of the chunk, and ranks its scores by votes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper.api import barrier
from foveal._runtime.arguments import View
from foveal.indexer.ranges import Ranges
from foveal.indexer.top_k.levels import PARTS, Level, Pages, take_chunk
from foveal.indexer.top_k.threshold import bracket, count_from


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _in_earlier_warps(counts: gl.tensor) -> gl.tensor:
    """The sum of [warp, lane] counts, as int32."""
    own = gl.broadcast(gl.sum(counts.to(gl.int32), 1, keep_dims=True), counts)[0]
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
    low, high, found, certain = bracket(parts, (stop - start).to(gl.float32), k.to(gl.float32))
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
    ranges: Ranges, level: Level, k: gl.tensor, pages: Pages, out: View
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    some = gl.arange(0, 128 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    take_chunk(ranges, level, k, pages, out, some, _choose)
