"""Attention over a cache of keys and values, for any mix of prefill chunks and decodes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch

from foveal.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    HALF_DTYPES,
    MAX_HEAD_SIZE,
    Heads,
    Quantized,
    cache_parts,
    check_head_sizes,
    check_pair,
    data_name,
    head_parts,
    refuse_calibration,
)
from foveal.formats.int4 import check_calibration_values
from foveal.ops import attention
from foveal.ops.batch import Batch, Indices, check_batch, check_indices, check_lengths
from foveal.ops.prefixes import check_prefixes
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.op import Op
from foveal.runtime.record import OptionalResult, OptionalTensor, Result

MAX_SPANS = 1024  # of a request: every Q tile reads them all
_MANY_TOKENS = 2**12


class RequestMask(NamedTuple):
    """A request's entries in the tensors that hide or show keys."""

    first_key: int
    spans: Sequence[Sequence[int]]
    is_causal: bool


class PagedAttention(NamedTuple):
    """The fields up to `calibration` are the arguments of `paged_attention`.

    The others serve only the drop-ins and integrations. So do an unpaged batch, scales of 16-bit
    tensors, and scales of `[requests, KV heads]`.
    """

    q: torch.Tensor  # [tokens, heads, head dim]
    k: torch.Tensor
    v: torch.Tensor
    out: Result
    batch: Indices
    softmax_scale: float
    lse: OptionalResult = None
    causal: bool = True
    left: int = -1  # the keys that a token sees to that side of its own, or -1 for all
    right: int = -1
    max_q_len: int = 0  # as `rounded_max_q_len` gives it
    softcap: float | None = None
    batch_invariant: bool = False
    q_scale: OptionalTensor = None
    k_scale: OptionalTensor = None
    v_scale: OptionalTensor = None
    out_scale: OptionalTensor = None
    alibi_slopes: OptionalTensor = None
    sinks: OptionalTensor = None
    tree_mask: OptionalTensor = None
    spans: OptionalTensor = None
    causal_requests: OptionalTensor = None  # a `causal` that is a tensor; the flag is then false
    prefixes: OptionalTensor = None  # the words from `share_prefixes`
    prefix_page_size: int = 0  # the page size for which it found them
    k_format: str | None = None  # these three are as in `Heads`
    v_format: str | None = None
    calibration: OptionalTensor = None  # of the keys
    bias: OptionalTensor = None  # [n, n], added to the scores among each request's first n tokens
    first_keys: OptionalTensor = None  # [requests]: the keys before these are hidden
    added: int = 0  # keys that each request has beyond its `kv_lens`
    empty_lse: str = "-inf"  # the LSE of a row that sees no key, as `float` reads it

    @property
    def caches(self) -> tuple[Heads, Heads]:
        keys = Heads(self.k, self.k_scale, self.k_format, self.calibration)
        return keys, Heads(self.v, self.v_scale, self.v_format)

    @property
    def has_int4(self) -> bool:
        return self.k_format is not None or self.v_format is not None

    @property
    def v_size(self) -> int:
        """The head dim of the values and of the output."""
        return self.caches[1].size

    @property
    def window(self) -> tuple[int, int]:
        """How many keys a token sees to the left and to the right, with the causal flag applied."""
        right = 0 if self.causal and self.tree_mask is None else self.right
        return attention.bounded_window(self.left, right, self.q.shape[0])

    @property
    def is_plain(self) -> bool:
        """Whether a KV head's visible scores are just its products times one scale."""
        has_terms = any(x is not None for x in (self.softcap, self.alibi_slopes, self.bias))
        return not (has_terms or attention.is_by_query_head(self.q_scale, self.k.shape[-2]))

    def masks_on_host(self) -> list[RequestMask]:
        parts = (self.first_keys, 0), (self.spans, ()), (self.causal_requests, False)
        lists = ([absent] * self.batch.size if x is None else x.tolist() for x, absent in parts)
        return [RequestMask(*entries) for entries in zip(*lists, strict=True)]

    def as_pages(self) -> "PagedAttention":
        """Return the same call, with caches of `[pages, page_size, KV heads, head dim]`."""
        k, v = self.batch.as_pages(self.k), self.batch.as_pages(self.v)
        k_scale, v_scale = (
            x.scale.unsqueeze(1) if x.format and self.batch.is_ragged else x.scale
            for x in self.caches
        )
        batch = self.batch.for_pages(k.shape[1])
        return self._replace(k=k, v=v, k_scale=k_scale, v_scale=v_scale, batch=batch)


