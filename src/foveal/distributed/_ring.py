"""Ring attention for sharded prompts: the queries stay, and the keys go round the ranks.

A prompt is cut into twice as many chunks as there are ranks. Each rank has an early chunk and its
mirror image among the late ones, so under a causal mask all ranks have equal work at each step.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Required, TypedDict, Unpack, overload

import torch
import torch.distributed as dist

from foveal.distributed import _shared
from foveal.distributed._shared import POISON, Group, State, aligned, place_in
from foveal.formats import FLOAT_DTYPES, FP8_DTYPES, Quantized, head_parts
from foveal.ops import flash
from foveal.ops.batch import MAX_KEYS
from foveal.ops.merge_states import merge_states
from foveal.runtime import checks

# A rank's keys, values and scales travel as one packet of bytes. Each part is a tensor or None,
# and the first three start with `[requests, tokens]`.
Parts = Sequence[Any]  # k, v, k_rope, the scale of k, the scale of v
_WITH_TOKENS = 3


def _places(like: Parts, tokens: int) -> tuple[list[Any], int]:
    """Each part's byte range and shape in a packet of `tokens` tokens, and the packet's size."""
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


def _new_packet(like: Parts, tokens: int) -> torch.Tensor:
    return like[0].new_empty(_places(like, tokens)[1], dtype=torch.uint8)


def _unpack(packet: torch.Tensor, like: Parts, tokens: int) -> Parts:
    """The parts of a packet, as views into it."""
    return [
        place and packet[place[0]].view(x.dtype).view(place[1])
        for x, place in zip(like, _places(like, tokens)[0], strict=True)
    ]


def _pack(parts: Parts, tokens: int, is_refused: bool) -> torch.Tensor:
    """Copy the parts into a packet. A rank whose inputs were refused sends NaN instead."""
    packet = _new_packet(parts, tokens)
    if is_refused:
        return packet.fill_(POISON)
    for room, x in zip(_unpack(packet, parts, tokens), parts, strict=True):
        if x is not None:
            room.copy_(x)
    return packet


def start_exchange(sent: torch.Tensor, received: torch.Tensor, group: Group) -> list[Any]:
    """Start sending to the next rank and receiving from the previous one.

    On a GPU, waiting for the returned transfers blocks only the stream, and not the host.
    """
    if sent.is_meta:  # tensors are on meta under warm_up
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


def _circulate(
    packet: torch.Tensor, like: Parts, counts: Sequence[int], group: Group
) -> Iterator[tuple[int, Parts]]:
    """Yield each rank with its parts, starting with this one. `counts` has each rank's tokens.

    While the caller works on one packet, the next is in flight.
    """
    source, ranks = place_in(group)
    for _ in range(ranks - 1):
        coming = _new_packet(like, counts[source - 1])
        transfers = start_exchange(packet, coming, group)
        yield source, _unpack(packet, like, counts[source])
        for transfer in transfers:
            transfer.wait()
        source, packet = (source - 1) % ranks, coming
    yield source, _unpack(packet, like, counts[source])


# The attention.

Heads = torch.Tensor | Quantized
_DTYPES = *FLOAT_DTYPES, *FP8_DTYPES


def _chunks(length: int, rank: int, ranks: int) -> tuple[range, range]:
    """The positions in a rank's early chunk and in its late one."""
    count = 2 * ranks
    early, late = (
        range(nth * length // count, (nth + 1) * length // count)
        for nth in (rank, count - 1 - rank)
    )
    return early, late


def positions(
    length: int, *, group: Group = None, device: torch.device | str | None = None
) -> torch.Tensor:
    """The positions, in ascending order and as int64, that this rank has of a prompt's tokens.

    With fewer tokens than twice the ranks, a rank may have none.
    """
    checks.check_count("length", length, 0, MAX_KEYS)
    chunks = _chunks(length, *_shared.place_in(group))
    return torch.cat([torch.arange(x.start, x.stop, device=device) for x in chunks])


class _Keywords(TypedDict, total=False):
    length: Required[int]
    group: Group
    k_rope: torch.Tensor | None
    softmax_scale: float | None
    causal: bool
    softcap: float | None
    sinks: torch.Tensor | None
    out: torch.Tensor | None
    backend: str | None


@overload
def flash_attention(
    q: Heads,
    k: Heads,
    v: Heads,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def flash_attention(
    q: Heads, k: Heads, v: Heads, *, return_lse: Literal[True], **keywords: Unpack[_Keywords]
) -> State: ...


def flash_attention(
    q: Heads,
    k: Heads,
    v: Heads,
    *,
    length: int,
    group: Group = None,
    k_rope: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | State:
    """`foveal.flash_attention` of prompts over themselves, for this rank's tokens. No gradient.

    Args:
        q, k, v, k_rope: `[requests, tokens, ...]`, with the tokens at `positions(length)`. Their
            dtypes and other sizes, and the shapes of FP8's scales, are the same on every rank.
        length: The tokens of each prompt, over all ranks.
        group: The ranks. Defaults to all.
        sinks: The same on every rank. They count once.

    The other arguments are as for `foveal.flash_attention`.
    """
    options = {"softmax_scale": softmax_scale, "softcap": softcap, "backend": backend}
    checks.check_count("length", length, 0, MAX_KEYS)
    checks.check_flag("causal", causal)
    checks.check_flag("return_lse", return_lse)
    rank, ranks = _shared.place_in(group)
    chunks = [_chunks(length, each, ranks) for each in range(ranks)]
    counts = [len(early) + len(late) for early, late in chunks]
    parts = _parts(k, v, k_rope)
    is_refused = any(x is not None and x.shape[1] != counts[rank] for x in parts[:3])
    packet = _pack([x if x is None else x.detach() for x in parts], counts[rank], is_refused)
    turns = _circulate(packet, parts, counts, group)
    inputs = _shared.data_of(q=q, k=k, v=v, k_rope=k_rope, sinks=sinks)

    def compute() -> State:
        try:
            result = _checked_result(q, parts, out, counts[rank], length)
            _shared.check_apart_from(out, inputs)
            earlies = [len(early) for early, _ in chunks] if causal else None
            total, lse = _attend(q, turns, earlies, sinks, result, options)
        except Exception:  # it may be only this rank's, so still pass on the others' packets
            for _ in turns:
                pass
            raise
        lse = _shared.with_whole_sinks(lse, sinks).contiguous() if return_lse else lse
        return result.copy_(total), lse

    found = _shared.without_gradient("flash_attention", compute, inputs, out)
    return found if return_lse else found[0]


def _parts(k: Heads, v: Heads, k_rope: torch.Tensor | None) -> Parts:
    """Split k and v into a packet's parts, with only the checks that packing needs."""
    (k, k_scale), (v, v_scale) = head_parts("k", k), head_parts("v", v)
    parts: dict[str, Any] = {
        "k": k,
        "v": v,
        "k_rope": k_rope,
        "k.scale": k_scale,
        "v.scale": v_scale,
    }
    checks.check_tensor("k", k, _DTYPES)
    for name, x in parts.items():
        if x is not None or name == "v":
            checks.check_tensor(name, x, _DTYPES, None if k.is_meta else k.device)
    remedy = "give it an axis of requests; prompts of several lengths need a call each"
    checks.check_shape("k", k, ["requests", "tokens", "kv_heads", "size"], remedy=remedy)
    checks.check_shape("v", v, [len(k), "tokens", k.shape[2], "size"], remedy="shape it like k")
    if k_rope is not None:
        remedy = "give each key one row, for all heads"
        checks.check_shape("k_rope", k_rope, [len(k), "tokens", "size"], remedy=remedy)
    return list(parts.values())


def _checked_result(
    q: Heads, parts: Parts, out: torch.Tensor | None, tokens: int, length: int
) -> torch.Tensor:
    data, _ = head_parts("q", q)
    checks.check_tensor("q", data, _DTYPES)
    checks.check_shape(
        "q", data, [len(parts[0]), "tokens", "heads", "size"], remedy="shape it like k"
    )
    for name, x in zip(("q", "k", "v", "k_rope"), (data, *parts), strict=False):
        if x is not None and x.shape[1] != tokens:
            raise ValueError(
                f"{name} has {x.shape[1]} tokens, but this rank has {tokens} of {length}; pass"
                f" {name}[:, foveal.distributed.positions({length})] of the whole"
            )
    shape, is_fp8 = (*data.shape[:3], parts[1].shape[3]), data.itemsize == 1
    if out is None:
        return data.new_empty(shape, dtype=torch.bfloat16 if is_fp8 else None)
    _shared.check_out(out, shape, FLOAT_DTYPES if is_fp8 else [data.dtype], data.device)
    return out


def _heads(data: torch.Tensor, scale: torch.Tensor | None, tokens: slice) -> Heads:
    return data[:, tokens] if scale is None else Quantized(data[:, tokens], scale)


def _attend(
    q: Heads,
    turns: Iterator[tuple[int, Parts]],
    earlies: list[int] | None,
    sinks: torch.Tensor | None,
    like: torch.Tensor,
    options: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output in float32, and the LSE.

    `earlies` has the length of each rank's early chunk, or is None without a causal mask.
    """
    requests, _, heads, _ = like.shape

    def state(parts: Parts, rows: slice, keys: slice, **mask: Any) -> tuple[Any, Any]:
        """Attend to one packet. The tokens come first, so that a merge can take a slice."""
        k, v, k_rope, k_scale, v_scale = parts
        out, lse = flash.flash_attention(
            _heads(*head_parts("q", q), rows), _heads(k, k_scale, keys), _heads(v, v_scale, keys),
            k_rope=k_rope if k_rope is None else k_rope[:, keys],
            out=like.new_empty(like[:, rows].shape), return_lse=True, **mask, **options,
        )  # fmt: skip
        out = out.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
        return out.flatten(1, 2), lse.transpose(0, 1).flatten(1, 2)

    every, (rank, own) = slice(None), next(turns)
    sinks = sinks if sinks is None else _shared.finite_sinks(sinks)
    total, lse = state(own, every, every, causal=earlies is not None, sinks=sinks)
    for source, parts in turns:
        rows = keys = every
        if earlies and source < rank:  # its late chunk comes after both of this rank's
            keys = slice(earlies[source])
        elif earlies:  # both of its chunks come between this rank's
            rows = slice(earlies[rank], None)
        if total[rows].numel() and parts[0][:, keys].numel():
            some, more = total[rows], state(parts, rows, keys, causal=False)
            merged = merge_states(some, lse[rows], *more, out=some, backend=options["backend"])
            lse[rows] = merged[1]
    total, lse = (x.unflatten(1, (requests, heads)).transpose(0, 1) for x in (total, lse))
    return total, lse
