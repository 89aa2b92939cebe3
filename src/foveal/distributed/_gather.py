"""A decode's one exchange: every rank gets all ranks' partial results, and merges them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from foveal.distributed import _shared
from foveal.distributed._shared import Group, State
from foveal.ops.merge_states import merge_states


def over_ranks(
    attend: "partial[Any]",
    inputs: dict[str, Any],
    own: torch.Tensor,
    out: torch.Tensor | None,
    group: Group,
    backend: str | None,
) -> State:
    """`attend` is this rank's call, with these `inputs`, and `own` has room for its result."""

    def checked(**keywords: Any) -> Any:
        _shared.check_apart_from(out, inputs)
        return attend(**keywords)

    compute = partial(_exchange, checked, own, out, group, backend)
    return _shared.without_gradient(attend.func.__name__, compute, inputs, out)


def _exchange(
    attend: Callable[..., Any],
    own: torch.Tensor,
    out: torch.Tensor | None,
    group: Group,
    backend: str | None,
) -> State:
    """A packet has a row for each token: its output and its LSEs, as bytes."""
    tokens, heads, width = own.shape
    out_bytes, lse_bytes = 2 * heads * width, 4 * heads
    row_bytes = _shared.aligned(out_bytes + lse_bytes)
    packet = own.new_empty((tokens, row_bytes), dtype=torch.uint8)
    try:
        own, lse = attend(out=own, return_lse=True)
    except Exception:  # perhaps on this rank alone, so the others must not wait
        _gathered(packet.fill_(_shared.POISON), group)
        raise
    parts = own.flatten(1).view(torch.uint8), lse.view(torch.uint8)
    packets = _gathered(torch.cat([*parts, packet[:, out_bytes + lse_bytes :]], 1), group)
    outs = packets.view(own.dtype)[..., : heads * width].unflatten(2, (heads, width))
    lses = packets.view(torch.float32)[..., out_bytes // 4 : out_bytes // 4 + heads]
    if outs.shape[0] == 1:
        return (own if out is None else out).copy_(outs[0]), lses[0].contiguous()
    return _merged(outs, lses, out, backend)


def _gathered(packet: torch.Tensor, group: Group) -> torch.Tensor:
    """`[ranks, tokens, bytes]`."""
    ranks = dist.get_world_size(group)
    packets = packet.new_empty(ranks * packet.shape[0], packet.shape[1])
    if packet.numel() and not packet.is_meta:  # as under warm_up
        dist.all_gather_into_tensor(packets, packet, group)
    return packets.unflatten(0, (ranks, packet.shape[0]))


def _merged(
    outs: torch.Tensor, lses: torch.Tensor, out: torch.Tensor | None, backend: str | None
) -> State:
    """Over the first axis, by halves: launches and roundings grow with its size's logarithm."""
    count, half = outs.shape[0], outs.shape[0] // 2
    if count == 1:
        return outs[0], lses[0]
    if count % 2 or count == 2:
        others = _merged(outs[:-1], lses[:-1], None, backend)
        return merge_states(*others, outs[-1], lses[-1], out=out, backend=backend)
    halves = [x.flatten(0, 1) for x in (outs[:half], lses[:half], outs[half:], lses[half:])]
    outs, lses = [
        x.unflatten(0, (half, outs.shape[1])) for x in merge_states(*halves, backend=backend)
    ]
    return _merged(outs, lses, out, backend)