def rounded_max_q_len(max_q_len: int | None) -> int:
    """Check `max_q_len`, and return it rounded, or 0 for None.

    Values that choose the same tile config are rounded alike, so that they share a compiled graph.
    """
    if max_q_len is None:
        return 0
    if not (type(max_q_len) is int and max_q_len >= 0) and not checks.is_count(max_q_len, 0):
        raise ValueError(f"max_q_len is {max_q_len!r}; pass a Python int from 0 up, or None")
    return (max_q_len or 1) if max_q_len <= 32 else 128 if max_q_len <= 128 else _MANY_TOKENS


def _check(x: PagedAttention) -> None:
    q, batch = x.q, x.batch
    attention.check_query_type(q, _fp8_scale(x, "q"))
    checks.check_shape("q", q, ["tokens", "heads", "size"], remedy="flatten the batch axes")
    attention.check_heads(q)
    k, v = x.caches
    k, v = k._replace(scale=_fp8_scale(x, "k")), v._replace(scale=_fp8_scale(x, "v"))
    format, name = check_pair(k, v, q.device), data_name("k", x.k_scale, None)
    if q.itemsize == 2 and format.is_half and q.dtype != x.k.dtype:
        raise TypeError(
            f"q has dtype {q.dtype}, but the cache is {format.name}; pass q.to({x.k.dtype})"
        )
    leading = ["keys"] if batch.is_ragged else ["pages", "page_size"]
    checks.check_shape(
        name, x.k, [*leading, "kv_heads", format.stored_width(q.shape[2])],
        remedy="pass heads of q's size, viewed that way, or use the kind of Batch that fits them",
    )  # fmt: skip
    check_head_sizes(("k", "v"), k.size, v.size)
    attention.check_pages(name, x.k, q, batch)
    check_prefixes(x, name, x.k.shape[1])
    if batch.is_unpaged and x.k.shape[0] < batch.size:
        raise ValueError(
            f"{name} has room for {x.k.shape[0]} requests, and there are {batch.size};"
            " give each a row"
        )
    _check_scales(x)
    _check_modifiers(x)
    _check_out(x)
    attention.check_lse(x.lse, q)


def _is_int4(x: PagedAttention, name: str) -> bool:
    return getattr(x, f"{name}_format", None) is not None


def _fp8_scale(x: PagedAttention, name: str) -> torch.Tensor | None:
    """Return a scale for the checks of `paged_attention`'s own forms.

    The forms that only drop-ins pass are checked here and in `_check_scales`, and replaced by one
    that those checks accept.
    """
    data, scale = getattr(x, name), getattr(x, f"{name}_scale")
    is_half = getattr(data, "dtype", None) in HALF_DTYPES
    if not isinstance(scale, torch.Tensor) or _is_int4(x, name):
        return scale
    if not (is_half or name == "q" or scale.ndim == 2):
        return scale
    checks.check_tensor(f"{name}.scale", scale, [torch.float32], x.q.device)
    return None if is_half else scale.new_empty([1])


def _check_scales(x: PagedAttention) -> None:
    kv_heads = x.k.shape[-2]
    for name in "qkv":
        scale = getattr(x, f"{name}_scale")
        if scale is not None and not _is_int4(x, name) and scale.numel() != 1:
            shapes = [[1], [kv_heads], [x.batch.size, kv_heads], *[[x.q.shape[1]]] * (name == "q")]
            remedy = "pass one scale, one for each head, or one for each request and KV head"
            checks.check_shape(f"{name}.scale", scale, *shapes, remedy=remedy)


