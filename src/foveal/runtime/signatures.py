"""What an op keeps between calls, so that neither a repeated shape nor a new one is planned again.

A call's signature is all that is not a size: its back end, its options, and which tensors it has,
with their ranks, dtypes and devices. Its sizes are the shapes, strides and alignments of those
tensors, and its int options. A size is a constant until two calls differ in it, and then it is
traced symbolically, as sizes.py describes. Each trace gives a class of shapes with one prepared
launch. A signature's classes are compiled into one Python function, its matcher, which recognises
a call, checks it, and computes its kernels' arguments.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from foveal.runtime import private
from foveal.runtime.arguments import VECTOR_BYTES, Float
from foveal.runtime.operands import Operand
from foveal.runtime.record import Call, Schema
from foveal.runtime.sizes import Branch, Graph, Size, Trace, decision_tree, finished
from foveal.runtime.writes import Writes, extent_of

_MOST_CLASSES = 256  # beyond those of a warm-up, after which a signature starts again
_MOST_CLEARED = 1024  # placements of interleaved tensors that a signature remembers
_INDEX_DTYPES = torch.int32, torch.int64

# Takes a call, the back end asked for, and whether all that it writes is new. Returns None, or a
# class's `prepared`, the values of its `sizes`, the call's operands, and whether a tensor requires
# a gradient.
Matcher = Callable[[Call, object, bool], tuple[Any, tuple[int, ...], tuple[Any, ...], bool] | None]
# Takes a call whose tensors are Operands. Returns what it has prepared, and the sizes for that.
Prepare = Callable[[Call], tuple[Any, Sequence[int]]]


class Place(NamedTuple):
    """Where a call has one of its sizes."""

    field: int
    kind: str  # "shape", "stride", "alignment" or "option"
    axis: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}{self.field}_{self.axis}"

    @property
    def code(self) -> str:
        return {
            "shape": f"x{self.field}.shape[{self.axis}]",
            "stride": f"x{self.field}.stride()[{self.axis}]",
            "alignment": f"a{self.field} & {VECTOR_BYTES - 1}",
            "option": f"x{self.field}",
        }[self.kind]


def signature_key(schema: Schema, values: Sequence[Any], device: Any = None) -> tuple[Any, ...]:
    """For a call's flattened values. Its tensors count as being on `device`, if there is one."""

    def key_of(kind: str, x: Any) -> Any:
        if x is None or kind in ("bool", "str"):  # generated code spells out the plain value
            return str.__str__(x) if isinstance(x, str) else x if x is None else bool(x)
        return kind if kind in ("int", "float") else (x.ndim, x.dtype, device or x.device, x.layout)

    return tuple(key_of(field.kind, x) for field, x in zip(schema.fields, values, strict=True))


def _sizes_of(schema: Schema, values: Sequence[Any]) -> Iterator[tuple[Place, int]]:
    for at, (field, x) in enumerate(zip(schema.fields, values, strict=True)):
        if x is not None and field.is_tensor:
            yield from ((Place(at, "shape", axis), n) for axis, n in enumerate(x.shape))
            yield from ((Place(at, "stride", axis), n) for axis, n in enumerate(x.stride()))
            yield Place(at, "alignment"), x.data_ptr() % VECTOR_BYTES
        elif x is not None and field.kind == "int":
            yield Place(at, "option"), int(x)


def describe(schema: Schema, values: Sequence[Any], device: Any = None, sizes: Any = None) -> Call:
    """A call as launch code takes it: an Operand for each tensor, and a Float for each float."""
    sizes, found = sizes or dict(_sizes_of(schema, values)), list(values)
    for at, (field, x) in enumerate(zip(schema.fields, values, strict=True)):
        if x is not None and field.is_tensor:
            shape, strides = (
                [sizes[Place(at, kind, axis)] for axis in range(x.ndim)]
                for kind in ("shape", "stride")
            )
            slot, address = schema.operands.index(at), sizes[Place(at, "alignment")]
            found[at] = Operand(slot, x.dtype, device or x.device, shape, strides, address)
        elif x is not None and field.kind == "float":
            found[at] = Float(schema.operands.index(at))
        elif x is not None and field.kind == "int":
            found[at] = sizes[Place(at, "option")]
    return schema.unflatten(found)


def _is_likely_to_vary(place: Place, x: Any) -> bool:
    """Counts of tokens, requests and pages become symbolic with the first size that varies.

    A later call that changes one of them then needs no new trace.
    """
    if place.kind == "option":
        return False
    if place.kind == "stride":
        return x.dtype in _INDEX_DTYPES and place.axis < x.ndim - 1
    return x.dtype in _INDEX_DTYPES or (place.axis == 0 and x.ndim > 1)


