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
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma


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


# The Gluon names that changed between Triton releases.


# Renamed in 3.7 and 3.8.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_Shared = gl.shared_memory_descriptor
reinterpret = getattr(_Shared, "reinterpret", None) or _Shared._reinterpret


# Int32 scalars that one group of warps passes to others, such as their next piece of work.


_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Mailbox(NamedTuple):
    """For one message of up to four."""

    sent: Any
    words: Any


class Channel(NamedTuple):
    """For any number of messages, of which the sender may be two ahead."""

    ring: Any
    words: Any  # [stage, word]


@gluon.jit
def put_scalars(words: gl.shared_memory_descriptor, scalars: gl.tuple) -> None:
    COUNT: gl.constexpr = words.shape[0]
    nth = gl.arange(0, COUNT, gl.BlockedLayout([COUNT], [32], [gl.num_warps()], [0]))
    found = nth
    for i in gl.static_range(len(scalars)):
        found = gl.where(nth == i, scalars[i], found)
    words.store(found)


@gluon.jit
def get_scalars(words: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> tuple:
    SIZE: gl.constexpr = words.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([SIZE], [32], [gl.num_warps()], [0])
    found, nth = words.load(LAYOUT), gl.arange(0, SIZE, LAYOUT)
    scalars: gl.tuple = ()
    for i in gl.static_range(COUNT):
        scalars = scalars + (gl.sum(gl.where(nth == i, found, 0), 0),)
    return scalars


@gluon.jit
def make_mailbox() -> Mailbox:
    words = gl.allocate_shared_memory(gl.int32, [4], _PLAIN)
    return Mailbox(make_signals(1, 1), words)


@gluon.jit
def post(mailbox: Mailbox, scalars: gl.tuple) -> None:
    put_scalars(mailbox.words, scalars)
    signal(mailbox.sent, 0)


@gluon.jit
def collect(mailbox: Mailbox, COUNT: gl.constexpr) -> tuple:
    wait(mailbox.sent, gl.to_tensor(0))
    return get_scalars(mailbox.words, COUNT)


@gluon.jit
def make_channel(WORDS: gl.constexpr, READERS: gl.constexpr) -> Channel:
    words = gl.allocate_shared_memory(gl.int32, [2, WORDS], _PLAIN)
    return Channel(make_ring(2, 1, READERS), words)


@gluon.jit
def send(channel: Channel, step: gl.tensor, scalars: gl.tuple) -> None:
    stage = wait_empty(channel.ring, step)
    put_scalars(channel.words.index(stage), scalars)
    signal(channel.ring.full, stage)


@gluon.jit
def receive(channel: Channel, step: gl.tensor, COUNT: gl.constexpr) -> tuple:
    stage = wait_full(channel.ring, step)
    scalars = get_scalars(channel.words.index(stage), COUNT)
    release(channel.ring, stage)
    return scalars


# Copies of gathered rows into shared memory by a group of four warps, with cp.async.


@gluon.jit
def make_rows(
    STAGES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, TYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """[stage, row, column], swizzled as wgmma and ldmatrix want it."""
    BITS: gl.constexpr = TYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(COLUMNS * BITS // 8, 128), BITS)
    return gl.allocate_shared_memory(TYPE, [STAGES, ROWS, COLUMNS], LAYOUT)


@gluon.constexpr_function
def is_short(buffer: Any) -> bool:
    """Whether the rows of a buffer of this type are less than a cache line."""
    return buffer.shape[-1] * buffer.element_ty.primitive_bitwidth < 1024


@gluon.constexpr_function
def copy_layout(rows: int, short: bool, bits: int) -> gl.BlockedLayout:
    """[row, column]. A warp has the same rows, short or not, so a row's parts go out together."""
    each, lanes = (1, [8, 4]) if short else (min(rows // 16, 2), [4, 8])
    return gl.BlockedLayout([each, 128 // bits], lanes, [4, 1], [1, 0])


@gluon.jit
def copy_range(ROWS: gl.constexpr, SHORT: gl.constexpr) -> gl.tensor:
    """range(ROWS), laid out for `copy_rows`."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, copy_layout(ROWS, SHORT, 32)))


@gluon.jit
def copy_rows(destination: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor) -> None:
    """Rows that are not live become zeros: a stale NaN would survive a weight of zero."""
    LAYOUT: gl.constexpr = copy_layout(
        destination.shape[0], is_short(destination.type), destination.dtype.primitive_bitwidth
    )
    column = gl.arange(0, destination.shape[1], gl.SliceLayout(0, LAYOUT))
    rows = rows.to(gl.pointer_type(destination.dtype))
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    live = gl.convert_layout(live, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    async_load(destination, rows[:, None] + column[None, :], live[:, None], cache_modifier=".cg")
