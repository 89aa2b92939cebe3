"""The environment variables. Each is read at every call, so a change takes effect at once."""

import os

from foveal.runtime.private import environment_reader

# Each returns the variable's raw value, or None.
read_backend, read_check, read_log = map(
    environment_reader, ("FOVEAL_BACKEND", "FOVEAL_CHECK", "FOVEAL_LOG")
)
_OFF = [case(x) for x in ("", "0", "off", "false", "no") for case in (str, str.upper, str.title)]
OFF = frozenset((None, *map(os.environ.encodevalue, _OFF)))
PLAN = frozenset((b"plan", "plan"))


def default_backend() -> str:
    name = read_backend()
    return os.fsdecode(name) if name else "auto"
