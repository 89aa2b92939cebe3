"""The public merge of two attention results over disjoint keys."""

import sys
from typing import NamedTuple

import torch

from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.op import Op
from foveal.runtime.record import Result

MAX_WIDTH = 2048
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MAX_ROWS = 2**31 - 1


class MergeStates(NamedTuple):
    out_a: torch.Tensor  # [tokens, heads, width]
    lse_a: torch.Tensor  # [tokens, heads]
    out_b: torch.Tensor
    lse_b: torch.Tensor
    out: Result
    lse: Result


def _check_first(first: torch.Tensor) -> None:
    checks.check_tensor("out_a", first, _DTYPES)
    checks.check_shape(
        "out_a", first, ["tokens", "heads", "width"], remedy="flatten the batch axes"
    )
    if not 1 <= first.shape[2] <= MAX_WIDTH:
        raise ValueError(f"out_a has {first.shape[2]} columns; pass 1 to {MAX_WIDTH} at a time")
    checks.check_limit("out_a", first.shape[0] * first.shape[1], _MAX_ROWS, "rows")


def _check(x: MergeStates) -> None:
    _check_first(first := x.out_a)
    checks.check_output("out", x.out, [first.dtype], first.device)
    for name, out in (("out_a", x.out_a), ("out_b", x.out_b), ("out", x.out)):
        checks.check_tensor(name, out, [first.dtype], first.device)
        checks.check_shape(name, out, first.shape, remedy="give it the shape of out_a")
        checks.check_unit_stride(name, out)
    for name, lse in (("lse_a", x.lse_a), ("lse_b", x.lse_b), ("lse", x.lse)):
        checks.check_tensor(name, lse, [torch.float32], first.device)
        remedy = "pass [tokens, heads], or .T of the reverse"
        checks.check_shape(name, lse, first.shape[:2], remedy=remedy)


MERGE_STATES = Op(
    "merge_states",
    "merge_states",
    MergeStates,
    _check,
    in_place=dict.fromkeys(("out_a", "out_b"), sys.maxsize),
)


def merge_states(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge attention over two disjoint sets of keys into attention over both.

    An LSE of -inf or +inf marks a row that saw no key, and that row of its output is ignored. It
    has no gradient.

    Args:
        out_a, out_b: `[tokens, heads, width]`, both bfloat16, float16 or float32.
        lse_a, lse_b: float32 `[tokens, heads]` natural log-sum-exps, with any strides.
        out: Like `out_a`. It may be `out_a` or `out_b` itself.
        backend: As for `mla_decode`.

    Returns:
        `(out, lse)`. A row that is empty in both states is zeros, and its LSE is -inf.
    """
    checks.check_type("out_a", out_a, torch.Tensor, "pass an attention output")
    shape = tuple(out_a.shape)  # which is sliced faster than a `torch.Size`
    if is_new := out is None:
        out = new_tensor(out_a, shape, out_a.dtype, _check_first)
    lse = new_tensor(out_a, shape[:2], torch.float32, _check_first)
    return MERGE_STATES(MergeStates(out_a, lse_a, out_b, lse_b, out, lse), backend, is_new)
