"""Calls that are made as usual up to their ops, which are then asked what they would do."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from foveal.runtime.arguments import VECTOR_BYTES
from foveal.runtime.launch import Program, Variant
from foveal.runtime.op import REGISTERED, Op
from foveal.runtime.plans import Plan
from foveal.runtime.private import TorchDispatchMode
from foveal.runtime.record import Call
from foveal.runtime.target import Target

_META = torch.device("meta")


class Choice(NamedTuple):
    backend: str
    reason: str
    variants: tuple[Variant, ...]  # the binaries that it launches


class Request(NamedTuple):
    """A call that has reached its op."""

    op: Op[Any]
    call: Call
    backend: str | None

    def choice(
        self, target: Target, must_build: Callable[[Variant], bool] | bool = False
    ) -> Choice:
        """What the call would do on any target. That needs neither memory nor a GPU.

        It raises as the call would, but finds only those binaries broken that it `must_build`.
        """

        def variants(program: Program | None) -> tuple[Variant, ...]:
            launches = program.launches if program is not None and target.is_gpu else ()
            found = tuple(launch.variant(target) for launch in launches)
            for variant in found:
                if must_build(variant) if callable(must_build) else must_build:
                    variant.compile()
            return found

        found, _, backend, reason = self.op.resolve(self.call, self.backend, target, variants)
        return Choice(backend, reason, found)

    def scratch_bytes(self, target: Target) -> int:
        return self.op.resolve(self.call, self.backend, target, lambda _: None)[1].scratch_bytes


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
    with torch.inference_mode(x.is_inference()):  # a view of it must be of the same sort as x
        return x.new_empty(size, device=_META).as_strided(x.shape, x.stride(), offset)


class _Diversion(TorchDispatchMode):
    """Foveal's ops are noted instead of being run. PyTorch's run, on meta tensors if `on_meta`."""

    def __init__(self, on_meta: bool) -> None:
        super().__init__()
        self.requests: list[Request] = []
        self._on_meta = on_meta

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        moved = _on_meta if self._on_meta else lambda x: x
        if (op := REGISTERED.get(func)) is None:
            return func(*moved(args), **{name: moved(x) for name, x in (kwargs or {}).items()})
        self.requests.append(Request(op, *op.schema.bind(_on_meta(args))))
        call = self.requests[-1].call if self._on_meta else op.schema.bind(args)[0]
        return op.schema.returned(func, call)


def requests_of(call: Callable[[], Any], on_meta: bool = True) -> tuple[Any, list[Request]]:
    """Its result, and its calls of Foveal's ops, with meta tensors. Those ops do not run."""
    with _Diversion(on_meta) as mode:
        return call(), mode.requests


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
    return found.plan(*found.schema.bind(operands))
