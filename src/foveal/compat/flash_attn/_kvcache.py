"""An append and paged attention as one op, which takes FlashAttention's tensors as they are.

So every check passes before the append writes, also in a compiled graph. And a call pays for one
signature and for no views: those are made only while it is prepared.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from foveal.cache.append import tokens
from foveal.cache.append.pair import operands as pair
from foveal.cache.append.pair import portable, reference
from foveal.cache.formats import HALF_DTYPES
from foveal.cache.indices import room_of
from foveal.compat._arguments import check_axes, in_callers_words
from foveal.paged import ATTEND
from foveal.paged.options import options_of
from foveal.runtime import checks
from foveal.runtime.arguments import ERRORS, SCRATCH, Float, Pointer, map_leaves
from foveal.runtime.launch import Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target

_NAMES = {"cos": "rotary_cos", "sin": "rotary_sin", "kv_lens": "cache_seqlens"}
_TABLES = "block_table or cache_batch_idx"
_ATTENTION_NAMES = {"k": "k_cache", "v": "v_cache", "first_keys": "cache_leftpad"}


class Operands(NamedTuple):
    """Tensors or None, and then the options."""

    q: Any  # [requests, tokens, heads, size]
    k_cache: Any
    v_cache: Any
    k: Any
    v: Any
    cos: Any
    sin: Any
    kv_lens: Any
    cache_rows: Any
    first_keys: Any
    block_table: Any
    alibi_slopes: Any
    rotated_q: Any
    out: Any
    lse: Any  # [requests, tokens, heads]
    causal: bool
    left: int
    right: int
    has_softcap: bool
    interleaved: bool

    @property
    def table(self) -> torch.Tensor | None:
        return self.block_table if self.cache_rows is None else self.cache_rows[:, None]

    @property
    def most_keys(self) -> int:
        return room_of(self.k_cache, self.block_table)

    def slot_of(self, name: str) -> int:
        """The operand that holds a tensor, by the name that the append or attention gives it."""
        if name == "table":
            name = "block_table" if self.cache_rows is None else "cache_rows"
        return self._fields.index(name)

    def append(self) -> pair.Operands:
        # To FlashAttention, a side of the window that is as long as the cache is no limit.
        is_local = any(0 <= side < self.most_keys for side in (self.left, self.right))
        return pair.Operands(
            self.k_cache, None, self.v_cache, None, self.k, self.v, None, self.cos, self.sin, None,
            self.interleaved, self.kv_lens, self.table, None if self.cos is None else self.q,
            self.rotated_q, int(self.causal or is_local),
        )  # fmt: skip

    @property
    def attention_names(self) -> tuple[str | None, ...]:
        """What attention gets, in the order of its operands."""
        return (
            "q" if self.cos is None else "rotated_q", None, "k_cache", None, "v_cache", None,
            "alibi_slopes", None, None, None, "first_keys", None, "out", "lse",
            None, None, "kv_lens", "table", None,
        )  # fmt: skip

    def attention(self) -> tuple[Tensors, tuple[Any, ...]]:
        """Its tensors, which start where those of this op do, and its options."""
        tensors = []
        for name in self.attention_names:
            x = None if name is None else getattr(self, name)
            if x is not None and name in ("q", "rotated_q", "out", "lse"):
                x = x.view(x.shape[:2].numel(), *x.shape[2:])
            tensors.append(x)
        window, added = (self.left, self.right), 0 if self.k is None else self.k.shape[1]
        return tensors, options_of(self.causal, window, self.has_softcap, None, False, added, "inf")


def _named(tensors: Tensors, options: Sequence[Any]) -> Operands:
    return Operands._make((*tensors, *options))


def _in_callers_words(error: Exception, x: Operands, more: dict[str, str]) -> Exception:
    table = {} if x.cache_rows is None else {"block_table": "cache_batch_idx"}
    return in_callers_words(error, _NAMES | table | more)


def check_ranks(q: torch.Tensor, k_cache: torch.Tensor, block_table: torch.Tensor | None) -> None:
    check_axes("q", q, ("requests", "tokens", "heads", "size"))
    check_axes("k_cache", k_cache, ("rows or pages", "keys", "kv_heads", "size"))
    if block_table is not None:
        check_axes("block_table", block_table, ("requests", "pages"))


def _check_batch(x: Operands) -> None:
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


def _check_append(x: Operands) -> None:
    if x.k is None:
        for name in ("v", "cos", "sin"):
            if getattr(x, name) is not None:
                raise ValueError(f"{name} is given, but k is None; pass k and v, or leave it out")
        return
    device, size = x.q.device, x.q.shape[3]
    for name in ("k_cache", "v_cache"):
        checks.check_output(name, getattr(x, name), [x.q.dtype], device)
    pair.check_new("k", x.k, [len(x.q), "tokens", *x.k_cache.shape[2:]], device)
    pair.check_new("v", x.v, list(x.k.shape), device)
    if x.k.shape[1] > x.most_keys:
        raise ValueError(
            f"k has {x.k.shape[1]} keys a request, but there is room for {x.most_keys}; pass a"
            f" larger {'k_cache' if x.block_table is None else 'block_table'}"
        )
    if x.cos is not None or x.sin is not None:
        tokens.check_tables(x.cos, x.sin, device, size)
        if len(x.cos) < x.most_keys:
            raise ValueError(
                f"cos has {len(x.cos)} rows, but a request has room for {x.most_keys} keys; pass a"
                " row for each"
            )


def _check(tensors: Tensors, *options: Any) -> None:
    x = _named(tensors, options)
    _check_batch(x)
    try:
        attention, its_options = x._replace(k=None).attention()  # k has not been checked yet
        ATTEND.family.check(attention, *its_options)
    except (TypeError, ValueError) as error:
        raise _in_callers_words(error, x, _ATTENTION_NAMES) from None
    try:
        _check_append(x)
    except (TypeError, ValueError) as error:
        raise _in_callers_words(error, x, {}) from None


def _check_contents(tensors: Tensors, *options: Any) -> None:
    x = _named(tensors, options)
    attention, its_options = x.attention()
    try:
        if x.k is not None:
            reference.locate(x.append())
        if ATTEND.family.check_contents:
            ATTEND.family.check_contents(attention, *its_options)
    except ValueError as error:
        raise _in_callers_words(error, x, _ATTENTION_NAMES) from None


def _reference(tensors: Tensors, scalars: Sequence[float], *options: Any) -> None:
    _check_contents(tensors, *options)
    x = _named(tensors, options)
    if x.k is not None:
        reference.append(x.append())
    attention, its_options = x.attention()
    ATTEND.family.reference(attention, scalars, *its_options)


def _program(tensors: Tensors, backend: str, target: Target, *options: Any) -> Program:
    x = _named(tensors, options)
    attention, its_options = x.attention()
    attend = ATTEND.family.program(attention, backend, target, *its_options)
    append = Program(()) if x.k is None else portable.program(x.append(), x.slot_of)

    def moved(leaf: Any) -> Any:
        """An argument that names one of attention's operands, for those of this op."""
        if isinstance(leaf, Float):
            return Float(leaf.slot - len(attention) + len(tensors))
        if isinstance(leaf, Pointer) and leaf.slot not in (ERRORS, SCRATCH):
            return replace(leaf, slot=x.slot_of(str(x.attention_names[leaf.slot])))
        return leaf

    launches = (one._replace(arguments=map_leaves(moved, one.arguments)) for one in attend.launches)
    return attend._replace(
        launches=(*append.launches, *launches),
        tiles="; ".join(filter(None, (append.tiles, attend.tiles))),
        segments=lambda tensors: attend.segments(_named(tensors, options).attention()[0]),
    )


def _op(name: str, caches: str) -> Op:
    schema = (
        f"Tensor q, {caches}, Tensor? k, Tensor? v, Tensor? cos, Tensor? sin, Tensor kv_lens,"
        " Tensor? cache_rows, Tensor? first_keys, Tensor? block_table, Tensor? alibi_slopes,"
        " Tensor(a!)? rotated_q, Tensor(b!) out, Tensor(c!)? lse"
    )
    options = "bool causal", "int left", "int right", "bool has_softcap", "bool interleaved"
    family = Family(_check, _reference, _program, _check_contents)
    return Op(
        name, schema, ["softmax_scale", "softcap"], family, options,
        results=("rotated_q", "out", "lse"),
        public_name="compat.flash_attn.flash_attn_with_kvcache",
        labels=_NAMES | {"first_keys": "cache_leftpad", "block_table": _TABLES},
    )  # fmt: skip


# They differ only in what they tell torch.compile, which may copy a tensor that an op writes.
ATTEND_ONLY = _op("attend_kvcache", "Tensor k_cache, Tensor v_cache")
APPEND_AND_ATTEND = _op("append_attend_kvcache", "Tensor(d!) k_cache, Tensor(e!) v_cache")
