"""What a KV tile in int4 needs beside its codes, in Hopper's paged kernels: a scale for each key.

The m16 kernel keeps the scales in stages of their own, and multiplies them into the scores and the
probabilities, which are far fewer than the values. `cp.async` copies at least four bytes, so it
takes them in pairs of neighbouring keys. Scales that do not lie in such pairs are loaded and stored
instead, which stalls the loop.

The helper of the m128 kernel has a thread for each key, which holds that key's scale in a register.
It multiplies the levels by it as it widens them, which is exact.

Throughout, `scales` is a tuple with the View of each of K and V that is in int4.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.int4 import decode_levels
from foveal.backends.common.paged import PagedInputs, is_loaded, load_token_scales
from foveal.backends.common.paged_kv import Requests, key_rows, page_of
from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.hopper.pipeline import async_load
from foveal.runtime.arguments import View


@gluon.jit
def scales_of(inputs: PagedInputs) -> tuple:
    """Return `scales`. Triton 3.6 would forget a View's field names in a sum of tuples."""
    if inputs.k_parts == 4 and inputs.v_parts == 4:
        found: gl.tuple = inputs.k_token_scales, inputs.v_token_scales
    elif inputs.k_parts == 4 or inputs.v_parts == 4:
        found = (inputs.k_token_scales if inputs.k_parts == 4 else inputs.v_token_scales,)
    else:
        found = ()
    return found


@gluon.jit
def _pages_at(requests: Requests, segment: Segment, position: gl.tensor) -> gl.tensor:
    return page_of(requests, segment.start, position, position < segment.keys)


# The m16 kernel. A stage has a word for each pair of keys, as [packed head, pair].


@gluon.jit
def make_scale_buffers(scales: gl.tuple, partition: Partition, STAGES: gl.constexpr) -> tuple:
    WORDS: gl.constexpr = partition.queries.packed_heads * partition.block_n // 2
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    found: gl.tuple = ()
    for _ in gl.static_range(len(scales)):
        found = found + (gl.allocate_shared_memory(gl.int32, [STAGES, WORDS], LAYOUT),)
    return found


@gluon.jit
def _pairs(partition: Partition, segment: Segment, tile: gl.tensor) -> tuple:
    """Return the KV head of each word of a stage, and the position of its first key."""
    HEADS: gl.constexpr = partition.queries.packed_heads
    PAIRS: gl.constexpr = partition.block_n // 2
    word = gl.arange(0, HEADS * PAIRS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    kv_head = segment.q_tile.kv_head * HEADS + word // PAIRS
    return kv_head, tile * partition.block_n + word % PAIRS * 2


@gluon.jit
def look_up_pairs(
    partition: Partition, segment: Segment, tile: gl.tensor, ARE_PAIRED: gl.constexpr
) -> tuple:
    """Return a tuple with the page of each pair if the scales ARE_PAIRED, or else an empty one."""
    found: gl.tuple = ()
    if ARE_PAIRED:
        found = (_pages_at(partition.requests, segment, _pairs(partition, segment, tile)[1]),)
    return found


@gluon.jit
def _load_bits(
    scales: View, requests: Requests, segment: Segment, kv_head: gl.tensor, position: gl.tensor
) -> gl.tensor:
    page = _pages_at(requests, segment, position)
    pointers = key_rows(scales, requests, page, position, kv_head)
    found = gl.load(pointers, is_loaded(requests, segment, page, position), 0.0)
    return found.to(gl.uint16, bitcast=True).to(gl.int32)


@gluon.jit
def copy_scales(
    scales: gl.tuple,
    partition: Partition,
    segment: Segment,
    buffers: gl.tuple,
    stage: gl.tensor,
    tile: gl.tensor,
    pages: gl.tuple,
) -> None:
    """Start copying a KV tile's scales. A pair is copied if either of its keys is loaded."""
    for nth in gl.static_range(len(scales)):
        kv_head, position = _pairs(partition, segment, tile)
        if len(pages):
            pointers = key_rows(scales[nth], partition.requests, pages[0], position, kv_head)
            nearer = gl.where(position < segment.low, position + 1, position)
            live = is_loaded(partition.requests, segment, pages[0], nearer)
            pointers = pointers.to(gl.pointer_type(gl.int32))
            async_load(buffers[nth].index(stage), pointers, live, cache_modifier=".ca")
        else:
            even = _load_bits(scales[nth], partition.requests, segment, kv_head, position)
            odd = _load_bits(scales[nth], partition.requests, segment, kv_head, position + 1)
            buffers[nth].index(stage).store(even | odd << 16)


@gluon.jit
def load_scale_words(
    words: gl.shared_memory_descriptor, like: gl.tensor, segment: Segment, first: gl.tensor
) -> gl.tensor:
    """Load a stage for `like`, [split, row block, packed head, row, key], with pairs for keys.

    A pair's other half may be a stale NaN. With `first`, the KV tile's position, it becomes 0.
    """
    SPLITS: gl.constexpr = like.shape[0]
    HEADS: gl.constexpr = like.shape[2]
    PAIRS: gl.constexpr = like.shape[4] // 2
    # Reducing a dummy backwards gives the layout in which the load needs no shuffle.
    every = gl.sum(like.reshape(SPLITS, like.shape[1], HEADS, like.shape[3], PAIRS, 2), 5)
    own = gl.sum(gl.sum(every, 3), 1)
    FLAT: gl.constexpr = own.permute(1, 0, 2).reshape(words.shape).type.layout
    x = words.load(FLAT)
    if first is not None:
        if (first < segment.low) | (first + 2 * SPLITS * PAIRS > segment.keys):
            position = first + gl.arange(0, words.shape[0], FLAT) % (SPLITS * PAIRS) * 2
            x = gl.where(position + 1 == segment.low, x & -0x10000, x)
            x = gl.where(position + 1 == segment.keys, x & 0xFFFF, x)
    x = x.reshape(HEADS, SPLITS, PAIRS).permute(1, 0, 2)
    x = gl.convert_layout(x, own.type.layout, assert_trivial=True)
    return gl.broadcast(gl.expand_dims(gl.expand_dims(x, 1), 3), every)[0]


@gluon.jit
def scales_in(words: gl.tensor) -> gl.tensor:
    """Unpack [row, pair] to float32 [row, key]."""
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))
    return (
        halves.reshape(words.shape[0], 2 * words.shape[1])
        .to(gl.float16, bitcast=True)
        .to(gl.float32)
    )


