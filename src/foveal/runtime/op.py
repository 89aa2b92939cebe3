"""An op: its way through or past PyTorch's dispatcher, and the cache of its prepared calls.

Checks, the choice of back end and the kernels' arguments depend only on a call's signature, so they
are worked out once for each.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from foveal.runtime import autograd
from foveal.runtime.autograd import cut_off
from foveal.runtime.backends import BACKENDS, choose
from foveal.runtime.errors import check_errors, enrol, error_word
from foveal.runtime.launch import Program
from foveal.runtime.library import Arguments, Options, Schema, Tensors, as_tuple, register
from foveal.runtime.plans import Plan, Segment
from foveal.runtime.runners import Runner, gpu_runner, interpreter_runner
from foveal.runtime.settings import OFF, PLAN, default_backend, read_backend, read_check, read_log
from foveal.runtime.signature import Matcher, addresses_of, matcher, signature_of
from foveal.runtime.target import Target, target_of
from foveal.runtime.writes import Apart, Writes

_MOST_SIGNATURES = 4096  # an eager engine's page list has a new length at every step
_is_compiling, _dispatch_modes = torch.compiler.is_compiling, torch._C._len_torch_dispatch_stack
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched` makes them
# Autograd does not see a kernel's writes. This passes over tensors made in inference mode.
_increment_version = torch._C._increment_version

T = TypeVar("T")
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
    apart: Apart = Apart()
    written: Callable[[Tensors], Tensors] = lambda _: ()
    requires_grad: bool = False  # one of its tensors does, and so does one of any that match

    def plan(self, tensors: Tensors) -> Plan:
        return replace(self.summary, segments=tuple(self.segments(tensors)))


def _check_backend(backend: object) -> None:
    if not (backend is None or isinstance(backend, str)):
        raise TypeError(f"backend is {backend!r}; pass 'auto' or one of {BACKENDS}")


def _requires_grad(x: torch.Tensor | None) -> bool:
    return x is not None and x.requires_grad


def _is_intercepted(tensors: Tensors) -> bool:
    """By a transform, torch.jit.trace or a subclass. Under those, no prepared call matches."""
    plain = torch.Tensor.__torch_dispatch__
    return (
        torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or any(isinstance(x, torch.Tensor) and _is_batched(x) for x in tensors)
        or any(getattr(type(x), "__torch_dispatch__", plain) is not plain for x in tensors)
    )


def _is_checkpointing() -> bool:
    """Selectively, which replays what an op returned and so would skip what it wrote."""
    modes = _get_current_dispatch_mode_stack()
    return bool(modes) and type(modes[-1]).__module__ == "torch.utils.checkpoint"


class Op:
    """Its caller allocates the results, and must use those that the call returns."""

    check_errors = staticmethod(check_errors)

    def __init__(
        self,
        name: str,
        tensors: str,
        scalars: Sequence[str],
        family: Family,
        options: Sequence[str] = (),
        *,
        results: Sequence[str] = (),
        gradient: autograd.Gradient | None = None,
        public_name: str | None = None,
        in_place: Collection[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """`tensors` and each of `options` are parts of a torch.library schema.

        `scalars` names the floats, which may change freely. Options belong to the signature.
        `results` names the written tensors that are not caches. `public_name` and `labels` are the
        caller's names for the op and its tensors, where they differ. `in_place` names the inputs
        that `out` may be.
        """
        self.public_name, self.family = public_name or name, family
        self.schema = schema = Schema(tensors, results, scalars, options)
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._latest: dict[object, Call] = {}  # a model's layers repeat one call
        self._number = enrol(self.public_name, labels or {})
        self._writes = Writes(schema.names, schema.written, in_place, labels)
        first, *others = schema.results or [0]
        self._results = itemgetter(first, *others) if others else itemgetter(first)
        writing = name + "_" * bool(results)
        self._writing = register(writing, schema.writing_text(), schema, self._run)
        REGISTERED[self._writing] = self
        if results:
            self._returning = register(name, schema.returning_text(), schema, self._run)
            autograd.register_autograd(self._returning, schema, self.public_name, gradient)
            REGISTERED[self._returning] = self

    def __call__(
        self,
        tensors: Tensors,
        scalars: Sequence[float],
        backend: str | None,
        options: Options = (),
        is_new: bool = False,
    ) -> Any:
        """Return the result, or a tuple of several.

        If each `is_new`, no one else has it, and another tensor may come back in its place.
        """
        # PyTorch's dispatcher would cost more than all the rest, so only these calls take it.
        if (
            _is_compiling()
            or _dispatch_modes()
            or forward_ad._current_level >= 0
            or self._run(tensors, scalars, backend, options, True) is NotImplemented
        ):
            tensors = self._dispatch(Arguments(tensors, scalars, backend, options), is_new)
            found = [tensors[at] for at in self.schema.results or [0]]
            return tuple(found) if len(found) > 1 else found[0]
        return self._results(tensors)

    def _dispatch(self, call: Arguments, is_new: bool) -> Tensors:
        """Make the call through the dispatcher, and return its tensors with the results."""
        schema, tensors = self.schema, list(call.tensors)
        if not all(x is None or isinstance(x, torch.Tensor) for x in tensors):
            self.family.check(tensors, *call.options)  # says more than the dispatcher would
        _check_backend(call.backend)
        inputs = [tensors[at] for at in schema.inputs]
        sources = autograd.sources_of(inputs)
        if is_new:
            found = as_tuple(self._returning(*schema.returning_args(call)))
            for at, x in zip(schema.results, found, strict=True):
                tensors[at] = None if tensors[at] is None else x
        else:
            self._write(call)
        is_followed = is_new and not autograd.is_cut_off(inputs)
        for at in schema.written if sources else ():
            x = tensors[at]
            if x is None or x.dtype == torch.int32:  # indices have no gradient to lose
                continue
            if at not in schema.results or not x.is_floating_point():
                autograd.note_cut_off(x)
            elif not is_followed:
                autograd.tie(self.public_name, x, sources)
        return tensors

    def _write(self, call: Arguments) -> None:
        tensors = [x if x is None or not x.requires_grad else x.detach() for x in call.tensors]
        args = *tensors, *call.scalars, *call.options, call.backend
        if _is_compiling() or not _is_checkpointing():
            self._writing(*args)
        else:
            with _disable_current_modes():
                self._writing(*args)

    def _run(
        self,
        tensors: Tensors,
        scalars: Sequence[float],
        backend: str | None,
        options: Options,
        may_decline: bool = False,
    ) -> Any:
        """If it `may_decline`, it returns NotImplemented for a call that needs the dispatcher."""
        self.check_errors()
        choice = read_backend() if backend is None else backend, options
        try:
            call = self._latest.get(choice)
        except TypeError:  # it has no hash
            _check_backend(backend)
            raise
        if call is None or (addresses := call.match(tensors)) is None:
            if may_decline and (autograd.needs_gradient(tensors) or _is_intercepted(tensors)):
                return NotImplemented
            call = self.look_up(tensors, backend, options)
            self._latest[choice], addresses = call, addresses_of(tensors)
        if (call.requires_grad or cut_off.data) and may_decline and torch.is_grad_enabled():  # type: ignore[attr-defined]
            return NotImplemented
        if read_check() not in OFF and self.family.check_contents:
            self.family.check_contents(tensors, *options)
        if (log := read_log()) not in OFF:
            print(call.plan(tensors) if log in PLAN else call.summary, file=sys.stderr)
        call.run(tensors, addresses, scalars)
        _increment_version(call.written(tensors))
        return None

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
        self._writes.check(call.apart, tensors)
        return call

    def resolve(
        self,
        tensors: Tensors,
        backend: str | None,
        options: Options,
        target: Target,
        build: Callable[[Program | None], T],
    ) -> tuple[T, Program, Plan]:
        """Choose a back end for checked tensors. `build` gets its program, or None if it has none.

        The plan names the back end whose kernels run.
        """

        def attempt(name: str) -> tuple[T, Program]:
            if name == "reference":
                return build(None), Program(())
            program = self.family.program(tensors, name, target, *options)
            return build(program), program

        requested = default_backend() if backend is None else backend
        on_cpu = tensors[0].is_cpu if tensors[0].device.type != "meta" else not target.is_gpu
        (built, program), name, reason = choose(requested, target, on_cpu, attempt)
        if name == "hopper" and program.launches and not any(x.is_gluon for x in program.launches):
            name, reason = "portable", "hopper has no kernel of its own for this call"
        summary = Plan(self.public_name, name, reason, program.tiles, program.scratch_bytes)
        return built, program, summary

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

        def build(program: Program | None) -> Runner:
            if program is None:
                return partial(self._run_reference, options)
            errors = error_word(self._number, device.type == "cuda" and target.is_gpu)
            if not target.is_gpu:
                return interpreter_runner(program, device, errors)
            for launch in program.launches:
                launch.compile(target)
            counts = len(tensors), self.schema.scalar_count
            return gpu_runner(program, target, device, errors, counts)

        run, program, summary = self.resolve(tensors, requested, options, target, build)
        apart, written = self._writes.apart(tensors), self._writes.picker(tensors)
        match, requires_grad = matcher(tensors, apart), any(map(_requires_grad, tensors))
        return Call(run, match, summary, program.segments, apart, written, requires_grad)

    @torch.no_grad()
    def _run_reference(
        self, options: Options, tensors: Tensors, addresses: Sequence[int], scalars: Sequence[float]
    ) -> None:
        self.family.reference(tensors, scalars, *options)
