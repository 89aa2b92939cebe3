"""The public merge of two attention results over disjoint keys."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from foveal.backends.common.paged_kv import head_rows
from foveal.backends.common.softmax import finite_shift, reciprocal
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.arguments import Int64, View, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NAMES = ("out_a", "lse_a", "out_b", "lse_b", "out", "lse")
_MAX_WIDTH = 2048  # also the values that one program merges
_MAX_ROWS = 2**31 - 1


@triton.jit
def _load_state(
    state: tl.tuple, token: tl.tensor, head: tl.tensor, column: tl.tensor, live: tl.tuple
) -> tuple:
    """An empty state has an LSE of -inf and zeros, whatever it holds."""
    lse = tl.load(head_rows(state[1], token, head), live[0], -float("inf"))
    values = tl.load(head_rows(state[0], token, head) + column, live[1], 0.0).to(tl.float32)
    is_empty = tl.abs(lse) == float("inf")
    return tl.where(is_empty, 0.0, values), tl.where(is_empty, -float("inf"), lse)


@triton.jit
def merge_states_kernel(
    a: tl.tuple,
    b: tl.tuple,
    out: View,
    lse: View,
    size: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row.to(tl.int32) // heads, row.to(tl.int32) % heads
    column = tl.arange(0, COLUMNS)[None, :]
    live = row < size, (row < size) & (column < WIDTH)
    values_a, lse_a = _load_state(a, token, head, column, live)
    values_b, lse_b = _load_state(b, token, head, column, live)
    peak = tl.maximum(lse_a, lse_b)
    weight_a, weight_b = tl.exp(lse_a - finite_shift(peak)), tl.exp(lse_b - finite_shift(peak))
    mass = weight_a + weight_b
    merged = values_a * (weight_a * reciprocal(mass)) + values_b * (weight_b * reciprocal(mass))
    tl.store(head_rows(out, token, head) + column, merged.to(out.ptr.dtype.element_ty), live[1])
    tl.store(head_rows(lse, token, head), peak + tl.log(mass), live[0])


def _program(tensors: Tensors, backend: str, target: Target) -> Program:
    """The same for both kernel back ends."""
    tokens, heads, width = tensors[0].shape
    if tokens * heads == 0:
        return Program(())
    a, b, merged = ((rows(at, tensors[at]), strided(at + 1, tensors[at + 1])) for at in (0, 2, 4))
    columns = triton.next_power_of_2(width)
    block = _MAX_WIDTH // max(columns, 16)
    arguments = (
        a,
        b,
        *merged,
        Int64(tokens * heads),
        heads,
        *map(tl.constexpr, (width, block, columns)),
    )
    launch = Launch(
        merge_states_kernel, triton.cdiv(tokens * heads, block), arguments, {"num_warps": 4}
    )
    return Program((launch,), tiles=f"{block} rows a program")


def _reference(tensors: Tensors, scalars: Sequence[float]) -> None:
    values, lses = (torch.stack([tensors[at], tensors[at + 2]]).double() for at in (0, 1))
    is_empty = lses.isinf()
    lses = lses.masked_fill(is_empty, -torch.inf)
    weighted = values * lses.softmax(0).unsqueeze(-1)
    tensors[4].copy_(weighted.masked_fill(is_empty.unsqueeze(-1), 0.0).sum(0))
    tensors[5].copy_(lses.logsumexp(0))


def _check_first(first: torch.Tensor) -> None:
    checks.check_tensor("out_a", first, _DTYPES)
    checks.check_shape(
        "out_a", first, ["tokens", "heads", "width"], remedy="flatten the batch axes"
    )
    if not 1 <= first.shape[2] <= _MAX_WIDTH:
        raise ValueError(f"out_a has {first.shape[2]} columns; pass 1 to {_MAX_WIDTH} at a time")
    checks.check_limit("out_a", first.shape[0] * first.shape[1], _MAX_ROWS, "rows")


def _check(tensors: Tensors) -> None:
    _check_first(first := tensors[0])
    checks.check_output("out", tensors[4], [first.dtype], first.device)
    for name, x in zip(_NAMES[::2], tensors[::2], strict=True):
        checks.check_tensor(name, x, [first.dtype], first.device)
        checks.check_shape(name, x, first.shape, remedy="give it the shape of out_a")
        checks.check_unit_stride(name, x)
    for name, x in zip(_NAMES[1::2], tensors[1::2], strict=True):
        checks.check_tensor(name, x, [torch.float32], first.device)
        checks.check_shape(
            name, x, first.shape[:2], remedy="pass [tokens, heads], or .T of the reverse"
        )


MERGE_STATES = Op(
    "merge_states",
    "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse",
    [],
    Family(_check, _reference, _program),
    results=("out", "lse"),
    in_place=("out_a", "out_b"),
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
    if is_new := out is None:
        out = new_tensor(out_a, out_a.shape, out_a.dtype, _check_first)
    lse = new_tensor(out_a, out_a.shape[:2], torch.float32, _check_first)
    return MERGE_STATES((out_a, lse_a, out_b, lse_b, out, lse), (), backend, (), is_new)
