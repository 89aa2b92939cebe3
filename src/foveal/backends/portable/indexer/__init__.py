"""The launches of the indexer's three ops. Another back end may bring kernels of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.indexer import MAX_CTAS, Logits, Ranges, inputs_of, ranges_of
from foveal.backends.common.top_k import Candidates, Level, Table
from foveal.backends.portable.indexer.logits import (
    BLOCK,
    audit_launch,
    block_launch,
    fill_launch,
    row_launch,
)
from foveal.backends.portable.indexer.top_k import top_k_kernel
from foveal.ops.batch import MAX_SLOTS
from foveal.ops.indexer import (
    USUAL_CHUNK,
    IndexerInputs,
    IndexerLogits,
    Levels,
    SelectKeys,
    TopK,
    top_k_levels,
)
from foveal.runtime import checks
from foveal.runtime.arguments import Int64, Pointer, View, divisor, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.operands import SCRATCH
from foveal.runtime.sizes import cdiv, maximum, minimum, where
from foveal.runtime.target import Target

_LEAST_BLOCK = 16  # rows over the same keys, below which each goes alone


class Kernels(NamedTuple):
    """What differs between back ends."""

    logits: Callable[[IndexerInputs, Ranges, Logits, Target], Launch]  # for Q tiles of rows
    top_k: Callable[[int, int, tuple[Any, ...], Target], Launch]  # chunk, CTAs, arguments
    largest_chunk: int
    reads_fours: bool  # the top-k loads four columns at a time if rows are padded to that


def _top_k_launch(chunk: int, ctas: int, arguments: tuple[Any, ...], target: Target) -> Launch:
    warps = max(chunk // 32, 256) // (64 if target.platform == "hip" else 32)
    return Launch(top_k_kernel, ctas, arguments, {"num_warps": warps})


KERNELS = Kernels(
    lambda x, ranges, logits, target: block_launch(inputs_of(x, target), ranges, logits, target),
    _top_k_launch,
    USUAL_CHUNK,
    reads_fours=True,
)


def _logits_launch(
    x: IndexerInputs, ranges: Ranges, logits: Logits, target: Target, kernels: Kernels
) -> Launch:
    """For some rows. The kernel depends on the whole call alone, and so do the logits' bits."""
    if x.tokens < _LEAST_BLOCK:
        return row_launch(inputs_of(x, target), ranges, logits, target)
    launch = kernels.logits(x, ranges, logits, target)
    checks.check_limit("the call", launch.ctas, MAX_CTAS, "tiles of logits")
    return launch


def _scratch_view(dtype: torch.dtype, width: int) -> View:
    """Rows of a multiple of four elements."""
    return View(Pointer(SCRATCH, dtype, aligned=True), (Int64(width, 4),))


def _table(table: torch.Tensor | None, page_size: int, count: int, pages: int) -> Table | None:
    if table is None:
        return None
    return Table(strided(table), divisor(page_size), divisor(count // table.shape[0]), pages)


def _top_k_launches(
    logits: View,
    is_padded: bool,
    ranges: Ranges,
    levels: Levels,
    results: tuple[Table | None, View],
    used: int,
    target: Target,
    kernels: Kernels,
) -> list[Launch]:
    """A launch for each level. The first `used` bytes of scratch are not theirs.

    `logits` starts at the launch's first row. If it `is_padded`, its rows may be read up to a
    multiple of four columns.
    """
    source, found = Candidates(logits, None, (Int64(0, 4),)), []
    step = tl.constexpr(4 if kernels.reads_fours and is_padded else 1)
    for number, width in enumerate(levels.widths):
        result, chunks = None, maximum(cdiv(width, levels.chunk), 1)
        if number + 1 < len(levels.widths):
            size = levels.widths[number + 1]
            views = _scratch_view(torch.float32, size), _scratch_view(torch.int32, size)
            offsets = Int64(used // 4, 4), Int64(used // 4 + ranges.rows * size, 4)
            result, used = Candidates(*views, offsets), used + 8 * ranges.rows * size
        level = Level(source, result, number, divisor(chunks), tl.constexpr(levels.chunk), step)
        ctas, arguments = ranges.rows * chunks, (ranges, level, levels.selected, *results)
        checks.check_limit("the call", ctas, MAX_CTAS, "chunks of rows")
        found.append(kernels.top_k(levels.chunk, ctas, arguments, target))
        source = result or source
    return found


def indexer_logits(call: IndexerLogits, target: Target, kernels: Kernels = KERNELS) -> Program:
    x, (count, columns) = call.inputs, call.out.shape
    if not call.out.numel():
        return Program(())
    ranges = ranges_of(x, call.keys, 0, count)
    logits = Logits(rows(call.out), columns, tl.constexpr(call.is_packed))
    launches = [fill_launch(ranges, logits)] if call.fill else []
    if ranges.columns:
        launches.append(_logits_launch(x, ranges, logits, target, kernels))
        if x.block_table is not None and not x.tokens < _LEAST_BLOCK:
            launches.append(audit_launch(inputs_of(x, target), ranges, logits))
    return Program(tuple(launches), tiles=lambda: ", ".join(x.kernel.__name__ for x in launches))


def top_k(x: TopK, target: Target, kernels: Kernels = KERNELS) -> Program:
    count, columns = x.logits.shape
    if not count:
        return Program(())
    levels = top_k_levels(columns, x.selected, kernels.largest_chunk, target)
    table = _table(x.block_table, x.page_size, count, MAX_SLOTS // maximum(x.page_size, 1))
    launches = _top_k_launches(
        rows(x.logits), columns % 4 == 0, ranges_of(x, columns, 0, count), levels,
        (table, rows(x.out)), 0, target, kernels,
    )  # fmt: skip
    tiles = f"chunks of {levels.chunk} columns, {len(launches)} levels"
    return Program(tuple(launches), count * levels.row_bytes, lambda: tiles)


def select_keys(call: SelectKeys, target: Target, kernels: Kernels = KERNELS) -> Program:
    """The logits and the top-k of as many rows at a time as the scratch holds."""
    x, total, row_bytes = call.inputs, call.out.shape[0], call.row_bytes(target)
    if not total:
        return Program(())
    each = minimum(call.max_scratch_bytes // row_bytes, total)
    each -= where((each >= BLOCK.value) & (each < total), each % BLOCK.value, 0)
    view = _scratch_view(torch.float32, call.padded_keys)
    levels = top_k_levels(x.keys, call.selected, kernels.largest_chunk, target)
    logits, used = Logits(view, x.keys, tl.constexpr(False)), 4 * call.padded_keys * each
    results = _table(x.block_table, x.page_size, total, x.k.shape[0]), rows(call.out)
    launches: list[Launch] = []
    first = 0
    while first < total:
        ranges = ranges_of(x, x.keys, first, minimum(each, total - first))
        if x.keys:
            launches.append(_logits_launch(x, ranges, logits, target, kernels))
        launches += _top_k_launches(view, True, ranges, levels, results, used, target, kernels)
        first += each
    return Program(tuple(launches), each * row_bytes, lambda: f"{each} rows at a time")
