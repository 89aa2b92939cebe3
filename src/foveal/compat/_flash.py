"""What FlashAttention's and AITER's prefill calls share: their way to `flash_attention`'s op."""

from numbers import Integral
from typing import Any, NamedTuple

import torch

from foveal.backends.reference.attention import probabilities
from foveal.backends.reference.flash import dropout_factors, request_inputs
from foveal.compat._arguments import (
    as_bool,
    as_number,
    check_axes,
    flash_scalars,
    in_callers_words,
    is_int,
    is_surely,
    native_window,
)
from foveal.formats import FLOAT_DTYPES, HEAD_STEP, MAX_HEAD_SIZE, WIDE_HEAD_SIZE, check_head_size
from foveal.ops import attention
from foveal.ops.batch import MAX_KEYS
from foveal.ops.flash import FLASH_ATTENTION, FlashAttention, draw_seed, dropout_rate, new_results
from foveal.runtime import checks

NAMES = {"q_indptr": "cu_seqlens_q", "kv_indptr": "cu_seqlens_k", "sinks": "sink"}
DENSE, RAGGED = ("requests", "tokens", "heads", "size"), ("tokens", "heads", "size")
_PAGED = "pages", "page_size", "heads", "size"


class Lengths(NamedTuple):
    """The offsets and the longest lengths of a varlen call."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: Any
    max_seqlen_k: Any


class Call(NamedTuple):
    """A peer's arguments in the op's terms."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    size: int  # of the values, before padding
    lengths: Lengths | None
    scalars: tuple[float, float | None, float]  # the scale, the softcap and the dropout rate
    window: tuple[int, int]  # with the causal rule
    alibi_slopes: torch.Tensor | None
    sink: torch.Tensor | None
    seed: torch.Tensor | None
    scales: tuple[Any, Any, Any] = None, None, None  # of an FP8 q, k and v

    @property
    def indptrs(self) -> tuple[Any, Any]:
        return (None, None) if self.lengths is None else self.lengths[:2]

    def record(self, out: Any, lse: Any, empty_lse: str) -> FlashAttention:
        (softmax_scale, softcap, rate), (q_indptr, kv_indptr) = self.scalars, self.indptrs
        (left, right), (q_scale, k_scale, v_scale) = self.window, self.scales
        return FlashAttention(
            self.q, self.k, self.v, out, softmax_scale, lse=lse, left=left, right=right,
            softcap=softcap, q_indptr=q_indptr, kv_indptr=kv_indptr, q_scale=q_scale,
            k_scale=k_scale, v_scale=v_scale, alibi_slopes=self.alibi_slopes, sinks=self.sink,
            seed=self.seed, dropout=rate, empty_lse=empty_lse,
        )  # fmt: skip

    def unpadded(self, out: torch.Tensor) -> torch.Tensor:
        return out[..., : self.size] if self.size % HEAD_STEP else out


def translate(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: Lengths | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    sink: torch.Tensor | None = None,
    is_paged: bool = False,
) -> Call:
    """Check only what the op cannot see, or would report in `flash_attention`'s terms."""
    axes = DENSE if lengths is None else RAGGED
    check_axes("q", q, axes)
    check_axes("k", k, _PAGED if is_paged else axes)
    check_axes("v", v, _PAGED if is_paged else axes)
    if q.dtype not in FLOAT_DTYPES:
        checks.check_tensor("q", q, FLOAT_DTYPES, remedy="pass values that are not quantised")
    if k.shape[-1] != q.shape[-1]:  # padding could hide it
        shape = [*k.shape[:-1], q.shape[-1]]
        checks.check_shape("k", k, shape, remedy="pass keys as wide as the queries")
    if lengths is not None:
        check_axes("cu_seqlens_q", lengths.cu_seqlens_q, ("requests + 1",))
        check_axes("cu_seqlens_k", lengths.cu_seqlens_k, ("requests + 1",))
        check_max_seqlen("max_seqlen_q", lengths.max_seqlen_q)
        check_max_seqlen("max_seqlen_k", lengths.max_seqlen_k)
    causal = as_bool("causal", causal)
    left, right = attention.window_sides(native_window(window_size, causal), causal)
    rate = dropout_rate("dropout_p", as_number(dropout_p))
    scalars = *flash_scalars(q, softmax_scale, softcap), rate
    return Call(
        readable("q", q), readable("k", k), readable("v", v), v.shape[-1], lengths, scalars,
        (left, 0 if causal else right), alibi_slopes, sink,
        draw_seed(q.device) if rate else None,
    )  # fmt: skip


