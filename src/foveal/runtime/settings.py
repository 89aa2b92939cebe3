"""The environment variables. Each is read at every call, so a change takes effect at once."""

import os
from collections.abc import Callable
from functools import partial


def _reader(name: str) -> Callable[[], bytes | str | None]:
    # os.environ.get raises and catches a KeyError for an unset name, which costs 1 us a call.
    return partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


# Each returns the variable's raw value, or None.
read_backend, read_check, read_log = map(_reader, ("FOVEAL_BACKEND", "FOVEAL_CHECK", "FOVEAL_LOG"))
_OFF = [case(x) for x in ("", "0", "off", "false", "no") for case in (str, str.upper, str.title)]
OFF = frozenset((None, *map(os.environ.encodevalue, _OFF)))
PLAN = frozenset((b"plan", "plan"))


def default_backend() -> str:
    name = read_backend()
    return os.fsdecode(name) if name else "auto"
