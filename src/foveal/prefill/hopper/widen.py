"""FP8 tensors as float16 in scratch, where the FP8 tensor cores cannot serve.

They need the values transposed and the weights in three bits, and their sums are too coarse for an
LSE. Under a softcap or ALiBi, the scores would not show when they are too coarse for the output.
Widening in the attention kernel would be repeated for every block of rows.
"""

import torch
import triton
import triton.language as tl

from foveal.backends.common.paged_kv import divide
from foveal.prefill.inputs import request_rows
from foveal.runtime.arguments import SCRATCH, Divisor, Int64, Pointer, View, divisor
from foveal.runtime.launch import Launch

_VALUES = 8192  # of a program


@triton.jit
def widen_kernel(
    source: View,
    scratch: tl.tensor,
    offset: tl.tensor,
    tokens: tl.tensor,
    blocks: Divisor,
    heads: Divisor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """From [start, token, head, column] to a contiguous [start, head, token, column]."""
    rest, head = divide(tl.program_id(0), heads)
    start, block = divide(rest, blocks)
    token, column = block * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (token < tokens) & (column < SIZE)
    codes = tl.load(request_rows(source, start, token, head) + column, live)
    row = (start.to(tl.int64) * heads.value + head) * tokens + token
    values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    tl.store(scratch + offset + row * SIZE + column, values, live)


def widen_launch(source: View, shape: torch.Size, offset: int) -> Launch:
    """For a tensor of [start, token, head, column], to `offset` bytes into scratch."""
    starts, tokens, heads, size = shape
    width = triton.next_power_of_2(size)
    rows = _VALUES // width
    blocks = triton.cdiv(tokens, rows)
    arguments = (
        source, Pointer(SCRATCH, torch.float16, aligned=True), Int64(offset // 2, 8), tokens,
        divisor(blocks), divisor(heads), *map(tl.constexpr, (size, width, rows)),
    )  # fmt: skip
    return Launch(widen_kernel, starts * blocks * heads, arguments, {"num_warps": 4})
