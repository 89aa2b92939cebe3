"""What a call hands to its op, and what the op keeps."""

from collections import deque
from unittest import mock

from foveal.runtime import launch
from foveal.runtime.op import REGISTERED, Op
from support.binaries import TARGETS


def record_of(call):
    """The record that a call hands to its op, which does not run."""
    with mock.patch.object(Op, "_run") as run:
        call()
    return run.call_args.args[0]


def binaries_of(op, calls, backend, arch="sm_90"):
    """The variants that these calls would compile."""
    with mock.patch.object(launch, "_outcome") as compiler:
        for call in calls:
            for kernel in op.program(record_of(call), backend, TARGETS[arch]).launches:
                kernel.compile(TARGETS[arch])
    return {call.args for call in compiler.call_args_list}


def _empty_caches(signatures):
    return {"_signatures": signatures, "_latest": lambda *_: None, "_recent": deque(maxlen=32)}


def cached_apart(op, key):
    """Within this context, the op keeps its prepared calls apart from those of other keys."""
    return mock.patch.multiple(op, **_empty_caches(op._signatures.setdefault(key, {})))


def forget_calls(monkeypatch):
    """Every op prepares every call anew, and forgets it after the test."""
    for op in set(REGISTERED.values()):
        for name, value in _empty_caches({}).items():
            monkeypatch.setattr(op, name, value)
