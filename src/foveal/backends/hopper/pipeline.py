"""Producer-consumer pipelines over shared memory, and the copies and messages that use them.

A pipeline is a circular buffer of stages, each with a "full" and an "empty" mbarrier, as in
CUTLASS. Each side counts the stages that it has handled and passes that count as `step`, from which
the stage and the phase follow.

    producer                                consumer
    stage = producer_acquire(pipe, step)    stage = consumer_wait(pipe, step)
    ... copy into the stage ...             ... read the stage ...
    producer_commit(pipe, stage)            consumer_release(pipe, stage)

`producer_commit` is for `cp.async`. A producer that uses TMA calls `mbarrier.expect` on the stage's
"full" mbarrier instead, before its copies. In a warp-specialised kernel, `barrier()` joins only the
warps of the calling partition. Consumers whose warps must not wait for each other get their "empty"
mbarriers from warp_barriers.py.

Never make an mbarrier that nothing waits on. The compiler gives its memory to another buffer
without invalidating it, and the hardware may later write the barrier's cached state over that
buffer. That shows only when processes share the GPU. Triton evaluates an annotated assignment
twice, so never make an mbarrier in one.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from foveal.backends.hopper import warp_barriers
from foveal.runtime import private

# These Gluon functions were renamed or added in Triton 3.7 and 3.8.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", None) or private.tma_add
_Shared = gl.shared_memory_descriptor
reinterpret = getattr(_Shared, "reinterpret", None) or _Shared._reinterpret

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Pipeline(NamedTuple):
    """A pipeline's mbarriers, one of each kind for each stage. The kernel allocates the buffers."""

    full: Any
    empty: Any  # mbarriers, or the address of a set from warp_barriers.py


@gluon.jit
def make_mbarriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate and initialise an mbarrier for each stage.

    A buffer needs only these "full" mbarriers, and no "empty" ones, if another Pipeline already
    keeps its producer from overwriting a stage that is in use.
    """
    mbarriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(mbarriers.index(stage), ARRIVALS)
    return mbarriers


@gluon.jit
def stage_of(mbarriers: gl.shared_memory_descriptor, step: gl.tensor) -> gl.tensor:
    """Return the stage of a step.

    Unless the stage count is a power of two, the result is hidden from LLVM, which would otherwise
    keep a loop counter for each address that depends on it.
    """
    stage = (step.to(gl.uint32) % mbarriers.shape[0]).to(gl.int32)
    if mbarriers.shape[0] & (mbarriers.shape[0] - 1):  # not a power of two
        stage = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [stage], gl.int32, True, 1)
    return stage


@gluon.jit
def _parity(mbarriers: gl.shared_memory_descriptor, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // mbarriers.shape[0] & 1).to(gl.int32)


@gluon.jit
def arrive(mbarriers: gl.shared_memory_descriptor, stage: gl.tensor) -> None:
    """Arrive once on a stage's mbarrier, after all the calling warps have reached this point."""
    barrier()
    mbarrier.arrive(mbarriers.index(stage))


@gluon.jit
def wait(
    mbarriers: gl.shared_memory_descriptor, step: gl.tensor, pred: gl.tensor = True
) -> gl.tensor:
    """Wait for a step's mbarrier, and return its stage. A false `pred` skips the wait."""
    stage = stage_of(mbarriers, step)
    mbarrier.wait(mbarriers.index(stage), _parity(mbarriers, step), pred)
    return stage


@gluon.jit
def make_pipeline(
    STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr, at: gl.tensor = None
) -> Pipeline:
    """Make a pipeline whose stages take this many arrivals to become full and to become empty.

    PRODUCERS counts each thread that calls `producer_commit`, and each set of warps that calls
    `arrive` or `mbarrier.expect` on `full`. CONSUMERS counts each set of warps that calls
    `consumer_release`. With `at`, from `warp_barriers.allocate`, it counts each warp, and those do
    not wait for each other.
    """
    full = make_mbarriers(STAGES, PRODUCERS)
    if at is None:
        pipe = Pipeline(full, make_mbarriers(STAGES, CONSUMERS))
    else:
        warp_barriers.init(at, STAGES, CONSUMERS)
        pipe = Pipeline(full, at)
    return pipe


@gluon.jit
def producer_acquire(pipe: Pipeline, step: gl.tensor) -> gl.tensor:
    """Wait until the consumers have released the step's stage from its last use, and return it."""
    # This waits for the phase of `step - STAGES`, which has the parity of `step + STAGES`. On a new
    # mbarrier that parity counts as complete, so the first use of each stage does not wait.
    if len(pipe.empty.shape):
        stage = wait(pipe.empty, step + pipe.empty.shape[0])
    else:
        stage = stage_of(pipe.full, step)
        warp_barriers.wait(pipe.empty, stage, _parity(pipe.full, step) ^ 1)
    return stage


@gluon.jit
def producer_commit(pipe: Pipeline, stage: gl.tensor) -> None:
    """Make the stage full once the `cp.async` copies that were issued so far have landed."""
    async_copy.mbarrier_arrive(pipe.full.index(stage), increment_count=False)


@gluon.jit
def consumer_wait(pipe: Pipeline, step: gl.tensor, pred: gl.tensor = True) -> gl.tensor:
    """Wait until the step's stage is full, and return it. A false `pred` skips the wait."""
    return wait(pipe.full, step, pred)


