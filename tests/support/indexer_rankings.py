"""Problems for the top-k, their layout in memory, and their answer by a threshold in float64."""

from dataclasses import dataclass

import torch

import foveal
from support.indexer_problems import WILD, assert_margin_untouched, framed
from support.indexer_variants import TopK
from support.machine import DEVICE


def best_columns(row, k, start, end):
    """List the columns above the k-th largest logit, and the first of those that equal it."""
    start = max(start, 0)
    scores = row[start : max(end, 0)].double()
    scores = torch.where(scores.isnan(), -torch.inf, scores)
    if len(scores) <= k:
        return list(range(start, start + len(scores)))
    threshold = scores.topk(k, sorted=False).values.min()
    above, equal = (x.nonzero()[:, 0] + start for x in (scores > threshold, scores == threshold))
    return sorted(above.tolist() + equal[: k - len(above)].tolist())


def best_indices(logits, k, starts, ends, table=None, page_size=None):
    """Int32 [row, k] on the CPU."""
    found, tables = [], None if table is None else table.tolist()
    for nth, (row, *span) in enumerate(zip(logits, starts.tolist(), ends.tolist(), strict=True)):
        best = best_columns(row, k, *span)
        if tables:
            pages = tables[nth // (len(logits) // len(tables))]
            best = [pages[at // page_size] * page_size + at % page_size for at in best]
        found.append(best + [-1] * (k - len(best)))
    return torch.tensor(found, dtype=torch.int32)


@dataclass
class Ranking:
    """The inputs of a top-k on the CPU."""

    variant: TopK
    logits: torch.Tensor
    starts: torch.Tensor
    ends: torch.Tensor
    table: torch.Tensor | None

    def lay_out(self, device=DEVICE, margin=True):
        """The arguments. What lies outside a row's range would win, or is NaN."""
        at = torch.arange(self.logits.shape[1])
        inside = (at >= self.starts[:, None]) & (at < self.ends[:, None])
        logits = self.logits.where(inside, torch.where(at % 3 == 2, torch.nan, torch.inf))
        logits, offset = logits.to(self.variant.dtype), self.variant.offset
        if margin:
            after = 16 - logits.shape[1] % 16
            logits = torch.nn.functional.pad(logits, (16 + offset, after), value=torch.inf)
            logits = logits.to(device)[:, 16 + offset : -after]
        given = {"logits": logits.to(device)}
        for name in self.variant.ranges.split():
            given[name] = getattr(self, name).to(device).repeat_interleave(2)[::2]
        if self.table is not None:
            table = self.table.T.contiguous().to(device).T
            given |= {"block_table": table, "page_size": self.variant.page_size}
        return given

    def expected(self, k):
        pages = self.table, self.variant.page_size
        return best_indices(self.logits, k, self.starts, self.ends, *pages)

    def new_out(self, k, device=DEVICE):
        return framed(len(self.logits), k, torch.int32, self.variant.offset, device)

    def check(self, k, backend, given=None):
        """Run the top-k, and assert that it is right and has overwritten nothing else."""
        frame, out = self.new_out(k)
        before = frame.clone()
        assert foveal.top_k(**given or self.lay_out(), count=k, out=out, backend=backend) is out
        wrong_rows = (out.cpu() != self.expected(k)).any(1).nonzero()[:, 0].tolist()
        assert wrong_rows == []
        assert_margin_untouched(frame, before, out)
        return out.cpu()


def ranking(variant, logits, spans=None, tokens=1):
    """Short rows are padded to the variant's columns, if it has ends that leave those out."""
    rows, columns = logits.shape
    spans = torch.as_tensor([(0, columns)] * rows if spans is None else spans, dtype=torch.int32)
    starts, ends = spans.T.contiguous()
    if "ends" not in variant.ranges:
        ends.fill_(columns)
    elif columns < variant.columns:
        logits = torch.nn.functional.pad(logits, (0, variant.columns - columns))
        ends.clamp_(max=columns)
    table = None
    if variant.page_size:
        first = torch.arange(0, logits.shape[1], variant.page_size)
        table = torch.randperm(rows // tokens * len(first)).view(-1, len(first))
        table = table.masked_fill(first >= ends.view(-1, tokens).amax(1, True), WILD).int()
    starts *= "starts" in variant.ranges
    return Ranking(variant, logits.to(variant.dtype), starts, ends, table)
