"""The top-k in PyTorch: the specification."""

from typing import Any

import torch

from foveal.indexer.ranges import range_masks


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


def row_pages(table: torch.Tensor, rows: int) -> torch.Tensor:
    return table.repeat_interleave(rows // max(len(table), 1), 0)
