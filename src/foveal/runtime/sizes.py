"""Symbolic sizes, with which one run of an op's host code serves a whole class of shapes.

The checks and the launch code are plain Python over ints. Given a `Size` in place of an int, they
record their arithmetic, and each branch that they take on it becomes a guard. Any shapes that pass
the same guards get the same kernels, and their arguments follow from the recorded arithmetic.

Any code is traced correctly. But every branch multiplies the classes, and `len`, `range` or a
`dict` key makes a class of each value. So launch code uses `x.shape[0]` and the functions here.
"""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

_VARIABLE = re.compile(r"\bv\d+\b")
_LONGEST_INLINED = 200  # characters, since Python limits how deeply parentheses nest


class Graph:
    """The expressions of all traces of one signature. Equal expressions share a variable."""

    def __init__(self) -> None:
        self.definitions: dict[str, tuple[str, list[str]]] = {}  # code, and the variables in it
        self.objects: dict[str, Any] = {}  # that the code refers to by name
        self._variables: dict[str, str] = {}

    def variable(self, code: str, operands: list[str]) -> str:
        name = self._variables.setdefault(code, f"v{len(self._variables)}")
        self.definitions[name] = code, operands
        return name

    def name_of(self, x: object) -> str:
        self.objects[name := f"object{id(x)}"] = x
        return name

    def statements(self, names: Sequence[str], known: set[str]) -> tuple[list[str], list[str]]:
        """The lines that define `names`, and the inputs and `known` variables that they start from.

        What the lines define is added to `known`.
        """
        lines: dict[str, str] = {}
        read: dict[str, None] = {}
        stack = [(name, False) for name in reversed(names)]  # chains can be too long to recurse
        while stack:
            name, has_operands = stack.pop()
            if name in known or name not in self.definitions:
                read[name] = None
            elif name not in lines and has_operands:
                lines[name] = f"{name} = {self.definitions[name][0]}"
            elif name not in lines:
                stack += [(name, True), *((x, False) for x in self.definitions[name][1])]
        known.update(lines)
        return list(lines.values()), list(read)


