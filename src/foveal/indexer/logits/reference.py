"""The indexer's logits in PyTorch: the specification."""

from collections.abc import Iterator

import torch

from foveal.indexer.logits.operands import Operands
from foveal.indexer.ranges import range_masks

_MOST_PRODUCTS = 2**24  # at a time


def logits_of(x: Operands, columns: int) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """For some rows at a time: which they are, their float64 logits, and which are in range."""
    (codes, scales), device = x.pages(), x.q.device
    step = max(_MOST_PRODUCTS // (x.q.shape[1] * max(columns, 1)), 1)
    for own in range(0, len(x.q), max(x.tokens, 1)):
        pages = torch.arange(len(codes), device=device)
        if x.block_table is not None:  # entries that no row reads may be anything
            pages = x.block_table[own // x.tokens].long().clamp(0, len(codes) - 1)
        if not len(codes):
            pages = pages[:0]
        keys = codes.view(torch.uint8)[pages].flatten(0, 1)[:columns].view(codes.dtype).double()
        for first in range(own, own + x.tokens, step):
            rows = slice(first, min(first + step, own + x.tokens))
            products = (x.q[rows].double() @ keys.T).relu() * x.weights[rows].double()[..., None]
            found = products.sum(1) * scales[pages].flatten()[:columns].double()
            starts = None if x.starts is None else x.starts[rows]
            inside = range_masks(starts, x.ends[rows], len(keys), len(found), device)
            yield rows, found, inside
