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