class Trace:
    """One run of host code. What its guards have shown shortens the expressions that follow."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.guards: dict[str, bool] = {}  # of each variable that was branched on, in that order
        self.equal: dict[str, Any] = {}  # the size or the plain value that a variable equals


def _binary(symbol: str, function: Callable[..., Any], neutral: int | None = None) -> Any:
    """An operator and its reflection. A `neutral` right operand changes nothing."""

    def forward(self: "Size", other: Any) -> Any:
        if type(other) not in (int, bool, Size):
            return NotImplemented
        if type(other) is type(self.value) is int and (other == neutral or symbol in "+-*"):
            return self if other == neutral else _folded(self, symbol, function, other)
        return _apply(f"{{}} {symbol} {{}}", function, self, other)

    def reflected(self: "Size", other: Any) -> Any:
        if symbol in "+*&|" or type(other) not in (int, bool):
            return forward(self, other)
        return _apply(f"{{}} {symbol} {{}}", function, other, self)

    return forward, reflected


def _folded(x: "Size", symbol: str, function: Callable[..., int], constant: int) -> "Size":
    """A chain of sums and products with constants, as offsets are, becomes one `a * size + b`."""
    size, a, b = x.affine or (x, 1, 0)
    a, b = a * constant if symbol == "*" else a, function(b, constant)
    found = _apply("{}" + f" * {a}" * (a != 1) + f" + {b}" * (b != 0), lambda n: a * n + b, size)
    if type(found) is Size:
        found.affine = size, a, b
    return found


def _comparison(symbol: str, function: Callable[..., bool]) -> Any:
    """`==` or `!=`, whose result keeps its two sides."""
    compare = _binary(symbol, function)[0]

    def compared(self: "Size", other: Any) -> Any:
        if type(found := compare(self, other)) is Size:
            found.sides = self, other
        return found

    return compared


class Size:
    """An int or a bool whose `value` is that of the traced call."""

    __slots__ = "affine", "name", "sides", "trace", "value"

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.affine: Any = None  # (size, a, b), if it is a * size + b
        self.sides: Any = None  # the sizes whose equality it tests

    __add__, __radd__ = _binary("+", operator.add, 0)
    __sub__, __rsub__ = _binary("-", operator.sub, 0)
    __mul__, __rmul__ = _binary("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _binary("//", operator.floordiv, 1)
    __mod__, __rmod__ = _binary("%", operator.mod)
    __lshift__, __rlshift__ = _binary("<<", operator.lshift, 0)
    __rshift__, __rrshift__ = _binary(">>", operator.rshift, 0)
    __and__, __rand__ = _binary("&", operator.and_)
    __or__, __ror__ = _binary("|", operator.or_, 0)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _binary("<", operator.lt)[0], _binary("<=", operator.le)[0]
    __gt__, __ge__ = _binary(">", operator.gt)[0], _binary(">=", operator.ge)[0]

    def __neg__(self) -> Any:
        return _apply("-{}", operator.neg, self)

    def bit_length(self) -> Any:
        return _apply("{}.bit_length()", int.bit_length, self)

    def __bool__(self) -> bool:
        if type(x := _condition(self)) is Size:
            x.trace.guards[x.name] = bool(x.value)
            if type(x.value) is bool or not x.value:
                x.trace.equal[x.name] = x.value
            if x.sides:
                _equate(*map(_simplest, x.sides))
        return bool(self.value)

    def __index__(self) -> int:
        return int(specialized(self))

    def __hash__(self) -> int:
        return hash(specialized(self))

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return repr(self.value)


def code_of(x: Any) -> str:
    return x.name if type(x) is Size else repr(x)


def _value(x: Any) -> Any:
    return x.value if type(x) is Size else x


def _simplest(x: Any) -> Any:
    while type(x) is Size and x.name in x.trace.equal:
        x = x.trace.equal[x.name]
    return x


def _condition(x: Any) -> Any:
    """What is true when x is. That is a plain value if a guard has decided it."""
    if type(x) is Size and x.affine and x.affine[1] and not x.affine[2]:
        x = x.affine[0]
    x = _simplest(x)
    return x.trace.guards.get(x.name, x) if type(x) is Size else x


def _equate(x: Any, y: Any) -> None:
    """If a guard has found two ints equal, one stands for both from here on."""
    x, y = (x, y) if type(x) is Size else (y, x)
    are_equal = type(_value(x)) is type(_value(y)) is int and _value(x) == _value(y)
    if are_equal and code_of(x) != code_of(y):
        x.trace.equal[x.name] = y


def _apply(template: str, function: Callable[..., Any], *operands: Any) -> Any:
    operands, value = tuple(map(_simplest, operands)), function(*map(_value, operands))
    if not (sizes := [x for x in operands if type(x) is Size]):
        return value
    code, trace = template.format(*map(code_of, operands)), sizes[0].trace
    return Size(trace, trace.graph.variable(code, [x.name for x in sizes]), value)


def specialized(x: Any) -> Any:
    """The plain value of x, such as a constexpr needs. Only calls with that value share a class."""
    if type(x) is not Size:
        return x
    bool(x if type(x.value) is bool else x == x.value)
    return x.value


def _inlined[F: Callable[..., Any]](template: str) -> Callable[[F], F]:
    """Trace a function of ints as one expression, which has no guard."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def traced(*operands: Any) -> Any:
            if any(type(x) is Size for x in operands):
                return _apply(template, function, *operands)
            return function(*operands)

        return cast(F, traced)

    return decorate


def _select(condition: int, a: int, b: int) -> int:
    """Its type must not depend on the values, since a guard fixes the value of a bool."""
    found = a if condition else b
    return found if type(a) is type(b) else int(found)


@_inlined("{0} if {0} < {1} else {1}")
def minimum(a: int, b: int) -> int:
    return _select(a < b, a, b)


@_inlined("{0} if {0} > {1} else {1}")
def maximum(a: int, b: int) -> int:
    return _select(a > b, a, b)


def where(condition: int, a: int, b: int) -> int:
    if type(condition := _condition(condition)) is Size:
        return _apply("{1} if {0} else {2}", _select, condition, a, b)
    return a if condition else b


@_inlined("-(-{} // {})")
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << maximum(n - 1, 0).bit_length()


