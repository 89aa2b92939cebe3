"""The order in which flash kernels take work tiles, as a kernel reads it."""

import itertools
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from conftest import PORTABLE
from support.flash_problems import random_problem
from support.flash_variants import Variant
from support.machine import DEVICE, HAS_GPU
from support.ops import record_of
from triton import cdiv

from foveal.backends.common.flash import schedule_of, written_of
from foveal.backends.common.flash_scheduler import WorkTileInfo, prepare_launches, tile_info_at
from foveal.ops.flash import FLASH_ATTENTION, FlashAttention
from foveal.runtime.arguments import pointer
from foveal.runtime.errors import error_word
from foveal.runtime.launch import Launch, Program
from foveal.runtime.record import Result, Schema
from foveal.runtime.runners import gpu_runner, interpreter_runner
from foveal.runtime.signatures import describe
from foveal.runtime.target import target_of

pytestmark = pytest.mark.parametrize("kernel", [PORTABLE])

BLOCK_M = 64


@triton.jit
def list_work_tiles_kernel(schedule, table):
    info = tile_info_at(schedule, tl.program_id(0))
    for at in tl.static_range(len(info)):
        tl.store(table + tl.program_id(0) * len(info) + at, tl.cast(info[at], tl.int32))


class Listing(NamedTuple):
    forward: FlashAttention
    table: Result  # a row for each CTA


def run_listing(call, ctas):
    """Run the prepare kernel and then the listing, as an op would. No op is registered for it."""
    schema, errors = Schema(Listing), error_word(0, HAS_GPU)
    values = schema.flatten(call)
    x, table = describe(schema, values)
    schedule = schedule_of(x, BLOCK_M, ctas)
    listing = Launch(list_work_tiles_kernel, table.shape[0], (schedule, pointer(table)), {})
    launches = *prepare_launches(schedule, {}, written_of(x)), listing
    program, device = Program(launches, schedule.scratch_bytes), call.table.device
    if HAS_GPU:
        run, sizes = gpu_runner(program, schema, device, errors, target_of(device))
    else:
        run, sizes = interpreter_runner(program, schema, device, errors)
    operands = (values[at] for at in schema.operands)
    run(call, sizes, [x.data_ptr() if torch.is_tensor(x) else x or 0 for x in operands])


def work_tiles_of(problem, ctas):
    """Return the work tiles in order. Like a persistent CTA, this asks for some past the last."""
    record = record_of(lambda: problem.attend("auto"))
    schedule = schedule_of(FLASH_ATTENTION.describe(record), BLOCK_M, ctas)
    shape = schedule.max_work_tiles + 3, len(WorkTileInfo._fields)
    table = torch.empty(shape, dtype=torch.int32, device=DEVICE)
    run_listing(Listing(record, table), ctas)
    work_tiles = list(map(WorkTileInfo._make, table.tolist()))
    live = [info for info in work_tiles if info.is_live]
    assert live == work_tiles[: len(live)] and len(live) <= schedule.max_work_tiles
    return live


def problem_of(sizes, group, kv_heads, ragged, **changes):
    variant = Variant(8, 8, ragged=ragged, group=group, kv_heads=kv_heads)
    return random_problem(variant, sizes, **changes)


def q_tiles_of(tokens, heads):
    return itertools.product(range(heads), range(cdiv(tokens, BLOCK_M)))


@pytest.mark.parametrize("ctas", [1, 4, 1000])
@pytest.mark.parametrize(
    ("requests", "tokens", "group", "kv_heads"), [(1, 1, 1, 1), (2, 129, 3, 1), (3, 128, 1, 3)]
)
def test_dense_blocks_come_once_each(kernel, requests, tokens, group, kv_heads, ctas):
    work_tiles = work_tiles_of(problem_of([(tokens, 7)] * requests, group, kv_heads, False), ctas)
    assert sorted(work_tiles) == [
        WorkTileInfo(1, request, head, nth, request, tokens, request, 7)
        for request in range(requests)
        for head, nth in q_tiles_of(tokens, group * kv_heads)
    ]


RAGGED = {
    "edges": ([(65, 9), (0, 30), (64, 9), (1, 0), (129, 200)], (2, 1), (0, 0)),
    "rows of no request": ([(63, 5), (1, 70)], (1, 3), (65, 129)),
    "no requests": ([], (1, 2), (1, 1)),
    "one row each": ([(1, n % 3) for n in range(9)], (1, 1), (1, 1)),
    **{
        f"{count} requests": ([(n % 4 // 3, n * 7 % 30) for n in range(count)], (1, 1), (1, 1))
        for count in (62, 63, 64, 130)
    },
}


@pytest.mark.parametrize("batch", RAGGED)
def test_ragged_blocks_come_once_each(kernel, batch):
    sizes, heads, padding = RAGGED[batch]
    problem = problem_of(sizes, *heads, True, padding=padding)
    starts = zip(problem.spans(0, padding[0]), problem.spans(1, padding[0]), sizes, strict=True)
    ranges = [(n, x.start, size[0], y.start, size[1]) for n, (x, y, size) in enumerate(starts)]
    ranges += [(-1, 0, padding[0], 0, 0), (-1, padding[0] + len(problem.q), padding[1], 0, 0)]
    ranges = ranges if sizes else [(-1, 0, sum(padding), 0, 0)]
    assert sorted(work_tiles_of(problem, 2)) == sorted(
        WorkTileInfo(1, request, head, nth, start, tokens, *keys)
        for request, start, tokens, *keys in ranges
        for head, nth in q_tiles_of(tokens, problem.variant.heads)
    )


def test_long_requests_come_first(kernel):
    work_tiles = work_tiles_of(
        problem_of([(70, 70), (3, 500), (200, 200), (9, 0), (1, 201)], 2, 1, True), 99
    )
    order = [(-info.keys, info.nth) for info in work_tiles if info.keys]
    assert order == sorted(order) and len(order) == 16
    assert not any(info.keys for info in work_tiles[len(order) :])


@pytest.mark.parametrize(("ctas", "sections"), [(1000, [10]), (3, [2, 4, 4]), (1, [2] * 5)])
def test_long_blocks_come_first_in_sections_of_whole_groups(kernel, ctas, sections):
    """Q tile 0 ends the request, so under a causal mask it has the most keys."""
    work_tiles = work_tiles_of(problem_of([(3 * BLOCK_M, 3 * BLOCK_M)], 2, 5, False), ctas)
    for heads in sections:
        section, work_tiles = work_tiles[: 3 * heads], work_tiles[3 * heads :]
        assert [info.nth for info in section] == sorted([0, 1, 2] * heads)
        assert len({info.head // 2 for info in section}) == heads // 2
