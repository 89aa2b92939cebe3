"""Clocks: calls in a CUDA graph, eager calls on the host, and the rate at which a card can read."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

Call = Callable[[], object]

_COLD_BYTES = 512 << 20  # ten times a Hopper's L2 cache
_MOST_COPIES = 1024
_REPLAYS, _LONG_REPLAYS = 11, 3
_TURNS, _LONG_TURNS = 6, 2  # six rounds cover all orders of three rivals
_TURN_US, _LONG_CALL_US, _REST_S = 4000, 50_000, 0.03


def cold_copies(read_bytes: int) -> int:
    """How many copies of the inputs to rotate over, so that each has left the L2 before reuse."""
    return min(max(math.ceil(_COLD_BYTES / read_bytes), 2), _MOST_COPIES)


def table_bytes(requests: int, columns: int, read_bytes: int) -> int:
    """The memory of all copies of a block table, in which every row has the longest length."""
    return 4 * requests * columns * (1 if is_cold(read_bytes) else cold_copies(read_bytes))


def is_cold(read_bytes: int) -> bool:
    """Whether a call pushes its own inputs out of the L2, so that they need no copy."""
    return read_bytes >= _COLD_BYTES


@cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Make the capture stream current.

    Autograd runs a backward on its forward's stream, so a backward can be captured only if its
    forward ran there too.
    """
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_stream(device.index)):
        yield


class Graph(NamedTuple):
    """A CUDA graph of several calls. It does not keep their tensors alive."""

    graph: torch.cuda.CUDAGraph
    calls: int

    @classmethod
    def of(cls, calls: Sequence[Call]) -> "Graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=_stream(torch.cuda.current_device())):
            for call in calls:
                call()
        return cls(graph, len(calls))

    def us(self) -> float:
        """The microseconds per call in one replay."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self.calls


def _replay_us(calls: Sequence[Call], replays: int) -> float:
    graph = Graph.of(calls)
    return statistics.median(graph.us() for _ in range(replays))


def graph_us(calls: Sequence[Call]) -> float:
    """The microseconds per call, in a graph that repeats `calls` for at least a millisecond."""
    calls[0]()
    rounds = math.ceil(1000 / (_replay_us(calls, 1) * len(calls)))
    time.sleep(0.1)  # lets the card leave any power throttling that earlier work caused
    return _replay_us(list(calls) * rounds, _REPLAYS)


def long_graph_us(calls: Sequence[Call]) -> float:
    """`graph_us` for calls that take milliseconds, and so need few replays."""
    calls[0]()
    torch.cuda.synchronize()
    time.sleep(0.1)
    return _replay_us(calls, _LONG_REPLAYS)


def turn_graph(calls: Sequence[Call]) -> Graph:
    """A graph for `in_turns`, which repeats `calls` for a few milliseconds."""
    calls[0]()
    rounds = math.ceil(_TURN_US / (_replay_us(calls[:1], 1) * len(calls)))
    return Graph.of(list(calls) * rounds)


def in_turns(graphs: Sequence[Graph]) -> list[float]:
    """The microseconds per call of each graph, for kernels that reach the GPU's power limit.

    Their clock rate depends on what ran just before. So each turn follows a rest, and the order
    changes in each round.
    """
    times: list[list[float]] = [[] for _ in graphs]
    for turn in range(_TURNS):
        if turn == _LONG_TURNS and max(map(min, times)) > _LONG_CALL_US:
            break
        order = [(turn // 2 + nth) % len(graphs) for nth in range(len(graphs))]
        for nth in reversed(order) if turn % 2 else order:
            time.sleep(_REST_S)
            times[nth].append(graphs[nth].us())
    return list(map(statistics.median, times))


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
