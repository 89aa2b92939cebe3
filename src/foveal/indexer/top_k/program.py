"""The launches of a top-k, which are the same for both kernel back ends."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from foveal._runtime import checks
from foveal._runtime.arguments import SCRATCH, Int64, Pointer, View, divisor, strided
from foveal._runtime.launch import Launch
from foveal._runtime.target import Target
from foveal.indexer.ranges import MAX_PROGRAMS, Ranges
from foveal.indexer.top_k.kernel import ALIGNMENT, Candidates, Level, Pages, top_k_kernel

MAX_K = 8192  # a quarter of the largest chunk, so that each level has a quarter of the work
_LEAST_CHUNK, _LARGEST_CHUNK = 4096, 32768
TUNE: dict = {}


class Shape(NamedTuple):
    """Of each row's work."""

    k: int
    chunk: int
    widths: tuple[int, ...]  # the most candidates at each level

    @property
    def row_bytes(self) -> int:
        """Of scratch. Each level's scores and columns start at a multiple of 16 bytes."""
        return 8 * sum(self.widths[1:])


def shape_of(columns: int, k: int, target: Target) -> Shape:
    largest = _LARGEST_CHUNK if target.is_gpu else max(4 * next_power_of_2(k), 256)
    chunk, widths = min(max(next_power_of_2(columns), _LEAST_CHUNK), largest), [columns]
    while widths[-1] > chunk:
        widths.append(cdiv(cdiv(widths[-1], chunk) * k, 4) * 4)
    return Shape(k, chunk, tuple(widths))


def scratch_view(dtype: torch.dtype, width: int) -> View:
    """Rows of a multiple of four elements."""
    return View(Pointer(SCRATCH, dtype, aligned=True), (Int64(width, 4),))


def pages_of(slot: int, table: torch.Tensor | None, page_size: int, rows: int) -> Pages | None:
    if table is None:
        return None
    return Pages(strided(slot, table), divisor(page_size), divisor(rows // len(table)))


def _options(chunk: int, rows: int, target: Target) -> dict[str, Any]:
    """A thread has 64 scores, or fewer if there are processors to spare."""
    threads = 512 if rows <= target.processors else max(chunk // TUNE.get("each", 64), 128)
    return {"num_warps": TUNE.get("warps", threads // (64 if target.platform == "hip" else 32))}


def launches(
    logits: View,
    is_padded: bool,
    ranges: Ranges,
    shape: Shape,
    results: tuple[Pages | None, View],
    used: int,
    target: Target,
) -> list[Launch]:
    """`used` bytes of scratch are not its own. `logits` has the launch's rows, from its pointer on.

    If it `is_padded`, its rows may be read up to a multiple of four columns.
    """
    source, found = Candidates(logits, None, (Int64(0, 4),)), []
    for number, width in enumerate(shape.widths):
        result, chunks = None, max(cdiv(width, shape.chunk), 1)
        if number + 1 < len(shape.widths):
            size = shape.widths[number + 1]
            views = scratch_view(torch.float32, size), scratch_view(torch.int32, size)
            offsets = Int64(used // 4, 4), Int64(used // 4 + ranges.rows * size, 4)
            result, used = Candidates(*views, offsets), used + 8 * ranges.rows * size
        step = ALIGNMENT if is_padded or number else tl.constexpr(1)
        level = Level(source, result, number, divisor(chunks), tl.constexpr(shape.chunk), step)
        checks.check_limit("the call", ranges.rows * chunks, MAX_PROGRAMS, "chunks of rows")
        options = _options(shape.chunk, ranges.rows * chunks, target)
        found.append(
            Launch(top_k_kernel, ranges.rows * chunks, (ranges, level, shape.k, *results), options)
        )
        source = result or source
    return found
