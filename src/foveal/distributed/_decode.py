"""Attention over a sharded cache. Each rank attends to its own keys, and merges all results."""

from functools import partial
from typing import Any, Literal, Required, TypedDict, Unpack, overload

import torch
import torch.distributed as dist

from foveal.distributed import _shared
from foveal.distributed._shared import Group, State
from foveal.formats import HALF_DTYPES, Quantized, head_parts, rank_of
from foveal.ops import mla, paged
from foveal.ops.attention import (
    check_query_sizes,
    check_query_type,
    check_slopes_and_sinks,
    check_tree_mask,
)
from foveal.ops.batch import Batch, Indices, check_batch
from foveal.ops.merge_states import merge_states
from foveal.runtime import checks

Cache = torch.Tensor | Quantized


class _Keywords(TypedDict, total=False):
    group: Group
    tail_rank: int | None
    causal: bool
    tree_mask: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor | None
    backend: str | None


class _MlaKeywords(_Keywords, total=False):
    softmax_scale: Required[float]
    q_rope: torch.Tensor | None
    kv_rope: torch.Tensor | None


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: Cache,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_MlaKeywords],
) -> torch.Tensor: ...


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: Cache,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_MlaKeywords],
) -> State: ...


def mla_decode(
    q: torch.Tensor | Quantized,
    kv: Cache,
    batch: Batch,
    *,
    softmax_scale: float,
    group: Group = None,
    tail_rank: int | None = None,
    q_rope: torch.Tensor | None = None,
    kv_rope: torch.Tensor | None = None,
    causal: bool = True,
    tree_mask: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | State:
    """`foveal.mla_decode` over the keys of all ranks. Every rank gets the whole result.

    Args:
        q: The same on every rank.
        kv, batch: This rank's keys of each request, which may be any of them or none. The requests
            and their tokens are the same on every rank.
        group: The ranks. Defaults to all.
        tail_rank: The rank in the group whose keys of each request end with those of its query
            tokens. A `tree_mask` needs it, and so does `causal` unless the shapes show that each
            request has one token.

    The other arguments are as for `foveal.mla_decode`.
    """
    checks.check_flag("return_lse", return_lse)
    data = _query(q)
    own = _own_result(data, rank_of(data.shape[2]), torch.bfloat16, out)
    mask = _own_mask(data, batch, causal, tree_mask, tail_rank, group)
    attend = partial(
        mla.mla_decode, q, kv, batch, softmax_scale=softmax_scale, q_rope=q_rope, kv_rope=kv_rope,
        batch_invariant=batch_invariant, backend=backend, **mask,
    )  # fmt: skip
    inputs = _shared.data_of(q=q, q_rope=q_rope, kv=kv, kv_rope=kv_rope)
    found = _over_ranks(attend, inputs, own, out, group, backend)
    return found if return_lse else found[0]


class _PagedKeywords(_Keywords, total=False):
    softmax_scale: float | None
    softcap: float | None
    sinks: torch.Tensor | None
    max_q_len: int | None


@overload
def paged_attention(
    q: torch.Tensor | Quantized,
    k: Cache,
    v: Cache,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_PagedKeywords],
) -> torch.Tensor: ...


@overload
def paged_attention(
    q: torch.Tensor | Quantized,
    k: Cache,
    v: Cache,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_PagedKeywords],
) -> State: ...


