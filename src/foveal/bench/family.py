"""A family's description: all that the command, the measuring and the tables know of it."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from foveal.bench.accuracy import Expected
from foveal.bench.cases import Case, Grid, Inputs
from foveal.bench.peers import Peer

Flag = dict[str, Any]  # the keywords of `add_argument`


class Family(NamedTuple):
    name: str  # of the command, and in a result's file
    title: str
    op: Callable[..., Any]
    case_type: Any  # a NamedTuple that fits Case
    queries_heading: str  # over `Case.queries`
    groups: Mapping[str, Sequence[Grid]]  # the published cases
    flags: Mapping[str, Flag]  # those of its own that choose variants
    variants: Callable[[argparse.Namespace], Sequence[Case]]  # at any batch size and length
    make_inputs: Callable[[Any, torch.device], Inputs]
    expected: Callable[[Any], Expected]  # of the inputs
    peers: Sequence[Peer]
    host_case: Callable[[Any], Case | None]  # whose host time goes with a run that starts so
    check: Callable[[Any], None] = lambda case: None  # raises for flags that do not go together
    without_gpu: Callable[[Any], Case] = lambda case: case  # a published variant, cut down


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is out of range; pass {low} to {high}")
        return int(text)

    return integer


def numbers(low: int, high: int, help: str) -> Flag:
    return {"type": _between(low, high), "nargs": "+", "metavar": "N", "help": help}


def choices(names: Sequence[str], help: str) -> Flag:
    return {"choices": names, "nargs": "+", "help": help}


def switch(help: str) -> Flag:
    return {"action": "store_true", "help": help}
