"""Two edits of the PTX that Triton generates, for kernels whose warpgroups run in ping-pong.

Barriers
    Triton takes a partition's warps to run in step, and joins them around its mbarrier waits and
    after each wait for wgmma. Warpgroups in ping-pong must not be joined, and Gluon cannot say so.
    Such a kernel sets the predicate APART wherever its warps share no data. The edit declares the
    predicate, and makes it skip the barriers of the launch's own warps, which ptxas then removes.
    Without the edit the kernel does not assemble, so it can never run with those barriers.

Copies of operands
    From version 3.8 on, Triton copies a wgmma's register operand just before it, in case the
    operand is overwritten while that wgmma is still in flight. The ping-pong waits for all its
    wgmmas first. There the copies only cost registers, and up to 6% of the time, so they go.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import triton

# A kernel's key in Triton's cache covers this name, but not the edits. So change it with them.
APART = "warpgroups_apart_1"
_BARRIER = re.compile(r"\b(bar|barrier)\.sync(\.aligned)?\s+0, \d+;")
_FIRST_INSTRUCTION = re.compile(r"^// %bb\.0:.*\n", re.MULTILINE)
_COPY = re.compile(
    r"\t// begin inline asm\n(?:\t\.loc.*\n)?\tmov\.b32 (%r\d+), (%r\d+);\s*// end .*\n"
)
_COPIES = re.compile(rf"(?:{_COPY.pattern}){{4,}}(?=\twgmma\.fence)")


def _without_copies(ptx: str) -> str:
    sources = {
        copy: source for run in _COPIES.finditer(ptx) for copy, source in _COPY.findall(run[0])
    }
    return re.sub(r"%r\d+", lambda name: sources.get(name[0], name[0]), _COPIES.sub("", ptx))


def edited(ptx: str) -> str:
    """Return a kernel's PTX with the edits, or as it is if it does not use APART."""
    if APART not in ptx:
        return ptx
    ptx, barriers = _BARRIER.subn(rf"@!{APART} \g<0>", ptx)
    declaration = f"\t.reg .pred {APART};\n\tmov.pred {APART}, 0;\n"
    ptx, starts = _FIRST_INSTRUCTION.subn(rf"\g<0>{declaration}", ptx, count=1)
    if not (barriers and starts):
        raise RuntimeError("its barriers are written in an unknown way")
    return _without_copies(ptx)


@contextlib.contextmanager
def editing_ptx() -> Iterator[None]:
    """Have Triton's compiler apply `edited`. Any hook of the user's still runs."""
    knobs = triton.knobs.runtime
    users = knobs.add_stages_inspection_hook

    def hook(*arguments: Any) -> Any:
        if arguments and (make_ptx := arguments[1].get("ptx")):
            arguments[1]["ptx"] = lambda *given: edited(make_ptx(*given))
        # Without arguments, it is asked for its part of the binary's key in the cache.
        return users(*arguments) if users else ("", "")

    knobs.add_stages_inspection_hook = hook
    try:
        yield
    finally:
        knobs.add_stages_inspection_hook = users
