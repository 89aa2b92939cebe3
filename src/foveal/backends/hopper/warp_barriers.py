"""Mbarriers at which each warp arrives by itself, written in PTX.

Before any arrival, Triton makes all warps of a partition wait for each other. The ping-pong's two
warpgroups are one partition, and must not wait like that. Gluon does not give the address of its
own mbarriers, so these lie in static shared memory, which Triton does not manage.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Triton's buffers follow the static memory, and their swizzles need this alignment.
STATIC_BYTES = 1024
_DECLARE = gl.constexpr(
    f"{{ .shared .align {STATIC_BYTES} .b8 mbarriers[{STATIC_BYTES}]; mov.u32 $0, mbarriers; }}"
)
_SET_BYTES = gl.constexpr(64)


@gluon.jit
def _emit(TEXT: gl.constexpr, address: gl.tensor, value: gl.tensor) -> None:
    operands = [address, gl.to_tensor(value).to(gl.int32)]
    gl.inline_asm_elementwise(TEXT, "=r,r,r,~{memory}", operands, gl.int32, False, 1)


@gluon.jit
def allocate(SETS: gl.constexpr) -> tuple:
    """Return the addresses of SETS sets of up to eight mbarriers. A kernel may call this once."""
    first = gl.inline_asm_elementwise(_DECLARE, "=r", [], gl.int32, False, 1)
    found: gl.tuple = ()
    for nth in gl.static_range(SETS):
        found = found + (first + nth * _SET_BYTES,)
    return found


@gluon.constexpr_function
def _initialising(stages: int, warps: int) -> str:
    each = (f" mbarrier.init.shared::cta.b64 [$1+{8 * nth}], {warps};" for nth in range(stages))
    return (
        "{ .reg .pred p; .reg .b32 x; mov.b32 x, %tid.x; setp.ne.u32 p, x, 0; @p bra done;"
        f"{''.join(each)} done: }} // $0"
    )


@gluon.jit
def init(address: gl.tensor, STAGES: gl.constexpr, WARPS: gl.constexpr) -> None:
    """Initialise the first STAGES mbarriers of a set."""
    gl.static_assert(8 * STAGES <= _SET_BYTES)
    _emit(_initialising(STAGES, WARPS), address, 0)


@gluon.jit
def arrive(address: gl.tensor, stage: gl.tensor) -> None:
    """Arrive once for each calling warp."""
    _emit(
        "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1]; } // $0",
        address + 8 * stage, 0,
    )  # fmt: skip


@gluon.jit
def wait(address: gl.tensor, stage: gl.tensor, parity: gl.tensor) -> None:
    _emit(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;"
        " @!p bra.uni again; } // $0",
        address + 8 * stage, parity,
    )  # fmt: skip
