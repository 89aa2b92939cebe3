"""The indexer and the top-k as one op, which takes as many rows at a time as its scratch holds."""

from collections.abc import Sequence

import torch
import triton.language as tl
from triton import cdiv

from foveal.cache.indices import MAX_SLOTS
from foveal.formats import Quantized
from foveal.indexer.logits import operands
from foveal.indexer.logits.inputs import Logits
from foveal.indexer.logits.operands import Operands, slot
from foveal.indexer.logits.portable import BLOCK
from foveal.indexer.logits.program import logits_launch
from foveal.indexer.logits.reference import logits_of
from foveal.indexer.ranges import new_rows
from foveal.indexer.top_k import program, reference
from foveal.indexer.top_k.levels import MAX_K
from foveal.runtime import checks
from foveal.runtime.arguments import rows
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target, target_of

_DEFAULT_BYTES = 2**30


def _padded(x: Operands) -> int:
    """The columns of a row in scratch, which starts at a multiple of 32 bytes."""
    return max(cdiv(x.keys, 8), 1) * 8


def _row_bytes(x: Operands, count: int, target: Target) -> int:
    """By the back end with the smaller chunks, so that a budget suits either."""
    return 4 * _padded(x) + program.shape_of(x.keys, count, "portable", target).row_bytes


def _check(tensors: Tensors, count: int, budget: int) -> None:
    operands.check_inputs(tensors)
    x = Operands(*tensors)
    checks.check_out("out", x.out, [len(x.q), count], [torch.int32], x.q.device)
    checks.check_limit("k.data", len(x.k) * x.page_size, MAX_SLOTS, "slots")
    if budget < (least := _row_bytes(x, count, target_of(x.q.device))):
        raise ValueError(
            f"max_scratch_bytes is {budget}, too little for one row of {x.keys} keys; pass at"
            f" least {least}"
        )


def _check_contents(tensors: Tensors, count: int, budget: int) -> None:
    x = Operands(*tensors)
    operands.check_contents(x, x.keys)


def _reference(tensors: Tensors, scalars: Sequence[float], count: int, budget: int) -> None:
    _check_contents(tensors, count, budget)
    x = Operands(*tensors)
    for some, logits, _ in logits_of(x, x.keys):
        starts = None if x.starts is None else x.starts[some]
        found = reference.chosen(logits, count, starts, x.ends[some])
        if x.block_table is not None:
            pages = x.block_table[some.start // x.tokens].expand(len(found), -1)
            found = reference.as_slots(found, pages, x.page_size)
        x.out[some] = found


def _program(tensors: Tensors, backend: str, target: Target, count: int, budget: int) -> Program:
    x = Operands(*tensors)
    total, row_bytes = len(x.q), _row_bytes(x, count, target)
    if not total:
        return Program(())
    each = min(budget // row_bytes, total)
    if BLOCK.value <= each < total:
        each -= each % BLOCK.value
    view = program.scratch_view(torch.float32, _padded(x))
    shape = program.shape_of(x.keys, count, backend, target)
    logits, used = Logits(view, x.keys, tl.constexpr(False)), 4 * _padded(x) * each
    table = program.table_of(slot("block_table"), x.block_table, x.page_size, total, len(x.k))
    results = table, rows(slot("out"), x.out)
    launches: list[Launch] = []
    for first in range(0, total, each):
        ranges = operands.row_ranges(x, x.keys, range(first, min(first + each, total)))
        if x.keys:
            launches.append(logits_launch(x, ranges, logits, backend, target))
        launches += program.launches(view, True, ranges, shape, results, used, target)
    return Program(tuple(launches), each * row_bytes, f"{each} rows at a time")


SELECT = Op(
    "select_keys",
    operands.SCHEMA,
    [],
    Family(_check, _reference, _program, _check_contents),
    ("int count", "int max_scratch_bytes"),
    results=("out",),
)


def select_keys(
    q: torch.Tensor,
    k: Quantized,
    weights: torch.Tensor,
    ends: torch.Tensor,
    count: int,
    *,
    starts: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    max_scratch_bytes: int = _DEFAULT_BYTES,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`top_k` of `indexer_logits`, with the same result, but without all the logits at once.

    Args:
        q, k, weights, ends, starts, block_table: As for `indexer_logits`.
        count: How many keys each row selects, from 1 to 8192.
        max_scratch_bytes: The most that the kernels take from PyTorch's allocator, besides `out`.
            The reference refuses the same budgets, but works in float64 and takes more.
        out: Int32 `[rows, count]`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`: each row's keys in the order of their positions, and then -1. With a table they are
        slots of the cache, `page * page_size + offset`. `sparse_mla` takes either as it is.
    """
    checks.check_type("q", q, torch.Tensor, "pass FP8 codes, and fold their scales into weights")
    checks.check_count("count", count, 1, MAX_K)
    if not checks.is_count(max_scratch_bytes, 0):
        raise ValueError(f"max_scratch_bytes is {max_scratch_bytes!r}; pass a Python int from 0 up")
    inputs = q, *operands.key_parts(k), weights, starts, ends, block_table
    if is_new := out is None:
        out = new_rows("q", q, count, torch.int32)
    return SELECT((*inputs, out), (), backend, (count, min(max_scratch_bytes, 2**62)), is_new)
