"""The indexer's logits and the top-k in PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch

from foveal.ops.indexer import IndexerInputs, IndexerLogits, SelectKeys, TopK

_MAX_PRODUCTS = 2**24  # Rows go in slices with at most this many products, which bounds the memory.


def _in_range(logits: torch.Tensor, starts: Any, ends: Any) -> torch.Tensor:
    """Return a [row, column] mask of the columns within each row's range."""
    column = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    inside = column >= (0 if starts is None else starts[:, None])
    return inside if ends is None else inside & (column < ends[:, None])


def _logits_of(
    x: IndexerInputs, columns: int
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Yield slices of the rows, each with its float64 logits and the mask of those in range."""
    (codes, scales), device = x.pages(), x.q.device
    step = max(_MAX_PRODUCTS // (x.q.shape[1] * max(columns, 1)), 1)
    for own in range(0, len(x.q), max(x.tokens, 1)):
        pages = torch.arange(len(codes), device=device)
        if x.block_table is not None:  # Entries that no row reads may be anything.
            pages = x.block_table[own // x.tokens].long().clamp(0, len(codes) - 1)
        if not len(codes):
            pages = pages[:0]
        keys = codes.view(torch.uint8)[pages].flatten(0, 1)[:columns].view(codes.dtype).double()
        for first in range(own, own + x.tokens, step):
            rows = slice(first, min(first + step, own + x.tokens))
            products = (x.q[rows].double() @ keys.T).relu() * x.weights[rows].double()[..., None]
            found = products.sum(1) * scales[pages].flatten()[:columns].double()
            starts = None if x.starts is None else x.starts[rows]
            yield rows, found, _in_range(found, starts, x.ends[rows])


def _top_columns(logits: torch.Tensor, k: int, inside: torch.Tensor) -> torch.Tensor:
    """Return int64 [row, k]: the selected columns in ascending order, and then -1."""
    columns = logits.shape[1]
    scores = logits.float().masked_fill(logits.isnan(), -torch.inf) + 0.0
    order = scores.sort(descending=True, stable=True).indices
    order = order.gather(1, inside.gather(1, order).byte().sort(descending=True, stable=True)[1])
    best = order.masked_fill(~inside.gather(1, order), columns)[:, :k].sort().values
    best = best.masked_fill(best == columns, -1)
    return torch.nn.functional.pad(best, (0, k - best.shape[1]), value=-1)


def _as_slots(columns: torch.Tensor, pages: torch.Tensor, page_size: int) -> torch.Tensor:
    """Translate columns into slots. `pages` has a row of the block table for each row of them."""
    pages = torch.nn.functional.pad(pages.long(), (0, 1))  # A column of -1 reads the padding.
    page = pages.gather(1, (columns // page_size) % pages.shape[1])
    return torch.where(columns < 0, -1, page * page_size + columns % page_size)


def indexer_logits(call: IndexerLogits) -> None:
    if call.fill:
        call.out.fill_(-torch.inf)
    for rows, logits, inside in _logits_of(call.inputs, call.keys):
        row, key = inside.nonzero().T
        column = inside.cumsum(1)[row, key] - 1 if call.is_packed else key
        fits = column < call.out.shape[1]
        call.out[rows][row[fits], column[fits]] = logits[row, key][fits].to(call.out.dtype)


def top_k(x: TopK) -> None:
    found = _top_columns(x.logits, x.selected, _in_range(x.logits, x.starts, x.ends))
    if x.block_table is not None:
        pages = x.block_table.repeat_interleave(len(found) // max(len(x.block_table), 1), 0)
        found = _as_slots(found, pages, x.page_size)
    x.out.copy_(found)


def select_keys(call: SelectKeys) -> None:
    x = call.inputs
    for rows, logits, inside in _logits_of(x, x.keys):
        found = _top_columns(logits, call.selected, inside)
        if x.block_table is not None:
            pages = x.block_table[rows.start // x.tokens].expand(len(found), -1)
            found = _as_slots(found, pages, x.page_size)
        call.out[rows] = found
