"""Packed sequences that a mask does not show, since transformers tells only the layers of them."""

from dataclasses import replace
from typing import Any

import torch

from foveal.integrations.transformers._forms import may_read
from foveal.integrations.transformers._mask import Mask

_UNREADABLE = (
    "position_ids start again, which Foveal cannot read inside torch.compile or a CUDA graph; pass"
    " cu_seq_lens_q and cu_seq_lens_k too"
)


def packed(mask: Mask, keywords: dict[str, Any]) -> Mask:
    """With the sequences of a layer's `cu_seq_lens_q`, or else of its `position_ids`."""
    offsets, key_offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if offsets is not None:
        _check_offsets(mask, offsets, key_offsets)
        return _divided(mask, offsets, key_offsets)
    if key_offsets is not None:
        raise ValueError("cu_seq_lens_k is given, but cu_seq_lens_q is None; pass both")
    positions, (rows, _, tokens, _) = keywords.get("position_ids"), mask.shape
    if not (isinstance(positions, torch.Tensor) and mask.causal and tokens > 1):
        return mask
    if positions.shape not in ((1, tokens), (rows, tokens)) or mask.device.type == "meta":
        return mask  # positions of several axes, as in M-RoPE, also go back within an image
    if torch.compiler.is_compiling():
        return _by_positions(mask, positions) or mask
    return mask.once("positions", lambda: _by_positions(mask, positions)) or mask


def _check_offsets(mask: Mask, offsets: torch.Tensor, key_offsets: torch.Tensor | None) -> None:
    if mask.shape[0] != 1:  # only their values could tell one row's offsets from all rows'
        raise ValueError(
            f"cu_seq_lens_q is given for a batch of {mask.shape[0]} rows; pack all the"
            " sequences into one row, as DataCollatorWithFlattening does"
        )
    if key_offsets is not None and key_offsets.shape != offsets.shape:
        raise ValueError(
            f"cu_seq_lens_k has shape {list(key_offsets.shape)}, and cu_seq_lens_q"
            f" {list(offsets.shape)}; pass the same offsets as both"
        )
    if mask.keep is not None or not mask.is_prompt:
        raise ValueError(
            "cu_seq_lens_q is given with padding, or with keys in the cache; leave it out, or"
            " pass packed sequences alone"
        )


def _divided(mask: Mask, offsets: torch.Tensor, key_offsets: torch.Tensor | None = None) -> Mask:
    """The mask's own divisions, such as those of chunked attention, remain."""

    def joined(more: torch.Tensor) -> torch.Tensor:
        more = more.clamp(-1, 2**31 - 1).to(mask.device, torch.int32)  # bad ones stay bad
        return more if mask.offsets is None else torch.cat([mask.offsets, more]).sort().values

    of_keys = None if key_offsets is None else joined(key_offsets)
    return replace(mask, offsets=joined(offsets), key_offsets=of_keys, spans=None, _made={})


def _by_positions(mask: Mask, positions: torch.Tensor) -> Mask | None:
    """None if the mask already shows every sequence."""
    rows, columns = mask.shape[0], mask.columns()
    positions = positions.to(mask.device).expand(rows, -1)
    real = None if mask.real is None else mask.real.to(mask.device)[:, columns]
    begins = _restarts(positions, real)
    row_starts = torch.arange(rows + 1, device=mask.device) * mask.width
    keys = row_starts[:-1, None] + columns[1:]
    if mask.offsets is not None:
        begins = begins & ~torch.isin(keys, mask.offsets)
    if not may_read(mask.device):
        torch._assert_async(~begins.any(), _UNREADABLE)
        return None
    starts = keys[begins]
    return _divided(mask, torch.cat([row_starts, starts]).sort().values) if len(starts) else None


def _restarts(positions: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    """For each token but a row's first: it follows a real token, and is at 0 or before that one."""
    own = positions[:, 1:]
    if real is None:
        return (own == 0) | (own < positions[:, :-1])
    column = torch.arange(positions.shape[1], device=positions.device)
    previous = torch.where(real, column, -1).cummax(1).values[:, :-1]
    goes_back = (own == 0) | (own < positions.gather(1, previous.clamp_min(0)))
    return real[:, 1:] & (previous >= 0) & goes_back