def paged_attention(
    q: torch.Tensor | Quantized,
    k: Cache,
    v: Cache,
    batch: Batch,
    *,
    group: Group = None,
    tail_rank: int | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    max_q_len: int | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | State:
    """`foveal.paged_attention` over the keys of all ranks. Every rank gets the whole result.

    Args:
        q, batch, group, tail_rank: As for `foveal.distributed.mla_decode`.
        k, v: This rank's caches.
        sinks: The same on every rank. They count once.
        out: In 16 bits.

    The other arguments are as for `foveal.paged_attention`.
    """
    checks.check_flag("return_lse", return_lse)
    data, is_half = _query(q), getattr(k, "dtype", None) == torch.float16
    own = _own_result(data, data.shape[2], torch.float16 if is_half else torch.bfloat16, out)
    mask = _own_mask(data, batch, causal, tree_mask, tail_rank, group)
    own_sinks = None
    if sinks is not None:
        if not data.is_meta:  # under warm_up, devices may differ until an op is reached
            check_slopes_and_sinks(None, sinks, data, 0)
        own_sinks = _shared.finite_sinks(sinks) if _shared.place_in(group)[0] == 0 else None
    attend = partial(
        paged.paged_attention, q, k, v, batch, softmax_scale=softmax_scale, softcap=softcap,
        sinks=own_sinks, max_q_len=max_q_len, batch_invariant=batch_invariant, backend=backend,
        **mask,
    )  # fmt: skip
    inputs = _shared.data_of(q=q, k=k, v=v, sinks=sinks)
    out, lse = _over_ranks(attend, inputs, own, out, group, backend)
    return (out, _shared.with_whole_sinks(lse, sinks)) if return_lse else out


def _query(q: torch.Tensor | Quantized) -> torch.Tensor:
    data, scale = head_parts("q", q)
    check_query_type(data, scale)
    checks.check_shape("q", data, ["tokens", "heads", "width"], remedy="flatten the batch axes")
    check_query_sizes(data)
    return data


def _own_result(
    q: torch.Tensor, width: int, fp8_default: torch.dtype, out: torch.Tensor | None
) -> torch.Tensor:
    """Allocate the output of attention over this rank's keys."""
    shape, is_fp8 = (*q.shape[:2], width), q.dtype not in HALF_DTYPES
    if out is None:
        return q.new_empty(shape, dtype=fp8_default if is_fp8 else q.dtype)
    _shared.check_out(out, shape, HALF_DTYPES if is_fp8 else [q.dtype], q.device)
    return out.new_empty(shape)


def _own_mask(
    q: torch.Tensor,
    batch: Batch,
    causal: bool,
    tree_mask: torch.Tensor | None,
    tail_rank: int | None,
    group: Group,
) -> dict[str, Any]:
    """This rank's `causal` and `tree_mask` keywords.

    A mask hides only the query tokens' own keys, so it applies only on the rank that has them.
    """
    rank, ranks = _shared.place_in(group)
    check_batch(batch)
    checks.check_flag("causal", causal)
    indices = Indices(*batch._indices)
    if tree_mask is not None and not q.is_meta:
        check_tree_mask(tree_mask, q, indices, causal)
    if tail_rank is not None:
        checks.check_count("tail_rank", tail_rank, 0, ranks - 1)
        if not causal:
            raise ValueError(
                f"tail_rank is {tail_rank}, but causal is False; leave one of them out"
            )
        if rank != tail_rank:
            return {"causal": False}
    elif tree_mask is not None or (
        causal and (indices.q_indptr is not None or q.shape[0] > indices.size)
    ):
        raise ValueError(
            "tail_rank is None, but a request may have several tokens under a mask; append their"
            " keys on one rank and pass it as tail_rank, or pass causal=False and no tree_mask if"
            " each token sees all of its request's keys"
        )
    return {"causal": causal, "tree_mask": tree_mask}


# The exchange: one all-gather gives every rank all the partial results, which it then merges.


def _over_ranks(
    attend: "partial[Any]",
    inputs: dict[str, Any],
    own: torch.Tensor,
    out: torch.Tensor | None,
    group: Group,
    backend: str | None,
) -> State:
    """Run `attend` on this rank's `inputs`, into `own`, and merge the results of all ranks.

    A packet has a row of bytes per token: its output and LSEs.
    """
    tokens, heads, width = own.shape
    out_bytes, lse_bytes = 2 * heads * width, 4 * heads
    packet = own.new_empty((tokens, _shared.aligned(out_bytes + lse_bytes)), dtype=torch.uint8)

    def compute() -> State:
        try:
            _shared.check_apart_from(out, inputs)
            partial_out, lse = attend(out=own, return_lse=True)
        except Exception:  # it may be only this rank's, so still serve the others, with NaN
            _gathered(packet.fill_(_shared.POISON), group)
            raise
        parts = partial_out.flatten(1).view(torch.uint8), lse.view(torch.uint8)
        packets = _gathered(torch.cat([*parts, packet[:, out_bytes + lse_bytes :]], 1), group)
        outs = packets.view(own.dtype)[..., : heads * width].unflatten(2, (heads, width))
        lses = packets.view(torch.float32)[..., out_bytes // 4 : out_bytes // 4 + heads]
        if outs.shape[0] == 1:
            return (partial_out if out is None else out).copy_(outs[0]), lses[0].contiguous()
        return _merged(outs, lses, out, backend)

    return _shared.without_gradient(attend.func.__name__, compute, inputs, out)


def _gathered(packet: torch.Tensor, group: Group) -> torch.Tensor:
    """All ranks' packets, as `[ranks, tokens, bytes]`."""
    ranks = dist.get_world_size(group)
    packets = packet.new_empty(ranks * packet.shape[0], packet.shape[1])
    if packet.numel() and not packet.is_meta:  # tensors are on meta under warm_up
        dist.all_gather_into_tensor(packets, packet, group)
    return packets.unflatten(0, (ranks, packet.shape[0]))


def _merged(
    outs: torch.Tensor, lses: torch.Tensor, out: torch.Tensor | None, backend: str | None
) -> State:
    """Merge over the first axis as a tree, so that launches and roundings grow as log(ranks)."""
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
