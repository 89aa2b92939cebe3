"""`foveal.plan`: a call is made as usual, up to the point where its op would run."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveal._runtime.op import REGISTERED
from foveal._runtime.plans import Plan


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
    tensors, _, backend, options = found.schema.bind(operands)
    call = found.look_up(tensors, backend, options)
    if found.family.check_contents and not tensors[0].is_meta:
        found.family.check_contents(tensors, *options)
    return call.plan(tensors)
