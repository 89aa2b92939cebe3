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


@gluon.jit
def init(address: gl.tensor, STAGES: gl.constexpr, WARPS: gl.constexpr) -> None:
    """Initialise the first STAGES mbarriers of a set, each with a thread of its own."""
    gl.static_assert(8 * STAGES <= _SET_BYTES)
    _emit(
        "{ .reg .pred p; .reg .b32 x, n; mov.b32 x, %tid.x; and.b32 n, $2, 255;"
        " setp.lt.u32 p, x, n; shr.u32 n, $2, 8; mad.lo.u32 x, x, 8, $1;"
        " @p mbarrier.init.shared::cta.b64 [x], n; } // $0",
        address, WARPS * 256 + STAGES,
    )  # fmt: skip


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
