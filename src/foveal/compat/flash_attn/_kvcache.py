"""An append and paged attention as one op, which takes FlashAttention's tensors as they are.

So every check passes before the append writes, also in a compiled graph. And a call pays for one
signature and for no views: those are made only while it is prepared.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from foveal.compat._arguments import check_axes, in_callers_words
from foveal.formats.base import HALF_DTYPES
from foveal.ops.append import APPEND_PAIR, AppendPair, check_new, check_tables, locate
from foveal.ops.attention import NO_LIMIT
from foveal.ops.batch import Indices, room_of
from foveal.ops.paged import PAGED_ATTENTION, PagedAttention
from foveal.runtime import checks
from foveal.runtime.launch import Program
from foveal.runtime.op import Op
from foveal.runtime.record import OptionalResult, OptionalTensor, Result
from foveal.runtime.sizes import minimum
from foveal.runtime.target import Target

_NAMES = {"cos": "rotary_cos", "sin": "rotary_sin", "kv_lens": "cache_seqlens"}
_TABLES = "block_table or cache_batch_idx"
_ATTENTION_NAMES = {"k": "k_cache", "v": "v_cache", "first_keys": "cache_leftpad"}


class KvCacheCall(NamedTuple):
    q: torch.Tensor  # [requests, tokens, heads, head dim]
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k: OptionalTensor
    v: OptionalTensor
    cos: OptionalTensor
    sin: OptionalTensor
    kv_lens: torch.Tensor
    cache_rows: OptionalTensor
    first_keys: OptionalTensor
    block_table: OptionalTensor
    alibi_slopes: OptionalTensor
    rotated_q: OptionalResult
    out: Result
    lse: OptionalResult  # [requests, tokens, heads]
    softmax_scale: float
    softcap: float | None
    causal: bool
    left: int
    right: int
    interleaved: bool

    @property
    def table(self) -> torch.Tensor | None:
        return self.block_table if self.cache_rows is None else self.cache_rows[:, None]

    @property
    def most_keys(self) -> int:
        return room_of(self.k_cache, self.block_table)

    def append(self) -> AppendPair:
        # To FlashAttention, a side of the window that is as long as the cache is no limit.
        is_local = self.causal or any(
            0 <= side < self.most_keys for side in (self.left, self.right)
        )
        return AppendPair(
            self.k_cache, self.v_cache, self.k, self.v, cos=self.cos, sin=self.sin,
            interleaved=self.interleaved, kv_lens=self.kv_lens, table=self.table,
            q=None if self.cos is None else self.q, rotated_q=self.rotated_q, q_step=int(is_local),
        )  # fmt: skip

    def attention(self) -> PagedAttention:
        """The attention's record, of views. The drop-in has made q's first two axes mergeable."""
        q = self.q if self.cos is None else self.rotated_q
        left, right = minimum(self.left, NO_LIMIT), minimum(self.right, NO_LIMIT)
        return PagedAttention(
            q.flatten(0, 1), self.k_cache, self.v_cache, self.out.flatten(0, 1),
            Indices(kv_lens=self.kv_lens, table=self.table), self.softmax_scale,
            lse=None if self.lse is None else self.lse.flatten(0, 1), causal=self.causal,
            left=left, right=right, softcap=self.softcap, alibi_slopes=self.alibi_slopes,
            first_keys=self.first_keys, added=0 if self.k is None else self.k.shape[1],
            empty_lse="inf",
        )  # fmt: skip


def _names(x: KvCacheCall) -> dict[str, str]:
    return _NAMES if x.cache_rows is None else _NAMES | {"block_table": "cache_batch_idx"}


def check_ranks(q: torch.Tensor, k_cache: torch.Tensor, block_table: torch.Tensor | None) -> None:
    check_axes("q", q, ("requests", "tokens", "heads", "size"))
    check_axes("k_cache", k_cache, ("rows or pages", "keys", "kv_heads", "size"))
    if block_table is not None:
        check_axes("block_table", block_table, ("requests", "pages"))


def _check_batch(x: KvCacheCall) -> None:
    check_ranks(x.q, x.k_cache, x.block_table)
    checks.check_tensor("q", x.q, HALF_DTYPES)
    if not x.q.shape[1]:
        raise ValueError(f"q has shape {list(x.q.shape)}; pass at least one token a request")
    for name, cache in (("k_cache", x.k_cache), ("v_cache", x.v_cache)):
        checks.check_tensor(name, cache, [x.q.dtype], x.q.device, "give it and q the same dtype")
    for name, index in (("cache_seqlens", x.kv_lens), ("cache_batch_idx", x.cache_rows)):
        if index is not None:
            checks.check_tensor(name, index, [torch.int32], x.q.device)
            checks.check_shape(name, index, x.q.shape[:1], remedy="give one for each request")
    if x.cache_rows is not None and x.block_table is not None:
        raise ValueError(
            "cache_batch_idx is given beside block_table; pass block_table[cache_batch_idx] alone"
        )


def _check_append(x: KvCacheCall) -> None:
    if x.k is None:
        for name in ("v", "cos", "sin"):
            if getattr(x, name) is not None:
                raise ValueError(f"{name} is given, but k is None; pass k and v, or leave it out")
        return
    device, size = x.q.device, x.q.shape[3]
    for name in ("k_cache", "v_cache"):
        checks.check_output(name, getattr(x, name), [x.q.dtype], device)
    check_new("k", x.k, [x.q.shape[0], "tokens", *x.k_cache.shape[2:]], device)
    check_new("v", x.v, list(x.k.shape), device)
    if x.k.shape[1] > x.most_keys:
        raise ValueError(
            f"k has {x.k.shape[1]} keys a request, but there is room for {x.most_keys}; pass a"
            f" larger {'k_cache' if x.block_table is None else 'block_table'}"
        )
    if x.cos is not None or x.sin is not None:
        check_tables(x.cos, x.sin, device, size)
        if x.cos.shape[0] < x.most_keys:
            raise ValueError(
                f"cos has {x.cos.shape[0]} rows, but a request has room for {x.most_keys} keys;"
                " pass a row for each"
            )


def _check(x: KvCacheCall) -> None:
    _check_batch(x)
    with in_callers_words(_names(x) | _ATTENTION_NAMES):
        PAGED_ATTENTION.check(x._replace(k=None).attention())  # k has not been checked yet
    with in_callers_words(_names(x)):
        _check_append(x)


def _check_contents(x: KvCacheCall) -> None:
    with in_callers_words(_names(x) | _ATTENTION_NAMES):
        if x.k is not None:
            locate(x.append())
        if PAGED_ATTENTION.check_contents:
            PAGED_ATTENTION.check_contents(x.attention())


class _KvCacheOp(Op[KvCacheCall]):
    """A back end serves it with its append and its paged attention."""

    def __init__(self, name: str, also_written: Sequence[str]) -> None:
        super().__init__(
            name, "", KvCacheCall, _check, _check_contents,
            public_name="compat.flash_attn.flash_attn_with_kvcache",
            labels=_NAMES | {"first_keys": "cache_leftpad", "block_table": _TABLES},
            also_written=also_written,
        )  # fmt: skip

    def program(self, call: KvCacheCall, backend: str, target: Target) -> Program:
        x = self.describe(call)
        attend = PAGED_ATTENTION.program(x.attention(), backend, target)
        append = Program(()) if x.k is None else APPEND_PAIR.program(x.append(), backend, target)
        return Program(
            (*append.launches, *attend.launches),
            attend.scratch_bytes,
            lambda: "; ".join(filter(None, (append.tiles(), attend.tiles()))),
            lambda real: attend.segments(real.attention()),
        )

    def reference(self, call: KvCacheCall) -> None:
        if call.k is not None:
            APPEND_PAIR.reference(call.append())
        PAGED_ATTENTION.reference(call.attention())


# They differ only in what they tell torch.compile, which may copy a tensor that an op writes.
ATTEND_ONLY = _KvCacheOp("attend_kvcache", also_written=())
APPEND_AND_ATTEND = _KvCacheOp("append_attend_kvcache", also_written=("k_cache", "v_cache"))
