"""What the dispatcher would do with a call on any target, found without memory or a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from foveal.runtime.launch import Variant
from foveal.runtime.library import Arguments
from foveal.runtime.op import REGISTERED, Op
from foveal.runtime.probe import _Diversion, choice_for
from foveal.runtime.target import Target


class Choice(NamedTuple):
    backend: str
    reason: str
    variants: tuple[Variant, ...]  # the binaries that it launches


class Request(NamedTuple):
    """A call of an op, on meta tensors."""

    op: Op
    call: Arguments

    def choice(self, target: Target, must_build: bool = False) -> Choice:
        """Raises as the call would, except that only `must_build` finds what does not compile."""
        plan, variants = choice_for(self.op, self.call, target, lambda _: must_build)
        return Choice(plan.backend, plan.reason, variants)


class _RealDiversion(_Diversion):
    """PyTorch's ops run as they are."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in REGISTERED:
            schema = REGISTERED[func].schema
            super().__torch_dispatch__(func, types, args, kwargs)
            return schema.returned(func, schema.bind(args).tensors)
        return func(*args, **kwargs or {})


def requests_of(call: Callable[[], Any], on_meta: bool = True) -> tuple[Any, list[Request]]:
    """Its result, and its calls of Foveal's ops, which are noted instead of being run."""
    found: list[Request] = []
    mode = _Diversion if on_meta else _RealDiversion
    with mode(lambda op, call: found.append(Request(op, call))):
        return call(), found