class Signature:
    """The classes of shapes that have been prepared for the calls of one signature."""

    def __init__(
        self, schema: Schema, writes: Writes, values: Sequence[Any], device: Any = None
    ) -> None:
        """`values` are those of a first call, and `device` is as for `signature_key`."""
        self._schema, self._writes, self._device = schema, writes, device
        self._key, self._first = signature_key(schema, values), dict(_sizes_of(schema, values))
        self.varying = {place for place in self._first if place.kind == "alignment"}
        self.most_classes = _MOST_CLASSES
        self._forget()

    def _forget(self) -> None:
        self._graph, self._branches, self._inputs = Graph(), list[Branch](), list[Place]()
        self._code: dict[str, Any] = {"select": lambda _: None}
        self._matchers: dict[tuple[Any, ...], Matcher] = {}
        self._varying_axes: dict[tuple[int, str], set[int]] = defaultdict(set)
        for at, kind, axis in self.varying:
            self._varying_axes[at, kind].add(axis)

    def make_room_for(self, other: "Signature") -> None:
        """Get ready for all the classes that a warm-up has found with another signature."""
        self._let_vary(other.varying)
        self.most_classes = max(self.most_classes, len(other._branches) + _MOST_CLASSES)

    def _let_vary(self, places: set[Place]) -> None:
        if not places <= self.varying:
            self.varying |= places
            self._forget()

    def find(self, values: Sequence[Any]) -> tuple[Any, tuple[int, ...]] | None:
        """What was prepared for a call's class, and the values of its sizes. None if it is new."""
        sizes = dict(_sizes_of(self._schema, values))
        changed = {place for place, n in sizes.items() if n != self._first[place]}
        if not changed <= self.varying:
            self._let_vary(changed | {x for x in sizes if _is_likely_to_vary(x, values[x.field])})
        found = self._code["select"](tuple(sizes[place] for place in self._inputs))
        return found and (found[1], found[2][0])

    def add(self, values: Sequence[Any], prepare: Prepare) -> tuple[Any, tuple[int, ...]]:
        """Trace a valid call for which `find` has found no class, and return what it then finds."""
        if len(self._branches) >= self.most_classes:
            self._forget()
        trace = Trace(self._graph)
        sizes = {
            place: Size(trace, place.name, n) if place in self.varying else n
            for place, n in _sizes_of(self._schema, values)
        }
        call = describe(self._schema, values, self._device, sizes)
        prepared, needed = prepare(call)
        operands = self._schema.flatten(call)
        extents = [extent_of(operands[at]) for at in self._tensors]
        prefix = f"sizes, {self._graph.name_of(prepared)}, "
        self._compile([*self._branches, finished(trace, (tuple(needed), *extents), prefix)])
        return prepared, tuple(getattr(x, "value", x) for x in needed)

    @property
    def _tensors(self) -> list[int]:
        return [at for at in self._schema.tensors if self._key[at] is not None]

    def _compile(self, branches: list[Branch]) -> None:
        body, names = decision_tree(self._graph, branches)
        inputs = [place for place in self._first if place.name in names]
        pattern = "".join(f"{place.name}, " for place in inputs)
        lines = ["def select(sizes):", f" ({pattern}) = sizes", *(f" {line}" for line in body)]
        code = {**self._graph.objects, "cleared": set(), "clear": self._clear}
        exec("\n".join([*lines, *self._matcher_lines(inputs)]), code)
        self._branches, self._inputs, self._code, self._matchers = branches, inputs, code, {}

    def _matcher_lines(self, inputs: Sequence[Place]) -> list[str]:
        """A function that makes a Matcher. In it, field n is `xn`, at the address `an`."""
        schema, tensors = self._schema, self._tensors
        fields = schema.unflatten([f"x{at}" for at in range(len(self._key))])
        pattern = ", ".join(x if type(x) is str else f"({', '.join(x)},)" for x in fields)
        tests = ["asked == backend"]
        for at, key in enumerate(self._key):
            if key is None or schema.fields[at].kind in ("bool", "str"):
                tests.append(f"x{at} {'is' if key is None else '=='} {key!r}")
            elif key == "int" and Place(at, "option") not in self.varying:
                tests.append(f"x{at} == {self._first[Place(at, 'option')]}")
            elif key in ("int", "float") and schema.fields[at].is_optional:
                tests.append(f"x{at} is not None")
        operands = "".join(
            "0, " if self._key[at] is None else f"a{at}, " if at in tensors else f"x{at}, "
            for at in schema.operands
        )
        safe = [f"(a{at} or not n{at})" for at in tensors]  # a storage may have been freed
        apart = [self._is_apart_code(pair, inputs) for pair in self._writes.pairs(tensors)]
        safe.append(f"(is_new or {' and '.join(apart) or True})")
        return [
            "def make(backend, fits, requires_grad):",
            " latest = (None,)",
            " def match(call, asked, is_new):",
            "  nonlocal latest",
            f"  {pattern}, = call",
            f"  if not ({' and '.join(tests)} and fits({', '.join(f'x{at}' for at in tensors)})):",
            "   return None",
            *(f"  a{at} = x{at}.data_ptr()" for at in tensors),
            f"  sizes = ({''.join(f'{place.code}, ' for place in inputs)})",
            "  if (found := latest)[0] != sizes:",
            "   if (found := select(sizes)) is None:",
            "    return None",
            "   latest = found",
            f"  _, prepared, (values, {', '.join(f'n{at}' for at in tensors)}) = found",
            f"  if {' and '.join(safe)}:",
            f"   return prepared, values, ({operands}), requires_grad",
            " return match",
        ]

    def _is_apart_code(self, pair: tuple[int, int], inputs: Sequence[Place]) -> str:
        """Views may lie in each other's gaps. Deciding that takes up to 30 us, so it is kept."""
        x, y = pair
        tests = [f"(a{x} - a{y} >= n{y} if a{x} > a{y} else a{y} - a{x} >= n{x})"]
        if pair in self._writes.in_place and self._key[x] == self._key[y]:
            is_narrow = f"x{y}.shape[-1] <= {self._writes.in_place[pair]}"
            tests.append(f"a{x} == a{y} and x{x}.stride() == x{y}.stride() and {is_narrow}")
        sizes = (f"sizes[{nth}]" for nth, place in enumerate(inputs) if place.field in pair)
        key = f"({x}, {y}, a{x} - a{y}, {', '.join(sizes)})"
        tests.append(f"(key := {key}) in cleared or clear(cleared, key, x{x}, x{y})")
        return f"({' or '.join(tests)})"

    def _clear(self, cleared: set[Any], key: Any, x: torch.Tensor, y: torch.Tensor) -> bool:
        if self._writes.collide(key[:2], x, y):
            return False
        if len(cleared) >= _MOST_CLEARED:
            cleared.clear()
        cleared.add(key)
        return True

    def matcher(self, values: Sequence[Any], backend: object) -> Matcher:
        """For calls with a class, whose tensors have the types and autograd state of this one's."""
        tensors = [values[at] for at in self._tensors]
        firsts = [next(nth for nth, y in enumerate(tensors) if x is y) for x in tensors]
        traits = [(type(x), x.requires_grad, x.is_inference()) for x in tensors]
        key = backend, private.excluded_dispatch_keys(), *traits, *firsts
        if key not in self._matchers:
            fits = self._guards(tensors, firsts)
            requires_grad = any(x.requires_grad for x in tensors)
            self._matchers[key] = self._code["make"](backend, fits, requires_grad)
        return self._matchers[key]

    def _guards(self, tensors: Sequence[Any], firsts: Sequence[int]) -> Callable[..., bool]:
        """`firsts` has each tensor's first position, since a call may pass one more than once."""
        distinct = sorted(set(firsts))

        def constants(nth: int, kind: str, sizes: Sequence[int]) -> list[int | None]:
            fields = [at for at, first in zip(self._tensors, firsts, strict=True) if first == nth]
            axes = set.intersection(*(self._varying_axes[at, kind] for at in fields))
            return [None if axis in axes else size for axis, size in enumerate(sizes)]

        fits = private.tensor_guards(
            [tensors[nth] for nth in distinct],
            [constants(nth, "shape", tensors[nth].shape) for nth in distinct],
            [constants(nth, "stride", tensors[nth].stride()) for nth in distinct],
        )
        if len(distinct) == len(tensors):
            return fits
        repeats = [(nth, first) for nth, first in enumerate(firsts) if nth != first]
        names = [f"t{nth}" for nth in range(len(tensors))]
        tests = [f"t{nth} is t{first}" for nth, first in repeats]
        tests.append(f"fits({', '.join(names[nth] for nth in distinct)})")
        return eval(f"lambda {', '.join(names)}: {' and '.join(tests)}", {"fits": fits})