def _check_modifiers(x: PagedAttention) -> None:
    device = x.q.device
    attention.check_slopes_and_sinks(x.alibi_slopes, x.sinks, x.q, x.batch.size)
    if x.spans is not None:
        remedy = "give each request as many starts and stops, padded with zeros"
        check_lengths("spans", x.spans, [x.batch.size, "spans", 2], device, remedy)
        checks.check_limit("spans", x.spans.shape[1], MAX_SPANS, "spans for each request")
    if x.causal_requests is not None:
        checks.check_tensor("causal", x.causal_requests, [torch.bool, torch.int32], device)
        remedy = "pass a bool, or one for each request"
        checks.check_shape("causal", x.causal_requests, [x.batch.size], remedy=remedy)
    if x.tree_mask is not None:
        if x.spans is not None or x.causal_requests is not None:
            found = "causal is a tensor" if x.spans is None else "spans is given"
            raise ValueError(f"{found}, but tree_mask decides what is seen; pass only one of them")
        attention.check_tree_mask(x.tree_mask, x.q, x.batch, x.causal)
    if x.bias is not None:
        checks.check_tensor("bias", x.bias, FLOAT_DTYPES[::-1], device)
        size = x.bias.shape[-1] if x.bias.ndim else "tokens"
        checks.check_shape("bias", x.bias, [size, size], remedy="pass one square matrix")
    if x.first_keys is not None:
        remedy = "give one for each request"
        check_indices("first_keys", x.first_keys, [x.batch.size], device, remedy)


def _check_out(x: PagedAttention) -> None:
    name, dtypes = "out", HALF_DTYPES
    if x.out_scale is not None:
        checks.check_scale("out.scale", x.out_scale, x.q.device)
        name, dtypes = "out.data", FP8_DTYPES
    elif getattr(x.out, "dtype", None) in FP8_DTYPES:
        raise TypeError(
            f"out has dtype {x.out.dtype} but no scale; pass foveal.Quantized(out, scale)"
        )
    if x.v_size != x.q.shape[2] and getattr(x.out, "shape", None) == x.q.shape:
        raise ValueError(
            f"v has shape {list(x.v.shape)}, but the output has heads of {x.q.shape[2]}; pass"
            " values as wide as the output"
        )
    half = [part.dtype for part in (x.q, x.k) if part.itemsize == 2 and x.out_scale is None]
    checks.check_out(name, x.out, [*x.q.shape[:2], x.v_size], half[:1] or dtypes, x.q.device)


def _check_contents(call: PagedAttention) -> None:
    check_calibration_values("k.calibration", call.calibration)
    x = call.as_pages()
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, x.k.shape
    batch, (left, right) = x.batch.on_host(x.added), x.window
    masks = x.masks_on_host()
    firsts = [mask.first_key for mask in masks]
    if min(firsts, default=0) < 0:
        raise ValueError(f"first_keys has the entry {min(firsts)}; pass positions from 0 up")

    def first_key(request: int, count: int, keys: int) -> int:
        """Pages before this key are never read, so their entries may be anything."""
        return max(keys - count - left, firsts[request]) if count else keys + page_size

    sizes = batch.check_contents(tokens, pages, page_size, first_key)
    for request, ((count, _), mask) in enumerate(zip(sizes, masks, strict=True)):
        if count and (bad := [span for span in mask.spans if not 0 <= span[0] <= span[1]]):
            raise ValueError(
                f"spans has {bad[0]} for request {request}; pass 0 <= start <= stop, and pad with"
                " zeros"
            )
    right = right if x.spans is None else tokens
    seen = ((count, min(keys, left + right + 1)) for count, keys in sizes)
    attention.check_requests(seen, heads, kv_heads, x.tree_mask)


PAGED_ATTENTION = Op("paged_attention", "paged", PagedAttention, _check, _check_contents)


def _new_out(q: torch.Tensor, v: torch.Tensor, is_fp8: bool, is_int4: bool) -> torch.Tensor:
    shape, dtype = q.shape, q.dtype
    if is_fp8:
        dtype = torch.float16 if getattr(v, "dtype", None) == torch.float16 else torch.bfloat16
    v_shape: Sequence[int] = () if is_int4 else getattr(v, "shape", ())  # int4 has q's head dim
    if len(shape) == 3 and len(v_shape) > 2 and v_shape[-1] <= MAX_HEAD_SIZE:  # or the op decides
        return new_tensor(q, (shape[0], shape[1], v_shape[-1]), dtype, attention.check_heads)
    return new_tensor(q, shape, dtype, attention.check_heads)


class _Keywords(TypedDict, total=False):
    softmax_scale: float | None
    causal: bool | torch.Tensor
    window: tuple[int, int] | None
    softcap: float | None
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    tree_mask: torch.Tensor | None
    spans: torch.Tensor | None
    max_q_len: int | None
    batch_invariant: bool
    out: torch.Tensor | Quantized | None
    lse: torch.Tensor | None
    backend: str | None


