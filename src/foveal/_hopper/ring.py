"""A ring of shared-memory stages that one group of warps fills and others read, in order.

Each side counts the stages that it has handled, and passes that count as `step`.

Never make a barrier that nothing waits on. The compiler gives its memory to another buffer without
invalidating it, and the hardware may later write the barrier's cached state over that buffer.
That shows only when processes share the GPU. Triton evaluates an annotated assignment twice, so
make no barrier in one.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from foveal._hopper.api import barrier


class Ring(NamedTuple):
    """The barriers alone: the kernel allocates the stages' buffers."""

    full: Any
    empty: Any


@gluon.jit
def make_signals(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A barrier for each stage. Alone, they suit stages that some Ring keeps from overrunning."""
    signals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(signals.index(stage), ARRIVALS)
    return signals


@gluon.jit
def signal(signals: gl.shared_memory_descriptor, stage: gl.tensor) -> None:
    """One arrival, once the whole group of warps is here."""
    barrier()
    mbarrier.arrive(signals.index(stage))


@gluon.jit
def stage_of(signals: gl.shared_memory_descriptor, step: gl.tensor) -> gl.tensor:
    stage = (step.to(gl.uint32) % signals.shape[0]).to(gl.int32)
    if signals.shape[0] & (signals.shape[0] - 1):  # or LLVM keeps a counter for each address in it
        stage = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [stage], gl.int32, True, 1)
    return stage


@gluon.jit
def wait(
    signals: gl.shared_memory_descriptor, step: gl.tensor, comes: gl.tensor = True
) -> gl.tensor:
    """Return the step's stage, once that has been signalled for this step, if the step `comes`."""
    stage, lap = stage_of(signals, step), step.to(gl.uint32) // signals.shape[0]
    mbarrier.wait(signals.index(stage), (lap & 1).to(gl.int32), comes)
    return stage


@gluon.jit
def make_ring(STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """WRITERS counts threads that `publish_copies` and groups that `signal`; READERS `release`."""
    return Ring(make_signals(STAGES, WRITERS), make_signals(STAGES, READERS))


@gluon.jit
def wait_empty(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Return the stage to fill, once its readers are done with the lap before."""
    return wait(ring.empty, step + ring.empty.shape[0])  # a lap behind has the parity of one ahead


@gluon.jit
def wait_full(ring: Ring, step: gl.tensor, comes: gl.tensor = True) -> gl.tensor:
    """Return the stage to read, once it is filled."""
    return wait(ring.full, step, comes)


@gluon.jit
def publish_copies(ring: Ring, stage: gl.tensor) -> None:
    """The stage becomes full when the asynchronous copies issued so far have landed."""
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def release(ring: Ring, stage: gl.tensor) -> None:
    signal(ring.empty, stage)
