"""The Program of an op that splits its keys."""

from collections.abc import Callable, Iterable

from foveal._runtime.launch import Launch, Program
from foveal._runtime.library import Tensors
from foveal.split.mirror import Extent, segments
from foveal.split.partials import scratch_bytes
from foveal.split.schedule import Schedule


def split_program(
    schedule: Schedule,
    launches: tuple[Launch, Launch],
    more: str,
    extents: Callable[[Tensors], Iterable[Extent]],
    banks: int = 0,
) -> Program:
    """`launches` are attention, whose third argument is its Results, and the merge.

    `more` adds to the description of the tiles, and `extents` reads a call's requests on the host.
    """
    if schedule.deals:  # the merge is still compiled, so that no later batch has to wait for that
        launches = launches[0], launches[1]._replace(programs=0)
    scratch = scratch_bytes(launches[0].arguments[2], banks)
    tiles = f"{schedule}, {more}"
    return Program(launches, scratch, tiles, lambda tensors: segments(schedule, extents(tensors)))
