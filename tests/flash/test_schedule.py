"""The order in which flash kernels take blocks of rows, as a kernel reads it."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from conftest import PORTABLE
from foveal.prefill.arguments import schedule_of
from foveal.runtime.signature import addresses_of
from support.flash_problems import random_problem
from support.flash_variants import Variant
from support.machine import DEVICE, HAS_GPU
from support.ops import record_of
from triton import cdiv

from foveal.backends.common.flash import written_of
from foveal.backends.common.flash_scheduler import Item, item_at, order_launches
from foveal.formats import named
from foveal.runtime.arguments import Pointer
from foveal.runtime.errors import error_word
from foveal.runtime.launch import Launch, Program
from foveal.runtime.runners import gpu_runner, interpreter_runner
from foveal.runtime.target import target_of

pytestmark = pytest.mark.parametrize("kernel", [PORTABLE])

BLOCK = 64


@triton.jit
def list_items_kernel(schedule, table):
    item = item_at(schedule, tl.program_id(0))
    for at in tl.static_range(len(item)):
        tl.store(table + tl.program_id(0) * len(item) + at, tl.cast(item[at], tl.int32))


def items_of(problem, ctas):
    """In their order. A program that stays may ask for some past the last, and so does this."""
    record = record_of(lambda: problem.attend("auto"))
    operands = named(tensors, *options)
    schedule, errors = schedule_of(operands, BLOCK, ctas), error_word(0, HAS_GPU)
    table = torch.empty(
        schedule.most_items + 3, len(Item._fields), dtype=torch.int32, device=DEVICE
    )
    listing = Launch(
        list_items_kernel, len(table), (schedule, Pointer(len(tensors), table.dtype)), {}
    )
    launches = *order_launches(schedule, {}, written_of(operands)), listing
    program = Program(launches, schedule.scratch_bytes)
    tensors = *tensors, table
    if HAS_GPU:
        run = gpu_runner(program, target_of(DEVICE), DEVICE, errors, (len(tensors), 0))
    else:
        run = interpreter_runner(program, DEVICE, errors)
    run(tensors, addresses_of(tensors), ())
    items = list(map(Item._make, table.tolist()))
    live = [item for item in items if item.is_live]
    assert live == items[: len(live)] and len(live) <= schedule.most_items
    return live


def problem_of(sizes, group, kv_heads, ragged, **changes):
    variant = Variant(8, 8, ragged=ragged, group=group, kv_heads=kv_heads)
    return random_problem(variant, sizes, **changes)


def blocks_of(tokens, heads):
    return itertools.product(range(heads), range(cdiv(tokens, BLOCK)))


@pytest.mark.parametrize("ctas", [1, 4, 1000])
@pytest.mark.parametrize(
    ("requests", "tokens", "group", "kv_heads"), [(1, 1, 1, 1), (2, 129, 3, 1), (3, 128, 1, 3)]
)
def test_dense_blocks_come_once_each(kernel, requests, tokens, group, kv_heads, ctas):
    items = items_of(problem_of([(tokens, 7)] * requests, group, kv_heads, False), ctas)
    assert sorted(items) == [
        Item(1, request, head, nth, request, tokens, request, 7)
        for request in range(requests)
        for head, nth in blocks_of(tokens, group * kv_heads)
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
    assert sorted(items_of(problem, 2)) == sorted(
        Item(1, request, head, nth, start, tokens, *keys)
        for request, start, tokens, *keys in ranges
        for head, nth in blocks_of(tokens, problem.variant.heads)
    )


def test_long_requests_come_first(kernel):
    items = items_of(problem_of([(70, 70), (3, 500), (200, 200), (9, 0), (1, 201)], 2, 1, True), 99)
    order = [(-item.keys, item.nth) for item in items if item.keys]
    assert order == sorted(order) and len(order) == 16
    assert not any(item.keys for item in items[len(order) :])


@pytest.mark.parametrize(("ctas", "sections"), [(1000, [10]), (3, [2, 4, 4]), (1, [2] * 5)])
def test_long_blocks_come_first_in_sections_of_whole_groups(kernel, ctas, sections):
    """Block 0 ends the request, so under a causal mask it has the most keys."""
    items = items_of(problem_of([(3 * BLOCK, 3 * BLOCK)], 2, 5, False), ctas)
    for heads in sections:
        section, items = items[: 3 * heads], items[3 * heads :]
        assert [item.nth for item in section] == sorted([0, 1, 2] * heads)
        assert len({item.head // 2 for item in section}) == heads // 2
