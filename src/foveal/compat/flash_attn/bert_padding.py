"""`flash_attn.bert_padding`: from a padded batch to requests that lie end to end, and back.

These are PyTorch's indexing ops, so autograd differentiates them.
"""

import torch

from foveal.compat._arguments import check_axes
from foveal.runtime.checks import check_shape, check_tensor, check_type

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """The rows of `input` that `indices` names."""
    _check_indices("input", input, indices)
    return input.index_select(0, indices.to(input.device))


def index_first_axis_residual(
    input: torch.Tensor, indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those rows, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(
    values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int
) -> torch.Tensor:
    """So many rows of zeros, with `values` in those that `indices` names."""
    _check_indices("values", values, indices)
    rows = values.new_zeros((first_axis_dim, *values.shape[1:]))
    return rows.index_copy_(0, indices.to(values.device, torch.int64), values)


def pad_input(
    hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int
) -> torch.Tensor:
    """Undo `unpad_input`: `[T, ...]` as `[batch, seqlen, ...]`, with zeros for padding."""
    _check_indices("hidden_states", hidden_states, indices)
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: torch.Tensor,
    attention_mask: torch.Tensor,
    unused_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """The tokens of `hidden_states` `[B, S, ...]` at which either mask `[B, S]` is not zero.

    Returns:
        The tokens `[T, ...]`, their indices among the `B * S`, int32 `cu_seqlens` `[B + 1]`, the
        longest request's length, and int32 `[B]` counts of the tokens in `attention_mask` alone.
    """
    is_used = is_kept = _nonzero("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        is_kept = is_used | _nonzero("unused_mask", unused_mask, hidden_states)
    return *_unpadded(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """`unpad_input` without its last result, for rows that hold several requests each.

    A row of the mask `[B, S]` lists the lengths of its requests, and then zeros.
    """
    lengths = attention_mask_in_length
    is_request = _nonzero("attention_mask_in_length", lengths, hidden_states)
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _unpadded(hidden_states, is_kept, lengths[is_request])


def _check_indices(name: str, x: torch.Tensor, indices: torch.Tensor) -> None:
    check_type(name, x, torch.Tensor, "pass a tensor [rows, ...]")
    check_tensor("indices", indices, [torch.int64, torch.int32])
    check_axes("indices", indices, ("rows",))


def _nonzero(name: str, mask: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
    check_type("hidden_states", hidden_states, torch.Tensor, "pass a tensor [batch, seqlen, ...]")
    check_axes(name, mask, ("batch", "seqlen"))
    remedy = "give it an entry for each token of hidden_states"
    check_shape(name, mask, hidden_states.shape[:2], remedy=remedy)
    return mask != 0


def _unpadded(
    hidden_states: torch.Tensor, is_kept: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    indices = is_kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(lengths.int(), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max().item())
