"""The indexer's logits and the top-k in PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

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
    return pad(best, (0, k - best.shape[1]), value=-1)


def _as_slots(columns: torch.Tensor, pages: torch.Tensor, page_size: int) -> torch.Tensor:
    """Translate columns into slots. `pages` is their request's row of the block table."""
    pages = pad(pages.long(), (0, 1))  # A column of -1 reads the padding.
    page = pages[(columns // page_size) % len(pages)]
    return torch.where(columns < 0, -1, page * page_size + columns % page_size)


def _from_starts(columns: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    return torch.where(columns < 0, -1, columns - starts.clamp_min(0)[:, None])


def _block_logits(
    x: IndexerInputs, rows: slice, logits: torch.Tensor, inside: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits of some rows' blocks, and each one's key, or -1."""
    assert x.blocks is not None
    keys = x.blocks[rows, :, None].long() * x.block_size
    keys = (keys + torch.arange(x.block_size, device=keys.device)).flatten(1)
    start = 0 if x.starts is None else x.starts[rows, None].clamp(0, x.keys)
    keys = torch.where(keys < 0, x.keys, keys + start).clamp_max(x.keys)
    is_live = pad(inside, (0, 1)).gather(1, keys)
    return pad(logits, (0, 1)).gather(1, keys).where(is_live, -torch.inf), keys.where(is_live, -1)


def _block_scores(x: TopK) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the score of each row's blocks, and which of them it has."""
    inside = _in_range(x.logits, x.starts, x.ends)
    logits = x.logits.float().nan_to_num(-torch.inf, neginf=-torch.inf).where(inside, -torch.inf)
    block, count = (inside.cumsum(1) - 1).clamp_min(0) // x.block_size, inside.sum(1, True)
    scores = torch.full_like(logits, -torch.inf).scatter_reduce(1, block, logits, "amax")
    nth, last = torch.arange(logits.shape[1], device=logits.device), (count - 1) // x.block_size
    return scores.masked_fill(nth == last, torch.inf), nth <= last


def indexer_logits(call: IndexerLogits) -> None:
    if call.fill:
        call.out.fill_(-torch.inf)
    for _, rows, logits, inside in _logits_of(call.inputs, call.keys):
        if call.inputs.blocks is not None:
            call.out[rows] = _block_logits(call.inputs, rows, logits, inside)[0]
            continue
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
            slots = _as_slots(columns[rows], x.block_table[request], x.page_size)
            found[rows] = columns[rows] if x.positions else slots
    elif x.positions and x.starts is not None:
        found = _from_starts(found, x.starts)
    x.out.copy_(found)


def top_blocks(x: TopK) -> None:
    scores, inside = _block_scores(x)
    x.out.copy_(_top_columns(scores, x.selected, inside))


def select_keys(call: SelectKeys) -> None:
    x = call.inputs
    call.out.fill_(-1)
    for request, rows, logits, inside in _logits_of(x, x.keys):
        if x.blocks is None:
            found = _top_columns(logits, call.selected, inside)
        else:
            logits, keys = _block_logits(x, rows, logits, inside)
            best = _top_columns(logits, call.selected, keys >= -1)
            found = pad(keys, (1, 0), value=-1).gather(1, best + 1)
        if x.block_table is not None and not call.positions:
            found = _as_slots(found, x.block_table[request], x.page_size)
        elif x.block_table is None and call.positions and x.starts is not None:
            found = _from_starts(found, x.starts[rows])
        call.out[rows] = found
