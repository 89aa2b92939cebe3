"""The device's partition against the host's, with as many CTAs as a real GPU has."""

import collections
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.machine import INTERPRETING
from support.mla_problems import index, offsets

from foveal.backends.common.scheduler import (
    SmallWork,
    chunk_at,
    find_work_range,
    next_segment,
    portable_scans,
)
from foveal.backends.common.scores import live_rows
from foveal.backends.common.split_kv import Extent, Schedule, Workload, requests_of, segments
from foveal.ops.batch import MAX_KEYS, Indices
from foveal.runtime.arguments import Pointer, strided
from foveal.runtime.launch import Launch
from foveal.runtime.operands import Operand


def described(tensors, first_slot=0):
    """Return the tensors as launch code gets them, in consecutive slots."""
    return [
        None if x is None else Operand(slot, x.dtype, x.device, x.shape, x.stride())
        for slot, x in enumerate(tensors, first_slot)
    ]


@triton.jit
def count_tiles(partition, counts):
    cursor = find_work_range(partition, portable_scans(), tl.program_id(0)).cursor
    tiles = 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        tiles += segment.stop - segment.first
    tl.store(counts + tl.program_id(0), tiles)


@pytest.mark.interpreted
@pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize(
    ("keys", "heads", "invariant"),
    [
        ([8192] * 4, 16, True),
        ([1024] * 300, 16, True),
        ([64, 128] * 150 + [8192], 16, False),
        ([4096] * 128, 128, False),
    ],
)
def test_each_program_takes_its_planned_tiles_and_no_more(keys, heads, invariant):
    """Results cannot show work that is done twice. Each batch leaves some CTAs idle."""
    size, most, lengths = len(keys), max(keys), torch.tensor(keys, dtype=torch.int32)
    indices = Indices(None, None, lengths, lengths.new_zeros(size, most // 64), None)
    schedule = Schedule(
        Workload(size, size, False, heads, 1, most, invariant),
        min(heads, 64),
        64,
        132,
        request_overhead=3,
    )
    requests = requests_of(Indices(*described(indices)), (1, 64), size)
    requests = requests._replace(fault_flags=None)
    partition, counts = schedule.for_kernel(requests, None), lengths.new_zeros(132)
    launch = Launch(count_tiles, 132, (partition, Pointer(len(indices), torch.int32)), {})
    count_tiles[(132,)](*launch.filled((*indices, counts)))
    planned = collections.Counter()
    for segment in segments(schedule, [Extent(1, n) for n in keys]):
        planned[segment.cta] += len(segment.keys) // 64
    assert counts.tolist() == [planned[cta] for cta in range(132)]


@triton.jit
def record_chunks(partition, records):
    """The interpreter runs the CTAs in order. `records[0]` counts the numbers after it."""
    cursor = find_work_range(partition, portable_scans(), tl.program_id(0)).cursor
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        q_tile = segment.q_tile
        if live_rows(partition.queries, q_tile) > 0:
            for nth in range(segment.chunks):
                chunk, at = chunk_at(partition, segment, nth), tl.load(records)
                fields = tl.program_id(0), q_tile.request, q_tile.kv_head, q_tile.row, chunk.slot
                fields = fields + (chunk.low, chunk.first, chunk.stop)
                for field in tl.static_range(8):
                    tl.store(records + at + 1 + field, fields[field])
                tl.store(records, at + 8)


class Case(NamedTuple):
    batch: list  # of each request's tokens, keys and first key
    group: int = 4
    kv_heads: int = 1
    left: int = MAX_KEYS
    right: int = 0
    block_m: int = 64  # rows of each KV head
    ctas: int = 7
    max_ctas_per_group: int = 1
    mode: str = "plain"  # or "costs", or "invariant"
    packed_heads: int = 1  # `kv_heads` counts these
    request_overhead: int = 0
    small_work: SmallWork | None = None


def either(*values):
    return st.sampled_from(values)


SIZES = st.tuples(either(1, 0, 2, 9, 23), st.integers(0, 900), either(0, 0, 70))
CASES = st.builds(
    Case,
    st.lists(SIZES, min_size=1, max_size=4),
    group=either(1, 3, 4),
    kv_heads=either(1, 2, 3),
    left=either(MAX_KEYS, 0, 20, 300),
    right=either(0, 5, 1000),
    block_m=either(16, 64),
    ctas=either(2, 5, 9),
    max_ctas_per_group=either(1, 2, 4),
    mode=either("plain", "costs", "invariant"),
    packed_heads=either(1, 1, 2),
    request_overhead=either(0, 1, 4, 50),
    small_work=either(None, SmallWork(2, 6), SmallWork(3, 30)),
)


@pytest.mark.interpreted
@pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")
@settings(max_examples=8)
@given(CASES)
@example(Case([(80, 80, 0)]))  # folded, with an odd Q tile in the middle
@example(Case([(96, 100, 0), (1, 90, 0)], kv_heads=2, max_ctas_per_group=3, mode="costs"))
@example(Case([(70, 70, 0), (0, 50, 0), (2, 500, 0)], left=20, right=9, max_ctas_per_group=2))
@example(
    Case([(5, 900, 0), (1, 600, 70)], kv_heads=2, left=700, max_ctas_per_group=3, mode="invariant")
)
@example(Case([(136, 136, 0)], group=16, ctas=3, mode="invariant"))  # enough Q tiles to be folded
@example(Case([(16, 300, 0)] * 4, ctas=4, mode="costs"))  # taken whole
@example(
    Case(
        [(9, 200, 0), (1, 90, 0)],
        kv_heads=2,
        left=50,
        block_m=16,
        max_ctas_per_group=2,
        packed_heads=4,
    )
)
# Some work tiles are cut and others are not, and some ranges lie wholly within one of those.
@example(Case([(96, 100, 0), (20, 20, 0), (1, 300, 0)], mode="costs", small_work=SmallWork(2, 6)))
@example(Case([(40, 40, 0), (0, 9, 0), (9, 200, 0)], ctas=29, left=99, small_work=SmallWork(3, 7)))
@example(Case([(80, 80, 0)] * 2, ctas=7, small_work=SmallWork(2, 6)))  # in whole sweeps
@example(Case([(80, 80, 0)], ctas=5, small_work=SmallWork(2, 6)))  # one wave, so not folded
# Some work ranges lie wholly within a request overhead.
@example(Case([(1, 16, 0)] * 3 + [(1, 200, 0)], ctas=9, request_overhead=9))
@example(Case([(1, 20, 0), (1, 900, 0), (1, 300, 0)], mode="invariant", request_overhead=7))
@example(  # too many requests for the short scan
    Case([(1, 20, 0)] * 31 + [(70, 90, 0), (2, 99, 70)], left=40, mode="costs", request_overhead=1)
)
def test_the_device_finds_the_segments_of_the_mirror(case):
    tile, (tokens, lengths, firsts) = 16, zip(*case.batch, strict=True)
    workload = Workload(
        len(tokens), sum(tokens), True, case.group, case.kv_heads * case.packed_heads, max(lengths),
        case.mode == "invariant", case.left, case.right, max(tokens),
    ).with_packed_heads(case.packed_heads)  # fmt: skip
    block_m, costs = case.block_m * case.packed_heads, (3, 2) if case.mode == "costs" else None
    schedule = Schedule(workload, block_m, tile, case.ctas, case.max_ctas_per_group, costs, False)
    schedule = schedule._replace(request_overhead=case.request_overhead)
    if case.block_m == 64 and case.mode != "invariant":
        schedule = schedule._replace(small_work=case.small_work)
    indices = Indices(index(offsets(tokens)), index(offsets(lengths)), None, None, None)
    firsts, records = index(firsts), index([0] * 8192)
    requests = requests_of(Indices(*described(indices, 2)), (sum(lengths), 1), sum(tokens))
    first_keys = strided(*described([firsts]))
    partition = schedule.for_kernel(requests._replace(fault_flags=None), None, first_keys)
    launch = Launch(record_chunks, case.ctas, (partition, Pointer(1, torch.int32)), {})
    record_chunks[(case.ctas,)](*launch.filled((firsts, records, *indices)))
    chunks = records[1 : 1 + records[0]].view(-1, 8).tolist()
    found = [
        (
            *owner,
            kv_head,
            row // case.packed_heads,
            slot,
            range(max(low, first * tile), stop * tile),
        )
        for *owner, pack, row, slot, low, first, stop in chunks
        for kv_head in range(pack * case.packed_heads, (pack + 1) * case.packed_heads)
    ]
    planned = [
        (*x[:3], x.rows.start, -1 if x.slot is None else x.slot, range(x.keys.start, stop))
        for x in segments(schedule, [Extent(*sizes) for sizes in case.batch])
        for stop in [triton.cdiv(x.keys.stop, tile) * tile]
    ]
    assert found == planned


@triton.jit
def record_tokens(partition, records):
    cursor = find_work_range(partition, portable_scans(), tl.program_id(0)).cursor
    while cursor.left > 0:
        x, cursor = next_segment(partition, cursor)
        if live_rows(partition.queries, x.q_tile) > 0:
            at = tl.load(records)
            fields = tl.program_id(0), x.q_tile.token, x.slot, x.first, x.stop, x.keys
            for field in tl.static_range(6):
                tl.store(records + at + 1 + field, fields[field])
            tl.store(records, at + 6)


@pytest.mark.interpreted
@pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("block_m", [16, 64])
def test_q_tiles_of_one_token_are_those_of_the_mirror(block_m):
    tokens, lengths = [3, 0, 0, 3, 1, 0, 0], [65, 9, 0, 2, 300, 0, 70]
    workload = Workload(len(tokens), sum(tokens), True, 5, 1, 300, False, right=0)
    schedule = Schedule(workload, block_m, 16, 9, request_overhead=1)
    indices = Indices(index(offsets(tokens)), index(offsets(lengths)), None, None, None)
    requests = requests_of(Indices(*described(indices, 1)), (sum(lengths), 1), 7)
    partition, records = schedule.for_kernel(requests._replace(fault_flags=None), None), [0] * 999
    launch = Launch(record_tokens, 9, (partition, Pointer(0, torch.int32)), {})
    record_tokens[(9,)](*launch.filled((records := index(records), *indices)))
    chunks = records[1 : 1 + records[0]].view(-1, 6).tolist()
    found = [(*x, range(16 * first, min(16 * stop, keys))) for *x, first, stop, keys in chunks]
    assert schedule.is_single and found == [
        (
            x.cta,
            offsets(tokens)[x.request] + x.rows[0] // 5,
            -1 if x.slot is None else x.slot,
            x.keys,
        )
        for x in segments(schedule, map(Extent, tokens, lengths))
    ]


@pytest.mark.parametrize(("size", "is_split"), [(128, False), (66, False), (100, True), (4, True)])
def test_tall_blocks_take_equal_requests_whole_if_that_costs_little(size, is_split):
    schedule = Schedule(
        Workload(size, size, False, 128, 1, 4096, False), 64, 64, 132, request_overhead=3
    )
    assert any(x.slot is not None for x in segments(schedule, [Extent(1, 4096)] * size)) == is_split


@pytest.mark.parametrize("request_overhead", [1, 4])
def test_a_run_of_short_requests_gets_fewer_tiles(request_overhead):
    keys = [128] * 271 + [60_000]
    schedule = Schedule(
        Workload(272, 272, False, 16, 1, max(keys), False),
        16,
        64,
        132,
        request_overhead=request_overhead,
    )
    work = collections.Counter()
    for segment in segments(schedule, [Extent(1, n) for n in keys]):
        work[segment.cta] += triton.cdiv(len(segment.keys), 64) + request_overhead
    assert max(work.values()) <= work.total() / 132 + request_overhead + 1


@pytest.mark.parametrize("heads", [16, 48, 2000])
@pytest.mark.parametrize("most", [256, 257, 2048, 2049, 8192, 8193, 33_000, 200_000, 2**22])
def test_invariant_chunks_fit_their_slots(heads, most):
    schedule = Schedule(Workload(1, 1, False, heads, 1, most, True), 16, 64, 132)
    for keys in {most, most // 2 + 1, *(2**n for n in range(most.bit_length()))}:
        slots = [x.slot for x in segments(schedule, [Extent(1, keys)]) if x.slot is not None]
        assert sorted(slots) == list(range(len(slots))) and len(slots) <= schedule.slots


def prompts_schedule(lengths):
    workload = Workload(len(lengths), sum(lengths), True, 8, 8, max(lengths), False, right=0)
    return Schedule(workload, 128, 128, 132, 4, (3, 2), False, small_work=SmallWork(2, 6))


def test_short_prompts_beside_long_ones_get_fewer_kv_tiles():
    lengths, work = [2294, 311, 1650, 702, 2100, 1135], collections.Counter()
    for x in segments(prompts_schedule(lengths), [Extent(n, n) for n in lengths]):
        work[x.cta] += triton.cdiv(len(x.keys), 128) + 2
    assert max(work.values()) <= 1.1 * work.total() / 132


@pytest.mark.parametrize("lengths", [[100, 200, 70], [300] * 16, [1000]], ids=str)
def test_prompts_that_a_merge_would_slow_are_not_cut(lengths):
    found = segments(prompts_schedule(lengths), [Extent(n, n) for n in lengths])
    assert all(x.slot is None for x in found)
    assert sum(len(x.rows) for x in found) == 64 * sum(lengths)


@pytest.mark.parametrize("length", [100, 250])
def test_a_prompt_of_one_wave_has_a_cta_for_each_q_tile(length):
    found = segments(prompts_schedule([length]), [Extent(length, length)])
    assert len({x.cta for x in found}) == len(found) == 8 * triton.cdiv(8 * length, 128)
