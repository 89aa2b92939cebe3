"""An op's record, and what follows from it: its operands' slots, and its schemas for PyTorch.

A record is a NamedTuple with a field for each argument. The annotations say what the fields are:

    torch.Tensor     an input; the first one decides the device
    Written          a tensor that the caller owns and the op writes, such as a cache
    Result           a tensor that the op writes in full, and returns
    float            a kernel's argument, whose value never selects a binary
    int, bool, str   options
    a NamedTuple     a group of arguments that are only read, such as a batch's index tensors

`| None` makes a field optional. An op `name` with results is registered twice. `foveal::name`
returns them, and takes the size, the strides and the dtype of each in its place. `foveal::name_`
writes tensors that the caller has. Only compilers, tracers, transforms and autograd use those.
"""

import itertools
import typing
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import torch

from foveal.runtime import private

LIBRARY = torch.library.Library("foveal", "DEF")

Written = Annotated[torch.Tensor, "written"]
Result = Annotated[torch.Tensor, "result"]
if TYPE_CHECKING:  # whether one is present follows from other fields, which mypy cannot see
    OptionalTensor = Any
    OptionalWritten = Any
    OptionalResult = Any
else:
    OptionalTensor = torch.Tensor | None
    OptionalWritten = Written | None
    OptionalResult = Result | None
Call = Any  # an instance of an op's record
_KINDS: dict[Any, str] = {torch.Tensor: "input", Written: "written", Result: "result"}
_KINDS |= {kind: kind.__name__ for kind in (float, int, bool, str)}


class Field(NamedTuple):
    name: str
    kind: str  # a value of _KINDS
    is_optional: bool

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("input", "written", "result")


def _is_group(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def _fields_of(record: Any) -> Iterator[Field]:
    for name, annotation in record.__annotations__.items():
        if _is_group(annotation):
            for field in _fields_of(annotation):
                yield field._replace(kind="input") if field.is_tensor else field
        elif type(None) in (members := typing.get_args(annotation)):
            yield Field(name, _KINDS[members[0]], True)
        else:
            yield Field(name, _KINDS[annotation], False)


def _sizes(x: torch.Tensor) -> list[int]:
    """torch.jit.trace cannot pass its own sizes to an op of a library, so its trace keeps these."""
    return list(map(int, x.shape) if torch.jit.is_tracing() else x.shape)


class Schema:
    """A record's fields with its groups flattened. The lists here hold positions among those."""

    def __init__(self, record: Any, also_written: Sequence[str] = ()) -> None:
        self.record = record
        self.fields = [
            field._replace(kind="written") if field.name in also_written else field
            for field in _fields_of(record)
        ]
        self.names = [field.name for field in self.fields]
        self._groups = [x if _is_group(x) else None for x in record.__annotations__.values()]

        def of_kinds(*kinds: str) -> list[int]:
            return [at for at, field in enumerate(self.fields) if field.kind in kinds]

        self.inputs, self.results = of_kinds("input", "written"), of_kinds("result")
        self.tensors = of_kinds("input", "written", "result")
        self.written = of_kinds("written", "result")
        # A launch's operands, in the order of their slots.
        self.operands = of_kinds("input", "written", "result", "float")

    def flatten(self, call: Call) -> list[Any]:
        pairs = zip(self._groups, call, strict=True)
        return [x for group, value in pairs for x in (value if group else (value,))]

    def first(self, call: Call) -> Any:
        return call[0][0] if self._groups[0] else call[0]

    def unflatten(self, values: Sequence[Any]) -> Call:
        found, at = [], 0
        for group in self._groups:
            count = len(group._fields) if group else 1
            found.append(group(*values[at : at + count]) if group else values[at])
            at += count
        return self.record(*found)

    def text(self, returns: bool) -> str:
        """The schema of either registered form."""
        declared, aliases = [], iter("abcdefghijklm")
        for name, kind, is_optional in self.fields:
            if kind == "result" and returns:
                layout = "SymInt[]? {0}_size, SymInt[]? {0}_stride, ScalarType? {0}_dtype"
                declared.append(layout.format(name))
                continue
            if kind in ("written", "result"):
                kind = f"Tensor({next(aliases)}!)"
            declared.append(f"{kind.replace('input', 'Tensor')}{'?' * is_optional} {name}")
        results = ["Tensor"] * len(self.results) * returns
        return f"({', '.join(declared)}, str? backend) -> ({', '.join(results)})"

    def returning_args(self, values: Sequence[Any]) -> list[Any]:
        args: list[Any] = []
        for at, x in enumerate(values):
            if at not in self.results:
                args.append(x)
            else:
                args += [None] * 3 if x is None else [_sizes(x), list(x.stride()), x.dtype]
        return args

    def returning_position(self, at: int) -> int:
        """Where a field stands among `returning_args`."""
        return at + 2 * sum(other < at for other in self.results)

    def bind(self, args: Sequence[Any], results: Sequence[Any] = ()) -> tuple[Call, str | None]:
        """The call and the back end in either form's arguments. Missing `results` are allocated."""
        *values, backend = args
        if len(values) > len(self.fields):
            for at, result in itertools.zip_longest(self.results, results):
                size, stride, dtype = values[at : at + 3]
                if size is not None and result is None:
                    result = values[0].new_empty_strided(size, stride, dtype=dtype)
                values[at : at + 3] = [None if size is None else result]
        return self.unflatten(values), backend

    def returned(self, func: Any, call: Call) -> Any:
        """What a registered form returns. An empty tensor stands for a result that is absent."""
        if not private.schema_of(func).returns:
            return None
        found = [getattr(call, self.names[at]) for at in self.results]
        found = [
            self.first(call).new_empty(0, dtype=torch.uint8) if x is None else x for x in found
        ]
        return found[0] if len(found) == 1 else tuple(found)


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return (returned,) if isinstance(returned, torch.Tensor) else tuple(returned)


def register(name: str, schema: Schema, returns: bool, run: Callable[..., object]) -> Any:
    """Define one form of an op, which `run(call, backend)` serves."""
    LIBRARY.define(name + schema.text(returns))
    func = getattr(torch.ops.foveal, name).default

    def real(*args: Any) -> Any:
        call, backend = schema.bind(args)
        run(call, backend)
        return schema.returned(func, call)

    def fake(*args: Any) -> Any:
        return schema.returned(func, schema.bind(args)[0])

    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(func, fake, lib=LIBRARY)
    torch.library.register_vmap(func, partial(map_in_turn, func), lib=LIBRARY)
    return func


def map_in_turn(func: Any, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """The rule for `torch.vmap`: a call for each slice."""
    schema = private.schema_of(func)
    mapped = [at for at, axis in enumerate(in_dims) if isinstance(axis, int)]
    for at, declared in enumerate(schema.arguments):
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
            if is_strided and not schema.arguments[at].is_write:
                own[at] = own[at].contiguous()  # the mapped axis was the innermost
        found.append(func(*own))
    if not schema.returns:
        return None, None
    stacked = tuple(torch.stack(parts) for parts in zip(*map(as_tuple, found), strict=True))
    return (stacked[0], 0) if len(stacked) == 1 else (stacked, (0,) * len(stacked))
