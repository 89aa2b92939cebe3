"""Absorbed multi-head latent attention: over each request's keys, or those that a token selects."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Required, TypedDict, Unpack, overload

import torch

from foveal.formats import (
    HALF_DTYPES,
    RANKS,
    ROPE,
    ROPE_REMEDY,
    Format,
    Quantized,
    attention_format,
    check_stored,
    data_name,
    format_of,
    parts_of,
    rank_of,
    rope_part,
)
from foveal.ops.attention import (
    bounded_window,
    check_lse,
    check_pages,
    check_query_sizes,
    check_query_type,
    check_requests,
    check_slopes_and_sinks,
    check_tree_mask,
    query_parts,
    window_sides,
)
from foveal.ops.batch import (
    MAX_KEYS,
    MAX_SLOTS,
    Batch,
    Indices,
    check_batch,
    check_indices,
    check_lengths,
)
from foveal.ops.prefixes import check_prefixes
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.op import Op
from foveal.runtime.record import OptionalResult, OptionalTensor, Result

MAX_SELECTED = 2**20  # keys of a token, since a batch's KV tiles are counted in 32 bits
Axes = Sequence[int | str]
_SPARSE_AXES: list[Axes] = [["slots"], ["pages", "page_size"], ["pages", "page_size", 1]]


class MlaDecode(NamedTuple):
    """A call of dense MLA. The fields are as in `mla_decode`, with Quantized arguments unpacked."""

    q: torch.Tensor  # [tokens, heads, width]
    kv: torch.Tensor
    out: Result
    batch: Indices
    softmax_scale: float
    lse: OptionalResult = None
    q_scale: OptionalTensor = None
    kv_scale: OptionalTensor = None
    format: str | None = None
    q_rope: OptionalTensor = None
    kv_rope: OptionalTensor = None
    batch_invariant: bool = False
    causal: bool = True
    tree_mask: OptionalTensor = None
    left: int = -1  # the keys that a token sees to that side of its own, or -1 for all
    right: int = -1
    sinks: OptionalTensor = None
    prefixes: OptionalTensor = None  # the words from `share_prefixes`
    prefix_page_size: int = 0  # the page size for which it found them
    empty_lse: str = "-inf"  # the LSE of a row that sees no key, as `float` reads it

    @property
    def window(self) -> tuple[int | None, int | None]:
        """How many keys a token sees to either side. Only without a window may None mean all."""
        is_causal = self.causal and self.tree_mask is None
        if self.left < 0 and (is_causal or self.right < 0):
            return None, 0 if is_causal else None
        return bounded_window(self.left, 0 if is_causal else self.right, self.q.shape[0])


class SparseMla(NamedTuple):
    """A call of sparse MLA. The fields from `empty_lse` on serve FlashMLA's drop-in."""

    q: torch.Tensor
    kv: torch.Tensor
    out: Result
    indices: torch.Tensor  # [tokens, k]
    softmax_scale: float
    lse: OptionalResult = None
    q_scale: OptionalTensor = None
    kv_scale: OptionalTensor = None
    format: str | None = None
    q_rope: OptionalTensor = None
    kv_rope: OptionalTensor = None
    batch_invariant: bool = False
    lengths: OptionalTensor = None  # [tokens / tokens_per_length]
    sinks: OptionalTensor = None
    extra_kv: OptionalTensor = None  # in the format of `kv`
    extra_indices: OptionalTensor = None
    extra_lengths: OptionalTensor = None
    empty_lse: str = "-inf"
    lse_omits_sinks: bool = False
    tokens_per_length: int = 1
    max_logits: OptionalResult = None  # [tokens, heads]: each row's largest score

    def row_lengths(self) -> torch.Tensor:
        """Return how many of its entries in `indices` each token reads."""
        tokens, k = self.indices.shape
        if self.lengths is None:
            return self.indices.new_full((tokens,), k)
        return self.lengths.clamp(0, k).repeat_interleave(self.tokens_per_length)

    def by_cache(self) -> list["SparseMla"]:
        """Return the call, and if it has an extra cache, a call with that as its own."""
        if self.extra_kv is None:
            return [self]
        own = {"kv": self.extra_kv, "indices": self.extra_indices, "lengths": self.extra_lengths}
        return [self, self._replace(**own)]


class LatentCache(NamedTuple):
    """The cache of a valid call of either op, as `[pages, page_size, KV heads, stored width]`."""

    data: torch.Tensor
    rope: torch.Tensor | None  # None unless the RoPE part is a tensor of its own
    scale: Any  # has the four axes only if the format has rows of scales
    format: Format
    rank: int
    rope_dim: int  # 0 without a RoPE part


