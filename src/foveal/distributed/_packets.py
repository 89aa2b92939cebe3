"""A rank's keys, values and scales as one run of bytes, and its way round the ring."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from foveal.distributed._shared import POISON, Group, aligned, place_in

# Tensors or None. The first three have an axis of tokens after that of the requests.
Parts = Sequence[Any]  # k, v, k_rope, the scale of k, the scale of v
_WITH_TOKENS = 3


def _places(like: Parts, tokens: int) -> tuple[list[Any], int]:
    """Each part's bytes and shape in the packet of so many tokens, and the packet's size."""
    places: list[Any] = []
    start = 0
    for nth, x in enumerate(like):
        if x is None:
            places.append(None)
            continue
        shape = (x.shape[0], tokens, *x.shape[2:]) if nth < _WITH_TOKENS else x.shape
        stop = start + math.prod(shape) * x.itemsize
        places.append((slice(start, stop), shape))
        start = aligned(stop)
    return places, max(start, aligned(1))  # so that every rank takes part in every exchange


def new_packet(like: Parts, tokens: int) -> torch.Tensor:
    return like[0].new_empty(_places(like, tokens)[1], dtype=torch.uint8)


def unpack(packet: torch.Tensor, like: Parts, tokens: int) -> Parts:
    """Views."""
    return [
        place and packet[place[0]].view(x.dtype).view(place[1])
        for x, place in zip(like, _places(like, tokens)[0], strict=True)
    ]


def pack(parts: Parts, tokens: int, is_refused: bool) -> torch.Tensor:
    packet = new_packet(parts, tokens)
    if is_refused:
        return packet.fill_(POISON)
    for room, x in zip(unpack(packet, parts, tokens), parts, strict=True):
        if x is not None:
            room.copy_(x)
    return packet


def start_exchange(sent: torch.Tensor, received: torch.Tensor, group: Group) -> list[Any]:
    """To the next rank, and from the previous one. On a GPU, a wait holds only the stream."""
    if sent.is_meta:  # as under warm_up
        return []
    if sent.is_cuda and dist.get_backend(group) == "gloo":
        raise ValueError(f"k is on {sent.device}, from where gloo cannot send; pass an NCCL group")
    rank, ranks = place_in(group)
    return dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, sent, group=group, group_peer=(rank + 1) % ranks),
            dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % ranks),
        ]
    )


def circulate(
    packet: torch.Tensor, like: Parts, counts: Sequence[int], group: Group
) -> Iterator[tuple[int, Parts]]:
    """Each rank and its parts, this one first. While the caller has one, the next is on its way.

    `counts` are the ranks' tokens.
    """
    source, ranks = place_in(group)
    for _ in range(ranks - 1):
        coming = new_packet(like, counts[source - 1])
        transfers = start_exchange(packet, coming, group)
        yield source, unpack(packet, like, counts[source])
        for transfer in transfers:
            transfer.wait()
        source, packet = (source - 1) % ranks, coming
    yield source, unpack(packet, like, counts[source])
