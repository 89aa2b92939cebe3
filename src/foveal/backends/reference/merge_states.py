"""`merge_states` in PyTorch."""

import torch

from foveal.ops.merge_states import MergeStates


def merge_states(x: MergeStates) -> None:
    values = torch.stack([x.out_a, x.out_b]).double()
    lses = torch.stack([x.lse_a, x.lse_b]).double()
    is_empty = lses.isinf()
    lses = lses.masked_fill(is_empty, -torch.inf)
    weighted = values * lses.softmax(0).unsqueeze(-1)
    x.out.copy_(weighted.masked_fill(is_empty.unsqueeze(-1), 0.0).sum(0))
    x.lse.copy_(lses.logsumexp(0))
