"""The environment variables. Each is read at every call, so a change takes effect at once."""

import os
from collections.abc import Callable
from functools import partial


def _reader(name: str) -> Callable[[], bytes | str | None]:
    # os.environ.get raises and catches a KeyError for an unset name, which costs 1 us a call.
    return partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


# Each returns the variable's raw value, or None.
read_backend, read_check, read_log = map(_reader, ("FOVEAL_BACKEND", "FOVEAL_CHECK", "FOVEAL_LOG"))
OFF = frozenset((None, b"", b"0", "", "0"))
PLAN = frozenset((b"plan", "plan"))


def default_backend() -> str:
    name = read_backend()
    return os.fsdecode(name) if name else "auto"
