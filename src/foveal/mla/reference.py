"""MLA decode in PyTorch: the specification. It reads the index tensors on the host."""

from collections.abc import Sequence

import torch

from foveal._runtime.runners import Tensors
from foveal.mla.operands import RANK, Operands, check_contents, unpack


def attend(x: Operands, softmax_scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp in float64."""
    q = x.q.double() if x.q_scale is None else x.q.double() * x.q_scale.double().reshape(())
    out, lse = q.new_zeros(*q.shape[:2], RANK.value), q.new_full(q.shape[:2], -torch.inf)
    for rows, pages, length in x.batch.requests(page_size=x.kv.shape[1]):
        codes = x.kv.view(torch.uint8)[pages].flatten(0, 1)[:length]
        keys = codes.view(x.kv.dtype).double() * x.kv_scale.double().reshape(())
        scores = q[rows] @ keys.T * softmax_scale
        out[rows] = scores.softmax(-1) @ keys[:, : RANK.value]
        lse[rows] = scores.logsumexp(-1)
    return out, lse


def decode(tensors: Tensors, scalars: Sequence[float]) -> None:
    check_contents(tensors)  # what kernels trust must not pass here by luck
    x = unpack(tensors)
    out, lse = attend(x, *scalars)
    x.out.copy_(out)
    if x.lse is not None:
        x.lse.copy_(lse)
