"""The indexer's logits and the top-k in PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch

from foveal.ops.indexer import IndexerInputs, IndexerLogits, SelectKeys, TopK


def range_masks(starts: Any, ends: Any, columns: int, rows: int, device: Any) -> torch.Tensor:
    """Bool [row, column], in PyTorch."""
    column = torch.arange(columns, device=device).expand(rows, -1)
    inside = column >= (0 if starts is None else starts[:, None])
    return inside if ends is None else inside & (column < ends[:, None])


_MOST_PRODUCTS = 2**24  # at a time


def logits_of(x: IndexerInputs, columns: int) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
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


def chosen(logits: torch.Tensor, k: int, starts: Any, ends: Any) -> torch.Tensor:
    """Int64 [row, k]: ascending columns, and then -1."""
    rows, columns = logits.shape
    inside = range_masks(starts, ends, columns, rows, logits.device)
    scores = logits.float().masked_fill(logits.isnan(), -torch.inf) + 0.0
    order = scores.sort(descending=True, stable=True).indices
    order = order.gather(1, inside.gather(1, order).byte().sort(descending=True, stable=True)[1])
    best = order.masked_fill(~inside.gather(1, order), columns)[:, :k].sort().values
    best = best.masked_fill(best == columns, -1)
    return torch.nn.functional.pad(best, (0, k - best.shape[1]), value=-1)


def as_slots(columns: torch.Tensor, pages: torch.Tensor, page_size: int) -> torch.Tensor:
    """`pages` has a row of the block table for each row of `columns`."""
    pages = torch.nn.functional.pad(pages.long(), (0, 1))  # which -1 finds
    page = pages.gather(1, (columns // page_size) % pages.shape[1])
    return torch.where(columns < 0, -1, page * page_size + columns % page_size)


def indexer_logits(call: IndexerLogits) -> None:
    if call.fill:
        call.out.fill_(-torch.inf)
    for some, logits, inside in logits_of(call.inputs, call.keys):
        row, key = inside.nonzero().T
        column = inside.cumsum(1)[row, key] - 1 if call.is_packed else key
        fits = column < call.out.shape[1]
        call.out[some][row[fits], column[fits]] = logits[row, key][fits].to(call.out.dtype)


def top_k(x: TopK) -> None:
    found = chosen(x.logits, x.selected, x.starts, x.ends)
    if x.block_table is not None:
        pages = x.block_table.repeat_interleave(len(found) // max(len(x.block_table), 1), 0)
        found = as_slots(found, pages, x.page_size)
    x.out.copy_(found)


def select_keys(call: SelectKeys) -> None:
    x = call.inputs
    for some, logits, _ in logits_of(x, x.keys):
        starts = None if x.starts is None else x.starts[some]
        found = chosen(logits, call.selected, starts, x.ends[some])
        if x.block_table is not None:
            pages = x.block_table[some.start // x.tokens].expand(len(found), -1)
            found = as_slots(found, pages, x.page_size)
        call.out[some] = found
