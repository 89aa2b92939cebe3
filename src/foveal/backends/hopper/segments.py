"""The channel on which a split-KV kernel's scheduler sends segments to the CTA's other warps.

Only the scheduler then needs registers for the cursor, and only it reads the lengths. A receiver
either takes a segment with `receive_segment`, or leaves it in the channel while it works:

    has_segment      waits for the next message, and tells whether the work range goes on
    read_segment     may be called again after the main loop, which then holds none of its fields
    release_segment

Throughout, `nth` counts the messages.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.scheduler import Partition, Segment
from foveal.backends.common.scores import QTile
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.pipeline import Channel

WORDS, _FIELDS = gl.constexpr(16), gl.constexpr(13)  # of a message: its size, and those in use


@gluon.jit
def send_segment(channel: Channel, nth: gl.tensor, x: Segment) -> None:
    q_tile = x.q_tile.request, x.q_tile.token, x.q_tile.tokens, x.q_tile.kv_head, x.q_tile.row
    span = x.start, x.keys, x.low, x.first, x.stop, x.slot, x.chunk_bits
    pipeline.send(channel, nth, (x.chunks,) + q_tile + span)


@gluon.jit
def send_end(channel: Channel, nth: gl.tensor) -> None:
    """End the work range, with a segment that has no chunks."""
    pipeline.send(channel, nth, (nth * 0,))


@gluon.jit
def _unpack(x: gl.tuple, q_tile: QTile, chunks: gl.tensor) -> Segment:
    return Segment(q_tile, x[6], x[7], x[8], x[9], x[10], x[11], chunks, x[12])


@gluon.jit
def receive_segment(channel: Channel, nth: gl.tensor) -> Segment:
    x = pipeline.receive(channel, nth, _FIELDS)
    return _unpack(x, QTile(x[1], x[2], x[3], x[4], x[5]), x[0])


@gluon.jit
def has_segment(channel: Channel, nth: gl.tensor) -> gl.tensor:
    stage = pipeline.consumer_wait(channel.pipe, nth)
    return pipeline.get_scalars(channel.words.index(stage), 1)[0] > 0


@gluon.jit
def read_segment(partition: Partition, channel: Channel, nth: gl.tensor) -> Segment:
    """Return a segment, with constants for the fields that the Partition fixes."""
    stage = pipeline.stage_of(channel.pipe.full, nth)
    x = pipeline.get_scalars(channel.words.index(stage), _FIELDS)
    tokens, kv_head, row, chunks, zero = x[3], x[4], x[5], x[0], nth * 0
    if partition.queries.single or partition.has_one_q_tile:
        kv_head, row = zero, zero
    if partition.queries.single and partition.has_one_q_tile:
        tokens = zero + 1
    if partition.request_slots is None:
        chunks = zero + 1
    return _unpack(x, QTile(x[1], x[2], tokens, kv_head, row), chunks)


@gluon.jit
def release_segment(channel: Channel, nth: gl.tensor) -> None:
    pipeline.consumer_release(channel.pipe, pipeline.stage_of(channel.pipe.full, nth))
