"""Other libraries' kernels, for whichever of them can be imported."""

import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from foveal.bench.cases import Case, window_sides
from foveal.runtime.target import Target

FA3_MODULE = "vllm.vllm_flash_attn._vllm_fa3_C"

Attend = Callable[[], Any]  # returns the rows of `out` in order, in any shape, or gradients
Prepare = Callable[[Sequence[Any]], list[Attend]]  # a call for each copy of the inputs


class Peer(NamedTuple):
    """One kernel of a library."""

    name: str
    kernel: str  # in a sentence
    module: str  # whose import fails without the kernel
    nearest: Callable[[Any], Case | None]  # the case that it runs in place of one of ours, if any
    prepare: Prepare  # plans, which is not timed
    arch: str | None = "sm_90"  # None for any GPU
    package: str = "vllm"
    flag: str | None = None  # without which it is not timed
    is_triton: bool = False  # it compiles for each variant, which threads can do at once
    only_moves_bytes: bool = False  # so it is a ceiling, and no rival in a sweep


def each(prepare: Callable[[Any], Attend]) -> Prepare:
    """For an implementation whose calls share nothing."""
    return lambda copies: list(map(prepare, copies))


def peer_window(window: int) -> tuple[int, int]:
    """As flash-attn takes it, and the libraries that follow it."""
    return window_sides(window) or (-1, -1)


def find_peers(
    peers: Sequence[Peer], target: Target, cases: Sequence[Case]
) -> tuple[dict[Peer, str], list[str]]:
    """The peers of these cases that can run here, with their versions, and a line on each other."""
    found, notes = {}, []
    for peer in peers:
        untimed = f"{peer.name} is not timed"
        if not any(map(peer.nearest, cases)):
            if peer.flag:
                notes.append(f"{untimed}, despite {peer.flag}: it is a peer of none of the cases.")
        elif not target.is_gpu or peer.arch not in (None, target.arch):
            needed = f"an {peer.arch} GPU" if peer.arch else "a GPU"
            notes.append(f"{untimed}: {peer.kernel} needs {needed}.")
        else:
            try:
                importlib.import_module(peer.module)
                found[peer] = f"{peer.package} {importlib.metadata.version(peer.package)}"
            except Exception as error:  # a library built for another torch fails in many ways
                remedy = f"`pip install {peer.package}` brings {peer.kernel}"
                notes.append(f"{untimed} ({error}). {remedy}.")
    return found, notes
