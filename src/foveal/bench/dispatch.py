"""What the dispatcher would do with a call on any target, found without memory or a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from foveal._runtime.backends import choose, gluon_guard
from foveal._runtime.launch import Variant
from foveal._runtime.op import REGISTERED, Op
from foveal._runtime.settings import default_backend
from foveal._runtime.target import Target
from foveal._runtime.warming.probe import _Diversion


class Choice(NamedTuple):
    backend: str
    reason: str
    variants: tuple[Variant, ...]  # the binaries that it launches


class Request(NamedTuple):
    """A call of an op, on meta tensors."""

    op: Op
    args: tuple[Any, ...]

    def choice(self, target: Target, must_build: bool = False) -> Choice:
        """Raises as the call would, except that only `must_build` finds what does not compile."""
        tensors, _, given, options = self.op.split(self.args)
        requested = self.op.serving(default_backend() if given is None else given)
        self.op.family.check(tensors, *options)

        def variants(backend: str) -> tuple[Variant, ...]:
            if backend == "reference" or not target.is_gpu:
                return ()
            with gluon_guard(backend, requested):
                program = self.op.family.program(tensors, backend, target, *options)
                found = tuple(launch.variant(target) for launch in program.launches)
                for variant in found if must_build else ():
                    variant.compile()
            return found

        found, backend, reason = choose(requested, target, not target.is_gpu, variants)
        return Choice(backend, reason, found)


class _RealDiversion(_Diversion):
    """PyTorch's ops run as they are."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in REGISTERED:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


def requests_of(call: Callable[[], Any], on_meta: bool = True) -> tuple[Any, list[Request]]:
    """Its result, and its calls of Foveal's ops, which are noted instead of being run."""
    found: list[Request] = []
    mode = _Diversion if on_meta else _RealDiversion
    with mode(lambda op, args: found.append(Request(op, args))):
        return call(), found
