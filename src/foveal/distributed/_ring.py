"""Prefill of sharded prompts: the queries stay, and the keys go round a ring of ranks.

A prompt is cut into twice as many chunks as there are ranks, and each rank has an early one and its
mirror image among the late ones. Under a causal mask, all ranks then have equal work at each turn.
"""

from collections.abc import Iterator
from typing import Any, Literal, Required, TypedDict, Unpack, overload

import torch

from foveal import prefill
from foveal.cache.indices import MAX_KEYS
from foveal.distributed import _packets, _shared
from foveal.distributed._packets import Parts
from foveal.distributed._shared import Group, State
from foveal.formats import FLOAT_DTYPES, FP8_DTYPES, Quantized, head_parts
from foveal.ops.merge_states import merge_states
from foveal.runtime import checks

Heads = torch.Tensor | Quantized
_DTYPES = *FLOAT_DTYPES, *FP8_DTYPES


def _chunks(length: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's early and late positions."""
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
    packet = _packets.pack(
        [x if x is None else x.detach() for x in parts], counts[rank], is_refused
    )
    turns = _packets.circulate(packet, parts, counts, group)
    inputs = _shared.data_of(q=q, k=k, v=v, k_rope=k_rope, sinks=sinks)

    def compute() -> State:
        try:
            result = _checked_result(q, parts, out, counts[rank], length)
            _shared.check_apart_from(out, inputs)
            earlies = [len(early) for early, _ in chunks] if causal else None
            total, lse = _attend(q, turns, earlies, sinks, result, options)
        except Exception:  # perhaps on this rank alone, so the others must not wait
            for _ in turns:
                pass
            raise
        lse = _shared.with_whole_sinks(lse, sinks).contiguous() if return_lse else lse
        return result.copy_(total), lse

    found = _shared.without_gradient("flash_attention", compute, inputs, out)
    return found if return_lse else found[0]


def _parts(k: Heads, v: Heads, k_rope: torch.Tensor | None) -> Parts:
    """With the checks without which no packet can be made."""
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
    """The output in float32, and the LSE. `earlies` are the ranks' early tokens, if causal."""
    requests, _, heads, _ = like.shape

    def state(parts: Parts, rows: slice, keys: slice, **mask: Any) -> tuple[Any, Any]:
        """With the tokens first, so that the later ones are a slice that a merge can take."""
        k, v, k_rope, k_scale, v_scale = parts
        out, lse = prefill.flash_attention(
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
