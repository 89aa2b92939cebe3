"""The indexer's logits and the top-k in PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch

from foveal.ops.indexer import IndexerInputs, IndexerLogits, SelectKeys, TopK, requests_of_rows

_MAX_PRODUCTS = 2**24  # Rows go in slices with at most this many products, which bounds the memory.


def _in_range(logits: torch.Tensor, starts: Any, ends: Any) -> torch.Tensor:
    """Return a [row, column] mask of the columns within each row's range."""
    column = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    inside = column >= (0 if starts is None else starts[:, None])
    return inside if ends is None else inside & (column < ends[:, None])


def _requests(x: IndexerInputs | TopK, rows: int) -> Iterator[tuple[int, range]]:
    """Yield each request that has rows, with those."""
    requests, counts = requests_of_rows(x, rows).unique_consecutive(return_counts=True)
    spans = zip(requests.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
    return ((request, range(end - count, end)) for request, count, end in spans if request >= 0)


def _logits_of(
    x: IndexerInputs, columns: int
) -> Iterator[tuple[int, slice, torch.Tensor, torch.Tensor]]:
    """Yield a request, some of its rows, their float64 logits and the mask of those in range."""
    (codes, scales), device = x.pages(), x.q.device
    step = max(_MAX_PRODUCTS // (x.q.shape[1] * max(columns, 1)), 1)
    for request, own in _requests(x, len(x.q)):
        pages = torch.arange(len(codes), device=device)
        if x.block_table is not None:  # Entries that no row reads may be anything.
            pages = x.block_table[request].long().clamp(0, len(codes) - 1)
        if not len(codes):
            pages = pages[:0]
        keys = codes.view(torch.uint8)[pages].flatten(0, 1)[:columns].view(codes.dtype).double()
        for first in own[::step]:
            rows = slice(first, min(first + step, own.stop))
            products = (x.q[rows].double() @ keys.T).relu() * x.weights[rows].double()[..., None]
            found = products.sum(1) * scales[pages].flatten()[:columns].double()
            starts = None if x.starts is None else x.starts[rows]
            yield request, rows, found, _in_range(found, starts, x.ends[rows])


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
    """Translate columns into slots. `pages` is their request's row of the block table."""
    pages = torch.nn.functional.pad(pages.long(), (0, 1))  # A column of -1 reads the padding.
    page = pages[(columns // page_size) % len(pages)]
    return torch.where(columns < 0, -1, page * page_size + columns % page_size)


def indexer_logits(call: IndexerLogits) -> None:
    if call.fill:
        call.out.fill_(-torch.inf)
    for _, rows, logits, inside in _logits_of(call.inputs, call.keys):
        row, key = inside.nonzero().T
        column = inside.cumsum(1)[row, key] - 1 if call.is_packed else key
        fits = column < call.out.shape[1]
        call.out[rows][row[fits], column[fits]] = logits[row, key][fits].to(call.out.dtype)


def top_k(x: TopK) -> None:
    found = _top_columns(x.logits, x.selected, _in_range(x.logits, x.starts, x.ends))
    if x.block_table is not None:
        columns, found = found, torch.full_like(found, -1)
        for request, own in _requests(x, len(found)):
            rows = slice(own.start, own.stop)
            found[rows] = _as_slots(columns[rows], x.block_table[request], x.page_size)
    x.out.copy_(found)


def select_keys(call: SelectKeys) -> None:
    x = call.inputs
    call.out.fill_(-1)
    for request, rows, logits, inside in _logits_of(x, x.keys):
        found = _top_columns(logits, call.selected, inside)
        if x.block_table is not None:
            found = _as_slots(found, x.block_table[request], x.page_size)
        call.out[rows] = found
