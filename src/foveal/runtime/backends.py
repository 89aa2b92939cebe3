"""The three back ends, and the choice between them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import triton

from foveal.runtime.target import Target

BACKENDS = ("hopper", "portable", "reference")
_AMD = ("gfx942", "gfx950")

T = TypeVar("T")


class UnsupportedError(ValueError):
    """A back end cannot serve a call that is valid in itself."""


def require_device(backend: str, target: Target) -> None:
    found = target.arch or target.platform
    if backend == "hopper" and target.arch != "sm_90":
        raise UnsupportedError(f"it needs an sm_90 GPU, and this is {found}")
    has_kernels = target.capability >= 80 or target.arch in _AMD or target.platform == "interpreter"
    if backend == "portable" and not has_kernels:
        raise UnsupportedError(
            f"it needs sm_80 or later, {' or '.join(_AMD)}, or TRITON_INTERPRET=1 set before Triton"
            f" is imported, and this is {found}"
        )


class GluonError(UnsupportedError):
    """Gluon's API is experimental: a change in it costs the Hopper back end and nothing else."""


@contextlib.contextmanager
def gluon_guard() -> Iterator[None]:
    """For the import or the compilation of Gluon kernels. Around more, it would hide our faults."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, RuntimeError, triton.TritonError) as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        cause = str(root).strip().rpartition("\n")[2]
        raise GluonError(
            f"its Gluon kernels do not build on Triton {triton.__version__} ({cause})"
        ) from error


def choose(
    requested: str, target: Target, on_cpu: bool, prepare: Callable[[str], T]
) -> tuple[T, str, str]:
    """Return `prepare(backend)`, that back end and the reason for it.

    `prepare` raises UnsupportedError to decline. Only the CPU gets `reference` unasked.
    """
    if requested == "auto":
        candidates = BACKENDS[2:] if on_cpu else BACKENDS[:2]
        reason = "the default without a GPU" if on_cpu else "the first choice on this GPU"
    elif requested in BACKENDS:
        candidates, reason = (requested,), "requested"
    else:
        raise ValueError(
            f"backend (or FOVEAL_BACKEND) is {requested!r}; pass 'auto' or one of {BACKENDS}"
        )
    refusals: list[str] = []
    cause = None
    for backend in candidates:
        try:
            require_device(backend, target)
            return prepare(backend), backend, "; ".join(refusals) or reason
        except UnsupportedError as error:
            refusals.append(f"{backend} cannot serve this call: {error}")
            cause = error.__cause__
            if isinstance(error, GluonError) and requested == "auto":
                warnings.warn(f"Foveal falls back from the hopper back end: {error}", stacklevel=2)
    remedy = "'reference'" if requested == "auto" else "'auto'"
    raise UnsupportedError(
        f"backend is {requested!r}, but {'; '.join(refusals)}. Pass backend={remedy}"
    ) from cause
