"""The choice of a kernel for the indexer's logits."""

import torch

from foveal.indexer.logits import portable
from foveal.indexer.logits.inputs import Logits
from foveal.indexer.logits.operands import LEAST_FP8_HEADS, Operands, has_few_heads, inputs_of
from foveal.indexer.ranges import MAX_PROGRAMS, Ranges
from foveal.runtime import checks
from foveal.runtime.arguments import is_vectorizable
from foveal.runtime.backends import gluon_guard
from foveal.runtime.launch import Launch
from foveal.runtime.target import Target

_LEAST_BLOCK = 16  # rows over the same keys, below which each goes alone


def _suits_hopper(x: Operands) -> bool:
    is_aligned = is_vectorizable(x.q) and is_vectorizable(x.k)
    has_kernel = has_few_heads(x) or x.q.shape[1] >= LEAST_FP8_HEADS
    return x.block_table is None and x.q.dtype == torch.float8_e4m3fn and is_aligned and has_kernel


def logits_launch(
    x: Operands, ranges: Ranges, logits: Logits, backend: str, target: Target
) -> Launch:
    """For some rows. The kernel depends on the whole call alone, and so do the logits' bits."""
    inputs = inputs_of(x, target)
    if x.tokens < _LEAST_BLOCK:
        return portable.row_launch(inputs, ranges, logits, target)
    if backend == "hopper" and _suits_hopper(x):
        with gluon_guard():
            from foveal.indexer.logits import hopper
        launch = hopper.block_launch(x, inputs, ranges, logits, target)
    else:
        launch = portable.block_launch(inputs, ranges, logits, target)
    checks.check_limit("the call", launch.programs, MAX_PROGRAMS, "tiles of logits")
    return launch


def audit_launches(x: Operands, ranges: Ranges, logits: Logits, target: Target) -> list[Launch]:
    """What must follow `logits_launch` for rows that meet a bad page to be NaN."""
    if x.block_table is None or x.tokens < _LEAST_BLOCK:
        return []
    return [portable.audit_launch(inputs_of(x, target), ranges, logits)]
