"""Requests to the L2 cache for the index tensors, on which the first keys' addresses depend."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._tile.locate import Requests, table_entry
from foveal._tile.ptx import prefetch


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
