"""`aiter.ops.topk`: the top-k of each row. Foveal's is always what AITER calls stable."""

import torch

from foveal.compat._arguments import as_bool, in_callers_words, token_ends, with_unit_stride
from foveal.ops.indexer import MAX_ROWS, top_k
from foveal.runtime import checks
from foveal.runtime.autograd import sources_of, tie
from foveal.runtime.writes import check_apart

__all__ = ["top_k_per_row_decode", "top_k_per_row_prefill"]

_NAMES = {"count": "k", "starts": "rowStarts", "ends": "rowEnds", "out": "indices"}


def top_k_per_row_prefill(
    logits: torch.Tensor,
    rowStarts: torch.Tensor,
    rowEnds: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor | None,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """`foveal.top_k` of the first `numRows` rows: ascending columns of `logits`, and then -1.

    `values`, if it is given, gets those logits, and 0 beside a -1.
    """
    logits = _logits(logits, numRows, (stride0, stride1), stable)
    starts, ends = _first("rowStarts", rowStarts, numRows), _first("rowEnds", rowEnds, numRows)
    _select(logits, k, starts, ends, indices, values, 0.0)


def top_k_per_row_decode(
    logits: torch.Tensor,
    next_n: int,
    seqLens: torch.Tensor,
    indices: torch.Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
    values: torch.Tensor | None = None,
) -> None:
    """Likewise for `next_n` rows a request, whose last has `seqLens[request]` columns.

    `values` gets -inf beside a -1, because context parallelism ranks them without their indices.
    """
    logits = _logits(logits, numRows, (stride0, stride1), stable)
    checks.check_count("next_n", next_n, 1, MAX_ROWS)
    checks.check_tensor("seqLens", seqLens, [torch.int32], logits.device)
    if seqLens.ndim != 1:
        remedy = "give one for each request"
        checks.check_shape("seqLens", seqLens, ["requests"], ["requests", 1], remedy=remedy)
    lengths = _first("seqLens", seqLens.flatten(), -(-numRows // next_n))
    ends = _first("seqLens", token_ends(lengths, next_n), numRows)
    _select(logits, k, None, ends, indices, values, -torch.inf)


def _gather(
    logits: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, padding: float
) -> None:
    if logits.shape[1]:  # else every index is -1
        columns = indices.clamp_min(0)
        if torch.compiler.is_compiling():  # which takes only a contiguous `out`
            values.copy_(logits.gather(1, columns))
        else:
            torch.gather(logits, 1, columns, out=values)
    values.masked_fill_(indices < 0, padding)


def _first(name: str, x: torch.Tensor, count: int) -> torch.Tensor:
    checks.check_type(name, x, torch.Tensor, "pass one")
    if not x.ndim or x.shape[0] < count:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but numRows calls for {count} along its first axis;"
            " pass at least so many"
        )
    return x if x.shape[0] == count else x[:count]


def _logits(
    logits: torch.Tensor, rows: int, strides: tuple[int, int], stable: bool
) -> torch.Tensor:
    as_bool("stable", stable)
    checks.check_count("numRows", rows, 0, MAX_ROWS)
    logits = _first("logits", logits, rows)
    if logits.stride() != strides or logits.ndim != 2:
        checks.check_shape("logits", logits, ["rows", "columns"], remedy="flatten the batch axes")
        for axis, stride in enumerate(strides):
            if logits.shape[axis] > 1 and stride != logits.stride(axis):
                raise ValueError(
                    f"stride{axis} is {stride!r}, but logits has strides {logits.stride()}; pass"
                    f" logits.stride({axis}), or the view that you mean"
                )
    return with_unit_stride(logits)


def _select(
    logits: torch.Tensor,
    k: int,
    starts: torch.Tensor | None,
    ends: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor | None,
    padding: float,
) -> None:
    rows = logits.shape[0]
    indices = _first("indices", indices, rows)
    if values is not None:
        values = _first("values", values, rows)
        checks.check_tensor("values", values, [logits.dtype], logits.device, "allocate it as that")
        if not torch.compiler.is_compiling():  # which cannot sort symbolic strides
            checks.check_output("values", values, [logits.dtype], logits.device)
        checks.check_shape("values", values, indices.shape, remedy="allocate it like indices")
        check_apart({"values": values}, {"logits": logits, "indices": indices})
    with in_callers_words(_NAMES):
        top_k(logits, k, ends, starts=starts, out=indices)
    if values is not None:
        _gather(logits.detach(), indices, values.detach(), padding)
        tie("top_k", values, sources_of([logits]))
