"""An op as PyTorch's dispatcher sees it, for compilers, tracers, transforms and autograd.

An op `name` with results is registered twice. `foveal::name` returns them, and takes the size, the
strides and the dtype of each in its place. `foveal::name_` writes tensors that the caller has.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

LIBRARY = torch.library.Library("foveal", "DEF")

Tensors = Sequence[Any]  # tensors, or None for an absent one
Options = tuple[Any, ...]


class Arguments(NamedTuple):
    """Those of a call. Its tensors include the results."""

    tensors: Tensors
    scalars: Sequence[float]
    backend: str | None
    options: Options


def _sizes(x: torch.Tensor) -> list[int]:
    """torch.jit.trace cannot pass its own sizes to an op of a library, so its trace keeps these."""
    return list(map(int, x.shape) if torch.jit.is_tracing() else x.shape)


class Schema:
    """The order of an op's arguments, in both of its registered forms."""

    def __init__(
        self, tensors: str, results: Sequence[str], scalars: Sequence[str], options: Sequence[str]
    ) -> None:
        self._declared = re.split(r",\s*", tensors)
        self._rest = [*(f"float {scalar}" for scalar in scalars), *options, "str? backend"]
        self.names = [declared.split()[1] for declared in self._declared]
        self.written = [at for at, declared in enumerate(self._declared) if "!" in declared]
        self.results = [self.names.index(name) for name in results]
        self.inputs = [at for at in range(len(self.names)) if at not in self.results]
        self.scalar_count = len(scalars)

    def writing_text(self) -> str:
        return f"({', '.join(self._declared + self._rest)}) -> ()"

    def returning_text(self) -> str:
        layouts = [
            f"SymInt[]? {name}_size, SymInt[]? {name}_stride, ScalarType? {name}_dtype"
            for name in (self.names[at] for at in self.results)
        ]
        arguments = [self._declared[at] for at in self.inputs] + layouts + self._rest
        return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(self.results))})"

    def returning_args(self, call: Arguments) -> list[Any]:
        args = [call.tensors[at] for at in self.inputs]
        for at in self.results:
            x = call.tensors[at]
            args += [None] * 3 if x is None else [_sizes(x), list(x.stride()), x.dtype]
        return [*args, *call.scalars, *call.options, call.backend]

    def bind(self, args: Sequence[Any], results: Tensors | None = None) -> Arguments:
        """The call that either form's arguments stand for. Missing `results` are allocated."""
        tensors, rest = list(args[: -len(self._rest)]), args[-len(self._rest) :]
        if len(tensors) > len(self.names):
            inputs, layouts = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
            placed = dict(zip(self.inputs, inputs, strict=True))
            for nth, at in enumerate(self.results):
                size, stride, dtype = layouts[3 * nth : 3 * nth + 3]
                if size is not None and results is None:
                    placed[at] = inputs[0].new_empty_strided(size, stride, dtype=dtype)
                elif size is not None and results is not None:
                    placed[at] = results[nth]
            tensors = [placed.get(at) for at in range(len(self.names))]
        count = self.scalar_count
        return Arguments(tensors, rest[:count], rest[-1], tuple(rest[count:-1]))

    def returned(self, func: Any, tensors: Tensors) -> Any:
        """What a registered form returns. An empty tensor stands for a result that is absent."""
        if not func._schema.returns:
            return None
        like = tensors[self.inputs[0]]
        found = [tensors[at] for at in self.results]
        found = [like.new_empty(0, dtype=torch.uint8) if x is None else x for x in found]
        return found[0] if len(found) == 1 else tuple(found)


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return (returned,) if isinstance(returned, torch.Tensor) else tuple(returned)


def register(name: str, text: str, schema: Schema, run: Callable[..., object]) -> Any:
    """Define one form of an op, which `run(*arguments)` serves."""
    LIBRARY.define(name + text)
    func = getattr(torch.ops.foveal, name).default

    def real(*args: Any) -> Any:
        call = schema.bind(args)
        run(*call)
        return schema.returned(func, call.tensors)

    def fake(*args: Any) -> Any:
        return schema.returned(func, schema.bind(args).tensors)

    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(func, fake, lib=LIBRARY)
    torch.library.register_vmap(func, partial(map_in_turn, func), lib=LIBRARY)
    return func


def map_in_turn(func: Any, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """The rule for `torch.vmap`: a call for each slice."""
    mapped = [at for at, axis in enumerate(in_dims) if isinstance(axis, int)]
    for at, declared in enumerate(func._schema.arguments):
        if declared.is_write and args[at] is not None and at not in mapped:
            raise ValueError(
                f"{declared.name} is written, but vmap does not map it, so each slice would"
                " overwrite the last; map it too, or let the call allocate its results"
            )
    if not info.batch_size:
        raise ValueError(f"vmap maps {func} over an axis of size 0; give it a slice or more")
    found = []
    for nth in range(info.batch_size):
        own = list(args)
        for at in mapped:
            own[at] = args[at].select(in_dims[at], nth)
            is_strided = own[at].ndim and own[at].stride(-1) != 1
            if is_strided and not func._schema.arguments[at].is_write:
                own[at] = own[at].contiguous()  # the mapped axis was the innermost
        found.append(func(*own))
    if not func._schema.returns:
        return None, None
    stacked = tuple(torch.stack(parts) for parts in zip(*map(as_tuple, found), strict=True))
    return (stacked[0], 0) if len(stacked) == 1 else (stacked, (0,) * len(stacked))
