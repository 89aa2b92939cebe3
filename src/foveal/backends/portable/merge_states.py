"""The kernel of `merge_states`."""

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import head_rows
from foveal.backends.common.softmax import finite_shift, reciprocal
from foveal.ops.merge_states import MAX_WIDTH, MergeStates
from foveal.runtime.arguments import Int64, View, rows, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.sizes import cdiv, next_power_of_2
from foveal.runtime.target import Target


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
    row_max = tl.maximum(lse_a, lse_b)
    weight_a, weight_b = (
        tl.exp(lse_a - finite_shift(row_max)),
        tl.exp(lse_b - finite_shift(row_max)),
    )
    row_sum = weight_a + weight_b
    merged = values_a * (weight_a * reciprocal(row_sum)) + values_b * (
        weight_b * reciprocal(row_sum)
    )
    tl.store(head_rows(out, token, head) + column, merged.to(out.ptr.dtype.element_ty), live[1])
    tl.store(head_rows(lse, token, head), row_max + tl.log(row_sum), live[0])


def merge_states(x: MergeStates, target: Target) -> Program:
    tokens, heads, width = x.out.shape
    if tokens * heads == 0:
        return Program(())
    columns = next_power_of_2(width)
    block_m = MAX_WIDTH // max(columns, 16)
    arguments = (
        (rows(x.out_a), strided(x.lse_a)), (rows(x.out_b), strided(x.lse_b)), rows(x.out),
        strided(x.lse), Int64(tokens * heads), heads, *map(tl.constexpr, (width, block_m, columns)),
    )  # fmt: skip
    launch = Launch(merge_states_kernel, cdiv(tokens * heads, block_m), arguments, {"num_warps": 4})
    return Program((launch,), tiles=lambda: f"{block_m} rows a CTA")
