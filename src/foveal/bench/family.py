"""A family's description: all that the command, the measuring and the tables know of it."""

import argparse
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from foveal.bench import accuracy
from foveal.bench.cases import BATCHES, KEYS, Case, Grid, Inputs, Job
from foveal.bench.draws import Draw
from foveal.bench.peers import Attend, Peer
from foveal.formats import HEAD_STEP

Flag = dict[str, Any]  # the keywords of `add_argument`
Shapes = tuple[tuple[int, ...], tuple[int, ...]]  # batch sizes, and lengths
AnyCase = TypeVar("AnyCase", bound=Case)


def with_out(op: Callable[..., Any], inputs: Inputs) -> Attend:
    return partial(op, **inputs.keywords(), out=inputs.new_out())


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
    expected: Callable[[Any], Any]  # of the inputs, for `judge`
    peers: Sequence[Peer]
    check: Callable[[Any], None] = lambda case: None  # raises for flags that do not go together
    without_gpu: Callable[[Any], Case] = lambda case: case  # a published or swept variant, cut down
    sweep: Sequence[Draw] = ()
    shapes: Shapes = BATCHES, KEYS  # unless a flag or a group says otherwise
    cpu_shapes: Shapes = (2, 8), (128, 1024)
    bind: Callable[[Callable[..., Any], Any], Attend] = with_out  # Foveal's timed call
    judge: Callable[[Any, Sequence[Any]], dict[str, Any]] = accuracy.judge
    runs_on_meta: bool = True  # or else its binaries are found with real inputs
    # Its rivals are then timed in turns, and its tables have peak memory in place of GB/s.
    is_compute_bound: bool = False


class Task(NamedTuple):
    """One family's part of a run."""

    family: Family
    jobs: Sequence[Job]
    peers: Sequence[Peer]


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is out of range; pass {low} to {high}")
        return int(text)

    return integer


def numbers(low: int, high: int, help: str) -> Flag:
    return {"type": _between(low, high), "nargs": "+", "metavar": "N", "help": help}


def number(low: int, high: int, default: int | None, help: str) -> Flag:
    help += f"; default: {default}" * (default is not None)
    return {"type": _between(low, high), "default": default, "metavar": "N", "help": help}


def choices(names: Sequence[str], help: str) -> Flag:
    return {"choices": names, "nargs": "+", "help": help}


def switch(help: str) -> Flag:
    return {"action": "store_true", "help": help}


INVARIANT_FLAG = {"--invariant": switch("batch_invariant=True, beside the default mode")}


def varied(plain: AnyCase, args: argparse.Namespace) -> list[AnyCase]:
    """Each combination of the values of the flags that are named after its fields."""
    given = {
        name: vars(args).get(name) for name in plain._asdict() if name not in ("batch", "keys")
    }
    values = {name: some for name, some in given.items() if isinstance(some, list)}
    return [
        plain._replace(**dict(zip(values, chosen, strict=True)))
        for chosen in itertools.product(*values.values())
    ]


def check_heads(heads: int, kv_heads: int, sizes: Mapping[str, int]) -> None:
    """`sizes` are by flag."""
    if heads % kv_heads:
        raise ValueError(
            f"--heads is {heads}, and --kv-heads {kv_heads}; pass a multiple of the KV heads"
        )
    for flag, size in sizes.items():
        if size % HEAD_STEP:
            raise ValueError(f"{flag} is {size}; pass a multiple of {HEAD_STEP}")
