"""What the shared parts ask of a family's cases and inputs, and the helpers for writing them."""

import itertools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch

LENGTHS = ("equal", "one-long", "log-uniform")
BATCHES, KEYS = (4, 32, 64, 256), (1024, 8192)  # of a decode, unless a group says otherwise
_SLICE = 2**27  # values drawn at a time


class Case(Protocol):
    """A NamedTuple with `batch`, `keys` and `spaced`. Its fields are those of a result's rows."""

    @property
    def spaced(self) -> bool:
        """An ordinary kernel runs between the calls, and is timed with them."""

    @property
    def shape(self) -> str:
        """Its batch and keys, in a table."""

    @property
    def queries(self) -> str:
        """Its heads and tokens, in a table."""

    @property
    def is_basic(self) -> bool:
        """It is of its family's headline kind, whose tables have more detail."""

    def variant(self, is_basic: bool) -> list[str]:
        """The rest of it, for a table's title."""

    def least_bytes(self) -> int:
        """Each key and query read once, and each result written once."""

    def needed_bytes(self) -> int:
        """Of memory, to draw its inputs and check its results."""

    def flops(self) -> int:
        """Of both products, for the pairs of a query and a key that the masks leave."""

    def baselines(self) -> dict[str, Self]:
        """Foveal's own cases that show what this one's format or mode costs."""

    def drawn(self) -> Self:
        """Without the options that change neither the inputs nor the expected results."""

    def __hash__(self) -> int: ...

    def _asdict(self) -> dict[str, Any]: ...

    def _replace(self, *args: Any, **changes: Any) -> Self: ...


class Inputs(Protocol):
    """A NamedTuple of a `case` and its tensors, with `out` left to the implementation."""

    def keywords(self) -> dict[str, Any]:
        """The arguments of the family's op, apart from `out` and `backend`."""

    def new_out(self) -> torch.Tensor:
        """Full of NaN."""

    def _replace(self, *args: Any, **changes: Any) -> Self: ...


class Grid(NamedTuple):
    """Each variant at each batch size and length. A published group is a list of these."""

    variants: Sequence[Case]
    batches: tuple[int, ...] = BATCHES
    keys: tuple[int, ...] = KEYS
    backend: str | None = None  # in place of the default, and only on a GPU
    if_it_fits: bool = False  # a case that does not fit in memory is skipped, not refused
    peers: tuple[str, ...] | None = None  # the names of those to time, if not all


class Job(NamedTuple):
    case: Case
    backend: str
    group: str = ""  # of the published cases
    if_it_fits: bool = False
    peers: tuple[str, ...] | None = None
    number: int = 0  # in its family's sweep, from 1

    def wants(self, peer: str) -> bool:
        return self.peers is None or peer in self.peers


def spread(batch: int, keys: int, lengths: str) -> list[int]:
    """Lengths that add up to `batch * keys`. Log-uniform ones span a factor of 256."""
    weights = [1.0] * batch
    if lengths == "one-long":
        weights[0] = max(batch - 1, 1)
    elif lengths == "log-uniform":
        draw = random.Random(0)
        weights = [256 ** draw.random() for _ in weights]
    unit = batch * keys / sum(weights)
    ends = [0, *(round(unit * weight) for weight in itertools.accumulate(weights))]
    return [end - start for start, end in itertools.pairwise(ends)]


def causal_pairs(tokens: int, keys: int, window: int = 0) -> int:
    """The pairs of a token and a key that it sees. A window of 0 is none."""

    def of_prompt(length: int) -> int:
        growing = min(length, window or length)
        return growing * (growing + 1) // 2 + (length - growing) * window

    return of_prompt(keys) - of_prompt(max(keys - tokens, 0))


def window_sides(window: int) -> tuple[int, int] | None:
    """A causal window of so many keys, as attention ops take it."""
    return (window - 1, 0) if window else None


def mode_names(lengths: str, spaced: bool, batch_invariant: bool = False) -> list[str]:
    """The end of a table's title, from the fields that the families share."""
    names = [f"{lengths} lengths"] * (lengths != "equal")
    return names + ["spaced"] * spaced + ["batch-invariant"] * batch_invariant


def normal(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """A cache may fill the card, so no second one is made on the way."""
    drawn = torch.empty(shape, dtype=dtype, device=generator.device)
    for part in drawn.view(-1).split(_SLICE):
        if dtype.itemsize == 1:
            part.copy_(torch.empty_like(part, dtype=torch.bfloat16).normal_(generator=generator))
        else:
            part.normal_(generator=generator)
    return drawn


def copy_of(inputs: Any) -> Any:
    """The same NamedTuples, with copies of all their tensors."""
    if isinstance(inputs, tuple):
        return type(inputs)(*map(copy_of, inputs))
    return inputs.clone() if isinstance(inputs, torch.Tensor) else inputs
