"""The top-k's kernel in Triton."""

import triton
import triton.language as tl

from foveal.backends.common.indexer import Ranges
from foveal.backends.common.top_k import PARTS, Level, Table, bracket, take_chunk
from foveal.runtime.arguments import View


@triton.jit
def _reduce(x: tl.tensor, HOW: tl.constexpr, turn: tl.tensor) -> tl.tensor:
    return tl.sum(x) if HOW == "add" else tl.min(x) if HOW == "min" else tl.max(x)


@triton.jit
def _choose(
    scores: tl.tensor,
    span: tl.tuple,
    k: tl.tensor,
    chosen: tl.tensor,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = CHUNK // PARTS
    first, start, stop = tl.multiple_of(span[0], STEP), span[1], span[2]
    parts: tl.tuple = ()
    for nth in tl.static_range(COUNT):
        at = first + nth * SIZE + tl.arange(0, SIZE)
        x = tl.load(scores + at, at < tl.cdiv(stop, STEP) * STEP, 0.0).to(tl.float32)
        x = tl.where(x == x, x, -float("inf"))
        parts = parts + (tl.where((at >= start) & (at < stop), x, float("nan")),)
    low, high, _, certain = bracket(parts, stop - start, k, _reduce)
    passed = 0
    for nth in tl.static_range(COUNT):
        # Two counts in one word: of scores that reach the high one, and of others above the low.
        marks = tl.where(parts[nth] >= high, 1 << 16, tl.where(parts[nth] >= low, 1, 0))
        before = passed + tl.cumsum(marks, 0) - marks
        ties = before & 0xFFFF
        rank = (before >> 16) + tl.minimum(ties, k - certain)
        is_chosen = (marks > 1) | ((marks == 1) & (ties < k - certain))
        tl.store(chosen + rank, first + nth * SIZE + tl.arange(0, SIZE), is_chosen)
        if nth < COUNT - 1:
            passed += tl.sum(marks)
    tl.debug_barrier()


@triton.jit
def top_k_kernel(ranges: Ranges, level: Level, k: tl.tensor, table: Table, out: View) -> None:
    take_chunk(ranges, level, k, table, out, tl.arange(0, 2048), _choose)
