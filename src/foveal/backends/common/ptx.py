"""PTX instructions that Triton has no operation for. They need sm_90 or later."""

import triton
import triton.language as tl


@triton.jit
def _instruction(TEXT: tl.constexpr) -> None:
    tl.inline_asm_elementwise(TEXT + " // $0", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def wait_for_previous_kernel() -> None:
    """A kernel launched with `launch_pdl` may start early, and calls this before it uses memory."""
    _instruction("griddepcontrol.wait;")


@triton.jit
def wait_and_publish() -> None:
    """`wait_for_previous_kernel`, if the next kernel reads inputs before its own wait.

    A fence passes the order of their writes on, once a barrier and `release_next_kernel` follow.
    One warp in four makes it, while the others' first loads fill the L1.
    """
    _instruction(
        "griddepcontrol.wait; { .reg .pred is_last; .reg .b32 thread; mov.b32 thread, %tid.x;"
        " and.b32 thread, thread, 127; setp.gt.u32 is_last, thread, 95;"
        " @is_last fence.release.gpu; }"
    )


@triton.jit
def release_next_kernel() -> None:
    """Let a following kernel that was launched with `launch_pdl` start its prologue.

    Its launch slows this kernel's own start by up to 2 us on an H200. But the later it is, the more
    its blocks crowd the processors that have fallen idle.
    """
    _instruction("griddepcontrol.launch_dependents;")


@triton.jit
def _clock() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.uint32, False, 1)


@triton.jit
def linger(CYCLES: tl.constexpr) -> None:
    """Do nothing for so long. One `nanosleep` would take from none to twice its time."""
    start = _clock()
    while _clock() - start < CYCLES:
        _instruction("nanosleep.u32 100;")


@triton.jit
def per_thread(x: tl.tensor) -> tl.tensor:
    """A scalar from 0 up that ptxas takes to differ between threads.

    It would move what is loaded with it into a uniform register, and wait for that load too soon.
    """
    return tl.inline_asm_elementwise(
        "{ .reg .b32 lane, sign; mov.b32 lane, %laneid; shr.s32 sign, $1, 31;"
        " lop3.b32 $0, lane, sign, $1, 0xEA; }", "=r,r", [x], tl.int32, True, 1,
    )  # fmt: skip


@triton.jit
def keep_branch() -> None:
    """Keep the compiler from turning the enclosing branch into selects, which always run."""
    _instruction("")


@triton.constexpr_function
def _on_barrier(operation: str, number: int, threads: int) -> str:
    return f"bar.{operation} {number}, {threads};"


@triton.jit
def named_barrier(OPERATION: tl.constexpr, NUMBER: tl.constexpr, THREADS: tl.constexpr) -> None:
    """OPERATION is "sync" or "arrive". Triton uses the low numbers, one for each group of warps."""
    _instruction(_on_barrier(OPERATION, NUMBER, THREADS))


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask for these addresses in the L2 cache. No address can make it fault."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def load_shared_half(addresses: tl.tensor) -> tl.tensor:
    """Unsigned 16-bit integers from shared memory, as int32."""
    return tl.inline_asm_elementwise(
        "ld.shared.u16 $0, [$1];", "=r,r,~{memory}", [addresses], tl.int32, False, 1
    )
