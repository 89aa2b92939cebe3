"""The Gluon side of split-KV: finding a run, storing results, and the merge.

In the merge no reduction crosses warps, and a block fits beside one of a narrow attention
kernel. Triton's own layouts for the same code take 0.6 to 2.5 us longer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.merge import (
    WARPS,
    Results,
    arm,
    first_bank,
    merge_partials,
    merge_programs,
    store_out,
)
from foveal.backends.common.paged_kv import Requests, table_entry
from foveal.backends.common.ptx import linger, prefetch, release_next_kernel
from foveal.backends.common.scheduler import SCAN, Cursor, Partition, Segment, find_run
from foveal.backends.common.scores import Queries
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv, maximum
from foveal.runtime.target import Target

REGISTERS = 64  # of a thread of the merge: an eighth of a processor's in all
_LEAST_RESIDENT = 3
_FEW = gl.constexpr(64)  # requests that the short scan reads
# From the merge's release until its blocks are placed, at most. A block with work takes longer.
_PLACING_CYCLES = gl.constexpr(5000)


@gluon.jit
def _range(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """range(SIZE) along one of three axes."""
    LOW: gl.constexpr = 1 if AXIS == 0 else 0
    HIGH: gl.constexpr = 1 if AXIS == 2 else 2
    line = gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(line, LOW), HIGH)


@gluon.jit
def _axes(PIECES: gl.constexpr, SPLITS: gl.constexpr, COLUMNS: gl.constexpr) -> tuple:
    """A thread has as few pieces as can be, since each has weights and addresses of its own."""
    ACROSS: gl.constexpr = min(max(32 * WARPS // PIECES, 4), COLUMNS // 8, 32)
    DOWN: gl.constexpr = min(32 // ACROSS, max(PIECES // WARPS, 1))
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [DOWN, 32 // (DOWN * ACROSS), ACROSS], [WARPS, 1, 1], [2, 1, 0]
    )
    return _range(PIECES, 0, LAYOUT), _range(SPLITS, 1, LAYOUT), _range(COLUMNS, 2, LAYOUT)


@gluon.jit
def _scans(EACH: gl.constexpr) -> tuple:
    """For `find_run`, with 2 and then EACH lengths a thread."""
    few = gl.arange(0, _FEW, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    return few, gl.arange(0, SCAN, gl.BlockedLayout([EACH], [32], [gl.num_warps()], [0]))


@gluon.jit
def merge_partials_kernel(partition: Partition, results: Results) -> None:
    merge_partials(partition, results, _scans(1), _axes, True)


def merge_launch(partition: Partition, results: Results, target: Target, has_room: bool) -> Launch:
    """The launch that follows a Hopper attention kernel, which `has_room` for a block beside it.

    If not, eight blocks would crowd each of the processors that finish first. So they take enough
    shared memory to spread out, which saves a call of 30 us up to a tenth on an H200.
    """
    programs = merge_programs(partition, results)
    resident = maximum(cdiv(programs, target.processors), _LEAST_RESIDENT)
    shared = 0 if has_room else (target.shared_bytes // 1024 // resident - 1) * 1024
    options = {"num_warps": WARPS.value, "launch_pdl": True, "maxnreg": REGISTERS}
    arguments = partition, results
    return Launch(
        merge_partials_kernel, programs, arguments, options, least_shared=maximum(shared, 0)
    )


@gluon.jit
def banked(results: Results, total: gl.tensor, NTH: gl.constexpr, zero: gl.tensor) -> gl.tensor:
    """Pointers to this program's float32 copy of one of its two totals."""
    outer = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout)) + zero
    inner = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    first = first_bank(results) + (2 * gl.program_id(0) + NTH) * total.numel
    return (first + outer * total.shape[1])[:, None] + inner[None, :]


@gluon.jit
def store_block(
    results: Results, queries: Queries, segment: Segment, total: gl.tensor, first: gl.tensor
) -> None:
    """`total` is [row, column], from row `first` on. Stores must fill whole 32-byte sectors.

    The L2 cache reads a sector that is written in part from memory, which costs 7 us a wide block.
    """
    row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout)) + first
    column = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    store_out(results, queries, segment, row[:, None], column[None, :], total)


@gluon.jit
def find_own_run(partition: Partition, HAS_ROOM: gl.constexpr) -> Cursor:
    """Each warp scans all the lengths, which takes no barrier, unless that is more work.

    If the block HAS_ROOM for one of the merge and few blocks are idle, this releases the merge. The
    idle ones stay until it is placed, or eight of its blocks would crowd each of their processors:
    on an H200, one request of 8192 keys would take MLA 11.5 us and not 8.3.
    """
    EACH: gl.constexpr = SCAN // (32 if partition.queries.single else 32 * gl.num_warps())
    if HAS_ROOM:
        run = find_run(partition, _scans(EACH), gl.program_id(0))
    elif partition.requests.size <= _FEW:  # ranges made before this branch add to a block's spills
        run = find_run(partition, _scans(EACH)[:1], gl.program_id(0))
    else:
        run = find_run(partition, _scans(EACH)[1:], gl.program_id(0))
    arm(partition, run.is_too_long, _scans(EACH)[0])
    if HAS_ROOM:
        if run.total > run.share * (partition.teams.value * 2 // 3):
            release_next_kernel()
            if run.cursor.left <= 0:
                linger(_PLACING_CYCLES)
    return run.cursor


# Requests to the L2 cache for the index tensors, on which the first keys' addresses depend.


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