def cache_of(x: MlaDecode | SparseMla) -> LatentCache:
    """Return a valid call's cache with all four axes, whichever ones the caller gave it."""
    format, rank = format_of(x.kv, x.format), rank_of(x.q.shape[2])
    rope_dim = x.q.shape[2] - rank if x.q_rope is None else ROPE
    data, scale = format.split("kv", x.kv, x.kv_scale, rank + rope_dim)
    parts = [data, x.kv_rope, scale if format.traits.has_scale_rows else None]
    if isinstance(x, MlaDecode):
        data, rope, rows = (part if part is None else x.batch.as_pages(part) for part in parts)
    else:
        data, rope, rows = _as_pool(parts, format.traits.scales_at_page_end)
    return LatentCache(data, rope, scale if rows is None else rows, format, rank, rope_dim)


def _as_pool(parts: Sequence[torch.Tensor | None], keeps_pages: bool) -> list[Any]:
    """Give a cache's parts all four axes, with pages of one token if all their strides allow it.

    Kernels then need no division to find a slot.
    """
    found = [x if x is None or x.ndim != 2 else x.unsqueeze(1) for x in parts]
    found = [x if x is None or x.ndim == 4 else x.unsqueeze(2) for x in found]
    if not keeps_pages and all(x is None or _is_evenly_spaced(x) for x in found):
        return [x if x is None else x.flatten(0, 1).unsqueeze(1) for x in found]
    return found


def _is_evenly_spaced(x: torch.Tensor) -> bool:
    return x.stride(0) == x.shape[1] * x.stride(1) or x.shape[1] <= 1 or x.shape[0] <= 1


def _check_inputs(
    x: MlaDecode | SparseMla, axes: Sequence[Axes], remedy: str, name: str = "kv"
) -> None:
    """Check Q and the cache of either op. `axes` lists the leading axes that a cache may have."""
    q, q_scale, kv, kv_scale, format = x.q, x.q_scale, x.kv, x.kv_scale, x.format
    rank, rope = _check_query(q, x.q_rope, q_scale)
    is_sparse_only = format is not None and attention_format("kv.format", format).is_sparse_only
    if is_sparse_only and isinstance(x, MlaDecode):
        raise ValueError(
            f"kv.format is {format!r}, which mla_decode does not read; pass it to sparse_mla, or"
            " convert it with foveal.dequantize"
        )
    found = check_stored(name, kv, kv_scale, format, q.device)
    wanted = found.traits.matmul
    if q_scale is None and not found.is_fp8 and q.dtype != wanted:
        raise TypeError(
            f"q has dtype {q.dtype}, but the cache is {found.name}; pass q.to({wanted})"
        )
    latent = found.traits.record_latent
    if found.traits.is_paged_record and (rank != latent + ROPE or rope):
        raise ValueError(
            f"kv.format is {found.name!r}, whose keys have {latent + ROPE} values with their RoPE"
            f" part, but q has {rank + rope}; pass a whole query of that width, and no q_rope"
        )
    if latent and (rank + rope != latent + ROPE or x.kv_rope is not None):
        raise ValueError(
            f"kv.format is {found.name!r}, whose records hold {latent} latent and {ROPE}"
            f" RoPE values, but q has {rank} and {rope}, or kv_rope is given; pass a query that"
            " fits them, and no kv_rope"
        )
    if x.kv_rope is not None and not rope:
        raise ValueError("kv_rope is given, but q has no RoPE part; pass q_rope too, or neither")
    width = found.stored_width(rank + rope if x.kv_rope is None else rank)
    shapes = ([*leading, width] for leading in axes)
    checks.check_shape(data_name(name, kv_scale, format), kv, *shapes, remedy=remedy)
    if x.kv_rope is not None:
        _check_rope("kv_rope", x.kv_rope, kv, found.stored_width(ROPE))
    if found.traits.has_scale_rows:
        found.split("kv", kv, kv_scale, rank + rope)


def _check_results(x: MlaDecode | SparseMla) -> None:
    dtypes = HALF_DTYPES if x.q_scale is not None else [x.q.dtype]
    checks.check_out("out", x.out, [*x.q.shape[:2], rank_of(x.q.shape[2])], dtypes, x.q.device)
    check_lse(x.lse, x.q)