def untraced[F: Callable[..., Any]](function: F) -> F:
    """For a pure function from ints to an int or a tuple of them, which may branch and loop freely.

    It runs again for each new shape, so it adds no guard.
    """

    @functools.wraps(function)
    def traced(*operands: Any) -> Any:
        if not (sizes := [x for x in operands if type(x) is Size]):
            return function(*operands)
        name, places = sizes[0].trace.graph.name_of(function), ", ".join(["{}"] * len(operands))
        found = _apply(f"{name}({places})", function, *operands)
        if type(found) is not Size or not isinstance(found.value, tuple):
            return found
        return tuple(_apply("{}[{}]", operator.getitem, found, n) for n in range(len(found.value)))

    return cast(F, traced)


class Branch(NamedTuple):
    """A finished trace: its guards, and what to return for sizes that pass them."""

    guards: Sequence[tuple[str, bool]]
    result: str  # code
    operands: Sequence[str]  # the variables in that code


def _without_temporaries(lines: Sequence[str]) -> list[str]:
    """Write each short expression that is used once in the place of its variable."""
    uses, found = Counter(_VARIABLE.findall(" ".join(lines))), []
    waiting: dict[str, str] = {}
    for line in lines:
        line = _VARIABLE.sub(lambda name: waiting.get(name[0], name[0]), line)
        name, _, code = line.strip().partition(" = ")
        if uses[name] == 2 and len(code) < _LONGEST_INLINED:
            waiting[name] = f"({code})"
        else:
            found.append(line)
    return found


def finished(trace: Trace, results: Sequence[Any], prefix: str = "") -> Branch:
    """A branch that returns the values of `results`, which are sizes and tuples of them.

    They are computed by a function of their own, so that a new branch compiles only the tree's
    guards again. `prefix` is code that precedes its call.
    """

    def code(x: Any) -> str:
        return f"({''.join(f'{code(y)}, ' for y in x)})" if type(x) is tuple else code_of(x)

    graph, known = trace.graph, set[str]()
    graph.statements(list(trace.guards), known)
    flat = [y for x in results for y in (x if type(x) is tuple else (x,))]
    lines, read = graph.statements([x.name for x in flat if type(x) is Size], known)
    call, names = f"({', '.join(read)})", dict[str, Any]()
    body = _without_temporaries([*lines, f"return {code(tuple(results))}"])
    exec("\n ".join([f"def f{call}:", *body]), graph.objects, names)
    return Branch(list(trace.guards.items()), f"{prefix}{graph.name_of(names['f'])}{call}", read)


def decision_tree(graph: Graph, branches: Sequence[Branch]) -> tuple[list[str], list[str]]:
    """The body of a function that returns a branch's result or None, and the inputs that it reads.

    Traces of the same code agree up to their first guard with different outcomes. So they form a
    tree, in which each guard and each expression is evaluated at most once.
    """
    lines: list[str] = []
    inputs: dict[str, None] = {}

    def define(names: Sequence[str], known: set[str], indent: str) -> None:
        found, read = graph.statements(names, known)
        lines.extend(indent + line for line in found)
        inputs.update(dict.fromkeys(x for x in read if x not in graph.definitions))

    def emit(some: Sequence[Branch], depth: int, known: set[str], indent: str) -> None:
        while depth < len((latest := some[-1]).guards):
            name, outcome = guard = latest.guards[depth]
            same = [x for x in some if x.guards[depth : depth + 1] == [guard]]
            others = [x for x in some if x.guards[depth : depth + 1] not in ([guard], [])]
            # Traces that `specialized` to other values each have a guard of their own here.
            is_opposite = all(x.guards[depth] == (name, not outcome) for x in others)
            nested, rest = (others, depth + is_opposite), (same, depth + 1)
            if len(others) > len(same):  # the smaller side is nested, which bounds the depth
                nested, rest, outcome = rest, nested, not outcome
            define([name], known, indent)
            lines.append(f"{indent}if {'not ' * outcome}{name}:")
            if nested[0]:
                emit(*nested, set(known), indent + " ")
            else:
                lines.append(f"{indent} return None")
            some, depth = rest
        define(latest.operands, known, indent)
        lines.append(f"{indent}return {latest.result}")

    emit(branches, 0, set(), "")
    return _without_temporaries(lines), list(inputs)
