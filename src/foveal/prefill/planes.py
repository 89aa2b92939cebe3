"""Rows of queries, keys and values for Triton kernels, whose tensors have power-of-two widths."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.codec import decode_fp8
from foveal.prefill.arguments import heads_view
from foveal.prefill.inputs import request_rows
from foveal.prefill.operands import Operands
from foveal.runtime.arguments import View

_LEAST_WIDTH = 16  # of a dot's operand


class Plane(NamedTuple):
    """Some columns of a tensor. All but the first are constexprs."""

    view: Any
    first: Any
    size: Any
    width: Any  # the size, padded to a power of two
    is_fnuz: Any  # the flavour, if the view is of bytes


def plane_of(view: View, first: int, size: int, is_fnuz: bool = False) -> Plane:
    width = max(triton.next_power_of_2(size), _LEAST_WIDTH)
    return Plane(view, *map(tl.constexpr, (first, size, width, is_fnuz)))


def key_columns(x: Operands) -> list[tuple[str, int, int, int]]:
    """The planes of a key: the tensor of each, its first column there and in q, and its size."""
    size = x.k.shape[-1]
    if x.k_rope is not None:
        return [("k", 0, 0, size), ("k_rope", 0, size, x.k_rope.shape[-1])]
    half = triton.next_power_of_2(size) // 2
    if half >= 64 and size <= half * 3 // 2:  # two planes save a quarter of the products or more
        return [("k", 0, 0, half), ("k", half, half, size - half)]
    return [("k", 0, 0, size)]


def planes_of(x: Operands) -> tuple[tuple[Plane, ...], tuple[Plane, ...], Plane]:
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
