"""A persistent kernel's start: one group of warps finds the block's run, and tells the others."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._hopper import ring
from foveal._tile.locate import Requests, table_entry
from foveal._tile.ptx import prefetch


class Mailbox(NamedTuple):
    """Up to four int32 scalars, sent once."""

    sent: Any
    words: Any


@gluon.jit
def make_mailbox() -> Mailbox:
    words = gl.allocate_shared_memory(gl.int32, [4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Mailbox(ring.make_signals(1, 1), words)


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
def send(mailbox: Mailbox, scalars: gl.tuple) -> None:
    put_scalars(mailbox.words, scalars)
    ring.signal(mailbox.sent, 0)


@gluon.jit
def receive(mailbox: Mailbox, COUNT: gl.constexpr) -> tuple:
    ring.wait(mailbox.sent, gl.to_tensor(0))
    return get_scalars(mailbox.words, COUNT)


@gluon.jit
def prefetch_slots(requests: Requests, request: gl.tensor) -> None:
    """Ask the L2 cache for the first 2048 slots that a request selects."""
    sector = 8 * gl.arange(0, 256, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    row = gl.minimum(request, requests.size - 1)
    prefetch(table_entry(requests, row, gl.minimum(sector, requests.entries - 1)))


@gluon.jit
def prefetch_indices(requests: Requests, PROGRAMS: gl.constexpr) -> None:
    """Ask the L2 cache for the lengths, and for this block's fraction of the table.

    The first key's address depends on one after the other, and this overlaps their misses. It reads
    no value, so it may come before `wait_for_previous_kernel`.
    """
    program = gl.program_id(0)
    sector = 8 * gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    lengths = requests.kv_indptr if requests.kv_lens is None else requests.kv_lens
    if program == 0:
        nth = gl.minimum(sector, requests.size - (requests.kv_lens is not None))
        prefetch(lengths.ptr + nth * lengths.stride[0])
        if requests.q_indptr is not None:
            prefetch(
                requests.q_indptr.ptr
                + gl.minimum(sector, requests.size) * requests.q_indptr.stride[0]
            )
        if requests.last_page_lens is not None:
            prefetch(requests.last_page_lens.ptr + nth * requests.last_page_lens.stride[0])
    if requests.kv_lens is not None and requests.table is not None:
        row = program * requests.size // PROGRAMS
        prefetch(table_entry(requests, row, gl.minimum(sector, requests.entries - 1)))
    elif requests.table is not None:
        start = program * (requests.entries // PROGRAMS)
        prefetch(
            table_entry(requests, start, gl.minimum(sector % 256, requests.entries - 1 - start))
        )
