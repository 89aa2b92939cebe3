"""Heads of 512, whose accumulator fits no warpgroup, as two calls with half of V each."""

from collections.abc import Callable
from typing import Any

from foveal.formats import MAX_HEAD_SIZE
from foveal.runtime.launch import Program


def in_halves(x: Any, program_of: Callable[[Any], Program]) -> Program:
    """Return `program_of(x)`, or if `x.v` is too wide, that of each half of it and of `x.out`.

    Both halves compute all scores, and write the same LSE.
    """
    if x.v.shape[-1] <= MAX_HEAD_SIZE:
        return program_of(x)
    halves = {"v": x.v[..., :MAX_HEAD_SIZE], "out": x.out[..., :MAX_HEAD_SIZE]}
    first = program_of(x._replace(**halves))
    offsets = {half.slot: MAX_HEAD_SIZE * half.itemsize for half in halves.values()}
    second = (launch.moved(offsets) for launch in first.launches)
    return first._replace(
        launches=(*first.launches, *second), tiles=lambda: f"{first.tiles()}, for each half of V"
    )
