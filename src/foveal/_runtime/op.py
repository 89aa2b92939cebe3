"""An op: its registration with PyTorch, and the cache of its prepared calls.

Checks, the choice of back end and the kernels' arguments depend only on a call's signature, so they
are worked out once for each.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from foveal._runtime.backends import BACKENDS, choose, gluon_guard
from foveal._runtime.launch import Program
from foveal._runtime.plans import Plan, Segment
from foveal._runtime.runners import Runner, Tensors, gpu_runner, interpreter_runner
from foveal._runtime.settings import OFF, PLAN, default_backend, read_backend, read_check, read_log
from foveal._runtime.signature import Matcher, addresses_of, matcher, signature_of
from foveal._runtime.target import target_of
from foveal._runtime.writes import Apart, Writes

_MOST_SIGNATURES = 4096  # an eager engine's page list has a new length at every step
_is_compiling, _dispatch_modes = torch.compiler.is_compiling, torch._C._len_torch_dispatch_stack
# Autograd does not see a kernel's writes. This passes over tensors made in inference mode.
_increment_version = torch._C._increment_version
_library = torch.library.Library("foveal", "DEF")

Options = tuple[Any, ...]
REGISTERED: dict[object, "Op"] = {}


class Family(NamedTuple):
    """The parts of an op.

    Each takes its tensors, of which the first decides the device, and last the op's options.
    """

    check: Callable[..., None]  # (tensors)
    reference: Callable[..., None]  # (tensors, scalars)
    program: Callable[..., Program]  # (tensors, backend, target); may raise UnsupportedError
    check_contents: Callable[..., None] | None = None  # (tensors), under FOVEAL_CHECK=1


class Call(NamedTuple):
    """A call that has been checked and compiled."""

    run: Runner
    match: Matcher
    summary: Plan  # without its segments
    segments: Callable[[Tensors], Iterable[Segment]]
    apart: Apart = Apart((), ())
    written: Callable[[Tensors], Tensors] = lambda _: ()

    def plan(self, tensors: Tensors) -> Plan:
        return replace(self.summary, segments=tuple(self.segments(tensors)))


def _check_backend(backend: object) -> None:
    if not (backend is None or isinstance(backend, str)):
        raise TypeError(f"backend is {backend!r}; pass 'auto' or one of {BACKENDS}")


class Op:
    """Writes its results into tensors that the caller has allocated."""

    def __init__(
        self,
        name: str,
        tensors: str,
        scalars: Sequence[str],
        family: Family,
        options: Sequence[str] = (),
        *,
        public_name: str | None = None,
        in_place: Collection[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """`tensors` and each of `options` are parts of a torch.library schema.

        `scalars` names the floats, which may change freely. Options belong to the signature.
        `public_name` and `labels` are the caller's names for the op and its tensors, where they
        differ. `in_place` names the inputs that `out` may be.
        """
        self.public_name, self.family = public_name or name, family
        self._scalar_count, self._option_count = len(scalars), len(options)
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._latest: dict[object, Call] = {}  # a model's layers repeat one call
        schema = [tensors, *(f"float {scalar}" for scalar in scalars), *options, "str? backend"]
        _library.define(f"{name}({', '.join(schema)}) -> ()")
        _library.impl(name, lambda *args: self._run(*self.split(args)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"foveal::{name}", lambda *args: None, lib=_library)
        self._registered = getattr(torch.ops.foveal, name).default
        self._writes = Writes(self._registered._schema, in_place, labels or {})
        REGISTERED[self._registered] = self

    def split(self, args: tuple[Any, ...]) -> tuple[Tensors, Sequence[float], str | None, Options]:
        """The registered op's arguments as those of a call."""
        options = -1 - self._option_count
        scalars = options - self._scalar_count
        return args[:scalars], args[scalars:options], args[-1], args[options:-1]

    def __call__(
        self, tensors: Tensors, scalars: Sequence[float], backend: str | None, options: Options = ()
    ) -> None:
        if _is_compiling() or _dispatch_modes():  # such as fake tensors, or a tracer
            if not all(x is None or isinstance(x, torch.Tensor) for x in tensors):
                self.family.check(tensors, *options)  # says more than the dispatcher would
            _check_backend(backend)
            self._registered(*tensors, *scalars, *options, backend)
        else:  # PyTorch's dispatcher would cost more than all the rest
            self._run(tensors, scalars, backend, options)

    def _run(
        self, tensors: Tensors, scalars: Sequence[float], backend: str | None, options: Options
    ) -> None:
        choice = read_backend() if backend is None else backend, options
        try:
            call = self._latest.get(choice)
        except TypeError:  # it has no hash
            _check_backend(backend)
            raise
        if call is None or (addresses := call.match(tensors)) is None:
            call = self.look_up(tensors, backend, options)
            self._latest[choice], addresses = call, addresses_of(tensors)
        if read_check() not in OFF and self.family.check_contents:
            self.family.check_contents(tensors, *options)
        if (log := read_log()) not in OFF:
            print(call.plan(tensors) if log in PLAN else call.summary, file=sys.stderr)
        call.run(tensors, addresses, scalars)
        _increment_version(call.written(tensors))

    def look_up(self, tensors: Tensors, backend: str | None, options: Options = ()) -> Call:
        backend = default_backend() if backend is None else backend
        try:
            key = backend, options, signature_of(tensors)
        except (AttributeError, RuntimeError):
            self.family.check(tensors, *options)  # names the operand that is not a dense tensor
            raise
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) >= _MOST_SIGNATURES:
                self._calls.clear()
            call = self._calls[key] = self.prepare(tensors, backend, options)
        self._writes.check(call.apart, addresses_of(tensors))
        return call

    def serving(self, requested: str) -> str:
        """What a request for a back end means for this op."""
        return requested

    def prepare(self, tensors: Tensors, requested: str, options: Options = ()) -> Call:
        self.family.check(tensors, *options)
        device = tensors[0].device
        if device.type == "meta":
            summary = Plan(self.public_name, "no back end", "meta tensors hold nothing to compute")
            return Call(lambda *_: None, lambda _: None, summary, lambda _: ())
        for x in tensors:
            if x is not None and x.numel() and not x.data_ptr():
                raise TypeError(
                    f"an operand is a {type(x).__name__} without memory; pass real tensors"
                )
        target = target_of(device)

        def build(backend: str) -> tuple[Runner, Program]:
            if backend == "reference":
                return partial(self._run_reference, options), Program(())
            with gluon_guard(backend, requested):
                program = self.family.program(tensors, backend, target, *options)
                if not target.is_gpu:
                    return interpreter_runner(program, device), program
                for launch in program.launches:
                    launch.compile(target)
            counts = len(tensors), self._scalar_count
            return gpu_runner(program, target, device, *counts), program

        requested = self.serving(requested)
        (run, program), backend, reason = choose(requested, target, device.type == "cpu", build)
        summary = Plan(self.public_name, backend, reason, program.tiles, program.scratch_bytes)
        apart, written = self._writes.apart(tensors), self._writes.picker(tensors)
        return Call(run, matcher(tensors, apart), summary, program.segments, apart, written)

    @torch.no_grad()
    def _run_reference(
        self, options: Options, tensors: Tensors, addresses: Sequence[int], scalars: Sequence[float]
    ) -> None:
        self.family.reference(tensors, scalars, *options)
