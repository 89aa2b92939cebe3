"""The table of back ends, and the choice between them."""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import triton

from foveal.runtime.target import Target

_AMD = ("gfx942", "gfx950")
REFERENCE = "reference"


class Backend(NamedTuple):
    """Its code is in the folder of its name under `foveal/backends`, and is imported on first use.

    That folder has a module for each family of ops, with a function named after each op. The
    function takes the op's record and a Target, and returns a Program. The reference back end's
    take the record alone, and compute the results.
    """

    runs_on: Callable[[Target], bool]
    needs: str = ""  # the same in words
    borrows: str | None = None  # the back end that serves the ops for which it has no function
    is_gluon: bool = False


# "auto" tries them in this order.
BACKENDS = {
    "hopper": Backend(lambda x: x.arch == "sm_90", "an sm_90 GPU", "portable", is_gluon=True),
    "portable": Backend(
        lambda x: x.capability >= 80 or x.arch in _AMD or x.platform == "interpreter",
        f"sm_80 or later, {' or '.join(_AMD)}, or TRITON_INTERPRET=1 set before Triton is imported",
    ),
    REFERENCE: Backend(lambda _: True),
}


class UnsupportedError(ValueError):
    """A back end cannot serve a call that is valid in itself."""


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


def require_device(backend: str, target: Target) -> None:
    if not BACKENDS[backend].runs_on(target):
        found = target.arch or target.platform
        raise UnsupportedError(f"it needs {BACKENDS[backend].needs}, and this is {found}")


def implementation(backend: str, family: str, op: str) -> Any:
    """The function with which a back end serves an op."""
    row, module, found = BACKENDS[backend], f"foveal.backends.{backend}.{family}", None
    with gluon_guard() if row.is_gluon else contextlib.nullcontext():
        if importlib.util.find_spec(module):
            found = getattr(importlib.import_module(module), op, None)
    if found is None and row.borrows is None:
        raise UnsupportedError(f"it has no {op}")
    return found or implementation(str(row.borrows), family, op)


def check_backend(backend: object) -> None:
    if not (backend is None or isinstance(backend, str)):
        raise TypeError(f"backend is {backend!r}; pass 'auto' or one of {tuple(BACKENDS)}")


def choose[T](
    requested: str, target: Target, on_cpu: bool, prepare: Callable[[str], T]
) -> tuple[T, str, str]:
    """Return `prepare(backend)`, that back end and the reason for it.

    `prepare` raises UnsupportedError to decline. Only the CPU gets the reference unasked.
    """
    if requested == "auto":
        candidates = [name for name in BACKENDS if (name == REFERENCE) == on_cpu]
        reason = "the default without a GPU" if on_cpu else "the first choice on this GPU"
    elif requested in BACKENDS:
        candidates, reason = [requested], "requested"
    else:
        raise ValueError(
            f"backend (or FOVEAL_BACKEND) is {requested!r}; pass 'auto' or one of {tuple(BACKENDS)}"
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
                warnings.warn(
                    f"Foveal falls back from the {backend} back end: {error}", stacklevel=2
                )
    remedy = "'reference'" if requested == "auto" else "'auto'"
    raise UnsupportedError(
        f"backend is {requested!r}, but {'; '.join(refusals)}. Pass backend={remedy}"
    ) from cause
