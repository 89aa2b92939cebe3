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
