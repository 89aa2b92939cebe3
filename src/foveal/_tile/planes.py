"""Quantised rows as planes: plane p of n has columns p, p + n and so on.

Codes are loaded as int16, several an element, and taken apart just before the dots. With 16-bit
elements the compiler pipelines the loads and transposes the values with ldmatrix; with 8-bit ones
it does neither, and a kernel takes twice as long.
"""

import torch
import triton
import triton.language as tl

from foveal._runtime.arguments import is_vectorizable
from foveal._runtime.target import Target


def load_mode(target: Target, is_e4m3fn: bool, *parts: torch.Tensor | None) -> str:
    """How a cache's codes are loaded: "bytes", "pairs", or pairs with a "native" conversion."""
    if not all(is_vectorizable(part) for part in parts if part is not None):
        return "bytes"
    return "native" if is_e4m3fn and target.capability >= 89 else "pairs"


@triton.jit
def unzip(x: tl.tensor, PLANES: tl.constexpr) -> tuple:
    planes: tl.tuple = (x,)
    if PLANES > 1:
        even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
        planes = (even, odd)
        if PLANES > 2:
            even, odd = unzip(even, 2), unzip(odd, 2)
            planes = (even[0], odd[0], even[1], odd[1])
    return planes


@triton.jit
def zip_planes(planes: tl.tuple) -> tl.tensor:
    x = planes[0]
    if len(planes) == 2:
        x = tl.interleave(x, planes[1])
    elif len(planes) == 4:
        x = tl.interleave(tl.interleave(x, planes[2]), tl.interleave(planes[1], planes[3]))
    return x


@triton.jit
def load_pairs(rows: tl.tensor, pair: tl.tensor, live: tl.tensor, LOAD: tl.constexpr) -> tl.tensor:
    """[row, pair] bytes as int16. Those that are not live are zeros, never a stale NaN.

    LOAD is a `load_mode`.
    """
    if LOAD == "bytes":
        low = tl.load(rows + 2 * pair, live, 0).to(tl.int16)
        pairs = low | tl.load(rows + 2 * pair + 1, live, 0).to(tl.int16) << 8
    else:
        pairs = tl.load(rows.to(tl.pointer_type(tl.int16)) + pair, live, 0)
    return pairs
