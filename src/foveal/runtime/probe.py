"""`foveal.plan`: a call is made as usual, up to the point where its op would run."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveal.runtime.arguments import VECTOR_BYTES
from foveal.runtime.launch import Program, Variant
from foveal.runtime.library import Arguments
from foveal.runtime.op import REGISTERED, Op
from foveal.runtime.plans import Plan
from foveal.runtime.signature import signature_of
from foveal.runtime.target import Target


class _Reached(Exception):
    """Ends the call at its op, so that nothing after that runs either."""


class _StopAtOp(TorchDispatchMode):
    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in REGISTERED:
            raise _Reached(REGISTERED[func], args)
        if torch.Tag.nondeterministic_seeded in func.tags:  # such as the draw of dropout's seed
            gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
            self._undo.enter_context(torch.random.fork_rng(range(gpus)))
        return func(*args, **kwargs or {})


def plan(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `op(*args, **kwargs)` would do, without doing it. `op` is one of Foveal's, or a drop-in.

    The arguments are checked and the kernels compiled, as by the call. Index tensors are read on
    the host, which waits for the device.
    """
    if not callable(op):
        raise TypeError(f"op is a {type(op).__name__}; pass a function such as foveal.mla_decode")
    try:
        with ExitStack() as undo, _StopAtOp(undo):
            op(*args, **kwargs)
    except _Reached as reached:
        found, operands = reached.args
    else:
        raise ValueError(f"op is {op!r}, which ran no op of Foveal's; pass one that does")
    tensors, _, backend, options = found.schema.bind(operands)
    call = found.look_up(tensors, backend, options)
    if found.family.check_contents and not tensors[0].is_meta:
        found.family.check_contents(tensors, *options)
    return call.plan(tensors)


# Runs a step on meta tensors, and asks each op that it reaches for its program.


_META = torch.device("meta")


def _on_meta(x: Any) -> Any:
    """A meta tensor's address is its offset in bytes, so it can have a real one's alignment."""
    if isinstance(x, list | tuple):
        return type(x)(map(_on_meta, x))
    if isinstance(x, torch.device):
        return _META
    if not isinstance(x, torch.Tensor) or x.is_meta:
        return x
    offset = x.data_ptr() % VECTOR_BYTES // x.itemsize
    size = offset + x.untyped_storage().nbytes() // x.itemsize
    return torch.empty(size, dtype=x.dtype, device=_META).as_strided(x.shape, x.stride(), offset)


class _Diversion(TorchDispatchMode):
    """PyTorch's ops run on meta tensors, and Foveal's go to `reached`."""

    def __init__(self, reached: Callable[[Op, Arguments], None]) -> None:
        super().__init__()
        self._reached = reached

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in REGISTERED:
            op = REGISTERED[func]
            self._reached(op, call := op.schema.bind(_on_meta(args)))
            return op.schema.returned(func, call.tensors)
        kwargs = {name: _on_meta(value) for name, value in (kwargs or {}).items()}
        return func(*_on_meta(args), **kwargs)


def choice_for(
    op: Op, call: Arguments, target: Target, must_build: Callable[[Variant], bool]
) -> tuple[Plan, tuple[Variant, ...]]:
    """What a call would do on a target, and its binaries. Only some of those are built."""
    op.family.check(call.tensors, *call.options)

    def variants(program: Program | None) -> tuple[Variant, ...]:
        launches = program.launches if program is not None and target.is_gpu else ()
        found = tuple(launch.variant(target) for launch in launches)
        for variant in filter(must_build, found):
            variant.compile()
        return found

    found, _, plan = op.resolve(call.tensors, call.backend, call.options, target, variants)
    return plan, found


class Probe:
    """A function from a step's sizes to the binaries that it then needs, as `explore` takes it."""

    def __init__(
        self,
        step: Callable[..., object],
        names: Sequence[str],
        target: Target,
        broken: Collection[Variant] = (),
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        self._step, self._names, self._target = step, names, target
        self._broken, self._advance = broken, advance
        self._known: dict[tuple[Any, ...], frozenset[Variant]] = {}  # layers repeat their calls

    @property
    def has_met_op(self) -> bool:
        return bool(self._known)

    def __call__(self, sizes: Sequence[int]) -> frozenset[Variant]:
        found: set[Variant] = set()

        def reached(op: Op, call: Arguments) -> None:
            key = op, call.backend, call.options, signature_of(call.tensors)
            if key not in self._known:  # a broken binary raises the error that it has kept
                variants = choice_for(op, call, self._target, self._broken.__contains__)[1]
                self._known[key] = frozenset(variants)
            found.update(self._known[key])

        keywords = dict(zip(self._names, sizes, strict=True))
        try:
            with _Diversion(reached):
                self._step(**keywords)
        except Exception as error:
            error.add_note(f"foveal.warm_up ran the step on meta tensors, with {keywords}")
            raise
        self._advance()
        return frozenset(found)
