"""What a decode kernel reads, and the jit functions that Triton and Gluon kernels read it with."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.paged_kv import Requests, head_rows, key_rows
from foveal.backends.common.scores import Block, Queries, place
from foveal.backends.common.softmax import LOG2_E


class Cache(NamedTuple):
    """Views are [pages, page size, KV heads, width], of 16-bit values or else of bytes."""

    data: Any
    rope: Any  # None if any RoPE part is in `data`
    scale: Any  # a pointer to a per-tensor scale, a View of scales that are kept apart, or None
    format: Any  # constexpr: the format's Traits
    rope_at: Any  # constexpr: where a joined RoPE part starts, in elements of `data`


class Inputs(NamedTuple):
    q: Any  # View [tokens, heads, width]
    q_rope: Any  # View, or None if any RoPE part is in `q`
    q_scale: Any  # pointer, or None
    q_fp8: Any  # constexpr: the flavour of an FP8 query, else None
    cache: Any
    softmax_scale: Any
    rank: Any  # constexpr
    rope: Any  # constexpr: the width of the RoPE part, which may be 0


@triton.jit
def score_scale(inputs: Inputs) -> tl.tensor:
    """What turns a product of stored values into a score in log2 units."""
    scale = 1.0
    if inputs.cache.format.scale_per_tensor:
        scale = tl.load(inputs.cache.scale)
    if inputs.q_scale is not None:
        scale *= tl.load(inputs.q_scale)
    return scale * (inputs.softmax_scale * LOG2_E)


@triton.jit
def query_rows(inputs: Inputs, queries: Queries, block: Block, row: tl.tensor) -> tuple:
    """Return pointers to the latent and the RoPE part of a block's rows, and which are live."""
    token, head, live = place(queries, block, row)
    latent = head_rows(inputs.q, block.token + token, head)
    if inputs.q_rope is None:
        rope = latent + inputs.rank
    else:
        rope = head_rows(inputs.q_rope, block.token + token, head)
    return latent, rope, live


@triton.jit
def rope_rows(
    cache: Cache, requests: Requests, page: tl.tensor, position: tl.tensor, kv_head: tl.tensor
) -> tl.tensor:
    """`key_rows` for the RoPE part."""
    if cache.rope is None:
        rows = key_rows(cache.data, requests, page, position, kv_head) + cache.rope_at
    else:
        rows = key_rows(cache.rope, requests, page, position, kv_head)
    return rows