def _check_query(
    q: torch.Tensor, q_rope: torch.Tensor | None, q_scale: torch.Tensor | None
) -> tuple[int, int]:
    """Check Q, and return the widths of its latent and its RoPE part."""
    check_query_type(q, q_scale)
    widths = sorted(rank + rope for rank in RANKS for rope in {0, ROPE if q_rope is None else 0})
    if q.ndim != 3 or q.shape[2] not in widths:
        part = "RoPE part last" if q_rope is None else "without its RoPE part, which is in q_rope"
        raise ValueError(
            f"q has shape {list(q.shape)}, expected [tokens, heads, width] with a width in"
            f" {widths}; pass the absorbed query, {part}"
        )
    check_query_sizes(q)
    if q_scale is not None and q_scale.numel() != 1:
        remedy = "pass one scale, or one for each head"
        checks.check_shape("q.scale", q_scale, [1], [q.shape[1]], remedy=remedy)
    width = q.shape[2]
    if q_rope is None:
        return rank_of(width), width - rank_of(width)
    _check_rope("q_rope", q_rope, q, ROPE)
    return width, ROPE


def _check_rope(name: str, rope: torch.Tensor, latent: torch.Tensor, width: int) -> None:
    checks.check_tensor(name, rope, [latent.dtype], latent.device, ROPE_REMEDY)
    shape = [*latent.shape[:-1], width]
    checks.check_shape(name, rope, shape, remedy="store it like the latent part")
    checks.check_unit_stride(name, rope)


def _check_decode(x: MlaDecode) -> None:
    leading = ["keys"] if x.batch.table is None else ["pages", "page_size"]
    remedy = "pass keys as wide as q, viewed that way, or use the kind of Batch that fits them"
    _check_inputs(x, [leading, [*leading, "kv_heads"]], remedy)
    check_pages(name := data_name("kv", x.kv_scale, x.format), x.kv, x.q, x.batch)
    check_prefixes(x, name, x.kv.shape[1])
    if x.tree_mask is not None:
        check_tree_mask(x.tree_mask, x.q, x.batch, x.causal)
    check_slopes_and_sinks(None, x.sinks, x.q, x.batch.size)
    _check_results(x)


def _check_contents(x: MlaDecode) -> None:
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, cache_of(x).data.shape
    left = MAX_KEYS if x.left < 0 else x.left

    def first_key(request: int, count: int, keys: int) -> int:
        """Pages before this key are never read, so their entries may be anything."""
        return max(keys - count - left, 0)

    sizes = x.batch.for_pages(page_size).check_contents(tokens, pages, page_size, first_key)
    seen = ((count, min(keys, left + count)) for count, keys in sizes)
    check_requests(seen, heads, kv_heads, x.tree_mask)


