"""The Gluon side of split-KV: an attention kernel's prologue and epilogue, and the merge kernel.

The logic is in scheduler.py, results.py and merge.py of common/. This module gives it layouts, and
decides when and where the merge's CTAs run. That matters because a short call is bound by code that
runs once, at a few nanoseconds an instruction.

The GPU places the merge's CTAs on the emptiest SMs, up to eight on each, where they then take
several times as long. There are two ways to spread them out:

- With small Q tiles, an attention CTA leaves an eighth of its SM's registers free, so one merge CTA
  fits beside it. In the m16 kernels, `find_own_work_range` then starts the merge early, by PDL.
- After most other kernels, `merge_launch` gives its CTAs shared memory that they do not use.

The merge's launch slows a kernel that is still starting. So unless `find_own_work_range` starts the
merge, the attention kernel calls `pdl_launch_dependents` itself, once its copies are under way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal.backends.common.fault_flags import init_fault_flag
from foveal.backends.common.merge import WARPS, merge_partials, num_merge_ctas
from foveal.backends.common.paged_kv import Requests, table_entry
from foveal.backends.common.prefixes import (
    VERDICTS_AT,
    Prefixes,
    check_groups,
    prefetch_words,
    shared_tokens,
)
from foveal.backends.common.ptx import (
    linger,
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_and_fence,
    prefetch,
)
from foveal.backends.common.results import Results, acc_scratch_base, store_out
from foveal.backends.common.scheduler import SCAN, Partition, Segment, WorkRange, find_work_range
from foveal.backends.common.scores import Queries
from foveal.backends.hopper.pipeline import barrier
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import cdiv, maximum
from foveal.runtime.target import Target

REGISTERS = 64  # for each thread of the merge, so that a CTA takes an eighth of an SM's
_LEAST_RESIDENT = 3  # the merge CTAs that always fit on one SM, however they are spread out
_SHORT_SCAN = gl.constexpr(64)  # the requests that the short scan reads
# The longest time from `pdl_launch_dependents` until the merge's CTAs are placed. An attention CTA
# that has work takes longer than this anyway.
_PLACING_CYCLES = gl.constexpr(5000)

# The attention kernel's prologue.


@gluon.jit
def prefetch_indices(requests: Requests, CTAS: gl.constexpr) -> None:
    """Prefetch the lengths, and this CTA's fraction of the page table, into the L2 cache.

    The first key's address depends on a length and then on a table entry, and this overlaps the two
    misses. It reads no value, so it may come before `pdl_wait`.
    """
    cta = gl.program_id(0)
    sector = 8 * gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    lengths = requests.kv_indptr if requests.kv_lens is None else requests.kv_lens
    if cta == 0:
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
        row = cta * requests.size // CTAS
        prefetch(table_entry(requests, row, gl.minimum(sector, requests.entries - 1)))
    elif requests.table is not None:
        start = cta * (requests.entries // CTAS)
        prefetch(
            table_entry(requests, start, gl.minimum(sector % 256, requests.entries - 1 - start))
        )


@gluon.jit
def prefetch_slots(requests: Requests, request: gl.tensor) -> None:
    """Prefetch the first 2048 entries of a request's sparse selection into the L2 cache."""
    sector = 8 * gl.arange(0, 256, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    row = gl.minimum(request, requests.size - 1)
    nth = gl.minimum(sector, requests.entries - 1)
    if requests.extra is not None:
        last = requests.extra.first + requests.extra.entries - 1
        nth = gl.minimum(requests.extra.first - requests.entries + sector, last)
    prefetch(table_entry(requests, row, nth))


@gluon.jit
def wait_for_inputs(partition: Partition, FENCES: gl.constexpr) -> None:
    """Do `pdl_wait`, or `pdl_wait_and_fence`, in the CTAs that need it.

    A first pass over shared prefixes has done both, and the second reads nothing that it writes. So
    a CTA of the second starts as soon as its SM is free. The last one waits here, which holds the
    merge back until the first pass is done.
    """
    if partition.queries.pass_over != "own keys" or gl.program_id(0) == partition.ctas - 1:
        if FENCES:
            pdl_wait_and_fence()
        else:
            pdl_wait()


@gluon.jit
def _scans(EACH: gl.constexpr) -> tuple:
    """Return the `scans` of `find_work_range`, in which a thread has 2 and EACH lengths.

    Each warp does the short scan by itself, which needs no barrier.
    """
    few = gl.arange(0, _SHORT_SCAN, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    return few, gl.arange(0, SCAN, gl.BlockedLayout([EACH], [32], [gl.num_warps()], [0]))


@gluon.jit
def find_own_work_range(partition: Partition, HAS_ROOM: gl.constexpr) -> WorkRange:
    """Begin a Hopper attention kernel: initialise its fault flag, and return its work range.

    HAS_ROOM says that a merge CTA fits on the SM beside this one. If over two thirds of the CTA
    groups then have work, each CTA starts the merge here. Idle CTAs wait until the merge is placed
    before they exit, or eight of its CTAs would pile onto each of their SMs. On an H200, MLA decode
    of one request of 8192 keys takes 8.3 us with that wait, and 11.5 us without.
    """
    EACH: gl.constexpr = SCAN // (32 * gl.num_warps())
    if partition.requests.size <= _SHORT_SCAN:  # aranges made before the branch would spill
        work_range = find_work_range(partition, _scans(EACH)[:1], gl.program_id(0))
    else:
        work_range = find_work_range(partition, _scans(EACH)[1:], gl.program_id(0))
    init_fault_flag(partition, work_range.is_too_long, _scans(EACH)[0])
    if HAS_ROOM:
        if work_range.total > work_range.share * (partition.cta_groups.value * 2 // 3):
            pdl_launch_dependents()
            if work_range.cursor.left <= 0:
                linger(_PLACING_CYCLES)
    return work_range


@gluon.jit
def has_no_groups(partition: Partition, groups: Prefixes) -> gl.tensor:
    """Begin a first pass: prefetch, wait for the inputs, and return whether it may exit at once.

    Only an idle one starts the second pass here. In a busy one that costs 2 to 10 us on an H100.
    """
    prefetch_words(groups, gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    prefetch_indices(partition.requests, partition.ctas)
    pdl_wait_and_fence()
    is_idle = shared_tokens(groups) == 0
    if is_idle:
        barrier()
        pdl_launch_dependents()
        gl.store(groups.notes + VERDICTS_AT + gl.program_id(0), 0)
    return is_idle


@gluon.jit
def check_shared_pages(partition: Partition) -> None:
    """Run `check_groups` in a first pass. Consumers do, while their first KV tile is on its way."""
    if partition.queries.pass_over == "groups":
        LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        check_groups(partition.queries.prefixes, gl.arange(0, 256 * gl.num_warps(), LAYOUT))


# The attention kernel's accumulator flush and epilogue.


@gluon.jit
def acc_scratch_ptrs(
    results: Results, acc_o: gl.tensor, NTH: gl.constexpr, zero: gl.tensor
) -> gl.tensor:
    """Return pointers to the float32 scratch for the NTH part of this CTA's accumulator.

    A kernel flushes `acc_o` there every FLUSH_INTERVAL keys. `zero` is an `opaque_zero`.
    """
    PARTS: gl.constexpr = results.block_m * results.width // acc_o.numel
    outer = gl.arange(0, acc_o.shape[0], gl.SliceLayout(1, acc_o.type.layout)) + zero
    inner = gl.arange(0, acc_o.shape[1], gl.SliceLayout(0, acc_o.type.layout))
    first = acc_scratch_base(results) + (PARTS * gl.program_id(0) + NTH) * acc_o.numel
    return (first + outer * acc_o.shape[1])[:, None] + inner[None, :]


@gluon.jit
def store_q_tile(
    results: Results, queries: Queries, segment: Segment, acc_o: gl.tensor, first: gl.tensor
) -> None:
    """Store a normalised [row, column] accumulator, which starts at row `first` of its Q tile.

    Its layout must make the stores fill whole 32-byte sectors. The L2 cache reads a partly written
    sector from memory, which costs 7 us for a 64-row Q tile of MLA.
    """
    row = gl.arange(0, acc_o.shape[0], gl.SliceLayout(1, acc_o.type.layout)) + first
    column = gl.arange(0, acc_o.shape[1], gl.SliceLayout(0, acc_o.type.layout))
    store_out(results, queries, segment, row[:, None], column[None, :], acc_o)


# The merge kernel.


@gluon.jit
def _range(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return arange(SIZE) along one axis of a three-dimensional layout."""
    LOW: gl.constexpr = 1 if AXIS == 0 else 0
    HIGH: gl.constexpr = 1 if AXIS == 2 else 2
    line = gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(line, LOW), HIGH)


@gluon.jit
def _axes(PIECES: gl.constexpr, SPLITS: gl.constexpr, COLUMNS: gl.constexpr) -> tuple:
    """Return the aranges of the merge's [piece, split, column] tile.

    No reduction crosses warps. A thread has as few pieces as possible, since each piece needs its
    own weights and addresses. With Triton's own layouts, the same code takes 0.6 to 2.5 us longer.
    """
    ACROSS: gl.constexpr = min(max(32 * WARPS // PIECES, 4), COLUMNS // 8, 32)
    DOWN: gl.constexpr = min(32 // ACROSS, max(PIECES // WARPS, 1))
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [DOWN, 32 // (DOWN * ACROSS), ACROSS], [WARPS, 1, 1], [2, 1, 0]
    )
    return _range(PIECES, 0, LAYOUT), _range(SPLITS, 1, LAYOUT), _range(COLUMNS, 2, LAYOUT)


@gluon.jit
def merge_partials_kernel(partition: Partition, results: Results) -> None:
    merge_partials(partition, results, _scans(1), _axes, True)


def merge_launch(partition: Partition, results: Results, target: Target, has_room: bool) -> Launch:
    """Return the launch of the merge that follows a Hopper attention kernel.

    `has_room` says that a merge CTA fits beside an attention CTA. If not, eight merge CTAs would
    pile onto each of the SMs that finish first. They then ask for enough shared memory to spread
    out, which saves up to a tenth of a 30 us call on an H200. That does not pay with `small_work`,
    where they have no work to find: a mixed batch then takes 425 us, and 385 without.
    """
    ctas = num_merge_ctas(partition, results)
    resident = maximum(cdiv(ctas, target.num_sms), _LEAST_RESIDENT)
    spreads = not has_room and partition.small_work is None
    shared = (target.shared_bytes // 1024 // resident - 1) * 1024 if spreads else 0
    options = {"num_warps": WARPS.value, "launch_pdl": True, "maxnreg": REGISTERS}
    arguments = partition, results
    return Launch(merge_partials_kernel, ctas, arguments, options, least_shared=maximum(shared, 0))
