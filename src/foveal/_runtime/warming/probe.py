"""Runs a step on meta tensors, and asks each op that it reaches for its program."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveal._runtime.arguments import VECTOR_BYTES
from foveal._runtime.backends import choose, gluon_guard
from foveal._runtime.launch import Variant
from foveal._runtime.op import REGISTERED, Op, Options
from foveal._runtime.runners import Tensors
from foveal._runtime.settings import default_backend
from foveal._runtime.signature import signature_of
from foveal._runtime.target import Target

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

    def __init__(self, reached: Callable[[Op, tuple[Any, ...]], None]) -> None:
        super().__init__()
        self._reached = reached

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in REGISTERED:
            return self._reached(REGISTERED[func], _on_meta(args))
        kwargs = {name: _on_meta(value) for name, value in (kwargs or {}).items()}
        return func(*_on_meta(args), **kwargs)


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

        def reached(op: Op, args: tuple[Any, ...]) -> None:
            tensors, _, backend, options = op.split(args)
            key = op, backend, options, signature_of(tensors)
            if key not in self._known:
                requested = op.serving(default_backend() if backend is None else backend)
                self._known[key] = self._variants(op, tensors, requested, options)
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

    def _variants(
        self, op: Op, tensors: Tensors, requested: str, options: Options
    ) -> frozenset[Variant]:
        op.family.check(tensors, *options)
        target = self._target

        def variants(backend: str) -> frozenset[Variant]:
            if backend == "reference" or not target.is_gpu:
                return frozenset()
            with gluon_guard(backend, requested):
                program = op.family.program(tensors, backend, target, *options)
                found = frozenset(launch.variant(target) for launch in program.launches)
                for variant in found.intersection(self._broken):
                    variant.compile()  # raises the error that it has kept
            return found

        return choose(requested, target, not target.is_gpu, variants)[0]
