"""What calls of dense and sparse MLA do alike: allocate their results, and reach a back end."""

from collections.abc import Callable
from typing import Any

import torch

from foveal.cache.query import check_query_sizes
from foveal.formats import RANKS, ROPE
from foveal.mla import portable
from foveal.mla.operands import Operands
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.backends import gluon_guard
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.target import Target


def program(
    unpack: Callable[..., Operands], tensors: Tensors, backend: str, target: Target, *options: Any
) -> Program:
    x = unpack(tensors, *options)
    if backend == "hopper":
        with gluon_guard():
            from foveal.mla import hopper
        found = hopper.program(x, target)
    else:
        found = portable.program(x, target)
    return found if len(x.q) else Program(())


def _check_sizes(q: torch.Tensor) -> None:
    checks.check_limit("q", q.shape[2], RANKS[-1] + ROPE, "columns")
    check_query_sizes(q)


def new_results(
    q: torch.Tensor, q_scale: torch.Tensor | None, out: torch.Tensor | None, with_lse: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The output, unless the caller has one, and any LSE."""
    shape = q.shape
    tokens, heads, width = shape if len(shape) == 3 else (0, 0, 0)  # which the op refuses
    if out is None:  # `rank_of` is written out, which saves a call
        dtype = q.dtype if q_scale is None else torch.bfloat16
        out = new_tensor(q, (tokens, heads, width - width % RANKS[0]), dtype, _check_sizes)
    return out, new_tensor(q, (tokens, heads), torch.float32, _check_sizes) if with_lse else None
