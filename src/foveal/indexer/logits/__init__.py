"""The logits by which DeepSeek's indexer ranks keys."""

from collections.abc import Sequence

import torch
import triton.language as tl

from foveal.formats import FLOAT_DTYPES, Quantized
from foveal.indexer.logits import operands, portable, reference
from foveal.indexer.logits.inputs import Logits
from foveal.indexer.logits.operands import Operands
from foveal.indexer.logits.program import audit_launches, logits_launch
from foveal.indexer.ranges import MAX_COLUMNS, new_rows
from foveal.runtime import checks
from foveal.runtime.arguments import rows
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target


def _check(tensors: Tensors, fill: bool, is_packed: bool) -> None:
    operands.check_inputs(tensors)
    x = Operands(*tensors)
    checks.check_out("out", x.out, [len(x.q), "columns"], FLOAT_DTYPES[::-1], x.q.device)
    checks.check_limit("out", x.out.shape[1], MAX_COLUMNS, "columns")


def _keys(x: Operands, is_packed: bool) -> int:
    return x.keys if is_packed else min(x.keys, x.out.shape[1])


def _check_contents(tensors: Tensors, fill: bool, is_packed: bool) -> None:
    x = Operands(*tensors)
    operands.check_contents(x, _keys(x, is_packed))


def _reference(tensors: Tensors, scalars: Sequence[float], fill: bool, is_packed: bool) -> None:
    _check_contents(tensors, fill, is_packed)
    x = Operands(*tensors)
    if fill:
        x.out.fill_(-torch.inf)
    for some, logits, inside in reference.logits_of(x, _keys(x, is_packed)):
        row, key = inside.nonzero().T
        column = inside.cumsum(1)[row, key] - 1 if is_packed else key
        fits = column < x.out.shape[1]
        x.out[some][row[fits], column[fits]] = logits[row, key][fits].to(x.out.dtype)


def _program(
    tensors: Tensors, backend: str, target: Target, fill: bool, is_packed: bool
) -> Program:
    x = Operands(*tensors)
    if not x.out.numel():
        return Program(())
    ranges = operands.row_ranges(x, _keys(x, is_packed), range(len(x.q)))
    logits = Logits(rows(operands.slot("out"), x.out), x.out.shape[1], tl.constexpr(is_packed))
    launches = [portable.fill_launch(ranges, logits)] * fill
    if ranges.columns:
        launches.append(logits_launch(x, ranges, logits, backend, target))
        launches += audit_launches(x, ranges, logits, target)
    return Program(tuple(launches), tiles=", ".join(each.kernel.__name__ for each in launches))


LOGITS = Op(
    "indexer_logits",
    operands.SCHEMA,
    [],
    Family(_check, _reference, _program, _check_contents),
    ("bool fill", "bool is_packed"),  # packed rows start with their first key, and are not filled
    results=("out",),
)


def new_logits(q: torch.Tensor, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Its rows are aligned to 32 bytes or more, whatever their length."""
    checks.check_limit("a row", columns, MAX_COLUMNS, "keys")  # before the allocator objects
    padded = new_rows("q", q, columns + -columns % 16, dtype)
    return padded[..., :columns] if columns % 16 else padded


def indexer_logits(
    q: torch.Tensor,
    k: Quantized,
    weights: torch.Tensor,
    ends: torch.Tensor,
    *,
    starts: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    fill: bool = True,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`logits[m, n] = k.scale[n] * sum_h weights[m, h] * relu(q[m, h] . k[n])`, in range.

    Args:
        q: FP8 `[rows, heads, size]`, with 1 to 64 heads of 32, 64 or 128. Fold any scale of its own
            into `weights`.
        k: `Quantized(codes, scales)` with codes `[keys, size]` like q and a float32 scale for each
            key. With a table the keys are `[pages, page_size]`, or pages of "fp8_indexer" records.
        weights: Float32 `[rows, heads]`, of any sign.
        ends, starts: Int32 `[rows]`. A row has the keys `starts[row]:ends[row]`, clamped to the
            keys and to the columns of `out`. The default start is 0.
        block_table: Int32 `[requests, pages]`, whose requests share the rows equally, in order.
            Keys are then positions within a row's request.
        fill: Whether columns outside a row's range become -inf. Otherwise they are not written.
        out: `[rows, columns]` in float32 (the default), bfloat16 or float16. By default it has a
            column for each key, and its rows are padded, so it need not be contiguous.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".
    """
    checks.check_type("q", q, torch.Tensor, "pass FP8 codes, and fold their scales into weights")
    checks.check_flag("fill", fill)
    inputs = q, *operands.key_parts(k), weights, starts, ends, block_table
    if is_new := out is None:
        out = new_logits(q, operands.most_keys(inputs[1], block_table))
    return LOGITS((*inputs, out), (), backend, (fill, False), is_new)
