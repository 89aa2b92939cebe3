"""`flash_attn.ops.triton.rotary`. It is made of PyTorch's ops, so autograd differentiates it."""

from typing import Any

import torch

from foveal.backends.reference.append import rotate_reference
from foveal.compat._alarms import OFFSETS, Alarm, Owners, owners_of, raise_earlier
from foveal.compat._arguments import as_bool, as_number, check_axes, is_int, is_surely, overwrite
from foveal.compat._flash import DENSE, RAGGED, check_max_seqlen
from foveal.formats import FLOAT_DTYPES
from foveal.ops.append import check_tables
from foveal.runtime import checks

__all__ = ["apply_rotary"]

_INDEX_DTYPES = torch.int32, torch.int64
_NAME = "compat.flash_attn.ops.triton.rotary.apply_rotary"
_BAD_RANGES = Alarm(_NAME, "cu_seqlens", OFFSETS)
_BAD_POSITIONS = Alarm(_NAME, "seqlen_offsets", "token {} has no row of cos; pass longer tables")


def apply_rotary(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    seqlen_offsets: int | torch.Tensor = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> torch.Tensor:
    """Rotate the first `2 * pairs` columns of `x` in float32, and round once.

    Args:
        x: `[B, S, H, D]`, or `[T, H, D]` with `cu_seqlens` `[B + 1]`.
        cos, sin: `[positions, pairs]`.
        seqlen_offsets: The position of each request's first token: an int, or `[B]`.
        max_seqlen: If it is an int, the tables are checked against it.
        interleaved: Whether a pair is two neighbours, or a column of each half.
        conjugate: Rotate the other way.

    Returns:
        A tensor like `x`. A token that belongs to no request is unchanged.
    """
    raise_earlier()
    check_axes("x", x, DENSE if cu_seqlens is None else RAGGED)
    checks.check_tensor("x", x, FLOAT_DTYPES)
    check_tables(cos, sin, x.device, x.shape[-1])
    interleaved, conjugate = as_bool("interleaved", interleaved), as_bool("conjugate", conjugate)
    if inplace := as_bool("inplace", inplace):
        checks.check_output("x", x, FLOAT_DTYPES, x.device)
    if cu_seqlens is None:
        offsets = _offsets(seqlen_offsets, x.shape[0], x.shape[1], cos)
        positions = torch.arange(x.shape[1], device=x.device)
        positions = positions + (offsets if is_int(offsets) else offsets[:, None])
    else:
        positions, owners = _ragged_positions(x, seqlen_offsets, cu_seqlens, max_seqlen, cos)
    rows = positions.clamp(0, cos.shape[0] - 1)
    turned = rotate_reference(x, cos, -sin if conjugate else sin, rows, interleaved).to(x.dtype)
    if cu_seqlens is not None:
        is_bad = _BAD_POSITIONS((rows != positions) & owners.has_request & ~owners.is_bad)
        turned = turned.masked_fill((is_bad | owners.is_bad)[:, None, None], torch.nan)
        turned = turned.where(owners.has_request[:, None, None], x)
    elif not is_int(seqlen_offsets):  # which the host has not checked
        turned = turned.masked_fill(_BAD_POSITIONS(rows != positions)[..., None, None], torch.nan)
    return overwrite(x, turned) if inplace else turned


def _offsets(offsets: Any, requests: int, longest: Any, cos: torch.Tensor) -> Any:
    """`seqlen_offsets`, after all the checks that need no device memory."""
    least = 0
    if isinstance(offsets, torch.Tensor):
        checks.check_tensor("seqlen_offsets", offsets, _INDEX_DTYPES, cos.device)
        remedy = "give one for each request, or an int"
        checks.check_shape("seqlen_offsets", offsets, [requests], remedy=remedy)
    else:
        least = offsets = as_number(offsets)
        if not is_int(offsets) or is_surely(offsets < 0):
            raise ValueError(f"seqlen_offsets is {offsets!r}; pass an int from 0 up, or a tensor")
    needed = least + (longest if is_int(longest) else 1)
    if is_surely(needed > cos.shape[0]):
        raise ValueError(
            f"cos has {len(cos)} rows, but the tokens and seqlen_offsets need {needed}; pass a row"
            " for each position"
        )
    return offsets


def _ragged_positions(
    x: torch.Tensor, offsets: Any, cu_seqlens: torch.Tensor, max_seqlen: Any, cos: torch.Tensor
) -> tuple[torch.Tensor, Owners]:
    checks.check_tensor("cu_seqlens", cu_seqlens, _INDEX_DTYPES, x.device)
    check_axes("cu_seqlens", cu_seqlens, ("requests + 1",))
    if (requests := cu_seqlens.shape[0] - 1) < 0:
        raise ValueError("cu_seqlens has shape [0]; an empty batch has cu_seqlens = [0]")
    if max_seqlen is not None:
        check_max_seqlen("max_seqlen", max_seqlen)
    offsets = _offsets(offsets, requests, max_seqlen, cos)
    token = torch.arange(x.shape[0], device=x.device)
    if not requests:
        return token, Owners(token, token < 0, token < 0)
    owners = owners_of(cu_seqlens, x.shape[0], _BAD_RANGES)
    first = offsets if is_int(offsets) else offsets[owners.request]
    return token - cu_seqlens[owners.request] + first, owners
