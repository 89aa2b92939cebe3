"""A call's signature: its tensors' shapes, strides, dtypes, devices and alignment."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foveal.runtime.arguments import VECTOR_BYTES
from foveal.runtime.writes import Apart, Pair

Matcher = Callable[[Sequence[Any]], tuple[int, ...] | None]


def signature_of(tensors: Sequence[Any]) -> tuple[Any, ...]:
    # A matcher holds for one state of inference mode, autocast and the like.
    modes = torch._C._dispatch_tls_local_exclude_set().raw_repr()
    return *(x if x is None else _traits(x) for x in tensors), modes


def _traits(x: torch.Tensor) -> tuple[Any, ...]:
    alignment = x.data_ptr() % VECTOR_BYTES
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad, alignment


def addresses_of(tensors: Sequence[Any]) -> tuple[int, ...]:
    return tuple(0 if x is None else x.data_ptr() for x in tensors)


def matcher(tensors: Sequence[Any], apart: Apart) -> Matcher:
    """A function that is `addresses_of` for tensors with the signature of these, and else None.

    It is also None for tensors that `Writes.check` has yet to find apart.

    It is several times quicker than `signature_of`, by unrolling its loop and leaving the rest to
    torch.compile's guards. They may refuse tensors that match, such as one that is passed twice.
    """
    present = [x for x in tensors if x is not None]
    sizes, strides = [list(x.shape) for x in present], [list(x.stride()) for x in present]
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        fits = guards(*present, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):  # the name is private, and only speed depends on it
        return lambda _: None
    residues = tuple(x if x is None else x.data_ptr() % VECTOR_BYTES for x in tensors)
    return _unrolled(residues, apart.pairs)(fits, *apart.extents, *apart.cleared)


@functools.cache
def _unrolled(residues: tuple[int | None, ...], pairs: tuple[Pair, ...]) -> Callable[..., Matcher]:
    """A function of the guards and an Apart's values. For (0, None), it returns

    lambda t: (a0, 0) if t[1] is None and fits(t[0]) and (a0 := t[0].data_ptr()) & 15 == 0 ...
    """
    present = [at for at, residue in enumerate(residues) if residue is not None]
    tests = [f"t[{at}] is None" for at in range(len(residues)) if at not in present]
    tests.append(f"fits({', '.join(f't[{at}]' for at in present)})")
    for at in present:
        tests.append(f"(a{at} := t[{at}].data_ptr()) & {VECTOR_BYTES - 1} == {residues[at]}")
    for nth, (x, y) in enumerate(pairs):
        is_beyond = f"(a{x} - a{y} >= n{y} if a{x} > a{y} else a{y} - a{x} >= n{x})"
        tests.append(f"({is_beyond} or a{x} - a{y} in c{nth})")
    names = [f"n{at}" for at in range(len(residues))] + [f"c{nth}" for nth in range(len(pairs))]
    addresses = "".join(f"a{at}, " if at in present else "0, " for at in range(len(residues)))
    body = f"({addresses}) if {' and '.join(tests)} else None"
    return eval(f"lambda fits, {', '.join(names)}: lambda t: {body}")
