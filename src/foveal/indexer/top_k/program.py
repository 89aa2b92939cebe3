"""The launches of a top-k."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from foveal.indexer.ranges import MAX_PROGRAMS, Ranges
from foveal.indexer.top_k.levels import Candidates, Level, Table
from foveal.indexer.top_k.portable import top_k_kernel
from foveal.runtime import checks
from foveal.runtime.arguments import SCRATCH, Int64, Pointer, View, divisor, strided
from foveal.runtime.backends import gluon_guard
from foveal.runtime.launch import Launch
from foveal.runtime.target import Target

_LEAST_CHUNK, _LARGEST_CHUNKS = 4096, {"hopper": 32768, "portable": 16384}


class Shape(NamedTuple):
    """Of each row's work."""

    backend: str
    k: int
    chunk: int
    widths: tuple[int, ...]  # the most candidates at each level

    @property
    def row_bytes(self) -> int:
        """Of scratch. Each level's scores and columns start at a multiple of 16 bytes."""
        return 8 * sum(self.widths[1:])


def shape_of(columns: int, k: int, backend: str, target: Target) -> Shape:
    largest = _LARGEST_CHUNKS[backend] if target.is_gpu else max(4 * next_power_of_2(k), 256)
    chunk, widths = min(max(next_power_of_2(columns), _LEAST_CHUNK), largest), [columns]
    while widths[-1] > chunk:
        widths.append(cdiv(cdiv(widths[-1], chunk) * k, 4) * 4)
    return Shape(backend, k, chunk, tuple(widths))


def scratch_view(dtype: torch.dtype, width: int) -> View:
    """Rows of a multiple of four elements."""
    return View(Pointer(SCRATCH, dtype, aligned=True), (Int64(width, 4),))


def table_of(
    slot: int, table: torch.Tensor | None, page_size: int, rows: int, pages: int
) -> Table | None:
    if table is None:
        return None
    return Table(strided(slot, table), divisor(page_size), divisor(rows // len(table)), pages)


def _launch(shape: Shape, programs: int, arguments: tuple[Any, ...], target: Target) -> Launch:
    if shape.backend == "portable":
        warps = max(shape.chunk // 32, 256) // (64 if target.platform == "hip" else 32)
        return Launch(top_k_kernel, programs, arguments, {"num_warps": warps})
    with gluon_guard():
        from foveal.indexer.top_k.hopper import hopper_top_k_kernel

    # A thread has 64 scores, or 32 if there are processors to spare. On an H200, 64 rows of 8192
    # take 8.6 us with 8 warps and 9.2 with 16, and those of 32768 18 us with 16 and 25 with 8.
    each = 32 if programs <= target.processors else 64
    warps = min(max(shape.chunk // (32 * each), 4), 16)
    arguments = *arguments, target.processors * 16 // warps
    options = {"num_warps": warps, "maxnreg": 128, "launch_pdl": True}
    return Launch(hopper_top_k_kernel, programs, arguments, options)


def launches(
    logits: View,
    is_padded: bool,
    ranges: Ranges,
    shape: Shape,
    results: tuple[Table | None, View],
    used: int,
    target: Target,
) -> list[Launch]:
    """`used` bytes of scratch are not its own. `logits` has the launch's rows, from its pointer on.

    If it `is_padded`, its rows may be read up to a multiple of four columns.
    """
    source, found = Candidates(logits, None, (Int64(0, 4),)), []
    step = tl.constexpr(4 if is_padded and shape.backend == "portable" else 1)
    for number, width in enumerate(shape.widths):
        result, chunks = None, max(cdiv(width, shape.chunk), 1)
        if number + 1 < len(shape.widths):
            size = shape.widths[number + 1]
            views = scratch_view(torch.float32, size), scratch_view(torch.int32, size)
            offsets = Int64(used // 4, 4), Int64(used // 4 + ranges.rows * size, 4)
            result, used = Candidates(*views, offsets), used + 8 * ranges.rows * size
        level = Level(source, result, number, divisor(chunks), tl.constexpr(shape.chunk), step)
        programs = ranges.rows * chunks
        checks.check_limit("the call", programs, MAX_PROGRAMS, "chunks of rows")
        found.append(_launch(shape, programs, (ranges, level, shape.k, *results), target))
        source = result or source
    return found
