"""The columns of each row's largest logits."""

from collections.abc import Sequence

import torch

from foveal.cache.indices import MAX_SLOTS
from foveal.formats import FLOAT_DTYPES
from foveal.indexer.ranges import (
    MAX_COLUMNS,
    MAX_ROWS,
    check_pages_read,
    check_ranges,
    new_rows,
    ranges_of,
)
from foveal.indexer.top_k import program, reference
from foveal.indexer.top_k.levels import MAX_K
from foveal.runtime import checks
from foveal.runtime.arguments import rows
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target

_LOGITS, _STARTS, _ENDS, _TABLE, _OUT = range(5)


def _check(tensors: Tensors, k: int, page_size: int) -> None:
    logits, starts, ends, table, out = tensors
    checks.check_tensor("logits", logits, FLOAT_DTYPES[::-1])
    checks.check_shape("logits", logits, ["rows", "columns"], remedy="flatten the batch axes")
    checks.check_unit_stride("logits", logits)
    checks.check_limit("logits", len(logits), MAX_ROWS, "rows")
    checks.check_limit("logits", logits.shape[1], MAX_COLUMNS, "columns")
    check_ranges(starts, ends, table, len(logits), logits.device)
    if table is not None and table.shape[1] * page_size < logits.shape[1]:
        raise ValueError(
            f"block_table has {table.shape[1]} pages of {page_size} for {logits.shape[1]} columns;"
            f" pass logits[:, :{table.shape[1] * page_size}]"
        )
    checks.check_out("out", out, [len(logits), k], [torch.int32], logits.device)


def _check_contents(tensors: Tensors, k: int, page_size: int) -> None:
    """All slots of a page that is in range are int32."""
    logits, starts, ends, table, _ = tensors
    if table is not None:
        check_pages_read(starts, ends, table, logits.shape, page_size, MAX_SLOTS // page_size)


def _reference(tensors: Tensors, scalars: Sequence[float], k: int, page_size: int) -> None:
    _check_contents(tensors, k, page_size)
    logits, starts, ends, table, out = tensors
    found = reference.chosen(logits, k, starts, ends)
    if table is not None:
        found = reference.as_slots(found, reference.row_pages(table, len(logits)), page_size)
    out.copy_(found)


def _program(tensors: Tensors, backend: str, target: Target, k: int, page_size: int) -> Program:
    logits, starts, ends, table, out = tensors
    count, columns = logits.shape
    if not count:
        return Program(())
    shape, view = program.shape_of(columns, k, backend, target), rows(_LOGITS, logits)
    is_padded = columns % 4 == 0
    ranges = ranges_of(_STARTS, starts, ends, columns, range(count))
    pages = MAX_SLOTS // (page_size or 1)
    results = program.table_of(_TABLE, table, page_size, count, pages), rows(_OUT, out)
    launches = program.launches(view, is_padded, ranges, shape, results, 0, target)
    tiles = f"chunks of {shape.chunk} columns, {len(launches)} levels"
    return Program(tuple(launches), count * shape.row_bytes, tiles)


TOP_K = Op(
    "top_k",
    "Tensor logits, Tensor? starts, Tensor? ends, Tensor? block_table, Tensor(a!) out",
    [],
    Family(_check, _reference, _program, _check_contents),
    ("int count", "int page_size"),
    results=("out",),
)


def top_k(
    logits: torch.Tensor,
    count: int,
    ends: torch.Tensor | None = None,
    *,
    starts: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    page_size: int | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The columns of each row's `count` largest logits: exact, and the same on every run.

    Of equal logits the lower column wins. NaN counts as -inf, and -0 as 0.

    Args:
        logits: `[rows, columns]` in float32, bfloat16 or float16.
        count: From 1 to 8192.
        ends, starts: Int32 `[rows]`. A row has the columns `starts[row]:ends[row]`, clamped to
            those of `logits`, and the others may hold anything. The defaults are all columns.
        block_table, page_size: Int32 `[requests, pages]`, whose requests share the rows equally.
            With them, column c comes back as `block_table[request, c // page_size] * page_size
            + c % page_size`, which is what `sparse_mla` takes.
        out: Int32 `[rows, count]`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`: columns of `logits` in ascending order, and then -1 if a row has too few.
    """
    checks.check_type("logits", logits, torch.Tensor, "pass what indexer_logits returns")
    checks.check_count("count", count, 1, MAX_K)
    if block_table is None and page_size is not None:
        raise ValueError(
            f"page_size is {page_size!r}, but block_table is None; pass both or neither"
        )
    if block_table is not None:
        checks.check_count("page_size", page_size, 1, MAX_COLUMNS)
    if is_new := out is None:
        out = new_rows("logits", logits, count, torch.int32)
    tensors = logits, starts, ends, block_table, out
    return TOP_K(tensors, (), backend, (count, page_size or 0), is_new)
