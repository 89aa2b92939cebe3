"""Checks that a split-KV plan covers its problem, and that the kernels follow it."""

import math
from unittest import mock

import torch

from foveal.backends.common import split_kv
from foveal.backends.common.results import HEADER_BYTES, scratch_bytes
from support.machine import DEVICE
from support.mla_problems import assert_lse_close


def segments_by_slot(segments):
    """Group segments by slot. A slot has one segment for each of its Q tile's packed heads."""
    found = {}
    for x in segments:
        if x.slot is not None:
            found.setdefault(x.slot, []).append(x)
    return found


def assert_covers(problem, segments):
    variant = problem.variant
    for request, tokens in enumerate(problem.token_counts()):
        visible = problem.visible(request).cpu().repeat_interleave(variant.group, 0)
        counts = torch.zeros(variant.kv_heads, *visible.shape, dtype=torch.int8)
        written = torch.zeros(variant.kv_heads, tokens * variant.group, 2, dtype=torch.int32)
        for x in segments:
            if x.request == request:
                assert x.rows.stop <= len(visible) and x.keys.stop <= visible.shape[1]
                rows = slice(x.rows.start, x.rows.stop)
                counts[x.kv_head, rows, x.keys.start : x.keys.stop] += 1
                written[x.kv_head, rows, int(x.slot is None)] += 1
        assert (counts <= 1).all() and (counts >= visible).all()
        partial, whole = written.unbind(-1)
        assert (((partial > 1) & (whole == 0)) | ((partial == 0) & (whole == 1))).all()
    for packed in segments_by_slot(segments).values():
        assert len({x._replace(kv_head=0) for x in packed}) == 1
        assert len({x.kv_head for x in packed}) == len(packed)


def plan_and_layout(problem, backend, arguments):
    """The plan of a call that is not yet prepared, and the `Results` that its kernels get."""
    with mock.patch.object(split_kv, "scratch_bytes", wraps=scratch_bytes) as spy:
        return problem.plan(backend, arguments), spy.call_args.args[0]


def partial_sums(scratch, layout):
    """The [slot, row] log2-sum-exps, which follow the values of all slots."""
    rows = layout.slots * layout.block_m.value
    first = HEADER_BYTES.value + 2 * rows * layout.width.value
    pairs = scratch[first:][: 8 * rows].view(torch.float32)
    return pairs.view(layout.slots, layout.block_m.value, 2)[..., 0]


def is_written(sums):
    return sums.view(torch.int32) != -1


def assert_scratch_as_planned(problem, plan, layout, scratch):
    """Each slot has the sum over its segment's keys, and no other slot is written."""
    assert len(scratch) == plan.scratch_bytes
    sums = partial_sums(scratch, layout).cpu()
    expected = torch.full(sums.shape, torch.nan, dtype=torch.float64, device=DEVICE)
    split = [x for x in plan.segments if x.slot is not None]
    scores = {nth: problem.scores(nth)[0] for nth in {x.request for x in split}}
    slots = segments_by_slot(split)
    for x in split:
        some = scores[x.request][:, x.kv_head, :, x.keys.start : x.keys.stop].flatten(0, 1)
        own = expected[x.slot, slots[x.slot].index(x) :: len(slots[x.slot])]
        own[: len(x.rows)] = some[x.rows.start : x.rows.stop].logsumexp(-1)
    expected, written = expected.cpu(), is_written(sums)
    assert torch.equal(written, ~expected.isnan())
    assert_lse_close(sums[written] * math.log(2), expected[written])


def is_split(plan):
    return any(x.slot is not None for x in plan.segments)