@gluon.jit
def consumer_release(pipe: Pipeline, stage: gl.tensor) -> None:
    """Give a stage back to the producer."""
    if len(pipe.empty.shape):
        arrive(pipe.empty, stage)
    else:
        warp_barriers.arrive(pipe.empty, stage)


# Messages of int32 scalars from one set of warps to others, such as their next work tile.


class Channel(NamedTuple):
    """Carries any number of messages. The sender may be two messages ahead of the receivers."""

    pipe: Any
    words: Any  # [stage, word]


@gluon.jit
def pick(x: gl.tensor, index: gl.tensor, nth: gl.tensor) -> gl.tensor:
    """Return the element of x whose `index` is `nth`."""
    return gl.sum(gl.where(index == nth, x, 0), 0)


@gluon.jit
def put_scalars(words: gl.shared_memory_descriptor, scalars: gl.tuple) -> None:
    """Store scalars in shared memory."""
    COUNT: gl.constexpr = words.shape[0]
    nth = gl.arange(0, COUNT, gl.BlockedLayout([COUNT], [32], [gl.num_warps()], [0]))
    found = nth
    for i in gl.static_range(len(scalars)):
        found = gl.where(nth == i, scalars[i], found)
    words.store(found)


@gluon.jit
def get_scalars(words: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> tuple:
    """Load the first COUNT scalars from shared memory, into every thread."""
    SIZE: gl.constexpr = words.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([SIZE], [32], [gl.num_warps()], [0])
    found, nth = words.load(LAYOUT), gl.arange(0, SIZE, LAYOUT)
    scalars: gl.tuple = ()
    for i in gl.static_range(COUNT):
        scalars = scalars + (pick(found, nth, i),)
    return scalars


@gluon.jit
def make_channel(WORDS: gl.constexpr, CONSUMERS: gl.constexpr, at: gl.tensor = None) -> Channel:
    """Make a channel for messages of up to WORDS scalars, each of which all CONSUMERS receive."""
    words = gl.allocate_shared_memory(gl.int32, [2, WORDS], _PLAIN)
    return Channel(make_pipeline(2, 1, CONSUMERS, at), words)


@gluon.jit
def send(channel: Channel, step: gl.tensor, scalars: gl.tuple) -> None:
    """Send a channel's message number `step`."""
    stage = producer_acquire(channel.pipe, step)
    put_scalars(channel.words.index(stage), scalars)
    arrive(channel.pipe.full, stage)


@gluon.jit
def receive(channel: Channel, step: gl.tensor, COUNT: gl.constexpr) -> tuple:
    """Wait for a channel's message number `step`, and return its COUNT scalars."""
    stage = consumer_wait(channel.pipe, step)
    scalars = get_scalars(channel.words.index(stage), COUNT)
    consumer_release(channel.pipe, stage)
    return scalars


# Copies of rows into shared memory by one warpgroup. They use `cp.async`, which unlike TMA can
# gather rows from any addresses and fill others with zeros.


@gluon.jit
def make_rows(
    STAGES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, TYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocate a [stage, row, column] buffer, swizzled for wgmma and ldmatrix."""
    BITS: gl.constexpr = TYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(COLUMNS * BITS // 8, 128), BITS)
    return gl.allocate_shared_memory(TYPE, [STAGES, ROWS, COLUMNS], LAYOUT)


@gluon.constexpr_function
def is_short(buffer: Any) -> bool:
    """Return whether the rows of a buffer of this type are shorter than a 128-byte cache line."""
    return buffer.shape[-1] * buffer.element_ty.primitive_bitwidth < 1024


@gluon.constexpr_function
def copy_layout(rows: int, short: bool, bits: int) -> gl.BlockedLayout:
    """Return the [row, column] layout of a copy, in which a thread takes 16 bytes at a time.

    A warp has the same rows whether they are `short` or not, so the parts of one row are requested
    together.
    """
    each, lanes = (1, [8, 4]) if short else (min(rows // 16, 2), [4, 8])
    return gl.BlockedLayout([each, 128 // bits], lanes, [4, 1], [1, 0])


@gluon.jit
def copy_range(ROWS: gl.constexpr, SHORT: gl.constexpr) -> gl.tensor:
    """Return arange(ROWS) in the layout that `copy_rows` wants for its pointers and its mask."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, copy_layout(ROWS, SHORT, 32)))


@gluon.jit
def copy_rows(
    destination: gl.shared_memory_descriptor,
    rows: gl.tensor,
    live: gl.tensor,
    BYTES: gl.constexpr = 0,
) -> None:
    """Start copying from the pointers `rows` into a [row, column] buffer.

    Rows that are not `live` become zeros, because a stale NaN would survive a probability of zero.
    So do the columns after the first BYTES of a row, if that is given.
    """
    SIZE: gl.constexpr = destination.dtype.primitive_bitwidth // 8
    WIDTH: gl.constexpr = destination.shape[1] * SIZE
    LAYOUT: gl.constexpr = copy_layout(destination.shape[0], is_short(destination.type), 8 * SIZE)
    column = gl.arange(0, destination.shape[1], gl.SliceLayout(0, LAYOUT))
    rows = rows.to(gl.pointer_type(destination.dtype))
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    live = gl.convert_layout(live, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    pointers, live = rows[:, None] + column[None, :], live[:, None]
    if BYTES > 0 and BYTES < WIDTH:
        live &= column[None, :] < BYTES // SIZE
    async_load(destination, pointers, live, cache_modifier=".cg" if WIDTH >= 16 else ".ca")
