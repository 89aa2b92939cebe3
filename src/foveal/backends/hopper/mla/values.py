"""A tile's quantised values as the A operand of V^T P^T, and a store of a block's result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.merge import Results
from foveal.backends.common.scheduler import Segment
from foveal.backends.common.scores import Queries
from foveal.backends.hopper.dequant import load_values, word_scales
from foveal.backends.hopper.mla.fetch import Keys
from foveal.backends.hopper.split_kv import store_q_tile


@gluon.jit
def load_codes(keys: Keys, stage: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> tuple:
    """The words of both halves of some keys' values, and then any scales of those words."""
    codes = load_values(keys.latent.index(stage).slice(FIRST, COUNT))
    if len(keys.scales):
        codes = codes + (word_scales(keys.scales[0].index(stage).slice(FIRST, COUNT), codes[0]),)
    return codes


@gluon.jit
def store_turned(
    results: Results, queries: Queries, segment: Segment, total: gl.tensor, first: gl.tensor
) -> None:
    """`store_q_tile` for threads with few neighbouring columns, via 16 KB of shared memory."""
    ROWS: gl.constexpr = total.shape[0]
    if ROWS > 8:
        halves = gl.split(total.reshape(2, ROWS // 2, total.shape[1]).permute(1, 2, 0))
        store_turned(results, queries, segment, halves[0], first)
        store_turned(results, queries, segment, halves[1], first + ROWS // 2)
    else:
        BY_ROW: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps(), 1], [1, 0])
        store_q_tile(results, queries, segment, gl.convert_layout(total, BY_ROW), first)
