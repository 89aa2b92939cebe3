"""The order of the scores that reach a top-k's threshold, in Gluon.

Tensors are [warp, lane]. Scores come in the order of their warps, then parts, then lanes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.indexer.top_k.levels import MAX_K
from foveal.indexer.top_k.threshold import count_from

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