def check_max_seqlen(name: str, most: Any) -> None:
    if isinstance(most, torch.Tensor) and most.numel() == 1:  # reading it would wait
        return
    if not (is_int(most) or isinstance(most, Integral)) or is_surely(most < 0):
        raise ValueError(f"{name} is {most!r}; pass the longest request's length")


def readable(name: str, x: torch.Tensor) -> torch.Tensor:
    """`[..., tokens, heads, size]`, copied if its last axis is strided, or needs padding."""
    size = x.shape[-1]
    missing = -size % HEAD_STEP
    if not missing and x.stride(-1) == 1:
        return x
    # The op checks these limits too, but only after a copy that may not fit in memory.
    if size > MAX_HEAD_SIZE and size != WIDE_HEAD_SIZE:
        check_head_size(name, size)
    rows = x.numel() // max(size, 1)
    if is_surely(rows > attention.MAX_ROWS):
        checks.check_limit(name, rows, attention.MAX_ROWS, "rows (tokens times heads)")
    return (torch.nn.functional.pad(x, (0, missing)) if missing else x).contiguous()


def run(
    call: Call, return_lse: bool, empty_lse: str, out: torch.Tensor | None = None
) -> tuple[torch.Tensor, Any]:
    """`(out, lse or None)`, with the op's layout of the LSE."""
    with in_callers_words(NAMES):
        is_new = out is None
        out, lse = new_results(
            call.q, call.v, out, return_lse, call.k, call.alibi_slopes, call.sink
        )
        out, lse = FLASH_ATTENTION(call.record(out, lse, empty_lse), None, is_new)
    return call.unpadded(out), lse if return_lse else None


@torch.no_grad()
def signed_weights(call: Call, dtype: torch.dtype, kv_tile: int | None = None) -> torch.Tensor:
    """S_dmask `[requests, heads, tokens, keys]` of a call with dropout that has been `run`.

    With a `kv_tile` the weights are not normalised, but as an online softmax has them.
    """
    x = call.record(None, None, "-inf")
    spans, sizes = list(x.spans()), [x.q.shape[-3], x.k.shape[-3]]
    if call.lengths is not None:
        sizes = [int(most) for most in call.lengths[2:]]
        with_tokens = [span for span in spans if span[0].stop > span[0].start]
        for nth, name in enumerate(Lengths._fields[2:]):
            longest = max((span[nth].stop - span[nth].start for span in with_tokens), default=0)
            if not longest <= sizes[nth] <= MAX_KEYS:
                raise ValueError(f"{name} is {sizes[nth]}; pass the longest request's {longest}")
    found = x.q.new_zeros((x.requests, x.q.shape[-2], *sizes), dtype=dtype)
    least = torch.finfo(dtype).tiny  # callers test `>= 0`, which a weight of -0 would pass
    for request, span in enumerate(spans):
        q, k, _, scoring = request_inputs(x, request, span)
        factors: Any = dropout_factors(x, request, q, k)
        for rows, weights, _ in probabilities(q, k, scoring):
            is_kept = factors(rows) > 0
            if kv_tile is not None:
                weights = _by_running_max(weights, kv_tile)
            signed = weights.where(is_kept, -weights.clamp_min(least)).transpose(0, 1)
            found[request, :, rows][:, : signed.shape[1], : signed.shape[2]] = signed
    return found


def _by_running_max(weights: torch.Tensor, kv_tile: int) -> torch.Tensor:
    """`exp(score - running max)`, in a loop over the KV tiles from the last to the first."""
    keys = weights.shape[-1]
    from_here_on = weights.flip(-1).cummax(-1).values.flip(-1)
    largest = from_here_on[..., torch.arange(keys, device=weights.device) // kv_tile * kv_tile]
    return weights / largest.masked_fill(largest == 0, 1.0)
