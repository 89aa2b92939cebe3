"""PTX instructions that Triton has no operation for. They need sm_90 or later.

Most serve programmatic dependent launch (PDL). A kernel that is launched with `launch_pdl` may
start as soon as its predecessor has called `pdl_launch_dependents`, and so overlap its prologue
with the predecessor's work. It calls `pdl_wait` before it uses anything that the predecessor wrote.
"""

import triton
import triton.language as tl

from foveal.runtime.ptx_edits import APART

_APART, _TOGETHER = (tl.constexpr(f"mov.pred {APART}, {value};") for value in (1, 0))


@triton.jit
def _instruction(TEXT: tl.constexpr) -> None:
    """Emit an instruction without operands, across which the compiler moves no memory access."""
    tl.inline_asm_elementwise(TEXT + " // $0", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def pdl_wait() -> None:
    """Wait for the previous kernel. A kernel launched with PDL calls this before it uses memory."""
    _instruction("griddepcontrol.wait;")


@triton.jit
def pdl_wait_and_fence() -> None:
    """Do `pdl_wait`, in a kernel whose successor reads the call's inputs before its own wait.

    The merge kernel reads the lengths that early. A release fence orders the earlier kernels'
    writes before those reads, provided that a barrier and `pdl_launch_dependents` follow it. Only
    the last warp of each warpgroup runs the fence, while the first loads of the others fill the L1
    cache.
    """
    _instruction(
        "griddepcontrol.wait; { .reg .pred is_last; .reg .b32 thread; mov.b32 thread, %tid.x;"
        " and.b32 thread, thread, 127; setp.gt.u32 is_last, thread, 95;"
        " @is_last fence.release.gpu; }"
    )


@triton.jit
def pdl_launch_dependents() -> None:
    """Let the next kernel start its prologue, if it was launched with PDL.

    The moment is a trade-off. The next kernel's launch slows this kernel by up to 2 us on an H200
    while it is still starting. But the later the launch comes, the more of its CTAs pile onto the
    SMs that have already fallen idle.
    """
    _instruction("griddepcontrol.launch_dependents;")


@triton.jit
def pdl_fence_and_launch() -> None:
    """Do the fence of `pdl_wait_and_fence` and then `pdl_launch_dependents`, in a warp with time.

    That keeps the fence, which takes about 1 us, out of the kernel's prologue.
    """
    _instruction("griddepcontrol.wait; fence.release.gpu; griddepcontrol.launch_dependents;")


@triton.jit
def _clock() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.uint32, False, 1)


@triton.jit
def linger(CYCLES: tl.constexpr) -> None:
    """Idle for CYCLES clock cycles. One `nanosleep` would last from zero to twice its argument."""
    start = _clock()
    while _clock() - start < CYCLES:
        _instruction("nanosleep.u32 100;")


@triton.jit
def per_thread(x: tl.tensor) -> tl.tensor:
    """Return a non-negative scalar unchanged, but so that ptxas assumes it differs between threads.

    Otherwise ptxas moves a value that is loaded with it into a uniform register, and so waits for
    that load too soon.
    """
    return tl.inline_asm_elementwise(
        "{ .reg .b32 lane, sign; mov.b32 lane, %laneid; shr.s32 sign, $1, 31;"
        " lop3.b32 $0, lane, sign, $1, 0xEA; }", "=r,r", [x], tl.int32, True, 1,
    )  # fmt: skip


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """Return int32 values unchanged, but so that nothing computed from them leaves this loop.

    Adding an `opaque_zero` does less: from Triton 3.8 on, LLVM regroups a sum to hoist the rest.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)


@triton.jit
def keep_branch() -> None:
    """Keep the compiler from turning the enclosing branch into selects, which always run."""
    _instruction("")


@triton.jit
def wait_for_wgmmas(PENDING: tl.constexpr) -> None:
    """Wait until at most PENDING groups of wgmmas are in flight, to free their operands.

    From Triton 3.8 on, Gluon's own wait also joins the warpgroups of a partition at a barrier.
    """
    _instruction(_wgmma_wait(PENDING))


@triton.constexpr_function
def _wgmma_wait(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending};"


@triton.jit
def named_barrier(OPERATION: tl.constexpr, number: tl.tensor, THREADS: tl.constexpr) -> None:
    """Emit `bar.sync` or `bar.arrive`, for an OPERATION of "sync" or "arrive".

    Triton uses the low barrier numbers itself, one for each partition of warps.
    """
    TEXT: tl.constexpr = _on_barrier(OPERATION, THREADS)
    tl.inline_asm_elementwise(TEXT, "=r,r,~{memory}", [number], tl.int32, False, 1)


@triton.constexpr_function
def _on_barrier(operation: str, threads: int) -> str:
    return f"bar.{operation} $1, {threads}; // $0"


@triton.jit
def any_in_warpgroup(flag: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Join a warpgroup at a named barrier, and return whether any thread has a true `flag`."""
    TEXT: tl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $1, 0;"
        " bar.red.or.pred p, $2, 128, p; selp.b32 $0, 1, 0, p; }"
    )
    operands = [flag.to(tl.int32), number]
    return tl.inline_asm_elementwise(TEXT, "=r,r,r", operands, tl.int32, False, 1) != 0


@triton.jit
def run_apart(IS_APART: tl.constexpr) -> None:
    """From here on, skip Triton's barriers among the launch's warps, or obey them again.

    While they are skipped, those warps must write no shared memory, nor reduce across warps.
    """
    _instruction(_APART if IS_APART else _TOGETHER)


@triton.jit
def warpgroup_index() -> tl.tensor:
    """Return a scalar that differs between warpgroups. Only code that runs apart may use it.

    The shuffle tells ptxas that it is the same within a warp.
    """
    return tl.inline_asm_elementwise(
        "{ .reg .b32 x; mov.b32 x, %tid.x; shr.u32 x, x, 7; shfl.sync.idx.b32 $0, x, 0, 31, -1; }",
        "=r", [], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Prefetch these addresses into the L2 cache. An invalid address does not fault."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def load_shared_half(addresses: tl.tensor) -> tl.tensor:
    """Load unsigned 16-bit integers from shared memory addresses, as int32."""
    return tl.inline_asm_elementwise(
        "ld.shared.u16 $0, [$1];", "=r,r,~{memory}", [addresses], tl.int32, False, 1
    )


@triton.jit
def is_last_warp(threads: tl.tensor) -> tl.tensor:
    """Return a scalar that is true only in a partition's last warp.

    `threads` has an element for each of the partition's threads. A branch on the result must hold
    no barrier.
    """
    each = tl.inline_asm_elementwise("mov.b32 $0, %tid.x;", "=r,r", [threads], tl.int32, False, 1)
    last_lane = tl.inline_asm_elementwise(
        "{ .reg .b32 x; mov.b32 x, %tid.x; shfl.sync.idx.b32 $0, x, 31, 31, -1; }",
        "=r", [], tl.int32, False, 1,
    )  # fmt: skip
    return last_lane == tl.max(each, 0)
