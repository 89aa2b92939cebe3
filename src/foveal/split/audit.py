"""How a split-KV call finds bad contents of its index tensors, at little cost if there are none.

The attention kernel takes a request with bad lengths as empty, and a bad page as zeros. The CTA
that meets either sets its alarm, a byte at the start of scratch. Every CTA of the merge reads all
alarms. If one is set, the last of them to finish goes through the batch, reports each fault, and
overwrites the rows of those requests with NaN.
"""

import triton
import triton.language as tl

from foveal._tile import faults
from foveal._tile.faults import Written, poison_requests, poison_rows, report
from foveal._tile.locate import ALARM, has_bad_page
from foveal._tile.queries import first_key, visible_start
from foveal.split.partials import Results
from foveal.split.partition import Cursor, Partition, Segment, request_at
from foveal.split.runs import find_run, portable_scans

_TOO_LONG = tl.constexpr(2)  # an alarm for the whole batch
_EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _finished(partition: Partition) -> tl.tensor:
    """A pointer to the count of the merge's CTAs that have seen an alarm and are done."""
    return (partition.requests.alarms + (partition.programs + 3) // 4 * 4).to(
        tl.pointer_type(tl.int32)
    )


@triton.jit
def arm(partition: Partition, is_too_long: tl.tensor, few: tl.tensor) -> None:
    """Each attention CTA gives its alarm a first value, since scratch has none.

    The last also clears the bytes after the alarms, as many as the range `few` has.
    """
    if partition.requests.alarms is not None:
        is_own = (few == 0) | (tl.program_id(0) == partition.programs - 1)
        first = tl.where(is_too_long & (few == 0), _TOO_LONG, 0)
        tl.store(partition.requests.alarms + tl.program_id(0) + few, first, is_own)
    tl.debug_barrier()  # also that of `wait_and_publish`


@triton.jit
def start_run(partition: Partition) -> Cursor:
    """That of a portable attention kernel."""
    run = find_run(partition, portable_scans(), tl.program_id(0))
    arm(partition, run.is_too_long, portable_scans()[0])
    return run.cursor


@triton.jit
def watch_segment(partition: Partition, segment: Segment, some: tl.tensor) -> None:
    """Set the alarm if the segment had a bad page. For kernels that do not `watch_pages`."""
    if partition.requests.alarms is not None and partition.requests.table is not None:
        first = tl.maximum(segment.first * partition.tile, segment.low)
        stop = tl.minimum(segment.stop * partition.tile, segment.keys)
        is_bad = has_bad_page(partition.requests, segment.start, first, stop, some)
        tl.store(partition.requests.alarms + tl.program_id(0) + some * 0, ALARM, is_bad)


@triton.jit
def read_alarms(partition: Partition, few: tl.tensor) -> tl.tensor:
    """Words shaped like the range `few` that hold them all. The attention kernel must be done."""
    WORDS: tl.constexpr = (partition.programs + 3) // 4
    words, found = partition.requests.alarms.to(tl.pointer_type(tl.int32)), few * 0
    for first in tl.static_range(0, WORDS, few.shape[0]):
        found |= tl.load(words + first + few, first + few < WORDS, 0)
    return found


@triton.jit
def _fault_of(partition: Partition, nth: tl.tensor, some: tl.tensor) -> tl.tensor:
    request = request_at(partition, nth)
    fault = request.fault
    if partition.requests.table is not None:
        low = first_key(partition.requests, partition.queries, nth)
        low = visible_start(partition.queries, request.keys, request.tokens, nth * 0, low)
        is_bad = has_bad_page(partition.requests, request.start, low, request.keys, some)
        PAGES: tl.constexpr = (
            faults.BLOCK_TABLE if partition.requests.kv_indptr is None else faults.KV_INDICES
        )
        fault = tl.where((fault == 0) & (tl.max(is_bad.to(tl.int32), 0) > 0), PAGES, fault)
    return fault


@triton.jit
def audit(partition: Partition, results: Results, alarms: tl.tensor, some: tl.tensor) -> None:
    """The end of each CTA of the merge. `alarms` are from `read_alarms`, and `some` is a range."""
    if tl.max((alarms != 0).to(tl.int32), 0) > 0:
        tl.debug_barrier()  # the count releases all threads' stores
        if tl.atomic_add(_finished(partition), 1, sem="acq_rel") == tl.num_programs(0) - 1:
            NAN: tl.constexpr = 0x80 if results.out_fp8 == "e4m3fnuz" else 0x7F
            out = Written(results.out, results.heads, results.columns, 0, NAN)
            written = (out,)
            if results.lse is not None:
                written = out, Written(results.lse, results.heads, 1, 0, 0)  # type: ignore[assignment]
            zero = tl.program_id(0) * 0
            if tl.max(alarms & (_TOO_LONG * _EACH_BYTE), 0) > 0:
                report(results.errors, zero + faults.BATCH, zero)
                poison_rows(written, zero, results.tokens, some)
            else:
                poison_requests(
                    partition.requests.q_indptr, partition.requests.size, zero + results.tokens,
                    _fault_of, partition, written, results.errors, some,
                )  # fmt: skip