@gluon.jit
def larger_scales(words: gl.tensor, others: gl.tensor) -> gl.tensor:
    """Return the larger size in each half of the words, with any sign. A NaN does not count."""
    TEXT: gl.constexpr = "max.xorsign.abs.f16x2 $0, $1, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [words, others], gl.int32, True, 1)


# The helper of the m128 kernel.


@gluon.constexpr_function
def _key_layout(block_n: int) -> gl.BlockedLayout:
    """Return the [key, word] layout in which the helper's lanes have 16 bytes of a key each."""
    return gl.BlockedLayout([1, 8], [32, 1], [block_n // 32, 128 // block_n], [1, 0])


@gluon.jit
def _keys(partition: Partition, tile: gl.tensor) -> gl.tensor:
    BLOCK_N: gl.constexpr = partition.block_n
    return tile * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, _key_layout(BLOCK_N)))


@gluon.jit
def look_up_keys(
    scales: gl.tuple, partition: Partition, segment: Segment, tile: gl.tensor
) -> tuple:
    """Return a tuple with the page of each key of a KV tile, or without `scales` an empty one."""
    found: gl.tuple = ()
    if len(scales):
        found = (_pages_at(partition.requests, segment, _keys(partition, tile)),)
    return found


@gluon.jit
def load_key_scales(
    scales: gl.tuple, partition: Partition, segment: Segment, tile: gl.tensor, pages: gl.tuple
) -> tuple:
    """Return a KV tile's values of each of `scales`. `pages` come from `look_up_keys`.

    Past the segment's end it loads nothing.
    """
    found: gl.tuple = ()
    for nth in gl.static_range(len(scales)):
        position = gl.where(tile < segment.stop, _keys(partition, tile), segment.keys)
        found = found + (
            load_token_scales(scales[nth], partition.requests, segment, pages[0], position),
        )
    return found


@gluon.jit
def make_key_scale_buffer(
    STAGES: gl.constexpr, BLOCK_N: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocate [stage, key], in which the helper shows the consumers the scales of K."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float16, [STAGES, BLOCK_N], LAYOUT)


@gluon.jit
def widen_int4(
    source: gl.shared_memory_descriptor, tile: gl.shared_memory_descriptor, scale: gl.tensor
) -> None:
    """Decode and scale [key, word] of codes into a float16 [key, column] tile."""
    LAYOUT: gl.constexpr = _key_layout(source.shape[0])
    QUARTER: gl.constexpr = source.shape[1]
    WORDS: gl.constexpr = 8 * 128 // source.shape[0]  # that are widened while as many are loaded
    ahead = source.slice(0, WORDS, 1).load(LAYOUT)
    for first in gl.static_range(0, QUARTER, WORDS):
        words = ahead
        if first + WORDS < QUARTER:
            ahead = source.slice(first + WORDS, WORDS, 1).load(LAYOUT)
        levels = decode_levels(words, True)
        for nth in gl.static_range(4):
            tile.slice(nth * QUARTER + first, WORDS, 1).store(levels[nth] * scale[:, None])
