"""An op: its way through or past PyTorch's dispatcher, to a back end's kernels."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from foveal.runtime import autograd, private
from foveal.runtime.autograd import cut_off
from foveal.runtime.backends import BACKENDS, REFERENCE, check_backend, choose, implementation
from foveal.runtime.errors import check_errors, enrol, error_word
from foveal.runtime.launch import Program
from foveal.runtime.operands import Operand
from foveal.runtime.plans import Plan
from foveal.runtime.private import increment_version, is_intercepting
from foveal.runtime.record import Schema, as_tuple, register
from foveal.runtime.runners import Runner, goes_through_driver, gpu_runner, interpreter_runner
from foveal.runtime.settings import OFF, PLAN, default_backend, read_backend, read_check, read_log
from foveal.runtime.signatures import Matcher, Signature, describe, signature_key
from foveal.runtime.target import Target, target_of
from foveal.runtime.writes import Writes

_MOST_SIGNATURES = 1024  # of an op, after which each new one replaces the oldest
_RECENT = 32  # matchers that are tried in turn, for a model whose layers differ
_is_compiling, _is_dynamo_compiling = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
)

REGISTERED: dict[object, "Op[Any]"] = {}


def _needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """For autograd, a transform, torch.jit.trace or a subclass. No matcher accepts such calls."""
    plain = torch.Tensor.__torch_dispatch__
    tensors = [x for x in tensors if isinstance(x, torch.Tensor)]
    return (
        autograd.needs_gradient(tensors)
        or private.is_transforming()
        or torch.jit.is_tracing()
        or any(map(private.is_legacy_batched, tensors))
        or any(type(x).__torch_dispatch__ is not plain for x in tensors)
    )


def _is_checkpointing() -> bool:
    """Selective checkpointing replays what an op returned, and so would skip what it wrote."""
    return type(private.innermost_dispatch_mode()).__module__ == "torch.utils.checkpoint"


class Op[R: tuple[Any, ...]]:
    """It is called with its record. The caller allocates the results, and uses those returned."""

    check_errors = staticmethod(check_errors)

    def __init__(
        self,
        name: str,
        family: str,
        record: type[R],
        check: Callable[[R], None],
        check_contents: Callable[[R], None] | None = None,
        *,
        gradient: autograd.Gradient | None = None,
        public_name: str | None = None,
        labels: Mapping[str, str] | None = None,
        in_place: Mapping[str, int] | None = None,
        also_written: Sequence[str] = (),
    ) -> None:
        """
        Args:
            name, family: Each back end serves it with the function `name` in its module `family`.
            check: Raises for bad arguments. It reads no memory, and also runs on Operands.
            check_contents: Reads the index tensors on the host, and raises for bad contents.
            public_name, labels: The caller's names for the op and its tensors, where they differ.
            in_place: The inputs that `out` may be, each with the most columns for which it may.
            also_written: The inputs that this op writes, if it shares its record with another.
        """
        self.name, self.family, self.public_name = name, family, public_name or name
        self.check, self.check_contents = check, check_contents
        self.schema = schema = Schema(record, also_written)
        self._number = enrol(self.public_name, labels or {})
        self._writes = Writes(schema.names, schema.written, in_place, labels)
        self._results = attrgetter(*(schema.names[at] for at in schema.results or [0]))
        self._writes_no_input = schema.written == schema.results
        self._lock = threading.RLock()
        self.forget()
        self._writing = register(name + "_" * bool(schema.results), schema, False, self._run)
        REGISTERED[self._writing] = self
        if schema.results:
            self._returning = register(name, schema, True, self._run)
            autograd.register_autograd(self._returning, schema, self.public_name, gradient)
            REGISTERED[self._returning] = self

    def forget(self) -> None:
        """Drop all that has been prepared."""
        self._signatures: dict[tuple[Any, ...], Signature] = {}
        self._latest: Matcher = lambda *_: None
        self._recent: deque[Matcher] = deque(maxlen=_RECENT)

    def __call__(self, call: R, backend: str | None = None, is_new: bool = False) -> Any:
        """Return the result, or a tuple of several.

        If each `is_new`, no one else has it, and another tensor may come back in its place.
        """
        # PyTorch's dispatcher would cost more than all the rest, so only these calls take it.
        if (
            _is_dynamo_compiling()
            or is_intercepting()
            or self._run(call, backend, True, is_new and self._writes_no_input) is NotImplemented
        ):
            values = self._dispatch(call, backend, is_new)
            found = [values[at] for at in self.schema.results or [0]]
            return tuple(found) if len(found) > 1 else found[0]
        return self._results(call)

    @contextlib.contextmanager
    def observed(self, observe: Callable[[R], None]) -> Iterator[None]:
        """Show `observe` the record of each call that goes past the dispatcher, before it runs."""
        run = self._run

        def observed_run(call: R, *others: Any) -> Any:
            observe(call)
            return run(call, *others)

        vars(self)["_run"] = observed_run
        try:
            yield
        finally:
            del vars(self)["_run"]

    def _dispatch(self, call: R, backend: str | None, is_new: bool) -> list[Any]:
        """Call through the dispatcher, and return the flattened values with the results."""
        schema, values = self.schema, self.schema.flatten(call)
        if not all(isinstance(values[at], torch.Tensor | None) for at in schema.tensors):
            self.check(call)  # says more than the dispatcher would
        check_backend(backend)
        inputs = [values[at] for at in schema.inputs]
        sources = autograd.sources_of(inputs)
        if is_new:
            found = as_tuple(self._returning(*schema.returning_args(values), backend))
            for at, x in zip(schema.results, found, strict=True):
                values[at] = None if values[at] is None else x
        else:
            self._write(values, backend)
        is_followed = is_new and not autograd.is_cut_off(inputs)
        for at in schema.written if sources else ():
            x = values[at]
            if x is None or x.dtype == torch.int32:  # indices have no gradient to lose
                continue
            if at not in schema.results or not x.is_floating_point():
                autograd.note_cut_off(x)
            elif not is_followed:
                autograd.tie(self.public_name, x, sources)
        return values

    def _write(self, values: Sequence[Any], backend: str | None) -> None:
        args = [
            x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x for x in values
        ]
        if _is_compiling() or not _is_checkpointing():
            self._writing(*args, backend)
        else:
            with private.without_dispatch_modes():
                self._writing(*args, backend)

    def _run(
        self, call: R, backend: str | None, may_decline: bool = False, is_new: bool = False
    ) -> Any:
        """If it `may_decline`, it returns NotImplemented for a call that needs the dispatcher.

        If all that it writes `is_new`, that can overlap nothing, and autograd has not saved it.
        """
        self.check_errors()
        asked = read_backend() if backend is None else backend
        found = self._latest(call, asked, is_new) or self._match_recent(call, asked, is_new)
        if found is None:
            if may_decline and _needs_dispatcher(self.schema.flatten(call)):
                return NotImplemented
            found = self._look_up(call, backend, asked)
        (run, written), values, operands, requires_grad = found
        if (requires_grad or cut_off.data) and may_decline and torch.is_grad_enabled():  # type: ignore[attr-defined]
            return NotImplemented
        if read_check() not in OFF and self.check_contents:
            self.check_contents(call)
        if (log := read_log()) not in OFF:
            print(self.plan(call, backend, log in PLAN), file=sys.stderr)
        run(call, values, operands)
        if not is_new:  # autograd does not see a kernel's writes
            increment_version(written(call))
        return None

    def _match_recent(self, call: R, asked: object, is_new: bool) -> Any:
        for match in tuple(self._recent):
            if match is not self._latest and (found := match(call, asked, is_new)):
                self._latest = match
                return found
        return None

    def _look_up(self, call: R, backend: str | None, asked: object) -> Any:
        """What a Matcher would return. The call's class is prepared if it is new."""
        values = self._checked_values(call, backend)
        if self.schema.first(call).is_meta:
            return (lambda *_: None, lambda _: ()), (), (), False
        with self._lock:
            signature, (prepared, sizes) = self.prepare(call, backend)
            self._latest = match = signature.matcher(values, asked)
            if match not in self._recent:
                self._recent.appendleft(match)
        operands = [values[at] for at in self.schema.operands]
        operands = [x.data_ptr() if isinstance(x, torch.Tensor) else x or 0 for x in operands]
        return prepared, sizes, operands, False

    def _checked_values(self, call: R, backend: str | None) -> list[Any]:
        check_backend(backend)
        self.check(call)
        values = self.schema.flatten(call)
        if not self.schema.first(call).is_meta:
            for x in values:
                if isinstance(x, torch.Tensor) and x.numel() and not x.data_ptr():
                    raise TypeError(
                        f"an operand is a {type(x).__name__} without memory; pass real tensors"
                    )
            self._writes.check(values)
        return values

    def key_of(self, call: R, backend: str | None, device: Any = None) -> tuple[Any, ...]:
        """What the calls of one signature have in common."""
        requested = default_backend() if backend is None else backend
        return requested, signature_key(self.schema, self.schema.flatten(call), device)

    def _signature(self, call: R, backend: str | None, device: Any) -> Signature:
        """That of a valid call. With a `device`, its meta tensors stand for tensors there."""
        if (key := self.key_of(call, backend, device)) not in self._signatures:
            if len(self._signatures) >= _MOST_SIGNATURES:
                del self._signatures[next(iter(self._signatures))]
            self._signatures[key] = self.new_signature(call, device)
        return self._signatures[key]

    def new_signature(self, call: R, device: Any) -> Signature:
        return Signature(self.schema, self._writes, self.schema.flatten(call), device)

    def prepare(
        self, call: R, backend: str | None, device: Any = None, explored: Signature | None = None
    ) -> tuple[Signature, Any]:
        """Return a valid call's signature, and what that finds once the call's class is in it.

        A warm-up passes the signature in which it has `explored` the classes.
        """
        schema, values = self.schema, self.schema.flatten(call)
        on = device or self.schema.first(call).device
        target = target_of(on)

        def build(program: Program | None) -> tuple[Runner, list[int]]:
            if program is None:
                return self._run_reference, []
            errors = error_word(self._number, on.type == "cuda" and target.is_gpu)
            if not target.is_gpu:
                return interpreter_runner(program, schema, on, errors)
            for launch in program.launches:
                launch.compile(target)
            return gpu_runner(program, schema, on, errors, target)

        def prepare_class(described: R) -> tuple[Any, list[int]]:
            run, sizes = self.resolve(described, backend, target, build)[0]
            names = [schema.names[at] for at in schema.written if values[at] is not None]
            # With one name, attrgetter would not return a tuple.
            return (run, attrgetter(*names, *names[:1] * (len(names) == 1))), sizes

        with self._lock:
            signature = self._signature(call, backend, device)
            if explored:
                signature.make_room_for(explored)
            return signature, signature.find(values) or signature.add(values, prepare_class)

    def describe(self, call: R) -> R:
        """The call with Operands for its tensors, unless it has them."""
        is_described = type(self.schema.first(call)) is Operand
        return call if is_described else describe(self.schema, self.schema.flatten(call))

    def program(self, call: R, backend: str, target: Target) -> Program:
        """The launches of a kernel back end for a valid call. It may raise UnsupportedError."""
        return implementation(backend, self.family, self.name)(self.describe(call), target)

    def reference(self, call: R) -> None:
        implementation(REFERENCE, self.family, self.name)(call)

    @torch.no_grad()
    def _run_reference(self, call: R, *_: object) -> None:
        if self.check_contents:  # what kernels report must not pass here by luck
            self.check_contents(call)
        self.reference(call)

    def resolve[T](
        self, call: R, backend: str | None, target: Target, build: Callable[[Program | None], T]
    ) -> tuple[T, Program, str, str]:
        """Check a call and choose its back end, for calls, plans, warm-up and the benchmark alike.

        `build` gets a back end's program, or None for the reference, and may raise
        UnsupportedError. Returns its result, the program, the back end whose kernels run, and why.
        """
        self.check(call)

        def attempt(name: str) -> tuple[T, Program]:
            if name == REFERENCE:
                return build(None), Program(())
            program = self.program(call, name, target)
            program = program._replace(launches=tuple(x.specialized() for x in program.launches))
            return build(program), program

        requested = default_backend() if backend is None else backend
        on_cpu = not target.is_gpu and self.schema.first(call).device.type in ("cpu", "meta")
        (built, program), name, reason = choose(requested, target, on_cpu, attempt)
        is_own = (f".backends.{name}" in x.kernel.fn.__module__ for x in program.launches)
        if program.launches and not any(is_own) and (lender := BACKENDS[name].borrows):
            name, reason = lender, f"{name} has no kernel of its own for this call"
        return built, program, name, reason

    def plan(self, call: R, backend: str | None, with_segments: bool = True) -> Plan:
        """What a call would do. Its kernels are compiled, and segments read its index tensors."""
        self._checked_values(call, backend)
        if self.schema.first(call).is_meta:
            return Plan(self.public_name, "no back end", "meta tensors hold nothing to compute")
        target = target_of(self.schema.first(call).device)

        def build(program: Program | None) -> None:
            if program and target.is_gpu:
                goes_through_driver([(x, x.compile(target)) for x in program.launches], target)

        _, program, name, reason = self.resolve(call, backend, target, build)
        if with_segments and self.check_contents:
            self.check_contents(call)
        found: list[Any] = []
        if with_segments:
            found = [tuple(program.segments(call)), tuple(program.groups(call))]
        return Plan(self.public_name, name, reason, program.tiles(), program.scratch_bytes, *found)