def _check_selection(x: SparseMla, prefix: str) -> None:
    """Check one cache, its indices and its lengths, whose names begin with `prefix`."""
    _check_inputs(x, _SPARSE_AXES, "pass keys as wide as q, with one KV head", f"{prefix}kv")
    name, tokens, sharing = (
        data_name(f"{prefix}kv", x.kv_scale, x.format),
        x.q.shape[0],
        x.tokens_per_length,
    )
    checks.check_limit(name, x.kv.shape[:-1].numel(), MAX_SLOTS, "slots")
    name = f"{prefix}indices"
    check_indices(name, x.indices, [tokens, "k"], x.q.device, "give a row for each token")
    checks.check_limit(name, x.indices.shape[1], MAX_SELECTED, "entries in a row")
    if sharing < 1 or tokens % sharing:
        raise ValueError(f"tokens_per_length is {sharing}; pass a divisor of the {tokens} tokens")
    if x.lengths is not None:
        remedy = f"give one for each {'token' if sharing == 1 else 'request'}"
        check_lengths(f"{prefix}lengths", x.lengths, [tokens // sharing], x.q.device, remedy)


def _check_extra(x: SparseMla) -> None:
    for name in "extra_kv", "extra_indices":
        if getattr(x, name) is None:
            raise TypeError(
                f"{name} is None; pass both extra_kv and extra_indices, or no extra argument"
            )
    format = format_of(x.kv, x.format)
    if format.scale_dtypes or x.kv_rope is not None:
        found = f"kv is {format.name}" if format.scale_dtypes else "kv_rope is given"
        raise ValueError(
            f"extra_kv is given, but {found}; pass two caches that are one tensor each, as 16-bit"
            " keys and records are"
        )
    if format.is_half:
        checks.check_tensor("extra_kv", x.extra_kv, [x.kv.dtype], x.q.device, "store it like kv")
    _check_selection(x.by_cache()[1], "extra_")


def _check_sparse(x: SparseMla) -> None:
    _check_selection(x, "")
    if not x.extra_kv is x.extra_indices is x.extra_lengths is None:
        _check_extra(x)
    check_slopes_and_sinks(None, x.sinks, x.q, x.q.shape[0])
    _check_results(x)
    check_lse(x.max_logits, x.q)


MLA_DECODE = Op("mla_decode", "mla", MlaDecode, _check_decode, _check_contents)
SPARSE_MLA = Op("sparse_mla", "mla", SparseMla, _check_sparse)


def _check_sizes(q: torch.Tensor) -> None:
    checks.check_limit("q", q.shape[2], RANKS[-1] + ROPE, "columns")
    check_query_sizes(q)


def _new_results(
    q: torch.Tensor, q_scale: torch.Tensor | None, out: Any, lse: Any, with_lse: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Allocate the output, and the LSE if it is wanted, unless the caller has given them."""
    shape = q.shape
    tokens, heads, width = shape if len(shape) == 3 else (0, 0, 0)  # the op refuses other shapes
    if out is None:  # `rank_of` is written out, which saves a call
        dtype = q.dtype if q_scale is None else torch.bfloat16
        out = new_tensor(q, (tokens, heads, width - width % RANKS[0]), dtype, _check_sizes)
    if with_lse and lse is None:
        lse = new_tensor(q, (tokens, heads), torch.float32, _check_sizes)
    return out, lse


class _Keywords(TypedDict, total=False):
    softmax_scale: Required[float]
    q_rope: torch.Tensor | None
    kv_rope: torch.Tensor | None
    causal: bool
    window: tuple[int, int] | None
    sinks: torch.Tensor | None
    tree_mask: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor | None
    lse: torch.Tensor | None
    backend: str | None


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def mla_decode(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def mla_decode(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    batch: Batch,
    *,
    softmax_scale: float,
    q_rope: torch.Tensor | None = None,
    kv_rope: torch.Tensor | None = None,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    sinks: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Absorbed MLA for the new tokens of each request, over its cache. It has no gradient.

    A key has a latent part of `rank` (256 or 512) columns, which is also its value, and then a
    RoPE part of 64 columns or none.

    Args:
        q: `[tokens, heads, width]` in bfloat16, float16, or FP8 with one scale or one for each
            head. With a cache that is not FP8, a 16-bit q is float16 for a float16 cache and else
            bfloat16.
        kv: The cache, in any format. `[keys, width]` for a ragged batch, else
            `[pages, page_size, width]`; either may have an axis of KV heads before the last.
        batch: Where each request's tokens and keys are.
        softmax_scale: Multiplies the scores. It has no default, because models do not use
            `576 ** -0.5`: DeepSeek's is `192 ** -0.5` times the YaRN factor.
        q_rope, kv_rope: The RoPE part, if it is apart from the latent part. It is stored like that
            part, and shares its scale. One of width 0 is the same as None.
        causal: Whether a token is blind to the keys of its request's later tokens.
        window: `(left, right)`: a token sees this many keys to either side of its own, and -1 is
            no limit. A model's window of W tokens is `(W - 1, 0)`.
        sinks: `[heads]` logits that join the softmax and have no value. They count in the LSE.
        tree_mask: Bool `[requests, n, n]`, where n is the tokens of a request, or with a
            `q_indptr` at least those of the largest. It replaces the causal rule:
            token i sees the key of token j if `tree_mask[request, i, j]`.
        batch_invariant: Give each request the same bits in any batch.
        out: `[tokens, heads, rank]` in q's dtype. For an FP8 q: bfloat16 (the default) or float16.
        lse: Float32 `[tokens, heads]` with any strides, to which the LSE is written.
        return_lse: Also return the LSE: the natural log-sum-exp of the scores, shaped like `lse`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`, or `(out, lse)`. A row that sees no key is zeros, and its LSE is -inf, or its sink.
    """
    q_scale = None
    if not isinstance(q, torch.Tensor):
        q, q_scale = query_parts(q)
    kv, kv_scale, format = parts_of("kv", kv)
    has_flags = type(causal) is type(batch_invariant) is type(return_lse) is bool
    if not (has_flags and isinstance(batch, Batch)):
        check_batch(batch)
        checks.check_flag("causal", causal)
        checks.check_flag("batch_invariant", batch_invariant)
        checks.check_flag("return_lse", return_lse)
    softmax_scale = checks.finite_float("softmax_scale", softmax_scale)
    if q_rope is not None or kv_rope is not None:
        q_rope, kv_rope = rope_part(q_rope), rope_part(kv_rope)
    is_new = out is None and lse is None
    if out is None or return_lse:
        out, lse = _new_results(q, q_scale, out, lse, return_lse)
    left, right = (-1, -1) if window is None else window_sides(window, causal)
    call = MlaDecode(
        q, kv, out, batch._indices, softmax_scale, lse, q_scale, kv_scale, format, q_rope, kv_rope,
        batch_invariant, causal, tree_mask, left, right, sinks, batch._prefixes, batch._page_size,
    )  # fmt: skip
    found = MLA_DECODE(call, backend, is_new)
    return found if return_lse else found[0]


def _extra_data(extra_kv: torch.Tensor | Quantized, format: str | None) -> torch.Tensor:
    data, scale, own = parts_of("extra_kv", extra_kv)
    if own != format:
        raise ValueError(
            f"extra_kv has the format {own!r}, and kv has {format!r}; store and name them alike"
        )
    if scale is not None:
        raise ValueError(
            "extra_kv.scale is given; pass two caches that are one tensor each, as 16-bit keys and"
            " records are"
        )
    return data


class _SparseKeywords(TypedDict, total=False):
    softmax_scale: Required[float]
    lengths: torch.Tensor | None
    q_rope: torch.Tensor | None
    kv_rope: torch.Tensor | None
    sinks: torch.Tensor | None
    extra_kv: torch.Tensor | Quantized | None
    extra_indices: torch.Tensor | None
    extra_lengths: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor | None
    lse: torch.Tensor | None
    backend: str | None


@overload
def sparse_mla(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    indices: torch.Tensor,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_SparseKeywords],
) -> torch.Tensor: ...


@overload
def sparse_mla(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    indices: torch.Tensor,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_SparseKeywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def sparse_mla(
    q: torch.Tensor | Quantized,
    kv: torch.Tensor | Quantized,
    indices: torch.Tensor,
    *,
    softmax_scale: float,
    lengths: torch.Tensor | None = None,
    q_rope: torch.Tensor | None = None,
    kv_rope: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    extra_kv: torch.Tensor | Quantized | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_lengths: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Absorbed MLA of each token over the keys that it selects, for prefill and decode alike.

    It has no gradient. The arguments that are not described here are those of `mla_decode`.

    Args:
        q: `[tokens, heads, width]`.
        kv: The cache, in any format: `[slots, width]`, or `[pages, page_size, width]`, which may
            have an axis of one KV head before the last.
        indices: int32 `[tokens, k]`: slots, each `page * page_size + offset`. One that is negative
            or past the cache is ignored, wherever it stands. One that is repeated counts each time.
        lengths: int32 or int64 `[tokens]`. A row's entries from its length on are not read. A
            length below 0 counts as 0, and one above k as k.
        sinks: `[heads]` logits that take part in the softmax, and so in the LSE, but have no value.
            They are not multiplied by the scale.
        extra_kv, extra_indices, extra_lengths: A second cache and each token's selection from it,
            which join the same softmax. It has the format of `kv`, and any page size. Both must
            be 16-bit tensors or records, without `kv_rope`.
        batch_invariant: Give each token the same bits in any batch, by never splitting its keys.

    Returns:
        `out` `[tokens, heads, rank]`, or `(out, lse)`. A row that sees no key is zeros, and its LSE
        is -inf, or its sink.
    """
    q_scale = None
    if not isinstance(q, torch.Tensor):
        q, q_scale = query_parts(q)
    kv, kv_scale, format = parts_of("kv", kv)
    if not type(batch_invariant) is type(return_lse) is bool:
        checks.check_flag("batch_invariant", batch_invariant)
        checks.check_flag("return_lse", return_lse)
    softmax_scale = checks.finite_float("softmax_scale", softmax_scale)
    if q_rope is not None or kv_rope is not None:
        q_rope, kv_rope = rope_part(q_rope), rope_part(kv_rope)
    is_new = out is None and lse is None
    if out is None or return_lse:
        out, lse = _new_results(q, q_scale, out, lse, return_lse)
    extra = None if extra_kv is None else _extra_data(extra_kv, format)
    call = SparseMla(
        q, kv, out, indices, softmax_scale, lse, q_scale, kv_scale, format, q_rope, kv_rope,
        batch_invariant, lengths, sinks, extra, extra_indices, extra_lengths,
    )  # fmt: skip
    found = SPARSE_MLA(call, backend, is_new)
    return found[:2] if return_lse else found[0]