@overload
def paged_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def paged_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def paged_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch,
    *,
    softmax_scale: float | None = None,
    causal: bool | torch.Tensor = True,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    spans: torch.Tensor | None = None,
    max_q_len: int | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | Quantized | None = None,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention for the new tokens of each request, over its cache. It has no gradient.

    A request's keys include those of its tokens, which come last: token i of n is at position
    `keys - n + i`. Query head h reads KV head `h // (heads // kv_heads)`.

    Args:
        q: `[tokens, heads, head_dim]` in bfloat16, float16, or FP8 with one scale, or one for each
            head or KV head. The head dim is a multiple of 8 up to 256, or 512.
        k, v: `[pages, page_size, kv_heads, head_dim]`, or `[keys, kv_heads, head_dim]` for a ragged
            batch, with any strides but the last. They are in q's dtype, or in FP8 with one scale or
            one for each KV head. v may have another head dim, unless either is 512. One or both
            may be in "int4", with the other in FP8; both head dims are then 64, 128 or 256.
        batch: Where each request's tokens and keys are.
        softmax_scale: Multiplies the scores. Defaults to `head_dim ** -0.5`.
        causal: Whether to hide from each token the keys of its request's later tokens. A bool or
            int32 tensor `[requests]` says so for each request.
        window: `(left, right)`: a token sees this many keys to either side of its own, and -1 is
            no limit. A model's window of W tokens is `(W - 1, 0)`.
        softcap: Replaces a scaled score s by `softcap * tanh(s / softcap)`. None or 0 is off.
        alibi_slopes: Float32 `[heads]` or `[requests, heads]`. A score loses its head's slope times
            the distance between its token and its key.
        sinks: `[heads]` logits that join the softmax and have no value. They count in the LSE.
        tree_mask: Bool `[requests, n, n]`, as for `mla_decode`. It replaces the causal rule.
        spans: Int32 or int64 `[requests, n, 2]`: starts and stops of positions among a request's
            keys. A token in a span also sees the later keys of that span, as those of an image do.
            A window still hides earlier keys. Pad with zeros.
        max_q_len: The most tokens of any request, if the batch has a `q_indptr`. It only guides the
            choice of tiles, and results are right whatever it is.
        batch_invariant: Give each request the same bits in any batch.
        out: `[tokens, heads, v's head_dim]` in q's dtype. For an FP8 q: the cache's dtype if that
            has 16 bits, else bfloat16 (the default) or float16. A `Quantized` FP8 one is written in
            its scale.
        lse: Float32 `[tokens, heads]` with any strides, to which the LSE is written.
        return_lse: Also return the LSE: the natural log-sum-exp of the scores, shaped like `lse`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out` (for FP8, its data), or `(out, lse)`. A row that sees no key is zeros, and its LSE is
        -inf, or its sink. Tokens of no request have no sink.
    """
    q_scale = out_scale = None
    if not isinstance(q, torch.Tensor):
        q, q_scale = attention.query_parts(q)
    k, k_scale, k_format, calibration = cache_parts("k", k)
    v, v_scale, v_format, unwanted = cache_parts("v", v)
    if unwanted is not None:
        refuse_calibration("v")
    if not isinstance(batch, Batch):
        check_batch(batch)
    softmax_scale, softcap = attention.scale_and_softcap(q, softmax_scale, softcap)
    causal_requests = None
    if not type(causal) is type(batch_invariant) is bool:
        if isinstance(causal, torch.Tensor):
            causal, causal_requests = False, causal
        checks.check_flag("causal", causal)
        checks.check_flag("batch_invariant", batch_invariant)
    left, right = (-1, -1) if window is None else attention.window_sides(window, causal)
    is_new = out is None and lse is None
    if out is not None:
        out, out_scale = head_parts("out", out)
    else:
        out = _new_out(q, v, q_scale is not None, v_format is not None)
    if return_lse is True and lse is None:
        lse = new_tensor(q, q.shape[:2], torch.float32, attention.check_heads)
    elif return_lse is not False:
        checks.check_flag("return_lse", return_lse)
    call = PagedAttention(
        q, k, v, out, batch._indices, softmax_scale, lse, causal, left, right,
        rounded_max_q_len(max_q_len), softcap, batch_invariant, q_scale, k_scale, v_scale,
        out_scale, alibi_slopes, sinks, tree_mask, spans, causal_requests, batch._prefixes,
        batch._page_size, k_format, v_format, calibration,
    )  # fmt: skip
    found = PAGED_ATTENTION(call, backend, is_new)
    return found if return_lse else found[0]
