"""Rows of queries, keys and values for Triton kernels, whose tensors have power-of-two widths."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.codec import decode_fp8
from foveal.backends.common.flash import Dropout, heads_view, key_columns, request_rows
from foveal.ops.flash import DROPOUT_LEVELS, FlashAttention
from foveal.runtime.arguments import View
from foveal.runtime.sizes import next_power_of_2

_LEAST_WIDTH = 16  # of a dot's operand


class Plane(NamedTuple):
    """Some columns of a tensor. All but the first are constexprs."""

    view: Any
    first: Any
    size: Any
    width: Any  # the size, padded to a power of two
    is_fnuz: Any  # the flavour, if the view is of bytes


def plane_of(view: View, first: int, size: int, is_fnuz: bool = False) -> Plane:
    width = max(next_power_of_2(size), _LEAST_WIDTH)
    return Plane(view, *map(tl.constexpr, (first, size, width, is_fnuz)))


def planes_of(x: FlashAttention) -> tuple[tuple[Plane, ...], tuple[Plane, ...], Plane]:
    """Those of q, the matching ones of the keys, and that of v."""
    fnuz, columns = x.q.dtype == torch.float8_e4m3fnuz, key_columns(x)
    return (
        tuple(plane_of(heads_view(x, "q"), at, size, fnuz) for _, _, at, size in columns),
        tuple(plane_of(heads_view(x, name), at, size, fnuz) for name, at, _, size in columns),
        plane_of(heads_view(x, "v"), 0, x.v.shape[-1], fnuz),
    )


@triton.jit
def load_plane(plane: Plane, start: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """[token, column], with zeros for negative tokens and for padding. FP8 becomes float16."""
    WIDTH: tl.constexpr = plane.width
    column, live = tl.arange(0, WIDTH)[None, :], token[:, None] >= 0
    if plane.size < WIDTH:
        live &= column < plane.size
    pointers = request_rows(plane.view, start, token[:, None], head) + (plane.first + column)
    found = tl.load(pointers, live, 0)
    if found.dtype == tl.uint8:
        found = decode_fp8(found, "e4m3fnuz" if plane.is_fnuz else "e4m3fn")
    return found


@triton.jit
def load_planes(planes: tl.tuple, start: tl.tensor, token: tl.tensor, head: tl.tensor) -> tuple:
    found: tl.tuple = ()
    for nth in tl.static_range(len(planes)):
        found = found + (load_plane(planes[nth], start, token, head),)
    return found


@triton.jit
def products_of(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """[row of a, row of b] over one or two planes. Float32 is multiplied as such."""
    products = tl.dot(a[0], b[0].T, input_precision="ieee")
    if len(a) > 1:
        products = tl.dot(a[1], b[1].T, products, input_precision="ieee")
    return products


# Which weights dropout keeps: a function of the seed and the place, whatever the tiles.
#
# One call of Philox-4x32-10 decides eight neighbouring keys, with 16 bits for each. Its counter is
# (the keys' eighth, token, head, request). Keys are counted from the request's end, as tiles are.

_LEVELS = tl.constexpr(DROPOUT_LEVELS)


@triton.jit
def kept_tile(
    dropout: Dropout,
    request: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Bool [token, key]. `first` is the first key's position less the keys: a multiple of 8."""
    zeros = tl.zeros([token.shape[0], TILE // 8], tl.int32)
    eighth = (first >> 3) + tl.arange(0, TILE // 8)[None, :]
    counter = zeros + eighth, zeros + token[:, None], zeros + head, zeros + request
    a, b, c, d = tl.philox(
        tl.load(dropout.seed),
        counter[0].to(tl.uint32), counter[1].to(tl.uint32),
        counter[2].to(tl.uint32), counter[3].to(tl.uint32),
    )  # fmt: skip
    words = tl.join(tl.join(a, c), tl.join(b, d))
    numbers = tl.join(words & (_LEVELS - 1), words >> 16).reshape(token.shape[0], TILE)
    return numbers.to(tl.float32) >= dropout.rate * _LEVELS
