"""Int32 scalars that one group of warps passes to others, such as their next piece of work."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper import ring

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Mailbox(NamedTuple):
    """For one message of up to four."""

    sent: Any
    words: Any


class Channel(NamedTuple):
    """For any number of messages, of which the sender may be two ahead."""

    ring: Any
    words: Any  # [stage, word]


@gluon.jit
def put_scalars(words: gl.shared_memory_descriptor, scalars: gl.tuple) -> None:
    COUNT: gl.constexpr = words.shape[0]
    nth = gl.arange(0, COUNT, gl.BlockedLayout([COUNT], [32], [gl.num_warps()], [0]))
    found = nth
    for i in gl.static_range(len(scalars)):
        found = gl.where(nth == i, scalars[i], found)
    words.store(found)


@gluon.jit
def get_scalars(words: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> tuple:
    SIZE: gl.constexpr = words.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([SIZE], [32], [gl.num_warps()], [0])
    found, nth = words.load(LAYOUT), gl.arange(0, SIZE, LAYOUT)
    scalars: gl.tuple = ()
    for i in gl.static_range(COUNT):
        scalars = scalars + (gl.sum(gl.where(nth == i, found, 0), 0),)
    return scalars


@gluon.jit
def make_mailbox() -> Mailbox:
    words = gl.allocate_shared_memory(gl.int32, [4], _PLAIN)
    return Mailbox(ring.make_signals(1, 1), words)


@gluon.jit
def post(mailbox: Mailbox, scalars: gl.tuple) -> None:
    put_scalars(mailbox.words, scalars)
    ring.signal(mailbox.sent, 0)


@gluon.jit
def collect(mailbox: Mailbox, COUNT: gl.constexpr) -> tuple:
    ring.wait(mailbox.sent, gl.to_tensor(0))
    return get_scalars(mailbox.words, COUNT)


@gluon.jit
def make_channel(WORDS: gl.constexpr, READERS: gl.constexpr) -> Channel:
    words = gl.allocate_shared_memory(gl.int32, [2, WORDS], _PLAIN)
    return Channel(ring.make_ring(2, 1, READERS), words)


@gluon.jit
def send(channel: Channel, step: gl.tensor, scalars: gl.tuple) -> None:
    stage = ring.wait_empty(channel.ring, step)
    put_scalars(channel.words.index(stage), scalars)
    ring.signal(channel.ring.full, stage)


@gluon.jit
def receive(channel: Channel, step: gl.tensor, COUNT: gl.constexpr) -> tuple:
    stage = ring.wait_full(channel.ring, step)
    scalars = get_scalars(channel.words.index(stage), COUNT)
    ring.release(channel.ring, stage)
    return scalars
