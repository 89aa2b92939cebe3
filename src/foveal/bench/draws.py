"""The sweep's cases: seeded random shapes, of the kinds that a family lists."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from foveal.bench.cases import Case

SKEWS = "log-uniform", "log-uniform", "one-long", "equal"  # a repeat is twice as likely
# These bound a case's time. A smaller one needs too many copies to keep the L2 cold.
_LEAST_BYTES, _MOST_BYTES, _MOST_NEEDED_BYTES, _MOST_FLOPS = 1 << 20, 1 << 30, 12 << 30, 1.5e12
_TRIES = 1000


class Span(NamedTuple):
    """Integers whose logarithm is uniform."""

    low: int
    high: int


class Draw(NamedTuple):
    """So many cases, which take the variants in turn. The variants should share their binaries."""

    cases: int
    variants: Sequence[Case]
    fields: Mapping[str, Span | Sequence[Any]]  # the values that each may take


def _value(values: Span | Sequence[Any], share: float) -> Any:
    if isinstance(values, Span):
        return int(values.low * ((values.high + 1) / values.low) ** share)
    return values[int(share * len(values))]


def _is_modest(case: Case) -> bool:
    has_room = case.needed_bytes() <= _MOST_NEEDED_BYTES
    return (
        _LEAST_BYTES <= case.least_bytes() <= _MOST_BYTES
        and has_room
        and case.flops() <= _MOST_FLOPS
    )


def _case(variant: Case, fields: Mapping[str, Span | Sequence[Any]], seed: int) -> Case:
    source = random.Random(seed)  # only its `random` is the same in every version of Python
    for _ in range(_TRIES):
        case = variant._replace(**{name: _value(x, source.random()) for name, x in fields.items()})
        if _is_modest(case):
            return case
    raise ValueError(f"fields is {fields}, which gives no modest case of {variant}; change them")


def drawn_cases(draws: Sequence[Draw]) -> list[Case]:
    found: list[Case] = []
    for count, variants, fields in draws:
        for nth in range(count):
            found.append(_case(variants[nth % len(variants)], fields, len(found)))
    return found
