"""CUDA graphs, for tests that replay them on other problems."""

import torch


def capture(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def refill(arguments, others):
    """Copy the tensors of `others`, which may be smaller, into the corners of `arguments`."""
    for old, new in zip(arguments.tensors(), others.tensors(), strict=True):
        old[tuple(map(slice, new.shape))].copy_(new)


def assert_chain_needs_no_wait(chain):
    """`chain(between)` makes calls that each read the last one's result, and returns them all."""
    expected = chain(torch.cuda.synchronize)
    graph, result = capture(lambda: chain(lambda: None))
    for _ in range(10):
        graph.replay()
        assert torch.equal(result, expected)


def misses_on_streams(calls, expected, replays):
    """For each call, how many elements of its `out` ever differ while all are replayed at once."""
    misses = torch.zeros(len(calls), dtype=torch.int64, device=expected[0][0].device)

    def step(nth):
        calls[nth]()  # two calls back to back
        out, _ = calls[nth]()
        misses[nth] += (out != expected[nth][0]).sum()

    graphs = [capture(lambda nth=nth: step(nth))[0] for nth in range(len(calls))]
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for _ in range(replays):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    return misses.tolist()
