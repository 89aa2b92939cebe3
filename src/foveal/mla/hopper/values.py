"""A tile's quantised values as the A operand of V^T P^T, and a store of a block's result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper import fp4, fp8
from foveal._hopper.operands import load_values, value_operand, word_scales
from foveal._tile.queries import Queries
from foveal.mla.hopper.fetch import Keys
from foveal.split.hopper import store_block
from foveal.split.partials import Results
from foveal.split.partition import Segment


@gluon.jit
def load_codes(keys: Keys, stage: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> tuple:
    """The words of both halves of some keys' values, and then any scales of those words."""
    codes = load_values(keys.latent.index(stage).slice(FIRST, COUNT))
    if len(keys.scales):
        codes = codes + (word_scales(keys.scales[0].index(stage).slice(FIRST, COUNT), codes[0]),)
    return codes


@gluon.jit
def decode_half(
    KIND: gl.constexpr, codes: gl.tuple, HALF: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    """[permuted column, key] for half 0 or 1 of the columns."""
    if KIND == "mxfp4":
        columns = fp4.decode_values(codes[HALF], codes[2], HALF)
    else:
        columns = fp8.decode_values(codes[HALF])
    if KIND == "fp8_ds_mla":
        scaled: gl.tuple = ()
        for nth in gl.static_range(len(columns)):
            scaled = scaled + ((columns[nth].to(gl.float32) * codes[2]).to(gl.bfloat16),)
        columns = scaled
    return value_operand(columns, MMA)


@gluon.jit
def store_turned(
    results: Results, queries: Queries, segment: Segment, total: gl.tensor, first: gl.tensor
) -> None:
    """`store_block` for threads with few neighbouring columns, via 16 KB of shared memory."""
    ROWS: gl.constexpr = total.shape[0]
    if ROWS > 8:
        halves = gl.split(total.reshape(2, ROWS // 2, total.shape[1]).permute(1, 2, 0))
        store_turned(results, queries, segment, halves[0], first)
        store_turned(results, queries, segment, halves[1], first + ROWS // 2)
    else:
        BY_ROW: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps(), 1], [1, 0])
        store_block(results, queries, segment, gl.convert_layout(total, BY_ROW), first)
