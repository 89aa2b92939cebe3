"""Three edits of the PTX that Triton generates for Gluon kernels.

Barriers
    Triton takes a partition's warps to run in step, and joins them around its mbarrier waits and
    after each wait for wgmma. Warpgroups in ping-pong must not be joined, and Gluon cannot say so.
    Such a kernel sets the predicate APART wherever its warps share no data. The edit declares the
    predicate, and makes it skip the barriers of the launch's own warps, which ptxas then removes.
    Without the edit the kernel does not assemble, so it can never run with those barriers.

Copies of operands
    From version 3.8 on, Triton copies a wgmma's register operand just before it, in case the
    operand is overwritten while that wgmma is still in flight. Triton 3.6 does not, and ptxas
    keeps an operand's registers until the wait for its wgmma. So the copies only cost registers and
    time, up to 6% in the ping-pong, and they go.

Repeated barriers
    Newer Tritons put a barrier before an mbarrier's arrival, even if the kernel has just had one.
    Of two equal barriers of one partition with only arithmetic between them, the first goes. The
    barrier that starts and ends all partitions stays, since its warps arrive from different code.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import triton

APART = "warpgroups_apart_1"
CACHE_KEY = "ptx-edits-1"  # for Triton's cache, so change it with the edits
_BARRIER = re.compile(r"\b(bar|barrier)\.sync(\.aligned)?\s+0, \d+;")
_FIRST_INSTRUCTION = re.compile(r"^// %bb\.0:.*\n", re.MULTILINE)
_COPY = re.compile(
    r"\t// begin inline asm\n(?:\t\.loc.*\n)?\tmov\.b32 (%r\d+), (%r\d+);\s*// end .*\n"
)
_COPIES = re.compile(rf"(?:{_COPY.pattern}){{4,}}(?=\twgmma\.fence)")
_NO_ACCESS = r"(?:\t(?:\.loc|add\.|setp\.).*\n|\$L__tmp\d+:\n)"  # a line without memory or a jump
_REPEATED = re.compile(rf"(\tbar\.sync\s+\d+, \d+;\n)(?={_NO_ACCESS}*\1)")


def _without_copies(ptx: str) -> str:
    sources = {
        copy: source for run in _COPIES.finditer(ptx) for copy, source in _COPY.findall(run[0])
    }
    return re.sub(r"%r\d+", lambda name: sources.get(name[0], name[0]), _COPIES.sub("", ptx))


def _with_skipped_barriers(ptx: str) -> str:
    ptx, barriers = _BARRIER.subn(rf"@!{APART} \g<0>", ptx)
    declaration = f"\t.reg .pred {APART};\n\tmov.pred {APART}, 0;\n"
    ptx, starts = _FIRST_INSTRUCTION.subn(rf"\g<0>{declaration}", ptx, count=1)
    if not (barriers and starts):
        raise RuntimeError("its barriers are written in an unknown way")
    return ptx


def edited(ptx: str) -> str:
    """Return a kernel's PTX with the edits."""
    ptx = _REPEATED.sub("", ptx)
    return _without_copies(_with_skipped_barriers(ptx) if APART in ptx else ptx)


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
