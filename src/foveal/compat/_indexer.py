"""What the drop-ins for the indexer's logits share."""

from typing import Any

import torch

from foveal.compat._arguments import in_callers_words
from foveal.formats import HALF_DTYPES
from foveal.ops.indexer import INDEXER_LOGITS, IndexerInputs, IndexerLogits, new_logits
from foveal.runtime.checks import check_type


def widened(weights: Any) -> Any:
    """Copy 16-bit weights to float32. Leave anything else to the op's checks."""
    return weights.float() if getattr(weights, "dtype", None) in HALF_DTYPES else weights


def compute_logits(
    inputs: IndexerInputs,
    columns: int,
    dtype: torch.dtype,
    fill: bool,
    is_packed: bool,
    names: dict[str, str],
) -> torch.Tensor:
    with in_callers_words(names):
        out = new_logits(inputs.q, columns, dtype)
        return INDEXER_LOGITS(IndexerLogits(inputs, out, fill, is_packed), is_new=True)


def ragged_logits(
    inputs: tuple[Any, ...],
    names: dict[str, str],
    fill: bool,
    dtype: torch.dtype = torch.float32,
    packed_columns: int = 0,
) -> torch.Tensor:
    """`names` has the caller's word for each of q, k, its scales, weights, starts and ends."""
    for name, x in zip(names.values(), inputs, strict=True):
        check_type(name, x, torch.Tensor, "pass one")  # to the op, None would mean another form
    q, k, scale, weights, starts, ends = inputs
    if scale.shape[1:] == (1,):  # as when four bytes a key are viewed as float32
        scale = scale[:, 0]
    elif scale.ndim == 0 and k.shape[:1] == (1,):  # as when those are then squeezed
        scale = scale[None]
    columns = packed_columns or k.shape[:1].numel()
    operands = IndexerInputs(q, k, widened(weights), ends, k_scale=scale, starts=starts)
    return compute_logits(operands, columns, dtype, fill, packed_columns > 0, names)
