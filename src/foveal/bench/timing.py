"""Clocks: calls in a CUDA graph, eager calls on the host, and the rate at which a card can read."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
import triton.language as tl

Call = Callable[[], object]

_COLD_BYTES = 512 << 20  # ten times a Hopper's L2 cache
_MOST_COPIES = 1024
_REPLAYS, _LONG_REPLAYS = 11, 3


def cold_copies(read_bytes: int) -> int:
    """How many copies of the inputs it takes for none to be in the L2 when its turn returns."""
    return min(max(math.ceil(_COLD_BYTES / read_bytes), 2), _MOST_COPIES)


def is_cold(read_bytes: int) -> bool:
    """Whether a call pushes its own inputs out of the L2, so that they need no copy."""
    return read_bytes >= _COLD_BYTES


def _replay_us(calls: Sequence[Call], replays: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


def graph_us(calls: Sequence[Call]) -> float:
    """Microseconds a call, in a graph that goes round `calls` for at least a millisecond."""
    calls[0]()
    rounds = math.ceil(1000 / (_replay_us(calls, 1) * len(calls)))
    time.sleep(0.1)  # lets the card leave any power throttling that earlier work caused
    return _replay_us(list(calls) * rounds, _REPLAYS)


def long_graph_us(calls: Sequence[Call]) -> float:
    """The same for calls of milliseconds, which need few replays."""
    calls[0]()
    torch.cuda.synchronize()
    time.sleep(0.1)
    return _replay_us(calls, _LONG_REPLAYS)


def host_us(calls: Sequence[Call], count: int = 200, rounds: int = 51) -> list[float]:
    """Each call's microseconds on the host. `count` calls must not fill the launch queue.

    The calls take turns, so that a busy spell of the host falls on all of them alike.
    """

    def once(call: Call) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) * 1e6 / count

    times = [[once(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


@triton.jit
def _read_kernel(source: tl.tensor, sums: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        total += tl.load(source + start + tl.arange(0, BLOCK))
    tl.store(sums + tl.program_id(0), tl.sum(total))


def read_ceiling_gb_s() -> float:
    """The best rate of a few kernels that only add up 4 GiB, or a quarter of the free memory."""
    size = min(1 << 30, torch.cuda.mem_get_info()[0] // 16) // 8192 * 8192
    source, sums = torch.randn(size, device="cuda"), torch.empty(size // 2048, device="cuda")
    persistent = 8 * torch.cuda.get_device_properties().multi_processor_count
    reads = [
        partial(_read_kernel[(min(most, size // block),)], source, sums, size, block, num_warps=8)
        for block in (2048, 8192)
        for most in (persistent, size)
    ]
    return source.nbytes / min(graph_us([read]) for read in reads) / 1e3
