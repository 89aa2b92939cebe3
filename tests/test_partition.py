"""The device's partition against the host's, with as many programs as a real GPU has."""

import collections

import pytest
import torch
import triton
import triton.language as tl
from machine import INTERPRETING

from foveal._runtime.arguments import Pointer
from foveal._runtime.launch import Launch
from foveal.cache.indices import Indices
from foveal.split.mirror import Sizes, segments
from foveal.split.runs import SCAN, find_run, next_segment
from foveal.split.schedule import Demand, Schedule


@triton.jit
def count_tiles(partition, counts):
    cursor, _ = find_run(partition, tl.arange(0, SCAN), tl.program_id(0))
    tiles = 0
    while cursor.left > 0:
        segment, cursor = next_segment(partition, cursor)
        tiles += segment.stop - segment.first
    tl.store(counts + tl.program_id(0), tiles)


@pytest.mark.interpreted
@pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize(
    ("size", "keys", "heads", "invariant"),
    [(4, 8192, 16, True), (300, 1024, 16, True), (300, 1024, 16, False), (128, 4096, 128, False)],
)
def test_each_program_takes_its_planned_tiles_and_no_more(size, keys, heads, invariant):
    """Results cannot show work that is done twice. Each batch leaves some programs idle."""
    lengths = torch.full((size,), keys, dtype=torch.int32)
    indices = Indices(None, None, lengths, lengths.new_zeros(size, keys // 64), None)
    schedule = Schedule(
        Demand(size, size, False, heads, 1, keys, invariant), min(heads, 64), 64, 132
    )
    partition, counts = schedule.for_kernel(indices.for_kernel(0, 64), None), lengths.new_zeros(132)
    launch = Launch(count_tiles, 132, (partition, Pointer(len(indices), torch.int32)), {})
    count_tiles[(132,)](*launch.filled((*indices, counts)))
    planned = collections.Counter()
    for segment in segments(schedule, [Sizes(1, keys)] * size):
        planned[segment.block] += len(segment.keys) // 64
    assert counts.tolist() == [planned[block] for block in range(132)]


@pytest.mark.parametrize(("size", "is_split"), [(128, False), (66, False), (100, True), (4, True)])
def test_tall_blocks_take_equal_requests_whole_if_that_costs_little(size, is_split):
    schedule = Schedule(Demand(size, size, False, 128, 1, 4096, False), 64, 64, 132)
    assert any(x.slot is not None for x in segments(schedule, [Sizes(1, 4096)] * size)) == is_split


@pytest.mark.parametrize("heads", [16, 48, 2000])
@pytest.mark.parametrize("most", [256, 257, 2048, 2049, 8192, 8193, 33_000, 200_000, 2**22])
def test_invariant_chunks_fit_their_slots(heads, most):
    schedule = Schedule(Demand(1, 1, False, heads, 1, most, True), 16, 64, 132)
    for keys in {most, most // 2 + 1, *(2**n for n in range(most.bit_length()))}:
        slots = [x.slot for x in segments(schedule, [Sizes(1, keys)]) if x.slot is not None]
        assert sorted(slots) == list(range(len(slots))) and len(slots) <= schedule.slots
