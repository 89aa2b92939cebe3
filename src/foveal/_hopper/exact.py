"""When the FP8 tensor cores are too coarse for `Q K^T`, and the product that then replaces theirs.

They cut each term of a sum 13 bits below its largest term or partial sum. That error is in the
score, so it grows with the score's size, or with that of terms which cancel. A warp takes a tile
again in float16 if a row's running max is far from zero, or if a sample of its first tile was off.
It uses mma.sync, which needs neither the other warps nor a widened copy in shared memory.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from foveal._hopper.lazy import any_in_warp, thread_sums
from foveal._hopper.operands import mma_layout
from foveal._hopper.rows import some_columns

SAMPLE = gl.constexpr(16)  # keys
_MOST_SAMPLED_ERROR = gl.constexpr(0.07)  # of four scores together, in log2 units
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_STEP = gl.constexpr(32)  # columns


@gluon.constexpr_function
def safe_max(terms: int) -> float:
    """The size of a running max, in log2 units, up to which sums of so many terms will do.

    Each term loses up to 2**-13 of the score, or 0.58 of that as a root mean square. An error of
    0.02 nats keeps the worst row within 4e-2. A score may lie 9 octaves above the lazy max.
    """
    return 0.02 * math.log2(math.e) * 2**13 / (0.58 * math.sqrt(terms)) - 9


@gluon.jit
def _add_part(
    total: gl.tensor, q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor
) -> gl.tensor:
    COLUMNS: gl.constexpr = q.shape[1]
    for first in gl.static_range(0, COLUMNS, _STEP):
        a = q.slice(first, _STEP, 1).load(gl.DotOperandLayout(0, _MMA, 4))
        b = keys.slice(first, _STEP, 1).permute((1, 0)).load(gl.DotOperandLayout(1, _MMA, 4))
        total = mma_v2(a.to(gl.float16), b.to(gl.float16), total)
    return total


@gluon.jit
def exact_products(q: gl.tuple, keys: gl.tuple) -> gl.tensor:
    """[row, key] with float32 sums, over the matching parts of FP8 tiles in shared memory."""
    TILE: gl.constexpr = keys[0].shape[0]
    ROWS: gl.constexpr = q[0].shape[0]
    total = gl.zeros([ROWS, TILE], gl.float32, _MMA)
    for nth in gl.static_range(len(q)):
        total = _add_part(total, q[nth], keys[nth])
    return gl.convert_layout(total, mma_layout(4, TILE), assert_trivial=True)


@gluon.jit
def sampled_limit(
    q: gl.tuple,
    keys: gl.tuple,
    products: gl.tensor,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    TERMS: gl.constexpr,
) -> gl.tensor:
    """`Lazy.limit` for this warp, by the FP8 `products` of SAMPLE keys from FIRST on.

    `scale` turns a product into a score, and broadcasts to [row, key]. Sums have so many TERMS.
    """
    sample: gl.tuple = ()
    for nth in gl.static_range(len(keys)):
        sample = sample + (keys[nth].slice(FIRST, SAMPLE),)
    found = some_columns(products * scale, FIRST, SAMPLE)
    exact = exact_products(q, sample)
    exact = gl.convert_layout(exact, found.type.layout, assert_trivial=True)
    exact *= some_columns(gl.broadcast(scale, products)[0], FIRST, SAMPLE)
    is_off = any_in_warp(thread_sums(gl.abs(found - exact)) > _MOST_SAMPLED_ERROR)
    return gl.where(is_off, -1.0, safe_max(TERMS))
