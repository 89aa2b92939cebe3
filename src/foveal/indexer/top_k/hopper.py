"""The top-k's kernel in Gluon. A warp has a stretch of the chunk, 32 scores to a part."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.paged_kv import divide
from foveal.backends.common.ptx import prefetch, release_next_kernel, wait_for_previous_kernel
from foveal.backends.hopper.pipeline import barrier
from foveal.indexer.ranges import Ranges, prefetch_range, range_of
from foveal.indexer.top_k.levels import PARTS, Level, Table, take_chunk
from foveal.indexer.top_k.ranks import make_staging, stage_places, without_late_ties
from foveal.indexer.top_k.threshold import bracket
from foveal.runtime.arguments import View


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
    wait_for_previous_kernel()
    release_next_kernel()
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
