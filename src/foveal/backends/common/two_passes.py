"""The host's side of attention over shared prefixes: its three launches, and its plan.

    first pass   a kernel with large Q tiles, in which each group of requests reads its keys once
    second pass  the kernel that the plain batch would get, over each request's own keys
    merge        the usual one, which also joins each request's results from both passes

The passes are two launches because they need different kernels. The one for large Q tiles takes up
to three times as long over a request's own keys, and the host cannot know how much is shared.

Scratch holds the usual header, a verdict for each CTA of the first pass, two words of a run for
each home (see shared_merge.py), and then the results of each pass in turn.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from foveal.backends.common.paged_kv import Requests
from foveal.backends.common.prefixes import RUNS_AT, FirstPass, Prefixes
from foveal.backends.common.results import HEADER_BYTES, scratch_bytes
from foveal.backends.common.scheduler import ENDLESS
from foveal.backends.common.split_kv import (
    Extent,
    Schedule,
    SplitKernel,
    Workload,
    segments,
    split_program,
)
from foveal.ops import prefixes as words
from foveal.ops.prefixes import LEVELS, MAX_TOKENS, STEP
from foveal.runtime.arguments import Int64, divisor, pointer, scratch_pointer
from foveal.runtime.launch import Launch, Program
from foveal.runtime.plans import HOME, Group, Segment
from foveal.runtime.sizes import cdiv, maximum, minimum

# A first pass with work and its merge add 15 to 20 us on an H100. In that time a plain call reads
# about this much of a shared prefix, since the L2 cache serves some of it.
LEAST_SAVED_BYTES = 128 << 20
# The host cannot tell drafts from prompts, so the homes of a level take no more than this, unless
# they need it for one place in each request. A batch whose groups have more tokens shares nothing.
_LEVEL_BYTES = 16 << 20
_RESIDENT_MERGES = 8  # the merge CTAs that fit on an SM
_ALIGNMENT = 256


class Sharing(NamedTuple):
    """What a family tells `shared_program` about a call."""

    workload: Workload
    requests: Requests
    key_bytes: int  # that the cache holds for one token
    width: int  # of a partial result
    group_cost: int  # as in Prefixes
    obstacle: str = ""  # an option of the call under which nothing is shared


def _offset(used: int) -> Int64:
    """Return `Results.offset` for results that follow the first `used` bytes of scratch."""
    return Int64(cdiv(used - HEADER_BYTES.value, _ALIGNMENT) * (_ALIGNMENT // 2), _ALIGNMENT // 2)


def _groups(call: Any, sharing: Sharing, prefixes: Prefixes, real: list[Extent]) -> Iterator[Group]:
    """Mirror `shared_tokens` and `shared_keys`: yield the groups, with those that take part."""
    header, groups, own, _ = (x.tolist() for x in words.word_parts(call.prefixes.cpu(), len(real)))
    each = prefixes.place_tokens.value
    saved = header[words.MEMBER_STEPS] - prefixes.group_cost * header[words.GROUP_STEPS]
    if saved < prefixes.least_saved or header[words.PLACES] * each > prefixes.capacity:
        return
    members: list[list[int]] = [[] for _ in range(header[words.GROUPS])]
    for nth, ((shared, places, levels, *found), x) in enumerate(zip(own, real, strict=True)):
        if 0 < x.tokens <= places * each and shared <= x.keys - x.tokens:
            for group in found[: 2 * levels : 2]:
                members[group].append(nth)
    for some, (*_, low, high) in zip(members, groups, strict=False):
        if some:
            saved = (len(some) - 1) * (high - low) * sharing.key_bytes
            yield Group(tuple(some), range(low, high), saved)


def _first_prefixes(call: Any, sharing: Sharing) -> Prefixes:
    """Return the groups as the first pass takes them."""
    x = sharing.workload
    each = 1 if x.is_ragged else x.mean_tokens
    room = maximum(_LEVEL_BYTES // (2 * x.heads * sharing.width), x.requests * each)
    capacity = minimum(minimum(x.tokens, x.requests * MAX_TOKENS), room)
    runs_at, homes = RUNS_AT.value + 2 * capacity * x.heads, LEVELS * capacity * x.heads
    return Prefixes(
        pointer(call.prefixes), sharing.requests, divisor(each), capacity, sharing.group_cost,
        cdiv(LEAST_SAVED_BYTES, STEP * sharing.key_bytes), scratch_pointer(torch.int32), runs_at,
        homes, _offset(4 * (runs_at + 2 * homes)),
    )  # fmt: skip


def _merge_tile(outputs: int, ctas: int) -> tuple[int, int]:
    """Return `merge_outputs` and `merge_splits`, for groups with up to this many outputs.

    Few rows are spread over many merge CTAs. Many rows make many work tiles, each of which the
    first pass then cuts into few parts.
    """
    if outputs <= 2048 * ctas:
        return 512, 4
    return (1024, 4) if outputs <= 4096 * ctas else (2048, 2)


def _second_prefixes(groups: Prefixes, first: SplitKernel) -> Prefixes:
    """Return them as the second pass and the merge do."""
    schedule, results = first.schedule, first.attend.arguments[2]
    unused = "out", "lse", "scale", "sinks", "out_scale", "out_fp8", "errors"
    layout, ctas = results._replace(**dict.fromkeys(unused)), tl.constexpr(schedule.ctas)
    token_outputs = results.heads * results.width.value
    outputs, splits = _merge_tile(groups.capacity * token_outputs, schedule.ctas)
    items = groups.capacity * cdiv(token_outputs, outputs)
    return groups._replace(
        runs_at=RUNS_AT.value,
        homes=groups.capacity * results.heads,
        offset=_offset(scratch_bytes(results, first.acc_scratch)),
        first_pass=FirstPass(layout, ctas, divisor(schedule.ctas_per_group), groups.runs_at),
        merge_ctas=minimum(items, _RESIDENT_MERGES * schedule.ctas),
        merge_outputs=tl.constexpr(outputs),
        merge_splits=tl.constexpr(splits),
    )


def _without_merge_tile(attend: Launch) -> Launch:
    """Drop what only the merge reads, so that one binary of the second pass serves every tile."""
    inputs, partition, *others = attend.arguments
    prefixes = partition.queries.prefixes._replace(merge_outputs=None, merge_splits=None)
    partition = partition._replace(queries=partition.queries._replace(prefixes=prefixes))
    return attend._replace(arguments=(inputs, partition, *others))


def _obstacle(groups: Prefixes, first: Schedule) -> str:
    """Return why a first pass with this schedule cannot serve, if it cannot."""
    x = first.workload
    if 2 * groups.place_tokens.value * x.group > first.block_m:
        return f"over {first.block_m // 2} rows a request, on this back end"
    # At any key, the groups have each token at most once, and two requests or more each.
    q_tiles = groups.capacity * x.heads // first.block_m + x.requests * x.kv_heads
    kv_tiles = minimum(x.most_keys, words.MAX_SHARED_KEYS) // first.block_n + 8 * LEVELS
    is_too_long = q_tiles * kv_tiles * max(first.costs or [1]) >= ENDLESS.value
    return "so many rows and so wide a table" if is_too_long else ""


def shared_program(
    call: Any,
    sharing: Sharing,
    kernel_for: Callable[[Workload], SplitKernel],
    extents: Callable[[Any], Iterable[Extent]],
) -> Program:
    """Return the Program for a batch from `share_prefixes`, or the plain one if none can gain."""
    workload = sharing.workload

    def plain(obstacle: str) -> Program:
        kernel = kernel_for(workload)
        details = f"{kernel.details}; no prefix is shared with {obstacle}"
        return split_program(kernel._replace(details=details), extents)

    if sharing.obstacle or workload.invariant:
        return plain(sharing.obstacle or "batch_invariant")
    if not (workload.tokens and workload.requests):
        return plain("an empty batch")
    if not workload.is_ragged and workload.mean_tokens > MAX_TOKENS:
        return plain(f"over {MAX_TOKENS} tokens a request")
    groups = _first_prefixes(call, sharing)
    first = kernel_for(workload.of_groups(groups))
    if obstacle := _obstacle(groups, first.schedule):
        return plain(obstacle)
    prefixes = _second_prefixes(groups, first)
    second = kernel_for(workload._replace(prefixes=prefixes, pass_over="own keys"))
    second = second._replace(attend=_without_merge_tile(second.attend))

    def groups_of(real: Any) -> list[Group]:
        return list(_groups(real, sharing, prefixes, list(extents(real))))

    def own_segments(real: Any) -> Iterator[Segment]:
        firsts = {nth: group.keys.stop for group in groups_of(real) for nth in group.requests}
        own = (x._replace(first_key=firsts.get(nth, 0)) for nth, x in enumerate(extents(real)))
        for x in segments(second.schedule, own):
            starts_work_tile = x.slot is None or x.slot % 2  # as in `partial_slot`
            yield x._replace(slot=HOME) if starts_work_tile and x.request in firsts else x

    program = split_program(second, extents)
    return Program(
        (first.attend, *program.launches),
        program.scratch_bytes,
        lambda: f"{program.tiles()}; for shared prefixes, {first.schedule}, {first.details}",
        own_segments,
        groups_of,
    )
