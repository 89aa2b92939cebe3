"""Processes that compile into Triton's disk cache.

They are new interpreters that run `serve`. A fork would inherit CUDA and other threads' locks, and
multiprocessing's "spawn" would run the user's script again.
"""

import contextlib
import importlib
import io
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from foveal.runtime.launch import Variant

_DONE = b"."


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, triton.JITFunction):
            return _imported, (x.fn.__module__, x.fn.__name__)
        return NotImplemented


def _pickled(variant: Variant) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(variant)
    return stream.getvalue()


def serve() -> None:
    """Compiles each variant that arrives on stdin, and answers with a byte on stdout."""
    answers = os.dup(1)
    os.dup2(2, 1)  # the compiler may print
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        variant = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(Exception):  # the parent meets the same error, and reports it
            variant.compile()
        os.write(answers, _DONE)


def _start() -> "subprocess.Popen[bytes]":
    settings = {
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "TRITON_CACHE_DIR": triton.knobs.cache.dir,
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | settings,
    )  # fmt: skip


def _feed(worker: Any, jobs: Iterator[bytes], advance: Callable[[], None]) -> bool:
    """Whether the worker lasted until no job was left."""
    for job in jobs:
        try:
            worker.stdin.write(job)
        except BrokenPipeError:
            return False
        if worker.stdout.read(1) != _DONE:
            return False
        advance()
    return True


def fill_disk_cache(variants: Sequence[Variant], workers: int, advance: Callable[[], None]) -> None:
    """What a worker fails to build is left out. So is a single binary, which needs no worker."""
    missing = [variant for variant in variants if not variant.is_on_disk()]
    for _ in range(len(variants) - len(missing)):
        advance()
    if (count := min(workers, len(missing))) < 2:
        return
    jobs = iter([_pickled(variant) for variant in missing])
    with ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as stack:
        feeds = []
        for _ in range(count):
            worker = stack.enter_context(_start())
            stack.callback(worker.kill)  # idle by then, unless this process was interrupted
            feeds.append(threads.submit(_feed, worker, jobs, advance))
        lost = [feed.result() for feed in feeds].count(False)
    if lost:
        warnings.warn(
            f"{lost} of foveal.warm_up's {count} workers ended early, so this process compiles what"
            " they left. If memory ran out, pass fewer workers",
            stacklevel=4,
        )
