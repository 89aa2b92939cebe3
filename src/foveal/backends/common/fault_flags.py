"""The fault flags of split-KV attention: the attention kernel sets them, and the merge reports.

The attention kernel treats a request with bad lengths as empty, and a bad page as zeros. A CTA
that meets either sets its fault flag, a byte at the start of scratch. Every CTA of the merge
reads all flags, which is all that a sound call pays. If one is set, the last CTA to finish goes
through the batch, reports each fault, and overwrites the rows of those requests with NaN.
"""

import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import Written, poison_requests, poison_rows, report
from foveal.backends.common.paged_kv import FAULT_FLAG, has_bad_page
from foveal.backends.common.prefixes import check_groups, lacks_shared_pages, read_verdicts
from foveal.backends.common.results import Results
from foveal.backends.common.scheduler import (
    Cursor,
    Partition,
    Segment,
    find_work_range,
    portable_scans,
    request_at,
)
from foveal.backends.common.scores import first_key, visible_start

_TOO_LONG = tl.constexpr(2)  # the value of a fault flag when the whole batch is refused
_EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def init_fault_flag(partition: Partition, is_too_long: tl.tensor, iota: tl.tensor) -> None:
    """Give this attention CTA's fault flag its first value, since scratch is uninitialised.

    The last CTA also clears the bytes after the flags, as far as `iota` reaches. They hold the
    merge's counter.
    """
    if partition.requests.fault_flags is not None:
        is_own = (iota == 0) | (tl.program_id(0) == partition.ctas - 1)
        first = tl.where(is_too_long & (iota == 0), _TOO_LONG, 0)
        tl.store(partition.requests.fault_flags + tl.program_id(0) + iota, first, is_own)
    tl.debug_barrier()  # also the barrier that `pdl_wait_and_fence` needs


@triton.jit
def start_work_range(partition: Partition) -> Cursor:
    """Begin a portable attention kernel: initialise its fault flag, and return its first cursor."""
    work_range = find_work_range(partition, portable_scans(), tl.program_id(0))
    init_fault_flag(partition, work_range.is_too_long, portable_scans()[0])
    if partition.queries.pass_over == "groups":
        check_groups(partition.queries.prefixes, tl.arange(0, 1024))
    return work_range.cursor


@triton.jit
def flag_segment_pages(partition: Partition, segment: Segment, iota: tl.tensor) -> None:
    """Set the fault flag if a segment has a bad page, for kernels without `flag_bad_pages`."""
    if partition.requests.fault_flags is not None and partition.requests.table is not None:
        first = tl.maximum(segment.first * partition.block_n, segment.low)
        stop = tl.minimum(segment.stop * partition.block_n, segment.keys)
        is_bad = has_bad_page(partition.requests, segment.start, first, stop, iota)
        tl.store(partition.requests.fault_flags + tl.program_id(0) + iota * 0, FAULT_FLAG, is_bad)


@triton.jit
def read_fault_flags(partition: Partition, iota: tl.tensor) -> tl.tensor:
    """Return all fault flags, ORed into int32 words shaped like `iota`. Attention must be done."""
    WORDS: tl.constexpr = (partition.ctas + 3) // 4
    words, found = partition.requests.fault_flags.to(tl.pointer_type(tl.int32)), iota * 0
    for first in tl.static_range(0, WORDS, iota.shape[0]):
        found |= tl.load(words + first + iota, first + iota < WORDS, 0)
    if partition.queries.pass_over == "own keys":
        found |= read_verdicts(partition.queries.prefixes, iota)
    return found


@triton.jit
def _finished(partition: Partition) -> tl.tensor:
    """Return a pointer to the count of merge CTAs that have seen a fault flag and finished."""
    after_flags = partition.requests.fault_flags + (partition.ctas + 3) // 4 * 4
    return after_flags.to(tl.pointer_type(tl.int32))


@triton.jit
def _fault_of(partition: Partition, nth: tl.tensor, iota: tl.tensor) -> tl.tensor:
    """Return a request's Fault, or 0. This also checks every page that its tokens see."""
    request = request_at(partition, nth)
    fault = request.fault
    if partition.requests.table is not None:
        low = nth * 0
        if partition.queries.pass_over != "own keys":
            low = first_key(partition.requests, partition.queries, nth)
        low = visible_start(partition.queries, request.keys, request.tokens, nth * 0, low)
        is_bad = has_bad_page(partition.requests, request.start, low, request.keys, iota)
        PAGES: tl.constexpr = (
            faults.BLOCK_TABLE if partition.requests.kv_indptr is None else faults.KV_INDICES
        )
        fault = tl.where((fault == 0) & (tl.max(is_bad.to(tl.int32), 0) > 0), PAGES, fault)
    if partition.queries.pass_over == "own keys":
        is_stale = lacks_shared_pages(partition.queries.prefixes, nth, iota, 0, 1).to(tl.int32)
        fault = tl.where((fault == 0) & (tl.max(is_stale, 0) > 0), faults.PREFIXES, fault)
    return fault


@triton.jit
def report_faults(
    partition: Partition, results: Results, flags: tl.tensor, iota: tl.tensor
) -> None:
    """End a merge CTA. If a flag is set, the last CTA reports the faults and writes the NaN rows.

    `flags` come from `read_fault_flags`.
    """
    if tl.max((flags != 0).to(tl.int32), 0) > 0:
        tl.debug_barrier()  # so that the atomic releases the stores of all threads
        if tl.atomic_add(_finished(partition), 1, sem="acq_rel") == tl.num_programs(0) - 1:
            NAN: tl.constexpr = 0x80 if results.out_fp8 == "e4m3fnuz" else 0x7F
            out = Written(results.out, results.heads, results.columns, 0, NAN)
            written = (out,)
            if results.lse is not None:
                written = out, Written(results.lse, results.heads, 1, 0, 0)  # type: ignore[assignment]
            zero = tl.program_id(0) * 0
            if tl.max(flags & (_TOO_LONG * _EACH_BYTE), 0) > 0:
                report(results.errors, zero + faults.BATCH, zero)
                poison_rows(written, zero, results.tokens, iota)
            else:
                poison_requests(
                    partition.requests.q_indptr, partition.requests.size, zero + results.tokens,
                    _fault_of, partition, written, results.errors, iota,
                )  # fmt: skip
